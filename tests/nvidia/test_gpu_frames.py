"""Frames that are pushed from the GPU, compared with the CPU path, on the fake TensorRT."""

import numpy as np
import pytest
import torch

from duskfuse import InputError, Pipeline
from duskfuse.runtime.alignment.estimate.drift_monitor import AlignmentMonitor
from duskfuse.runtime.cameras.rig import CameraConfig, ThermalCameraConfig
from duskfuse.runtime.core.yuv import BT601
from duskfuse.runtime.inference import runner
from duskfuse.runtime.pipeline.overlays import RED_BGR
from duskfuse.training.backend import TorchBackend
from tests.helpers import compute_max_difference
from tests.nvidia.frames import (
    FALLBACK_LOG_TEXT,
    MASKS,
    PIPELINE_CASES,
    assert_images_close,
    get_output_nv12,
    make_fp32_pipelines,
    make_rig,
    push_frame,
    render_rig_pair,
    to_fake_device_array,
    to_nv12,
)

RAW_LUT_BYTES = 65536
MAX_OVERLAY_BYTES = 100_000  # the masks and the timestamp


@pytest.fixture
def torch_as_gpu(monkeypatch):
    """Make `TorchBackend` run its GPU path in host memory, fully traced but not compiled."""
    original_compile = torch.compile

    def trace_function(function, **options):
        return original_compile(function, backend="eager", fullgraph=True, **options)

    monkeypatch.setattr(TorchBackend, "is_on_gpu", classmethod(lambda _: True))
    monkeypatch.setattr(torch, "compile", trace_function)


@pytest.fixture
def no_real_frame_checks(monkeypatch):
    """Disable the accuracy checks on real frames, which download those frames."""
    monkeypatch.setattr(runner, "REAL_FRAME_CHECK_COUNT", 0)


@pytest.mark.parametrize("case", PIPELINE_CASES.values(), ids=PIPELINE_CASES)
def test_pushed_frames_stay_on_device(jetpack_trt, fake_driver, no_real_frame_checks, case, caplog):
    def read_counters():
        names = "executed_download_bytes", "enqueued_upload_bytes", "total_allocation_count"
        return np.array([fake_driver.get_variable(name).value for name in names])

    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "tensorrt", make_rig(**case.rig_options), **case.pipeline_options
    )
    cpu_pipeline.enable_yuv_output()
    # Only the last frame is measured, because the first frames build engines and allocate buffers.
    for index in range(4):
        expected = push_frame(cpu_pipeline, index, case.is_raw, case.color_space)
        previous_counters = read_counters()
        actual = push_frame(
            gpu_pipeline, index, case.is_raw, case.color_space, to_fake_device_array
        )
    download_bytes, upload_bytes, allocation_count = read_counters() - previous_counters
    assert download_bytes <= case.max_download_bytes
    assert upload_bytes <= RAW_LUT_BYTES * case.is_raw + MAX_OVERLAY_BYTES
    assert len(jetpack_trt.fault_injection.builds) == 1
    assert allocation_count == 0
    assert FALLBACK_LOG_TEXT not in caplog.text
    expected_pixels = get_output_nv12(expected) if case.color_space else expected.fused
    assert_images_close(actual.on_gpu.download(), expected_pixels)
    assert np.array_equal(actual.thermal.image, expected.thermal.image)
    assert_images_close(actual.bgr, expected.bgr)
    assert (actual.thermal.raw is not None) == case.is_raw
    assert np.array_equal(actual.thermal.raw, expected.thermal.raw)


def test_torch_backend_matches_cpu_on_pushed_frames(torch_as_gpu, caplog):
    rig = make_rig(
        ir=ThermalCameraConfig(dead_pixels=[(9, 9)]), rgb=CameraConfig(rotate=90, masks=MASKS)
    )
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "torch", rig, size=(400, 300), stamp=True, tint=True
    )
    actual = push_frame(gpu_pipeline, 0, is_raw=True, to_device=to_fake_device_array)
    expected = push_frame(cpu_pipeline, 0, is_raw=True)
    assert_images_close(actual.on_gpu.download(), expected.fused)
    assert FALLBACK_LOG_TEXT not in caplog.text


def test_caller_can_overwrite_buffers_after_push(jetpack_trt):
    thermal, visible = render_rig_pair(0)
    gray_visible = visible[..., 1]
    buffers = thermal.copy(), gray_visible.copy()
    frame = Pipeline(make_rig(), backend="tensorrt").push(*map(to_fake_device_array, buffers))
    for buffer in buffers:
        buffer[:] = 0
    assert np.array_equal(frame.thermal.image, thermal)
    assert frame.visible.lazy_image.gpu_array
    assert np.array_equal(frame.bgr, np.dstack([gray_visible] * 3))


