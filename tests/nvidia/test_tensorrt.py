"""The TensorRT backend end to end, with a fake TensorRT and a fake CUDA driver."""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import duskfuse.cli
from duskfuse import CudaError, DuskfuseError, Fuser, GateError, InputError, Pipeline
from duskfuse.runtime.alignment.geometry import make_identity_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.commands.entry_point import invoke_command
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.platform_info import get_cache_directory
from duskfuse.runtime.inference.backends.cuda import open_device
from duskfuse.runtime.inference.backends.engine_cache import CacheEntry
from duskfuse.runtime.inference.detection.detector import Detector
from duskfuse.runtime.inference.runner import REAL_FRAME_CHECK_COUNT
from tests.fake_detectors import render_red_cell, write_convolutional_detector, write_detector
from tests.helpers import compute_max_difference, render_demo_pair
from tests.nvidia.fake_tensorrt import view_device_memory
from tests.nvidia.frames import get_transfer_bytes, to_fake_device_array

FRAME_SIZE = 200, 100
THERMAL, VISIBLE = PAIR = render_demo_pair(0, FRAME_SIZE)
WEAKLY_TYPED_PRECISION_FLAGS = {
    "fp32": set(),
    "fp16": {"FP16", "OBEY_PRECISION_CONSTRAINTS"},
    "int8": {"INT8", "FP16", "PREFER_PRECISION_CONSTRAINTS"},
}


def list_cached_engines():
    return sorted(get_cache_directory().glob("engines/*.engine"))


def run_command(*arguments):
    """Run a duskfuse command in this process, and return its exit code."""
    return invoke_command(duskfuse.cli.cli, list(map(str, arguments)))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_builds_with_expected_flags_and_matches_cpu(fake_trt, precision):
    expected = Fuser(backend="onnxruntime", precision=precision).fuse(*PAIR)
    assert compute_max_difference(Fuser("live", "tensorrt", precision).fuse(*PAIR), expected) <= 1
    (build,) = fake_trt.fault_injection.builds
    assert build.shapes["bgr"] == ((1, 16, 16, 3), (1, 100, 200, 3), (1, 128, 200, 3))
    is_weakly_typed = fake_trt.__version__.startswith("8")
    if is_weakly_typed:
        precision_flags = WEAKLY_TYPED_PRECISION_FLAGS[precision]
        expected_flags = {"EXPLICIT_BATCH", "PROFILE_SHARING_0806", *precision_flags}
    else:
        expected_flags = {"STRONGLY_TYPED"}
    assert build.flags - {"TF32"} == expected_flags
    assert ("TF32" in build.flags) == (precision != "fp32")
    assert ("Sqrt" in build.fp32_constrained_ops) == (is_weakly_typed and precision != "fp32")
    assert "Conv" not in build.fp32_constrained_ops


@pytest.mark.parametrize("failing_calls", [set(), {"capture"}], ids=["capturable", "uncapturable"])
def test_launches_cuda_graph_if_capture_succeeds(
    fake_trt, fake_driver, fuser, failing_calls, request
):
    fake_trt.fault_injection.failing_calls = failing_calls
    gpu_fuser = Fuser(backend="tensorrt", precision="fp32")
    gpu_fuser.prepare_backend(FRAME_SIZE)
    launch_count = fake_driver.get_variable("graph_launch_count")
    initial_launch_count = launch_count.value
    pairs = [render_demo_pair(index, FRAME_SIZE) for index in range(4)]
    pairs += [render_demo_pair(0, (33, 17))] * 2
    outputs = [gpu_fuser.fuse(*pair) for pair in pairs]
    for pair, output in zip(pairs, outputs, strict=True):
        assert compute_max_difference(output, fuser.fuse(*pair)) <= 1
    can_capture = not failing_calls and not request.config.getoption("--pycuda")
    # The first frame of the second size runs before its graph is captured.
    assert launch_count.value - initial_launch_count == (5 if can_capture else 0)
    assert len(fake_trt.fault_injection.builds) == 1


def test_larger_frame_rebuilds_engine_with_cached_timings(fake_trt):
    gpu_fuser = Fuser(backend="tensorrt")
    for size in (200, 100), (210, 90), (250, 140):
        assert gpu_fuser.fuse(*render_demo_pair(0, size)).shape[1::-1] == size
    assert [build.timings for build in fake_trt.fault_injection.builds] == [b"", b"timed"]


