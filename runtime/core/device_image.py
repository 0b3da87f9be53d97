"""Images in GPU memory, which are downloaded only when their pixels are read on the host."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from duskfuse.runtime.core.geometry import UPRIGHT, Matrix, Orientation
from duskfuse.runtime.core.gpu import GpuArray
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, to_bgr
from duskfuse.runtime.core.lazy_image import LazyImage, Yuv420Image
from duskfuse.runtime.core.yuv import ColorSpace, I420Planes, YuvBuffer, expand_luma_range

# Returns views of the regions of a plane.
RegionFinder = Callable[[Image], Iterable[Image]]


class DeviceImage(LazyImage):
    """An image in GPU memory.

    Args:
        gpu_array: The pixels: gray, raw, BGR, or NV12 if `color_space` is set.
        color_space: The color space of NV12 pixels.
        orientation: Makes `gpu_array` upright. It is applied only when the pixels are used.
        is_bgr: Whether `get_pixels` converts gray pixels to BGR.
    """

    gpu_array: GpuArray

    def __init__(
        self,
        gpu_array: GpuArray,
        color_space: ColorSpace | None = None,
        orientation: Orientation = UPRIGHT,
        is_bgr: bool = False,
    ) -> None:
        super().__init__(gpu_array.download)
        self.gpu_array = gpu_array
        self.color_space = color_space
        self.orientation = orientation
        self.has_planes = bool(color_space)
        self._is_bgr = is_bgr

    @property
    def size(self) -> Size:
        row_count, width, *_ = self.gpu_array.shape
        height = row_count * 2 // 3 if self.has_planes else row_count
        return self.orientation.get_rotated_size((width, height))

    @cached_property
    def _host_image(self) -> LazyImage:
        pixels = self._decode()
        orientation = self.orientation

        def orient_plane(plane: Image) -> Image:
            return np.ascontiguousarray(orientation.apply(plane))

        if not self.color_space:
            return LazyImage.from_array(orient_plane(to_bgr(pixels) if self._is_bgr else pixels))
        image = Yuv420Image(YuvBuffer.from_nv12(pixels, self.color_space))
        return image if orientation == UPRIGHT else image.transform_planes(orient_plane, self.size)

    def get_pixels(self) -> Image:
        return self._host_image.get_pixels()

    def to_gray(self) -> Image:
        return self._host_image.to_gray()

    def to_i420(self) -> I420Planes:
        return self._host_image.to_i420()

    def get_yuv(self) -> YuvBuffer:
        return self._host_image.get_yuv()

    def download_rows(self, row_step: int) -> tuple[Image, Matrix]:
        """Return every `row_step`th stored row as gray or BGR, and the matrix to those pixels."""
        _, height = self.orientation.get_rotated_size(self.size)
        rows = self.gpu_array.download(np.s_[:height:row_step])
        rows_from_image = np.diag([1, 1 / row_step, 1]) @ self.orientation.get_inverse(self.size)
        if self.has_planes:
            expand_luma_range(rows.reshape(-1))
        return rows, rows_from_image

    def edit_regions(
        self,
        draw_planes: Callable[[list[Image]], None],
        find_read_regions: RegionFinder,
        find_written_regions: RegionFinder,
    ) -> "DeviceImage":
        """Run host code on upright planes, and transfer only the regions that it reads and writes.

        `gpu_array` is modified in place. Return an image of it without any cached pixels.
        """
        canvas = np.empty(self.gpu_array.shape, np.uint8)
        stored_planes = I420Planes.from_nv12(canvas)[:3] if self.has_planes else [canvas]
        planes = [self.orientation.apply(plane) for plane in stored_planes]
        canvas_bytes = canvas.reshape(len(canvas), -1)
        array_bytes = self.gpu_array.reshape(canvas_bytes.shape)
        for region in (region for plane in planes for region in find_read_regions(plane)):
            slices = _find_byte_slices(region, canvas_bytes)
            canvas_bytes[slices] = array_bytes.download(*slices)
        draw_planes(planes)
        for region in (region for plane in planes for region in find_written_regions(plane)):
            slices = _find_byte_slices(region, canvas_bytes)
            array_bytes.upload(canvas_bytes[slices], *slices)
        return DeviceImage(self.gpu_array, self.color_space, self.orientation, self._is_bgr)


def _find_byte_slices(view: Image, base: Array) -> tuple[slice, slice]:
    """Return the rows and columns of the two-dimensional `base` that contain its `view`."""
    extents = np.subtract(view.shape, 1) * view.strides
    offset = view.ctypes.data - base.ctypes.data
    row_bytes, _ = get_size_wh(base)
    top, left = divmod(offset + int(extents[extents < 0].sum()), row_bytes)
    bottom, right = divmod(offset + int(extents[extents > 0].sum()), row_bytes)
    return slice(top, bottom + 1), slice(left, right + 1)
