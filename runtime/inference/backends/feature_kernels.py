"""CPU kernels for the input features of `live`. They mirror `training/models/live.py`.

The public kernel processes a range of rows without the GIL, so that Python threads can share one
frame. BGR frames have the shape [H, 3W], because LLVM needs flat rows and narrow integer types to
vectorize the loops.
"""

import numpy as np
from numba import float32, uint8, uint16, uint32, uint64

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.jit import jit_kernel
from duskfuse.runtime.core.yuv import expand_luma_range
from duskfuse.runtime.inference.compositing import NOISE_VARIANCE

# Width and height of a block, the region that one vector of input features describes.
BLOCK_SIZE_PX = 4
FEATURE_COUNT = 5


@jit_kernel
def convert_bgr_to_luma(bgr_row: Image, luma_row: Image) -> None:
    """Fill `luma_row` from the flat `bgr_row`, which may be longer."""
    for x in range(len(luma_row)):
        weighted_sum = 29 * bgr_row[3 * x] + 150 * bgr_row[3 * x + 1] + 77 * bgr_row[3 * x + 2]
        luma_row[x] = uint16(weighted_sum + 128) >> 8


@jit_kernel
def _average_columns(column_sums: Array, factor: int, output: Image) -> None:
    """Reduce each `factor` values of `column_sums` to the mean of `factor` x `factor` pixels."""
    for x in range(len(output)):
        total = np.int32(0)
        for offset in range(factor):
            total = np.int32(total + column_sums[uint64(x * factor + offset)])
        output[x] = uint8(np.int32(float32(total) * float32(1 / factor**2) + float32(0.5)))


@jit_kernel
def _downscale_luma_row(
    visible: Image,
    roi: tuple[int, int, int, int],
    is_bgr: bool,
    factor: int,
    row: int,
    scratch_row: Image,
    column_sums: Array,
    output: Image,
) -> None:
    """Write `row` of the ROI's luma, area-downscaled by `factor`, to `output`, in its own range."""
    left, top, width, height = roi
    column_sums[:] = 0
    for y in range(row * factor, (row + 1) * factor):
        source_row = visible[top + min(y, height - 1), (3 if is_bgr else 1) * left :]
        if is_bgr:
            convert_bgr_to_luma(source_row, scratch_row)
            source_row = scratch_row
        for x in range(width):
            column_sums[x] += source_row[x]
    column_sums[width:] = column_sums[width - 1]
    # LLVM vectorizes the loop only if the factor is a compile-time constant.
    if factor == 2:
        _average_columns(column_sums, 2, output)
    elif factor == 3:
        _average_columns(column_sums, 3, output)
    elif factor == 4:
        _average_columns(column_sums, 4, output)
    else:
        _average_columns(column_sums, factor, output)


@jit_kernel
def copy_row(source: Image, destination: Image) -> None:
    """Copy the common length of both rows. Numba's slice assignment is several times slower."""
    for x in range(min(len(source), len(destination))):
        destination[x] = source[x]


@jit_kernel
def _compute_block_means(words: Array, means: Array) -> None:
    """Write the mean of each block in one row of blocks.

    Each uint32 of `words` holds one row of a block, so bytes are summed in pairs without a shuffle.
    """
    for x in range(len(means)):
        pair_sums = uint32(0)
        for y in range(BLOCK_SIZE_PX):
            pair_sums = uint32(pair_sums + (words[y, x] & 0xFF00FF) + (words[y, x] >> 8 & 0xFF00FF))
        means[x] = float32(uint16(pair_sums + (pair_sums >> 16))) * float32(1 / 16)


