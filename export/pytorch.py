"""Export of training checkpoints and user-defined PyTorch modules to bundles."""

import copy
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from duskfuse.export.bundle_builder import build_bundle
from duskfuse.export.lint import ONNX_OPSET_VERSION
from duskfuse.export.onnx_import import build_bundle_from_onnx
from duskfuse.runtime.core.errors import GateError, InputError, summarize_error
from duskfuse.runtime.inference.backends.cpu import open_session
from duskfuse.runtime.inference.bundle import (
    OUTPUT_SPECS_BY_TASK,
    WEIGHTS_FILENAME,
    ArchitectureSpec,
    Bundle,
    BundleManifest,
    SubgraphBoundary,
)
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.inference_wrapper import InferenceWrapper


def build_bundle_from_checkpoint(path: Path, name: str) -> Bundle:
    """Export the training checkpoint at `path` as a bundle called `name`, including its weights.

    Raises:
        InputError: The checkpoint is invalid, or PyTorch or TensorRT does not support its model.
        GateError: The output of an exported graph differs from that of the PyTorch model.
    """
    checkpoint = Checkpoint.load(path)
    config = checkpoint.training_state.recipe
    model = checkpoint.create_model()
    wrapper = InferenceWrapper(model)

    dynamic_axes = {input_name: {1: "height", 2: "width"} for input_name in ("ir", "bgr")}
    output_spec = OUTPUT_SPECS_BY_TASK[model.task]
    is_full_size = output_spec.cell_size_px == 1
    dynamic_axes[output_spec.name] = (
        dynamic_axes["ir"] if is_full_size else {1: "rows", 2: "columns"}
    )
    boundary = None
    if model.kernel_version:
        boundary = SubgraphBoundary(kernels=model.kernel_version, start="blocks", end="cells")
        for tensor_name in (boundary.start, boundary.end):
            dynamic_axes[tensor_name] = {2: f"{tensor_name}_rows", 3: f"{tensor_name}_columns"}

    example_inputs = tuple(
        torch.zeros(1, 75, 110, channel_count, dtype=torch.uint8) for channel_count in (1, 3)
    )
    module = _BoundaryOutputWrapper(wrapper).eval() if boundary else wrapper
    graph = _trace_module(module, example_inputs, dynamic_axes)
    architecture = ArchitectureSpec(
        name=config.model, revision=model.revision, options=config.options
    )
    manifest = BundleManifest(name=name, task=model.task, architecture=architecture, cut=boundary)
    bundle = build_bundle(manifest, graph, wrapper.fuse)
    weights = safetensors.torch.save(model.state_dict())
    return Bundle(bundle.manifest, bundle.files | {WEIGHTS_FILENAME: weights})


def export_module(
    module: nn.Module,
    out: str | Path,
    channels: tuple[int, int] = (1, 1),
    levels: tuple[float, float] = (0, 1),
    overwrite: bool = False,
    out_levels: tuple[float, float] | None = None,
) -> None:
    """Export a PyTorch fusion module as a bundle with FP32 and FP16 ONNX graphs.

    The module is traced at one size and compared with the traced graph at another. The bundle
    works with `Fuser` and every command that takes a model, on any backend except `torch`.

    Args:
        module: Called as `module(ir, visible)` with two float32 NCHW tensors. It must return one
            NCHW tensor of the same height and width, either luma (1 channel) or RGB (3 channels).
            A luma output is combined with the chroma of the visible image. A copy is traced on
            the CPU in eval mode, so `module` is not modified.
        out: The output directory. Its name becomes the bundle's name.
        channels: The channel counts of `ir` and `visible`: 1 for luma or 3 for RGB.
        levels: The input values that represent black and white.
        overwrite: Whether to replace an existing bundle in `out`.
        out_levels: The output values that represent black and white. The default is `levels`.

    Raises:
        InputError: PyTorch cannot trace `module`, TensorRT does not support one of its operators,
            its output is nearly constant or far outside `out_levels`, or `out` is in use and
            cannot be overwritten.
        GateError: The traced graph differs from `module` at another size, which indicates control
            flow that depends on the input, or the FP16 graph fails the accuracy check.
        DuskfuseError: TensorRT-RTX is installed and cannot build a graph.
    """
    module = copy.deepcopy(module).cpu().eval()
    dynamic_axes = {name: {2: "height", 3: "width"} for name in ("ir", "visible", "fused")}

    def make_random_inputs(height: int, width: int) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty(1, channel_count, height, width).uniform_(*levels)
            for channel_count in channels
        )

    trace_inputs = make_random_inputs(128, 192)
    check_inputs = make_random_inputs(192, 64)
    graph = _trace_module(module, trace_inputs, dynamic_axes)
    with torch.no_grad():
        expected = module(*check_inputs).numpy()
    feed = {"ir": check_inputs[0].numpy(), "visible": check_inputs[1].numpy()}
    (actual,) = open_session(graph.SerializeToString(), 1).run(None, feed)
    if actual.shape != expected.shape or np.abs(actual - expected).max() > np.ptp(levels) / 255:
        raise GateError(
            "The exported graph differs from `module` at a size other than the traced size. "
            "Remove control flow in `forward` that depends on the input's size or values."
        )
    output_directory = Path(out)
    bundle = build_bundle_from_onnx(
        graph, output_directory.resolve().name, levels, out_levels=out_levels
    )
    bundle.save(output_directory, overwrite)


class _BoundaryOutputWrapper(nn.Module):
    """Also returns the input and output of the submodule `network`, to give them stable names."""

    def __init__(self, wrapper: InferenceWrapper) -> None:
        super().__init__()
        # This attribute's name is part of the node names in exported graphs.
        self.deployed = wrapper

    def forward(self, thermal: Tensor, visible: Tensor) -> tuple[Tensor, ...]:
        boundary_tensors: list[Tensor] = []

        def record_tensors(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            boundary_tensors.extend([inputs[0], output])

        network = self.deployed.model.get_submodule("network")
        with network.register_forward_hook(record_tensors):
            return self.deployed(thermal, visible), *boundary_tensors


def _trace_module(
    module: nn.Module, inputs: tuple[Tensor, ...], dynamic_axes: dict[str, Any]
) -> onnx.ModelProto:
    """Trace `module` to ONNX. The keys of `dynamic_axes` name the two inputs, then the outputs."""
    buffer = io.BytesIO()
    tensor_names = list(dynamic_axes)
    # Only the TorchScript exporter writes opset 17 directly. It warns that sizes may be recorded
    # as constants, which the callers rule out by checking other sizes.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                module,
                inputs,
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=ONNX_OPSET_VERSION,
                input_names=tensor_names[:2],
                output_names=tensor_names[2:],
                dynamic_axes=dynamic_axes,
            )
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"PyTorch cannot export the model: {summarize_error(error)}. "
                "Check the channel counts of its inputs, or replace that operation."
            ) from error
    return onnx.load_from_string(buffer.getvalue())
