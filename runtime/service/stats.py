"""Frame rate, latency and skew statistics of a stream, in constant memory."""

import math
import threading
import time
from collections import deque
from typing import Any

import numpy as np

from duskfuse.runtime.core.frames import Frame


class DurationHistogram:
    """A histogram with geometric bins, whose percentiles are accurate to 1%.

    `moving_average` is the exponential moving average of the samples, in seconds.
    """

    MIN_SECONDS = 1e-6
    BIN_RATIO = 1.02
    BIN_COUNT = 1200

    def __init__(self) -> None:
        self._bin_counts = np.zeros(self.BIN_COUNT, np.int64)
        self.moving_average = 0.0
        self._lock = threading.Lock()

    def add_sample(self, seconds: float) -> None:
        """Record a duration of `seconds`, from any thread."""
        bin_index = round(math.log(max(seconds / self.MIN_SECONDS, 1), self.BIN_RATIO))
        with self._lock:
            self._bin_counts[min(bin_index, self.BIN_COUNT - 1)] += 1
            self.moving_average += (seconds - self.moving_average) / 30

    def compute_percentile(self, percent: float) -> float:
        """Return the percentile `percent` (0 to 100) in seconds, or 0 if there are no samples."""
        cumulative_counts = self._bin_counts.cumsum()
        sample_count = cumulative_counts[-1]
        bin_index = int(np.searchsorted(cumulative_counts, sample_count * percent / 100))
        return self.MIN_SECONDS * self.BIN_RATIO**bin_index if sample_count else 0.0

    def get_percentiles_ms(self) -> dict[str, float]:
        """Return `p50` and `p99` in milliseconds."""
        return {
            f"p{percent}": round(1000 * self.compute_percentile(percent), 3) for percent in (50, 99)
        }


class StreamStats:
    """The frame counts and timings of one job, across restarts."""

    def __init__(self) -> None:
        self.output_frame_count = 0
        self.fused_frame_count = 0
        self.overloaded_seconds = 0.0
        self._latency = DurationHistogram()
        self._skew = DurationHistogram()
        self._recent_frame_times: deque[float] = deque(maxlen=60)
        self._start_time = 0.0
        self._last_update_time = 0.0

    def record_frame(self, frame: Frame) -> None:
        """Count `frame` as output, and record its skew."""
        self._last_update_time = time.monotonic()
        self._start_time = self._start_time or self._last_update_time
        self._recent_frame_times.append(self._last_update_time)
        self.output_frame_count += 1
        self.fused_frame_count += frame.aligned
        if frame.skew is not None:
            self._skew.add_sample(abs(frame.skew))

    def record_delivery(self, frame: Frame) -> None:
        """Record the latency of `frame`, which a sink has just finished writing."""
        self._last_update_time = time.monotonic()
        if frame.arrival_time:
            self._latency.add_sample(self._last_update_time - frame.arrival_time)

    def get_summary(self) -> dict[str, Any]:
        """Return the totals and percentiles since the first frame."""
        elapsed_seconds = self._last_update_time - self._start_time
        return {
            "frames_out": self.output_frame_count,
            "frames_fused": self.fused_frame_count,
            "seconds": round(elapsed_seconds, 3),
            "overloaded_seconds": round(self.overloaded_seconds, 1),
            "fps": round(self.output_frame_count / elapsed_seconds, 2) if elapsed_seconds else 0.0,
            "latency_ms": self._latency.get_percentiles_ms(),
            "skew_ms": self._skew.get_percentiles_ms(),
        }

    def get_recent_averages(self) -> dict[str, float]:
        """Return the frame rate, latency and skew over about the last 30 to 60 frames."""
        frame_times = list(self._recent_frame_times)
        fps = 0.0
        if len(frame_times) > 1:
            fps = (len(frame_times) - 0.5) / (time.monotonic() - frame_times[0])
        return {
            "fps": fps,
            "latency_ms": 1000 * self._latency.moving_average,
            "skew_ms": 1000 * self._skew.moving_average,
        }


def format_summary(status: dict[str, Any]) -> str:
    """Summarize `status`, from `RigJob.get_status`, in one line.

    The line names unfused frames, overload and dropped frames, so that a degraded run cannot be
    mistaken for a successful one.
    """
    frame_count = status["frames_out"]
    if not frame_count:
        return f"The rig {status['name']} produced no frames"
    latency_ms = status["latency_ms"]
    sink_statuses = status["sinks"]
    sentences = [
        f"{frame_count} frames to {', '.join(sink_statuses)} at {status['fps']:.1f} fps, "
        f"latency {latency_ms['p50']:.1f} ms (p99 {latency_ms['p99']:.1f} ms)"
    ]
    if status["frames_fused"] < frame_count:
        sentences.append(f"Only {status['frames_fused']} were fused")
    if overloaded_seconds := status["overloaded_seconds"]:
        sentences.append(f"The rig was overloaded for {overloaded_seconds} s")
    for sink_name, sink_status in sink_statuses.items():
        if sink_status["dropped"]:
            sentences.append(f"{sink_name} dropped {sink_status['dropped']} frames")
    return ". ".join(sentences)
