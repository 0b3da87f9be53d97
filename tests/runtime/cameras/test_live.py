"""Live pairing and fault handling, with fake sources.

Tests that use `open_stream` run on simulated time, so their timing bounds hold on any host. Those
that use `open_threaded_stream` run on the real clock, and assert only states, order and content.
"""

import itertools
import threading
from contextlib import ExitStack, closing, contextmanager

import av
import numpy as np
import pytest

from duskfuse import State, Stream
from duskfuse.runtime.cameras.health import state as health_state
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.sources.decoding import LiveStreamDecoder
from duskfuse.runtime.cameras.sources.network import NetworkCamera
from duskfuse.runtime.core import backoff
from tests.fake_source import FakeSource
from tests.health_simulation import CRF_OPTIONS, SimulatedClock, encode_h264
from tests.helpers import collect_frames, read_until, render_demo_pair, wait_until

THREADED_MODULES = (
    "duskfuse.runtime.cameras.health.camera",
    "duskfuse.runtime.cameras.pairing.live",
    "tests.fake_source",
)
TIMED_MODULES = (
    *THREADED_MODULES,
    "duskfuse.runtime.cameras.health.clock",
    "duskfuse.runtime.cameras.sources.decoding",
    "tests.helpers",
)
NETWORK_BUFFERS = {camera: {"buffer_ms": NetworkCamera.buffer_ms} for camera in ("ir", "rgb")}
HALF_SCALE_ALIGNMENT = {
    "rgb_from_ir": [[0.5, 0, 70], [0, 0.5, 50], [0, 0, 1]],
    "ir_size_wh": [160, 128],
    "rgb_size_wh": [160, 128],
}
FAULTS_AND_STATES = [
    ("unplugged", "lost"),
    ("silent", "stale"),
    ("frozen", "frozen"),
    ("hung", "stale"),
]


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    for module in TIMED_MODULES:
        monkeypatch.setattr(f"{module}.time", clock)
    for module in THREADED_MODULES:
        monkeypatch.setattr(f"{module}.threading", clock.threading)
    monkeypatch.setattr("duskfuse.runtime.pipeline.stream.monotonic", clock.monotonic)
    yield clock
    assert clock.wait_until(lambda: not clock.live_threads, 10)


@contextmanager
def make_stream_opener(monkeypatch):
    """Yield a function that opens a `Stream` of fake sources. Close every such stream on exit."""
    with ExitStack() as stack:

        def open_stream(thermal=None, visible=None, rig_config=(), **options):
            thermal = stack.enter_context(closing(thermal or FakeSource(True)))
            visible = stack.enter_context(closing(visible or FakeSource(False)))
            monkeypatch.setattr(
                "duskfuse.runtime.cameras.reader.open_source",
                lambda name, is_thermal, rig: thermal if is_thermal else visible,
            )
            rig = Rig.model_validate({"registered": True} | dict(rig_config))
            stream = stack.enter_context(Stream(rig=rig, **options))
            return stream, stack.enter_context(closing(iter(stream)))

        yield open_stream


@pytest.fixture
def open_stream(monkeypatch, clock):
    """A function that returns a stream on simulated time, and the stream's frame iterator."""
    with make_stream_opener(monkeypatch) as opener:
        yield opener


@pytest.fixture
def open_threaded_stream(monkeypatch):
    """A function that returns a stream on the real clock, and the stream's frame iterator."""
    with make_stream_opener(monkeypatch) as opener:
        yield opener


def has_fault_banner(frame):
    return (frame.fused == (30, 30, 200)).all(axis=2).mean() > 0.03


def is_aligned(frame):
    return frame.aligned


def get_camera_state(frame, is_thermal):
    return frame.ir_state if is_thermal else frame.rgb_state


