"""Reading of still image files, including thermal data embedded in JPEG and PNG containers."""

import math
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image

from duskfuse.runtime.cameras.formats import flir, infiray
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import make_linear_calibration
from duskfuse.runtime.core.image_files import open_image, read_image
from duskfuse.runtime.core.image_ops import Image, check_image_size, get_size_wh
from duskfuse.runtime.core.lazy_image import EmbeddedThermal, LazyImage, RadiometricCalibration

EXIF_MAKE_TAG = 271
# An alpha channel with fewer unique values is a transparency mask, not a thermal image.
MIN_UNIQUE_ALPHA_VALUES = 16


class DecodedStillImage(NamedTuple):
    """The pixels and the metadata that `ImageFile` exposes."""

    pixels: Image
    radiometric_calibration: RadiometricCalibration | None = None
    embedded_thermal: EmbeddedThermal | None = None


class ImageFile(LazyImage):
    """The image file at `path`, decoded on first access, which may raise `InputError`.

    If the file contains both a thermal and a visible image, `is_thermal` selects between them.
    """

    def __init__(self, path: Path, is_thermal: bool) -> None:
        # The lambda must not capture `self`: the reference cycle would keep the pixels alive until
        # the next garbage collection.
        self._decode_file = decode_file = cache(partial(_decode_file, path, is_thermal))
        super().__init__(lambda: decode_file().pixels)

    @property
    def radiometric_calibration(self) -> RadiometricCalibration | None:
        return self._decode_file().radiometric_calibration

    @property
    def embedded_thermal(self) -> EmbeddedThermal | None:
        return self._decode_file().embedded_thermal


def _decode_file(path: Path, is_thermal: bool) -> DecodedStillImage:
    if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
        extract_image = _extract_embedded_thermal if is_thermal else _extract_embedded_photo
        with open_image(path, path) as file:
            if embedded_image := extract_image(file, path):
                return embedded_image
    pixels = read_image(path)
    counts = infiray.extract_counts_if_stacked(pixels) if is_thermal else None
    if counts is not None:
        return DecodedStillImage(counts, make_linear_calibration(infiray.KELVIN_PER_COUNT))
    return DecodedStillImage(pixels)


def _extract_embedded_thermal(file: PIL.Image.Image, path: Path) -> DecodedStillImage | None:
    if frame := flir.extract_frame_from_jpeg(file, path):
        return DecodedStillImage(
            frame.decode_counts(),
            frame.radiometric_calibration if flir.CAMERA_INFO_RECORD in frame.records else None,
        )
    if file.mode == "RGBA":
        # MFNet and other RGB-T datasets store the thermal image in the alpha channel.
        alpha = np.array(file.getchannel("A"))
        is_image = len(np.unique(alpha[::2, ::2])) >= MIN_UNIQUE_ALPHA_VALUES
        return DecodedStillImage(alpha) if is_image else None
    data = b"".join(body for marker, body in getattr(file, "applist", ()) if marker == "APP3")
    if data and str(file.getexif().get(EXIF_MAKE_TAG, "")).startswith("DJI"):
        return DecodedStillImage(_decode_dji_counts(data, file.width / file.height, path))
    return None


def _decode_dji_counts(data: bytes, aspect_ratio: float, path: Path) -> Image:
    """Reshape `data` by the preview's `aspect_ratio`. The preview may be larger than the sensor."""
    width = max(round(math.sqrt(len(data) / 2 * aspect_ratio)), 1)
    if len(data) % (2 * width):
        raise InputError(
            f"{path} has {len(data)} bytes of DJI thermal data; expected whole rows of {width} "
            "16-bit counts. Export it as TIFF."
        )
    counts = np.frombuffer(data, "<u2").reshape(-1, width).astype(np.uint16)
    check_image_size(get_size_wh(counts), path)
    return counts


def _extract_embedded_photo(file: PIL.Image.Image, path: Path) -> DecodedStillImage | None:
    frame = flir.extract_frame_from_jpeg(file, path)
    if not frame:
        return None
    if flir.PHOTO_RECORD not in frame.records:
        raise InputError(
            f"{path} is a FLIR thermal image with no embedded photo. Pass a separate visible image."
        )
    photo = frame.decode_photo()
    thermal_size = get_size_wh(frame.decode_counts())
    transform = frame.get_photo_from_thermal(get_size_wh(photo))
    return DecodedStillImage(photo, embedded_thermal=EmbeddedThermal(thermal_size, transform))
