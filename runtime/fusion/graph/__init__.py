"""The end-to-end graph, which runs warping, any model and compositing as one GPU engine."""