@pytest.mark.parametrize("color_space", [None, "bt601"])
def test_parallax_downloads_only_some_rows(
    jetpack_trt, fake_driver, no_real_frame_checks, monkeypatch, color_space
):
    samples = []

    def record_sample(monitor, sample, timestamp, alignment):
        samples.append(sample)
        return False  # The check is inconclusive.

    monkeypatch.setattr(AlignmentMonitor, "check_alignment", record_sample)
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        "tensorrt", make_rig(parallax_px=(16, 0)), is_live=False
    )
    download_bytes = fake_driver.get_variable("executed_download_bytes")
    # An alignment check is due at only the first frame, and only the second is measured.
    for index in 0, 5:
        previous_download_bytes = download_bytes.value
        actual = push_frame(gpu_pipeline, index, False, color_space, to_fake_device_array)
        expected = push_frame(cpu_pipeline, index, False, color_space)
    max_download_bytes = 0.4 * 1280 * 720 * (1.5 if color_space else 3)
    assert download_bytes.value - previous_download_bytes < max_download_bytes
    assert np.abs(actual.registration.disparity - expected.registration.disparity).mean() < 0.2
    assert len(samples) == 2
    gpu_sample, cpu_sample = samples[-2:]
    assert max(map(compute_max_difference, gpu_sample, cpu_sample)) <= 1


def test_full_height_mask_matches_cpu(jetpack_trt):
    rig = make_rig(rgb=CameraConfig(rotate=90, masks=[(700, 0, 20, 9000)]))
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines("tensorrt", rig)
    actual = push_frame(gpu_pipeline, 0, to_device=to_fake_device_array)
    assert np.array_equal(actual.bgr, push_frame(cpu_pipeline, 0).bgr)


def test_cropped_rig_keeps_its_engine_for_a_new_alignment(jetpack_trt):
    pipelines = gpu_pipeline, cpu_pipeline = make_fp32_pipelines("tensorrt", make_rig(), crop=True)
    for index, shift_px in enumerate((0, 230)):
        for pipeline in pipelines:
            pipeline.alignment = make_rig(shift_px=shift_px).alignment
        actual = push_frame(gpu_pipeline, index, to_device=to_fake_device_array)
        assert_images_close(actual.on_gpu.download(), push_frame(cpu_pipeline, index).fused)
    assert len(jetpack_trt.fault_injection.builds) == 1


def test_output_stays_on_device_if_the_graph_falls_back_to_the_cpu(jetpack_trt, caplog):
    def distort_end_to_end_output(output):
        return output // 2 if "rows" in jetpack_trt.fault_injection.builds[-1].shapes else output

    jetpack_trt.fault_injection.distort_output = distort_end_to_end_output
    rig = make_rig(rgb=CameraConfig(rotate=180))
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines("tensorrt", rig, size=(320, 180))
    actual = push_frame(gpu_pipeline, 0, to_device=to_fake_device_array)
    assert_images_close(actual.on_gpu.download(), push_frame(cpu_pipeline, 0).fused)
    assert FALLBACK_LOG_TEXT in caplog.text


def test_camera_fault_banner_is_output_as_nv12_on_device(jetpack_trt):
    pipeline = Pipeline(make_rig(), backend="tensorrt")
    visible = to_fake_device_array(to_nv12(render_rig_pair(0)[1]))
    # The banner is at the top if one camera is down, and in the middle if both are.
    for visible_input, banner_row in (visible, 10), (None, 360):
        frame = pipeline.push(None, visible_input, nv12="bt601")
        assert frame.lazy_image.color_space == BT601
        assert frame.on_gpu.shape == (1080, 1280)
        assert frame.fused[banner_row, 0].tolist() == pytest.approx(RED_BGR, abs=3)
        assert not frame.aligned


def test_push_rejects_invalid_device_arrays(jetpack_trt):
    pipeline = Pipeline(make_rig(), backend="tensorrt")
    thermal, visible = render_rig_pair(0)
    device_thermal = to_fake_device_array(thermal)
    for invalid_visible, options, message in [
        (visible[:, ::2], {}, "contiguous"),
        (visible.astype(np.float32), {}, "color image"),
        (visible, {"nv12": "bt709"}, "As NV12"),
        (to_nv12(visible), {"nv12": True}, "bt601 or bt709"),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline.push(device_thermal, to_fake_device_array(invalid_visible), **options)
    cpu_pipeline = Pipeline(make_rig(), backend="onnxruntime")
    with pytest.raises(InputError, match="runs on the CPU"):
        cpu_pipeline.push(device_thermal, to_fake_device_array(visible))
