"""Loading and inspection of user-supplied ONNX files."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from duskfuse.runtime.core.errors import InputError, summarize_error


def read_onnx(path: Path) -> onnx.ModelProto:
    """Load and check the model at `path`. Raise `InputError` if it is unreadable or invalid."""
    try:
        model = onnx.load(path, format="protobuf")
        _sort_nodes(model.graph)
        onnx.checker.check_model(model)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {summarize_error(error)}. Check the path.") from None
    except (DecodeError, CycleError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} is not valid ONNX: {summarize_error(error)}. Export it again."
        ) from None
    return model


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes topologically. Ultralytics' FP16 export appends its casts at the end."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    dependencies = {
        index: [producers[name] for name in iter_node_inputs(node) if name in producers]
        for index, node in enumerate(graph.node)
    }
    if any(max(indices, default=-1) >= index for index, indices in dependencies.items()):
        order = TopologicalSorter(dependencies).static_order()
        sorted_graph = onnx.GraphProto(node=[graph.node[index] for index in order])
        del graph.node[:]
        graph.node.extend(sorted_graph.node)


def get_graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `model` without the initializers, which old exporters also list."""
    initializer_names = {initializer.name for initializer in model.graph.initializer}
    return [tensor for tensor in model.graph.input if tensor.name not in initializer_names]


def iter_node_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that `node` or its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from iter_node_inputs(inner_node)
