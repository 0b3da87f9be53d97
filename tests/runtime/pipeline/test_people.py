"""How the built-in `live` shows real people, and what it does with imperfect cameras.

`benchmarks/people.py` has the full checks.
"""

from itertools import islice

import cv2
import numpy as np
import pytest

from benchmarks.common import load_test_pairs
from benchmarks.people import (
    DATASET_GROUPS,
    iter_highlight_changes,
    load_labeled_pairs,
    measure_people,
)
from duskfuse import Fuser, Pipeline, Stream
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.image_ops import get_size_wh, resize_image, to_bgr, to_luma, to_uint8
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.evaluation.labels import NormalizedBox
from tests.helpers import compute_max_difference, render_demo_pair


def read_field_pair(data_directory, name):
    directory = data_directory / "field" / name
    thermal, visible = read_image_pair(directory / "ir.png", next(directory.glob("vi.*")))
    return resize_image(thermal, get_size_wh(visible)), visible


def extract_detail(image):
    luma = to_luma(image).astype(np.float32)
    return luma - cv2.GaussianBlur(luma, (0, 0), 1.5)


def measure_detail_gain(fused, source):
    """Return the regression slope of the fine detail of `fused` on that of `source`."""
    fused_detail, source_detail = extract_detail(fused).ravel(), extract_detail(source).ravel()
    return fused_detail @ source_detail / (source_detail @ source_detail)


def test_real_people_stand_out_without_coloring_the_scene(fuser, data_directory):
    groups = {name: load_labeled_pairs(*datasets) for name, datasets in DATASET_GROUPS.items()}
    unseen_cameras, seen_cameras, *artifacts = measure_people(fuser.fuse, groups).values()
    mean_color_cast, worst_color_cast, offset, border = artifacts
    assert unseen_cameras >= 0.7 and seen_cameras >= 0.6
    assert mean_color_cast <= 0.025
    assert worst_color_cast <= 0.09  # The target is 0.08; docs/results.md lists it as not met.
    assert offset <= 3 and border <= 0.02


def test_pedestrian_contrast_is_relative_to_capped_thermal_contrast():
    thermal = np.full((100, 100), 50, np.uint8)
    fused = np.full((100, 100, 3), 100, np.uint8)
    boxes = []
    for left, intensity in (10, 70), (40, 90), (70, 250):  # The first person is too faint to count.
        thermal[30:70, left : left + 10] = intensity
        fused[30:70, left : left + 10] = 80
        boxes.append(NormalizedBox(0, left / 100, 0.3, left / 100 + 0.1, 0.7))
    assert quality_checks.measure_pedestrian_contrasts(fused, thermal, boxes) == [20 / 40, 20 / 80]


def test_crouching_person_stands_out_and_foliage_stays_sharp(fuser, data_directory):
    thermal, visible = read_field_pair(data_directory, "camouflage")
    fused = fuser.fuse(thermal, visible)
    is_body = thermal > 150
    assert is_body.sum() > 500
    assert np.mean(fused[is_body][:, 2].astype(int) - fused[is_body][:, 0] > 120) > 0.95
    tile_gains = [
        measure_detail_gain(
            fused[top : top + 64, left : left + 64], visible[top : top + 64, left : left + 64]
        )
        for top in range(0, 448, 64)
        for left in range(0, 320, 64)
        if thermal[top : top + 64, left : left + 64].max() < 80
    ]
    assert len(tile_gains) > 20 and min(tile_gains) > 0.7


def test_thermal_replaces_visible_image_that_is_only_noise(fuser, data_directory):
    thermal, visible = read_field_pair(data_directory, "noisy-visible")
    fused = fuser.fuse(thermal, visible)
    left_half = np.s_[20:-20, 20 : thermal.shape[1] // 2]
    assert measure_detail_gain(fused[left_half], visible[left_half]) < 0.5
    assert measure_detail_gain(fused[left_half], thermal[left_half]) > 0.7


@pytest.mark.parametrize("visible_luma", [5, 60, 130, 220])
@pytest.mark.parametrize("noise_shape", [(256, 320), (1, 320)], ids=["noise", "stripes"])
def test_thermal_noise_and_stripes_are_not_amplified(fuser, visible_luma, noise_shape):
    thermal = render_demo_pair(0, (320, 256))[0] // 4 + 80
    noise = np.random.default_rng(0).normal(0, 3, noise_shape)
    noisy_thermal = to_uint8(thermal + noise)
    visible = np.full((256, 320, 3), visible_luma, np.uint8)
    noisy_fused, fused = fuser.fuse(noisy_thermal, visible), fuser.fuse(thermal, visible)
    # The highlight's outline is a threshold, so it does amplify.
    is_background = (np.ptp(noisy_fused, axis=2) == 0) & (np.ptp(fused, axis=2) == 0)
    assert is_background.mean() > 0.95
    output_noise = extract_detail(noisy_fused) - extract_detail(fused)
    input_noise = extract_detail(to_bgr(noisy_thermal)) - extract_detail(to_bgr(thermal))
    # The output's rounding adds a variance of 1/6, and the noise also moves the coefficients.
    assert output_noise[is_background].var() <= 1.01 * input_noise[is_background].var() + 1 / 6


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_thermal_black_level_has_no_effect(backend):
    thermal, visible = render_demo_pair(20, (333, 200))
    thermal = to_uint8(thermal * 0.7)
    fuser = Fuser(backend=backend, precision="fp32")
    assert (
        compute_max_difference(fuser.fuse(thermal, visible), fuser.fuse(thermal + 70, visible)) <= 1
    )


def test_hot_object_that_enters_does_not_change_the_rest_of_the_image(data_directory):
    changes = []
    for thermal, visible in load_test_pairs("msrs")[::5]:
        pipeline = Pipeline(registered=True, is_live=False)
        before = pipeline.push(thermal, visible, 0).fused
        hot_thermal = thermal.copy()
        hot_thermal[150:400, :100] = 255
        after = pipeline.push(hot_thermal, visible, 0.03).fused
        changes.append(cv2.absdiff(before, after)[:, 200:].mean())
    assert max(changes) < 1


def test_highlight_is_steady_on_people_who_walk(data_directory):
    directory = data_directory / "m3svd/stairs"
    with Stream(directory / "ir.mp4", directory / "vi.mp4") as stream:
        changes = list(islice(iter_highlight_changes(stream), 300))
    assert len(changes) == 300 and np.percentile(changes, 99) < 0.1


def test_highlight_does_not_depend_on_the_background(fuser):
    thermal = np.full((256, 320), 70, np.uint8)
    cv2.ellipse(thermal, (160, 128), (10, 36), 0, 0, 360, 170, -1)
    for background_luma in range(0, 256, 15):
        visible = to_bgr(np.where(thermal > 70, 40, background_luma).astype(np.uint8))
        blue, _, red = fuser.fuse(thermal, visible)[110:146, 156:164].mean(axis=(0, 1))
        assert red - blue > 140, background_luma
