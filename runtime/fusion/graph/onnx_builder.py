"""The implementation of `GraphOperators` that records an ONNX graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.compose
from onnx import TensorProto, helper, numpy_helper

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Array
from duskfuse.runtime.inference.backends.cpu import INVALID_CUT_MESSAGE
from duskfuse.runtime.inference.bundle import SubgraphBoundary

SLICE_END = 2**31 - 1  # the stop index of a slice that extends to the end of its axis
MODEL_PREFIX = "model/"


@dataclass(frozen=True)
class SymbolicTensor:
    """The tensor `name` in the graph of `builder`. Arithmetic and slicing add nodes."""

    builder: "OnnxGraphBuilder"
    name: str
    is_integer: bool = False

    def _add_binary_node(self, operator: str, other: "SymbolicTensor | float") -> "SymbolicTensor":
        if not isinstance(other, SymbolicTensor):
            dtype = np.int32 if self.is_integer else np.float32
            other = self.builder.add_constant(np.array(other, dtype))
        return self.builder.add_node(operator, self, other)

    def __add__(self, other: "SymbolicTensor | float") -> "SymbolicTensor":
        return self._add_binary_node("Add", other)

    def __sub__(self, other: "SymbolicTensor | float") -> "SymbolicTensor":
        return self._add_binary_node("Sub", other)

    def __mul__(self, other: "SymbolicTensor | float") -> "SymbolicTensor":
        return self._add_binary_node("Mul", other)

    def __rsub__(self, other: float) -> "SymbolicTensor":
        return self.builder.add_constant(np.array(other, np.float32)) - self

    def clip(self, low: float, high: float) -> "SymbolicTensor":
        """Return the tensor limited to the range from `low` to `high`."""
        return self.builder.add_node(
            "Clip", self, *(np.array(bound, np.float32) for bound in (low, high))
        )

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> "SymbolicTensor":
        slice_arguments = [
            (axis_slice.start or 0, axis_slice.stop or SLICE_END, axis, axis_slice.step or 1)
            for axis, axis_slice in enumerate(slices if isinstance(slices, tuple) else [slices])
            if axis_slice != slice(None)
        ]
        return self.builder.add_node("Slice", self, *np.array(slice_arguments, np.int64).T)


class OnnxGraphBuilder:
    """Records each operator as an ONNX node.

    Args:
        model_graph: The serialized fusion model that `run_model` inlines.
        boundary: That model's network boundary, which `predict_coefficients` requires.
    """

    def __init__(self, model_graph: bytes, boundary: SubgraphBoundary | None) -> None:
        self._model = onnx.load_from_string(model_graph)
        self._boundary = boundary
        self._graph = onnx.GraphProto()

    def add_input(
        self, name: str, dtype: np.dtype[Any], shape: Sequence[int | str]
    ) -> SymbolicTensor:
        """Add the input `name`, cast to float if `dtype` is uint8. Named dimensions are dynamic."""
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        tensor = SymbolicTensor(self, name, dtype == np.int32)
        return self.add_node("Cast", tensor, to=TensorProto.FLOAT) if dtype == np.uint8 else tensor

    def add_constant(self, value: Array) -> SymbolicTensor:
        """Add `value` as an initializer, converted to float if it is uint8."""
        name = f"rig/constant_{len(self._graph.initializer)}"
        value = value.astype(np.float32) if value.dtype == np.uint8 else value
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return SymbolicTensor(self, name, value.dtype == np.int32)

    def add_node(
        self,
        operator: str,
        first_input: SymbolicTensor,
        *other_inputs: SymbolicTensor | Array,
        **attributes: Any,
    ) -> SymbolicTensor:
        """Add an `operator` node and return its output. Arrays in `other_inputs` are constants."""
        name = f"rig/{operator}_{len(self._graph.node)}"
        input_names = [first_input.name]
        for value in other_inputs:
            tensor = value if isinstance(value, SymbolicTensor) else self.add_constant(value)
            input_names.append(tensor.name)
        self._graph.node.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return SymbolicTensor(self, name, first_input.is_integer)

    def serialize_model(self, fused: SymbolicTensor, shape: Sequence[int | str]) -> bytes:
        """Return a model that outputs `fused` as uint8 of `shape`, without any unused nodes."""
        cast = helper.make_node("Cast", [fused.name], ["fused"], to=TensorProto.UINT8)
        used_names = {"fused"}
        nodes = []
        for node in reversed([*self._graph.node, cast]):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                nodes.append(node)
        output = helper.make_tensor_value_info("fused", TensorProto.UINT8, shape)
        constants = [tensor for tensor in self._graph.initializer if tensor.name in used_names]
        graph = helper.make_graph(nodes[::-1], "rig", self._graph.input, [output], constants)
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        return helper.make_model(graph, **versions).SerializeToString()

    def floor(self, tensor: SymbolicTensor) -> SymbolicTensor:
        return self.add_node("Floor", tensor)

    def cast_to_int(self, tensor: SymbolicTensor) -> SymbolicTensor:
        cast = self.add_node("Cast", tensor, to=TensorProto.INT32)
        return SymbolicTensor(self, cast.name, is_integer=True)

    def concat(self, tensors: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
        return self.add_node("Concat", *tensors, axis=axis)

    def permute(self, tensor: SymbolicTensor, *axes: int) -> SymbolicTensor:
        return self.add_node("Transpose", tensor, perm=axes)

    def reshape(self, tensor: SymbolicTensor, *shape: int) -> SymbolicTensor:
        return self.add_node("Reshape", tensor, np.array(shape, np.int64))

    def take(self, tensor: SymbolicTensor, indices: SymbolicTensor, axis: int) -> SymbolicTensor:
        return self.add_node("Gather", tensor, indices, axis=axis)

    def upsample_2x(self, tensor: SymbolicTensor) -> SymbolicTensor:
        return self._resize(
            tensor, 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )

    def upsample_bilinear(self, tensor: SymbolicTensor, factor: int) -> SymbolicTensor:
        return self._resize(tensor, factor, mode="linear")

    def interpolate_nodes(self, tensor: SymbolicTensor, step: int) -> SymbolicTensor:
        return self._resize(
            tensor, step, mode="linear", coordinate_transformation_mode="asymmetric"
        )

    def _resize(self, tensor: SymbolicTensor, factor: int, **attributes: str) -> SymbolicTensor:
        omitted_roi = SymbolicTensor(self, "")
        scales = np.array([1, 1, factor, factor], np.float32)
        return self.add_node("Resize", tensor, omitted_roi, scales, **attributes)

    def average_pool(self, tensor: SymbolicTensor, kernel_size: int) -> SymbolicTensor:
        kernel_shape = kernel_size, kernel_size
        return self.add_node("AveragePool", tensor, kernel_shape=kernel_shape, strides=kernel_shape)

    def grid_sample(self, tensor: SymbolicTensor, grid: SymbolicTensor) -> SymbolicTensor:
        return self.add_node("GridSample", tensor, grid, padding_mode="border")

    def run_model(self, thermal: SymbolicTensor, bgr: SymbolicTensor) -> SymbolicTensor:
        model_graph = self._copy_model(thermal, bgr)
        _remove_uint8_conversion(model_graph)
        self._graph.node.extend(model_graph.node)
        return self.permute(SymbolicTensor(self, f"{MODEL_PREFIX}fused"), 0, 3, 1, 2)

    def predict_coefficients(self, thermal: SymbolicTensor, luma: SymbolicTensor) -> SymbolicTensor:
        assert self._boundary
        # `serialize_model` removes the nodes after the coefficients.
        nodes = self._copy_model(thermal, self.concat([luma] * 3, 1)).node
        name = MODEL_PREFIX + self._boundary.end
        if not any(name in node.output for node in nodes):
            raise InputError(INVALID_CUT_MESSAGE)
        self._graph.node.extend(nodes)
        return SymbolicTensor(self, name)

    def _copy_model(self, *pair: SymbolicTensor) -> onnx.GraphProto:
        """Return a copy of the model that reads the float `pair`. The caller adds its nodes."""
        copy = onnx.compose.add_prefix_graph(self._model.graph, MODEL_PREFIX)
        self._graph.initializer.extend(copy.initializer)
        for name, frame in zip(("ir", "bgr"), pair, strict=True):
            source = self.permute(frame, 0, 2, 3, 1).name
            self._graph.node.append(helper.make_node("Identity", [source], [MODEL_PREFIX + name]))
        return copy


def _remove_uint8_conversion(graph: onnx.GraphProto) -> None:
    """Replace the Round, Clip and Cast nodes at the output of `graph` with Identity nodes."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers[graph.output[0].name]
    while (operator := node.op_type) in ("Cast", "Transpose", "Clip", "Round"):
        if operator != "Transpose":
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
        if operator == "Round":
            return
        node = producers[node.input[0]]
