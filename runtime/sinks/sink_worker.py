"""A worker thread and bounded queue for one sink."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic

from duskfuse.runtime.core.errors import DuskfuseError, summarize_error
from duskfuse.runtime.sinks.base import Sink, T

# A sink is reported as down while one write has taken longer than this.
STALL_TIMEOUT_SECONDS = 5
# How long `close` waits for one write if `drop_oldest` is set. The timeout for real-time sinks is
# short, because their last frame is expendable.
FILE_CLOSE_TIMEOUT_SECONDS = 30
REALTIME_CLOSE_TIMEOUT_SECONDS = 0.7
# A sink is lagging if the queue was full for more than this fraction of recent frames.
MAX_QUEUE_FULL_FRACTION = 0.2


class SinkWorker(Generic[T]):
    """Writes queued frames to a sink in its own thread, until `close` or the sink's first error.

    Args:
        sink: The sink, which the worker also closes.
        queue_size: The maximum number of queued frames.
        drop_oldest: Whether `put` drops the oldest frame of a full queue instead of blocking.
        on_delivered: Called in the worker thread with each frame that was written.

    Attributes:
        error: The exception that stopped the worker, or None.
        written_count: The number of frames written.
        dropped_count: The number of frames lost to a full queue, a fault or an error.
    """

    def __init__(
        self,
        sink: Sink[T],
        queue_size: int,
        drop_oldest: bool,
        on_delivered: Callable[[T], None] | None = None,
    ) -> None:
        self.sink = sink
        self.queue_size = queue_size
        self._drop_oldest = drop_oldest
        self._on_delivered = on_delivered
        self.error: Exception | None = None
        self.written_count = 0
        self.dropped_count = 0
        self._queue: deque[T] = deque()
        self._condition = threading.Condition()
        self._is_closing = False
        self._busy_since = math.inf  # The start of the current call to the sink. Infinite if idle.
        self._queue_full_fraction = 0.0  # An exponential moving average over about 100 frames.
        self._thread = threading.Thread(
            target=self._write_frames, name=f"sink {sink.name}", daemon=True
        )
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """The reason why the sink is not writing frames, or None if it is healthy."""
        if self.error:
            return summarize_error(self.error)
        is_stalled = time.monotonic() - self._busy_since > STALL_TIMEOUT_SECONDS
        return self.sink.fault or ("a write has stalled" if is_stalled else None)

    @property
    def is_lagging(self) -> bool:
        """Whether the sink is making progress, but is too slow for the frame rate."""
        return (
            self._queue_full_fraction > MAX_QUEUE_FULL_FRACTION
            and time.monotonic() - self._busy_since < 1
        )

    def get_status(self) -> dict[str, Any]:
        """Return the frame counts and the fault as JSON values."""
        fault = self.fault
        counts = {"written": self.written_count, "dropped": self.dropped_count}
        return counts | {"up": not fault, "reason": fault}

    def put(self, frame: T) -> None:
        """Queue `frame`. After `close` or an error, count it as dropped instead."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._drop_oldest or len(self._queue) < self.queue_size
            )
            is_full = len(self._queue) >= self.queue_size
            is_overrun = is_full and not self.fault
            self._queue_full_fraction += (is_overrun - self._queue_full_fraction) / 100
            while len(self._queue) >= self.queue_size:
                self._queue.popleft()
                self.dropped_count += 1
            if self._is_closing:
                self.dropped_count += 1
            else:
                self._queue.append(frame)
            self._condition.notify_all()

    def close(self) -> None:
        """Write the queued frames, then close the sink.

        With `drop_oldest`, a write that exceeds the close timeout is abandoned. That sets `error`,
        unless the sink is real-time.
        """
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        timeout_seconds = (
            REALTIME_CLOSE_TIMEOUT_SECONDS if self.sink.is_realtime else FILE_CLOSE_TIMEOUT_SECONDS
        )
        while self._thread.is_alive():
            self._thread.join(0.1)
            if self._drop_oldest and time.monotonic() - self._busy_since > timeout_seconds:
                self._discard_pending_frames()
                return

    def _discard_pending_frames(self) -> None:
        with self._condition:
            unwritten_count = len(self._queue) + 1  # Includes the frame in the blocked write.
            self.dropped_count += unwritten_count
            self._queue.clear()
        if not self.sink.is_realtime:
            self.error = DuskfuseError(
                f"Writing {self.sink.name} timed out after {FILE_CLOSE_TIMEOUT_SECONDS} s, so its "
                f"last {unwritten_count} frames were not written. Check the disk."
            )

    def _dequeue_frame(self) -> T | None:
        """Wait for the next frame. Return None if the worker is closing and the queue is empty."""
        with self._condition:
            self._busy_since = math.inf
            self._condition.wait_for(lambda: self._queue or self._is_closing)
            self._condition.notify_all()
            self._busy_since = time.monotonic()
            return self._queue.popleft() if self._queue else None

    def _write_frames(self) -> None:
        frame = None
        try:
            try:
                while (frame := self._dequeue_frame()) is not None:
                    self.sink.write(frame)
                    self._record_write(frame)
            finally:
                self.sink.close()
        except Exception as error:
            with self._condition:
                self.error = error.with_traceback(None)
                self._is_closing = True
                self.dropped_count += len(self._queue) + (frame is not None)
                self._queue.clear()
                self._condition.notify_all()

    def _record_write(self, frame: T) -> None:
        if self.sink.fault:
            with self._condition:
                self.dropped_count += 1
            return
        self.written_count += 1
        if self._on_delivered:
            self._on_delivered(frame)
