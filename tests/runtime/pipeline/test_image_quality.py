"""Quality regression tests for the built-in `live` model.

`benchmarks/image_quality.py` has the full checks.
"""

import cv2
import numpy as np
import pytest

from benchmarks.common import load_contrast_check_pairs, load_test_pairs
from duskfuse import Fuser, InputError, Pipeline, Stream
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import to_luma, to_uint8
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import compute_max_difference, render_demo_pair, run_cli, write_pairs


@pytest.fixture(scope="module")
def contrast_check_pairs(data_directory):
    return load_contrast_check_pairs()


def measure_contrast(image, target_mask, background_mask):
    """Return the RMS over channels of the difference between the two regions' means."""
    difference = image[target_mask].mean(axis=0) - image[background_mask].mean(axis=0)
    return np.sqrt(np.mean(difference**2))


def measure_chroma_noise(bgr):
    chroma = bgr[..., 2].astype(np.float32) - bgr[..., 0]
    return np.median(np.abs(chroma - cv2.blur(chroma, (5, 5))))


def test_retains_contrast_of_rider_in_headlight_glare(fuser, data_directory):
    ir, bgr = read_image_pair(
        data_directory / "glare/ir/elecbike.jpg", data_directory / "glare/vi/elecbike.jpg"
    )
    roi = np.s_[185:260, 160:210]
    is_rider = ir[roi] > np.median(ir[roi]) + 30
    is_saturated = to_luma(bgr[roi]) > 240
    target_mask = is_rider & is_saturated
    background_mask = ~is_rider & is_saturated
    assert target_mask.sum() > 100
    thermal_contrast = measure_contrast(ir[roi], target_mask, background_mask)
    fused_contrast = measure_contrast(fuser.fuse(ir, bgr)[roi], target_mask, background_mask)
    assert fused_contrast > 0.6 * thermal_contrast


@pytest.mark.parametrize(
    ("case", "min_retention"), [("glare", 0.9), ("warm", 0.7), ("walker", 0.7), ("sign", 0.6)]
)
def test_retains_contrast_of_synthetic_targets(fuser, contrast_check_pairs, case, min_retention):
    retention = quality_checks.measure_contrast_retention(fuser.fuse, contrast_check_pairs, case)
    assert retention >= min_retention


def test_preserves_daytime_appearance_and_brightens_night_scenes(fuser, data_directory):
    pairs_by_brightness = sorted(load_test_pairs("msrs"), key=lambda pair: pair[1].mean())
    day_results = [(fuser.fuse(ir, bgr), bgr) for ir, bgr in pairs_by_brightness[-16:]]
    assert np.mean([quality_checks.measure_daytime_mae(*result) for result in day_results]) <= 12
    highlight_lumas = []
    for fused, bgr in day_results:
        is_white = to_luma(bgr) > 245
        if is_white.mean() > 0.005:
            highlight_lumas.append(np.median(to_luma(fused)[is_white]))
    assert highlight_lumas and min(highlight_lumas) > 235
    for ir, bgr in pairs_by_brightness[:8]:
        fused = fuser.fuse(ir, bgr)
        assert np.median(to_luma(fused)) > np.median(to_luma(bgr)) + 10
        # The margin allows for each channel being rounded separately.
        assert measure_chroma_noise(fused) <= measure_chroma_noise(bgr) + 0.5


def test_static_regions_of_video_are_temporally_stable(data_directory):
    stream = Stream(data_directory / "m3svd/smoke/ir.mp4", data_directory / "m3svd/smoke/vi.mp4")
    images = ((frame.fused, frame.ir, frame.bgr) for frame in stream)
    assert quality_checks.measure_temporal_instability(images) <= 3


def test_local_change_does_not_affect_distant_pixels(fuser):
    ir, bgr = render_demo_pair(0, (960, 512))
    before = fuser.fuse(ir, bgr)
    ir[:, :250] = bgr[:, :250] = 255
    after = fuser.fuse(ir, bgr)
    assert not np.array_equal(after[:, :250], before[:, :250])
    assert np.array_equal(after[:, 700:], before[:, 700:])


def test_accuracy_check_references_include_pedestrian_in_saturated_glare():
    references = Bundle.open("live").load_references()
    _, ir, bgr, fused = next(reference for reference in references if "glare" in reference.name)
    is_saturated = bgr.min(axis=2) == 255
    pedestrian_mask = is_saturated & (ir > 190)
    assert pedestrian_mask.sum() > 200
    assert measure_contrast(fused, pedestrian_mask, is_saturated & (ir < 130)) > 50


