"""Classifying each frame of a live camera. This module starts no thread and reads no clock."""

import math
import statistics
from collections import deque
from dataclasses import replace

from duskfuse.runtime.cameras import rig
from duskfuse.runtime.cameras.health.clock import LATENCY_TOLERANCE_SECONDS, CameraClock
from duskfuse.runtime.cameras.health.delay import (
    MAX_DETECTABLE_DELAY_SECONDS,
    is_continuous_after_gap,
    is_delayed_relative_to_peer,
)
from duskfuse.runtime.cameras.health.freeze import FreezeDetector
from duskfuse.runtime.cameras.health.motion import CellMapping, MotionDetector, compute_cell_means
from duskfuse.runtime.cameras.health.state import CameraHealth
from duskfuse.runtime.cameras.health.visibility import VisibilityModel
from duskfuse.runtime.cameras.load import FrameThrottle
from duskfuse.runtime.cameras.preprocessing import Preprocessor
from duskfuse.runtime.cameras.preprocessing.masking import MaskLayout
from duskfuse.runtime.cameras.sources.base import OVERLOADED_FAULT
from duskfuse.runtime.core.frames import CameraFault, CapturedFrame, State
from duskfuse.runtime.core.image_ops import Array

# The host counts as overloaded when a frame waits longer than this for its decoder.
OVERLOAD_DECODE_WAIT_SECONDS = 0.25

SHUTTER_FAULT = CameraFault(State.STALE, "its shutter is closed", reconnect_after_seconds=6)
FROZEN_FAULT = CameraFault(
    State.FROZEN, "its image has stopped updating", reconnect_after_seconds=30
)
LATE_FAULT = CameraFault(
    State.STALE, "its frame latency exceeds buffer_ms", reconnect_after_seconds=10
)
# Only the current connection can show that a confirmed delay has ended. A reconnect would hide it.
DELAYED_FAULT = LATE_FAULT._replace(reconnect_after_seconds=300)
CONGESTED_FAULT = CameraFault(
    State.STALE, "its bit rate exceeds the link's bandwidth", reconnect_after_seconds=3
)


