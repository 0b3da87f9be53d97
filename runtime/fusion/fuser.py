"""`Fuser`, which fuses an aligned infrared and visible frame into one image."""

import weakref
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np

from duskfuse.runtime.core.constants import DEFAULT_MODEL, BackendOption, PrecisionOption
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.gpu import is_on_gpu
from duskfuse.runtime.core.image_ops import (
    Image,
    to_bgr,
    to_luma,
    validate_gray_or_bgr,
)
from duskfuse.runtime.fusion.auto_executor import AutoExecutor
from duskfuse.runtime.fusion.cpu_executor import CpuExecutor
from duskfuse.runtime.fusion.executor import OutputFormat
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.fusion_runner import FusionRunner

_IR_DESCRIPTION = "The infrared frame `ir`"
_BGR_DESCRIPTION = "The visible frame `bgr`"


class Fuser(FusionRunner):
    """Fuses aligned 8-bit infrared and visible frames.

    An instance is not thread-safe, so create one for each thread. Instances with the same
    configuration share one engine. A CPU backend is loaded and passes the accuracy check in the
    constructor. A GPU backend does so at the first frame, which may take minutes if TensorRT has
    to build an engine.

    >>> fused = Fuser().fuse(ir, bgr)

    Args:
        model: A built-in model's name, a bundle directory or a `Bundle`.
        backend: "onnxruntime", "tensorrt", "tensorrt-rtx" or "torch". With "auto", the first
            backend that passes the accuracy check is used, GPU backends first.
        precision: "fp32", "fp16" or "int8". With "auto", a GPU backend tries "fp16" and then
            "fp32", and a CPU backend uses "fp32".
        threads: Number of CPU threads for inference. The default is the CPU count, at most 4.
        strength: Initial value of the `strength` property.

    Attributes:
        bundle: The loaded model bundle.

    Raises:
        InputError: An argument is invalid, or `model` is not an intact fusion bundle.
        UnavailableError: The requested backend is not installed or cannot run `precision`.
        GateError: The backend fails the accuracy check, and no fallback remains.
    """

    def __init__(
        self,
        model: str | Path | Bundle = DEFAULT_MODEL,
        backend: BackendOption = "auto",
        precision: PrecisionOption = "auto",
        threads: int | None = None,
        strength: float = 1.0,
    ) -> None:
        self.strength = strength
        super().__init__(Bundle.open(model), backend, precision, threads)
        # The proxy avoids a reference cycle, which would delay freeing an engine.
        self._cpu_executor = CpuExecutor(weakref.proxy(self))
        self._auto_executor = AutoExecutor(weakref.proxy(self), precision)

    @property
    def strength(self) -> float:
        """The weight of the fused image: 0 outputs the visible frame, and 1 is full fusion.

        Any thread may set it at any time. A value outside 0 to 1 raises `InputError`.
        """
        return self._strength

    @strength.setter
    def strength(self, strength: float) -> None:
        if not (isinstance(strength, Real) and 0 <= strength <= 1):
            raise InputError(f"strength is {strength!r}; expected a number from 0 to 1.")
        self._strength: float = float(strength)

    def fuse(self, ir: Image, bgr: Image) -> Image:
        """Fuse one pair of aligned frames. The inputs are not modified.

        NumPy arrays need not be contiguous. On a GPU backend, both frames may instead be arrays
        with `__cuda_array_interface__`. Those must be contiguous, with shapes (H, W) and
        (H, W, 3), and require a `strength` of 1.

        Args:
            ir: The infrared frame, as uint8 (H, W). It is resized to the size of `bgr`.
            bgr: The visible frame, as uint8 BGR (H, W, 3) or grayscale (H, W).

        Returns:
            A new uint8 BGR array (H, W, 3) with the size of `bgr`. It is on the GPU if the inputs
            are.

        Raises:
            InputError: A frame has an unsupported type, dtype, shape or size, or there is not
                enough memory for its size.
            GateError: The backend fails the accuracy check, and no fallback remains.
            UnavailableError: The requested GPU backend cannot start.
            CudaError: The GPU or its driver failed.
        """
        if is_on_gpu(ir) or is_on_gpu(bgr):
            return self._fuse_on_gpu(ir, bgr)
        thermal = _validate_frame(ir, _IR_DESCRIPTION)
        visible = to_bgr(_validate_frame(bgr, _BGR_DESCRIPTION))
        params = FusionParams.from_registered_pair(to_luma(thermal), visible, self._strength)
        # On a GPU, only the end-to-end graph can run the model at the thermal resolution.
        executor = self._auto_executor if params.downscale_factor > 1 else self._cpu_executor
        return cast(Image, executor.fuse(params, OutputFormat()))

    def _fuse_on_gpu(self, thermal: Any, visible: Any) -> Any:
        if self._strength < 1:
            raise InputError(
                f"strength is {self._strength}, but `Fuser` requires a strength of 1 for GPU "
                "arrays. Use `Pipeline`."
            )
        if not (is_on_gpu(thermal) and is_on_gpu(visible)):
            host_parameter = "bgr" if is_on_gpu(thermal) else "ir"
            raise InputError(
                f"Only one frame is on the GPU. Pass `{host_parameter}` as a contiguous GPU array "
                "too, or pass two NumPy arrays."
            )
        thermal = self.memory_pool.wrap_external_array(thermal, _IR_DESCRIPTION)
        visible = self.memory_pool.wrap_external_array(visible, _BGR_DESCRIPTION)
        if not (
            thermal.dtype == visible.dtype == np.uint8 and visible.shape == (*thermal.shape, 3)
        ):
            raise InputError(
                "Expected contiguous uint8 GPU arrays with shapes ir=(H, W) and bgr=(H, W, 3); "
                f"got ir={thermal.dtype}{thermal.shape} and bgr={visible.dtype}{visible.shape}."
            )
        fused = self.run_pair(thermal, visible)
        # The result is on the host if the accuracy check has just caused a fallback to the CPU.
        return fused if is_on_gpu(fused) else self.memory_pool.copy_array(fused)


def _validate_frame(frame: Image, description: str) -> Image:
    """Return `frame` as a contiguous, writable uint8 array of shape (H, W) or (H, W, 3)."""
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8:
        actual_type = getattr(frame, "dtype", type(frame).__name__)
        raise InputError(
            f"{description} has type {actual_type}; expected a uint8 NumPy array scaled to 0-255."
        )
    frame = validate_gray_or_bgr(frame, description)
    # Numba would recompile its kernels for read-only arrays.
    return np.ascontiguousarray(frame) if frame.flags.writeable else np.array(frame, order="C")
