"""Application of a camera's `rotate` and `flip` options, followed by its `masks`."""

from functools import partial

import numpy as np

from duskfuse.runtime.cameras.preprocessing import masking
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.image_ops import Image, Size
from duskfuse.runtime.core.lazy_image import LazyImage, PlanarImage


class OrientationTransform:
    """Rotates, flips and masks the frames of `masks.camera`, in that order."""

    def __init__(self, masks: masking.MaskLayout) -> None:
        self._masks = masks
        self._camera = masks.camera

    def __call__(self, image: Image, full_size: Size) -> Image:
        """Return `image` transformed, as a contiguous array. `image` is not modified.

        `image` is a frame of `full_size`, a thumbnail of it, or one of its planes.
        """
        upright = self._camera.orientation.apply(image)
        if not self._camera.masks:
            return np.ascontiguousarray(upright)
        output = np.array(upright, order="C")
        masking.fill_masks(self._masks, full_size, [output])
        return output

    def apply_to_planar(self, image: PlanarImage) -> LazyImage:
        """Return `image` with each YUV plane transformed lazily."""
        if not self._camera.has_orientation_or_masks:
            return image
        transform_plane = partial(self, full_size=image.size)
        return image.transform_planes(transform_plane, self._camera.get_rotated_size(image.size))

    def apply_on_gpu(self, image: DeviceImage) -> DeviceImage:
        """Return the visible `image` with its orientation set, and its masks filled in place."""
        orientation = self._camera.orientation
        upright = DeviceImage(image.gpu_array, image.color_space, orientation, is_bgr=True)
        if not self._camera.masks:
            return upright
        return upright.edit_regions(
            partial(masking.fill_masks, self._masks, image.size),
            partial(masking.iter_read_regions, self._masks, image.size),
            partial(masking.iter_written_regions, self._masks, image.size),
        )
