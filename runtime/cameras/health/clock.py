"""Mapping a camera's timestamps to the host's monotonic clock."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# A camera clock may lose this many seconds per second without adding to `excess_latency`, as long
# as `excess_latency` is below LATENCY_TOLERANCE_SECONDS.
MAX_CLOCK_DRIFT = 0.01
LATENCY_TOLERANCE_SECONDS = 0.2
# The clock scale is the number of host seconds per camera second.
MAX_CLOCK_SCALE = 8
MIN_CLOCK_SCALE = 1 / 4
# Latency that changes linearly over a window, by more than that window's growth threshold,
# indicates a different clock scale.
SHORT_WINDOW_SECONDS = 0.6
SHORT_WINDOW_GROWTH_SECONDS = 0.06
LONG_WINDOW_SECONDS = 3.0
LONG_WINDOW_GROWTH_SECONDS = 0.015
MIN_FIT_FRAMES = 6
FIT_INTERVAL_SECONDS = 0.1


def to_wall_clock_ns(monotonic_time: float) -> int:
    """Convert `monotonic_time` to Unix nanoseconds, using the wall clock's current setting."""
    return time.time_ns() - round((time.monotonic() - monotonic_time) * 1e9)


class FrameTiming(NamedTuple):
    """One frame's camera timestamp, host arrival time and excess latency, in seconds."""

    timestamp: float
    arrival_time: float
    excess_latency: float


