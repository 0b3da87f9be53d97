"""`Runner`, which runs a model on the first backend that passes the accuracy check."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.errors import CudaError, DuskfuseError, GateError, InputError
from duskfuse.runtime.core.gpu import GpuArray
from duskfuse.runtime.core.image_ops import (
    MAX_DIMENSION_PX,
    MIN_DIMENSION_PX,
    Size,
    check_image_size,
)
from duskfuse.runtime.inference.backends import Backend
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.backends.cuda.pool import DeviceMemoryPool
from duskfuse.runtime.inference.backends.selection import iter_backend_candidates
from duskfuse.runtime.inference.model import (
    Model,
    ModelInputs,
    ModelOutputs,
    ShapeRange,
    ValidationCase,
    make_pair_inputs,
    to_host_array,
)

log = logging.getLogger(__name__)

# The accuracy check also covers the first real frames, because synthetic frames miss some faults.
REAL_FRAME_CHECK_COUNT = 3
# An output that spans at most this many gray levels is blank. A camera's first frames are often
# black, and blank frames do not test accuracy.
MAX_BLANK_INTENSITY_RANGE = 8


class Runner:
    """Runs `model`, and falls back to the next backend candidate when one cannot be used.

    Args:
        model: The model to run.
        backend: A backend name, or "auto". A named backend is never replaced.
        precision: A precision name, or "auto". A named precision is never replaced.
        threads: Number of CPU threads for inference, or None for the CPU count, at most 4.

    Attributes:
        model: The model that is run.
        is_preparing: True during an engine build or an accuracy check, which may take minutes.
        should_check_real_frames: A caller that checks real frames itself sets this to False.

    Raises:
        DuskfuseError: An argument is invalid, or the last candidate cannot be used. A GPU backend
            is not opened until `prepare_backend`.
    """

    def __init__(self, model: Model, backend: str, precision: str, threads: int | None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}; the minimum is 1.")
        self.model = model
        self._thread_count = threads or min(platform_info.get_cpu_count(), 4)
        self._candidates = iter_backend_candidates(model, backend, precision)
        self._candidate = next(self._candidates)
        self._backend: Backend | None = None
        # The FP32 graph on the CPU, retained while the accuracy check needs it.
        self._reference_backend: Backend | None = None
        self._shape_range = ShapeRange((0, 0), (0, 0))
        self._remaining_check_count = 0
        # The largest frames, in pixels, that have passed the memory check for each backend.
        self._backend_pixel_limit = 0
        self._reference_pixel_limit = 0
        self.is_preparing = False
        self.should_check_real_frames = True
        self._has_run = False
        if not self.is_on_gpu:
            self.prepare_backend((MIN_DIMENSION_PX, MIN_DIMENSION_PX))

    @property
    def backend(self) -> str:
        """The name of the selected backend. A fallback may change it."""
        return self._candidate.backend_name

    @property
    def precision(self) -> str:
        """The selected precision. A fallback may change it."""
        return self._candidate.precision

    @property
    def is_on_gpu(self) -> bool:
        """Whether the selected backend runs on the GPU."""
        return self._candidate.backend_class.is_on_gpu()

    @property
    def gpu_fault(self) -> str | None:
        """The reason why "auto" runs on the CPU although the machine has a GPU, or None."""
        return self._candidate.gpu_fault

    @cached_property
    def memory_pool(self) -> DeviceMemoryPool:
        """The pool for frames that are passed on the GPU. A CPU backend raises `InputError`."""
        return DeviceMemoryPool(self._candidate.backend_class.open_device())

    def __str__(self) -> str:
        return f"{self.model.name} on {self.backend} in {self.precision}"

    def prepare_backend(self, size: Size) -> Backend:
        """Return a validated backend for frames up to `size` (width, height).

        TensorRT may take minutes to build an engine.

        Raises:
            InputError: `size` is out of range, or needs more memory than is available.
            DuskfuseError: The last candidate cannot be opened or fails the accuracy check.
        """
        check_image_size(size, "The frame")
        max_size = self._shape_range.max
        if self._backend is None or (
            (size[0] > max_size[0] or size[1] > max_size[1]) and self.is_on_gpu
        ):
            # If frame sizes vary, round the maximum up, so that not every size needs a build.
            step_px = 256 if self._backend else 1
            max_width, max_height = (
                min(math.ceil(dimension / step_px) * step_px, MAX_DIMENSION_PX)
                for dimension in map(max, size, max_size)
            )
            self._backend = None
            self._shape_range = ShapeRange(size, (max_width, max_height))
            with self._mark_preparing():
                self._backend = self._open_backend()
        pixel_count = size[0] * size[1]
        if pixel_count > self._backend_pixel_limit:
            self._require_memory(self._backend, size, str(self))
            self._backend_pixel_limit = pixel_count
        return self._backend

    def run(self, inputs: ModelInputs, size: Size, to_host: bool = True) -> ModelOutputs:
        """Run the model, and check the outputs if `should_check_next_frame`.

        Args:
            inputs: Contiguous input tensors, by name.
            size: The (width, height) of the frame in `inputs`.
            to_host: If False, a GPU backend returns `GpuArray`s instead of NumPy arrays.

        Returns:
            New output tensors, by name.

        Raises:
            GateError: The outputs fail the accuracy check, and no fallback remains.
            DuskfuseError: `prepare_backend` or the backend failed.
        """
        outputs = self.prepare_backend(size).run(inputs, to_host)
        self._has_run = True
        if self.should_check_next_frame:
            try:
                self._check_real_frame(inputs, outputs, size)
            except GateError as error:
                self._backend = None
                self._select_fallback(error)
                return self.run(inputs, size, to_host)
        return outputs

    def run_pair(self, thermal: Any, visible: Any) -> Any:
        """Run a `BundleModel` on uint8 `thermal` (H, W) and `visible` (H, W, 3).

        Return the output without its batch axis. It is a `GpuArray` if `visible` is one and the
        backend runs on the GPU.
        """
        size = thermal.shape[::-1]
        to_host = not isinstance(visible, GpuArray)
        (output,) = self.run(make_pair_inputs(thermal, visible), size, to_host).values()
        return output.reshape(output.shape[1:])

    @property
    def should_check_next_frame(self) -> bool:
        """Whether the next `run` checks its outputs against the FP32 graph on the CPU."""
        return self._remaining_check_count > 0 and self.should_check_real_frames

    def _open_backend(self) -> Backend:
        """Open the current candidate, or the first later one that passes the accuracy check."""
        while True:
            backend_class = self._candidate.backend_class
            precision = self._candidate.precision
            try:
                if backend_class.is_on_gpu():
                    # Fail before the build if there is too little memory to check its result.
                    self._prepare_reference(self._shape_range.max)
                backend = backend_class.create_validated(
                    self.model,
                    precision,
                    self._thread_count,
                    self._shape_range,
                    self._check_accuracy,
                )
            except DuskfuseError as error:
                self._select_fallback(error)
            else:
                log.info("Using %s: %s", self, self._candidate.reason)
                needs_real_frame_check = backend_class.is_on_gpu() or precision != "fp32"
                self._remaining_check_count = (
                    REAL_FRAME_CHECK_COUNT if needs_real_frame_check else 0
                )
                self._backend_pixel_limit = 0
                return backend

    def _select_fallback(self, error: DuskfuseError) -> None:
        """Log `error` and select the next candidate, or raise `error` if there is none."""
        # A GPU that has worked needs a restart of the process, which an error brings about.
        if isinstance(error, CudaError) and self._has_run:
            raise error
        fallback = next(self._candidates, None)
        if fallback is None:
            raise error
        log.warning("Not using %s: %s", self, error)
        self._candidate = fallback

    def _check_accuracy(self, backend: Backend) -> None:
        """Check `backend` on the reference cases and, on a GPU, at both `_shape_range` sizes."""
        for case in self.model.get_reference_cases():
            assert case.expected
            self._require_outputs_match(case, backend.run(case.inputs), case.expected)
        if not self.is_on_gpu:
            return
        # The `opt` size runs last, so that the first frame reuses its buffers and CUDA graph.
        for size in dict.fromkeys(reversed(self._shape_range)):
            for case in self.model.generate_test_cases(size):
                self._require_outputs_match(
                    case, backend.run(case.inputs), self._run_reference(case.inputs, size)
                )

    def _check_real_frame(self, inputs: ModelInputs, outputs: ModelOutputs, size: Size) -> None:
        """Check `outputs` against the reference. Blank frames other than the first are skipped."""
        actual = {name: to_host_array(tensor) for name, tensor in outputs.items()}
        first_output = next(iter(actual.values())).ravel()
        is_blank = (
            first_output.dtype == np.uint8
            and np.ptp(first_output[: len(first_output) // 2 : 33]) <= MAX_BLANK_INTENSITY_RANGE
        )
        if is_blank and self._remaining_check_count < REAL_FRAME_CHECK_COUNT:
            return
        with self._mark_preparing():
            case = ValidationCase("a real frame", inputs)
            self._require_outputs_match(case, actual, self._run_reference(inputs, size))
        self._remaining_check_count -= 1
        if not self._remaining_check_count:
            self._reference_backend = None

    def _run_reference(self, inputs: ModelInputs, size: Size) -> ModelOutputs:
        return self._prepare_reference(size).run(inputs)

    def _prepare_reference(self, size: Size) -> Backend:
        if not self._reference_backend:
            self._reference_backend = OnnxRuntimeBackend(
                self.model, "fp32", platform_info.get_cpu_count()
            )
            self._reference_pixel_limit = 0
        pixel_count = size[0] * size[1]
        if pixel_count > self._reference_pixel_limit:
            self._require_memory(
                self._reference_backend, size, f"Checking {self.model.name} on the CPU"
            )
            self._reference_pixel_limit = pixel_count
        return self._reference_backend

    def _require_outputs_match(
        self, case: ValidationCase, actual: ModelOutputs, expected: ModelOutputs
    ) -> None:
        actual = self.model.decode_outputs(actual, case.inputs)
        expected = self.model.decode_outputs(expected, case.inputs)
        if mismatch := self.model.compare_outputs(actual, expected):
            raise GateError(
                f"{self} fails the accuracy check on {case.name} ({mismatch}). "
                "Use a higher precision or another backend."
            )

    @staticmethod
    def _require_memory(backend: Backend, size: Size, operation_name: str) -> None:
        required_bytes = size[0] * size[1] * backend.bytes_per_pixel
        available_bytes = platform_info.get_available_memory()
        if required_bytes > available_bytes:
            raise InputError(
                f"{operation_name} needs about {required_bytes / 1e9:.1f} GB for "
                f"{size[0]}x{size[1]}, and {available_bytes / 1e9:.1f} GB is free. "
                "Use smaller frames, or the model `live`."
            )

    @contextmanager
    def _mark_preparing(self) -> Iterator[None]:
        self.is_preparing = True
        try:
            yield
        finally:
            self.is_preparing = False
