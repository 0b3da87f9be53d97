"""The state machine of a live camera. It reads no clock: callers pass the monotonic time `now`.

| Event                  | State                                              |
|------------------------|----------------------------------------------------|
| No frame yet           | connecting                                         |
| Valid frame            | ok                                                 |
| No valid frame in time | stale or overloaded, according to the latest fault |
| Frozen frame           | frozen                                             |
| Connection failure     | lost                                               |
"""

import math

from duskfuse.runtime.core.frames import CameraFault, State

# A reconnect follows this long without frames. A thermal shutter pauses them for up to 3 s.
NO_FRAME_TIMEOUT_SECONDS = 6
# A new connection gets longer, because it may have to wait for a keyframe.
OPEN_TIMEOUT_SECONDS = 20
# This much time may pass between valid frames while the host cannot decode every frame.
OVERLOAD_TIMEOUT_SECONDS = 3
# An overloaded host may let a frame of any camera reach this age before it is fused.
OVERLOAD_FRAME_AGE_SECONDS = 0.5

CONNECTING_FAULT = CameraFault(State.CONNECTING, "no frame has been received yet")
NO_FRAMES_FAULT = CameraFault(State.STALE, "no frames are being received")


class CameraHealth:
    """Derives a camera's fault, and when to reconnect, from the events that are recorded.

    Attributes:
        buffer_seconds: The excess latency that a frame may have.
        frame_period: Seconds between frames, which `HealthMonitor` updates.
    """

    def __init__(self, buffer_seconds: float, frame_period: float) -> None:
        self.buffer_seconds = buffer_seconds
        self.frame_period = frame_period
        self._fault: CameraFault | None = CONNECTING_FAULT
        self._valid_capture_time = self._last_frame_time = self._last_overload_time = -math.inf
        self._open_time = self._fault_start_time = math.inf

    def record_open(self, now: float) -> None:
        """Record a new connection attempt. The previous fault remains until the next event."""
        self._open_time = now
        self._fault_start_time = math.inf

    def record_valid_frame(self, now: float, capture_time: float) -> None:
        """Record a usable frame that was captured at `capture_time`, and clear the fault."""
        self._fault = None
        self._fault_start_time = math.inf
        self._valid_capture_time = capture_time
        self._last_frame_time = now

    def record_dropped_frame(self, now: float, fault: CameraFault) -> None:
        """Record a frame that arrived but was dropped because of `fault`."""
        self._fault = fault
        self._last_frame_time = now
        self._fault_start_time = min(self._fault_start_time, now)
        if fault.state == State.FROZEN:  # The preceding frames were frozen too.
            self._valid_capture_time = -math.inf

    def record_failure(self, reason: str) -> None:
        """Record that the connection failed for `reason`, which makes the state `lost`."""
        self._fault = CameraFault(State.LOST, reason)
        self._valid_capture_time = -math.inf

    def record_overload(self, now: float) -> None:
        """Record that the host is not decoding this camera's frames in time."""
        self._last_overload_time = now

    def is_overloaded(self, now: float) -> bool:
        """Return whether an overload was recorded in the 0.5 s before `now`."""
        return now - self._last_overload_time < 0.5

    def has_recent_overload(self, now: float) -> bool:
        """Return whether an overload was recorded within `OVERLOAD_TIMEOUT_SECONDS` of `now`."""
        return now - self._last_overload_time < OVERLOAD_TIMEOUT_SECONDS

    def get_stale_timeout(self, now: float) -> float:
        """Return the age in seconds of the newest valid frame at which the camera is not ok."""
        overload_timeout = OVERLOAD_TIMEOUT_SECONDS if self.has_recent_overload(now) else 0
        return max(self._base_stale_timeout, overload_timeout)

    @property
    def max_frame_age(self) -> float:
        """The maximum age in seconds of a frame when it is used.

        Overload extends the stale timeout but not this limit, so the output pauses instead of
        showing old frames.
        """
        return max(self._base_stale_timeout, OVERLOAD_FRAME_AGE_SECONDS)

    @property
    def _base_stale_timeout(self) -> float:
        return max(3 * self.frame_period, self.frame_period + self.buffer_seconds)

    def get_fault(self, now: float) -> CameraFault | None:
        """Return the fault at `now`, or None if the camera is ok."""
        fault = self._fault
        if fault and fault.state in (State.LOST, State.CONNECTING):
            return fault
        if now - self._valid_capture_time < self.get_stale_timeout(now):
            return None
        if fault and now - self._last_frame_time < self.get_stale_timeout(now):
            return fault
        return NO_FRAMES_FAULT

    def get_reconnect_reason(self, now: float) -> str | None:
        """Return the reason to drop the connection at `now`, or None to keep the connection."""
        if self._last_frame_time < self._open_time:
            if now - self._open_time > OPEN_TIMEOUT_SECONDS:
                return f"no frame was received within {OPEN_TIMEOUT_SECONDS} s of connecting"
            return None
        no_frame_timeout = max(NO_FRAME_TIMEOUT_SECONDS, 2 * self.get_stale_timeout(now))
        if now - self._last_frame_time > no_frame_timeout:
            return NO_FRAMES_FAULT.reason
        if self._fault and now - self._fault_start_time > self._fault.reconnect_after_seconds:
            return self._fault.reason
        return None
