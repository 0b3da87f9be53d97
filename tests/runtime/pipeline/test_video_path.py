"""Compares the YUV path with the BGR path, and the CPU kernels with PyTorch."""

import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks.common import load_contrast_check_pairs
from benchmarks.image_quality import make_video_path_fuser
from duskfuse import Fuser, Stream
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.cameras.rig import CameraConfig, Rig
from duskfuse.runtime.core.geometry import Roi
from duskfuse.runtime.core.image_ops import resize_image
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.inference import compositing
from duskfuse.runtime.inference.backends.cpu import FusionRegion
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.service.profiling import estimate_rig_count
from duskfuse.training.inference_wrapper import load_model
from duskfuse.training.models.base import upsample
from duskfuse.training.models.live import compute_block_features, compute_luma
from tests.helpers import (
    compute_max_difference,
    decode_video,
    render_demo_pair,
    run_cli,
    run_expect_error,
    run_ffmpeg,
    write_pairs,
    write_video,
)

VISIBLE_SIZE = 1920, 1080
THERMAL_SIZE = 384, 288
ALIGNMENT = make_alignment(
    np.array([[3.4, 0.05, 301], [-0.05, 3.4, 51], [0, 0, 1]]), THERMAL_SIZE, VISIBLE_SIZE
)


@pytest.fixture(scope="module")
def contrast_check_pairs(data_directory):
    return load_contrast_check_pairs()


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    """A thermal video, and the matching visible video in BT.601, BT.709 and 4:2:2 MJPEG."""
    directory = tmp_path_factory.mktemp("video")
    pairs = [render_demo_pair(index, VISIBLE_SIZE) for index in range(60, 84)]
    thermal_from_visible = np.linalg.inv(ALIGNMENT.visible_from_thermal)
    thermal_images = [
        cv2.warpPerspective(ir, thermal_from_visible, THERMAL_SIZE) for ir, _ in pairs
    ]
    write_video(directory / "ir.mp4", thermal_images)
    bt601_path = write_video(directory / "601.mp4", [bgr for _, bgr in pairs])
    input_options = "-i", bt601_path, "-frames:v", 2
    bt709_options = "-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709"
    run_ffmpeg(*input_options, *bt709_options, "-preset", "ultrafast", directory / "709.mp4")
    run_ffmpeg(*input_options, "-c:v", "mjpeg", "-pix_fmt", "yuvj422p", directory / "jpeg.mkv")
    return directory


@pytest.mark.parametrize("style", [compositing.DEFAULT_HIGHLIGHT, compositing.TINT_HIGHLIGHT])
@pytest.mark.parametrize("downscale_factor", [1, 2, 3, 4, 5])
def test_kernels_match_pytorch_with_upsampled_maps(fuser, downscale_factor, style):
    map_size = 160, 128
    size = map_size[0] * downscale_factor, map_size[1] * downscale_factor
    thermal = render_demo_pair(72, map_size)[0]
    visible = render_demo_pair(72, size)[1]
    alpha_mask = np.linspace(0, 255, map_size[0]).astype(np.uint8)[None].repeat(map_size[1], 0)
    region = FusionRegion((0, 0), size, downscale_factor, alpha_mask, 0.9, style)

    model = load_model(Bundle.open("live")).requires_grad_(False)
    thermal_tensor, weight = (
        torch.tensor(image).float()[None, None] for image in (thermal, alpha_mask)
    )
    bgr = torch.tensor(visible).float().permute(2, 0, 1)[None]
    luma = compute_luma(bgr)
    small_luma = (F.avg_pool2d(luma.double(), downscale_factor) + 0.5).floor().float()
    cells = model.network(compute_block_features(thermal_tensor, small_luma))
    coefficients = upsample(cells, compositing.CELL_SIZE_PX).split(1, dim=1)
    maps = compositing.compute_maps(thermal_tensor, small_luma, coefficients, style)
    upsampled = [upsample(values * weight * (0.9 / 255), downscale_factor) for values in maps]
    output = compositing.apply_maps(
        compositing.FusionMaps(*upsampled), bgr, luma, model.highlight_chroma
    )
    expected = output[0].permute(1, 2, 0).round().clamp(0, 255).numpy()
    assert maps.opacity.max() > 0.7
    assert compute_max_difference(fuser.fuse_roi(thermal, visible, region), expected) <= 1


@given(st.integers(8, 70), st.integers(8, 70), st.integers(1, 5), st.integers(0, 9), st.booleans())
def test_kernels_fuse_roi_and_leave_other_pixels_unchanged(
    fuser, half_width, half_height, downscale_factor, half_margin, as_planes
):
    width, height = 2 * half_width, 2 * half_height
    margin = 2 * half_margin
    frame_size = width + 2 * margin, height + margin
    map_size = Roi.from_size((width, height)).downscale(downscale_factor).size
    thermal = render_demo_pair(72, map_size)[0]
    planes = I420Planes.allocate(frame_size)
    planes.packed[:] = cv2.cvtColor(render_demo_pair(72, frame_size)[1], cv2.COLOR_BGR2YUV_I420)
    bgr = planes.to_bgr()
    visible = planes if as_planes else bgr.copy()
    region = FusionRegion((margin, margin), (width, height), downscale_factor)
    fused = fuser.fuse_roi(thermal, visible, region)
    fused = fused.to_bgr() if as_planes else fused
    roi = np.s_[margin:, margin : margin + width]
    expected_roi = fuser.fuse_roi(thermal, bgr[roi].copy(), region._replace(origin=(0, 0)))
    assert cv2.absdiff(fused[roi], expected_roi).mean() < (2 if as_planes else 0.001)
    fused[roi] = bgr[roi]
    assert np.array_equal(fused, bgr)


