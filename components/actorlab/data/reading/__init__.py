"""Readers for the kinds of file that labels come in: archives, documents, text tables and label maps."""
