"""One live camera: its reader thread, its recent frames and its reconnect loop."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from duskfuse.runtime.cameras import rig
from duskfuse.runtime.cameras.health.clock import to_wall_clock_ns
from duskfuse.runtime.cameras.health.monitor import HealthMonitor
from duskfuse.runtime.cameras.health.state import (
    CONNECTING_FAULT,
    OVERLOAD_FRAME_AGE_SECONDS,
    CameraHealth,
)
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.backoff import ExponentialBackoff
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import CameraFault, CapturedFrame, State

log = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 1.0
MAX_HUNG_READERS = 3
# Frames are retained this much longer than the maximum lag of the peer camera.
HISTORY_MARGIN_SECONDS = 0.2


class LiveCamera:
    """Reads `source` on a background thread, and reconnects indefinitely after failures.

    Attributes:
        recent_captures: Valid frames, oldest first. `frame_condition` guards them, and is
            notified for each new frame.
        frame_count: The number of valid frames over all connections.
        peer_camera: The rig's other camera, which the owner sets.
        setup_error: The `InputError` that ended the first connection attempt, if any.
        has_ended: Whether the source has raised `EOFError`, which stops reconnection.
    """

    def __init__(
        self, source: Source, config: rig.CameraConfig, frame_condition: threading.Condition
    ) -> None:
        self.source = source
        self.config = config
        self._frame_condition = frame_condition
        self.name = config.name or source.name
        self.recent_captures: deque[CapturedFrame] = deque()
        self.health = CameraHealth(
            config.get_buffer_seconds(source.buffer_ms), 1 / (config.fps or source.fps)
        )
        self.monitor = HealthMonitor(config, self.name, self.health)
        self.frame_count = self.reconnect_count = 0
        self.peer_camera: LiveCamera = self
        self.setup_error: InputError | None = None
        self.has_ended = False
        self._capture_listener: Callable[[CapturedFrame], None] | None = None
        self._last_attempt_error: Exception | None = None
        self._last_logged_state = State.CONNECTING
        self._logged_faults: set[CameraFault] = set()  # Cleared when the camera recovers.
        self._active_reader: threading.Thread | None = None
        # This lock prevents an abandoned reader from updating `monitor` and `health`.
        self._monitor_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._supervisor = threading.Thread(target=self._run_supervisor, name="camera", daemon=True)

    def start(self) -> None:
        """Start the supervisor thread, which connects to the source."""
        self._supervisor.start()

    def stop(self) -> None:
        """Signal the threads to stop, without waiting for them."""
        self._stop_event.set()

    def join(self) -> None:
        """Wait up to 1 s for the supervisor thread to exit after `stop`."""
        self._supervisor.join(1)

    def set_capture_listener(self, listener: Callable[[CapturedFrame], None]) -> None:
        """Call `listener` with each recent frame and each later valid frame. It must not block."""
        with self._frame_condition:
            for capture in self.recent_captures:
                listener(capture)
            self._capture_listener = listener

    def get_fault(self, now: float) -> CameraFault | None:
        """Return the fault at monotonic time `now`, or None if the camera is ok."""
        # `health` becomes ok shortly before the first frame reaches `recent_captures`.
        return self.health.get_fault(now) or (None if self.recent_captures else CONNECTING_FAULT)

    def log_state_change(self, fault: CameraFault | None) -> None:
        """Log each distinct `fault` once per outage, and the recovery when `fault` is None."""
        if not fault:
            if self._last_logged_state != State.OK:
                log.info("Camera %s is ok", self.name)
            self._logged_faults.clear()
        elif fault not in self._logged_faults and fault.state != State.CONNECTING:
            suffix = ". Retrying." if fault.state == State.LOST else ""
            log.warning("Camera %s is %s: %s%s", self.name, fault.state, fault.reason, suffix)
            self._logged_faults.add(fault)
        self._last_logged_state = fault.state if fault else State.OK

    def _run_supervisor(self) -> None:
        # A hung read cannot be interrupted, so each attempt gets a thread that can be abandoned.
        readers: list[threading.Thread] = []
        backoff = ExponentialBackoff(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        while not (self._stop_event.is_set() or self.has_ended):
            readers = [reader for reader in readers if reader.is_alive()]
            if len(readers) < MAX_HUNG_READERS:
                previous_frame_count = self.frame_count
                readers.append(
                    threading.Thread(target=self._read_source, name="reader", daemon=True)
                )
                self._supervise_reader(readers[-1])
                if self.frame_count > previous_frame_count:
                    backoff.reset()
            if not self._stop_event.wait(backoff.get_next_delay(self._last_attempt_error)):
                self.reconnect_count += 1
        for reader in readers:
            reader.join(0.3)

    def _supervise_reader(self, reader: threading.Thread) -> None:
        """Run `reader` until it exits, `health` requests a reconnect or the camera stops."""
        with self._monitor_lock:
            self._active_reader = reader
            self._last_attempt_error = None
            self.monitor.reset_connection(time.monotonic())
        reader.start()
        while reader.is_alive() and not self._stop_event.is_set():
            reader.join(0.1)
            with self._monitor_lock:
                now = time.monotonic()
                if reader.is_alive() and (reason := self.health.get_reconnect_reason(now)):
                    self.health.record_failure(reason)
                    break
        with self._monitor_lock:
            self._active_reader = None

    def _read_source(self) -> None:
        reason = "the stream ended"
        error = None
        try:
            with closing(self.source.iter_captures()) as captures:
                for capture in captures:
                    with self._monitor_lock:
                        if self._active_reader is not threading.current_thread():
                            return
                        if valid_capture := self.monitor(capture, time.monotonic()):
                            stamp_ns = to_wall_clock_ns(valid_capture.time)
                            self._publish_capture(replace(valid_capture, stamp_ns=stamp_ns))
        except EOFError:
            self.has_ended = True
            reason = "the file ended"
        except Exception as source_error:  # No camera input may terminate the output stream.
            reason = summarize_error(source_error)
            error = source_error.with_traceback(None)
        with self._monitor_lock:
            if self._active_reader is threading.current_thread():
                self._last_attempt_error = error
                self.health.record_failure(reason)
                if isinstance(error, InputError) and not (self.frame_count or self.reconnect_count):
                    self.setup_error = error

    def _publish_capture(self, capture: CapturedFrame) -> None:
        peer = self.peer_camera
        max_peer_lag = (
            peer.health.buffer_seconds + max(0, peer.config.delay_ms - self.config.delay_ms) / 1000
        )
        if peer.health.has_recent_overload(capture.arrival_time):
            max_peer_lag += OVERLOAD_FRAME_AGE_SECONDS
        with self._frame_condition:
            history = self.recent_captures
            # Capture times step backward when the clock estimate is corrected.
            while history and history[-1].time >= capture.time:
                history.pop()
            history.append(capture)
            while history[0].time < capture.time - max_peer_lag - HISTORY_MARGIN_SECONDS:
                history.popleft()
            self.frame_count += 1
            self._frame_condition.notify_all()
            if self._capture_listener:
                self._capture_listener(capture)
