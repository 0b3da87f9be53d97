"""The image of an alarm: both cameras side by side, with the zone and the boxes."""

import logging
import os
import re
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from duskfuse.runtime.core.errors import summarize_error
from duskfuse.runtime.core.files import write_atomic
from duskfuse.runtime.core.frames import CameraImages, Detection, DetectionSource
from duskfuse.runtime.core.geometry import Roi
from duskfuse.runtime.core.image_ops import (
    Image,
    Size,
    fit_size,
    letterbox_image,
    resize_image,
    to_bgr,
)
from duskfuse.runtime.pipeline import overlays
from duskfuse.runtime.service.events.payloads import AlarmScene, EventPayload
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.sink_worker import SinkWorker

log = logging.getLogger(__name__)

PANEL_SIZE_RANGE = (480, 480), (960, 960)
ZONE_BGR = 255, 192, 64
MAX_CACHED_SNAPSHOTS = 100
# An event waits this long for its snapshot's file, so that a hung disk hardly delays an alarm.
WRITE_TIMEOUT_SECONDS = 0.5
SNAPSHOT_NAME_REGEX = re.compile(r"(\d{8}T\d{6}Z-)?[0-9a-f]{32}\.jpg")


def render_snapshot(scene: AlarmScene) -> bytes:
    """Return a JPEG with the thermal image on the left and the visible image on the right."""
    size = scene.images.size
    min_size, max_size = (fit_size(size, bound) for bound in PANEL_SIZE_RANGE)
    size = min(max(size, min_size), max_size)
    detections = [
        Detection(label, 1, tuple(box * (size * 2)), 0) for label, box in scene.labeled_boxes
    ]
    outline = (scene.polygon * size).clip(-1e6, 1e6).round().astype(np.int32)
    panels = []
    for camera in ("thermal", "visible"):
        panel, warning = _render_camera(camera, scene.images, size)
        if warning:
            overlays.draw_banner(panel, f"{camera}: {warning}".upper())
        else:
            cv2.polylines(panel, [outline], True, ZONE_BGR, 1, cv2.LINE_AA)
            overlays.draw_detections(panel, detections)
        panels.append(panel)
    return cv2.imencode(".jpg", np.hstack(panels), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def _render_camera(
    camera: DetectionSource, images: CameraImages, size: Size
) -> tuple[Image, str | None]:
    """Return a new BGR image of `size`, and a warning if it lacks the zone's geometry."""
    thermal, visible, registration = images
    frame = thermal if camera == "thermal" else visible
    if not frame:
        return np.full((size[1], size[0], 3), 40, np.uint8), "no signal"
    if camera == "thermal" and registration:
        roi = Roi(0, 0, *images.size, size)
        warped = registration.warp_thermal(frame.image, roi)
        if (alpha_mask := registration.get_alpha_mask(roi)) is not None:
            warped = np.where(alpha_mask, warped, 0)
        return to_bgr(warped), None
    if camera == "thermal" and visible:
        return letterbox_image(to_bgr(frame.image), size), "not aligned"
    return to_bgr(resize_image(frame.image, size)).copy(), None


class SnapshotFile(NamedTuple):
    """A JPEG to write, and the event that is set once the attempt has ended."""

    name: str
    jpeg: bytes
    done_event: threading.Event


class SnapshotDirectorySink(Sink[SnapshotFile]):
    """Writes to `directory`, and deletes its oldest snapshots beyond `max_total_bytes`."""

    def __init__(self, directory: Path, max_total_bytes: int) -> None:
        self.name = f"{directory}/"
        self.directory = directory.resolve()
        self._max_total_bytes = max_total_bytes

    def write(self, snapshot: SnapshotFile) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._prune_snapshots(self._max_total_bytes - len(snapshot.jpeg))
            write_atomic(self.directory / snapshot.name, snapshot.jpeg)
            self.fault = None
        except OSError as error:
            self.fault = summarize_error(error)
            log.error("Cannot write a snapshot to %s: %s.", self.name, self.fault)
        finally:
            snapshot.done_event.set()

    def _prune_snapshots(self, max_total_bytes: int) -> None:
        # The directory is scanned each time, because several rigs may share it.
        files = []
        for entry in os.scandir(self.directory):
            if SNAPSHOT_NAME_REGEX.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total_bytes = 0
        for _, size_bytes, path in sorted(files, reverse=True):
            total_bytes += size_bytes
            if total_bytes > max_total_bytes:
                Path(path).unlink(missing_ok=True)


class SnapshotStore:
    """Keeps the latest snapshots in memory, and all of them in `directory_sink` if there is one."""

    def __init__(self, directory_sink: SnapshotDirectorySink | None = None) -> None:
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._directory = directory_sink and directory_sink.directory
        self._worker = directory_sink and SinkWorker(directory_sink, MAX_CACHED_SNAPSHOTS, True)

    def add_snapshot(self, event: EventPayload, scene: AlarmScene) -> str:
        """Store the snapshot of `event`. Return its file's path, or without a file its name."""
        date_prefix = re.sub(r"[-:]", "", event["date"])[:15] + "Z-" if "date" in event else ""
        snapshot = SnapshotFile(
            f"{date_prefix}{event['id']}.jpg", render_snapshot(scene), threading.Event()
        )
        self._cache[snapshot.name] = snapshot.jpeg
        if len(self._cache) > MAX_CACHED_SNAPSHOTS:
            self._cache.popitem(last=False)
        if not (self._worker and self._directory):
            return snapshot.name
        timeout_seconds = 0 if self._worker.fault else WRITE_TIMEOUT_SECONDS
        self._worker.put(snapshot)
        snapshot.done_event.wait(timeout_seconds)
        return str(self._directory / snapshot.name)

    def has_snapshot(self, name: str) -> bool:
        """Return whether `read_snapshot` would find the file name `name`."""
        path = self._get_path(name)
        return name in self._cache or bool(path and path.is_file())

    def read_snapshot(self, name: str) -> bytes | None:
        """Return the JPEG with the file name `name`, or None if it is no longer stored."""
        jpeg = self._cache.get(name)
        if not jpeg and (path := self._get_path(name)):
            with suppress(OSError):
                return path.read_bytes()
        return jpeg

    def _get_path(self, name: str) -> Path | None:
        return (
            self._directory / name
            if self._directory and SNAPSHOT_NAME_REGEX.fullmatch(name)
            else None
        )

    def get_sink_statuses(self) -> dict[str, Any]:
        """Return the directory's status by its name, or nothing if there is no directory."""
        return {self._worker.sink.name: self._worker.get_status()} if self._worker else {}

    def close(self) -> None:
        """Write the queued snapshots."""
        if self._worker:
            self._worker.close()
