"""USB and other V4L2 cameras. OpenCV is used because its reads time out where FFmpeg's hang."""

import os
import time
from collections.abc import Generator
from math import prod
from pathlib import Path

import cv2
import numpy as np

from duskfuse.runtime.cameras.formats import infiray
from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.cameras.sources import devices
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.core.lazy_image import LazyImage

DEFAULT_MAX_PIXELS = 1920 * 1080
YUV_PIXEL_FORMATS = "yuyv", "uyvy", "nv12"
# These are in order of preference. Visible cameras prefer MJPEG, because two uncompressed streams
# exceed the bandwidth of a USB 2 bus.
THERMAL_PIXEL_FORMATS = "y16", "grey", *YUV_PIXEL_FORMATS, "mjpeg"
VISIBLE_PIXEL_FORMATS = "mjpeg", *YUV_PIXEL_FORMATS, "grey"

os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "5")


class V4l2Camera(Source):
    """A V4L2 camera. Each call of `iter_captures` opens the device.

    Args:
        path: The device node, or a symlink to it. It need not exist yet.
        camera: The requested `pixel_format`, `size_wh` and `fps`, each of which is optional.
        is_thermal: Whether to prefer the raw and grayscale pixel formats.
    """

    is_live = True

    def __init__(self, path: Path, camera: CameraConfig, is_thermal: bool) -> None:
        self.name = str(path)
        self._path = path
        self._camera = camera
        self._is_thermal = is_thermal

    def _select_mode(self, device: devices.V4l2Device) -> tuple[str, Size | None]:
        """Return the pixel format and the frame size to request. None keeps the driver's size."""
        default_formats = THERMAL_PIXEL_FORMATS if self._is_thermal else VISIBLE_PIXEL_FORMATS
        formats = [self._camera.pixel_format] if self._camera.pixel_format else default_formats
        requested_size = self._camera.size_wh
        for pixel_format in formats:
            if pixel_format not in device.formats:
                continue
            sizes = device.formats[pixel_format]
            if device.is_infiray and not requested_size:
                return pixel_format, infiray.STACKED_FRAME_SIZE
            if not requested_size:
                sizes_within_limit = [size for size in sizes if prod(size) <= DEFAULT_MAX_PIXELS]
                if sizes_within_limit:
                    return pixel_format, max(sizes_within_limit, key=prod)
                return pixel_format, min(sizes, key=prod, default=None)
            if requested_size in sizes or not sizes:
                return pixel_format, requested_size
        raise InputError(
            f"{device} does not support {_format_mode(' or '.join(formats), requested_size)}. "
            "Run `duskfuse cameras` to list the supported formats and sizes."
        )

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        try:
            device = devices.query_device(self._path)
        except PermissionError as error:
            raise devices.make_permission_error(self._path, error) from None
        pixel_format, size = self._select_mode(device)
        is_infiray_stacked = pixel_format == "yuyv" and size == infiray.STACKED_FRAME_SIZE
        fourcc = cv2.VideoWriter.fourcc(*devices.FOURCC_BY_PIXEL_FORMAT[pixel_format])
        video_capture = cv2.VideoCapture(str(self._path.resolve()), cv2.CAP_V4L2)
        try:
            video_capture.set(cv2.CAP_PROP_FOURCC, fourcc)
            if size:
                video_capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
                video_capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
            if self._camera.fps:
                video_capture.set(cv2.CAP_PROP_FPS, self._camera.fps)
            should_convert_to_bgr = pixel_format not in ("y16", "grey") and not is_infiray_stacked
            video_capture.set(cv2.CAP_PROP_CONVERT_RGB, int(should_convert_to_bgr))
            width = int(video_capture.get(cv2.CAP_PROP_FRAME_WIDTH))
            height = int(video_capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
            actual_fourcc = video_capture.get(cv2.CAP_PROP_FOURCC)
            if actual_fourcc != fourcc or (size and size != (width, height)):
                raise OSError(
                    f"the device rejected {_format_mode(pixel_format, size)}; check whether "
                    "another program is using it"
                )
            while video_capture.grab():
                arrival_time = time.monotonic()
                timestamp = video_capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 or arrival_time
                is_decoded, pixels = video_capture.retrieve()
                if not is_decoded:
                    continue
                if is_infiray_stacked:
                    pixels = infiray.extract_counts(pixels)
                elif pixel_format == "y16":
                    # Some OpenCV releases return Y16 as one row of bytes.
                    pixels = pixels.view(np.uint16).reshape(height, width)
                yield CapturedFrame(
                    LazyImage.from_array(pixels),
                    timestamp,
                    arrival_time=arrival_time,
                    kelvin_per_count=infiray.KELVIN_PER_COUNT if is_infiray_stacked else None,
                )
            raise OSError(
                "the device delivers no frames; if it is connected, try another USB port or "
                "power-cycle it"
            )
        finally:
            video_capture.release()


def _format_mode(pixel_format: str, size: Size | None) -> str:
    return f"{pixel_format} at {size[0]}x{size[1]}" if size else pixel_format
