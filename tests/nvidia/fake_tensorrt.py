"""A fake TensorRT that runs engines on ONNX Runtime, with a GPU's FP16 rounding.

Every attribute access and every call's arguments are checked against the API description that
`install.py` recorded from the real bindings of one release.
"""

import ctypes
import enum
import json
import math
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from duskfuse.runtime.inference.backends.cpu import open_session
from duskfuse.runtime.inference.backends.fp16_emulation import insert_fp16_rounding
from tests.nvidia.install import BINDINGS_DIRECTORY

LAYER_TYPE_BY_OP = {"QuantizeLinear": "QUANTIZE", "DequantizeLinear": "DEQUANTIZE"}
# These patterns match the names of Python's built-in types in pybind11 signatures.
BUILTIN_TYPE_PATTERNS = {int: "int", bool: "bool", str: "str", bytes: "buffer", tuple: "tuple|Dims"}
TENSOR_ALIGNMENT_BYTES = 256
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# With more threads, ONNX Runtime spin-waits and takes CPU time from parallel test workers.
SESSION_THREAD_COUNT = 1
MAX_CACHED_RUN_COUNT = 32


@dataclass(slots=True)
class FaultInjection:
    """The faults that one fake injects, and its record of builds and loads.

    Attributes:
        failing_calls: The names of the methods that report failure. The name "capture" makes
            `execute_async_v3` fail while its stream is capturing a CUDA graph.
        distort_output: Maps each correct output array to the array that the engine writes.
        memory_bytes: The device memory that an engine reports for an execution context.
        cuda_major: The major CUDA version that the package requires of the driver.
        builds: The settings of each engine build, oldest first.
        load_count: The number of deserialized engines.
    """

    failing_calls: set[str] = field(default_factory=set)
    distort_output: Callable[[np.ndarray], np.ndarray] = lambda output: output
    memory_bytes: int = 10**6
    cuda_major: int = 12
    builds: list[SimpleNamespace] = field(default_factory=list)
    load_count: int = 0


def has_matching_overload(docstring, arguments):
    """Return whether an overload in the pybind11 `docstring` accepts the positional `arguments`."""
    type_patterns = [
        BUILTIN_TYPE_PATTERNS.get(type(argument), type(argument).__name__) for argument in arguments
    ]
    for signature in re.findall(r"\w\(self: [\w.]+(.*)\) ->", docstring):
        parameters = re.split(r", \w+: ", signature)[1:]
        required_count = sum(" = " not in parameter for parameter in parameters)
        has_matching_types = all(
            re.search(pattern, parameter, re.IGNORECASE)
            for pattern, parameter in zip(type_patterns, parameters, strict=False)
        )
        if has_matching_types and required_count <= len(arguments) <= len(parameters):
            return True
    return False


