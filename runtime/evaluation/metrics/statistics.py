"""Metrics computed from global statistics of float32 luma images."""

import math

import cv2
import numpy as np

from duskfuse.runtime.core.image_ops import Image, compute_mse


def subtract_mean(image: Image) -> Image:
    """Return a zero-mean copy of the single-channel `image`."""
    return image - np.float32(cv2.mean(image)[0])


def compute_standard_deviation(image: Image) -> float:
    """Return the population standard deviation of the pixels of `image`."""
    return float(cv2.meanStdDev(image)[1].item())


def compute_spatial_frequency(image: Image) -> float:
    """Return the norm of the RMS horizontal and RMS vertical pixel differences of `image`."""
    return math.sqrt(compute_mse(image[:, 1:], image[:, :-1]) + compute_mse(image[1:], image[:-1]))


def compute_average_gradient(image: Image) -> float:
    """Return the mean of sqrt((dx² + dy²) / 2) over `image`, with forward differences."""
    gradient_y = image[1:, :-1] - image[:-1, :-1]
    gradient_x = image[:-1, 1:] - image[:-1, :-1]
    return cv2.mean(cv2.magnitude(gradient_y, gradient_x))[0] / 2**0.5


def compute_correlation(image_a: Image, image_b: Image) -> float:
    """Return Pearson's r of `image_a` and `image_b`, or 0 if either image is constant."""
    sigma_product = compute_standard_deviation(image_a) * compute_standard_deviation(image_b)
    covariance = cv2.mean(subtract_mean(image_a) * subtract_mean(image_b))[0]
    return covariance / sigma_product if sigma_product > 1e-9 else 0.0


def compute_scd(fused: Image, thermal: Image, visible: Image) -> float:
    """Return the sum of the correlations of differences (SCD; Aslantas and Bendes, 2015)."""
    visible_correlation = compute_correlation(fused - thermal, visible)
    thermal_correlation = compute_correlation(fused - visible, thermal)
    return visible_correlation + thermal_correlation
