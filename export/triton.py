"""Export of a bundle to an NVIDIA Triton model repository."""

import re
from collections.abc import Iterable
from pathlib import Path

import onnx

from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.files import check_output_path, write_atomic
from duskfuse.runtime.inference.bundle import Bundle

TRITON_CONFIG_TEMPLATE = """name: "{name}"
backend: "onnxruntime"
max_batch_size: 0
input [{inputs}
]
output [{outputs}
]
instance_group [{{ count: 2 }}]
"""


def write_triton_repository(
    bundle: Bundle, precision: Precision, repository: Path, overwrite: bool
) -> Path:
    """Add the `precision` graph of `bundle` to `repository`, and return the model's directory.

    Raises:
        InputError: `bundle` has no such graph, or the model's directory is in use and `overwrite`
            is False.
    """
    serialized_graph = bundle.get_graph(precision)
    model_name = re.sub(r"[^A-Za-z0-9_-]", "_", bundle.manifest.name)
    model_directory = repository / model_name
    check_output_path(model_directory, overwrite)
    (model_directory / "1").mkdir(parents=True, exist_ok=True)
    write_atomic(model_directory / "1/model.onnx", serialized_graph)
    graph = onnx.load_from_string(serialized_graph).graph
    config = TRITON_CONFIG_TEMPLATE.format(
        name=model_name,
        inputs=_format_tensor_specs(graph.input),
        outputs=_format_tensor_specs(graph.output),
    )
    write_atomic(model_directory / "config.pbtxt", config.encode())
    return model_directory


def _format_tensor_specs(tensors: Iterable[onnx.ValueInfoProto]) -> str:
    specs = []
    for tensor in tensors:
        # Triton denotes a dynamic dimension by -1.
        shape = [dimension.dim_value or -1 for dimension in tensor.type.tensor_type.shape.dim]
        specs.append(f'\n  {{ name: "{tensor.name}" data_type: TYPE_UINT8 dims: {shape} }}')
    return ",".join(specs)
