"""Local backgrounds of NxCxHxW maps, from pooling operators that TensorRT supports."""

import torch
from torch import Tensor
from torch.nn import functional as F


def apply_box_blur(maps: Tensor, kernel_size: int = 3) -> Tensor:
    """Average `maps` over square windows of `kernel_size`, excluding the padding."""
    return F.avg_pool2d(
        maps, kernel_size, stride=1, padding=kernel_size // 2, count_include_pad=False
    )


def dilate(maps: Tensor, kernel_size: int) -> Tensor:
    """Return the maximum of `maps` over square windows of `kernel_size`, one axis at a time."""
    radius = kernel_size // 2
    row_maxima = F.max_pool2d(maps, (1, kernel_size), stride=1, padding=(0, radius))
    return F.max_pool2d(row_maxima, (kernel_size, 1), stride=1, padding=(radius, 0))


def erode(maps: Tensor, kernel_size: int) -> Tensor:
    """Return the minimum of `maps` over square windows of `kernel_size`."""
    return torch.neg(dilate(-maps, kernel_size))


def estimate_black_level(thermal_means: Tensor) -> Tensor:
    """Return the level of the coldest large region within about 200 pixels, at half resolution.

    `thermal_means` has the mean of each 16x16 pixels. A warm object cannot change a minimum, so
    nothing pumps when one appears. The maximum of each 2x2 means ignores a narrow black border.
    """
    return apply_box_blur(erode(F.max_pool2d(thermal_means, 2), 7), 7)
