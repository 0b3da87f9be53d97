"""CUDA memory, streams, copies and graph capture, on either `cuda-bindings` or PyCUDA."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

from duskfuse.runtime.core.errors import require_extra
from duskfuse.runtime.core.image_ops import Image


@dataclass(eq=False)
class DeviceMemory:
    """A device allocation at `address`, freed when this object is garbage collected.

    `owner` optionally references another library's object that owns the allocation.
    """

    address: int
    owner: object = None


class CudaDevice(Protocol):
    """A CUDA stream on the first GPU.

    Call the other methods inside `make_current()`. Copies are asynchronous until `synchronize()`.
    Driver errors raise `CudaError`.

    Attributes:
        identity: The GPU's model name and compute capability.
        stream: The stream's handle.
    """

    identity: str
    stream: int

    def make_current(self) -> AbstractContextManager[None]:
        """Return a context manager that makes the CUDA context current in this thread."""

    def get_available_memory(self) -> int:
        """Return the free device memory in bytes."""

    def allocate_device_memory(self, size_bytes: int) -> DeviceMemory:
        """Allocate `size_bytes` of device memory."""

    def allocate_pinned_memory(self, size_bytes: int) -> Image:
        """Allocate `size_bytes` of page-locked host memory, as a flat uint8 array."""

    def upload(self, destination: int, source: Image) -> None:
        """Enqueue a copy of the host array `source` to the device address `destination`."""

    def upload_rows(self, destination: int, source: Image, pitch: int) -> None:
        """Enqueue an upload of the rows of `source`, `pitch` bytes apart at `destination`."""

    def download(self, destination: Image, source: int) -> None:
        """Enqueue a copy from the device address `source` to the host array `destination`."""

    def download_rows(self, destination: Image, source: int, pitch: int) -> None:
        """Enqueue a download to `destination` of rows that are `pitch` bytes apart at `source`."""

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        """Enqueue a copy of `size_bytes` between the device addresses."""

    def synchronize(self) -> None:
        """Wait until this stream is idle."""

    def wait_for_stream(self, stream: int | None) -> None:
        """Wait until another library's `stream` is idle, or all streams if it is None."""

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work of `enqueue` as a CUDA graph, and return a function that launches it.

        Return `enqueue` itself if the work cannot be captured.
        """


def open_device() -> CudaDevice:
    """Create a stream with `cuda-bindings`, or with PyCUDA if only PyCUDA is installed.

    Raises:
        UnavailableError: The package cannot be imported.
        CudaError: The driver failed.
    """
    with require_extra("tensorrt", "TensorRT"):
        if find_spec("pycuda") and not (find_spec("cuda") and find_spec("cuda.bindings")):
            from duskfuse.runtime.inference.backends.cuda.pycuda import PyCudaDevice

            return PyCudaDevice()
        from duskfuse.runtime.inference.backends.cuda.bindings import BindingsDevice

        return BindingsDevice()
