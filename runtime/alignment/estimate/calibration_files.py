"""Parsers for Kalibr camera chains, ROS `camera_info` and OpenCV stereo calibration files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from duskfuse.runtime.cameras.rig import Lens
from duskfuse.runtime.core.config import read_text_file, validate_config
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import Array, Size

MAX_FILE_BYTES = 1_000_000
FISHEYE_MODEL_NAMES = "equidistant", "equi", "fisheye", "kannala_brandt"
PINHOLE_MODEL_NAMES = "radtan", "plumb_bob", "rational_polynomial", "none", "pinhole", ""
FISHEYE_COEFFICIENT_NAMES = "k1", "k2", "k3", "k4"
PINHOLE_COEFFICIENT_NAMES = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"
# OpenCV defines no key names. These come from its samples and tutorials, after `_normalize_keys`.
CAMERA_MATRIX_KEYS = "m", "k", "cameramatrix", "mtx"
DISTORTION_KEYS = "d", "distcoeffs", "dist", "distortion"
STEREO_KEY_AFFIXES = ("1", "left", "l"), ("2", "right", "r")

CalibrationDict = dict[str, Any]


class CameraCalibration(NamedTuple):
    """The intrinsics and extrinsics of one camera.

    Attributes:
        name: The camera's identifier, followed by its ROS topic or camera name, if any.
        lens: The intrinsics and distortion coefficients.
        size: The calibrated image size, or None if the file omits it.
        pose: The 4x4 transform to this camera's frame from a reference frame that all cameras
            share, or None if the file has no extrinsics.
        is_pose_in_meters: False if the translation is in the unknown unit of a chessboard.
    """

    name: str
    lens: Lens
    size: Size | None
    pose: Array | None
    is_pose_in_meters: bool = True


def read_calibration(paths: Sequence[Path]) -> list[CameraCalibration]:
    """Read the cameras of one calibration, which may be split across several `paths`.

    Raises:
        InputError: A file is unreadable, malformed, incomplete or in an unsupported format.
    """
    tables = [_parse_calibration_file(path) for path in paths]
    merged = {key: value for table in tables for key, value in table.items()}
    source_name = " and ".join(map(str, paths))
    try:
        if "cam0" in merged:
            return list(_parse_kalibr_chain(merged, source_name))
        if all("cameramatrix" in table or "k" in table for table in tables):
            return _parse_ros_camera_info(tables, paths)
        if _find_value(merged, CAMERA_MATRIX_KEYS, STEREO_KEY_AFFIXES[0]) is not None:
            return _parse_opencv_stereo(merged, source_name)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(
            f"{source_name} is missing the key {error.args[0]!r}. Pass the complete calibration."
        ) from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{source_name} is malformed: {summarize_error(error)}. Export the calibration again."
        ) from None
    raise InputError(
        f"{source_name} is not in a supported calibration format. Pass a Kalibr camera chain, each "
        "camera's ROS camera_info, or an OpenCV file with M1, D1, M2, D2, R and T."
    )


def _parse_calibration_file(path: Path) -> CalibrationDict:
    text = read_text_file(path, MAX_FILE_BYTES).lstrip()
    try:
        if text.startswith("<"):
            storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
            keys = storage.root().keys()
            values = {key: _parse_xml_node(storage.getNode(key)) for key in keys}
        else:
            # OpenCV's `%YAML` header is not valid YAML.
            body = re.sub(r"\A%YAML.*", "", text).expandtabs(2)
            # `BaseLoader` constructs only strings, lists and dicts.
            values = next(filter(None, yaml.load_all(body, yaml.BaseLoader)), {})
        return _normalize_keys(values)
    except (yaml.YAMLError, cv2.error, SystemError, AttributeError, RecursionError):
        raise InputError(
            f"{path} is not a YAML, XML or JSON calibration. Check the file's syntax."
        ) from None


def _parse_xml_node(node: cv2.FileNode) -> Any:
    if node.isMap():
        return node.mat().ravel().tolist()
    if node.isSeq():
        return [node.at(index).real() for index in range(node.size())]
    return node.string() if node.isString() else node.real()


def _normalize_keys(table: CalibrationDict) -> CalibrationDict:
    return {key.lower().replace("_", ""): value for key, value in table.items()}


def _parse_numbers(value: Any, *allowed_counts: int) -> Array:
    """Flatten a list, a list of rows, a matrix with a `data` key, or a Python repr of a list."""
    if isinstance(value, dict):
        value = value["data"]
    if isinstance(value, str):
        value = re.findall(r"-?\d[\d.]*(?:[eE][-+]?\d+)?", value)
    rows = [row if isinstance(row, list) else [row] for row in value]
    count = sum(map(len, rows))
    if count not in allowed_counts:
        raise ValueError(f"expected {' or '.join(map(str, allowed_counts))} numbers, got {count}")
    numbers = np.array([float(element) for row in rows for element in row])
    if not np.isfinite(numbers).all():
        raise ValueError(f"expected finite numbers, got {numbers.tolist()}")
    return numbers


def _parse_size(value: Any) -> Size:
    width, height = _parse_numbers(value, 2).astype(int).tolist()
    if min(width, height) < 1:
        raise ValueError(f"expected a positive image size, got {width}x{height}")
    return width, height


def _parse_lens(intrinsics: Array, distortion: Any, model_name: str, source_name: object) -> Lens:
    """Build a `Lens` from `intrinsics` (fx, fy, cx, cy) and the coefficients in `distortion`."""
    model_name = model_name.strip().lower()
    coefficients = _parse_numbers(distortion, 0, 4, 5, 8, 12, 14)
    is_fisheye = model_name in FISHEYE_MODEL_NAMES
    names = FISHEYE_COEFFICIENT_NAMES if is_fisheye else PINHOLE_COEFFICIENT_NAMES
    hint = "Calibrate with the pinhole camera model and radtan or equidistant distortion."
    if model_name not in FISHEYE_MODEL_NAMES + PINHOLE_MODEL_NAMES:
        raise InputError(f"{source_name} uses the unsupported lens model {model_name!r}. {hint}")
    if coefficients[len(names) :].any():
        raise InputError(
            f"{source_name} has nonzero distortion coefficients after the first {len(names)}; "
            f"thin-prism and tilt terms are unsupported. {hint}"
        )
    values = dict(zip(names, coefficients.tolist(), strict=False))
    values |= {
        "focal_px": intrinsics[:2].tolist(),
        "centre_px": intrinsics[2:].tolist(),
        "model": "fisheye" if is_fisheye else "pinhole",
    }
    return validate_config(Lens, values, source_name)


def _parse_intrinsics(camera_matrix: Any) -> Array:
    """Return (fx, fy, cx, cy) from the 3x3 `camera_matrix`."""
    return _parse_numbers(camera_matrix, 9)[[0, 4, 2, 5]]


def _make_pose(rotation: Array, translation: Array) -> Array:
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01):
        raise ValueError("a rotation matrix is not orthonormal")
    return np.vstack([np.column_stack([rotation, translation]), [0, 0, 0, 1]])


def _parse_kalibr_chain(chain: CalibrationDict, source_name: str) -> Iterator[CameraCalibration]:
    pose: Array | None = None
    for index in range(len(chain)):
        key = f"cam{index}"
        if key not in chain:
            return
        camera = _normalize_keys(chain[key])
        # The two keys are `T_cn_cnm1` and `T_cam_imu`, normalized.
        if index and "tcncnm1" in camera and pose is not None:
            camera_from_previous = _parse_numbers(camera["tcncnm1"], 16).reshape(4, 4)
            pose = _make_pose(camera_from_previous[:3, :3], camera_from_previous[:3, 3]) @ pose
        elif "tcamimu" in camera:
            pose = _parse_numbers(camera["tcamimu"], 16).reshape(4, 4)
        else:
            pose = None if index else np.eye(4)
        projection = camera.get("cameramodel", "pinhole").lower()
        model_name = camera.get("distortionmodel", "") if projection == "pinhole" else projection
        intrinsics = _parse_numbers(camera["intrinsics"][-4:], 4)
        lens = _parse_lens(intrinsics, camera.get("distortioncoeffs", []), model_name, source_name)
        name = f"{key} {camera.get('rostopic', '')}".strip()
        yield CameraCalibration(name, lens, _parse_size(camera["resolution"]), pose)


def _parse_ros_camera_info(
    tables: list[CalibrationDict], paths: Sequence[Path]
) -> list[CameraCalibration]:
    """Parse calibrator output or printed messages. Only a stereo pair has extrinsics."""
    cameras = []
    for table, path in zip(tables, paths, strict=True):
        distortion = _find_value(table, ("distortioncoefficients", "distcoeffs", "d"))
        intrinsics = _parse_intrinsics(_find_value(table, ("cameramatrix", "k")))
        lens = _parse_lens(intrinsics, distortion or [], table.get("distortionmodel", ""), path)
        width = _find_value(table, ("imagewidth", "width"))
        height = _find_value(table, ("imageheight", "height"))
        size = _parse_size([width, height])
        pose = _parse_ros_pose(table)
        name = table.get("cameraname") or table.get("header", {}).get("frame_id", "")
        cameras.append(CameraCalibration(f"{path.stem} {name}".strip(), lens, size, pose))
    is_stereo = any(camera.pose is not None and camera.pose[:3, 3].any() for camera in cameras)
    return cameras if is_stereo else [camera._replace(pose=None) for camera in cameras]


def _parse_ros_pose(table: CalibrationDict) -> Array | None:
    """Recover the pose from the rectification and projection matrices, if both are set."""
    rectification_value = _find_value(table, ("rectificationmatrix", "r"))
    projection_value = _find_value(table, ("projectionmatrix", "p"))
    if not (rectification_value and projection_value):
        return None
    rectification = _parse_numbers(rectification_value, 9).reshape(3, 3)
    projection = _parse_numbers(projection_value, 12).reshape(3, 4)
    if not (rectification.any() and projection[0, 0]):
        return None
    rectified_translation = np.linalg.solve(projection[:, :3], projection[:, 3])
    return _make_pose(rectification.T, rectification.T @ rectified_translation)


def _parse_opencv_stereo(table: CalibrationDict, source_name: str) -> list[CameraCalibration]:
    # If no alias of a required key exists, indexing raises a `KeyError` with its usual name.
    poses: tuple[Array | None, Array | None] = None, None
    rotation_value = _find_value(table, ("r", "rot", "rotation"))
    if rotation_value is not None:
        rotation = _parse_numbers(rotation_value, 3, 9)
        rotation = rotation.reshape(3, 3) if rotation.size == 9 else cv2.Rodrigues(rotation)[0]
        translation_value = _find_value(table, ("t", "trans", "translation")) or table["T"]
        poses = np.eye(4), _make_pose(rotation, _parse_numbers(translation_value, 3))
    cameras = []
    for affixes, pose in zip(STEREO_KEY_AFFIXES, poses, strict=True):
        name = affixes[0]
        camera_matrix = _find_value(table, CAMERA_MATRIX_KEYS, affixes) or table[f"M{name}"]
        distortion = _find_value(table, DISTORTION_KEYS, affixes) or table[f"D{name}"]
        # Only `cv2.fisheye` writes exactly four coefficients.
        coefficient_count = _parse_numbers(distortion, 4, 5, 8, 12, 14).size
        default_model_name = "fisheye" if coefficient_count == 4 else "pinhole"
        model_name = _find_value(table, ("distortionmodel",), (*affixes, "")) or default_model_name
        size_value = _find_value(table, ("size", "imagesize", "resolution"), (*affixes, ""))
        lens = _parse_lens(_parse_intrinsics(camera_matrix), distortion, model_name, source_name)
        size = size_value and _parse_size(size_value)
        cameras.append(CameraCalibration(name, lens, size, pose, is_pose_in_meters=False))
    return cameras


def _find_value(
    table: CalibrationDict, aliases: Sequence[str], affixes: Sequence[str] = ("",)
) -> Any:
    """Return the value of the first of `aliases` in `table`, with a suffix or prefix, or None."""
    for affix in affixes:
        for alias in aliases:
            for key in (alias + affix, affix + alias):
                if key in table:
                    return table[key]
    return None
