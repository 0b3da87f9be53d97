"""Calibration files, checked against points and images that OpenCV projects with the same model."""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from duskfuse import InputError, Pipeline
from duskfuse.runtime.alignment.estimate.calibration_files import read_calibration
from duskfuse.runtime.alignment.estimate.stereo_calibration import align_from_calibration
from duskfuse.runtime.alignment.geometry import map_visible_to_thermal
from duskfuse.runtime.alignment.lenses import distort_points, undistort_points
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.rig import CameraConfig, Lens, Rig, ThermalCameraConfig
from duskfuse.runtime.core.geometry import make_pixel_grid, make_point_grid
from duskfuse.runtime.core.image_files import write_image
from tests.helpers import run_cli_in_process, run_expect_error

PLANE_DISTANCE_M = 4.0
TEXTURE_WIDTH_M = 6


class ReferenceCamera(NamedTuple):
    """A ground-truth camera model that is evaluated by OpenCV."""

    size: tuple
    camera_matrix: np.ndarray
    distortion: np.ndarray
    is_fisheye: bool = False
    rotation_vector: np.ndarray = np.zeros(3)
    translation: np.ndarray = np.zeros(3)

    @property
    def rotation_matrix(self):
        return cv2.Rodrigues(self.rotation_vector)[0]

    def project_points(self, points):
        module = cv2.fisheye if self.is_fisheye else cv2
        pose = self.rotation_vector, self.translation
        projected, _ = module.projectPoints(
            points[:, None], *pose, self.camera_matrix, self.distortion
        )
        return projected[:, 0]

    def render_plane(self, texture):
        """Render `texture`, which is `TEXTURE_WIDTH_M` wide, on a plane at `PLANE_DISTANCE_M`."""
        module = cv2.fisheye if self.is_fisheye else cv2
        pixels = make_pixel_grid(self.size).reshape(-1, 1, 2)
        normalized = module.undistortPoints(pixels, self.camera_matrix, self.distortion)[:, 0]
        rays = np.insert(normalized, 2, 1, axis=1) @ self.rotation_matrix
        origin = -self.translation @ self.rotation_matrix
        intersections = (origin + rays * ((PLANE_DISTANCE_M - origin[2]) / rays[:, 2:]))[:, :2]
        texture_center = np.divide(texture.shape[1::-1], 2)
        maps = intersections * texture.shape[1] / TEXTURE_WIDTH_M + texture_center
        maps = maps.reshape(*self.size[::-1], 2).astype(np.float32)
        return cv2.remap(texture, maps, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)


def make_intrinsic_matrix(fx, fy, cx, cy):
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]])


VISIBLE_CAMERA = ReferenceCamera(
    size=(960, 540),
    camera_matrix=make_intrinsic_matrix(700, 704, 495, 260),
    distortion=np.array([-0.25, 0.08, 0.002, -0.003, 0]),
)
THERMAL_CAMERA = ReferenceCamera(
    size=(384, 288),
    camera_matrix=make_intrinsic_matrix(380, 378, 184, 150),
    distortion=np.array([-0.2, 0.05, -0.004, 0.003, 0]),
    rotation_vector=np.array([0.02, -0.03, 0.025]),
    translation=np.array([-0.12, 0.02, 0.004]),
)
FISHEYE_CAMERA = THERMAL_CAMERA._replace(
    distortion=np.array([-0.04, 0.02, -0.01, 0.002]), is_fisheye=True
)
FRAME_SIZES = THERMAL_CAMERA.size, VISIBLE_CAMERA.size


def make_plane_points(distance_m):
    """Return a 7x7 grid of 3D points on a plane that faces the visible camera at `distance_m`."""
    normalized = (make_point_grid((3, 3), 7) - 1) * (0.42, 0.28)
    return np.column_stack([normalized, np.ones(49)]) * distance_m


def write_kalibr(directory, thermal):
    chain = {}
    for name, camera, topic in ("cam0", VISIBLE_CAMERA, "/a/image"), ("cam1", thermal, "/b/image"):
        chain[name] = {
            "camera_model": "pinhole",
            "intrinsics": camera.camera_matrix.flat[[0, 4, 2, 5]].tolist(),
            "distortion_model": "equidistant" if camera.is_fisheye else "radtan",
            "distortion_coeffs": camera.distortion[:4].tolist(),
            "resolution": list(camera.size),
            "rostopic": topic,
        }
    pose = np.column_stack([thermal.rotation_matrix, thermal.translation]).tolist()
    chain["cam1"]["T_cn_cnm1"] = [*pose, [0, 0, 0, 1]]
    path = directory / "camchain.yaml"
    path.write_text(yaml.safe_dump(chain, default_flow_style=None))
    return [path]


