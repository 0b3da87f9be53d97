import json
import subprocess
import sys

import numpy as np
import pytest

from duskfuse import score
from duskfuse.runtime.core.image_files import read_image
from tests.helpers import render_demo_pair, run_cli_in_process, run_expect_error, write_pairs


def test_fuses_and_scores_one_image_pair(tmp_path, fuser):
    source_paths = [directory / "0.png" for directory in write_pairs(tmp_path, 1)]
    fused_path = tmp_path / "fused é.png"
    run_cli_in_process("fuse", *source_paths, "--out", fused_path, "--backend", "onnxruntime")
    expected = fuser.fuse(*render_demo_pair(0))
    assert np.array_equal(read_image(fused_path), expected)

    scores = json.loads(run_cli_in_process("score", fused_path, *source_paths, "--json").stdout)
    assert scores == pytest.approx(score(expected, *render_demo_pair(0)))
    names = "EN SD SF AG MI NMI CC SCD VIF Qabf SSIM SSIM-standard MS-SSIM FSIM MSE RMSE PSNR"
    assert " ".join(scores) == names


def test_fuses_and_scores_two_directories(tmp_path, fuser):
    thermal_directory, visible_directory = write_pairs(tmp_path, 6)
    output_directory = tmp_path / "out"
    fuse_arguments = "fuse", thermal_directory, visible_directory
    score_arguments = "score", output_directory, thermal_directory, visible_directory
    run_cli_in_process(*fuse_arguments, "--out", output_directory, "--backend", "onnxruntime")
    for index in range(6):
        expected = fuser.fuse(*render_demo_pair(index))
        assert np.array_equal(read_image(output_directory / f"{index}.png"), expected)

    table = run_cli_in_process(*score_arguments, "--metrics", "qabf").stdout
    assert [line.split()[0] for line in table.splitlines() if line[0] != "-"] == ["Qabf"]
    assert "--overwrite" in run_expect_error(*fuse_arguments, "--out", output_directory)
    assert "input" in run_expect_error(*fuse_arguments, "--out", visible_directory, "--overwrite")
    (output_directory / "3.png").unlink()
    assert "unpaired" in run_expect_error(*score_arguments)


def test_bench_reports_latency_percentiles_at_requested_size():
    result = run_cli_in_process("bench", "--size", "65x33", "--seconds", 0.05, "--json")
    (row,) = json.loads(result.stdout)
    assert row["size"] == "65x33"
    assert 0 < row["p50_ms"] <= row["p99_ms"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["bench", "--size", "large"], "640x512"),
        (["bench", "--size", "9000x9000"], "8192"),
        (["stream", "--frames", "0"], "--frames"),
        (["stream", "--rig", "demo", "--out", "fused.xyz"], ".mp4"),
        (["fuse", "a.png", "b.png", "--out", "c.png"], "a.png does not exist"),
    ],
)
def test_invalid_arguments_produce_one_line_error(arguments, expected_text, tmp_path):
    assert expected_text in run_expect_error(*arguments, cwd=tmp_path)


HELP_IMPORTS_SCRIPT = """
import sys
from duskfuse.cli import cli

cli.main(["--help"], standalone_mode=False)
print({"numpy", "cv2", "av", "torch"} & set(sys.modules))
"""


def test_help_does_not_import_numeric_or_video_libraries():
    output = subprocess.check_output([sys.executable, "-c", HELP_IMPORTS_SCRIPT], text=True)
    assert output.splitlines()[-1] == "set()"


SIGTERM_IN_FINALIZER_SCRIPT = """
import signal, time, click
from duskfuse.runtime.commands.entry_point import run_entry_point

class SignalingFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def wait_for_interrupt():
    SignalingFinalizer()
    time.sleep(60)  # The command exits with 0 if no interrupt arrives.

run_entry_point(click.Command("wait", callback=wait_for_interrupt))
"""


def test_sigterm_during_finalizer_stops_the_command():
    command = [sys.executable, "-c", SIGTERM_IN_FINALIZER_SCRIPT]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == 130
    assert b"Traceback" not in result.stderr