def test_concurrent_fusers_build_and_load_one_engine(fake_trt):
    gpu_fusers = [Fuser(backend="tensorrt") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        first_output, *other_outputs = pool.map(lambda fuser: fuser.fuse(*PAIR), gpu_fusers)
    assert all(np.array_equal(first_output, output) for output in other_outputs)
    assert len(fake_trt.fault_injection.builds) == 1
    assert fake_trt.fault_injection.load_count == 1


@pytest.mark.parametrize("defect", ["none", "truncated", "other_key", "unloadable", "inaccurate"])
def test_rebuilds_only_invalid_cache_entry(fake_trt, defect):
    faults = fake_trt.fault_injection
    expected = Fuser(backend="tensorrt").fuse(*PAIR)
    (engine_path,) = list_cached_engines()
    cache_entry = CacheEntry("engine")
    cache_entry.path = engine_path
    if defect == "truncated":
        engine_path.write_bytes(engine_path.read_bytes()[:-100])
    elif defect == "other_key":
        Fuser("live", "tensorrt", "int8").fuse(*PAIR)
        (int8_path,) = set(list_cached_engines()) - {engine_path}
        int8_path.replace(engine_path)
    elif defect == "unloadable":
        cache_entry.write(b"from another driver")
    elif defect == "inaccurate":
        # The output is black until the engine has been rebuilt.
        faults.distort_output = lambda output: output if faults.builds else output * 0
    faults.builds.clear()
    gc.collect()
    assert np.array_equal(Fuser("live", "tensorrt", "fp16").fuse(*PAIR), expected)
    assert len(faults.builds) == (0 if defect == "none" else 1)
    assert cache_entry.read()


def test_inaccurate_engine_is_not_used_or_cached(fake_trt):
    fake_trt.fault_injection.distort_output = lambda output: output // 2
    gpu_fuser = Fuser("live", "tensorrt", "int8")
    for _ in range(2):
        with pytest.raises(GateError, match="int8"):
            gpu_fuser.fuse(*PAIR)
    assert not list_cached_engines()


def test_auto_logs_selected_and_rejected_backends(fake_trt, caplog):
    caplog.set_level("INFO", "duskfuse")
    Fuser().fuse(*PAIR)
    assert (
        "Using live on tensorrt in fp16: the fastest usable backend on the Fake GPU" in caplog.text
    )
    fake_trt.fault_injection.distort_output = lambda output: output // 2
    auto_fuser = Fuser()
    auto_fuser.fuse(*PAIR)
    assert auto_fuser.backend == "onnxruntime"
    assert "Not using live on tensorrt in fp32" in caplog.text


def test_auto_logs_install_command_if_tensorrt_is_missing(fake_driver, caplog, monkeypatch):
    for package_name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, package_name, None)
    assert Fuser().backend == "onnxruntime"
    assert 'pip install ".[tensorrt]"' in caplog.text


@pytest.mark.parametrize(
    ("failing_call", "message"),
    [
        ("parse", "node 7"),
        ("build_serialized_network", "could not build"),
        ("deserialize_cuda_engine", "cannot load"),
        ("create_execution_context", "context"),
        ("set_tensor_address", "address"),
        ("set_input_shape", "shape"),
        ("execute_async_v3", "run the engine"),
    ],
)
def test_failed_tensorrt_call_raises(fake_trt, failing_call, message):
    fake_trt.fault_injection.failing_calls = {failing_call}
    with pytest.raises(DuskfuseError, match=message):
        Fuser("live", "tensorrt", "fp16").fuse(*PAIR)


def test_cuda_error_raises_and_fails_stream_command(fake_trt, fake_driver, capsys):
    gpu_fuser = Fuser(backend="tensorrt")
    gpu_fuser.fuse(*PAIR)
    fake_driver.get_variable("injected_error").value = 700  # CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(CudaError):
        gpu_fuser.fuse(*PAIR)
    assert run_command("stream", "--rig=demo", "--backend=tensorrt", "--out=null") == 1
    assert "CUDA failed" in capsys.readouterr().err


def test_cuda_error_in_an_auto_pipeline_raises_instead_of_falling_back(jetpack_trt, fake_driver):
    pipeline = Pipeline(registered=True)
    pipeline.push(*PAIR)
    assert not pipeline.get_status()["gpu_fault"]
    fake_driver.get_variable("injected_error").value = 700
    with pytest.raises(CudaError):
        pipeline.push(*PAIR)


