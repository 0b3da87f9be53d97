"""The order in which `auto` tries backends and precisions.

Nothing is benchmarked: a `Runner` uses the first candidate that passes the accuracy check.
"""

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple, cast

from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.constants import PRECISIONS, Precision
from duskfuse.runtime.core.errors import DuskfuseError, InputError, UnavailableError
from duskfuse.runtime.inference import backends
from duskfuse.runtime.inference.backends import Backend
from duskfuse.runtime.inference.model import Model

log = logging.getLogger(__name__)

TENSORRT_BACKEND_NAMES = "tensorrt", "tensorrt-rtx"
UNUSABLE_GPU_REASON = "no backend is usable on the"


class BackendCandidate(NamedTuple):
    """A backend and precision to try, with the `reason` to log if they are selected."""

    backend_name: str
    precision: Precision
    backend_class: type[Backend]
    reason: str

    @property
    def gpu_fault(self) -> str | None:
        """The reason, if the candidate is the last resort on a machine with a GPU."""
        return self.reason if self.reason.startswith(UNUSABLE_GPU_REASON) else None


def iter_backend_candidates(
    model: Model, backend: str, precision: str
) -> Iterator[BackendCandidate]:
    """Yield the candidates for running `model`, in order of preference.

    A `backend` or `precision` other than "auto" is the same in every candidate.

    Raises:
        InputError: `backend` or `precision` is unknown, or `model` has no graph for `precision`.
        UnavailableError: The named `backend` is not installed.
    """
    if precision not in ("auto", *PRECISIONS):
        raise InputError(
            f"precision is {precision!r}; expected one of auto, {', '.join(PRECISIONS)}."
        )
    requested_precision = None if precision == "auto" else cast(Precision, precision)
    if requested_precision and requested_precision not in model.precisions:
        model.get_graph(requested_precision)  # Its error explains how to create the graph.
    for name, backend_class, reason in _iter_backend_classes(backend):
        default_precisions: tuple[Precision, ...] = (
            ("fp16", "fp32") if backend_class.is_on_gpu() else ("fp32",)
        )
        precisions = (requested_precision,) if requested_precision else default_precisions
        for candidate_precision in precisions:
            if candidate_precision in model.precisions:
                yield BackendCandidate(name, candidate_precision, backend_class, reason)


def _iter_backend_classes(backend: str) -> Iterator[tuple[str, type[Backend], str]]:
    """Yield (name, class, reason) for `backend`, or for each importable backend if "auto"."""
    if backend != "auto":
        yield backend, backends.load_backend(backend), "as requested"
        return
    if gpu_name := platform_info.get_gpu_name():
        installed_names = [
            name
            for name in TENSORRT_BACKEND_NAMES
            if find_spec(backends.BACKEND_SPECS[name].package_name)
        ]
        # If no TensorRT package is installed, try one anyway, to log how to install it.
        for name in (*(installed_names or TENSORRT_BACKEND_NAMES[:1]), "torch"):
            try:
                backend_class = backends.load_backend(name)
                if not backend_class.is_on_gpu():
                    raise UnavailableError("PyTorch is a CPU-only build. Install a CUDA build.")
                yield name, backend_class, f"the fastest usable backend on the {gpu_name}"
            except DuskfuseError as error:
                log.warning("Cannot use the %s with %s: %s", gpu_name, name, error)
    elif platform_info.has_gpu_without_driver():
        gpu_name = "NVIDIA GPU, which has no working driver"
        log.warning(
            "An NVIDIA GPU is installed, but CUDA does not detect it. %s",
            platform_info.get_gpu_hint(),
        )
    reason = f"{UNUSABLE_GPU_REASON} {gpu_name}" if gpu_name else "there is no NVIDIA GPU"
    yield "onnxruntime", backends.load_backend("onnxruntime"), reason
