"""Sinks never lose frames or files without reporting it."""

import json
import math
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import datetime, timezone
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest

from duskfuse import DuskfuseError, Pipeline, Stream
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.endpoint import RESPONSE_TIMEOUT_SECONDS
from duskfuse.runtime.pipeline.timestamp import format_timestamp
from duskfuse.runtime.sinks import sink_worker
from duskfuse.runtime.sinks.base import Sink, SinkClosedError
from duskfuse.runtime.sinks.fan_out import FanOut
from duskfuse.runtime.sinks.rtsp import HEARTBEAT_INTERVAL_SECONDS
from duskfuse.runtime.sinks.segments import SegmentSink, SegmentStore
from duskfuse.runtime.sinks.video import VideoSink
from tests.helpers import (
    find_executable,
    make_cli_command,
    probe_video,
    render_demo_pair,
    run_cli_in_process,
    run_expect_error,
    wait_until,
)
from tests.servers import CliProcess, send_request

SMALL_DEMO_COMMAND = "stream", "--rig=demo", "--size=160x128"
STAMP_NS = 1_798_884_900 * 10**9  # 2027-01-02 10:15:00 UTC.


@pytest.fixture(scope="module")
def frames():
    return list(islice(Stream(rig="demo", size=(160, 128)), 50))


def wait_for_health_status(process, expected_status):
    wait_until(lambda: send_request(process.address, "/healthz")[0] == expected_status)


def test_size_limit_never_deletes_an_input(clips, tmp_path):
    input_path = tmp_path / "road-20200101T000000Z.mp4"  # Named like a segment of the output.
    input_path.write_bytes(clips[1].read_bytes())
    output_options = "--out", tmp_path / "road.mp4", "--keep-gb", 1e-6, "--segment", 1
    run_cli_in_process("stream", "--cam0", clips[0], "--cam1", input_path, *output_options)
    run_cli_in_process(*SMALL_DEMO_COMMAND, "--frames", 40, *output_options)
    assert input_path.read_bytes() == clips[1].read_bytes()


def test_deletes_segments_in_write_order_regardless_of_timestamps(frames, tmp_path):
    def record_segment(year, max_total_bytes):
        base_path = tmp_path / "road.mp4"
        existing_paths = set(tmp_path.glob("*.mp4"))
        video_sink = VideoSink(base_path, None, False)
        sink = SegmentSink(video_sink, SegmentStore(base_path, list), 60, max_total_bytes)
        start_ns = round(datetime(year, 1, 1, tzinfo=timezone.utc).timestamp() * 1e9)
        for frame in frames[:10]:
            sink.write(replace(frame, stamp_ns=start_ns))
        sink.close()
        (segment_path,) = set(tmp_path.glob("*.mp4")) - existing_paths
        return segment_path

    unindexed_path = tmp_path / "road-20990101T000000Z.mp4"
    unindexed_path.write_bytes(b"x")
    segment_paths = [record_segment(2027, None)]
    max_total_bytes = round(2.5 * segment_paths[0].stat().st_size)
    for year in (2036, 2028, 1975, 1976, 2029):
        segment_paths.append(record_segment(year, max_total_bytes))
    assert set(tmp_path.glob("*.mp4")) == set(segment_paths[-2:])
    assert not unindexed_path.exists()
    assert segment_paths[1].name == "road-20360101T000000Z.mp4"


def make_small_disk_command(directory, script):
    """Return a command that runs `script` in a private 600 KiB tmpfs mounted at `directory`."""
    shell_script = f'mount -t tmpfs -o size=600k none "$0" && cd "$0" && {script}'
    return [find_executable("unshare"), "-rm", "sh", "-c", shell_script, directory]


