"""The alarm for one class of object in one zone."""

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median_low

import numpy as np

from duskfuse.runtime.core.frames import (
    CameraImages,
    Detection,
    DetectionResult,
    DetectionSource,
    Frame,
)
from duskfuse.runtime.core.geometry import compute_box_areas, compute_box_intersections
from duskfuse.runtime.core.image_ops import Array, to_luma
from duskfuse.runtime.service.events.debouncer import AlarmDebouncer
from duskfuse.runtime.service.events.faults import (
    UNALIGNED_FAULT,
    Fault,
    make_blind_fault,
    make_camera_down_fault,
)
from duskfuse.runtime.service.events.payloads import AlarmScene, Event
from duskfuse.runtime.service.events.zone_area import MIN_COVERAGE, ZoneArea

# The count rises to the median of this window, and falls to the maximum of the longer one. Each
# window has at least this many results.
COUNT_RISE_SECONDS = 1
COUNT_FALL_SECONDS = 3
MIN_WINDOW_RESULT_COUNT = 3
# A box does not count if this fraction of it, or of a more confident box, is shared between them.
# The cameras may see different parts of one person.
MAX_SHARED_BOX_FRACTION = 0.7
# A zone is too dark for the visible camera if its 95th percentile is below this luma. The second
# value ends that state.
DARK_LUMA_THRESHOLDS = 20, 28

DARK_FAULT = make_blind_fault(
    "the zone is too dark for the visible camera, and is not searched in the thermal image", 5
)
UNCOVERED_FAULT = make_blind_fault(
    "part of the zone is under a mask, or outside the image that the detector searches. Redraw the "
    "zone",
    3,  # A result may predate the zone, or a camera's recovery.
)


