"""Patch matching between two nearly aligned images, and robust fitting of a transform."""

from typing import NamedTuple

import cv2
import numpy as np
from numba import float32

from duskfuse.runtime.core.geometry import Matrix, Points, transform_points
from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.core.jit import jit_kernel

CELL_SIZE_PX = 8
PATCH_SIZE_CELLS = 4
SEARCH_RADIUS_PX = 5
MIN_CORRELATION = 0.12
# Each basis maps a motion model's parameters to the eight free elements of a homography.
HOMOGRAPHY_BASIS = np.eye(8)
AFFINE_BASIS = HOMOGRAPHY_BASIS[:, :6]
SIMILARITY_BASIS = np.column_stack(
    [
        HOMOGRAPHY_BASIS[0] + HOMOGRAPHY_BASIS[4],  # scale
        HOMOGRAPHY_BASIS[1] - HOMOGRAPHY_BASIS[3],  # rotation
        HOMOGRAPHY_BASIS[2],  # x translation
        HOMOGRAPHY_BASIS[5],  # y translation
    ]
)
TRANSFORM_BASES = SIMILARITY_BASIS, AFFINE_BASIS, HOMOGRAPHY_BASIS
# Coordinates are divided by this scale to keep the least-squares problem well conditioned.
NORMALIZATION_SCALE_PX = 160


class PatchMatches(NamedTuple):
    """Correspondences between thermal patches and the visible image.

    Attributes:
        centers: The patch centers, with shape (N, 2).
        displacements: The translation that aligns each patch, with shape (N, 2).
        curvatures: The negated Hessian of each correlation peak, with shape (N, 2, 2).
    """

    centers: Points
    displacements: Points
    curvatures: Array

    @property
    def corner_mask(self) -> Array:
        """True for patches that constrain both axes. A straight edge constrains only one axis."""
        min_eigenvalues, max_eigenvalues = np.linalg.eigvalsh(self.curvatures).T
        return min_eigenvalues > 0.12 * max_eigenvalues

    def select_subset(self, mask: Array) -> "PatchMatches":
        """Return the matches for which `mask` is True."""
        return PatchMatches(*(array[mask] for array in self))


def match_patches(thermal_fields: list[Array], visible_fields: list[Array]) -> PatchMatches:
    """Match patches by normalized cross-correlation, accumulated over all frames.

    `thermal_fields` and `visible_fields` hold each frame's `compute_orientation_field`.
    """
    thermal = _stack_channels(thermal_fields)
    visible = _stack_channels(visible_fields)
    padding = (0, 0), (SEARCH_RADIUS_PX, SEARCH_RADIUS_PX), (SEARCH_RADIUS_PX, SEARCH_RADIUS_PX)
    surfaces = _sum_patch_cells(_correlate_cells(thermal, np.pad(visible, padding)))
    thermal_energy, visible_energy = (
        _sum_patch_cells(_correlate_cells(stack, stack))[..., 0, 0] for stack in (thermal, visible)
    )
    surfaces /= np.sqrt(thermal_energy * visible_energy)[..., None, None] + 2 * len(thermal_fields)
    row_count, column_count = surfaces.shape[:2]
    origins = np.mgrid[:column_count, :row_count].T.reshape(-1, 2) * 2 * CELL_SIZE_PX
    centers = origins + (PATCH_SIZE_CELLS * CELL_SIZE_PX - 1) / 2
    return _find_subpixel_peaks(centers, surfaces.reshape(-1, *surfaces.shape[2:]))


def _stack_channels(fields: list[Array]) -> Array:
    return np.stack([channel for field in fields for channel in cv2.split(field)])


