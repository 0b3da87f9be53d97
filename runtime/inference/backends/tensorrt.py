"""The TensorRT and TensorRT-RTX backends."""

import hashlib
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import CudaError, DuskfuseError, InputError, UnavailableError
from duskfuse.runtime.inference.backends import Backend
from duskfuse.runtime.inference.backends.cuda import CudaDevice, open_device
from duskfuse.runtime.inference.backends.engine_cache import CacheEntry
from duskfuse.runtime.inference.backends.gpu import GpuBackend, TensorSpec
from duskfuse.runtime.inference.backends.tensorrt_build import TensorRtApi, load_tensorrt_api
from duskfuse.runtime.inference.model import Model, ShapeRange

log = logging.getLogger(__name__)

# The other TensorRT data types have the same names in NumPy, in lowercase.
NUMPY_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16"}


class TensorRtEngine:
    """A deserialized `plan`, shared by all runners in the process.

    Raises:
        DuskfuseError: TensorRT cannot deserialize `plan`.
    """

    def __init__(self, api: TensorRtApi, plan: bytes) -> None:
        self.api = api
        self.plan = plan
        self._runtime = api.create_instance("Runtime")
        self.cuda_engine = self._runtime.deserialize_cuda_engine(plan)
        if self.cuda_engine is None:
            raise DuskfuseError("TensorRT cannot load the engine. Free GPU memory and try again.")

    @property
    def context_memory_bytes(self) -> int:
        """The device memory that each execution context needs."""
        attribute = "device_memory_size" if self.api.is_weakly_typed else "device_memory_size_v2"
        return getattr(self.cuda_engine, attribute)

    def get_output_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Return the NumPy dtype of each output, by tensor name."""
        engine = self.cuda_engine
        dtypes = {}
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            if engine.get_tensor_mode(name).name == "OUTPUT":
                dtype_name = engine.get_tensor_dtype(name).name
                dtypes[name] = np.dtype(NUMPY_DTYPE_NAMES.get(dtype_name, dtype_name.lower()))
        return dtypes


_engines_by_plan: WeakValueDictionary[bytes, TensorRtEngine] = WeakValueDictionary()


class TensorRtBackend(GpuBackend):
    """Runs `model` in its own execution context of a shared TensorRT `engine`.

    Raises:
        InputError: The context needs more GPU memory than is free.
        CudaError: TensorRT cannot create the context.
    """

    package_name = "tensorrt"

    @classmethod
    def is_on_gpu(cls) -> bool:
        return True

    @classmethod
    def open_device(cls) -> CudaDevice:
        """Open the GPU with a new CUDA stream. Raise `UnavailableError` if there is no GPU."""
        if not platform_info.get_gpu_name():
            raise UnavailableError(
                "TensorRT needs an NVIDIA GPU, and CUDA detects none. "
                f"{platform_info.get_gpu_hint()}"
            )
        return open_device()

    @classmethod
    def describe_device(cls) -> str:
        device = cls.open_device()
        with device.make_current():
            load_tensorrt_api(cls.package_name).create_instance("Builder")
        return device.identity

    @classmethod
    def create_validated(
        cls,
        model: Model,
        precision: Precision,
        thread_count: int,
        shape_range: ShapeRange,
        check_accuracy: Callable[[Backend], None],
    ) -> "TensorRtBackend":
        """Use the cached engine if it loads and passes `check_accuracy`, or else build one.

        A new engine is cached only after it has passed `check_accuracy`.
        """
        device = cls.open_device()
        api = load_tensorrt_api(cls.package_name)
        graph = model.get_graph(precision)
        profile = model.get_optimization_profile(shape_range)
        cache_key = hashlib.sha256(graph).digest(), profile, device.identity, api.version
        cache_entry = CacheEntry("engine", *cache_key)

        def load_and_validate(plan: bytes) -> TensorRtBackend:
            engine = _engines_by_plan.get(plan) or TensorRtEngine(api, plan)
            backend = cls(device, model, engine)
            check_accuracy(backend)
            _engines_by_plan[plan] = engine
            return backend

        with cache_entry.acquire_lock(), device.make_current():
            if cached_plan := cache_entry.read():
                try:
                    return load_and_validate(cached_plan)
                except (InputError, UnavailableError):  # A rebuild would not fix these errors.
                    raise
                except DuskfuseError as error:
                    log.warning("Rebuilding the cached engine: %s", error)
            target = "{}x{}".format(*shape_range.opt) if profile else model.name
            log.info("Building a %s engine for %s, once. It may take minutes.", precision, target)
            backend = load_and_validate(
                api.build_engine(graph, precision, profile, device.identity)
            )
            cache_entry.write(backend.engine.plan)
            return backend

    def __init__(self, device: CudaDevice, model: Model, engine: TensorRtEngine) -> None:
        super().__init__(device, model)
        # A Jetson's GPU uses host memory. There, an oversized allocation does not fail; the kernel
        # kills a process instead.
        available_bytes = (
            platform_info.get_available_memory()
            if platform_info.is_jetson()
            else device.get_available_memory()
        )
        if engine.context_memory_bytes > available_bytes:
            raise InputError(
                f"The engine for {model.name} needs {engine.context_memory_bytes / 1e9:.1f} GB on "
                f"the GPU, and {available_bytes / 1e9:.1f} GB is free. "
                "Use smaller frames, or a smaller model."
            )
        self.engine = engine
        self._output_dtypes = engine.get_output_dtypes()
        self._context = self._create_context()
        if self._context is None:
            raise CudaError("TensorRT could not create an execution context")

    def _create_context(self) -> Any:
        return self.engine.cuda_engine.create_execution_context()

    def _infer_output_specs(self, input_specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        for name, spec in input_specs.items():
            _require_success(
                self._context.set_input_shape(name, spec.shape),
                f"set the shape of {name} to {spec.shape}",
            )
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self._output_dtypes}
        for name, shape in shapes.items():
            if any(dimension < 0 for dimension in shape):
                raise InputError(
                    f"The output {name} has the data-dependent shape {shape}. Use onnxruntime."
                )
        return {
            name: TensorSpec(shapes[name], dtype) for name, dtype in self._output_dtypes.items()
        }

    def _enqueue_inference(self) -> None:
        for name, buffer in self.buffers.items():
            _require_success(
                self._context.set_tensor_address(name, buffer.device_memory.address),
                f"set the address of {name}",
            )
        _require_success(self._context.execute_async_v3(self.device.stream), "run the engine")


class TensorRtRtxBackend(TensorRtBackend):
    """`TensorRtBackend` for the `tensorrt_rtx` package."""

    package_name = "tensorrt_rtx"

    def _create_context(self) -> Any:
        # By default, TensorRT-RTX starts with a slow kernel and replaces it later. Neither the
        # accuracy check nor a captured CUDA graph would include the replacement.
        strategies = self.engine.api.trt.DynamicShapesKernelSpecializationStrategy
        self._runtime_config = self.engine.cuda_engine.create_runtime_config()
        self._runtime_config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return self.engine.cuda_engine.create_execution_context(self._runtime_config)


def _require_success(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise CudaError(f"TensorRT could not {action}")
