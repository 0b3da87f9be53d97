"""Segmented recording, which deletes the oldest segments to stay within a size limit."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from duskfuse.runtime.core.dates import add_timestamp_suffix, to_datetime
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import write_atomic
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.video import DiskFullError, VideoSink

log = logging.getLogger(__name__)

INDEX_FORMAT_VERSION = 1
# Pruning keeps the smaller of these two amounts of the disk free.
DISK_RESERVE_BYTES = 256 * 10**6
DISK_RESERVE_FRACTION = 0.05
PRUNE_INTERVAL_SECONDS = 0.25


class SegmentStore:
    """The segment files of one output, oldest first.

    A hidden index file stores the order, because the clock that names the files may be wrong.

    Args:
        base_path: The output path, to which each segment's name adds a timestamp.
        get_input_paths: Returns the input files. A segment that has been an input is never deleted.

    Raises:
        InputError: The index has a newer format version.
    """

    def __init__(self, base_path: Path, get_input_paths: Callable[[], Collection[Path]]) -> None:
        self._base_path = base_path
        self._directory = base_path.parent
        self._get_input_paths = get_input_paths
        self._index_path = base_path.with_name(f".{base_path.name}.segments.json")
        self._bytes_by_name: dict[str, int] = {}  # Deletable segments, oldest first.
        self._protected_names: set[str] = set()  # Segments that have been inputs.
        self._has_warned_disk_full = False
        with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            index = json.loads(self._index_path.read_bytes())
            if index["format"] > INDEX_FORMAT_VERSION:
                raise InputError(
                    f"{self._index_path} has format version {index['format']}; the newest "
                    f"supported is {INDEX_FORMAT_VERSION}. Upgrade duskfuse."
                )
            # Read both keys before assigning, so that an incomplete index is ignored entirely.
            bytes_by_name = dict.fromkeys(index["order"], 0)
            protected_names = set(index["spared"])
            self._bytes_by_name = bytes_by_name
            self._protected_names = protected_names
        self.scan_directory()

    def scan_directory(self) -> None:
        """Reload the segments and their sizes from the directory.

        Only files named like a segment count. Those that are not in the index sort as the oldest.
        """
        stem, suffix = map(re.escape, (self._base_path.stem, self._base_path.suffix))
        name_regex = re.compile(rf"{stem}-\d{{8}}T\d{{6}}Z{suffix}")
        file_sizes = {}
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                if name_regex.fullmatch(path.name) and path.is_file():
                    file_sizes[path.name] = path.stat().st_size
        input_paths = {
            path.resolve()
            for path in self._get_input_paths()
            if path.name in file_sizes or path.is_symlink()
        }
        self._protected_names |= {
            path.name for path in input_paths if path.parent == self._directory.resolve()
        }
        self._protected_names &= file_sizes.keys()
        unindexed_names = sorted(file_sizes.keys() - self._bytes_by_name.keys())
        self._bytes_by_name = {
            name: file_sizes[name]
            for name in [*unindexed_names, *self._bytes_by_name]
            if name in file_sizes and name not in self._protected_names
        }

    def add_segment(self, path: Path) -> None:
        """Register the existing file `path` as the newest segment, and save the index."""
        self._bytes_by_name.pop(path.name, None)
        self._bytes_by_name[path.name] = 0
        self.scan_directory()
        index = {
            "format": INDEX_FORMAT_VERSION,
            "order": list(self._bytes_by_name),
            "spared": sorted(self._protected_names),
        }
        write_atomic(self._index_path, json.dumps(index).encode())

    def prune_segments(
        self, max_total_bytes: int, current_path: Path | None, min_freed_bytes: int = 0
    ) -> bool:
        """Delete the oldest segments to meet the size limit and keep the disk reserve free.

        Args:
            max_total_bytes: The limit on the total size of the segments.
            current_path: The segment being written, which is never deleted.
            min_freed_bytes: The amount to delete even if both conditions are already met.

        Returns:
            Whether the remaining segments fit in `max_total_bytes`.
        """
        if current_path:
            self._bytes_by_name[current_path.name] = current_path.stat().st_size
        disk_usage = shutil.disk_usage(self._directory)
        reserve_bytes = min(DISK_RESERVE_BYTES, round(DISK_RESERVE_FRACTION * disk_usage.total))
        bytes_over_limit = sum(self._bytes_by_name.values()) - max_total_bytes
        bytes_to_free = max(bytes_over_limit, reserve_bytes - disk_usage.free, min_freed_bytes)
        for name, size_bytes in list(self._bytes_by_name.items()):
            if bytes_to_free <= 0 or (current_path and name == current_path.name):
                break
            if bytes_over_limit <= 0 and not self._has_warned_disk_full:
                log.warning(
                    "The disk of %s is full, so segments are deleted before they reach the limit "
                    "of %g GB.",
                    self._base_path,
                    max_total_bytes / 1e9,
                )
                self._has_warned_disk_full = True
            (self._directory / name).unlink(missing_ok=True)
            del self._bytes_by_name[name]
            bytes_to_free -= size_bytes
            bytes_over_limit -= size_bytes
        return bytes_over_limit <= 0

    @property
    def is_empty(self) -> bool:
        """Whether there is no deletable segment."""
        return not self._bytes_by_name


class SegmentSink(Sink[Frame]):
    """Records to a series of files, each named by its UTC start time.

    Args:
        video_sink: Writes each segment. If its path is `road.mp4`, the segments have names such as
            `road-20270102T101500Z.mp4`.
        segment_store: The existing segments of that path.
        segment_seconds: The duration of a segment. A change of frame size also starts a new one.
        max_total_bytes: The limit on the total size of the segments, or None to delete nothing.
    """

    is_recording = True

    def __init__(
        self,
        video_sink: VideoSink,
        segment_store: SegmentStore,
        segment_seconds: float,
        max_total_bytes: int | None,
    ) -> None:
        self.name = video_sink.name
        self._base_path = video_sink.path
        self._video_sink = video_sink
        self._store = segment_store
        self._segment_seconds = segment_seconds
        self._max_total_bytes = max_total_bytes
        self._segment_end_time = 0.0
        self._next_prune_time = 0.0
        self._last_name_timestamp: datetime | None = None
        # The frame size of the open segment. None makes the next frame start a new segment.
        self._frame_size: tuple[int, ...] | None = None

    def write(self, frame: Frame) -> None:
        while True:
            try:
                return self._write_frame(frame)
            except (DiskFullError, OSError) as error:
                self._frame_size = None
                is_disk_full = (
                    not isinstance(error, OSError) or error.errno in DiskFullError.ERRNO_CODES
                )
                max_total_bytes = self._max_total_bytes
                if not (is_disk_full and max_total_bytes and self._free_space(max_total_bytes)):
                    raise

    def _free_space(self, max_total_bytes: int) -> bool:
        """Delete at least the oldest segment. Return False if there is none.

        The disk can fill between two periodic checks, and those checks do not detect a quota.
        """
        self._store.scan_directory()
        had_segments = not self._store.is_empty
        self._store.prune_segments(max_total_bytes, None, min_freed_bytes=1)
        return had_segments

    def _write_frame(self, frame: Frame) -> None:
        if frame.time >= self._segment_end_time - 0.001 or frame.size != self._frame_size:
            self._video_sink.close()
            self._video_sink.path = self._create_segment_file(frame)
            self._segment_end_time = frame.time + self._segment_seconds
            self._frame_size = frame.size
        self._video_sink.write(frame)
        self.position = self._video_sink.position
        if self._max_total_bytes and frame.time >= self._next_prune_time:
            self._next_prune_time = frame.time + PRUNE_INTERVAL_SECONDS
            if not self._store.prune_segments(self._max_total_bytes, self._video_sink.path):
                self._frame_size = None  # The open segment alone exceeds the limit, so end it.

    def _create_segment_file(self, frame: Frame) -> Path:
        timestamp = to_datetime(frame.stamp_ns) or datetime.now(timezone.utc)
        # Recorded input may fill several segments per second. Keep their names in order.
        if self._last_name_timestamp and not to_datetime(frame.stamp_ns):
            timestamp = max(timestamp, self._last_name_timestamp)
        while (path := add_timestamp_suffix(self._base_path, timestamp)).exists():
            timestamp += timedelta(seconds=1)
        self._last_name_timestamp = timestamp
        path.touch(exist_ok=False)
        try:
            self._store.add_segment(path)
        except OSError:
            path.unlink()
            raise
        return path

    def close(self) -> None:
        self._video_sink.close()
        if self._max_total_bytes and self._frame_size:
            self._store.prune_segments(self._max_total_bytes, self._video_sink.path)
