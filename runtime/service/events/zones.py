"""The alarms of one zone, and its state: watching, or blind for a stated reason."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from duskfuse.runtime.cameras.rig import Zone
from duskfuse.runtime.core.frames import CameraImages, DetectionResult, DetectionSource, Frame
from duskfuse.runtime.core.image_ops import Size, has_same_aspect_ratio
from duskfuse.runtime.service.events.faults import (
    DEFAULT_DEBOUNCE_SECONDS,
    Fault,
    make_blind_fault,
    make_camera_down_fault,
)
from duskfuse.runtime.service.events.heat_alarm import HeatAlarm
from duskfuse.runtime.service.events.object_alarm import ObjectAlarm
from duskfuse.runtime.service.events.payloads import Event
from duskfuse.runtime.service.events.zone_area import ZoneArea

ASPECT_RATIO_TOLERANCE = 0.03
STARTING_FAULT = make_blind_fault("the rig has not started", 10)
NO_RESULT_FAULT = make_blind_fault("the detector has no result yet", 10)
OUTSIDE_FAULT = make_blind_fault("the zone is outside the image. Redraw the zone")
UNKNOWN_SIZE_REASON = (
    "the zone has no size_wh, and the visible camera has not connected. Add the size of the frame "
    "that it was drawn for"
)


class ZoneContext(NamedTuple):
    """What a zone needs to know about its rig, besides each frame.

    Attributes:
        class_names: The detector's case-folded classes, or None if there is no detector.
        detector_fault: The reason why the detector may miss objects, or None.
        is_registered: Whether both cameras have the same field of view.
        are_frames_unrelated: Whether the input is a directory of stills.
        aligned_size: The visible size at which the rig file's alignment was made.
        default_size: The visible size for a zone without `size_wh`, or None until it is known.
    """

    class_names: Collection[str] | None = None
    detector_fault: str | None = None
    is_registered: bool = False
    are_frames_unrelated: bool = False
    aligned_size: Size | None = None
    default_size: Size | None = None


class ZoneMonitor:
    """Tracks the alarms of `zone`: one for each of its classes, and one for heat.

    Attributes:
        fault: None if the zone is watching. Otherwise it is blind: it could miss something that
            should raise an alarm. It still raises the alarms that it can.
    """

    def __init__(self, name: str, zone: Zone, are_frames_unrelated: bool) -> None:
        self.zone = zone
        self.fault: Fault | None = STARTING_FAULT
        self._object_alarms = [
            ObjectAlarm(name, class_name, are_frames_unrelated)
            for class_name in dict.fromkeys(map(str.casefold, zone.classes))
        ]
        self._heat_alarm = None
        if zone.above_celsius is not None:
            self._heat_alarm = HeatAlarm(name, zone.above_celsius, are_frames_unrelated)
        self._area: tuple[Size, ZoneArea] | None = None  # The size is the key of this cache.
        self._last_result: DetectionResult | None = None

    @property
    def active_alarms(self) -> list[str]:
        """The class names whose alarms are active, followed by "heat" if that alarm is."""
        names = [alarm.class_name for alarm in self._object_alarms if alarm.is_active]
        return [*names, "heat"] if self._heat_alarm and self._heat_alarm.is_active else names

    def process_frame(self, frame: Frame, context: ZoneContext) -> list[Event]:
        """Update `fault`, and return the events that `frame` causes."""
        images = CameraImages(frame.thermal, frame.visible, frame.registration)
        # Without a visible size, thermal pixels are the coordinates only for registered cameras.
        has_coordinates = images.visible_size or context.is_registered
        if not (images.cameras and has_coordinates):
            camera: DetectionSource = "visible" if frame.thermal else "thermal"
            self._suspend_alarms(make_camera_down_fault(camera, frame))
            return []
        drawn_size = self.zone.size_wh or context.default_size or images.size
        if not self._area or self._area[0] != drawn_size:
            self._area = drawn_size, ZoneArea(self.zone.get_normalized_polygon(drawn_size))
        area = self._area[1]
        size_fault = self._find_size_fault(images, drawn_size, context, frame)
        is_size_guessed = not (self.zone.size_wh or context.default_size or images.visible_size)
        # A polygon that exceeds a guessed size was drawn for another, and would map wrongly.
        if not len(area.samples) or (is_size_guessed and area.polygon.max() > 1.01):
            self._suspend_alarms(size_fault or OUTSIDE_FAULT)
            return []

        events = list(self._update_object_alarms(frame, area, context))
        faults = [size_fault, *(alarm.fault for alarm in self._object_alarms)]
        if self._heat_alarm:
            events += self._heat_alarm.process_frame(frame, area)
            faults.append(self._heat_alarm.fault)
        self.fault = min(
            filter(None, faults), key=lambda fault: fault.debounce_seconds, default=None
        )
        return events

    def _find_size_fault(
        self, images: CameraImages, drawn_size: Size, context: ZoneContext, frame: Frame
    ) -> Fault | None:
        """Return a fault if the polygon's position in the current frame is uncertain."""
        size = images.visible_size
        if not size:
            if self.zone.size_wh or context.default_size:
                return None
            return make_camera_down_fault("visible", frame)._replace(reason=UNKNOWN_SIZE_REASON)
        if not has_same_aspect_ratio(size, drawn_size, ASPECT_RATIO_TOLERANCE):
            return make_blind_fault(
                "the zone was drawn for {}x{}, but the visible frame is {}x{}, which may show "
                "another view. Redraw the zone".format(*drawn_size, *size)
            )
        if not self.zone.size_wh and context.aligned_size not in (None, drawn_size):
            assert context.aligned_size
            return make_blind_fault(
                "the zone has no size_wh, and may have been drawn for {}x{} or for the alignment's "
                "{}x{}. Add the right size".format(*drawn_size, *context.aligned_size)
            )
        return None

    def _update_object_alarms(
        self, frame: Frame, area: ZoneArea, context: ZoneContext
    ) -> Iterator[Event]:
        result = frame.detection_result
        is_new_result = result and result is not self._last_result
        self._last_result = result or self._last_result
        for alarm in self._object_alarms:
            fault = _find_detector_fault(alarm.class_name, context)
            if is_new_result:
                yield from alarm.process_result(frame, area, is_reliable=not fault)
            if fault or not self._last_result:
                alarm.suspend(fault or NO_RESULT_FAULT)

    def _suspend_alarms(self, fault: Fault) -> None:
        self.fault = fault
        self._last_result = None
        for alarm in self._object_alarms:
            alarm.suspend(fault)
        if self._heat_alarm:
            self._heat_alarm.suspend(fault)

    def close_alarms(self, reason: str) -> list[Event]:
        """Return a closing event with `reason` for each active alarm."""
        alarms: list[ObjectAlarm | HeatAlarm | None] = [*self._object_alarms, self._heat_alarm]
        return [alarm.make_closing_event(reason) for alarm in alarms if alarm and alarm.is_active]


def _find_detector_fault(class_name: str, context: ZoneContext) -> Fault | None:
    if context.class_names is None:
        return make_blind_fault(f"the class {class_name} needs a detector. Set --detect (detect)")
    if class_name not in context.class_names:
        return make_blind_fault(f"the detector does not know the class {class_name}")
    if context.detector_fault:
        reason = f"the detector is down: {context.detector_fault}"
        return make_blind_fault(reason, DEFAULT_DEBOUNCE_SECONDS)
    return None
