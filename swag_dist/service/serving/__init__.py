"""A run outside Python: as an HTTP service, and as an ONNX graph. It knows nothing of Ray."""