def test_strength_blends_visible_and_fused_images_in_api_and_commands(fuser, tmp_path):
    ir, bgr = render_demo_pair(0)
    fused = fuser.fuse(ir, bgr)
    expected = to_uint8(0.25 * fused + 0.75 * bgr)
    blending_fuser = Fuser(strength=0)
    assert np.array_equal(blending_fuser.fuse(ir, bgr), bgr)
    blending_fuser.strength = 0.25
    # Each pixel's change is scaled before it is clipped.
    is_unclipped = (fused > 0) & (fused < 255)
    assert is_unclipped.mean() > 0.9
    assert cv2.absdiff(blending_fuser.fuse(ir, bgr), expected)[is_unclipped].max() <= 1

    ir_directory, visible_directory = write_pairs(tmp_path, 1)
    run_cli("fuse", ir_directory, visible_directory, "--out", tmp_path / "a.png", "--strength=0.25")
    camera_options = "--cam0", ir_directory, "--cam1", visible_directory
    run_cli("stream", *camera_options, "--out", f"{tmp_path}/b/", "--strength=0.25")
    site_path = tmp_path / "site.toml"
    site_path.write_text(
        "[rigs.a]\nir.source='ir'\nrgb.source='vi'\noutput = {out='c/', strength=0.25}"
    )
    run_cli("serve", site_path)
    for name in ("a.png", "b/000000.png", "c/000000.png"):
        assert cv2.absdiff(read_image(tmp_path / name), expected)[is_unclipped].max() <= 1


def test_strength_change_applies_to_fusion_and_tint_of_running_stream():
    with Stream(rig="demo", tint=True) as stream:
        frames = iter(stream)
        first_frame = next(frames)
        assert compute_max_difference(first_frame.fused, first_frame.bgr) > 100
        stream.strength = 0
        second_frame = next(frames)
        assert np.array_equal(second_frame.fused, second_frame.bgr)


@pytest.mark.parametrize("strength", [-0.1, 50, float("nan"), "half", None])
def test_rejects_invalid_strength(strength):
    with pytest.raises(InputError, match="from 0 to 1"):
        Fuser(strength=strength)


@pytest.mark.parametrize("model", ["live", "mfra"])
def test_tint_strengthens_highlight_on_person_but_not_white_sign(model):
    pair = render_demo_frame(20, True), render_demo_frame(20, False)
    untinted, tinted = (
        Pipeline(model=model, registered=True, tint=tint).push(*pair).fused
        for tint in (False, True)
    )
    person_roi = np.s_[250:262, 573:577]
    sign_roi = np.s_[150:176, 522:562]
    blue, _, red = tinted[person_roi].mean((0, 1))
    assert red > 3 * blue and blue < untinted[person_roi][..., 0].mean() - 10
    assert compute_max_difference(tinted[sign_roi], untinted[sign_roi]) <= 1


@pytest.mark.parametrize("scale", [0.5, 1, 3])
def test_tint_excludes_skylines_billboards_and_most_of_a_mast(scale):
    ir = np.full((480, 640), 90, np.uint8)
    ir[:200] = 20  # sky
    ir[150:200] = ir[120:150, 60:260] = 220  # sunlit roofs
    ir[40:90, 420:540] = 240  # billboard
    ir[10:400, 600:608] = 200  # mast
    person_rois = [np.s_[300:420, 100:136], np.s_[250:280, 300:310]]
    for roi in person_rois:
        ir[roi] = 190
    ir = cv2.resize(ir, None, fx=min(scale, 1), fy=min(scale, 1), interpolation=cv2.INTER_NEAREST)
    visible = np.full((round(480 * scale), round(640 * scale), 3), 120, np.uint8)
    image = Pipeline(registered=True, tint=True).push(ir, visible).fused
    is_tinted = np.ptp(cv2.resize(image, (640, 480)), axis=2) > 40
    assert all(is_tinted[roi].mean() > 0.8 for roi in person_rois)
    assert not is_tinted[:240, :590].any()
    assert is_tinted[10:400, 600:608].mean() < 0.5  # The foot of a mast resembles a leg.
