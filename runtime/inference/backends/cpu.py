"""The CPU backend: ONNX Runtime, with Numba kernels for full-resolution steps where supported."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx.utils
import onnxruntime
from onnx import TensorProto

from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.inference import compositing
from duskfuse.runtime.inference.backends import Backend, compositing_kernels, feature_kernels
from duskfuse.runtime.inference.backends.fp16_emulation import insert_fp16_rounding
from duskfuse.runtime.inference.bundle import SubgraphBoundary
from duskfuse.runtime.inference.model import (
    BundleModel,
    Model,
    ModelInputs,
    ModelOutputs,
    ShapeRange,
    to_host_array,
)

# Pixels that each kernel processes during one thread wake-up latency.
FEATURE_PIXELS_PER_WAKEUP = 200_000
BLEND_PIXELS_PER_WAKEUP = 60_000
# Each input shape needs its own session, which takes 3 ms to open.
MAX_CACHED_SESSIONS = 8
NO_ALPHA_MASK = np.empty((0, 0), np.uint8)
INVALID_CUT_MESSAGE = (
    "The `cut` in the model's manifest.json does not match its graph. Export the model again."
)

onnxruntime.disable_telemetry_events()
_sessions: WeakValueDictionary[tuple[bytes, int], onnxruntime.InferenceSession]
_sessions = WeakValueDictionary()


def open_session(
    graph: bytes, thread_count: int, has_static_shapes: bool = False
) -> onnxruntime.InferenceSession:
    """Return a CPU session, shared by all callers with the same `graph` and `thread_count`.

    Args:
        graph: A serialized ONNX model.
        thread_count: Number of intra-op threads.
        has_static_shapes: Enables memory patterns. ONNX Runtime retains a pattern for every input
            shape that it has run, so they are unsuitable when shapes vary.

    Raises:
        InputError: ONNX Runtime cannot load `graph`.
    """
    if session := _sessions.get((graph, thread_count)):
        return session
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # Log only fatal errors; the others arrive as exceptions.
    options.enable_mem_pattern = has_static_shapes
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Run the Q/DQ nodes of INT8 graphs as written, which is how TensorRT interprets them.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise InputError(
            f"ONNX Runtime cannot load the graph: {summarize_error(error)}. Export the model again."
        ) from None
    return _sessions.setdefault((graph, thread_count), session)


class FusionRegion(NamedTuple):
    """Where and how `NumbaExecutor.fuse_roi` changes a visible frame.

    Attributes:
        origin: The (x, y) of the region's top-left corner. For I420, it and `size` must be even.
        size: The region's width and height.
        downscale_factor: The thermal image has the size `size / downscale_factor`, rounded up.
        alpha_mask: The fused image's opacity from 0 to 255, at the thermal image's size, or None.
        strength: A factor from 0 to 1 on that opacity.
        highlight: How strongly bodies are highlighted.
        is_highlight_only: Whether to omit the blend of the two cameras.
    """

    origin: tuple[int, int]
    size: Size
    downscale_factor: int = 1
    alpha_mask: Image | None = None
    strength: float = 1.0
    highlight: compositing.HighlightStyle = compositing.DEFAULT_HIGHLIGHT
    is_highlight_only: bool = False


class OnnxRuntimeBackend(Backend):
    """Runs a model on the CPU.

    FP16 and INT8 graphs run here only to measure their accuracy, so this backend emulates a GPU's
    FP16 rounding.

    Attributes:
        numba_executor: Runs the model if its manifest has a `cut` with a supported kernel
            version. Otherwise it is None, and ONNX Runtime runs the full graph.
    """

    def __init__(
        self,
        model: Model,
        precision: Precision,
        thread_count: int,
        shape_range: ShapeRange | None = None,
    ) -> None:
        graph = model.get_graph(precision)
        if precision != "fp32":
            graph = insert_fp16_rounding(graph)
        self.numba_executor: NumbaExecutor | None = None
        manifest = model.bundle.manifest if isinstance(model, BundleModel) else None
        if manifest and manifest.cut and manifest.has_supported_kernels:
            self.numba_executor = NumbaExecutor(graph, manifest.cut, thread_count)
            self.fuse_roi = self.numba_executor.fuse_roi
        else:
            has_static_shapes = bool(manifest and manifest.task != "fusion")
            self._session = open_session(graph, thread_count, has_static_shapes)
            self._output_names = [output.name for output in self._session.get_outputs()]
            self.bytes_per_pixel = model.bytes_per_pixel

    def run(self, inputs: ModelInputs, to_host: bool = True) -> ModelOutputs:
        feed = {name: to_host_array(tensor) for name, tensor in inputs.items()}
        if self.numba_executor:
            return {"fused": self.numba_executor(feed["ir"][0, ..., 0], feed["bgr"][0])[None]}
        return dict(zip(self._output_names, self._session.run(None, feed), strict=True))


class NumbaExecutor:
    """Runs the subgraph of `graph` within `boundary` on ONNX Runtime, and the rest as kernels.

    Attributes:
        session: The subgraph's session for the most recent frame size.

    Raises:
        InputError: `boundary` does not match `graph`. `fuse_roi` may also raise it.
    """

    def __init__(self, graph: bytes, boundary: SubgraphBoundary, thread_count: int) -> None:
        subgraph = _extract_subgraph(graph, boundary)
        self._boundary = boundary
        self._thread_count = thread_count
        self._get_session = lru_cache(MAX_CACHED_SESSIONS)(
            partial(_open_static_session, subgraph, thread_count)
        )
        self._thread_pool = ThreadPoolExecutor(thread_count, "kernels")
        self._luma = np.empty((0, 0), np.uint8)

    def __call__(self, thermal: Image, visible: Image) -> Image:
        """Fuse `thermal` (H, W) and `visible` (H, W, 3) into a new BGR image."""
        fused = np.empty_like(visible)
        self.fuse_roi(thermal, visible, fused, FusionRegion((0, 0), get_size_wh(thermal)))
        return fused

    def fuse_roi(
        self,
        thermal: Image,
        visible: Image | I420Planes,
        fused: Image | I420Planes,
        region: FusionRegion,
    ) -> None:
        """Fuse `thermal` with `region` of `visible`, and write that region of `fused`.

        Args:
            thermal: The aligned thermal image, at the size that `region` specifies.
            visible: The full visible frame, as BGR or I420.
            fused: The output, with the format and size of `visible`. If it is I420, it is updated
                in place, and must be `visible` or a copy of it.
            region: The region and the options.
        """
        width, height = region.size
        factor = region.downscale_factor
        # The kernels do not check bounds.
        assert thermal.shape == (math.ceil(height / factor), math.ceil(width / factor))
        if self._luma.shape != thermal.shape:
            self._prepare_buffers(*thermal.shape)
        blocks = self._blocks
        is_bgr = not isinstance(visible, I420Planes)
        source = visible.y if isinstance(visible, I420Planes) else visible.reshape(len(visible), -1)
        # The kernel ignores its `u` and `v` arguments for BGR output.
        outputs = fused[:3] if isinstance(fused, I420Planes) else (fused.reshape(source.shape),) * 3
        inputs = thermal, source, (*region.origin, width, height), is_bgr, factor, self._luma

        feature_kernel = partial(feature_kernels.compute_block_features, *inputs, blocks[0])
        self._run_parallel(
            feature_kernel, blocks.shape[2], width * height / FEATURE_PIXELS_PER_WAKEUP
        )
        (cells,) = self.session.run([self._boundary.end], {self._boundary.start: blocks})
        if cells.shape != self._cells_shape or cells.dtype != np.float32:
            raise InputError(INVALID_CUT_MESSAGE)
        if region.is_highlight_only:
            cells[:, :3] = 0  # both gains and the offset
        blend_kernel = partial(
            compositing_kernels.apply_coefficients,
            *inputs,
            cells[0],
            tuple(map(np.float32, region.highlight)),
            float(region.strength),
            NO_ALPHA_MASK if region.alpha_mask is None else region.alpha_mask,
            *outputs,
        )
        self._run_parallel(
            blend_kernel, (height + 1) // 2, width * height / BLEND_PIXELS_PER_WAKEUP
        )

    def _prepare_buffers(self, height: int, width: int) -> None:
        """Allocate the buffers and select `session` for a thermal image of this size."""
        stride_px = compositing.NETWORK_STRIDE_PX
        row_count, column_count = (
            math.ceil(length / stride_px) * stride_px // feature_kernels.BLOCK_SIZE_PX
            for length in (height, width)
        )
        blocks_shape = 1, feature_kernels.FEATURE_COUNT, row_count, column_count
        self.session = self._get_session(blocks_shape)
        self._blocks = np.empty(blocks_shape, np.float32)
        self._luma = np.empty((height, width), np.uint8)
        self._cells_shape = 1, compositing.COEFFICIENT_COUNT, row_count // 2, column_count // 2

    def _run_parallel(
        self, kernel: Callable[[int, int], None], row_count: int, cost_in_wakeups: float
    ) -> None:
        """Split `row_count` rows into ranges, and run `kernel(start, stop)` on each in parallel.

        `cost_in_wakeups` is the single-threaded run time divided by the thread wake-up latency.
        The calling thread takes extra rows, because it starts one wake-up before the workers.
        """
        thread_count = min(self._thread_count, int(cost_in_wakeups / 2) + 1)
        if thread_count <= 1:
            return kernel(0, row_count)
        extra_row_count = row_count / cost_in_wakeups
        stop_rows = (
            round(extra_row_count + (row_count - extra_row_count) * (index + 1) / thread_count)
            for index in range(thread_count)
        )
        caller_range, *worker_ranges = pairwise([0, *stop_rows])
        futures = [self._thread_pool.submit(kernel, *row_range) for row_range in worker_ranges]
        kernel(*caller_range)
        for future in futures:
            future.result()


def _extract_subgraph(graph: bytes, boundary: SubgraphBoundary) -> onnx.ModelProto:
    extractor = onnx.utils.Extractor(onnx.load_from_string(graph))
    try:
        return extractor.extract_model([boundary.start], [boundary.end])
    except (KeyError, ValueError):
        raise InputError(INVALID_CUT_MESSAGE) from None


def _open_static_session(
    subgraph: onnx.ModelProto, thread_count: int, input_shape: tuple[int, ...]
) -> onnxruntime.InferenceSession:
    """Open `subgraph` with a static `input_shape`.

    Static shapes let ONNX Runtime fuse more operators and plan its memory.
    """
    model = onnx.load_from_string(subgraph.SerializeToString())
    graph_input = model.graph.input[0]
    graph_input.CopyFrom(
        onnx.helper.make_tensor_value_info(graph_input.name, TensorProto.FLOAT, input_shape)
    )
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    try:
        return open_session(model.SerializeToString(), thread_count, has_static_shapes=True)
    except InputError:
        raise InputError(INVALID_CUT_MESSAGE) from None