@pytest.mark.parametrize("downscale_factor", [1, 2, 3])
def test_thread_count_does_not_change_the_output(downscale_factor):
    thermal = render_demo_pair(72, (1920 // downscale_factor, 1080 // downscale_factor))[0]
    planes = I420Planes.from_bgr(render_demo_pair(72, VISIBLE_SIZE)[1])
    region = FusionRegion((0, 0), VISIBLE_SIZE, downscale_factor)
    outputs = [
        Fuser(backend="onnxruntime", threads=count).fuse_roi(thermal, planes.copy(), region).packed
        for count in (1, 7)
    ]
    assert np.array_equal(*outputs)


@given(
    st.tuples(*[st.integers(-50, 400)] * 2),
    st.tuples(*[st.integers(1, 400)] * 2),
    st.integers(16, 300),
)
def test_cropped_roi_stays_within_parent_and_keeps_its_scale(top_left, extent, width):
    parent = Roi(10, 20, 300, 200, (width, 100))
    origin, cropped = parent.crop_around(Roi.from_corners(top_left, np.add(top_left, extent)), 16)
    assert min(origin) >= 0 and not np.mod(origin, 2).any() and min(cropped.size) >= 16
    assert (np.add(origin, cropped.size) <= parent.size).all()
    expected_point = parent.visible_from_roi @ (*np.add(origin, (3, 4)), 1)
    assert cropped.visible_from_roi @ (3, 4, 1) == pytest.approx(expected_point)


@pytest.mark.parametrize(
    ("filename", "camera_options", "stream_options"),
    [
        ("601.mp4", {}, {}),
        ("709.mp4", {}, {"stamp": True, "strength": 0.6}),
        ("jpeg.mkv", {}, {"size": (1280, 720)}),
        ("709.mp4", {"rotate": 180, "masks": [(900, 300, 200, 100)]}, {}),
    ],
)
def test_yuv_output_matches_bgr_output(video_directory, filename, camera_options, stream_options):
    rig = Rig(alignment=ALIGNMENT, rgb=CameraConfig(**camera_options))
    sources = video_directory / "ir.mp4", video_directory / filename

    def read_first_frame(is_yuv_output):
        with Stream(*sources, rig, **stream_options) as stream:
            if is_yuv_output:
                stream.pipeline.enable_yuv_output()
            return next(iter(stream))

    bgr_frame = read_first_frame(is_yuv_output=False)
    yuv_frame = read_first_frame(is_yuv_output=True)
    assert yuv_frame.lazy_image.has_planes and not bgr_frame.lazy_image.has_planes
    error = cv2.absdiff(cv2.blur(bgr_frame.fused, (4, 4)), cv2.blur(yuv_frame.fused, (4, 4)))
    assert error.mean() < 1 and np.percentile(error, 99.9) <= 8
    assert cv2.absdiff(yuv_frame.fused, resize_image(yuv_frame.bgr, yuv_frame.size)).max() > 60


def test_encoded_video_matches_bgr_output(video_directory, tmp_path):
    ir_path = video_directory / "ir.mp4"
    visible_path = video_directory / "709.mp4"
    rig_path = tmp_path / "rig.toml"
    output_path = tmp_path / "a.mp4"
    alignment_lines = [f"{key} = {value}" for key, value in ALIGNMENT.to_toml_table().items()]
    rig_path.write_text("\n".join(["[alignment]", *alignment_lines]))
    camera_options = "--cam0", ir_path, "--cam1", visible_path
    run_cli("stream", *camera_options, "--rig", rig_path, "--out", output_path)
    with Stream(ir_path, visible_path, rig_path) as stream:
        expected = next(iter(stream)).fused
    assert cv2.absdiff(decode_video(output_path, VISIBLE_SIZE)[0], expected).mean() < 1.5


@pytest.mark.parametrize(
    ("case", "min_retention"), [("glare", 0.8), ("warm", 0.5), ("walker", 0.5), ("sign", 0.5)]
)
def test_retains_contrast_of_synthetic_targets_at_1080p(contrast_check_pairs, case, min_retention):
    fuse_pair = make_video_path_fuser()
    retention = quality_checks.measure_contrast_retention(fuse_pair, contrast_check_pairs, case)
    assert retention >= min_retention


def test_bench_reports_cpu_time_per_stage(video_directory, tmp_path):
    camera_options = "--cam0", video_directory / "ir.mp4", "--cam1", video_directory / "601.mp4"
    report = json.loads(run_cli("bench", *camera_options, "--registered", "--json").stdout)
    cpu_ms = report["cpu_ms"]
    assert report["size"] == "1920x1080"
    assert cpu_ms["Warping and fusing"] > 10 * cpu_ms["Parallax"]
    assert report["rigs_encoded"] == estimate_rig_count(sum(cpu_ms.values()), report["gil_ms"], 30)
    assert "such rigs" in run_cli("bench", "--rig", "demo", "--seconds", 0.2).stdout
    ir_directory, visible_directory = write_pairs(tmp_path, 3)
    error = run_expect_error("bench", "--cam0", ir_directory, "--cam1", visible_directory)
    assert "longer input" in error
