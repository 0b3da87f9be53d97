"""Pairing the frames of two recordings."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duskfuse.runtime.cameras.pairing.recorded import pair_recordings
from duskfuse.runtime.core.frames import CapturedFrame

FRAME_RATES = st.sampled_from([8.7, 25, 30000 / 1001, 30, 60])


def pair_times(thermal_times, visible_times, frame_rates, follow="faster"):
    thermal = (CapturedFrame(None, time) for time in thermal_times)
    visible = (CapturedFrame(None, time) for time in visible_times)
    return list(pair_recordings(thermal, visible, frame_rates, None, follow))


def compute_skew(pair):
    return pair.thermal.time - pair.visible.time


def make_frame_times(fps, duration_seconds):
    return [index / fps for index in range(round(fps * duration_seconds))]


@given(FRAME_RATES, FRAME_RATES, st.randoms(use_true_random=False), st.sampled_from([0, 0.45]))
def test_every_frame_is_paired_in_order_with_nearest_match(
    thermal_fps, visible_fps, random, jitter_frames
):
    def make_jittered_times(fps):
        times = make_frame_times(fps, 2)
        return [time + random.uniform(-jitter_frames, jitter_frames) / fps for time in times]

    thermal_times = make_jittered_times(thermal_fps)
    visible_times = make_jittered_times(visible_fps)
    pairs = pair_times(thermal_times, visible_times, (thermal_fps, visible_fps))
    end = min(thermal_times[-1], visible_times[-1])
    assert {time for time in thermal_times if time <= end} <= {pair.thermal.time for pair in pairs}
    assert {time for time in visible_times if time <= end} <= {pair.visible.time for pair in pairs}
    assert all(previous.time <= current.time for previous, current in pairwise(pairs))
    for pair in pairs:
        candidate_times = visible_times if pair.time == pair.thermal.time else thermal_times
        min_skew = min(abs(time - pair.time) for time in candidate_times)
        assert abs(compute_skew(pair)) <= min_skew + 0.002


@pytest.mark.parametrize("frame_rates", [(30, 30), (8.7, 30), (60, 25), (30, 60), (25, 30)])
def test_output_rate_follows_faster_camera(frame_rates, caplog):
    thermal_times, visible_times = (make_frame_times(fps, 10) for fps in frame_rates)
    pairs = pair_times(thermal_times, visible_times, frame_rates)
    assert [pair.time for pair in pairs] == make_frame_times(max(frame_rates), 10)
    assert not caplog.text


@pytest.mark.parametrize(
    ("frame_counts", "shorter_source"), [((29, 30), "infrared"), ((30, 29), "visible")]
)
def test_length_difference_of_one_frame_is_logged(frame_counts, shorter_source, caplog):
    thermal_times, visible_times = (make_frame_times(30, count / 30) for count in frame_counts)
    pairs = pair_times(thermal_times, visible_times, (30, 30))
    assert [compute_skew(pair) for pair in pairs] == [0] * 29
    assert f"the {shorter_source} source ends" in caplog.text


def test_gap_makes_camera_stale_instead_of_repeating_frames():
    visible_times = make_frame_times(30, 3)
    thermal_times = [time for time in visible_times if not 1 < time < 2]
    pairs = pair_times(thermal_times, visible_times, (30, 30))
    assert len(pairs) == 90
    assert (pairs[45].thermal, pairs[45].thermal_state) == (None, "stale")
    assert {pair.thermal.time for pair in pairs if pair.thermal} == set(thermal_times)
    assert all(abs(compute_skew(pair)) <= 0.05 for pair in pairs if pair.thermal)


@given(
    FRAME_RATES,
    FRAME_RATES,
    st.floats(-1, 1),
    st.floats(0.5, 3),
    st.sampled_from(["visible", "thermal"]),
)
def test_follow_pairs_each_leader_frame_once_with_nearest_match(
    leader_fps, follower_fps, follower_start, follower_seconds, follow
):
    leader_times = make_frame_times(leader_fps, 2)
    follower_times = [
        follower_start + time for time in make_frame_times(follower_fps, follower_seconds)
    ]
    if follow == "thermal":
        pairs = pair_times(leader_times, follower_times, (leader_fps, follower_fps), follow)
    else:
        pairs = pair_times(follower_times, leader_times, (follower_fps, leader_fps), follow)
    assert [getattr(pair, follow).time for pair in pairs] == leader_times
    for pair in pairs:
        min_skew = min(abs(time - pair.time) for time in follower_times)
        if pair.thermal and pair.visible:
            assert abs(compute_skew(pair)) <= min_skew + 0.002
        else:
            assert min_skew > 0.048
