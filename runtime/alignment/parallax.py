"""Parallax correction: predict a disparity map, filter it, and add it to the rig's warp."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.alignment.sampling import GRID_STEP_PX, sample_grid
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.geometry import (
    Matrix,
    Points,
    Roi,
    make_pixel_grid,
    make_point_grid,
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, to_bgr
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import expand_luma_range
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.disparity_encoding import (
    DISPARITY_CELL_SIZE_PX,
    DISPARITY_STEPS_PER_PX,
    DISPARITY_STRIDE_PX,
    DISPARITY_ZERO_POINT,
    MAX_MODEL_DISPARITY_PX,
)
from duskfuse.runtime.inference.model import BundleModel
from duskfuse.runtime.inference.runner import Runner

# The limit on the model's input area is independent of the cameras' resolutions.
MAX_MODEL_INPUT_PIXELS = 288 * 224
# The disparity is clipped to this range, in multiples of the length of `parallax_px`.
MIN_DISPARITY_FRACTION = -1 / 3
MAX_DISPARITY_FRACTION = 7 / 6
# Up to this gradient, the warp is monotonic and skips no thermal pixel.
MAX_DISPARITY_GRADIENT = 0.5
# The weight of each new prediction in the moving average, in static regions.
STATIC_SMOOTHING_RATE = 0.03
# The output is held until the moving average differs from it by this many cells.
DEADBAND_CELLS = 0.1
# The model runs at this interval while the whole thermal image is static.
STATIC_INFERENCE_INTERVAL_FRAMES = 3
# Thresholds on the change of a cell's mean thermal intensity, in gray levels.
STATIC_INTENSITY_THRESHOLD = 3
MOTION_INTENSITY_THRESHOLD = 8
MOTION_DILATION_KERNEL = np.ones((7, 7), np.uint8)  # in cells


@dataclass(frozen=True, eq=False)
class ParallaxRegistration:
    """The `Registration` of one frame: the rig's registration plus a disparity map.

    Attributes:
        base_registration: The rig's registration, without parallax correction.
        disparity: Each cell's displacement along `direction`, in visible pixels.
        direction: The unit vector of `parallax_px`.
        cells_from_visible: The matrix that maps visible pixels to cells of `disparity`.
        get_grid_derivative: Returns the change of a ROI's sampling grid per pixel of disparity.
    """

    base_registration: HomographyRegistration
    disparity: Array
    direction: Points
    cells_from_visible: Matrix
    get_grid_derivative: Callable[[Roi], Array]

    sizes = property(lambda self: self.base_registration.sizes)
    bounds = property(lambda self: self.base_registration.bounds)
    overlap = property(lambda self: self.base_registration.overlap)
    resolution_ratio = property(lambda self: self.base_registration.resolution_ratio)
    get_alpha_mask = property(lambda self: self.base_registration.get_alpha_mask)

    def warp_thermal(self, thermal: Image, roi: Roi | None = None) -> Image:
        roi = roi or self.base_registration.full_roi
        return sample_grid(thermal, self.get_sampling_grid(roi), roi.size)

    def get_sampling_grid(self, roi: Roi) -> Array:
        grid = self.base_registration.get_sampling_grid(roi)
        visible_from_nodes = roi.visible_from_roi @ np.diag([GRID_STEP_PX, GRID_STEP_PX, 1])
        node_disparity = _warp_affine(
            self.disparity, self.cells_from_visible @ visible_from_nodes, get_size_wh(grid[0])
        )
        return grid + self.get_grid_derivative(roi) * node_disparity

    def to_thermal_points(self, visible_points: Points) -> Points:
        cell_points = transform_points(self.cells_from_visible, visible_points)
        offsets = _interpolate_bilinear(self.disparity, cell_points)[..., None] * self.direction
        return self.base_registration.to_thermal_points(visible_points + offsets)


class _DisparityFilterState(NamedTuple):
    disparity: Array  # the filter's output
    mean_disparity: Array  # the moving average of the model's predictions
    thermal_cells: Array  # the thermal intensities that both maps correspond to


class ParallaxEstimator:
    """Estimates the parallax of consecutive frames, which must be passed in order.

    Args:
        registration: The rig's registration, which is to be corrected.
        parallax_px: The (x, y) disparity of the nearest objects, in visible pixels.
        runner: The parallax model, from `create_parallax_runner`.
    """

    def __init__(
        self, registration: HomographyRegistration, parallax_px: Points, runner: Runner
    ) -> None:
        self.base_registration = registration
        self._runner = runner
        max_disparity_px = float(np.linalg.norm(parallax_px))
        self._direction = parallax_px / max_disparity_px
        input_size, visible_from_input = _compute_model_input_geometry(
            registration, self._direction, max_disparity_px
        )
        self._model_input_size = input_size
        self._visible_from_input = visible_from_input

        self._row_step = max(int(np.linalg.norm(visible_from_input[:2, 1])), 1)
        visible_points = transform_points(visible_from_input, make_pixel_grid(input_size))
        thermal_points = registration.to_thermal_points(visible_points)
        self._thermal_map_x = thermal_points[..., 0].astype(np.float32)
        self._thermal_map_y = thermal_points[..., 1].astype(np.float32)

        self._disparity_size = (
            input_size[0] // DISPARITY_CELL_SIZE_PX,
            input_size[1] // DISPARITY_CELL_SIZE_PX,
        )
        input_from_cells = make_scale_matrix(input_size, self._disparity_size)
        visible_from_cells = visible_from_input @ input_from_cells
        self._cells_from_visible = np.linalg.inv(visible_from_cells)
        self._cell_width_px = float(np.linalg.norm(visible_from_cells[:2, 0]))  # visible pixels

        # The LUT converts the model's uint8 output to a disparity in visible pixels.
        input_disparity_px = (np.arange(256) - DISPARITY_ZERO_POINT) / DISPARITY_STEPS_PER_PX
        visible_disparity_px = input_disparity_px * self._cell_width_px / DISPARITY_CELL_SIZE_PX
        self._disparity_lut = visible_disparity_px.clip(
            MIN_DISPARITY_FRACTION * max_disparity_px, MAX_DISPARITY_FRACTION * max_disparity_px
        ).astype(np.float32)
        self._get_grid_derivative = lru_cache(4)(
            partial(_compute_grid_derivative, registration, parallax_px / 2)
        )
        self._filter_state: _DisparityFilterState | None = None
        self._latest_registration: ParallaxRegistration | None = None
        self._frames_since_inference = 0

    def __call__(self, thermal: LazyImage, visible: LazyImage) -> ParallaxRegistration:
        """Return the corrected registration for `thermal` and `visible`.

        While `thermal` is static, the previous result is reused between runs of the model.
        """
        thermal_input = self._make_thermal_input(thermal)
        thermal_cells = cv2.resize(
            thermal_input, self._disparity_size, interpolation=cv2.INTER_AREA
        ).astype(np.float32)
        self._frames_since_inference += 1
        state = self._filter_state
        is_static = (
            state
            and cv2.norm(thermal_cells, state.thermal_cells, cv2.NORM_INF)
            <= STATIC_INTENSITY_THRESHOLD
        )
        if (
            is_static
            and self._latest_registration
            and self._frames_since_inference < STATIC_INFERENCE_INTERVAL_FRAMES
        ):
            return self._latest_registration
        quantized = self._runner.run_pair(thermal_input, self._make_visible_input(visible))
        disparity = self._filter_temporally(cv2.LUT(quantized, self._disparity_lut), thermal_cells)
        disparity = _limit_gradient(disparity, MAX_DISPARITY_GRADIENT * self._cell_width_px)
        self._latest_registration = ParallaxRegistration(
            self.base_registration,
            disparity,
            self._direction,
            self._cells_from_visible,
            self._get_grid_derivative,
        )
        self._frames_since_inference = 0
        return self._latest_registration

    def _make_thermal_input(self, thermal: LazyImage) -> Image:
        maps = self._thermal_map_x, self._thermal_map_y
        return cv2.remap(thermal.get_pixels(), *maps, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)

    def _make_visible_input(self, visible: LazyImage) -> Image:
        input_size = self._model_input_size
        if isinstance(visible, DeviceImage):
            rows, rows_from_visible = visible.download_rows(self._row_step)
            rows_from_input = rows_from_visible @ self._visible_from_input
            return to_bgr(_warp_affine(rows, rows_from_input, input_size))
        if not visible.has_planes:
            return to_bgr(_warp_affine(visible.get_pixels(), self._visible_from_input, input_size))
        y_plane, _, (width, _), color_space = visible.get_yuv()
        luma = _warp_affine(y_plane[:, :width], self._visible_from_input, input_size)
        if not color_space.is_full_range:
            expand_luma_range(luma.reshape(-1))
        return to_bgr(luma)

    def reset(self) -> None:
        """Clear the temporal filter, so that the next frame is estimated independently."""
        self._filter_state = None

    def _filter_temporally(self, disparity: Array, thermal_cells: Array) -> Array:
        """Smooth `disparity` over time where `thermal_cells` is static; pass it on elsewhere."""
        mean_disparity = disparity
        if previous := self._filter_state:
            difference = cv2.absdiff(thermal_cells, previous.thermal_cells)
            motion = cv2.dilate(difference, MOTION_DILATION_KERNEL)
            threshold_range = MOTION_INTENSITY_THRESHOLD - STATIC_INTENSITY_THRESHOLD
            rate = (motion - STATIC_INTENSITY_THRESHOLD) / threshold_range
            rate = rate.clip(STATIC_SMOOTHING_RATE, 1)
            mean_disparity = previous.mean_disparity + rate * (disparity - previous.mean_disparity)
            deadband_px = (1 - rate) * (DEADBAND_CELLS * self._cell_width_px)
            disparity = previous.disparity.clip(
                mean_disparity - deadband_px, mean_disparity + deadband_px
            )
            thermal_cells = previous.thermal_cells + rate * (thermal_cells - previous.thermal_cells)
        self._filter_state = _DisparityFilterState(disparity, mean_disparity, thermal_cells)
        return disparity


def create_parallax_runner(rig: Rig, backend: str = "auto", precision: str = "auto") -> Runner:
    """Create a single-threaded `Runner` for `rig.parallax_model` on `backend`.

    The model has no INT8 graph, so every `precision` other than "fp32" is treated as "auto".

    Raises:
        InputError: `rig.parallax_model` does not name a parallax model.
    """
    model_name = Bundle.resolve_model_name(rig.parallax_model, rig.directory)
    bundle = Bundle.open(model_name).require_task("parallax")
    runner_precision = "fp32" if precision == "fp32" else "auto"
    return Runner(BundleModel(bundle), backend, runner_precision, threads=1)


def _compute_grid_derivative(
    registration: HomographyRegistration, offset: Points, roi: Roi
) -> Array:
    """Return the finite difference of `roi`'s sampling grid per visible pixel along `offset`."""
    offset_grid = registration.get_sampling_grid(roi, tuple(offset))
    return (offset_grid - registration.get_sampling_grid(roi)) / np.float32(np.linalg.norm(offset))


