"""Both cameras' orientation fields in their overlap, and measures of how well they match."""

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
from duskfuse.runtime.alignment.estimate.patch_matching import PatchMatches, match_patches
from duskfuse.runtime.core.geometry import (
    Matrix,
    make_point_grid,
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh

# The scales at which an overlap is analyzed, as the width of a 4:3 image of the same area.
COARSEST_WIDTH_PX = 112
COARSE_WIDTH_PX = 160
MEDIUM_WIDTH_PX = 224
FINE_WIDTH_PX = 320
FINEST_WIDTH_PX = 448
MIN_OVERLAP_DIMENSION_PX = 48
SIDELOBE_RADIUS_PX = 32
_SHIFT_RANGE_PX = slice(-SIDELOBE_RADIUS_PX, SIDELOBE_RADIUS_PX + 1)
_SHIFT_DISTANCES_PX = np.hypot(*np.mgrid[_SHIFT_RANGE_PX, _SHIFT_RANGE_PX])


class EdgeOverlap:
    """The orientation fields of both cameras, resampled to a common image of their overlap.

    Args:
        frames: Undistorted grayscale (thermal, visible) pairs.
        valid_mask: Selects the thermal pixels to use.
        visible_from_thermal: The homography to evaluate, in pixels of `frames`.
        width_px: The overlap is resampled to the area of a 4:3 image of this width.
    """

    def __init__(
        self, frames: ImagePairs, valid_mask: Image, visible_from_thermal: Matrix, width_px: int
    ) -> None:
        thermal_size, visible_size = map(get_size_wh, frames[0])
        thermal_corners = make_point_grid(thermal_size, 2)
        corners = np.nan_to_num(transform_points(visible_from_thermal, thermal_corners))
        start = np.ceil(corners.min(axis=0)).clip(0, np.subtract(visible_size, 8)).astype(int)
        stop = np.floor(corners.max(axis=0)).clip(start + 8, visible_size).astype(int)
        crop_size: Size = tuple((stop - start).tolist())
        width, height = scale_size(crop_size, width_px * np.sqrt(0.75 / np.prod(crop_size)))
        size = max(width, MIN_OVERLAP_DIMENSION_PX), max(height, MIN_OVERLAP_DIMENSION_PX)
        self.size = size
        crop_from_overlap = make_scale_matrix(crop_size, size)
        self.visible_from_overlap = make_translation_matrix(*start) @ crop_from_overlap
        self.overlap_from_thermal = np.linalg.inv(self.visible_from_overlap) @ visible_from_thermal

        mask = cv2.warpPerspective(
            valid_mask, self.overlap_from_thermal, size, flags=cv2.INTER_NEAREST
        )
        mask = cv2.erode(mask, np.ones((5, 5)), borderValue=(0,))
        # The thermal images are downscaled first, because `warpPerspective` does not antialias.
        thermal_scale = np.ptp(corners[:, 0]) * size[0] / crop_size[0] / thermal_size[0]
        resized_size = scale_size(thermal_size, min(1, thermal_scale))
        thermal_from_resized = make_scale_matrix(thermal_size, resized_size)
        overlap_from_resized = self.overlap_from_thermal @ thermal_from_resized
        self.thermal_fields = []
        self.visible_fields = []
        for thermal, visible in frames:
            resized = resize_antialiased(thermal, resized_size).astype(np.float32)
            warped = cv2.warpPerspective(
                resized, overlap_from_resized, size, borderMode=cv2.BORDER_REPLICATE
            )
            self.thermal_fields.append(compute_orientation_field(warped, mask))
            crop = resize_antialiased(visible[start[1] : stop[1], start[0] : stop[0]], size)
            self.visible_fields.append(compute_orientation_field(crop, mask))

    def find_matches(self) -> PatchMatches:
        """Match thermal patches to the visible fields, in overlap pixels."""
        return match_patches(self.thermal_fields, self.visible_fields)

    def compute_similarity_correction(self) -> Matrix:
        """Return the correction that reduces the homography to the nearest similarity transform.

        A fit that starts from it retains shear and perspective only if its own matches need them.
        """
        points = make_point_grid(self.size, 4)
        thermal_points = transform_points(np.linalg.inv(self.overlap_from_thermal), points)
        visible_points = transform_points(self.visible_from_overlap, points)
        similarity, _ = cv2.estimateAffinePartial2D(
            thermal_points, visible_points, ransacReprojThreshold=1e6
        )
        if similarity is None:
            return np.eye(3)
        return (
            np.linalg.inv(self.visible_from_overlap)
            @ np.vstack([similarity, [0, 0, 1]])
            @ np.linalg.inv(self.overlap_from_thermal)
        )

    def apply_correction(self, correction: Matrix) -> Matrix:
        """Return `visible_from_thermal` composed with `correction`, which is in overlap pixels."""
        return self.visible_from_overlap @ correction @ self.overlap_from_thermal

    def compute_prominence(self, weights: Array | None = None) -> float:
        """Return the correlation at zero shift minus the highest sidelobe, in standard deviations.

        `weights` multiplies the thermal fields, to select pixels or channels.
        """
        width, height = (cv2.getOptimalDFTSize(length + SIDELOBE_RADIUS_PX) for length in self.size)
        thermal_fields = self.thermal_fields
        if weights is not None:
            thermal_fields = [field * weights for field in thermal_fields]
        scores = compute_cross_correlation(
            [compute_spectrum(field, (width, height)) for field in thermal_fields],
            [compute_spectrum(field, (width, height)) for field in self.visible_fields],
        )
        scores = np.roll(scores, SIDELOBE_RADIUS_PX, (0, 1))
        scores = scores[: len(_SHIFT_DISTANCES_PX), : len(_SHIFT_DISTANCES_PX)]
        main_lobe = scores[_SHIFT_DISTANCES_PX < 1.5]
        sidelobes = scores[_SHIFT_DISTANCES_PX > 4]
        return float((main_lobe.max() - sidelobes.max()) / (sidelobes.std() + 1e-6))

    def compute_trimmed_prominence(self) -> float:
        """Return the prominence without the best-matching 10%, which may be text or chance."""
        products = sum(
            thermal * visible
            for thermal, visible in zip(self.thermal_fields, self.visible_fields, strict=True)
        )
        local_scores = cv2.blur(np.sum(products, axis=2), (self.size[0] // 8, self.size[0] // 12))
        return self.compute_prominence(local_scores[..., None] < np.percentile(local_scores, 90))

    def compute_central_prominence(self) -> float:
        """Return the prominence without the top and bottom 15%, where cameras overlay text."""
        normalized_y = np.linspace(-1, 1, self.size[1])
        return self.compute_prominence(np.abs(normalized_y)[:, None, None] < 0.7)

    def compute_diagonal_prominence(self) -> float:
        """Return the prominence of diagonal edges only, which codec block artifacts lack."""
        return self.compute_prominence(np.array([0, 1], np.float32))
