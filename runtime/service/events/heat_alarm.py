"""The temperature alarm of one zone."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from duskfuse.runtime.cameras.preprocessing.gain import LutImage
from duskfuse.runtime.cameras.preprocessing.sensor import SATURATION_COUNTS
from duskfuse.runtime.core.frames import CameraFrame, CameraImages, Frame
from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.lazy_image import RadiometricCalibration
from duskfuse.runtime.service.events.debouncer import AlarmDebouncer
from duskfuse.runtime.service.events.faults import (
    UNALIGNED_FAULT,
    Fault,
    make_blind_fault,
    make_camera_down_fault,
)
from duskfuse.runtime.service.events.payloads import AlarmScene, Event
from duskfuse.runtime.service.events.zone_area import MIN_COVERAGE, ThermalProjection, ZoneArea

# An alarm ends this far below the zone's threshold.
HYSTERESIS_CELSIUS = 2
# A frame whose temperatures span less than this may show the camera's shutter, for up to this long.
MAX_SHUTTER_RANGE_CELSIUS = 5
MAX_SHUTTER_SECONDS = 5
# A lens spreads at least this fraction of a point source's contrast to the adjacent pixels.
MIN_BLUR_FRACTION = 0.05
# The half size of a snapshot's box around the hottest pixel, as a fraction of the frame.
HOT_SPOT_RADIUS = 0.04

NO_TEMPERATURES_FAULT = make_blind_fault(
    "the thermal camera provides no temperatures. Use raw frames, and set kelvin_per_count"
)
UNCOVERED_FAULT = make_blind_fault(
    "part of the zone is outside the thermal field of view, or under a thermal mask. Redraw it"
)
INVALID_PIXELS_FAULT = make_blind_fault(
    "the thermal frame has no temperatures (NaN) in the zone. Check the camera"
)


class HeatAlarm:
    """Compares the hottest real sensor pixel of the zone `zone_name` with `threshold_celsius`.

    Attributes:
        fault: The reason why heat in the zone could be missed, or None.
    """

    def __init__(
        self, zone_name: str, threshold_celsius: float, are_frames_unrelated: bool
    ) -> None:
        self.fault: Fault | None = None
        self._zone_name = zone_name
        self._threshold_celsius = threshold_celsius
        self._debouncer = AlarmDebouncer(are_frames_unrelated)
        self._max_celsius = -math.inf
        self._hot_pixel = 0, 0  # row and column of the latest reading that sustained the alarm
        self._last_hot_time = -math.inf
        self._last_thermal: CameraFrame | None = None
        self._stuck_pixels = StuckPixelFilter()

    @property
    def is_active(self) -> bool:
        """Whether the zone is hot."""
        return self._debouncer.is_active

    def suspend(self, fault: Fault) -> None:
        """Record that the zone cannot be measured because of `fault`. The alarm cannot end."""
        self.fault = fault
        self._last_thermal = None
        self._debouncer.update_state(None, 0, 0)

    def process_frame(self, frame: Frame, area: ZoneArea) -> Iterator[Event]:
        """Update `fault`, and yield any event."""
        thermal = frame.thermal
        if not thermal:
            self.suspend(make_camera_down_fault("thermal", frame))
        elif not (thermal.raw_image and thermal.radiometric_calibration):
            self.suspend(NO_TEMPERATURES_FAULT)
        elif frame.visible and not frame.registration:
            self.suspend(UNALIGNED_FAULT)
        elif thermal is not self._last_thermal:
            self._last_thermal = thermal
            yield from self._measure_zone(frame, thermal, area)

    def _measure_zone(self, frame: Frame, thermal: CameraFrame, area: ZoneArea) -> Iterator[Event]:
        raw, to_celsius = thermal.raw, thermal.radiometric_calibration
        assert raw is not None and to_celsius
        projection = area.project_to_thermal(thermal, frame.registration)
        is_measured = projection.pixel_mask & self._stuck_pixels.find_working_pixels(raw)
        if isinstance(thermal.lazy_image, LutImage) and raw.dtype == np.uint16:
            raw = thermal.lazy_image.counts.get_pixels()  # Dead pixels are replaced here.
        if raw.dtype.kind == "f":
            is_measured &= np.isfinite(raw)
        indices = np.flatnonzero(is_measured)
        hottest_index = indices[raw.take(indices).argmax()] if indices.size else 0
        max_count = raw.take([hottest_index])
        celsius = float(to_celsius(max_count)[0]) if indices.size else math.nan
        self.fault = self._find_fault(raw, to_celsius, projection, max_count, celsius)

        is_hot = celsius > self._threshold_celsius - HYSTERESIS_CELSIUS * self.is_active
        if is_hot:
            self._max_celsius = max(self._max_celsius, celsius)
            self._hot_pixel = divmod(int(hottest_index), raw.shape[1])
            self._last_hot_time = frame.time
        elif not self.is_active:
            self._max_celsius = -math.inf
        is_known = is_hot or not self.is_active or self._has_cooled(frame, raw, to_celsius, celsius)
        if self._debouncer.update_alarm(is_hot if is_known else None, frame.time, frame.fps):
            event = self._make_event({"celsius": round(celsius, 1)}, is_hot)
            scene = self._make_scene(frame, area, projection) if is_hot else None
            yield event._replace(scene=scene)
            self._max_celsius = celsius if is_hot else -math.inf

    def _find_fault(
        self,
        raw: Image,
        to_celsius: RadiometricCalibration,
        projection: ThermalProjection,
        max_count: Array,
        celsius: float,
    ) -> Fault | None:
        if projection.is_covered.mean() < MIN_COVERAGE:
            return UNCOVERED_FAULT
        columns, rows = projection.sample_pixels.T
        is_valid = projection.is_covered & np.isfinite(raw[rows, columns])
        if math.isnan(celsius) or is_valid.mean() < MIN_COVERAGE:
            return INVALID_PIXELS_FAULT
        if raw.dtype.kind == "f":
            return None
        # A 14-bit sensor reveals its range only when it saturates.
        is_saturated = max_count[0] in SATURATION_COUNTS and max_count[0] == raw.max()
        limit_count = max_count if is_saturated else np.array([np.iinfo(raw.dtype).max], raw.dtype)
        limit_celsius = float(to_celsius(limit_count)[0])
        if limit_celsius <= self._threshold_celsius:
            return make_blind_fault(
                f"above_celsius is {self._threshold_celsius:g}, but the sensor measures only up to "
                f"{limit_celsius:.0f} °C. Lower the threshold, or use the camera's low gain mode",
            )
        return None

    def _has_cooled(
        self, frame: Frame, raw: Image, to_celsius: RadiometricCalibration, celsius: float
    ) -> bool:
        """Return whether a low `celsius` is evidence that the heat is gone rather than hidden."""
        row, column = self._hot_pixel
        if math.isnan(celsius) or np.isnan(raw[row : row + 1, column : column + 1]).any():
            return False
        if abs(frame.time - self._last_hot_time) > MAX_SHUTTER_SECONDS:
            return True
        temperatures = to_celsius(raw[::8, ::8])
        low, high = np.nanpercentile(np.append(temperatures, celsius), (1, 99))
        return bool(max(high, celsius) - low > MAX_SHUTTER_RANGE_CELSIUS)

    def _make_scene(
        self, frame: Frame, area: ZoneArea, projection: ThermalProjection
    ) -> AlarmScene:
        distances = np.linalg.norm(projection.sample_pixels - self._hot_pixel[::-1], axis=1)
        center = area.samples[distances.argmin()]
        box = np.concatenate([center - HOT_SPOT_RADIUS, center + HOT_SPOT_RADIUS])
        images = CameraImages(frame.thermal, frame.visible, frame.registration)
        return AlarmScene(images, area.polygon, [(f"{self._max_celsius:.0f} C", box)])

    def _make_event(self, details: dict[str, object], is_hot: bool) -> Event:
        details = {"count": int(is_hot), **details, "max_celsius": round(self._max_celsius, 1)}
        return Event("hot" if is_hot else "cooled", self._zone_name, details)

    def make_closing_event(self, reason: str) -> Event:
        """Return the event that ends the active alarm because of `reason`."""
        return self._make_event({"reason": reason}, is_hot=False)


class StuckPixelFilter:
    """Excludes single hot pixels that have not changed since the first frame.

    `DeadPixelCorrector` needs many frames to find them, and spares the hottest. A real point
    source differs from them, because it varies with noise and the lens blurs it.
    """

    def __init__(self) -> None:
        self._is_working: Image = np.empty((0, 0), bool)
        self._stuck_indices: Array = np.empty(0, int)
        self._stuck_values: Array = np.empty(0)

    def find_working_pixels(self, raw: Image) -> Image:
        """Return whether each pixel of `raw`, which must be the next frame, may be measured."""
        if raw.shape != self._is_working.shape:
            values = np.nan_to_num(raw.astype(np.float32))
            background = cv2.medianBlur(values, 5)
            neighborhood = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
            max_neighbors = cv2.dilate(values, neighborhood)
            is_stuck = max_neighbors - background < MIN_BLUR_FRACTION * (values - background)
            self._is_working = ~is_stuck
            self._stuck_indices = np.flatnonzero(is_stuck)
            self._stuck_values = raw.take(self._stuck_indices)
        has_changed = raw.take(self._stuck_indices) != self._stuck_values
        self._is_working.put(self._stuck_indices[has_changed], True)
        return self._is_working
