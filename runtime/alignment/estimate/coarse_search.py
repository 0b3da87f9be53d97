"""Candidate alignments from a low-resolution grid search over scale, rotation and translation."""

from collections.abc import Iterator
from functools import cache

import cv2
import numpy as np

from duskfuse.runtime.alignment.estimate.edges import (
    ImagePairs,
    compute_cross_correlation,
    compute_orientation_field,
    compute_spectrum,
    resize_antialiased,
    scale_size,
)
from duskfuse.runtime.core.geometry import (
    Matrix,
    make_point_grid,
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, has_same_aspect_ratio

# The narrower of the two views is resized to this width.
SEARCH_WIDTH_PX = 100
# Ratios of the thermal view's width to the visible view's width.
CANDIDATE_SCALES = np.geomspace(0.18, 2.5, 66)
CANDIDATE_ROTATIONS_DEGREES = (0, -2.5, 2.5, -5, 5)
# This fraction of the narrower view may lie outside the wider view.
MAX_OVERHANG_FRACTION = 0.3
# The non-maximum suppression radius, as a fraction of the thermal view's width.
MIN_CANDIDATE_DISTANCE_FRACTION = 0.06


def generate_candidates(frames: ImagePairs, valid_mask: Image) -> Iterator[Matrix]:
    """Yield distinct `visible_from_thermal` matrices for `frames`, by descending score.

    `valid_mask` selects the thermal pixels to use.
    """
    thermal_size, visible_size = map(get_size_wh, frames[0])
    # Either the pixels are square, or one camera stretches its image to the other's aspect ratio.
    pixel_aspect_ratios = [1.0]
    if not has_same_aspect_ratio(thermal_size, visible_size, 0.04):
        stretch = visible_size[1] * thermal_size[0] / (visible_size[0] * thermal_size[1])
        pixel_aspect_ratios.append(stretch)
    candidates = _score_candidates(frames, valid_mask, pixel_aspect_ratios)
    thermal_corners = make_point_grid(thermal_size, 2)
    accepted_corners: list[Array] = []
    for _, matrix in sorted(candidates, key=lambda candidate: -candidate[0]):
        corners = transform_points(matrix, thermal_corners)
        min_distance_px = MIN_CANDIDATE_DISTANCE_FRACTION * np.ptp(corners[:, 0])
        if all(np.abs(corners - other).max() > min_distance_px for other in accepted_corners):
            accepted_corners.append(corners)
            yield matrix


def _score_candidates(
    frames: ImagePairs, valid_mask: Image, pixel_aspect_ratios: list[float]
) -> Iterator[tuple[float, Matrix]]:
    """Yield the best score and matrix for each scale, pixel aspect ratio and rotation."""
    thermal_size, visible_size = map(get_size_wh, frames[0])

    @cache
    def compute_thermal_fields(size: Size, degrees: float) -> tuple[list[Array], Matrix]:
        rotation = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), degrees, 1)
        mask = cv2.warpAffine(resize_antialiased(valid_mask, size), rotation, size)
        mask = cv2.erode(cv2.inRange(mask, 200, 255), np.ones((3, 3)))
        fields = []
        for thermal, _ in frames:
            resized = resize_antialiased(thermal, size)
            rotated = cv2.warpAffine(resized, rotation, size, borderMode=cv2.BORDER_REPLICATE)
            fields.append(compute_orientation_field(rotated, mask, equalize=True))
        return fields, np.vstack([rotation, [0, 0, 1]])

    for scale in CANDIDATE_SCALES:
        visible_scale = SEARCH_WIDTH_PX / min(scale, 1) / visible_size[0]
        scaled_visible_size = scale_size(visible_size, visible_scale)
        visible_fields = []
        for _, visible in frames:
            resized = resize_antialiased(visible, scaled_visible_size)
            visible_fields.append(compute_orientation_field(resized, equalize=True))
        width = round(scale * scaled_visible_size[0])
        for pixel_aspect_ratio in pixel_aspect_ratios:
            # A camera stretches its image only to match a similar field of view.
            if pixel_aspect_ratio != 1 and not 0.7 < scale < 1.4:
                continue
            height = max(1, round(width * pixel_aspect_ratio * thermal_size[1] / thermal_size[0]))
            scaled_thermal_size = width, height
            scorer = _TranslationScorer(visible_fields, scaled_thermal_size)
            for degrees in CANDIDATE_ROTATIONS_DEGREES:
                thermal_fields, rotation = compute_thermal_fields(scaled_thermal_size, degrees)
                score, translation = scorer.find_best_translation(thermal_fields)
                visible_from_thermal = (
                    make_scale_matrix(visible_size, scaled_visible_size)
                    @ translation
                    @ rotation
                    @ make_scale_matrix(scaled_thermal_size, thermal_size)
                )
                yield score, visible_from_thermal


class _TranslationScorer:
    """Cross-correlates thermal orientation fields of `thermal_size` with `visible_fields`."""

    def __init__(self, visible_fields: list[Array], thermal_size: Size) -> None:
        sizes = np.array([thermal_size, get_size_wh(visible_fields[0])])
        overhang = np.round(MAX_OVERHANG_FRACTION * sizes.min(axis=0)).astype(int)
        self._min_translation = np.minimum(sizes[1] - sizes[0], 0) - overhang
        self._translation_range = np.abs(sizes[1] - sizes[0]) + 2 * overhang
        width, height = map(cv2.getOptimalDFTSize, (sizes.max(axis=0) + overhang).tolist())
        self._dft_size = width, height
        self._visible_spectra = [
            compute_spectrum(field, self._dft_size) for field in visible_fields
        ]

    def find_best_translation(self, thermal_fields: list[Array]) -> tuple[float, Matrix]:
        """Return the score and the translation matrix of the correlation peak.

        The score is in standard deviations above the expected maximum of as many noise samples.
        """
        thermal_spectra = [compute_spectrum(field, self._dft_size) for field in thermal_fields]
        scores = compute_cross_correlation(thermal_spectra, self._visible_spectra)
        scores = np.roll(scores, -self._min_translation, (1, 0))
        scores = scores[: self._translation_range[1] + 1, : self._translation_range[0] + 1]
        _, peak, _, peak_location = cv2.minMaxLoc(scores)
        score = peak / (scores.std() + 1e-9) - np.sqrt(2 * np.log(scores.size))
        return score, make_translation_matrix(*(self._min_translation + peak_location))