def test_auto_pipeline_on_the_cpu_beside_an_unusable_gpu_reports_a_fault(jetpack_trt):
    jetpack_trt.fault_injection.distort_output = lambda output: output // 2
    pipeline = Pipeline(registered=True)
    pipeline.push(*PAIR)
    assert "onnxruntime" in pipeline.get_status()["engine"]
    assert "no backend is usable" in pipeline.get_status()["gpu_fault"]
    assert not Pipeline(backend="onnxruntime").get_status()["gpu_fault"]


def test_fuses_device_arrays_without_host_transfers(fake_trt, fake_driver):
    gpu_fuser = Fuser(backend="tensorrt")
    # Complete the real-frame accuracy checks first, because they download the frames.
    for _ in range(REAL_FRAME_CHECK_COUNT):
        expected = gpu_fuser.fuse(*PAIR)
    initial_transfer_bytes = get_transfer_bytes(fake_driver)
    output = gpu_fuser.fuse(*map(to_fake_device_array, PAIR))
    interface = output.__cuda_array_interface__
    assert np.array_equal(view_device_memory(interface["data"][0], interface["shape"]), expected)
    assert get_transfer_bytes(fake_driver) == initial_transfer_bytes


def test_rejects_invalid_device_arrays(fake_trt):
    gpu_fuser = Fuser(backend="tensorrt")
    for invalid_thermal, message in (
        (THERMAL, "`ir` as a contiguous GPU array"),
        (to_fake_device_array(THERMAL[:, ::-1]), "`ir`.*contiguous"),
        (to_fake_device_array(THERMAL, typestr="<f4"), "contiguous uint8.*ir=float32"),
    ):
        with pytest.raises(InputError, match=message):
            gpu_fuser.fuse(invalid_thermal, to_fake_device_array(VISIBLE))
    with pytest.raises(InputError, match="runs on the CPU"):
        Fuser(backend="onnxruntime").fuse(*map(to_fake_device_array, PAIR))


def test_build_writes_and_caches_engine_and_doctor_reports_gpu(fake_trt, tmp_path, capsys):
    engine_path = tmp_path / "live.engine"
    assert not run_command("build", "--size", "200x100", "--out", engine_path)
    runtime = fake_trt.Runtime(fake_trt.Logger(fake_trt.Logger.ERROR))
    assert runtime.deserialize_cuda_engine(engine_path.read_bytes())
    Fuser().fuse(*PAIR)
    assert len(fake_trt.fault_injection.builds) == 1
    assert not run_command("doctor")
    assert f"{fake_trt.__version__}, runs on the Fake GPU sm_88" in capsys.readouterr().out


def test_parallax_model_runs_on_its_own_engine(fake_trt):
    rig = Rig(alignment=make_identity_alignment(FRAME_SIZE, FRAME_SIZE, parallax_px=(8, 0)))
    pair = np.roll(THERMAL, 4, axis=1), VISIBLE
    points = [[100, 50], [150, 40]]
    gpu_pipeline = Pipeline(rig, backend="tensorrt")
    cpu_pipeline = Pipeline(rig, backend="onnxruntime")
    actual = gpu_pipeline.push(*pair).to_thermal(points)
    expected = cpu_pipeline.push(*pair).to_thermal(points)
    assert actual == pytest.approx(expected, abs=0.3)
    assert len(list_cached_engines()) == 2
    assert gpu_pipeline.get_status()["parallax"] == "parallax on tensorrt in fp16"


def test_auto_selects_tensorrt_rtx_if_only_rtx_is_installed(install_fake_tensorrt, fuser):
    fake_rtx = install_fake_tensorrt("rtx")
    auto_fuser = Fuser()
    assert compute_max_difference(auto_fuser.fuse(*PAIR), fuser.fuse(*PAIR)) <= 2
    assert auto_fuser.backend == "tensorrt-rtx"
    assert "STRONGLY_TYPED" in fake_rtx.fault_injection.builds[0].flags


