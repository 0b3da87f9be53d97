"""Predicting which of the peer camera's motion is visible to the monitored camera."""

import math
from collections import deque

import cv2
import numpy as np

from duskfuse.runtime.cameras.health.motion import GRID_SIZE_WH, dilate_cell_mask
from duskfuse.runtime.core.frames import Rectangle
from duskfuse.runtime.core.image_ops import Array, Size

# These thresholds are cell means in gray levels.
MIN_VISIBLE_INTENSITY = 12
MIN_LIT_INTENSITY = 70
SATURATION_INTENSITY = 240
# This is the range of gray levels within 5x5 cells. Fog reduces the range below it.
MIN_LOCAL_CONTRAST = 12
# A cell's agreement is a moving average of how often it has shown the peer camera's motion. It is
# low where a display or a beacon changes in the peer camera only.
INITIAL_AGREEMENT = 0.6
MIN_VISIBLE_AGREEMENT = 0.3
MIN_CONFIRMED_AGREEMENT = 0.7
# A brightness change by this ratio resets the agreement, and suspends its updates for this long.
LIGHTING_CHANGE_RATIO = 1.5
LIGHTING_SETTLE_SECONDS = 2
# Motion in this fraction of the grid's columns is more than a few pedestrians can cause.
MIN_GLOBAL_MOTION_FRACTION = 0.4


class VisibilityModel:
    """Learns in which cells a working camera shows the motion that its peer detects.

    Args:
        needs_light: Whether darkness, glare and fog hide motion, as in a visible-light camera.

    Attributes:
        frame_size: The size of the rotated frame, which the owner sets.
        masks: The ignored rectangles of that frame, which the owner also sets.
    """

    def __init__(self, needs_light: bool) -> None:
        self.frame_size: Size | None = None
        self._needs_light = needs_light
        self.masks: tuple[Rectangle, ...] = ()
        self._recent_cell_means: deque[Array] = deque(maxlen=6)
        self._brightness = math.inf
        self._lighting_change_time = -math.inf
        self._reset_statistics()

    def _reset_statistics(self) -> None:
        self._agreement = np.full(GRID_SIZE_WH[::-1], INITIAL_AGREEMENT, np.float32)
        # The tracked motion is the latest that both cameras detected, for as long as it continues.
        self._tracked_intensity = math.inf
        self._last_tracked_time = -math.inf
        self._last_global_motion_time = -math.inf

    def update_lighting(self, cell_means: Array, time: float) -> None:
        """Record `cell_means` at `time`, and reset the statistics if the lighting has changed."""
        self._recent_cell_means.append(cell_means)
        brightness = float(np.median(cell_means)) + MIN_VISIBLE_INTENSITY
        if not 1 / LIGHTING_CHANGE_RATIO < brightness / self._brightness < LIGHTING_CHANGE_RATIO:
            self._lighting_change_time = time if self._brightness < math.inf else -math.inf
            self._brightness = brightness
            self._reset_statistics()

    def update_agreement(self, motion_mask: Array, peer_mask: Array, time: float) -> None:
        """Compare `motion_mask` with `peer_mask` at a `time` when the camera was not frozen."""
        is_settling = time < self._lighting_change_time + LIGHTING_SETTLE_SECONDS
        if not (motion_mask.any() and peer_mask.any()) or is_settling:
            return
        is_detected = dilate_cell_mask(motion_mask)[peer_mask]
        self._agreement[peer_mask] += 0.2 * (is_detected - self._agreement[peer_mask])
        common_mask = motion_mask & peer_mask
        if common_mask.any():
            # The maximum over time is used because a lamp there may just have turned off.
            max_means = np.max(self._recent_cell_means, axis=0)
            self._tracked_intensity = float(np.median(max_means[common_mask]))
            self._last_tracked_time = time
        if _is_global_motion(peer_mask):
            self._last_global_motion_time = time

    def select_visible_motion(self, peer_mask: Array, time: float) -> Array:
        """Return the cells of `peer_mask` in which a working camera would show motion at `time`."""
        if not peer_mask.any():
            return peer_mask
        if time - self._last_global_motion_time < 2 and _is_global_motion(peer_mask):
            # Global motion, such as on a vehicle, has stopped in this camera only.
            self._last_global_motion_time = time
            return peer_mask
        visible_mask = (
            peer_mask & (self._agreement > MIN_VISIBLE_AGREEMENT) & ~self._rasterize_masks()
        )
        is_tracking = time - self._last_tracked_time < 1.5
        if self._needs_light:
            visible_mask &= self._find_lit_cells(is_tracking)
        if is_tracking and visible_mask.any():
            self._last_tracked_time = time
        return visible_mask

    def _find_lit_cells(self, is_tracking: bool) -> Array:
        cell_means = self._recent_cell_means[-1]
        # At night a bright cell may be glare, unless it has shown the peer's motion before.
        is_scene_lit = np.median(cell_means) >= MIN_LIT_INTENSITY
        lit_mask = ~dilate_cell_mask(cell_means < MIN_LIT_INTENSITY) & (
            is_scene_lit | (self._agreement > MIN_CONFIRMED_AGREEMENT)
        )
        if is_tracking:  # Tracked motion needs no more light than when it was detected.
            min_intensity = max(MIN_VISIBLE_INTENSITY, 0.6 * self._tracked_intensity)
            lit_mask |= ~dilate_cell_mask(cell_means < min_intensity)
        contrast = cv2.morphologyEx(cell_means, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        saturated_mask = dilate_cell_mask(cell_means > SATURATION_INTENSITY)
        return lit_mask & ~saturated_mask & (contrast >= MIN_LOCAL_CONTRAST)

    def _rasterize_masks(self) -> Array:
        masked_cells = np.zeros(GRID_SIZE_WH[::-1], bool)
        scale = np.divide(GRID_SIZE_WH, self.frame_size or GRID_SIZE_WH)
        for left, top, width, height in self.masks:
            x0, y0 = np.floor(scale * (left, top)).astype(int)
            x1, y1 = np.ceil(scale * (left + width, top + height)).astype(int)
            masked_cells[y0:y1, x0:x1] = True
        return masked_cells


def _is_global_motion(motion_mask: Array) -> bool:
    return bool(motion_mask.any(axis=0).mean() >= MIN_GLOBAL_MOTION_FRACTION)
