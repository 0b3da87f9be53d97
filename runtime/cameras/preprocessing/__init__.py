"""Conversion of camera frames to model inputs: upright uint8, gray if thermal, BGR if visible."""

import logging
from pathlib import Path

import cv2
import numpy as np

from duskfuse.runtime.cameras.formats.still_images import ImageFile
from duskfuse.runtime.cameras.preprocessing.gain import GainControl, LutImage
from duskfuse.runtime.cameras.preprocessing.masking import MaskLayout
from duskfuse.runtime.cameras.preprocessing.orientation import OrientationTransform
from duskfuse.runtime.cameras.preprocessing.palettes import ColormapInverter
from duskfuse.runtime.cameras.preprocessing.sensor import DeadPixelCorrector, strip_telemetry
from duskfuse.runtime.cameras.rig import CameraConfig, ThermalCameraConfig
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import (
    MAX_TIME_GAP_SECONDS,
    CameraFrame,
    CapturedFrame,
    make_linear_calibration,
)
from duskfuse.runtime.core.image_ops import (
    Image,
    check_aspect_ratios,
    check_image_size,
    get_size_wh,
    to_bgr,
    to_luma,
)
from duskfuse.runtime.core.lazy_image import LazyImage, PlanarImage, Yuv420Image

log = logging.getLogger(__name__)

INVERSION_LUT = ~np.arange(256, dtype=np.uint8)


class Preprocessor:
    """Preprocesses the frames of one camera. It is stateful, so frames must arrive in order.

    Args:
        camera: The camera's options. A `ThermalCameraConfig` selects thermal preprocessing.
        name: The camera's name in error and log messages.
        masks: The layout of the camera's masks, if the caller knows more than `camera` does.
    """

    def __init__(self, camera: CameraConfig, name: object, masks: MaskLayout | None = None) -> None:
        thermal_config = camera if isinstance(camera, ThermalCameraConfig) else None
        self._name = name
        self._thermal_config = thermal_config
        self._masks = masks or MaskLayout(camera)
        self._orientation = OrientationTransform(self._masks)
        self._gain_control = GainControl()
        self._timestamp = 0.0
        dead_pixels = thermal_config.dead_pixels if thermal_config else []
        self._dead_pixel_corrector = DeadPixelCorrector(dead_pixels)
        self._dead_pixel_rectangles = tuple((x, y, 1, 1) for x, y in dead_pixels)
        self._is_black_hot = bool(thermal_config and thermal_config.polarity == "black-hot")
        self._colormap_inverter = ColormapInverter(
            thermal_config.palette if thermal_config else "auto", name
        )
        self._expects_counts = bool(thermal_config and thermal_config.kelvin_per_count)

    def __call__(self, capture: CapturedFrame) -> CameraFrame | None:
        """Return the preprocessed `capture`, or None if its telemetry reports a closed shutter.

        Raises:
            InputError: The frame size is unsupported, or a thermal frame is in color and matches
                no palette.
        """
        image = self._strip_telemetry(capture.lazy_image)
        if not image:
            return None
        # The scene may have changed during a gap. Dead pixels persist, so only the AGC is reset.
        if abs(capture.time - self._timestamp) > MAX_TIME_GAP_SECONDS:
            self._gain_control = GainControl()
        self._timestamp = capture.time
        if self._thermal_config:
            output, raw_image = self._preprocess_thermal(image)
            kelvin_per_count = self._thermal_config.kelvin_per_count or capture.kelvin_per_count
        else:
            output, raw_image = self._preprocess_visible(image)
            kelvin_per_count = capture.kelvin_per_count
        calibration = capture.lazy_image.radiometric_calibration
        if not calibration and kelvin_per_count:
            calibration = make_linear_calibration(kelvin_per_count)
        filled_rectangles = self._masks.get_rectangles(image.size) + self._dead_pixel_rectangles
        return CameraFrame(
            output,
            capture.time,
            capture.stamp_ns,
            raw_image,
            calibration,
            capture.frame_id,
            filled_rectangles,
        )

    def _preprocess_visible(self, image: LazyImage) -> tuple[LazyImage, LazyImage | None]:
        """Return the uint8 image and the oriented raw image, which is None for 8-bit input."""
        if isinstance(image, DeviceImage) and image.gpu_array.dtype == np.uint8:
            return self._orientation.apply_on_gpu(image), None
        if isinstance(image, PlanarImage):
            return self._orientation.apply_to_planar(image), None
        pixels = self._orientation(image.get_pixels(), image.size)
        if pixels.dtype == np.uint8:
            return LazyImage.from_array(to_bgr(pixels)), None
        bgr = to_bgr(self._gain_control(pixels, self._timestamp))
        return LazyImage.from_array(bgr), LazyImage.from_array(pixels)

    def _preprocess_thermal(self, image: LazyImage) -> tuple[LazyImage, LazyImage | None]:
        """Return the white-hot image and the oriented raw image, which is None for 8-bit input."""
        corrected = image
        if not self._can_stay_on_gpu(image):
            raw = self._orientation(self._convert_to_gray(image), image.size)
            if raw.dtype != np.uint8:
                return self._apply_gain_control(raw), LazyImage.from_array(raw)
            corrected = LazyImage.from_array(self._dead_pixel_corrector.correct_listed_pixels(raw))
        self._warn_missing_counts()
        return LutImage(corrected, INVERSION_LUT) if self._is_black_hot else corrected, None

    def _can_stay_on_gpu(self, thermal: LazyImage) -> bool:
        """Return whether `thermal` needs no correction. If it does, it is downloaded."""
        array = thermal.gpu_array
        needs_correction = (
            self._dead_pixel_rectangles or self._masks.camera.has_orientation_or_masks
        )
        return bool(array and array.dtype == np.uint8 and not (array.shape[2:] or needs_correction))

    def _apply_gain_control(self, raw: Image) -> LutImage:
        counts = self._gain_control.to_counts(raw)
        lut = self._gain_control.compute_lut(counts, self._timestamp)
        corrected = self._dead_pixel_corrector.correct_pixels(raw, counts, lut)
        return LutImage(LazyImage.from_array(corrected), ~lut if self._is_black_hot else lut)

    def preprocess_thumbnail(self, capture: CapturedFrame) -> CameraFrame | None:
        """Preprocess only a thumbnail of `capture`, for cheap health monitoring.

        It returns None and raises `InputError` in the same cases as `__call__`.
        """
        image = self._strip_telemetry(capture.lazy_image)
        if not image:
            return None
        # Only a thermal palette needs the colors.
        if isinstance(image, Yuv420Image) and (not self._thermal_config or image.is_gray()):
            thumbnail = image.make_gray_thumbnail()
        else:
            thumbnail = image.make_thumbnail()
        thumbnail = self._orientation(thumbnail, image.size)
        if thumbnail.dtype != np.uint8:
            output = LazyImage.from_array(self._gain_control(thumbnail, capture.time))
            return CameraFrame(output, capture.time, raw_image=LazyImage.from_array(thumbnail))
        if self._thermal_config and thumbnail.ndim == 3:
            if self._colormap_inverter.detect_palette(thumbnail):
                thumbnail = self._colormap_inverter.invert_colormap(thumbnail)
            else:
                thumbnail = to_luma(thumbnail)
        return CameraFrame(LazyImage.from_array(thumbnail), capture.time)

    def _strip_telemetry(self, image: LazyImage) -> LazyImage | None:
        check_image_size(image.size, self._name)
        position = self._thermal_config.telemetry if self._thermal_config else "none"
        return strip_telemetry(image, position)

    def _convert_to_gray(self, image: LazyImage) -> Image:
        if image.is_gray():
            return image.to_gray()
        thumbnail = self._orientation(image.make_thumbnail(), image.size)
        self._colormap_inverter.detect_palette(thumbnail)
        return self._colormap_inverter.invert_colormap(image.get_pixels())

    def _warn_missing_counts(self) -> None:
        if self._expects_counts:
            log.warning(
                "%s is 8-bit, so kelvin_per_count is ignored. Temperatures need raw counts.",
                self._name,
            )
            self._expects_counts = False


