import io
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from duskfuse.cli import cli
from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.commands.entry_point import invoke_command
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import resize_image, to_bgr

REPO_ROOT = Path(__file__).parents[1]
DEPENDENCY_DIRECTORY = REPO_ROOT / ".venv/test-dependencies"
DATA_DIRECTORY = Path(os.getenv("DUSKFUSE_DATA", REPO_ROOT.parent / "shared/data"))


def find_executable(name):
    return shutil.which(name) or str(get_test_dependency(f"conda/bin/{name}"))


def get_test_dependency(name):
    path = DEPENDENCY_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"needs {name}: run .ci/test-dependencies")
    return path


def make_cli_command(*args):
    return [sys.executable, "-m", "duskfuse", *map(str, args)]


def run_cli(*args, **options):
    """Run a duskfuse command that must succeed in a subprocess, and return its result."""
    result = _run_subprocess(args, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_cli_in_process(*args, cwd="."):
    """`run_cli` without the cost of starting an interpreter."""
    result = _run_in_process(args, cwd)
    assert result.returncode == 0, result.stderr
    return result


def run_expect_error(*args, cwd="."):
    """Run a failing duskfuse command in this process, and return its one-line error."""
    return _extract_error_line(_run_in_process(args, cwd))


def run_subprocess_expect_error(*args, **options):
    """`run_expect_error` for tests of process state: limits, environment, native libraries."""
    return _extract_error_line(_run_subprocess(args, **options))


def _run_subprocess(args, **options):
    command = make_cli_command(*args)
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def _run_in_process(args, cwd):
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.chdir(cwd)
        patch.setattr(logging.root, "handlers", [*logging.root.handlers, logging.StreamHandler()])
        exit_code = invoke_command(cli, list(map(str, args)))
    return subprocess.CompletedProcess(args, exit_code, stdout.getvalue(), stderr.getvalue())


def _extract_error_line(result):
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Using ")]
    assert result.returncode != 0
    assert len(lines) == 1 and lines[0].startswith("error: "), result.stderr
    return lines[0]


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def read_until(frames, condition, timeout_seconds=20):
    """Return the first of `frames` that satisfies `condition`."""
    deadline = time.monotonic() + timeout_seconds
    for frame in frames:
        if condition(frame):
            return frame
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
    pytest.fail("the stream ended")


def collect_frames(frames, duration_seconds):
    """Return the `frames` that arrive within `duration_seconds`. Fail if there are none."""
    deadline = time.monotonic() + duration_seconds
    collected = []
    for frame in frames:
        if time.monotonic() >= deadline:
            assert collected, f"no frame arrived within {duration_seconds} s"
            return collected
        collected.append(frame)
    pytest.fail("the stream ended")


def render_demo_pair(index, size=(160, 128)):
    thermal = render_demo_frame(3 * index, is_thermal=True)
    visible = render_demo_frame(3 * index, is_thermal=False)
    return resize_image(thermal, size), resize_image(visible, size)


def make_raw_frame(seed=0, size=(160, 120), has_scene=True):
    """Return the demo's thermal image as raw counts: 8 per level, with noise of sigma 4."""
    ir = render_demo_pair(0, size)[0] * 8.0 * has_scene
    return np.random.default_rng(seed).normal(7000 + ir, 4).astype(np.uint16)


def make_noise_image(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def compute_max_difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).max()


def write_pairs(directory, count, size=(160, 128), step=1):
    for name in ("ir", "vi"):
        (directory / name).mkdir(parents=True)
    for index in range(count):
        for name, image in zip(("ir", "vi"), render_demo_pair(index * step, size), strict=True):
            write_image(directory / name / f"{index}.png", image)
    return directory / "ir", directory / "vi"


def write_video(path, images, fps=30, times=None, **options):
    import av

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), {"crf": "8"}
        )
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 90000)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(to_bgr(image), format="bgr24")
            frame.pts = round(90000 * (times[index] if times else index / fps))
            frame.time_base = stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def run_ffmpeg(*args):
    arguments = [find_executable("ffmpeg"), "-v", "error", *map(str, args)]
    return subprocess.run(arguments, capture_output=True, check=True, timeout=60).stdout


def probe_video(path):
    """Return ffprobe's description of the first stream in `path`."""
    arguments = [find_executable("ffprobe"), "-count_frames", "-show_streams", "-of", "json", path]
    return json.loads(subprocess.run(arguments, capture_output=True).stdout)["streams"][0]


def decode_video(path, size, *options):
    scaler_options = "-sws_flags", "accurate_rnd+full_chroma_int"
    raw = run_ffmpeg(
        *options, "-i", path, *scaler_options, "-f", "rawvideo", "-pix_fmt", "bgr24", "-"
    )
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)
