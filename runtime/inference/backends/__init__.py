"""The `Backend` interface that a `Runner` uses. Implementations are imported on first use."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import InputError, require_extra
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference.model import (
    Model,
    ModelInputs,
    ModelOutputs,
    ShapeRange,
    make_pair_inputs,
)

if TYPE_CHECKING:
    from duskfuse.runtime.inference.backends.cuda import CudaDevice


class BackendSpec(NamedTuple):
    """The location of a backend class, the package it requires, and the extra that installs it."""

    module_name: str
    class_name: str
    package_name: str
    extra_name: str


BACKENDS_PACKAGE = "duskfuse.runtime.inference.backends"
BACKEND_SPECS = {
    "onnxruntime": BackendSpec(
        f"{BACKENDS_PACKAGE}.cpu", "OnnxRuntimeBackend", "onnxruntime", "dev"
    ),
    "tensorrt": BackendSpec(
        f"{BACKENDS_PACKAGE}.tensorrt", "TensorRtBackend", "tensorrt", "tensorrt"
    ),
    "tensorrt-rtx": BackendSpec(
        f"{BACKENDS_PACKAGE}.tensorrt", "TensorRtRtxBackend", "tensorrt_rtx", "tensorrt-rtx"
    ),
    "torch": BackendSpec("duskfuse.training.backend", "TorchBackend", "torch", "train"),
}


class Backend:
    """Runs one model in one precision for one caller.

    A GPU backend accepts frames up to `shape_range.max`.

    Attributes:
        bytes_per_pixel: Peak host memory per input pixel during `run`.
        fuse_roi: Set by a backend that can fuse in place, in BGR or YUV, and predict coefficients
            from downscaled inputs. The signature is that of `NumbaExecutor.fuse_roi`.
    """

    bytes_per_pixel = 0
    fuse_roi: Callable[..., None] | None = None

    def __init__(
        self, model: Model, precision: Precision, thread_count: int, shape_range: ShapeRange
    ) -> None:
        raise NotImplementedError

    @classmethod
    def is_on_gpu(cls) -> bool:
        """Return True if this backend runs on the GPU."""
        return False

    @classmethod
    def open_device(cls) -> "CudaDevice":
        """Open the GPU with a new CUDA stream. A CPU backend raises `InputError`."""
        raise InputError(
            "The frames are on the GPU, but the backend runs on the CPU. "
            "Pass NumPy arrays, or run `duskfuse doctor` to check the GPU backends."
        )

    @classmethod
    def describe_device(cls) -> str:
        """Return the device's name. Raise `DuskfuseError` if the backend cannot start."""
        return "CPU"

    @classmethod
    def create_validated(
        cls,
        model: Model,
        precision: Precision,
        thread_count: int,
        shape_range: ShapeRange,
        check_accuracy: Callable[["Backend"], None],
    ) -> "Backend":
        """Create an instance that has passed `check_accuracy`, which raises on failure."""
        backend = cls(model, precision, thread_count, shape_range)
        check_accuracy(backend)
        return backend

    def run(self, inputs: ModelInputs, to_host: bool = True) -> ModelOutputs:
        """Run the model on contiguous `inputs`, and return new output tensors.

        If `to_host` is False, a GPU backend returns `GpuArray`s instead of NumPy arrays.
        """
        raise NotImplementedError

    def fuse(self, thermal: Image, visible: Image) -> Image:
        """Run a `BundleModel` on `thermal` and `visible`, and return its unbatched output."""
        _, output = self.run(make_pair_inputs(thermal, visible)).popitem()
        return output[0]


def load_backend(name: str) -> type[Backend]:
    """Import and return the backend class for `name`.

    Raises:
        InputError: `name` is not a key of `BACKEND_SPECS`.
        UnavailableError: A package that the backend requires cannot be imported.
    """
    if name not in BACKEND_SPECS:
        raise InputError(f"backend is {name!r}; expected one of auto, {', '.join(BACKEND_SPECS)}.")
    spec = BACKEND_SPECS[name]
    with require_extra(spec.extra_name, f"The {name} backend"):
        import_module(spec.package_name)
        return getattr(import_module(spec.module_name), spec.class_name)
