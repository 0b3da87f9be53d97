"""Decoding of ROS image messages."""

import io
from typing import Any, NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import Image


class RosImageEncoding(NamedTuple):
    """Pixel layout of one `sensor_msgs/Image` encoding.

    Attributes:
        dtype: The NumPy type code of one channel value.
        channel_count: The number of values per pixel.
        bgr_conversion_code: The `cv2.cvtColor` code, or None if no conversion is needed.
    """

    dtype: str
    channel_count: int
    bgr_conversion_code: int | None = None


# OpenCV names a Bayer pattern by its second row and column, and ROS by its first.
BAYER_CONVERSION_CODES = {
    "rggb": cv2.COLOR_BayerBG2BGR,
    "bggr": cv2.COLOR_BayerRG2BGR,
    "gbrg": cv2.COLOR_BayerGR2BGR,
    "grbg": cv2.COLOR_BayerGB2BGR,
}
ENCODINGS = {
    **dict.fromkeys(("mono8", "8uc1"), RosImageEncoding("u1", 1)),
    **dict.fromkeys(("mono16", "16uc1"), RosImageEncoding("u2", 1)),
    "32fc1": RosImageEncoding("f4", 1),
    **dict.fromkeys(("bgr8", "8uc3"), RosImageEncoding("u1", 3)),
    "rgb8": RosImageEncoding("u1", 3, cv2.COLOR_RGB2BGR),
    **dict.fromkeys(("bgra8", "8uc4"), RosImageEncoding("u1", 4, cv2.COLOR_BGRA2BGR)),
    "rgba8": RosImageEncoding("u1", 4, cv2.COLOR_RGBA2BGR),
    **dict.fromkeys(("yuv422", "uyvy"), RosImageEncoding("u1", 2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), RosImageEncoding("u1", 2, cv2.COLOR_YUV2BGR_YUY2)),
    **{
        f"bayer_{pattern}8": RosImageEncoding("u1", 1, code)
        for pattern, code in BAYER_CONVERSION_CODES.items()
    },
    **{
        f"bayer_{pattern}16": RosImageEncoding("u2", 1, code)
        for pattern, code in BAYER_CONVERSION_CODES.items()
    },
}


def decode_message(message: Any, name: str) -> Image:
    """Decode `message`, a `sensor_msgs` Image or CompressedImage, to a gray or BGR image.

    Raises:
        InputError: The encoding is unsupported, or the data does not match it. The error refers
            to the topic as `name`.
    """
    if not hasattr(message, "encoding"):
        return read_image(io.BytesIO(message.data), name)
    encoding = ENCODINGS.get(message.encoding.lower())
    if not encoding:
        raise InputError(
            f"{name} has the unsupported encoding {message.encoding}. Use {', '.join(ENCODINGS)}."
        )
    try:
        image = _unpack_pixels(message, encoding)
        if encoding.bgr_conversion_code is None:
            return image
        bgr: Image = cv2.cvtColor(image, encoding.bgr_conversion_code)
    except (ValueError, cv2.error):
        raise InputError(
            f"{name} has a message whose {len(message.data)} bytes are not {message.width}x"
            f"{message.height} {message.encoding}. Check the driver's encoding and step."
        ) from None
    return bgr if bgr.dtype == np.uint8 else (bgr >> 8).astype(np.uint8)


def _unpack_pixels(message: Any, encoding: RosImageEncoding) -> Image:
    wire_dtype = np.dtype(encoding.dtype).newbyteorder(">" if message.is_bigendian else "<")
    row_bytes = message.width * encoding.channel_count * wire_dtype.itemsize
    rows = message.data.reshape(message.height, message.step)[:, :row_bytes]
    values = np.ascontiguousarray(rows).view(wire_dtype).astype(encoding.dtype)
    image = values.reshape(message.height, message.width, encoding.channel_count)
    return image[..., 0] if encoding.channel_count == 1 else image
