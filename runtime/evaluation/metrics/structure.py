"""Metrics that compare the local structure of float32 luma images: SSIM, VIF and Qabf."""

import math
from functools import partial

import cv2
import numpy as np

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.evaluation.metrics.local_moments import compute_ssim_terms, compute_vif_ratios
from duskfuse.runtime.evaluation.metrics.statistics import subtract_mean

MS_SSIM_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def _make_gaussian_taps(kernel_size: int, sigma: float) -> Array:
    return cv2.getGaussianKernel(kernel_size, sigma, cv2.CV_32F).ravel()


_compute_standard_ssim_terms = partial(
    compute_ssim_terms, taps=_make_gaussian_taps(11, 1.5), c1=2.55**2, c2=7.65**2
)


def compute_ssim(image_a: Image, image_b: Image) -> float:
    """Return the SSIM of `image_a` and `image_b`, as defined by Wang et al. (2004)."""
    return _compute_standard_ssim_terms(image_a, image_b)[0]


def compute_box_window_ssim(image_a: Image, image_b: Image) -> float:
    """Return the SSIM of `image_a` and `image_b` in the convention of image fusion papers.

    That convention uses a 7x7 box window, sample variances and a data range of 2.
    """
    # Scaling `c2` by 48/49 is equivalent to using sample variances over the 49 pixels.
    taps = np.ones(7, np.float32)
    return compute_ssim_terms(image_a, image_b, taps, 0.02**2, 0.06**2 * 48 / 49)[0]


def compute_ms_ssim(image_a: Image, image_b: Image) -> float:
    """Return the multi-scale SSIM (Wang et al., 2003) of `image_a` and `image_b`.

    Of the five scales, only those that can contain the 11x11 window are used.
    """
    scale_count = min(5, int(math.log2(min(image_a.shape) / 11)) + 1)
    factors = []
    for scale_index in range(scale_count):
        ssim, contrast_structure = _compute_standard_ssim_terms(image_a, image_b)
        factors.append(max(0, ssim if scale_index == scale_count - 1 else contrast_structure))
        image_a = average_blocks(image_a, 2)
        image_b = average_blocks(image_b, 2)
    weights = np.array(MS_SSIM_WEIGHTS[:scale_count])
    return float(np.prod(np.power(factors, weights / weights.sum())))


def average_blocks(image: Image, block_size: int) -> Image:
    """Return the mean of each complete `block_size` x `block_size` block of the 2-D `image`."""
    height, width = (dimension // block_size for dimension in image.shape)
    cropped = image[: height * block_size, : width * block_size]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)


def compute_vif(fused: Image, source: Image) -> float:
    """Return the pixel-domain visual information fidelity (Sheikh and Bovik, 2006) of `fused`.

    Up to four scales are used. The result is 1 if `source` contains no information.
    """
    # Subtracting the mean keeps float32 accurate enough for the variances.
    fused = subtract_mean(fused)
    source = subtract_mean(source)
    retained_information = source_information = 0.0
    for kernel_size in (17, 9, 5, 3):
        taps = _make_gaussian_taps(kernel_size, kernel_size / 5)
        if kernel_size < 17 and min(source.shape) >= kernel_size:
            fused = _downsample_image(fused, taps)
            source = _downsample_image(source, taps)
        if min(source.shape) >= kernel_size:
            ratios = compute_vif_ratios(fused, source, taps)
            log_ratios = np.log(ratios, out=ratios)
            retained_information += cv2.sumElems(log_ratios[0])[0]
            source_information += cv2.sumElems(log_ratios[1])[0]
    return retained_information / source_information if source_information > 1e-3 else 1.0


def _downsample_image(image: Image, taps: Array) -> Image:
    """Blur `image` with `taps`, crop it to the valid region, and decimate it by 2."""
    radius = len(taps) // 2
    return cv2.sepFilter2D(image, -1, taps, taps)[radius:-radius:2, radius:-radius:2].copy()


def _compute_edges(image: Image) -> tuple[Image, Image]:
    """Return the Sobel magnitude and angle. The border is zero-padded, as in published results."""
    gradient_x = cv2.Sobel(image, -1, 1, 0, borderType=cv2.BORDER_CONSTANT)
    gradient_y = cv2.Sobel(image, -1, 0, 1, scale=-1, borderType=cv2.BORDER_CONSTANT)
    slope = np.full_like(gradient_y, 1e30)
    np.divide(gradient_y, gradient_x, out=slope, where=gradient_x != 0)
    return cv2.magnitude(gradient_x, gradient_y), np.arctan(slope)


def compute_qabf(fused: Image, thermal: Image, visible: Image) -> float:
    """Return the fraction of source edges that `fused` preserves (Xydeas and Petrovic, 2000).

    Edges are weighted by their magnitude. The result is 0 if neither source has an edge.
    """
    fused_magnitude, fused_angle = _compute_edges(fused)
    preserved_weight = total_weight = 0.0
    for source_magnitude, source_angle in map(_compute_edges, (thermal, visible)):
        magnitude_ratio = np.minimum(fused_magnitude, source_magnitude) / np.maximum(
            np.maximum(fused_magnitude, source_magnitude), 1e-6
        )
        angle_similarity = 1 - np.abs(fused_angle - source_angle) * (2 / math.pi)
        # This is the product of the denominators of the paper's two sigmoids.
        attenuation = 1 + np.exp(-15 * (magnitude_ratio - 0.5))
        attenuation *= 1 + np.exp(-22 * (angle_similarity - 0.8))
        preserved_weight += 0.9994 * 0.9879 * cv2.sumElems(source_magnitude / attenuation)[0]
        total_weight += cv2.sumElems(source_magnitude)[0]
    return preserved_weight / total_weight if total_weight else 0.0
