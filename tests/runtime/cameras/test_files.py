"""Files as cameras and their tools write them. `data/files/README.md` has the expected results."""

import gc
import struct
import weakref

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from duskfuse import InputError, Stream
from duskfuse.runtime.alignment.geometry import make_identity_alignment
from duskfuse.runtime.cameras.formats import flir
from duskfuse.runtime.cameras.formats.still_images import ImageFile
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.sources.sequences import FlirSequenceSource
from duskfuse.runtime.cameras.sources.video import VideoSource
from duskfuse.runtime.core.image_files import match_images, read_image, write_image
from tests.helpers import (
    decode_video,
    render_demo_pair,
    run_cli_in_process,
    run_expect_error,
    run_ffmpeg,
    write_video,
)

# The (row, column) of the center of the warm disc in the generated files.
DISC_CENTER = np.s_[128, 96]


@pytest.fixture
def camera_directory(data_directory):
    """The directory of files that real cameras wrote."""
    return data_directory / "files/real"


@pytest.fixture
def generated_directory(data_directory, monkeypatch):
    """The directory of generated files, which also becomes the working directory."""
    monkeypatch.chdir(data_directory / "files/made")
    return data_directory / "files/made"


def compute_celsius(image):
    return image.radiometric_calibration(image.get_pixels())


def test_flir_jpeg_decodes_to_temperatures(camera_directory):
    e40 = compute_celsius(ImageFile(camera_directory / "FLIR_E40.jpg", is_thermal=True))
    b60 = compute_celsius(ImageFile(camera_directory / "FLIR_B60.jpg", is_thermal=True))
    assert e40.shape == (120, 160)
    assert np.unravel_index(e40.argmax(), e40.shape) == (40, 68)
    assert (e40.min(), e40.max()) == pytest.approx((17.88, 24.70), abs=0.01)
    assert (b60.min(), b60.max()) == pytest.approx((-68.08, -0.23), abs=0.01)


def test_flir_jpeg_supplies_both_inputs_and_their_alignment(camera_directory, tmp_path):
    b60_path = camera_directory / "FLIR_B60.jpg"
    (frame,) = Stream(b60_path, b60_path)
    assert frame.fused.shape == (480, 480, 3)
    assert frame.thermal.celsius.max() < 0
    # The sky is blue and cold, and must be left of the tower in both images.
    roi = np.s_[110:230, 105:155]
    is_blue = frame.bgr[roi][..., 0] > 200
    is_cold = frame.ir[roi] < 90
    assert np.mean(is_blue == is_cold) > 0.9

    output_path = tmp_path / "fused.png"
    run_cli_in_process("fuse", b60_path, b60_path, "--out", output_path)
    assert np.array_equal(read_image(output_path), frame.fused)


def test_rejects_flir_jpeg_without_photo_as_visible_input(camera_directory, tmp_path):
    e40_path = camera_directory / "FLIR_E40.jpg"
    message = run_expect_error("fuse", e40_path, e40_path, "--out", tmp_path / "fused.png")
    assert "no embedded photo" in message


def test_dji_jpeg_decodes_to_raw_counts(camera_directory):
    counts = ImageFile(camera_directory / "DJI_M3T_0001_R.JPG", is_thermal=True).get_pixels()
    assert (counts.shape, counts.min(), counts.max()) == ((512, 640), 19112, 20364)


def encode_csq_frame(frame):
    """Return `frame` as FFF bytes with its counts compressed as JPEG-LS."""
    camera_record = frame.data[frame.records[flir.CAMERA_INFO_RECORD]]
    image_header = frame.data[frame.records[flir.RAW_DATA_RECORD]][:32]
    raw_record = image_header + imagecodecs.jpegls_encode(frame.decode_counts())
    entries = (
        (flir.CAMERA_INFO_RECORD, 128, len(camera_record)),
        (flir.RAW_DATA_RECORD, 128 + len(camera_record), len(raw_record)),
    )
    header = struct.pack("<4s16xIII32x", flir.MAGIC, 100, 64, 2)
    index = b"".join(struct.pack("<H10xII12x", *entry) for entry in entries)
    return header + index + camera_record + raw_record


def read_sequence_celsius(path):
    captures = FlirSequenceSource(path).iter_captures()
    return [compute_celsius(capture.lazy_image) for capture in captures]


