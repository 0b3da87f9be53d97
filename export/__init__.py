"""Export of trained models to bundles of ONNX graphs."""
