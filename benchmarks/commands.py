"""Wall time and peak memory of each CLI command, on a typical input and on a larger input.

Arguments select the commands whose label contains all of them.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import TableRow, load_test_pairs, print_table, time_interleaved
from duskfuse import score
from duskfuse.runtime.core.image_files import match_images
from tests.helpers import DATA_DIRECTORY, REPO_ROOT, make_cli_command, run_ffmpeg

# The baseline for `stream`: an OpenCV loop that takes the per-pixel maximum and runs no model.
OPENCV_BASELINE_SCRIPT = """
import cv2, sys
ir, rgb = map(cv2.VideoCapture, sys.argv[1:])
while (frame := rgb.read()[1]) is not None:
    cv2.max(ir.read()[1], frame)
"""


def measure_command(label: str, arguments: list[str]) -> TableRow:
    """Run `arguments` and return a row for `label` with the wall time and the peak memory.

    If the command writes `stats.json`, the row includes its frame rate and the file is deleted.

    Raises:
        RuntimeError: The command failed.
    """
    start_time = time.perf_counter()
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        exit_code = os.waitstatus_to_exitcode(wait_status)
        raise RuntimeError(f"{shlex.join(arguments)} failed with exit code {exit_code}.")
    row = {
        "Command": label,
        "Seconds": time.perf_counter() - start_time,
        "Peak MB": usage.ru_maxrss // 1000,
    }
    stats_path = Path("stats.json")
    if stats_path.exists():
        row["fps"] = json.loads(stats_path.read_text())["fps"]
        stats_path.unlink()
    return row


def create_input_files() -> None:
    """Create the input videos, rig file and image directories in the working directory."""
    for camera in ("ir", "vi"):
        smoke_path = DATA_DIRECTORY / f"m3svd/smoke/{camera}.mp4"
        street_path = DATA_DIRECTORY / f"m3svd/scooters/{camera}.mp4"
        Path(f"{camera}.mp4").symlink_to(smoke_path)
        run_ffmpeg("-stream_loop", 9, "-i", smoke_path, "-c", "copy", f"long-{camera}.mp4")
        run_ffmpeg("-i", street_path, "-c", "copy", f"street-{camera}.mp4")
    hd_filter = "-vf", "scale=1920:1440,crop=1920:1080"
    run_ffmpeg("-i", "vi.mp4", *hd_filter, "-colorspace", "bt709", "-preset", "ultrafast", "hd.mp4")
    run_ffmpeg("-i", "ir.mp4", "-pix_fmt", "gray16le", "-c:v", "rawvideo", "raw.nut")
    Path("rig.toml").write_text(
        "[alignment]\nrgb_from_ir = [[0.995, 0.002, 2], [-0.002, 0.995, 2], [0, 0, 1]]\n"
        "ir_size_wh = [640, 480]\nrgb_size_wh = [640, 480]"
    )
    path_pairs = match_images(DATA_DIRECTORY / "msrs/train/ir", DATA_DIRECTORY / "msrs/train/vi")
    for pair_count in (100, 1000):
        for camera_index, camera in enumerate(("ir", "vi")):
            directory = Path(f"{camera}{pair_count}")
            directory.mkdir()
            for index in range(pair_count):
                image_path = path_pairs[index % len(path_pairs)][camera_index]
                (directory / f"{index}.jpg").symlink_to(image_path)


def make_commands() -> dict[str, list[str]]:
    """Return the argument list of each command, by label."""
    clip = "--cam0 ir.mp4 --cam1 vi.mp4"
    hd_clip = "--cam0 ir.mp4 --cam1 hd.mp4 --registered"
    hd_bag = "--cam0 ir.mp4 --cam1 hd.mcap#/fused --registered"
    stats = "--stats stats.json"
    null = f"--out null {stats}"
    msrs = shlex.quote(str(DATA_DIRECTORY / "msrs/train"))
    command_lines = {
        "--help (its MB is the parent's)": "--help",
        "stream, first frame": f"stream {clip} --out null --frames 1",
        "stream, smoke clip to null": f"stream {clip} {null}",
        "stream, ten times as long": f"stream --cam0 long-ir.mp4 --cam1 long-vi.mp4 {null}",
        "stream to MP4": f"stream {clip} --out a.mp4 {stats}",
        "stream to PNG": f"stream {clip} --out png/ --frames 200 {stats}",
        "stream, 1080p visible": f"stream {hd_clip} {null}",
        "stream, 16-bit and aligned": f"stream --cam0 raw.nut --cam1 vi.mp4 --rig rig.toml {null}",
        "stream to a bag, 1080p": f"stream {hd_clip} --out hd.mcap --frames 200 {stats}",
        "stream from a bag, 1080p": f"stream {hd_bag} {null}",
        "stream from JPEG directories": f"stream --cam0 ir1000 --cam1 vi1000 {null}",
        "stream, demo": f"stream --rig demo {null}",
        "fuse, 100 pairs": "fuse ir100 vi100 --out fused100",
        "fuse, 1,000 pairs": "fuse ir1000 vi1000 --out fused1000",
        "score, 100 pairs": "score fused100 ir100 vi100",
        "score, 1,000 pairs": "score fused1000 ir1000 vi1000",
        "calibrate, 100 pairs": "calibrate --cam0 ir100 --cam1 vi100 --out int8-100",
        "calibrate, 1,000 pairs": "calibrate --cam0 ir1000 --cam1 vi1000 --out int8-1000",
        "validate, 5 pairs": f"validate {clip} --frames 5",
        "validate, 50 pairs": f"validate {clip}",
        "align, 300 pairs": "align --cam0 street-ir.mp4 --cam1 street-vi.mp4",
        "record, 590 pairs": f"record {clip} --out recording",
        "train, 10 steps": f"train --data {msrs} --steps 10 --out run10",
        "train, 100 steps": f"train --data {msrs} --steps 100 --out run100",
    }
    return {label: make_cli_command(*shlex.split(line)) for label, line in command_lines.items()}


def benchmark_scoring() -> None:
    """Print the time that `score` takes for one pair."""
    thermal, visible = load_test_pairs("msrs")[0]
    common_metrics = ["EN", "SD", "SF", "MI", "SCD", "VIF", "Qabf", "SSIM"]
    calls = {
        "eight metrics": lambda: score(visible, thermal, visible, common_metrics),
        "all (target 45)": lambda: score(visible, thermal, visible),
    }
    print_table("Milliseconds to score one pair", [time_interleaved(calls)])


def main() -> None:
    """Measure the selected commands, the OpenCV baseline and `score`."""
    commands = make_commands()
    selected_labels = [label for label in commands if all(word in label for word in sys.argv[1:])]
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        create_input_files()
        measure_command("kernel cache warm-up", commands["stream, first frame"])
        rows = [measure_command(label, commands[label]) for label in selected_labels]
        baseline_command = [sys.executable, "-c", OPENCV_BASELINE_SCRIPT, "ir.mp4", "vi.mp4"]
        rows.append(measure_command("OpenCV loop, smoke clip", baseline_command))
    os.chdir(REPO_ROOT)  # Numba cannot compile if the working directory has been deleted.
    print_table("Commands, at 640x480 unless the label gives a size", rows)
    benchmark_scoring()


if __name__ == "__main__":
    main()
