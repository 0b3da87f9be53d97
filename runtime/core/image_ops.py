"""Image arrays: type aliases, size limits, color conversion, resizing and error metrics."""

import logging
import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from duskfuse.runtime.core.errors import InputError

log = logging.getLogger(__name__)

Array = NDArray[Any]
Image = Array  # HxW or HxWxC.
Size = tuple[int, int]  # (width, height).

MIN_DIMENSION_PX = 16
MAX_DIMENSION_PX = 8192
MAX_PSNR_DB = 100.0  # Replaces infinity, which JSON cannot represent.


def get_size_wh(image: Image) -> Size:
    """Return the width and height of `image`."""
    return image.shape[1], image.shape[0]


def check_image_size(size: Size, name: object) -> None:
    """Raise `InputError` if `size` is out of range. The message refers to the image as `name`."""
    if min(size) < MIN_DIMENSION_PX or max(size) > MAX_DIMENSION_PX:
        raise InputError(
            f"{name} is {size[0]}x{size[1]}, but width and height must be {MIN_DIMENSION_PX} to "
            f"{MAX_DIMENSION_PX} pixels. Resize or crop it."
        )


def is_even_size(size: Size) -> bool:
    """Return whether both dimensions of `size` are even, as YUV 4:2:0 requires."""
    return not (size[0] % 2 or size[1] % 2)


def has_same_aspect_ratio(size_a: Size, size_b: Size, tolerance: float) -> bool:
    """Return whether the aspect ratios of two sizes differ by less than a relative `tolerance`."""
    return abs(size_a[0] * size_b[1] / (size_a[1] * size_b[0]) - 1) < tolerance


def check_aspect_ratios(
    thermal_size: Size, visible_size: Size, name: object = "The images"
) -> None:
    """Check two images that have no alignment before one is resized onto the other.

    A difference of 3% to 10% in aspect ratio only logs a warning, because cameras themselves
    rescale between ratios such as 5:4 and 4:3.

    Raises:
        InputError: The difference is 10% or more. The message refers to both images as `name`.
    """
    if not has_same_aspect_ratio(thermal_size, visible_size, 0.1):
        raise InputError(
            f"{name} differ in aspect ratio (thermal {thermal_size[0]}x{thermal_size[1]}, visible "
            f"{visible_size[0]}x{visible_size[1]}), so their fields of view differ. Run `duskfuse "
            "align --save RIG` and pass --rig RIG, or stretch them with --registered."
        )
    if not has_same_aspect_ratio(thermal_size, visible_size, 0.03):
        _warn_aspect_ratio_mismatch(thermal_size, visible_size)


@lru_cache(maxsize=64)  # Logs once for each pair of sizes.
def _warn_aspect_ratio_mismatch(thermal_size: Size, visible_size: Size) -> None:
    log.warning(
        "Stretching the %dx%d thermal image to %dx%d, which has a different aspect ratio. If the "
        "images are misaligned, run `duskfuse align`.",
        *thermal_size,
        *visible_size,
    )


def validate_gray_or_bgr(image: Image, name: str) -> Image:
    """Return a user-supplied `image` as HxW or HxWx3. HxWx1 becomes HxW.

    Raises:
        InputError: The shape or size is invalid. The message refers to the image as `name`.
    """
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"{name} has shape {image.shape}; expected HxW grayscale or HxWx3 BGR.")
    check_image_size(get_size_wh(image), name)
    return image[..., 0] if image.shape[2:] == (1,) else image


def to_luma(image: Image) -> Image:
    """Return the BT.601 luma of a BGR `image`. A grayscale image is returned unchanged."""
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def to_bgr(image: Image) -> Image:
    """Convert a grayscale `image` to BGR. A BGR image is returned unchanged."""
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def resize_image(image: Image, size: Size) -> Image:
    """Resize `image` to `size`, with bilinear or area interpolation. Equal sizes make no copy."""
    if get_size_wh(image) == size:
        return image
    use_area = should_resize_by_area(get_size_wh(image), size)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if use_area else cv2.INTER_LINEAR)


def should_resize_by_area(source_size: Size, target_size: Size) -> bool:
    """Return whether an axis shrinks by more than 2x, where bilinear sampling would skip pixels."""
    return source_size[0] > 2 * target_size[0] or source_size[1] > 2 * target_size[1]


def rotate_image(image: Image, quarter_turns: int) -> Image:
    """Rotate `image` counterclockwise by `quarter_turns` * 90 degrees. The result is contiguous."""
    return np.ascontiguousarray(np.rot90(image, quarter_turns) if quarter_turns else image)


def fit_size(size: Size, max_size: Size) -> Size:
    """Return the largest size within `max_size` that has the aspect ratio of `size`."""
    scale = min(max_size[0] / size[0], max_size[1] / size[1])
    width, height = (
        min(max(MIN_DIMENSION_PX, round(dimension * scale)), max_dimension)
        for dimension, max_dimension in zip(size, max_size, strict=True)
    )
    return width, height


def limit_size(size: Size, max_size: Size) -> Size:
    """Scale `size` down to fit `max_size`. Unlike `fit_size`, this never enlarges."""
    is_within_limit = size[0] <= max_size[0] and size[1] <= max_size[1]
    return size if is_within_limit else fit_size(size, max_size)


def get_centering_offset(inner_size: Size, outer_size: Size) -> tuple[int, int]:
    """Return the left and top offsets that center `inner_size` in `outer_size`."""
    return (outer_size[0] - inner_size[0]) // 2, (outer_size[1] - inner_size[1]) // 2


def letterbox_image(bgr: Image, size: Size) -> Image:
    """Resize `bgr` to fit `size`, preserving its aspect ratio, and pad it with black."""
    if get_size_wh(bgr) == size:
        return bgr
    width, height = fit_size(get_size_wh(bgr), size)
    left, top = get_centering_offset((width, height), size)
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    canvas[top : top + height, left : left + width] = resize_image(bgr, (width, height))
    return canvas


def to_uint8(values: Array) -> Image:
    """Round `values` and saturate them to uint8."""
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def compute_mse(image_a: Image, image_b: Image) -> float:
    """Return the mean squared error between `image_a` and `image_b`."""
    return cv2.norm(image_a, image_b, cv2.NORM_L2SQR) / image_a.size


def compute_psnr(mse: float) -> float:
    """Convert the `mse` of 8-bit images to PSNR in decibels, capped at `MAX_PSNR_DB`."""
    if not mse:
        return MAX_PSNR_DB
    return min(10 * math.log10(255**2 / mse), MAX_PSNR_DB)