@pytest.mark.parametrize(("thermal_fps", "visible_fps"), [(8.7, 30), (60, 25), (30, 30)])
def test_output_rate_follows_faster_camera(open_stream, thermal_fps, visible_fps):
    _, frames = open_stream(FakeSource(True, thermal_fps), FakeSource(False, visible_fps))
    collect_frames(frames, 0.7)
    outputs = collect_frames(frames, 1.5)
    median_interval = np.median(np.diff([frame.time for frame in outputs]))
    median_skew = np.median([abs(frame.skew) for frame in outputs if frame.aligned])
    assert median_interval == pytest.approx(1 / max(thermal_fps, visible_fps), rel=0.1)
    assert median_skew < 0.6 / min(thermal_fps, visible_fps)


@pytest.mark.parametrize(("follow", "fps"), [("visible", 10), ("thermal", 40)])
def test_followed_camera_sets_rate_and_wall_clock_timestamps(open_stream, clock, follow, fps):
    _, frames = open_stream(FakeSource(True, 40), FakeSource(False, 10), follow=follow)
    collect_frames(frames, 0.7)
    outputs = collect_frames(frames, 1.5)
    stamps_ns = [frame.stamp_ns for frame in outputs]
    assert stamps_ns == [getattr(frame, follow).stamp_ns for frame in outputs]
    assert np.median(np.diff(stamps_ns)) == pytest.approx(1e9 / fps, rel=0.1)
    assert 0 < clock.time_ns() - stamps_ns[-1] < 1e9
    assert outputs[-1].fps == pytest.approx(fps, rel=0.1)


def test_delay_ms_pairs_camera_with_older_peer_frames(open_stream):
    _, frames = open_stream(rig_config={"ir": {"delay_ms": 200}})
    collect_frames(frames, 0.7)
    outputs = [frame for frame in collect_frames(frames, 1) if frame.aligned]
    median_age = np.median([frame.arrival_time - frame.time for frame in outputs])
    assert np.median([abs(frame.skew) for frame in outputs]) < 0.02
    assert median_age == pytest.approx(0.2, abs=0.03)


def test_slow_consumer_gets_newest_frame(open_stream, clock):
    _, frames = open_stream()
    read_until(frames, is_aligned)
    clock.sleep(1)
    resume_time = clock.monotonic()
    assert next(frames).time > resume_time - 0.3


@pytest.mark.parametrize(("fault", "expected_state"), FAULTS_AND_STATES)
@pytest.mark.parametrize("is_thermal", [True, False])
def test_fault_is_detected_promptly_and_fusion_resumes(
    open_stream, clock, fault, expected_state, is_thermal
):
    source = FakeSource(is_thermal)
    _, frames = open_stream(source) if is_thermal else open_stream(visible=source)
    collect_frames(frames, 0.8)
    source.fault = fault
    fault_time = clock.monotonic()
    frame = read_until(frames, lambda frame: get_camera_state(frame, is_thermal) == expected_state)
    assert frame.time < fault_time + 0.5
    assert has_fault_banner(frame)
    assert (frame.thermal is None, frame.visible is None) == (is_thermal, not is_thermal)
    assert not any(map(is_aligned, collect_frames(frames, 0.3)))
    source.fault = None
    source.unblock_event.set()
    assert not has_fault_banner(read_until(frames, is_aligned))


@pytest.mark.parametrize(("fault", "expected_state"), FAULTS_AND_STATES)
@pytest.mark.parametrize("is_thermal", [True, False])
def test_peer_camera_continues_during_fault_on_real_threads(
    open_threaded_stream, fault, expected_state, is_thermal
):
    source = FakeSource(is_thermal)
    _, frames = open_threaded_stream(source) if is_thermal else open_threaded_stream(visible=source)
    for _ in range(15):  # Freeze detection needs a history of sensor noise.
        read_until(frames, is_aligned)
    source.fault = fault

    def shows_only_peer(frame):
        has_peer_image = frame.visible if is_thermal else frame.thermal
        return has_peer_image and get_camera_state(frame, is_thermal) == expected_state

    frame = read_until(frames, shows_only_peer)
    assert has_fault_banner(frame) and not frame.aligned
    source.fault = None
    source.unblock_event.set()
    assert not has_fault_banner(read_until(frames, is_aligned))


