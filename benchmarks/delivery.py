"""Latency and throughput of live streams, through a real RTSP server on loopback.

Arguments select from `LIVE_BENCHMARKS` by name. The two in-process benchmarks always run.
"""

import http.client
import itertools
import json
import re
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from benchmarks.common import print_table, time_interleaved
from duskfuse import Fuser, Pipeline
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.alignment.warp import HomographyRegistration, feather_border
from duskfuse.runtime.cameras.preprocessing import Preprocessor
from duskfuse.runtime.cameras.rig import Rig, ThermalCameraConfig
from duskfuse.runtime.cameras.sources.network import FFMPEG_INPUT_OPTIONS
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import Array, Image, Size
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.urls import add_credentials
from duskfuse.runtime.evaluation.bench import make_sample_pair
from duskfuse.runtime.evaluation.quality_checks import fuse_max
from tests.helpers import (
    DATA_DIRECTORY,
    DEPENDENCY_DIRECTORY,
    wait_until,
)
from tests.servers import CliProcess, RtspPublisher, RtspServer, make_scene_renderer, send_request

DURATION_SECONDS = 20
# A low-resolution thermal camera whose view lies within a 1080p visible frame.
THERMAL_SIZE = 384, 288
FULL_HD_SIZE = 1920, 1080
VISIBLE_FROM_THERMAL = np.array([[3.4, 0, 301], [0, 3.4, 51], [0, 0, 1]])

# Registers its argument to be closed when the benchmark ends, and returns the argument.
AddCleanup = Callable[[Any], Any]


def benchmark_stages() -> None:
    """Print the times of AGC, warping and feathering, and their total relative to fusion."""
    size = 640, 512
    fuser = Fuser(backend="onnxruntime", threads=1)
    thermal, visible = make_sample_pair(size)
    raw_frames = [
        CapturedFrame(LazyImage.from_array(read_image(path)), 0)
        for path in sorted((DATA_DIRECTORY / "thermal16/drive").iterdir())
    ]
    frame_cycle = itertools.cycle(raw_frames)
    preprocessor = Preprocessor(ThermalCameraConfig(), "thermal16/drive")
    visible_from_thermal = np.array([[0.9, 0.02, 30], [-0.02, 0.9, 25], [0, 0, 1]])
    alignment = make_alignment(visible_from_thermal, size, size)
    registration = HomographyRegistration(alignment, size, size)
    alpha_mask = registration.get_alpha_mask()
    assert alpha_mask is not None
    calls: dict[str, Callable[[], object]] = {
        "gain control": lambda: preprocessor(next(frame_cycle)),
        "remap": partial(registration.warp_thermal, thermal),
        "feather": partial(feather_border, visible.copy(), visible, alpha_mask, (0, 0)),
        "fusion": partial(fuser.fuse, thermal, visible),
    }
    times_ms = time_interleaved(calls)
    overhead_ratio = sum(times_ms.values()) / times_ms["fusion"] - 1
    print_table(
        "Milliseconds per stream stage at 640x512",
        [times_ms | {"other stages / fusion (target under 1)": overhead_ratio}],
    )


def benchmark_push() -> None:
    """Print the time of `Pipeline.push` with a fixed and a changing alignment, and of OpenCV."""
    thermal = make_sample_pair(THERMAL_SIZE)[0]
    visible = make_sample_pair(FULL_HD_SIZE)[1]
    matrix = VISIBLE_FROM_THERMAL.copy()
    fixed_pipeline = Pipeline(Rig(alignment=make_alignment(matrix, THERMAL_SIZE, FULL_HD_SIZE)))
    changing_pipeline = Pipeline(Rig(alignment=make_alignment(matrix, THERMAL_SIZE, FULL_HD_SIZE)))

    def push_with_new_alignment() -> None:
        matrix[0, 2] += 0.01
        changing_pipeline.alignment = make_alignment(matrix, THERMAL_SIZE, FULL_HD_SIZE)
        changing_pipeline.push(thermal, visible, 0)

    calls: dict[str, Callable[[], object]] = {
        "push": partial(fixed_pipeline.push, thermal, visible, 0),
        "with a new alignment": push_with_new_alignment,
        "OpenCV's warp and a maximum": lambda: fuse_max(
            cv2.warpPerspective(thermal, matrix, FULL_HD_SIZE), visible
        ),
    }
    print_table("Milliseconds for 384x288 in 1080p BGR", [time_interleaved(calls)])


