"""2D points, transforms and ROIs. Pixel centers have integer coordinates, x right and y down."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from duskfuse.runtime.core.image_ops import Array, Size

Matrix = Array  # A 3x3 homography. `a_from_b` maps points in b to a.
Points = Array  # The last axis is (x, y).
Boxes = Array  # The last axis is (left, top, right, bottom), as coordinates of pixel edges.

IDENTITY_MATRIX = np.eye(3)


def make_scale_matrix(target_size: tuple[float, float], source_size: Size) -> Matrix:
    """Return `target_from_source` for an image resized from `source_size` to `target_size`."""
    scale_x, scale_y = np.divide(target_size, source_size)
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def make_translation_matrix(offset_x: float, offset_y: float) -> Matrix:
    """Return the matrix that translates points by (`offset_x`, `offset_y`)."""
    return np.array([[1, 0, offset_x], [0, 1, offset_y], [0, 0, 1]], np.float64)


def transform_points(matrix: ArrayLike, points: ArrayLike) -> Points:
    """Apply the homography `matrix` to `points`. The result is float64 and has the same shape."""
    source_points = np.asarray(points, np.float64)
    if not source_points.size:
        return source_points
    target_points = cv2.perspectiveTransform(
        source_points.reshape(-1, 1, 2), np.asarray(matrix, np.float64)
    )
    return target_points.reshape(source_points.shape)


def transform_boxes(matrix: Matrix, boxes: ArrayLike) -> Boxes:
    """Apply `matrix`, which may only scale and translate, to `boxes`."""
    corners = np.reshape(boxes, (-1, 2)) - 0.5
    return (transform_points(matrix, corners) + 0.5).reshape(np.shape(boxes))


def compute_box_areas(boxes: Boxes) -> Array:
    """Return the area of each of the Nx4 `boxes`."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def compute_box_intersections(boxes: Boxes) -> Array:
    """Return an NxN array with the area that each two of the Nx4 `boxes` share."""
    top_left = np.maximum(boxes[:, None, :2], boxes[:, :2])
    bottom_right = np.minimum(boxes[:, None, 2:], boxes[:, 2:])
    return (bottom_right - top_left).clip(min=0).prod(axis=2)


def make_pixel_grid(size: Size) -> Points:
    """Return an HxWx2 array with the (x, y) of each pixel in an image of `size`."""
    return np.dstack(np.meshgrid(np.arange(size[0]), np.arange(size[1]))).astype(np.float64)


def make_point_grid(size: Size, points_per_axis: int) -> Points:
    """Return `points_per_axis ** 2` evenly spaced points over `size`, including the corners."""
    grid_indices = make_pixel_grid((points_per_axis, points_per_axis)).reshape(-1, 2)
    return grid_indices * np.subtract(size, 1) / (points_per_axis - 1)


def get_roi_slices(roi_origin: tuple[int, int], size: Size) -> tuple[slice, slice]:
    """Return the row and column slices of the rectangle of `size` at `roi_origin` (left, top)."""
    return np.s_[roi_origin[1] : roi_origin[1] + size[1], roi_origin[0] : roi_origin[0] + size[0]]


class Orientation(NamedTuple):
    """A camera's clockwise rotation in degrees, and the flip that follows it."""

    rotate: int = 0
    flip: str = "none"

    def apply(self, image: Array) -> Array:
        """Return an upright view of `image`."""
        image = np.rot90(image, -self.rotate // 90) if self.rotate else image
        return image if self.flip == "none" else np.flip(image, int(self.flip == "horizontal"))

    def get_rotated_size(self, size: Size) -> Size:
        """Return the frame `size` after `rotate`. The function is its own inverse."""
        return (size[1], size[0]) if self.rotate % 180 else size

    def get_inverse(self, upright_size: Size) -> Matrix:
        """Return the matrix from pixels of an upright image to those before `apply`."""
        corners = self.apply(
            make_point_grid(self.get_rotated_size(upright_size), 2).reshape(2, 2, 2)
        )
        x_step = (corners[0, 1] - corners[0, 0]) / (upright_size[0] - 1)
        y_step = (corners[1, 0] - corners[0, 0]) / (upright_size[1] - 1)
        return np.vstack([np.column_stack([x_step, y_step, corners[0, 0]]), (0, 0, 1)])


UPRIGHT = Orientation()


class Roi(NamedTuple):
    """A rectangle of the visible frame, and the resolution `size` at which it is sampled.

    `left`, `top`, `width` and `height` are in visible pixels, and refer to pixel edges rather than
    pixel centers.
    """

    left: float
    top: float
    width: float
    height: float
    size: Size

    @classmethod
    def from_size(cls, size: Size) -> "Roi":
        """Create the unscaled ROI that covers a full frame of `size`."""
        return cls(0, 0, *size, size)

    @classmethod
    def from_corners(cls, top_left: Sequence[int], bottom_right: Sequence[int]) -> "Roi":
        """Create the unscaled ROI from `top_left` up to, but excluding, `bottom_right`."""
        size = bottom_right[0] - top_left[0], bottom_right[1] - top_left[1]
        return cls(top_left[0], top_left[1], *size, size)

    @property
    def visible_from_roi(self) -> Matrix:
        """The matrix from pixels of the sampled ROI to pixels of the visible frame."""
        visible_from_crop = make_translation_matrix(self.left, self.top)
        return visible_from_crop @ make_scale_matrix((self.width, self.height), self.size)

    def downscale(self, factor: int) -> "Roi":
        """Return this ROI with pixels `factor` times as wide, extended to whole pixels."""
        column_count, row_count = (math.ceil(length / factor) for length in self.size)
        width = self.width * (column_count * factor / self.size[0])
        height = self.height * (row_count * factor / self.size[1])
        return Roi(self.left, self.top, width, height, (column_count, row_count))

    def crop_around(self, other: "Roi", min_dimension_px: int) -> tuple[tuple[int, int], "Roi"]:
        """Crop this ROI to the region that covers `other`, at the same scale.

        Args:
            other: The rectangle to cover.
            min_dimension_px: The minimum width and height of the crop's `size`.

        Returns:
            The origin of the crop in this ROI's pixels, which is even on both axes, and the crop.
        """
        spans = []
        for axis, length_px in enumerate(self.size):
            offset = (self.left, self.top)[axis]
            scale = length_px / (self.width, self.height)[axis]
            other_start = (other.left, other.top)[axis] - offset
            other_end = other_start + (other.width, other.height)[axis]
            max_start = length_px - min_dimension_px
            start = max(min(math.floor(other_start * scale), max_start), 0) // 2 * 2
            min_end = start + min_dimension_px
            end = min(max(math.ceil(other_end * scale / 2) * 2, min_end), length_px)
            spans.append((start, end - start, offset + start / scale, (end - start) / scale))
        origin, size, (left, top), (width, height) = zip(*spans, strict=True)
        return origin, Roi(left, top, width, height, size)
