"""Conversion of decoded video frames to upright images, honoring color range and color matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from duskfuse.runtime.core.image_ops import (
    Image,
    Size,
    check_image_size,
    get_size_wh,
    has_same_aspect_ratio,
    resize_image,
    rotate_image,
)
from duskfuse.runtime.core.lazy_image import LazyImage, PlanarImage, Yuv420Image
from duskfuse.runtime.core.yuv import BT601, BT709, YuvBuffer

# SWS_BILINEAR | SWS_ACCURATE_RND | SWS_FULL_CHR_H_INT, as numbers because PyAV 17 does not name
# them all. FFmpeg's fast conversions are one or two levels too dark, and have a color cast.
SWS_ACCURATE_FLAGS = 0x2 | 0x40000 | 0x2000
# The codes are values of FFmpeg's AVColorSpace.
COLOR_SPACES_BY_CODE = {1: BT709, 5: BT601, 6: BT601}
COLOR_SPACE_BT709 = 1
COLOR_SPACE_UNSPECIFIED = 2
MAX_SD_SIZE = 1279, 576
SQUARE_PIXEL_TOLERANCE = 0.02


class VideoFrameConverter:
    """Converts the frames of one stream to images, as a video player would display them.

    Args:
        pixel_aspect: The stream's pixel aspect ratio. Frames are resized to square pixels.
        aligned_size: The frame size at which the rig was aligned. If the stored frames have that
            aspect ratio, they are not resized, so the alignment stays valid.
    """

    def __init__(self, pixel_aspect: float = 1, aligned_size: Size | None = None) -> None:
        self._reformatter = VideoReformatter()
        self._pixel_aspect = pixel_aspect
        self._aligned_size = aligned_size
        self._orientation: tuple[int, bool] | None = None

    def __call__(self, frame: av.VideoFrame) -> LazyImage:
        """Return `frame` as a lazily converted image, in the first frame's display orientation.

        Raises:
            InputError: The size with square pixels is outside the supported range.
        """
        self._orientation = self._orientation or get_display_orientation(frame)
        quarter_turns, is_mirrored = self._orientation
        if frame.colorspace == COLOR_SPACE_UNSPECIFIED and _is_high_definition(frame):
            frame.colorspace = COLOR_SPACE_BT709
        image = self._make_rotated_image(frame, quarter_turns)
        if is_mirrored:
            image = _transform_image(image, _flip_horizontally, image.size)
        # Resampling would alter raw counts, which have 10 to 16 bits.
        is_raw = frame.format.name.startswith("gray1")
        has_square_pixels = abs(self._pixel_aspect - 1) < SQUARE_PIXEL_TOLERANCE
        if is_raw or has_square_pixels:
            return image
        return self._resize_to_square_pixels(image, quarter_turns)

    def _make_rotated_image(self, frame: av.VideoFrame, quarter_turns: int) -> LazyImage:
        pixel_format = frame.format.name.replace("j", "")
        convert_pixels = partial(self._convert_with_ffmpeg, frame, quarter_turns)
        if frame.colorspace in (*COLOR_SPACES_BY_CODE, COLOR_SPACE_UNSPECIFIED):
            if pixel_format in ("yuv420p", "nv12"):
                return Yuv420Image(_wrap_yuv_planes(frame), quarter_turns)
            if pixel_format == "yuv422p" and not frame.height % 2:
                return Yuv420Image(_wrap_yuv_planes(frame), quarter_turns, convert_pixels)
        return LazyImage(convert_pixels)

    def _resize_to_square_pixels(self, image: LazyImage, quarter_turns: int) -> LazyImage:
        old_size = image.size
        if self._aligned_size and has_same_aspect_ratio(self._aligned_size, old_size, 0.01):
            return image
        width, height = (2 * round(length * self._pixel_aspect / 2) for length in old_size)
        new_size = (old_size[0], height) if quarter_turns % 2 else (width, old_size[1])
        check_image_size(new_size, "With square pixels, the frame")

        def resize_plane(plane: Image) -> Image:
            dimensions = zip(get_size_wh(plane), new_size, old_size, strict=True)
            plane_width, plane_height = (
                max(round(length * new_length / old_length), 1)
                for length, new_length, old_length in dimensions
            )
            return resize_image(plane, (plane_width, plane_height))

        return _transform_image(image, resize_plane, new_size)

    def _convert_with_ffmpeg(self, frame: av.VideoFrame, quarter_turns: int) -> Image:
        is_high_bit_depth = frame.format.components[0].bits > 8
        if frame.format.name.startswith("gray"):
            output_format = "gray16le" if is_high_bit_depth else "gray"
        else:
            output_format = "bgr24"
        converted = self._reformatter.reformat(
            frame, format=output_format, interpolation=SWS_ACCURATE_FLAGS, threads=1
        )
        return rotate_image(converted.to_ndarray(), quarter_turns)


def get_display_orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Return `(quarter_turns, is_mirrored)` from the display matrix of `frame`.

    The rotation is counterclockwise, and the horizontal flip applies after it.
    """
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 0, False
    m00, m01, _, m10, m11 = np.frombuffer(cast(bytes, side_data), np.int32)[:5].tolist()
    is_mirrored = m00 * m11 < m01 * m10
    angle_radians = -math.atan2(m01, -m00 if is_mirrored else m00)
    return round(angle_radians / (math.pi / 2)), is_mirrored


def _is_high_definition(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is non-JPEG YUV larger than SD, for which players assume BT.709."""
    is_yuv = frame.format.name.startswith(("yuv", "nv")) and "j" not in frame.format.name
    return is_yuv and (frame.width > MAX_SD_SIZE[0] or frame.height > MAX_SD_SIZE[1])


def _flip_horizontally(pixels: Image) -> Image:
    return np.ascontiguousarray(pixels[:, ::-1])


def _transform_image(
    image: LazyImage, transform: Callable[[Image], Image], output_size: Size
) -> LazyImage:
    if isinstance(image, PlanarImage):
        return image.transform_planes(transform, output_size)
    return LazyImage(lambda: transform(image.get_pixels()))


def _wrap_yuv_planes(frame: av.VideoFrame) -> YuvBuffer:
    """Wrap the planes of `frame` as 4:2:0 without copying.

    For 4:2:2, two chroma rows are viewed as one row of twice the stride, whose second half is
    never read.
    """
    chroma_height = (frame.height + 1) // 2
    row_counts = frame.height, chroma_height, chroma_height
    luma, *chroma_planes = (
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(row_count, -1)
        for plane, row_count in zip(frame.planes, row_counts, strict=False)
    )
    # NV12 has a single interleaved chroma plane.
    chroma = (chroma_planes[0], chroma_planes[1]) if chroma_planes[1:] else chroma_planes[0]
    is_full_range = frame.format.name.startswith("yuvj") or frame.color_range == ColorRange.JPEG
    color_space = COLOR_SPACES_BY_CODE.get(frame.colorspace, BT601)
    size = frame.width, frame.height
    return YuvBuffer(luma, chroma, size, color_space._replace(is_full_range=is_full_range))
