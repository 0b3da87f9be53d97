"""Pairing rules that recorded and live sources have in common."""

from duskfuse.runtime.core.constants import FollowMode
from duskfuse.runtime.core.frames import CapturedFrame, FramePair, State

FrameRates = tuple[float, float]  # Thermal, then visible, in frames per second.


def get_max_skew_seconds(max_skew_ms: float | None, frame_rates: FrameRates) -> float:
    """Return `max_skew_ms` in seconds. The default allows the slower camera to drop one frame."""
    return max_skew_ms / 1000 if max_skew_ms else max(1.5 / min(frame_rates), 0.05)


def is_thermal_leader(follow: FollowMode, frame_rates: FrameRates) -> bool:
    """Return whether `follow` selects the thermal camera. For `faster`, it must be 5% faster."""
    if follow == "faster":
        return frame_rates[0] > 1.05 * frame_rates[1]
    return follow == "thermal"


def make_pair(
    reference: CapturedFrame,
    candidate: CapturedFrame,
    is_reference_thermal: bool,
    max_skew_seconds: float,
) -> FramePair:
    """Return a pair at the time of `reference`.

    If `candidate` is more than `max_skew_seconds` away, it is omitted and its camera is `stale`.
    """
    is_within_skew = abs(reference.time - candidate.time) <= max_skew_seconds
    matched = candidate if is_within_skew else None
    state = State.OK if is_within_skew else State.STALE
    if is_reference_thermal:
        return FramePair(
            reference.time, reference.stamp_ns, reference, matched, visible_state=state
        )
    return FramePair(reference.time, reference.stamp_ns, matched, reference, thermal_state=state)
