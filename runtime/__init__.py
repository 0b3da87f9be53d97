"""Code that runs on the deployment target: sources, fusion, metrics and sinks. Needs no PyTorch."""