def test_auto_skips_and_reports_package_newer_than_driver(jetpack_trt, fake_driver, caplog, capsys):
    jetpack_trt.fault_injection.cuda_major = 13
    fake_driver.get_variable("cuda_version").value = 12080
    auto_fuser = Fuser()
    auto_fuser.fuse(*PAIR)
    assert auto_fuser.backend == "onnxruntime"
    assert "tensorrt-cu12" in caplog.text
    assert not run_command("doctor")
    assert "will not run. tensorrt 10.3" in capsys.readouterr().out


def test_accuracy_check_covers_maximum_engine_size(jetpack_trt):
    def distort_wide_output(output):
        return output // 2 if output.shape[2] > 700 else output

    jetpack_trt.fault_injection.distort_output = distort_wide_output
    gpu_fuser = Fuser("live", "tensorrt", "fp16")
    gpu_fuser.prepare_backend((640, 100))
    with pytest.raises(GateError, match="768x256 mosaic"):
        gpu_fuser.prepare_backend((641, 100))


def test_auto_falls_back_if_engine_fails_on_real_frame(jetpack_trt, fuser, caplog):
    faults = jetpack_trt.fault_injection
    auto_fuser = Fuser()
    auto_fuser.prepare_backend(FRAME_SIZE)
    # Distort the output of the first engine, which is FP16, but not that of its replacement.
    faults.distort_output = lambda output: output // 2 if len(faults.builds) == 1 else output
    assert compute_max_difference(auto_fuser.fuse(*PAIR), fuser.fuse(*PAIR)) <= 1
    assert auto_fuser.precision == "fp32"
    assert "a real frame" in caplog.text


def test_rejects_engine_that_exceeds_free_gpu_memory(fake_trt):
    fake_trt.fault_injection.memory_bytes = 9 << 30
    with pytest.raises(InputError, match=r"9\.7 GB on the GPU, and 8\.6 GB is free"):
        Fuser("live", "tensorrt", "fp16").fuse(*PAIR)


@pytest.mark.parametrize("sync_protocol", ["none", "stream", "dlpack"])
def test_waits_for_producer_stream_before_reading_frame(
    jetpack_trt, fake_driver, fuser, sync_protocol, request
):
    if request.config.getoption("--pycuda"):
        sync_protocol = "none"  # PyCUDA can only wait for all streams.
    producer = open_device()
    visible_buffer = np.zeros_like(VISIBLE)
    visible = to_fake_device_array(visible_buffer, stream=producer.stream)
    if sync_protocol != "stream":
        del visible.__cuda_array_interface__["stream"]
    if sync_protocol == "dlpack":
        visible.__dlpack__ = lambda stream: producer.synchronize()
    gpu_fuser = Fuser(backend="tensorrt", precision="fp32")
    gpu_fuser.prepare_backend(FRAME_SIZE)
    # The fake driver does not execute this copy until the producer's stream is synchronized.
    with producer.make_current():
        producer.copy(visible_buffer.ctypes.data, VISIBLE.ctypes.data, visible_buffer.nbytes)
    # The fake `cuCtxSynchronize` synchronizes only this stream.
    external_stream = ctypes.c_void_p.in_dll(fake_driver, "external_stream")
    external_stream.value = producer.stream if sync_protocol == "none" else None
    try:
        thermal = gpu_fuser.memory_pool.copy_array(THERMAL)
        actual = gpu_fuser.fuse(thermal, visible).download()
        assert compute_max_difference(actual, fuser.fuse(*PAIR)) <= 1
    finally:
        external_stream.value = None


def test_gpu_hint_reports_missing_or_unreadable_device_node(fake_driver, monkeypatch, tmp_path):
    monkeypatch.setattr(platform_info, "DEVICE_DIRECTORY", tmp_path)
    assert "nvidia-modprobe -u" in platform_info.get_gpu_hint()
    node_path = tmp_path / "dri/renderD128"
    node_path.parent.mkdir()
    node_path.touch()
    monkeypatch.setattr(os, "access", lambda path, mode: path != node_path)
    expected = f"cannot read {node_path}. Add it to the groups {node_path.group()}"
    assert expected in platform_info.get_gpu_hint()


def test_stream_reuses_engine_from_build_command(jetpack_trt, clips):
    camera_options = "--cam0", clips[0], "--cam1", clips[1]
    assert not run_command("build", *camera_options)
    assert len(jetpack_trt.fault_injection.builds) == 1
    assert not run_command("stream", *camera_options, "--out=null")
    assert len(jetpack_trt.fault_injection.builds) == 1


