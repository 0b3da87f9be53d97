"""Which images the detector searches, and where their boxes end up."""

import time

import numpy as np
import pytest

from duskfuse import InputError, Pipeline
from duskfuse.runtime.cameras.rig import Alignment, Rig, Zone
from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.inference.detection.detector import Detector
from duskfuse.runtime.inference.detection.merge import merge_detections
from duskfuse.runtime.pipeline.detector_views import select_search_roi
from tests.blob_detector import detect_blobs, render_people
from tests.fake_detectors import write_detector

BOX_A, BOX_B, BOX_C = (40, 80, 60, 140), (140, 80, 160, 140), (240, 80, 260, 140)
PAIR = render_people(thermal_boxes=[BOX_A, BOX_B], visible_boxes=[BOX_B, BOX_C])
# The thermal image covers the visible pixels from (80, 60) to (240, 180).
INSET_ALIGNMENT = Alignment(
    rgb_from_ir=((1, 0, 80), (0, 1, 60), (0, 0, 1)), ir_size_wh=(160, 120), rgb_size_wh=(320, 240)
)


def make_pipeline(model_path, rig=None, **options):
    return Pipeline(rig, registered=True, is_live=False, detect=model_path, **options)


def get_visible_boxes(frame):
    """Return each detection's box in visible pixels, by its source."""
    return {
        detection.source: (frame.to_visible(np.reshape(detection.box, (2, 2)) - 0.5) + 0.5).ravel()
        for detection in frame.detections
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"strength": 0}, {"tint": True, "stamp": True, "boxes": True}, {"size": (64, 96)}],
)
def test_finds_each_person_once_whatever_the_output_options(blob_detector_path, options):
    frame = make_pipeline(blob_detector_path, **options).push(*PAIR)
    boxes = get_visible_boxes(frame)
    assert len(frame.detections) == 3
    for source, expected in ("thermal", BOX_A), ("both", BOX_B), ("visible", BOX_C):
        assert boxes[source] == pytest.approx(expected, abs=1.01)


def test_maps_thermal_boxes_through_the_alignment_and_detects_outside_the_crop(blob_detector_path):
    pipeline = make_pipeline(blob_detector_path, Rig(alignment=INSET_ALIGNMENT), crop=True)
    boxes = get_visible_boxes(pipeline.push(*render_people([BOX_A], [BOX_C])))
    assert boxes["thermal"] == pytest.approx((100, 100, 110, 130), abs=1)
    assert boxes["visible"] == pytest.approx(BOX_C)


def test_either_camera_detects_alone(blob_detector_path):
    pipeline = make_pipeline(blob_detector_path)
    pipeline.push(*PAIR)
    for pair, source, expected in [
        ((PAIR[0], None), "thermal", [BOX_A, BOX_B]),
        ((None, PAIR[1]), "visible", [BOX_B, BOX_C]),
    ]:
        detections = pipeline.push(*pair).detections
        assert {detection.source for detection in detections} == {source}
        assert np.allclose([detection.box for detection in detections], expected, atol=1)


@pytest.mark.parametrize("detect_on", ["thermal", "visible", "fused"])
def test_detect_on_selects_one_image(blob_detector_path, detect_on):
    frame = make_pipeline(blob_detector_path, detect_on=detect_on, strength=0).push(*PAIR)
    assert [detection.source for detection in frame.detections] == [detect_on] * 2


def test_thermal_detector_gets_white_hot_images_and_has_its_own_names(
    tmp_path, detector_path, monkeypatch
):
    images_by_class = {}

    def record_images(detector, images, time):
        images_by_class[detector.class_names[0]] = images
        return [[] for _ in images]

    monkeypatch.setattr(Detector, "detect_batch", record_images)
    thermal_path = write_detector(tmp_path / "thermal.onnx", class_count=2)
    with pytest.raises(InputError, match="--detect-thermal-names"):
        make_pipeline(detector_path, detect_thermal=thermal_path)
    options = {"detect_thermal": thermal_path, "detect_thermal_names": "deer,boar"}
    make_pipeline(detector_path, **options).push(*PAIR)
    (thermal,), (visible,) = images_by_class["deer"], images_by_class["person"]
    assert (thermal.min(), thermal.max()) == (60, 240)
    assert np.array_equal(visible, PAIR[1])
    for detect_on in "fused", "thermal", "lidar":
        with pytest.raises(InputError, match="detect_on"):
            make_pipeline(detector_path, **options, detect_on=detect_on)


def test_crop_to_a_zone_finds_a_person_who_is_too_small_in_the_full_frame(detector_path):
    visible = np.full((1080, 1920, 3), (200, 0, 0), np.uint8)
    visible[500:520, 1497:1503] = 0, 0, 255
    thermal = np.zeros((90, 160), np.uint8)
    zone = Zone(polygon=[(1400, 500), (1600, 500), (1500, 560)], classes="person")
    assert not make_pipeline(detector_path).push(thermal, visible).detections
    frame = make_pipeline(detector_path, Rig(zones={"gate": zone})).push(thermal, visible)
    assert get_visible_boxes(frame)["visible"] == pytest.approx((1497, 500, 1503, 520), abs=3)


def test_search_region_contains_every_zone_and_lies_in_the_frame():
    rng = np.random.default_rng(0)
    cropped_count = 0
    for _ in range(300):
        frame_size = tuple(rng.integers(100, 4000, 2).tolist())
        polygon = (rng.uniform(-0.1, 1.1, 2) + rng.normal(0, 0.1, (4, 2))) * (640, 480)
        zone = Zone(polygon=polygon.tolist(), classes="person", size_wh=(640, 480))
        roi = select_search_roi([zone], frame_size, frame_size, (416, 320))
        start, stop = np.array([roi.left, roi.top]), np.add([roi.left, roi.top], roi.size)
        vertices = (zone.get_normalized_polygon(frame_size) * frame_size).clip(0, frame_size)
        assert (start >= 0).all() and (stop <= frame_size).all()
        assert (vertices >= start - 1).all() and (vertices <= stop + 1).all()
        cropped_count += roi.size != frame_size
    assert cropped_count > 100


def test_merging_never_reduces_a_group_below_either_cameras_count():
    rng = np.random.default_rng(0)
    for _ in range(100):
        counts = dict(zip(("thermal", "visible"), rng.integers(0, 5, 2), strict=True))
        detections = [
            Detection("person", rng.uniform(0.5, 1), (left, 0, left + 20, 50), 0, source)
            for source, count in counts.items()
            for left in rng.uniform(0, 30, count)
        ]
        sources = [detection.source for detection in merge_detections(detections)]
        for source, count in counts.items():
            assert sources.count(source) + sources.count("both") == count


@pytest.mark.parametrize("frame_interval", [1 / 30, 10])
def test_recorded_frames_that_are_pushed_faster_than_real_time_get_detections(
    detector_path, monkeypatch, frame_interval
):
    def detect_slowly(*arguments):
        time.sleep(0.02)
        return detect_blobs(*arguments)

    monkeypatch.setattr(Detector, "detect_batch", detect_slowly)
    pipeline = Pipeline(registered=True, detect=detector_path, size=(32, 24))
    pipeline.push(*PAIR, time=-frame_interval)
    start_time = time.monotonic()
    frames = [pipeline.push(*PAIR, time=index * frame_interval) for index in range(60)]
    result_times = {frame.detections[0].time for frame in frames if frame.detections}
    # On a busy machine the results are fewer, but then the frames must have waited for them.
    assert len(result_times) >= 15 or time.monotonic() - start_time > 1.3
