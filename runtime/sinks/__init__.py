"""Encoders and writers. They depend on `Frame`, but not on the pipeline that produces it."""
