"""A sink that publishes H.264 to an RTSP server."""

import threading
import time
from contextlib import suppress

import av

from duskfuse.runtime.core.endpoint import Endpoint
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.h264 import H264Encoder, create_fastest_encoder

TIMEOUT_SECONDS = 3
MUXER_OPTIONS = {
    "rtsp_transport": "tcp",
    "timeout": f"{TIMEOUT_SECONDS}000000",  # In microseconds.
    "flush_packets": "1",
}
HEARTBEAT_INTERVAL_SECONDS = 1


class RtspSink(Sink[Frame]):
    """Publishes to `server` at `bitrate` bits per second, or at the encoder's default if None.

    It connects on the first write and whenever the frame size changes. `write` raises `OSError` if
    the server is unreachable or stalls, and `InputError` for invalid credentials or certificates.
    """

    is_realtime = True

    def __init__(self, server: Endpoint, bitrate: int | None) -> None:
        self.name = server.name
        self._server = server
        self._bitrate = bitrate
        self._encoder: H264Encoder | None = None
        self._heartbeat: RtspHeartbeat | None = None

    def write(self, frame: Frame) -> None:
        # Network video recorders decode only YUV 4:2:0, which requires even dimensions.
        size = frame.size[0] // 2 * 2, frame.size[1] // 2 * 2
        try:
            if self._encoder is None or self._encoder.size != size:
                self.close()
                options = MUXER_OPTIONS | self._server.ffmpeg_options
                container = av.open(self._server.url, "w", "rtsp", container_options=options)
                self._encoder = create_fastest_encoder(container, size, frame.fps, self._bitrate)
                container.start_encoding()
                self._heartbeat = RtspHeartbeat(self._server)
            start_time = time.monotonic()
            self._encoder.write(frame)
        except av.FFmpegError as error:
            raise self._server.translate_error(error) from None
        # FFmpeg discards the result of the socket write, so only its duration reveals a timeout.
        has_timed_out = time.monotonic() - start_time >= TIMEOUT_SECONDS
        if has_timed_out or (self._heartbeat and self._heartbeat.has_timed_out):
            raise OSError("the server has stalled")

    def close(self) -> None:
        encoder = self._encoder
        self._encoder = None
        if self._heartbeat:
            self._heartbeat.stop()
        with suppress(av.FFmpegError, OSError):
            if encoder:
                encoder.close()


class RtspHeartbeat:
    """Sends an OPTIONS request to `server` every `HEARTBEAT_INTERVAL_SECONDS`, from a thread.

    At a low bitrate, socket buffers would otherwise hide a stalled server for minutes.

    Attributes:
        has_timed_out: Whether the server has timed out after responding at least once.
    """

    def __init__(self, server: Endpoint) -> None:
        self.has_timed_out = False
        self._stop_event = threading.Event()
        threading.Thread(
            target=self._poll_server, args=(server,), name="heartbeat", daemon=True
        ).start()

    def stop(self) -> None:
        """Signal the thread to exit, without waiting for it."""
        self._stop_event.set()

    def _poll_server(self, server: Endpoint) -> None:
        has_responded = False  # Some servers accept only one client, and never respond here.
        while not self._stop_event.is_set():
            try:
                with server.connect() as connection:
                    while not self._stop_event.is_set():
                        server.send_request(connection)
                        has_responded = True
                        self._stop_event.wait(HEARTBEAT_INTERVAL_SECONDS)
            except OSError as error:
                self.has_timed_out |= has_responded and isinstance(error, TimeoutError)
                self._stop_event.wait(5 * HEARTBEAT_INTERVAL_SECONDS)
