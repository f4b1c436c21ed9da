"""ONNX export of the heads, and of the whole adaptation."""
