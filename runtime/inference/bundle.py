"""Bundles: directories that hold a model's ONNX graphs, weights and reference frames.

No file in a bundle uses pickle.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import safetensors.numpy
from pydantic import BaseModel, StringConstraints

from duskfuse.runtime.core.config import validate_config
from duskfuse.runtime.core.constants import BUILTIN_PREFIX, PRECISIONS, Precision
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.files import check_output_path, resolve_builtin_name, stage_directory
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference import compositing, disparity_encoding

BUNDLE_FORMAT_VERSION = 1
BUILTIN_BUNDLES_DIRECTORY = Path(__file__).parents[1] / "bundles"
MANIFEST_FILENAME = "manifest.json"
WEIGHTS_FILENAME = "weights.safetensors"
REFERENCES_FILENAME = "references.safetensors"
REFERENCE_TENSOR_KEYS = "ir", "bgr", "fused"

# Bundles with the task "rig" are for other runtimes (C++ and Triton).
ModelTask = Literal["fusion", "parallax", "rig"]


class TaskOutputSpec(NamedTuple):
    """The uint8 output tensor of a task's graph. Every task has the inputs `ir` and `bgr`.

    Attributes:
        name: Name of the output tensor.
        channels: Number of output channels.
        cell_size_px: Width and height of the input region that one output element represents.
    """

    name: str
    channels: int
    cell_size_px: int

    def compute_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the (rows, columns, channels) of the output for a `height` x `width` input."""
        row_count, column_count = (
            (dimension + self.cell_size_px - 1) // self.cell_size_px
            for dimension in (height, width)
        )
        return row_count, column_count, self.channels


OUTPUT_SPECS_BY_TASK: dict[ModelTask, TaskOutputSpec] = {
    "fusion": TaskOutputSpec("fused", 3, 1),
    "parallax": TaskOutputSpec("shift", 1, disparity_encoding.DISPARITY_CELL_SIZE_PX),
}


class ArchitectureSpec(BaseModel):
    """The built-in architecture, revision and constructor `options` that the weights require."""

    name: str
    revision: int
    options: dict[str, Any] = {}


class SubgraphBoundary(BaseModel):
    """The part of a graph that ONNX Runtime runs when Numba kernels replace the remainder.

    Attributes:
        kernels: Version of the kernels that implement the operators outside the subgraph.
        start: Name of the subgraph's input tensor.
        end: Name of the subgraph's output tensor.
    """

    kernels: int
    start: str
    end: str


class RigFrameSpec(BaseModel):
    """The input and output frame formats of a bundle that has a rig built in."""

    ir_size_wh: tuple[int, int]
    rgb_size_wh: tuple[int, int]
    fused_size_wh: tuple[int, int]
    raw: bool
    nv12: str | None


class BundleManifest(BaseModel):
    """The schema of `manifest.json`."""

    format: int = BUNDLE_FORMAT_VERSION
    name: str
    task: ModelTask = "fusion"
    architecture: ArchitectureSpec | None = None
    cut: SubgraphBoundary | None = None
    frames: RigFrameSpec | None = None
    # Host memory per input pixel that the full FP32 graph needs.
    bytes_per_pixel: int = 0
    # Keys must be plain file names, so that a manifest cannot refer outside its directory.
    sha256: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")], str] = {}

    @property
    def has_supported_kernels(self) -> bool:
        """Whether this version has the kernels that `cut` names. If not, the whole graph runs."""
        return bool(self.cut and self.cut.kernels == compositing.KERNEL_VERSION)


class ReferenceSample(NamedTuple):
    """An input pair and the original model's output for that pair."""

    name: str
    thermal: Image
    visible: Image
    fused: Image


