"""The `CudaDevice` implementation for PyCUDA."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from pycuda import driver

from duskfuse.runtime.core.errors import CudaError, summarize_error
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference.backends.cuda import DeviceMemory

T = TypeVar("T")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except driver.Error as error:
        raise CudaError(summarize_error(error)) from None


@contextmanager
def _push_context(context: Any) -> Iterator[None]:
    with _translate_errors():
        context.push()
        try:
            yield
        finally:
            driver.Context.pop()


def _release_resources(context: Any, resources: list[object]) -> None:
    with suppress(CudaError), _push_context(context):
        resources.clear()


class PyCudaDevice:
    """Implements `CudaDevice` with PyCUDA, which cannot capture CUDA graphs."""

    @_translate_errors()
    def __init__(self) -> None:
        driver.init()
        gpu = driver.Device(0)
        self.identity = "{} sm_{}{}".format(gpu.name(), *gpu.compute_capability())
        self._context = gpu.retain_primary_context()
        with self.make_current():
            # Flag 1 is CU_STREAM_NON_BLOCKING: the stream does not wait for the default stream.
            self._streams = [driver.Stream(flags=1)]
        self.stream: int = self._streams[0].handle
        self._register_finalizer(self, self._streams)

    def _register_finalizer(self, owner: T, resources: list[Any]) -> T:
        """Release `resources` when `owner` is garbage collected, and return `owner`.

        PyCUDA leaks an object that is released in a thread where its context is not current.
        """
        weakref.finalize(owner, _release_resources, self._context, resources)
        return owner

    def make_current(self) -> AbstractContextManager[None]:
        return _push_context(self._context)

    def get_available_memory(self) -> int:
        return driver.mem_get_info()[0]

    def allocate_device_memory(self, size_bytes: int) -> DeviceMemory:
        allocation = driver.mem_alloc(size_bytes)
        return self._register_finalizer(DeviceMemory(int(allocation)), [allocation])

    def allocate_pinned_memory(self, size_bytes: int) -> Image:
        array = driver.pagelocked_empty(size_bytes, np.uint8)
        buffer = (ctypes.c_uint8 * size_bytes).from_address(array.ctypes.data)
        return np.ctypeslib.as_array(self._register_finalizer(buffer, [array]))

    def upload(self, destination: int, source: Image) -> None:
        driver.memcpy_htod_async(destination, source, self._streams[0])

    def upload_rows(self, destination: int, source: Image, pitch: int) -> None:
        memcpy_2d = driver.Memcpy2D()
        memcpy_2d.set_src_host(source)
        memcpy_2d.set_dst_device(destination)
        memcpy_2d.dst_pitch = pitch
        memcpy_2d.height = len(source)
        memcpy_2d.width_in_bytes = memcpy_2d.src_pitch = source[0].nbytes
        memcpy_2d(self._streams[0])

    def download(self, destination: Image, source: int) -> None:
        driver.memcpy_dtoh_async(destination, source, self._streams[0])

    def download_rows(self, destination: Image, source: int, pitch: int) -> None:
        memcpy_2d = driver.Memcpy2D()
        memcpy_2d.set_src_device(source)
        memcpy_2d.set_dst_host(destination)
        memcpy_2d.src_pitch = pitch
        memcpy_2d.height = len(destination)
        memcpy_2d.width_in_bytes = memcpy_2d.dst_pitch = destination.strides[0]
        memcpy_2d(self._streams[0])

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        driver.memcpy_dtod_async(destination, source, size_bytes, self._streams[0])

    def synchronize(self) -> None:
        self._streams[0].synchronize()

    def wait_for_stream(self, stream: int | None) -> None:
        """Wait for all streams, because PyCUDA cannot wrap a `stream` that it did not create."""
        driver.Context.synchronize()

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue
