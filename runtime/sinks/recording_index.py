"""The positions of a stream's recent frames in its recording."""

import threading
import time
from collections import deque

from duskfuse.runtime.sinks.base import RecordingPosition

MAX_FRAME_COUNT = 2000


class RecordingIndex:
    """Maps frame times to positions. A sink's thread adds them, and another thread waits."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, RecordingPosition]] = deque(maxlen=MAX_FRAME_COUNT)
        self._condition = threading.Condition()

    def add_position(self, frame_time: float, position: RecordingPosition) -> None:
        """Record that the frame at `frame_time` has been written at `position`."""
        with self._condition:
            self._entries.append((frame_time, position))
            self._condition.notify_all()

    def find_position(self, frame_time: float, deadline: float) -> RecordingPosition | None:
        """Return the position of the first recorded frame at or after `frame_time`.

        Return None if none has been written by the monotonic time `deadline`.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._entries and self._entries[-1][0] >= frame_time,
                deadline - time.monotonic(),
            )
            return next((entry[1] for entry in self._entries if entry[0] >= frame_time), None)
