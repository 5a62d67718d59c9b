"""One file for each format that a dataset can be written back to."""
