"""Applying an alignment: warping the thermal image in one pass and feathering its border."""

from functools import cached_property, lru_cache, partial

import cv2
import numpy as np
from numba import uint8, uint16

from duskfuse.runtime.alignment.geometry import MIN_OVERLAP_FRACTION, map_visible_to_thermal
from duskfuse.runtime.alignment.sampling import GRID_STEP_PX, compute_grid_size, sample_grid
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import (
    Points,
    Roi,
    make_pixel_grid,
    make_scale_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import (
    MIN_DIMENSION_PX,
    Array,
    Image,
    Size,
    resize_image,
    to_luma,
    to_uint8,
)
from duskfuse.runtime.core.jit import jit_kernel

FEATHER_WIDTH_FRACTION = 0.03  # of the visible frame's width
# Blending skips a run of this many pixels if the alpha mask is opaque at both of its ends.
BLEND_CHUNK_PX = 128
# Coordinates are clipped to this magnitude so that the kernel's int32 arithmetic cannot overflow.
MAX_GRID_COORDINATE_PX = 5e4
# A point this far beyond the centers of the outermost thermal pixels still counts as inside.
BORDER_MARGIN_PX = 0.6


class ResizeRegistration:
    """The `Registration` of cameras with the same field of view, at any two resolutions."""

    def __init__(self, thermal_size: Size, visible_size: Size) -> None:
        self.sizes = thermal_size, visible_size
        self._thermal_from_visible = make_scale_matrix(thermal_size, visible_size)
        self.full_roi = self.bounds = Roi.from_size(visible_size)
        self.overlap = np.s_[:, :]
        self.resolution_ratio = visible_size[0] / thermal_size[0]

    def to_thermal_points(self, visible_points: Points) -> Points:
        return transform_points(self._thermal_from_visible, visible_points)

    def warp_thermal(self, thermal: Image, roi: Roi | None = None) -> Image:
        """Resize `thermal` to `roi.size`. Every ROI of this registration covers the whole frame."""
        return resize_image(thermal, (roi or self.full_roi).size)

    def get_alpha_mask(self, roi: Roi | None = None) -> Image | None:
        return None

    def get_sampling_grid(self, roi: Roi) -> None:
        return None


class HomographyRegistration:
    """The `Registration` defined by the homography and lenses of `alignment`.

    `thermal_size` and `visible_size` are the actual frame sizes, to which `alignment` is scaled.

    Raises:
        InputError: The overlap is less than `MIN_OVERLAP_FRACTION` of the visible frame.
    """

    def __init__(self, alignment: Alignment, thermal_size: Size, visible_size: Size) -> None:
        self.alignment = alignment
        self.sizes = thermal_size, visible_size
        self.full_roi = Roi.from_size(visible_size)
        self.get_sampling_grid = lru_cache(8)(partial(_compute_sampling_grid, self))
        self.get_alpha_mask = lru_cache(4)(self._compute_alpha_mask)
        # The nodes end exactly at the frame's corners, because a thermal view that just covers the
        # corners needs no feathering.
        nodes = GRID_STEP_PX * make_pixel_grid(compute_grid_size(visible_size))
        visible_points = np.minimum(nodes, np.subtract(visible_size, 1))
        thermal_points = self.to_thermal_points(visible_points)
        is_below_min = thermal_points < -BORDER_MARGIN_PX
        is_above_max = thermal_points > np.add(thermal_size, BORDER_MARGIN_PX - 1)
        is_inside: Array = ~np.any(is_below_min | is_above_max, axis=2)
        if is_inside.mean() < MIN_OVERLAP_FRACTION:
            raise InputError(
                f"alignment.rgb_from_ir covers {is_inside.mean():.2%} of the visible frame; the "
                f"minimum is {MIN_OVERLAP_FRACTION:.0%}. Run `duskfuse align`."
            )
        # Whether each thermal border lies inside the visible frame: [[left, top], [right, bottom]].
        self._has_inner_border: Array = np.any([is_below_min, is_above_max], axis=(1, 2))
        inside_points = visible_points[is_inside]
        start = np.maximum(inside_points.min(axis=0) - GRID_STEP_PX, 0).astype(int)
        stop = np.minimum(inside_points.max(axis=0) + GRID_STEP_PX + 1, visible_size).astype(int)
        self.bounds = Roi.from_corners(start.tolist(), stop.tolist())
        node_steps_px = np.linalg.norm(np.diff(thermal_points[:, :-1], axis=1), axis=2)
        is_step_inside = is_inside[:, :-2]
        self.resolution_ratio = float(
            GRID_STEP_PX / np.median(node_steps_px[is_step_inside]) if is_step_inside.any() else 1
        )

    def to_thermal_points(self, visible_points: Points) -> Points:
        if not visible_points.size:
            return visible_points
        alignment = self.alignment
        thermal_size, visible_size = self.sizes
        scaled_points = transform_points(
            make_scale_matrix(alignment.visible_size_wh, visible_size), visible_points
        )
        thermal_points = map_visible_to_thermal(alignment, scaled_points)
        return transform_points(
            make_scale_matrix(thermal_size, alignment.thermal_size_wh), thermal_points
        )

    def warp_thermal(self, thermal: Image, roi: Roi | None = None) -> Image:
        roi = roi or self.full_roi
        return sample_grid(thermal, self.get_sampling_grid(roi), roi.size)

    def _compute_alpha_mask(self, roi: Roi | None = None) -> Image | None:
        """Return a mask with a smoothstep ramp at each thermal border inside the visible frame."""
        if not np.any(self._has_inner_border):
            return None
        thermal_size, visible_size = self.sizes
        feather_width_px = FEATHER_WIDTH_FRACTION * visible_size[0] / self.resolution_ratio
        ramps = []
        for length, feather_start, feather_end in zip(
            thermal_size, *self._has_inner_border, strict=True
        ):
            position = np.minimum(np.arange(length) / feather_width_px, 1)
            ramp = position**2 * (3 - 2 * position)
            start_ramp = ramp if feather_start else 1
            end_ramp = ramp[::-1] if feather_end else np.ones(length)
            ramps.append(np.minimum(start_ramp, end_ramp))
        return self.warp_thermal(to_uint8(255 * np.outer(ramps[1], ramps[0])), roi)

    @cached_property
    def overlap(self) -> tuple[slice, slice]:
        (thermal_width, thermal_height), visible_size = self.sizes
        visible_from_nodes = np.eye(2, 3) * GRID_STEP_PX
        grid = cv2.merge(list(self.get_sampling_grid(self.full_roi)))
        thermal_points = cv2.warpAffine(grid, visible_from_nodes, visible_size)
        lower_bound = -BORDER_MARGIN_PX, -BORDER_MARGIN_PX
        upper_bound = thermal_width - 1 + BORDER_MARGIN_PX, thermal_height - 1 + BORDER_MARGIN_PX
        return _find_inscribed_rectangle(cv2.inRange(thermal_points, lower_bound, upper_bound))


def _compute_sampling_grid(
    registration: HomographyRegistration, roi: Roi, offset: tuple[float, float] = (0, 0)
) -> Array:
    """Return the `sample_grid` grid for `roi`, with its nodes moved by `offset` visible pixels."""
    roi_points = GRID_STEP_PX * make_pixel_grid(compute_grid_size(roi.size))
    visible_points = transform_points(roi.visible_from_roi, roi_points) + offset
    thermal_points = np.nan_to_num(registration.to_thermal_points(visible_points))
    thermal_points = thermal_points.clip(-MAX_GRID_COORDINATE_PX, MAX_GRID_COORDINATE_PX)
    return np.ascontiguousarray(thermal_points.transpose(2, 0, 1), np.float32)


def _find_inscribed_rectangle(mask: Image) -> tuple[slice, slice]:
    """Return the rows and columns of an axis-aligned rectangle inside `mask`.

    The least covered edge of the bounding box moves inward until every edge is fully covered.
    """
    left, top, width, height = cv2.boundingRect(mask)
    right, bottom = left + width, top + height
    while min(right - left, bottom - top) > MIN_DIMENSION_PX:
        crop = mask[top:bottom, left:right]
        edge_means = [edge.mean() for edge in (crop[0], crop[-1], crop[:, 0], crop[:, -1])]
        if min(edge_means) == 255:
            break
        match edge_means.index(min(edge_means)):
            case 0:
                top += 1
            case 1:
                bottom -= 1
            case 2:
                left += 1
            case _:
                right -= 1
    # The dimensions are made even for video encoders.
    return slice(top, bottom - (bottom - top) % 2), slice(left, right - (right - left) % 2)


def feather_border(
    fused: Image, visible: Image, alpha_mask: Image, roi_origin: tuple[int, int]
) -> None:
    """Alpha-blend the BGR image `fused` over `visible`, writing the result to `fused`.

    `alpha_mask` is the weight of `fused`, from 0 to 255, and its top-left pixel is at `roi_origin`.
    """
    _blend_rows(
        fused.reshape(len(fused), -1), visible.reshape(len(visible), -1), alpha_mask, *roi_origin
    )


@jit_kernel
def _blend_rows(fused: Image, visible: Image, alpha_mask: Image, left: int, top: int) -> None:
    bgr_alphas = np.empty(BLEND_CHUNK_PX * 3, np.uint8)
    for y in range(len(alpha_mask)):
        for start in range(0, alpha_mask.shape[1], BLEND_CHUNK_PX):
            stop = min(start + BLEND_CHUNK_PX, alpha_mask.shape[1])
            # Most chunks are opaque.
            if alpha_mask[y, start] == 255 and alpha_mask[y, stop - 1] == 255:
                continue
            alphas = alpha_mask[y, start:stop]
            for x in range(len(alphas)):
                bgr_alphas[3 * x] = bgr_alphas[3 * x + 1] = bgr_alphas[3 * x + 2] = alphas[x]
            alphas = bgr_alphas[: 3 * len(alphas)]
            offset = 3 * (left + start)
            fused_row, visible_row = fused[top + y, offset:], visible[top + y, offset:]
            for x in range(len(alphas)):
                alpha = uint16(alphas[x] + (alphas[x] >> 7))  # maps 255 to 256
                fused_row[x] = uint8(
                    uint16(fused_row[x] * alpha + visible_row[x] * (256 - alpha) + 128) >> 8
                )


def render_edge_overlay(thermal: Image, visible: Image) -> Image:
    """Render the edges of `thermal` in orange and of `visible` in cyan. Shared edges are white."""
    thermal_edges = _compute_edge_magnitude(thermal)
    visible_edges = _compute_edge_magnitude(to_luma(visible))
    green = cv2.addWeighted(visible_edges, 0.6, thermal_edges, 0.55, 0)
    return cv2.merge([visible_edges, green, thermal_edges])


def _compute_edge_magnitude(gray: Image) -> Image:
    blurred = cv2.GaussianBlur(gray, (0, 0), 1)
    magnitude = cv2.magnitude(
        cv2.Sobel(blurred, cv2.CV_32F, 1, 0), cv2.Sobel(blurred, cv2.CV_32F, 0, 1)
    )
    return cv2.convertScaleAbs(magnitude, alpha=255 / (np.percentile(magnitude[::4, ::4], 98) + 4))
