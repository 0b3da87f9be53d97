import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from duskfuse import Stream
from duskfuse.runtime.core.image_files import read_image
from tests.helpers import (
    decode_video,
    find_executable,
    make_cli_command,
    probe_video,
    run_cli_in_process,
    run_expect_error,
    run_subprocess_expect_error,
    wait_until,
    write_pairs,
)

EXIT_TIMEOUT_SECONDS = 60


def make_source_options(source_paths):
    return "--cam0", source_paths[0], "--cam1", source_paths[1]


def test_module_entry_point_fuses_every_frame_of_real_video(data_directory, tmp_path):
    source_paths = data_directory / "m3svd/smoke/ir.mp4", data_directory / "m3svd/smoke/vi.mp4"
    video_path = tmp_path / "fused.mp4"
    stats_path = tmp_path / "stats.json"
    arguments = [*make_source_options(source_paths), "--out", video_path, "--stats", stats_path]
    subprocess.run([sys.executable, "-m", "runtime.stream", *arguments], check=True)

    expected = {"codec_name": "h264", "nb_read_frames": "590", "avg_frame_rate": "30/1"}
    assert expected.items() <= probe_video(video_path).items()
    stats = json.loads(stats_path.read_text())
    assert stats["frames_out"] == 590
    assert stats["fps"] > 0
    assert 0 < stats["latency_ms"]["p50"] <= stats["latency_ms"]["p99"]
    decoded = decode_video(video_path, (640, 480), "-t", "0.1")[0]
    fused = next(iter(Stream(*source_paths))).fused
    assert np.abs(decoded.mean((0, 1)) - fused.mean((0, 1))).max() < 1


@pytest.mark.parametrize("size", [(160, 128), (161, 127)])
def test_all_output_formats_receive_the_same_frames(tmp_path, size, caplog):
    caplog.set_level(logging.INFO, "duskfuse")
    source_paths = write_pairs(tmp_path, 5, size)
    video_directory = tmp_path / "néw directory"
    video_paths = [video_directory / name for name in ("a.MP4", "a.mkv", "a.ts", "a.mov")]
    output_options = [f"--out={sink}" for sink in (*video_paths, f"{tmp_path}/png/", "null")]
    result = run_cli_in_process("stream", *make_source_options(source_paths), *output_options)

    assert "5 frames" in result.stderr
    expected = np.stack([frame.fused for frame in Stream(*source_paths)])
    png_images = [read_image(path) for path in sorted(tmp_path.glob("png/*.png"))]
    assert np.array_equal(png_images, expected)
    for video_path in video_paths:
        decoded = decode_video(video_path, size)
        assert decoded.shape == expected.shape
        assert np.abs(decoded.astype(int) - expected).mean() < 2.5


def test_replaces_outputs_only_with_overwrite_and_never_replaces_sources(clips, tmp_path):
    existing_path = tmp_path / "old.mp4"
    existing_path.write_text("original content")
    link_path = tmp_path / "link.mp4"
    link_path.hardlink_to(clips[0])
    source_bytes = clips[0].read_bytes()
    arguments = "stream", *make_source_options(clips)

    assert "--overwrite" in run_expect_error(*arguments, "--out", existing_path)
    assert "--overwrite" in run_expect_error(*arguments, "--out", "null", "--stats", existing_path)
    overwrite_arguments = *arguments, "--overwrite"
    assert "input" in run_expect_error(*overwrite_arguments, "--out", link_path)
    assert "input" in run_expect_error(*overwrite_arguments, "--out", "null", "--stats", clips[0])
    error = run_expect_error(*overwrite_arguments, "--cam0", "missing.mp4", "--out", existing_path)
    assert "exist" in error
    assert "missing.mp4" in error
    assert existing_path.read_text() == "original content"
    assert clips[0].read_bytes() == source_bytes

    run_cli_in_process(*overwrite_arguments, "--out", existing_path, "--frames", 3)
    assert probe_video(existing_path)["nb_read_frames"] == "3"


def test_overwriting_directory_removes_old_frames_and_preserves_other_files(clips, tmp_path):
    for name in ("000009.png", "unrelated.png"):
        (tmp_path / name).touch()
    arguments = "stream", *make_source_options(clips), "--out", f"{tmp_path}/"
    run_cli_in_process(*arguments, "--frames", 1, "--overwrite")
    file_names = sorted(path.name for path in tmp_path.iterdir())
    assert file_names == ["000000.png", "frames.csv", "unrelated.png"]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_video_is_decodable_after_termination_signal(tmp_path, signal_number, suffix):
    video_path = tmp_path / f"a{suffix}"
    # The PNG files record how many frames the stream has produced.
    frame_directory = tmp_path / "frames"
    output_options = "--out", video_path, "--out", f"{frame_directory}/"
    command = make_cli_command("stream", "--rig", "demo", "--frames", 9999, *output_options)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until((frame_directory / "000050.png").exists)
            process.send_signal(signal_number)
            _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert "Traceback" not in stderr
    png_count = len(list(frame_directory.glob("*.png")))
    assert int(probe_video(video_path)["nb_read_frames"]) >= png_count - 15


def test_full_disk_produces_one_line_error_and_decodable_video(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    video_path = tmp_path / "a.mp4"
    assert "Cannot write" in run_subprocess_expect_error(
        "stream", "--rig=demo", "--bitrate=1M", "--out", video_path, preexec_fn=limit_file_size
    )
    # At 1 Mbit/s, 300 kB hold about two seconds of video.
    assert int(probe_video(video_path)["nb_read_frames"]) > 45


def test_missing_cameras_error_suggests_demo_rig():
    error = run_expect_error("stream", "--cam0", "ir", "--cam1", "rgb", "--out", "null")
    assert "--rig demo" in error


def test_breaking_out_of_iteration_stops_reader_threads(clips):
    stream = Stream(*clips, threads=1)
    initial_threads = set(threading.enumerate())
    reader_threads = set()
    for _ in stream:
        reader_threads = set(threading.enumerate()) - initial_threads
        break
    assert reader_threads
    assert not set(threading.enumerate()) - initial_threads


def test_window_displays_frames_and_closes_on_q_key():
    xvfb_options = "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "640x512x24"
    xvfb_command = [find_executable("Xvfb"), *xvfb_options]
    with subprocess.Popen(xvfb_command, stdout=subprocess.PIPE, text=True) as x_server:
        display = f":{x_server.stdout.readline().strip()}"
        environment = os.environ | {"DISPLAY": display}
        stream_command = make_cli_command("stream", "--rig", "demo", "--out", "window")
        stream_process = subprocess.Popen(stream_command, env=environment)

        def is_frame_displayed():
            screenshot = decode_video(display, (640, 512), "-f", "x11grab", "-t", "0.04")[0]
            return screenshot[240:280, 200:240].mean() > 150

        try:
            wait_until(is_frame_displayed)
            key_command = [find_executable("xdotool"), "mousemove", "99", "99", "key", "q"]
            subprocess.run(key_command, env=environment)
            assert stream_process.wait(EXIT_TIMEOUT_SECONDS) == 0
        finally:
            stream_process.kill()
            x_server.terminate()


def test_window_without_display_produces_one_line_error():
    environment = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    arguments = "stream", "--rig", "demo", "--out", "window"
    assert "Cannot open a window" in run_subprocess_expect_error(*arguments, env=environment)
