"""Running a trained model on videos, writing its predictions to files, and exporting it to ONNX."""
