"""Registration of the thermal image to the visible image."""
