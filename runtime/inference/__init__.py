"""Model bundles, inference backends, the accuracy check and `Fuser`."""
