"""Utilities that edit ONNX graphs and read their intermediate tensors."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.inference.backends.cpu import open_session


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a deep copy of `model`."""
    return onnx.load_from_string(model.SerializeToString())


def iter_activations(
    model: onnx.ModelProto, tensor_names: Sequence[str], pairs: Iterable[tuple[Image, Image]]
) -> Iterator[dict[str, Array]]:
    """Run `model` on each (thermal, visible) of `pairs`, and yield the values of `tensor_names`."""
    instrumented_model = copy_model(model)
    instrumented_model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in tensor_names if name != "fused"
    )
    session = open_session(instrumented_model.SerializeToString(), get_cpu_count())
    for thermal, visible in pairs:
        feed = {"ir": thermal[None, ..., None], "bgr": visible[None]}
        values = session.run(list(tensor_names), feed)
        yield dict(zip(tensor_names, values, strict=True))


def replace_nodes(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    """Set the nodes of `model` to `nodes`, drop unused initializers and rerun shape inference."""
    graph = model.graph
    used_names = {name for node in nodes for name in node.input}
    constants = [constant for constant in graph.initializer if constant.name in used_names]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
    model.CopyFrom(onnx.shape_inference.infer_shapes(model))
