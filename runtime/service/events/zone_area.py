"""A zone's polygon in each camera's pixels, and the part of it that each camera covers.

Normalized points are fractions of the visible frame's width and height, so they hold at any
resolution.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.alignment.parallax import ParallaxRegistration
from duskfuse.runtime.core.frames import CameraFrame, Rectangle, Registration
from duskfuse.runtime.core.geometry import Points, get_roi_slices
from duskfuse.runtime.core.image_ops import Array, Image, Size

# A zone is blind if the cameras cover less than this fraction of its part inside the image.
MIN_COVERAGE = 0.9
SAMPLES_PER_AXIS = 64
# Polygon edges are subdivided, because lens distortion curves them.
POINTS_PER_POLYGON_EDGE = 16


class ThermalProjection(NamedTuple):
    """A zone in the thermal image, without masked and listed dead pixels.

    Attributes:
        pixel_mask: Whether each thermal pixel is in the zone.
        sample_pixels: The (x, y) of the thermal pixel nearest to each of `ZoneArea.samples`.
        is_covered: Whether the thermal camera sees each of those samples.
    """

    pixel_mask: Image
    sample_pixels: Array
    is_covered: Array


class ZoneArea:
    """The normalized `polygon` of a zone.

    Attributes:
        samples: Evenly spaced normalized points in the polygon and in the image. If there are
            none, the zone lies outside the image.
    """

    def __init__(self, polygon: Points) -> None:
        self.polygon = polygon.astype(np.float32)
        bounds = np.clip([polygon.min(axis=0), polygon.max(axis=0)], 0, 1)
        cell_size = (bounds[1] - bounds[0]) / SAMPLES_PER_AXIS
        mask = np.zeros((SAMPLES_PER_AXIS, SAMPLES_PER_AXIS), np.uint8)
        if cell_size.all():
            _fill_polygon(mask, (polygon - bounds[0]) / cell_size - 0.5)
        self.samples = bounds[0] + (np.argwhere(mask)[:, ::-1] + 0.5) * cell_size
        self._project: Callable[..., ThermalProjection]
        self._project = lru_cache(2)(self._compute_thermal_projection)
        self._find_unmasked = lru_cache(2)(self._compute_unmasked_samples)

    def contains_box(self, box: Array, size: Size) -> bool:
        """Return whether the center or the bottom center of `box`, in a frame of `size`, is in."""
        left, top, right, bottom = box
        points = np.divide(
            [((left + right) / 2, y) for y in ((top + bottom) / 2, bottom - 1)], size
        )
        return any(cv2.pointPolygonTest(self.polygon, xy, False) >= 0 for xy in points.tolist())

    def find_visible_samples(self, visible: CameraFrame) -> Array:
        """Return whether `visible` shows each of `samples`."""
        return self._find_unmasked(visible.size, visible.filled_rectangles)

    def project_to_thermal(
        self, thermal: CameraFrame, registration: Registration | None
    ) -> ThermalProjection:
        """Return the zone in `thermal`. A `registration` of None means equal fields of view."""
        if isinstance(registration, ParallaxRegistration):
            # The parallax correction is smaller than the precision of a hand-drawn zone.
            registration = registration.base_registration
        return self._project(thermal.size, thermal.filled_rectangles, registration)

    def _compute_unmasked_samples(self, size: Size, rectangles: tuple[Rectangle, ...]) -> Array:
        columns, rows = (self.samples * size).astype(int).T
        return _make_sensor_mask(size, rectangles)[rows, columns]

    def _compute_thermal_projection(
        self, size: Size, rectangles: tuple[Rectangle, ...], registration: Registration | None
    ) -> ThermalProjection:
        def to_thermal_points(points: Points) -> Points:
            if not registration:
                return points * size - 0.5
            thermal_points = registration.to_thermal_points(points * registration.sizes[1] - 0.5)
            return np.nan_to_num(thermal_points, nan=-1e5).clip(-1e5, 1e5)

        next_vertices = np.roll(self.polygon, -1, axis=0)
        outline = np.linspace(self.polygon, next_vertices, POINTS_PER_POLYGON_EDGE, axis=1)
        pixel_mask = np.zeros(size[::-1], np.uint8)
        _fill_polygon(pixel_mask, to_thermal_points(outline.reshape(-1, 2)))
        sensor_mask = _make_sensor_mask(size, rectangles)
        points = to_thermal_points(self.samples).round().astype(int)
        pixels = points.clip(0, np.subtract(size, 1))
        is_covered = (pixels == points).all(axis=1) & sensor_mask[pixels[:, 1], pixels[:, 0]]
        return ThermalProjection(pixel_mask.astype(bool) & sensor_mask, pixels, is_covered)


def _fill_polygon(mask: Image, polygon: Points) -> None:
    cv2.fillPoly(mask, [polygon.clip(-1e8, 1e8).round().astype(np.int32)], 1)


def _make_sensor_mask(size: Size, filled_rectangles: Iterable[Rectangle]) -> Image:
    mask = np.ones(size[::-1], bool)
    for left, top, width, height in filled_rectangles:
        mask[get_roi_slices((left, top), (width, height))] = False
    return mask
