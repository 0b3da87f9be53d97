"""Numba compilation settings that all kernels use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """An on-disk cache that ignores a full disk and files corrupted by a power failure."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # A corrupt file can raise any exception type.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(Exception):  # Saving reads the index file, which may still be corrupt.
            super().save_overload(sig, data)


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Wrap `function` as a cached Numba kernel that releases the GIL.

    Callers parallelize with Python threads, because Numba's thread pool aborts on concurrent calls.
    """
    # Inlining saves one call, with its reference counting, for each image row.
    kernel: Any = njit(function, nogil=True, fastmath=True, error_model="numpy", forceinline=True)
    with suppress(RuntimeError):  # Without a writable cache directory, every process recompiles.
        kernel._cache = _FaultTolerantCache(function)
    return kernel
