"""Conversion of FP32 graphs to mixed FP16 and FP32 precision.

FP16 starts at each convolution or matrix product, and propagates through the operators that are
numerically safe in FP16. Everything else stays in FP32: sums, variances, their epsilons, and the
pixel values.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.inference.onnx_files import get_graph_inputs, iter_node_inputs

FP16_SEED_OPS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
ACTIVATION_OPS = {
    "Clip",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "PRelu",
    "Relu",
    "Sigmoid",
    "Tanh",
}
FP16_PROPAGATING_OPS = ACTIVATION_OPS | {
    "Abs", "Add", "AveragePool", "Concat", "DepthToSpace", "Erf", "Expand", "Flatten", "Gather",
    "Identity", "Max", "MaxPool", "Min", "Mul", "Neg", "Pad", "Reshape", "Resize", "Slice",
    "Softmax", "SpaceToDepth", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze",
}  # fmt: skip
# The FP16 maximum, with headroom for frames that cause larger activations than the references do.
MAX_FP16_MAGNITUDE = 65504 / 16
MIN_FP16_NORMAL = 6.1e-5

# The maximum absolute value of each float tensor, by name.
PeakMagnitudes = dict[str, float]


def load_constants(model: onnx.ModelProto) -> dict[str, Array]:
    """Return the initializers of `model`, by name."""
    return {constant.name: numpy_helper.to_array(constant) for constant in model.graph.initializer}


def convert_to_fp16(model: onnx.ModelProto, peaks: PeakMagnitudes) -> onnx.ModelProto:
    """Return a mixed-precision copy of `model`, given the `peaks` of its FP32 tensors.

    INT8 layers are unchanged, as are their activation functions, which TensorRT fuses into them.
    The graph's inputs and outputs keep their types.
    """
    graph_inputs = get_graph_inputs(model)
    model = onnx.load_from_string(model.SerializeToString())
    constants = load_constants(model)
    # Casts are inserted only for the inputs of nodes, so these tensors must remain FP32.
    pinned_names = {tensor.name for tensor in model.graph.output} | {
        name for node in model.graph.node for name in set(iter_node_inputs(node)) - set(node.input)
    }
    dequantized_names = {
        node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"
    }
    int8_output_names: set[str] = set()
    fp16_names: set[str] = set()
    cast_names: set[str] = set()
    nodes: list[onnx.NodeProto] = []

    def cast_tensor(name: str, to_fp16: bool) -> str:
        """Return the name of the tensor in FP16 or FP32, adding a cast on first use if needed."""
        if (name in fp16_names) == to_fp16:
            return name
        cast_name = f"{name}/{'fp16' if to_fp16 else 'fp32'}"
        if cast_name in cast_names:
            return cast_name
        if name in constants:
            value = constants[name].astype(np.float16)
            model.graph.initializer.append(numpy_helper.from_array(value, cast_name))
        else:
            element_type = TensorProto.FLOAT16 if to_fp16 else TensorProto.FLOAT
            nodes.append(helper.make_node("Cast", [name], [cast_name], cast_name, to=element_type))
        cast_names.add(cast_name)
        return cast_name

    for node in model.graph.node:
        # The scales of Resize must remain FP32.
        data_inputs = node.input[:1] if node.op_type == "Resize" else node.input
        float_inputs = [name for name in data_inputs if name in peaks]
        variable_inputs = [name for name in float_inputs if name not in constants]

        is_fused_activation = node.op_type in ACTIVATION_OPS and node.input[0] in int8_output_names
        is_int8 = is_fused_activation or bool(dequantized_names.intersection(node.input))
        if is_int8:
            int8_output_names.update(node.output)

        is_square = node.op_type == "Mul" and node.input[0] == node.input[1]
        has_reduced_precision_inputs = all(
            name in fp16_names or name in int8_output_names for name in variable_inputs
        )
        can_propagate = (
            node.op_type in FP16_PROPAGATING_OPS and not is_square and has_reduced_precision_inputs
        )
        use_fp16 = (
            bool(variable_inputs)
            and not is_int8
            and pinned_names.isdisjoint(node.output)
            and (node.op_type in FP16_SEED_OPS or can_propagate)
            and all(
                peaks.get(name, 0) < MAX_FP16_MAGNITUDE for name in (*float_inputs, *node.output)
            )
            and not any(0 < peaks[name] < MIN_FP16_NORMAL for name in float_inputs)
        )
        for index, name in enumerate(data_inputs):
            if name in peaks:
                node.input[index] = cast_tensor(name, use_fp16)
        if use_fp16:
            fp16_names.update(node.output)
        nodes.append(node)
    graph = model.graph
    used_names = {name for node in nodes for name in iter_node_inputs(node)}
    weights = [weight for weight in graph.initializer if weight.name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph_inputs, graph.output, weights))
    return onnx.shape_inference.infer_shapes(model)
