"""The end-to-end graph on the fake TensorRT, compared with the CPU path."""

from itertools import islice

import cv2
import numpy as np
import onnx
import pytest
import torch

from duskfuse import Fuser, GainControl, Pipeline, Stream
from duskfuse.export.lint import find_lint_errors
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.alignment.warp import HomographyRegistration
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.preprocessing.gain import LutImage
from duskfuse.runtime.cameras.rig import CameraConfig, Rig, ThermalCameraConfig
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import limit_size
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.fusion.graph.end_to_end import EndToEndGraph
from duskfuse.runtime.fusion.graph.executor import get_graph_spec
from duskfuse.runtime.fusion.graph.graph_inputs import GraphInputBuilder
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.backends.tensorrt_build import load_tensorrt_api
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.model import ShapeRange
from duskfuse.runtime.inference.runner import REAL_FRAME_CHECK_COUNT
from duskfuse.training.backend import TorchBackend
from duskfuse.training.models.swin import WindowAttention
from tests.helpers import (
    compute_max_difference,
    render_demo_pair,
    run_ffmpeg,
    write_video,
)
from tests.nvidia.frames import (
    FALLBACK_LOG_TEXT,
    THERMAL_SIZE,
    VISIBLE_SIZE,
    assert_images_close,
    get_output_pixels,
    get_transfer_bytes,
    make_fp32_pipelines,
    make_rig,
    render_rig_pair,
    to_fake_device_array,
    to_sensor_layout,
)

VIDEO_FRAME_COUNT = 8


@pytest.fixture(scope="module")
def video_paths(tmp_path_factory):
    """The paths of a thermal video and a BT.709 visible video of the rig."""
    directory = tmp_path_factory.mktemp("video")
    pairs = map(render_rig_pair, range(VIDEO_FRAME_COUNT))
    thermal_images, visible_images = zip(*pairs, strict=True)
    thermal_path = write_video(directory / "ir.mp4", thermal_images)
    bt601_path = write_video(directory / "601.mp4", visible_images)
    bt709_path = directory / "709.mp4"
    bt709_options = "-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709"
    run_ffmpeg("-i", bt601_path, *bt709_options, "-preset", "ultrafast", bt709_path)
    return thermal_path, bt709_path


@pytest.fixture
def open_stream(video_paths, add_cleanup):
    """A function that returns an iterator over the FP32 output frames for `video_paths`."""

    def iter_frames(backend, is_yuv_output=True, **options):
        stream = Stream(*video_paths, make_rig(), backend=backend, precision="fp32", **options)
        add_cleanup(stream)
        if is_yuv_output:
            stream.pipeline.enable_yuv_output()
        return iter(stream)

    return iter_frames


def is_last_build_end_to_end(fake_trt):
    """Return whether the last engine has the input `rows`, which a bundle's own graph lacks."""
    return "rows" in fake_trt.fault_injection.builds[-1].shapes


@pytest.mark.parametrize(
    ("rig_options", "pipeline_options", "is_raw"),
    [
        pytest.param({}, {}, False, id="default"),
        pytest.param(
            {"ir": ThermalCameraConfig(polarity="black-hot", dead_pixels=[(9, 9)])},
            {"strength": 0.6},
            True,
            id="black_hot_strength",
        ),
        pytest.param({"parallax_px": (16, 0)}, {"tint": True}, True, id="parallax_tint"),
        pytest.param(
            {"rgb": CameraConfig(masks=[(300, 300, 90, 50)])},
            {"crop": True, "stamp": True},
            False,
            id="mask_crop_stamp",
        ),
        pytest.param({}, {"size": (500, 333), "model": "mfra"}, False, id="letterbox_mfra"),
    ],
)
def test_output_matches_cpu(jetpack_trt, rig_options, pipeline_options, is_raw):
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "tensorrt", make_rig(**rig_options), **pipeline_options
    )
    for index in range(2):
        pair = render_rig_pair(index, is_raw)
        actual = gpu_pipeline.push(*pair, time=index / 30)
        expected = cpu_pipeline.push(*pair, time=index / 30)
        assert_images_close(get_output_pixels(actual), get_output_pixels(expected))
    assert is_last_build_end_to_end(jetpack_trt)


