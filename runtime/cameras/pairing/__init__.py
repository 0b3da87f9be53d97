"""Matching two cameras' frames by capture time."""
