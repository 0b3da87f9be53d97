"""Static checks that TensorRT 8.6, 10 and 11 can all parse a graph and compute it correctly.

The restrictions come from `docs/operators.md` in NVIDIA's onnx-tensorrt, release 8.6 and later.
"""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.inference.backends.tensorrt_build import load_tensorrt_api
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.model import BundleModel, OptimizationProfile, ShapeRange

ONNX_OPSET_VERSION = 17
DEFAULT_ONNX_DOMAINS = ("", "ai.onnx")
LINT_BUILD_SIZE_WH = 640, 512
# TensorRT also parses loops, random operators and data-dependent shapes. They are omitted because
# they prevent the accuracy check or CUDA graph capture.
SUPPORTED_OPS = {
    "Abs", "Acos", "Acosh", "Add", "And", "ArgMax", "ArgMin", "Asin", "Asinh", "Atan", "Atanh",
    "AveragePool", "BatchNormalization", "Cast", "Ceil", "Celu", "Clip", "Concat", "Constant",
    "ConstantOfShape", "Conv", "ConvTranspose", "Cos", "Cosh", "CumSum", "DepthToSpace",
    "DequantizeLinear", "Div", "Dropout", "Einsum", "Elu", "Equal", "Erf", "Exp", "Expand",
    "EyeLike", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Gemm",
    "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "Greater", "GreaterOrEqual", "GridSample",
    "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "IsInf", "IsNaN",
    "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log", "LogSoftmax",
    "LpNormalization", "LpPool", "LRN", "MatMul", "Max", "MaxPool", "Mean",
    "MeanVarianceNormalization", "Min", "Mod", "Mul", "Neg", "Not", "OneHot", "Or", "Pad", "Pow",
    "PRelu", "QuantizeLinear", "Range", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceLogSum",
    "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum",
    "ReduceSumSquare", "Relu", "Reshape", "Resize", "Round", "ScatterElements", "ScatterND", "Selu",
    "Shape", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Size", "Slice", "Softmax", "Softplus",
    "Softsign", "SpaceToDepth", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tan", "Tanh",
    "ThresholdedRelu", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor",
}  # fmt: skip
# The indices of each operator's inputs that must be initializers.
CONSTANT_INPUT_INDICES = {
    "CumSum": [1],
    "DequantizeLinear": [1, 2],
    "InstanceNormalization": [1, 2],
    "QuantizeLinear": [1, 2],
    "ReduceSum": [1],
    "Slice": [3],
    "Squeeze": [1],
    "Unsqueeze": [1],
}
RESIZE_COORDINATE_MODES = (
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
)
SUPPORTED_ATTRIBUTE_VALUES = {
    ("Pad", "mode"): ("constant", "reflect", "edge"),
    ("Resize", "mode"): ("nearest", "linear"),
    ("Resize", "coordinate_transformation_mode"): RESIZE_COORDINATE_MODES,
    ("ScatterElements", "reduction"): ("none",),
    ("ScatterND", "reduction"): ("none",),
}
MAX_TOP_K = 3840
SINGLE_OUTPUT_OPS = {"LayerNormalization", "MaxPool", "BatchNormalization"}


def lint_bundle(bundle: Bundle) -> None:
    """Raise `InputError` if a graph of `bundle` contains a node that TensorRT does not support.

    If TensorRT-RTX is installed, each graph is also built, which needs no GPU. The builder's
    errors propagate as `DuskfuseError`.
    """
    profile: OptimizationProfile = {}
    # The graphs of a rig bundle have static shapes, so they need no optimization profile.
    if bundle.manifest.task != "rig":
        shape_range = ShapeRange(LINT_BUILD_SIZE_WH, LINT_BUILD_SIZE_WH)
        profile = BundleModel(bundle).get_optimization_profile(shape_range)
    for precision in bundle.precisions:
        graph = bundle.get_graph(precision)
        errors = list(find_lint_errors(onnx.load_from_string(graph)))
        if errors:
            raise InputError(
                f"TensorRT cannot run the {precision} graph: {'; '.join(errors[:3])}. "
                "Replace those operations in the model."
            )
        if find_spec("tensorrt_rtx"):
            tensorrt_api = load_tensorrt_api("tensorrt_rtx")
            tensorrt_api.build_engine(graph, precision, profile, gpu_identity=None)


