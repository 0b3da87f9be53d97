import json
import threading

import numpy as np
import pytest

from duskfuse import Stream, serve
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.service import job
from tests.helpers import probe_video, wait_until, write_pairs
from tests.servers import find_free_port, send_request

RIG_NAMES = "gate", "yard"
FRAME_COUNT = 8
MARKER_BGR = 255, 0, 255
MARKER_ROW_COUNT = 4


@pytest.fixture
def site_path(tmp_path):
    write_pairs(tmp_path, FRAME_COUNT)
    rig_tables = [
        f"[rigs.{name}]\nir.source = 'ir'\nrgb.source = 'vi'\n"
        f"output.out = ['{name}/', '{name}.mp4']\n"
        for name in RIG_NAMES
    ]
    path = tmp_path / "site.toml"
    path.write_text("".join(rig_tables))
    return path


def draw_marker(frame):
    frame.fused[:MARKER_ROW_COUNT] = MARKER_BGR


def read_marker_flags(site_path, rig_name):
    """Return whether each output frame has the marker, and check that nothing else changed."""
    directory = site_path.parent
    actual = np.array([read_image(path) for path in sorted((directory / rig_name).glob("*.png"))])
    expected = np.array([frame.fused for frame in Stream(directory / "ir", directory / "vi")])
    assert np.array_equal(actual[:, MARKER_ROW_COUNT:], expected[:, MARKER_ROW_COUNT:])
    assert probe_video(directory / f"{rig_name}.mp4")["nb_read_frames"] == str(FRAME_COUNT)
    return [bool((image[:MARKER_ROW_COUNT] == MARKER_BGR).all()) for image in actual]


def test_sinks_receive_the_frame_that_the_callback_modified(site_path):
    calls = []

    def handle_frame(rig_name, frame):
        calls.append((rig_name, frame.index))
        draw_marker(frame)

    serve(site_path, on_frame=handle_frame)
    assert sorted(calls) == [(name, index) for name in RIG_NAMES for index in range(FRAME_COUNT)]
    for rig_name in RIG_NAMES:
        assert read_marker_flags(site_path, rig_name) == [True] * FRAME_COUNT


@pytest.mark.parametrize("error", [ValueError("rtsp://admin:Zq9@camera/"), SystemExit(1)])
def test_callback_exception_is_logged_once_and_discards_the_changes(site_path, caplog, error):
    def handle_frame(rig_name, frame):
        draw_marker(frame)
        if rig_name == "gate" and frame.index % 2:
            raise error

    stats_path = site_path.with_name("stats.json")
    serve(str(site_path), handle_frame, stats=stats_path)
    assert read_marker_flags(site_path, "gate") == [True, False] * 4
    assert read_marker_flags(site_path, "yard") == [True] * FRAME_COUNT
    assert caplog.text.count("on_frame raised for gate") == 1
    assert "in handle_frame" in caplog.text
    assert "Zq9" not in caplog.text
    gate_status, _ = json.loads(stats_path.read_text())["rigs"]
    assert gate_status["callback"] == {"up": False, "errors": 4, "missed": 4}


def test_hung_callback_does_not_block_recorded_input(site_path, caplog, monkeypatch):
    monkeypatch.setattr(job, "RECORDED_CALLBACK_TIMEOUT_SECONDS", 1)
    unblock_event = threading.Event()

    def handle_frame(rig_name, frame):
        draw_marker(frame)
        if rig_name == "gate" and frame.index == 3:
            unblock_event.wait()

    serve(site_path, handle_frame)
    unblock_event.set()
    assert read_marker_flags(site_path, "gate") == [True] * 3 + [False] * 5
    assert read_marker_flags(site_path, "yard") == [True] * FRAME_COUNT
    assert "on_frame timed out after 1 s for gate" in caplog.text


def test_live_rig_stays_healthy_while_the_callback_hangs_and_recovers(cameras, tmp_path):
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        f'monitor = {port}\n[rigs.gate]\nregistered = true\noutput.out = "gate.mp4"\n'
        f'ir.source = "{cameras[0].url}"\nrgb.source = "{cameras[1].url}"'
    )
    called_event = threading.Event()
    unblock_event = threading.Event()
    stop_event = threading.Event()

    def block_callback(_rig_name, _frame):
        called_event.set()
        unblock_event.wait()

    def read_metric(name):
        lines = send_request(address, "/metrics")[1].decode().splitlines()
        (sample,) = [line for line in lines if line.startswith(f"duskfuse_{name}{{")]
        return float(sample.split()[-1])

    thread = threading.Thread(
        target=serve, args=(site_path, block_callback), kwargs={"stop": stop_event}
    )
    thread.start()
    try:
        wait_until(called_event.is_set)
        wait_until(lambda: read_metric("callback_missed_frames_total") > 45)
        assert read_metric("callback_up") == 0
        wait_until(lambda: send_request(address, "/healthz")[0] == 200)
        unblock_event.set()
        wait_until(lambda: read_metric("callback_up") == 1)
    finally:
        stop_event.set()
        unblock_event.set()
        thread.join()
    # Frames from before the visible camera connected are in gate-early.mp4.
    video_paths = tmp_path.glob("gate*.mp4")
    assert sum(int(probe_video(path)["nb_read_frames"]) for path in video_paths) > 45
