"""Privacy masks: inpainting of the rectangles in a camera's `masks` option."""

import logging
from collections.abc import Iterator

import cv2
import numpy as np

from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.core.frames import Rectangle
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh

log = logging.getLogger(__name__)

MaskSlices = tuple[slice, slice]


class MaskLayout:
    """Scales the `masks` of `camera` with its resolution, so that they never uncover their region.

    Masks without `masks_size_wh` were drawn for the size of the first frame or for `aligned_size`,
    the unrotated size at which the camera was aligned. If those differ, both regions are masked.
    """

    def __init__(self, camera: CameraConfig, aligned_size: Size | None = None) -> None:
        self.camera = camera
        self._aligned_size = aligned_size and camera.get_rotated_size(aligned_size)
        self._drawn_sizes = [camera.masks_size_wh] if camera.masks_size_wh else []
        self._full_size: Size | None = None
        self.rectangles: tuple[Rectangle, ...] = ()  # the latest result of `get_rectangles`

    def get_rectangles(self, full_size: Size) -> tuple[Rectangle, ...]:
        """Return the masks in the rotated pixels of a frame that has `full_size` unrotated."""
        if self.camera.masks and full_size != self._full_size:
            size = self.camera.get_rotated_size(full_size)
            self._drawn_sizes = self._drawn_sizes or self._infer_drawn_sizes(size)
            self.rectangles = tuple(
                _scale_rectangle(mask, drawn_size, size)
                for drawn_size in self._drawn_sizes
                for mask in self.camera.masks
            )
            self._full_size = full_size
        return self.rectangles

    def _infer_drawn_sizes(self, first_size: Size) -> list[Size]:
        if not self._aligned_size or self._aligned_size == first_size:
            return [first_size]
        log.warning(
            "A camera with masks is %dx%d, but was aligned at %dx%d, so the masks are applied for "
            "both sizes. Set masks_size_wh to the size that they were drawn for.",
            *first_size,
            *self._aligned_size,
        )
        return [first_size, self._aligned_size]


def _scale_rectangle(rectangle: Rectangle, drawn_size: Size, size: Size) -> Rectangle:
    """Return the part of a frame of `size` that may show `rectangle` of one of `drawn_size`.

    To change its aspect ratio, a camera may stretch its image, or crop or extend either axis about
    the center. The result covers all of those cases.
    """
    x, y, width, height = rectangle
    centered_corners = np.subtract([(x, y), (x + width, y + height)], np.divide(drawn_size, 2))
    candidates = [centered_corners * scale for scale in np.divide(size, drawn_size)]
    corners = (np.vstack(candidates) + np.divide(size, 2)).round(6).clip(0, size)
    left, top = np.floor(corners.min(axis=0)).astype(int).tolist()
    right, bottom = np.ceil(corners.max(axis=0)).astype(int).tolist()
    return left, top, right - left, bottom - top


def fill_masks(masks: MaskLayout, full_size: Size, planes: list[Image]) -> None:
    """Fill each mask, in place, with a gradient between the rows above and below it.

    Unlike a solid fill, the gradient adds no edge for the fusion model to reproduce.

    Args:
        masks: The masks to fill.
        full_size: The size of the full-resolution frame, before rotation.
        planes: The frame's rotated and flipped planes, each at any resolution.
    """
    for plane in planes:
        for roi, border_rows in _iter_mask_rois(masks, full_size, plane):
            if not border_rows:  # The mask has the full height.
                plane[roi] = np.median(plane[::8, ::8])
                continue
            roi_size = get_size_wh(plane[roi])
            coarse_size = max(1, roi_size[0] // 24), len(border_rows)
            borders = plane[border_rows, roi[1]]
            coarse_borders = cv2.resize(borders, coarse_size, interpolation=cv2.INTER_AREA)
            plane[roi] = cv2.resize(coarse_borders, roi_size)


def iter_read_regions(masks: MaskLayout, full_size: Size, plane: Image) -> Iterator[Image]:
    """Yield a view of each region of `plane` that `fill_masks` reads."""
    for (_, columns), border_rows in _iter_mask_rois(masks, full_size, plane):
        yield from [plane[row : row + 1, columns] for row in border_rows] or [plane]


def iter_written_regions(masks: MaskLayout, full_size: Size, plane: Image) -> Iterator[Image]:
    """Yield a view of each region of `plane` that `fill_masks` writes."""
    return (plane[roi] for roi, _ in _iter_mask_rois(masks, full_size, plane))


def _iter_mask_rois(
    masks: MaskLayout, full_size: Size, plane: Image
) -> Iterator[tuple[MaskSlices, list[int]]]:
    """Yield the slices of each mask that intersects `plane`, and the adjacent rows' indices."""
    scale = np.divide(get_size_wh(plane), masks.camera.get_rotated_size(full_size))
    for x, y, width, height in masks.get_rectangles(full_size):
        left, top = np.floor(scale * (x, y)).astype(int)
        right, bottom = np.ceil(scale * (x + width, y + height)).astype(int)
        roi = np.s_[top:bottom, left:right]
        if plane[roi].size:
            yield roi, [row for row in (top - 1, bottom) if 0 <= row < len(plane)]
