"""`Detector`, alone and as a pipeline stage."""

import threading

import numpy as np
import pytest

from duskfuse import Pipeline, Stream
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.evaluation.comparison import (
    MIN_AP_CONFIDENCE,
    MethodComparison,
)
from duskfuse.runtime.evaluation.labels import read_labels
from duskfuse.runtime.inference.detection.cameras import DetectorOptions, PairDetector
from duskfuse.runtime.inference.detection.detector import Detector
from tests.fake_detectors import render_scene, write_detector
from tests.helpers import get_test_dependency, run_expect_error, wait_until, write_video


def test_boxes_option_requires_detector():
    assert "--detect" in run_expect_error("stream", "--rig=demo", "--boxes", "--out=null")


def test_pretrained_detr_detects_labeled_people(data_directory):
    directory = data_directory / "msrs/train"
    detector = PairDetector(
        DetectorOptions(get_test_dependency("detr.onnx"), detect_confidence=MIN_AP_CONFIDENCE),
        "auto",
    )
    path_pairs = match_images(directory / "ir", directory / "vi")
    labels = read_labels(directory / "labels", path_pairs)
    # In MSRS, a "D" in the file name marks a daytime image, and class 0 is "person".
    daytime_samples = [
        (paths, boxes)
        for paths, boxes in zip(path_pairs, labels, strict=True)
        if "D" in paths[0].stem and any(box.class_id == 0 for box in boxes)
    ]
    comparison = MethodComparison({}, detector, detector.class_names)
    for paths, boxes in daytime_samples[::6][:3]:
        comparison.add_pair(read_image_pair(*paths), boxes, should_score=False)
    ap50_table = comparison.compute_ap50_table()
    assert ap50_table["Both cameras"]["person"] > 0.5
    assert ap50_table["Inverted thermal"]["person"] > 0.5


def test_file_input_detects_in_every_frame_and_draws_boxes_only_on_request(tmp_path):
    boxes = [(100 + 40 * index, 120, 180 + 40 * index, 320) for index in range(4)]
    video_paths = (
        write_video(tmp_path / "ir.mp4", [np.zeros((480, 640), np.uint8)] * 4),
        write_video(tmp_path / "vi.mp4", list(map(render_scene, boxes))),
    )
    options = {"strength": 0, "size": (320, 320)}
    baseline_frames = list(Stream(*video_paths, **options))
    model_path = write_detector(tmp_path / "detector.onnx")
    stream = Stream(*video_paths, detect=model_path, **options)
    for frame, baseline_frame, box in zip(stream, baseline_frames, boxes, strict=True):
        (detection,) = frame.detections
        visible_box = frame.to_visible(np.reshape(detection.box, (2, 2))).ravel()
        assert visible_box == pytest.approx(box, abs=6)
        assert np.array_equal(frame.fused, baseline_frame.fused)
    with Stream(*video_paths, detect=model_path, boxes=True, **options) as annotated_stream:
        annotated_frame = next(iter(annotated_stream))
    assert not np.array_equal(annotated_frame.fused, baseline_frames[0].fused)


def test_hung_detector_does_not_block_live_frames_and_its_boxes_expire(tmp_path, monkeypatch):
    model_path = write_detector(tmp_path / "detector.onnx")
    pipeline = Pipeline(registered=True, strength=0, detect=model_path)
    pair = np.zeros((480, 640), np.uint8), render_scene()
    unblock_event = threading.Event()
    calls = []

    def hang_then_fail(*arguments):
        calls.append(arguments)
        unblock_event.wait()
        raise RuntimeError("out of memory")

    def is_detector_up():
        return pipeline.get_status()["detector"]["up"]

    wait_until(lambda: pipeline.push(*pair).detections)
    monkeypatch.setattr(Detector, "detect_batch", hang_then_fail)
    wait_until(lambda: pipeline.push(*pair) and calls and not pipeline.push(*pair).detections)
    assert len(calls) == 1
    unblock_event.set()
    wait_until(lambda: pipeline.push(*pair) and not is_detector_up())
    monkeypatch.undo()
    wait_until(lambda: pipeline.push(*pair).detections and is_detector_up())
