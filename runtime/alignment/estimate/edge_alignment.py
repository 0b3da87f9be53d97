"""Targetless alignment from edges: coarse search, patch-based refinement and validation."""

from contextlib import suppress
from functools import lru_cache
from itertools import islice

import cv2
import numpy as np

from duskfuse.runtime.alignment.estimate.coarse_search import generate_candidates
from duskfuse.runtime.alignment.estimate.edges import (
    ImagePairs,
    compute_edge_density,
    mask_text_overlay,
)
from duskfuse.runtime.alignment.estimate.overlap import (
    COARSE_WIDTH_PX,
    COARSEST_WIDTH_PX,
    FINE_WIDTH_PX,
    FINEST_WIDTH_PX,
    MEDIUM_WIDTH_PX,
    EdgeOverlap,
)
from duskfuse.runtime.alignment.estimate.patch_matching import (
    AFFINE_BASIS,
    PatchMatches,
    fit_best_transform,
    fit_similarity_ransac,
    fit_transform,
)
from duskfuse.runtime.alignment.geometry import (
    alignments_differ,
    replace_homography,
    validate_alignment,
)
from duskfuse.runtime.alignment.lenses import distort_points
from duskfuse.runtime.cameras.rig import Alignment, Lens
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import (
    Matrix,
    Points,
    make_pixel_grid,
    make_point_grid,
    make_scale_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh

MAX_SEARCH_FRAMES = 3
MAX_CANDIDATES = 14
# Thresholds on `EdgeOverlap.compute_prominence`, in standard deviations.
MIN_SEARCH_PROMINENCE = 7.0  # to accept the best candidate of a search
MIN_VERIFICATION_PROMINENCE = 4.0  # to confirm an existing alignment
MIN_PARTIAL_PROMINENCE = 1.5  # for the trimmed and the central prominence
MIN_HELD_OUT_PROMINENCE = 1.0  # for the half of the overlap that a fit did not use
# The limit on the distance between fits to two halves of the overlap, in thermal pixels.
MAX_SPLIT_DISAGREEMENT_PX = 3.0
# A pixel within this many gray levels of its temporal median is static.
STATIC_INTENSITY_THRESHOLD = 10
INLIER_THRESHOLD_PX = 1.25
MIN_INLIER_AREA_FRACTION = 0.12
ALIGNMENT_FAILURE_HINT = (
    "Use a lit scene that both cameras see, with thermal contrast across the whole view, "
    "or use --board or --points."
)


def align_from_edges(frames: ImagePairs, initial_alignment: Alignment) -> Alignment:
    """Estimate the homography that aligns the edges in `frames`.

    Args:
        frames: (thermal, visible) pairs from `to_working_image`.
        initial_alignment: Supplies the lenses and all other fields. Its homography is ignored.

    Returns:
        `initial_alignment` with the new homography and its cross-validated `error_px`.

    Raises:
        InputError: The frames do not determine a reliable and plausible alignment.
    """
    frames, valid_mask = _preprocess_frames(frames, initial_alignment)
    # Moving objects are nearer than the background and add parallax, so the search uses them only
    # if the background alone is insufficient.
    if background := _estimate_background(frames):
        with suppress(InputError):
            return _estimate_alignment(
                [background], valid_mask, initial_alignment, refinement_frames=frames
            )
    return _estimate_alignment(frames, valid_mask, initial_alignment)


def _estimate_background(frames: ImagePairs) -> tuple[Image, Image] | None:
    """Return each camera's temporal median, or None for a moving rig or fewer than 3 `frames`."""
    if len(frames) < 3:
        return None
    stacks = [np.stack(images) for images in zip(*frames, strict=True)]
    thermal, visible = (np.sort(stack, axis=0, kind="stable")[len(stack) // 2] for stack in stacks)
    static_fractions = [
        np.mean(cv2.absdiff(image, thermal) < STATIC_INTENSITY_THRESHOLD) for image in stacks[0]
    ]
    return (thermal, visible) if np.mean(static_fractions) > 0.7 else None


def _estimate_alignment(
    frames: ImagePairs,
    valid_mask: Image,
    initial_alignment: Alignment,
    refinement_frames: ImagePairs = (),
) -> Alignment:
    """Search, refine and validate on `frames`. `refinement_frames` adds a final, finer pass."""
    matrix = _find_best_candidate(frames, valid_mask)
    # A low-resolution or compressed image has only noise at the fine scale.
    fine_prominence = EdgeOverlap(frames, valid_mask, matrix, FINE_WIDTH_PX).compute_prominence()
    has_fine_detail = fine_prominence > MIN_VERIFICATION_PROMINENCE
    width_px = FINE_WIDTH_PX if has_fine_detail else MEDIUM_WIDTH_PX
    for _ in range(3):
        overlap = EdgeOverlap(frames, valid_mask, matrix, width_px)
        matches = overlap.find_matches()
        correction, basis = fit_best_transform(matches, overlap.compute_similarity_correction())
        matrix = overlap.apply_correction(correction)
    # At the finest scale, the search radius is too small to match near objects.
    for _ in range(2 if refinement_frames and has_fine_detail else 0):
        finest = EdgeOverlap(refinement_frames, valid_mask, matrix, FINEST_WIDTH_PX)
        refinement, _ = fit_best_transform(
            finest.find_matches(), finest.compute_similarity_correction()
        )
        matrix = finest.apply_correction(refinement)

    best_width_px = _validate_prominence(frames, valid_mask, matrix)
    _validate_inlier_coverage(overlap, matches, correction)
    working_error_px = _cross_validate(frames, valid_mask, overlap, matches, basis, best_width_px)

    thermal_size, visible_size = map(get_size_wh, frames[0])
    error_px = working_error_px * initial_alignment.visible_size_wh[0] / visible_size[0]
    full_size_matrix = (
        make_scale_matrix(initial_alignment.visible_size_wh, visible_size)
        @ matrix
        @ make_scale_matrix(thermal_size, initial_alignment.thermal_size_wh)
    )
    alignment = replace_homography(initial_alignment, full_size_matrix, error_px)
    validate_alignment(alignment, ALIGNMENT_FAILURE_HINT)
    return alignment


def is_consistent_with(frames: ImagePairs, alignment: Alignment) -> bool:
    """Return whether the edges in `frames` clearly confirm `alignment`.

    False does not imply misalignment, because dark frames cannot confirm any alignment.
    """
    frames, valid_mask = _preprocess_frames(frames, alignment)
    thermal_size, visible_size = map(get_size_wh, frames[0])
    matrix = (
        make_scale_matrix(visible_size, alignment.visible_size_wh)
        @ alignment.visible_from_thermal
        @ make_scale_matrix(alignment.thermal_size_wh, thermal_size)
    )
    overlap = EdgeOverlap(frames, valid_mask, matrix, COARSE_WIDTH_PX)
    return (
        overlap.compute_prominence() > MIN_VERIFICATION_PROMINENCE
        and overlap.compute_trimmed_prominence() > 0
    )


def verify_alignment(frames: ImagePairs, alignment: Alignment, source_name: str) -> str:
    """Check an `alignment` from another method against `frames`, and return a one-line report.

    `source_name` names that method's input in the error message, for example "points".

    Raises:
        InputError: The edges in `frames` determine a different alignment.
    """
    if not is_consistent_with(frames, alignment):
        try:
            edge_alignment = align_from_edges(frames, alignment)
        except InputError:
            return "The image edges are insufficient to verify the alignment."
        if alignments_differ(edge_alignment, alignment):
            raise InputError(
                f"The image edges contradict the alignment from the {source_name}. "
                f"Check the {source_name}, or align from the frames alone."
            )
    return "The image edges confirm the alignment."


def _preprocess_frames(frames: ImagePairs, alignment: Alignment) -> tuple[ImagePairs, Image]:
    """Return the undistorted `frames` and a mask of the thermal pixels outside text overlays."""
    thermal_camera = alignment.thermal_lens, alignment.thermal_size_wh
    visible_camera = alignment.visible_lens, alignment.visible_size_wh
    # Text is present in both the first and the last frame, unlike a high-contrast pedestrian.
    valid_mask = mask_text_overlay(frames[0][0]) | mask_text_overlay(frames[-1][0])
    undistorted = [
        (_undistort_image(thermal, *thermal_camera), _undistort_image(visible, *visible_camera))
        for thermal, visible in frames
    ]
    return undistorted, _undistort_image(valid_mask, *thermal_camera)


def _undistort_image(image: Image, lens: Lens | None, calibrated_size: Size) -> Image:
    if lens is None:
        return image
    map_x, map_y = _compute_undistortion_maps(lens, calibrated_size, get_size_wh(image))
    return cv2.remap(image, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


@lru_cache(maxsize=8)
def _compute_undistortion_maps(lens: Lens, calibrated_size: Size, size: Size) -> Array:
    """Return the x and y maps that undistort an image of `size` with `cv2.remap`."""
    points = transform_points(make_scale_matrix(calibrated_size, size), make_pixel_grid(size))
    distorted = distort_points(points, lens, calibrated_size)
    maps = transform_points(make_scale_matrix(size, calibrated_size), distorted)
    return np.ascontiguousarray(maps.transpose(2, 0, 1), np.float32)


def _find_best_candidate(frames: ImagePairs, valid_mask: Image) -> Matrix:
    """Run the coarse search on the `frames` with the most visible edges; return the best matrix."""
    ranked_frames = sorted(frames, key=lambda pair: -compute_edge_density(pair[1]))
    search_frames = ranked_frames[:MAX_SEARCH_FRAMES]
    candidates = [
        _refine_candidate(search_frames, valid_mask, matrix)
        for matrix in islice(generate_candidates(search_frames, valid_mask), MAX_CANDIDATES)
    ]
    return max(candidates, key=lambda matrix: _score_candidate(search_frames, valid_mask, matrix))


def _refine_candidate(frames: ImagePairs, valid_mask: Image, matrix: Matrix) -> Matrix:
    """Refine `matrix` at the coarse scale, by a RANSAC similarity and then an affine fit."""
    overlap = EdgeOverlap(frames, valid_mask, matrix, COARSE_WIDTH_PX)
    matrix = overlap.apply_correction(fit_similarity_ransac(overlap.find_matches()))
    overlap = EdgeOverlap(frames, valid_mask, matrix, COARSE_WIDTH_PX)
    correction, _ = fit_transform(overlap.find_matches(), AFFINE_BASIS, np.eye(3))
    return overlap.apply_correction(correction)


def _score_candidate(frames: ImagePairs, valid_mask: Image, matrix: Matrix) -> float:
    overlap = EdgeOverlap(frames, valid_mask, matrix, COARSE_WIDTH_PX)
    return overlap.compute_prominence() + 2 * overlap.compute_trimmed_prominence()


def _validate_prominence(frames: ImagePairs, valid_mask: Image, matrix: Matrix) -> int:
    """Reject a `matrix` that chance, text or codec artifacts could explain.

    Return the overlap width at which its prominence is highest.
    """
    overlaps = {
        width_px: EdgeOverlap(frames, valid_mask, matrix, width_px)
        for width_px in (COARSEST_WIDTH_PX, COARSE_WIDTH_PX, MEDIUM_WIDTH_PX)
    }
    prominence, best_width_px = max(
        (overlap.compute_prominence(), width_px) for width_px, overlap in overlaps.items()
    )
    if prominence < MIN_SEARCH_PROMINENCE:
        raise _make_estimation_error(
            "no candidate is significantly better than chance",
            f"The prominence is {prominence:.2f}; the minimum is {MIN_SEARCH_PROMINENCE}",
        )
    for compute_partial_prominence in (
        EdgeOverlap.compute_trimmed_prominence,
        EdgeOverlap.compute_central_prominence,
    ):
        partial_prominence = max(map(compute_partial_prominence, overlaps.values()))
        if partial_prominence < MIN_PARTIAL_PROMINENCE:
            raise _make_estimation_error(
                "only a small region matches, such as a text overlay",
                f"The prominence of the remainder is {partial_prominence:.2f}; the minimum is "
                f"{MIN_PARTIAL_PROMINENCE}",
            )
    diagonal_prominence = max(map(EdgeOverlap.compute_diagonal_prominence, overlaps.values()))
    min_diagonal_prominence = min(prominence / 4, MIN_SEARCH_PROMINENCE)
    if diagonal_prominence < min_diagonal_prominence:
        raise _make_estimation_error(
            "only horizontal and vertical edges match, such as compression artifacts",
            f"The prominence of diagonal edges is {diagonal_prominence:.2f}; the minimum is "
            f"{min_diagonal_prominence:.2f}",
        )
    return best_width_px


def _validate_inlier_coverage(
    overlap: EdgeOverlap, matches: PatchMatches, correction: Matrix
) -> None:
    """Reject a `correction` whose inlier corners span too small an area of `overlap`."""
    corners = matches.select_subset(matches.corner_mask)
    is_inlier = _compute_residuals(corners, correction) < INLIER_THRESHOLD_PX
    inliers = corners.centers[is_inlier].astype(np.float32)
    inlier_area = cv2.contourArea(cv2.convexHull(inliers)) if len(inliers) > 2 else 0
    overlap_area = np.prod(overlap.size)
    if inlier_area < MIN_INLIER_AREA_FRACTION * overlap_area:
        raise _make_estimation_error(
            "the inliers are clustered in one region",
            f"They span {inlier_area / overlap_area:.1%} of the overlap; the minimum is "
            f"{MIN_INLIER_AREA_FRACTION:.0%}",
        )


def _cross_validate(
    frames: ImagePairs,
    valid_mask: Image,
    overlap: EdgeOverlap,
    matches: PatchMatches,
    basis: Array,
    width_px: int,
) -> float:
    """Fit each half of `matches` separately, and reject fits that the other half contradicts.

    Return the median held-out residual, in pixels of the visible `frames`.
    """
    splits = _make_split_masks(matches.centers / overlap.size)
    initial_correction = overlap.compute_similarity_correction()

    def fit_subset(mask: Array) -> Matrix:
        return fit_transform(matches.select_subset(mask), basis, initial_correction)[0]

    split_corrections = [(fit_subset(mask), fit_subset(~mask)) for mask in splits]
    residuals = []
    # Each fit of the checkerboard split is evaluated on the squares with the opposite mask value.
    for correction, held_out_value in zip(split_corrections[0], (False, True), strict=True):
        refitted = EdgeOverlap(frames, valid_mask, overlap.apply_correction(correction), width_px)
        pixel_splits = _make_split_masks(make_pixel_grid(refitted.size) / refitted.size)
        prominence = refitted.compute_prominence(pixel_splits[0][..., None] == held_out_value)
        if prominence < MIN_HELD_OUT_PROMINENCE:
            raise _make_estimation_error(
                "a fit to half of the overlap does not match the other half",
                f"The held-out prominence is {prominence:.2f}; the minimum is "
                f"{MIN_HELD_OUT_PROMINENCE}",
            )
        held_out = matches.select_subset(matches.corner_mask & (splits[0] == held_out_value))
        residuals.append(_compute_residuals(held_out, correction))
    disagreement_px = _compute_split_disagreement(overlap, split_corrections)
    if disagreement_px > MAX_SPLIT_DISAGREEMENT_PX:
        raise _make_estimation_error(
            "fits to two halves of the overlap disagree",
            f"They differ by {disagreement_px:.1f} thermal pixels; the maximum is "
            f"{MAX_SPLIT_DISAGREEMENT_PX}",
        )
    # Larger residuals come from false matches.
    max_residual_px = 2 * INLIER_THRESHOLD_PX
    inlier_residuals = [value for value in np.concatenate(residuals) if value < max_residual_px]
    median_residual_px = np.median(inlier_residuals or max_residual_px)
    return float(median_residual_px * overlap.visible_from_overlap[0, 0])


def _compute_split_disagreement(
    overlap: EdgeOverlap, split_corrections: list[tuple[Matrix, Matrix]]
) -> float:
    """Return the RMS, over splits, of the mean distance between the two fits, in thermal pixels."""
    points = make_point_grid(overlap.size, 8)
    thermal_from_overlap = np.linalg.inv(overlap.overlap_from_thermal)
    distances = []
    for first, second in split_corrections:
        first_points = transform_points(thermal_from_overlap @ first, points)
        second_points = transform_points(thermal_from_overlap @ second, points)
        distances.append(np.linalg.norm(first_points - second_points, axis=1).mean())
    return float(np.sqrt(np.mean(np.square(distances))))


def _make_split_masks(normalized_points: Points) -> list[Array]:
    """Halve points in [0, 1) in four ways: by checkerboard, columns, rows and quadrants."""
    x, y = np.moveaxis((4 * normalized_points).astype(int), -1, 0)
    return [index % 2 == 0 for index in (x + y, x, y, x // 2 + y // 2)]


def _compute_residuals(matches: PatchMatches, correction: Matrix) -> Array:
    matched_points = matches.centers + matches.displacements
    return np.linalg.norm(matched_points - transform_points(correction, matches.centers), axis=1)


def _make_estimation_error(reason: str, measurement: str) -> InputError:
    return InputError(
        f"Cannot estimate the alignment from these frames: {reason}. {measurement}. "
        f"{ALIGNMENT_FAILURE_HINT}"
    )
