"""Event writers. They queue events in memory during an outage, and never block the frame loop."""

import json
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from duskfuse.runtime.core.errors import summarize_error
from duskfuse.runtime.core.urls import redact_credentials
from duskfuse.runtime.service.events.payloads import EventPayload, ZoneStates

log = logging.getLogger(__name__)

MAX_PENDING_EVENTS = 10_000
RETRY_INTERVAL_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = 3
DISCONNECT_TIMEOUT_SECONDS = 1


class EventWriter:
    """Delivers events on a background thread, in order and at least once.

    Attributes:
        name: The destination without credentials, for logs and status.
        fault: The cause of the current outage, or None.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.fault: str | None = None
        self._lock = threading.RLock()
        self._pending_lines: deque[str] = deque()
        self._recent_ids: deque[str] = deque(maxlen=MAX_PENDING_EVENTS)
        self._written_count = 0
        self._dropped_count = 0
        self._close_deadline = math.inf
        self._is_closed = False
        self._wake_event = threading.Event()
        self._done_event = threading.Event()
        threading.Thread(target=self._run_worker, name="events", daemon=True).start()

    def _update_destination(self) -> None:
        """Check the destination and call `_deliver_pending_lines`, or raise an exception."""
        raise NotImplementedError

    def _disconnect(self) -> None:
        """Release the destination, after the last `_update_destination`."""

    def __call__(self, event: EventPayload) -> None:
        """Queue `event`, unless a recent event had the same `id`.

        Beyond `MAX_PENDING_EVENTS`, the oldest waiting event is dropped.
        """
        self._queue_event(event, self._pending_lines.append)

    def set_zone_states(self, states: ZoneStates) -> None:
        """Replace the states of all zones, if the destination stores them. This never blocks."""

    def _queue_event(self, event: EventPayload, insert_line: Callable[[str], None]) -> None:
        line = json.dumps(event)
        with self._lock:
            if event_id := event.get("id"):
                if event_id in self._recent_ids:
                    return
                self._recent_ids.append(event_id)
            if len(self._pending_lines) > MAX_PENDING_EVENTS:
                del self._pending_lines[1]  # The worker may be delivering index 0.
                self._dropped_count += 1
            insert_line(line)
            if self._is_closed:
                self._discard_pending_lines()
        self._wake_worker()

    def _wake_worker(self) -> None:
        if not self.fault:  # During an outage, the worker keeps to its retry interval.
            self._wake_event.set()

    def _run_worker(self) -> None:
        while time.monotonic() < self._close_deadline:
            self._wake_event.clear()
            is_closing = self._close_deadline < math.inf
            had_fault = bool(self.fault)
            try:
                self._update_destination()
            except Exception as error:  # Any type, because a dead worker would still report `up`.
                self._set_fault(describe_error(error))
            else:
                self._set_fault(None)
            # A new fault may be a stale connection, so it gets one retry even with an empty queue.
            if is_closing and not self._pending_lines and (had_fault or not self.fault):
                break
            remaining_seconds = self._close_deadline - time.monotonic()
            self._wake_event.wait(min(RETRY_INTERVAL_SECONDS, remaining_seconds))
        try:
            self._disconnect()
        except Exception as error:
            log.warning("Cannot close %s: %s.", self.name, describe_error(error))
        self._done_event.set()

    def _deliver_pending_lines(self, deliver_line: Callable[[str], None]) -> None:
        while True:
            with self._lock:
                if not self._pending_lines:
                    return
                line = self._pending_lines[0]
            deliver_line(line)
            with self._lock:
                if self._is_closed:
                    return
                self._pending_lines.popleft()
                self._written_count += 1

    def _set_fault(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            log.warning("Cannot send events to %s: %s. Queuing them for retry.", self.name, fault)
        elif self.fault and not fault:
            log.info("Sending events to %s again", self.name)
        self.fault = fault

    def _discard_pending_lines(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._pending_lines:
                log.error("Not sent to %s: %s", self.name, self._pending_lines[0])
                self._pending_lines.popleft()
                self._dropped_count += 1

    def get_status(self) -> dict[str, Any]:
        """Return the event counts and the current fault, with the keys of a sink's status."""
        fault = self.fault
        return {
            "written": self._written_count,
            "dropped": self._dropped_count,
            "up": not fault,
            "reason": fault,
        }

    def close(self) -> int:
        """Call `close_writers` for this writer alone."""
        return close_writers([self])


def close_writers(writers: Sequence[EventWriter]) -> int:
    """Flush `writers` concurrently for up to `CLOSE_TIMEOUT_SECONDS`, and stop them.

    Undelivered events are logged, also after a `KeyboardInterrupt`. Repeated calls do not block.

    Returns:
        The count of undelivered events.
    """
    open_writers = [writer for writer in writers if not writer._is_closed]
    deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
    try:
        for writer in open_writers:
            writer._close_deadline = deadline
            writer._wake_event.set()
        for writer in open_writers:
            writer._done_event.wait(deadline + DISCONNECT_TIMEOUT_SECONDS - time.monotonic())
    finally:
        for writer in writers:
            writer._discard_pending_lines()
    return sum(writer._dropped_count for writer in writers)


def describe_error(error: Exception) -> str:
    """Return a summary of `error` without credentials, with its type unless it is an `OSError`."""
    summary = redact_credentials(summarize_error(error))
    return summary if isinstance(error, OSError) else f"{type(error).__name__}: {summary}"


class JsonLinesEventWriter(EventWriter):
    """Appends events to `path`. Each event reopens the file, so it can be rotated at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(str(path))

    def _update_destination(self) -> None:
        self._path.open("a+b").close()
        self._deliver_pending_lines(self._append_line)

    def _append_line(self, line: str) -> None:
        with self._path.open("a+b", buffering=0) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            has_truncated_line = size_bytes and os.pread(file.fileno(), 1, size_bytes - 1) != b"\n"
            separator = b"\n" if has_truncated_line else b""
            data = separator + line.encode() + b"\n"
            if file.write(data) < len(data):
                raise OSError("the disk is full")
            os.fsync(file.fileno())
