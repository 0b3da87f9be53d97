"""Information-theoretic metrics, computed from gray-level histograms."""

import math

import cv2
import numpy as np

from duskfuse.runtime.core.image_ops import Image


def compute_entropy(*images: Image) -> float:
    """Return the entropy of one image, or the joint entropy of two `images`, in bits."""
    image_count = len(images)
    uint8_images = [image.astype(np.uint8) for image in images]
    histogram = cv2.calcHist(
        uint8_images, range(image_count), None, [256] * image_count, [0, 256] * image_count
    )
    probabilities = histogram[histogram > 0].astype(np.float64) / images[0].size
    return float(abs(np.sum(probabilities * np.log2(probabilities))))


def compute_mutual_information(image_a: Image, image_b: Image) -> float:
    """Return the mutual information of `image_a` and `image_b`, in nats."""
    entropy_sum = compute_entropy(image_a) + compute_entropy(image_b)
    return (entropy_sum - compute_entropy(image_a, image_b)) * math.log(2)


def compute_normalized_mutual_info(image_a: Image, image_b: Image) -> float:
    """Return the mutual information, normalized to the range 0-1 (Hossny et al., 2008).

    The result is 1 if both `image_a` and `image_b` are constant.
    """
    entropy_sum = compute_entropy(image_a) + compute_entropy(image_b)
    if not entropy_sum:
        return 1.0
    return 2 * (entropy_sum - compute_entropy(image_a, image_b)) / entropy_sum
