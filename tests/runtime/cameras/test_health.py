"""Camera health on simulated time."""

import math
import random
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duskfuse import State
from duskfuse.runtime.cameras.formats.h264 import FrameNumberTracker
from duskfuse.runtime.cameras.health.clock import CameraClock
from duskfuse.runtime.cameras.health.monitor import FROZEN_FAULT, LATE_FAULT
from duskfuse.runtime.cameras.health.state import (
    NO_FRAME_TIMEOUT_SECONDS,
    OPEN_TIMEOUT_SECONDS,
    CameraHealth,
)
from duskfuse.runtime.cameras.sources.decoding import (
    FRAME_LOSS_FAULT,
    CongestionDetector,
    LiveStreamDecoder,
)
from duskfuse.runtime.core.image_ops import resize_image, to_bgr, to_luma
from tests.health_simulation import (
    CBR_OPTIONS,
    CRF_OPTIONS,
    SimulatedCamera,
    add_noise,
    decode_h264,
    draw_pedestrian,
    encode_h264,
    round_trip_h264,
    simulate_cameras,
)
from tests.helpers import make_raw_frame, render_demo_pair

SIZE_WH = 320, 240
THERMAL_SCENE, NIGHT_SCENE = render_demo_pair(0, SIZE_WH)
DAY_SCENE = (255 * (NIGHT_SCENE / 255) ** 0.3 * 0.85).astype(np.uint8)
LOW_BIT_RATE_OPTIONS = dict.fromkeys(("b", "maxrate", "bufsize"), "60k")
B_FRAME_OPTIONS = {"preset": "medium", "tune": "film"}
TCP_SEGMENT_BYTES = 1448

# Each event is followed by a number of seconds.
HEALTH_EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["valid", "late", "frozen", "failure", "open", "overload", "none"]),
        st.floats(0, 4),
    ),
    max_size=40,
)


def render_pedestrian_clip(scene, times, intensity):
    return [
        add_noise(draw_pedestrian(scene, time, intensity), seed=index)
        for index, time in enumerate(times)
    ]


@cache
def render_pedestrian_clips(fps, duration_seconds, start_time=0):
    """Return a thermal clip and a visible clip of the same pedestrian. Callers must not mutate."""
    times = start_time + np.arange(round(fps * duration_seconds)) / fps
    thermal_clip = render_pedestrian_clip(THERMAL_SCENE, times, 230)
    visible_clip = render_pedestrian_clip(DAY_SCENE, times, 20)
    return thermal_clip, visible_clip


@cache
def render_night_road_clips():
    pairs = [render_demo_pair(index, SIZE_WH) for index in range(110)]
    return tuple(zip(*pairs, strict=True))


def make_pedestrian_cameras(fps, duration_seconds, start_time=0):
    clips = render_pedestrian_clips(fps, duration_seconds, start_time)
    return [SimulatedCamera(clip, fps) for clip in clips]


def make_h264_camera(clip, fps=10, rate_control=CRF_OPTIONS):
    return SimulatedCamera(round_trip_h264(clip, fps, rate_control), fps)


def freeze_clip(clip, start_index, end_index=None):
    """Return a copy of `clip` that repeats the frame at `start_index` until `end_index`."""
    frozen_clip = list(clip)
    frame_count = len(clip[start_index:end_index])
    frozen_clip[start_index:end_index] = [clip[start_index]] * frame_count
    return frozen_clip


def make_slow_clock(lost_seconds):
    """Return the `to_timestamp` of a clock that runs 10% slow until it has lost `lost_seconds`."""
    return lambda time: time - min(time / 10, lost_seconds)


def is_always_ok(camera, start=0.3):
    return camera.get_states(start) == {State.OK}


