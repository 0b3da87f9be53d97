"""Measurement of image quality, accuracy and speed."""
