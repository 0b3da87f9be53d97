"""The `CudaDevice` protocol, implemented with PyTorch."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from duskfuse.runtime.core.errors import CudaError, summarize_error
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference.backends.cuda import DeviceMemory

# CUDA's special stream handles.
_LEGACY_DEFAULT_STREAM = 1
_PER_THREAD_DEFAULT_STREAM = 2

# PyTorch can compile or capture only one graph at a time. Compilation also synchronizes the whole
# device, which is an error while any thread is capturing.
compile_capture_lock = threading.RLock()
_allocations_by_address: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class TorchDevice:
    """A `CudaDevice`. Without a GPU it uses host memory, so that GPU code paths can be tested."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        self.device_type = "cuda" if self._stream else "cpu"
        self.stream: int = self._stream.cuda_stream if self._stream else 0
        self.identity = torch.cuda.get_device_name() if self._stream else "CPU"

    @contextmanager
    def make_current(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        except TorchDynamoException:
            raise
        except RuntimeError as error:
            raise CudaError(summarize_error(error)) from error

    def get_available_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def allocate_device_memory(self, size_bytes: int) -> DeviceMemory:
        tensor = torch.empty(size_bytes, dtype=torch.uint8, device=self.device_type)
        _allocations_by_address[tensor.data_ptr()] = tensor
        return DeviceMemory(tensor.data_ptr(), tensor)

    def allocate_pinned_memory(self, size_bytes: int) -> Image:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=bool(self._stream)).numpy()

    def get_byte_tensor(self, address: int, size_bytes: int) -> Tensor:
        """Return a uint8 view of the `size_bytes` bytes of device memory at `address`."""
        if (tensor := _allocations_by_address.get(address)) is not None:
            return tensor[:size_bytes]
        if not self._stream:
            buffer = (ctypes.c_uint8 * size_bytes).from_address(address)
            return torch.frombuffer(buffer, dtype=torch.uint8)
        interface = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def upload(self, destination: int, source: Image) -> None:
        destination_bytes = self.get_byte_tensor(destination, source.nbytes)
        destination_bytes.copy_(_view_as_bytes(source), non_blocking=True)

    def download(self, destination: Image, source: int) -> None:
        source_bytes = self.get_byte_tensor(source, destination.nbytes)
        _view_as_bytes(destination).copy_(source_bytes, non_blocking=True)

    def download_rows(self, destination: Image, source: int, pitch: int) -> None:
        rows = self._view_rows(source, destination, pitch)
        _view_as_bytes(destination).view(rows.shape).copy_(rows)

    def upload_rows(self, destination: int, source: Image, pitch: int) -> None:
        rows = self._view_rows(destination, source, pitch)
        rows.copy_(_view_as_bytes(source).view(rows.shape))

    def _view_rows(self, address: int, host_array: Image, pitch: int) -> Tensor:
        """Return the bytes at `address` that correspond to the rows of `host_array`."""
        row_count, row_bytes = len(host_array), host_array[0].nbytes
        device_bytes = self.get_byte_tensor(address, pitch * (row_count - 1) + row_bytes)
        return device_bytes.as_strided((row_count, row_bytes), (pitch, 1))

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        destination_bytes = self.get_byte_tensor(destination, size_bytes)
        destination_bytes.copy_(self.get_byte_tensor(source, size_bytes), non_blocking=True)

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def wait_for_stream(self, stream: int | None) -> None:
        if not self._stream:
            return
        # PyTorch has no handle for a per-thread default stream, so wait for the whole device.
        if stream is None or stream == _PER_THREAD_DEFAULT_STREAM:
            torch.cuda.synchronize()
        elif stream == _LEGACY_DEFAULT_STREAM:
            torch.cuda.default_stream().synchronize()
        else:
            torch.cuda.ExternalStream(stream).synchronize()

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        if not self._stream:
            return enqueue
        graph = torch.cuda.CUDAGraph()
        # PyTorch reuses a pool of 32 streams, so a capture on `self._stream` could record another
        # thread's work. High-priority streams come from a separate pool.
        capture_stream = torch.cuda.Stream(priority=-1)
        try:
            with compile_capture_lock, torch.cuda.stream(capture_stream):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    enqueue()
                finally:
                    graph.capture_end()
        except (RuntimeError, CudaError):  # Some operations cannot be captured.
            return enqueue
        return graph.replay


def _view_as_bytes(array: Image) -> Tensor:
    return torch.from_numpy(array.reshape(-1).view("uint8"))
