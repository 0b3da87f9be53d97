"""Each installed GPU backend, on a real GPU."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from duskfuse import Fuser, Pipeline, Stream
from duskfuse.runtime.inference.accuracy_check import (
    DEFAULT_ERROR_LIMIT,
    ErrorMetrics,
    measure_worst_error,
)
from duskfuse.runtime.inference.backends import BACKEND_SPECS
from duskfuse.training import plots
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.config import load_training_config
from duskfuse.training.inference_wrapper import InferenceWrapper, load_model
from duskfuse.training.loop import LAST_CHECKPOINT_FILENAME, train_model
from tests.fake_detectors import write_detector
from tests.helpers import compute_max_difference, render_demo_pair, write_pairs, write_video
from tests.nvidia.frames import (
    FALLBACK_LOG_TEXT,
    PIPELINE_CASES,
    assert_images_close,
    get_output_nv12,
    get_output_pixels,
    make_fp32_pipelines,
    make_rig,
    push_frame,
    render_rig_pair,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

FRAME_SIZE = 640, 512
PRODUCER_DELAY_CYCLES = 100_000_000


class SimulatedInterruptError(Exception):
    """Stops a training run before its last step."""


@pytest.fixture(params=["torch", "tensorrt", "tensorrt-rtx"])
def backend(request, caplog):
    """The name of a GPU backend. The test fails if it falls back to the CPU or to eager mode."""
    pytest.importorskip(BACKEND_SPECS[request.param].package_name)
    yield request.param
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in messages if FALLBACK_LOG_TEXT in message]


def upload_array(array):
    return torch.tensor(array).cuda()


@pytest.mark.parametrize("model", ["live", "mfra", "densexmer"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_fuser_matches_cpu_at_several_sizes(model, backend, precision):
    if (backend, precision) == ("torch", "int8"):
        pytest.skip("PyTorch has no INT8")
    gpu_fuser = Fuser(model, backend, precision)
    reference = InferenceWrapper(load_model(gpu_fuser.bundle))
    sizes = FRAME_SIZE, FRAME_SIZE, FRAME_SIZE, (333, 97), (16, 16), FRAME_SIZE
    pairs = [render_demo_pair(index, size) for index, size in enumerate(sizes)]
    cases = [(*pair, reference.fuse(*pair)) for pair in pairs]
    worst_error = measure_worst_error(gpu_fuser.fuse, cases)
    assert worst_error.is_within(DEFAULT_ERROR_LIMIT)
    if precision == "fp32":
        assert worst_error.psnr > 80  # TF32 does not reach this PSNR.


def test_fuser_returns_device_arrays_for_device_inputs(backend):
    gpu_fuser = Fuser(backend=backend)
    pairs = [render_demo_pair(index, FRAME_SIZE) for index in range(3)]
    outputs = [gpu_fuser.fuse(*map(upload_array, pair)) for pair in pairs]
    for pair, output in zip(pairs, outputs, strict=True):
        assert hasattr(output, "__cuda_array_interface__")
        assert np.array_equal(torch.as_tensor(output, device="cuda").cpu(), gpu_fuser.fuse(*pair))


def test_waits_for_producer_stream_before_reading_frame(backend):
    gpu_fuser = Fuser(backend=backend)
    pair = render_demo_pair(0, FRAME_SIZE)
    expected = gpu_fuser.fuse(*pair)
    sources = [upload_array(image) for image in pair]
    streams = [torch.cuda.default_stream()] + [torch.cuda.Stream() for _ in range(5)]
    for stream in streams:
        with torch.cuda.stream(stream):
            buffers = [torch.zeros_like(source) for source in sources]
            # The delay keeps the copies pending when `fuse` is called.
            torch.cuda._sleep(PRODUCER_DELAY_CYCLES)
            for buffer, source in zip(buffers, sources, strict=True):
                buffer.copy_(source)
            assert np.array_equal(gpu_fuser.fuse(*buffers).download(), expected)


def test_concurrent_pipelines_match_cpu(backend):
    def run_pipelines():
        gpu_pipeline = Pipeline(make_rig(), backend=backend)
        cpu_pipeline = Pipeline(make_rig(), backend="onnxruntime")
        for index in range(30):
            actual = push_frame(gpu_pipeline, index, is_raw=True, to_device=upload_array)
            expected = push_frame(cpu_pipeline, index, is_raw=True)
            error = ErrorMetrics.from_images(actual.fused, expected.fused)
            assert error.is_within(DEFAULT_ERROR_LIMIT)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(run_pipelines) for _ in range(4)]
    for future in futures:
        future.result()


@pytest.mark.parametrize("case", PIPELINE_CASES.values(), ids=PIPELINE_CASES)
def test_pushed_device_frames_match_cpu(backend, case):
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(
        backend, make_rig(**case.rig_options), **case.pipeline_options
    )
    cpu_pipeline.enable_yuv_output()
    for index in range(5):
        actual = push_frame(gpu_pipeline, index, case.is_raw, case.color_space, upload_array)
        expected = push_frame(cpu_pipeline, index, case.is_raw, case.color_space)
        expected_pixels = get_output_nv12(expected) if case.color_space else expected.fused
        assert_images_close(actual.on_gpu.download(), expected_pixels)


def test_parallax_matches_cpu_across_alignment_changes(backend):
    parallax_px = 16, 0
    gpu_pipeline, cpu_pipeline = make_fp32_pipelines(backend, make_rig(parallax_px))
    for index, shift_px in enumerate((0, 0, 37, 37, -60)):
        gpu_pipeline.alignment = cpu_pipeline.alignment = make_rig(parallax_px, shift_px).alignment
        actual = push_frame(gpu_pipeline, index)
        expected = push_frame(cpu_pipeline, index)
        assert_images_close(actual.fused, expected.fused)


@pytest.mark.parametrize("detector_format", ["v8", "detr"])
def test_detector_locates_red_rectangle(backend, detector_format, tmp_path):
    detector_path = write_detector(tmp_path / "detector.onnx", detector_format)
    thermal, visible = render_rig_pair(0)
    visible = np.full_like(visible, 128)
    visible[200:400, 500:600] = 0, 0, 255
    pipeline = Pipeline(
        make_rig(), backend=backend, detect=detector_path, strength=0, is_live=False
    )
    (detection,) = pipeline.push(thermal, visible).detections
    assert np.allclose(detection.box, (500, 200, 600, 400), atol=6)


def test_stream_decodes_with_nvdec_and_matches_cpu(backend, tmp_path, caplog, add_cleanup):
    pytest.importorskip("av")
    from duskfuse.runtime.cameras.formats import hardware

    caplog.set_level("INFO", "duskfuse")
    frame_count = 20
    thermal_images, visible_images = zip(*map(render_rig_pair, range(frame_count)), strict=True)
    thermal_path = write_video(tmp_path / "ir.mp4", thermal_images)
    visible_path = write_video(tmp_path / "vi.mp4", visible_images)

    def open_stream(backend_name):
        stream = Stream(
            thermal_path, visible_path, make_rig(), backend=backend_name, precision="fp32"
        )
        stream.pipeline.enable_yuv_output()
        return add_cleanup(stream)

    frame_indices = []
    for actual, expected in zip(open_stream(backend), open_stream("onnxruntime"), strict=True):
        assert_images_close(get_output_pixels(actual), get_output_pixels(expected))
        frame_indices.append(actual.index)
    assert frame_indices == list(range(frame_count))
    assert "Using NVDEC" in caplog.text
    # The decoder logs a warning only when it falls back to software decoding.
    decoder_records = [record for record in caplog.records if record.name == hardware.log.name]
    assert max(record.levelno for record in decoder_records) < logging.WARNING


@pytest.mark.parametrize("config_name", ["live", "mfra", "densexmer", "parallax", "distil"])
def test_resumed_training_lowers_loss_and_yields_usable_model(config_name, tmp_path, monkeypatch):
    data_directory = tmp_path / "pairs"
    output_directory = tmp_path / "run"
    write_pairs(data_directory, 6, (320, 256), step=9)
    teacher = "mfra" if config_name == "distil" else None
    config = load_training_config(
        config_name, data=[data_directory], steps=60, validate_every=20, teacher=teacher
    )
    original_plot_history = plots.plot_history
    validated_steps = []

    # The trainer plots its history after each validation, once it has saved the checkpoint.
    def interrupt_at_step_40(history, path):
        validated_steps.append(history[-1]["step"])
        if validated_steps == [20, 40]:
            raise SimulatedInterruptError
        original_plot_history(history, path)

    monkeypatch.setattr(plots, "plot_history", interrupt_at_step_40)
    with pytest.raises(SimulatedInterruptError):
        train_model(config, output_directory)
    train_model(config, output_directory)
    assert validated_steps == [20, 40, 60]
    checkpoint = Checkpoint.load(output_directory / LAST_CHECKPOINT_FILENAME)
    first_row, *_, last_row = checkpoint.training_state.history
    assert last_row["loss"] < first_row["loss"]
    model = InferenceWrapper(checkpoint.create_model())
    outputs = [model.fuse(*render_demo_pair(index)) for index in (0, 30)]
    assert compute_max_difference(*outputs) > 0
