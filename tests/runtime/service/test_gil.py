"""The GIL measurement of `duskfuse bench --rig`, and its effect on the capacity."""

import ctypes

from duskfuse.runtime.service import profiling
from duskfuse.runtime.service.gil import GilSampler


def measure_gil_seconds(library):
    with GilSampler() as sampler:
        for _ in range(10):
            library.usleep(30_000)
    return sampler.held_seconds


def test_sampler_counts_only_calls_that_hold_the_gil():
    # `PyDLL` holds the GIL during a call, and `CDLL` releases it.
    assert measure_gil_seconds(ctypes.PyDLL(None)) > 3 * measure_gil_seconds(ctypes.CDLL(None))


def test_gil_limits_the_rigs_of_a_machine_with_many_cores(monkeypatch):
    monkeypatch.setattr(profiling, "get_cpu_count", lambda: 12)
    assert profiling.estimate_rig_count(cpu_ms=6, gil_ms=0.1, fps=25) == 64
    assert profiling.estimate_rig_count(cpu_ms=6, gil_ms=2, fps=25) == 16
