"""Files that contain multiple raw frames: FLIR sequences and TIFF stacks."""

import mmap
from collections.abc import Generator, Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import median

from duskfuse.runtime.cameras.formats import flir
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core import tiff
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.lazy_image import LazyImage

FLIR_SUFFIXES = ".seq", ".csq", ".fff"
FPS_SAMPLE_FRAME_COUNT = 31


class FlirSequenceSource(Source):
    """The raw counts and radiometric calibration of each frame in the FLIR file at `path`.

    Raises:
        InputError: The file is empty or contains no FLIR frames.
    """

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.files = (path,)
        if not path.stat().st_size:
            raise InputError(f"{path} is empty. Copy or record it again.")
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        first_frames = list(islice(self._iter_frames(ignore_errors=True), FPS_SAMPLE_FRAME_COUNT))
        if not first_frames:
            raise InputError(f"{path} contains no FLIR frames. Check the file, or copy it again.")
        timestamps_ns = [
            frame.timestamp_ns for frame in first_frames if flir.CAMERA_INFO_RECORD in frame.records
        ]
        intervals_ns = [later - earlier for earlier, later in pairwise(timestamps_ns)]
        self.has_timestamps = (
            len(timestamps_ns) == len(first_frames) and min(intervals_ns, default=0) > 0
        )
        if self.has_timestamps:
            self.fps = 1e9 / median(intervals_ns)

    def count_frames(self) -> int:
        return sum(1 for _ in self._iter_frames(ignore_errors=True))

    def _iter_frames(self, ignore_errors: bool) -> Iterator[flir.FlirFrame]:
        """Yield the frames that have raw data. With `ignore_errors`, stop at a truncated frame."""
        end_offset = 0
        while (start_offset := self._data.find(flir.MAGIC, end_offset)) >= 0:
            try:
                frame = flir.FlirFrame.from_buffer(self._data, start_offset, self.name)
            except InputError:
                if ignore_errors:
                    return
                raise
            end_offset = frame.end_offset
            if flir.RAW_DATA_RECORD in frame.records:
                yield frame

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        origin_ns = None
        calibration = None
        seconds = -1 / self.fps
        for frame in self._iter_frames(ignore_errors=False):
            seconds += 1 / self.fps
            timestamp_ns = round(seconds * 1e9)
            if flir.CAMERA_INFO_RECORD in frame.records:
                calibration = frame.radiometric_calibration
                if self.has_timestamps:
                    timestamp_ns = frame.timestamp_ns
                    origin_ns = origin_ns or timestamp_ns
                    # Time advances by at least 0.1 frame periods, even if the timestamp does not.
                    seconds = max((timestamp_ns - origin_ns) / 1e9, seconds - 0.9 / self.fps)
            yield CapturedFrame(LazyImage(frame.decode_counts, calibration), seconds, timestamp_ns)


class TiffStackSource(Source):
    """The `page_count` pages of the TIFF file at `path`, as frames without timestamps."""

    has_timestamps = False

    def __init__(self, path: Path, page_count: int) -> None:
        self.name = str(path)
        self.files = (path,)
        self.frame_count = page_count

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        for index, pixels in enumerate(tiff.read_pages(self.files[0])):
            image = LazyImage.from_array(pixels)
            yield CapturedFrame(image, index / self.fps, round(index * 1e9 / self.fps))
