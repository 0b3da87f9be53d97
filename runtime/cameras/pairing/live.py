"""Pairing two live cameras. Old frames are skipped, so a slow consumer builds no backlog."""

import math
import threading
import time
from collections.abc import Generator
from typing import Any

from duskfuse.runtime.cameras.health.camera import LiveCamera
from duskfuse.runtime.cameras.health.clock import to_wall_clock_ns
from duskfuse.runtime.cameras.health.motion import CellMapping
from duskfuse.runtime.cameras.load import LOAD_GOVERNOR, FrameThrottle
from duskfuse.runtime.cameras.pairing.rules import (
    FrameRates,
    get_max_skew_seconds,
    is_thermal_leader,
    make_pair,
)
from duskfuse.runtime.cameras.rig import Alignment, Rig
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.constants import FollowMode
from duskfuse.runtime.core.frames import CapturedFrame, FramePair, State

# The first pair waits this long for both cameras, so that the first output has the right size.
STARTUP_TIMEOUT_SECONDS = 5
# Pairs without captures are emitted at this interval while neither camera is ok.
NO_SIGNAL_INTERVAL_SECONDS = 0.1
# A rig counts as overloaded below this fraction of its frames.
MIN_FULL_RATE_FRACTION = 0.9


class LiveSynchronizer:
    """Pairs each frame of the leader, which `follow` selects, with the other camera's nearest.

    Attributes:
        cameras: The thermal camera, then the visible camera.
        should_retry_setup_errors: If False, `run` raises a camera's `setup_error`.
    """

    def __init__(self, thermal: Source, visible: Source, rig: Rig, follow: FollowMode) -> None:
        self.should_retry_setup_errors = False
        self._frame_condition = threading.Condition()
        self._sources_and_configs = (thermal, rig.thermal), (visible, rig.visible)
        self._max_skew_ms = rig.max_skew_ms
        self._follow = follow
        self._registration = rig.alignment, rig.is_registered(is_live=True, force_registered=False)
        self._reset_cameras()

    def _reset_cameras(self) -> None:
        self.cameras = [
            LiveCamera(source, config, self._frame_condition)
            for source, config in self._sources_and_configs
        ]
        for camera, peer in zip(self.cameras, self.cameras[::-1], strict=True):
            camera.peer_camera = peer
            camera.monitor.peer_motion = peer.monitor.motion
        self._update_cell_mappings()
        self._last_pair: FramePair = FramePair(-math.inf, 0, None, None)
        self._last_emit_time = -math.inf
        self._throttle = FrameThrottle()
        # Each value is the number of the camera's captures that pairs have used, and the latest.
        self._usage: dict[LiveCamera, tuple[int, CapturedFrame | None]] = dict.fromkeys(
            self.cameras, (0, None)
        )

    def set_alignment(self, alignment: Alignment | None, is_registered: bool) -> None:
        """Set the `alignment` by which the health monitors compare the two cameras' motion.

        `is_registered` means that the images correspond without an alignment.
        """
        if alignment is not self._registration[0] or is_registered != self._registration[1]:
            self._registration = alignment, is_registered
            self._update_cell_mappings()

    def _update_cell_mappings(self) -> None:
        thermal, visible = self.cameras
        thermal.monitor.cell_mapping = CellMapping(*self._registration, is_peer_thermal=False)
        visible.monitor.cell_mapping = CellMapping(*self._registration, is_peer_thermal=True)

    @property
    def fps(self) -> float:
        """The measured frame rate of the camera that `follow` selects."""
        thermal_fps, visible_fps = self._frame_rates
        fps_by_camera = {"thermal": thermal_fps, "visible": visible_fps}
        return fps_by_camera.get(self._follow, max(thermal_fps, visible_fps))

    @property
    def _frame_rates(self) -> FrameRates:
        return 1 / self.cameras[0].health.frame_period, 1 / self.cameras[1].health.frame_period

    @property
    def is_overloaded(self) -> bool:
        """Whether load is being shed, or the host is behind in decoding either camera."""
        now = time.monotonic()
        is_shedding = LOAD_GOVERNOR.get_frame_fraction(now) < MIN_FULL_RATE_FRACTION
        return is_shedding or any(camera.health.is_overloaded(now) for camera in self.cameras)

    def get_status(self) -> list[dict[str, Any]]:
        """Return `state`, `reason`, `dropped` and `reconnects` for each of `cameras`."""
        with self._frame_condition:
            return [self._get_camera_status(camera) for camera in self.cameras]

    def _get_camera_status(self, camera: LiveCamera) -> dict[str, Any]:
        fault = camera.get_fault(time.monotonic())
        used_count, last_used = self._usage.get(camera, (0, None))
        pending_count = sum(capture is not last_used for capture in camera.recent_captures)
        return {
            "state": (fault.state if fault else State.OK).value,
            "reason": fault and fault.reason,
            "dropped": camera.frame_count - used_count - pending_count,
            "reconnects": camera.reconnect_count,
        }

    def run(self, closed_event: threading.Event) -> Generator[FramePair, None, None]:
        """Start the cameras, and yield pairs until `closed_event` is set or a source ends.

        Closing the generator stops the cameras.

        Raises:
            InputError: A camera has a `setup_error`, and `should_retry_setup_errors` is False.
        """
        with self._frame_condition:
            self._reset_cameras()
        for camera in self.cameras:
            camera.start()
        startup_deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        try:
            while not (closed_event.is_set() or any(camera.has_ended for camera in self.cameras)):
                with self._frame_condition:
                    now = time.monotonic()
                    faults = {camera: camera.get_fault(now) for camera in self.cameras}
                    states = {
                        camera: fault.state if fault else State.OK
                        for camera, fault in faults.items()
                    }
                    for camera in self.cameras:
                        if camera.setup_error and not self.should_retry_setup_errors:
                            raise camera.setup_error
                    is_awaiting_first_frame = any(
                        not camera.frame_count and state != State.LOST
                        for camera, state in states.items()
                    )
                    is_starting = is_awaiting_first_frame and now < startup_deadline
                    pair = None if is_starting else self._select_pair(now, states)
                    if not pair:
                        self._frame_condition.wait(self._get_poll_interval(now))
                        continue
                    self._consume_pair(pair, now)
                startup_deadline = 0
                for camera, fault in faults.items():
                    camera.log_state_change(fault)
                yield pair
        finally:
            for camera in self.cameras:
                camera.stop()
            for camera in self.cameras:
                camera.join()

    def _get_poll_interval(self, now: float) -> float:
        """Return the longest wait for a frame. It is short only if a deadline may pass."""
        newest_times = [
            camera.recent_captures[-1].time for camera in self.cameras if camera.recent_captures
        ]
        is_idle = newest_times and max(newest_times) <= self._last_pair.time
        return 0.1 if is_idle and now - self._last_emit_time < 0.1 else 0.02

    def _select_pair(self, now: float, states: dict[LiveCamera, State]) -> FramePair | None:
        """Return the newest pair that is ready at `now`, or None if the caller must wait."""
        thermal, visible = self.cameras
        pair_states = states[thermal], states[visible]
        elapsed = now - self._last_emit_time
        healthy_cameras = [camera for camera in self.cameras if states[camera] == State.OK]
        if not healthy_cameras:
            pair_time = self._last_pair.time + elapsed if self._last_emit_time > 0 else now
            if elapsed > NO_SIGNAL_INTERVAL_SECONDS:
                return FramePair(pair_time, to_wall_clock_ns(pair_time), None, None, *pair_states)
            return None
        if not self._throttle.is_ready(now):
            return None

        preferred = thermal if is_thermal_leader(self._follow, self._frame_rates) else visible
        leader = preferred if preferred in healthy_cameras else healthy_cameras[0]
        follower = leader.peer_camera
        max_skew = get_max_skew_seconds(self._max_skew_ms, self._frame_rates)
        # Frames without a match are skipped until the follower's stale timeout has elapsed.
        can_skip = self._follow == "faster" and elapsed < follower.health.get_stale_timeout(now)
        min_capture_time = now - max(
            camera.health.max_frame_age + camera.config.delay_ms / 1000
            for camera in healthy_cameras
        )
        for capture in reversed(leader.recent_captures):
            is_too_old = capture.time <= max(self._last_pair.time, min_capture_time)
            if is_too_old or capture is self._usage[leader][1]:
                break
            if len(healthy_cameras) == 1:
                if leader is thermal:
                    return FramePair(capture.time, capture.stamp_ns, capture, None, *pair_states)
                return FramePair(capture.time, capture.stamp_ns, None, capture, *pair_states)
            if not self._is_closer_match_expected(capture, leader, now, max_skew):
                nearest = min(
                    follower.recent_captures,
                    key=lambda candidate: abs(candidate.time - capture.time),
                )
                pair = make_pair(capture, nearest, leader is thermal, max_skew)
                if (pair.thermal and pair.visible) or not can_skip:
                    return pair
        return None

    @staticmethod
    def _is_closer_match_expected(
        capture: CapturedFrame, leader: LiveCamera, now: float, max_skew: float
    ) -> bool:
        """Return whether the leader's `capture` should wait for the follower's next frame."""
        follower = leader.peer_camera
        leader_period = leader.health.frame_period
        follower_period = follower.health.frame_period
        follower_lag = capture.time - follower.recent_captures[-1].time
        if follower_lag > max(max_skew, follower_period):
            return True  # The follower either catches up or soon becomes stale.
        is_due_soon = follower_period - follower_lag < leader_period / 2
        deadline = capture.time + follower.config.delay_ms / 1000 + 1.5 * leader_period
        return is_due_soon and now < deadline

    def _consume_pair(self, pair: FramePair, now: float) -> None:
        """Count the captures of `pair` as used, and discard older captures."""
        self._last_pair = pair
        self._last_emit_time = now
        self._throttle.record_frame(now, 1 / self.fps)
        for camera, capture in zip(self.cameras, (pair.thermal, pair.visible), strict=True):
            used_count, last_used = self._usage[camera]
            if capture and capture is not last_used:
                self._usage[camera] = used_count + 1, capture
                while camera.recent_captures[0] is not capture:
                    camera.recent_captures.popleft()
