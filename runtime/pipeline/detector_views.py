"""The region of the cameras that the detector searches, and each camera's image of it."""

from collections.abc import Iterable

import cv2
import numpy as np

from duskfuse.runtime.cameras.rig import Zone
from duskfuse.runtime.core.frames import Registration
from duskfuse.runtime.core.geometry import Roi, get_roi_slices, make_scale_matrix
from duskfuse.runtime.core.image_ops import MIN_DIMENSION_PX, Image, Size, limit_size
from duskfuse.runtime.inference.detection.cameras import DetectorView

# The context around the zones, as fractions of the frame's height: [[left, top], [right, bottom]].
# The top is larger, because an object whose base is in a zone extends above the zone.
ZONE_MARGINS = (-0.12, -0.3), (0.12, 0.1)
# A crop must enlarge the detector's input by this factor to justify ignoring the rest of the frame.
MIN_CROP_MAGNIFICATION = 1.25


def select_search_roi(
    zones: Iterable[Zone], default_size: Size, frame_size: Size, input_size: Size
) -> Roi:
    """Return the region around the `zones` that have classes, or else the full frame.

    Args:
        zones: The rig's zones.
        default_size: The size for a zone without `size_wh`.
        frame_size: The size of the visible frame.
        input_size: The detector's largest input size.
    """
    polygons = [zone.get_normalized_polygon(default_size) for zone in zones if zone.classes]
    if not polygons:
        return Roi.from_size(frame_size)
    vertices = np.vstack(polygons) * frame_size
    bounds = np.array([vertices.min(axis=0), vertices.max(axis=0)])
    bounds = (bounds + np.multiply(ZONE_MARGINS, frame_size[1])).clip(0, frame_size)
    # The crop fills the detector's input, and is never enlarged.
    reduction = max(*(bounds[1] - bounds[0]) / input_size, 1)
    if max(np.divide(frame_size, input_size)) < MIN_CROP_MAGNIFICATION * reduction:
        return Roi.from_size(frame_size)
    size = np.minimum(np.multiply(input_size, reduction).round(), frame_size).astype(int)
    origin = (bounds.mean(axis=0) - size / 2).clip(0, frame_size - size).round().astype(int)
    return Roi.from_corners(origin.tolist(), (origin + size).tolist())


def crop_visible_view(visible: Image, roi: Roi) -> DetectorView:
    """Return the unscaled `roi` of `visible`."""
    slices = get_roi_slices((round(roi.left), round(roi.top)), roi.size)
    return DetectorView(visible[slices], roi.visible_from_roi)


def warp_thermal_view(
    thermal: Image, registration: Registration, roi: Roi, input_size: Size
) -> DetectorView:
    """Warp `thermal` onto its part of `roi`, so that its boxes have visible coordinates.

    The result keeps the thermal resolution, or has `input_size` if that is finer.
    """
    _, roi = roi.crop_around(registration.bounds, MIN_DIMENSION_PX)
    thermal_size = np.divide(roi.size, registration.resolution_ratio).round().astype(int)
    width, height = max(thermal_size.tolist(), list(limit_size(roi.size, input_size)))
    roi = roi._replace(size=(width, height))
    if registration.get_sampling_grid(roi) is not None:
        return DetectorView(registration.warp_thermal(thermal, roi), roi.visible_from_roi)
    thermal_from_roi = make_scale_matrix(*registration.sizes) @ roi.visible_from_roi
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(
        thermal, thermal_from_roi[:2], roi.size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return DetectorView(warped, roi.visible_from_roi)
