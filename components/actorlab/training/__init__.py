"""The training loop that detectors and action models share, with its sampling, engine and checkpoints."""
