"""RTSP and HTTP cameras, against real servers on loopback."""

import functools
import http.server
import json
import signal
import socket
import sys
import threading
import time
from itertools import islice

import cv2
import numpy as np
import pytest

from duskfuse import Stream
from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.cameras.sources.network import NetworkCamera
from tests import servers
from tests.helpers import read_until, run_expect_error, run_ffmpeg, wait_until
from tests.servers import PASSWORD, CliProcess, make_scene_renderer

# URL encoding leaves this substring of `PASSWORD` unchanged, so it reveals a leak in either form.
PASSWORD_MARKER = "Zq9"
MJPEG_FPS = 10

# This is the duskfuse command, except that the first alignment search repeats indefinitely. Any
# signal after the printed line therefore arrives while the real search is running.
ENDLESS_SEARCH_SCRIPT = """
from contextlib import suppress

from duskfuse import InputError
from duskfuse.cli import main
from duskfuse.runtime.alignment.estimate import drift_monitor

align_from_edges = drift_monitor.align_from_edges

def repeat_search(*args):
    print("Search started", flush=True)
    while True:
        with suppress(InputError):
            align_from_edges(*args)

drift_monitor.align_from_edges = repeat_search
main()
"""


def test_rtsp_cameras_recover_after_server_restart_and_suspension(
    rtsp_server, cameras, add_cleanup, caplog
):
    caplog.set_level("INFO")
    frames = add_cleanup(iter(Stream(*(camera.url for camera in cameras), registered=True)))
    first_frame = read_until(frames, lambda frame: frame.aligned)
    expected_color = make_scene_renderer(False)().mean((0, 1))
    assert np.abs(first_frame.bgr.mean((0, 1)) - expected_color).max() < 3

    def assert_recovery(start_outage, end_outage):
        start_outage()
        outage_frame = read_until(frames, lambda frame: not frame.thermal and not frame.visible)
        read_until(frames, lambda frame: frame.time > outage_frame.time + 1)
        end_outage()
        recovery_time = time.monotonic()
        # The first fused frame must not be one that was buffered during the outage.
        assert read_until(frames, lambda frame: frame.aligned).time > recovery_time - 0.3

    assert_recovery(rtsp_server.close, rtsp_server.start)
    assert_recovery(
        lambda: rtsp_server.process.send_signal(signal.SIGSTOP),
        lambda: rtsp_server.process.send_signal(signal.SIGCONT),
    )
    assert "is lost" in caplog.text
    assert PASSWORD_MARKER not in caplog.text


def test_keeps_output_size_after_corrupt_packets_and_resolution_change(cameras, add_cleanup):
    thermal, visible = cameras
    frames = add_cleanup(iter(Stream(thermal.url, visible.url, registered=True)))
    read_until(frames, lambda frame: frame.aligned)
    thermal.should_corrupt_packets = True
    read_until(frames, lambda frame: not frame.aligned)
    thermal.should_corrupt_packets = False
    visible.render_image = make_scene_renderer(False, (640, 360))
    resized_frame = read_until(frames, lambda frame: frame.aligned and len(frame.bgr) == 360)
    assert resized_frame.fused.shape == (256, 320, 3)


@pytest.mark.usefixtures("cameras")
def test_reads_password_from_environment(rtsp_server, tmp_path, add_cleanup, monkeypatch):
    credentials = 'user = "recorder"\npassword_env = "CAMERA"'
    camera_tables = [
        f'[{key}]\nsource = "rtsp://127.0.0.1:{rtsp_server.port}/{key}"\n{credentials}\n'
        for key in ("ir", "rgb")
    ]
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text("registered = true\n" + "".join(camera_tables))
    assert "not set" in run_expect_error("stream", "--rig", rig_path, "--out", "null")
    monkeypatch.setenv("CAMERA", PASSWORD)
    read_until(add_cleanup(iter(Stream(rig=rig_path))), lambda frame: frame.aligned)


