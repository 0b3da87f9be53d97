"""Fusion latency benchmarks for `duskfuse bench`."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.image_ops import Image, Size, check_image_size, resize_image
from duskfuse.runtime.fusion.fuser import Fuser


def make_sample_pair(size: Size) -> tuple[Image, Image]:
    """Return a thermal and a visible image of the demo scene, resized to `size`.

    Raises:
        InputError: `size` is outside the supported range.
    """
    check_image_size(size, "The frame")
    thermal = render_demo_frame(20, is_thermal=True)
    visible = render_demo_frame(20, is_thermal=False)
    return resize_image(thermal, size), resize_image(visible, size)


def time_calls(function: Callable[[], object], duration_seconds: float) -> list[float]:
    """Call `function` for `duration_seconds`, and return each call's latency in milliseconds.

    One untimed warm-up call comes first, and at least three calls are timed.
    """
    function()
    latencies_ms: list[float] = []
    deadline = time.perf_counter() + duration_seconds
    while (start_time := time.perf_counter()) < deadline or len(latencies_ms) < 3:
        function()
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return latencies_ms


def benchmark_fuser(
    fuser: Fuser, sizes: Iterable[Size], duration_seconds: float
) -> list[dict[str, Any]]:
    """Time `fuser` for `duration_seconds` at each of `sizes`, and return one table row per size."""
    rows = []
    for size in sizes:
        latencies_ms = time_calls(partial(fuser.fuse, *make_sample_pair(size)), duration_seconds)
        p50_ms, p99_ms = np.percentile(latencies_ms, (50, 99)).tolist()
        rows.append(
            {
                "size": "{}x{}".format(*size),
                "backend": fuser.backend,
                "precision": fuser.precision,
                "p50_ms": p50_ms,
                "p99_ms": p99_ms,
                "fps": 1000 * len(latencies_ms) / sum(latencies_ms),
            }
        )
    return rows
