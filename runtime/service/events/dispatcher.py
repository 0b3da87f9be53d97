"""Completes each event with its snapshot and its recording, off the frame loop, and delivers it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from duskfuse.runtime.service.events.history import EventHistory
from duskfuse.runtime.service.events.payloads import AlarmScene, EventPayload
from duskfuse.runtime.service.events.snapshots import SnapshotStore
from duskfuse.runtime.sinks.base import RecordingPosition
from duskfuse.runtime.sinks.recording_index import RecordingIndex

if TYPE_CHECKING:
    from duskfuse.runtime.service.events.writers import EventWriter

log = logging.getLogger(__name__)

# An event waits this long for its frame to reach the recording.
RECORDING_TIMEOUT_SECONDS = 1
FLUSH_TIMEOUT_SECONDS = 2


class EventDispatcher:
    """Passes one rig's events and zone states to its history and writers, in order.

    Attributes:
        snapshots: The store, or None if no output could show a snapshot.
        recording_index: The positions of the frames in the running stream's recording, if any.
    """

    def __init__(self) -> None:
        self.writers: list[EventWriter] = []
        self.history = EventHistory()
        self.snapshots: SnapshotStore | None = None
        self.recording_index: RecordingIndex | None = None
        # A thread runs while there are tasks. A `ThreadPoolExecutor` would reject them once the
        # main thread has ended, though `serve` may still be running in another.
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._blind_reasons: Mapping[str, str | None] | None = None
        self._is_flush_overdue = False

    def put_event(
        self, event: EventPayload, scene: AlarmScene | None = None, frame_time: float | None = None
    ) -> None:
        """Deliver `event`, with a snapshot of `scene` and the recording at `frame_time`."""
        find_position = None
        if self.recording_index and frame_time is not None:
            deadline = time.monotonic() + RECORDING_TIMEOUT_SECONDS
            find_position = partial(self.recording_index.find_position, frame_time, deadline)
        self._submit_task(partial(self._deliver_event, event, scene, find_position))

    def put_zone_states(self, blind_reasons: Mapping[str, str | None]) -> None:
        """Deliver the state of every zone: the reason why it is blind, or None if watching."""
        self._submit_task(partial(self._deliver_zone_states, blind_reasons))

    def flush_events(self) -> None:
        """Wait until the writers have every event. After a timeout, snapshots are omitted."""
        done_event = threading.Event()
        self._submit_task(done_event.set)
        self._is_flush_overdue = not done_event.wait(FLUSH_TIMEOUT_SECONDS)
        done_event.wait()

    def _submit_task(self, task: Callable[[], None]) -> None:
        with self._lock:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                threading.Thread(target=self._run_tasks, name="dispatcher", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            try:
                self._tasks[0]()
            except Exception:
                log.exception("Cannot deliver an event")
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return

    def _deliver_event(
        self,
        event: EventPayload,
        scene: AlarmScene | None,
        find_position: Callable[[], RecordingPosition | None] | None,
    ) -> None:
        try:
            if scene and self.snapshots and not self._is_flush_overdue:
                event["snapshot"] = self.snapshots.add_snapshot(event, scene)
        except Exception:  # An alarm must be delivered even without its image.
            log.exception("Cannot make the snapshot of the event %s", event["id"])
        if position := find_position and find_position():
            event["recording"] = str(position.path.absolute())
            event["offset_seconds"] = round(position.offset_seconds, 3)
        self.history.add_event(event)
        for writer in self.writers:
            writer(event)
        if event["zone"] is not None and self._blind_reasons is not None:
            self._deliver_zone_states(self._blind_reasons)

    def _deliver_zone_states(self, blind_reasons: Mapping[str, str | None]) -> None:
        self._blind_reasons = blind_reasons
        alarms = self.history.open_alarms.values()
        states = {
            name: {
                "state": "blind" if reason else "watching",
                "reason": reason,
                "alarms": [alarm for alarm in alarms if alarm["zone"] == name],
            }
            for name, reason in blind_reasons.items()
        }
        for writer in self.writers:
            writer.set_zone_states(states)
