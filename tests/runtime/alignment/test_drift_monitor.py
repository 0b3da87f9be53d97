"""Detection and correction of extrinsic drift, on simulated time."""

from itertools import cycle, islice

import cv2
import numpy as np
import pytest

from benchmarks.rigs import draw_text_overlay
from duskfuse import Pipeline
from duskfuse.runtime.alignment.geometry import make_identity_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.image_ops import resize_image, to_uint8
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from tests.helpers import make_noise_image

VGA = 640, 480
QVGA = 320, 240
VISIBLE_CENTER = [[320, 240]]
IDENTITY_ALIGNMENT = make_identity_alignment(QVGA, VGA)


@pytest.fixture(scope="module")
def clip_pairs(data_directory):
    """Every 15th (QVGA thermal, VGA BGR) pair of three real clips, by clip name."""

    def read_pairs(name):
        directory = data_directory / "m3svd" / name
        pairs = PairSampler(directory / "ir.mp4", directory / "vi.mp4").iter_unaligned_pairs()
        return [
            (resize_image(thermal.image, QVGA), visible.image)
            for thermal, visible in islice(pairs, 0, None, 15)
        ]

    return {name: read_pairs(name) for name in ("stairs", "scooters", "smoke")}


def shift_thermal(pairs, width_fraction=0.15):
    """Translate each thermal image of `pairs` to the right by `width_fraction` of its width."""
    translation = np.array([[1, 0, width_fraction * QVGA[0]], [0, 1, 0]])
    return [
        (cv2.warpAffine(thermal, translation, QVGA, borderMode=cv2.BORDER_REFLECT), visible)
        for thermal, visible in pairs
    ]


class DriftSimulation:
    """An aligned pipeline on simulated time, at one frame per second."""

    def __init__(self):
        self.pipeline = Pipeline(Rig(alignment=IDENTITY_ALIGNMENT), is_live=False)
        self.timestamp = 0
        self.latest_frame = None

    def push_pairs(self, pairs, duration_seconds):
        """Loop over `pairs` for `duration_seconds`, and return each frame's alignment state."""
        states = []
        for pair in islice(cycle(pairs), duration_seconds):
            self.timestamp += 1
            self.latest_frame = self.pipeline.push(*pair, self.timestamp)
            states.append(self.pipeline.get_status()["alignment"]["state"])
        return states


@pytest.mark.parametrize("width_fraction", [0.03, 0.15])
def test_realigns_after_camera_shift_and_restores_alignment_after_return(
    clip_pairs, width_fraction, caplog
):
    simulation = DriftSimulation()
    pairs = clip_pairs["stairs"]
    assert set(simulation.push_pairs(pairs, 10)) == {"ok"}
    assert simulation.push_pairs(shift_thermal(pairs, width_fraction), 25)[-1] == "realigned"
    thermal_center = simulation.latest_frame.to_thermal(VISIBLE_CENTER)[0]
    assert thermal_center == pytest.approx((160 + width_fraction * 320, 120), abs=1.5)
    assert caplog.text.count("A camera has moved") == 1
    assert simulation.push_pairs(pairs, 25)[-1] == "ok"
    assert simulation.pipeline.alignment is IDENTITY_ALIGNMENT


def test_shift_in_darkness_is_detected_once_scene_is_lit(clip_pairs):
    simulation = DriftSimulation()
    shifted_pairs = shift_thermal(clip_pairs["stairs"])
    dark_pairs = [
        (thermal, make_noise_image(480, 640, 3, seed=index) // 32)
        for index, (thermal, _) in enumerate(shifted_pairs)
    ]
    assert set(simulation.push_pairs(dark_pairs, 60)) == {"ok"}
    assert simulation.push_pairs(shifted_pairs, 30)[-1] == "realigned"


def test_fusion_stops_while_cameras_show_different_scenes(clip_pairs):
    simulation = DriftSimulation()
    thermal, visible = clip_pairs["stairs"][0]
    unrelated_thermal, _ = clip_pairs["scooters"][0]
    simulation.push_pairs([(thermal, visible)], 5)
    assert simulation.push_pairs([(unrelated_thermal, visible)], 25)[-1] == "knocked"
    assert not simulation.latest_frame.aligned
    assert simulation.push_pairs([(thermal, visible)], 4)[-1] == "ok"
    assert simulation.latest_frame.aligned


def test_low_light_smoke_text_and_pedestrians_cause_no_false_alarm(clip_pairs):
    simulation = DriftSimulation()
    rng = np.random.default_rng(0)
    for name in ("smoke", "scooters", "stairs"):
        assert set(simulation.push_pairs(clip_pairs[name], 40)) == {"ok"}
    for gain in (0.3, 0.08, 0.02, 0):
        dim_pairs = [
            (thermal.copy(), to_uint8(rng.normal(visible * gain + 9, 3)))
            for thermal, visible in clip_pairs["stairs"]
        ]
        for seconds, pair in enumerate(dim_pairs):
            for image in pair:
                draw_text_overlay(image, seconds, 2)
        assert set(simulation.push_pairs(dim_pairs, 30)) == {"ok"}


def test_unconfirmed_manual_alignment_is_not_replaced(clip_pairs):
    simulation = DriftSimulation()
    manual_alignment = make_identity_alignment(QVGA, VGA)
    simulation.pipeline.alignment = manual_alignment
    # A rig file's alignment would be replaced within this duration.
    assert set(simulation.push_pairs(shift_thermal(clip_pairs["stairs"]), 40)) == {"ok"}
    assert simulation.pipeline.alignment is manual_alignment
