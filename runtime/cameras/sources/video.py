"""Video files as a recorded source."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer

from duskfuse.runtime.cameras.formats import infiray
from duskfuse.runtime.cameras.formats.hardware import AutoSelectDecoder
from duskfuse.runtime.cameras.formats.interlace import Deinterlacer
from duskfuse.runtime.cameras.formats.video import VideoFrameConverter
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import DEFAULT_FPS, CapturedFrame
from duskfuse.runtime.core.image_ops import Image, Size, check_image_size
from duskfuse.runtime.core.lazy_image import LazyImage

# Without a whitelist, FFmpeg also renders text files as video, and opens the entries of playlists.
ALLOWED_CONTAINER_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,gif,yuv4mpegpipe,h264,hevc,m4v,dhav,mjpeg"
)
# Before version 19, PyAV by default raises an exception for metadata that is not UTF-8.
LENIENT_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__ < "19" else {}
)
# This metadata key marks files whose timestamps share one origin. Its value is the format version.
RECORDING_TAG = "DUSKFUSE_RECORDING"
RECORDING_FORMAT_VERSION = 1
FPS_SAMPLE_FRAME_COUNT = 31


class VideoSource(Source):
    """One video track of a file.

    Args:
        path: The video file.
        track: The number of the video track, from 1.
        is_thermal: Whether to extract the raw counts from stacked InfiRay frames.
        aligned_size: The camera's frame size in the rig's alignment, for `VideoFrameConverter`.

    Raises:
        InputError: The file is not a decodable video, has no such `track`, has an unsupported frame
            size, or is a recording of a newer format version.
    """

    def __init__(
        self, path: Path, track: int = 1, is_thermal: bool = False, aligned_size: Size | None = None
    ) -> None:
        self.name = f"{path}#{track}" if track > 1 else str(path)
        self.files = (path,)
        self._track = track
        self._is_thermal = is_thermal
        self._aligned_size = aligned_size
        with self._open_container() as container:
            stream = self._get_stream(container)
            self.has_timestamps = container.format.name != "mjpeg"
            check_image_size((stream.codec_context.width, stream.codec_context.height), path)
            self.fps = float(stream.guessed_rate or DEFAULT_FPS)
            if stream.average_rate and abs(stream.average_rate / self.fps - 1) > 0.1:
                self.fps = float(stream.average_rate)  # The frame rate is variable.
            # `stream.frames` includes the hidden frames of a trimmed file, and only the first few
            # frames of a fragmented file.
            estimated_count = round(_get_duration_seconds(container) * self.fps)
            if stream.frames and (not estimated_count or abs(stream.frames - estimated_count) <= 1):
                self.frame_count = stream.frames
            else:
                self.frame_count = estimated_count or None
            format_version = int(container.metadata.get(RECORDING_TAG, 0))
            if format_version > RECORDING_FORMAT_VERSION:
                raise InputError(
                    f"{path} is a recording of format version {format_version}; the newest "
                    f"supported version is {RECORDING_FORMAT_VERSION}. Upgrade duskfuse."
                )
            if RECORDING_TAG in container.metadata:
                # The recorder had to estimate the header's frame rate at the first frame.
                self.fps = _measure_fps(container) or self.fps
                self.frame_count = round(_get_duration_seconds(container) * self.fps) or None

    def count_frames(self) -> int | None:
        """Count the packets, because header counts are unreliable, or absent after a crash."""
        frame_count = 0
        with self._open_container() as container, suppress(av.FFmpegError):
            for packet in container.demux(self._get_stream(container)):
                frame_count += bool(packet.size) and not packet.is_discard
        return frame_count

    def is_same_track(self, other: "VideoSource") -> bool:
        """Return whether `other` reads the same track of the same file."""
        return self.files[0].samefile(other.files[0]) and self._track == other._track

    def _get_stream(self, container: InputContainer) -> av.VideoStream:
        return container.streams.video[self._track - 1]

    def _open_container(self) -> InputContainer:
        (path,) = self.files
        if not path.stat().st_size:
            raise InputError(f"{path} is empty. Copy or record it again.")
        try:
            container = av.open(
                f"file:{path}",
                options={"format_whitelist": ALLOWED_CONTAINER_FORMATS},
                **LENIENT_METADATA_OPTIONS,
            )
        except av.FFmpegError as error:
            raise InputError(
                f"{path} is not a video, or is truncated ({summarize_error(error)}). "
                "Check that it plays, or copy it again."
            ) from None
        track_count = len(container.streams.video)
        if track_count and not 1 <= self._track <= track_count:
            container.close()
            raise InputError(
                f"{path} has {track_count} video track(s), so track {self._track} does not exist. "
                f"Specify a track from 1 to {track_count}."
            )
        if not track_count or not self._get_stream(container).codec_context:
            container.close()
            raise InputError(f"{path} has no video track in a supported codec. Use a video file.")
        return container

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        period = 1 / self.fps
        origin: float | None = None
        seconds = -period  # This is the time of the previous frame, relative to `origin`.
        with self._open_container() as container:
            sample_aspect_ratio = float(self._get_stream(container).sample_aspect_ratio or 1)
            converter = VideoFrameConverter(sample_aspect_ratio, self._aligned_size)
            has_shared_origin = RECORDING_TAG in container.metadata
            try:
                for frame in self._decode_frames(container):
                    timestamp = frame.time if self.has_timestamps else None
                    if timestamp is None:
                        timestamp = (origin or 0) + seconds + period
                    if origin is None and has_shared_origin:
                        origin = 0
                    elif origin is None or timestamp - origin <= seconds:
                        # Timestamps restart at each joint of a concatenated file.
                        origin = timestamp - (seconds + period)
                    seconds = timestamp - origin
                    raw_counts = _extract_infiray_counts(frame) if self._is_thermal else None
                    if raw_counts is None:
                        image = converter(frame)
                        kelvin_per_count = None
                    else:
                        image = LazyImage.from_array(raw_counts)
                        kelvin_per_count = infiray.KELVIN_PER_COUNT
                    yield CapturedFrame(
                        image, seconds, round(seconds * 1e9), kelvin_per_count=kelvin_per_count
                    )
            except (av.FFmpegError, EOFError) as error:
                raise InputError(
                    f"{self.name} is corrupt or truncated at {seconds + period:.1f} s "
                    f"({summarize_error(error)}). Copy it again, or trim it at that time."
                ) from None

    def _decode_frames(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        """Yield deinterlaced frames, then raise `EOFError` if the file is truncated."""
        stream = self._get_stream(container)
        deinterlacer = Deinterlacer()
        context = stream.codec_context
        # Frame threading delays and hides decoding errors, and only large frames need it.
        context.thread_type = "AUTO" if context.width * context.height > 1e6 else "NONE"
        packet_count = 0
        end_time = 0.0  # This covers all streams, as the container's duration does.
        with closing(AutoSelectDecoder(context, self.name, is_live=False)) as decoder:
            for packet in container.demux():
                if packet.pts is not None and packet.time_base:
                    end_pts = packet.pts + (packet.duration or 0)
                    end_time = max(end_time, float(end_pts * packet.time_base))
                if packet.stream is stream:
                    packet_count += bool(packet.size)
                    yield from deinterlacer(decoder.decode(packet))
        yield from deinterlacer.flush()
        expected_duration = max(_get_duration_seconds(container), stream.frames / self.fps)
        has_all_packets = 0 < stream.frames <= packet_count
        ends_early = end_time and end_time < expected_duration - max(0.2, 2 / self.fps)
        if not packet_count or (not has_all_packets and ends_early):
            raise EOFError(f"the header declares {expected_duration:.1f} s")


def _get_duration_seconds(container: InputContainer) -> float:
    return (container.duration or 0) / av.time_base


def _extract_infiray_counts(frame: av.VideoFrame) -> Image | None:
    if frame.format.name not in ("yuyv422", "gray16le"):
        return None
    words = np.frombuffer(cast(bytes, frame.planes[0]), "<u2").reshape(frame.height, -1)
    return infiray.extract_counts_if_stacked(words[:, : frame.width])


def _measure_fps(container: InputContainer) -> float | None:
    """Return the rate of the first frames if it differs from the header's by over 10%, or None."""
    stream = container.streams.video[0]
    timestamps = []
    with suppress(av.FFmpegError):
        for packet in islice(container.demux(stream), FPS_SAMPLE_FRAME_COUNT):
            if packet.pts is not None and packet.time_base:
                timestamps.append(float(packet.pts * packet.time_base))
    intervals = [later - earlier for earlier, later in pairwise(timestamps)]
    period = median(intervals) if intervals else 0
    header_fps = float(stream.guessed_rate or 0)
    return 1 / period if period > 0 and abs(period * header_fps - 1) > 0.1 else None
