"""INT8 quantization as TensorRT requires it: symmetric Q/DQ only before weighted layers."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duskfuse.calibration.onnx_utils import copy_model, iter_activations, replace_nodes
from duskfuse.runtime.core.image_ops import Array, Image

# The output channel axis of each operator's weight tensor.
OUTPUT_CHANNEL_AXIS_BY_OP = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1}
# The "percentile" method estimates this percentile from a random sample of each activation.
RANGE_PERCENTILE = 99.99
SAMPLES_PER_FRAME = 20_000


def find_weighted_layers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """Return the quantizable nodes of `model` by output name, because node names are optional."""
    constant_names = {constant.name for constant in model.graph.initializer}
    return {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type in OUTPUT_CHANNEL_AXIS_BY_OP and node.input[1] in constant_names
    }


def compute_weight_fraction(model: onnx.ModelProto, layers: Collection[str]) -> float:
    """Return the fraction of the quantizable weights of `model` that belong to `layers`."""
    element_counts = {constant.name: np.prod(constant.dims) for constant in model.graph.initializer}
    weight_counts = {
        layer: element_counts[node.input[1]] for layer, node in find_weighted_layers(model).items()
    }
    return float(sum(weight_counts[layer] for layer in layers) / sum(weight_counts.values()))


def measure_activation_ranges(
    model: onnx.ModelProto, pairs: Iterable[tuple[Image, Image]], method: str
) -> dict[str, float]:
    """Return the magnitude that quantizes to 127 for each weighted layer's input, by tensor name.

    Args:
        model: The FP32 graph.
        pairs: The thermal and visible images on which to run `model`.
        method: "minmax" for the maximum magnitude, or "percentile" for `RANGE_PERCENTILE`.
    """
    layer_nodes = find_weighted_layers(model).values()
    input_names = list(dict.fromkeys(node.input[0] for node in layer_nodes))
    rng = np.random.default_rng(0)
    samples_by_name: dict[str, list[Array]] = {name: [] for name in input_names}
    for activations in iter_activations(model, input_names, pairs):
        for name, activation in activations.items():
            magnitudes = np.abs(activation.ravel())
            if method == "minmax":
                samples_by_name[name].append(magnitudes.max(keepdims=True))
            else:
                samples_by_name[name].append(rng.choice(magnitudes, SAMPLES_PER_FRAME))
    percentile = 100 if method == "minmax" else RANGE_PERCENTILE
    return {
        name: float(np.percentile(samples, percentile)) for name, samples in samples_by_name.items()
    }


def quantize_model(
    model: onnx.ModelProto, activation_ranges: dict[str, float], layers: Collection[str]
) -> onnx.ModelProto:
    """Return a copy of `model` with Q/DQ nodes on the input and weights of each of `layers`.

    Inputs are quantized per tensor, by `activation_ranges`, and weights per output channel.
    """
    model = copy_model(model)
    constants = {constant.name: constant for constant in model.graph.initializer}
    nodes: list[onnx.NodeProto] = []

    def insert_qdq(tensor_name: str, layer: str, max_magnitude: Array, **attributes: Any) -> str:
        """Append a Q/DQ pair for `tensor_name`, and return the name of the dequantized tensor."""
        # Each layer has its own pair, which TensorRT fuses into the layer.
        scale_name, zero_point_name, quantized_name, dequantized_name = (
            f"{layer}/{tensor_name}/{suffix}" for suffix in ("scale", "zero", "int8", "float")
        )
        scale = np.asarray(np.maximum(max_magnitude, 1e-4) / 127, np.float32)
        zero_point = np.zeros_like(scale, np.int8)
        model.graph.initializer.append(numpy_helper.from_array(scale, scale_name))
        model.graph.initializer.append(numpy_helper.from_array(zero_point, zero_point_name))
        for op_type, input_name, output_name in (
            ("QuantizeLinear", tensor_name, quantized_name),
            ("DequantizeLinear", quantized_name, dequantized_name),
        ):
            inputs = [input_name, scale_name, zero_point_name]
            nodes.append(
                helper.make_node(op_type, inputs, [output_name], output_name, **attributes)
            )
        return dequantized_name

    for node in model.graph.node:
        layer = node.output[0]
        if layer in layers:
            magnitudes = np.abs(numpy_helper.to_array(constants[node.input[1]]))
            axis = OUTPUT_CHANNEL_AXIS_BY_OP[node.op_type] % magnitudes.ndim
            channel_rows = np.moveaxis(magnitudes, axis, 0).reshape(magnitudes.shape[axis], -1)
            input_range = np.array(activation_ranges[node.input[0]])
            node.input[0] = insert_qdq(node.input[0], layer, input_range)
            node.input[1] = insert_qdq(node.input[1], layer, channel_rows.max(axis=1), axis=axis)
        nodes.append(node)
    replace_nodes(model, nodes)
    return model