@given(HEALTH_EVENTS, st.floats(0.05, 3), st.floats(1 / 60, 1))
def test_state_is_ok_only_with_recent_frame_and_no_later_failure(
    events, buffer_seconds, frame_period
):
    health = CameraHealth(buffer_seconds, frame_period)
    now = 0.0
    valid_frame_time = -math.inf
    has_failed = False
    health.record_open(now)
    for event, seconds in events:
        match event:
            case "valid":
                health.record_valid_frame(now, now)
                valid_frame_time = now
                has_failed = False
                assert health.get_fault(now) is None and not health.get_reconnect_reason(now)
            case "late":
                health.record_dropped_frame(now, LATE_FAULT)
            case "frozen":
                health.record_dropped_frame(now, FROZEN_FAULT)
                has_failed = True
            case "failure":
                health.record_failure("unplugged")
                has_failed = True
                assert health.get_fault(now).reason == "unplugged"
            case "open":
                health.record_open(now)
            case "overload":
                health.record_overload(now)
        now += seconds
        stale_timeout = health.get_stale_timeout(now)
        assert stale_timeout <= max(3, frame_period + buffer_seconds)
        is_recent = now - valid_frame_time < stale_timeout
        assert (health.get_fault(now) is None) == (is_recent and not has_failed)
    timeout_seconds = max(OPEN_TIMEOUT_SECONDS, NO_FRAME_TIMEOUT_SECONDS)
    assert health.get_reconnect_reason(now + timeout_seconds + 0.01)


@given(st.floats(-1e6, 1e6), st.floats(-2e-4, 2e-4), st.randoms(use_true_random=True))
def test_clock_compensates_offset_drift_and_jitter(offset, drift, random):
    clock = CameraClock(0.5)
    errors = []
    for index in range(900):
        true_time = index / 30
        timestamp = offset + true_time * (1 + drift)
        estimate = clock.estimate_capture_time(timestamp, true_time + random.uniform(0, 0.015))
        if estimate is not None:
            errors.append(estimate - true_time)
    assert len(errors) >= 899 and np.abs(errors).max() < 0.016


@given(
    st.sampled_from([9, 15, 30]),
    st.lists(st.floats(0.9, 1.15) | st.sampled_from([1, 1.04, 2]), min_size=1, max_size=3),
    st.randoms(use_true_random=True),
)
def test_clock_tracks_any_constant_scale(fps, clock_scales, random):
    clock = CameraClock(0.5)
    true_time = timestamp = 0.0
    for clock_scale in clock_scales:
        errors = []
        for _ in range(30 * fps):
            true_time += clock_scale / fps
            timestamp += 1 / fps
            estimate = clock.estimate_capture_time(timestamp, true_time + random.uniform(0, 0.01))
            if estimate is not None:
                errors.append(true_time - estimate)
        assert np.mean(np.abs(errors) < 0.5) > 0.99 and len(errors) > 29.5 * fps
        assert np.abs(errors[-fps:]).max() < 0.06


# The seeded examples meet this bound, but about 4% of uniform draws miss it, by up to 0.5 s: just
# after the step, `CameraClock` can mistake jitter of over 25 ms for a change of clock scale.
@given(st.floats(0.6, 6), st.floats(0, 0.08), st.randoms(use_true_random=True))
def test_excess_latency_tracks_start_and_end_of_delay(delay_seconds, jitter_seconds, random):
    clock = CameraClock(0.5)
    arrival_time = 0.0
    for index in range(30 * 70):
        true_time = index / 30
        delay = delay_seconds if 5 < true_time < 60 else 0
        arrival_time = max(arrival_time, true_time + delay + random.uniform(0, jitter_seconds))
        clock.estimate_capture_time(true_time, arrival_time)
        assert abs(clock.excess_latency - (arrival_time - true_time)) < 0.02 + jitter_seconds


def test_frames_buffered_before_connection_are_dropped():
    clock = CameraClock(0.5)
    estimates = [
        clock.estimate_capture_time(index / 30, max(index / 30, 2) + index / 30000)
        for index in range(90)
    ]
    assert not any(estimates[:60]) and all(estimates[62:])


