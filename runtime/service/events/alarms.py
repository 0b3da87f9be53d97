"""One rig's events: its zone alarms, and the faults that would prevent them."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from duskfuse.runtime.cameras.rig import Zone
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import CameraImages, Frame
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.service.events.dispatcher import EventDispatcher
from duskfuse.runtime.service.events.faults import Fault, FaultTracker
from duskfuse.runtime.service.events.payloads import (
    RESTART_REASON,
    Event,
    make_closing_event,
    make_payload,
)
from duskfuse.runtime.service.events.zones import ZoneContext, ZoneMonitor

log = logging.getLogger(__name__)

JobStatus = dict[str, Any]

STATUS_POLL_INTERVAL_SECONDS = 0.25
NOT_RUNNING_REASON = "the rig is not running"


class AlarmMonitor:
    """Emits the zone and fault events of the rig `rig_name` to `dispatcher`.

    Attributes:
        zones: The zones by name. Any thread may replace the mapping; the next frame applies it.
        visible_size: The size of the latest visible frame, or None if it is not known yet.
    """

    def __init__(self, rig_name: str, zones: Mapping[str, Zone]) -> None:
        self.zones = zones
        self.visible_size: Size | None = None
        self.dispatcher = EventDispatcher()
        self._rig_name = rig_name
        self._zone_monitors: dict[str, ZoneMonitor] = {}
        self._fault_tracker = FaultTracker()
        self._blind_reasons: Mapping[str, str | None] | None = None
        self._default_size: Size | None = None
        self._timestamp_ns = 0
        self._frame_time: float | None = None
        self._is_live = False
        self._last_poll_time = -float("inf")

    def restore_history(self, path: Path) -> None:
        """Load the earlier runs' events from the file `path`, and close the alarms left open."""
        history = self.dispatcher.history
        try:
            history.load_events(path, self._rig_name)
        except OSError as error:
            log.warning("Cannot read the earlier events in %s: %s.", path, summarize_error(error))
        self._fault_tracker.inherited_faults = set(history.open_faults)
        for opening_event in list(history.open_alarms.values()):
            self.dispatcher.put_event(make_closing_event(opening_event, RESTART_REASON))

    def process_frame(
        self,
        frame: Frame,
        is_live: bool,
        context: ZoneContext,
        get_job_status: Callable[[], JobStatus],
    ) -> None:
        """Update the zones and faults from `frame`, and emit the resulting events.

        Args:
            frame: The next output frame, which supplies the events' timestamp.
            is_live: Whether `frame` comes from live cameras.
            context: The rig's detector and geometry.
            get_job_status: Returns the status of the pipeline and cameras. It is polled at
                intervals of `STATUS_POLL_INTERVAL_SECONDS` in frame time.
        """
        self._timestamp_ns = frame.stamp_ns
        self._frame_time = frame.time
        self._is_live = is_live
        self._default_size = context.default_size
        images = CameraImages(frame.thermal, frame.visible, frame.registration)
        self.visible_size = images.visible_size or self.visible_size
        self._emit_events(self._apply_zone_changes(context))
        if abs(frame.time - self._last_poll_time) >= STATUS_POLL_INTERVAL_SECONDS:
            self._last_poll_time = frame.time
            self._emit_events(self._update_faults(get_job_status(), frame))
        for name, monitor in self._zone_monitors.items():
            self._emit_events(monitor.process_frame(frame, context))
            key = "zone", name
            self._emit_events(self._fault_tracker.update_fault(key, monitor.fault, frame.time))
        self._publish_zone_states()

    def report_rig_failure(self, reason: str) -> None:
        """Emit `rig_fault` with `reason` at the current time, since a stopped rig has no frames."""
        self._timestamp_ns = time.time_ns()
        self._frame_time = None
        self._is_live = True
        fault = Fault("stopped", reason, 0)
        self._emit_events(self._fault_tracker.update_fault(("rig", None), fault, 0))
        self._publish_zone_states()

    def stop(self) -> None:
        """Emit the closing event of each active zone alarm."""
        monitors = self._zone_monitors
        self._zone_monitors = {}
        for monitor in monitors.values():
            self._emit_events(monitor.close_alarms("the stream ended"))
        self._publish_zone_states()

    def get_status(self, has_current_frame: bool) -> dict[str, Any]:
        """Return each zone's configuration, state and active alarms, and the recent events."""
        zones = {}
        for name, zone in self.zones.items():
            monitor = self._zone_monitors.get(name)
            reason = self._get_blind_reason(name) if has_current_frame else NOT_RUNNING_REASON
            zones[name] = self._scale_zone(zone) | {
                "state": "blind" if reason else "watching",
                "fault": reason,
                "alarms": monitor.active_alarms if monitor else [],
            }
        return {"zones": zones, "events": list(self.dispatcher.history.recent_events)}

    def _scale_zone(self, zone: Zone) -> dict[str, Any]:
        """Return the JSON of `zone`, with its polygon in pixels of the current visible frame."""
        size = self.visible_size
        drawn_size = zone.size_wh or self._default_size
        if size and drawn_size and size != drawn_size:
            polygon = (zone.get_normalized_polygon(drawn_size) * size - 0.5).tolist()
            return zone.model_dump(mode="json") | {"polygon": polygon, "size_wh": size}
        return zone.model_dump(mode="json")

    def _get_blind_reason(self, zone_name: str) -> str | None:
        monitor = self._zone_monitors.get(zone_name)
        if not monitor:
            return NOT_RUNNING_REASON
        fault = monitor.fault
        return fault.reason if fault else None

    def _publish_zone_states(self) -> None:
        blind_reasons = {name: self._get_blind_reason(name) for name in self.zones}
        if blind_reasons != self._blind_reasons:
            self._blind_reasons = blind_reasons
            self.dispatcher.put_zone_states(blind_reasons)

    def _apply_zone_changes(self, context: ZoneContext) -> Iterator[Event]:
        """Match the monitors to `zones`, and close the alarms of changed or removed zones."""
        zones = self.zones
        monitors = self._zone_monitors
        unchanged_monitors = {
            name: monitor for name, monitor in monitors.items() if monitor.zone == zones.get(name)
        }
        for name in monitors.keys() - unchanged_monitors.keys():
            reason = "the zone was changed" if name in zones else "the zone was deleted"
            yield from monitors[name].close_alarms(reason)
            if name not in zones:
                yield from self._fault_tracker.remove_component(("zone", name), reason)
        self._zone_monitors = {
            name: unchanged_monitors.get(name)
            or ZoneMonitor(name, zone, context.are_frames_unrelated)
            for name, zone in zones.items()
        }

    def _update_faults(self, status: JobStatus, frame: Frame) -> Iterator[Event]:
        update_fault = self._fault_tracker.update_fault
        if frame.aligned:
            yield from update_fault(("rig", None), None, frame.time)
        for camera_name, camera_state in ("ir", frame.ir_state), ("rgb", frame.rgb_state):
            fault = Fault.from_state(camera_state, status["cameras"][camera_name]["reason"])
            yield from update_fault(("camera", camera_name), fault, frame.time)
        fault = Fault.from_state(status["alignment"]["state"], status["alignment"]["reason"])
        yield from update_fault(("alignment", None), fault, frame.time)
        if detector := status.get("detector"):
            fault = Fault.from_state("ok" if detector["up"] else "down", detector["reason"])
            yield from update_fault(("detector", None), fault, frame.time)

    def _emit_events(self, events: Iterable[Event]) -> None:
        for event in events:
            payload = make_payload(event, self._rig_name, self._timestamp_ns, self._is_live)
            self.dispatcher.put_event(payload, event.scene, self._frame_time)


def validate_zone_classes(zones: Mapping[str, Zone], class_names: Iterable[str] | None) -> None:
    """Raise `InputError` if one of `zones` has a class that could never trigger its alarm.

    `class_names` are the detector's classes, or None if there is no detector.
    """
    known_classes = {class_name.casefold() for class_name in class_names or ()}
    for zone_name, zone in zones.items():
        if zone.classes and class_names is None:
            raise InputError(
                f"The zone {zone_name} has the class {zone.classes[0]}, which requires a detector. "
                "Set --detect (detect)."
            )
        for class_name in zone.classes:
            if class_name.casefold() not in known_classes:
                raise InputError(
                    f"The zone {zone_name} has the class {class_name}, which the detector does "
                    f"not support. Its classes are {', '.join(sorted(known_classes))}."
                )
