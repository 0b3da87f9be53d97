"""CPU time of `duskfuse stream` against FFmpeg's lighten blend of the same files.

Arguments select the cases whose name contains any of them. If the environment variable CLIPS names
a directory, the encoded input videos are cached there.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import print_table
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.sinks.h264 import X264_OPTIONS
from tests.helpers import DATA_DIRECTORY, find_executable, make_cli_command, run_ffmpeg


class VideoFormat(NamedTuple):
    """The frame size, FFmpeg encoder options and file extension of a visible input video."""

    size: Size
    encoder_options: str
    extension: str


class StreamCase(NamedTuple):
    """The inputs and options of one measured stream."""

    visible_format: str  # a key of `VISIBLE_FORMATS`
    thermal_filename: str
    stream_options: str
    extra_alignment_toml: str = ""


CLIP_FRAME_COUNT = 295
LOOP_COUNT = 6
TOTAL_FRAME_COUNT = CLIP_FRAME_COUNT * LOOP_COUNT
# The width, height, x and y of the thermal camera's view within a 1080p visible frame.
THERMAL_ROI_1080P = 1306, 980, 300, 50
H264_OPTIONS = "-c:v libx264 -preset veryfast -crf 23 -colorspace bt709"
VISIBLE_FORMATS = {
    "1080p": VideoFormat((1920, 1080), H264_OPTIONS, "mp4"),
    "H.265": VideoFormat((1920, 1080), "-c:v libx265 -preset ultrafast -colorspace bt709", "mp4"),
    "MJPEG": VideoFormat((1920, 1080), "-c:v mjpeg -pix_fmt yuvj422p -q:v 5", "mkv"),
    "4 MP": VideoFormat((2688, 1520), H264_OPTIONS, "mp4"),
    "4K": VideoFormat((3840, 2160), H264_OPTIONS, "mp4"),
}
CASES = {
    "1080p to null": StreamCase("1080p", "ir.mp4", "--out null"),
    "1080p to MP4": StreamCase("1080p", "ir.mp4", "--out duskfuse.mp4 --overwrite"),
    "--size 1280x720": StreamCase("1080p", "ir.mp4", "--out null --size 1280x720"),
    "--fps 5": StreamCase("1080p", "ir.mp4", "--out null --fps 5"),
    "Parallax": StreamCase("1080p", "ir.mp4", "--out null", "parallax_px = [48, 0]"),
    "Raw thermal": StreamCase("1080p", "raw.nut", "--out null"),
    **{name: StreamCase(name, "ir.mp4", "--out null") for name in ("H.265", "MJPEG", "4 MP", "4K")},
}


def measure_cpu_seconds(arguments: list[str]) -> float:
    """Run `arguments` and return the user plus system CPU time. Raise RuntimeError on failure."""
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        exit_code = os.waitstatus_to_exitcode(wait_status)
        raise RuntimeError(f"{shlex.join(arguments)} failed with exit code {exit_code}.")
    return usage.ru_utime + usage.ru_stime


def encode_looped_clip(
    path: Path, camera: str, filters: str, encoder_options: str, frame_count: int
) -> None:
    """Encode `frame_count` frames of the clip of `camera` to `path`, unless `path` exists.

    The frames are looped to `TOTAL_FRAME_COUNT`, so that startup is a small part of the CPU time.
    """
    if path.exists():
        return
    clip_path = DATA_DIRECTORY / f"m3svd/scooters/{camera}.mp4"
    unlooped_path = path.with_stem("once")
    output_options = "-frames:v", frame_count, "-vf", filters, *encoder_options.split()
    run_ffmpeg("-y", "-i", clip_path, *output_options, unlooped_path)
    repeat_count = TOTAL_FRAME_COUNT // frame_count - 1
    run_ffmpeg("-stream_loop", repeat_count, "-i", unlooped_path, "-c", "copy", path)


def measure_case(case: StreamCase) -> dict[str, float]:
    """Return the CPU milliseconds per input frame of duskfuse and FFmpeg, and their ratio.

    The input and output files of `case` are written to the working directory.
    """
    video_format = VISIBLE_FORMATS[case.visible_format]
    width, height = video_format.size
    # Scale the ROI to the frame height, and round to even values for chroma subsampling.
    roi_width, roi_height, roi_x, roi_y = (
        round(value * height / 2160) * 2 for value in THERMAL_ROI_1080P
    )

    visible_path = Path(f"{case.visible_format}.{video_format.extension}")
    visible_filters = (
        f"split[a][b];[a]scale={width}:{height}[a];[b]scale={roi_width}:{roi_height}[b];"
        f"[a][b]overlay={roi_x}:{roi_y}"
    )
    frame_count = CLIP_FRAME_COUNT if case.visible_format == "1080p" else CLIP_FRAME_COUNT // 5
    encode_looped_clip(
        visible_path, "vi", visible_filters, video_format.encoder_options, frame_count
    )
    thermal_path = Path(case.thermal_filename)
    is_raw = case.thermal_filename.endswith("nut")
    thermal_options = "-pix_fmt gray16le -c:v rawvideo" if is_raw else "-c:v libx264"
    encode_looped_clip(thermal_path, "ir", "scale=384:288", thermal_options, CLIP_FRAME_COUNT)

    scale = roi_width / 384
    Path("rig.toml").write_text(
        "[alignment]\n"
        f"rgb_from_ir = [[{scale}, 0, {roi_x + 1}], [0, {scale}, {roi_y + 1}], [0, 0, 1]]\n"
        "ir_size_wh = [384, 288]\n"
        f"rgb_size_wh = [{width}, {height}]\n"
        f"{case.extra_alignment_toml}"
    )
    input_options = "--cam0", thermal_path, "--cam1", visible_path, "--rig", "rig.toml"
    duskfuse_command = make_cli_command("stream", *input_options, *case.stream_options.split())
    measure_cpu_seconds([*duskfuse_command, "--frames", "2"])  # Warm up the kernel cache.

    blend_filters = (
        f"[0]scale={roi_width}:{roi_height}:flags=bilinear,"
        f"pad={width}:{height}:{roi_x}:{roi_y}[a];[1][a]blend=c0_mode=lighten"
    )
    if "mp4" in case.stream_options:
        output_options = (
            f"-c:v libx264 -preset {X264_OPTIONS['preset']} -tune {X264_OPTIONS['tune']} "
            "-crf 20 -g 30 -y ffmpeg.mp4"
        )
    else:
        output_options = "-f null -"
    ffmpeg_command = [find_executable("ffmpeg"), "-i", str(thermal_path), "-i", str(visible_path)]
    ffmpeg_command += ["-filter_complex", blend_filters, *output_options.split()]

    duskfuse_ms = 1000 * measure_cpu_seconds(duskfuse_command) / TOTAL_FRAME_COUNT
    ffmpeg_ms = 1000 * measure_cpu_seconds(ffmpeg_command) / TOTAL_FRAME_COUNT
    return {"duskfuse": duskfuse_ms, "FFmpeg": ffmpeg_ms, "Ratio": duskfuse_ms / ffmpeg_ms}


def main() -> None:
    """Measure the selected cases."""
    keywords = sys.argv[1:] or [""]
    selected_names = [name for name in CASES if any(keyword in name for keyword in keywords)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(os.getenv("CLIPS") or temporary_directory)
        rows = [{"Case": name} | measure_case(CASES[name]) for name in selected_names]
    print_table("CPU milliseconds per input frame, including startup", rows)


if __name__ == "__main__":
    main()
