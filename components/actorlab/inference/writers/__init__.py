"""Predictions as files. Each writer is a context that takes one video's moments in turn, and keeps few of them."""
