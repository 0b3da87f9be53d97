"""The inputs of `fuse_rig`. Those other than the frames are small, and rarely change."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from duskfuse.runtime.alignment.sampling import GRID_STEP_PX, compute_grid_size
from duskfuse.runtime.cameras.preprocessing.gain import LutImage
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.geometry import (
    UPRIGHT,
    Matrix,
    Orientation,
    Roi,
    make_pixel_grid,
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Image, Size, fit_size, get_centering_offset
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import BT601, ColorSpace
from duskfuse.runtime.fusion.graph.graph_ops import GraphSpec
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.compositing import NETWORK_STRIDE_PX
from duskfuse.runtime.inference.model import ModelInputs, TensorLike

IDENTITY_LUT = np.arange(256, dtype=np.uint8)  # the `levels` input for 8-bit thermal frames
# The shapes of a vector of one value for each column, and for each row, of an NCHW image.
AXIS_SHAPES = {"column": (-1,), "row": (-1, 1)}


class IdentityCache:
    """Caches the last result of `make_array`. An unchanged array object is not uploaded again."""

    def __init__(self, make_array: Callable[..., Array]) -> None:
        self._make_array = make_array
        self._entry: tuple[object, object, Array] | None = None

    def __call__(self, source: object, *key: Any) -> Array:
        """Return `make_array(source, *key)`. `source` is compared by identity, `key` by value."""
        if not self._entry or self._entry[0] is not source or self._entry[1] != key:
            self._entry = source, key, self._make_array(source, *key)
        return self._entry[2]


class GraphInputBuilder:
    """Builds the inputs for each frame, and reuses the arrays that have not changed."""

    def __init__(self) -> None:
        self._get_roi_inputs = lru_cache(1)(make_roi_inputs)
        self._get_crop_inputs = lru_cache(1)(make_crop_inputs)
        self._get_letterbox_inputs = lru_cache(1)(make_letterbox_inputs)
        self._get_strength_input = lru_cache(1)(lambda strength: np.array([strength], np.float32))
        self._get_grid_input = IdentityCache(_make_grid_input)
        self._get_feather_input = IdentityCache(_make_feather_input)

    def __call__(self, spec: GraphSpec, params: FusionParams) -> ModelInputs:
        """Return the inputs with which the graph `spec` applies `params`."""
        thermal_orientation, visible_orientation = params.orientations
        map_roi = params.roi.downscale(spec.downscale_factor or 1)
        grid = params.registration.get_sampling_grid(map_roi)
        padded_size = get_padded_map_size(spec, params.roi.size)
        inputs = {
            **_make_thermal_inputs(params.thermal),
            **_make_visible_inputs(spec, params.visible),
            **self._get_roi_inputs(spec, params.crop.size, params.roi_origin, params.roi.size),
            "grid": self._get_grid_input(
                grid, params.thermal.size, thermal_orientation, map_roi.size
            ),
            "feather": self._get_feather_input(params.get_alpha_mask(map_roi), padded_size),
            "strength": self._get_strength_input(params.strength),
        }
        if spec.supersampling_factor:
            inputs |= self._get_crop_inputs(
                params.crop, params.visible.size, visible_orientation, spec.supersampling_factor
            )
        if spec.is_letterboxed:
            inputs |= self._get_letterbox_inputs(params.crop.size, params.output_size)
        return inputs


def is_raw(thermal: LazyImage) -> bool:
    """Return whether `thermal` holds 16-bit sensor values and a gain control LUT."""
    return isinstance(thermal, LutImage) and len(thermal.lut) > 256


def _make_thermal_inputs(image: LazyImage) -> ModelInputs:
    """Return the samples of `image` as bytes in `ir`, and their LUT in `levels`."""
    lut = IDENTITY_LUT
    if isinstance(image, LutImage):
        lut = image.lut
        image = image.counts
    samples = image.gpu_array or image.get_pixels()
    return {"ir": samples.reshape((1, *samples.shape, 1)).view(np.uint8), "levels": lut}


def _make_visible_inputs(spec: GraphSpec, image: LazyImage) -> ModelInputs:
    """Return `image` under the name of its format, and for NV12 its color matrix."""
    pixels: TensorLike
    color_space = None
    if isinstance(image, DeviceImage):
        row_count, width, *channels = image.gpu_array.shape
        pixels = image.gpu_array.reshape((1, row_count, width, *(channels or [1])))
        color_space = image.color_space
    elif spec.visible_format == "nv12":
        pixels = image.get_yuv()
        color_space = pixels.color_space
    else:
        pixels = image.get_pixels()[None]
    if not color_space:
        return {spec.visible_format: pixels}
    return {"nv12": pixels, "colors": _make_color_matrix(color_space, spec.is_fused_in_yuv)}


@cache
def _make_color_matrix(color_space: ColorSpace, is_fused_in_yuv: bool) -> Array:
    """Return the affine transform from `color_space` to BT.601 YUV if `is_fused_in_yuv`, or BGR.

    The result has shape 4x3x1x1. Its rows are the coefficients of Y, U and V, and the offset.
    """
    rgb_from_yuv = np.linalg.inv(color_space.yuv_from_rgb)
    matrix = BT601.yuv_from_rgb @ rgb_from_yuv if is_fused_in_yuv else 255 * rgb_from_yuv[::-1]
    black = BT601.black_yuv if is_fused_in_yuv else 0
    rows = np.vstack([matrix.T, black - matrix @ color_space.black_yuv])
    return rows.astype(np.float32).reshape(4, 3, 1, 1)


def get_padded_map_size(spec: GraphSpec, roi_size: Size) -> Size:
    """Return the size at which the model runs. For `live`, it is a multiple of the stride."""
    factor = spec.downscale_factor
    if not factor:
        return roi_size
    width, height = (
        math.ceil(length / factor / NETWORK_STRIDE_PX) * NETWORK_STRIDE_PX for length in roi_size
    )
    return width, height


def make_roi_inputs(
    spec: GraphSpec, frame_size: Size, roi_origin: tuple[int, int], roi_size: Size
) -> dict[str, Array]:
    """Return the row and column indices that extract and pad the ROI, and that put it back."""
    inputs = {}
    factor = spec.downscale_factor or 1
    padded_size = get_padded_map_size(spec, roi_size)
    axes = zip(AXIS_SHAPES, frame_size, roi_origin, roi_size, padded_size, strict=True)
    for name, frame_length, start, roi_length, padded_length in axes:
        offsets = np.arange(frame_length, dtype=np.int32) - start
        roi_indices = offsets.clip(0, roi_length - 1)
        inputs[f"{name}s"] = start + _make_padding_indices(roi_length, padded_length * factor)
        inputs[f"map_{name}s"] = _make_padding_indices(-(-roi_length // factor), padded_length)
        inputs[f"roi_{name}s"] = roi_indices
        inputs[f"{name}_mask"] = (
            (roi_indices == offsets).astype(np.uint8).reshape(AXIS_SHAPES[name])
        )
    return inputs


def _make_padding_indices(length: int, padded_length: int) -> Array:
    """Return indices that pad an axis to `padded_length` by replicating its last element."""
    return np.minimum(np.arange(padded_length, dtype=np.int32), length - 1)


def _make_feather_input(alpha_mask: Image | None, padded_size: Size) -> Array:
    feather = np.full((1, 1, *padded_size[::-1]), 255, np.uint8)
    if alpha_mask is not None:
        feather[0, 0, : len(alpha_mask), : alpha_mask.shape[1]] = alpha_mask
    return feather


def _make_normalizing_matrix(size: Size, orientation: Orientation) -> Matrix:
    """Return the matrix from pixels of an upright image of `size` to GridSample's coordinates."""
    scale_matrix = make_scale_matrix((2, 2), orientation.get_rotated_size(size))
    return make_translation_matrix(-0.5, -0.5) @ scale_matrix @ orientation.get_inverse(size)


