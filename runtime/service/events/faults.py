"""The faults of a rig's components, as debounced events."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from duskfuse.runtime.core.frames import DetectionSource, Frame, State
from duskfuse.runtime.service.events.debouncer import Debouncer
from duskfuse.runtime.service.events.payloads import ComponentKey, Event

log = logging.getLogger(__name__)

# How long a state must last to be a fault. A thermal camera's shutter may pause it for 3 s.
DEBOUNCE_SECONDS_BY_STATE = {State.CONNECTING: 10, State.STALE: 3.5, "searching": 30}
DEFAULT_DEBOUNCE_SECONDS = 1


class Fault(NamedTuple):
    """A component's abnormal `state`, which becomes an event after `debounce_seconds`."""

    state: str
    reason: str | None
    debounce_seconds: float

    @classmethod
    def from_state(cls, state: str, reason: str | None) -> "Fault | None":
        """Return the fault of a camera, alignment or detector in `state`, or None if it is ok."""
        debounce_seconds = DEBOUNCE_SECONDS_BY_STATE.get(state, DEFAULT_DEBOUNCE_SECONDS)
        return None if state == "ok" else cls(str(state), reason, debounce_seconds)


def make_blind_fault(reason: str, debounce_seconds: float = 0) -> Fault:
    """Return the fault of a zone that could miss an alarm because of `reason`."""
    return Fault("blind", reason, debounce_seconds)


def make_camera_down_fault(camera: DetectionSource, frame: Frame) -> Fault:
    """Return the fault of a zone that needs `camera`, whose image `frame` lacks."""
    state = frame.ir_state if camera == "thermal" else frame.rgb_state
    debounce_seconds = DEBOUNCE_SECONDS_BY_STATE.get(state, DEFAULT_DEBOUNCE_SECONDS)
    return make_blind_fault(f"the {camera} camera is {state}", debounce_seconds)


UNALIGNED_FAULT = make_blind_fault(
    "the cameras are not aligned, so the thermal image cannot be used",
    DEBOUNCE_SECONDS_BY_STATE["searching"],
)


class FaultTracker:
    """Turns each component's `Fault` into one `COMPONENT_fault` and one `COMPONENT_ok` event.

    Attributes:
        inherited_faults: The components whose fault an earlier run reported but never ended.
    """

    def __init__(self) -> None:
        self.inherited_faults: set[ComponentKey] = set()
        self._debouncers: dict[ComponentKey, Debouncer] = defaultdict(Debouncer)

    def update_fault(
        self, key: ComponentKey, fault: Fault | None, timestamp: float
    ) -> Iterator[Event]:
        """Yield an event if the debounced state of the component `key` has changed."""
        component, name = key
        recovery_seconds = 0 if component == "rig" else DEFAULT_DEBOUNCE_SECONDS
        debounce_seconds = fault.debounce_seconds if fault else recovery_seconds
        has_changed = self._debouncers[key].update_state(bool(fault), timestamp, debounce_seconds)
        if has_changed or (key in self.inherited_faults and not fault):
            self.inherited_faults.discard(key)
            if fault and component == "zone":
                log.error("The zone %s is blind: %s.", name, fault.reason)
            yield _make_event(key, fault)

    def remove_component(self, key: ComponentKey, reason: str) -> Iterator[Event]:
        """Forget the component `key`, and end its fault with `reason` if it has one."""
        debouncer = self._debouncers.pop(key, None)
        if debouncer and debouncer.is_active:
            event = _make_event(key, None)
            yield event._replace(details=event.details | {"reason": reason})


def _make_event(key: ComponentKey, fault: Fault | None) -> Event:
    component, name = key
    details: dict[str, object] = {"count": 1 if fault else 0}
    if component == "camera":
        details["camera"] = name
    if fault:
        details |= {"state": fault.state, "reason": fault.reason}
    kind = f"{component}_{'fault' if fault else 'ok'}"
    return Event(kind, name if component == "zone" else None, details)
