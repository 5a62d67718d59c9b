"""Dataset tables, importers, checks, splits and the generated sample."""
