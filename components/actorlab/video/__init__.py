"""Probing and decoding source videos, the clip store, and the cropping of clips."""
