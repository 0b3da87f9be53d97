"""Removal of thermal sensor artifacts: telemetry rows and dead pixels."""

from collections.abc import Sequence

import cv2
import numpy as np

from duskfuse.runtime.cameras.preprocessing.gain import apply_lut
from duskfuse.runtime.core.image_ops import Array, Image, Size
from duskfuse.runtime.core.lazy_image import LazyImage

# Telemetry row counts by frame size. The sizes that are not a Lepton's are a Boson's.
LEPTON_TELEMETRY_ROWS = {(160, 122): 2, (80, 63): 3}
TELEMETRY_ROWS = {(640, 514): 2, (320, 258): 2, **LEPTON_TELEMETRY_ROWS}
SATURATION_COUNTS = 2**14 - 1, 2**16 - 1


def get_telemetry_row_count(size: Size, position: str) -> int:
    """Return the number of telemetry rows in a frame of `size`.

    `position` is the rig's `telemetry` option: "auto", "top", "bottom" or "none".
    """
    if position == "none":
        return 0
    return TELEMETRY_ROWS.get(size, 0 if position == "auto" else 2)


def strip_telemetry(image: LazyImage, position: str) -> LazyImage | None:
    """Return `image` without its telemetry rows, or None if a Lepton reports a closed shutter.

    `position` is the rig's `telemetry` option.
    """
    row_count = get_telemetry_row_count(image.size, position)
    if not row_count:
        return image
    pixels = image.get_pixels()
    if position == "auto":
        # The position is a camera setting. Telemetry differs strongly from the nearest image row.
        top_difference = cv2.norm(pixels[0], pixels[row_count], cv2.NORM_L1)
        bottom_difference = cv2.norm(pixels[-row_count], pixels[-row_count - 1], cv2.NORM_L1)
        position = "top" if top_difference > bottom_difference else "bottom"
    image_rows = np.s_[row_count:] if position == "top" else np.s_[:-row_count]
    # The Lepton datasheet calls the first telemetry row "row A".
    row_a = pixels[0] if position == "top" else pixels[-row_count]
    is_raw_lepton = image.size in LEPTON_TELEMETRY_ROWS and row_a.dtype == np.uint16
    if is_raw_lepton and _is_shutter_closed(row_a):
        return None
    return LazyImage.from_array(pixels[image_rows])


def _is_shutter_closed(row_a: Image) -> bool:
    """Return whether a Lepton's telemetry reports a flat-field correction in progress."""
    minor, major = divmod(int(row_a[0]), 256)
    # Telemetry revision 9 inserted the state "imminent" before "in progress", which moved to the
    # code that had meant "complete".
    in_progress_code = 0b01 if 0 < (major or minor) < 9 else 0b10
    return int(row_a[3]) >> 4 & 0b11 == in_progress_code