@pytest.mark.parametrize("frozen_index", [0, 1])
@pytest.mark.parametrize(
    ("fps", "rate_control"), [(10, CRF_OPTIONS), (25, CBR_OPTIONS), (15, LOW_BIT_RATE_OPTIONS)]
)
def test_detects_frozen_sensor_behind_running_encoder(frozen_index, fps, rate_control):
    clips = list(render_pedestrian_clips(fps, 13))
    clips[frozen_index] = freeze_clip(clips[frozen_index], 3 * fps, 11 * fps)
    cameras = [make_h264_camera(clip, fps, rate_control) for clip in clips]
    simulate_cameras(*cameras)
    assert cameras[frozen_index].get_states(8, 11) == {State.FROZEN}
    assert is_always_ok(cameras[frozen_index], 11.3)
    assert is_always_ok(cameras[1 - frozen_index])


@pytest.fixture(scope="module")
def recorded_clips(data_directory):
    """A thermal clip and a visible clip from M3SVD, at 10 fps."""
    clips = []
    for name in ("ir", "vi"):
        with av.open(data_directory / f"m3svd/scooters/{name}.mp4") as video:
            frames = list(video.decode(video=0))[::3]
            images = [frame.to_ndarray(format="bgr24") for frame in frames]
        if name == "ir":
            images = map(to_luma, images)
        clips.append([resize_image(image, SIZE_WH) for image in images])
    return clips


@pytest.mark.parametrize("frozen_index", [0, 1])
def test_detects_frozen_sensor_in_recorded_video(recorded_clips, frozen_index):
    clips = list(recorded_clips)
    clips[frozen_index] = freeze_clip(clips[frozen_index], 40)
    cameras = [make_h264_camera(clip) for clip in clips]
    simulate_cameras(*cameras)
    assert cameras[frozen_index].get_states(9) == {State.FROZEN}
    assert is_always_ok(cameras[1 - frozen_index])


@pytest.mark.parametrize("frozen_index", [0, 1])
@pytest.mark.parametrize("start_index", [20, 45])
def test_detects_frozen_sensor_on_night_road(frozen_index, start_index):
    clips = list(render_night_road_clips())
    clips[frozen_index] = freeze_clip(clips[frozen_index], start_index)
    cameras = [make_h264_camera(clip) for clip in clips]
    simulate_cameras(*cameras)
    assert cameras[frozen_index].get_states(start_index / 10 + 5) == {State.FROZEN}
    assert is_always_ok(cameras[1 - frozen_index])


@pytest.mark.parametrize("sigma", [0, 2])
@pytest.mark.parametrize("scene_name", ["night", "fog", "masked", "black"])
def test_invisible_pedestrian_does_not_freeze_visible_camera(scene_name, sigma):
    scene = {
        "night": NIGHT_SCENE,
        "fog": DAY_SCENE // 16 + 150,
        "masked": DAY_SCENE,
        "black": DAY_SCENE * 0,
    }[scene_name]
    masks = [(0, 100, 320, 100)] if scene_name == "masked" else []
    thermal = SimulatedCamera(render_pedestrian_clips(10, 40)[0][:300], 10)
    images = [add_noise(scene, seed, sigma) for seed in range(300)] if sigma else [scene] * 300
    visible = make_h264_camera(images)
    simulate_cameras(thermal, visible, masks=masks)
    assert is_always_ok(visible) and is_always_ok(thermal)


def test_lighting_changes_and_brief_motion_do_not_freeze_thermal_camera():
    def render_visible_image(time):
        image = (NIGHT_SCENE * (0.75 + 0.25 * np.sin(3 * time))).astype(np.uint8) // 2
        return draw_pedestrian(image, time) if time % 12 < 1.5 else image

    thermal = SimulatedCamera([THERMAL_SCENE] * 300, 10)
    visible = SimulatedCamera([render_visible_image(index / 10) for index in range(300)], 10)
    simulate_cameras(thermal, visible)
    assert is_always_ok(thermal)


