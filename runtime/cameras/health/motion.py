"""Motion detection on a coarse grid of cells, for checking each camera against its peer."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.geometry import make_scale_matrix, transform_points
from duskfuse.runtime.core.image_ops import Array, Image, to_luma

GRID_SIZE_WH = 32, 24
GRID_CELL_COUNT = GRID_SIZE_WH[0] * GRID_SIZE_WH[1]
SAMPLE_INTERVAL_SECONDS = 0.25
MOTION_HISTORY_SECONDS = 16
# A cell contains motion if its change differs from its neighborhood's by more gray levels.
MOTION_THRESHOLD = 8


class MotionSample(NamedTuple):
    """The cells that changed since the previous sample.

    Attributes:
        time: The estimated monotonic capture time.
        arrival_time: `time` plus the frame's excess latency.
        delay_uncertainty: The frame may instead have been captured this many seconds before
            `arrival_time`.
        motion_mask: One boolean per cell, which is True where the cell contains motion.
    """

    time: float
    arrival_time: float
    delay_uncertainty: float
    motion_mask: Array


def compute_cell_means(thumbnail: Image) -> Array:
    """Return the mean luma of each grid cell, which is robust to noise and compression."""
    return cv2.resize(
        to_luma(thumbnail).astype(np.float32), GRID_SIZE_WH, interpolation=cv2.INTER_AREA
    )


class MotionDetector:
    """Keeps the last `MOTION_HISTORY_SECONDS` of a camera's motion in `samples`, oldest first."""

    def __init__(self) -> None:
        self.samples: deque[MotionSample] = deque(
            maxlen=round(MOTION_HISTORY_SECONDS / SAMPLE_INTERVAL_SECONDS)
        )
        self._previous_means: Array | None = None
        self._previous_arrival_time = -math.inf

    def update_state(
        self, cell_means: Array, time: float, arrival_time: float, delay_uncertainty: float
    ) -> bool:
        """Append a sample for `cell_means` if one is due, and return whether it was appended.

        `time`, `arrival_time` and `delay_uncertainty` are as in `MotionSample`.
        """
        elapsed = arrival_time - self._previous_arrival_time
        if elapsed < 0.9 * SAMPLE_INTERVAL_SECONDS:
            return False
        previous = self._previous_means
        self._previous_means = cell_means
        self._previous_arrival_time = arrival_time
        if previous is None or elapsed > 2:
            return False
        # Gain control offsets a whole neighborhood and lighting scales it. Neither is motion.
        shifted = previous + cv2.medianBlur(cell_means - previous, 5)
        scaled = (previous + 1) * cv2.medianBlur((cell_means + 1) / (previous + 1), 5) - 1
        residual = np.minimum(np.abs(cell_means - shifted), np.abs(cell_means - scaled))
        motion_mask = residual > MOTION_THRESHOLD
        self.samples.append(MotionSample(time, arrival_time, delay_uncertainty, motion_mask))
        return True

    def clear_delay_uncertainty(self) -> None:
        """Zero every sample's `delay_uncertainty`, which excludes it from later delay tests."""
        self.samples = deque(
            (sample._replace(delay_uncertainty=0) for sample in self.samples), self.samples.maxlen
        )


class CellMapping:
    """Maps the peer camera's grid cells to those of the monitored camera.

    Without an `alignment`, each cell maps to itself: across the whole grid if `is_registered`, and
    otherwise only in the center. `is_peer_thermal` selects the direction of `alignment`.
    """

    def __init__(
        self, alignment: Alignment | None, is_registered: bool, is_peer_thermal: bool
    ) -> None:
        peer_cells = np.dstack(np.meshgrid(*map(np.arange, GRID_SIZE_WH))).reshape(-1, 2)
        mapped_cells = peer_cells
        if alignment:
            visible_from_thermal = (
                make_scale_matrix(GRID_SIZE_WH, alignment.visible_size_wh)
                @ alignment.visible_from_thermal
                @ make_scale_matrix(alignment.thermal_size_wh, GRID_SIZE_WH)
            )
            camera_from_peer = (
                visible_from_thermal if is_peer_thermal else np.linalg.inv(visible_from_thermal)
            )
            mapped_cells = transform_points(camera_from_peer, peer_cells).round().astype(int)
        # Unaligned cameras are only certain to overlap in the center.
        margin = (
            np.floor_divide(GRID_SIZE_WH, 3)
            if not (alignment or is_registered)
            else int(bool(alignment))
        )
        is_inside = (mapped_cells >= margin) & (mapped_cells < np.subtract(GRID_SIZE_WH, margin))
        self._overlap_mask = is_inside.all(axis=1)
        self._mapped_indices = mapped_cells[:, 1] * GRID_SIZE_WH[0] + mapped_cells[:, 0]

    def __call__(self, peer_mask: Array) -> Array:
        """Return `peer_mask` on the monitored camera's grid, without cells outside the overlap."""
        mask = np.zeros(GRID_CELL_COUNT, bool)
        mask[self._mapped_indices[peer_mask.ravel() & self._overlap_mask]] = True
        return mask.reshape(peer_mask.shape)


def dilate_cell_mask(mask: Array) -> Array:
    """Dilate `mask` by one cell, to tolerate parallax and the cameras' different sample times."""
    return cv2.dilate(mask.view(np.uint8), None).view(bool)  # type: ignore[call-overload]
