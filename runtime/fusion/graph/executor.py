"""Applies `FusionParams` on a GPU, with one engine and one launch for each frame."""

import math

import numpy as np

from duskfuse.runtime.alignment.warp import ResizeRegistration
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.geometry import UPRIGHT, Roi
from duskfuse.runtime.core.image_ops import is_even_size, resize_image, should_resize_by_area
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import BT601, I420Planes
from duskfuse.runtime.fusion.executor import FusedImage, OutputFormat
from duskfuse.runtime.fusion.graph.end_to_end import EndToEndGraph
from duskfuse.runtime.fusion.graph.graph_inputs import GraphInputBuilder, is_raw
from duskfuse.runtime.fusion.graph.graph_ops import GraphPixelFormat, GraphSpec
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.fusion_runner import FusionRunner
from duskfuse.runtime.inference.runner import Runner


class GraphExecutor:
    """Runs the `EndToEndGraph` of the model of `fuser`, on its backend and in `precision`.

    The engine is rebuilt only for a new `GraphSpec` or a larger frame.
    """

    def __init__(self, fuser: FusionRunner, precision: str, is_live: bool) -> None:
        self.runner: Runner = fuser  # until the first frame
        self._fuser = fuser
        self._precision = precision
        self._is_live = is_live
        self._graph: EndToEndGraph | None = None
        self._input_builder = GraphInputBuilder()

    def preconvert_image(self, image: LazyImage, output_format: OutputFormat) -> None:
        """Do nothing, because the graph converts the pixels."""

    def fuse(self, params: FusionParams, output_format: OutputFormat) -> FusedImage:
        params = _resize_on_host(params)
        as_planes = output_format.is_yuv and is_even_size(params.output_size)
        spec = get_graph_spec(self._fuser.bundle, params, as_planes)
        graph = self._graph
        # A new alignment must not stall a live stream for an engine build.
        if graph and self._is_live:
            spec = spec._replace(
                downscale_factor=graph.spec.downscale_factor,
                supersampling_factor=graph.spec.supersampling_factor or spec.supersampling_factor,
                is_fused_in_yuv=graph.spec.is_fused_in_yuv
                and spec.visible_format == spec.fused_format == "nv12",
            )
        inputs = self._input_builder(spec, params)
        if not (graph and graph.spec == spec and graph.accepts_inputs(inputs)):
            self.runner = self._fuser  # Free the old engine before building the new one.
            self._graph = EndToEndGraph(self._fuser.bundle, spec, inputs, params.output_size)
            self.runner = Runner(self._graph, self._fuser.backend, self._precision, threads=1)
        size = params.crop.size
        fused = self.runner.run(inputs, size, to_host=not output_format.is_on_gpu)["fused"]
        fused = fused.reshape(fused.shape[1:3] if as_planes else fused.shape[1:])
        if output_format.is_on_gpu:
            return DeviceImage(fused, BT601 if as_planes else None)
        return I420Planes.from_nv12(fused) if as_planes else fused


def _resize_on_host(params: FusionParams) -> FusionParams:
    """Return `params` without the resizing that the graph does not do.

    A visible frame on the host is cropped there, and is later letterboxed there, so that a live
    camera can change its size without an engine build.
    """
    is_resized = isinstance(params.registration, ResizeRegistration)
    map_size = params.map_roi.size
    if is_resized and should_resize_by_area(params.thermal.size, map_size):
        # The graph's bilinear sampling would skip pixels.
        thermal = LazyImage.from_array(resize_image(params.thermal.get_pixels(), map_size))
        params = params._replace(thermal=thermal)
    if isinstance(params.visible, DeviceImage):
        return params._replace(orientations=(UPRIGHT, params.visible.orientation))
    size = params.crop.size
    visible = params.crop_visible(should_keep_yuv=True)
    return params._replace(visible=visible, crop=Roi.from_size(size), output_size=size)


def get_graph_spec(bundle: Bundle, params: FusionParams, as_planes: bool) -> GraphSpec:
    """Return the spec that applies `params` with `bundle`, with NV12 output if `as_planes`."""
    visible = params.visible
    visible_format: GraphPixelFormat = "nv12" if visible.has_planes else "bgr"
    if visible.gpu_array and not (visible.has_planes or visible.gpu_array.shape[2:]):
        visible_format = "gray"
    crop = params.crop
    # The crop follows the alignment, so its graph must be able to resize by any amount.
    is_cropped = bool(visible.gpu_array) and not params.is_feathered
    is_resampled = crop != Roi.from_size(visible.size) or params.orientations[1] != UPRIGHT
    supersampling_factor = int(is_cropped or is_resampled)
    if should_resize_by_area((round(crop.width), round(crop.height)), crop.size):
        supersampling_factor = math.ceil(np.max(np.divide((crop.width, crop.height), crop.size)))
    has_maps = bundle.manifest.has_supported_kernels
    is_full_size = crop.size == params.output_size
    return GraphSpec(
        is_raw=is_raw(params.thermal),
        visible_format=visible_format,
        fused_format="nv12" if as_planes else "bgr",
        has_tint=params.has_tint,
        downscale_factor=params.downscale_factor if has_maps else None,
        supersampling_factor=supersampling_factor,
        is_letterboxed=is_cropped or not is_full_size,
        # This is the rule of `CpuExecutor`. A saturated highlight is clipped differently in BGR.
        is_fused_in_yuv=visible.has_planes and as_planes and has_maps and is_full_size,
    )
