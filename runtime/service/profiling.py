"""The implementation of `duskfuse bench --rig`: the CPU time of each step of a stream."""

import io
import time
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any

import av

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.pipeline.align import AlignStage
from duskfuse.runtime.pipeline.fuse import FusionStage
from duskfuse.runtime.pipeline.output_size import OutputSizeStage
from duskfuse.runtime.pipeline.overlay_stage import OverlayStage
from duskfuse.runtime.pipeline.parallax import ParallaxStage
from duskfuse.runtime.pipeline.preprocess import PreprocessStage
from duskfuse.runtime.pipeline.stage import Stage
from duskfuse.runtime.pipeline.stream import Stream
from duskfuse.runtime.service.gil import GilSampler
from duskfuse.runtime.sinks.h264 import create_fastest_encoder

WARMUP_FRAME_COUNT = 20
FUSED_FRAME_TIMEOUT_SECONDS = 60
# The capacity estimate leaves headroom, because saturated cores add latency.
MAX_CPU_UTILIZATION = 0.8

# The labels are keys of `bench --json`. Every stage that `bench` can enable needs one.
READING_LABEL = "Reading and decoding"
ENCODING_LABEL = "Encoding H.264"
STAGE_LABELS: dict[type[Stage], str] = {
    PreprocessStage: "Conditioning",
    AlignStage: "Checking the alignment",
    ParallaxStage: "Parallax",
    OutputSizeStage: "Drawing",
    FusionStage: "Warping and fusing",
    OverlayStage: "Drawing",
}


def profile_rig(duration_seconds: float, **stream_options: Any) -> dict[str, Any]:
    """Profile `Stream(**stream_options)` for up to `duration_seconds` after a warm-up.

    All stages run on the calling thread, so its CPU clock measures them. The rest of the
    process's CPU time counts as reading and decoding.

    Returns:
        The report of `bench --json`. `cpu_ms` maps each step's label to its CPU milliseconds per
        frame, and `gil_ms` is how long each frame holds the GIL. `rigs` and `rigs_encoded` estimate
        how many such rigs one process can run on this machine, without and with H.264 encoding.

    Raises:
        InputError: The stream produces too few fused frames.
    """
    stage_seconds: dict[str, float] = defaultdict(float)
    with (
        Stream(threads=1, **stream_options) as stream,
        closing(iter_fused_frames(stream)) as frames,
    ):
        stream.pipeline.on_stage = lambda _: None
        stream.pipeline.enable_yuv_output()
        warmup_frames = list(islice(frames, WARMUP_FRAME_COUNT))
        last_thread_time = time.thread_time()

        def record_stage_time(stage: Stage) -> None:
            nonlocal last_thread_time
            thread_time = time.thread_time()
            stage_seconds[STAGE_LABELS[type(stage)]] += thread_time - last_thread_time
            last_thread_time = thread_time

        stream.pipeline.on_stage = record_stage_time
        start_time = time.monotonic()
        start_process_time = time.process_time()
        frame_count = 0
        with GilSampler() as gil_sampler:
            for _ in frames:
                frame_count += 1
                if time.monotonic() - start_time > duration_seconds:
                    break
        process_seconds = time.process_time() - start_process_time - gil_sampler.cpu_seconds
        fps = stream.fps
    if not frame_count:
        raise InputError(
            f"The input has {len(warmup_frames)} fused frames; the minimum is "
            f"{WARMUP_FRAME_COUNT + 1}. Use a longer input."
        )

    reading_seconds = max(process_seconds - sum(stage_seconds.values()), 0)
    step_seconds = {READING_LABEL: reading_seconds} | stage_seconds
    step_ms = {label: 1000 * seconds / frame_count for label, seconds in step_seconds.items()}
    unencoded_frame_ms = sum(step_ms.values())
    step_ms[ENCODING_LABEL] = _measure_encoding_ms(warmup_frames)
    gil_ms = 1000 * gil_sampler.held_seconds / frame_count
    return {
        "engine": str(stream.pipeline.runner),
        "size": "{}x{}".format(*warmup_frames[-1].size),
        "fps": fps,
        "cores": get_cpu_count(),
        "cpu_ms": step_ms,
        "gil_ms": gil_ms,
        "rigs": estimate_rig_count(unencoded_frame_ms, gil_ms, fps),
        "rigs_encoded": estimate_rig_count(sum(step_ms.values()), gil_ms, fps),
    }


def estimate_rig_count(cpu_ms: float, gil_ms: float, fps: float) -> int:
    """Return how many rigs fit in one process. They share all the cores, but only one GIL."""
    return int(MAX_CPU_UTILIZATION * 1000 / fps / max(cpu_ms / get_cpu_count(), gil_ms))


def iter_fused_frames(stream: Stream) -> Generator[Frame, None, None]:
    """Yield the frames of `stream` that are fused from both cameras.

    Raises:
        InputError: No frame is fused for `FUSED_FRAME_TIMEOUT_SECONDS`.
    """
    last_fused_time = time.monotonic()
    for frame in stream:
        if frame.aligned:
            last_fused_time = time.monotonic()
            yield frame
        elif time.monotonic() - last_fused_time > FUSED_FRAME_TIMEOUT_SECONDS:
            raise InputError(
                f"No frame was fused for {FUSED_FRAME_TIMEOUT_SECONDS} s (thermal "
                f"{frame.ir_state}, visible {frame.rgb_state}). Check both cameras, and run "
                "`duskfuse align`."
            )


def _measure_encoding_ms(frames: list[Frame]) -> float:
    """Return the H.264 encoder's CPU milliseconds per frame, excluding the first frame."""
    width, height = frames[-1].size
    even_size = width // 2 * 2, height // 2 * 2
    container = av.open(io.BytesIO(), "w", "null")
    encoder = create_fastest_encoder(container, even_size, frames[-1].fps, None)
    with closing(encoder):
        encoder.write(frames[0])
        start_process_time = time.process_time()
        for frame in frames[1:]:
            encoder.write(frame)
        return 1000 * (time.process_time() - start_process_time) / (len(frames) - 1)
