"""Arrays in GPU memory, exchanged through the CUDA Array Interface."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Array

Shape = tuple[int, ...]
ALL = slice(None)


class RowTransfers(Protocol):
    """Synchronous copies between a host array and device rows that are `pitch` bytes apart."""

    def download_rows(self, destination: Array, address: int, pitch: int) -> None: ...
    def upload_rows(self, address: int, source: Array, pitch: int) -> None: ...


@dataclass(frozen=True, eq=False)
class GpuArray:
    """A C-contiguous GPU array with no pending writes.

    CuPy, PyTorch and Numba can wrap it without a copy.

    Attributes:
        address: The device pointer.
        shape: The dimensions, as in NumPy.
        dtype: The element type.
        owner: The object that keeps the memory allocated.
        transfers: Copies to and from the host.
    """

    address: int
    shape: Shape
    dtype: np.dtype[Any]
    owner: object
    transfers: RowTransfers

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "version": 3,
            "stream": None,
        }

    @property
    def nbytes(self) -> int:
        """The total size of the elements in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def reshape(self, shape: Shape) -> "GpuArray":
        """Return a view of the same memory with `shape`."""
        return replace(self, shape=shape)

    def view(self, dtype: DTypeLike) -> "GpuArray":
        """Reinterpret the memory as `dtype`, which rescales the last axis as in NumPy."""
        last_dimension = self.shape[-1] * self.dtype.itemsize // np.dtype(dtype).itemsize
        return replace(self, shape=(*self.shape[:-1], last_dimension), dtype=np.dtype(dtype))

    def download(self, rows: slice = ALL, columns: slice = ALL) -> Array:
        """Copy `rows` and `columns` to a new host array. Only `rows` may have a step."""
        shape, address, pitch = self._locate_region(rows, columns)
        host_array = np.empty(shape, self.dtype)
        self.transfers.download_rows(host_array, address, pitch)
        return host_array

    def upload(self, source: Array, rows: slice, columns: slice) -> None:
        """Overwrite `rows` and `columns` with the host array `source`."""
        shape, address, pitch = self._locate_region(rows, columns)
        assert source.shape == shape
        self.transfers.upload_rows(address, np.ascontiguousarray(source, self.dtype), pitch)

    def _locate_region(self, rows: slice, columns: slice) -> tuple[Shape, int, int]:
        """Return the region's shape, its address and its pitch in bytes."""
        row_range, column_range = range(self.shape[0])[rows], range(self.shape[1])[columns]
        row_bytes = self.nbytes // self.shape[0]
        offset = row_range.start * row_bytes + column_range.start * (row_bytes // self.shape[1])
        shape = len(row_range), len(column_range), *self.shape[2:]
        return shape, self.address + offset, row_range.step * row_bytes


def is_on_gpu(array: object) -> bool:
    """Return whether `array` implements the CUDA Array Interface."""
    return hasattr(array, "__cuda_array_interface__")


def get_shape_and_dtype(array: Any, name: str) -> tuple[Shape, np.dtype[Any]]:
    """Return the shape and dtype of another library's GPU `array`.

    Raises:
        InputError: `array` is not C-contiguous. The message refers to it as `name`.
    """
    interface = array.__cuda_array_interface__
    shape = tuple(interface["shape"])
    dtype = np.dtype(interface["typestr"])
    contiguous_strides = [
        dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))
    ]
    strides = interface.get("strides") or contiguous_strides
    for length, actual, expected in zip(shape, strides, contiguous_strides, strict=True):
        if length > 1 and actual != expected:
            raise InputError(
                f"The GPU array {name} is not contiguous: its strides are {tuple(strides)}; "
                f"expected {tuple(contiguous_strides)}. Pass a contiguous copy."
            )
    return shape, dtype
