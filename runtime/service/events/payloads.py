"""Events as the JSON objects that users receive. `docs/alarms.md` lists their keys."""

import time
import uuid
from typing import Any, NamedTuple

from duskfuse.runtime.core.dates import to_datetime
from duskfuse.runtime.core.frames import CameraImages
from duskfuse.runtime.core.geometry import Boxes, Points

EventPayload = dict[str, Any]
# For each zone's name: its `state`, the `reason` if it is blind, and in `alarms` the event that
# opened each active alarm.
ZoneStates = dict[str, dict[str, Any]]
# A component's type, such as "camera" or "zone", and its name if the rig has several of that type.
ComponentKey = tuple[str, str | None]

CLOSING_KINDS = {"entered": "left", "hot": "cooled"}
RESTART_REASON = "duskfuse stopped unexpectedly"


class AlarmScene(NamedTuple):
    """The content of a snapshot. Coordinates are fractions of `images.size`."""

    images: CameraImages
    polygon: Points
    labeled_boxes: list[tuple[str, Boxes]]


class Event(NamedTuple):
    """An event without its rig and time. `details` holds the keys that depend on `kind`."""

    kind: str
    zone: str | None
    details: dict[str, Any]
    scene: AlarmScene | None = None


def make_payload(event: Event, rig_name: str, stamp_ns: int, is_live: bool) -> EventPayload:
    """Return `event` with a new `id`. `stamp_ns` and `is_live` are as for `to_datetime`."""
    payload = {
        "id": uuid.uuid4().hex,
        "rig": rig_name,
        "zone": event.zone,
        "time": stamp_ns / 1e9,
        "kind": event.kind,
    }
    if date := to_datetime(stamp_ns, is_live):
        payload["date"] = date.isoformat(timespec="milliseconds")
    return payload | event.details


def make_closing_event(opening_event: EventPayload, reason: str) -> EventPayload:
    """Return an event that ends the alarm of `opening_event` now, because of `reason`.

    Its `id` depends only on that of `opening_event`, so that duplicates can be recognized.
    """
    details = {"class": opening_event["class"]} if "class" in opening_event else {}
    details |= {"count": 0, "reason": reason}
    if "id" in opening_event:  # An events file may predate this key.
        details["id"] = uuid.uuid5(uuid.NAMESPACE_OID, ascii(opening_event["id"])).hex
    event = Event(CLOSING_KINDS[opening_event["kind"]], opening_event["zone"], details)
    return make_payload(event, opening_event["rig"], time.time_ns(), is_live=True)
