"""A sink that writes H.264 files, which remain playable if the process is killed."""

import errno
import logging
from contextlib import suppress
from pathlib import Path

import av

from duskfuse.runtime.core.dates import format_creation_time
from duskfuse.runtime.core.errors import DuskfuseError, InputError, summarize_error
from duskfuse.runtime.core.files import find_unused_path
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import RecordingPosition, Sink
from duskfuse.runtime.sinks.h264 import H264Encoder

log = logging.getLogger(__name__)

MUXERS_BY_SUFFIX = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".ts": "mpegts"}


class DiskFullError(DuskfuseError):
    """A write failed because the disk is full or a quota is exceeded."""

    ERRNO_CODES = errno.ENOSPC, errno.EDQUOT


def get_muxer_name(path: Path) -> str:
    """Return FFmpeg's muxer for the extension of `path`. Raise `InputError` if there is none."""
    if path.suffix.lower() not in MUXERS_BY_SUFFIX:
        raise InputError(
            f"Cannot determine the output type of {path}. End the path with "
            f"{', '.join(MUXERS_BY_SUFFIX)} for a video, .mcap for a bag, or / for a directory."
        )
    return MUXERS_BY_SUFFIX[path.suffix.lower()]


class VideoSink(Sink[Frame]):
    """Encodes frames with x264 into a file, which the first write creates.

    `write` and `close` raise `DiskFullError` or another `DuskfuseError` if FFmpeg fails.

    Args:
        path: The output file. Its extension selects the container.
        bitrate: Bits per second, or None for constant quality.
        is_unbounded: Whether the recording may have any length.
    """

    is_recording = True

    def __init__(self, path: Path, bitrate: int | None, is_unbounded: bool) -> None:
        self.name = str(path)
        self.path = path
        self._bitrate = bitrate
        # MP4 is written in fragments, and closing converts it to a regular MP4. An unbounded file
        # stays fragmented, because the index for that conversion would grow in memory indefinitely.
        trailer_flag = "skip_trailer" if is_unbounded else "hybrid_fragmented"
        fragment_options = {"movflags": f"frag_every_frame+empty_moov+{trailer_flag}"}
        options_by_muxer = {
            "mp4": fragment_options,
            "mov": fragment_options,
            "matroska": {"cluster_time_limit": "250"},
        }
        self._muxer_name = get_muxer_name(path)
        self._muxer_options = {"flush_packets": "1"} | options_by_muxer.get(self._muxer_name, {})
        self._encoder: H264Encoder | None = None

    def write(self, frame: Frame) -> None:
        if self._encoder and self._encoder.size != frame.size:
            self._move_early_frames()
        try:
            if self._encoder is None:
                container = av.open(
                    f"file:{self.path}",
                    "w",
                    self._muxer_name,
                    container_options=self._muxer_options,
                )
                # MPEG-TS has no creation time tag, but players display the service name.
                tag = "service_name" if self._muxer_name == "mpegts" else "creation_time"
                container.metadata[tag] = format_creation_time(frame.stamp_ns)
                self._encoder = H264Encoder(container, frame.size, frame.fps, self._bitrate)
            self._encoder.write(frame)
            self.position = RecordingPosition(self.path, self._encoder.elapsed_seconds)
        except av.FFmpegError as error:
            with suppress(DuskfuseError):
                self.close()
            with suppress(OSError):
                if self.path.is_file() and not self.path.stat().st_size:
                    self.path.unlink()
            raise self._translate_error(error) from None

    def _move_early_frames(self) -> None:
        """Close the file and rename it to `STEM-early`, because a file has only one frame size.

        The frame size changes when the visible camera connects after the thermal camera.
        """
        self.close()
        early_path = find_unused_path(self.path.with_stem(f"{self.path.stem}-early"))
        self.path.rename(early_path)
        log.info("The frames recorded before the visible camera connected are in %s", early_path)

    def close(self) -> None:
        encoder = self._encoder
        self._encoder = None
        try:
            if encoder:
                encoder.close()
        except av.FFmpegError as error:
            raise self._translate_error(error) from None

    def _translate_error(self, error: av.FFmpegError) -> DuskfuseError:
        error_class = DiskFullError if error.errno in DiskFullError.ERRNO_CODES else DuskfuseError
        return error_class(
            f"Cannot write {self.path}: {summarize_error(error)}. Free disk space or choose "
            "another output path; the frames written so far are playable."
        )