def test_reports_rejected_credentials_at_startup(rtsp_server, cameras):
    url = rtsp_server.make_url("ir", password=f"wrong-{PASSWORD_MARKER}")
    message = run_expect_error("stream", "--cam0", url, "--cam1", cameras[1].url, "--out", "null")
    assert "rejected the credentials" in message
    assert PASSWORD_MARKER not in message


def test_sigint_stops_stream_when_cameras_connect_but_never_respond(add_cleanup, tmp_path):
    listener = add_cleanup(socket.create_server(("127.0.0.1", 0)))
    url = f"rtsp://a:{PASSWORD_MARKER}@127.0.0.1:{listener.getsockname()[1]}/x"
    stats_path = tmp_path / "stats.json"
    output_options = "--out", f"{tmp_path}/out/", "--stats", stats_path
    process = add_cleanup(CliProcess("stream", "--cam0", url, "--cam1", url, *output_options))
    wait_until((tmp_path / "out/000002.png").exists)
    assert process.stop() == 0
    stats_text = stats_path.read_text()
    assert json.loads(stats_text)["frames_fused"] == 0
    assert PASSWORD_MARKER not in stats_text + process.log


class MjpegRequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serves .mp4 files from its directory, and an MJPEG stream on every other path."""

    def do_GET(self):
        if self.path.endswith(".mp4"):
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        render_image = make_scene_renderer(self.path == "/ir")
        deadline = time.monotonic()
        for _ in range(100):
            jpeg = cv2.imencode(".jpg", render_image())[1].tobytes()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            try:
                self.wfile.write(header.encode() + jpeg + b"\r\n")
            except ConnectionError:  # The test has closed its stream.
                return
            deadline += 1 / MJPEG_FPS
            time.sleep(max(0, deadline - time.monotonic()))


@pytest.fixture
def http_url(tmp_path):
    """The base URL of a `MjpegRequestHandler` server whose directory is `tmp_path`."""
    handler = functools.partial(MjpegRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_mjpeg_frames_are_timed_by_arrival(http_url, tmp_path, add_cleanup):
    camera = NetworkCamera(f"{http_url}/ir", CameraConfig(), tmp_path)
    captures = add_cleanup(camera.iter_captures())
    for _ in range(3):
        capture = read_until(captures, lambda capture: not capture.fault)
        assert capture.time == capture.arrival_time


def test_measures_frame_rate_of_mjpeg_cameras(http_url, add_cleanup):
    stream = Stream(f"{http_url}/ir", f"{http_url}/rgb", registered=True)
    frames = add_cleanup(iter(stream))
    for _ in range(15):
        read_until(frames, lambda frame: frame.aligned)
    # Scheduling delays disturb the estimate temporarily, so the test waits for it to converge.
    read_until(frames, lambda _: stream.fps == pytest.approx(MJPEG_FPS, rel=0.25))


def test_plays_file_on_web_server_only_once(http_url, clips, tmp_path):
    for clip in clips:
        run_ffmpeg("-i", clip, "-c", "copy", "-movflags", "faststart", tmp_path / clip.name)
    stream = Stream(*(f"{http_url}/{clip.name}" for clip in clips), registered=True)
    aligned_frames = (frame for frame in stream if frame.aligned)
    # The clips have 40 frames. Reading at most 41 makes a looping stream fail instead of hang.
    assert 10 < len(list(islice(aligned_frames, 41))) <= 40


def test_sigint_during_alignment_search_exits_cleanly(cameras, add_cleanup, monkeypatch):
    monkeypatch.setattr(
        servers,
        "make_cli_command",
        lambda *args: [sys.executable, "-c", ENDLESS_SEARCH_SCRIPT, *args],
    )
    process = add_cleanup(
        CliProcess("stream", "--cam0", cameras[0].url, "--cam1", cameras[1].url, "--out=null")
    )
    process.wait_for_log("Aligning them now")
    process.wait_for_log("Search started")
    assert process.stop() == 0
    # Only an exception can end the search, and the thread would then print a traceback.
    assert "Traceback" not in process.log
