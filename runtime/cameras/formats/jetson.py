"""Jetson's hardware decoder, run in a GStreamer subprocess.

Packets and frames travel in the GStreamer Data Protocol (GDP), which preserves their timestamps.
"""

import queue
import struct
import threading
from typing import Any

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from duskfuse.runtime.core.gstreamer import GstSubprocess

DECODER_PIPELINE = "nvv4l2decoder{options} ! nvvidconv"
# Without this option, the decoded picture buffer (DPB) delays frames.
DISABLE_DPB_OPTION = " disable-dpb=true"
# Maps FFmpeg's codec name to GStreamer's codec name and length-prefixed stream format.
GSTREAMER_CODEC_NAMES = {"h264": ("h264", "avc"), "hevc": ("h265", "hvc1")}

# Fields: version, payload type, payload length, PTS, duration, offset, end offset, flags, DTS.
GDP_HEADER = struct.Struct(">B3xHI4QHQ10x")
GDP_BUFFER = 1
GDP_CAPS = 2
GDP_STREAM_START_EVENT = 64 + 0x280E
GDP_SEGMENT_EVENT = 64 + 0x460E
GST_CLOCK_TIME_NONE = 2**64 - 1
STREAM_START_PAYLOAD = b"GstEventStreamStart, stream-id=(string)video, flags=(GstStreamFlags)0;\0"
SEGMENT_PAYLOAD = (
    b'GstEventSegment, segment=(GstSegment)"segment, flags=(GstSegmentFlags)0, rate=(double)1, '
    b"applied-rate=(double)1, format=(GstFormat)time, base=(guint64)0, offset=(guint64)0, "
    b"start=(guint64)0, stop=(guint64)18446744073709551615, time=(guint64)0, position=(guint64)0, "
    b'duration=(guint64)18446744073709551615;";\0'
)
# GDP timestamps are unsigned, and a reordered frame can have a lower PTS than the first packet.
TIMESTAMP_OFFSET_NS = 100 * 10**9
MAX_REORDERED_FRAMES = 20
FRAME_TIMEOUT_SECONDS = 5


