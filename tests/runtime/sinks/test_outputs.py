"""RTSP and video outputs, their options, and the isolation of sinks from each other."""

import json
import resource
import subprocess
import threading
import time
from dataclasses import replace
from itertools import islice

import av
import numpy as np
import pytest

from duskfuse import Fuser, Stream
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.urls import add_credentials
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.sinks import h264
from duskfuse.runtime.sinks.base import Sink
from tests.helpers import (
    decode_video,
    find_executable,
    make_cli_command,
    probe_video,
    run_cli_in_process,
    run_expect_error,
    wait_until,
)
from tests.servers import CliProcess, RtspPublisher


def read_rtsp_frame(url, size):
    """Decode 1.5 s of the RTSP stream at `url` with the ffmpeg CLI, and return the last frame."""
    options = "-rtsp_transport", "tcp", "-analyzeduration", "1M", "-t", "1.5"
    return decode_video(add_credentials(url), size, *options)[-1]


def test_rtsp_output_has_correct_colors_before_and_after_server_restart(rtsp_server, add_cleanup):
    colors = np.array([[(30, 200, 40), (200, 50, 30)], [(20, 30, 210), (128, 128, 128)]], np.uint8)
    thermal = np.full((256, 320), 90, np.uint8)
    visible = colors.repeat(128, axis=0).repeat(160, axis=1)
    patch_centers = np.s_[64::128, 80::160]
    thermal_camera = add_cleanup(RtspPublisher(rtsp_server, "ir", lambda: thermal))
    visible_camera = add_cleanup(RtspPublisher(rtsp_server, "rgb", lambda: visible))
    source_options = "--cam0", thermal_camera.url, "--cam1", visible_camera.url, "--registered"
    output_options = "--out", rtsp_server.make_url("fused", "duskfuse"), "--bitrate", "1M"
    stream = add_cleanup(CliProcess("stream", *source_options, *output_options))
    expected = Fuser().fuse(thermal, visible)[patch_centers].astype(int)

    def has_expected_colors():
        actual = read_rtsp_frame(rtsp_server.make_url("fused"), (320, 256))[patch_centers]
        return np.abs(actual - expected).max() <= 5

    for connection_count in (1, 2):
        stream.wait_for_log(rf"(?s)(Publishing to.*){{{connection_count}}}")
        wait_until(has_expected_colors)
        rtsp_server.close()
        stream.wait_for_log(rf"(?s)(Cannot publish.*){{{connection_count}}}")
        rtsp_server.start()
    assert stream.stop() == 0
    assert "Zq9" not in stream.log  # Part of the password.


def test_reports_rejected_publisher_credentials_without_password(rtsp_server):
    urls = (
        rtsp_server.make_url("fused", "duskfuse", "wrong-Zq9"),
        rtsp_server.make_url("fused", "duskfuse", "unset"),
        rtsp_server.make_url("fused", "recorder"),  # This user may read but not publish.
    )
    for url in urls:
        error_line = run_expect_error("stream", "--rig", "demo", "--out", url)
        assert "rejected the credentials" in error_line
        assert "Zq9" not in error_line


def test_gstreamer_encoder_publishes_with_x264_element(rtsp_server):
    find_executable("gst-launch-1.0")
    size = 322, 256
    with Stream(rig="demo", size=size) as stream:
        (frame,) = islice(stream, 1)
    url = add_credentials(rtsp_server.make_url("gst", "duskfuse"))
    container = av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"})
    elements = "x264enc tune=zerolatency key-int-max={gop}"  # Replaces Jetson's encoder.
    encoder = h264.GStreamerH264Encoder(container, size, 30, None, elements)
    container.start_encoding()
    stop_event = threading.Event()

    def publish_frames():
        start_time = time.monotonic()
        while not stop_event.wait(1 / 30):
            encoder.write(replace(frame, time=time.monotonic() - start_time))

    thread = threading.Thread(target=publish_frames)
    thread.start()
    try:
        actual = read_rtsp_frame(rtsp_server.make_url("gst"), size)
        assert np.abs(actual - frame.fused.astype(int)).mean() < 3
    finally:
        stop_event.set()
        thread.join()
        encoder.close()


