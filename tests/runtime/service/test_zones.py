"""Each zone raises true alarms, or reports that it is blind."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from duskfuse import Pipeline
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.inference.detection.detector import Detector
from duskfuse.runtime.pipeline import detection_worker
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.sinks.base import Sink
from tests.blob_detector import detect_blobs, render_people
from tests.helpers import make_raw_frame

LEFT_HALF = [(0, 0), (159, 0), (159, 239), (0, 239)]
PERSON_ZONE = {"polygon": LEFT_HALF, "classes": "person"}
HEAT_ZONE = {"polygon": LEFT_HALF, "above_celsius": 80}
BOX_A, BOX_B = (20, 80, 40, 140), (100, 80, 120, 140)
EMPTY_PAIR = render_people()
VISIBLE = EMPTY_PAIR[1]
# The thermal image covers the right half of the visible frame.
RIGHT_ALIGNMENT = {
    "rgb_from_ir": [[1, 0, 160], [0, 2, 0], [0, 0, 1]],
    "ir_size_wh": [160, 120],
    "rgb_size_wh": [320, 240],
}


class PushedStream:
    """A `Stream` for `RigJob` that pushes `pairs` at 10 fps. `on_frame` runs after each."""

    is_live = False
    fps = 10

    def __init__(self, pipeline, pairs, on_frame):
        self.pipeline = pipeline
        self._pairs = pairs
        self._on_frame = on_frame
        source = SimpleNamespace(has_timestamps=True)
        self.reader = SimpleNamespace(
            thermal=source,
            visible=source,
            files=(),
            frame_count=None,
            loop_frame_count=None,
            get_status=lambda: [{"state": "ok", "reason": None} for _ in range(2)],
        )

    def __iter__(self):
        for index, pair in enumerate(self._pairs):
            yield self.pipeline.push(*pair, time=index / self.fps)
            self._on_frame()


class ZoneRun:
    """Runs a rig whose only zone is `zone` on `pairs`.

    Attributes:
        states: The zone's status after each frame.
        events: The zone's events, without those that the end of the stream causes.
    """

    def __init__(self, zone, pairs, rig_values=None, **options):
        values = {"ir": {"kelvin_per_count": 0.01}, "registered": True, "zones": {"yard": zone}}
        self.states = []
        options = {"is_live": False} | options

        def record_state():
            self.states.append(job.get_status()["zones"]["yard"])

        def open_stream(rig):
            return PushedStream(Pipeline(rig, **options), pairs, record_state)

        job = RigJob(Rig.model_validate(values | (rig_values or {})), open_stream)
        job.run([Sink()], None, False)
        job.flush_events()
        self.events = [
            event
            for event in job.alarm_monitor.dispatcher.history.get_events()
            if event["zone"] and event.get("reason") != "the stream ended"
        ]
        self.kinds = [event["kind"] for event in self.events]
        self.fault = self.states[-1]["fault"]


def make_heat_pairs(count, celsius=None, roi=np.s_[50:53, 30:33], visible=VISIBLE):
    """Return `count` pairs of a scene at about 20 °C, with `celsius` at the thermal `roi`."""
    pairs = []
    for seed in range(count):
        raw_frame = make_raw_frame(seed) + 22_000
        if celsius is not None:
            raw_frame[roi] = min(round(100 * (celsius + 273.15)), 65535)
        pairs.append((raw_frame, visible))
    return pairs


def to_float_pairs(pairs):
    return [(raw_frame.astype(np.float32), visible) for raw_frame, visible in pairs]


def test_heat_alarm_ignores_a_spike_and_oscillation_and_reports_the_maximum():
    temperatures = [20] * 5 + [120] + [20] * 5 + [80.5, 81, 79.5, 95] * 9 + [60] * 25
    pairs = [make_heat_pairs(1, celsius)[0] for celsius in temperatures]
    hot, cooled = ZoneRun(HEAT_ZONE, pairs).events
    assert (hot["kind"], hot["time"], hot["celsius"], hot["max_celsius"]) == ("hot", 1.2, 81, 81)
    assert (cooled["kind"], cooled["celsius"], cooled["max_celsius"]) == ("cooled", 60, 95)
    assert cooled["time"] == pytest.approx(6.7, abs=0.11)


def test_heat_outside_the_zone_raises_nothing():
    run = ZoneRun(HEAT_ZONE, make_heat_pairs(5, 200, np.s_[50:53, 100:103]))
    assert (run.kinds, run.states[-1]["state"]) == ([], "watching")


@pytest.mark.parametrize(
    ("zone", "rig_values", "expected_reason"),
    [
        (HEAT_ZONE, {"ir": {}}, "set kelvin_per_count"),
        (HEAT_ZONE | {"polygon": [(900, 0), (999, 0), (999, 99)]}, {}, "outside the image"),
        (HEAT_ZONE, {"alignment": RIGHT_ALIGNMENT}, "outside the thermal field of view"),
        (HEAT_ZONE, {"ir": {"kelvin_per_count": 0.01, "masks": [[0, 0, 50, 60]]}}, "mask"),
        (HEAT_ZONE | {"above_celsius": 400}, {}, "only up to 382 °C"),
        (HEAT_ZONE | {"size_wh": (640, 360)}, {}, "drawn for 640x360"),
        (HEAT_ZONE, {"alignment": RIGHT_ALIGNMENT | {"rgb_size_wh": [640, 480]}}, "no size_wh"),
        (PERSON_ZONE, {}, "needs a detector"),
    ],
)
def test_zone_that_cannot_alarm_is_blind(zone, rig_values, expected_reason):
    run = ZoneRun(zone, make_heat_pairs(2), rig_values)
    assert run.kinds == ["zone_fault"]
    assert run.states[-1]["state"] == run.events[0]["state"] == "blind"
    assert expected_reason in run.fault


def test_saturated_14_bit_sensor_below_the_threshold_is_blind():
    pairs = [(make_raw_frame(seed), VISIBLE) for seed in range(3)]
    pairs[-1][0][50:53, 30:33] = 2**14 - 1
    run = ZoneRun(HEAT_ZONE | {"above_celsius": 500}, pairs, {"ir": {"kelvin_per_count": 0.04}})
    assert [state["state"] for state in run.states] == ["watching", "watching", "blind"]


def test_heat_beside_a_mask_does_not_leak_into_the_zone():
    # The mask's fill extends the stove, which is above the zone, into the zone.
    zone = HEAT_ZONE | {"polygon": [(0, 50), (159, 50), (159, 239), (0, 239)]}
    rig_values = {"ir": {"kelvin_per_count": 0.01, "masks": [[20, 20, 10, 40]]}}
    run = ZoneRun(zone, make_heat_pairs(5, 300, np.s_[10:20, 20:30]), rig_values)
    assert (run.kinds, run.fault) == ([], None)


def test_nan_makes_a_zone_blind_and_does_not_end_its_alarm():
    pairs = to_float_pairs(make_heat_pairs(40, 200))
    for raw_frame, _ in pairs[5:]:
        raw_frame[:, :90] = np.nan
    run = ZoneRun(HEAT_ZONE, pairs)
    assert run.kinds == ["hot", "zone_fault"]
    assert "NaN" in run.fault


@pytest.mark.parametrize("convert_pairs", [list, to_float_pairs])
@pytest.mark.parametrize("cluster_size", [1, 3])
def test_listed_dead_pixels_raise_nothing(convert_pairs, cluster_size):
    dead_pixels = [(30 + x, 50 + y) for x, y in np.ndindex(cluster_size, cluster_size)]
    roi = np.s_[50 : 50 + cluster_size, 30 : 30 + cluster_size]
    pairs = convert_pairs(make_heat_pairs(1) + make_heat_pairs(5, 300, roi))
    rig_values = {"ir": {"kelvin_per_count": 0.01, "dead_pixels": dead_pixels}}
    assert not ZoneRun(HEAT_ZONE, pairs, rig_values).events


def test_stuck_pixel_raises_nothing_but_a_distant_fire_of_one_pixel_does():
    pairs = make_heat_pairs(30, 300, np.s_[50, 30])
    assert not ZoneRun(HEAT_ZONE, pairs).events
    for index, (raw_frame, _) in enumerate(pairs):
        raw_frame[50, 30] += index % 5
    assert ZoneRun(HEAT_ZONE, pairs).kinds == ["hot"]


@pytest.mark.parametrize("is_shutter_sent", [False, True])
def test_shutter_does_not_end_a_heat_alarm(is_shutter_sent):
    shutter = make_raw_frame(has_scene=False) + 23_000, VISIBLE
    pause = [shutter] * 30 if is_shutter_sent else [shutter, *[(None, VISIBLE)] * 30, shutter]
    fire = make_heat_pairs(5, 200)
    assert "cooled" not in ZoneRun(HEAT_ZONE, fire + pause + fire).kinds
    assert ZoneRun(HEAT_ZONE, fire + [shutter] * 80).kinds == ["hot", "cooled"]


@pytest.mark.parametrize(
    ("zone", "expected_fault"),
    [(HEAT_ZONE | {"size_wh": (320, 240)}, None), (HEAT_ZONE, "size_wh")],
)
def test_registered_rig_measures_heat_before_the_visible_camera_connects(zone, expected_fault):
    zone = (
        zone if zone.get("size_wh") else zone | {"polygon": [(0, 0), (80, 0), (80, 119), (0, 119)]}
    )
    run = ZoneRun(zone, make_heat_pairs(5, 200, visible=None))
    assert run.kinds == ["hot"]
    assert expected_fault in run.fault if expected_fault else not run.fault


def test_zone_follows_a_change_of_resolution(blob_detector_path):
    pairs = [EMPTY_PAIR] * 3 + [render_people([], [BOX_B], size=(960, 720))] * 3
    run = ZoneRun(PERSON_ZONE, pairs, detect=blob_detector_path)
    assert (run.kinds, run.fault) == (["entered"], None)
    assert run.states[-1]["polygon"][2] == pytest.approx((478, 718))


def test_zone_outside_the_crop_is_blind_only_if_the_output_is_searched(blob_detector_path):
    arguments = PERSON_ZONE, [render_people([], [BOX_A])] * 3, {"alignment": RIGHT_ALIGNMENT}
    options = {"detect": blob_detector_path, "crop": True}
    run = ZoneRun(*arguments, **options)
    assert (run.kinds, run.fault) == (["entered"], None)
    assert "outside the image" in ZoneRun(*arguments, **options, detect_on="fused").fault


@pytest.mark.parametrize("brightness", [5, 120])
def test_alarm_stays_open_while_the_only_camera_that_saw_the_person_is_down(
    blob_detector_path, brightness
):
    thermal, visible = render_people([BOX_A], brightness=brightness)
    pairs = [(thermal, visible)] * 5 + [(None, visible)] * 40 + [(EMPTY_PAIR[0], visible)] * 30
    run = ZoneRun(PERSON_ZONE, pairs, detect=blob_detector_path)
    assert run.kinds == ["entered", "zone_fault", "zone_ok", "left"]
    assert run.events[1]["reason"] == "the thermal camera is lost"
    assert run.events[3]["time"] >= 6.5


def test_zone_that_only_the_visible_camera_covers_is_blind_in_the_dark(blob_detector_path):
    pairs = [EMPTY_PAIR, render_people(brightness=5)]
    run = ZoneRun(PERSON_ZONE, pairs, {"alignment": RIGHT_ALIGNMENT}, detect=blob_detector_path)
    assert not run.states[0]["fault"]
    assert "too dark" in run.fault


def test_one_more_person_increases_the_count_but_a_brief_box_does_not(blob_detector_path):
    one, two = render_people([BOX_A], [BOX_A]), render_people([BOX_A], [BOX_A, BOX_B])
    pairs = [one] * 15 + [two] * 2 + [one] * 15 + [two, two, two, one] * 10 + [one] * 40 + [two] * 9
    run = ZoneRun(PERSON_ZONE, pairs, detect=blob_detector_path)
    assert [(event["kind"], event["count"]) for event in run.events] == [
        ("entered", 1),
        ("count_increased", 2),
        ("count_increased", 2),
    ]
    assert 3.2 < run.events[1]["time"] < 4.3


def test_starved_detector_makes_the_zone_blind_and_never_ends_its_alarm(detector_path, monkeypatch):
    release_semaphore = threading.Semaphore(0)
    is_starved = False
    calls = []

    def detect_when_released(*arguments):
        calls.append(arguments)
        if is_starved:
            release_semaphore.acquire(timeout=5)
        return detect_blobs(*arguments)

    def generate_pairs():
        nonlocal is_starved
        while len(calls) < 6:
            yield render_people([BOX_A])
        monkeypatch.setattr(detection_worker, "MAX_INFERENCE_SECONDS", 0.01)
        monkeypatch.setattr(detection_worker, "MAX_UNTHROTTLED_SPEED", 6)
        is_starved = True
        for _ in range(3):
            yield from [EMPTY_PAIR] * 25
            release_semaphore.release()
        yield EMPTY_PAIR

    monkeypatch.setattr(Detector, "detect_batch", detect_when_released)
    run = ZoneRun(PERSON_ZONE, generate_pairs(), detect=detector_path, is_live=True)
    release_semaphore.release()
    assert run.kinds == ["entered", "zone_fault"]
    assert "the detector is down: it takes over" in run.fault


@pytest.mark.parametrize("seed", range(12))
def test_a_watching_zone_never_misses_and_an_alarm_never_ends_while_its_cause_remains(
    blob_detector_path, seed
):
    """The person or fire fills most of the zone, and is there while cameras and sizes change."""
    rng = np.random.default_rng(seed)
    left, top = rng.integers(0, 200), rng.integers(0, 130)
    polygon = [(left, top), (left + 80, top), (left + 80, top + 100), (left, top + 100)]
    is_heat = seed % 2
    zone = (HEAT_ZONE if is_heat else PERSON_ZONE) | {"polygon": polygon, "size_wh": (320, 240)}
    rig_values = {"ir": {"kelvin_per_count": 0.01}}
    if rng.random() < 0.4:
        rig_values["ir"]["masks"] = [[*rng.integers(0, 80, 2).tolist(), 70, 50]]
    is_aligned = rng.random() < 0.4
    if is_aligned:
        rig_values["alignment"] = RIGHT_ALIGNMENT
    box = np.array([left + 20, top + 25, left + 60, top + 75])
    thermal_box = (box - (160, 0, 160, 0)).clip(0) * (2, 1, 2, 1) if is_aligned else box
    pairs, phases = [], []
    for phase in range(8):
        is_lit = rng.random() < 0.6
        size = [(320, 240), (640, 480)][rng.integers(2)]
        visible_boxes = [box] if is_lit and not is_heat else []
        thermal, visible = render_people([thermal_box], visible_boxes, size, 120 if is_lit else 5)
        if is_heat:
            thermal = make_raw_frame(phase) + np.where(thermal > 150, 42_000, 22_000).astype(
                np.uint16
            )
        pairs += [
            (thermal if rng.random() < 0.7 else None, visible if rng.random() < 0.7 else None)
        ] * 25
        phases += range(25)
    run = ZoneRun(zone, pairs, rig_values, detect=blob_detector_path, size=(64, 48))
    assert not {"left", "cooled"} & set(run.kinds)
    for frames_since_change, state in zip(phases, run.states, strict=True):
        assert (state["state"] == "blind") == bool(state["fault"])
        if frames_since_change >= 2:
            assert state["alarms"] or state["fault"]
