"""Recorded sources: video files, image directories and the demo scene."""

import shutil
from itertools import islice

import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import Base as ExifTag

from duskfuse import InputError, Stream
from duskfuse.runtime.cameras.sources.video import VideoSource
from duskfuse.runtime.core.image_files import match_images, read_image, write_image
from duskfuse.runtime.core.image_ops import get_size_wh, resize_image
from tests.helpers import (
    compute_max_difference,
    make_noise_image,
    render_demo_pair,
    run_ffmpeg,
    write_pairs,
    write_video,
)

COLOR_PATCHES = np.array(
    [[(30, 200, 40), (200, 50, 30)], [(20, 30, 210), (128, 128, 128)]], np.uint8
)
COLOR_CHART = COLOR_PATCHES.repeat(32, axis=0).repeat(48, axis=1)


def read_first_image(video_path):
    return next(VideoSource(video_path).iter_captures()).lazy_image


def write_rotated_video(directory, frame_count, rotation):
    """Write a video of `COLOR_CHART` whose metadata specifies `rotation` in degrees."""
    unrotated_path = write_video(directory / "unrotated.mp4", [COLOR_CHART] * frame_count)
    path = directory / "rotated.mp4"
    run_ffmpeg("-i", unrotated_path, "-c", "copy", "-metadata:s:v", f"rotate={rotation}", path)
    return path


def write_named_images(directory, stems):
    """Write one PNG for each of `stems`, with an intensity of 10 times its index."""
    directory.mkdir(parents=True)
    for index, stem in enumerate(stems):
        write_image(directory / f"{stem}.png", np.full((32, 32), 10 * index, np.uint8))
    return directory


@pytest.mark.parametrize("color_matrix", ["bt709", "smpte170m"])
@pytest.mark.parametrize("color_range", ["tv", "pc"])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p10le"])
def test_decodes_video_with_its_color_matrix_and_range(
    tmp_path, color_matrix, color_range, pixel_format
):
    image_path = tmp_path / "chart.png"
    video_path = tmp_path / "chart.mkv"
    write_image(image_path, COLOR_CHART)
    scale_filter = (
        f"scale=out_color_matrix={color_matrix}:out_range={color_range}:flags=accurate_rnd"
    )
    tags = "-colorspace", color_matrix, "-color_range", color_range, "-pix_fmt", pixel_format
    run_ffmpeg("-i", image_path, "-vf", scale_filter, *tags, "-qp", 0, video_path)
    patch_centers = read_first_image(video_path).get_pixels()[16::32, 24::48]
    assert compute_max_difference(patch_centers, COLOR_PATCHES) <= 2


def test_applies_video_rotation_like_ffmpeg(tmp_path):
    video_path = write_rotated_video(tmp_path, frame_count=2, rotation=90)
    run_ffmpeg("-i", video_path, "-frames:v", 1, tmp_path / "expected.png")
    expected = read_image(tmp_path / "expected.png")
    assert expected.shape == (96, 64, 3)
    assert compute_max_difference(read_first_image(video_path).get_pixels(), expected) <= 4


@pytest.mark.parametrize("rotation", [0, 90])
def test_video_thumbnail_and_size_do_not_convert_full_frame(tmp_path, rotation):
    image = read_first_image(write_rotated_video(tmp_path, frame_count=1, rotation=rotation))
    thumbnail = image.make_thumbnail()
    size = image.size
    assert image._pixels is None
    assert size == get_size_wh(image.get_pixels())
    assert np.abs(resize_image(thumbnail, size).astype(int) - image.get_pixels()).mean() < 3


@pytest.mark.parametrize("start_ns", [1403636579763555584, 5 * 10**8 + 1])
def test_pairs_images_by_nanosecond_timestamps_in_file_names(tmp_path, start_ns):
    timestamps_ns = [start_ns + 50_000_001 * index for index in range(14)]
    visible_directory = tmp_path / "cam1"
    write_named_images(visible_directory / "data", timestamps_ns)
    (visible_directory / "data.csv").write_text("#timestamp [ns],filename")
    thermal_timestamps_ns = [timestamp + 7000 for timestamp in timestamps_ns[6::2]]
    thermal_directory = write_named_images(tmp_path / "ir", thermal_timestamps_ns)
    frames = list(Stream(thermal_directory, visible_directory, follow="visible"))
    assert [frame.stamp_ns for frame in frames] == timestamps_ns
    assert frames[0].fps == pytest.approx(20)
    assert [frame.aligned for frame in frames] == [False] * 4 + [True] * 10
    assert (frames[10].thermal.stamp_ns, frames[10].ir.max()) == (timestamps_ns[10] + 7000, 20)

    late_timestamps_ns = [timestamp + 10**10 for timestamp in timestamps_ns]
    late_directory = write_named_images(tmp_path / "late", late_timestamps_ns)
    with pytest.raises(InputError, match="same clock"):
        Stream(late_directory, visible_directory)


@pytest.mark.parametrize(
    "stems", [["0000000000", "0000000001"], [1403636579763555, 1403636579796888]]
)
def test_does_not_parse_counters_or_microseconds_as_nanoseconds(tmp_path, stems):
    frames = Stream(
        write_named_images(tmp_path / "ir", stems), write_named_images(tmp_path / "vi", stems)
    )
    assert [frame.stamp_ns for frame in frames] == [0, 33333333]


