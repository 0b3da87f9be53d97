"""Inference with user-supplied ONNX object detectors."""
