"""Scoring other tools' files, one benchmark a file."""
