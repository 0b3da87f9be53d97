"""The implementation of `duskfuse doctor`: hardware, packages, and each backend's availability."""

import platform
from collections.abc import Iterator
from importlib import import_module

from duskfuse.runtime.cameras.sources import gstreamer
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.constants import DEFAULT_MODEL
from duskfuse.runtime.core.errors import DuskfuseError
from duskfuse.runtime.inference import backends
from duskfuse.runtime.inference.backends.selection import (
    TENSORRT_BACKEND_NAMES,
    iter_backend_candidates,
)
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.model import BundleModel

REQUIRED_PACKAGES = ("numpy", "cv2", "av", "numba", "onnxruntime")


def collect_diagnostics() -> Iterator[tuple[str, str]]:
    """Yield the report's (label, description) rows. A description of a problem includes the fix."""
    yield "System", _describe_system()
    available_memory_gb = platform_info.get_available_memory() / 1e9
    yield "CPU", f"{platform_info.get_cpu_count()} cores, {available_memory_gb:.1f} GB free"
    yield "Packages", ", ".join(map(_describe_package, REQUIRED_PACKAGES))
    yield "GPU", _describe_gpu()
    for backend_name in backends.BACKEND_SPECS:
        yield backend_name, _describe_backend(backend_name)
    yield "GStreamer", "yes" if gstreamer.has_gstreamer() else f"no. {gstreamer.SYSTEM_OPENCV_HINT}"
    default_model = BundleModel(Bundle.open(DEFAULT_MODEL))
    candidate = next(iter_backend_candidates(default_model, "auto", "auto"))
    description = f"{candidate.backend_name} in {candidate.precision}: {candidate.reason}"
    yield "auto tries first", description
    yield "Engine cache", str(platform_info.get_cache_directory())


def _describe_system() -> str:
    jetson_suffix = ", Jetson" if platform_info.is_jetson() else ""
    python_version = platform.python_version()
    return f"{platform.system()} {platform.machine()}{jetson_suffix}, Python {python_version}"


def _describe_package(package_name: str) -> str:
    try:
        return f"{package_name} {import_module(package_name).__version__}"
    except ImportError:
        return f"{package_name} is missing (reinstall duskfuse)"


def _describe_gpu() -> str:
    if gpu_name := platform_info.get_gpu_name():
        return gpu_name
    if platform_info.has_gpu_without_driver():
        return f"installed, but not detected by CUDA. {platform_info.get_gpu_hint()}"
    return "none"


def _describe_backend(backend_name: str) -> str:
    if backend_name in TENSORRT_BACKEND_NAMES and not platform_info.get_gpu_name():
        return "will not run: it needs an NVIDIA GPU"
    try:
        device = backends.load_backend(backend_name).describe_device()
    except DuskfuseError as error:
        return f"will not run. {error}"
    package = import_module(backends.BACKEND_SPECS[backend_name].package_name)
    return f"{package.__version__}, runs on the {device}"
