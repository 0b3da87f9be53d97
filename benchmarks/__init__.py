"""Speed and image quality benchmarks. Run each module as `python -m benchmarks.NAME`."""