@dataclass(frozen=True)
class Bundle:
    """A bundle held in memory, so that its files cannot change between verification and use.

    Attributes:
        manifest: The parsed `manifest.json`.
        files: The contents of the other files, by file name.
    """

    manifest: BundleManifest
    files: dict[str, bytes]

    @staticmethod
    def resolve_model_name(model: str, base_directory: Path) -> str:
        """Resolve `model`, as written in a config file in `base_directory`.

        Return a prefixed built-in name or an absolute path, or `model` unchanged if it is neither
        a built-in bundle nor an existing path.
        """
        builtin_name = resolve_builtin_name(
            model, _find_builtin_bundles(), MANIFEST_FILENAME, base_directory
        )
        if builtin_name:
            return f"{BUILTIN_PREFIX}{builtin_name}"
        path = base_directory / Path(model).expanduser()
        return str(path.absolute()) if path.exists() else model

    @classmethod
    def open(cls, model: "str | Path | Bundle") -> "Bundle":
        """Load a bundle and verify its checksums.

        Args:
            model: A built-in bundle's name, a bundle directory, or a `Bundle` to return as is.

        Raises:
            InputError: The bundle is missing or damaged, or its format is newer than this release.
        """
        if isinstance(model, Bundle):
            return model
        builtin_bundles = _find_builtin_bundles()
        builtin_name = resolve_builtin_name(model, builtin_bundles, MANIFEST_FILENAME)
        directory = builtin_bundles[builtin_name] if builtin_name else Path(model).expanduser()
        if not (directory / MANIFEST_FILENAME).is_file():
            raise InputError(
                f"{model} is not a model. Specify a built-in model "
                f"({', '.join(sorted(builtin_bundles))}) or a directory from `duskfuse export`."
            )
        try:
            manifest_json = json.loads((directory / MANIFEST_FILENAME).read_bytes())
            if manifest_json["format"] > BUNDLE_FORMAT_VERSION:
                raise InputError(
                    f"{directory} has bundle format {manifest_json['format']}; this release "
                    f"supports up to {BUNDLE_FORMAT_VERSION}. Upgrade duskfuse."
                )
            manifest = validate_config(
                BundleManifest, manifest_json, f"The bundle {directory} is damaged"
            )
            files = {name: (directory / name).read_bytes() for name in manifest.sha256}
            for name in {"fp32.onnx", REFERENCES_FILENAME, *files}:
                if name not in files or _compute_sha256(files[name]) != manifest.sha256[name]:
                    raise ValueError(f"{name} does not match its checksum")
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{getattr(error, 'filename', None) or ''} {summarize_error(error)}".strip()
            raise InputError(
                f"The bundle {directory} is damaged ({cause}). Copy or export it again."
            ) from None
        return cls(manifest, files)

    def save(self, output_directory: Path, overwrite: bool = False) -> None:
        """Write the bundle to `output_directory`, with new checksums in its manifest.

        Raises:
            InputError: `output_directory` is in use and `overwrite` is False, or it contains
                something other than a bundle.
        """
        check_output_path(output_directory, overwrite)
        checksums = {name: _compute_sha256(data) for name, data in sorted(self.files.items())}
        manifest = self.manifest.model_copy(update={"sha256": checksums})
        with stage_directory(output_directory, MANIFEST_FILENAME) as staging_directory:
            for name, data in self.files.items():
                (staging_directory / name).write_bytes(data)
            (staging_directory / MANIFEST_FILENAME).write_text(
                manifest.model_dump_json(indent=2) + "\n", "utf-8"
            )
        # Remove stale graphs of the bundle that was overwritten.
        for precision in set(PRECISIONS) - set(self.precisions):
            (output_directory / f"{precision}.onnx").unlink(missing_ok=True)

    @property
    def output_spec(self) -> TaskOutputSpec:
        """The output tensor of a fusion or parallax bundle."""
        return OUTPUT_SPECS_BY_TASK[self.manifest.task]

    def require_task(self, task: ModelTask) -> "Bundle":
        """Return this bundle. Raise `InputError` if it is a rig bundle or is not for `task`."""
        if self.manifest.task == "rig":
            raise InputError(
                f"The model {self.manifest.name} has a rig built in, for C++ or Triton only. "
                "Otherwise, pass a model exported without a rig, and pass the rig as --rig."
            )
        if self.manifest.task != task:
            raise InputError(
                f"The model {self.manifest.name} is for {self.manifest.task}, not {task}. "
                "Pass a fusion model as --model, and a parallax model as the rig's parallax_model."
            )
        return self

    @property
    def precisions(self) -> list[Precision]:
        """The precisions for which the bundle has a graph."""
        return [precision for precision in PRECISIONS if f"{precision}.onnx" in self.files]

    def get_graph(self, precision: Precision) -> bytes:
        """Return the serialized ONNX graph for `precision`, or raise `InputError` if absent."""
        if precision not in self.precisions:
            command = "calibrate" if precision == "int8" else "export"
            raise InputError(
                f"The model {self.manifest.name} has no {precision} graph. "
                f"Create it with `duskfuse {command}`, or use {' or '.join(self.precisions)}."
            )
        return self.files[f"{precision}.onnx"]

    def with_graph(self, precision: Precision, graph: bytes) -> "Bundle":
        """Return a copy of the bundle in which `graph` is the graph for `precision`."""
        return Bundle(self.manifest, self.files | {f"{precision}.onnx": graph})

    def load_references(self) -> list[ReferenceSample]:
        """Deserialize the reference samples, sorted by name."""
        arrays = safetensors.numpy.load(self.files[REFERENCES_FILENAME])
        names = sorted({key.rpartition("/")[0] for key in arrays})
        return [
            ReferenceSample(name, *(arrays[f"{name}/{key}"] for key in REFERENCE_TENSOR_KEYS))
            for name in names
        ]


def serialize_references(references: list[ReferenceSample]) -> bytes:
    """Return the contents of `references.safetensors` for `references`."""
    arrays = {
        f"{reference.name}/{key}": image
        for reference in references
        for key, image in zip(REFERENCE_TENSOR_KEYS, reference[1:], strict=True)
    }
    return safetensors.numpy.save(arrays)


def _find_builtin_bundles() -> dict[str, Path]:
    return {
        path.parent.name: path.parent
        for path in BUILTIN_BUNDLES_DIRECTORY.glob(f"*/{MANIFEST_FILENAME}")
    }


def _compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
