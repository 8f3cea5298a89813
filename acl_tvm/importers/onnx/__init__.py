"""ONNX's files and its operators."""
