"""Alignment from edges, chessboards and point pairs, and the warp that applies it."""

import time

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import rigs
from benchmarks.alignment import evaluate_alignment
from duskfuse import InputError, Stream
from duskfuse.runtime.alignment.estimate.chessboard import align_from_chessboard
from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges
from duskfuse.runtime.alignment.estimate.point_pairs import align_from_points, read_point_pairs
from duskfuse.runtime.alignment.geometry import (
    make_alignment,
    make_identity_alignment,
    map_visible_to_thermal,
)
from duskfuse.runtime.alignment.lenses import distort_points, undistort_points
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.rig import Lens, Rig
from duskfuse.runtime.core.geometry import make_scale_matrix, transform_points
from duskfuse.runtime.core.image_files import read_image, write_image
from duskfuse.runtime.core.image_ops import resize_image, to_luma, to_uint8
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from tests.helpers import (
    read_until,
    render_demo_pair,
    run_cli,
    run_cli_in_process,
    run_expect_error,
    wait_until,
    write_pairs,
    write_video,
)
from tests.servers import RtspPublisher

VGA = 640, 480
QVGA = 320, 240
IDENTITY_ALIGNMENT = make_identity_alignment(QVGA, VGA)
VISIBLE_GRID = np.dstack(np.meshgrid(np.arange(0, 640, 40), np.arange(0, 480, 40))).astype(float)
# These points form a 3x3 grid, and the indices select its corners in clockwise order.
VISIBLE_POINTS = VISIBLE_GRID[1::4, 1::6].reshape(-1, 2)
CORNER_INDICES = [0, 2, 8, 6]
ESTIMATION_ERROR = "Cannot estimate the alignment"


def make_thermal_from_visible(degrees, scale, x_fraction, y_fraction):
    """Return a similarity transform from VGA to QVGA, translated by fractions of the frame size."""
    matrix = np.vstack([cv2.getRotationMatrix2D((160, 120), degrees, scale), [0, 0, 1]])
    matrix[:2, 2] += x_fraction * 320, y_fraction * 240
    return matrix @ make_scale_matrix(QVGA, VGA)


def misalign_thermal(thermal, thermal_from_visible):
    """Warp a registered `thermal` image to the QVGA view that `thermal_from_visible` defines."""
    matrix = thermal_from_visible @ make_scale_matrix(VGA, QVGA)
    return cv2.warpPerspective(resize_image(thermal, QVGA), matrix, QVGA)


def compute_error_px(alignment, thermal_from_visible):
    """Return the mean error of `alignment` against the ground truth, in visible pixels."""
    projected = transform_points(
        alignment.visible_from_thermal @ thermal_from_visible, VISIBLE_GRID
    )
    return np.linalg.norm(projected - VISIBLE_GRID, axis=2).mean()


@pytest.fixture(scope="module")
def stairs_pairs(data_directory):
    """The registered (thermal, BGR) frames of a real 30 fps clip."""
    directory = data_directory / "m3svd/stairs"
    pairs = PairSampler(directory / "ir.mp4", directory / "vi.mp4").iter_unaligned_pairs()
    return [(thermal.image, visible.image) for thermal, visible in pairs]


@pytest.mark.parametrize(
    ("transform", "delay_frames"), [((3, 1.25, 0.08, -0.08), 0), ((-3, 0.75, -0.08, 0.05), 4)]
)
def test_align_recovers_transform_and_delay_of_real_clip(
    stairs_pairs, tmp_path, transform, delay_frames
):
    ground_truth = make_thermal_from_visible(*transform)
    frame_count = len(stairs_pairs) - delay_frames
    thermal_path = write_video(
        tmp_path / "ir.mp4",
        [misalign_thermal(thermal, ground_truth) for thermal, _ in stairs_pairs[:frame_count]],
    )
    visible_path = write_video(
        tmp_path / "vi.mp4", [visible for _, visible in stairs_pairs[delay_frames:]]
    )
    rig_text = "# On the pole\n[rgb]\nname = 'Gate' # north\n"
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(rig_text)
    result = run_cli("align", "--cam0", thermal_path, "--cam1", visible_path, "--save", rig_path)
    assert "held-out" in result.stdout
    rig = Rig.open(rig_path)
    assert compute_error_px(rig.alignment, ground_truth) < 1.5
    # The clip's thermal camera leads by 25 ms. The tolerance is half a frame period.
    assert rig.thermal.delay_ms == pytest.approx(delay_frames * 1000 / 30 - 25, abs=16)
    assert rig_text in rig_path.read_text()
    assert (tmp_path / "rig-overlay.png").exists()