def test_seq_csq_and_fff_decode_to_equal_temperatures(camera_directory, tmp_path):
    seq_path = camera_directory / "SampleSEQ.seq"
    data = seq_path.read_bytes()
    first_frame = flir.FlirFrame.from_buffer(data, 0, seq_path)
    second_frame = flir.FlirFrame.from_buffer(data, first_frame.end_offset, seq_path)
    (tmp_path / "a.CSQ").write_bytes(encode_csq_frame(first_frame) + encode_csq_frame(second_frame))
    (tmp_path / "a.fff").write_bytes(data[: first_frame.end_offset])

    expected = read_sequence_celsius(seq_path)
    assert np.shape(expected) == (2, 480, 640)
    assert 15 < np.min(expected) < np.max(expected) < 45
    assert np.array_equal(read_sequence_celsius(tmp_path / "a.CSQ"), expected)
    assert np.array_equal(read_sequence_celsius(tmp_path / "a.fff"), expected[:1])

    visible_path = write_video(tmp_path / "vi.mp4", [render_demo_pair(0, (640, 480))[1]] * 2)
    assert next(iter(Stream(seq_path, visible_path))).thermal.celsius.shape == (480, 640)


def test_rejects_truncated_seq(camera_directory, tmp_path):
    path = tmp_path / "a.seq"
    path.write_bytes((camera_directory / "SampleSEQ.seq").read_bytes()[:-999])
    with pytest.raises(InputError, match="truncated FLIR data"):
        list(FlirSequenceSource(path).iter_captures())


@settings(max_examples=300)
@given(
    corruptions=st.lists(
        st.tuples(st.integers(0, 4000), st.binary(min_size=1, max_size=4)), max_size=6
    ),
    is_compressed=st.booleans(),
)
@example(corruptions=[], is_compressed=False)
@example(corruptions=[], is_compressed=True)
def test_corrupt_flir_data_raises_only_input_error(data_directory, corruptions, is_compressed):
    jpeg = (data_directory / "files/real/FLIR_E40.jpg").read_bytes()
    data = jpeg[jpeg.index(flir.MAGIC) :]
    if is_compressed:
        data = encode_csq_frame(flir.FlirFrame.from_buffer(data, 0, "a.fff"))
    data = bytearray(data)
    for offset, replacement in corruptions:
        # Odd offsets are folded into the header and index, which have most of the critical fields.
        offset = offset % 200 if offset % 2 else offset
        data[offset : offset + len(replacement)] = replacement
    try:
        frame = flir.FlirFrame.from_buffer(bytes(data), 0, "a.fff")
        assert frame.radiometric_calibration(frame.decode_counts()).ndim == 2
        assert frame.timestamp_ns >= 0
    except InputError as error:
        assert corruptions, "intact data was rejected"
        assert str(error).startswith(("a.fff ", "Cannot read a.fff"))


@pytest.mark.parametrize("name", ["f32be", "f64", "f32-alpha"])
def test_float_tiff_variants_decode_to_equal_values(generated_directory, name):
    values = read_image(generated_directory / f"tiff/{name}.tiff")
    assert np.array_equal(values, read_image(generated_directory / "tiff/f32.tiff"))
    assert values.max() == pytest.approx(36.15)


def test_tiff_nodata_value_decodes_to_nan(generated_directory):
    nodata_path = generated_directory / "tiff/nodata.tiff"
    actual = read_image(nodata_path)
    expected = read_image(generated_directory / "tiff/nodata-nan.tiff")
    assert np.array_equal(actual, expected, equal_nan=True)
    assert np.isnan(actual).any()
    thermal, _ = read_image_pair(nodata_path, generated_directory / "base/vis.png")
    assert thermal[DISC_CENTER] > 200 > np.median(thermal)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw"},
        {"planarconfig": "separate"},
        {"compression": "jpeg"},
        {"tile": (16, 16)},
    ],
)
def test_color_tiff_decodes_to_bgr(tmp_path, options):
    bgr = render_demo_pair(0)[1]
    rgb = np.moveaxis(bgr[..., ::-1], 2, 0) if "planarconfig" in options else bgr[..., ::-1]
    tifffile.imwrite(tmp_path / "a.TIF", rgb, photometric="rgb", **options)
    assert cv2.absdiff(read_image(tmp_path / "a.TIF"), bgr).mean() < 2


