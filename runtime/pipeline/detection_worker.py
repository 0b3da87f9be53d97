"""Runs the detector on the newest frame in a background thread, and reports its health."""

import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from duskfuse.runtime.core.errors import summarize_error
from duskfuse.runtime.core.frames import MAX_TIME_GAP_SECONDS, DetectionResult

log = logging.getLogger(__name__)

DETECTOR_NICENESS = 15
# A result expires once the next inference has taken this long, or three times as long as the
# previous inference if that is longer.
RESULT_TTL_SECONDS = 1
# A slower detector is a fault, because a person could cross a zone between two of its frames.
MAX_INFERENCE_SECONDS = 3
# Frames wait for the detector only while their timestamps advance faster than this multiple of
# real time. It exceeds 1, so that a live source catches up after a stall.
MAX_UNTHROTTLED_SPEED = 1.3
TIMESTAMP_JITTER_SECONDS = 0.1

DetectionTask = Callable[[], DetectionResult]
# The future receives the result and the duration of the inference in seconds.
TimedFuture = Future[tuple[DetectionResult, float]]


class DetectionWorker:
    """Runs one `DetectionTask` at a time, in the caller's thread or in the background."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[tuple[DetectionTask, TimedFuture] | None] | None = None
        self._pending: TimedFuture | None = None
        self._is_pending_stale = False  # True if the request predates the last `reset`
        self._latest_result: DetectionResult | None = None
        self._error_message: str | None = None
        self._inference_seconds = 0.0
        # From a request until a frame collects its result, which is longer at a low frame rate.
        self._cycle_seconds = 0.0
        self._request_time = math.inf
        self._result_request_times: deque[float] = deque(maxlen=20)
        self._lead_seconds = 0.0  # how far the timestamps have run ahead of the clock
        self._previous_times: tuple[float, float] | None = None

    def run_task(self, task: DetectionTask) -> DetectionResult:
        """Run `task` in this thread, and return its result."""
        request_time = time.monotonic()
        result = task()
        self._result_request_times.append(request_time)
        return result

    def poll_result(
        self, make_task: Callable[[], DetectionTask], timestamp: float
    ) -> DetectionResult | None:
        """Submit the frame at `timestamp` if idle, and return the latest unexpired result.

        This blocks only for recorded frames that arrive faster than real time. They get about as
        many results as they would have had live.
        """
        deadline = self._compute_deadline(timestamp)
        self._collect_result(deadline)
        if not self._pending:
            self._request_time = time.monotonic()
            self._is_pending_stale = False
            self._pending = Future()
            self._get_request_queue().put((make_task(), self._pending))
            self._collect_result(deadline)
        max_age_seconds = max(RESULT_TTL_SECONDS, 3 * self._cycle_seconds) + self._cycle_seconds
        result = self._latest_result
        return result if result and timestamp - result.time <= max_age_seconds else None

    def _compute_deadline(self, timestamp: float) -> float:
        """Return the monotonic time until which the frame at `timestamp` may wait."""
        now = time.monotonic()
        previous_timestamp, previous_now = self._previous_times or (timestamp, now)
        self._previous_times = timestamp, now
        lead_change = (timestamp - previous_timestamp) / MAX_UNTHROTTLED_SPEED - (
            now - previous_now
        )
        self._lead_seconds = min(max(self._lead_seconds + lead_change, 0), MAX_TIME_GAP_SECONDS)
        return now + self._lead_seconds - TIMESTAMP_JITTER_SECONDS

    def _collect_result(self, deadline: float) -> None:
        future = self._pending
        if not (future and wait([future], max(deadline - time.monotonic(), 0)).done):
            return
        self._cycle_seconds = time.monotonic() - self._request_time
        self._latest_result = None
        error = future.exception()
        message = summarize_error(error) if error else None
        if message and message != self._error_message:
            log.error("The detector failed: %s. The stream continues without detections.", message)
        if not error:
            result, self._inference_seconds = future.result()
            self._latest_result = None if self._is_pending_stale else result
            self._result_request_times.append(self._request_time)
        self._error_message = message
        self._pending = None

    def _get_request_queue(self) -> "SimpleQueue[tuple[DetectionTask, TimedFuture] | None]":
        """Start the thread on first use. It exits when this worker is garbage-collected."""
        if not self._requests:
            self._requests = SimpleQueue()
            weakref.finalize(self, self._requests.put, None)
            threading.Thread(
                target=_run_requests, args=[self._requests], name="detector", daemon=True
            ).start()
        return self._requests

    def reset(self) -> None:
        """Discard the latest result, and that of any running task."""
        self._latest_result = None
        self._is_pending_stale = True

    @property
    def fault(self) -> str | None:
        """The reason why objects may be missed, or None. Any thread may read it."""
        pending = self._pending
        running_seconds = time.monotonic() - self._request_time if pending else 0
        if pending and pending.done():
            running_seconds = 0
        if max(running_seconds, self._inference_seconds) > MAX_INFERENCE_SECONDS:
            return self._error_message or (
                f"it takes over {MAX_INFERENCE_SECONDS} s for a frame. Free some CPU time, or use "
                "a smaller detector"
            )
        return self._error_message

    def get_rate_and_age(self) -> dict[str, Any]:
        """Return the recent results per second, and the age of the newest one's frame or None."""
        request_times = list(self._result_request_times)
        if not request_times:
            return {"fps": 0.0, "age_seconds": None}
        now = time.monotonic()
        fps = len(request_times) / (now - request_times[0])
        return {"fps": round(fps, 2), "age_seconds": round(now - request_times[-1], 3)}


def _run_requests(requests: "SimpleQueue[tuple[DetectionTask, TimedFuture] | None]") -> None:
    # On Linux, niceness is per thread, and threads that this thread starts inherit it.
    os.setpriority(os.PRIO_PROCESS, 0, max(DETECTOR_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    while request := requests.get():
        task, future = request
        start_time = time.monotonic()
        try:
            future.set_result((task(), time.monotonic() - start_time))
        except Exception as error:
            time.sleep(RESULT_TTL_SECONDS)
            future.set_exception(error)
        # A task references its stage, which could otherwise never be garbage-collected.
        del request, task, future