@jit_kernel
def _correlate_cells(template: Array, padded: Array) -> Array:
    """Correlate each cell of `template` with `padded`, whose padding sets the search radius.

    Both are CHW. The result has shape (cell rows, cell columns, y shifts, x shifts).
    """
    channel_count, height, width = template.shape
    shift_count = padded.shape[1] - height + 1
    sums = np.empty(
        (height // CELL_SIZE_PX, width // CELL_SIZE_PX, shift_count, shift_count), np.float32
    )
    column_sums = np.empty(width, np.float32)
    for row in range(height // CELL_SIZE_PX):
        for shift_y in range(shift_count):
            for shift_x in range(shift_count):
                column_sums[:] = float32(0)
                for channel in range(channel_count):
                    for y in range(row * CELL_SIZE_PX, (row + 1) * CELL_SIZE_PX):
                        template_row = template[channel, y]
                        shifted_row = padded[channel, y + shift_y, shift_x:]
                        for x in range(width):
                            column_sums[x] += template_row[x] * shifted_row[x]
                for column in range(width // CELL_SIZE_PX):
                    sums[row, column, shift_y, shift_x] = column_sums[
                        column * CELL_SIZE_PX : (column + 1) * CELL_SIZE_PX
                    ].sum()
    return sums


def _sum_patch_cells(cells: Array) -> Array:
    """Sum `cells` over patches of 4x4 cells, at a stride of 2 cells."""
    row_count, column_count = (length // 2 * 2 for length in cells.shape[:2])
    row_pairs = cells[:row_count:2] + cells[1:row_count:2]
    blocks = row_pairs[:, :column_count:2] + row_pairs[:, 1:column_count:2]
    return blocks[1:, 1:] + blocks[1:, :-1] + blocks[:-1, 1:] + blocks[:-1, :-1]


def _find_subpixel_peaks(centers: Points, surfaces: Array) -> PatchMatches:
    """Locate the peak of each correlation surface by a quadratic fit.

    Patches whose peak is weak or lies on the border of the search window are dropped.
    """
    squared_shifts = np.arange(-SEARCH_RADIUS_PX, SEARCH_RADIUS_PX + 1) ** 2
    shift_count = len(squared_shifts)
    # Along a ridge, this weighting selects the smallest displacement.
    distance_weights = 1 - 0.002 * (squared_shifts + squared_shifts[:, None])
    scores = (surfaces * distance_weights).reshape(-1, shift_count**2)
    peaks = np.column_stack(np.divmod(scores.argmax(axis=1), shift_count)[::-1])
    is_interior = (np.abs(peaks - SEARCH_RADIUS_PX) < SEARCH_RADIUS_PX).all(axis=1)
    is_valid = (scores.max(axis=1) > MIN_CORRELATION) & is_interior
    x, y = peaks[is_valid].T
    all_windows = np.lib.stride_tricks.sliding_window_view(surfaces, (3, 3), axis=(1, 2))
    windows = all_windows[np.flatnonzero(is_valid), y - 1, x - 1].astype(float)

    dxx = windows[:, 1] @ (1, -2, 1)
    dyy = windows[:, :, 1] @ (1, -2, 1)
    dxy = (windows[:, 0, 0] + windows[:, 2, 2] - windows[:, 0, 2] - windows[:, 2, 0]) / 4
    hessians = np.column_stack([dxx, dxy, dxy, dyy]).reshape(-1, 2, 2)
    # Clamping the eigenvalues makes every curvature matrix positive definite.
    eigenvalues, eigenvectors = np.linalg.eigh(-hessians)
    eigenvalues = np.maximum(eigenvalues, 0.01 * np.maximum(eigenvalues[:, 1:], 1e-4))
    curvatures = eigenvectors * eigenvalues[:, None] @ eigenvectors.transpose(0, 2, 1)
    gradients = np.column_stack([windows[:, 1] @ (-0.5, 0, 0.5), windows[:, :, 1] @ (-0.5, 0, 0.5)])
    subpixel_offsets = np.linalg.solve(curvatures, gradients[..., None])[..., 0].clip(-1, 1)
    displacements = peaks[is_valid] - SEARCH_RADIUS_PX + subpixel_offsets
    return PatchMatches(centers[is_valid], displacements, curvatures)


def fit_similarity_ransac(matches: PatchMatches) -> Matrix:
    """Fit a similarity transform to the corners among `matches` by RANSAC.

    Return the identity if there are fewer than four corners, or if the fit fails or has an
    implausible scale.
    """
    corners = matches.select_subset(matches.corner_mask)
    if len(corners.centers) < 4:
        return np.eye(3)
    similarity, _ = cv2.estimateAffinePartial2D(
        corners.centers, corners.centers + corners.displacements, ransacReprojThreshold=1.5
    )
    is_plausible = similarity is not None and 0.7 < np.linalg.det(similarity[:, :2]) < 1.4
    return np.vstack([similarity, [0, 0, 1]]) if is_plausible else np.eye(3)


def fit_transform(
    matches: PatchMatches, basis: Array, initial_transform: Matrix
) -> tuple[Matrix, float]:
    """Fit a transform to `matches` by iteratively reweighted least squares with a Cauchy loss.

    Residuals are weighted by curvature, so a patch counts only along the axes that it constrains.

    Args:
        matches: The correspondences to fit.
        basis: The motion model, from `TRANSFORM_BASES`.
        initial_transform: The transform that is applied before the fitted update.

    Returns:
        The update composed with `initial_transform`, and the mean loss. If `matches` is empty, the
        identity and infinity.
    """
    if not len(matches.centers):
        return np.eye(3), np.inf
    points = transform_points(initial_transform, matches.centers)
    x, y = points.T / NORMALIZATION_SCALE_PX
    ones, zeros = np.ones_like(x), np.zeros_like(x)
    # The Jacobian of each point with respect to a homography's eight elements, at the identity.
    jacobians = np.array(
        [
            [x, y, ones, zeros, zeros, zeros, -x * x, -x * y],
            [zeros, zeros, zeros, x, y, ones, -x * y, -y * y],
        ]
    )
    whitening = np.linalg.cholesky(matches.curvatures).transpose(0, 2, 1)
    sharpness = np.linalg.norm(whitening, axis=(1, 2))
    whitening /= sharpness[:, None, None]
    confidences = np.minimum(sharpness / np.median(sharpness), 2.5) ** 2
    residuals = whitening @ matches.displacements[..., None]
    targets = residuals + whitening @ (matches.centers - points)[..., None]
    design = whitening @ jacobians.transpose(2, 0, 1) @ basis
    for _ in range(8):
        weights = np.sqrt(confidences / (1 + 2 * (residuals**2).sum(axis=(1, 2))))[:, None, None]
        weighted_design = (weights * design).reshape(2 * len(x), -1)
        weighted_targets = (weights * targets).reshape(-1, 1)
        parameters = np.linalg.lstsq(weighted_design, weighted_targets, rcond=None)[0]
        residuals = targets - design @ parameters
    loss = np.average(np.log1p(2 * (residuals**2).sum(axis=(1, 2))), weights=confidences)
    update = np.eye(3) + np.append(basis @ parameters / NORMALIZATION_SCALE_PX, 0).reshape(3, 3)
    # This converts `update` from normalized coordinates to pixels.
    scales = [1, 1, NORMALIZATION_SCALE_PX]
    return update * scales / np.c_[scales] @ initial_transform, float(loss)


def fit_best_transform(matches: PatchMatches, initial_transform: Matrix) -> tuple[Matrix, Array]:
    """Run `fit_transform` with each of `TRANSFORM_BASES`; return the best transform and its basis.

    Models with more degrees of freedom are penalized, because they also fit noise.
    """
    fits = [fit_transform(matches, basis, initial_transform) for basis in TRANSFORM_BASES]
    best_index = int(np.argmin([loss + 0.08 * index for index, (_, loss) in enumerate(fits)]))
    return fits[best_index][0], TRANSFORM_BASES[best_index]
