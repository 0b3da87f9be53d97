"""Detection of parallax, and of its direction, in recorded frames."""

from collections.abc import Iterable, Iterator

import numpy as np

from duskfuse.runtime.alignment.estimate.edges import (
    ImagePairs,
    compute_orientation_field,
    to_working_image,
)
from duskfuse.runtime.alignment.estimate.overlap import FINE_WIDTH_PX
from duskfuse.runtime.alignment.parallax import ParallaxEstimator
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.image_ops import Array, get_size_wh
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.inference.runner import Runner

PROBE_DISPARITY_FRACTION = 24 / 640  # of the overlap's width
CANDIDATE_ANGLES_RADIANS = np.radians(np.arange(0, 360, 45))
MIN_SCORE_GAIN = 0.03
MIN_PERPENDICULAR_GAIN_RATIO = 2


def estimate_parallax(
    frames: ImagePairs, alignment: Alignment, runner: Runner
) -> tuple[float, float] | None:
    """Return `parallax_px` for `alignment`, or None if `frames` show no parallax.

    The parallax model in `runner` is applied in eight directions. Correction along the cameras'
    baseline improves the edge correlation, and correction perpendicular to it does not.
    """
    registration = HomographyRegistration(alignment, *map(get_size_wh, frames[0]))
    probe_px = PROBE_DISPARITY_FRACTION * registration.bounds.width
    directions = np.column_stack(
        [np.cos(CANDIDATE_ANGLES_RADIANS), np.sin(CANDIDATE_ANGLES_RADIANS)]
    )
    visible_fields = [_compute_overlap_field(visible, registration) for _, visible in frames]

    def compute_score(warped_images: Iterable[Array]) -> float:
        correlations = (
            np.vdot(_compute_overlap_field(warped, registration), visible_field)
            for warped, visible_field in zip(warped_images, visible_fields, strict=True)
        )
        return float(sum(correlations))

    def score_direction(direction: Array) -> float:
        estimator = ParallaxEstimator(registration, probe_px * direction, runner)
        return compute_score(_correct_frames(frames, estimator))

    uncorrected_score = compute_score(registration.warp_thermal(thermal) for thermal, _ in frames)
    scores = np.array([score_direction(direction) for direction in directions])
    gains = (scores - uncorrected_score) / np.maximum(scores, max(uncorrected_score, 1))
    # Diagonal directions are penalized, because few rigs have a diagonal baseline.
    gains[1::2] *= 0.8
    best_index = int(gains.argmax())
    perpendicular_gain = max(gains[best_index - 2], gains[best_index - 6])
    if gains[best_index] < max(MIN_SCORE_GAIN, MIN_PERPENDICULAR_GAIN_RATIO * perpendicular_gain):
        return None
    working_parallax_px = probe_px * directions[best_index]
    parallax_px = working_parallax_px * alignment.visible_size_wh[0] / registration.sizes[1][0]
    x, y = parallax_px.round() + 0  # adding 0 converts -0.0 to 0.0
    return float(x), float(y)


def _compute_overlap_field(image: Array, registration: HomographyRegistration) -> Array:
    return compute_orientation_field(to_working_image(image[registration.overlap], FINE_WIDTH_PX))


def _correct_frames(frames: ImagePairs, estimator: ParallaxEstimator) -> Iterator[Array]:
    """Yield each thermal image of `frames`, warped with its own independent parallax estimate."""
    for thermal, visible in frames:
        estimator.reset()
        registration = estimator(LazyImage.from_array(thermal), LazyImage.from_array(visible))
        yield registration.warp_thermal(thermal)