@pytest.mark.parametrize(
    ("thermal", "visible", "frame_count"),
    [
        ("tiff/stack10.tiff", "video/vis.mp4", 10),
        ("video/ir.dav", "video/vis.mp4", 10),
        ("video/ir.mjpeg", "video/vis.mp4", 10),
        ("video/sbs.mp4#left", "video/sbs.mp4#Right", 10),
        ("video/two-tracks.mkv#2", "video/two-tracks.mkv#1", 10),
        ("dji-names/T", "dji-names/Z", 2),
        ("dji-names/card", "dji-names/card", 2),
        ("adas2/ir", "adas2/rgb", 2),
        ("palette/red-hot.png", "base/vis.png", 1),
        ("palette/inferno.png", "base/vis.png", 1),
    ],
)
def test_input_layout_streams_aligned_frames_of_the_disc(
    generated_directory, thermal, visible, frame_count
):
    frames = list(Stream(thermal, visible))
    assert len(frames) == frame_count
    assert all(frame.aligned for frame in frames)
    assert frames[0].ir[DISC_CENTER] > max(200, np.percentile(frames[0].ir, 90) + 20)
    assert cv2.absdiff(frames[0].bgr, read_image(generated_directory / "base/vis.png")).mean() < 4


@pytest.mark.usefixtures("generated_directory")
def test_reads_mfnet_thermal_image_from_alpha_channel():
    path = "mfnet/rgbt.png"
    (frame,) = Stream(path, path)
    expected = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    assert np.array_equal(np.dstack([frame.bgr, frame.ir]), expected)


@pytest.mark.usefixtures("generated_directory")
@pytest.mark.parametrize("name", ["tc001-stacked16.png", "tc001.avi"])
def test_stacked_infiray_frame_decodes_to_temperatures(name):
    frame = next(iter(Stream(f"video/{name}", "video/vis.mp4", registered=True)))
    assert frame.thermal.celsius.shape == (192, 256)
    assert frame.thermal.celsius.max() == pytest.approx(36.15, abs=0.05)


@pytest.mark.usefixtures("generated_directory")
def test_rejects_inputs_that_would_be_misinterpreted(tmp_path):
    options = "--out", tmp_path / "a.png"
    assert "align" in run_expect_error("fuse", "base/ir.png", "aspect/vis-16x9.png", *options)
    assert "multiple frames" in run_expect_error(
        "fuse", "tiff/stack10.tiff", "base/vis.png", *options
    )
    with pytest.raises(InputError, match="#left and #right"):
        Stream("video/sbs.mp4", "video/sbs.mp4")
    with pytest.raises(InputError, match="2 video track"):
        Stream("video/two-tracks.mkv#0", "video/two-tracks.mkv#2")


@pytest.mark.usefixtures("generated_directory")
@pytest.mark.parametrize(
    "topic", ["32FC1", "8UC3", "bgra8", "bayer_rggb8", "yuv422_yuy2", "unstamped"]
)
def test_bag_topic_streams_frames_with_distinct_timestamps(topic):
    stream = Stream("bag#/e_32FC1", f"bag#/e_{topic}", follow="visible")
    assert len({frame.time for frame in stream}) == 3


def test_matching_by_dji_counter_rejects_unpaired_files(tmp_path):
    for name in (
        "t/DJI_20250530121540_0001_T",
        "t/DJI_20250530121541_0002_T",
        "z/DJI_20250530121541_0001_Z",
    ):
        path = tmp_path / f"{name}.JPG"
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with pytest.raises(InputError, match="unpaired"):
        match_images(tmp_path / "t", tmp_path / "z")


def read_video_images(path):
    return [capture.lazy_image for capture in VideoSource(path).iter_captures()]


def write_test_pattern(path, size, *options, frame_count=3):
    source = "-f", "lavfi", "-i", f"testsrc2=size={size}"
    run_ffmpeg(*source, "-frames:v", frame_count, "-crf", 5, *options, path)
    return path


