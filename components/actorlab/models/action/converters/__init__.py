"""Converters for the checkpoints of Caffe2, PySlowFast, PyTorchVideo and AlphAction."""