def write_ros(directory, thermal, is_stereo=True):
    *rectification_results, _, _, _ = cv2.stereoRectify(
        VISIBLE_CAMERA.camera_matrix,
        VISIBLE_CAMERA.distortion,
        thermal.camera_matrix,
        thermal.distortion,
        VISIBLE_CAMERA.size,
        thermal.rotation_matrix,
        thermal.translation[:, None],
    )
    for index, (name, camera) in enumerate([("left", VISIBLE_CAMERA), ("right", thermal)]):
        if is_stereo:
            rectification, projection = rectification_results[index::2]
        else:
            rectification = np.eye(3)
            projection = camera.camera_matrix @ np.eye(3, 4)
        matrices = {
            "camera_matrix": camera.camera_matrix,
            "distortion_coefficients": camera.distortion,
            "rectification_matrix": rectification,
            "projection_matrix": projection,
        }
        table = {key: {"data": value.ravel().tolist()} for key, value in matrices.items()}
        table |= {"image_width": camera.size[0], "image_height": camera.size[1]}
        table["distortion_model"] = "equidistant" if camera.is_fisheye else "plumb_bob"
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(table))
    return [directory / "left.yaml", directory / "right.yaml"]


def write_opencv(directory, thermal, suffix=".yml"):
    path = directory / f"stereo{suffix}"
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    matrices = {
        "M1": VISIBLE_CAMERA.camera_matrix,
        "D1": VISIBLE_CAMERA.distortion,
        "M2": thermal.camera_matrix,
        "D2": thermal.distortion,
        "R": thermal.rotation_matrix,
        "T": 1000 * thermal.translation,  # in millimeters
    }
    for key, value in matrices.items():
        storage.write(key, value)
    storage.release()
    return [path]


CALIBRATION_WRITERS = {
    "kalibr": write_kalibr,
    "ros": write_ros,
    "opencv-yaml": write_opencv,
    "opencv-xml": partial(write_opencv, suffix=".xml"),
    "opencv-json": partial(write_opencv, suffix=".json"),
}


def load_alignment(paths, distance_m, rig=None, frame_sizes=FRAME_SIZES):
    cameras = read_calibration(paths)
    return align_from_calibration(cameras, [], rig or Rig(), frame_sizes, distance_m, None)[0]


def compute_max_error_px(alignment, thermal, distance_m):
    """Return the largest reprojection error on a plane at `distance_m`, in thermal pixels."""
    points = make_plane_points(distance_m)
    projected = map_visible_to_thermal(alignment, VISIBLE_CAMERA.project_points(points))
    return np.abs(projected - thermal.project_points(points)).max()


@pytest.mark.parametrize("thermal", [THERMAL_CAMERA, FISHEYE_CAMERA], ids=["pinhole", "fisheye"])
@pytest.mark.parametrize("file_format", CALIBRATION_WRITERS)
def test_alignment_is_exact_only_at_requested_distance(tmp_path, file_format, thermal):
    paths = CALIBRATION_WRITERS[file_format](tmp_path, thermal)
    assert compute_max_error_px(load_alignment(paths, 3), thermal, 3) < 0.05
    assert compute_max_error_px(load_alignment(paths, None), thermal, 1e6) < 0.05
    assert compute_max_error_px(load_alignment(paths, 20), thermal, 3) >= 0.05


@pytest.mark.parametrize(("rotate", "flip"), [(90, "none"), (180, "vertical"), (270, "horizontal")])
def test_calibration_follows_rig_rotation_and_flip(tmp_path, rotate, flip):
    rig = Rig(
        ir=ThermalCameraConfig(rotate=rotate, flip=flip), rgb=CameraConfig(rotate=rotate, flip=flip)
    )
    images = []
    for camera in (THERMAL_CAMERA, VISIBLE_CAMERA):
        x, y = camera.project_points(make_plane_points(5)[[8]])[0].round().astype(int)
        image = np.zeros(camera.size[::-1], np.uint8)
        image[y, x] = 255
        images.append(image)
    frame = Pipeline(rig, registered=True).push(*images)
    thermal_point = np.argwhere(frame.thermal.image)[0, 1::-1].astype(float)
    visible_point = np.argwhere(frame.visible.image)[0, 1::-1].astype(float)
    paths = write_kalibr(tmp_path, THERMAL_CAMERA)
    alignment = load_alignment(paths, 5, rig, frame.registration.sizes)
    assert map_visible_to_thermal(alignment, visible_point) == pytest.approx(thermal_point, abs=0.9)


@pytest.fixture
def rig_path(tmp_path):
    return tmp_path / "rig.toml"


@pytest.fixture
def align_command(data_directory, tmp_path, rig_path):
    """An `align` command that reads renderings of a textured plane and saves to `rig_path`."""
    directory = data_directory / "m3fd/train"
    paths = [sorted((directory / name).iterdir())[3] for name in ("ir", "vi")]
    texture = read_image_pair(*paths)[1]
    thermal_path = tmp_path / "ir.png"
    visible_path = tmp_path / "vi.png"
    write_image(thermal_path, FISHEYE_CAMERA.render_plane(255 - texture[..., 1]))
    write_image(visible_path, VISIBLE_CAMERA.render_plane(texture))
    return "align", "--cam0", thermal_path, "--cam1", visible_path, "--save", rig_path


