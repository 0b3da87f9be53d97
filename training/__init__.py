"""Models, losses, datasets and the training loop. This package requires PyTorch."""
