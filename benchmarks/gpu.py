"""Accuracy of one GPU case against the CPU, and its time against host-device copies alone.

Usage: `python -m benchmarks.gpu CASE BACKEND PRECISION`. `scripts/gpu-report` runs each case in a
separate process. Without a GPU, the PyTorch backend runs the same steps in host memory as a smoke
test, and the times are meaningless.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np

from benchmarks.common import time_interleaved
from duskfuse import Fuser, Pipeline, UnavailableError
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.constants import BackendOption, PrecisionOption
from duskfuse.runtime.core.image_ops import Array, Size
from duskfuse.runtime.core.platform_info import get_gpu_name
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.evaluation.bench import make_sample_pair
from duskfuse.runtime.inference import backends
from duskfuse.runtime.inference.accuracy_check import DEFAULT_ERROR_LIMIT, ErrorMetrics
from duskfuse.runtime.inference.bundle import WEIGHTS_FILENAME, ArchitectureSpec, Bundle
from duskfuse.runtime.inference.model import BundleModel, ShapeRange

FULL_HD_SIZE = 1920, 1080
THERMAL_SIZE = 384, 288
VISIBLE_FROM_THERMAL = np.array([[3.4, 0, 301], [0, 3.4, 51], [0, 0, 1]])
BATCH_SECONDS = 0.05

Measurements = dict[str, Any]
MeasureFunction = Callable[[BackendOption, PrecisionOption], Measurements]


def make_copy_call(device: Any, inputs: list[Array], output: Array) -> Callable[[], None]:
    """Return a function that only uploads and downloads pinned buffers on `device`.

    The uploads have the sizes of `inputs`, and the download has the size of `output`.
    """

    def allocate_buffers(array: Array) -> tuple[Any, Array]:
        size_bytes = array.nbytes
        return device.allocate_device_memory(size_bytes), device.allocate_pinned_memory(size_bytes)

    with device.make_current():
        input_buffers = [allocate_buffers(array) for array in inputs]
        device_output, host_output = allocate_buffers(output)

    def copy_buffers() -> None:
        with device.make_current():
            for device_input, host_input in input_buffers:
                device.upload(device_input.address, host_input)
            device.download(host_output, device_output.address)
            device.synchronize()

    return copy_buffers


def check_accuracy(actual: Array, expected: Array) -> str:
    """Return the error of `actual` against `expected` as text, or exit if it exceeds the limit."""
    error = ErrorMetrics.from_images(actual, expected)
    if not error.is_within(DEFAULT_ERROR_LIMIT):
        raise SystemExit(f"FAILED: the output error is {error}; the limit is {DEFAULT_ERROR_LIMIT}")
    return str(error)


def measure_fuser(
    model_name: str, size: Size, backend: BackendOption, precision: PrecisionOption
) -> Measurements:
    """Check `Fuser.fuse` against the CPU at several sizes, then time it at `size`."""
    gpu_fuser = Fuser(model_name, backend, precision)
    cpu_fuser = Fuser(model_name, "onnxruntime")
    pair = make_sample_pair(size)
    for test_pair in (pair, make_sample_pair((333, 97)), make_sample_pair((16, 16)), pair):
        fused = gpu_fuser.fuse(*test_pair)
        accuracy = check_accuracy(fused, cpu_fuser.fuse(*test_pair))
    device_pair: list[Any] = [gpu_fuser.memory_pool.copy_array(image) for image in pair]
    device_fused: Any = gpu_fuser.fuse(*device_pair)
    check_accuracy(device_fused.download(), fused)
    gpu_backend: Any = gpu_fuser.prepare_backend(size)
    calls = {
        "GPU to GPU": partial(gpu_fuser.fuse, *device_pair),
        "NumPy to NumPy": partial(gpu_fuser.fuse, *pair),
        "pinned to pinned": gpu_backend.replay_last_run,
        "copies": make_copy_call(gpu_backend.device, list(pair), fused),
    }
    return {"accuracy": accuracy} | time_interleaved(calls, BATCH_SECONDS)


def measure_end_to_end_graph(backend: BackendOption, precision: PrecisionOption) -> Measurements:
    """Check and time `Pipeline.push` with raw thermal and NV12 inputs and an NV12 output."""
    thermal, visible = make_sample_pair(FULL_HD_SIZE)
    thermal_from_visible = np.linalg.inv(VISIBLE_FROM_THERMAL)
    raw_counts = cv2.warpPerspective(thermal, thermal_from_visible, THERMAL_SIZE) * np.uint16(8)
    planes = I420Planes.from_bgr(visible)
    nv12 = np.vstack([planes.y, cv2.merge([planes.u, planes.v]).reshape(-1, FULL_HD_SIZE[0])])
    rig = Rig(alignment=make_alignment(VISIBLE_FROM_THERMAL, THERMAL_SIZE, FULL_HD_SIZE))
    gpu_pipeline = Pipeline(rig, backend=backend, precision=precision)
    cpu_pipeline = Pipeline(rig, backend="onnxruntime")
    gpu_pipeline.enable_yuv_output()
    cpu_pipeline.enable_yuv_output()

    # A constant timestamp keeps the AGC state fixed and prevents periodic alignment checks.
    push_pair = partial(gpu_pipeline.push, time=0, nv12="bt709")
    expected: Any = cpu_pipeline.push(raw_counts, nv12, 0, nv12="bt709")
    device_pair = [gpu_pipeline.fuser.memory_pool.copy_array(image) for image in (raw_counts, nv12)]
    frames: list[Any] = [push_pair(*device_pair), push_pair(raw_counts, nv12)]
    for frame in frames:
        accuracy = check_accuracy(frame.fused, expected.fused)
    runner = gpu_pipeline.runner
    if runner is gpu_pipeline.fuser:
        raise SystemExit("FAILED: the pipeline used its Fuser instead of the end-to-end graph")

    gpu_backend: Any = runner.prepare_backend(FULL_HD_SIZE)
    calls = {
        "GPU to GPU": partial(push_pair, *device_pair),
        "NumPy to NumPy": partial(push_pair, raw_counts, nv12),
        "pinned to pinned": gpu_backend.replay_last_run,
        "copies": make_copy_call(gpu_backend.device, [raw_counts, nv12], nv12),
    }
    times_ms = time_interleaved(calls, BATCH_SECONDS)
    copy_ratio = times_ms["pinned to pinned"] / times_ms["copies"]
    return {"accuracy": accuracy, **times_ms, "pinned / copies": copy_ratio}


def measure_full_size_densexmer(
    _backend: BackendOption, _precision: PrecisionOption
) -> Measurements:
    """Time DenseXmer at the paper's model size, with random weights, in eager PyTorch FP16."""
    import safetensors.torch
    import torch

    from duskfuse.training.backend import TorchBackend
    from duskfuse.training.models.densexmer import DenseXmer

    builtin_bundle = Bundle.open("densexmer")
    size = (224, 224) if get_gpu_name() else (16, 16)
    architecture = ArchitectureSpec(name="densexmer", revision=DenseXmer.revision)
    bundle = Bundle(
        builtin_bundle.manifest.model_copy(update={"architecture": architecture}),
        builtin_bundle.files | {WEIGHTS_FILENAME: safetensors.torch.save(DenseXmer().state_dict())},
    )
    # Compilation would use up the time limit of the whole report.
    with torch.compiler.set_stance("force_eager"):
        torch_backend = TorchBackend(BundleModel(bundle), "fp16", 1, ShapeRange(size, size))
        calls = {"NumPy to NumPy": partial(torch_backend.fuse, *make_sample_pair(size))}
        times_ms = time_interleaved(calls, BATCH_SECONDS)
    return times_ms | {"GB": torch.cuda.max_memory_allocated() / 1e9 if get_gpu_name() else 0}


