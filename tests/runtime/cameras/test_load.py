"""Load shedding, on a simulated host that decodes every frame and fuses those that it may."""

import numpy as np
import pytest

from duskfuse.runtime.cameras import load
from duskfuse.runtime.cameras.load import FrameThrottle, LoadGovernor

FRAME_PERIOD = 1 / 30
DECODE_SECONDS = 0.002
FUSE_SECONDS = 0.004


@pytest.fixture(autouse=True)
def governor(monkeypatch):
    monkeypatch.setattr(load, "LOAD_GOVERNOR", LoadGovernor())
    return load.LOAD_GOVERNOR


def simulate_host(governor, rig_count, start_time=0, duration_seconds=60):
    """Return each rig's fused fps and the longest decode wait, both over the second half."""
    throttles = [FrameThrottle() for _ in range(rig_count)]
    fused_counts = np.zeros(rig_count)
    now = max_wait = 0
    for tick in range(round(duration_seconds / FRAME_PERIOD) * rig_count):
        rig_index = tick % rig_count
        arrival_time = start_time + tick * FRAME_PERIOD / rig_count
        is_measured = arrival_time - start_time > duration_seconds / 2
        now = max(now, arrival_time)
        governor.record_decode_wait(now - arrival_time, now)
        max_wait = max(max_wait, is_measured * (now - arrival_time))
        now += DECODE_SECONDS
        if throttles[rig_index].is_ready(now):
            throttles[rig_index].record_frame(now, FRAME_PERIOD)
            fused_counts[rig_index] += is_measured
            now += FUSE_SECONDS
    return fused_counts / (duration_seconds / 2), max_wait


def test_rigs_that_fit_keep_every_frame(governor):
    fps, _ = simulate_host(governor, rig_count=5)
    assert fps == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("rig_count", [7, 11])
def test_overload_shares_the_spare_time_evenly_and_keeps_frames_fresh(governor, rig_count):
    fps, max_wait = simulate_host(governor, rig_count)
    spare_fraction = 1 - rig_count * DECODE_SECONDS / FRAME_PERIOD
    assert fps.sum() > 0.8 * spare_fraction / FUSE_SECONDS
    assert fps.min() > 0.9 * fps.mean()
    assert max_wait < 0.2


def test_frame_rate_recovers_after_overload(governor):
    simulate_host(governor, rig_count=11)
    fps, _ = simulate_host(governor, rig_count=2, start_time=60, duration_seconds=20)
    assert fps == pytest.approx(30, abs=0.2)


def test_one_late_packet_sheds_nothing(governor):
    for index in range(30):
        now = 1 + index * FRAME_PERIOD
        governor.record_decode_wait(0.5 if index == 10 else 0, now)
        assert governor.get_frame_fraction(now) == 1