class JetsonDecoder:
    """Decodes one H.264 or H.265 stream on Jetson's hardware.

    Args:
        context: The software decoder, which supplies the codec name and the extradata.
        reference_frame: A software-decoded frame, which supplies the size and the color tags.
    """

    name = "Jetson's decoder"

    def __init__(self, context: VideoCodecContext, reference_frame: av.VideoFrame) -> None:
        codec, length_prefixed_format = GSTREAMER_CODEC_NAMES[context.name]
        extradata = context.extradata or b""
        self._reference_frame = reference_frame
        self._max_pending_count = MAX_REORDERED_FRAMES if context.has_b_frames else 0
        options = "" if self._max_pending_count else DISABLE_DPB_OPTION
        decoder = DECODER_PIPELINE.format(options=options)
        self._subprocess = GstSubprocess(
            f"gdpdepay ! {codec}parse ! {decoder} ! video/x-raw,format=I420 ! gdppay"
        )
        is_length_prefixed = extradata.startswith(b"\1")
        if is_length_prefixed:
            stream_format = f"{length_prefixed_format},codec_data=(buffer){extradata.hex()}"
        else:
            stream_format = "byte-stream"
        caps = f"video/x-{codec},alignment=au,stream-format={stream_format}\0".encode()
        # The preamble and the parameter sets are sent once, with the first packet.
        self._preamble = (
            _pack_gdp_packet(GDP_STREAM_START_EVENT, STREAM_START_PAYLOAD)
            + _pack_gdp_packet(GDP_CAPS, caps)
            + _pack_gdp_packet(GDP_SEGMENT_EVENT, SEGMENT_PAYLOAD)
        )
        self._parameter_sets = b"" if is_length_prefixed else extradata
        self._first_pts: int | None = None
        # Maps each pending packet's GDP timestamp to (pts, time_base), or to None to discard it.
        self._pending: dict[int, tuple[int, Any] | None] = {}
        # Entries are (GDP timestamp, I420 pixels). None marks the end of the output.
        self._output_queue: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_output, name="decoder", daemon=True).start()

    def decode(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
        """Decode `packet`, or drain the decoder if it is None or empty. Return the ready frames.

        Raises:
            OSError: `packet` has no usable PTS, or the decoder did not output every frame, in
                order and at the size of `reference_frame`.
        """
        if packet is not None and packet.size:
            self._send_packet(packet)
        else:
            self._subprocess.close_input()
            self._max_pending_count = 0
        frames = []
        while len(self._pending) > self._max_pending_count or (
            self._pending and not self._output_queue.empty()
        ):
            frames.append(self._receive_frame())
        return [frame for frame in frames if frame is not None]

    def _send_packet(self, packet: "av.Packet[Any]") -> None:
        if packet.pts is None or not packet.time_base:
            raise OSError(
                f"a packet has no timestamp (pts={packet.pts}, time_base={packet.time_base})"
            )
        if self._first_pts is None:
            self._first_pts = packet.pts
        elapsed_ns = round((packet.pts - self._first_pts) * packet.time_base * 10**9)
        timestamp_ns = TIMESTAMP_OFFSET_NS + elapsed_ns
        if timestamp_ns < 0 or timestamp_ns in self._pending:
            raise OSError(f"the stream's timestamps jumped back to pts={packet.pts}")
        self._pending[timestamp_ns] = None if packet.is_discard else (packet.pts, packet.time_base)
        payload = self._parameter_sets + bytes(packet)
        self._subprocess.write(self._preamble + _pack_gdp_packet(GDP_BUFFER, payload, timestamp_ns))
        self._preamble = self._parameter_sets = b""

    def _receive_frame(self) -> av.VideoFrame | None:
        """Wait for the next frame. Return None if its packet was flagged to be discarded."""
        try:
            entry = self._output_queue.get(timeout=FRAME_TIMEOUT_SECONDS)
        except queue.Empty:
            raise OSError(f"the decoder output no frame within {FRAME_TIMEOUT_SECONDS} s") from None
        if entry is None or entry[0] != min(self._pending):
            raise OSError("the decoder stopped or skipped a frame")
        timestamp_ns, pixels = entry
        timing = self._pending.pop(timestamp_ns)
        if not timing:
            return None
        frame = av.VideoFrame.from_numpy_buffer(pixels, "yuv420p")
        frame.pts, frame.time_base = timing
        frame.colorspace = self._reference_frame.colorspace
        frame.color_range = self._reference_frame.color_range
        return frame

    def _read_output(self) -> None:
        """Queue the subprocess's frames until its output ends or has an unexpected frame size."""
        width, height = self._reference_frame.width, self._reference_frame.height
        expected_caps = {f"width=(int){width}".encode(), f"height=(int){height}".encode()}
        with self._subprocess.output as output:
            while len(header := output.read(GDP_HEADER.size)) == GDP_HEADER.size:
                _, payload_type, length, timestamp_ns, *_ = GDP_HEADER.unpack(header)
                payload = np.empty(length, np.uint8)
                if output.readinto(payload.data) < length:
                    break
                if payload_type == GDP_CAPS:
                    actual_caps = set(bytes(payload).strip(b"\0").split(b", "))
                    if not expected_caps <= actual_caps:
                        break
                if payload_type == GDP_BUFFER:
                    if length != width * height * 3 // 2:
                        break
                    self._output_queue.put((timestamp_ns, payload.reshape(-1, width)))
        self._output_queue.put(None)

    def close(self) -> None:
        """Kill the subprocess."""
        self._subprocess.kill()


def _pack_gdp_packet(
    payload_type: int, payload: bytes, timestamp_ns: int = GST_CLOCK_TIME_NONE
) -> bytes:
    unset_fields = [GST_CLOCK_TIME_NONE] * 3
    header = GDP_HEADER.pack(
        1, payload_type, len(payload), timestamp_ns, *unset_fields, 0, GST_CLOCK_TIME_NONE
    )
    return header + payload
