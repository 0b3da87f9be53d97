"""RTSP and HTTP cameras."""

import math
import threading
import time
from collections.abc import Generator
from pathlib import Path
from queue import SimpleQueue

import av
from av.container import InputContainer

from duskfuse.runtime.cameras.formats.video import VideoFrameConverter
from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.cameras.sources.decoding import LiveStreamDecoder
from duskfuse.runtime.cameras.sources.video import LENIENT_METADATA_OPTIONS
from duskfuse.runtime.core.endpoint import Endpoint
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_ops import Size

URL_SCHEMES = ("rtsp", "rtsps", "http", "https")
FFMPEG_INPUT_OPTIONS = {
    "rtsp_transport": "tcp",
    "allowed_media_types": "video",
    # Longer probing only delays the first frame.
    "analyzeduration": "100000",
    "probesize": "32768",
    "fpsprobesize": "0",
    "format_whitelist": "rtsp,mpjpeg,mjpeg,jpeg_pipe,mpegts,flv,live_flv,matroska,mov,h264,hevc",
}
# FFmpeg synthesizes the timestamps of these formats.
FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
OPEN_TIMEOUT_SECONDS = 8
# The shutter of a thermal camera may pause the stream for 3 s.
READ_TIMEOUT_SECONDS = 4.5


class NetworkCamera(Source):
    """An RTSP or HTTP stream. Each call of `iter_captures` opens a new connection.

    Args:
        url: The stream's URL, which may contain credentials.
        camera: The camera's credentials, certificate and `buffer_ms`.
        base_directory: The directory that `camera.certificate` is relative to.
        aligned_size: The camera's frame size in the rig's alignment, for `VideoFrameConverter`.

    Raises:
        InputError: `url` or the certificate is invalid, or the password variable is not set.
    """

    is_live = True
    buffer_ms = 500

    def __init__(
        self, url: str, camera: CameraConfig, base_directory: Path, aligned_size: Size | None = None
    ) -> None:
        certificate = (
            base_directory / camera.certificate.expanduser() if camera.certificate else None
        )
        self._endpoint = Endpoint(url, camera.user, camera.get_password(), certificate)
        self.name = self._endpoint.name
        self._buffer_seconds = camera.get_buffer_seconds(self.buffer_ms)
        self._min_round_trip_seconds = math.inf
        self._aligned_size = aligned_size

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        self._check_round_trip()
        endpoint = self._endpoint
        try:
            container = av.open(
                endpoint.url,
                options=FFMPEG_INPUT_OPTIONS | endpoint.ffmpeg_options,
                timeout=(OPEN_TIMEOUT_SECONDS, max(READ_TIMEOUT_SECONDS, 2 * self._buffer_seconds)),
                **LENIENT_METADATA_OPTIONS,
            )
            if not container.streams.video or not container.streams.video[0].codec_context:
                container.close()
                raise OSError("the stream has no video track in a supported codec")
            yield from self._decode_container(container)
        except av.FFmpegError as error:
            raise endpoint.translate_error(error) from None

    def _check_round_trip(self) -> None:
        """Raise `OSError` if the round-trip time exceeds its minimum by more than the buffer.

        Timestamps restart on each connection, so only the round-trip time reveals added delay.
        """
        round_trip_seconds = self._endpoint.measure_round_trip()
        if round_trip_seconds is not None:
            self._min_round_trip_seconds = min(self._min_round_trip_seconds, round_trip_seconds)
            if round_trip_seconds > self._min_round_trip_seconds + self._buffer_seconds:
                # The message omits the measurement, because each distinct fault is logged.
                buffer_ms = self._buffer_seconds * 1000
                raise OSError(f"its round-trip time rose by over buffer_ms={buffer_ms:g}")

    def _decode_container(self, container: InputContainer) -> Generator[CapturedFrame, None, None]:
        stream = container.streams.video[0]
        has_timestamps = container.format.name not in FORMATS_WITHOUT_TIMESTAMPS
        # Frame threading would add one frame of latency per thread.
        stream.codec_context.thread_type = "SLICE"
        time_base_seconds = float(stream.time_base or 0) if has_timestamps else None
        converter = VideoFrameConverter(float(stream.sample_aspect_ratio or 1), self._aligned_size)
        decoder = LiveStreamDecoder(stream.codec_context, time_base_seconds, self.name, converter)
        # A file on a web server plays once, at its own frame rate.
        is_file = (
            has_timestamps and self._endpoint.url.startswith("http") and bool(container.duration)
        )
        receiver = PacketReceiver(container, is_paced=is_file)
        previous_arrival_time = math.inf
        # This is a decaying maximum of the interval between packets.
        peak_interval = math.inf
        try:
            for packet, arrival_time in receiver.iter_packets():
                interval = arrival_time - previous_arrival_time
                previous_arrival_time = arrival_time
                if not has_timestamps and interval > 2 * peak_interval + self._buffer_seconds:
                    raise OSError(
                        "the stream stalled, and has no timestamps to measure its latency"
                    )
                decayed_interval = 0.9 * peak_interval if peak_interval < math.inf else 0.25
                peak_interval = max(interval, decayed_interval)
                yield from decoder(packet, arrival_time, receiver.newest_keyframe_time)
        finally:
            decoder.close()
            receiver.stop()
        if is_file:
            raise EOFError


class PacketReceiver:
    """Demuxes packets on a background thread, which closes the container when it exits.

    Arrival times therefore stay accurate while the decoder is behind, which distinguishes an
    overloaded host from a delayed camera.

    Args:
        container: An open container, of which the first video stream is read.
        is_paced: Whether to delay each packet until its DTS, which plays a file in real time.

    Attributes:
        newest_keyframe_time: The arrival time of the newest keyframe, on the monotonic clock.
    """

    def __init__(self, container: InputContainer, is_paced: bool) -> None:
        self.newest_keyframe_time = -math.inf
        self._queue: SimpleQueue[tuple[av.Packet[av.VideoStream], float] | Exception | None]
        self._queue = SimpleQueue()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(
            target=self._receive_packets, args=(container, is_paced), name="receiver", daemon=True
        )
        self._thread.start()

    def iter_packets(self) -> "Generator[tuple[av.Packet[av.VideoStream], float], None, None]":
        """Yield each packet with its arrival time, then raise the thread's exception, if any."""
        while (entry := self._queue.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            yield entry

    def stop(self) -> None:
        """Stop the thread, waiting until its current read returns or times out."""
        self._stop_event.set()
        self._thread.join()

    def _receive_packets(self, container: InputContainer, is_paced: bool) -> None:
        time_origin = time.monotonic() - (container.start_time or 0) / av.time_base
        try:
            with container:
                for packet in container.demux(container.streams.video[0]):
                    if is_paced and packet.dts is not None and packet.time_base:
                        deadline = time_origin + float(packet.dts * packet.time_base)
                        self._stop_event.wait(deadline - time.monotonic())
                    if self._stop_event.is_set():
                        return
                    arrival_time = time.monotonic()
                    if packet.is_keyframe:
                        self.newest_keyframe_time = arrival_time
                    self._queue.put((packet, arrival_time))
        except Exception as error:
            self._queue.put(error)
        finally:
            self._queue.put(None)