class ObjectAlarm:
    """Counts the objects of the case-folded `class_name` in the zone `zone_name`.

    Attributes:
        fault: The reason why such an object could be missed in the latest result, or None.
    """

    def __init__(self, zone_name: str, class_name: str, are_frames_unrelated: bool) -> None:
        self.class_name = class_name
        self.fault: Fault | None = None
        self._zone_name = zone_name
        self._debouncer = AlarmDebouncer(are_frames_unrelated)
        self._count = 0
        self._recent_counts: deque[tuple[float, int]] = deque()  # result time and count
        # For each object of the latest nonempty result, the cameras that showed it.
        self._object_cameras: list[set[DetectionSource]] = []
        self._is_dark = False

    @property
    def is_active(self) -> bool:
        """Whether the zone is occupied."""
        return self._debouncer.is_active

    def suspend(self, fault: Fault) -> None:
        """Record that there is no reliable result because of `fault`. The alarm cannot end."""
        self.fault = fault
        if self.is_active:
            self._debouncer.update_state(None, 0, 0)

    def process_result(self, frame: Frame, area: ZoneArea, is_reliable: bool) -> Iterator[Event]:
        """Update `fault` from the new result in `frame`, and yield any event.

        Unless `is_reliable`, the result may start an alarm but not end one.
        """
        result = frame.detection_result
        assert result
        indices = self._select_objects(result, area)
        cameras, self.fault = self._find_searched_cameras(frame, result, area)
        if indices:
            self._object_cameras = _get_object_cameras(result, indices)
        unwatched_cameras = next(
            (shown_by for shown_by in self._object_cameras if not shown_by & cameras), None
        )
        if self.is_active and unwatched_cameras and not self.fault:
            camera_fault = _find_camera_fault(min(unwatched_cameras), frame, result.images)
            self.fault = camera_fault or UNCOVERED_FAULT
        is_known = bool(indices) or (is_reliable and not unwatched_cameras)
        is_occupied = bool(indices) if is_known or not self.is_active else None
        if self._debouncer.update_alarm(is_occupied, result.time, frame.fps):
            self._count = len(indices)
            self._recent_counts = deque([(result.time, self._count)])
            yield self._make_event("entered" if indices else "left", frame, area, indices)
        elif self.is_active and is_known and self._update_count(result.time, len(indices)):
            yield self._make_event("count_increased", frame, area, indices)

    def _select_objects(self, result: DetectionResult, area: ZoneArea) -> list[int]:
        """Return the index in `result.detections` of each distinct object in `area`."""
        indices = [
            index
            for index, detection in enumerate(result.detections)
            if detection.name.casefold() == self.class_name
            and area.contains_box(np.array(detection.box), result.images.size)
        ]
        boxes = np.reshape([result.detections[index].box for index in indices], (-1, 4))
        areas = compute_box_areas(boxes)
        max_shared_areas = MAX_SHARED_BOX_FRACTION * np.minimum(areas, areas[:, None])
        is_duplicate = np.tril(compute_box_intersections(boxes) > max_shared_areas, -1).any(axis=1)
        return [index for index, skip in zip(indices, is_duplicate, strict=True) if not skip]

    def _find_searched_cameras(
        self, frame: Frame, result: DetectionResult, area: ZoneArea
    ) -> tuple[set[DetectionSource], Fault | None]:
        """Return the cameras in which `result` could have found the class, and any fault."""
        thermal, visible, registration = result.images
        cameras = {
            camera
            for camera, class_names in result.classes_by_camera.items()
            if self.class_name in class_names
        }
        is_covered = np.zeros(len(area.samples), bool)
        if thermal and "thermal" in cameras:
            is_covered |= area.project_to_thermal(thermal, registration).is_covered
        was_dark, self._is_dark = self._is_dark, False
        if visible and "visible" in cameras and is_covered.mean() < MIN_COVERAGE:
            luma = _measure_bright_luma(visible.image, area.samples[~is_covered])
            self._is_dark = luma < DARK_LUMA_THRESHOLDS[was_dark]
            is_covered |= area.find_visible_samples(visible)
        if self._is_dark:
            cameras.remove("visible")
        corners = np.reshape(result.search_box, (2, 2)) / result.images.size
        is_searched = ((area.samples >= corners[0]) & (area.samples <= corners[1])).all(axis=1)
        if not self._is_dark and (is_covered & is_searched).mean() >= MIN_COVERAGE:
            return cameras, None
        for camera in ("thermal", "visible"):
            if fault := _find_camera_fault(camera, frame, result.images):
                return cameras, fault
        return cameras, DARK_FAULT if self._is_dark else UNCOVERED_FAULT

    def _update_count(self, timestamp: float, count: int) -> bool:
        """Add the `count` at `timestamp`, and return True if the debounced count has risen."""
        self._recent_counts.append((timestamp, count))
        while (
            len(self._recent_counts) > MIN_WINDOW_RESULT_COUNT
            and abs(timestamp - self._recent_counts[0][0]) > COUNT_FALL_SECONDS
        ):
            self._recent_counts.popleft()
        times, counts = zip(*self._recent_counts, strict=True)
        self._count = max(min(self._count, max(counts)), 1)
        window_length = sum(timestamp - time <= COUNT_RISE_SECONDS for time in times)
        window_length = max(window_length, MIN_WINDOW_RESULT_COUNT)
        is_window_full = timestamp - times[0] >= COUNT_RISE_SECONDS / 2
        sustained_count = min(median_low(counts[-window_length:]), count)
        if not (is_window_full and sustained_count > self._count):
            return False
        self._count = sustained_count
        return True

    def _make_event(self, kind: str, frame: Frame, area: ZoneArea, indices: Sequence[int]) -> Event:
        details: dict[str, object] = {"count": self._count, "class": self.class_name}
        if not indices:
            return Event(kind, self._zone_name, details)
        result = frame.detection_result
        assert result
        best: Detection = frame.detections[indices[0]]
        details["confidence"] = round(best.confidence, 3)
        details["box"] = [round(coordinate) for coordinate in best.box]
        details["source"] = best.source
        labeled_boxes = [
            (f"{name} {confidence:.0%}", np.divide(box, result.images.size * 2))
            for name, confidence, box, *_ in (result.detections[index] for index in indices)
        ]
        scene = AlarmScene(result.images, area.polygon, labeled_boxes)
        return Event(kind, self._zone_name, details, scene)

    def make_closing_event(self, reason: str) -> Event:
        """Return the event that ends the active alarm because of `reason`."""
        details = {"count": 0, "reason": reason, "class": self.class_name}
        return Event("left", self._zone_name, details)


def _get_object_cameras(
    result: DetectionResult, indices: Sequence[int]
) -> list[set[DetectionSource]]:
    object_cameras: list[set[DetectionSource]] = []
    for source in {result.detections[index].source for index in indices}:
        if source == "fused":  # Either camera alone may have shown the object.
            object_cameras += [{camera} for camera in result.classes_by_camera]
        else:
            object_cameras.append({"thermal", "visible"} if source == "both" else {source})
    return object_cameras


def _find_camera_fault(camera: DetectionSource, frame: Frame, images: CameraImages) -> Fault | None:
    """Return the fault if `camera` is down in both `images` and the later `frame`, or unaligned."""
    if camera not in images.cameras:
        is_up_again = frame.thermal if camera == "thermal" else frame.visible
        return None if is_up_again else make_camera_down_fault(camera, frame)
    is_unaligned = camera == "thermal" and images.visible and not images.registration
    return UNALIGNED_FAULT if is_unaligned else None


def _measure_bright_luma(visible: Array, samples: Array) -> float:
    columns, rows = (samples * visible.shape[1::-1]).astype(int).T
    return float(np.percentile(to_luma(visible[rows, columns][None]), 95))
