"""Load shedding: one frame rate limit that all live rigs of a process share."""

import statistics
import threading

# The limit falls while the median packet waits longer than this for its decoder.
TARGET_DECODE_WAIT_SECONDS = 0.04
CONTROL_INTERVAL_SECONDS = 0.25
DECREASE_FACTOR = 0.85
INCREASE_PER_SECOND = 0.12
MIN_FRAME_FRACTION = 0.15


class LoadGovernor:
    """Lowers the fraction of frames that are checked and fused, until the decoders keep up.

    Every packet must be decoded, because later frames depend on it. If the decoders fell behind,
    their frames would be too old to use, and all of that work would be lost.
    """

    def __init__(self) -> None:
        self._frame_fraction = 1.0
        self._update_time = 0.0
        self._waits: list[float] = []
        self._lock = threading.Lock()

    def record_decode_wait(self, wait_seconds: float, now: float) -> None:
        """Record that a packet waited `wait_seconds` for its decoder, at the monotonic `now`."""
        with self._lock:
            self._waits.append(wait_seconds)
            if now - self._update_time < CONTROL_INTERVAL_SECONDS:
                return
            fraction = self.get_frame_fraction(now)
            if statistics.median(self._waits) > TARGET_DECODE_WAIT_SECONDS:
                fraction = min(fraction, self._frame_fraction) * DECREASE_FACTOR
            self._frame_fraction = max(fraction, MIN_FRAME_FRACTION)
            self._update_time = now
            self._waits = []

    def get_frame_fraction(self, now: float) -> float:
        """Return the fraction of its frames that each rig may process at the monotonic `now`."""
        return min(self._frame_fraction + INCREASE_PER_SECOND * abs(now - self._update_time), 1)


LOAD_GOVERNOR = LoadGovernor()


class FrameThrottle:
    """Spaces one consumer's frames to the fraction that `LOAD_GOVERNOR` allows."""

    def __init__(self) -> None:
        self._next_time = 0.0

    def is_ready(self, now: float) -> bool:
        """Return whether a frame may be processed at the monotonic `now`."""
        return now >= self._next_time

    def record_frame(self, now: float, frame_period: float) -> None:
        """Record that a frame of a camera with `frame_period` was processed at `now`."""
        fraction = LOAD_GOVERNOR.get_frame_fraction(now)
        # Waiting for the next frame delays each by up to a period, which the next one makes up.
        start_time = max(self._next_time, now - frame_period)
        self._next_time = start_time + frame_period / fraction if fraction < 1 else now