def find_lint_errors(model: onnx.ModelProto) -> Iterator[str]:
    """Yield a message for each TensorRT restriction that the opset or a node of `model` breaks."""
    for opset in model.opset_import:
        if opset.domain in DEFAULT_ONNX_DOMAINS and opset.version > ONNX_OPSET_VERSION:
            yield f"opset {opset.version} is newer than {ONNX_OPSET_VERSION}"
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {constant.name: constant for constant in graph.initializer}
    tensors = (*graph.input, *graph.value_info, *graph.output)
    uint8_names = {
        tensor.name for tensor in tensors if tensor.type.tensor_type.elem_type == TensorProto.UINT8
    }
    ranks = {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in tensors}
    io_names = {tensor.name for tensor in (*graph.input, *graph.output)}
    for node in graph.node:
        errors = list(_find_node_errors(node, constants))
        if node.op_type == "GridSample" and any(ranks.get(name, 0) > 4 for name in node.input):
            errors.append("only 4-D inputs are supported")
        uint8_operands = uint8_names.intersection([*node.input, *node.output])
        if uint8_operands and (node.op_type != "Cast" or uint8_operands - io_names):
            errors.append("uint8 is supported only in a Cast of a graph input or output")
        for error in errors:
            yield f"node {node.name or node.output[0]} ({node.op_type}): {error}"


def _find_node_errors(node: onnx.NodeProto, constants: dict[str, TensorProto]) -> Iterator[str]:
    op_type = node.op_type
    if op_type not in SUPPORTED_OPS or node.domain not in DEFAULT_ONNX_DOMAINS:
        yield "unsupported operator"
    for index in CONSTANT_INPUT_INDICES.get(op_type, []):
        # An omitted optional input is either absent or has an empty name.
        if any(name and name not in constants for name in node.input[index : index + 1]):
            yield f"input {index} must be a constant"
    if op_type in SINGLE_OUTPUT_OPS and any(node.output[1:]):
        yield "only the first output is supported"
    top_k = constants.get(node.input[1]) if op_type == "TopK" else None
    if top_k and numpy_helper.to_array(top_k).max() > MAX_TOP_K:
        yield f"K must be at most {MAX_TOP_K}"
    for attribute in node.attribute:
        yield from _find_attribute_errors(op_type, attribute)
    # The suffix matches both QuantizeLinear and DequantizeLinear.
    if op_type.endswith("uantizeLinear"):
        scale, *zero_points = (
            numpy_helper.to_array(constants[name]) for name in node.input[1:] if name in constants
        )
        if scale.dtype != np.float32 or not (scale > 0).all():
            yield "scales must be positive FP32 values"
        if not zero_points or zero_points[0].dtype != np.int8 or zero_points[0].any():
            yield "the zero point must be an int8 0"


def _find_attribute_errors(op_type: str, attribute: onnx.AttributeProto) -> Iterator[str]:
    value = helper.get_attribute_value(attribute)
    supported_values = SUPPORTED_ATTRIBUTE_VALUES.get((op_type, attribute.name))
    if supported_values and value.decode() not in supported_values:
        yield f"{attribute.name} {value.decode()} is not one of {', '.join(supported_values)}"
    if op_type.endswith("Pool") and attribute.name == "dilations" and set(value) != {1}:
        yield "dilation is not supported"
    if (op_type, attribute.name, value) == ("TopK", "sorted", 0):
        yield "the result must be sorted"
    if attribute.name == "equation":
        terms = value.decode().partition("->")[0].replace(" ", "").split(",")
        if any("." in term or len(set(term)) < len(term) for term in terms):
            yield "an ellipsis or a diagonal is not supported"
