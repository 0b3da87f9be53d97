"""Decoding of a live stream's packets, which drops corrupt frames and frames that are too old."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from duskfuse.runtime.cameras.formats.h264 import FrameNumberTracker
from duskfuse.runtime.cameras.formats.hardware import AutoSelectDecoder
from duskfuse.runtime.cameras.formats.interlace import Deinterlacer
from duskfuse.runtime.cameras.formats.video import VideoFrameConverter
from duskfuse.runtime.cameras.load import LOAD_GOVERNOR
from duskfuse.runtime.cameras.sources.base import MAX_DECODE_WAIT_SECONDS, OVERLOADED_FAULT
from duskfuse.runtime.core.frames import CameraFault, CapturedFrame, State

FRAME_LOSS_FAULT = CameraFault(
    State.STALE, "frames were lost, so it is waiting for a keyframe", reconnect_after_seconds=12
)
# The number of packets that a decoder may consume before it outputs a frame.
MAX_REORDERED_PACKETS = 8


class LiveStreamDecoder:
    """Decodes a live stream, and skips to the next keyframe after packet loss or a backlog.

    Args:
        context: The stream's codec context.
        time_base_seconds: The duration of one PTS unit, or None if the stream has no timestamps
            of its own. Frames are then timed by their arrival.
        name: The camera's name, for log messages.
        frame_converter: The converter from decoded frames to images, or None for the default.

    Attributes:
        close: The function that releases the decoder.
    """

    def __init__(
        self,
        context: VideoCodecContext,
        time_base_seconds: float | None,
        name: str = "",
        frame_converter: VideoFrameConverter | None = None,
    ) -> None:
        self._context = context
        self._time_base_seconds = time_base_seconds
        self._frame_converter = frame_converter or VideoFrameConverter()
        self._deinterlacer = Deinterlacer()
        self._decoder = AutoSelectDecoder(context, name, is_live=True)
        self.close = self._decoder.close
        extradata = context.extradata or b""
        # In MP4 and similar containers, the extradata begins with 1 (avcC). Those streams have no
        # start codes and do not lose frames.
        has_start_codes = context.name == "h264" and not extradata.startswith(b"\1")
        self._frame_number_tracker = FrameNumberTracker(extradata) if has_start_codes else None
        self._congestion_detector = CongestionDetector()
        # While this fault is set, packets are skipped until the next keyframe. FFmpeg's other
        # decoders wait for the first one themselves, but MPEG-4's would predict from a gray frame.
        self._fault: CameraFault | None = FRAME_LOSS_FAULT if context.name == "mpeg4" else None
        self._previous_pts: int | None = None
        self._pts_interval = 0
        self._packets_since_frame = -math.inf  # Counting starts at the first decoded frame.

    def __call__(
        self, packet: "av.Packet[av.VideoStream]", arrival_time: float, newest_keyframe_time: float
    ) -> Iterator[CapturedFrame]:
        """Yield the frames that `packet` completes, or one fault if decoding is suspended.

        Args:
            packet: The next packet of the stream.
            arrival_time: When `packet` was received, on the monotonic clock.
            newest_keyframe_time: The arrival time of the newest keyframe, which may still be queued
                behind `packet`.
        """
        self._congestion_detector.record_packet(packet.size, arrival_time)
        now = time.monotonic()
        wait_seconds = now - arrival_time
        LOAD_GOVERNOR.record_decode_wait(wait_seconds, now)
        is_continuous = self._check_continuity(packet)
        can_skip_to_keyframe = (
            newest_keyframe_time > arrival_time and wait_seconds > MAX_DECODE_WAIT_SECONDS / 2
        )
        if can_skip_to_keyframe or wait_seconds > MAX_DECODE_WAIT_SECONDS:
            self._fault = OVERLOADED_FAULT
        elif packet.is_keyframe:
            if self._fault:
                self._decoder.flush_buffers()
                self._deinterlacer.flush()
            self._fault = None
        elif not is_continuous:
            self._fault = self._fault or FRAME_LOSS_FAULT
        frames = [] if self._fault else self._decode_packet(packet)
        self._packets_since_frame = 0 if frames else self._packets_since_frame + 1
        # The H.265 decoder drops corrupt frames without reporting an error.
        if self._fault or self._packets_since_frame > MAX_REORDERED_PACKETS:
            yield CapturedFrame.from_fault(self._fault or FRAME_LOSS_FAULT, arrival_time)
            return
        time_base = self._time_base_seconds
        for frame in self._deinterlacer(frames):
            if time_base is None or frame.pts is not None:
                timestamp = (frame.pts or 0) * time_base if time_base else arrival_time
                yield CapturedFrame(
                    self._frame_converter(frame),
                    timestamp,
                    arrival_time=arrival_time,
                    is_congested=self._congestion_detector.is_congested,
                )

    def _check_continuity(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Record `packet`, and return False if it is corrupt or its reference frames were lost."""
        missing_frame_count = 0
        if packet.pts is not None and self._time_base_seconds and not self._context.has_b_frames:
            pts_interval = 0 if self._previous_pts is None else packet.pts - self._previous_pts
            if self._pts_interval > 0:
                missing_frame_count = max(round(pts_interval / self._pts_interval) - 1, 0)
            self._previous_pts = packet.pts
            self._pts_interval = pts_interval
        tracker = self._frame_number_tracker
        if tracker and not tracker.check_continuity(memoryview(packet), missing_frame_count):
            return False
        return not packet.is_corrupt

    def _decode_packet(self, packet: "av.Packet[av.VideoStream]") -> list[av.VideoFrame]:
        try:
            frames = self._decoder.decode(packet)
        except av.InvalidDataError:
            self._fault = FRAME_LOSS_FAULT
            return []
        # Later frames inherit the corruption, but the decoder does not flag them.
        if any(frame.is_corrupt for frame in frames):
            self._fault = FRAME_LOSS_FAULT
        return frames


