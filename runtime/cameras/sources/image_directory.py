"""Image files as a recorded source."""

import re
from collections.abc import Generator
from itertools import pairwise
from pathlib import Path
from statistics import median

from duskfuse.runtime.cameras.formats.still_images import ImageFile
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_files import list_images, match_images

# A numeric file name with this many digits can only be nanoseconds since the Unix epoch.
MIN_EPOCH_NS_DIGITS = 18
# Timestamps in simulated time are shorter. Their interval distinguishes them from frame counters
# and from microseconds.
MIN_FRAME_INTERVAL_NS = 2 * 10**6
MAX_FRAME_INTERVAL_NS = 10**10


class ImageDirectorySource(Source):
    """The images in the directory `path` in natural sort order, or the single image at `path`.

    Attributes:
        path: The image, or the directory that contains the images.
        image_paths: The images in playback order.
        timestamps_ns: The timestamps in the file names, or an empty list if they have none.
        origin_ns: The timestamp that corresponds to time 0.
    """

    def __init__(self, path: Path, is_thermal: bool) -> None:
        # In the EuRoC layout, cam0/ contains data.csv and the images are in cam0/data/.
        if (path / "data.csv").is_file() and (path / "data").is_dir():
            path = path / "data"
        self.name = str(path)
        self.path = path
        self._is_thermal = is_thermal
        self.image_paths = list(list_images(path).values()) if path.is_dir() else [path]
        self.files = (path, *self.image_paths)
        self.frame_count = len(self.image_paths)
        self.timestamps_ns = _parse_name_timestamps(self.image_paths)
        self.has_timestamps = bool(self.timestamps_ns)
        self.origin_ns = self.timestamps_ns[0] if self.timestamps_ns else 0
        if len(self.timestamps_ns) > 1:
            self.fps = 1e9 / _compute_median_interval(self.timestamps_ns)

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        for index, path in enumerate(self.image_paths):
            image = ImageFile(path, self._is_thermal)
            if self.timestamps_ns:
                timestamp_ns = self.timestamps_ns[index]
                yield CapturedFrame(image, (timestamp_ns - self.origin_ns) / 1e9, timestamp_ns)
            else:
                yield CapturedFrame(image, index / self.fps, round(index * 1e9 / self.fps))


def _parse_name_timestamps(image_paths: list[Path]) -> list[int]:
    """Return the stems of `image_paths` if all are nanosecond timestamps, or else an empty list."""
    if not all(re.fullmatch(r"[0-9]{8,19}", path.stem) for path in image_paths):
        return []
    timestamps = [int(path.stem) for path in image_paths]
    if len(set(timestamps)) < len(timestamps):
        return []
    is_epoch_time = timestamps[0] >= 10 ** (MIN_EPOCH_NS_DIGITS - 1)
    has_plausible_interval = (
        len(timestamps) > 1
        and MIN_FRAME_INTERVAL_NS <= _compute_median_interval(timestamps) <= MAX_FRAME_INTERVAL_NS
    )
    return timestamps if is_epoch_time or has_plausible_interval else []


def _compute_median_interval(timestamps: list[int]) -> float:
    return median(later - earlier for earlier, later in pairwise(timestamps))


def match_image_directories(thermal: ImageDirectorySource, visible: ImageDirectorySource) -> None:
    """Give `thermal` and `visible` one time origin if both have timestamps, or pair them by name.

    Raises:
        InputError: The file names do not pair, or the time ranges are more than a frame apart.
    """
    if not (thermal.timestamps_ns and visible.timestamps_ns):
        path_pairs = match_images(thermal.path, visible.path)
        thermal.image_paths, visible.image_paths = map(list, zip(*path_pairs, strict=True))
        thermal.frame_count = visible.frame_count = len(path_pairs)
        return
    start_times_ns = thermal.timestamps_ns[0], visible.timestamps_ns[0]
    end_times_ns = thermal.timestamps_ns[-1], visible.timestamps_ns[-1]
    gap_ns = max(start_times_ns) - min(end_times_ns)
    if gap_ns > 1e9 / min(thermal.fps, visible.fps):
        raise InputError(
            f"The file names in {thermal.name} and {visible.name} are nanosecond timestamps, and "
            f"one sequence starts {gap_ns / 1e9:.1f} s after the other ends. Use directories that "
            "were recorded on the same clock."
        )
    thermal.origin_ns = visible.origin_ns = min(start_times_ns)