def test_emits_no_signal_frame_when_both_cameras_disconnect(open_stream):
    thermal, visible = FakeSource(True), FakeSource(False)
    _, frames = open_stream(thermal, visible)
    fused_frame = read_until(frames, is_aligned)
    thermal.fault = visible.fault = "unplugged"
    first = read_until(frames, lambda frame: frame.ir_state == frame.rgb_state == State.LOST)
    second = next(frames)
    assert first.time < second.time and second.fused.shape == fused_frame.fused.shape
    assert has_fault_banner(second) and second.fused[-20:].std() == 0


def test_output_size_is_constant_when_camera_connects_late_or_changes_size(open_stream):
    visible = FakeSource(False)
    visible.fault = "unplugged"
    _, frames = open_stream(visible=visible)
    assert has_fault_banner(read_until(frames, lambda frame: frame.thermal))
    visible.fault = None
    assert read_until(frames, is_aligned).fused.shape == (128, 160, 3)
    visible.scene = render_demo_pair(0, (320, 180))[1]
    resized_frame = read_until(frames, lambda frame: frame.aligned and len(frame.bgr) == 180)
    assert resized_frame.fused.shape == (128, 160, 3)


@pytest.mark.parametrize("fault", ["silent", "frozen"])
def test_shutter_pause_causes_no_reconnect(open_stream, fault):
    thermal = FakeSource(True, 8.7)
    _, frames = open_stream(thermal)
    collect_frames(frames, 1)
    thermal.fault = fault
    assert not collect_frames(frames, 3)[-1].aligned
    thermal.fault = None
    read_until(frames, is_aligned)
    assert thermal.open_count == 1


def test_hung_reader_is_abandoned_and_does_not_delay_shutdown(open_stream, clock):
    thermal = FakeSource(True)
    _, frames = open_stream(thermal)
    read_until(frames, is_aligned)
    thermal.fault = "hung"
    read_until(frames, lambda frame: not frame.aligned)
    thermal.fault = None
    read_until(frames, is_aligned)
    frames.close()
    assert thermal.open_count == 2
    assert [thread.name for thread in clock.live_threads] == ["reader"]


def test_hung_reader_is_abandoned_on_real_threads(open_threaded_stream, monkeypatch):
    monkeypatch.setattr(health_state, "NO_FRAME_TIMEOUT_SECONDS", 0.5)
    thermal = FakeSource(True)
    _, frames = open_threaded_stream(thermal)
    initial_threads = set(threading.enumerate())
    read_until(frames, is_aligned)
    supervisors = [
        thread for thread in set(threading.enumerate()) - initial_threads if thread.name == "camera"
    ]
    assert len(supervisors) == 2
    thermal.fault = "hung"
    read_until(frames, lambda frame: frame.ir_state == State.LOST)
    thermal.fault = None
    read_until(frames, is_aligned)
    frames.close()
    assert thermal.open_count > 1
    wait_until(lambda: not any(thread.is_alive() for thread in supervisors))


def test_thermal_image_keeps_its_position_while_visible_camera_is_down(open_stream):
    visible = FakeSource(False)
    visible.fault = "unplugged"
    _, frames = open_stream(visible=visible, rig_config={"alignment": HALF_SCALE_ALIGNMENT})
    frame_before_connect = read_until(frames, lambda frame: frame.thermal)
    visible.fault = None
    fused_frame = read_until(frames, is_aligned)
    visible.fault = "unplugged"
    frame_after_disconnect = read_until(frames, lambda frame: not frame.visible)
    for frame in frame_before_connect, frame_after_disconnect:
        assert not frame.aligned and frame.fused.shape == (128, 160, 3)
        assert not frame.fused[20:, :68].any() and frame.fused[60:105, 80:140].all()
        assert np.allclose(frame.to_thermal([[100, 90]]), fused_frame.to_thermal([[100, 90]]))


