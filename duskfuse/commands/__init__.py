"""The commands that depend on packages other than `runtime`: train, export and calibrate."""
