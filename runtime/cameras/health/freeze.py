"""Distinguishing a frozen camera from a static scene."""

import math
from collections import deque

import cv2
import numpy as np

from duskfuse.runtime.cameras.health.motion import GRID_SIZE_WH, CellMapping, MotionSample
from duskfuse.runtime.cameras.health.visibility import VisibilityModel
from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.jit import jit_kernel

# In a working sensor, noise changes more than this fraction of the pixels in each frame.
MIN_NOISY_PIXEL_FRACTION = 0.3
STATIC_TIMEOUT_SECONDS = 0.3
# Both are in gray levels per cell. An encoder that refines a frozen image causes no sustained
# change.
SUSTAINED_CHANGE_THRESHOLD = 5
IMMEDIATE_CHANGE_THRESHOLD = 20
# A mean change below KEYFRAME_NOISE_THRESHOLD gray levels may be keyframe noise, so the largest
# change of any cell must then also exceed PEAK_TO_MEAN_RATIO times that mean.
KEYFRAME_NOISE_THRESHOLD = 1.5
PEAK_TO_MEAN_RATIO = 12
# Missed motion indicates a freeze once it spans this many samples and cells within the window.
MIN_MISSED_SAMPLES = 10
MIN_MISSED_CELLS = 6
MISSED_WINDOW_SECONDS = 10


class SensorNoiseDetector:
    """Detects temporal sensor noise, which shows that the sensor is working.

    Noise alternates in sign between frames, whereas an encoder's refinement does not.

    Attributes:
        is_duplicate_frame: Whether the latest frame's sampled pixels equal the previous frame's.
    """

    def __init__(self) -> None:
        self.is_duplicate_frame = False
        self._pixels = self._change_signs = np.empty(0, np.float32)
        self._noisy_frame_times: deque[float] = deque(maxlen=5)

    def update_state(self, pixels: Image, capture_time: float) -> None:
        """Compare `pixels`, which were captured at `capture_time`, with the previous frame."""
        # A quarter of the pixels of one channel are enough to detect noise.
        sample = np.array(pixels[::2, ::2, 1] if pixels.ndim == 3 else pixels[::2, ::2], np.float32)
        previous = self._pixels
        self._pixels = sample.ravel()
        if previous.size != sample.size:
            self._change_signs = np.zeros(sample.size, np.float32)
            self.is_duplicate_frame = False
            return
        changed_count, correlation = _compare_pixels(previous, self._pixels, self._change_signs)
        self.is_duplicate_frame = not changed_count
        if self.is_duplicate_frame:
            return
        if (
            changed_count > MIN_NOISY_PIXEL_FRACTION * sample.size
            and correlation < -0.15 * changed_count
        ):
            self._noisy_frame_times.append(capture_time)
        else:
            self._noisy_frame_times.clear()

    @property
    def last_noise_time(self) -> float:
        """The time of the last of 5 noisy frames within 1 s, or -inf after a noise-free change."""
        times = self._noisy_frame_times
        is_sustained = len(times) == 5 and times[-1] - times[0] < 1
        return times[-1] if is_sustained else -math.inf


@jit_kernel
def _compare_pixels(previous: Array, current: Array, change_signs: Array) -> tuple[int, float]:
    """Return the changed pixel count and the dot product of the changes' signs and `change_signs`.

    If any pixel changed, `change_signs` is overwritten with the new signs.
    """
    changed_count, correlation = 0, 0.0
    for index in range(len(current)):
        changed_count += current[index] > previous[index] or current[index] < previous[index]
    for index in range(len(current) if changed_count else 0):
        sign = int(current[index] > previous[index]) - int(current[index] < previous[index])
        correlation += sign * change_signs[index]
        change_signs[index] = sign
    return changed_count, correlation