class DeadPixelCorrector:
    """Replaces dead pixels with the median of their 3x3 neighborhood.

    A pixel is detected as dead if it has high local contrast and a constant value. A distant
    person has high contrast too, but varies with noise. A distant fire saturates and is constant,
    so saturated values and the frame's maximum are never detected as dead.

    Internally, pixel coordinates are (2, N) arrays of row and column indices.

    Args:
        listed_pixels: The (x, y) of pixels to replace unconditionally: the rig's `dead_pixels`.
    """

    # A dead pixel keeps exactly the same value for this many frames.
    STUCK_FRAME_COUNT = 12
    MIN_CONTRAST_LEVELS = 24

    def __init__(self, listed_pixels: Sequence[tuple[int, int]]) -> None:
        self._listed_coordinates = np.array(listed_pixels, int).reshape(-1, 2).T[::-1]
        self._candidate_coordinates = self._listed_coordinates[:, :0]
        # The first frame of the current observation window, and the window's length so far.
        self._reference_frame: Image = np.empty(0)
        self._window_frame_count = 0

    def correct_pixels(self, raw: Image, counts: Image, lut: Image) -> Image:
        """Update the detection from `raw`, and return `counts` with the dead pixels replaced.

        `counts` is `raw` as uint16, and is not modified. `lut` maps it to gray levels.
        """
        self._observe_frame(raw, counts, lut)
        return self._correct_copy(counts, self._find_stuck_pixels(raw))

    def correct_listed_pixels(self, image: Image) -> Image:
        """Return the 8-bit `image` with only the listed pixels replaced.

        Detection is unreliable in 8-bit frames, where compression keeps many good pixels constant.
        """
        return self._correct_copy(image, self._listed_coordinates[:, :0])

    def _observe_frame(self, raw: Image, counts: Image, lut: Image) -> None:
        if raw.shape != self._reference_frame.shape:
            self._update_candidates(raw, counts, lut, raw == 0)
        elif self._window_frame_count == self.STUCK_FRAME_COUNT:
            self._update_candidates(raw, counts, lut, self._is_constant)
        elif self._window_frame_count % 2:
            self._is_constant &= raw == self._reference_frame
        self._window_frame_count += 1

    def _find_stuck_pixels(self, raw: Image) -> Array:
        """Return the coordinates of the candidates that still have their reference value."""
        indices = tuple(self._candidate_coordinates)
        return self._candidate_coordinates[:, raw[indices] == self._reference_frame[indices]]

    def _append_listed_pixels(self, coordinates: Array, shape: tuple[int, ...]) -> Array:
        is_in_bounds = (shape > self._listed_coordinates.T).all(axis=1)
        return np.hstack([coordinates, self._listed_coordinates[:, is_in_bounds]])

    def _correct_copy(self, image: Image, stuck_coordinates: Array) -> Image:
        """Replace the stuck and listed pixels in a copy. Return `image` if there are none."""
        coordinates = self._append_listed_pixels(stuck_coordinates, image.shape)
        if coordinates.size:
            image = image.copy()
            _fill_with_median(image, coordinates)
        return image

    def _update_candidates(self, raw: Image, counts: Image, lut: Image, is_constant: Image) -> None:
        """Select the candidates among the pixels in `is_constant`, and start a new window."""
        # If the camera filters out its noise, most pixels are constant, and that indicates nothing.
        has_noise = np.count_nonzero(is_constant) < is_constant.size / 2
        indices = np.flatnonzero(is_constant if has_noise else ())
        if indices.size:
            gray = apply_lut(counts, lut)
            contrast = cv2.absdiff(gray, cv2.medianBlur(gray, 3))
            # No real scene has a raw value of 0, so any contrast suffices for those pixels.
            min_contrast = np.where(raw.flat[indices] == 0, 0, self.MIN_CONTRAST_LEVELS)
            indices = indices[contrast.flat[indices] > min_contrast]
        if indices.size:
            indices = indices[~np.isin(raw.flat[indices], (*SATURATION_COUNTS, raw.max()))]
        self._candidate_coordinates = np.array(np.unravel_index(indices, raw.shape))
        self._reference_frame = raw
        self._is_constant = np.ones(raw.shape, bool)
        self._window_frame_count = 0


def _get_neighborhoods(coordinates: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the (9, N) row and column indices of each 3x3 neighborhood, clipped to `shape`."""
    row_offsets, column_offsets = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
    rows = (coordinates[0] + row_offsets).clip(0, shape[0] - 1)
    columns = (coordinates[1] + column_offsets).clip(0, shape[1] - 1)
    return rows, columns


def _fill_with_median(image: Image, coordinates: Array) -> None:
    """Replace each pixel at `coordinates` with the median of its good or replaced neighbors."""
    is_dead = np.zeros(image.shape, bool)
    is_dead[tuple(coordinates)] = True
    # Each pass fills the outermost pixels of a cluster.
    while coordinates.size and not is_dead.all():
        neighborhoods = _get_neighborhoods(coordinates, image.shape)
        is_dead_neighbor = is_dead[neighborhoods]
        good_counts = 9 - is_dead_neighbor.sum(axis=0)
        values = np.sort(np.where(is_dead_neighbor, np.inf, image[neighborhoods]), axis=0)
        (indices,) = np.nonzero(good_counts)
        image[tuple(coordinates[:, indices])] = values[good_counts[indices] // 2, indices]
        is_dead[tuple(coordinates[:, indices])] = False
        coordinates = coordinates[:, good_counts == 0]
