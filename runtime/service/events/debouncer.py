"""Debouncing of a per-frame condition into one start event and one end event."""


class Debouncer:
    """A boolean, `is_active`, that ignores brief changes of its input in either direction."""

    def __init__(self) -> None:
        self.is_active = False
        self._mismatch_start_time: float | None = None

    def update_state(
        self, condition: bool | None, timestamp: float, debounce_seconds: float
    ) -> bool:
        """Set `is_active` to `condition` once they have differed for `debounce_seconds`.

        A `condition` of None is unknown, and restarts that interval. `timestamp` is in seconds.
        Return True if `is_active` changed.
        """
        if condition is None or condition == self.is_active:
            self._mismatch_start_time = None
            return False
        if self._mismatch_start_time is None or timestamp < self._mismatch_start_time:
            self._mismatch_start_time = timestamp
        if timestamp - self._mismatch_start_time < debounce_seconds:
            return False
        self.is_active = condition
        self._mismatch_start_time = None
        return True


class AlarmDebouncer(Debouncer):
    """A `Debouncer` with the intervals of an alarm.

    If `are_frames_unrelated`, as in a directory of stills, one frame starts the alarm.
    """

    START_SECONDS = 0.06
    END_SECONDS = 2.0
    # Sparser samples start an alarm at once, because its cause may be gone by the next.
    SPARSE_INTERVAL_SECONDS = 0.5

    def __init__(self, are_frames_unrelated: bool) -> None:
        super().__init__()
        self._are_frames_unrelated = are_frames_unrelated
        self._previous_timestamp: float | None = None

    def update_alarm(self, condition: bool | None, timestamp: float, fps: float) -> bool:
        """Call `update_state` for a sample of a stream that has the nominal rate `fps`."""
        previous_timestamp = self._previous_timestamp
        self._previous_timestamp = timestamp
        interval = 1 / fps if previous_timestamp is None else timestamp - previous_timestamp
        is_sparse = self._are_frames_unrelated or interval > self.SPARSE_INTERVAL_SECONDS
        start_seconds = 0 if is_sparse else self.START_SECONDS
        debounce_seconds = self.END_SECONDS if self.is_active else start_seconds
        return self.update_state(condition, timestamp, debounce_seconds)
