"""Estimation of the delay between the two cameras by correlating their motion."""

from collections.abc import Sequence

import cv2
import numpy as np

from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.frames import CameraFrame
from duskfuse.runtime.core.image_ops import Array, Image, get_size_wh

MAX_DELAY_SECONDS = 0.6
DELAY_STEP_SECONDS = 0.005
MOTION_MAP_SIZE = 48, 36


def estimate_delay(
    thermal: Sequence[CameraFrame], visible: Sequence[CameraFrame], alignment: Alignment
) -> float | None:
    """Return the seconds by which `thermal` lags `visible`, or None if there is too little motion.

    The frames must be grayscale. They are compared within the overlap that `alignment` defines.
    """
    if min(len(thermal), len(visible)) < 15:
        return None
    registration = HomographyRegistration(
        alignment, get_size_wh(thermal[0].image), get_size_wh(visible[0].image)
    )
    overlap = registration.overlap
    thermal_times, thermal_motion = _compute_motion_descriptors(
        thermal, [registration.warp_thermal(frame.image)[overlap] for frame in thermal]
    )
    visible_times, visible_motion = _compute_motion_descriptors(
        visible, [frame.image[overlap] for frame in visible]
    )
    # Gaussian kernel regression of motion similarity on lag, over all thermal-visible pairs.
    lags = (thermal_times[:, None] - visible_times).ravel()
    similarities = (thermal_motion @ visible_motion.T).ravel()
    is_in_range = np.abs(lags) < 1.5 * MAX_DELAY_SECONDS
    sigma = 0.6 * max(np.median(np.diff(times)) for times in (thermal_times, visible_times))
    delays = np.arange(-MAX_DELAY_SECONDS, MAX_DELAY_SECONDS, DELAY_STEP_SECONDS)
    weights = np.exp(-0.5 * ((lags[is_in_range] - delays[:, None]) / sigma) ** 2)
    scores = weights @ similarities[is_in_range] / (weights.sum(axis=1) + 1e-9)
    peak_index = int(scores.argmax())
    is_significant = scores[peak_index] > 0.1 and scores[peak_index] - np.median(scores) > 0.03
    if is_significant and 0 < peak_index < len(scores) - 1:
        return float(delays[peak_index])
    return None


def _compute_motion_descriptors(
    frames: Sequence[CameraFrame], images: list[Image]
) -> tuple[Array, Array]:
    """Return the midpoint time and the normalized difference map of consecutive `images`."""
    times = np.array([frame.time for frame in frames])
    thumbnails = [
        cv2.resize(difference.astype(np.float32), MOTION_MAP_SIZE, interpolation=cv2.INTER_AREA)
        for difference in map(cv2.absdiff, images[1:], images)
    ]
    descriptors = np.array([thumbnail.ravel() for thumbnail in thumbnails])
    descriptors -= descriptors.mean(axis=0)
    descriptors -= descriptors.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    return (times[1:] + times[:-1]) / 2, descriptors / (norms + 1e-6)
