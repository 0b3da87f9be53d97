"""Conversion of a stereo calibration to an alignment, and of a baseline to `parallax_px`."""

import re
from collections.abc import Sequence

import numpy as np

from duskfuse.runtime.alignment.estimate.calibration_files import CameraCalibration
from duskfuse.runtime.alignment.geometry import (
    make_alignment,
    make_identity_alignment,
    validate_alignment,
)
from duskfuse.runtime.alignment.lenses import make_camera_matrix
from duskfuse.runtime.alignment.parallax import MIN_DISPARITY_FRACTION
from duskfuse.runtime.cameras.rig import Alignment, CameraConfig, Rig
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Array, Size, has_same_aspect_ratio

THERMAL_NAME_PATTERN = re.compile(r"(?i)therm|infra|lwir|boson|lepton|(?<![a-z])ir(?![a-z])")
VISIBLE_NAME_PATTERN = re.compile(r"(?i)rgb|colou?r|visible|(?<![a-z])vis?(?![a-z])")
MIN_OBJECT_DISTANCE_M = 3.0
MIN_PARALLAX_FRACTION = 2 / 640  # of the visible frame's width
# A baseline without a unit is in meters up to the first value, and in millimeters from the second.
MAX_BASELINE_M = 1
MIN_BASELINE_MM = 20


def select_camera_pair(
    cameras: Sequence[CameraCalibration],
    requested_names: Sequence[str],
    frame_sizes: tuple[Size, Size] | None,
) -> tuple[CameraCalibration, CameraCalibration]:
    """Return the thermal and the visible camera from `cameras`.

    Args:
        cameras: All cameras of the calibration.
        requested_names: The lowercase thermal and visible camera identifiers. If empty, the cameras
            are identified by their sizes, then their names, and finally their order.
        frame_sizes: The thermal and visible frame sizes before rotation, if known.

    Raises:
        InputError: No pair matches, or the choice among more than two cameras is ambiguous.
    """
    camera_names = ", ".join(camera.name for camera in cameras)
    pairs = [(first, second) for first in cameras for second in cameras if first is not second]
    if requested_names:
        pairs = [
            pair
            for pair in pairs
            if [camera.name.split()[0].lower() for camera in pair] == list(requested_names)
        ]
    if not pairs:
        raise InputError(
            f"Alignment needs a thermal and a visible camera; the calibration has {camera_names}. "
            "Pass --calibration for each file, or select the two as FILE#THERMAL,VISIBLE."
        )
    scores = [_score_camera_pair(*pair, frame_sizes) for pair in pairs]
    if len(cameras) > 2 and scores.count(max(scores)) > 1:
        raise InputError(
            f"The choice among the cameras {camera_names} is ambiguous. Select two as "
            "FILE#THERMAL,VISIBLE."
        )
    return pairs[scores.index(max(scores))]


def _score_camera_pair(
    thermal: CameraCalibration, visible: CameraCalibration, frame_sizes: tuple[Size, Size] | None
) -> tuple[int, ...]:
    """Return a sort key that is higher the more likely this assignment of the cameras is."""
    sizes = [
        (camera.size, frame_size)
        for camera, frame_size in zip((thermal, visible), frame_sizes or (), strict=False)
        if camera.size
    ]
    has_thermal_name = bool(THERMAL_NAME_PATTERN.search(thermal.name))
    has_visible_name = bool(VISIBLE_NAME_PATTERN.search(visible.name))
    # The principal point is near the image center, so it indicates the size when none is stated.
    thermal_center_sum = np.sum(thermal.lens.centre_px or 0)
    visible_center_sum = np.sum(visible.lens.centre_px or 0)
    return (
        sum(calibrated == actual for calibrated, actual in sizes),
        has_thermal_name + has_visible_name,
        sum(has_same_aspect_ratio(calibrated, actual, 0.01) for calibrated, actual in sizes),
        int(thermal_center_sum < 0.9 * visible_center_sum),
    )