# The measurement function of each case, and its performance target on an H100.
CASES: dict[str, tuple[MeasureFunction, str]] = {
    "live": (partial(measure_fuser, "live", (640, 512)), "0.25 ms"),
    "rig": (measure_end_to_end_graph, "1.5x the copies"),
    "live-1080p": (partial(measure_fuser, "live", FULL_HD_SIZE), "1.5x the copies"),
    "mfra": (partial(measure_fuser, "mfra", (640, 512)), "5 ms"),
    "densexmer": (partial(measure_fuser, "densexmer", (256, 256)), "none"),
    "densexmer-paper": (measure_full_size_densexmer, "25 ms and 1 GB"),
}


def main(case_name: str, backend: BackendOption, precision: PrecisionOption) -> None:
    """Print the measurements of `case_name`, or the reason that `backend` is unavailable."""
    measure_case, target = CASES[case_name]
    try:
        backend_class = backends.load_backend(backend)
        if backend == "torch" and not get_gpu_name():
            # Force the GPU code path, which then runs in host memory.
            backend_class.is_on_gpu = staticmethod(lambda: True)  # type: ignore[method-assign]
        device_description = backend_class.describe_device()
    except UnavailableError as error:
        print(f"skipped: {error}")
        return
    fields = [
        f"{name} {value if isinstance(value, str) else format(value, '.3f')}"
        for name, value in measure_case(backend, precision).items()
    ]
    print(f"on the {device_description}, in ms (target {target}): {'; '.join(fields)}")


if __name__ == "__main__":
    main(*sys.argv[1:])  # type: ignore[arg-type]