class FreezeDetector:
    """Sets `is_frozen` if sensor noise stops abruptly, or if the camera misses visible motion.

    The second test is for compressed streams, in which a static scene has no noise either. It
    requires sustained motion in the peer camera that `visibility` expects this camera to show.
    """

    def __init__(self, visibility: VisibilityModel) -> None:
        self.is_frozen = self._is_blank = False
        self._visibility = visibility
        self._noise_detector = SensorNoiseDetector()
        # These are the cell means at `_static_since`. Any first frame differs from -99.
        self._reference_means: Array = np.full(GRID_SIZE_WH[::-1], -99, np.float32)
        self._static_since = self._last_unchanged_time = self._last_peer_sample_time = -math.inf
        self._missed_motion: deque[tuple[float, Array]] = deque()

    def is_new_frame(self, pixels: Image, cell_means: Array, capture_time: float) -> bool:
        """Update `is_frozen` from a frame, and return whether its content is current.

        Args:
            pixels: The frame's thumbnail, in raw counts if the camera provides them.
            cell_means: The result of `compute_cell_means` for the 8-bit thumbnail.
            capture_time: The frame's monotonic capture time.
        """
        noise = self._noise_detector
        noise.update_state(pixels, capture_time)
        # If the raw counts repeat, any change in `cell_means` comes from gain control.
        is_raw_duplicate = noise.is_duplicate_frame and pixels.dtype != np.uint8
        if noise.last_noise_time == capture_time or (
            not is_raw_duplicate and self._detect_change(cell_means, capture_time)
        ):
            self.is_frozen = False
            self._static_since = self._last_unchanged_time = capture_time
            self._reference_means = cell_means
            self._is_blank = cv2.meanStdDev(cell_means)[1].item() < 2
            self._missed_motion.clear()
        if self._is_blank:  # A uniform image has no content that could be outdated.
            self.is_frozen = False
            return True
        has_noise_stopped = noise.is_duplicate_frame and noise.last_noise_time >= self._static_since
        self.is_frozen |= (
            has_noise_stopped and capture_time - self._static_since > STATIC_TIMEOUT_SECONDS
        )
        return not (self.is_frozen or has_noise_stopped)

    def _detect_change(self, cell_means: Array, capture_time: float) -> bool:
        """Return whether `cell_means` differ from the reference by more than keyframe noise.

        A keyframe perturbs every cell, most strongly at first, so a small change must persist.
        """
        max_change = cv2.norm(cell_means, self._reference_means, cv2.NORM_INF)
        if max_change > IMMEDIATE_CHANGE_THRESHOLD:
            return True
        mean_change = cv2.norm(cell_means, self._reference_means, cv2.NORM_L1) / cell_means.size
        if max_change <= max(
            SUSTAINED_CHANGE_THRESHOLD,
            PEAK_TO_MEAN_RATIO * mean_change if mean_change < KEYFRAME_NOISE_THRESHOLD else 0,
        ):
            self._last_unchanged_time = capture_time
        return capture_time - self._last_unchanged_time > STATIC_TIMEOUT_SECONDS

    def update_from_peer(
        self, sample: MotionSample, peer_samples: list[MotionSample], cell_mapping: CellMapping
    ) -> None:
        """Update `is_frozen` from the unprocessed `peer_samples` of the 2 s before `sample`.

        `sample` is this camera's latest, and `cell_mapping` maps the peer's cells to this camera's.
        """
        self._visibility.update_lighting(self._reference_means, sample.time)
        for peer_sample in peer_samples:
            peer_time = peer_sample.time
            if self._last_peer_sample_time < peer_time <= sample.time < peer_time + 2:
                self._last_peer_sample_time = peer_time
                peer_mask = cell_mapping(peer_sample.motion_mask)
                if peer_time < self._static_since + 2 * STATIC_TIMEOUT_SECONDS:
                    self._visibility.update_agreement(sample.motion_mask, peer_mask, peer_time)
                else:
                    missed_mask = self._visibility.select_visible_motion(peer_mask, peer_time)
                    if missed_mask.any():
                        self._missed_motion.append((peer_time, missed_mask))
        missed_motion = self._missed_motion
        while missed_motion and sample.time - missed_motion[0][0] > MISSED_WINDOW_SECONDS:
            missed_motion.popleft()
        if len(missed_motion) >= MIN_MISSED_SAMPLES and not self._is_blank:
            union_mask = np.any([mask for _, mask in missed_motion], axis=0)
            self.is_frozen |= bool(union_mask.sum() >= MIN_MISSED_CELLS)
