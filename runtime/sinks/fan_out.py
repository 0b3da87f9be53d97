"""Distribution of one rig's frames to all of its sinks."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from duskfuse.runtime.core.errors import summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import Sink, SinkClosedError
from duskfuse.runtime.sinks.recording_index import RecordingIndex
from duskfuse.runtime.sinks.sink_worker import SinkWorker

log = logging.getLogger(__name__)

# Queue sizes of file sinks, in frames. With live input, the queue holds as many frames as fit in
# `MAX_QUEUED_BYTES`, to absorb disk stalls.
RECORDED_QUEUE_SIZE = 3
MIN_LIVE_QUEUE_SIZE = 15
MAX_LIVE_QUEUE_SIZE = 300
# This counts only the fused images. Their source images take about twice as much in addition.
MAX_QUEUED_BYTES = 50 * 10**6


class FanOut:
    """Runs a `SinkWorker` for each sink.

    Args:
        sinks: The outputs. A real-time sink drops frames instead of blocking `put`.
        is_live: Whether the input is live. If so, no sink blocks `put`; otherwise file sinks do.
        on_delivered: Called in a sink's thread with each frame that the sink has written.

    Attributes:
        recording_index: The frames' positions in the first sink that is a recording, if any.
    """

    def __init__(
        self, sinks: Sequence[Sink[Frame]], is_live: bool, on_delivered: Callable[[Frame], None]
    ) -> None:
        self._is_live = is_live
        self._on_delivered = on_delivered
        self._recording_sink = next((sink for sink in sinks if sink.is_recording), None)
        self.recording_index = RecordingIndex() if self._recording_sink else None
        self.workers = [
            SinkWorker(
                sink,
                queue_size=1 if sink.is_realtime else RECORDED_QUEUE_SIZE,
                drop_oldest=is_live or sink.is_realtime,
                on_delivered=self._index_frame if sink is self._recording_sink else on_delivered,
            )
            for sink in sinks
        ]
        self._active_workers = list(self.workers)

    def _index_frame(self, frame: Frame) -> None:
        assert self.recording_index and self._recording_sink and self._recording_sink.position
        self.recording_index.add_position(frame.time, self._recording_sink.position)
        self._on_delivered(frame)

    def put(self, frame: Frame) -> bool:
        """Queue `frame` for every active sink, and remove the sinks that have failed.

        Returns:
            False if the stream should stop: the user closed a sink, a sink failed before its first
            successful write, or the last sink failed.
        """
        for worker in self._active_workers:
            if self._is_live and not worker.sink.is_realtime:
                frame_budget = MAX_QUEUED_BYTES // (3 * math.prod(frame.size))
                worker.queue_size = min(max(frame_budget, MIN_LIVE_QUEUE_SIZE), MAX_LIVE_QUEUE_SIZE)
            worker.put(frame)
        errors = {worker: worker.error for worker in self._active_workers if worker.error}
        self._active_workers = [worker for worker in self._active_workers if worker not in errors]
        for worker, error in errors.items():
            # A sink that has never written a frame is misconfigured, so fail at startup.
            if (
                isinstance(error, SinkClosedError)
                or not worker.written_count
                or not self._active_workers
            ):
                return False
            log.error("Continuing without %s: %s", worker.sink.name, summarize_error(error))
        return True

    @property
    def is_lagging(self) -> bool:
        """Whether any active sink is too slow for the frame rate."""
        return any(worker.is_lagging for worker in self._active_workers)

    def close(self) -> None:
        """Flush and close every sink. `raise_first_error` reports any failure."""
        for worker in self.workers:
            worker.close()

    def raise_first_error(self) -> None:
        """Raise the error of the first sink in `workers` that failed, except `SinkClosedError`."""
        for worker in self.workers:
            if worker.error and not isinstance(worker.error, SinkClosedError):
                raise worker.error

    def get_status(self) -> dict[str, Any]:
        """Return the frame counts and fault of each sink, keyed by its name."""
        return {worker.sink.name: worker.get_status() for worker in self.workers}