class HealthMonitor:
    """Checks each frame for latency, freezes and overload, and records the result in `health`.

    Attributes:
        motion: This camera's motion history.
        peer_motion: The peer camera's motion history, which the owner sets.
        cell_mapping: Maps the peer camera's cells to this camera's. The owner sets it.
    """

    def __init__(self, config: rig.CameraConfig, name: str, health: CameraHealth) -> None:
        self.health = health
        self.motion = MotionDetector()
        self.peer_motion = MotionDetector()
        self.cell_mapping = CellMapping(None, is_registered=True, is_peer_thermal=False)
        self._config = config
        self._name = name
        self._visibility = VisibilityModel(not isinstance(config, rig.ThermalCameraConfig))
        self._masks = MaskLayout(config)
        self._freeze_detector = FreezeDetector(self._visibility)
        self._clock = CameraClock(health.buffer_seconds)
        self._preprocessor = Preprocessor(config, name, self._masks)
        self._frame_intervals: deque[float] = deque(maxlen=15)
        self._last_capture_time = math.inf
        self._recent_cell_means: deque[Array] = deque(maxlen=20)
        self._is_delay_confirmed = self._is_congested = False
        self._throttle = FrameThrottle()
        self._was_image_valid = False

    def reset_connection(self, now: float) -> None:
        """Reset the per-connection state for an attempt that starts at monotonic time `now`."""
        # A new connection restarts the timestamps, which would hide a persistent delay. The delay
        # uncertainty therefore carries over, so that motion comparison can still test it.
        is_testable = (
            self._delay_uncertainty < MAX_DETECTABLE_DELAY_SECONDS and not self._is_congested
        )
        clock_offset = self._delay_uncertainty if is_testable else 0
        self._clock = CameraClock(self.health.buffer_seconds, clock_offset=clock_offset)
        self._preprocessor = Preprocessor(self._config, self._name, self._masks)
        self._is_delay_confirmed = self._is_congested = False
        self._last_capture_time = math.inf
        self.motion.samples.clear()
        self._recent_cell_means.clear()
        self.health.record_open(now)

    def __call__(self, capture: CapturedFrame, now: float) -> CapturedFrame | None:
        """Check `capture` at monotonic time `now`.

        Returns:
            `capture` with its `time` on the monotonic clock, or None if it must be dropped.

        Raises:
            InputError: Preprocessing rejects the frame.
        """
        is_decoder_behind = now - capture.arrival_time > OVERLOAD_DECODE_WAIT_SECONDS
        if is_decoder_behind or capture.fault == OVERLOADED_FAULT:
            self.health.record_overload(now)
        if capture.fault:
            return self._drop_frame(now, capture.fault)

        previous_latency = self._clock.excess_latency
        capture_time = self._estimate_capture_time(capture)
        if capture_time is None:
            return None
        retimed = replace(capture, time=capture_time - self._config.delay_ms / 1000)
        if self._can_skip_image_checks(now):
            return self._accept_frame(retimed, capture_time, now, is_decoder_behind)
        self._throttle.record_frame(now, self.health.frame_period)
        self._was_image_valid = False
        thumbnail = self._preprocessor.preprocess_thumbnail(retimed)
        if not thumbnail:
            return self._drop_frame(now, SHUTTER_FAULT)

        cell_means = compute_cell_means(thumbnail.image)
        latency = self._clock.excess_latency
        has_new_sample = self.motion.update_state(
            cell_means, retimed.time, retimed.time + latency, self._delay_uncertainty
        )
        if self._has_latency_step(previous_latency):
            self._apply_gap_result(is_continuous_after_gap(self._recent_cell_means, cell_means))
        elif has_new_sample:
            is_delayed = is_delayed_relative_to_peer(
                self.motion.samples, list(self.peer_motion.samples), self.cell_mapping
            )
            self._apply_delay_estimate(is_delayed)
        self._recent_cell_means.append(cell_means)
        if max(latency, self._clock.excess_latency) > self.health.buffer_seconds:
            return self._drop_frame(now, self._get_latency_fault())
        self._is_congested = self._is_delay_confirmed = False

        pixels = thumbnail.image if thumbnail.raw is None else thumbnail.raw
        is_new = self._freeze_detector.is_new_frame(pixels, cell_means, retimed.time)
        if has_new_sample:
            self._visibility.masks = self._masks.rectangles
            self._visibility.frame_size = self._config.get_rotated_size(capture.lazy_image.size)
            self._freeze_detector.update_from_peer(
                self.motion.samples[-1], list(self.peer_motion.samples), self.cell_mapping
            )
        if self._freeze_detector.is_frozen:
            return self._drop_frame(now, FROZEN_FAULT)
        if not is_new:
            return None
        self._was_image_valid = True
        return self._accept_frame(retimed, capture_time, now, is_decoder_behind)

    def _can_skip_image_checks(self, now: float) -> bool:
        """Return whether load is being shed, and nothing suggests a fault of this camera."""
        is_on_time = self._clock.excess_latency <= self.health.buffer_seconds
        return self._was_image_valid and is_on_time and not self._throttle.is_ready(now)

    def _accept_frame(
        self, retimed: CapturedFrame, capture_time: float, now: float, is_decoder_behind: bool
    ) -> CapturedFrame | None:
        self._update_frame_period(capture_time)
        if is_decoder_behind and now - capture_time > self.health.max_frame_age:
            return self._drop_frame(now, OVERLOADED_FAULT)
        self.health.record_valid_frame(now, capture_time)
        return retimed

    @property
    def _delay_uncertainty(self) -> float:
        """The latest frame's excess latency in seconds, if the camera clock is accurate."""
        return self._clock.excess_latency + self._clock.clock_offset

    def _drop_frame(self, now: float, fault: CameraFault) -> CapturedFrame | None:
        self.health.record_dropped_frame(now, fault)
        return None

    def _estimate_capture_time(self, capture: CapturedFrame) -> float | None:
        if capture.is_congested and self._delay_uncertainty > LATENCY_TOLERANCE_SECONDS:
            self._clock.use_source_timestamps()
            self._is_congested = True
        capture_time = self._clock.estimate_capture_time(capture.time, capture.arrival_time)
        if capture_time is not None and not self._frame_intervals:
            # Outputs take their frame rate from their first frame, before a median is available.
            self.health.frame_period = min(max(self._clock.timestamp_interval, 1 / 240), 2)
        return capture_time

    def _has_latency_step(self, previous_latency: float) -> bool:
        """Return whether an arrival gap made this frame late, with no gap in the timestamps."""
        buffer_seconds = self.health.buffer_seconds
        is_consecutive = self._clock.timestamp_interval < 1.5 * self.health.frame_period
        return (
            is_consecutive
            and previous_latency <= buffer_seconds
            and self._clock.excess_latency > previous_latency + buffer_seconds
        )

    def _apply_gap_result(self, is_delayed: bool | None) -> None:
        self._is_delay_confirmed = bool(is_delayed)
        if is_delayed is False:
            self._clock.reset_latency()

    def _apply_delay_estimate(self, is_delayed: bool | None) -> None:
        if is_delayed is None:
            return
        if not is_delayed:
            self._clock.use_arrival_times()
        elif self._clock.excess_latency <= self.health.buffer_seconds:
            self._clock.use_source_timestamps()
        self._is_delay_confirmed = is_delayed
        self.motion.clear_delay_uncertainty()

    def _get_latency_fault(self) -> CameraFault:
        if self._is_congested:
            return CONGESTED_FAULT
        if self._is_delay_confirmed and self._delay_uncertainty < MAX_DETECTABLE_DELAY_SECONDS:
            return DELAYED_FAULT
        return LATE_FAULT

    def _update_frame_period(self, capture_time: float) -> None:
        interval = capture_time - self._last_capture_time
        if 0 < interval < 2.5:
            self._frame_intervals.append(interval)
            self.health.frame_period = max(statistics.median_low(self._frame_intervals), 1 / 240)
        self._last_capture_time = capture_time
