"""Images that are decoded or converted on first use."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.core.geometry import Matrix
from duskfuse.runtime.core.gpu import GpuArray
from duskfuse.runtime.core.image_ops import (
    Image,
    Size,
    get_size_wh,
    is_even_size,
    rotate_image,
    to_luma,
)
from duskfuse.runtime.core.yuv import (
    BT601,
    I420Planes,
    YuvBuffer,
)

THUMBNAIL_SIZE = 160, 120

RadiometricCalibration = Callable[[Image], Image]  # Converts raw sensor values to degrees Celsius.


class EmbeddedThermal(NamedTuple):
    """The geometry of a thermal image that is stored in the same file as a photo."""

    size: Size
    photo_from_thermal: Matrix | None  # None unless the camera's metadata provides it.


class LazyImage:
    """An image that calls `decode` on first use, so that a dropped frame costs no pixel work.

    Attributes:
        has_planes: Whether `to_i420` and `get_yuv` are available, which avoid a conversion to BGR.
        gpu_array: The same image in GPU memory, or None. It is NV12 if `has_planes`.
    """

    has_planes = False
    gpu_array: GpuArray | None = None

    def __init__(
        self,
        decode: Callable[[], Image],
        radiometric_calibration: RadiometricCalibration | None = None,
    ) -> None:
        self._decode = decode
        self._radiometric_calibration = radiometric_calibration
        self._pixels: Image | None = None

    @staticmethod
    def from_array(pixels: "Image | I420Planes | LazyImage") -> "LazyImage":
        """Wrap `pixels` without copying. A `LazyImage` is returned unchanged."""
        if isinstance(pixels, LazyImage):
            return pixels
        if isinstance(pixels, I420Planes):
            return PlanarImage(lambda: pixels, pixels.size, pixels.to_bgr)
        return LazyImage(lambda: pixels)

    def get_pixels(self) -> Image:
        """Decode once and return HxW grayscale (uint8, or a wider dtype if raw) or uint8 BGR."""
        if self._pixels is None:
            self._pixels = self._decode()
        return self._pixels

    @property
    def size(self) -> Size:
        """The width and height. The base class decodes the image to find them."""
        return get_size_wh(self.get_pixels())

    @property
    def radiometric_calibration(self) -> RadiometricCalibration | None:
        """The calibration from the metadata of the image's file, or None."""
        return self._radiometric_calibration

    @property
    def embedded_thermal(self) -> EmbeddedThermal | None:
        """The geometry of a thermal image in the same file as this photo, or None."""
        return None

    def is_gray(self) -> bool:
        """Return whether the image is grayscale."""
        return self.get_pixels().ndim == 2

    def to_gray(self) -> Image:
        """Return the full-range luma."""
        return to_luma(self.get_pixels())

    def to_i420(self) -> I420Planes:
        """Return the limited-range BT.601 planes. Requires `has_planes`."""
        raise NotImplementedError

    def get_yuv(self) -> YuvBuffer:
        """Return the planes in the color space that is cheapest to get. Requires `has_planes`."""
        y, u, v, size, _ = self.to_i420()
        return YuvBuffer(y, (u, v), size, BT601)

    def make_thumbnail(self) -> Image:
        """Subsample to `THUMBNAIL_SIZE` by nearest neighbor, which preserves sensor noise."""
        return cv2.resize(self.get_pixels(), THUMBNAIL_SIZE, interpolation=cv2.INTER_NEAREST)