def start_cli_process(add_cleanup: AddCleanup, *arguments: object) -> CliProcess:
    """Start duskfuse with `arguments`, and wait until its `/healthz` returns 200."""
    process = add_cleanup(CliProcess(*arguments))
    wait_until(lambda: send_request(process.address, "/healthz")[0] == 200)
    return process


def benchmark_sink_latency(add_cleanup: AddCleanup, server: RtspServer, directory: Path) -> None:
    """Print the latency from frame arrival to the sink, as `--stats` reports it."""
    thermal_publisher, visible_publisher = (
        add_cleanup(RtspPublisher(server, name, make_scene_renderer(name == "ir", (640, 512))))
        for name in ("ir", "rgb")
    )
    stats_path = directory / "stats.json"
    input_options = "--cam0", thermal_publisher.url, "--cam1", visible_publisher.url, "--registered"
    output_options = "--out=null", "--frames", 30 * DURATION_SECONDS, "--stats", stats_path
    add_cleanup(CliProcess("stream", *input_options, *output_options)).process.wait()
    print_table(
        "Arrival to sink in ms, two 640x512 cameras (target: p99 10)",
        [json.loads(stats_path.read_text())["latency_ms"]],
    )


def make_timestamp_renderer(size: Size) -> Callable[[], Image]:
    """Return a renderer of the visible demo scene at `size`, with a timestamp in the top rows.

    The timestamp is the monotonic time in milliseconds, as 16 black or white bars.
    """
    render_scene = make_scene_renderer(False, size)

    def render_image() -> Image:
        image = render_scene().copy()
        bits = int(time.monotonic() * 1000) >> np.arange(16) & 1
        image[:32] = 255 * bits.repeat(size[0] // 16)[:, None]
        return image

    return render_image


def benchmark_end_to_end_latency(
    add_cleanup: AddCleanup, server: RtspServer, _directory: Path
) -> None:
    """Print the latency from rendering a camera image to decoding the fused RTSP output."""
    size = 640, 480
    thermal_publisher = add_cleanup(RtspPublisher(server, "ir", make_scene_renderer(True, size)))
    visible_publisher = add_cleanup(RtspPublisher(server, "rgb", make_timestamp_renderer(size)))
    input_options = "--cam0", thermal_publisher.url, "--cam1", visible_publisher.url, "--registered"
    output_options = "--monitor=0", "--out", server.make_url("fused", "duskfuse")
    process = start_cli_process(add_cleanup, "stream", *input_options, *output_options)
    process.wait_for_log("Publishing")
    fused_url = add_credentials(server.make_url("fused"))
    latencies_ms = []
    with av.open(fused_url, options=FFMPEG_INPUT_OPTIONS) as container:
        for frame in itertools.islice(container.decode(video=0), 30 * DURATION_SECONDS):
            bits = frame.to_ndarray()[16, 20::40] > 128  # the luma at the center of each bar
            now_ms = int(time.monotonic() * 1000)
            latencies_ms.append((now_ms - (bits << np.arange(16)).sum()) % 2**16)
    steady_latencies_ms = latencies_ms[30:]
    print_table(
        "Camera to RTSP reader in ms, 640x480 (target: p99 150)",
        [{f"p{percent}": np.percentile(steady_latencies_ms, percent) for percent in (50, 99)}],
    )


def measure_throughput(process: CliProcess, duration_seconds: float) -> tuple[list[float], float]:
    """Return each rig's fused frame rate and the CPU cores used, over `duration_seconds`."""

    def read_counters() -> Array:
        lines = send_request(process.address, "/metrics")[1].decode().splitlines()
        values = []
        for metric_name in ("process_cpu_seconds_total", "duskfuse_fused_frames_total"):
            values += [float(line.split()[-1]) for line in lines if line.startswith(metric_name)]
        return np.array(values)

    initial_counters = read_counters()
    start_time = time.monotonic()
    time.sleep(duration_seconds)
    cores_used, *fps_by_rig = (read_counters() - initial_counters) / (time.monotonic() - start_time)
    return fps_by_rig, cores_used


def benchmark_viewers(add_cleanup: AddCleanup, _server: RtspServer, _directory: Path) -> None:
    """Print the throughput with no web viewers, and with nine active viewers and a stalled one."""
    process = start_cli_process(add_cleanup, "stream", "--rig=demo", "--out=web:0")
    stop_event = threading.Event()
    results = [("none", *measure_throughput(process, DURATION_SECONDS / 2))]

    def poll_views() -> None:
        connection = http.client.HTTPConnection(process.address.removeprefix("http://"))
        frame_number = ""
        while not stop_event.is_set():
            connection.request("GET", f"/rigs/demo/views?views=fused,rgb&after={frame_number}")
            response_tail = connection.getresponse().read()[-300:]
            if match := re.search(rb'"number": (\d+)', response_tail):
                frame_number = match[1].decode()

    # The stalled viewer sends requests and never reads the responses.
    port = int(process.address.rpartition(":")[2])
    stalled_socket = add_cleanup(socket.create_connection(("127.0.0.1", port)))
    stalled_socket.sendall(b"GET /rigs/demo/views HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200)
    viewer_threads = [threading.Thread(target=poll_views) for _ in range(9)]
    for thread in viewer_threads:
        thread.start()
    results.append(("ten, one stalled", *measure_throughput(process, DURATION_SECONDS / 2)))
    stop_event.set()
    for thread in viewer_threads:
        thread.join()
    rows = [
        {"Viewers": label, "fps": fps_by_rig[0], "Cores": cores_used}
        for label, fps_by_rig, cores_used in results
    ]
    print_table("Viewers (target: the frame rate drops by under 10%)", rows)


def benchmark_detector(add_cleanup: AddCleanup, server: RtspServer, _directory: Path) -> None:
    """Print the throughput without a detector, and with DETR as a worst-case slow detector."""
    thermal_publisher, visible_publisher = (
        add_cleanup(RtspPublisher(server, name, make_scene_renderer(name == "ir", (640, 512))))
        for name in ("ir", "vi")
    )
    input_options = "--cam0", thermal_publisher.url, "--cam1", visible_publisher.url, "--registered"
    options_by_detector = {"none": (), "DETR": ("--detect", DEPENDENCY_DIRECTORY / "detr.onnx")}
    rows = []
    for name, options in options_by_detector.items():
        process = start_cli_process(add_cleanup, "stream", *input_options, "--out=web:0", *options)
        (fps,), cores_used = measure_throughput(process, DURATION_SECONDS / 2)
        rig_status = json.loads(send_request(process.address, "/status")[1])[0]
        latency_ms = rig_status["recent"]["latency_ms"]
        rows.append({"Detector": name, "fps": fps, "Cores": cores_used, "ms": latency_ms})
        process.stop()
    print_table("Detector (target: no drop in frame rate)", rows)


# Each function receives its own RTSP server and temporary directory.
LIVE_BENCHMARKS: dict[str, Callable[[AddCleanup, RtspServer, Path], None]] = {
    "arrival_to_sink": benchmark_sink_latency,
    "end_to_end": benchmark_end_to_end_latency,
    "viewers": benchmark_viewers,
    "detector": benchmark_detector,
}


def _add_cleanup(stack: ExitStack, resource: Any) -> Any:
    return stack.enter_context(closing(resource))


def main() -> None:
    """Run the in-process benchmarks, then the selected live benchmarks."""
    benchmark_stages()
    benchmark_push()
    for name, run_benchmark in LIVE_BENCHMARKS.items():
        if sys.argv[1:] and name not in sys.argv:
            continue
        with ExitStack() as stack, tempfile.TemporaryDirectory() as temporary_directory:
            add_cleanup = partial(_add_cleanup, stack)
            run_benchmark(add_cleanup, add_cleanup(RtspServer()), Path(temporary_directory))


if __name__ == "__main__":
    main()