class CongestionDetector:
    """Detects a saturated link, on which small and large packets arrive at the same byte rate.

    Attributes:
        is_congested: Whether the latest packet completed a window that indicates saturation.
    """

    WINDOW_SECONDS = 3
    # This is more consecutive packets than share one TCP segment.
    BURST_PACKET_COUNT = 10

    def __init__(self) -> None:
        self.is_congested = False
        # Each entry is a packet's size in bytes and the seconds since the previous packet.
        self._packets: deque[tuple[int, float]] = deque(maxlen=1024)
        self._previous_arrival_time = math.nan
        self._elapsed_seconds = 0.0

    def record_packet(self, size_bytes: int, arrival_time: float) -> None:
        """Add a packet of `size_bytes` that arrived at `arrival_time`, and set `is_congested`."""
        interval = arrival_time - self._previous_arrival_time
        self._previous_arrival_time = arrival_time
        if math.isnan(interval):
            return
        self._packets.append((size_bytes, interval))
        self._elapsed_seconds += interval
        self.is_congested = False
        if self._elapsed_seconds < self.WINDOW_SECONDS:
            return
        self.is_congested = self._is_window_congested()
        self._packets.clear()
        self._elapsed_seconds = 0

    def _is_window_congested(self) -> bool:
        sizes, intervals = zip(*self._packets, strict=True)
        median_size = statistics.median(sizes)
        if len(sizes) < self.BURST_PACKET_COUNT or max(sizes[1:]) <= 3 * median_size:
            return False
        # The demuxer emits a packet when the next packet begins, so the transfer time of the
        # largest packet may be attributed to its predecessor.
        largest_index = sizes.index(max(sizes[1:]), 1)
        largest_pair = slice(largest_index - 1, largest_index + 1)
        largest_seconds_per_byte = sum(intervals[largest_pair]) / sum(sizes[largest_pair])
        mean_seconds_per_byte = sum(intervals) / sum(sizes)
        # A backlog that arrives in a burst proves spare capacity, and skews the mean rate.
        box_kernel = np.ones(self.BURST_PACKET_COUNT) / self.BURST_PACKET_COUNT
        min_mean_interval = np.convolve(intervals, box_kernel, "valid").min()
        has_burst = min_mean_interval < 0.1 * median_size * mean_seconds_per_byte
        return not has_burst and 0.75 < largest_seconds_per_byte / mean_seconds_per_byte < 1.33
