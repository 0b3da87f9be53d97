"""Frame sources: files, bags, V4L2 and GStreamer cameras, network cameras and the demo scene."""
