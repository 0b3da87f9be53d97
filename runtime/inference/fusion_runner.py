"""`FusionRunner`, which runs a fusion model's own graph or its CPU kernels."""

import numpy as np

from duskfuse.runtime.core.geometry import get_roi_slices
from duskfuse.runtime.core.image_ops import Image, resize_image
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.inference.backends.cpu import FusionRegion
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.model import BundleModel
from duskfuse.runtime.inference.runner import Runner


class FusionRunner(Runner):
    """Runs the fusion model `bundle`. The other arguments are those of `Runner`."""

    def __init__(self, bundle: Bundle, backend: str, precision: str, threads: int | None) -> None:
        self.bundle = bundle.require_task("fusion")
        super().__init__(BundleModel(bundle), backend, precision, threads)

    @property
    def has_kernels(self) -> bool:
        """Whether the model runs on the CPU kernels, which `fuse_roi` requires."""
        return bool(self._backend and self._backend.fuse_roi)

    def fuse_roi(
        self, thermal: Image, visible: Image | I420Planes, region: FusionRegion
    ) -> Image | I420Planes:
        """Fuse `region` of `visible`: into a new image if it is BGR, and in place if it is I420.

        The arguments are those of `NumbaExecutor.fuse_roi`.
        """
        if self.should_check_next_frame:
            # The backend's `fuse_roi` bypasses `run`, which checks accuracy on real frames.
            visible_bgr = visible.to_bgr() if isinstance(visible, I420Planes) else visible
            visible_roi = visible_bgr[get_roi_slices(region.origin, region.size)]
            self.run_pair(resize_image(thermal, region.size), np.ascontiguousarray(visible_roi))
        fuse_in_place = self.prepare_backend(region.size).fuse_roi
        assert fuse_in_place
        fused = (
            visible if isinstance(visible, I420Planes) else _copy_outside_region(visible, region)
        )
        fuse_in_place(thermal, visible, fused, region)
        return fused


def _copy_outside_region(image: Image, region: FusionRegion) -> Image:
    """Return a copy of `image` that is uninitialized inside `region`."""
    rows, columns = get_roi_slices(region.origin, region.size)
    copy = np.empty_like(image)
    for margin in (
        np.s_[: rows.start],
        np.s_[rows.stop :],
        np.s_[rows, : columns.start],
        np.s_[rows, columns.stop :],
    ):
        copy[margin] = image[margin]
    return copy