def test_detector_uses_tensorrt_unless_engine_is_inaccurate(jetpack_trt, tmp_path):
    image = np.zeros((192, 320, 3), np.uint8)
    image[40:100, 60:90, 2] = 255
    detector = Detector(write_detector(tmp_path / "detr.onnx", "detr", 1, 91))
    assert detector(image)[0].box == pytest.approx((60, 40, 90, 100), abs=1)
    assert detector.runner.backend == "tensorrt"
    jetpack_trt.fault_injection.distort_output = lambda output: output / 2
    detector = Detector(write_detector(tmp_path / "yolo.onnx"))
    detector(image)
    assert detector.runner.backend == "onnxruntime"


@pytest.mark.parametrize(
    ("dynamic_axes", "expected_shapes"),
    [
        ((), [(1, 3, 192, 320)] * 2),
        ((0,), [(2, 3, 192, 320)]),
        ((2, 3), [(1, 3, 192, 320), (1, 3, 384, 640)]),
        ((0, 2, 3), [(2, 3, 640, 640)]),
    ],
    ids=["static", "dynamic batch", "dynamic size", "dynamic batch and size"],
)
def test_detector_runs_two_images_in_fp16_with_one_engine(
    jetpack_trt, tmp_path, monkeypatch, dynamic_axes, expected_shapes
):
    images = render_red_cell((320, 192), 64, 32), render_red_cell((640, 384), 320, 128, 64)
    detector = Detector(write_convolutional_detector(tmp_path / "detector.onnx", dynamic_axes))
    expected = [detector(image) for image in images]
    assert all(expected) and expected[0] != expected[1]
    shapes = []
    run = detector.runner.run

    def record_shape(inputs, size):
        shapes.append(inputs["images"].shape)
        return run(inputs, size)

    monkeypatch.setattr(detector.runner, "run", record_shape)
    assert detector.detect_batch(images) == expected
    assert shapes == expected_shapes
    assert (detector.runner.backend, detector.runner.precision) == ("tensorrt", "fp16")
    assert len(jetpack_trt.fault_injection.builds) == 1
    scores = [detection.confidence for detections in expected for detection in detections]
    assert scores == np.float16(scores).tolist()


def test_detector_does_not_batch_graph_that_only_declares_dynamic_batch(jetpack_trt, tmp_path):
    model = onnx.load(write_detector(tmp_path / "detector.onnx"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "detector.onnx")
    detector = Detector(tmp_path / "detector.onnx")
    batch = detector.detect_batch([render_red_cell((320, 192), left, 32) for left in (0, 64)])
    assert [round(detection.box[0]) for (detection,) in batch] == [0, 64]
    assert detector.runner.backend == "tensorrt"


def test_detector_falls_back_to_fp32_engine(jetpack_trt, tmp_path):
    faults = jetpack_trt.fault_injection
    faults.distort_output = lambda output: output / 2 if len(faults.builds) == 1 else output
    detector = Detector(write_convolutional_detector(tmp_path / "detector.onnx"))
    (detection,) = detector(render_red_cell((320, 192), 64, 32))
    assert detection.box == pytest.approx((64, 32, 96, 64))
    assert (detector.runner.backend, detector.runner.precision) == ("tensorrt", "fp32")


def test_detector_keeps_layers_that_would_overflow_in_fp32(jetpack_trt, tmp_path):
    detector = Detector(write_convolutional_detector(tmp_path / "detector.onnx", gain=1e5))
    assert detector(render_red_cell((320, 192), 64, 32))
    assert (detector.runner.backend, detector.runner.precision) == ("tensorrt", "fp16")


@pytest.mark.parametrize(
    ("distort_output", "expected_backend"),
    [
        (lambda output: output[..., ::-1], "tensorrt"),
        (lambda output: np.roll(output, 1, axis=1), "onnxruntime"),
        (lambda output: output[::-1], "onnxruntime"),
    ],
    ids=["reordered boxes", "shuffled values", "swapped images"],
)
def test_detector_accuracy_check_compares_boxes_in_empty_scene(
    jetpack_trt, tmp_path, distort_output, expected_backend
):
    jetpack_trt.fault_injection.distort_output = distort_output
    detector = Detector(write_convolutional_detector(tmp_path / "detector.onnx", (0,)))
    assert not detector(np.zeros((192, 320), np.uint8))
    assert detector.runner.backend == expected_backend
