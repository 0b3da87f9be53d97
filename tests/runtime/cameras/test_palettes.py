"""Detection and inversion of false-color palettes."""

from typing import get_args

import cv2
import numpy as np
import pytest

from duskfuse import InputError, Pipeline, Stream
from duskfuse.runtime.cameras.preprocessing import preprocess_still_image, read_image_pair
from duskfuse.runtime.cameras.preprocessing.palettes import GRAY_PALETTE_NAMES, get_palettes
from duskfuse.runtime.cameras.rig import PaletteName, Rig, ThermalCameraConfig
from duskfuse.runtime.core.image_files import match_images, read_image
from duskfuse.runtime.core.image_ops import resize_image, to_bgr, to_luma
from tests.helpers import read_until, render_demo_pair, run_ffmpeg, write_video
from tests.servers import make_scene_renderer

PALETTE_VARIANTS = [
    (name, index) for name, variants in get_palettes().items() for index in range(len(variants))
]
TEXT_ROW_COUNT = 24


def apply_palette(gray, name="ironbow", variant_index=1):
    """Colorize `gray`, and draw a camera's text overlay in the top `TEXT_ROW_COUNT` rows."""
    bgr = get_palettes()[name][variant_index][gray]
    return cv2.putText(bgr, "2027-01-04 23.5 C", (5, 18), 0, 0.6, (255, 255, 255), 2)


def add_jpeg_artifacts(bgr, quality=60):
    return cv2.imdecode(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


def preprocess_thermal(bgr):
    return preprocess_still_image(bgr, is_thermal=True, name="the image")


def compute_mean_error(actual, expected):
    return cv2.absdiff(actual, expected)[TEXT_ROW_COUNT:].mean()


@pytest.fixture(scope="module")
def roadscene_pairs(data_directory):
    directory = data_directory / "roadscene/train"
    path_pairs = match_images(directory / "ir", directory / "vi")[::30]
    assert path_pairs
    return [read_image_pair(*paths) for paths in path_pairs]


def test_rig_schema_lists_every_palette():
    assert set(get_args(PaletteName)) == {"auto", *GRAY_PALETTE_NAMES, *get_palettes()}


@pytest.mark.parametrize(("name", "variant_index"), PALETTE_VARIANTS)
def test_inverts_palette_despite_jpeg_artifacts_and_text(roadscene_pairs, name, variant_index):
    for gray, _ in roadscene_pairs:
        bgr = apply_palette(gray, name, variant_index)
        assert compute_mean_error(preprocess_thermal(bgr), gray) < 2
        assert compute_mean_error(preprocess_thermal(add_jpeg_artifacts(bgr)), gray) < 6


def test_detects_ironblack_from_one_small_hot_object(roadscene_pairs):
    for background, _ in roadscene_pairs:
        hot_object = cv2.circle(np.zeros_like(background), (200, 150), 14, 255, -1)
        gray = cv2.max(background // 3, cv2.GaussianBlur(hot_object, (0, 0), 5))
        bgr = add_jpeg_artifacts(apply_palette(gray, "ironblack", 0))
        assert compute_mean_error(preprocess_thermal(bgr), gray) < 6


@pytest.mark.parametrize(
    "overlay_colors",
    [
        [(255, 0, 255), (0, 165, 255)],
        [(128, 0, 128), (0, 255, 255)],
        [(255, 0, 0), (0, 0, 255), (0, 165, 255)],
    ],
)
def test_colored_overlay_on_gray_image_is_not_detected_as_palette(roadscene_pairs, overlay_colors):
    for gray, _ in roadscene_pairs:
        bgr = to_bgr(gray)
        for index, color in enumerate(overlay_colors):
            cv2.rectangle(bgr, (40 + 30 * index, 40 + 9 * index), (200 + 9 * index, 180), color, 2)
        actual = preprocess_thermal(add_jpeg_artifacts(bgr))
        assert np.median(cv2.absdiff(actual, gray)) < 4


@pytest.mark.parametrize("dataset", ["roadscene", "msrs", "m3fd"])
def test_photo_is_not_detected_as_palette(data_directory, dataset):
    paths = sorted((data_directory / dataset / "train/vi").iterdir())[::4]
    assert paths
    for path in paths:
        photo = read_image(path)
        try:
            actual = preprocess_thermal(photo)
        except InputError as error:
            assert "swap the two" in str(error)
        else:
            # A nearly gray photo is accepted as a gray image.
            assert np.median(cv2.absdiff(actual, to_luma(photo))) < 3, path


@pytest.mark.parametrize("red_fraction", [0.0005, 0.4])
def test_red_hot_pixels_map_to_highest_levels(red_fraction):
    bgr = to_bgr(render_demo_pair(0, (320, 256))[0] // 2 + 30)
    square_size = round((red_fraction * 320 * 256) ** 0.5)
    bgr[20 : 20 + square_size, 30 : 30 + square_size] = 0, 0, 255
    gray = preprocess_thermal(add_jpeg_artifacts(bgr, 90))
    assert gray[20 + square_size // 2, 30 + square_size // 2] > 220 > gray[230:].max()


def test_configured_palette_applies_when_detection_fails():
    gray, visible = render_demo_pair(0)
    white = np.full_like(visible, 255)
    desaturated = cv2.addWeighted(get_palettes()["jet"][0][gray], 0.7, white, 0.3, 0)
    with pytest.raises(InputError, match="`palette`"):
        Pipeline(registered=True).push(desaturated, visible)
    rig = Rig(ir=ThermalCameraConfig(palette="JET"))
    frame = Pipeline(rig, registered=True).push(desaturated, visible)
    assert np.corrcoef(frame.ir.ravel(), gray.ravel())[0, 1] > 0.9


def test_tracks_palette_changes_within_video(roadscene_pairs, tmp_path):
    gray, visible = (resize_image(image, (320, 256)) for image in roadscene_pairs[0])
    images = (
        [apply_palette(gray)] * 5 + [to_bgr(gray)] * 5 + [apply_palette(gray, "rainbow", 0)] * 5
    )
    thermal_path = tmp_path / "ir.mp4"
    run_ffmpeg("-i", write_video(tmp_path / "source.mp4", images), "-crf", 26, thermal_path)
    frames = list(Stream(thermal_path, write_video(tmp_path / "vi.mp4", [visible] * 15)))
    assert len(frames) == 15
    assert max(compute_mean_error(frame.ir, gray) for frame in frames) < 8


# Ironbow's luma is close to its gray level, so only rainbow shows that the inverse LUT is applied.
@pytest.mark.parametrize("name", ["ironbow", "rainbow"])
def test_inverts_palette_from_live_camera(cameras, name):
    render_scene = make_scene_renderer(True)
    published_images = []

    def render_false_color():
        gray = to_luma(render_scene())
        published_images.append(gray)
        return apply_palette(gray, name)

    cameras[0].render_image = render_false_color
    with Stream(cameras[0].url, cameras[1].url, registered=True) as stream:
        frame = read_until(stream, lambda frame: frame.aligned and frame.index > 30)
    # The latency depends on the machine's load, so `frame` may be any published image.
    assert min(compute_mean_error(frame.ir, gray) for gray in published_images.copy()) < 6
