"""Decoders for pixel formats, image file formats and video bitstreams."""