def test_crop_is_preserved_while_thermal_camera_is_down(open_stream):
    thermal = FakeSource(True)
    _, frames = open_stream(thermal, rig_config={"alignment": HALF_SCALE_ALIGNMENT}, crop=True)
    fused_frame = read_until(frames, is_aligned)
    thermal.fault = "unplugged"
    visible_frame = read_until(frames, lambda frame: not frame.thermal)
    assert np.allclose(visible_frame.to_visible([[5, 30]]), fused_frame.to_visible([[5, 30]]))


def test_each_distinct_outage_cause_is_logged_once(open_stream, caplog):
    thermal = FakeSource(True)
    _, frames = open_stream(thermal)
    read_until(frames, is_aligned)
    thermal.fault = "unplugged"
    read_until(frames, lambda frame: "No such device" in caplog.text)
    zeros = np.zeros_like(thermal.scene)
    thermal.scene = np.dstack([zeros, thermal.scene, zeros + 255])
    thermal.fault = None
    read_until(frames, lambda frame: "is in color" in caplog.text)
    collect_frames(frames, 1.5)
    assert caplog.text.count("is lost") == 2


def test_first_frame_has_measured_frame_rate(open_stream):
    _, frames = open_stream(FakeSource(True, 9), FakeSource(False, 9))
    assert next(frames).fps == pytest.approx(9, rel=0.05)


def test_slow_consumer_sets_overloaded(open_stream, clock):
    stream, frames = open_stream()
    collect_frames(frames, 1.5)
    assert not stream.overloaded

    def is_overloaded_after_sleep(frame):
        clock.sleep(0.1)
        return stream.overloaded

    assert read_until(frames, is_overloaded_after_sleep, 6).aligned


@pytest.mark.parametrize("is_visible_delayed", [False, True])
def test_frames_decoded_too_late_are_dropped(open_stream, clock, is_visible_delayed):
    thermal, visible = FakeSource(True), FakeSource(False)
    _, frames = open_stream(thermal, visible)
    collect_frames(frames, 0.7)
    thermal.decode_delay_seconds = 0.9
    visible.decode_delay_seconds = 0.9 if is_visible_delayed else 0
    overload_time = clock.monotonic()

    def is_overloaded(frame):
        assert not frame.thermal or frame.thermal.time < overload_time + 0.1
        return frame.ir_state == State.OVERLOADED

    assert has_fault_banner(read_until(frames, is_overloaded, 8))
    thermal.decode_delay_seconds = visible.decode_delay_seconds = 0
    read_until(frames, is_aligned)
    assert thermal.open_count == 1


def test_frames_that_expire_during_overload_are_dropped(open_stream, clock):
    thermal, visible = FakeSource(True), FakeSource(False)
    _, frames = open_stream(thermal, visible)
    collect_frames(frames, 0.7)
    thermal.decode_delay_seconds = visible.decode_delay_seconds = 0.3
    collect_frames(frames, 1)
    clock.sleep(0.2)
    thermal.fault = visible.fault = "silent"
    clock.sleep(1)
    frame = next(frames)
    assert not (frame.thermal or frame.visible)


def test_small_decode_backlog_causes_no_fault(open_stream):
    thermal, visible = FakeSource(True), FakeSource(False)
    _, frames = open_stream(thermal, visible, {"ir": {"delay_ms": 400}})
    collect_frames(frames, 1)
    thermal.decode_delay_seconds = visible.decode_delay_seconds = 0.3
    collect_frames(frames, 1)
    assert all(map(is_aligned, collect_frames(frames, 2)))


@pytest.mark.parametrize(
    ("stall_seconds", "buffer_ms"), [(0.4, NetworkCamera.buffer_ms), (1.2, 1500)]
)
def test_stall_within_buffer_causes_no_fault(open_stream, clock, stall_seconds, buffer_ms):
    visible = FakeSource(False)
    rig_config = NETWORK_BUFFERS | {"rgb": {"buffer_ms": buffer_ms}}
    _, frames = open_stream(visible=visible, rig_config=rig_config)
    collect_frames(frames, 1)
    outputs = [next(frames)]
    visible.paused_until = clock.monotonic() + stall_seconds
    outputs += collect_frames(frames, stall_seconds + 0.5)
    assert all(map(is_aligned, outputs))
    assert max(np.diff([frame.arrival_time for frame in outputs])) > 0.7 * stall_seconds


