"""A wrapper that reopens a sink after each failure."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from duskfuse.runtime.core.backoff import ExponentialBackoff
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import Sink

log = logging.getLogger(__name__)

# (initial delay, maximum delay).
SERVER_BACKOFF_SECONDS = 0.5, 0.5
DISK_BACKOFF_SECONDS = 2, 60
# The backoff is reset if a sink had been working for this long when it failed.
BACKOFF_RESET_SECONDS = 10


class RetryingSink(Sink[Frame]):
    """Reopens a sink with backoff after a failure. Meanwhile it drops frames and sets `fault`.

    Args:
        name: The name in logs and statuses.
        open_sink: Creates the wrapped sink.
        is_publisher: Whether the sink publishes to a server in real time, rather than to a disk.
        auto_restart: Whether to retry configuration errors too. If false, the constructor calls
            `open_sink`, and an `InputError` in the first write propagates.
    """

    def __init__(
        self,
        name: str,
        open_sink: Callable[[], Sink[Frame]],
        is_publisher: bool,
        auto_restart: bool,
    ) -> None:
        self.name = name
        self.is_realtime = is_publisher
        self._open_sink = open_sink
        self._sink = None if auto_restart else open_sink()
        self._retry_input_errors = auto_restart
        self._backoff = ExponentialBackoff(
            *(SERVER_BACKOFF_SECONDS if is_publisher else DISK_BACKOFF_SECONDS)
        )
        self._next_attempt_time = 0.0
        self._healthy_since = math.inf
        self._logged_faults: set[str] = set()  # Cleared by a successful write.
        self.fault = "not connected yet" if is_publisher else None

    def write(self, frame: Frame) -> None:
        if time.monotonic() < self._next_attempt_time:
            return
        try:
            self._sink = self._sink or self._open_sink()
            self._sink.write(frame)
            self.position = self._sink.position
        except Exception as error:
            if isinstance(error, InputError) and not self._retry_input_errors:
                raise
            self._handle_failure(error)
        else:
            if self.fault:
                message = "Publishing to %s" if self.is_realtime else "Resumed writing to %s"
                log.info(message, self.name)
                self._logged_faults.clear()
            self.fault = None
            self._healthy_since = min(self._healthy_since, time.monotonic())
        self._retry_input_errors = True

    def _handle_failure(self, error: Exception) -> None:
        self.fault = summarize_error(error)
        if self.fault not in self._logged_faults:
            prefix = "Cannot publish to" if self.is_realtime else "Cannot record to"
            log.warning("%s %s: %s. Retrying.", prefix, self.name, self.fault)
            self._logged_faults.add(self.fault)
        with suppress(Exception):  # Closing a failed sink may fail too.
            self.close()
        if time.monotonic() - self._healthy_since > BACKOFF_RESET_SECONDS:
            self._backoff.reset()
        self._next_attempt_time = time.monotonic() + self._backoff.get_next_delay(error)
        self._healthy_since = math.inf

    def close(self) -> None:
        sink = self._sink
        self._sink = None
        if sink:
            sink.close()
