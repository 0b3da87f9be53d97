"""Alignment and lens calibration from a heated chessboard that is moved across the view."""

from functools import partial

import cv2
import numpy as np

from duskfuse.runtime.alignment.estimate.edges import ImagePairs
from duskfuse.runtime.alignment.geometry import (
    make_alignment,
    map_visible_to_thermal,
    validate_alignment,
)
from duskfuse.runtime.alignment.lenses import make_camera_matrix, undistort_points
from duskfuse.runtime.cameras.rig import Alignment, Lens
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import Points, make_scale_matrix, transform_points
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh

MIN_VIEW_COUNT = 6
MAX_ERROR_FRACTION = 0.01  # of the visible frame's width
MIN_COVERAGE_FRACTION = 0.25  # of the thermal frame's area


def align_from_chessboard(
    frames: ImagePairs, pattern_size: Size, thermal_size: Size, visible_size: Size
) -> Alignment:
    """Fit both lenses and the homography to the chessboard corners in `frames`.

    Args:
        frames: Grayscale (thermal, visible) pairs, at any resolution.
        pattern_size: The numbers of inner corners per row and per column.
        thermal_size: The full thermal frame size.
        visible_size: The full visible frame size.

    Returns:
        The alignment. Its `error_px` is measured on a held-out third of the views.

    Raises:
        InputError: `pattern_size` is below 3x3, the views are too few, clustered or inconsistent,
            or the result is implausible.
    """
    if min(pattern_size) < 3:
        raise InputError(
            f"--board is {pattern_size[0]}x{pattern_size[1]}; the minimum is 3x3 inner corners. "
            "Check the corner count."
        )
    views = []
    for thermal, visible in frames:
        thermal_view = _find_corners(thermal, pattern_size, thermal_size)
        visible_view = _find_corners(visible, pattern_size, visible_size)
        if thermal_view is not None and visible_view is not None:
            visible_view = _match_corner_order(visible_view, thermal_view, pattern_size)
            views.append((thermal_view, visible_view))
    if len(views) < MIN_VIEW_COUNT:
        raise InputError(
            f"Both cameras detected the chessboard in {len(views)} frames; the minimum is "
            f"{MIN_VIEW_COUNT}. Check the inner corner count, heat the board, and hold it closer."
        )
    thermal_corners, visible_corners = np.swapaxes(views, 0, 1)
    hull_area = cv2.contourArea(cv2.convexHull(thermal_corners.reshape(-1, 2).astype(np.float32)))
    thermal_area = np.prod(thermal_size)
    if hull_area < MIN_COVERAGE_FRACTION * thermal_area:
        raise InputError(
            f"The chessboard covered {hull_area / thermal_area:.1%} of the thermal frame; the "
            f"minimum is {MIN_COVERAGE_FRACTION:.0%}. Move it into every corner of the view."
        )

    is_held_out = np.arange(len(views)) % 3 == 1
    thermal_fit_corners = thermal_corners[~is_held_out]
    visible_fit_corners = visible_corners[~is_held_out]
    thermal_lens = _calibrate_lens(thermal_fit_corners, pattern_size, thermal_size)
    visible_lens = _calibrate_lens(visible_fit_corners, pattern_size, visible_size)
    matrix, _ = cv2.findHomography(
        undistort_points(thermal_fit_corners, thermal_lens, thermal_size).reshape(-1, 2),
        undistort_points(visible_fit_corners, visible_lens, visible_size).reshape(-1, 2),
    )
    alignment = make_alignment(
        matrix, thermal_size, visible_size, ir_lens=thermal_lens, rgb_lens=visible_lens
    )

    projected = map_visible_to_thermal(alignment, visible_corners[is_held_out])
    residuals = np.linalg.norm(projected - thermal_corners[is_held_out], axis=-1)
    # The ratio of the corners' standard deviations converts thermal pixels to visible pixels.
    visible_std = visible_corners.std(axis=(0, 1)).sum()
    thermal_std = thermal_corners.std(axis=(0, 1)).sum()
    error_px = float(residuals.mean() * visible_std / thermal_std)
    max_error_px = MAX_ERROR_FRACTION * visible_size[0]
    if error_px > max_error_px:
        raise InputError(
            f"The chessboard's reprojection error is {error_px:.1f} px; the maximum is "
            f"{max_error_px:.1f} px. Move the board slowly, at a constant distance."
        )
    validate_alignment(alignment, "Set `rotate` or `flip` in the rig if a camera needs it.")
    return alignment.model_copy(update={"error_px": round(error_px, 2)})


def _find_corners(gray: Image, pattern_size: Size, full_size: Size) -> Points | None:
    """Detect the inner corners in either polarity, and scale them to a frame of `full_size`."""
    # The detector needs larger squares than a low-resolution sensor provides.
    scale = max(1, 480 / gray.shape[1])
    gray = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    for image in (gray, 255 - gray):
        is_detected, corners = cv2.findChessboardCornersSB(image, pattern_size)
        if is_detected:
            full_from_resized = make_scale_matrix(full_size, get_size_wh(gray))
            return transform_points(full_from_resized, corners.reshape(-1, 2))
    return None


def _match_corner_order(corners: Points, reference: Points, pattern_size: Size) -> Points:
    """Return `corners` in the rotation of the pattern that correlates best with `reference`.

    The warm squares are not necessarily the white squares, so the two cameras may number the
    corners from different ends of the board.
    """
    column_count, row_count = pattern_size
    grid = corners.reshape(row_count, column_count, 2)
    quarter_turns = range(0, 4, 1 if column_count == row_count else 2)
    candidates = (np.rot90(grid, count).reshape(-1, 2) for count in quarter_turns)
    return max(candidates, key=partial(np.vdot, reference - reference.mean(axis=0)))


def _calibrate_lens(views: Points, pattern_size: Size, image_size: Size) -> Lens:
    """Fit the focal length, k1 and k2 to `views`, which has shape (views, corners, 2)."""
    column_count, row_count = pattern_size
    object_points = np.mgrid[:column_count, :row_count, :1].T.reshape(-1, 3).astype(np.float32)
    image_points = list(views.astype(np.float32))
    initial_matrix = make_camera_matrix(Lens(focal_px=image_size[0]), image_size)
    flags = (
        cv2.CALIB_USE_INTRINSIC_GUESS
        | cv2.CALIB_FIX_PRINCIPAL_POINT
        | cv2.CALIB_FIX_ASPECT_RATIO
        | cv2.CALIB_ZERO_TANGENT_DIST
        | cv2.CALIB_FIX_K3
    )
    _, camera_matrix, distortion, _, _ = cv2.calibrateCamera(
        [object_points] * len(image_points),
        image_points,
        image_size,
        initial_matrix,
        np.zeros(5),
        flags=flags,
    )
    return Lens(focal_px=camera_matrix[0, 0], k1=distortion.item(0), k2=distortion.item(1))