def test_camera_is_not_fused_while_network_delay_exceeds_buffer(open_stream):
    visible = FakeSource(False)
    _, frames = open_stream(visible=visible, rig_config=NETWORK_BUFFERS)
    collect_frames(frames, 1)
    visible.network_delay_seconds = 1.2
    read_until(frames, lambda frame: not frame.aligned)
    assert not any(frame.visible for frame in collect_frames(frames, 4))
    visible.network_delay_seconds = 0
    read_until(frames, is_aligned)


def test_camera_that_halves_its_frame_rate_stays_fused(open_stream):
    visible = FakeSource(False)
    _, frames = open_stream(visible=visible, rig_config=NETWORK_BUFFERS)
    collect_frames(frames, 1)
    visible.frame_interval_scale = 2
    assert all(map(is_aligned, collect_frames(frames, 3)))


def test_rejected_password_uses_authentication_retry_delays(open_stream, monkeypatch):
    monkeypatch.setattr(backoff, "AUTH_RETRY_DELAYS_SECONDS", (2, 60))
    visible = FakeSource(False)
    _, frames = open_stream(FakeSource(True, 9), visible)
    read_until(frames, is_aligned)
    visible.fault = "unplugged"
    read_until(frames, lambda frame: frame.rgb_state == State.LOST)
    visible.open_count = 0
    visible.fault = "unauthorized"
    assert collect_frames(frames, 9)[-1].rgb_state == State.LOST
    assert visible.open_count == 2


class FakeH264Source(FakeSource):
    """Decodes `images` in a loop with `LiveStreamDecoder`, taking `decode_seconds` per frame."""

    GOP_SIZE = 15
    buffer_ms = NetworkCamera.buffer_ms

    def __init__(self, is_thermal, images, clock):
        super().__init__(is_thermal)
        self.decode_seconds = 0
        self._clock = clock
        options = CRF_OPTIONS | {"preset": "ultrafast"}
        self._packets = encode_h264(images, self.frame_rate, options, self.GOP_SIZE)

    def iter_captures(self):
        clock = self._clock
        period = 1 / self.frame_rate
        gop_seconds = self.GOP_SIZE * period
        decoder = LiveStreamDecoder(av.CodecContext.create("h264", "r"), period)
        start_time = clock.monotonic()
        for index, packet in enumerate(itertools.cycle(self._packets)):
            packet.pts = packet.dts = index
            arrival_time = start_time + index * period
            clock.sleep(max(0, arrival_time - clock.monotonic()))
            gop_index = (clock.monotonic() - start_time) // gop_seconds
            newest_keyframe_time = start_time + gop_index * self.GOP_SIZE * period
            for capture in decoder(packet, arrival_time, newest_keyframe_time):
                if not capture.fault:
                    clock.sleep(self.decode_seconds)
                yield capture


def test_slow_decoder_reduces_frame_rate_without_losing_camera(open_stream, clock, caplog):
    thermal_images, visible_images = zip(*map(render_demo_pair, range(30)), strict=True)
    thermal = FakeH264Source(True, thermal_images, clock)
    visible = FakeH264Source(False, visible_images, clock)
    stream, frames = open_stream(thermal, visible)
    collect_frames(frames, 1)
    thermal.decode_seconds = visible.decode_seconds = 0.07
    outputs = collect_frames(frames, 8)
    skews = [abs(frame.skew) for frame in outputs if frame.aligned]
    assert len(skews) > 12 and len(skews) > 0.9 * len(outputs)
    assert max(skews) < 0.11
    assert stream.overloaded
    assert "is lost" not in caplog.text
