"""Thermal preprocessing: gain control, dead pixels, telemetry, orientation and masks."""

import numpy as np
import PIL.Image
import pytest

from duskfuse import Stream
from duskfuse.runtime.cameras.formats.infiray import extract_counts
from duskfuse.runtime.cameras.preprocessing import Preprocessor, preprocess_still_image
from duskfuse.runtime.cameras.rig import ThermalCameraConfig
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.image_files import read_image, write_image
from duskfuse.runtime.core.lazy_image import LazyImage
from tests.helpers import (
    compute_max_difference,
    make_noise_image,
    make_raw_frame,
    render_demo_pair,
    run_cli_in_process,
    run_ffmpeg,
)


def preprocess_frames(frames, **camera_options):
    """Preprocess `frames` as one 30 fps thermal stream, and return the `CameraFrame`s."""
    preprocessor = Preprocessor(ThermalCameraConfig(**camera_options), "the camera")
    return [
        preprocessor(CapturedFrame(LazyImage.from_array(frame), index / 30))
        for index, frame in enumerate(frames)
    ]


def preprocess_to_array(frames, **camera_options):
    """Return the images of `preprocess_frames` as one NxHxW float array."""
    return np.array([frame.image for frame in preprocess_frames(frames, **camera_options)], float)


def test_gain_control_uses_output_range_and_ignores_stuck_pixels_in_real_video(data_directory):
    paths = sorted((data_directory / "thermal16/drive").glob("*.png"))
    assert paths
    frames = [read_image(path) for path in paths]
    expected = preprocess_to_array(frames)
    assert all(np.ptp(np.percentile(image, (1, 99))) >= 150 for image in expected)
    for frame in frames:
        frame[104, 97] = 0
        frame[204, 97] = 65535  # A saturated pixel might be a fire, so it is not corrected.
    errors = np.abs(preprocess_to_array(frames) - expected)
    assert errors.mean((1, 2)).max() < 1
    assert errors[:, 104, 97].max() < 25


def test_gain_control_stretches_low_contrast_scene(data_directory):
    raw = read_image(data_directory / "thermal16/low-contrast.tiff")
    image = preprocess_still_image(raw, is_thermal=True, name="the image")
    assert np.ptp(np.percentile(image, (1, 99))) > 100
    assert np.corrcoef(image.ravel(), raw.ravel())[0, 1] > 0.8


def test_gain_control_does_not_flicker_on_static_scene():
    mean_levels = preprocess_to_array(map(make_raw_frame, range(30))).mean((1, 2))
    assert np.abs(np.diff(mean_levels)).max() < 0.2


def test_gain_control_limits_noise_in_uniform_scene():
    images = preprocess_to_array(make_raw_frame(seed, has_scene=False) for seed in range(3))
    assert images.std() < 4
    assert abs(images.mean() - 122) < 10
    assert preprocess_to_array([np.full((32, 32), 9000, np.uint16)]).std() == 0


def test_background_level_is_stable_when_hot_object_appears():
    frames = [make_raw_frame(seed) for seed in range(200)]
    for frame in frames[20:]:
        frame[80:110, 10:42] += 9000
    images = preprocess_to_array(frames)
    background_levels = images[:, :, 50:].mean((1, 2))
    assert np.abs(np.diff(background_levels)).max() < 1
    assert np.ptp(background_levels) < 15
    assert images[20:, 82:108, 12:40].min() > 230


def test_gain_control_adapts_immediately_to_global_offset():
    before, after = preprocess_to_array([make_raw_frame(), make_raw_frame() + 3000])
    assert np.abs(before - after).mean() < 1


def test_corrects_stuck_and_listed_pixels_but_keeps_small_target():
    frames = [make_raw_frame(seed) for seed in range(30)]
    stuck_pixel = 10, 10
    target_pixel = 10, 30
    listed_pixel = 10, 50
    for frame in frames:
        frame[stuck_pixel] = 9001
        frame[target_pixel] += 2000
        frame[listed_pixel] += 2000
    last_image = preprocess_to_array(frames, dead_pixels=[(50, 10), (999, 999)])[-1]
    assert last_image[stuck_pixel] < 60
    assert last_image[listed_pixel] < 60
    assert last_image[target_pixel] > 220


@pytest.mark.parametrize("size", [(640, 512), (320, 256), (160, 120)])
@pytest.mark.parametrize("position", ["top", "bottom"])
def test_strips_telemetry_rows(size, position):
    expected = make_raw_frame(size=size)
    telemetry = make_noise_image(2, size[0]).astype(np.uint16) << 8
    frame = np.vstack([telemetry, expected] if position == "top" else [expected, telemetry])
    for setting in ("auto", position):
        assert np.array_equal(preprocess_frames([frame], telemetry=setting)[0].raw, expected)


