"""A model as ONNX graphs, and a card that says how to use them."""

import os

# ONNX Runtime's official builds phone home, unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