def test_frames_confirm_valid_calibration_and_contradict_stale_one(
    align_command, rig_path, tmp_path
):
    stale_camera = FISHEYE_CAMERA._replace(rotation_vector=np.array([0.02, 0.2, 0.025]))
    (path,) = write_kalibr(tmp_path, stale_camera)
    options = "--calibration", path, "--distance", PLANE_DISTANCE_M
    assert "edges contradict the alignment" in run_expect_error(*align_command, *options)

    write_kalibr(tmp_path, FISHEYE_CAMERA)  # overwrites `path`
    report = run_cli_in_process(*align_command, *options).stdout
    assert "edges confirm the alignment" in report
    assert "119 mm right" in report
    alignment = Rig.open(rig_path).alignment
    assert compute_max_error_px(alignment, FISHEYE_CAMERA, PLANE_DISTANCE_M) < 0.05
    # Nearer objects shift left in the thermal image, and the horizon shifts 21 px to the right.
    assert alignment.parallax_px[0] == pytest.approx(-3 * 21, abs=2)


def test_intrinsics_only_calibration_estimates_homography_from_frames(
    align_command, rig_path, tmp_path
):
    left_path, right_path = write_ros(tmp_path, FISHEYE_CAMERA, is_stereo=False)
    options = "--calibration", left_path, "--calibration", right_path
    assert "only intrinsics" in run_expect_error("align", *options)
    run_cli_in_process(*align_command, *options)
    assert compute_max_error_px(Rig.open(rig_path).alignment, FISHEYE_CAMERA, PLANE_DISTANCE_M) < 1
    # The second run takes the lenses from the saved rig.
    run_cli_in_process(*align_command)
    assert compute_max_error_px(Rig.open(rig_path).alignment, FISHEYE_CAMERA, PLANE_DISTANCE_M) < 1


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("pinhole", "omni", "lens model 'omni'"),
        ("intrinsics", "other", "missing the key 'intrinsics'"),
        ("700.0", "seven", "malformed"),
        ("700.0", ".nan", "malformed"),
        ("700.0", "-700", "focal_px"),
        ("[960, 540]", "[960, 720]", "different aspect ratio"),
        ("cam1:", "camera:", "needs a thermal and a visible"),
        ("cam0:", "cam0: !!python/object/apply:os.getcwd [\n", "not a YAML"),
    ],
)
def test_invalid_calibration_error_states_cause(tmp_path, original, replacement, message):
    (path,) = write_kalibr(tmp_path, THERMAL_CAMERA)
    path.write_text(path.read_text().replace(original, replacement))
    with pytest.raises(InputError, match=message):
        load_alignment([path], None)


def test_yaml_python_tags_are_not_executed(tmp_path):
    marker_path = tmp_path / "marker"
    (path,) = write_kalibr(tmp_path, THERMAL_CAMERA)
    path.write_text(path.read_text() + f"extra: !!python/object/apply:os.mkdir ['{marker_path}']\n")
    assert len(read_calibration([path])) == 2
    assert not marker_path.exists()


def test_corrupted_files_raise_only_input_error(tmp_path):
    rng = np.random.default_rng(0)
    for file_format in ("kalibr", "ros", "opencv-yaml", "opencv-xml"):
        paths = CALIBRATION_WRITERS[file_format](tmp_path, THERMAL_CAMERA)
        text = paths[0].read_text()
        rejected_count = 0
        for _ in range(150):
            offset = rng.integers(len(text))
            replacement = rng.choice(["", "0", "[", ": ", "\n", "-", "9e99"])
            paths[0].write_text(text[:offset] + replacement + text[offset + rng.integers(30) :])
            try:
                load_alignment(paths, 5)
            except InputError:
                rejected_count += 1
        assert rejected_count > 50


def test_baseline_with_ambiguous_unit_requires_baseline_option(tmp_path):
    thermal = THERMAL_CAMERA._replace(translation=THERMAL_CAMERA.translation / 10)
    with pytest.raises(InputError, match="--baseline"):
        load_alignment(write_opencv(tmp_path, thermal), 5)


@given(st.floats(-0.45, 0.3), st.floats(-0.01, 0.01), st.sampled_from(["pinhole", "fisheye"]))
def test_lens_distortion_is_monotonic_and_invertible(k1, p1, model):
    lens = Lens(model=model, focal_px=600, k1=k1, p1=p1 * (model == "pinhole"))
    size = 640, 480
    radial_line = np.column_stack([np.linspace(320, 5000, 500), np.full(500, 239.5)])
    assert (np.diff(distort_points(radial_line, lens, size)[:, 0]) > 0).all()
    inner_points = make_point_grid(size, 5) * 0.7 + (96, 72)
    round_trip = distort_points(undistort_points(inner_points, lens, size), lens, size)
    assert round_trip == pytest.approx(inner_points, abs=0.01)
