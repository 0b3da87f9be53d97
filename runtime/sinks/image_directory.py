"""A sink that writes numbered PNG files and a CSV file of their timestamps and camera states."""

import re
from pathlib import Path

from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.sinks.base import Sink

CSV_FILENAME = "frames.csv"
CSV_HEADER = "file,stamp_ns,time,ir_stamp_ns,rgb_stamp_ns,ir_state,rgb_state,aligned"


class ImageDirectorySink(Sink[Frame]):
    """Writes to `directory`. The first write deletes the numbered PNG files of any earlier run."""

    requires_bgr = True

    def __init__(self, directory: Path) -> None:
        self.name = f"{directory}/"
        self._directory = directory
        self._frame_count = 0

    def write(self, frame: Frame) -> None:
        if self._frame_count == 0:
            self._initialize_directory()
        filename = f"{self._frame_count:06d}.png"
        write_image(self._directory / filename, frame.fused)
        row = (
            filename,
            frame.stamp_ns,
            f"{frame.time:.6f}",
            frame.thermal.stamp_ns if frame.thermal else "",
            frame.visible.stamp_ns if frame.visible else "",
            frame.ir_state,
            frame.rgb_state,
            int(frame.aligned),
        )
        # Append the row right after its image, so that after a kill it names only complete files.
        with (self._directory / CSV_FILENAME).open("a", encoding="ascii") as csv_file:
            print(*row, sep=",", file=csv_file)
        self._frame_count += 1

    def _initialize_directory(self) -> None:
        self._directory.mkdir(exist_ok=True)
        # With --overwrite, frames left by a longer run would otherwise appear to be from this run.
        for path in self._directory.iterdir():
            if re.fullmatch(r"\d{6,}\.png", path.name):
                path.unlink()
        (self._directory / CSV_FILENAME).write_text(f"{CSV_HEADER}\n", "ascii")
