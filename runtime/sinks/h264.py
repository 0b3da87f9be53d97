"""Low-latency H.264 encoding into a PyAV container."""

import contextlib
import io
import logging
import queue
import subprocess
import threading
from collections import deque
from fractions import Fraction
from functools import cache
from typing import Any

import av
from av.bitstream import BitStreamFilterContext
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from duskfuse.runtime.cameras.formats.video import SWS_ACCURATE_FLAGS
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.gstreamer import GstSubprocess
from duskfuse.runtime.core.image_ops import Image, Size, letterbox_image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes

log = logging.getLogger(__name__)

TIME_BASE = Fraction(1, 90000)
MIN_NOMINAL_FPS = 0.01
SMPTE170M = 6  # FFmpeg's tag for the BT.601 matrix, which players that ignore tags also assume.
X264_OPTIONS = {"preset": "superfast", "tune": "zerolatency"}
NVENC_OPTIONS = {"preset": "p2", "tune": "ll", "zerolatency": "1", "delay": "0", "bf": "0"}
JETSON_ENCODER_ELEMENTS = (
    "nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! nvv4l2h264enc "
    "bitrate={bitrate} iframeinterval={gop} idrinterval={gop}"
)
# Clients that join mid-stream need the SPS and PPS at every keyframe. With the driver of Jetson
# Thor, the encoder element has neither `insert-` property, so h264parse is the fallback.
JETSON_HEADER_OPTIONS = "insert-sps-pps=1 insert-vui=1", "! h264parse config-interval=-1"
ENCODER_DISPLAY_NAMES = {"libx264": "x264 on the CPU", "h264_nvenc": "NVENC"}


@cache  # Logs once for each encoder and size.
def _log_encoder(encoder_name: str, size: Size) -> None:
    log.info("Using %s to encode %dx%d", encoder_name, *size)


class H264Encoder:
    """Encodes with x264 or NVENC through PyAV, and muxes each packet immediately.

    Args:
        container: The output, which `close` also closes.
        size: The encoded size. Other frames are letterboxed to it. An odd size selects YUV 4:4:4.
        fps: The nominal frame rate, which also sets a GOP of one second.
        bitrate: Bits per second, or None for constant quality.
        codec: "libx264" or "h264_nvenc".
    """

    def __init__(
        self,
        container: OutputContainer,
        size: Size,
        fps: float,
        bitrate: int | None,
        codec: str = "libx264",
    ) -> None:
        self.size = size
        self._container = container
        self._reformatter = VideoReformatter()
        # The rate is only nominal, because each frame has its own timestamp.
        self._frame_rate = Fraction(max(fps, MIN_NOMINAL_FPS)).limit_denominator(1001)
        self._gop_size = max(1, round(fps))
        self._pixel_format = "yuv444p" if (size[0] | size[1]) & 1 else "yuv420p"
        self._start_time: float | None = None
        self._last_pts = -1
        self._open_stream(codec, bitrate)
        if container.format.name != "null":  # `_can_open_nvenc` probes with the null muxer.
            _log_encoder(ENCODER_DISPLAY_NAMES.get(codec, "Jetson's encoder"), size)

    def _open_stream(self, codec: str, bitrate: int | None) -> None:
        rate_control = {"crf": "20"} if codec == "libx264" else {"cq": "23"}
        if bitrate:
            rate_control = dict.fromkeys(("b", "maxrate", "bufsize"), str(bitrate))
        options = (X264_OPTIONS if codec == "libx264" else NVENC_OPTIONS) | rate_control
        stream = self._container.add_stream(codec, self._frame_rate, options)
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.width, context.height = self.size
        context.pix_fmt = self._pixel_format
        context.gop_size = self._gop_size
        context.time_base = TIME_BASE
        context.colorspace = SMPTE170M
        context.color_range = ColorRange.MPEG
        self._stream = stream

    @property
    def elapsed_seconds(self) -> float:
        """The presentation time of the latest frame."""
        return float(self._last_pts * TIME_BASE)

    def write(self, frame: Frame) -> None:
        """Encode the output image of `frame` at `frame.time`."""
        self.write_image(frame.lazy_image, frame.time)

    def write_image(self, image: LazyImage, time: float) -> None:
        """Encode `image` at `time`, in seconds. The first image gets a PTS of 0."""
        if image.has_planes and image.size == self.size:
            video_frame = av.VideoFrame.from_numpy_buffer(image.to_i420().to_packed(), "yuv420p")
        else:
            video_frame = self._convert_to_yuv(letterbox_image(image.get_pixels(), self.size))
        if self._start_time is None:
            self._start_time = time
        elapsed_seconds = time - self._start_time
        # Snap times that were rounded to milliseconds to the frame grid, for a constant frame rate.
        grid_seconds = round(elapsed_seconds * self._frame_rate) / self._frame_rate
        is_near_grid = abs(elapsed_seconds - grid_seconds) < 0.002
        pts = round((grid_seconds if is_near_grid else elapsed_seconds) / TIME_BASE)
        self._last_pts = max(self._last_pts + 1, pts)
        video_frame.pts = self._last_pts
        video_frame.time_base = TIME_BASE
        self._encode_frame(video_frame)

    def _convert_to_yuv(self, bgr: Image) -> av.VideoFrame:
        if self._pixel_format == "yuv420p":
            return av.VideoFrame.from_numpy_buffer(I420Planes.from_bgr(bgr).to_packed(), "yuv420p")
        return self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(bgr, format="bgr24"),
            format=self._pixel_format,
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            interpolation=SWS_ACCURATE_FLAGS,
        )

    def _encode_frame(self, video_frame: av.VideoFrame | None) -> None:
        """Encode and mux `video_frame`. None ends the stream."""
        for packet in self._stream.encode(video_frame):
            packet.duration = round(1 / self._frame_rate / TIME_BASE)
            self._container.mux(packet)

    def close(self) -> None:
        """End the stream and close the container."""
        with self._container:
            self._encode_frame(None)


