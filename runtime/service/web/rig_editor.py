"""Editing of a running rig's alignment and zones from the web UI."""

import shlex
import threading
from contextlib import suppress
from typing import Any, Literal

import cv2
import numpy as np
from pydantic import Field

from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges, verify_alignment
from duskfuse.runtime.alignment.estimate.edges import to_working_image
from duskfuse.runtime.alignment.estimate.point_pairs import align_from_points, describe_worst_pair
from duskfuse.runtime.alignment.geometry import (
    make_centered_alignment,
    make_identity_alignment,
    map_visible_to_thermal,
    matches_aspect_ratio,
    replace_homography,
)
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Alignment, NameString, Zone
from duskfuse.runtime.cameras.rig_editing import (
    RigChanges,
    make_alignment_changes,
    make_zone_changes,
    save_rig_changes,
)
from duskfuse.runtime.core.config import StrictConfig
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.geometry import (
    make_scale_matrix,
    make_translation_matrix,
    transform_points,
)
from duskfuse.runtime.core.image_ops import Array, Size
from duskfuse.runtime.service.events.alarms import validate_zone_classes
from duskfuse.runtime.service.job import RigJob

MAX_POINT_ERROR_FRACTION = 0.05  # of the visible frame's width
MAX_ZONE_COUNT = 100


class AlignmentEditRequest(StrictConfig):
    """The body of `POST /rigs/NAME/alignment`.

    Attributes:
        action: "nudge" applies the manual adjustment in `right_px`, `down_px`, `zoom`, `widen` and
            `degrees`. "points" fits `points`. "undo" restores the alignment from before the first
            edit, "search" starts an automatic search, and "save" writes the rig file.
        right_px: The horizontal translation of the thermal image, in visible pixels.
        down_px: The vertical translation of the thermal image, in visible pixels.
        zoom: The uniform scale factor about the center of the visible frame.
        widen: An additional horizontal scale factor.
        degrees: The clockwise rotation about the center of the visible frame.
        points: Rows of (ir_x, ir_y, rgb_x, rgb_y), as fractions of each image's width and height.
    """

    action: Literal["nudge", "points", "undo", "search", "save"]
    right_px: float = 0
    down_px: float = 0
    zoom: float = Field(default=1, ge=0.5, le=2)
    widen: float = Field(default=1, ge=0.5, le=2)
    degrees: float = 0
    points: list[tuple[float, float, float, float]] = Field(default=[], max_length=200)


class ZoneEditRequest(StrictConfig):
    """The body of `POST /rigs/NAME/zones`. A `zone` of None deletes the zone `name`."""

    name: NameString
    zone: Zone | None


class RigConfigEditor:
    """Applies edits to the rig of `job`. Each edit returns a message for the web UI to display."""

    def __init__(self, job: RigJob) -> None:
        self._job = job
        self._original_alignment = job.rig.alignment
        self._is_edited = False
        self._save_lock = threading.Lock()

    def get_status(self) -> dict[str, Any]:
        """Return the `editing` object of the rig's `/status` entry."""
        stream = self._job.stream
        pipeline = stream.pipeline if stream else None
        detection_stage = pipeline.detection_stage if pipeline else None
        return {
            "unsaved": bool(pipeline and pipeline.alignment != self._job.rig.alignment),
            "saving": self._save_lock.locked(),
            "can_search": bool(
                stream and pipeline and stream.is_live and not pipeline.is_registered
            ),
            "classes": detection_stage.detector.class_names if detection_stage else [],
        }

    def edit_alignment(self, request: AlignmentEditRequest) -> str:
        """Apply `request.action` to the running pipeline, and return a result message.

        Raises:
            InputError: The rig is not running, the action is unavailable, the resulting alignment
                is invalid, or saving failed.
        """
        pipeline = self._job.require_stream().pipeline
        if request.action == "save":
            return self._save_alignment(pipeline.alignment)
        if request.action == "undo" and not self._is_edited:
            return "There is nothing to undo."
        if request.action == "undo":
            pipeline.alignment = self._original_alignment
            return "Back to the alignment from before your first change."
        if request.action == "search" and not self.get_status()["can_search"]:
            raise InputError("An automatic search requires live cameras that are not registered.")
        was_searching = pipeline.get_status()["alignment"]["state"] == "searching"
        alignment = None  # A live pipeline without an alignment starts a search.
        message = "Searching again."
        if request.action != "search":
            alignment, message = self._compute_edited_alignment(request)
        if not self._is_edited:
            self._original_alignment = pipeline.alignment
            self._is_edited = True
        pipeline.alignment = alignment
        if was_searching and alignment:
            return f"{message} The automatic search has stopped."
        return message

    def _compute_edited_alignment(self, request: AlignmentEditRequest) -> tuple[Alignment, str]:
        """Return the alignment and the result message for a "nudge" or "points" `request`."""
        frame = self._job.get_current_frame()
        pipeline = self._job.require_stream().pipeline
        if not (frame and frame.thermal and frame.visible):
            raise InputError(
                "Alignment requires a current frame from both cameras. Wait until both are ok."
            )
        sizes = frame.thermal.size, frame.visible.size
        initial_alignment = pipeline.alignment
        if not (initial_alignment and matches_aspect_ratio(initial_alignment, *sizes)):
            make_alignment = (
                make_identity_alignment if pipeline.is_registered else make_centered_alignment
            )
            initial_alignment = make_alignment(*sizes, parallax_px=pipeline.rig.parallax_px)
        if request.action == "points":
            alignment, message = _fit_point_pairs(request, frame, sizes, initial_alignment)
        else:
            alignment = _apply_manual_adjustment(initial_alignment, request)
            message = "Moved."
        # The constructor raises InputError for an alignment that the stream could not use.
        HomographyRegistration(alignment, *sizes)
        return alignment, message

    def _save_alignment(self, alignment: Alignment | None) -> str:
        if not alignment:
            raise InputError("There is no alignment to save yet. Use the Nudge or Points tab.")
        message = self._save_changes(make_alignment_changes(alignment), alignment=alignment)
        stream = self._job.stream
        if stream and stream.pipeline.alignment == alignment:
            stream.pipeline.alignment = alignment  # The setter clears any reported drift.
        return message

    def set_zone(self, request: ZoneEditRequest) -> str:
        """Add, replace or delete the zone `request.name`, save it, and return a result message.

        Raises:
            InputError: The rig has `MAX_ZONE_COUNT` other zones, the zone has a class that the rig
                cannot detect, or saving failed.
        """
        zones = {name: zone for name, zone in self._job.rig.zones.items() if name != request.name}
        zone = request.zone
        if zone:
            if len(zones) >= MAX_ZONE_COUNT:
                raise InputError(
                    f"The rig has {len(zones)} zones; the maximum is {MAX_ZONE_COUNT}. "
                    "Delete a zone first."
                )
            class_names = self.get_status()["classes"] or None
            validate_zone_classes({request.name: zone}, class_names)
            size_wh = zone.size_wh or self._job.alarm_monitor.visible_size
            zones[request.name] = zone = zone.model_copy(update={"size_wh": size_wh})
        changes = make_zone_changes(request.name, zone) if zones else {"zones": None}
        message = self._save_changes(changes, zones=zones)
        self._job.alarm_monitor.zones = zones
        return message

    def _save_changes(self, changes: RigChanges, **rig_fields: Any) -> str:
        """Write `changes` to the rig file, and set the equivalent `rig_fields` on the job's rig."""
        if not self._save_lock.acquire(blocking=False):
            raise InputError("An earlier save has not finished. Check the rig file's disk.")
        job = self._job
        is_new_file = not job.rig.file_path
        try:
            path = save_rig_changes(job.rig, changes)
            job.rig = job.rig.model_copy(update=rig_fields)  # A restarted stream uses `job.rig`.
        except OSError as error:
            failed_path = error.filename or job.rig.file_path
            raise InputError(
                f"Nothing was saved. Cannot write {failed_path}: {summarize_error(error)}."
            ) from None
        except InputError as error:
            raise InputError(f"Nothing was saved. {error}") from None
        finally:
            self._save_lock.release()
        if is_new_file:
            quoted_path = shlex.quote(str(path))
            return f"Saved to a new file, {path}. From now on, start with --rig {quoted_path}"
        return f"Saved to {path}"


