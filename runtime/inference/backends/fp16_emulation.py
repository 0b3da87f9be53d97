"""FP16 emulation on the CPU, where ONNX Runtime computes most of an FP16 graph in FP32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ONNX_FLOAT16 = TensorProto.FLOAT16
ONNX_FLOAT32 = TensorProto.FLOAT


def insert_fp16_rounding(graph: bytes) -> bytes:
    """Convert the serialized `graph` to FP32, and round each tensor that was FP16 to FP16.

    The rounding is a pair of Cast nodes, so it also reproduces FP16 overflow.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    fp16_tensor_names = set()
    for tensor in model.graph.value_info:
        if tensor.type.tensor_type.elem_type == ONNX_FLOAT16:
            fp16_tensor_names.add(tensor.name)
            tensor.type.tensor_type.elem_type = ONNX_FLOAT32
    for initializer in model.graph.initializer:
        if initializer.data_type == ONNX_FLOAT16:
            values = numpy_helper.to_array(initializer).astype(np.float32)
            initializer.CopyFrom(numpy_helper.from_array(values, initializer.name))
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in fp16_tensor_names:
                if node.op_type == "Cast":
                    target_type = next(
                        attribute for attribute in node.attribute if attribute.name == "to"
                    )
                    target_type.i = ONNX_FLOAT32
                exact_name = f"{name}/exact"
                rounded_name = f"{name}/rounded"
                node.output[index] = exact_name
                nodes += [
                    helper.make_node("Cast", [exact_name], [rounded_name], to=ONNX_FLOAT16),
                    helper.make_node("Cast", [rounded_name], [name], to=ONNX_FLOAT32),
                ]
    rounded_graph = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(rounded_graph.node)
    return model.SerializeToString()
