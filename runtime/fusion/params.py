"""The per-frame inputs that `CpuExecutor` and `GraphExecutor` share."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.alignment.warp import ResizeRegistration
from duskfuse.runtime.core.frames import Registration
from duskfuse.runtime.core.geometry import UPRIGHT, Orientation, Roi, get_roi_slices
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh, is_even_size, resize_image
from duskfuse.runtime.core.lazy_image import LazyImage

# The network's input is not downscaled below this width, because the model expects people of a
# certain size.
MIN_PREDICTION_WIDTH_PX = 400

_get_resize_registration = lru_cache(8)(ResizeRegistration)


class FusionParams(NamedTuple):
    """The images and the estimated geometry from which an executor fuses one frame.

    Attributes:
        thermal: The thermal image before warping.
        visible: The full visible image.
        registration: The mapping between the thermal and the visible frame.
        crop: The part of `visible` to output, and the size at which it is fused.
        roi: The part of `crop` that bounds the cameras' overlap.
        roi_origin: The x and y of the top left corner of `roi` in the resized `crop`.
        output_size: The size into which the fused image is letterboxed.
        is_feathered: Whether the overlap's border is blended into `visible`.
        has_tint: Whether bodies get the stronger highlight.
        strength: The weight of the fused image against the visible image.
        orientations: The rotations that a graph must still apply to the stored thermal and visible
            pixels. All other geometry refers to the upright images.
    """

    thermal: LazyImage
    visible: LazyImage
    registration: Registration
    crop: Roi
    roi: Roi
    roi_origin: tuple[int, int]
    output_size: Size
    is_feathered: bool = True
    has_tint: bool = False
    strength: float = 1.0
    orientations: tuple[Orientation, Orientation] = UPRIGHT, UPRIGHT

    @classmethod
    def from_registered_pair(
        cls, thermal: Image, visible: Image, strength: float
    ) -> "FusionParams":
        """Return the parameters for two images of any sizes that have the same field of view."""
        size = get_size_wh(visible)
        registration = _get_resize_registration(get_size_wh(thermal), size)
        images = LazyImage.from_array(thermal), LazyImage.from_array(visible)
        roi = registration.full_roi
        return cls(*images, registration, roi, roi, (0, 0), size, strength=strength)

    @property
    def downscale_factor(self) -> int:
        """The factor by which the maps of `live` are smaller than `roi`.

        Computing them above the thermal camera's resolution adds no information.
        """
        width = self.roi.size[0]
        pixels_per_thermal_pixel = self.registration.resolution_ratio * width / self.roi.width
        return max(1, min(int(pixels_per_thermal_pixel + 0.25), width // MIN_PREDICTION_WIDTH_PX))

    @property
    def map_roi(self) -> Roi:
        """`roi` at the resolution of the maps."""
        return self.roi.downscale(self.downscale_factor)

    def crop_visible(self, should_keep_yuv: bool) -> LazyImage:
        """Return `crop` of `visible` on the host, as YUV if possible and `should_keep_yuv`."""
        image = self.visible
        *geometry, size = self.crop
        if self.crop == Roi.from_size(image.size):
            return image
        left, top, width, height = map(round, geometry)
        slices = get_roi_slices((left, top), (width, height))
        if should_keep_yuv and image.has_planes and is_even_size(size):
            return LazyImage.from_array(image.to_i420().crop_and_resize(*slices, size))
        resized = resize_image(image.get_pixels()[slices], size)
        return LazyImage.from_array(np.ascontiguousarray(resized))

    def get_alpha_mask(self, roi: Roi) -> Image | None:
        """Return the fused image's opacity over `roi`, from 0 to 255, or None if it is opaque."""
        return self.registration.get_alpha_mask(roi) if self.is_feathered else None