def _fit_point_pairs(
    request: AlignmentEditRequest,
    frame: Frame,
    sizes: tuple[Size, Size],
    initial_alignment: Alignment,
) -> tuple[Alignment, str]:
    """Return an alignment for `request.points`, and a result message.

    Touch input is imprecise, so an alignment from the edges of `frame` is preferred if it also fits
    the points.
    """
    assert frame.thermal and frame.visible
    point_pairs = np.reshape(request.points, (-1, 4)) * (*sizes[0], *sizes[1]) - 0.5
    point_alignment = align_from_points(
        point_pairs, *sizes, initial_alignment, MAX_POINT_ERROR_FRACTION
    )
    message = (
        f"The points agree to {point_alignment.error_px:.1f} px. {describe_worst_pair(point_pairs)}"
    )
    sample = to_working_image(frame.thermal.image), to_working_image(frame.visible.image)
    with suppress(InputError):
        edge_alignment = align_from_edges([sample], point_alignment)
        edge_error = _compute_reprojection_error(edge_alignment, point_pairs, sizes)
        point_error = _compute_reprojection_error(point_alignment, point_pairs, sizes)
        if edge_error < MAX_POINT_ERROR_FRACTION / 2 + point_error:
            return edge_alignment, f"{message} The pictures' edges have sharpened the result."
    return point_alignment, f"{message} {verify_alignment([sample], point_alignment, 'points')}"


def _compute_reprojection_error(
    alignment: Alignment, point_pairs: Array, sizes: tuple[Size, Size]
) -> float:
    """Return the mean error of `point_pairs`, as a fraction of the thermal frame's width."""
    thermal_size, visible_size = sizes
    visible_scale = make_scale_matrix(alignment.visible_size_wh, visible_size)
    thermal_scale = make_scale_matrix(alignment.thermal_size_wh, thermal_size)
    visible_points = transform_points(visible_scale, point_pairs[:, 2:])
    projected = map_visible_to_thermal(alignment, visible_points)
    expected = transform_points(thermal_scale, point_pairs[:, :2])
    return float(np.linalg.norm(projected - expected, axis=1).mean() / alignment.thermal_size_wh[0])


def _apply_manual_adjustment(alignment: Alignment, request: AlignmentEditRequest) -> Alignment:
    """Scale and rotate `alignment` about the visible frame's center, and then translate it."""
    center_x, center_y = np.divide(alignment.visible_size_wh, 2)
    rotation_and_zoom = np.vstack(
        [cv2.getRotationMatrix2D((0, 0), -request.degrees, request.zoom), [0, 0, 1]]
    )
    centered_transform = (
        make_translation_matrix(center_x, center_y)
        @ rotation_and_zoom
        @ np.diag([request.widen, 1, 1])
        @ make_translation_matrix(-center_x, -center_y)
    )
    adjustment = make_translation_matrix(request.right_px, request.down_px) @ centered_transform
    return replace_homography(alignment, adjustment @ alignment.visible_from_thermal, None)
