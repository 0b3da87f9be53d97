"""Calibration sets, the INT8 search and the `calibrate` command."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from duskfuse import Fuser, GateError, InputError
from duskfuse.calibration.calibration_set import CALIBRATION_SET_FILENAME, select_diverse_samples
from duskfuse.calibration.quantize import measure_activation_ranges
from duskfuse.calibration.search import calibrate_bundle
from duskfuse.export.lint import lint_bundle
from duskfuse.runtime.inference.accuracy_check import DEFAULT_ERROR_LIMIT, ErrorMetrics
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import render_demo_pair, run_cli_in_process, run_expect_error

SAMPLES = [render_demo_pair(index) for index in range(0, 96, 6)]


def make_sample(visible_gain):
    thermal, visible = SAMPLES[0]
    return thermal, np.clip(visible * float(visible_gain), 0, 255).astype(np.uint8)


def test_selection_retains_rare_conditions():
    day_sample = make_sample(visible_gain=12)
    black_sample = make_sample(visible_gain=0)
    night_samples = [render_demo_pair(index) for index in range(100)]
    samples = [*night_samples[:30], day_sample, *night_samples, black_sample, *night_samples]
    selected = select_diverse_samples(samples, 10)
    assert len(selected) == 10
    assert {id(day_sample), id(black_sample)} <= set(map(id, selected))


def test_selection_drops_near_duplicates():
    samples = [make_sample(visible_gain=1 + index / 1000) for index in range(20)]
    assert len(select_diverse_samples(samples, 10)) == 1


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "too small"),
        (SAMPLES[:3], "too small"),
        ([(ir, 0 * bgr) for ir, bgr in SAMPLES], "visible frame is black"),
        ([(0 * ir, bgr) for ir, bgr in SAMPLES], "infrared frame is black"),
    ],
)
def test_rejects_small_or_blank_calibration_set(samples, message):
    with pytest.raises(InputError, match=message):
        calibrate_bundle(Bundle.open("live"), samples, "minmax", DEFAULT_ERROR_LIMIT)


def test_percentile_ranges_are_narrower_than_minmax_ranges():
    model = onnx.load_from_string(Bundle.open("live").get_graph("fp32"))
    minmax_ranges = measure_activation_ranges(model, SAMPLES, "minmax")
    percentile_ranges = measure_activation_ranges(model, SAMPLES, "percentile")
    assert percentile_ranges != minmax_ranges
    assert all(0 < percentile_ranges[name] <= minmax_ranges[name] for name in minmax_ranges)


def test_stricter_limit_quantizes_fewer_weights():
    bundle = Bundle.open("live")
    default_result = calibrate_bundle(bundle, SAMPLES, "minmax", DEFAULT_ERROR_LIMIT)
    strict_limit = ErrorMetrics(default_result.held_out_error.psnr + 2, 12)
    strict_result = calibrate_bundle(bundle, SAMPLES, "minmax", strict_limit)
    default_fraction = default_result.quantized_weight_fraction
    assert 0 < strict_result.quantized_weight_fraction < default_fraction <= 1
    assert strict_result.held_out_error.psnr >= strict_limit.psnr

    lint_bundle(strict_result.bundle)
    graph = onnx.load_from_string(strict_result.bundle.get_graph("int8")).graph
    quantize_node_count = sum(node.op_type == "QuantizeLinear" for node in graph.node)
    # Each layer has one node for its input and one for its weights.
    assert quantize_node_count == 2 * len(strict_result.quantized_layers)


def test_difficult_held_out_frames_reduce_the_quantized_layers():
    bundle = Bundle.open("live")
    easy_result = calibrate_bundle(bundle, SAMPLES, "minmax", DEFAULT_ERROR_LIMIT)
    samples = list(SAMPLES)
    samples[::4] = [(255 - thermal, 255 - visible) for thermal, visible in samples[::4]]
    result = calibrate_bundle(bundle, samples, "minmax", DEFAULT_ERROR_LIMIT)
    assert len(result.quantized_layers) < len(easy_result.quantized_layers)
    assert result.held_out_error.is_within(DEFAULT_ERROR_LIMIT)


def test_unreachable_limit_raises_gate_error():
    with pytest.raises(GateError, match="Use fp16"):
        calibrate_bundle(Bundle.open("live"), SAMPLES, "minmax", ErrorMetrics(99, 12))


def test_command_runs_without_pytorch_and_saves_reusable_set(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from duskfuse.cli import main; main()"
    first_path = tmp_path / "first"
    arguments = ["calibrate", "--rig=demo", "--frames=120", "--out", first_path]
    stdout = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert "% of the weights" in stdout

    second_path = tmp_path / "second"
    set_directory = tmp_path / "first-set"
    reuse_arguments = "calibrate", "--set", set_directory, "--out"
    run_cli_in_process(*reuse_arguments, second_path)
    assert Bundle.open(first_path) == Bundle.open(second_path) != Bundle.open("live")
    assert Fuser(second_path, precision="int8").precision == "int8"

    (set_directory / CALIBRATION_SET_FILENAME).write_text(json.dumps({"format": 9, "pairs": 0}))
    assert "Upgrade" in run_expect_error(*reuse_arguments, tmp_path / "third")
