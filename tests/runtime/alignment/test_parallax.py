"""Parallax estimation and correction, and the warp kernel that applies the correction."""

import cv2
import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from benchmarks import parallax as parallax_benchmark
from benchmarks.common import load_test_pairs
from duskfuse import Fuser, InputError, Pipeline
from duskfuse.runtime.alignment.geometry import make_alignment, make_identity_alignment
from duskfuse.runtime.alignment.parallax import ParallaxEstimator
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.geometry import make_pixel_grid
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import get_size_wh, resize_image, to_uint8
from duskfuse.runtime.core.lazy_image import LazyImage
from tests.helpers import (
    compute_max_difference,
    make_noise_image,
    render_demo_pair,
    run_cli_in_process,
)

VGA = 640, 480


@pytest.fixture(scope="module")
def stairs_pairs(data_directory):
    return parallax_benchmark.load_clip_pairs("stairs")


@pytest.fixture(scope="module")
def pedestrian_scene(stairs_pairs):
    """Thermal image, visible image and mask of a pedestrian at (450, 300), at 14 px disparity."""
    return parallax_benchmark.add_near_pedestrian(*stairs_pairs[0], (450, 300), 150)


def make_parallax_pipeline(visible, parallax_px):
    size = get_size_wh(visible)
    return Pipeline(Rig(alignment=make_identity_alignment(size, size, parallax_px=parallax_px)))


def test_corrects_synthetic_disparities(data_directory):
    errors_px = parallax_benchmark.measure_disparity_errors(load_test_pairs("roadscene"))
    assert errors_px["slope"] <= 1.5
    assert errors_px["pedestrian"] <= 2.5
    assert errors_px["registered"] < 0.7
    assert errors_px["dark"] < 0.3


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 35])
def test_removes_pedestrian_ghosting_for_any_baseline_direction(pedestrian_scene, degrees):
    rotation = cv2.getRotationMatrix2D((320, 240), degrees, 1)
    thermal, visible, mask = (
        cv2.warpAffine(image.astype(np.uint8), rotation, VGA) for image in pedestrian_scene
    )
    direction = rotation[:, 0]
    frame = make_parallax_pipeline(visible, tuple(24 * direction)).push(thermal, visible)
    assert (thermal[mask > 0] > 170).mean() < 0.75
    assert (frame.ir[mask > 0] > 170).mean() > 0.9
    points = np.argwhere(mask)[:, ::-1]
    mean_offset = (frame.to_thermal(points) - points).mean(axis=0)
    assert mean_offset == pytest.approx(14 * direction, abs=2.5)


def test_correction_scales_with_frame_resolution(pedestrian_scene):
    thermal, visible, _ = pedestrian_scene
    pipeline = make_parallax_pipeline(visible, (24, 0))
    frame = pipeline.push(resize_image(thermal, (320, 240)), resize_image(visible, (1920, 1440)))
    assert frame.to_thermal([[1350, 900]])[0] == pytest.approx((464 / 2, 150), abs=1.5)


class RandomDisparityRunner:
    """A fake `Runner` whose output varies randomly between the two extreme disparities."""

    def __init__(self, seed):
        self.seed = seed

    def run_pair(self, thermal, visible):
        binary_noise = make_noise_image(9, 12, seed=self.seed) // 128 * 255
        return resize_image(binary_noise, np.floor_divide(get_size_wh(thermal), 4).tolist())


@given(st.integers(0, 99), st.floats(4, 90))
def test_warp_stays_continuous_and_monotonic_for_any_model_output(seed, max_disparity_px):
    size = 320, 240
    registration = HomographyRegistration(make_alignment(np.eye(3), size, size), size, size)
    markers = np.zeros(size[::-1], np.uint8)
    for x in (120, 160, 200):
        markers[119:121, x : x + 2] = 255
    parallax_px = np.array([max_disparity_px, 0])
    estimator = ParallaxEstimator(registration, parallax_px, RandomDisparityRunner(seed))
    image = LazyImage.from_array(markers)
    corrected = estimator(image, image)
    thermal_points = corrected.to_thermal_points(make_pixel_grid(size)).astype(np.float32)
    x_steps = np.diff(thermal_points[..., 0], axis=1)
    assert x_steps.min() > 0.49
    assert x_steps.max() < 1.51
    # Each of the three markers appears exactly once, and so has two transitions.
    is_marker = corrected.warp_thermal(markers)[120] > 150
    assert np.count_nonzero(np.diff(is_marker)) == 6