@pytest.mark.parametrize("seed", range(6))
def test_real_pairs_match_cpu_for_any_orientation_and_size(jetpack_trt, data_directory, seed):
    rng = np.random.default_rng(seed)
    directory = data_directory / "msrs/train"
    thermal, visible = read_image_pair(*match_images(directory / "ir", directory / "vi")[40 * seed])
    camera = CameraConfig(rotate=90 * (seed % 4), flip=["none", "vertical"][seed // 3])
    perturbation = rng.normal(0, [[0.02, 0.02, 20], [0.02, 0.02, 20], [1e-5, 1e-5, 0]])
    alignment = make_alignment(np.diag([1.6, 1.6, 1]) + perturbation, (320, 240), (640, 480))
    options = {"size": tuple(rng.integers(150, 800, 2).tolist()), "crop": seed == 2}
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "tensorrt", Rig(alignment=alignment, rgb=camera), **options
    )
    pair = cv2.resize(thermal, (320, 240)), to_sensor_layout(visible, camera)
    actual = gpu_pipeline.push(*map(to_fake_device_array, pair))
    assert_images_close(actual.fused, cpu_pipeline.push(*pair).fused)
    assert is_last_build_end_to_end(jetpack_trt)


@pytest.mark.parametrize("size", [None, (100, 56)], ids=["upscaled", "downscaled"])
def test_registered_cameras_of_different_sizes_match_cpu(jetpack_trt, size):
    thermal, visible = render_demo_pair(3, (896, 504))
    pair = cv2.resize(thermal, (352, 198)), visible
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "tensorrt", registered=True, tint=True, size=size
    )
    assert_images_close(gpu_pipeline.push(*pair).fused, cpu_pipeline.push(*pair).fused)
    assert is_last_build_end_to_end(jetpack_trt)
    assert_images_close(gpu_pipeline.fuser.fuse(*pair), cpu_pipeline.fuser.fuse(*pair))


@pytest.mark.parametrize(
    ("is_yuv_output", "options"),
    [
        pytest.param(True, {}, id="yuv"),
        pytest.param(False, {}, id="bgr"),
        pytest.param(True, {"tint": True}, id="yuv_tint"),
        pytest.param(True, {"size": (640, 360), "stamp": True}, id="yuv_resize_stamp"),
    ],
)
def test_video_output_matches_cpu(jetpack_trt, open_stream, is_yuv_output, options):
    actual = next(open_stream("tensorrt", is_yuv_output, **options))
    expected = next(open_stream("onnxruntime", is_yuv_output, **options))
    assert actual.lazy_image.has_planes == is_yuv_output
    assert_images_close(get_output_pixels(actual), get_output_pixels(expected))
    assert is_last_build_end_to_end(jetpack_trt)


def test_video_frame_needs_one_graph_launch_and_no_host_conversion(
    jetpack_trt, fake_driver, open_stream
):
    frames = open_stream("tensorrt")
    # Skip the frames that the accuracy check also processes on the CPU.
    list(islice(frames, REAL_FRAME_CHECK_COUNT))
    launch_count = fake_driver.get_variable("graph_launch_count")
    initial_launch_count = launch_count.value
    initial_transfer_bytes = get_transfer_bytes(fake_driver)
    remaining_frames = list(frames)
    assert len(remaining_frames) == VIDEO_FRAME_COUNT - REAL_FRAME_CHECK_COUNT
    assert launch_count.value - initial_launch_count == len(remaining_frames)
    assert get_transfer_bytes(fake_driver) == initial_transfer_bytes
    for frame in remaining_frames:
        assert frame.visible.lazy_image._pixels is None
        assert frame.visible.lazy_image._planes is None


def test_new_alignment_reuses_engine(jetpack_trt):
    pair = render_rig_pair(0)
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines("tensorrt", make_rig())
    for shift_px in 0, 37:
        gpu_pipeline.alignment = cpu_pipeline.alignment = make_rig(shift_px=shift_px).alignment
        assert_images_close(gpu_pipeline.push(*pair).fused, cpu_pipeline.push(*pair).fused)
    Pipeline(make_rig(shift_px=-60), backend="tensorrt", precision="fp32").push(*pair)
    assert len(jetpack_trt.fault_injection.builds) == 1


