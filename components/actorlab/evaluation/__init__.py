"""Matching, average precision and the named protocols built on them."""