def test_disparity_is_stable_in_noisy_static_scene(stairs_pairs):
    rng = np.random.default_rng(0)
    thermal, visible = stairs_pairs[0]
    edge_points = np.argwhere(parallax_benchmark.find_shared_edges(thermal, visible))[::10, ::-1]
    sloped_thermal, _ = parallax_benchmark.apply_sloped_disparity(thermal)
    pipeline = make_parallax_pipeline(visible, (24, 0))
    thermal_points = []
    for index in range(20):
        noisy_pair = [to_uint8(rng.normal(image, 3)) for image in (sloped_thermal, visible)]
        thermal_points.append(pipeline.push(*noisy_pair, index / 30).to_thermal(edge_points))
    assert np.percentile(np.abs(np.diff(thermal_points, axis=0))[..., 0], 99) < 0.15


def test_new_pedestrian_is_corrected_in_first_frame(stairs_pairs, pedestrian_scene):
    thermal, visible, _ = pedestrian_scene
    pipeline = make_parallax_pipeline(visible, (24, 0))
    pipeline.push(*stairs_pairs[0], 0)
    frame = pipeline.push(thermal, visible, 0.03)
    assert frame.to_thermal([[450, 300]])[0, 0] == pytest.approx(464, abs=2.5)


def test_parallax_model_is_loaded_and_validated_only_if_parallax_px_is_set(tmp_path):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text("registered = true\nparallax_model = 'missing'\n")
    assert Pipeline(rig_path).push(*render_demo_pair(0)).aligned
    rig_path.write_text(rig_path.read_text() + "[alignment]\nparallax_px = [6, 0]\n")
    with pytest.raises(InputError, match="missing is not a model"):
        Pipeline(rig_path)
    rig_path.write_text(rig_path.read_text().replace("missing", "live"))
    with pytest.raises(InputError, match="for fusion, not parallax"):
        Pipeline(rig_path)
    rig_path.write_text(rig_path.read_text().replace("live", "parallax"))
    pipeline = Pipeline(rig_path)
    pipeline.push(*render_demo_pair(0))
    assert pipeline.get_status()["parallax"] == "parallax on onnxruntime in fp32"
    with pytest.raises(InputError, match="for parallax, not fusion"):
        Fuser("parallax")


@pytest.mark.parametrize(("quarter_turns", "expected"), [(0, (24, 0)), (2, (-24, 0)), (None, None)])
def test_align_estimates_parallax_from_frames(stairs_pairs, tmp_path, quarter_turns, expected):
    thermal_directory = tmp_path / "ir"
    visible_directory = tmp_path / "vi"
    thermal_directory.mkdir()
    visible_directory.mkdir()
    for index, pair in enumerate(stairs_pairs[:6]):
        if expected:
            scene = parallax_benchmark.add_near_pedestrian(*pair, (100 + 80 * index, 300), 220)
            pair = [np.rot90(image, quarter_turns).copy() for image in scene[:2]]
        for directory, image in zip((thermal_directory, visible_directory), pair, strict=True):
            write_image(directory / f"{index}.png", image)
    rig_path = tmp_path / "a.toml"
    run_cli_in_process(
        "align", "--cam0", thermal_directory, "--cam1", visible_directory, "--save", rig_path
    )
    assert Rig.open(rig_path).alignment.parallax_px == expected


@given(st.floats(-30, 30), st.floats(0.3, 2.9), st.integers(17, 90), st.integers(17, 90))
def test_warp_kernel_matches_opencv_remap(degrees, scale, width, height):
    matrix = np.vstack([cv2.getRotationMatrix2D((8, 8), degrees, scale), [0, 0, 1]])
    sizes = (40, 31), (width, height)
    try:
        registration = HomographyRegistration(make_alignment(matrix, *sizes), *sizes)
    except InputError:  # The images barely overlap.
        reject()
    thermal = make_noise_image(31, 40)
    maps = registration.to_thermal_points(make_pixel_grid((width, height))).astype(np.float32)
    expected = cv2.remap(
        thermal.astype(np.float32), maps, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    assert compute_max_difference(registration.warp_thermal(thermal), expected) <= 1