def test_inaccurate_end_to_end_graph_falls_back_to_bundle_graph(jetpack_trt, caplog):
    def distort_end_to_end_output(output):
        return output // 2 if is_last_build_end_to_end(jetpack_trt) else output

    jetpack_trt.fault_injection.distort_output = distort_end_to_end_output
    pair = render_rig_pair(0)
    gpu_pipeline = Pipeline(make_rig(), backend="tensorrt", size=(320, 180))
    cpu_pipeline = Pipeline(make_rig(), backend="onnxruntime", size=(320, 180))
    assert cv2.PSNR(gpu_pipeline.push(*pair).fused, cpu_pipeline.push(*pair).fused) > 50
    assert f"on the CPU, which is {FALLBACK_LOG_TEXT}" in caplog.text
    assert "tensorrt" in gpu_pipeline.get_status()["engine"]


@pytest.mark.parametrize(
    ("model", "precision", "input_format", "output_format", "output_size"),
    [
        ("live", "fp32", "nv12", "nv12", VISIBLE_SIZE),
        ("live", "fp16", "nv12", "nv12", VISIBLE_SIZE),
        ("live", "fp16", "nv12", "nv12", (500, 500)),
        ("live", "int8", "nv12", "nv12", VISIBLE_SIZE),
        ("live", "fp16", "bgr", "bgr", (900, 900)),
        ("live", "fp16", "nv12", "bgr", VISIBLE_SIZE),
        ("mfra", "fp16", "nv12", "nv12", VISIBLE_SIZE),
        ("densexmer", "fp16", "bgr", "nv12", VISIBLE_SIZE),
    ],
)
def test_real_tensorrt_rtx_builds_end_to_end_graph(
    model, precision, input_format, output_format, output_size
):
    raw_counts, bgr = render_rig_pair(0, is_raw=True)
    thermal = LutImage(LazyImage.from_array(raw_counts), GainControl().compute_lut(raw_counts, 0))
    visible = LazyImage.from_array(I420Planes.from_bgr(bgr) if input_format == "nv12" else bgr)
    registration = HomographyRegistration(make_rig().alignment, THERMAL_SIZE, VISIBLE_SIZE)
    crop = registration.full_roi._replace(size=limit_size(VISIBLE_SIZE, output_size))
    roi_origin, roi = crop.crop_around(registration.bounds, 16)
    params = FusionParams(thermal, visible, registration, crop, roi, roi_origin, output_size)
    bundle = Bundle.open(model)
    spec = get_graph_spec(bundle, params, as_planes=output_format == "nv12")
    end_to_end = EndToEndGraph(bundle, spec, GraphInputBuilder()(spec, params), output_size)
    graph = end_to_end.get_graph(precision)
    assert not list(find_lint_errors(onnx.load_from_string(graph)))
    profile = end_to_end.get_optimization_profile(ShapeRange(VISIBLE_SIZE, VISIBLE_SIZE))
    rtx_api = load_tensorrt_api("tensorrt_rtx")
    assert len(rtx_api.build_engine(graph, precision, profile, gpu_identity=None)) > 50_000


def test_torch_backend_compiles_only_validated_size(monkeypatch, fuser):
    compiled_shapes = set()

    def compile_with_recording(function, **_):
        def run_compiled(inputs):
            compiled_shapes.add(inputs["ir"].shape)
            return function(inputs)

        return run_compiled

    monkeypatch.setattr(TorchBackend, "is_on_gpu", classmethod(lambda _: True))
    monkeypatch.setattr(torch, "compile", compile_with_recording)
    torch_fuser = Fuser(backend="torch", precision="fp32")
    for size in (300, 200), (200, 100), (300, 200):
        pair = render_demo_pair(0, size)
        assert compute_max_difference(torch_fuser.fuse(*pair), fuser.fuse(*pair)) <= 1
    assert compiled_shapes == {(1, 200, 300, 1)}


def test_window_attention_splits_batch_at_cuda_limit(monkeypatch):
    attention = WindowAttention(2, 1, 2, 0)
    features = torch.rand(1, 520, 520, 2)  # 260 x 260 windows
    batch_sizes = []
    original_attention = torch.nn.functional.scaled_dot_product_attention

    def record_batch_size(query, *args, **kwargs):
        batch_sizes.append(len(query))
        return original_attention(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_batch_size)
    # The last 20 rows include windows from both batches, and fit in one batch by themselves.
    assert torch.allclose(attention(features)[:, -20:], attention(features[:, -20:]), atol=1e-6)
    assert batch_sizes[:2] == [65_535, 260**2 - 65_535]