@jit_kernel
def _compute_covariances(words: Array, features: Array, first: int, second: int, row: int) -> None:
    """Write the covariance of the planes `first` and `second` in each block to `features[row]`.

    The first two rows of `features` must hold the planes' means.
    """
    first_words, second_words, covariances = words[first], words[second], features[row]
    for x in range(len(covariances)):
        total = uint32(0)
        for y in range(BLOCK_SIZE_PX):
            for shift in (0, 8, 16, 24):
                intensity = first_words[y, x] >> shift & 0xFF
                total = uint32(total + intensity * (second_words[y, x] >> shift & 0xFF))
        covariances[x] = float32(np.int32(total)) * float32(1 / 16)
    first_means, second_means = features[first], features[second]
    for x in range(len(covariances)):
        covariances[x] -= first_means[x] * second_means[x]


@jit_kernel
def _compute_feature_row(words: Array, features: Array) -> None:
    """Fill `features`, [5, columns], from one row of blocks of the two planes in `words`."""
    for plane in range(2):
        _compute_block_means(words[plane], features[plane])
        _compute_covariances(words, features, plane, plane, 2 + plane)
    _compute_covariances(words, features, 0, 1, 4)
    thermal_variances, visible_variances, correlations = features[2], features[3], features[4]
    for x in range(len(correlations)):
        total_variance = thermal_variances[x] + visible_variances[x] + float32(NOISE_VARIANCE)
        correlations[x] *= float32(2) / total_variance
    for plane in range(2):
        means, variances = features[plane], features[2 + plane]
        for x in range(len(means)):
            means[x] = means[x] * float32(2 / 255) - float32(1)
            variances[x] = np.sqrt(np.sqrt(variances[x] + float32(1))) * float32(0.2) - float32(1)


@jit_kernel
def compute_block_features(
    thermal: Image,
    visible: Image,
    roi: tuple[int, int, int, int],
    is_bgr: bool,
    downscale_factor: int,
    luma: Image,
    blocks: Array,
    start_row: int,
    stop_row: int,
) -> None:
    """Compute the network's input features for a range of block rows.

    Args:
        thermal: The aligned thermal image. It covers `roi`, downscaled by `downscale_factor`.
        visible: The full visible frame, as flat BGR rows or as limited-range luma.
        roi: The left, top, width and height of the fused region in `visible`.
        is_bgr: Whether `visible` is BGR.
        downscale_factor: The number of visible pixels across one pixel of `thermal`.
        luma: Receives the full-range luma of the processed rows, at the size of `thermal`.
        blocks: Receives the features, [5, rows, columns]. Beyond `thermal`, its edge is replicated.
        start_row: The first row of `blocks` to compute.
        stop_row: The exclusive end of the range.
    """
    left, top, roi_width, _ = roi
    height, width = thermal.shape
    planes = np.empty((2, BLOCK_SIZE_PX, blocks.shape[2] * BLOCK_SIZE_PX), np.uint8)
    words = planes.view(np.uint32)
    # A row of `blocks` is not contiguous, which would prevent vectorization.
    features = np.empty((FEATURE_COUNT, blocks.shape[2]), np.float32)
    scratch_row = np.empty(roi_width, np.uint8)
    column_sums = np.empty(width * downscale_factor, np.uint16)
    for row in range(start_row, stop_row):
        for offset in range(BLOCK_SIZE_PX):
            y = min(row * BLOCK_SIZE_PX + offset, height - 1)
            thermal_row, padded_luma_row = planes[0, offset], planes[1, offset]
            luma_row = padded_luma_row[:width]
            if downscale_factor > 1:
                _downscale_luma_row(
                    visible, roi, is_bgr, downscale_factor, y, scratch_row, column_sums, luma_row
                )
            elif is_bgr:
                convert_bgr_to_luma(visible[top + y, 3 * left :], luma_row)
            else:
                copy_row(visible[top + y, left:], luma_row)
            if not is_bgr:
                expand_luma_range(luma_row)
            copy_row(luma_row, luma[y])
            copy_row(thermal[y], thermal_row)
            thermal_row[width:] = thermal_row[width - 1]
            padded_luma_row[width:] = luma_row[width - 1]
        _compute_feature_row(words, features)
        for feature in range(FEATURE_COUNT):
            copy_row(features[feature], blocks[feature, row])
