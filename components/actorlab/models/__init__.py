"""The action models and person detectors, and the weight files that both read and write."""
