"""The fusion of one pair of frames: its parameters, and the executors for a CPU and a GPU."""
