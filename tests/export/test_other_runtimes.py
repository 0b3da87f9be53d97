"""Bundles in runtimes other than Python: the C++ package and Triton."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from duskfuse import Fuser, GainControl, Pipeline
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.inference.bundle import BUILTIN_BUNDLES_DIRECTORY, Bundle
from duskfuse.runtime.inference.model import to_host_array
from tests.helpers import (
    REPO_ROOT,
    compute_max_difference,
    find_executable,
    get_test_dependency,
    make_raw_frame,
    render_demo_pair,
    run_cli_in_process,
    run_expect_error,
)
from tests.nvidia.frames import assert_images_close, to_nv12

PAIRS = [render_demo_pair(index, (211, 97)) for index in (0, 20)]
LIVE_BUNDLE_DIRECTORY = BUILTIN_BUNDLES_DIRECTORY / "live"

RIG_TEMPLATE = """
ir = {{ rotate = {}, flip = "{}", polarity = "black-hot" }}
rgb = {{ rotate = {}, flip = "{}" }}
[alignment]
rgb_from_ir = [[5.2, 0.05, 30], [-0.05, 5.2, -90], [0, 0, 1]]
ir_size_wh = [160, 120]
rgb_size_wh = [960, 400]
"""


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    """A directory with the installed library, and the example and `provider` built against it."""
    directory = tmp_path_factory.mktemp("cpp")
    conda_prefix = get_test_dependency("conda")
    cmake = find_executable("cmake")
    # conda-forge's ONNX Runtime requires conda-forge's newer C++ standard library.
    linker_flags = f"-L{conda_prefix}/lib", f"-Wl,-rpath,{conda_prefix}/lib"
    cmake_definitions = (
        f"-DCMAKE_PREFIX_PATH={conda_prefix};{directory}",
        f"-DCMAKE_EXE_LINKER_FLAGS={' '.join(linker_flags)}",
    )
    for arguments in [
        ("-S", REPO_ROOT / "cmake", "-B", "library", *cmake_definitions),
        ("--build", "library", "-j", "2"),
        ("--install", "library", "--prefix", directory),
        ("-S", REPO_ROOT / "cmake/example", "-B", "example", *cmake_definitions),
        ("--build", "example"),
    ]:
        subprocess.run([cmake, *arguments], cwd=directory, check=True)

    include_directory = next(conda_prefix.rglob("onnxruntime_c_api.h")).parent
    inputs = Path(__file__).with_name("provider.cpp"), "library/libduskfuse.a"
    library_flags = "-Wl,--no-as-needed", "-lonnxruntime", "-lcrypto"
    flags = "-Iinclude", f"-I{include_directory}", *linker_flags, *library_flags
    subprocess.run(
        [find_executable("g++"), *inputs, *flags, "-o", "provider"], cwd=directory, check=True
    )
    return directory


@pytest.fixture
def run_example(build_directory, tmp_path):
    """A function that runs the example program `fuse_raw` on `pairs` and returns its result."""

    def run_fuse_raw(bundle_path, precision, pairs=PAIRS, *extra_arguments):
        for filename, frames in zip(("ir", "bgr"), zip(*pairs, strict=True), strict=True):
            np.stack(frames).tofile(tmp_path / filename)
        executable = build_directory / "example/fuse_raw"
        command = executable, bundle_path, precision, "211", "97", "ir", "bgr", *extra_arguments
        return subprocess.run(command, cwd=tmp_path, capture_output=True)

    return run_fuse_raw


def read_output(result):
    """Return the flattened frames that a successful run of the example wrote."""
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, np.uint8)


def read_triton_config(model_directory):
    return text_format.Parse((model_directory / "config.pbtxt").read_text(), triton.ModelConfig())


def undo_orientation(upright_image, camera):
    """Return the frame that the `rotate` and `flip` of `camera` convert to `upright_image`."""
    image = upright_image
    if camera.flip != "none":
        image = np.flip(image, axis=0 if camera.flip == "vertical" else 1)
    return np.ascontiguousarray(np.rot90(image, camera.rotate // 90))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_cpp_matches_python(run_example, precision):
    fuser = Fuser("live", "onnxruntime", precision)
    expected = np.ravel([fuser.fuse(*pair) for pair in PAIRS])
    actual = read_output(run_example(LIVE_BUNDLE_DIRECTORY, precision))
    assert compute_max_difference(actual, expected) <= 1


def test_cpp_rejects_bad_checksum_inaccurate_graph_and_wrong_task(run_example, tmp_path):
    bundle_path = shutil.copytree(LIVE_BUNDLE_DIRECTORY, tmp_path / "bundle")
    shutil.copy(BUILTIN_BUNDLES_DIRECTORY / "mfra/fp32.onnx", bundle_path)
    assert b"fp32.onnx is damaged" in run_example(bundle_path, "fp32").stderr

    # Saving updates the checksum, so only the references can expose the wrong graph.
    wrong_graph = Bundle.open("mfra").get_graph("fp32")
    Bundle.open("live").with_graph("fp32", wrong_graph).save(bundle_path, overwrite=True)
    result = run_example(bundle_path, "fp32")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"accuracy check" in result.stderr

    assert b"is for parallax" in run_example(BUILTIN_BUNDLES_DIRECTORY / "parallax", "fp32").stderr


def test_cpp_configures_fake_tensorrt_provider(build_directory, tmp_path):
    def run_provider(bundle_path, *arguments):
        command = [build_directory / "provider", bundle_path, *arguments]
        stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
        return dict(line.split("=", 1) for line in stdout.splitlines())

    assert "runs on the CPU" in run_provider(LIVE_BUNDLE_DIRECTORY)["error"]

    report = run_provider(LIVE_BUNDLE_DIRECTORY, "tensorrt")
    assert not {"trt_fp16_enable", "trt_int8_enable", "error"} & report.keys()
    assert report["memory"] == "Cuda"
    ir = np.full((150, 200), 200, np.uint8)
    bgr = np.full((150, 200, 3), 90, np.uint8)
    assert int(report["fused"]) == pytest.approx(Fuser().fuse(ir, bgr)[0, 0, 0], abs=2)

    # A graph that differs in one weight bit must not share cached engines.
    model = onnx.load(LIVE_BUNDLE_DIRECTORY / "fp16.onnx")
    weights = next(tensor for tensor in model.graph.initializer if "stem.weight" in tensor.name)
    weights.raw_data = bytes([weights.raw_data[0] ^ 1]) + weights.raw_data[1:]
    Bundle.open("live").with_graph("fp16", model.SerializeToString()).save(tmp_path / "modified")
    modified_report = run_provider(tmp_path / "modified", "tensorrt")
    assert modified_report["trt_engine_cache_path"] != report["trt_engine_cache_path"]


@pytest.mark.parametrize(
    "orientations", [(90, "vertical", 180, "none"), (270, "none", 90, "horizontal")]
)
def test_cpp_with_rig_bundle_matches_pipeline(run_example, tmp_path, orientations):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(RIG_TEMPLATE.format(*orientations))
    bundle_path = tmp_path / "bundle"
    run_cli_in_process("export", "live", "--rig", rig_path, "--out", bundle_path)
    rig = Rig.open(rig_path)
    black_hot_thermal = ~render_demo_pair(72, (160, 120))[0]
    visible = render_demo_pair(72, (960, 400))[1]
    pair = undo_orientation(black_hot_thermal, rig.thermal), undo_orientation(visible, rig.visible)
    actual = read_output(run_example(bundle_path, "fp32", [pair]))
    expected = Pipeline(rig).push(*pair).fused
    assert_images_close(actual.reshape(expected.shape), expected)

    error = run_expect_error("stream", "--rig=demo", "--model", bundle_path)
    assert "exported without a rig" in error


def test_rig_bundle_supports_raw_thermal_and_nv12(run_example, tmp_path):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(RIG_TEMPLATE.format(0, "none", 0, "none"))
    bundle_path = tmp_path / "bundle"
    arguments = "export", "live", "--rig", rig_path, "--raw", "--nv12", "bt709", "--out"
    run_cli_in_process(*arguments, bundle_path)
    raw_counts = ~make_raw_frame()
    pair = raw_counts, to_nv12(render_demo_pair(0, (960, 400))[1])
    assert b"set_levels" in run_example(bundle_path, "fp16", [pair]).stderr

    white_hot_lut = ~GainControl().compute_lut(raw_counts, 0)
    white_hot_lut.tofile(tmp_path / "lut")
    actual = read_output(run_example(bundle_path, "fp32", [pair], "lut"))
    pipeline = Pipeline(rig_path)
    pipeline.enable_yuv_output()
    expected = to_host_array(pipeline.push(*pair, nv12="bt709").lazy_image.get_yuv())
    assert_images_close(actual.reshape(expected[0].shape), expected[0])

    run_cli_in_process(*arguments, tmp_path, "--triton", "fp16")
    config = read_triton_config(tmp_path / "live")
    input_shapes = {tensor.name: list(tensor.dims) for tensor in config.input}
    assert input_shapes == {"ir": [1, 120, 160, 2], "nv12": [1, 600, 960, 1], "levels": [65536]}


@pytest.mark.parametrize(
    ("rig_toml", "message"), [("", "no alignment"), ("rgb.masks = [[0, 0, 9, 9]]", "masks")]
)
def test_export_rejects_unsupported_rig(tmp_path, rig_toml, message):
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(rig_toml)
    error = run_expect_error("export", "live", "--rig", rig_path, "--out", tmp_path / "bundle")
    assert message in error


def test_triton_config_parses_and_matches_graph(tmp_path):
    run_cli_in_process("export", "live", "--triton", "fp16", "--out", tmp_path)
    config = read_triton_config(tmp_path / "live")
    graph = onnx.load(tmp_path / "live/1/model.onnx").graph
    config_tensors = [*config.input, *config.output]
    assert [(tensor.name, list(tensor.dims)) for tensor in config_tensors] == [
        ("ir", [1, -1, -1, 1]),
        ("bgr", [1, -1, -1, 3]),
        ("fused", [1, -1, -1, 3]),
    ]
    graph_tensors = [*graph.input, *graph.output]
    for config_tensor, graph_tensor in zip(config_tensors, graph_tensors, strict=True):
        shape = [dimension.dim_value or -1 for dimension in graph_tensor.type.tensor_type.shape.dim]
        assert (config_tensor.name, config_tensor.dims) == (graph_tensor.name, shape)
        assert config_tensor.data_type == triton.TYPE_UINT8
    assert config.name == "live"

    error = run_expect_error("export", "live", "--triton", "fp32", "--out", tmp_path)
    assert "--overwrite" in error