def test_anamorphic_video_gets_square_pixels_unless_aligned_at_stored_size(tmp_path, clips):
    path = write_test_pattern(tmp_path / "a.mp4", "480x540", "-vf", "setsar=2")
    image = read_video_images(path)[0]
    expected = decode_video(path, (480, 540))[0]
    assert image.size == image.to_i420().size == (960, 540)
    assert cv2.absdiff(cv2.resize(image.get_pixels(), (480, 540)), expected).mean() < 4
    rig = Rig(alignment=make_identity_alignment((160, 128), (480, 540)))
    assert next(iter(Stream(clips[0], path, rig))).size == (480, 540)


@pytest.mark.parametrize(("size", "matrix"), [("1280x720", "bt709"), ("720x576", "bt601")])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p"])
def test_color_matrix_of_untagged_video_depends_on_size(tmp_path, size, matrix, pixel_format):
    path = tmp_path / "a.mp4"
    filter_graph = (
        f"color=0x20c040:{size},format=rgb24,scale=out_color_matrix={matrix},"
        f"format={pixel_format},setparams=colorspace=unknown"
    )
    run_ffmpeg("-f", "lavfi", "-i", filter_graph, "-frames:v", 1, path)
    pixel = read_video_images(path)[0].get_pixels()[9, 9]
    assert pixel.tolist() == pytest.approx([64, 192, 32], abs=4)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_display_matrix_is_applied_as_in_ffmpeg(tmp_path, is_transposed, x_sign, y_sign):
    data = write_test_pattern(tmp_path / "a.mp4", "160x96").read_bytes()
    m00, m01, m10, m11 = (0, x_sign, y_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    # Overwrite the 16.16 fixed-point matrix in the track header.
    offset = data.rindex(b"tkhd") + 44
    matrix = struct.pack(">5i", m00 << 16, m01 << 16, 0, m10 << 16, m11 << 16)
    path = tmp_path / "b.mp4"
    path.write_bytes(data[:offset] + matrix + data[offset + 20 :])

    image = read_video_images(path)[-1]
    expected = decode_video(path, image.size)[-1]
    assert cv2.absdiff(image.get_pixels(), expected).mean() < 5
    assert cv2.absdiff(image.to_i420().to_bgr(), expected).mean() < 5


def measure_combing(pixels):
    return np.abs(np.diff(pixels.astype(int), axis=0)).mean()


def test_deinterlacing_removes_combing_without_dropping_frames(tmp_path):
    path = tmp_path / "a.mp4"
    moving_bar = "color=black:320x240:rate=50[a];color=white:40x240:rate=50[b];[a][b]overlay=x=n*8"
    options = "-vf", "tinterlace=interleave_top", "-flags", "+ildct+ilme", "-crf", 5
    run_ffmpeg("-f", "lavfi", "-i", moving_bar, "-frames:v", 10, *options, path)
    captures = list(VideoSource(path).iter_captures())
    assert np.diff([capture.time for capture in captures]) == pytest.approx([0.04] * 9)
    deinterlaced = captures[4].lazy_image.get_pixels()
    interlaced = decode_video(path, (320, 240))[4]
    assert measure_combing(deinterlaced) < 0.1 * measure_combing(interlaced)


def test_counts_frames_of_trimmed_and_fragmented_mp4(tmp_path):
    full_path = write_test_pattern(tmp_path / "a.mp4", "160x96", "-g", 25, frame_count=100)
    trimmed_path = tmp_path / "trimmed.mp4"
    fragmented_path = tmp_path / "fragmented.mp4"
    run_ffmpeg("-ss", 0.8, "-i", full_path, "-c", "copy", trimmed_path)
    run_ffmpeg("-i", full_path, "-c", "copy", "-movflags", "frag_keyframe", fragmented_path)
    for path, expected_count in (trimmed_path, 80), (fragmented_path, 100):
        source = VideoSource(path)
        assert source.count_frames() == len(read_video_images(path)) == expected_count
        assert source.frame_count == pytest.approx(expected_count, abs=2)


def test_image_file_pixels_are_freed_without_garbage_collection(tmp_path):
    write_image(tmp_path / "a.png", render_demo_pair(0)[0])
    gc.disable()
    try:
        pixels_reference = weakref.ref(ImageFile(tmp_path / "a.png", is_thermal=True).get_pixels())
        assert pixels_reference() is None
    finally:
        gc.enable()