def test_video_has_requested_size_fps_and_bitrate(tmp_path):
    options = "--size", "320x180", "--fps", 10, "--bitrate", "100k", "--frames", 30
    run_cli_in_process("stream", "--rig", "demo", "--out", tmp_path / "a.mp4", *options)
    video_info = probe_video(tmp_path / "a.mp4")
    assert (video_info["width"], video_info["height"]) == (320, 180)
    assert video_info["avg_frame_rate"] == "10/1"
    assert 50e3 < int(video_info["bit_rate"]) < 150e3


def test_segments_rotate_with_unique_names_within_size_limit(tmp_path):
    unrelated_path = tmp_path / "road-notes.mp4"
    unrelated_path.write_text("not a segment")
    output_options = "--out", tmp_path / "road.mp4", "--segment", 1
    command = "stream", "--rig=demo", "--size=160x128", *output_options
    for _ in range(2):
        run_cli_in_process(*command, "--frames", 75)
    segment_paths = sorted(tmp_path.glob("road-2*.mp4"))
    frame_counts = sorted(probe_video(path)["nb_read_frames"] for path in segment_paths)
    assert frame_counts == ["15"] * 2 + ["30"] * 4

    max_total_bytes = 2.5 * segment_paths[0].stat().st_size
    run_cli_in_process(*command, "--frames", 300, "--keep-gb", max_total_bytes / 1e9)
    total_bytes = sum(path.stat().st_size for path in tmp_path.glob("road-2*.mp4"))
    assert max_total_bytes / 3 < total_bytes <= max_total_bytes
    assert unrelated_path.exists()
    assert not segment_paths[0].exists()


@pytest.mark.parametrize(
    ("outputs", "option"),
    [
        (["frames/"], "--keep-gb=1"),
        (["a.mp4", "frames/"], "--keep-gb=1"),
        (["a.mcap"], "--keep-gb=1"),
        (["frames/"], "--segment=5"),
        (["null"], "--bitrate=1M"),
        (["a.mp4"], "--out-password-env=HOME"),
    ],
)
def test_rejects_option_that_does_not_apply_to_outputs(tmp_path, outputs, option):
    output_options = [f"--out={output}" for output in outputs]
    error_line = run_expect_error("stream", "--rig=demo", *output_options, option, cwd=tmp_path)
    assert option.partition("=")[0] in error_line
    assert not list(tmp_path.iterdir())


def test_full_disk_does_not_stop_other_sinks(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    stats_path = tmp_path / "a.json"
    output_options = "--out", tmp_path / "a.mp4", "--out", "null", "--stats", stats_path
    result = subprocess.run(
        make_cli_command("stream", "--rig=demo", *output_options),
        preexec_fn=limit_file_size,
        capture_output=True,
    )
    assert result.returncode == 1
    assert b"Continuing without" in result.stderr
    assert json.loads(stats_path.read_text())["frames_out"] == 300


def test_blocked_sink_does_not_stall_live_cameras(cameras):
    unblock_event = threading.Event()
    blocked_sink = Sink()
    blocked_sink.name = "blocked"
    blocked_sink.is_realtime = True
    blocked_sink.write = lambda frame: unblock_event.wait()
    written_frames = []
    healthy_sink = Sink()
    healthy_sink.write = written_frames.append
    job = RigJob(Rig(), lambda _: Stream(*(camera.url for camera in cameras), registered=True))
    job.run([blocked_sink, healthy_sink], 60, show_progress=False)
    unblock_event.set()
    assert len(written_frames) == 60
    assert job.get_status()["sinks"]["blocked"]["dropped"] >= 40
