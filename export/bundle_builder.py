"""Construction of a bundle from an FP32 graph, validated against the original model."""

from collections.abc import Callable

import cv2
import onnx
import onnxsim

from duskfuse.calibration.fp16 import crop_probe_pairs, measure_peak_magnitudes
from duskfuse.calibration.onnx_utils import iter_activations
from duskfuse.export.lint import lint_bundle
from duskfuse.export.references import make_references
from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.errors import GateError
from duskfuse.runtime.core.image_ops import Array, Image, resize_image
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.bundle import (
    REFERENCES_FILENAME,
    Bundle,
    BundleManifest,
    serialize_references,
)
from duskfuse.runtime.inference.fp16_conversion import convert_to_fp16
from duskfuse.runtime.inference.model import BundleModel
from duskfuse.runtime.inference.runner import Runner

# These differ from the traced sizes, which exposes a size that tracing recorded as a constant.
EQUIVALENCE_CHECK_SIZES_WH = ((16, 16), (17, 45), (333, 97))


def build_bundle(
    manifest: BundleManifest,
    model: onnx.ModelProto,
    run_reference: Callable[[Image, Image], Image],
) -> Bundle:
    """Build a validated bundle with FP32 and FP16 graphs and reference samples.

    Args:
        manifest: The bundle's manifest. `bytes_per_pixel` is replaced by a measured value.
        model: The FP32 graph, with the uint8 inputs `ir` and `bgr`.
        run_reference: Returns the original model's output for a thermal and a visible image.

    Raises:
        InputError: A graph contains a node that TensorRT does not support.
        GateError: A graph's output differs from that of `run_reference`.
    """
    model = _simplify_model(model)
    references = make_references(run_reference, manifest.task)
    tensor_names = [name for node in model.graph.node for name in node.output if name]
    probe_pairs = crop_probe_pairs(references)
    peak_bytes = _compute_peak_bytes(
        model, next(iter_activations(model, tensor_names, probe_pairs))
    )
    peak_bytes_per_pixel = peak_bytes / probe_pairs[0][0].size
    # Twice the peak covers allocator overhead and the operators' scratch buffers.
    manifest = manifest.model_copy(update={"bytes_per_pixel": round(2 * peak_bytes_per_pixel)})
    fp16_model = convert_to_fp16(model, measure_peak_magnitudes(model, probe_pairs))
    files = {
        "fp32.onnx": model.SerializeToString(),
        "fp16.onnx": fp16_model.SerializeToString(),
        REFERENCES_FILENAME: serialize_references(references),
    }
    bundle = Bundle(manifest, files)
    lint_bundle(bundle)
    _check_equivalence(bundle, run_reference)
    # The constructor runs the accuracy check on the FP16 graph.
    Runner(BundleModel(bundle), "onnxruntime", "fp16", get_cpu_count())
    return bundle


def _simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` simplified, with only its first output and without metadata."""
    model, _ = onnxsim.simplify(model)
    graph = model.graph
    # The later passes look for constants only among the initializers.
    constant_nodes = [node for node in graph.node if node.op_type == "Constant"]
    for node in constant_nodes:
        if node.attribute[0].name == "value":
            node.attribute[0].t.name = node.output[0]
            graph.initializer.append(node.attribute[0].t)
            graph.node.remove(node)
    graph.value_info.extend(graph.output[1:])
    del graph.output[1:]
    if graph.output[0].name == "fused":
        graph.output[0].type.CopyFrom(graph.input[1].type)
    model.ClearField("metadata_props")
    # These fields contain file paths of the exporting machine.
    for node in graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    return model


def _compute_peak_bytes(model: onnx.ModelProto, activations: dict[str, Array]) -> int:
    """Return the peak memory of `activations` if each is freed after its last use in `model`."""
    nodes = model.graph.node
    last_use_indices = {name: index for index, node in enumerate(nodes) for name in node.input}
    live_names: set[str] = set()
    peak_bytes = 0
    for index, node in enumerate(nodes):
        live_names.update(filter(None, node.output))
        peak_bytes = max(peak_bytes, sum(activations[name].nbytes for name in live_names))
        live_names = {name for name in live_names if last_use_indices.get(name, 0) > index}
    return peak_bytes


def _check_equivalence(bundle: Bundle, run_reference: Callable[[Image, Image], Image]) -> None:
    """Compare the FP32 graph with `run_reference`, both with and without the Numba kernels."""
    full_graph_bundle = Bundle(bundle.manifest.model_copy(update={"cut": None}), bundle.files)
    backends = [
        OnnxRuntimeBackend(BundleModel(variant), "fp32", get_cpu_count())
        for variant in (bundle, full_graph_bundle)
    ]
    for size in EQUIVALENCE_CHECK_SIZES_WH:
        thermal = resize_image(render_demo_frame(100, is_thermal=True), size)
        visible = resize_image(render_demo_frame(100, is_thermal=False), size)
        expected = run_reference(thermal, visible)
        max_error = max(
            cv2.absdiff(backend.fuse(thermal, visible), expected).max() for backend in backends
        )
        if max_error > 1:
            raise GateError(
                f"At {size[0]}x{size[1]}, the exported graph differs from the model by "
                f"{max_error} gray levels; the limit is 1. Remove control flow in `forward` that "
                "depends on the input's size or values."
            )
