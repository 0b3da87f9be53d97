"""The synthetic reference samples on which every engine must match the original model."""

from collections.abc import Callable

import cv2
import numpy as np

from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.image_ops import Image, resize_image
from duskfuse.runtime.inference.bundle import ModelTask, ReferenceSample

REFERENCE_SIZE_WH = (160, 128)
# The demo frame in which the pedestrian is most obscured by headlight glare.
GLARE_FRAME_INDEX = 225


def make_references(
    run_reference: Callable[[Image, Image], Image], task: ModelTask = "fusion"
) -> list[ReferenceSample]:
    """Return the synthetic pairs for `task`, each with the output of `run_reference`."""
    rng = np.random.default_rng(0)
    width, height = REFERENCE_SIZE_WH
    thermal = resize_image(render_demo_frame(20, is_thermal=True), REFERENCE_SIZE_WH)
    night_visible = resize_image(render_demo_frame(20, is_thermal=False), REFERENCE_SIZE_WH)
    day_visible = cv2.convertScaleAbs(cv2.pow(night_visible / 255, 0.35), alpha=255)
    # This image simulates a distant pedestrian against a dark sky.
    small_target_thermal = np.full_like(thermal, 60)
    small_target_thermal[20:30, 130:134] = 240
    # The glare pair is cropped, because resizing would reduce the pedestrian to a few pixels.
    glare_pair = tuple(
        render_demo_frame(GLARE_FRAME_INDEX, is_thermal)[200:328, 140:300]
        for is_thermal in (True, False)
    )
    black = np.zeros_like(night_visible)
    white = np.full_like(night_visible, 255)
    noise_thermal = rng.integers(0, 256, (height, width), np.uint8)
    noise_visible = rng.integers(0, 256, (height, width, 3), np.uint8)
    # The names are stored in bundles.
    pairs = {
        "night": (thermal, night_visible),
        "day, odd size": (thermal[:101, 3:134], day_visible[:101, 3:134]),
        "small warm target": (small_target_thermal, night_visible),
        "walker in glare": glare_pair,
        "black": (black[..., 0], black),
        "white": (white[..., 0], white),
        "noise": (noise_thermal, noise_visible),
    }
    if task == "parallax":
        for disparity_px in (5, 11):
            pairs[f"{disparity_px} px apart"] = np.roll(thermal, disparity_px, axis=1), day_visible
    references = []
    for name, pair in pairs.items():
        thermal, visible = (np.ascontiguousarray(image) for image in pair)
        references.append(ReferenceSample(name, thermal, visible, run_reference(thermal, visible)))
    return references
