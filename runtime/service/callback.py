"""Runs the user's `on_frame` callback so that an exception or a hang cannot stop the stream."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.urls import redact_credentials

log = logging.getLogger(__name__)

FrameCallback = Callable[[str, Frame], object]

LIVE_CALLBACK_TIMEOUT_SECONDS = 0.5
RECORDED_CALLBACK_TIMEOUT_SECONDS = 5.0
# Timeouts and exceptions are rate-limited separately.
MIN_LOG_INTERVAL_SECONDS = 60


class CallbackWorker:
    """Calls `on_frame(rig_name, frame)` on a worker thread, and waits up to `timeout_seconds`.

    The callback receives a copy of the fused image, so a partially drawn image never reaches
    a sink.
    """

    def __init__(self, on_frame: FrameCallback, rig_name: str, timeout_seconds: float) -> None:
        self._on_frame = on_frame
        self._rig_name = rig_name
        self._timeout_seconds = timeout_seconds
        self._frame_queue: SimpleQueue[tuple[Frame, Future[bool]] | None] = SimpleQueue()
        self._call_future: Future[bool] | None = None
        self._last_call_timed_out = False
        self._last_call_raised = False
        self._error_count = 0
        self._missed_frame_count = 0
        self._next_log_times: dict[str, float] = {}
        threading.Thread(target=self._run_worker, name="callback", daemon=True).start()

    def __call__(self, frame: Frame) -> Frame:
        """Return the callback's copy of `frame`, or `frame` if the callback is busy or fails."""
        if not self._call_future or self._call_future.done():
            # After a timeout, frames do not wait until a call has finished in time again.
            timeout_seconds = 0 if self._last_call_timed_out else self._timeout_seconds
            frame_copy = replace(frame, lazy_image=LazyImage.from_array(frame.fused.copy()))
            self._call_future = Future()
            self._frame_queue.put((frame_copy, self._call_future))
            if wait([self._call_future], timeout_seconds).done:
                if self._call_future.result():
                    return frame_copy
            elif timeout_seconds:
                self._last_call_timed_out = True
                self._log_failure("timeout", f"timed out after {timeout_seconds:g} s")
        self._missed_frame_count += 1
        return frame

    def _run_worker(self) -> None:
        while request := self._frame_queue.get():
            frame, call_future = request
            start_time = time.monotonic()
            try:
                self._on_frame(self._rig_name, frame)
                self._last_call_raised = False
            except BaseException:  # SystemExit would otherwise end this thread silently.
                self._last_call_raised = True
                self._error_count += 1
                self._log_failure("exception", "raised", _redact_lines(traceback.format_exc()))
            self._last_call_timed_out = time.monotonic() - start_time > self._timeout_seconds
            call_future.set_result(not self._last_call_raised)

    def _log_failure(self, failure_type: str, description: str, details: str = "") -> None:
        now = time.monotonic()
        if now >= self._next_log_times.get(failure_type, now):
            self._next_log_times[failure_type] = now + MIN_LOG_INTERVAL_SECONDS
            log.error(
                "on_frame %s for %s. The affected frames are output unmodified.%s",
                description,
                self._rig_name,
                details,
            )

    def close(self) -> None:
        """Tell the worker thread to exit, without waiting for a call in progress."""
        self._frame_queue.put(None)

    def get_status(self) -> dict[str, Any]:
        """Return whether the last call succeeded, and the counts of errors and missed frames."""
        is_up = not (self._last_call_timed_out or self._last_call_raised)
        return {"up": is_up, "errors": self._error_count, "missed": self._missed_frame_count}


def _redact_lines(text: str) -> str:
    return "".join(f"\n{redact_credentials(line)}" for line in text.splitlines())
