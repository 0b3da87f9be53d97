"""The `CudaDevice` implementation for NVIDIA's `cuda-bindings` package."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

from duskfuse.runtime.core.errors import CudaError
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference.backends.cuda import DeviceMemory

T = TypeVar("T")


def _call_driver(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the first result of `function`, or raise `CudaError` for its error status.

    The bindings report failures only through the returned status.
    """
    status, *results = function(*arguments)
    if status:
        raise CudaError(f"{function.__name__} returned {status.name}")
    return results[0] if results else None


@contextmanager
def _push_context(context: object) -> Iterator[None]:
    _call_driver(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release_handle(context: object, destructor: Callable[..., Any], handle: object) -> None:
    # After a CUDA failure, nothing is left to free.
    with suppress(CudaError), _push_context(context):
        destructor(handle)


class BindingsDevice:
    """Implements `CudaDevice` with the CUDA driver API."""

    def __init__(self) -> None:
        _call_driver(driver.cuInit, 0)
        gpu = _call_driver(driver.cuDeviceGet, 0)
        name = _call_driver(driver.cuDeviceGetName, 256, gpu).partition(b"\0")[0].decode()
        attributes = driver.CUdevice_attribute
        major, minor = (
            _call_driver(driver.cuDeviceGetAttribute, attribute, gpu)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.identity = f"{name} sm_{major}{minor}"
        # TensorRT and other libraries use the primary context.
        self._context = _call_driver(driver.cuDevicePrimaryCtxRetain, gpu)
        with self.make_current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = int(_call_driver(driver.cuStreamCreate, int(flags)))
        self._register_finalizer(self, driver.cuStreamDestroy, self.stream)

    def _register_finalizer(self, owner: T, destructor: Callable[..., Any], handle: object) -> T:
        """Call `destructor(handle)` when `owner` is garbage collected, and return `owner`."""
        weakref.finalize(owner, _release_handle, self._context, destructor, handle).atexit = False
        return owner

    def make_current(self) -> AbstractContextManager[None]:
        return _push_context(self._context)

    def get_available_memory(self) -> int:
        return _call_driver(driver.cuMemGetInfo)

    def allocate_device_memory(self, size_bytes: int) -> DeviceMemory:
        address = int(_call_driver(driver.cuMemAlloc, size_bytes))
        return self._register_finalizer(DeviceMemory(address), driver.cuMemFree, address)

    def allocate_pinned_memory(self, size_bytes: int) -> Image:
        address = int(_call_driver(driver.cuMemHostAlloc, size_bytes, 0))
        buffer = (ctypes.c_uint8 * size_bytes).from_address(address)
        self._register_finalizer(buffer, driver.cuMemFreeHost, address)
        return np.ctypeslib.as_array(buffer)

    def upload(self, destination: int, source: Image) -> None:
        _call_driver(
            driver.cuMemcpyHtoDAsync, destination, source.ctypes.data, source.nbytes, self.stream
        )

    def upload_rows(self, destination: int, source: Image, pitch: int) -> None:
        copy_params = driver.CUDA_MEMCPY2D()
        copy_params.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_HOST
        copy_params.srcHost = source.ctypes.data
        copy_params.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy_params.dstDevice = destination
        copy_params.dstPitch = pitch
        copy_params.WidthInBytes = copy_params.srcPitch = source[0].nbytes
        copy_params.Height = len(source)
        _call_driver(driver.cuMemcpy2DAsync, copy_params, self.stream)

    def download(self, destination: Image, source: int) -> None:
        _call_driver(
            driver.cuMemcpyDtoHAsync,
            destination.ctypes.data,
            source,
            destination.nbytes,
            self.stream,
        )

    def download_rows(self, destination: Image, source: int, pitch: int) -> None:
        copy_params = driver.CUDA_MEMCPY2D()
        copy_params.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy_params.srcDevice = source
        copy_params.srcPitch = pitch
        copy_params.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_HOST
        copy_params.dstHost = destination.ctypes.data
        copy_params.WidthInBytes = copy_params.dstPitch = destination.strides[0]
        copy_params.Height = len(destination)
        _call_driver(driver.cuMemcpy2DAsync, copy_params, self.stream)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        _call_driver(driver.cuMemcpyDtoDAsync, destination, source, size_bytes, self.stream)

    def synchronize(self) -> None:
        self.wait_for_stream(self.stream)

    def wait_for_stream(self, stream: int | None) -> None:
        if stream is None:
            _call_driver(driver.cuCtxSynchronize)
        else:
            _call_driver(driver.cuStreamSynchronize, stream)

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        stream = self.stream
        capture_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call_driver(driver.cuStreamBeginCapture, stream, capture_mode)
        is_complete = False
        try:
            with suppress(CudaError):  # Some engines cannot be captured.
                enqueue()
                is_complete = True
        finally:
            error_status, graph = driver.cuStreamEndCapture(stream)
        if error_status:
            return enqueue
        try:
            if not is_complete:
                return enqueue
            graph_exec = _call_driver(driver.cuGraphInstantiate, graph, 0)
        finally:
            driver.cuGraphDestroy(graph)

        def launch_graph() -> None:
            _call_driver(driver.cuGraphLaunch, graph_exec, stream)

        return self._register_finalizer(launch_graph, driver.cuGraphExecDestroy, graph_exec)
