"""A soak test that injects faults into RTSP cameras while `serve` and `Stream` read them.

Each camera image embeds its capture time, which is the ground truth for the age of the output.
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
import tomlkit

from benchmarks.common import TableRow, print_table
from benchmarks.soak_process import TIMESTAMP_BIT_COUNT, embed_timestamp
from duskfuse.runtime.core.image_ops import Array, Image, to_uint8
from tests.health_simulation import add_noise, draw_pedestrian
from tests.helpers import probe_video, render_demo_pair, wait_until
from tests.servers import RtspPublisher, RtspServer, TcpProxy

# An output frame is invalid if the age of an image, or the skew between both, exceeds these limits.
MAX_AGE_SECONDS = 1.0
MAX_SKEW_SECONDS = 0.5
# The documented limits for detecting a freeze and for recovering from a fault.
FREEZE_DETECTION_SECONDS = 5
RECOVERY_SECONDS = 3
# The fault-free interval after each fault. Its frames count toward that fault's results.
SETTLE_SECONDS = 5
MAX_RECORDING_GB = 0.005

# Fusion must continue during a benign fault, and may stop during a disruptive fault.
BENIGN_FAULTS = "stall", "slow clock", "half rate", "dark scene", "CPU starvation"
DISRUPTIVE_FAULTS = (
    "freeze",
    "delay",
    "lost frames",
    "corrupt packets",
    "no frames",
    "server killed",
    "server stalled",
)
ALL_FAULTS = BENIGN_FAULTS + DISRUPTIVE_FAULTS
API_NAMES = "serve", "Stream"


class FaultInterval(NamedTuple):
    """One injected fault, with its start and end on the monotonic clock."""

    fault_name: str
    start_time: float
    end_time: float


class FaultInjector:
    """Two simulated cameras that film a pedestrian, with an RTSP server and a proxy per camera.

    Camera index 0 is the thermal camera, and 1 is the visible camera. `stack` closes the server,
    the publishers and the proxies.

    Attributes:
        processes: The processes under test, in the order of `API_NAMES`.
    """

    def __init__(self, stack: ExitStack) -> None:
        thermal, self._night_image = render_demo_pair(0, (320, 240))
        self._backgrounds = [thermal, to_uint8(217 * (self._night_image / 255) ** 0.3)]
        self._is_dark = False
        self._frozen_images: dict[int, Image] = {}  # by camera index
        self.server = stack.enter_context(closing(RtspServer()))
        encoder_options: dict[str, Any] = {"preset": "veryfast", "crf": "23"}
        self.publishers: list[RtspPublisher] = []
        for camera_index, (name, fps) in enumerate([("ir", 15), ("rgb", 25)]):
            get_image = partial(self._get_camera_image, camera_index)
            publisher = RtspPublisher(self.server, name, get_image, fps, **encoder_options)
            self.publishers.append(stack.enter_context(closing(publisher)))
        self.proxies = [stack.enter_context(closing(TcpProxy(self.server.port))) for _ in range(2)]
        self.processes: list[subprocess.Popen[bytes]] = []

    def _get_camera_image(self, camera_index: int) -> Image:
        if camera_index in self._frozen_images:
            return self._frozen_images[camera_index]
        return self._render_image(camera_index)

    def _render_image(self, camera_index: int) -> Image:
        now = time.monotonic()
        if camera_index == 1 and self._is_dark:
            scene = self._night_image  # The visible camera does not see the pedestrian.
        else:
            intensity = (230, 20)[camera_index]
            scene = draw_pedestrian(self._backgrounds[camera_index], now, intensity)
        return embed_timestamp(add_noise(scene, round(1000 * now)), now)

    def inject_fault(self, fault_name: str, camera_index: int, rng: random.Random) -> None:
        """Apply `fault_name`, to camera `camera_index` if it affects one, and block until it ends.

        `rng` chooses the duration of the faults that have no fixed duration.
        """
        publisher = self.publishers[camera_index]
        proxy = self.proxies[camera_index]
        duration_seconds = rng.choice([1, 2, 4, 8])
        match fault_name:
            case "stall":
                proxy.pause_forwarding(0.4)
                time.sleep(1)
            case "slow clock" | "half rate":
                interval_scale = 2 if fault_name == "half rate" else 1.04
                with _override_attribute(publisher, "frame_interval_scale", interval_scale):
                    time.sleep(20)
            case "dark scene":
                with _override_attribute(self, "_is_dark", True):
                    time.sleep(20)
            case "CPU starvation":
                self._throttle_processes(8)
            case "freeze":
                frozen_images = {camera_index: self._render_image(camera_index)}
                with _override_attribute(self, "_frozen_images", frozen_images):
                    time.sleep(FREEZE_DETECTION_SECONDS + duration_seconds)
            case "delay":
                with _override_attribute(proxy, "delay_seconds", 3):
                    time.sleep(4 + 2 * duration_seconds)
            case "lost frames":
                # Mirror the background, so that the dropped packets contain a scene change.
                self._backgrounds[camera_index] = self._backgrounds[camera_index][:, ::-1].copy()
                publisher.packets_to_drop = 2
                time.sleep(0.2)
            case "corrupt packets":
                with _override_attribute(publisher, "should_corrupt_packets", True):
                    time.sleep(duration_seconds)
            case "no frames":
                with _override_attribute(publisher, "render_image", None):
                    time.sleep(duration_seconds)
            case "server killed":
                self.server.close()
                time.sleep(duration_seconds)
                self.server.start()
            case "server stalled":
                self.server.process.send_signal(signal.SIGSTOP)
                time.sleep(duration_seconds)
                self.server.process.send_signal(signal.SIGCONT)

    def _throttle_processes(self, duration_seconds: int) -> None:
        """Suspend the processes under test for 90% of every 0.2 s."""
        for _ in range(5 * duration_seconds):
            for signal_number, sleep_seconds in (signal.SIGSTOP, 0.18), (signal.SIGCONT, 0.02):
                for process in self.processes:
                    process.send_signal(signal_number)
                time.sleep(sleep_seconds)


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(target, name)
    setattr(target, name, value)
    yield
    setattr(target, name, original_value)


def start_processes(injector: FaultInjector, output_directory: Path, stack: ExitStack) -> None:
    """Start `serve` and `Stream` on the cameras of `injector`, and wait until both output frames.

    Their configs, logs and recordings go to `output_directory`. `stack` kills the processes.
    """
    thermal_url, visible_url = (
        proxy.rewrite_url(publisher.url)
        for proxy, publisher in zip(injector.proxies, injector.publishers, strict=True)
    )
    rig_config = {"registered": True, "ir": {"source": thermal_url}, "rgb": {"source": visible_url}}
    output_config = {
        "out": ["web:0", "segments/gate.mp4", injector.server.make_url("fused", "duskfuse")],
        "segment_seconds": 10,
        "keep_gb": MAX_RECORDING_GB,
        "stamp": True,
    }
    site_config = {"rigs": {"gate": rig_config | {"output": output_config}}}
    configs: list[dict[str, Any]] = [site_config, rig_config]
    for api_name, config in zip(API_NAMES, configs, strict=True):
        config_path = output_directory / f"{api_name}.toml"
        config_path.write_text(tomlkit.dumps(config))
        arguments = api_name, config_path, output_directory / api_name
        log_file = stack.enter_context((output_directory / f"{api_name}.log").open("w"))
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.soak_process", *arguments], stderr=log_file
        )
        injector.processes.append(process)
        stack.callback(process.kill)
    # The kernels may have to compile first. Faults must start after the processes have connected,
    # because a delay that predates the connection cannot be detected.
    frame_log_paths = [output_directory / api_name for api_name in API_NAMES]
    wait_until(lambda: all(path.exists() and path.stat().st_size for path in frame_log_paths), 120)
    time.sleep(10)


def make_interval_mask(
    times: Array, intervals: list[FaultInterval], length_seconds: float | None, grace_seconds: float
) -> Array:
    """Return a mask of the `times` within any of `intervals` or within `grace_seconds` after it.

    If `length_seconds` is set, it replaces the length of each interval.
    """
    mask = np.zeros(len(times), bool)
    for _, start_time, end_time in intervals:
        if length_seconds:
            end_time = start_time + length_seconds
        mask |= (times >= start_time) & (times < end_time + grace_seconds)
    return mask


def evaluate_frame_log(frame_log_path: Path, intervals: list[FaultInterval]) -> Iterator[TableRow]:
    """Compare the log at `frame_log_path` with `intervals`. Yield a row per fault, then a total."""
    frame_log = np.loadtxt(frame_log_path)
    output_times = frame_log[:, 0]
    wraparound_seconds = 2**TIMESTAMP_BIT_COUNT / 100
    # The 0.1 s offset keeps an age that rounding made negative from wrapping around.
    ages = (output_times[:, None] - frame_log[:, 1:] + 0.1) % wraparound_seconds - 0.1
    is_fused = ~np.isnan(ages).any(axis=1)
    skews = np.abs(ages[:, 0] - ages[:, 1])
    is_invalid = (ages > MAX_AGE_SECONDS).any(axis=1) | (skews > MAX_SKEW_SECONDS)
    freezes = [interval for interval in intervals if interval.fault_name == "freeze"]
    is_invalid &= ~make_interval_mask(output_times, freezes, FREEZE_DETECTION_SECONDS, 0)

    # Sample the frame that a viewer would display, which is the latest output, every 20 ms.
    sample_times = np.arange(intervals[0].start_time, intervals[-1].end_time, 0.02)
    frame_indices = np.searchsorted(output_times, sample_times) - 1
    is_recent = sample_times - output_times[frame_indices] < MAX_AGE_SECONDS
    is_available = is_fused[frame_indices] & is_recent
    disruptions = [interval for interval in intervals if interval.fault_name in DISRUPTIVE_FAULTS]
    is_healthy = ~make_interval_mask(sample_times, disruptions, None, RECOVERY_SECONDS)

    def measure_recovery_seconds(end_time: float) -> float:
        # The window ends just before the next fault starts.
        in_window = (sample_times > end_time) & (sample_times < end_time + 4.9)
        return max(sample_times[in_window & ~is_available] - end_time, default=0)

    for fault_name in (*ALL_FAULTS, None):
        selected = [interval for interval in intervals if fault_name in (None, interval.fault_name)]
        recovery_times = [measure_recovery_seconds(interval.end_time) for interval in selected]
        frame_mask = make_interval_mask(output_times, selected, None, SETTLE_SECONDS)
        sample_mask = make_interval_mask(sample_times, selected, None, SETTLE_SECONDS)
        yield {
            "Fault": fault_name or "All",
            "Count": len(selected),
            "Frames": frame_mask.sum(),
            "Invalid frames passed as ok": (is_invalid & frame_mask).sum(),
            "Fused, % of healthy time": 100 * is_available[is_healthy & sample_mask].mean(),
            "Worst recovery, s": max(recovery_times, default=0),
        }


def get_resource_usage(pid: int) -> tuple[float, int, int]:
    """Return the resident memory in MB, thread count and file descriptor count of process `pid`."""
    process = psutil.Process(pid)
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def print_results(
    output_directory: Path, intervals: list[FaultInterval], usage_samples: Array
) -> None:
    """Print the tables of each process from its logs in `output_directory`.

    `usage_samples` holds a result of `get_resource_usage` for each of `intervals` and each process.
    """
    elapsed_minutes = (intervals[-1].end_time - intervals[0].start_time) / 60
    usage_names = "MB", "Threads", "Descriptors"
    usage_by_round = np.reshape(usage_samples, (-1, len(ALL_FAULTS), 2, 3))
    for process_index, api_name in enumerate(API_NAMES):
        # "Zq9" is a part of the RTSP server's password that percent-encoding does not change.
        is_password_logged = "Zq9" in (output_directory / f"{api_name}.log").read_text()
        print_table(
            f"{api_name}, {elapsed_minutes:.1f} minutes. Password logged: {is_password_logged}",
            evaluate_frame_log(output_directory / api_name, intervals),
        )
        round_medians = np.median(usage_by_round[:, :, process_index], 1)
        rows = [dict(zip(usage_names, medians, strict=True)) for medians in round_medians]
        print_table("Medians of each round of faults", rows)


@click.command()
@click.option("--minutes", default=30.0)
@click.option("--seed", default=0)
@click.option(
    "--output-directory",
    type=click.Path(path_type=Path),
    help="Save the logs and recordings in this new directory.",
)
def main(minutes: float, seed: int, output_directory: Path | None) -> None:
    """Inject rounds of all faults in random order, and print how each process handled them."""
    with ExitStack() as stack:
        if not output_directory:
            output_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output_directory.mkdir(exist_ok=True)
        injector = FaultInjector(stack)
        start_processes(injector, output_directory, stack)

        rng = random.Random(seed)
        deadline = time.monotonic() + 60 * minutes
        intervals = []
        usage_samples = []
        while time.monotonic() < deadline:
            for fault_name in rng.sample(ALL_FAULTS, len(ALL_FAULTS)):
                start_time = time.monotonic()
                injector.inject_fault(fault_name, rng.randrange(2), rng)
                intervals.append(FaultInterval(fault_name, start_time, time.monotonic()))
                time.sleep(SETTLE_SECONDS)
                usage_samples.append(
                    [get_resource_usage(process.pid) for process in injector.processes]
                )
        (output_directory / "fault_intervals").write_text("\n".join(map(str, intervals)))

        serve_process, stream_process = injector.processes
        serve_process.send_signal(signal.SIGINT)
        exit_code = serve_process.wait(40)
        stream_process.kill()
        print_results(output_directory, intervals, np.array(usage_samples))

        segment_paths = list((output_directory / "segments").glob("*.mp4"))
        total_gb = sum(path.stat().st_size for path in segment_paths) / 1e9
        playable_count = sum(int(probe_video(path)["nb_read_frames"]) > 0 for path in segment_paths)
        print(f"\nserve exited with code {exit_code}.")
        print(
            f"{playable_count} of {len(segment_paths)} segments are playable, "
            f"and the segments use {total_gb / MAX_RECORDING_GB:.0%} of keep_gb."
        )


if __name__ == "__main__":
    main()
