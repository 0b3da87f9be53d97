"""Frame rate limiting by dropping frames."""

import math


class RateLimiter:
    """Admits one frame per period of `1 / fps` seconds. An infinite `fps` admits every frame."""

    def __init__(self, fps: float) -> None:
        self._period_seconds = 1 / fps
        self._next_deadline = -math.inf
        self._previous_timestamp = math.inf

    def admit_frame(self, timestamp: float) -> bool:
        """Return whether to keep the frame at `timestamp`, which is in seconds.

        The schedule restarts if `timestamp` jumps back by more than a period, or misses a period.
        """
        interval = timestamp - self._previous_timestamp
        self._previous_timestamp = timestamp
        has_jumped_back = interval < -self._period_seconds
        if not has_jumped_back:
            # A frame that is early by `tolerance` is still nearer the deadline than the next frame.
            tolerance = min(max(interval, 0), self._period_seconds) / 2
            if self._period_seconds and timestamp < self._next_deadline - tolerance:
                return False
        should_restart = has_jumped_back or timestamp >= self._next_deadline + self._period_seconds
        period_start = timestamp if should_restart else self._next_deadline
        self._next_deadline = period_start + self._period_seconds
        return True
