"""Weights that the papers' authors and others have released."""
