"""The CPU time of live rigs against FFmpeg's, and their frame rates under overload.

The cameras replay encoded packets through a real RTSP server on loopback, on the same cores.
"""

import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import tomlkit

from benchmarks.common import TableRow, print_table
from benchmarks.delivery import FULL_HD_SIZE, THERMAL_SIZE, VISIBLE_FROM_THERMAL, measure_throughput
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.core.urls import add_credentials
from tests.helpers import DATA_DIRECTORY, find_executable, run_ffmpeg
from tests.servers import CliProcess, RtspServer

CAMERA_FPS = 30
WARMUP_SECONDS = 12
DURATION_SECONDS = 14  # one loop of the clip
HD_ALIGNMENT = make_alignment(VISIBLE_FROM_THERMAL, THERMAL_SIZE, FULL_HD_SIZE)
# For each frame size: the thermal RTSP path, the visible RTSP path and the alignment config.
RIG_SPECS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "640x480": ("ir", "vi", {"registered": True}),
    "1080p": ("small-ir", "hd-vi", {"alignment": HD_ALIGNMENT.to_toml_table()}),
}
RIG_COUNTS = {"640x480": (1, 4, 6, 8, 12, 16), "1080p": (1, 2, 3, 6)}


def start_looped_publishers(server: RtspServer, directory: Path) -> list["subprocess.Popen[bytes]"]:
    """Encode four clips in `directory`, and return FFmpeg processes that loop them to `server`."""
    # For each RTSP path: the source clip, the FFmpeg filters and the bit rate.
    clip_specs = {
        "ir": ("ir", "null", "2M"),
        "vi": ("vi", "null", "2M"),
        "small-ir": ("ir", "scale=384:288", "600k"),
        "hd-vi": ("vi", "scale=1306:980,pad=1920:1080:300:50", "4M"),
    }
    encoder_options = "-g", 30, "-bf", 0, "-preset", "veryfast", "-colorspace", "bt709"
    for name, (camera, filters, bit_rate) in clip_specs.items():
        source_path = DATA_DIRECTORY / f"m3svd/scooters/{camera}.mp4"
        clip_options = "-vf", filters, "-b:v", bit_rate
        run_ffmpeg("-i", source_path, *clip_options, *encoder_options, directory / f"{name}.mp4")
    processes = []
    for name in clip_specs:
        clip_path = directory / f"{name}.mp4"
        input_options = "-v", "error", "-re", "-stream_loop", "-1", "-i", str(clip_path)
        output_options = "-c", "copy", "-rtsp_transport", "tcp", "-f", "rtsp"
        publish_url = add_credentials(server.make_url(name, "duskfuse"))
        arguments = [find_executable("ffmpeg"), *input_options, *output_options, publish_url]
        processes.append(subprocess.Popen(arguments, stdin=subprocess.DEVNULL))
    return processes


def measure_ffmpeg_ms(server: RtspServer) -> float:
    """Return the CPU milliseconds per frame of FFmpeg's blend of the two 640x480 cameras."""
    arguments = [find_executable("ffmpeg"), "-v", "error"]
    for name in RIG_SPECS["640x480"][:2]:
        arguments += ["-rtsp_transport", "tcp", "-i", add_credentials(server.make_url(name))]
    arguments += ["-filter_complex", "[1][0]blend=c0_mode=lighten", "-f", "null", "-"]
    with psutil.Popen(arguments, stdin=subprocess.DEVNULL) as process:
        time.sleep(WARMUP_SECONDS)
        start_seconds = sum(process.cpu_times()[:2])
        time.sleep(DURATION_SECONDS)
        cpu_seconds = sum(process.cpu_times()[:2]) - start_seconds
        process.kill()
    return 1000 * cpu_seconds / (DURATION_SECONDS * CAMERA_FPS)


def measure_rigs(server: RtspServer, directory: Path, size_name: str, rig_count: int) -> TableRow:
    """Return the frame rates, CPU time and memory of `serve` with `rig_count` rigs to `null`."""
    thermal_name, visible_name, alignment_config = RIG_SPECS[size_name]
    rig_config = {
        "ir": {"source": server.make_url(thermal_name)},
        "rgb": {"source": server.make_url(visible_name)},
        **alignment_config,
        "output": {"out": "null"},
    }
    site_path = directory / "site.toml"
    rig_configs = {str(index): rig_config for index in range(rig_count)}
    site_path.write_text(tomlkit.dumps({"monitor": 0, "rigs": rig_configs}))
    with closing(CliProcess("serve", site_path)) as process:
        process.wait_for_log("is ok")
        time.sleep(WARMUP_SECONDS)
        fps_by_rig, cores_used = measure_throughput(process, DURATION_SECONDS)
        return {
            "Rigs": f"{rig_count} of {size_name}",
            "Total fps": sum(fps_by_rig),
            "Slowest / mean": min(fps_by_rig) / fmean(fps_by_rig),
            "CPU ms per frame": 1000 * cores_used / sum(fps_by_rig),
            "MB": psutil.Process(process.process.pid).memory_info().rss / 1e6,
        }


def main() -> None:
    """Measure FFmpeg, and then each number of rigs."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(closing(RtspServer()))
        for process in start_looped_publishers(server, directory):
            stack.callback(process.kill)
        time.sleep(2)
        rows: list[TableRow] = [{"Rigs": "FFmpeg", "CPU ms per frame": measure_ffmpeg_ms(server)}]
        for size_name, rig_counts in RIG_COUNTS.items():
            rows += [measure_rigs(server, directory, size_name, count) for count in rig_counts]
    print_table(
        "H.264 rigs (targets: one at 1.75x FFmpeg; with twice as many as fit, 80% of the peak "
        "total, and the slowest at 0.7 of the mean)",
        rows,
    )


if __name__ == "__main__":
    main()