class CameraClock:
    """Estimates capture times relative to the minimum-latency frame, ignoring jitter and backlog.

    A step in latency is classified as a transport delay. Linear growth is attributed to a slow
    camera clock, as in cameras that derive timestamps from a frame counter. `reset_latency`,
    `use_arrival_times` and `use_source_timestamps` override either classification.

    Attributes:
        excess_latency: Seconds by which the latest frame's latency exceeds the minimum.
        clock_offset: Seconds of latency that were attributed to the camera clock. They would be
            part of `excess_latency` if that clock were accurate.
        timestamp_interval: Seconds between the last two timestamps.
    """

    def __init__(self, buffer_seconds: float, clock_offset: float = 0) -> None:
        self.excess_latency = 0.0
        self.clock_offset = clock_offset
        self.timestamp_interval = 0.0
        self._buffer_seconds = buffer_seconds
        self._clock_scale = 1.0
        self._last_timestamp = math.inf
        self._last_arrival_time = 0.0
        self._last_fit_time = -math.inf
        self._timings: deque[FrameTiming] = deque(maxlen=1024)

    def estimate_capture_time(self, timestamp: float, arrival_time: float) -> float | None:
        """Return the monotonic capture time of a frame, or None if its age is unknown.

        `timestamp` is on the camera's clock, and `arrival_time` is on the monotonic clock.
        """
        timestamp_interval = timestamp - self._last_timestamp
        arrival_interval = arrival_time - self._last_arrival_time
        if timestamp_interval == 0:
            return None
        self._last_timestamp = timestamp
        self._last_arrival_time = arrival_time
        if timestamp_interval < 0:  # This is the first frame, or the camera clock was set back.
            self._timings.clear()
            return None
        self.timestamp_interval = timestamp_interval
        unscaled_latency = self.excess_latency + arrival_interval - timestamp_interval
        allowed_drift = MAX_CLOCK_DRIFT * (self.excess_latency < LATENCY_TOLERANCE_SECONDS)
        expected_interval = timestamp_interval * (self._clock_scale + allowed_drift)
        latency = self.excess_latency + arrival_interval - expected_interval
        # Frames that were buffered before the connection arrive in a burst, with falling latency.
        burst_threshold = -timestamp_interval * max(self._clock_scale - 0.5, self._clock_scale / 2)
        is_burst = latency < burst_threshold
        self.excess_latency = max(latency, 0)
        self._timings.append(FrameTiming(timestamp, arrival_time, self.excess_latency))
        if arrival_time - self._last_fit_time >= FIT_INTERVAL_SECONDS:
            self._last_fit_time = arrival_time
            self._update_clock_scale()
        self.clock_offset = max(self.clock_offset + unscaled_latency - self.excess_latency, 0)
        return None if is_burst else arrival_time - self.excess_latency

    def reset_latency(self) -> None:
        """Move `excess_latency` into `clock_offset` after the camera clock has paused."""
        self.clock_offset += self.excess_latency
        self.excess_latency = 0
        self._timings.clear()

    def use_arrival_times(self) -> None:
        """Zero `excess_latency` and `clock_offset` when the frames are known to be on time."""
        self.excess_latency = self.clock_offset = 0
        self._timings.clear()

    def use_source_timestamps(self) -> None:
        """Move `clock_offset` into `excess_latency` when the timestamps are known to be right."""
        self.excess_latency += self.clock_offset
        self.clock_offset = 0
        self._clock_scale = 1.0
        self._timings.clear()

    def _update_clock_scale(self) -> None:
        timings = self._timings
        newest = timings[-1]
        while (
            len(timings) > MIN_FIT_FRAMES
            and newest.arrival_time - timings[1].arrival_time > LONG_WINDOW_SECONDS
        ):
            timings.popleft()
        for window_seconds, min_growth in (
            (SHORT_WINDOW_SECONDS, SHORT_WINDOW_GROWTH_SECONDS),
            (LONG_WINDOW_SECONDS, LONG_WINDOW_GROWTH_SECONDS),
        ):
            history_seconds = newest.arrival_time - timings[0].arrival_time
            if len(timings) < MIN_FIT_FRAMES or history_seconds < window_seconds:
                return
            frame_count = sum(
                newest.arrival_time - timing.arrival_time <= window_seconds for timing in timings
            )
            window = list(timings)[-max(frame_count, MIN_FIT_FRAMES) :]
            first, last, growth = self._measure_linear_growth(window)
            if abs(growth) <= min_growth:
                continue
            scale = self._clock_scale + growth / (last.timestamp - first.timestamp)
            # A return toward scale 1 is always accepted, because an outdated scale would distort
            # a real delay.
            if growth > 0:
                is_clock_error = (
                    scale < 1 + MAX_CLOCK_DRIFT or first.excess_latency <= self._buffer_seconds
                )
            else:
                has_no_backlog = (
                    window_seconds == LONG_WINDOW_SECONDS
                    and first.excess_latency < SHORT_WINDOW_GROWTH_SECONDS
                )
                is_clock_error = scale > 1 - MAX_CLOCK_DRIFT or has_no_backlog
            if is_clock_error and MIN_CLOCK_SCALE <= scale <= MAX_CLOCK_SCALE:
                self._clock_scale = 1.0 if abs(scale - 1) < MAX_CLOCK_DRIFT else scale
                elapsed = scale * (newest.timestamp - first.timestamp)
                self.excess_latency = max(
                    first.excess_latency + newest.arrival_time - first.arrival_time - elapsed, 0
                )
                timings.clear()
                return

    def _measure_linear_growth(
        self, window: Sequence[FrameTiming]
    ) -> tuple[FrameTiming, FrameTiming, float]:
        """Return the minimum-latency frames of the outer thirds of `window`, and their difference.

        The latency difference is reported as 0 unless the minimum-latency frame of the middle
        third lies on the line between those two frames.
        """

        def compute_latency(timing: FrameTiming) -> float:
            return timing.arrival_time - self._clock_scale * timing.timestamp

        third = len(window) // 3
        first = min(window[:third], key=compute_latency)
        middle = min(window[third:-third], key=compute_latency)
        last = min(window[-third:], key=compute_latency)
        growth = compute_latency(last) - compute_latency(first)
        fraction = (middle.timestamp - first.timestamp) / (last.timestamp - first.timestamp)
        residual = compute_latency(middle) - compute_latency(first) - fraction * growth
        is_linear = abs(residual) < 0.15 * abs(growth) and 0.25 < fraction < 0.75
        return first, last, growth if is_linear else 0
