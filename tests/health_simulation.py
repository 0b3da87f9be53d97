"""Simulated time for camera tests, with synthetic scenes and an H.264 codec for their input.

`simulate_cameras` drives two health monitors directly. `SimulatedClock` runs the reader threads and
the synchronizer as well.
"""

import math
import random
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import av
import cv2
import numpy as np

from duskfuse.runtime.cameras.formats.video import VideoFrameConverter
from duskfuse.runtime.cameras.health.monitor import HealthMonitor
from duskfuse.runtime.cameras.health.state import CameraHealth
from duskfuse.runtime.cameras.rig import CameraConfig, ThermalCameraConfig
from duskfuse.runtime.core.frames import CapturedFrame, State
from duskfuse.runtime.core.image_ops import to_bgr, to_uint8
from duskfuse.runtime.core.lazy_image import LazyImage

CRF_OPTIONS = {"crf": "23"}
CBR_OPTIONS = {"b": "400k", "maxrate": "400k", "bufsize": "400k", "x264-params": "nal-hrd=cbr"}

MAX_WAKEUP_LATENCY_SECONDS = 0.002
WALL_CLOCK_OFFSET_NS = 1_800_000_000 * 10**9


def encode_h264(images, fps, rate_control, gop_size=None):
    """Return one H.264 packet for each of `images`. `gop_size` defaults to 2 s of frames."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.options = {"preset": "veryfast", "tune": "zerolatency", "threads": "1"} | rate_control
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.gop_size = gop_size or 2 * fps
    encoder.time_base = Fraction(1, fps)
    encoder.framerate = Fraction(fps)
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(to_bgr(image), format="bgr24")
        frame.pts = index
        packets += encoder.encode(frame)
    return packets + encoder.encode(None)


def decode_h264(packets):
    """Return all the frames of `packets` as `LazyImage`s, in presentation order."""
    decoder = av.CodecContext.create("h264", "r")
    converter = VideoFrameConverter()
    return [converter(frame) for packet in [*packets, None] for frame in decoder.decode(packet)]


def round_trip_h264(images, fps, rate_control):
    """Return `images` as `LazyImage`s after H.264 compression with `rate_control`."""
    return decode_h264(encode_h264(images, fps, rate_control))


def add_noise(image, seed, sigma=2):
    """Return `image` with Gaussian luma noise of `sigma` gray levels."""
    noise = np.random.default_rng(seed).standard_normal(image.shape[:2], np.float32) * sigma
    return to_uint8(image + (noise[..., None] if image.ndim == 3 else noise))


def draw_pedestrian(image, seconds, intensity=230, y_fraction=0.6):
    """Return `image` with an ellipse that moves left and right aperiodically with `seconds`."""
    height, width = image.shape[:2]
    x = width * (0.5 + 0.3 * np.sin(0.45 * seconds) + 0.1 * np.sin(1.07 * seconds))
    center = round(x), round(y_fraction * height)
    axes = width // 40, height // 9
    return cv2.ellipse(image.copy(), center, axes, 0, 0, 360, (intensity,) * 3, -1)


class FrameRecord(NamedTuple):
    """The camera's state after one frame arrived, and the frame's true age unless dropped."""

    arrival_time: float
    state: State
    age: float | None


@dataclass
class SimulatedCamera:
    """A camera that captures `images[index]` at `index / fps` seconds.

    `to_timestamp` and `to_arrival_time` take that capture time. `simulate_cameras` fills `records`.
    """

    images: list
    fps: float
    to_timestamp: Callable[[float], float] = lambda capture_time: capture_time
    to_arrival_time: Callable[[float], float] = lambda capture_time: capture_time
    records: list[FrameRecord] = field(default_factory=list)

    def get_states(self, start=0, end=np.inf):
        """Return the set of states after the frames that arrived from `start` until `end`."""
        return {record.state for record in self._select_records(start, end)}

    def get_frame_ages(self, start=0, end=np.inf):
        """Return the true ages of the accepted frames that arrived from `start` until `end`."""
        return [record.age for record in self._select_records(start, end) if record.age is not None]

    def _select_records(self, start, end):
        return [record for record in self.records if start <= record.arrival_time < end]


def simulate_cameras(thermal, visible, buffer_seconds=0.5, masks=()):
    """Pass both `SimulatedCamera`s' frames to health monitors in arrival order.

    `masks` apply to the visible camera.
    """
    configs = ThermalCameraConfig(), CameraConfig(masks=list(masks))
    monitors = [
        HealthMonitor(config, "camera", CameraHealth(buffer_seconds, 1 / 30)) for config in configs
    ]
    arrivals = []
    for camera, monitor, peer in zip((thermal, visible), monitors, monitors[::-1], strict=True):
        monitor.peer_motion = peer.motion
        monitor.reset_connection(0)
        for index in range(len(camera.images)):
            arrivals.append((camera.to_arrival_time(index / camera.fps), index, camera, monitor))
    for now, index, camera, monitor in sorted(arrivals, key=lambda arrival: arrival[:2]):
        image = camera.images[index]
        if not isinstance(image, LazyImage):
            image = LazyImage.from_array(image)
        capture_time = index / camera.fps
        if monitor.health.get_reconnect_reason(now):
            monitor.reset_connection(now)
        timestamp = 1000 + camera.to_timestamp(capture_time)
        accepted = monitor(CapturedFrame(image, timestamp, arrival_time=now), now)
        fault = monitor.health.get_fault(now)
        state = fault.state if fault else State.OK
        camera.records.append(FrameRecord(now, state, now - capture_time if accepted else None))


class _BlockedThread(NamedTuple):
    is_ready: Callable[[], bool]
    deadline: float
    semaphore: threading.Semaphore


class SimulatedClock:
    """A deterministic thread scheduler on simulated time.

    In the modules under test, patch `time` with this object and `threading` with `self.threading`.
    Exactly one thread runs at a time, until it sleeps or waits. Time advances only when every
    thread is blocked, so computation takes no time and results do not depend on the host's load.
    """

    def __init__(self):
        self.live_threads = []
        self.threading = SimpleNamespace(
            Thread=partial(_SimulatedThread, self),
            Event=partial(_SimulatedEvent, self),
            Condition=partial(_SimulatedCondition, self),
            Lock=threading.Lock,
            current_thread=threading.current_thread,
        )
        self._now = 100.0
        self._blocked_threads = []
        self._random = random.Random(0)

    def monotonic(self):
        return self._now

    def time_ns(self):
        return WALL_CLOCK_OFFSET_NS + round(self._now * 1e9)

    def sleep(self, seconds):
        self.wait_until(lambda: False, seconds)

    def wait_until(self, is_ready, timeout_seconds=None):
        """Run other threads until `is_ready()` or `timeout_seconds`, and return `is_ready()`."""
        semaphore = self.enqueue_thread(is_ready, timeout_seconds)
        self.resume_next_thread()
        semaphore.acquire()
        return is_ready()

    def enqueue_thread(self, is_ready, timeout_seconds=None):
        """Return a semaphore that is released to resume a thread that waits like `wait_until`."""
        deadline = math.inf
        if timeout_seconds is not None:
            # The latency keeps two cameras with equal frame rates from being exactly in phase.
            latency = self._random.uniform(0, MAX_WAKEUP_LATENCY_SECONDS)
            deadline = self._now + timeout_seconds + latency
        semaphore = threading.Semaphore(0)
        self._blocked_threads.append(_BlockedThread(is_ready, deadline, semaphore))
        return semaphore

    def resume_next_thread(self):
        """Resume the first ready thread, or else advance the time to the earliest deadline."""
        thread = next((thread for thread in self._blocked_threads if thread.is_ready()), None)
        if thread is None:
            thread = min(self._blocked_threads, key=lambda thread: thread.deadline)
            self._now = thread.deadline
        self._blocked_threads.remove(thread)
        thread.semaphore.release()


class _SimulatedThread(threading.Thread):
    def __init__(self, clock, **options):
        super().__init__(**options)
        self._clock = clock

    def start(self):
        self._clock.live_threads.append(self)
        self._start_semaphore = self._clock.enqueue_thread(lambda: True)
        super().start()

    def run(self):
        self._start_semaphore.acquire()
        try:
            super().run()
        finally:
            self._clock.live_threads.remove(self)
            self._clock.resume_next_thread()

    def is_alive(self):
        return self in self._clock.live_threads

    def join(self, timeout=None):
        self._clock.wait_until(lambda: not self.is_alive(), timeout)


class _SimulatedEvent(threading.Event):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def wait(self, timeout=None):
        return self._clock.wait_until(self.is_set, timeout)


class _SimulatedCondition(nullcontext):
    """A condition variable that needs no lock, because threads switch only when they wait."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock
        self._notify_count = 0

    def notify_all(self):
        self._notify_count += 1

    def wait(self, timeout=None):
        initial_count = self._notify_count
        return self._clock.wait_until(lambda: self._notify_count > initial_count, timeout)
