"""Warping, fusion and feathering on the host. `graph/graph_ops.py` mirrors this module."""

from functools import cached_property

import cv2
import numpy as np

from duskfuse.runtime.alignment.warp import feather_border
from duskfuse.runtime.core.constants import DEFAULT_MODEL
from duskfuse.runtime.core.geometry import Roi, get_roi_slices
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.fusion.executor import FusedImage, OutputFormat
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.backends.cpu import FusionRegion
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.compositing import DEFAULT_HIGHLIGHT, TINT_HIGHLIGHT
from duskfuse.runtime.inference.fusion_runner import FusionRunner


class CpuExecutor:
    """Applies `FusionParams` on the host, and runs the model with `runner`."""

    def __init__(self, runner: FusionRunner) -> None:
        self.runner = runner
        self._warp_cache: tuple[object, Image] | None = None  # one key and its value

    def preconvert_image(self, image: LazyImage, output_format: OutputFormat) -> None:
        if not (image.has_planes and output_format.is_yuv and self.runner.has_kernels):
            image.get_pixels()

    def fuse(self, params: FusionParams, output_format: OutputFormat) -> FusedImage:
        runner = self.runner
        runner.prepare_backend(params.crop.size)
        # Letterboxing needs BGR.
        is_yuv = (
            output_format.is_yuv and runner.has_kernels and params.crop.size == params.output_size
        )
        visible = params.crop_visible(is_yuv)
        if runner.has_kernels:
            as_planes = is_yuv and visible.has_planes
            pixels = visible.get_yuv().copy_as_i420() if as_planes else visible.get_pixels()
            thermal = self._warp_thermal(params, params.map_roi)
            return runner.fuse_roi(thermal, pixels, self._make_region(params))
        fused = self._run_whole_graph(params, visible.get_pixels())
        if not params.has_tint:
            return fused
        thermal = self._warp_thermal(params, params.map_roi)
        region = self._make_region(params)._replace(is_highlight_only=True)
        return self._highlighter.fuse_roi(thermal, fused, region)

    @cached_property
    def _highlighter(self) -> FusionRunner:
        """The built-in `live`, which finds the bodies to tint for any other model."""
        return FusionRunner(Bundle.open(DEFAULT_MODEL), "onnxruntime", "auto", threads=1)

    def _make_region(self, params: FusionParams) -> FusionRegion:
        return FusionRegion(
            params.roi_origin,
            params.roi.size,
            params.downscale_factor,
            params.get_alpha_mask(params.map_roi),
            params.strength,
            TINT_HIGHLIGHT if params.has_tint else DEFAULT_HIGHLIGHT,
        )

    def _run_whole_graph(self, params: FusionParams, visible: Image) -> Image:
        roi_slices = get_roi_slices(params.roi_origin, params.roi.size)
        thermal = self._warp_thermal(params, params.roi)
        visible_roi = np.ascontiguousarray(visible[roi_slices])
        fused = fused_roi = self.runner.run_pair(thermal, visible_roi)
        if params.strength < 1:
            cv2.addWeighted(fused, params.strength, visible_roi, 1 - params.strength, 0, fused)
        if fused.shape != visible.shape:
            fused = visible.copy()
            fused[roi_slices] = fused_roi
        if (alpha_mask := params.get_alpha_mask(params.roi)) is not None:
            feather_border(fused, visible, alpha_mask, params.roi_origin)
        return fused

    def _warp_thermal(self, params: FusionParams, roi: Roi) -> Image:
        """The result is cached, because a slower camera's frame appears in several pairs."""
        cache_key = params.thermal, params.registration, roi
        if not self._warp_cache or self._warp_cache[0] != cache_key:
            warped = params.registration.warp_thermal(params.thermal.get_pixels(), roi)
            self._warp_cache = cache_key, warped
        return self._warp_cache[1]
