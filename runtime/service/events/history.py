"""A rig's past events, and the alarms and faults that they leave open."""

import logging
import os
from codecs import BOM_UTF8
from collections import deque
from pathlib import Path

from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from duskfuse.runtime.service.events.payloads import CLOSING_KINDS, ComponentKey, EventPayload

log = logging.getLogger(__name__)

MAX_EVENT_COUNT = 20_000
# Only this much of the end of an events file is read.
MAX_LOADED_BYTES = 32 * 10**6


class StoredEvent(BaseModel):
    """The keys that a line of an events file needs in order to be loaded."""

    model_config = ConfigDict(extra="allow", strict=True)

    rig: str
    zone: str | None
    time: FiniteFloat
    kind: str
    camera: str | None = None
    snapshot: str | None = None


class EventHistory:
    """The latest `MAX_EVENT_COUNT` events. One thread adds them; any thread may read them.

    Attributes:
        recent_events: The latest events of this run.
        open_alarms: The event that opened each active alarm.
        open_faults: The components whose latest event is a fault.
    """

    def __init__(self) -> None:
        self._events: deque[EventPayload] = deque(maxlen=MAX_EVENT_COUNT)
        self.recent_events: deque[EventPayload] = deque(maxlen=20)
        self.open_alarms: dict[tuple[str | None, str], EventPayload] = {}
        self.open_faults: set[ComponentKey] = set()

    def add_event(self, event: EventPayload) -> None:
        """Append `event`, which occurred in this run."""
        self._record_event(event)
        self.recent_events.append(event)

    def load_events(self, path: Path, rig_name: str) -> None:
        """Append the events of `rig_name` in the JSON Lines file `path`, skipping invalid lines."""
        with path.open("rb") as file:
            if start_offset := max(os.fstat(file.fileno()).st_size - MAX_LOADED_BYTES, 0):
                file.seek(start_offset)
                file.readline(MAX_LOADED_BYTES)
            lines = file.read(MAX_LOADED_BYTES).removeprefix(BOM_UTF8).splitlines()
        invalid_line_count = 0
        for line in filter(bytes.strip, lines):
            try:
                event = StoredEvent.model_validate_json(line)
            except ValidationError:
                invalid_line_count += 1
                continue
            if event.rig == rig_name:
                self._record_event(event.model_dump(mode="json", exclude_unset=True))
        if invalid_line_count:
            log.warning("Skipped %d line(s) of %s that are not events.", invalid_line_count, path)

    def _record_event(self, event: EventPayload) -> None:
        self._events.append(event)
        kind = event["kind"]
        alarm_key = event["zone"], str(event.get("class", ""))
        component, _, transition = kind.partition("_")
        component_key = component, event.get("camera") or event["zone"]
        if kind in CLOSING_KINDS:
            self.open_alarms[alarm_key] = event
        elif kind in CLOSING_KINDS.values():
            self.open_alarms.pop(alarm_key, None)
        elif transition == "fault":
            self.open_faults.add(component_key)
        elif transition == "ok":
            self.open_faults.discard(component_key)

    def get_events(self) -> list[EventPayload]:
        """Return the events, oldest first."""
        return list(self._events)