def _make_grid_input(
    grid: Array | None, thermal_size: Size, orientation: Orientation, map_size: Size
) -> Array:
    """Normalize the sampling `grid`. None resizes the thermal image to `map_size`."""
    matrix = _make_normalizing_matrix(thermal_size, orientation)
    if grid is None:
        nodes = GRID_STEP_PX * make_pixel_grid(compute_grid_size(map_size))
        matrix = matrix @ make_scale_matrix(thermal_size, map_size)
    else:
        nodes = np.moveaxis(grid, 0, 2)
    return np.ascontiguousarray(
        np.moveaxis(transform_points(matrix, nodes), 2, 0)[None], np.float32
    )


def _make_affine_grid_inputs(prefix: str, matrix: Matrix, size: Size) -> dict[str, Array]:
    """Return a row and a column of coordinates, whose sum is `matrix` at each pixel of `size`."""
    columns = np.arange(size[0])[:, None] * matrix[:2, 0] + matrix[:2, 2]
    rows = np.arange(size[1])[:, None] * matrix[:2, 1]
    return {
        f"{prefix}_columns": columns[None, None].astype(np.float32),
        f"{prefix}_rows": rows[None, :, None].astype(np.float32),
    }


def make_crop_inputs(
    crop: Roi, visible_size: Size, orientation: Orientation, supersampling_factor: int
) -> dict[str, Array]:
    """Return the grid that rotates, flips, crops and resizes the visible frame."""
    size = crop.size[0] * supersampling_factor, crop.size[1] * supersampling_factor
    visible_from_grid = crop._replace(size=size).visible_from_roi
    matrix = _make_normalizing_matrix(visible_size, orientation) @ visible_from_grid
    return _make_affine_grid_inputs("crop", matrix, size)


def make_letterbox_inputs(size: Size, output_size: Size) -> dict[str, Array]:
    """Return the grid that fits an image of `size` into `output_size`, and its border masks."""
    content_size = fit_size(size, output_size)
    margins = get_centering_offset(content_size, output_size)
    content_from_output = make_translation_matrix(*np.negative(margins))
    matrix = _make_normalizing_matrix(content_size, UPRIGHT) @ content_from_output
    inputs = _make_affine_grid_inputs("output", matrix, output_size)
    for axis, (name, shape) in enumerate(AXIS_SHAPES.items()):
        mask = np.zeros(output_size[axis], np.uint8)
        mask[margins[axis] :][: content_size[axis]] = 1
        inputs[f"output_{name}_mask"] = mask.reshape(shape)
    return inputs
