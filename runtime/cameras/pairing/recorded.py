"""Pairing the frames of two recordings."""

import logging
from collections.abc import Iterator
from functools import partial

from duskfuse.runtime.cameras.pairing.rules import (
    FrameRates,
    get_max_skew_seconds,
    is_thermal_leader,
    make_pair,
)
from duskfuse.runtime.core.constants import FollowMode
from duskfuse.runtime.core.frames import CapturedFrame, FramePair

log = logging.getLogger(__name__)

CaptureIterator = Iterator[CapturedFrame]


def pair_recordings(
    thermal: CaptureIterator,
    visible: CaptureIterator,
    frame_rates: FrameRates,
    max_skew_ms: float | None,
    follow: FollowMode,
) -> Iterator[FramePair]:
    """Pair the captures of `thermal` and `visible`, which are in time order, by nearest time.

    Args:
        thermal: The thermal recording's captures.
        visible: The visible recording's captures.
        frame_rates: The thermal and visible frame rates.
        max_skew_ms: The largest time difference within a pair, or None for the default.
        follow: `faster` uses every frame of both recordings until the shorter one ends. `thermal`
            and `visible` give exactly one pair for each frame of that recording.
    """
    thermal_leads = is_thermal_leader(follow, frame_rates)
    max_skew = get_max_skew_seconds(max_skew_ms, frame_rates)
    leader, follower = (thermal, visible) if thermal_leads else (visible, thermal)
    if follow == "faster":
        return _pair_all_frames(leader, follower, thermal_leads, max_skew, frame_rates)
    return _pair_leader_frames(leader, follower, thermal_leads, max_skew)


def _pair_leader_frames(
    leader: CaptureIterator, follower: CaptureIterator, thermal_leads: bool, max_skew: float
) -> Iterator[FramePair]:
    """Yield exactly one pair for each frame of `leader`."""
    current = next(follower, None)
    lookahead = next(follower, None)
    if current is None:
        return
    for leader_frame in leader:
        while lookahead and _should_advance(lookahead, current, leader_frame):
            current = lookahead
            lookahead = next(follower, None)
        yield make_pair(leader_frame, current, thermal_leads, max_skew)


def _pair_all_frames(
    leader: CaptureIterator,
    follower: CaptureIterator,
    thermal_leads: bool,
    max_skew: float,
    frame_rates: FrameRates,
) -> Iterator[FramePair]:
    """Pair every frame of both recordings with its nearest match, until either recording ends."""
    leader_fps, follower_fps = frame_rates if thermal_leads else frame_rates[::-1]
    leader_period = 1 / leader_fps
    follower_period = 1 / follower_fps
    # `current` and `lookahead` are consecutive frames of `follower`.
    current = next(follower, None)
    lookahead = next(follower, None)
    previous_leader_frame = None
    is_current_paired = False
    if current is None:
        return
    for leader_frame in leader:
        while lookahead and _should_advance(lookahead, current, leader_frame):
            if not is_current_paired:
                nearest = min(
                    previous_leader_frame or leader_frame,
                    leader_frame,
                    key=partial(_compute_skew_ms, current),
                )
                yield make_pair(current, nearest, not thermal_leads, max_skew)
            current = lookahead
            lookahead = next(follower, None)
            is_current_paired = False
        is_follower_exhausted = is_current_paired and not lookahead
        if is_follower_exhausted and leader_frame.time - current.time > follower_period - 0.002:
            _warn_length_mismatch(not thermal_leads, leader_frame.time)
            return
        yield make_pair(leader_frame, current, thermal_leads, max_skew)
        previous_leader_frame = leader_frame
        is_current_paired = True
    while previous_leader_frame and lookahead:
        if lookahead.time - previous_leader_frame.time > leader_period - 0.002:
            _warn_length_mismatch(thermal_leads, lookahead.time)
            return
        yield make_pair(lookahead, previous_leader_frame, not thermal_leads, max_skew)
        lookahead = next(follower, None)


def _should_advance(
    lookahead: CapturedFrame, current: CapturedFrame, leader_frame: CapturedFrame
) -> bool:
    """Return whether `lookahead` is a better match than `current` for `leader_frame`."""
    if lookahead.time <= leader_frame.time:
        return True
    return _compute_skew_ms(lookahead, leader_frame) < _compute_skew_ms(current, leader_frame)


def _compute_skew_ms(first: CapturedFrame, second: CapturedFrame) -> int:
    # Matroska stores integer milliseconds. Rounding breaks ties identically in every container.
    return abs(round(first.time * 1000) - round(second.time * 1000))


def _warn_length_mismatch(is_thermal_shorter: bool, end_time: float) -> None:
    shorter, longer = ("infrared", "visible") if is_thermal_shorter else ("visible", "infrared")
    log.warning(
        "The sources differ in length: the %s source ends at %.2f s, so the remaining %s frames "
        "are skipped. Check that both sources start at the same time.",
        shorter,
        end_time,
        longer,
    )
