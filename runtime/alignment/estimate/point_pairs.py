"""Alignment from point correspondences that the user selects in both images."""

import csv
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from duskfuse.runtime.alignment.geometry import replace_homography, validate_alignment
from duskfuse.runtime.alignment.lenses import undistort_points
from duskfuse.runtime.cameras.rig import Alignment, Lens
from duskfuse.runtime.core.config import read_text_file
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import Matrix, Points, make_scale_matrix, transform_points
from duskfuse.runtime.core.image_ops import Array, Size

CSV_COLUMNS = ("ir_x", "ir_y", "rgb_x", "rgb_y")
DEFAULT_MAX_ERROR_FRACTION = 0.02  # of the visible frame's width
DUPLICATE_DISTANCE_FRACTION = 0.03  # of the thermal frame's width


def read_point_pairs(path: Path) -> Array:
    """Read the CSV file at `path` into an (N, 4) array in the order of `CSV_COLUMNS`.

    A header may reorder the columns, and any lines above it are ignored. The delimiter may be a
    tab, a semicolon or a comma.

    Raises:
        InputError: The file is unreadable, or a data row does not contain four numbers.
    """
    lines = read_text_file(path, 1_000_000).splitlines()
    text = "".join(lines)
    delimiter = next((character for character in "\t;" if character in text), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip().lower().replace(" ", "_") for cell in row] for row in reader]
    start = next((index + 1 for index, row in enumerate(rows) if set(CSV_COLUMNS) <= set(row)), 0)
    column_indices = [rows[start - 1].index(name) for name in CSV_COLUMNS] if start else range(4)
    point_pairs = []
    for line_number, row in enumerate(rows[start:], start + 1):
        try:
            if any(row):
                cells = [row[index].replace(",", ".") for index in column_indices]
                point_pairs.append([float(cell) for cell in cells])
        except (ValueError, IndexError):
            raise InputError(
                f"Line {line_number} of {path} is neither four numbers nor the header "
                f"{','.join(CSV_COLUMNS)}. Correct or remove it."
            ) from None
    return np.reshape(point_pairs, (-1, 4))


def align_from_points(
    point_pairs: Array,
    thermal_size: Size,
    visible_size: Size,
    initial_alignment: Alignment,
    max_error_fraction: float = DEFAULT_MAX_ERROR_FRACTION,
) -> Alignment:
    """Fit the similarity, affine or projective transform with the lowest leave-one-out error.

    Args:
        point_pairs: An (N, 4) array in the order of `CSV_COLUMNS`.
        thermal_size: The size of the frame in which the thermal points were selected.
        visible_size: The size of the frame in which the visible points were selected.
        initial_alignment: Supplies the lenses and all other fields. Its homography is ignored.
        max_error_fraction: The limit on the error, as a fraction of the visible frame's width.

    Returns:
        `initial_alignment` with the new homography and its mean leave-one-out `error_px`.

    Raises:
        InputError: The points are out of bounds, too few, collinear or inconsistent, or the result
            is implausible.
    """
    if not ((point_pairs >= -0.5) & (point_pairs <= (*thermal_size, *visible_size))).all():
        raise InputError(
            f"A point is outside its frame ({thermal_size[0]}x{thermal_size[1]} thermal, "
            f"{visible_size[0]}x{visible_size[1]} visible). Check the column order."
        )
    distinct_pairs = _merge_duplicates(point_pairs, DUPLICATE_DISTANCE_FRACTION * thermal_size[0])
    thermal_points, visible_points = distinct_pairs[:, :2], distinct_pairs[:, 2:]
    # The smaller singular value measures the points' spread perpendicular to their best-fit line.
    min_singular_value = 0
    if len(distinct_pairs) > 3:
        min_singular_value = np.linalg.svd(thermal_points - thermal_points.mean(axis=0))[1][1]
    if min_singular_value < 0.05 * min(thermal_size):
        raise InputError(
            "Alignment needs at least 4 distinct points that are not collinear; got "
            f"{len(distinct_pairs)} distinct points. Add points across the whole image."
        )
    thermal_points = _rescale_and_undistort(
        thermal_points,
        thermal_size,
        initial_alignment.thermal_lens,
        initial_alignment.thermal_size_wh,
    )
    visible_points = _rescale_and_undistort(
        visible_points,
        visible_size,
        initial_alignment.visible_lens,
        initial_alignment.visible_size_wh,
    )
    undistorted_pairs = np.hstack([thermal_points, visible_points])

    fit_functions = [_fit_similarity, _fit_affine]
    if len(undistorted_pairs) > 5:
        fit_functions.append(_fit_homography)
    error_px, best_index = min(
        (_compute_leave_one_out_error(undistorted_pairs, fit_function), index)
        for index, fit_function in enumerate(fit_functions)
    )
    max_error_px = max_error_fraction * initial_alignment.visible_size_wh[0]
    if not error_px < max_error_px:  # also rejects NaN
        raise InputError(
            f"The points' reprojection error is {error_px:.1f} px; the maximum is "
            f"{max_error_px:.1f} px. {describe_worst_pair(point_pairs)} Check it, or add pairs."
        )
    matrix = fit_functions[best_index](undistorted_pairs)
    if np.linalg.matrix_rank(matrix) < 3:
        raise InputError("The visible points are collinear. Spread them across the whole image.")
    alignment = replace_homography(initial_alignment, matrix, error_px)
    validate_alignment(
        alignment,
        "List the points in the same order for both images, or set `rotate` or `flip` in the rig.",
    )
    return alignment


