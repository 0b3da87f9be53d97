"""Camera input: rig configuration, sources, decoding, preprocessing, health and pairing."""
