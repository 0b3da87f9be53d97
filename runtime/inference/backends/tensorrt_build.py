"""Engine builds from ONNX graphs, with TensorRT 8.6, 10 or 11, or with TensorRT-RTX."""

import queue
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from tqdm import tqdm

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import DuskfuseError, UnavailableError, summarize_error
from duskfuse.runtime.inference.backends.engine_cache import CacheEntry
from duskfuse.runtime.inference.model import OptimizationProfile


class TensorRtApi:
    """One interface to the supported TensorRT releases.

    Attributes:
        trt: The `tensorrt` or `tensorrt_rtx` module.
        version: The module's name and version.
        is_weakly_typed: True for TensorRT before 10, for which networks are not strongly typed.
    """

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.version = f"{trt.__name__} {trt.__version__}"
        self.is_weakly_typed = (
            trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10
        )
        # TensorRT uses the first logger that it receives for the lifetime of the process.
        self._logger = trt.Logger(trt.Logger.ERROR)

    def create_instance(self, class_name: str) -> Any:
        """Create a "Builder" or a "Runtime". Raise `UnavailableError` if CUDA cannot start."""
        try:
            return getattr(self.trt, class_name)(self._logger)
        except TypeError:  # The bindings raise TypeError when CUDA initialization fails.
            cuda_version = platform_info.get_driver_cuda_version()
            raise UnavailableError(
                f"{self.version} does not start on this driver, which supports CUDA "
                f"{cuda_version}. Update the driver, or replace the package with "
                f"{self.trt.__name__}-cu{cuda_version}."
            ) from None

    def build_engine(
        self,
        graph: bytes,
        precision: Precision,
        profile: OptimizationProfile,
        gpu_identity: str | None,
    ) -> bytes:
        """Build an engine, and return its serialized plan.

        Args:
            graph: A serialized ONNX model.
            precision: The precision of `graph`.
            profile: The shapes of the dynamic inputs. It is empty if all shapes are static.
            gpu_identity: The `CudaDevice.identity` that keys the timing cache. Only TensorRT-RTX
                allows None, which builds for an RTX 30 GPU (SM 8.6) without using a GPU.

        Raises:
            DuskfuseError: TensorRT cannot start, parse `graph` or build the engine.
        """
        trt = self.trt
        builder = self.create_instance("Builder")
        flags = trt.NetworkDefinitionCreationFlag
        network = builder.create_network(
            1 << int(flags.EXPLICIT_BATCH if self.is_weakly_typed else flags.STRONGLY_TYPED)
        )
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(graph):
            cause = summarize_error(Exception(parser.get_error(0)))
            raise DuskfuseError(f"TensorRT cannot parse the graph: {cause}. Use another backend.")
        config = builder.create_builder_config()
        if precision == "fp32":
            config.clear_flag(trt.BuilderFlag.TF32)
        if self.is_weakly_typed:
            config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
            self._set_precision_constraints(network, config, precision)
        if profile:
            trt_profile = builder.create_optimization_profile()
            for name, shapes in profile.items():
                trt_profile.set_shape(name, *shapes)
            config.add_optimization_profile(trt_profile)
        if gpu_identity is None:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM86, 0)
        if trt.__name__ != "tensorrt":  # TensorRT-RTX times no kernels, so it needs no cache.
            return _build_plan(builder, network, config)

        # The lock also prevents concurrent builds from distorting each other's kernel timings.
        cache_entry = CacheEntry("timings", gpu_identity, self.version)
        with cache_entry.acquire_lock():
            timing_cache = config.create_timing_cache(cache_entry.read() or b"")
            if timing_cache is None or not config.set_timing_cache(timing_cache, False):
                timing_cache = config.create_timing_cache(b"")
                config.set_timing_cache(timing_cache, False)
            plan = _build_plan(builder, network, config)
            cache_entry.write(bytes(timing_cache.serialize()))
        return plan

    def _set_precision_constraints(self, network: Any, config: Any, precision: Precision) -> None:
        """Constrain the FP32 layers of `network` to FP32.

        TensorRT 8.6 has no strong typing, and would also move the layers that overflow to FP16.
        """
        trt = self.trt
        flags = trt.BuilderFlag
        if precision == "fp32":
            return
        config.set_flag(flags.FP16)
        if precision == "int8":
            config.set_flag(flags.INT8)
            # The builder must remain free to fuse an activation into an INT8 layer.
            config.set_flag(flags.PREFER_PRECISION_CONSTRAINTS)
        else:
            config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)
        quantized_names = set()
        for layer in map(network.get_layer, range(network.num_layers)):
            output = layer.get_output(0)
            first_input = layer.get_input(0) if layer.num_inputs else None
            if first_input is None:
                first_input = output
            if layer.type.name in ("QUANTIZE", "DEQUANTIZE"):
                quantized_names.add(output.name)
            elif (
                first_input.name not in quantized_names
                and first_input.dtype == output.dtype == trt.float32
            ):
                layer.precision = trt.float32
                layer.set_output_type(0, trt.float32)


def load_tensorrt_api(package_name: str) -> TensorRtApi:
    """Import `package_name` ("tensorrt" or "tensorrt_rtx"), and return its shared wrapper."""
    return _get_cached_api(import_module(package_name))


_get_cached_api = cache(TensorRtApi)


def _build_plan(builder: Any, network: Any, config: Any) -> bytes:
    plan = _run_with_progress(lambda: builder.build_serialized_network(network, config))
    if plan is None:
        raise DuskfuseError(
            "TensorRT could not build the engine; see its error message above. "
            "Free GPU memory, or use a smaller frame size or another backend."
        )
    return bytes(plan)


def _run_with_progress(function: Callable[[], Any]) -> Any:
    """Return the result of `function`, or None if it raised.

    It runs in a worker thread, so that this thread can show the elapsed time and handle Ctrl-C.
    """
    results: queue.Queue[Any] = queue.Queue()
    worker = threading.Thread(target=lambda: results.put(function()), daemon=True)
    worker.start()
    with tqdm(bar_format="Building the engine: {elapsed}", disable=None, leave=False) as progress:
        while worker.is_alive():
            worker.join(1)
            progress.refresh()
    return None if results.empty() else results.get()