def test_align_rejects_unrelated_clips_and_writes_nothing(data_directory, tmp_path):
    thermal_path = data_directory / "m3svd/stairs/ir.mp4"
    visible_path = data_directory / "m3svd/scooters/vi.mp4"
    sources = "--cam0", thermal_path, "--cam1", visible_path
    error = run_expect_error("align", *sources, "--frames", 100, "--save", tmp_path / "a.toml")
    assert ESTIMATION_ERROR in error
    assert not list(tmp_path.iterdir())


def test_live_stream_shows_thermal_inset_until_automatically_aligned(
    stairs_pairs, rtsp_server, add_cleanup, caplog
):
    caplog.set_level("INFO")
    ground_truth = make_thermal_from_visible(2, 1.1, 0.05, 0)

    def get_current_pair():
        return stairs_pairs[int(time.monotonic() * 30) % len(stairs_pairs)]

    def render_thermal():
        return misalign_thermal(get_current_pair()[0], ground_truth)

    thermal_camera = add_cleanup(RtspPublisher(rtsp_server, "ir", render_thermal, 15))
    visible_camera = add_cleanup(
        RtspPublisher(rtsp_server, "rgb", lambda: get_current_pair()[1], 15)
    )
    frames = add_cleanup(iter(Stream(thermal_camera.url, visible_camera.url)))
    first_frame = read_until(frames, lambda frame: frame.thermal and frame.visible)
    assert not first_frame.aligned
    assert np.array_equal(first_frame.fused[40:280], first_frame.bgr[40:280])
    inset = to_luma(first_frame.fused[-187:-5, -251:-5])
    expected_inset = resize_image(first_frame.ir, (256, 192))[5:-5, 5:-5]
    assert np.corrcoef(inset.ravel(), expected_inset.ravel())[0, 1] > 0.8

    aligned_frame = read_until(frames, lambda frame: frame.aligned, 90)
    assert compute_error_px(aligned_frame.registration.alignment, ground_truth) < 3
    # The `align` thread logs the hint after it has published the alignment.
    wait_until(lambda: "--save" in caplog.text)


def test_output_is_visible_image_outside_thermal_view(tmp_path):
    sources = write_pairs(tmp_path, 1, (320, 256))
    half_scale = np.array([[0.5, 0, 80], [0, 0.5, 64], [0, 0, 1]])
    rig = Rig(alignment=make_alignment(half_scale, (320, 256), (320, 256)))
    (frame,) = Stream(*sources, rig)
    difference = np.abs(frame.fused.astype(int) - frame.bgr).max(axis=2)
    assert difference[:, :79].max() == difference[193:].max() == 0
    assert difference[70:185, 90:230].max() > 50
    # The border is feathered, so it has no step.
    assert np.abs(np.diff(difference[180, 70:100])).max() <= difference[180, 100] / 4 + 1
    (cropped_frame,) = Stream(*sources, rig, crop=True)
    assert cropped_frame.fused.shape == (128, 160, 3)


def test_alignment_scales_to_other_resolution_but_rejects_other_aspect_ratio(tmp_path):
    rig = Rig(alignment=make_alignment(np.array([[1, 0, 40], [0, 1, 0], [0, 0, 1.0]]), VGA, VGA))
    (frame,) = Stream(*write_pairs(tmp_path / "a", 1, (160, 120)), rig)
    assert np.array_equal(frame.ir[:, 10:], frame.thermal.image[:, :-10])
    with pytest.raises(InputError, match="aspect ratio"):
        list(Stream(*write_pairs(tmp_path / "b", 1, (160, 90)), rig))


@given(st.floats(-10, 10), st.floats(0.6, 1.5), st.floats(-0.1, 0.1), st.floats(-0.15, 0.1))
def test_warp_moves_blob_centroid_to_projected_point(degrees, scale, shift_fraction, k1):
    ground_truth = make_thermal_from_visible(degrees, scale, shift_fraction, -shift_fraction)
    lens = Lens(focal_px=400, k1=k1)
    alignment = make_alignment(np.linalg.inv(ground_truth), QVGA, VGA, ir_lens=lens)
    center = 190, 100
    blob = cv2.circle(np.zeros((240, 320), np.uint8), center, 3, 255, -1)
    thermal = cv2.GaussianBlur(blob, (0, 0), 1)
    moments = cv2.moments(HomographyRegistration(alignment, QVGA, VGA).warp_thermal(thermal))
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    undistorted_center = undistort_points(np.array(center, float), lens, QVGA)
    expected = transform_points(alignment.visible_from_thermal, undistorted_center)
    assert centroid == pytest.approx(expected, abs=0.3)