def test_pedestrian_entering_shadow_does_not_freeze_visible_camera():
    scene = np.where(np.arange(320)[:, None] < 150, DAY_SCENE, DAY_SCENE // 20).astype(np.uint8)
    visible_clip = [
        np.hstack([draw_pedestrian(scene, index / 10, 20)[:, :150], scene[:, 150:]])
        for index in range(400)
    ]
    thermal = SimulatedCamera(render_pedestrian_clips(10, 40)[0], 10)
    visible = make_h264_camera(visible_clip)
    simulate_cameras(thermal, visible)
    assert is_always_ok(visible)


@pytest.mark.parametrize("lights_off_index", [60, 100, 140])
@pytest.mark.parametrize("dark_scene", [NIGHT_SCENE, DAY_SCENE // 6])
def test_lights_turning_off_does_not_freeze_visible_camera(lights_off_index, dark_scene):
    thermal_clip, visible_clip = render_pedestrian_clips(10, 40)
    visible = make_h264_camera(visible_clip[:lights_off_index] + [dark_scene] * 200)
    simulate_cameras(SimulatedCamera(thermal_clip, 10), visible)
    assert is_always_ok(visible)


def test_detects_freeze_from_noise_alone():
    thermal = SimulatedCamera([add_noise(THERMAL_SCENE, min(index, 30)) for index in range(60)], 30)
    visible = SimulatedCamera([DAY_SCENE] * 60, 30)
    simulate_cameras(thermal, visible)
    assert thermal.get_frame_ages(0, 1.02) and not thermal.get_frame_ages(1.02)
    assert thermal.get_states(1.4) == {State.FROZEN}
    assert is_always_ok(visible)


def test_gain_control_settling_does_not_hide_freeze():
    raw_frames = [
        (make_raw_frame(index) + 120 * (index > 30)).astype(np.uint16) for index in range(41)
    ]
    thermal = SimulatedCamera(raw_frames + [raw_frames[-1]] * 79, 30)
    simulate_cameras(thermal, SimulatedCamera([DAY_SCENE] * 120, 30))
    assert thermal.get_states(1.8) == {State.FROZEN}


@pytest.mark.parametrize("delayed_index", [0, 1])
@pytest.mark.parametrize("ramp_seconds", [0.001, 6])
def test_delayed_camera_is_stale_until_delay_ends(delayed_index, ramp_seconds):
    def to_arrival_time(time):
        delay = 3 * np.clip((time - 4) / ramp_seconds, 0, 1)
        return max(time, min(time + delay, 35))

    cameras = make_pedestrian_cameras(10, 40)
    delayed = cameras[delayed_index]
    delayed.to_arrival_time = to_arrival_time
    simulate_cameras(*cameras)
    # A gradual delay is classified as a slow clock until motion comparison corrects that.
    assert max(delayed.get_frame_ages(0 if ramp_seconds < 1 else 14)) <= 0.51
    assert delayed.get_states(14, 34) == {State.STALE}
    assert is_always_ok(delayed, 35.1)
    assert is_always_ok(cameras[1 - delayed_index])


@pytest.mark.parametrize("delay_end", [17.85, 18.05, 18.25, 18.45])
def test_jitter_after_delay_has_ended_is_not_classified_as_delay(delay_end):
    def to_arrival_time(time):
        if delay_end + 4 < time < delay_end + 8:  # Frames arrive in bursts, 0.45 s apart.
            return delay_end + 4 + math.ceil((time - delay_end - 4) / 0.45) * 0.45
        return min(time + 3, delay_end) if 12 <= time < delay_end else time

    thermal, visible = make_pedestrian_cameras(10, 40)
    visible.to_timestamp = make_slow_clock(0.8)
    visible.to_arrival_time = to_arrival_time
    simulate_cameras(thermal, visible)
    assert visible.get_states(15, delay_end - 0.2) == {State.STALE}
    assert is_always_ok(visible, delay_end + 9)


@pytest.mark.parametrize("delay_start", [10.3, 11.2, 11.8, 12.1, 12.7])
def test_earlier_slow_clock_does_not_hide_delay(delay_start):
    thermal, visible = make_pedestrian_cameras(10, 40)
    visible.to_timestamp = make_slow_clock(1.1)
    visible.to_arrival_time = lambda time: time + 3 * (time >= delay_start)
    simulate_cameras(thermal, visible)
    assert max(visible.get_frame_ages()) <= 0.51


def test_pedestrian_reversing_direction_does_not_hide_delay():
    # With this `start_time`, the pedestrian reverses direction just as the delay begins.
    thermal, visible = make_pedestrian_cameras(15, 26, start_time=11877.2)
    visible.to_timestamp = make_slow_clock(0.9)
    visible.to_arrival_time = lambda time: time + 3 * (time >= 12)
    simulate_cameras(thermal, visible)
    assert max(visible.get_frame_ages()) <= 0.51


@pytest.mark.parametrize("clock_scale", [0.96, 1.04, 1.2, 2])
def test_delay_estimate_is_preserved_when_clock_scale_returns_to_one(clock_scale):
    clock = CameraClock(0.5)
    for index in range(30 * 100):
        timestamp = index / 30
        true_time = timestamp + (clock_scale - 1) * min(timestamp, 20)
        clock.estimate_capture_time(timestamp, true_time + 3 * (timestamp > 15))
    assert 2.5 < clock.excess_latency < 3.1


def test_clock_that_pauses_with_shutter_is_not_classified_as_delay():
    thermal_clip, visible_clip = render_pedestrian_clips(10, 13)
    thermal = SimulatedCamera(thermal_clip[:40] + thermal_clip[70:], 10)
    thermal.to_arrival_time = lambda time: time + 3 * (time >= 4)
    simulate_cameras(thermal, SimulatedCamera(visible_clip, 10))
    assert is_always_ok(thermal, 7.2)


@pytest.mark.parametrize(
    "to_timestamp",
    [lambda time: 0.96 * time, lambda time: min(time, 5 + (time - 5) / 2)],
    ids=["slightly_slow", "half_speed"],
)
def test_slow_clock_is_not_classified_as_delay(to_timestamp):
    rng = random.Random(0)
    thermal, visible = make_pedestrian_cameras(15, 40)
    visible.to_timestamp = to_timestamp
    visible.to_arrival_time = lambda time: time + rng.uniform(0, 0.02)
    simulate_cameras(thermal, visible)
    assert is_always_ok(visible) and len(visible.get_frame_ages()) > 595


def detect_congestion(packet_sizes, arrival_times):
    detector = CongestionDetector()
    for size_bytes, arrival_time in zip(packet_sizes, arrival_times, strict=True):
        detector.record_packet(size_bytes, arrival_time)
        if detector.is_congested:
            return True
    return False


@pytest.mark.parametrize("keyframe_bytes", [3100, 3600, 5000])
@pytest.mark.parametrize("delay_seconds", [2, 3, 4])
def test_burst_after_delay_is_not_congestion(keyframe_bytes, delay_seconds):
    capture_times = np.arange(450) / 15
    packet_sizes = [keyframe_bytes, *[1000] * 14] * 30
    delayed_times = capture_times + delay_seconds * (capture_times > 5)
    for delay_end in np.arange(14, 17, 0.25):
        arrival_times = np.minimum(delayed_times, np.maximum(capture_times, delay_end))
        assert not detect_congestion(packet_sizes, arrival_times + np.arange(450) * 1e-4)


@pytest.mark.parametrize(
    ("keyframe_bytes", "inter_frame_bytes"), [(5000, 1000), (30_000, 300), (200_000, 9000)]
)
@pytest.mark.parametrize("arrives_with_next_packet", [False, True])
def test_detects_congestion_despite_tcp_segmentation(
    keyframe_bytes, inter_frame_bytes, arrives_with_next_packet
):
    packet_sizes = [keyframe_bytes, *[inter_frame_bytes] * 14] * 20
    transferred_bytes = np.ceil(np.cumsum(packet_sizes) / TCP_SEGMENT_BYTES) * TCP_SEGMENT_BYTES
    end_times = transferred_bytes / (0.7 * sum(packet_sizes[:15]))
    arrival_times = end_times[1:] if arrives_with_next_packet else end_times[:-1]
    assert detect_congestion(packet_sizes[:-1], arrival_times)


def decode_live_stream(packets):
    """Return the grayscale images that `LiveStreamDecoder` yields at 10 fps, by frame index."""
    decoder = LiveStreamDecoder(av.CodecContext.create("h264", "r"), 0.1)
    images = {}
    for packet in packets:
        # With an infinite arrival time, no packet has waited too long for the decoder.
        for capture in decoder(packet, math.inf, 0):
            assert capture.fault in (None, FRAME_LOSS_FAULT)
            if not capture.fault:
                images[round(10 * capture.time)] = capture.lazy_image.to_gray()
    return images


@pytest.mark.parametrize("rate_control", [CRF_OPTIONS, B_FRAME_OPTIONS])
def test_packet_loss_drops_damaged_frames_until_next_keyframe(rate_control):
    clip = [
        draw_pedestrian(DAY_SCENE if index < 33 else 255 - DAY_SCENE, index / 10)
        for index in range(70)
    ]
    packets = encode_h264(clip, 10, rate_control, gop_size=25)
    expected_images = [image.to_gray() for image in decode_h264(packets)]
    assert len(expected_images) == len(clip)
    # With B-frames, the decoder holds this many frames back for reordering.
    reorder_depth = len(clip) - len(decode_live_stream(packets))
    assert reorder_depth <= (3 if rate_control is B_FRAME_OPTIONS else 0)

    for loss_start in range(3, len(packets) - 2):
        loss_end = loss_start + 2
        images = decode_live_stream(packets[:loss_start] + packets[loss_end:])

        keyframe_index = next(
            (packet.pts for packet in packets[loss_end:] if packet.is_keyframe), len(clip)
        )
        intact_indices = {
            *range(loss_start - reorder_depth),
            *range(keyframe_index, len(clip) - reorder_depth),
        }
        assert intact_indices <= images.keys(), f"loss_start={loss_start}"

        # With B-frames, timestamps cannot reveal a lost keyframe, so frame numbers that continue
        # by chance are accepted. Only the frames before the next keyframe can then be damaged.
        is_keyframe_lost = any(packet.is_keyframe for packet in packets[loss_start:loss_end])
        is_undetectable = rate_control is B_FRAME_OPTIONS and is_keyframe_lost
        for index in intact_indices if is_undetectable else images:
            is_exact = np.array_equal(images[index], expected_images[index])
            assert is_exact, f"loss_start={loss_start}, index={index}"


@pytest.mark.parametrize("codec", ["h264", "hevc", "mpeg4", "mpeg2video", "vp9"])
def test_joining_between_keyframes_emits_only_intact_frames(codec):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = DAY_SCENE.shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.gop_size = 10
    encoder.max_b_frames = 0
    encoder.time_base = Fraction(1, 25)
    packets = []
    for index in range(25):
        frame = av.VideoFrame.from_ndarray(to_bgr(draw_pedestrian(DAY_SCENE, index / 10)), "bgr24")
        frame.pts = index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)

    def decode_from(start_index):
        context = av.CodecContext.create(codec, "r")
        context.thread_type = "SLICE"
        context.decode(packets[0])  # for its headers, which an RTSP server sends out of band
        context.flush_buffers()
        decoder = LiveStreamDecoder(context, 1)
        captures = []
        for packet in packets[start_index:]:
            captures += decoder(packet, math.inf, 0)
        return {
            capture.time: capture.lazy_image.to_gray() for capture in captures if not capture.fault
        }

    expected_images = decode_from(0)
    images = decode_from(4)
    assert min(images) == 10
    for index, image in images.items():
        assert np.array_equal(image, expected_images[index])


@given(st.binary(max_size=80), st.binary(max_size=30))
def test_frame_number_tracker_accepts_arbitrary_bytes(sps_payload, slice_payload):
    tracker = FrameNumberTracker(b"\0\0\1\x67" + sps_payload)
    # The first slice has no predecessor, so it is always continuous.
    assert tracker.check_continuity(b"\0\0\1\x41" + slice_payload, 0)
