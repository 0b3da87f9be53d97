"""The accuracy check, FP16 emulation and `duskfuse validate`."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import duskfuse.cli
from duskfuse import Fuser, GateError, UnavailableError, score
from duskfuse.calibration.onnx_utils import iter_activations
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.commands.entry_point import invoke_command
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.evaluation.metrics import average_scores
from duskfuse.runtime.inference.accuracy_check import (
    DEFAULT_ERROR_LIMIT,
    ErrorMetrics,
    measure_worst_error,
)
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.backends.fp16_emulation import insert_fp16_rounding
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import REPO_ROOT, render_demo_pair

LIVE_BUNDLE = Bundle.open("live")


def make_modified_bundle(modify_model):
    """Return `live` with `modify_model` applied to its FP16 graph.

    The bundle has no `cut`, so that ONNX Runtime runs the full modified graph.
    """
    model = onnx.load_from_string(LIVE_BUNDLE.get_graph("fp16"))
    modify_model(model)
    bundle = Bundle(LIVE_BUNDLE.manifest.model_copy(update={"cut": None}), LIVE_BUNDLE.files)
    return bundle.with_graph("fp16", model.SerializeToString())


def darken_output(model):
    round_node = next(node for node in model.graph.node if node.op_type == "Round")
    round_node.op_type = "Mul"
    round_node.input.append("gain")
    model.graph.initializer.append(numpy_helper.from_array(np.array(0.9, np.float32), "gain"))


def insert_fp16_overflow(model):
    """Cast a sum of squares to FP16 and back, as an incorrect FP16 conversion would."""
    nodes = model.graph.node
    sqrt_index = [node.op_type for node in nodes].index("Sqrt")
    sqrt_node = nodes[sqrt_index]
    model.graph.initializer.append(numpy_helper.from_array(np.array(16, np.float32), "count"))
    new_nodes = [
        helper.make_node("Mul", [sqrt_node.input[0], "count"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["sum_fp16"], to=onnx.TensorProto.FLOAT16),
        helper.make_node("Cast", ["sum_fp16"], ["sum_fp32"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Div", ["sum_fp32", "count"], ["mean"]),
    ]
    sqrt_node.input[0] = "mean"
    for node in reversed(new_nodes):
        nodes.insert(sqrt_index, node)


def patch_backend_inputs(monkeypatch, transform_inputs):
    """Make the CPU backend run on `transform_inputs(ir, bgr)` instead of its inputs."""
    original_run = OnnxRuntimeBackend.run

    def run_transformed(self, inputs, *_):
        return original_run(self, transform_inputs(**inputs))

    monkeypatch.setattr(OnnxRuntimeBackend, "run", run_transformed)


def test_accepts_unmodified_fp16_graph():
    """This is the control for the tests that use `make_modified_bundle`."""
    assert Fuser(make_modified_bundle(lambda model: None), precision="fp16").precision == "fp16"


def test_rejects_darkened_output_without_replacing_named_precision():
    with pytest.raises(GateError, match="fp16"):
        Fuser(make_modified_bundle(darken_output), precision="fp16")


def test_rejects_fp16_overflow():
    with pytest.raises(GateError):
        Fuser(make_modified_bundle(insert_fp16_overflow), precision="fp16")


def test_fp16_emulation_matches_onnx_reference_evaluator():
    ir, bgr = render_demo_pair(72, (64, 48))
    feed = {"ir": ir[None, ..., None], "bgr": bgr[None]}
    tensor_name = "/deployed/model/network/Relu_output_0"
    # The evaluator fails on a MaxPool that is not square, which revision 3 has.
    graph = Bundle.open(REPO_ROOT / "tests/formats/1/live-2/bundle").get_graph("fp16")
    expected = ReferenceEvaluator(graph).run([tensor_name], feed)[0]
    emulated_model = onnx.load_from_string(insert_fp16_rounding(graph))
    actual = next(iter_activations(emulated_model, [tensor_name], [(ir, bgr)]))[tensor_name]
    assert expected.dtype == np.float16
    assert np.array_equal(actual, actual.astype(np.float16))
    assert actual == pytest.approx(expected, abs=0.01)


def test_rejects_backend_that_swaps_inputs(monkeypatch):
    def swap_inputs(ir, bgr):
        return {"ir": bgr[..., 1:2].copy(), "bgr": ir.repeat(3, 3)}

    patch_backend_inputs(monkeypatch, swap_inputs)
    with pytest.raises(GateError):
        Fuser(backend="onnxruntime")


def test_rejects_backend_that_erases_small_warm_target(monkeypatch):
    def erase_small_targets(ir, bgr):
        return {"ir": np.full_like(ir, ir.min()) if ir.std() < 10 else ir, "bgr": bgr}

    patch_backend_inputs(monkeypatch, erase_small_targets)
    with pytest.raises(GateError, match="small warm target"):
        Fuser(backend="onnxruntime")


def test_rejects_error_that_appears_only_on_real_frames(data_directory):
    bundle = Bundle.open(REPO_ROOT / "tests/formats/1/bundle")
    model = onnx.load_from_string(bundle.get_graph("fp16"))
    (weights,) = (tensor for tensor in model.graph.initializer if "base_gain.weight" in tensor.name)
    scaled_weights = numpy_helper.to_array(weights) * np.half(0.8)
    weights.CopyFrom(numpy_helper.from_array(scaled_weights, weights.name))
    fuser = Fuser(bundle.with_graph("fp16", model.SerializeToString()), "onnxruntime", "fp16")
    # A camera's initial black frames must not use up the real-frame checks.
    for _ in range(5):
        fuser.fuse(np.zeros((64, 64), np.uint8), np.zeros((64, 64), np.uint8))
    directory = data_directory / "roadscene/train"
    first_paths, second_paths = match_images(directory / "ir", directory / "vi")[:2]
    for paths in (first_paths, second_paths):
        with pytest.raises(GateError, match="a real frame"):
            fuser.fuse(*read_image_pair(*paths))


def test_block_error_detects_missing_pedestrian_that_psnr_accepts(fuser):
    ir, bgr = render_demo_pair(0, (640, 512))
    ir_with_pedestrian = ir.copy()
    ir_with_pedestrian[100:112, 300:304] = 200
    error = ErrorMetrics.from_images(fuser.fuse(ir, bgr), fuser.fuse(ir_with_pedestrian, bgr))
    assert error.psnr > 40
    assert not error.is_within(DEFAULT_ERROR_LIMIT)


def test_named_backend_does_not_fall_back():
    with pytest.raises(UnavailableError, match="int8"):
        Fuser(backend="torch", precision="int8")


@pytest.mark.parametrize("dataset_name", ["roadscene", "msrs", "m3fd"])
def test_fp16_and_int8_match_pytorch_on_real_images(data_directory, dataset_name):
    directory = data_directory / dataset_name / "test"
    pairs = [read_image_pair(*paths) for paths in match_images(directory / "ir", directory / "vi")]
    metric_names = ["VIF", "Qabf"]
    torch_fuser = Fuser(backend="torch", precision="fp32")
    cases = [(*pair, torch_fuser.fuse(*pair)) for pair in pairs]
    torch_scores = average_scores([score(fused, ir, bgr, metric_names) for ir, bgr, fused in cases])
    for precision, min_psnr_db in (("fp16", 52), ("int8", 48)):
        fuse = Fuser(backend="onnxruntime", precision=precision).fuse
        assert measure_worst_error(fuse, cases).psnr >= min_psnr_db
        scores = average_scores([score(fuse(*pair), *pair, metric_names) for pair in pairs])
        for metric_name in metric_names:
            assert scores[metric_name] > 0.995 * torch_scores[metric_name]


def run_validate(clips, *options):
    """Run `duskfuse validate` on four frames of `clips`, and return its exit code."""
    camera_options = "--cam0", clips[0], "--cam1", clips[1]
    arguments = "validate", *camera_options, "--frames", 4, "--backend=onnxruntime", *options
    return invoke_command(duskfuse.cli.cli, list(map(str, arguments)))


def test_validate_reports_error_of_each_precision(clips, capsys):
    assert not run_validate(clips, "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["reference"], report["pairs"]) == ("PyTorch in FP32", 4)
    fp32, fp16, int8 = report["results"]
    assert fp32["psnr_mean"] > fp16["psnr_mean"] > int8["psnr_mean"] >= int8["psnr_worst"] > 40
    assert int8["drop_percent"]["VIF"] != 0


def test_validate_fails_beyond_limits_and_writes_escaped_html(clips, tmp_path, capsys):
    bundle = make_modified_bundle(darken_output)
    bundle_directory = tmp_path / "darkened"
    Bundle(bundle.manifest.model_copy(update={"name": "<b>"}), bundle.files).save(bundle_directory)
    html_path = tmp_path / "report.html"
    options = "--model", bundle_directory, "--min-psnr", 75, "--html", html_path
    assert run_validate(clips, *options) == 1
    assert "pass FAIL FAIL" in " ".join(capsys.readouterr().out.split())
    html = html_path.read_text()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html
    assert "fails the accuracy check" in html
    assert html.count("data:image/png") == 12


def test_validate_reports_missing_pytorch():
    script = "import sys; sys.modules['torch'] = None; from duskfuse.cli import main; main()"
    command = [sys.executable, "-c", script, "validate", "--rig", "demo", "--frames", "1"]
    assert "PyTorch is not installed" in subprocess.check_output(command, text=True)
