"""The PyTorch backend: eager FP32 on the CPU, or `torch.compile` and CUDA graphs on a GPU."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import InputError, UnavailableError, summarize_error
from duskfuse.runtime.fusion.graph.end_to_end import EndToEndGraph
from duskfuse.runtime.inference.backends.gpu import GpuBackend, TensorSpec
from duskfuse.runtime.inference.model import (
    BundleModel,
    Model,
    ModelInputs,
    ModelOutputs,
    ShapeRange,
    to_host_array,
)
from duskfuse.training.device import TorchDevice, compile_capture_lock
from duskfuse.training.graph_ops import run_graph
from duskfuse.training.inference_wrapper import InferenceWrapper, load_model

log = logging.getLogger(__name__)

ForwardFunction = Callable[[Mapping[str, Tensor]], Tensor]


class TorchBackend(GpuBackend):
    """Runs a built-in model or a pipeline graph in PyTorch.

    Only `shape_range.opt` is compiled, so the accuracy check covers all compiled code. Other
    sizes run in eager mode, which also produced the reference outputs.
    """

    @classmethod
    def is_on_gpu(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def open_device(cls) -> TorchDevice:
        if not cls.is_on_gpu():
            super().open_device()  # raises InputError
        return TorchDevice()

    @classmethod
    def describe_device(cls) -> str:
        return cls.open_device().identity if cls.is_on_gpu() else "CPU"

    def __init__(
        self, model: Model, precision: Precision, thread_count: int, shape_range: ShapeRange
    ) -> None:
        if precision == "int8" or (precision == "fp16" and not self.is_on_gpu()):
            raise UnavailableError(
                f"PyTorch cannot run precision {precision} on this device. "
                "Use fp32, or the backend onnxruntime or tensorrt."
            )
        if not isinstance(model, BundleModel | EndToEndGraph):
            raise InputError(
                f"PyTorch cannot run {model.name}. Use the backend onnxruntime or tensorrt."
            )
        if self.is_on_gpu():
            self._torch_device = self.open_device()
            super().__init__(self._torch_device, model)
            self._use_fp16 = precision == "fp16"
        self._wrapper = InferenceWrapper(load_model(model.bundle))
        self._output_name = model.bundle.output_spec.name
        if not self.is_on_gpu():
            self.bytes_per_pixel = model.bytes_per_pixel
            return
        with self.device.make_current():
            self._wrapper.to(self._torch_device.device_type)
        self._eager_forward: ForwardFunction = lambda inputs: self._wrapper(
            inputs["ir"], inputs["bgr"]
        )
        if isinstance(model, EndToEndGraph):
            self._eager_forward = partial(run_graph, model.graph_function, self._wrapper)
        example_inputs = next(model.generate_test_cases(shape_range.opt)).inputs
        self._compiled_shapes = {name: tensor.shape for name, tensor in example_inputs.items()}
        self._compiled_forward: ForwardFunction = torch.compile(self._eager_forward, dynamic=False)
        log.info("Compiling %s for %dx%d. This takes a minute, once.", model.name, *shape_range.opt)

    def run(self, inputs: ModelInputs, to_host: bool = True) -> ModelOutputs:
        if self.is_on_gpu():
            return super().run(inputs, to_host)
        thermal = to_host_array(inputs["ir"])[0, ..., 0]
        visible = to_host_array(inputs["bgr"])[0]
        return {self._output_name: self._wrapper.fuse(thermal, visible)[None]}

    def _infer_output_specs(self, input_specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        self._input_tensors = {
            name: self._view_buffer(name, spec).zero_() for name, spec in input_specs.items()
        }
        shapes = {name: spec.shape for name, spec in input_specs.items()}
        is_compiled = shapes == self._compiled_shapes
        self._active_forward = self._compiled_forward if is_compiled else self._eager_forward
        try:
            output = self._run_forward()
        except TorchDynamoException as error:
            log.warning(
                "torch.compile failed; using eager mode, which is slower: %s",
                summarize_error(error),
            )
            self._active_forward = self._compiled_forward = self._eager_forward
            output = self._run_forward()
        return {self._output_name: TensorSpec(tuple(output.shape), np.dtype(np.uint8))}

    def _enqueue_inference(self) -> None:
        output = self._view_buffer(self._output_name, self._output_specs[self._output_name])
        output.copy_(self._run_forward())

    def _run_forward(self) -> Tensor:
        with compile_capture_lock, torch.no_grad(), self._make_precision_context():
            return self._active_forward(self._input_tensors)

    def _make_precision_context(self) -> AbstractContextManager[object]:
        if self._use_fp16:
            return torch.autocast(self._torch_device.device_type, torch.half, cache_enabled=False)
        # By default, FP32 convolutions use TF32, which has no more mantissa bits than FP16.
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)

    def _view_buffer(self, name: str, spec: TensorSpec) -> Tensor:
        """Return a tensor that shares memory with the device buffer `name`."""
        address = self.buffers[name].device_memory.address
        byte_tensor = self._torch_device.get_byte_tensor(address, spec.nbytes)
        return byte_tensor.view(getattr(torch, spec.dtype.name)).view(spec.shape)
