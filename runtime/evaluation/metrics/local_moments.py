"""Kernels on the local moments of two images.

The moments are computed one row at a time, so that they stay in the CPU cache. A window is a square
that lies entirely inside the image, and is weighted by the separable 1-D filter `taps`.
"""

import numpy as np
from numba import float32, float64

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.jit import jit_kernel


@jit_kernel
def _compute_row_moments(
    image_a: Image, image_b: Image, taps: Array, top: int, column_sums: Array, moments: Array
) -> None:
    """Write the weighted sums of a, b, a², b² and ab to the five rows of `moments`.

    `moments` has one column for each window whose first row is `top`. `column_sums` is a scratch
    buffer of shape (5, image width) for the vertical pass.
    """
    column_sums[:] = 0
    moments[:] = 0
    sum_a, sum_b = column_sums[0], column_sums[1]
    sum_aa, sum_bb, sum_ab = column_sums[2], column_sums[3], column_sums[4]
    for tap_index, tap in enumerate(taps):
        row_a, row_b = image_a[top + tap_index], image_b[top + tap_index]
        for x in range(len(row_a)):
            weighted_a, weighted_b = tap * row_a[x], tap * row_b[x]
            sum_a[x] += weighted_a
            sum_b[x] += weighted_b
            sum_aa[x] += weighted_a * row_a[x]
            sum_bb[x] += weighted_b * row_b[x]
            sum_ab[x] += weighted_a * row_b[x]
    for moment_index in range(5):
        moment_row = moments[moment_index]
        for tap_index, tap in enumerate(taps):
            shifted_sums = column_sums[moment_index, tap_index:]
            for x in range(len(moment_row)):
                moment_row[x] += tap * shifted_sums[x]


@jit_kernel
def compute_ssim_terms(
    image_a: Image, image_b: Image, taps: Array, c1: float, c2: float
) -> tuple[float, float]:
    """Return the mean SSIM over all windows, and the mean of its contrast-structure factor.

    `c1` and `c2` are the stabilizing constants of the luminance and contrast-structure factors.
    """
    row_count = image_a.shape[0] - len(taps) + 1
    column_count = image_a.shape[1] - len(taps) + 1
    column_sums = np.empty((5, image_a.shape[1]), np.float32)
    moments = np.empty((5, column_count), np.float32)
    # With taps of 1 the float32 moments are exact, so only their normalization and the following
    # arithmetic need double precision.
    scale = 1 / float64(taps.sum()) ** 2
    ssim_sum = 0.0
    structure_sum = 0.0
    for top in range(row_count):
        _compute_row_moments(image_a, image_b, taps, top, column_sums, moments)
        for x in range(column_count):
            mean_a, mean_b = moments[0, x] * scale, moments[1, x] * scale
            mean_product = mean_a * mean_b
            squared_means = mean_a * mean_a + mean_b * mean_b
            variance_sum = (float64(moments[2, x]) + float64(moments[3, x])) * scale - squared_means
            structure = (2 * (moments[4, x] * scale - mean_product) + c2) / (variance_sum + c2)
            structure_sum += structure
            ssim_sum += structure * (2 * mean_product + c1) / (squared_means + c1)
    return ssim_sum / (row_count * column_count), structure_sum / (row_count * column_count)


@jit_kernel
def compute_vif_ratios(fused: Image, source: Image, taps: Array) -> Array:
    """Return the two terms 1 + SNR of VIF for each window, with shape (2, rows, columns).

    The logarithm of the first plane is the information that `fused` retains from `source`. The
    logarithm of the second plane is the information in `source`. `taps` must sum to 1.
    """
    row_count = fused.shape[0] - len(taps) + 1
    column_count = fused.shape[1] - len(taps) + 1
    column_sums = np.empty((5, fused.shape[1]), np.float32)
    moments = np.empty((5, column_count), np.float32)
    ratios = np.empty((2, row_count, column_count), np.float32)
    zero = float32(0)
    one = float32(1)
    for top in range(row_count):
        _compute_row_moments(fused, source, taps, top, column_sums, moments)
        retained_ratios, source_ratios = ratios[0, top], ratios[1, top]
        for x in range(column_count):
            fused_variance = moments[2, x] - moments[0, x] * moments[0, x]
            source_variance = max(moments[3, x] - moments[1, x] * moments[1, x], zero)
            covariance = max(moments[4, x] - moments[0, x] * moments[1, x], zero)
            explained_variance = covariance * covariance / max(source_variance, float32(0.01))
            retained_ratios[x] = one + explained_variance / (
                max(fused_variance - explained_variance, zero) + float32(2)
            )
            source_ratios[x] = one + source_variance * float32(0.5)
    return ratios
