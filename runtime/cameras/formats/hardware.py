"""Hardware video decoding, used only where its output matches the software decoder's."""

import logging
from collections import deque
from contextlib import closing
from typing import Any

import av
import cv2
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from duskfuse.runtime.cameras.formats.jetson import JetsonDecoder
from duskfuse.runtime.cameras.formats.video import VideoFrameConverter, get_display_orientation
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.errors import summarize_error

log = logging.getLogger(__name__)

# Smaller frames cost less to decode on the CPU than to download from the hardware decoder.
MIN_HARDWARE_DECODE_PIXELS = 1280 * 720
MAX_PIXEL_DIFFERENCE_LEVELS = 2
MAX_RETAINED_PACKETS = 1000
DECODER_ERRORS = av.FFmpegError, OSError, RuntimeError, ValueError

# A probe can take a second, so results are cached to keep reconnects fast.
_probe_results: dict[object, bool] = {}


class NvdecDecoder:
    """Decodes with NVDEC through FFmpeg. The interface is that of `JetsonDecoder`."""

    name = "NVDEC"

    def __init__(self, context: VideoCodecContext, reference_frame: av.VideoFrame) -> None:
        hwaccel = HWAccel("cuda", allow_software_fallback=False)
        self._context: Any = av.CodecContext.create(context.name, "r", hwaccel=hwaccel)
        self._context.extradata = context.extradata

    def decode(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
        """Decode `packet`, or drain the decoder if it is None, and return the ready frames."""
        return self._context.decode(packet)

    def close(self) -> None:
        """Release the codec context."""
        self._context = None


HardwareDecoder = JetsonDecoder | NvdecDecoder


class AutoSelectDecoder:
    """Decodes one stream, selecting hardware or software decoding at the first keyframe.

    After a hardware failure, it falls back to software without dropping or repeating frames.

    Args:
        context: The stream's software decoder.
        name: The stream's name in log messages and in the probe cache.
        is_live: Whether the stream comes from a network camera and can lose packets.
    """

    def __init__(self, context: VideoCodecContext, name: str, is_live: bool) -> None:
        self._context = context
        self._name = name
        self._is_live = is_live
        self._decoder_class: type[HardwareDecoder] | None = None
        if platform_info.is_jetson():
            # Jetson's decoder conceals lost frames, and `FrameNumberTracker` detects them only in
            # H.264.
            is_supported = context.name == "h264" or (context.name == "hevc" and not is_live)
            self._decoder_class = JetsonDecoder if is_supported else None
        elif context.name in ("h264", "hevc") and platform_info.get_gpu_name():
            self._decoder_class = NvdecDecoder
        self._hardware_decoder: HardwareDecoder | None = None
        self._recent_packets: deque[av.Packet[Any]] = deque(maxlen=MAX_RETAINED_PACKETS)
        self._emitted_pts: deque[int | None] = deque(maxlen=MAX_RETAINED_PACKETS)
        # PTS values of already emitted frames that the software fallback will decode again.
        self._duplicate_pts: set[int | None] = set()

    def decode(self, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        """Decode `packet` and return the ready frames. Software decoding errors propagate."""
        # The first packet of a connection may have no PTS yet, so wait for the next keyframe.
        is_pts_pending = self._is_live and packet.pts is None
        can_start = not self._hardware_decoder and packet.is_keyframe and not is_pts_pending
        if self._decoder_class and can_start:
            self._select_decoder(self._decoder_class, packet)
        if not self._hardware_decoder:
            return self._drop_duplicates(self._context.decode(packet))
        self._recent_packets.append(packet)
        try:
            frames = self._hardware_decoder.decode(packet)
        except DECODER_ERRORS as error:
            return self._replay_in_software(error)
        self._emitted_pts.extend(frame.pts for frame in frames)
        return frames

    def flush_buffers(self) -> None:
        """Discard all buffered frames. Hardware decoding restarts at the next keyframe."""
        self._context.flush_buffers()
        self.close()

    def close(self) -> None:
        """Close the hardware decoder, if any, and discard the retained packets."""
        if self._hardware_decoder:
            self._hardware_decoder.close()
        self._hardware_decoder = None
        self._emitted_pts.clear()
        self._recent_packets.clear()

    def _select_decoder(
        self, decoder_class: type[HardwareDecoder], keyframe: "av.Packet[Any]"
    ) -> None:
        """Start `decoder_class` if it passes the probe. Otherwise disable hardware decoding."""
        context = self._context
        self._decoder_class = None
        frames = context.decode(keyframe) + context.decode(None)
        context.flush_buffers()
        reference = frames[-1] if frames and keyframe.pts is not None else None
        if (
            reference is None
            or reference.interlaced_frame
            or any(get_display_orientation(reference))
        ):
            log.info("Using the CPU to decode %s", self._name)
            return
        width, height = reference.width, reference.height
        cache_key = decoder_class, self._name, context.name, width, height, reference.format.name
        if cache_key not in _probe_results:
            is_large = width * height >= MIN_HARDWARE_DECODE_PIXELS
            is_usable = is_large and self._probe_decoder(decoder_class, keyframe, reference)
            _probe_results[cache_key] = is_usable
            decoder_name = decoder_class.name if is_usable else "the CPU"
            log.info("Using %s to decode %s", decoder_name, self._name)
        if _probe_results[cache_key]:
            try:
                self._hardware_decoder = decoder_class(context, reference)
                self._decoder_class = decoder_class
            except DECODER_ERRORS as error:
                self._disable_hardware(error)

    def _probe_decoder(
        self,
        decoder_class: type[HardwareDecoder],
        keyframe: "av.Packet[Any]",
        reference_frame: av.VideoFrame,
    ) -> bool:
        """Return whether `decoder_class` decodes `keyframe` to the pixels of `reference_frame`."""
        try:
            with closing(decoder_class(self._context, reference_frame)) as decoder:
                (frame,) = decoder.decode(keyframe) + decoder.decode(None)
            actual = VideoFrameConverter()(frame).get_pixels()
            expected = VideoFrameConverter()(reference_frame).get_pixels()
            max_difference = cv2.absdiff(actual, expected).max()
            if max_difference > MAX_PIXEL_DIFFERENCE_LEVELS:
                raise ValueError(
                    f"the output differs from software decoding by {max_difference} levels; the "
                    f"limit is {MAX_PIXEL_DIFFERENCE_LEVELS}"
                )
        except (*DECODER_ERRORS, cv2.error) as error:
            reason = summarize_error(error)
            log.info("%s failed the probe for %s: %s", decoder_class.name, self._name, reason)
            return False
        return True

    def _replay_in_software(self, error: Exception) -> list[av.VideoFrame]:
        """Decode again in software from the last emitted keyframe, so that no frame is lost."""
        packets = list(self._recent_packets)
        emitted_pts = set(self._emitted_pts)
        keyframe_indices = [
            index
            for index, packet in enumerate(packets)
            if packet.is_keyframe and packet.pts in emitted_pts
        ]
        self._disable_hardware(error)
        packets = packets[max(keyframe_indices, default=0) :]
        self._duplicate_pts = {packet.pts for packet in packets} & emitted_pts
        return [frame for packet in packets for frame in self.decode(packet)]

    def _drop_duplicates(self, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        new_frames = [frame for frame in frames if frame.pts not in self._duplicate_pts]
        self._duplicate_pts.difference_update(frame.pts for frame in frames)
        return new_frames

    def _disable_hardware(self, error: Exception) -> None:
        log.warning("Falling back to the CPU to decode %s: %s", self._name, summarize_error(error))
        self._decoder_class = None
        self.close()