def test_chessboard_recovers_homography_and_lens_distortion():
    rng = np.random.default_rng(0)
    ground_truth = make_thermal_from_visible(2, 1.05, 0.02, 0)
    lens = Lens(focal_px=300, k1=-0.2)
    squares = np.kron(np.indices((6, 8)).sum(0) % 2, np.ones((40, 40)))
    board = (30 + 200 * np.pad(squares, 40, constant_values=1)).astype(np.uint8)
    board_corners = np.array([[0, 0], [400, 0], [400, 320], [0, 320]], np.float32)
    thermal_pixels = np.dstack(np.meshgrid(np.arange(320), np.arange(240))).astype(float)
    undistorted_pixels = undistort_points(thermal_pixels, lens, QVGA)
    maps = transform_points(np.linalg.inv(ground_truth), undistorted_pixels).astype(np.float32)
    frames = []
    for x in (30, 130, 230, 330):
        for y in (25, 130, 235):
            corners = board_corners * 0.68 + (x, y) + rng.uniform(-18, 18, (4, 2))
            pose = cv2.getPerspectiveTransform(board_corners, corners.astype(np.float32))
            visible = cv2.warpPerspective(board, pose, VGA, borderValue=230)
            blurred = cv2.GaussianBlur(visible, (0, 0), 1)
            frames.append((255 - cv2.remap(blurred, maps, None, cv2.INTER_LINEAR), visible))
    alignment = align_from_chessboard(frames, (7, 5), QVGA, VGA)
    inner_points = VISIBLE_GRID[2:-1, 2:-1]
    expected = distort_points(transform_points(ground_truth, inner_points), lens, QVGA)
    assert np.abs(map_visible_to_thermal(alignment, inner_points) - expected).max() < 0.7
    assert alignment.error_px < 1


def test_chessboard_rejects_frames_without_board():
    frames = [tuple(map(to_luma, render_demo_pair(0)))] * 3
    with pytest.raises(InputError, match="detected the chessboard in 0 frames"):
        align_from_chessboard(frames, (7, 5), QVGA, VGA)


@pytest.fixture
def points_ground_truth():
    return make_thermal_from_visible(2, 0.9, 0.02, 0)


@pytest.fixture
def point_pairs(points_ground_truth):
    thermal_points = transform_points(points_ground_truth, VISIBLE_POINTS)
    return np.hstack([thermal_points, VISIBLE_POINTS]).round(2)


def test_read_point_pairs_accepts_spreadsheet_dialects_and_reports_bad_line(tmp_path, point_pairs):
    path = tmp_path / "a.csv"
    plain_text = "\n".join(",".join(map(str, row)) for row in point_pairs)
    # This dialect has a BOM, a title, reordered columns, semicolons, decimal commas and CRLF.
    rows = [";".join(map(str, np.roll(row, 2))).replace(".", ",") for row in point_pairs]
    spreadsheet_text = "\r\n".join(["\ufeffMy points", "RGB X;rgb_y;ir_x;ir_y", *rows, ";;;", ""])
    for text in (plain_text, spreadsheet_text):
        path.write_text(text, "utf-8", newline="")
        assert np.array_equal(read_point_pairs(path), point_pairs)
    path.write_text(plain_text + "\n#REF!,1,2,3")
    with pytest.raises(InputError, match="Line 10"):
        read_point_pairs(path)


def test_align_from_points_recovers_transform(point_pairs, points_ground_truth):
    alignment = align_from_points(point_pairs, QVGA, VGA, IDENTITY_ALIGNMENT)
    assert compute_error_px(alignment, points_ground_truth) < 0.05


def test_align_from_points_rejects_invalid_points(point_pairs):
    def reorder_visible_corners(indices):
        return np.hstack([point_pairs[CORNER_INDICES, :2], VISIBLE_POINTS[indices]])

    triangle = point_pairs[[0, 2, 7]]
    for invalid_pairs, message in [
        (point_pairs[:3], "at least 4 distinct points.*got 3"),
        (np.roll(point_pairs, 2, axis=1), "outside"),
        (np.hstack([point_pairs[:, :2], np.roll(VISIBLE_POINTS, 1, axis=0)]), "reprojection error"),
        (np.vstack([triangle, triangle + 1]), "at least 4 distinct points.*got 3"),
        (reorder_visible_corners(np.roll(CORNER_INDICES, 1)), "rotates the thermal"),
        (reorder_visible_corners(np.roll(CORNER_INDICES, 2)), "by 17.°|by 180°"),
        (reorder_visible_corners(CORNER_INDICES[::-1]), "mirror"),
    ]:
        with pytest.raises(InputError, match=message):
            align_from_points(invalid_pairs, QVGA, VGA, IDENTITY_ALIGNMENT)


