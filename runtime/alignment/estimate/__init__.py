"""Estimation and monitoring of the alignment between the two cameras."""