def preprocess_still_image(image: Image, is_thermal: bool, name: object) -> Image:
    """Preprocess a single `image` without a rig: to gray uint8 if `is_thermal`, else to BGR.

    Raises:
        InputError: `Preprocessor` rejects the image. The message refers to it as `name`.
    """
    camera = ThermalCameraConfig(telemetry="none") if is_thermal else CameraConfig()
    frame = Preprocessor(camera, name)(CapturedFrame(LazyImage.from_array(image), 0))
    assert frame  # Only telemetry, which is disabled here, can report a closed shutter.
    return frame.image


def read_image_pair(
    thermal_path: Path, visible_path: Path, *, allow_aspect_mismatch: bool = False
) -> tuple[Image, Image]:
    """Read and preprocess a thermal and a visible image of the same view.

    Args:
        thermal_path: The thermal image file.
        visible_path: The visible image file. If it is a FLIR JPEG whose embedded thermal image
            has the size of the first file's, the thermal image is warped onto the photo.
        allow_aspect_mismatch: Whether to accept images with different aspect ratios.

    Returns:
        The gray thermal image and the BGR visible image, both uint8. Their sizes may differ.

    Raises:
        InputError: A file is unreadable or rejected by `Preprocessor`, the aspect ratios differ,
            or the FLIR JPEG has no transform between its images.
    """
    thermal = preprocess_still_image(ImageFile(thermal_path, True).get_pixels(), True, thermal_path)
    visible_file = ImageFile(visible_path, False)
    visible = preprocess_still_image(visible_file.get_pixels(), False, visible_path)
    embedded_thermal = visible_file.embedded_thermal
    if embedded_thermal and embedded_thermal.size == get_size_wh(thermal):
        matrix = embedded_thermal.photo_from_thermal
        if matrix is None:
            raise InputError(
                f"{visible_path} has no transform from its thermal image to its photo. "
                "Use `duskfuse fuse`, which estimates the alignment."
            )
        warped_thermal = cv2.warpPerspective(
            thermal, matrix, get_size_wh(visible), borderMode=cv2.BORDER_REPLICATE
        )
        return warped_thermal, visible
    if not allow_aspect_mismatch:
        check_aspect_ratios(
            get_size_wh(thermal), get_size_wh(visible), f"{thermal_path} and {visible_path}"
        )
    return thermal, visible