def orient_calibration(
    camera: CameraCalibration, config: CameraConfig, frame_size: Size | None
) -> CameraCalibration:
    """Apply `config.rotate` and `config.flip` to `camera`.

    A calibration describes the camera's native images, whereas an alignment describes the oriented
    frames. `frame_size` is the size of those frames, if known.

    Raises:
        InputError: The calibrated size is unknown or does not match `frame_size`.
    """
    rotation = np.linalg.matrix_power([[0, -1], [1, 0]], config.rotate // 90)
    flip = np.diag({"none": (1, 1), "horizontal": (-1, 1), "vertical": (1, -1)}[config.flip])
    orientation = flip @ rotation
    native_size = camera.size or (frame_size and config.get_rotated_size(frame_size))
    if not native_size:
        raise InputError("The calibration has no image sizes. Also pass --cam0 and --cam1.")
    camera_matrix = make_camera_matrix(camera.lens, native_size)
    oriented_size = config.get_rotated_size(native_size)
    if frame_size and not has_same_aspect_ratio(oriented_size, frame_size, 0.01):
        raise InputError(
            f"Camera {camera.name} was calibrated at {oriented_size[0]}x{oriented_size[1]}, but "
            f"its frames are {frame_size[0]}x{frame_size[1]}, a different aspect ratio. Use the "
            "calibrated mode, or calibrate the current mode."
        )
    center_offset = camera_matrix[:2, 2] - np.subtract(native_size, 1) / 2
    if (np.abs(center_offset) > np.multiply(native_size, 0.2)).any() and not camera.size:
        raise InputError(
            f"The principal point of camera {camera.name} indicates that it was not calibrated at "
            f"{native_size[0]}x{native_size[1]}. Add size{camera.name}: [WIDTH, HEIGHT] to the "
            "file."
        )
    p2, p1 = (orientation @ (camera.lens.p2, camera.lens.p1)).tolist()
    focal_lengths = np.abs(orientation) @ camera_matrix.diagonal()[:2]
    principal_point = orientation @ center_offset + np.subtract(oriented_size, 1) / 2
    lens = camera.lens.model_copy(
        update={
            "focal_px": tuple(focal_lengths.tolist()),
            "centre_px": tuple(principal_point.tolist()),
            "p1": p1,
            "p2": p2,
        }
    )
    oriented_from_native = np.block(
        [[orientation, np.zeros((2, 2))], [np.zeros((2, 2)), np.eye(2)]]
    )
    pose = None if camera.pose is None else oriented_from_native @ camera.pose
    return camera._replace(lens=lens, size=oriented_size, pose=pose)


def align_from_calibration(
    cameras: Sequence[CameraCalibration],
    requested_names: Sequence[str],
    rig: Rig,
    frame_sizes: tuple[Size, Size] | None,
    distance_m: float | None,
    baseline_m: float | None,
) -> tuple[Alignment, Array | None]:
    """Compute the alignment of two calibrated cameras.

    Args:
        cameras: All cameras of the calibration.
        requested_names: The camera identifiers for `select_camera_pair`.
        rig: Supplies each camera's `rotate` and `flip`.
        frame_sizes: The thermal and visible frame sizes after rotation, if known.
        distance_m: The distance at which the alignment is exact, or None for infinity.
        baseline_m: Overrides the length of the calibrated translation.

    Returns:
        The alignment, and the thermal camera's offset to the right of and below the visible camera,
        in meters. If the calibration has no extrinsics, the offset is None and the alignment has an
        identity homography that must still be estimated.

    Raises:
        InputError: The calibration is ambiguous, does not match the frames, or is implausible.
    """
    native_sizes = frame_sizes and (
        rig.thermal.get_rotated_size(frame_sizes[0]),
        rig.visible.get_rotated_size(frame_sizes[1]),
    )
    thermal, visible = select_camera_pair(cameras, requested_names, native_sizes)
    thermal = orient_calibration(thermal, rig.thermal, frame_sizes and frame_sizes[0])
    visible = orient_calibration(visible, rig.visible, frame_sizes and frame_sizes[1])
    assert thermal.size and visible.size
    fields = {"ir_lens": thermal.lens, "rgb_lens": visible.lens, "distance_m": distance_m}
    if thermal.pose is None or visible.pose is None:
        return make_identity_alignment(thermal.size, visible.size, **fields), None
    thermal_from_visible = thermal.pose @ np.linalg.inv(visible.pose)
    rotation, translation = thermal_from_visible[:3, :3], thermal_from_visible[:3, 3]
    length = np.linalg.norm(translation)
    if length and (baseline_m or not thermal.is_pose_in_meters):
        translation = translation * (baseline_m or _infer_baseline_m(float(length))) / length
    # This homography is induced by a plane that faces the visible camera at `distance_m`.
    inverse_distance = 1 / distance_m if distance_m else 0
    plane_homography = rotation + np.outer(translation, (0, 0, inverse_distance))
    visible_from_thermal = (
        make_camera_matrix(visible.lens, visible.size)
        @ np.linalg.inv(plane_homography)
        @ np.linalg.inv(make_camera_matrix(thermal.lens, thermal.size))
    )
    alignment = make_alignment(visible_from_thermal, thermal.size, visible.size, **fields)
    validate_alignment(alignment, "Check the calibration, and `rotate` and `flip` in the rig.")
    return alignment, (-rotation.T @ translation)[:2]


def _infer_baseline_m(length: float) -> float:
    """Convert a baseline `length` that is in either meters or millimeters to meters."""
    if MAX_BASELINE_M < length < MIN_BASELINE_MM:
        raise InputError(
            f"The calibration's baseline is {length:.3g} with no unit, which is ambiguous between "
            f"{MAX_BASELINE_M} and {MIN_BASELINE_MM}. Pass it in meters with --baseline."
        )
    return length if length <= MAX_BASELINE_M else length / 1000


def compute_parallax_from_baseline(
    alignment: Alignment, baseline_m: Array, fov_degrees: float
) -> tuple[float, float] | None:
    """Return `parallax_px` for objects from `MIN_OBJECT_DISTANCE_M` to infinity.

    Args:
        alignment: Supplies the visible lens and size, and the distance at which it is exact.
        baseline_m: The thermal camera's offset to the right of and below the visible camera.
        fov_degrees: The visible camera's horizontal field of view, used if it has no lens model.

    Returns:
        The (x, y) disparity in visible pixels, or None if it is below `MIN_PARALLAX_FRACTION`.
    """
    size = alignment.visible_size_wh
    if alignment.visible_lens:
        focal_px = make_camera_matrix(alignment.visible_lens, size)[0, 0]
    else:
        focal_px = size[0] / 2 / np.tan(np.radians(fov_degrees / 2))
    inverse_distance = 1 / alignment.distance_m if alignment.distance_m else 0
    # The range must also include objects at infinity, whose disparity has the opposite sign.
    inverse_distance_range = max(
        1 / MIN_OBJECT_DISTANCE_M - inverse_distance, inverse_distance / -MIN_DISPARITY_FRACTION
    )
    x, y = -focal_px * baseline_m * inverse_distance_range
    if np.hypot(x, y) < MIN_PARALLAX_FRACTION * size[0]:
        return None
    # Adding 0.0 converts -0.0 to 0.0.
    return round(float(x), 1) + 0.0, round(float(y), 1) + 0.0
