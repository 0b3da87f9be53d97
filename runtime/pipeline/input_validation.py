"""Validates the arguments of `Pipeline.push`, and copies images because drivers reuse buffers."""

import math
from collections.abc import Callable
from numbers import Real
from time import monotonic, time_ns
from typing import Any

import numpy as np

from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.gpu import GpuArray, is_on_gpu
from duskfuse.runtime.core.image_ops import check_image_size, validate_gray_or_bgr
from duskfuse.runtime.core.lazy_image import LazyImage, Yuv420Image
from duskfuse.runtime.core.yuv import NV12_COLOR_SPACES, YuvBuffer
from duskfuse.runtime.inference.backends.cuda.pool import DeviceMemoryPool


def resolve_timestamps(time: float | None, stamp_ns: int | None) -> tuple[float, int]:
    """Return `time` and `stamp_ns`, deriving a missing value from the other or from the clocks.

    Raises:
        InputError: `time` is not a finite number, or `stamp_ns` is not an integer.
    """
    if not (time is None or (isinstance(time, Real) and math.isfinite(time))):
        raise InputError(f"time is {time!r}; expected a finite number of seconds.")
    if not (stamp_ns is None or isinstance(stamp_ns, int | np.integer)):
        raise InputError(f"stamp_ns is {stamp_ns!r}; expected an integer number of nanoseconds.")
    if stamp_ns is not None:
        return float(stamp_ns / 1e9 if time is None else time), int(stamp_ns)
    if time is None:
        return monotonic(), time_ns()
    return float(time), round(time * 1e9)


def import_pushed_image(
    image: Any,
    name: str,
    nv12: str | None,
    get_memory_pool: Callable[[], DeviceMemoryPool],
) -> LazyImage:
    """Validate a caller's image, and wrap a copy of it.

    Args:
        image: A NumPy array, or an object with `__cuda_array_interface__`.
        name: The image's name in error messages.
        nv12: A key of `NV12_COLOR_SPACES` if `image` is NV12, and otherwise None.
        get_memory_pool: Returns the pool for GPU copies. It is called only for a GPU image.

    Returns:
        A uint8, uint16 or float32 image. NV12 images and uint8 or uint16 GPU images are copied
        immediately. Others are copied on first use, so a dropped frame is never copied.

    Raises:
        InputError: `image` has an unsupported type, dtype or shape.
    """
    if is_on_gpu(image):
        image = get_memory_pool().wrap_external_array(image, name)
    type_name = getattr(image, "dtype", type(image).__name__)
    if not isinstance(image, np.ndarray | GpuArray) or image.dtype.kind not in "uif":
        raise InputError(
            f"{name} has type {type_name}; expected a NumPy array of uint8 or of raw sensor values."
        )
    if nv12:
        _check_nv12(image, name)
        color_space = NV12_COLOR_SPACES[nv12]
        if isinstance(image, GpuArray):
            return DeviceImage(get_memory_pool().copy_array(image), color_space)
        return Yuv420Image(YuvBuffer.from_nv12(np.array(image, order="C"), color_space))
    shape = validate_gray_or_bgr(np.broadcast_to(0, image.shape), name).shape
    if len(shape) == 3 and image.dtype != np.uint8:
        raise InputError(
            f"{name} is a color image of {type_name}; expected uint8 BGR, or HxW raw values."
        )
    image = image.reshape(shape)
    dtype = {"|u1": np.uint8, "<u2": np.uint16, ">u2": np.uint16}.get(image.dtype.str, np.float32)
    if not isinstance(image, GpuArray):
        return LazyImage(lambda: np.array(image, dtype, order="C"))
    if image.dtype != dtype:
        return LazyImage(lambda: image.download().astype(dtype))
    return DeviceImage(get_memory_pool().copy_array(image))


def _check_nv12(image: Any, name: str) -> None:
    row_count, width = image.shape if len(image.shape) == 2 else (1, 1)
    if image.dtype != np.uint8 or row_count % 3 or width % 2:
        raise InputError(
            f"{name} is {image.dtype} with shape {image.shape}. As NV12, it must be uint8 with "
            "shape (height * 3 / 2, width), where width and height are even."
        )
    check_image_size((width, row_count * 2 // 3), name)
