"""FP16 conversion and INT8 calibration of ONNX graphs. This package does not import PyTorch."""