def test_telemetry_and_dead_pixels_options_apply_to_8_bit_frames():
    expected = render_demo_pair(0)[0]
    frame = np.vstack([make_noise_image(2, 160), expected])
    frame[12, 30] = 255
    (actual,) = preprocess_to_array([frame], telemetry="top", dead_pixels=[(30, 10)])
    assert compute_max_difference(actual, expected) <= 3
    assert frame[12, 30] == 255, "the input was modified"


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_thumbnail_is_independent_of_masked_pixels(rotate):
    def make_thumbnail(seed, masks):
        upright = render_demo_pair(0, (640, 400))[0]
        upright[31:60, 401:601] = make_noise_image(29, 200, seed=seed)
        preprocessor = Preprocessor(ThermalCameraConfig(rotate=rotate, masks=masks), "the camera")
        capture = CapturedFrame(LazyImage.from_array(np.rot90(upright, rotate // 90).copy()), 0)
        return preprocessor.preprocess_thumbnail(capture).image

    masks = [(401, 31, 200, 29)]
    assert np.array_equal(make_thumbnail(1, masks), make_thumbnail(2, masks))
    assert not np.array_equal(make_thumbnail(1, []), make_thumbnail(2, []))


@pytest.mark.parametrize(("revision", "closed_code"), [(8, 0b01), (9, 0b10), (14, 0b10)])
def test_drops_lepton_frame_only_while_shutter_is_closed(revision, closed_code):
    for status_code in range(4):
        frame = np.vstack([make_raw_frame(), np.zeros((2, 160), np.uint16)])
        frame[120, :4] = revision, 0, 0, status_code << 4
        (output,) = preprocess_frames([frame])
        assert (output is None) == (status_code == closed_code)


@pytest.mark.parametrize("fire_size_px", [1, 2])
@pytest.mark.parametrize("saturation_count", [2**14 - 1, 2**16 - 1, 12000])
def test_saturated_fire_is_not_corrected_as_dead_pixel(fire_size_px, saturation_count):
    frames = [make_raw_frame(seed) for seed in range(30)]
    fire_roi = np.s_[20 : 20 + fire_size_px, 40 : 40 + fire_size_px]
    for frame in frames:
        frame[fire_roi] = saturation_count
        frame[100, 80] = 0
    images = preprocess_to_array(frames)
    assert min(image[fire_roi].min() for image in images) > 240
    assert np.abs(images[:, 100, 80] - images[:, 100, 81]).max() < 20


def test_infiray_buffer_decodes_to_temperatures():
    counts = np.full((192, 256), round(310.15 * 64), "<u2")
    buffer = np.concatenate([make_noise_image(192 * 512), counts.view(np.uint8).ravel()])
    for shape in ((384, 256, 2), (1, -1)):  # OpenCV 4.11 returns the buffer as a single row.
        image = LazyImage.from_array(extract_counts(buffer.reshape(shape)))
        capture = CapturedFrame(image, 0, kelvin_per_count=1 / 64)
        frame = Preprocessor(ThermalCameraConfig(), "the camera")(capture)
        assert frame.celsius == pytest.approx(37, abs=0.02)


def test_applies_polarity_rotation_flip_and_masks():
    expected = render_demo_pair(0)[0]

    def preprocess_image(image, **camera_options):
        return preprocess_to_array([image], **camera_options)[0]

    assert np.array_equal(preprocess_image(255 - expected, polarity="Black-Hot"), expected)
    assert np.array_equal(preprocess_image(np.rot90(expected), rotate=90), expected)
    assert np.array_equal(preprocess_image(expected[::-1], flip="vertical"), expected)
    assert np.array_equal(preprocess_image(expected[::-1], rotate=180, flip="horizontal"), expected)
    with_overlay = expected.copy()
    with_overlay[4:14, 5:60] = make_noise_image(10, 55)
    masked = preprocess_image(with_overlay, masks=[(5, 4, 55, 10)])
    assert compute_max_difference(masked, expected) <= 6


def test_high_bit_depth_formats_decode_to_equal_images(tmp_path):
    raw = make_raw_frame()
    visible_path = tmp_path / "vi.png"
    write_image(visible_path, render_demo_pair(0, (160, 120))[1])
    write_image(tmp_path / "ir.png", raw)
    write_image(tmp_path / "rgb.png", np.dstack([raw] * 3))
    PIL.Image.fromarray(raw.astype(">u2")).save(tmp_path / "ir.TIF")
    run_ffmpeg("-i", tmp_path / "ir.png", "-c:v", "ffv1", tmp_path / "ir.mkv")
    frames = [
        next(iter(Stream(tmp_path / name, visible_path)))
        for name in ("ir.png", "ir.TIF", "ir.mkv", "rgb.png")
    ]
    assert all(np.array_equal(frame.thermal.raw, raw) for frame in frames)

    celsius = (raw / 100 - 60).astype(np.float32)
    celsius[5, 5] = np.nan
    float_path = tmp_path / "float.tiff"
    output_path = tmp_path / "fused.png"
    PIL.Image.fromarray(celsius).save(float_path)
    run_cli_in_process("fuse", float_path, visible_path, "--out", output_path)
    assert np.abs(read_image(output_path) - frames[0].fused.astype(int)).mean() < 3


def test_listed_cluster_of_dead_pixels_is_filled_from_its_surroundings():
    image = np.full((40, 40), 50, np.uint8)
    image[10:15, 10:15] = 255
    camera = ThermalCameraConfig(dead_pixels=(np.argwhere(image == 255)).tolist())
    frame = Preprocessor(camera, "the camera")(CapturedFrame(LazyImage.from_array(image), 0))
    assert (frame.image == 50).all()
