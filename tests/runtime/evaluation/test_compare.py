import base64
import json
import re

import cv2
import numpy as np
import pytest

from duskfuse import Fuser
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.evaluation import comparison
from tests.fake_detectors import write_detector
from tests.helpers import probe_video, render_demo_pair, run_cli_in_process, run_expect_error

MODEL_LATENCY_MS = 20


@pytest.fixture
def simulated_latency(monkeypatch):
    """Give the comparison a clock that only `Fuser.fuse` advances, by `MODEL_LATENCY_MS`."""
    now_seconds = 0.0
    original_fuse = Fuser.fuse

    def fuse_and_advance_clock(fuser, thermal, visible):
        nonlocal now_seconds
        now_seconds += MODEL_LATENCY_MS / 1000
        return original_fuse(fuser, thermal, visible)

    monkeypatch.setattr(Fuser, "fuse", fuse_and_advance_clock)
    monkeypatch.setattr(comparison, "perf_counter", lambda: now_seconds)


def probe_embedded_video(html_path):
    video_base64 = re.search(r'base64,([^"]+)', html_path.read_text())[1]
    video_path = html_path.with_suffix(".mp4")
    video_path.write_bytes(base64.b64decode(video_base64))
    return probe_video(video_path)


@pytest.mark.usefixtures("simulated_latency")
def test_report_on_videos_includes_every_method(clips, tmp_path):
    html_path = tmp_path / "report.html"
    arguments = "compare", "--cam0", clips[0], "--cam1", clips[1], "--html", html_path
    model_options = "--model", "live", "--model", "mfra"
    result = run_cli_in_process(*arguments, *model_options, "--frames=2", "--json")

    tables = json.loads(result.stdout)
    assert list(tables["metrics"]) == ["Visible", "Thermal", "Maximum", "live", "mfra"]
    retention = tables["kept"]
    assert retention["Visible"]["warm"] == 0
    assert retention["Thermal"]["warm"] == pytest.approx(1, abs=0.05)
    assert retention["live"]["glare"] > 0.5 > retention["Maximum"]["glare"]
    assert tables["speed"]["mfra"]["ms"] == pytest.approx(MODEL_LATENCY_MS)
    assert tables["speed"]["Maximum"]["ms"] == 0
    video = probe_embedded_video(html_path)
    assert (video["width"], video["height"], video["nb_read_frames"]) == (480, 256, "40")
    assert "--overwrite" in run_expect_error(*arguments)


def test_rejects_labels_for_video_sources(clips, tmp_path):
    arguments = "compare", "--cam0", clips[0], "--cam1", clips[1], "--html", tmp_path / "a.html"
    error = run_expect_error(*arguments, "--detect=detector.onnx", "--labels", tmp_path)
    assert "two directories" in error


@pytest.mark.parametrize(
    ("class_id", "class_names", "is_person"),
    [(0, None, True), (1, None, False), (1, "deer\nPedestrian", True), (0, "deer\nperson", False)],
)
def test_labels_without_detector_give_pedestrian_contrast(
    tmp_path, class_id, class_names, is_person
):
    thermal = np.full((96, 128), 40, np.uint8)
    thermal[24:72, 56:72] = 100
    for name, image in ("ir", thermal), ("vi", np.full((96, 128, 3), 120, np.uint8)):
        (tmp_path / name).mkdir()
        write_image(tmp_path / name / "0.png", image)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/0.txt").write_text(f"{class_id} 0.5 0.5 0.125 0.5")
    if class_names:
        (tmp_path / "labels/classes.txt").write_text(class_names)
    arguments = "compare", "--cam0=./ir", "--cam1=./vi", "--labels=labels", "--html=a.html"
    table = json.loads(run_cli_in_process(*arguments, "--json", cwd=tmp_path).stdout)["pedestrians"]
    assert ("No labeled person" in (tmp_path / "a.html").read_text()) != is_person
    summary = run_cli_in_process(*arguments, "--overwrite", cwd=tmp_path).stdout
    assert ("pedestrians" in summary) == bool(table) == is_person
    if is_person:
        contrasts = {name: row["10th percentile"] for name, row in table.items()}
        assert contrasts.pop("live") > 0.7
        assert contrasts == {"Visible": 0, "Thermal": 1, "Maximum": 0}


def test_report_on_labeled_directories_includes_ap50(tmp_path):
    thermal_directory = tmp_path / "ir"
    visible_directory = tmp_path / "<vi>"  # The report must escape this name.
    label_directory = tmp_path / "labels"
    for directory in (thermal_directory, visible_directory, label_directory):
        directory.mkdir()
    thermal = render_demo_pair(0, (320, 192))[0] // 4
    for index in range(4):
        visible = np.zeros((192, 320, 3), np.uint8)
        # The first pair has a label but no visible target, so the detector's recall is 3/4.
        if index:
            cv2.rectangle(visible, (60 * index, 48), (60 * index + 31, 143), (0, 0, 255), -1)
        write_image(thermal_directory / f"{index}.png", thermal)
        write_image(visible_directory / f"{index}.png", visible)
        (label_directory / f"{index}.txt").write_text(f"1 {(60 * index + 16) / 320} 0.5 0.1 0.5")
    (label_directory / "classes.txt").write_text("deer\nPerson\n")
    detector_path = write_detector(tmp_path / "detector.onnx")
    html_path = tmp_path / "report.html"

    result = run_cli_in_process(
        "compare",
        *("--cam0", thermal_directory, "--cam1", visible_directory),
        *("--detect", detector_path, "--labels", label_directory),
        *("--frames=2", "--json", "--html", html_path),
    )

    ap50 = json.loads(result.stdout)["ap50"]
    assert ap50["Visible"] == {"Person": 0.75}
    assert ap50["Thermal"] == ap50["Inverted thermal"] == {"Person": 0}
    assert ap50["Both cameras"] == {"Person": 0.75}
    html = html_path.read_text()
    assert "4 labeled boxes" in html
    assert "&lt;vi&gt;" in html
    assert "<vi>" not in html