def test_keeps_newest_segments_when_disk_fills_before_size_limit(tmp_path):
    stream_command = make_cli_command(
        *SMALL_DEMO_COMMAND, "--out=road.mp4", "--segment=1", "--keep-gb=5", "--frames=1500"
    )
    wrapper_command = make_small_disk_command(tmp_path, '"$@" && du -bs . && ls')
    result = subprocess.run([*wrapper_command, *stream_command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "is full" in result.stderr
    assert "dropped" not in result.stderr
    used_bytes = int(result.stdout.split()[0])
    assert used_bytes > 400_000


def test_failed_sink_is_unhealthy_and_counts_dropped_frames(cameras, add_cleanup, tmp_path):
    output_directory = tmp_path / "disk"
    output_directory.mkdir()
    output_path = output_directory / "a.mp4"
    stats_path = tmp_path / "stats.json"
    source_options = "--cam0", cameras[0].url, "--cam1", cameras[1].url, "--registered"
    output_options = "--out", output_path, "--segment=1", "--stats", stats_path, "--monitor=0"
    stream = add_cleanup(CliProcess("stream", *source_options, *output_options))
    wait_for_health_status(stream, 200)

    # Fail while a new segment is open and has data, not between its creation and its first write.
    existing_paths = wait_until(lambda: set(output_directory.glob("*.mp4")))
    (new_path, *_) = wait_until(lambda: set(output_directory.glob("*.mp4")) - existing_paths)
    wait_until(lambda: new_path.stat().st_size)
    output_directory.rename(tmp_path / "moved")
    output_directory.write_text("not a directory")
    wait_for_health_status(stream, 503)
    health = json.loads(send_request(stream.address, "/healthz")[1])
    assert str(output_path) in health["rig"]["faults"]

    output_directory.unlink()
    wait_for_health_status(stream, 200)
    assert stream.stop() == 0
    assert "dropped" in stream.log
    stats = json.loads(stats_path.read_text())
    (sink_stats,) = stats["sinks"].values()
    stored_frame_count = sum(
        int(probe_video(path)["nb_read_frames"]) for path in tmp_path.glob("*/*.mp4")
    )
    assert sink_stats["written"] == stored_frame_count
    assert stored_frame_count + sink_stats["dropped"] == stats["frames_out"]


def close_during_stalled_write(frames, monkeypatch, stall_seconds):
    """Close a live `FanOut` while its second write blocks for `stall_seconds` of simulated time.

    Return the `FanOut` and the frames that its sink received.
    """
    received_frames = []
    stall_event = threading.Event()
    resume_event = threading.Event()
    closing_thread = threading.current_thread()
    simulated_time = 0

    def write_frame(frame):
        received_frames.append(frame)
        if len(received_frames) == 2:
            stall_event.set()
            assert resume_event.wait(60)

    def get_simulated_time():
        """Advance by 10 s each time that `close` checks its timeout, until the stall ends."""
        nonlocal simulated_time
        if threading.current_thread() is closing_thread and not resume_event.is_set():
            simulated_time = min(simulated_time + 10, stall_seconds)
            if simulated_time == stall_seconds:
                resume_event.set()
        return simulated_time

    monkeypatch.setattr(sink_worker, "time", SimpleNamespace(monotonic=get_simulated_time))
    sink = Sink()
    sink.write = write_frame
    fan_out = FanOut([sink], True, lambda frame: None)
    for frame in frames:
        fan_out.put(frame)
    assert stall_event.wait(30)
    fan_out.close()
    resume_event.set()
    return fan_out, received_frames


def test_close_waits_for_stalled_write_within_timeout(frames, monkeypatch):
    fan_out, received_frames = close_during_stalled_write(frames, monkeypatch, stall_seconds=29)
    assert received_frames == frames
    fan_out.raise_first_error()


def test_close_reports_unwritten_frames_after_timeout(frames, monkeypatch):
    fan_out, _ = close_during_stalled_write(frames, monkeypatch, stall_seconds=math.inf)
    with pytest.raises(DuskfuseError, match="last 49 frames were not written"):
        fan_out.raise_first_error()


def test_sink_closed_by_user_stops_stream_and_reports_reason(frames):
    def raise_closed_error(frame):
        raise SinkClosedError

    sink = Sink()
    sink.write = raise_closed_error
    fan_out = FanOut([sink], True, lambda frame: None)
    wait_until(lambda: not fan_out.put(frames[0]))
    fan_out.close()
    fan_out.raise_first_error()
    assert fan_out.get_status()[sink.name]["reason"] == "closed by the user"


def test_detects_stalled_rtsp_server_at_low_bitrate(rtsp_server, add_cleanup):
    def is_sink_down():
        metrics = send_request(stream.address, "/metrics")[1]
        return re.search(rb'sink_up\{.*fused"\} 0\.0', metrics)

    # docs/delivery.md promises detection within 5 s. At this bitrate only the heartbeat can detect
    # the stall, because socket buffers accept writes for minutes.
    assert HEARTBEAT_INTERVAL_SECONDS + RESPONSE_TIMEOUT_SECONDS <= 5
    url = rtsp_server.make_url("fused", "duskfuse")
    stream = add_cleanup(
        CliProcess(*SMALL_DEMO_COMMAND, "--out", url, "--bitrate=50k", "--monitor=0")
    )
    wait_for_health_status(stream, 200)
    rtsp_server.process.send_signal(signal.SIGSTOP)
    wait_until(is_sink_down)
    assert send_request(stream.address, "/healthz")[0] == 503
    rtsp_server.process.send_signal(signal.SIGCONT)
    wait_for_health_status(stream, 200)


@pytest.mark.parametrize("output_arguments", [["a.mp4"], ["a.mp4", "--segment=5"], ["a/"]])
def test_output_lock_rejects_second_process(add_cleanup, monkeypatch, tmp_path, output_arguments):
    monkeypatch.chdir(tmp_path)
    command = *SMALL_DEMO_COMMAND, "--out", *output_arguments
    first_process = add_cleanup(CliProcess(*command, "--out=web:0"))
    wait_for_health_status(first_process, 200)
    assert "Another process" in run_expect_error(*command, "--overwrite")
    first_process.stop(signal.SIGKILL)
    assert list(tmp_path.glob(".*.lock"))  # The killed process could not remove its lock file.
    run_cli_in_process(*command, "--overwrite", "--frames=2")
    assert not list(tmp_path.glob(".*.lock"))


def test_late_visible_camera_sets_video_size_and_early_frames_are_saved(tmp_path):
    thermal, visible = render_demo_pair(0, (320, 180))
    pipeline = Pipeline(registered=True)
    sink = VideoSink(tmp_path / "a.mp4", None, True)
    for index in range(9):
        sink.write(pipeline.push(thermal, visible if index > 3 else None, index / 30))
    sink.close()
    assert probe_video(tmp_path / "a-early.mp4")["nb_read_frames"] == "4"
    video_info = probe_video(tmp_path / "a.mp4")
    assert (video_info["nb_read_frames"], video_info["width"]) == ("5", 320)


def test_very_low_fps_writes_time_lapse(clips, tmp_path):
    source_options = "--cam0", clips[0], "--cam1", clips[1]
    run_cli_in_process("stream", *source_options, "--fps=0.0001", "--out", tmp_path / "a.mp4")
    assert probe_video(tmp_path / "a.mp4")["nb_read_frames"] == "1"


@pytest.mark.parametrize("filename", ["a.mp4", "a.mkv"])
def test_creation_time_is_timestamp_of_first_frame(frames, tmp_path, filename):
    sink = VideoSink(tmp_path / filename, None, True)
    sink.write(replace(frames[0], stamp_ns=STAMP_NS))
    sink.close()
    with av.open(tmp_path / filename) as container:
        assert container.metadata["creation_time"].startswith("2027-01-02T10:15:00")


def test_timestamp_overlay_shows_name_and_time_without_modifying_source():
    thermal, visible = render_demo_pair(0, (640, 480))
    original_visible = visible.copy()

    def render_output(rig_name, stamp_ns, has_thermal=True):
        pipeline = Pipeline(Rig(name=rig_name), registered=True, stamp=True)
        frame = pipeline.push(thermal if has_thermal else None, visible, stamp_ns=stamp_ns)
        assert np.array_equal(frame.bgr, original_visible)
        return frame.fused

    assert format_timestamp(STAMP_NS, False) == "2027-01-02 10:15:00.0 UTC"
    assert format_timestamp(3_723_400_000_000, False) == "+01:02:03.4"
    reference = render_output("Entrée", STAMP_NS)
    assert np.array_equal(reference, render_output("Entree", STAMP_NS))
    for output in render_output("Yard", STAMP_NS), render_output("Entrée", STAMP_NS + 10**9):
        assert np.array_equal(reference[:440], output[:440])
        assert not np.array_equal(reference, output)
    visible_only = render_output("Entrée", STAMP_NS, has_thermal=False)
    assert np.array_equal(reference[-12:, :200], visible_only[-12:, :200])


def test_sigterm_waits_for_sinks_to_close(tmp_path):
    slow_close_script = (
        "import time, duskfuse.runtime.sinks.video as video, duskfuse.cli;"
        "close = video.VideoSink.close;"
        "video.VideoSink.close = lambda sink: time.sleep(1) or close(sink);"
        "duskfuse.cli.main()"
    )
    output_path = tmp_path / "a.mp4"
    arguments = *SMALL_DEMO_COMMAND, "--out=web:0", "--out", output_path
    with subprocess.Popen([sys.executable, "-c", slow_close_script, *arguments]) as process:
        wait_until(output_path.exists)
        process.terminate()
    assert process.returncode == 0
    assert int(probe_video(output_path)["nb_frames"]) > 0
