"""A live source with fault injection."""

import itertools
import threading
import time

from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import AuthenticationError
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.lazy_image import LazyImage
from tests.helpers import make_noise_image, render_demo_pair

SCENE_IMAGES = render_demo_pair(0)


class FakeSource(Source):
    """Yields `scene` with sensor noise. A test may set the attributes while the source runs.

    Attributes:
        fault: None, `unplugged`, `unauthorized`, `hung`, `frozen` or `silent`.
        open_count: The number of connection attempts.
        unblock_event: Ends a read that is `hung`.
        decode_delay_seconds: The time that each frame waits for its decoder after it arrives.
        network_delay_seconds: The time from each frame's capture to its arrival.
        paused_until: The monotonic time before which no frame arrives.
        frame_interval_scale: The ratio of the real frame interval to the timestamp interval.
    """

    is_live = True
    name = "fake"

    def __init__(self, is_thermal, frame_rate=30):
        self.scene = SCENE_IMAGES[not is_thermal]
        self.frame_rate = frame_rate
        self.fault = None
        self.open_count = 0
        self.unblock_event = threading.Event()
        self.decode_delay_seconds = 0
        self.network_delay_seconds = 0
        self.paused_until = 0
        self.frame_interval_scale = 1

    def iter_captures(self):
        self.open_count += 1
        capture_time = time.monotonic()
        image = self.scene
        for index in itertools.count():
            due_time = max(capture_time + self.network_delay_seconds, self.paused_until)
            decode_delay = self.decode_delay_seconds
            time.sleep(max(0, due_time + decode_delay - time.monotonic()))
            arrival_time = due_time if decode_delay else time.monotonic()
            if self.fault == "unplugged":
                raise OSError("No such device")
            if self.fault == "unauthorized":
                raise AuthenticationError("The password is wrong.")
            if self.fault == "hung":
                self.unblock_event.wait()
            if self.fault != "frozen":
                image = self.scene // 2 + make_noise_image(*self.scene.shape, seed=index) // 64
            if self.fault != "silent":
                timestamp = 1000 + index / self.frame_rate
                yield CapturedFrame(
                    LazyImage.from_array(image), timestamp, arrival_time=arrival_time
                )
            capture_time += self.frame_interval_scale / self.frame_rate

    def close(self):
        """Make every reader of this source exit, including one that is `hung` or `silent`."""
        self.fault = "unplugged"
        self.unblock_event.set()
