"""A pool of GPU arrays, whose memory is reused once they are no longer referenced."""

import math
import threading
import weakref
from functools import lru_cache
from typing import Any

import numpy as np

from duskfuse.runtime.core.gpu import GpuArray, Shape, get_shape_and_dtype
from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.inference.backends.cuda import CudaDevice, DeviceMemory

# The number of the legacy default stream in the CUDA Array Interface.
DEFAULT_CUDA_STREAM = 1
MAX_POOLED_SIZES = 8


class DeviceMemoryPool:
    """Allocates, wraps and copies `GpuArray`s.

    `device` must be a stream that only this pool uses, because any thread may download an array
    at any time.
    """

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._stream_lock = threading.Lock()
        self._get_free_list = lru_cache(MAX_POOLED_SIZES)(lambda size_bytes: list[DeviceMemory]())

    def allocate_array(self, shape: Shape, dtype: np.dtype[Any]) -> GpuArray:
        """Return an uninitialized array of `shape` and `dtype`, in reused memory if possible."""
        size_bytes = math.prod(shape) * dtype.itemsize
        free_list = self._get_free_list(size_bytes)
        if free_list:
            memory = free_list.pop()
        else:
            with self._device.make_current():
                memory = self._device.allocate_device_memory(size_bytes)
        lease = DeviceMemory(memory.address)
        weakref.finalize(lease, free_list.append, memory)
        return GpuArray(memory.address, shape, dtype, lease, self)

    def wrap_external_array(self, array: Any, name: str) -> GpuArray:
        """Wait for pending writes to another library's `array`, and wrap it without a copy.

        Raises:
            InputError: `array` is not contiguous. The message refers to it as `name`.
        """
        shape, dtype = get_shape_and_dtype(array, name)
        interface = array.__cuda_array_interface__
        device = self._device
        with self._stream_lock, device.make_current():
            if "stream" in interface:
                device.wait_for_stream(interface["stream"] or DEFAULT_CUDA_STREAM)
            elif hasattr(array, "__dlpack__"):
                # PyTorch reports no stream, but `__dlpack__` makes the pool's stream wait for it.
                array.__dlpack__(stream=device.stream)
                device.synchronize()
            else:
                device.wait_for_stream(None)
        return GpuArray(interface["data"][0], shape, dtype, array, self)

    def copy_array(self, array: GpuArray | Array) -> GpuArray:
        """Copy the contiguous device or host `array` to a new GPU array, synchronously."""
        copy = self.allocate_array(array.shape, array.dtype)
        device = self._device
        with self._stream_lock, device.make_current():
            if isinstance(array, GpuArray):
                device.copy(copy.address, array.address, array.nbytes)
            else:
                device.upload(copy.address, array)
            device.synchronize()
        return copy

    def upload_rows(self, address: int, source: Array, pitch: int) -> None:
        """Copy the rows of `source` to `address`, `pitch` bytes apart, synchronously."""
        with self._stream_lock, self._device.make_current():
            self._device.upload_rows(address, source, pitch)
            self._device.synchronize()

    def download_rows(self, destination: Array, address: int, pitch: int) -> None:
        """Fill `destination` with rows that are `pitch` bytes apart, synchronously."""
        with self._stream_lock, self._device.make_current():
            if pitch * len(destination) == destination.nbytes:
                self._device.download(destination, address)
            else:
                self._device.download_rows(destination, address, pitch)
            self._device.synchronize()