def view_device_memory(address, shape, dtype=np.uint8):
    """Return an array that shares the fake driver's device memory at `address`."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = (ctypes.c_uint8 * size_bytes).from_address(address)
    return np.frombuffer(buffer, dtype).reshape(shape)


@cache
def _load_api_description(release):
    return json.loads((BINDINGS_DIRECTORY / f"tensorrt-{release}.json").read_text())


def _run_graph(graph, inputs):
    """Return the outputs of the ONNX `graph`, reusing a recent result for identical `inputs`.

    Many tests run the same accuracy check cases on the same graph.
    """
    serialized_inputs = tuple(
        (name, array.dtype, array.shape, array.tobytes()) for name, array in inputs.items()
    )
    return _run_serialized_inputs(graph, serialized_inputs)


@lru_cache(MAX_CACHED_RUN_COUNT)
def _run_serialized_inputs(graph, serialized_inputs):
    inputs = {
        name: np.frombuffer(data, dtype).reshape(shape)
        for name, dtype, shape, data in serialized_inputs
    }
    return open_session(graph, SESSION_THREAD_COUNT).run(None, inputs)


@cache
def _compute_output_shapes(graph, input_specs):
    """Return the output shapes of `graph`, by running it on zeros of each (name, dtype, shape)."""
    inputs = {name: np.zeros(shape, dtype) for name, dtype, shape in input_specs}
    return [output.shape for output in open_session(graph, SESSION_THREAD_COUNT).run(None, inputs)]


def clear_run_caches():
    """Free the cached graphs, inputs and outputs of all fakes."""
    _run_serialized_inputs.cache_clear()
    _compute_output_shapes.cache_clear()


def make_fake_tensorrt(release, driver):
    """Return a module that replaces `tensorrt`, or `tensorrt_rtx` if `release` is "rtx".

    Engines run in the streams of the fake `driver`. The module has one additional attribute,
    `fault_injection`, which is a `FaultInjection`.
    """
    api = _load_api_description(release)
    enums = {name: enum.IntEnum(name, members) for name, members in api["enums"].items()}
    float32 = enums["DataType"].FLOAT
    float16 = enums["DataType"].HALF
    dtypes_by_onnx_type = {onnx.TensorProto.FLOAT: float32, onnx.TensorProto.FLOAT16: float16}
    faults = FaultInjection()

    class ApiCheckedObject:
        """Checks each use of a public member against the real class that has the same name.

        Keyword arguments become attributes without a check. Only the fake itself passes them.
        """

        def __init__(self, *arguments, **attributes):
            docstring = self._get_member_description("__init__")["doc"]
            assert not arguments or has_matching_overload(docstring, arguments), (
                f"no overload of {type(self).__name__} accepts {arguments}"
            )
            vars(self).update(_constructor_arguments=arguments, **attributes)

        def _get_member_description(self, name):
            return api["classes"][type(self).__name__][name]

        def __setattr__(self, name, value):
            assert name.startswith("_") or self._get_member_description(name)["settable"], (
                f"{type(self).__name__}.{name} is read-only"
            )
            super().__setattr__(name, value)

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name.startswith("_"):
                return value
            docstring = self._get_member_description(name)["doc"]
            if not callable(value):
                return value

            def call_method(*arguments):
                assert has_matching_overload(docstring, arguments), (
                    f"no overload of {name} accepts {arguments}"
                )
                if name in faults.failing_calls:
                    return False if "-> bool" in docstring else None
                return value(*arguments)

            return call_method

    class CudaDependentObject(ApiCheckedObject):
        """Fails to construct, as the real bindings do, if the driver's CUDA version is too old."""

        def __init__(self, logger):
            if 1000 * faults.cuda_major > driver.get_variable("cuda_version").value:
                raise TypeError("pybind11::init(): factory function returned nullptr")
            super().__init__(logger)

    class Logger(ApiCheckedObject):
        pass

    class ITensor(ApiCheckedObject):
        pass

    class ILayer(ApiCheckedObject):
        """One ONNX node. Only its first input and its first output are represented."""

        def get_input(self, index):
            return ITensor(name=self._input_name, dtype=self._dtypes.get(self._input_name))

        def get_output(self, index):
            return ITensor(name=self._output_name, dtype=self._dtypes.get(self._output_name))

        def set_output_type(self, index, dtype):
            assert dtype == self._dtypes.get(self._output_name)

    class INetworkDefinition(ApiCheckedObject):
        def get_layer(self, index):
            return self._layers[index]

    class OnnxParser(ApiCheckedObject):
        def parse(self, graph):
            network = self._constructor_arguments[0]
            typed_graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph)).graph
            dtypes = {
                tensor.name: dtypes_by_onnx_type.get(tensor.type.tensor_type.elem_type)
                for tensor in typed_graph.value_info
            }
            network._graph = graph
            network._layers = [
                ILayer(
                    num_inputs=1,
                    type=enums["LayerType"][LAYER_TYPE_BY_OP.get(node.op_type, "IDENTITY")],
                    _op_type=node.op_type,
                    _input_name=next(iter(node.input), ""),
                    _output_name=node.output[0],
                    _dtypes=dtypes,
                )
                for node in typed_graph.node
            ]
            # `num_layers` is read-only in the API, so this assignment bypasses `__setattr__`.
            vars(network)["num_layers"] = len(network._layers)
            return True

        def get_error(self, index):
            return "In node 7: not supported"

    class IOptimizationProfile(ApiCheckedObject):
        def set_shape(self, name, *shapes):
            assert _is_nondecreasing(shapes), f"{name} has the min, opt and max shapes {shapes}"
            self._shape_ranges[name] = shapes

    class ITimingCache(ApiCheckedObject):
        def serialize(self):
            return memoryview(self._data + b"timed")

    class IBuilderConfig(ApiCheckedObject):
        def set_flag(self, flag):
            self._flags.add(flag.name)

        def set_preview_feature(self, feature, enable):
            self._flags.add(feature.name)

        def clear_flag(self, flag):
            self._flags.remove(flag.name)

        def add_optimization_profile(self, profile):
            self._shape_ranges = profile._shape_ranges
            return 0

        def create_timing_cache(self, data):
            return ITimingCache(_data=data)

        def set_timing_cache(self, timing_cache, ignore_mismatch):
            self._timings = timing_cache._data
            return not ignore_mismatch

    class Builder(CudaDependentObject):
        def create_network(self, flag_mask):
            all_flags = enums["NetworkDefinitionCreationFlag"]
            flag_names = {flag.name for flag in all_flags if flag_mask >> flag & 1}
            return INetworkDefinition(_flags=flag_names)

        def create_builder_config(self):
            return IBuilderConfig(_flags={"TF32"}, _shape_ranges={}, _timings=None)

        def create_optimization_profile(self):
            return IOptimizationProfile(_shape_ranges={})

        def build_serialized_network(self, network, config):
            """Return a plan that consists of a one-line JSON header and the ONNX graph."""
            constrained_layers = [layer for layer in network._layers if "precision" in vars(layer)]
            build = SimpleNamespace(
                flags=network._flags | config._flags,
                shapes=config._shape_ranges,
                timings=config._timings,
                fp32_constrained_ops={layer._op_type for layer in constrained_layers},
            )
            faults.builds.append(build)
            header = config._shape_ranges, "PROFILE_SHARING_0806" in config._flags
            return memoryview(json.dumps(header).encode() + b"\n" + network._graph)

    class IRuntimeConfig(ApiCheckedObject):
        pass

    class IExecutionContext(ApiCheckedObject):
        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return address % TENSOR_ALIGNMENT_BYTES == 0

        def set_input_shape(self, name, shape):
            self._input_shapes[name] = shape
            self._has_run_with_shapes = False
            min_shape, _, max_shape = self._engine._shape_ranges.get(name, [shape] * 3)
            return _is_nondecreasing([min_shape, shape, max_shape])

        def get_tensor_shape(self, name):
            engine = self._engine
            input_specs = tuple(
                (input_name, engine._dtypes[input_name], shape)
                for input_name, shape in self._input_shapes.items()
            )
            output_shapes = _compute_output_shapes(engine._graph, input_specs)
            return output_shapes[engine._output_names.index(name)]

        def execute_async_v3(self, stream_handle):
            stream = ctypes.c_void_p(stream_handle)
            is_capturing = ctypes.c_int()
            driver.cuStreamIsCapturing(stream, ctypes.byref(is_capturing))
            # As in TensorRT, the first run after a shape change cannot be captured.
            if is_capturing.value and (
                not self._has_run_with_shapes or "capture" in faults.failing_calls
            ):
                return False
            engine = self._engine
            # A captured run must keep the current addresses, so they are copied.
            addresses = dict(self._addresses)
            inputs = {
                name: view_device_memory(addresses[name], shape, engine._dtypes[name])
                for name, shape in self._input_shapes.items()
            }

            def run_engine(_user_data):
                outputs = _run_graph(engine._graph, inputs)
                for name, output in zip(engine._output_names, outputs, strict=True):
                    destination = view_device_memory(addresses[name], output.shape, output.dtype)
                    destination[:] = faults.distort_output(output)

            self._has_run_with_shapes = True
            # The driver holds only a C pointer to the callback, so the context keeps it alive.
            callback = HostFunction(run_engine)
            self._callbacks.append(callback)
            return driver.cuLaunchHostFunc(stream, callback, None) == 0

    class ICudaEngine(ApiCheckedObject):
        def get_tensor_name(self, index):
            return list(self._dtypes)[index]

        def get_tensor_mode(self, name):
            return enums["TensorIOMode"]["OUTPUT" if name in self._output_names else "INPUT"]

        def get_tensor_dtype(self, name):
            return enums["DataType"][self._dtypes[name].name.upper().replace("FLOAT32", "FLOAT")]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, config=None):
            if release == "rtx":
                assert config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
            # Without profile sharing, TensorRT 8.6 allows one context per optimization profile.
            if self._contexts and release == "8.6" and not self._has_profile_sharing:
                return None
            context = IExecutionContext(
                _engine=self, _addresses={}, _input_shapes={}, _callbacks=[]
            )
            self._contexts.add(context)
            return context

    class Runtime(CudaDependentObject):
        def deserialize_cuda_engine(self, plan):
            header, separator, graph = plan.partition(b"\n")
            if not separator:
                return None
            faults.load_count += 1
            shape_ranges, has_profile_sharing = json.loads(header)
            onnx_graph = onnx.load_from_string(graph).graph
            dtypes = {
                tensor.name: onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
                for tensor in (*onnx_graph.input, *onnx_graph.output)
            }
            rounded_graph = insert_fp16_rounding(graph)
            return ICudaEngine(
                device_memory_size=faults.memory_bytes,
                device_memory_size_v2=faults.memory_bytes,
                num_io_tensors=len(dtypes),
                _dtypes=dtypes,
                _output_names=[tensor.name for tensor in onnx_graph.output],
                _shape_ranges=shape_ranges,
                _has_profile_sharing=has_profile_sharing,
                _contexts=weakref.WeakSet(),
                _graph=rounded_graph,
                # `open_session` reuses a session only while a reference to it exists.
                _session=open_session(rounded_graph, SESSION_THREAD_COUNT),
            )

    assert "ERROR" in api["classes"]["Logger"]
    Logger.ERROR = enums["Severity"].ERROR
    members = {cls.__name__: cls for cls in (Logger, Builder, OnnxParser, Runtime)}
    members |= enums | {"float32": float32}
    package_name = "tensorrt_rtx" if release == "rtx" else "tensorrt"
    module = ModuleType(package_name)
    vars(module).update({name: value for name, value in members.items() if name in api["names"]})
    vars(module).update(
        __version__=api["version"], __spec__=ModuleSpec(package_name, None), fault_injection=faults
    )
    return module


def _is_nondecreasing(shapes):
    """Return whether no dimension decreases from one of `shapes` to the next."""
    return bool((np.diff(shapes, axis=0) >= 0).all())
