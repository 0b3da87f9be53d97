"""Sources whose frames contain the images of both cameras, side by side or stacked."""

import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

import numpy as np

from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.core.lazy_image import LazyImage, PlanarImage

# Each value is the array axis that is split, and the index of the half along that axis.
HALF_AXIS_AND_INDEX = {"left": (1, 0), "right": (1, 1), "top": (0, 0), "bottom": (0, 1)}


class SharedDeviceSource(Source):
    """Shares a `device` that can be opened only once between the reader threads of its halves."""

    is_live = True

    def __init__(self, device: Source) -> None:
        self._device = device
        self.name = device.name
        self.buffer_ms = device.buffer_ms
        self._device_captures: Generator[CapturedFrame, None, None] | None = None
        self._latest_capture: CapturedFrame | None = None
        self._reader_count = 0
        self._is_reading = False
        self._condition = threading.Condition()

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        with self._condition:
            self._reader_count += 1
            capture = self._latest_capture
        try:
            while True:
                capture = self._read_next_capture(capture)
                yield capture
        finally:
            with self._condition:
                self._reader_count -= 1
                if not self._reader_count and self._device_captures:
                    self._device_captures.close()
                    self._device_captures = None

    def _read_next_capture(self, previous: CapturedFrame | None) -> CapturedFrame:
        """Return a capture newer than `previous`. The first thread to need it reads the device."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._latest_capture is not previous or not self._is_reading
            )
            if self._latest_capture and self._latest_capture is not previous:
                return self._latest_capture
            self._is_reading = True
        captures = self._device_captures or self._device.iter_captures()
        # The generator is stored again only if the read succeeds, so a failure reopens the device.
        self._device_captures = None
        try:
            self._latest_capture = next(captures)
            self._device_captures = captures
            return self._latest_capture
        finally:
            with self._condition:
                self._is_reading = False
                self._condition.notify_all()


class HalfFrameSource(Source):
    """One half of each frame of `full_source`. `half_name` is a key of `HALF_AXIS_AND_INDEX`."""

    def __init__(self, full_source: Source, half_name: str) -> None:
        self.full_source = full_source
        self._axis, self._half_index = HALF_AXIS_AND_INDEX[half_name]
        self.name = f"{full_source.name}#{half_name}"
        self.is_live = full_source.is_live
        self.buffer_ms = full_source.buffer_ms
        self.fps = full_source.fps
        self.files = full_source.files
        self.frame_count = full_source.frame_count

    def count_frames(self) -> int | None:
        return self.full_source.count_frames()

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        with closing(self.full_source.iter_captures()) as captures:
            for capture in captures:
                if capture.fault:
                    yield capture
                else:
                    yield replace(capture, lazy_image=self._crop_lazy_image(capture.lazy_image))

    def _crop_lazy_image(self, full_image: LazyImage) -> LazyImage:
        if isinstance(full_image, PlanarImage):
            width, height = full_image.size
            half_size = (width // 2, height) if self._axis else (width, height // 2)
            return full_image.transform_planes(self._crop_array, half_size)
        return LazyImage(lambda: self._crop_array(full_image.get_pixels()))

    def _crop_array(self, image: Image) -> Image:
        half_length = image.shape[self._axis] // 2
        half_slice = np.s_[-half_length:] if self._half_index else np.s_[:half_length]
        return np.ascontiguousarray(image[:, half_slice] if self._axis else image[half_slice])