def _compute_model_input_geometry(
    registration: HomographyRegistration, direction: Points, max_disparity_px: float
) -> tuple[Size, Matrix]:
    """Return the model's input size and `visible_from_input`.

    The input is the cameras' overlap, rotated so that `direction` points along +x and scaled so
    that `max_disparity_px` is within the model's range.
    """
    cosine, sine = direction
    visible_from_rotated = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    left, top, _, _, size = registration.bounds
    corners = transform_points(visible_from_rotated.T, make_point_grid(size, 2) + (left, top))
    extent = np.ptp(corners, axis=0) + 1
    scale = min(
        np.sqrt(MAX_MODEL_INPUT_PIXELS / extent.prod()), MAX_MODEL_DISPARITY_PX / max_disparity_px
    )
    width = max(round(extent[0] * scale / DISPARITY_STRIDE_PX), 1) * DISPARITY_STRIDE_PX
    max_height_strides = MAX_MODEL_INPUT_PIXELS // width // DISPARITY_STRIDE_PX
    height_strides = min(round(extent[1] * scale / DISPARITY_STRIDE_PX), max_height_strides)
    height = max(height_strides, 1) * DISPARITY_STRIDE_PX
    source_size = max(extent[0], width * max_disparity_px / MAX_MODEL_DISPARITY_PX), extent[1]
    translation = make_translation_matrix(*corners.min(axis=0))
    rotated_from_input = translation @ make_scale_matrix(source_size, (width, height))
    return (width, height), visible_from_rotated @ rotated_from_input


def _warp_affine(image: Image, image_from_output: Matrix, size: Size) -> Image:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, image_from_output[:2], size, None, flags, cv2.BORDER_REPLICATE)


def _limit_gradient(disparity: Array, max_step_px: float) -> Array:
    """Dilate `disparity` until adjacent cells differ by at most `max_step_px`.

    Maxima are preserved, so only the background is distorted.
    """
    for _ in range(int(np.ptp(disparity) / max_step_px)):
        dilated = cv2.dilate(disparity, np.ones((3, 3), np.uint8))
        disparity = cv2.max(disparity, dilated - max_step_px)
    return disparity


def _interpolate_bilinear(values: Array, points: Points) -> Array:
    points = np.nan_to_num(points).clip(0, np.subtract(get_size_wh(values), 1.001))
    x, y = np.moveaxis(points.astype(int), -1, 0)
    x_fraction, y_fraction = np.moveaxis(points % 1, -1, 0)
    upper, lower = (
        values[row, x] * (1 - x_fraction) + values[row, x + 1] * x_fraction for row in (y, y + 1)
    )
    return upper * (1 - y_fraction) + lower * y_fraction
