"""Export of a model as ONNX graphs, with a card that says how to use them."""

import os

# ONNX Runtime's official builds send telemetry unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