class PlanarImage(LazyImage):
    """A video frame that can pass from a decoder to an encoder without conversion to BGR.

    Args:
        load_planes: Returns the result of `to_i420`.
        size: The width and height. `has_planes` is true only if both are even.
        decode: Returns the result of `get_pixels`.
    """

    def __init__(
        self, load_planes: Callable[[], I420Planes], size: Size, decode: Callable[[], Image]
    ) -> None:
        super().__init__(decode)
        self._load_planes = load_planes
        self._size = size
        self._planes: I420Planes | None = None
        self.has_planes = is_even_size(size)

    @property
    def size(self) -> Size:
        return self._size

    def to_i420(self) -> I420Planes:
        if self._planes is None:
            self._planes = self._load_planes()
        return self._planes

    def transform_planes(self, transform: Callable[[Image], Image], size: Size) -> "PlanarImage":
        """Return a lazily transformed image of `size`.

        `transform` must work on any plane and on BGR, as a rotation does.
        """

        def load_planes() -> I420Planes:
            planes = self.to_i420().trim_padding()
            y, u, v = (np.ascontiguousarray(transform(plane)) for plane in planes)
            return I420Planes(y, u, v, size)

        return TransformedImage(load_planes, size, self, transform)


class TransformedImage(PlanarImage):
    """The result of `transform` on `source`. Its thumbnail derives from that of `source`."""

    def __init__(
        self,
        load_planes: Callable[[], I420Planes],
        size: Size,
        source: LazyImage,
        transform: Callable[[Image], Image],
    ) -> None:
        super().__init__(load_planes, size, lambda: transform(source.get_pixels()))
        self._source = source
        self._transform = transform

    def make_thumbnail(self) -> Image:
        return LazyImage.from_array(self._transform(self._source.make_thumbnail())).make_thumbnail()


class Yuv420Image(PlanarImage):
    """A YUV 4:2:0 frame, the format of nearly all video.

    It is converted with Numba kernels, because FFmpeg's accurate conversion costs more than fusion.

    Args:
        yuv: The decoder's output.
        quarter_turns: The counterclockwise rotation to apply, in units of 90 degrees.
        decode: Replaces the default conversion to BGR, including the rotation.
    """

    def __init__(
        self, yuv: YuvBuffer, quarter_turns: int = 0, decode: Callable[[], Image] | None = None
    ) -> None:
        self._yuv = yuv
        self._quarter_turns = quarter_turns
        self._is_gray: bool | None = None
        size = yuv.size[::-1] if quarter_turns % 2 else yuv.size

        def load_planes() -> I420Planes:
            planes = yuv.to_i420()
            if not quarter_turns:
                return planes
            y, u, v = (rotate_image(plane, quarter_turns) for plane in planes.trim_padding())
            return I420Planes(y, u, v, size)

        def convert_to_bgr() -> Image:
            return rotate_image(yuv.to_bgr(), quarter_turns)

        super().__init__(load_planes, size, decode or convert_to_bgr)

    def get_yuv(self) -> YuvBuffer:
        return super().get_yuv() if self._quarter_turns else self._yuv

    def is_gray(self) -> bool:
        if self._is_gray is None:
            self._is_gray = self._yuv.is_gray()
        return self._is_gray

    def to_gray(self) -> Image:
        return rotate_image(self._yuv.to_gray(), self._quarter_turns)

    def make_thumbnail(self) -> Image:
        y, u, v = self._yuv.split_planes()
        chroma = self._subsample_plane(u, 2), self._subsample_plane(v, 2)
        thumbnail = YuvBuffer(
            self._subsample_plane(y), chroma, THUMBNAIL_SIZE, self._yuv.color_space
        )
        return rotate_image(thumbnail.to_bgr(), self._quarter_turns)

    def make_gray_thumbnail(self) -> Image:
        """Return the luma of `make_thumbnail`, without reading the chroma."""
        thumbnail = self._yuv._replace(y=self._subsample_plane(self._yuv.y), size=THUMBNAIL_SIZE)
        return rotate_image(thumbnail.to_gray(), self._quarter_turns)

    def _subsample_plane(self, plane: Image, subsampling: int = 1) -> Image:
        unpadded = plane[:, : (self._yuv.size[0] + subsampling - 1) // subsampling]
        size = THUMBNAIL_SIZE[0] // subsampling, THUMBNAIL_SIZE[1] // subsampling
        return cv2.resize(unpadded, size, interpolation=cv2.INTER_NEAREST)