def test_align_from_edges_recovers_perspective(stairs_pairs):
    perspective = np.array([[1, 0, 0], [0, 1, 0], [6e-5, -4e-5, 1]])
    ground_truth = make_thermal_from_visible(1, 1, 0, 0) @ perspective
    frames = [
        (misalign_thermal(thermal, ground_truth), to_luma(visible))
        for thermal, visible in stairs_pairs[::8]
    ]
    assert compute_error_px(align_from_edges(frames, IDENTITY_ALIGNMENT), ground_truth) < 2


@pytest.mark.parametrize("layout", [0, 2])
def test_align_from_edges_does_not_match_text_overlays_in_dark_scene(stairs_pairs, layout):
    rng = np.random.default_rng(0)
    ground_truth = make_thermal_from_visible(2, 1.2, 0.05, 0)
    frames = []
    for seconds, (thermal, _) in enumerate(stairs_pairs[::30]):
        pair = misalign_thermal(thermal, ground_truth), to_uint8(rng.normal(12, 2, (480, 640)))
        for image in pair:
            rigs.draw_text_overlay(image, seconds, layout)
        frames.append(pair)
    with pytest.raises(InputError, match=ESTIMATION_ERROR):
        align_from_edges(frames, IDENTITY_ALIGNMENT)


def test_align_from_edges_does_not_match_compression_blocks_in_fog():
    rng = np.random.default_rng(0)
    fog_images = [
        cv2.resize(rng.normal(150, 8, (9, 12)), VGA, interpolation=cv2.INTER_CUBIC)
        for _ in range(2)
    ]
    clips = []
    for fog in fog_images:
        clips.append(rigs.compress_frames([to_uint8(rng.normal(fog, 2)) for _ in range(6)], 42))
    with pytest.raises(InputError, match=ESTIMATION_ERROR):
        align_from_edges(list(zip(*clips, strict=True)), make_identity_alignment(VGA, VGA))


def test_synthetic_rigs_are_aligned_accurately_or_rejected(data_directory):
    # These seeds generate fog with compression blocks or text overlays.
    difficult_seeds = 2016, 2057, 2136
    results = [
        evaluate_alignment(rigs.generate_rig(seed, "train"))
        for seed in (*range(5000, 5012), *difficult_seeds)
    ]
    assert max(result["error_px"] or 0 for result in results) <= 3
    assert (
        np.mean([result["error_px"] is not None for result in results if result["is_lit"]]) >= 0.8
    )


def test_aligns_and_fuses_still_images_with_narrow_thermal_view(
    data_directory, stairs_pairs, tmp_path
):
    thermal, visible = stairs_pairs[0]
    background = read_image(min((data_directory / "m3fd/train/vi").iterdir()))
    wide_visible = resize_image(background, (1920, 1080))
    wide_visible[300:780, 700:1340] = visible
    thermal_path = tmp_path / "ir.png"
    visible_path = tmp_path / "vi.png"
    output_path = tmp_path / "fused.png"
    rig_path = tmp_path / "rig.toml"
    write_image(thermal_path, resize_image(thermal, (256, 192)))
    write_image(visible_path, wide_visible)
    sources = "--cam0", thermal_path, "--cam1", visible_path
    fuse_command = "fuse", thermal_path, visible_path, "--out", output_path
    assert "aspect ratio" in run_expect_error(*fuse_command)
    assert "aspect ratio" in run_expect_error("stream", *sources, "--out", "null")
    run_cli("stream", *sources, "--out", "null", "--registered")

    run_cli_in_process("align", *sources, "--save", rig_path)
    visible_corners = np.array([[700.0, 300], [1339, 779]])
    thermal_corners = map_visible_to_thermal(Rig.open(rig_path).alignment, visible_corners)
    assert thermal_corners == pytest.approx(np.array([[0, 0], [255, 191]]), abs=2)
    run_cli_in_process(*fuse_command, "--rig", rig_path)
    is_changed = (read_image(output_path) != wide_visible).any(axis=2)
    assert is_changed[400:700, 800:1200].mean() > 0.5
    assert not is_changed[:, :680].any()


def test_align_rejects_points_that_image_edges_contradict(stairs_pairs, tmp_path):
    thermal_path = tmp_path / "ir.png"
    visible_path = tmp_path / "vi.png"
    points_path = tmp_path / "a.csv"
    thermal, visible = stairs_pairs[0]
    write_image(thermal_path, thermal)
    write_image(visible_path, visible)
    command = "align", "--cam0", thermal_path, "--cam1", visible_path, "--points", points_path
    np.savetxt(points_path, np.hstack([VISIBLE_POINTS, VISIBLE_POINTS]), delimiter=",")
    assert "edges confirm the alignment" in run_cli_in_process(*command).stdout
    np.savetxt(points_path, np.hstack([VISIBLE_POINTS, VISIBLE_POINTS + 40]), delimiter=",")
    assert "edges contradict the alignment from the points" in run_expect_error(*command)