def test_ignores_audio_start_offset_and_non_ascii_name_and_metadata(clips, tmp_path):
    remuxed_path = tmp_path / "caméra 1: nuit.MKV"
    input_options = "-i", clips[1], "-f", "lavfi", "-i", "sine=duration=3"
    codec_options = "-c:a", "flac", "-c:v", "copy"
    # The surrogates become Latin-1 bytes, which are invalid UTF-8.
    muxer_options = "-metadata", "title=\udce9t\udce9", "-output_ts_offset", 7, "-f", "matroska"
    run_ffmpeg(*input_options, *codec_options, *muxer_options, remuxed_path)
    expected = [frame.bgr for frame in Stream(*clips)]
    actual = [frame.bgr for frame in Stream(clips[0], remuxed_path)]
    assert len(actual) == 40
    assert np.array_equal(actual, expected)


def test_pairs_variable_frame_rate_video_by_time(tmp_path):
    images = [np.full((32, 32), 6 * index, np.uint8) for index in range(40)]
    thermal_indices = [index for index in range(40) if index < 10 or index % 2]
    thermal_path = write_video(
        tmp_path / "ir.mkv",
        [images[index] for index in thermal_indices],
        times=[index / 30 for index in thermal_indices],
    )
    frames = list(Stream(thermal_path, write_video(tmp_path / "vi.mkv", images)))
    assert len(frames) == 40
    assert all(abs(frame.ir.mean() - frame.bgr.mean()) < 9 for frame in frames)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
def test_rejects_truncated_video(tmp_path, name, options):
    images = [make_noise_image(64, 64, seed=seed) for seed in range(60)]
    path = write_video(tmp_path / name, images, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    # The pattern includes a space, because the message quotes `tmp_path`, and so this test's name.
    with pytest.raises(InputError, match=" truncated"):
        list(Stream(path, shutil.copy(path, tmp_path / f"other-{name}")))


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        pytest.param("a.mp4", None, "does not exist", id="missing"),
        pytest.param("a.mp4", b"", "is empty", id="empty"),
        pytest.param("a.mp4", b"hello" * 999, "not a video", id="invalid-video"),
        pytest.param("a.txt", b"hello\n" * 999, "not a video", id="text"),
        pytest.param(
            "a.ffconcat", b"ffconcat version 1.0\nfile other.mp4\n", "not a video", id="playlist"
        ),
        pytest.param("a.png", b"hello", "as an image", id="invalid-image"),
    ],
)
def test_error_names_invalid_file_and_cause(tmp_path, clips, name, content, expected_message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{expected_message}"):
        list(Stream(tmp_path / name, clips[1]))


def test_reads_directories_with_mixed_image_modes_and_unrelated_files(tmp_path):
    thermal, visible = write_pairs(tmp_path / "clé usb", 11)
    (thermal / "9.png").rename(thermal / "9.PNG")
    PIL.Image.open(thermal / "3.png").convert("RGB").save(thermal / "3.png")
    PIL.Image.open(thermal / "4.png").convert("P").save(thermal / "4.png")
    PIL.Image.open(visible / "5.png").convert("RGBA").save(visible / "5.png")
    exif = PIL.Image.Exif()
    exif[ExifTag.Orientation] = 6  # Rotate 90 degrees clockwise for display.
    PIL.Image.open(visible / "6.png").rotate(90, expand=True).save(visible / "6.png", exif=exif)
    for name in ("Thumbs.db", "._1.png", ".DS_Store", "notes.txt"):
        (visible / name).write_text("not an image")
    frames = list(Stream(thermal, visible))
    assert len(frames) == 11
    for index, frame in enumerate(frames):
        expected_thermal, expected_visible = render_demo_pair(index)
        assert np.array_equal(frame.ir, expected_thermal)
        assert np.array_equal(frame.bgr, expected_visible)


def test_rejects_ambiguous_and_unmatched_file_names(tmp_path):
    thermal, visible = write_pairs(tmp_path, 3)
    shutil.copy(thermal / "1.png", thermal / "1.jpg")
    with pytest.raises(InputError, match="same name"):
        match_images(thermal, visible)
    (thermal / "1.jpg").rename(thermal / "7.png")
    with pytest.raises(InputError, match=r" unpaired.*7\.png"):
        Stream(thermal, visible)


def test_rejects_incomplete_or_oversized_image(tmp_path):
    path = tmp_path / "a.jpg"
    write_image(path, make_noise_image(64, 64, 3))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="is truncated"):
        read_image(path)
    write_image(path, make_noise_image(16, 9000))
    with pytest.raises(InputError, match="9000x16"):
        read_image(path)


def test_letterboxes_later_frames_to_first_visible_size(tmp_path):
    thermal, visible = write_pairs(tmp_path, 2)
    write_image(visible / "1.png", np.full((200, 100, 3), 200, np.uint8))
    first, second = (frame.fused for frame in Stream(thermal, visible, registered=True))
    assert first.shape == second.shape == (128, 160, 3)
    assert second[:, :40].max() == 0
    assert second[:, 60:100].min() > 0


def test_fused_demo_contains_details_that_only_one_camera_captures():
    frame = next(islice(Stream("ir", "rgb", rig="demo"), 20, None))
    pedestrian_roi = np.s_[250:262, 573:577]
    background_roi = np.s_[250:262, 596:604]
    sign_roi = np.s_[150:176, 522:562]
    assert abs(frame.bgr[pedestrian_roi].mean() - frame.bgr[background_roi].mean()) < 5
    assert frame.fused[pedestrian_roi].mean() - frame.fused[background_roi].mean() > 80
    assert frame.ir[sign_roi].std() < 5
    assert frame.fused[sign_roi].std() > 50


def test_pairs_file_names_with_camera_prefix_by_number(tmp_path):
    thermal, visible = write_pairs(tmp_path, 3)
    for path in list(thermal.iterdir()):
        path.rename(path.with_stem(f"IR_00{path.stem}"))
    stem_pairs = [
        (thermal_path.stem, visible_path.stem)
        for thermal_path, visible_path in match_images(thermal, visible)
    ]
    assert stem_pairs == [(f"IR_00{index}", str(index)) for index in range(3)]