class GStreamerH264Encoder(H264Encoder):
    """Encodes in a GStreamer subprocess, because only GStreamer can use Jetson's encoder.

    `codec` is a pipeline description with optional `{bitrate}` and `{gop}` placeholders. Muxing
    stays in this process, so the subprocess never receives the output URL.
    """

    def _open_stream(self, codec: str, bitrate: int | None) -> None:
        width, height = self.size
        bitrate = bitrate or round(0.15 * width * height * self._frame_rate)  # 0.15 bit per pixel.
        encoder_elements = codec.format(bitrate=bitrate, gop=self._gop_size)
        elements = (
            f"rawvideoparse format=i420 width={width} height={height} "
            f"plane-strides=<{width},{width // 2},{width // 2}> "
            f"plane-offsets=<0,{width * height},{width * height * 5 // 4}> colorimetry=bt601 "
            f"framerate={self._frame_rate.numerator}/{self._frame_rate.denominator} "
            f"! {encoder_elements} ! video/x-h264,stream-format=byte-stream"
        )
        self._stream = self._container.add_mux_stream(
            "h264", self._frame_rate, width=width, height=height
        )  # type: ignore[assignment]
        # Some encoders cannot write this tag. Without it, players assume BT.709 for large frames.
        self._color_tag_filter = BitStreamFilterContext(
            f"h264_metadata=matrix_coefficients={SMPTE170M}", self._stream
        )
        self._subprocess = GstSubprocess(elements, width * height * 3 // 2)
        self._pending_pts: deque[int | None] = deque()
        self._packet_queue: queue.SimpleQueue[av.Packet[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._read_packets, name="encoder", daemon=True).start()

    def _read_packets(self) -> None:
        parser = av.CodecContext.create("h264", "r")
        with self._subprocess.output as output:
            while chunk := output.read1():
                for packet in parser.parse(chunk):
                    for tagged_packet in self._color_tag_filter.filter(packet):
                        self._packet_queue.put(tagged_packet)

    def _encode_frame(self, video_frame: av.VideoFrame | None) -> None:
        if video_frame is None:
            self._subprocess.kill()
            return
        self._pending_pts.append(video_frame.pts)
        self._subprocess.write(video_frame.to_ndarray().tobytes())
        while not self._packet_queue.empty():
            packet = self._packet_queue.get()
            packet.stream = self._stream
            packet.time_base = TIME_BASE
            packet.pts = packet.dts = self._pending_pts.popleft()
            self._container.mux(packet)


def create_fastest_encoder(
    container: OutputContainer, size: Size, fps: float, bitrate: int | None
) -> H264Encoder:
    """Create a hardware encoder if one supports `size`, or else an x264 encoder.

    The arguments are those of `H264Encoder`, except that `size` must be even.
    """
    if platform_info.is_jetson() and (elements := _find_jetson_encoder_elements(size)):
        return GStreamerH264Encoder(container, size, fps, bitrate, elements)
    codec = "h264_nvenc" if _can_open_nvenc(size) else "libx264"
    return H264Encoder(container, size, fps, bitrate, codec)


@cache
def _find_jetson_encoder_elements(size: Size) -> str | None:
    """Return the first pipeline description that encodes test frames of `size`, or None.

    A test run is necessary, because the Orin Nano has the element but no hardware encoder.
    """
    pipeline_template = (
        "videotestsrc num-buffers=3 ! video/x-raw,format=I420,width={},height={} ! {} ! fakesink"
    )
    for header_options in JETSON_HEADER_OPTIONS:
        elements = f"{JETSON_ENCODER_ELEMENTS} {header_options}"
        pipeline = pipeline_template.format(*size, elements.format(bitrate=10**6, gop=30))
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                ["gst-launch-1.0", *pipeline.split()], capture_output=True, timeout=20, check=True
            )
            return elements
    return None


def _can_open_nvenc(size: Size) -> bool:
    if platform_info.get_gpu_name():
        with (
            contextlib.suppress(av.FFmpegError, ValueError),
            av.open(io.BytesIO(), "w", "null") as container,
        ):
            H264Encoder(container, size, 30, None, "h264_nvenc")
            container.start_encoding()
            return True
    return False
