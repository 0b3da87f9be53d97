"""A replacement for a detector's inference that finds several objects, in either camera."""

import cv2
import numpy as np

from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.core.image_ops import to_bgr

VISIBLE_SIZE = 320, 240


def detect_blobs(detector, images, time=0):
    """Replace `Detector.detect_batch`: a person is a red blob, or a dark blob in a gray image."""
    batch = []
    for image in images:
        bgr = to_bgr(image)
        mask = image < 70 if image.ndim == 2 else (bgr[..., 2] > 200) & (bgr[..., 0] < 60)
        statistics = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:].tolist()
        boxes = [(x, y, x + width, y + height) for x, y, width, height, _ in statistics]
        batch.append([Detection("person", 0.9, box, time) for box in boxes])
    return batch


def render_people(thermal_boxes=(), visible_boxes=(), size=VISIBLE_SIZE, brightness=120):
    """Return a 160x120 thermal image and a visible image of `size`, with people at the boxes.

    The boxes are in pixels of `VISIBLE_SIZE`.
    """
    thermal = np.full(VISIBLE_SIZE[::-1], 60, np.uint8)
    visible = np.full((*VISIBLE_SIZE[::-1], 3), brightness, np.uint8)
    for left, top, right, bottom in thermal_boxes:
        thermal[top:bottom, left:right] = 240
    for left, top, right, bottom in visible_boxes:
        visible[top:bottom, left:right] = 0, 0, 255
    return cv2.resize(thermal, (160, 120)), cv2.resize(
        visible, size, interpolation=cv2.INTER_NEAREST
    )
