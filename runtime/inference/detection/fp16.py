"""Conversion of a detector's ONNX graph to FP16."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.inference.fp16_conversion import (
    PeakMagnitudes,
    convert_to_fp16,
)
from duskfuse.runtime.inference.model import ModelInputs


def convert_detector_to_fp16(graph: bytes, probe_inputs: Iterable[ModelInputs]) -> bytes:
    """Return `graph` in mixed precision, with FP32 wherever FP16 could overflow on `probe_inputs`.

    A graph that was exported in FP16 is returned unchanged.

    Raises:
        InputError: The graph cannot be converted.
    """
    model = onnx.load_from_string(graph)
    if any(weight.data_type == TensorProto.FLOAT16 for weight in model.graph.initializer):
        return graph
    try:
        converted_model = convert_to_fp16(model, _measure_peak_magnitudes(model, probe_inputs))
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise InputError(f"The conversion to FP16 failed: {summarize_error(error)}.") from None
    return converted_model.SerializeToString()


def _measure_peak_magnitudes(
    model: onnx.ModelProto, probe_inputs: Iterable[ModelInputs]
) -> PeakMagnitudes:
    """Return the peak magnitude of each FP32 tensor of `model` over `probe_inputs`.

    The graph reduces each tensor itself, because all activations at once take gigabytes.
    """
    typed_model = onnx.shape_inference.infer_shapes(model)
    graph = typed_model.graph
    peaks = {
        weight.name: float(np.abs(numpy_helper.to_array(weight)).max(initial=0))
        for weight in graph.initializer
        if weight.data_type == TensorProto.FLOAT
    }
    float_names = {
        tensor.name
        for tensor in (*graph.input, *graph.value_info, *graph.output)
        if tensor.type.tensor_type.elem_type == TensorProto.FLOAT and tensor.name not in peaks
    }
    names = []
    del graph.node[:]
    for node in model.graph.node:
        graph.node.append(node)
        for name in (*node.input, *node.output):
            if name in float_names:
                float_names.remove(name)
                names.append(name)
                graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
                graph.node.append(helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"]))
                graph.output.append(onnx.ValueInfoProto(name=f"{name}/peak"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = platform_info.get_cpu_count()
    options.log_severity_level = 4
    options.enable_mem_pattern = False
    # Run the nodes in their listed order, so that each activation is freed after its reduction.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        typed_model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    for inputs in probe_inputs:
        values = session.run([f"{name}/peak" for name in names], inputs)
        for name, value in zip(names, values, strict=True):
            peaks[name] = max(peaks.get(name, 0), float(value.max(initial=0)))
    return peaks