def _rescale_and_undistort(
    points: Points, frame_size: Size, lens: Lens | None, calibrated_size: Size
) -> Points:
    scaled_points = transform_points(make_scale_matrix(calibrated_size, frame_size), points)
    return undistort_points(scaled_points, lens, calibrated_size)


def _merge_duplicates(point_pairs: Array, min_distance_px: float) -> Array:
    """Average the pairs whose thermal points are closer than `min_distance_px`.

    Duplicates would understate the leave-one-out error, because a copy would remain in each fit.
    """
    clusters: list[list[Array]] = []
    for pair in point_pairs:
        for cluster in clusters:
            if np.linalg.norm(cluster[0][:2] - pair[:2]) < min_distance_px:
                cluster.append(pair)
                break
        else:
            clusters.append([pair])
    return np.reshape([np.mean(cluster, axis=0) for cluster in clusters], (-1, 4))


def describe_worst_pair(point_pairs: Array) -> str:
    """Return a sentence naming the row of `point_pairs` whose removal fits the other rows best."""
    fit_function = _fit_affine if len(point_pairs) > 6 else _fit_similarity
    residuals = _compute_leave_one_out_residuals(point_pairs, fit_function)
    worst_index = int(np.argmin(np.sum(residuals**2, axis=1) - residuals.diagonal() ** 2))
    error_px = residuals[worst_index, worst_index]
    return f"Pair {worst_index + 1} has the largest error, {error_px:.0f} px."


def _fit_similarity(point_pairs: Array) -> Matrix:
    """Fit rotation, scale and translation, the most stable model for a few imprecise points."""
    thermal = point_pairs[:, 0] + 1j * point_pairs[:, 1]
    visible = point_pairs[:, 2] + 1j * point_pairs[:, 3]
    factor, translation = np.linalg.lstsq(np.vander(thermal, 2), visible, rcond=None)[0]
    return np.array(
        [
            [factor.real, -factor.imag, translation.real],
            [factor.imag, factor.real, translation.imag],
            [0, 0, 1],
        ]
    )


def _fit_affine(point_pairs: Array) -> Matrix:
    design = np.column_stack([point_pairs[:, :2], np.ones(len(point_pairs))])
    return np.vstack([np.linalg.lstsq(design, point_pairs[:, 2:], rcond=None)[0].T, [0, 0, 1]])


def _fit_homography(point_pairs: Array) -> Matrix:
    matrix = cv2.findHomography(point_pairs[:, :2], point_pairs[:, 2:])[0]
    return _fit_affine(point_pairs) if matrix is None else matrix


def _compute_leave_one_out_residuals(
    point_pairs: Array, fit_function: Callable[[Array], Matrix]
) -> Array:
    """Return a matrix whose element [i, j] is the residual of pair j in the fit without pair i."""
    residuals = []
    for index in range(len(point_pairs)):
        matrix = fit_function(np.delete(point_pairs, index, 0))
        projected = transform_points(matrix, point_pairs[:, :2])
        residuals.append(np.linalg.norm(projected - point_pairs[:, 2:], axis=1))
    return np.array(residuals)


def _compute_leave_one_out_error(
    point_pairs: Array, fit_function: Callable[[Array], Matrix]
) -> float:
    residuals = _compute_leave_one_out_residuals(point_pairs, fit_function)
    return float(np.mean(residuals.diagonal()))
