"""The base class of the GPU backends: persistent buffers, and one CUDA graph launch per frame."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from duskfuse.runtime.core.gpu import GpuArray, Shape
from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.core.yuv import YuvBuffer
from duskfuse.runtime.inference.backends import Backend
from duskfuse.runtime.inference.backends.cuda import CudaDevice, DeviceMemory
from duskfuse.runtime.inference.backends.cuda.pool import DeviceMemoryPool
from duskfuse.runtime.inference.model import Model, ModelInputs, ModelOutputs, TensorLike, get_dtype


class TensorSpec(NamedTuple):
    """The shape and dtype of a contiguous tensor."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class TensorBuffer(NamedTuple):
    """The memory of one input or output tensor.

    Attributes:
        device_memory: The allocation on the GPU.
        pinned_memory: A page-locked host allocation of the same size, as bytes.
        host_view: The used part of `pinned_memory`, with the tensor's shape and dtype.
    """

    device_memory: DeviceMemory
    pinned_memory: Array
    host_view: Array


class GpuBackend(Backend):
    """Manages the buffers, transfers and CUDA graphs for running `model` on `device`.

    A subclass implements `_infer_output_specs` and `_enqueue_inference`.

    Attributes:
        device: The CUDA stream on which all work is enqueued.
        buffers: The memory of each input and output, by tensor name.
    """

    def __init__(self, device: CudaDevice, model: Model) -> None:
        self.device = device
        self._frame_input_names = model.frame_input_names
        self.buffers: dict[str, TensorBuffer] = {}
        self._input_specs: dict[str, TensorSpec] = {}
        self._output_specs: dict[str, TensorSpec] = {}
        self._uploaded_tensors: dict[str, TensorLike] = {}
        # Each key is the arguments of `_enqueue_run`, which determine the captured transfers.
        self._graph_launchers: dict[object, Callable[[], None]] = {}

    def _infer_output_specs(self, input_specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        """Return the output specs for new `input_specs`, whose buffers are already allocated."""
        raise NotImplementedError

    def _enqueue_inference(self) -> None:
        """Enqueue the work that reads the input buffers and writes the output buffers."""
        raise NotImplementedError

    @cached_property
    def _output_pool(self) -> DeviceMemoryPool:
        return DeviceMemoryPool(self.open_device())

    def run(self, inputs: ModelInputs, to_host: bool = True) -> ModelOutputs:
        with self.device.make_current():
            input_specs = {
                name: TensorSpec(tensor.shape, get_dtype(tensor)) for name, tensor in inputs.items()
            }
            self._update_buffers(input_specs)
            upload_names = tuple(
                name for name, tensor in inputs.items() if self._stage_input(name, tensor)
            )
            graph_key = upload_names, to_host
            enqueue_run = partial(self._enqueue_run, *graph_key)
            self._graph_launchers.get(graph_key, enqueue_run)()
            device_outputs = (
                {} if to_host else {name: self._copy_output(name) for name in self._output_specs}
            )
            self.device.synchronize()
            # The work must have run once before it can be captured.
            if graph_key not in self._graph_launchers:
                self._graph_launchers[graph_key] = self.device.capture_graph(enqueue_run)
            self._last_graph_key = graph_key
        if device_outputs:
            return device_outputs
        return {name: self.buffers[name].host_view.copy() for name in self._output_specs}

    def replay_last_run(self) -> None:
        """Repeat the last `run` from the pinned inputs to the pinned outputs, for timing."""
        with self.device.make_current():
            self._graph_launchers[self._last_graph_key]()
            self.device.synchronize()

    def _update_buffers(self, input_specs: dict[str, TensorSpec]) -> None:
        """Resize the buffers and discard the CUDA graphs if `input_specs` have changed."""
        if input_specs != self._input_specs:
            self._input_specs = {}
            self._uploaded_tensors = {}
            self._graph_launchers = {}
            self._allocate_buffers(input_specs)
            self._output_specs = self._infer_output_specs(input_specs)
            self._allocate_buffers(self._output_specs)
            self._input_specs = input_specs

    def _allocate_buffers(self, specs: dict[str, TensorSpec]) -> None:
        for name, spec in specs.items():
            if name in self.buffers and self.buffers[name].pinned_memory.size >= spec.nbytes:
                device_memory, pinned_memory, _ = self.buffers[name]
            else:
                self.buffers.pop(name, None)
                device_memory = self.device.allocate_device_memory(spec.nbytes)
                pinned_memory = self.device.allocate_pinned_memory(spec.nbytes)
            host_view = pinned_memory[: spec.nbytes].view(spec.dtype).reshape(spec.shape)
            self.buffers[name] = TensorBuffer(device_memory, pinned_memory, host_view)

    def _stage_input(self, name: str, tensor: TensorLike) -> bool:
        """Copy `tensor` to the buffer `name`. Return True if `_enqueue_run` must upload it."""
        device_memory, _, host_view = self.buffers[name]
        if isinstance(tensor, GpuArray):
            # A CUDA graph uses fixed addresses, and TensorRT requires 256-byte alignment.
            self.device.copy(device_memory.address, tensor.address, tensor.nbytes)
        elif isinstance(tensor, YuvBuffer):
            tensor.write_nv12(host_view)
        elif name in self._frame_input_names:
            host_view[...] = tensor
        elif self._uploaded_tensors.get(name) is not tensor:
            host_view[...] = tensor
            self._uploaded_tensors[name] = tensor
            self.device.upload(device_memory.address, host_view)
        return name in self._frame_input_names and not isinstance(tensor, GpuArray)

    def _enqueue_run(self, upload_names: tuple[str, ...], to_host: bool) -> None:
        for name in upload_names:
            buffer = self.buffers[name]
            self.device.upload(buffer.device_memory.address, buffer.host_view)
        self._enqueue_inference()
        if to_host:
            for name in self._output_specs:
                buffer = self.buffers[name]
                self.device.download(buffer.host_view, buffer.device_memory.address)

    def _copy_output(self, name: str) -> GpuArray:
        """Enqueue a copy of the output `name` to an array that the next run does not overwrite."""
        output = self._output_pool.allocate_array(*self._output_specs[name])
        self.device.copy(output.address, self.buffers[name].device_memory.address, output.nbytes)
        return output
