"""Datasets: their tables, importers, exporters, checks and splits, and the generated sample."""
