"""The processing stages that turn a pair of captured frames into an output frame."""
