"""A privacy mask covers its region at any resolution."""

import cv2
import numpy as np
import pytest

from duskfuse import Pipeline
from duskfuse.runtime.cameras.rig import Rig

THERMAL = np.zeros((120, 160), np.uint8)
MASK = 200, 40, 60, 50
ALIGNMENT = {
    "rgb_from_ir": [[2, 0, 0], [0, 2, 0], [0, 0, 1]],
    "ir_size_wh": [160, 120],
    "rgb_size_wh": [320, 240],
}


def render_visible(size, rows=np.s_[:]):
    """Return the `rows` of a 320x240 scene that is white only inside `MASK`, resized to `size`."""
    image = np.zeros((240, 320, 3), np.uint8)
    image[41:89, 201:259] = 255
    return cv2.resize(image[rows], size)


@pytest.mark.parametrize(
    ("size", "rows"),
    [
        ((960, 720), np.s_[:]),
        ((160, 120), np.s_[:]),
        ((640, 360), np.s_[:]),
        ((640, 360), np.s_[30:210]),
    ],
)
@pytest.mark.parametrize("masks_size_wh", [None, (320, 240)])
def test_mask_follows_a_scaled_stretched_or_cropped_frame(size, rows, masks_size_wh):
    rig = Rig(rgb={"masks": [MASK], "masks_size_wh": masks_size_wh})
    pipeline = Pipeline(rig, registered=True)
    if not masks_size_wh:
        assert not pipeline.push(THERMAL, render_visible((320, 240))).bgr.any()
    assert not pipeline.push(THERMAL, render_visible(size, rows)).bgr.any()


def test_mask_without_a_size_covers_both_the_aligned_and_the_first_size(caplog):
    visible = render_visible((640, 480))
    visible[41:89, 201:259] = 255
    frame = Pipeline(Rig(rgb={"masks": [MASK]}, alignment=ALIGNMENT)).push(THERMAL, visible)
    assert not frame.bgr.any()
    assert "masks_size_wh" in caplog.text


def test_restarted_stream_keeps_the_size_of_the_first_run():
    rig = Rig(rgb={"masks": [MASK]}).with_default_mask_sizes({"visible": (320, 240)})
    assert not Pipeline(rig, registered=True).push(THERMAL, render_visible((640, 480))).bgr.any()
