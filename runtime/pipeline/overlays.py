"""Banners, text, detection boxes, and the fallback images for frames that cannot be fused."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from anyascii import anyascii

from duskfuse.runtime.core import yuv
from duskfuse.runtime.core.frames import Detection, Registration, State
from duskfuse.runtime.core.image_ops import (
    Image,
    Size,
    fit_size,
    get_size_wh,
    letterbox_image,
    resize_image,
    to_bgr,
)
from duskfuse.runtime.pipeline.stage import FrameContext

RED_BGR = 30, 30, 200
AMBER_BGR = 0, 120, 210
GREEN_BGR = 160, 224, 111
WHITE_BGR = 255, 255, 255
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_banner(image: Image, text: str, background_color: tuple[int, int, int] = RED_BGR) -> None:
    """Draw `text` on a strip of `background_color` along the top of `image`, in place."""
    height, width = image.shape[:2]
    banner_height = max(8, height // 14)
    (text_width, text_height), _ = cv2.getTextSize(text, FONT, 1, 2)
    scale = min(0.55 * banner_height / text_height, 0.94 * width / text_width)
    image[:banner_height] = background_color
    left = round((width - scale * text_width) / 2)
    baseline_y = round((banner_height + 0.8 * scale * text_height) / 2)
    thickness = max(1, round(2 * scale))
    cv2.putText(image, text, (left, baseline_y), FONT, scale, WHITE_BGR, thickness, cv2.LINE_AA)


def render_degraded_image(context: FrameContext) -> Image:
    """Return the remaining camera's image or a no-signal image, with the faults in a banner."""
    width, height = context.output_size
    states = {"THERMAL": context.thermal_state, "VISIBLE": context.visible_state}
    faults = ", ".join(f"{name} {state}" for name, state in states.items() if state != State.OK)
    if context.visible or context.thermal:
        image = letterbox_image(_render_remaining_camera(context), context.output_size).copy()
        camera_name = "VISIBLE" if context.visible else "THERMAL"
        draw_banner(image, f"{camera_name} ONLY: {faults}".upper())
    else:
        image = np.full((height, width, 3), 40, np.uint8)
        draw_banner(image[height // 2 - height // 28 :], f"NO SIGNAL: {faults}".upper())
    return image


def _render_remaining_camera(context: FrameContext) -> Image:
    if context.visible:
        return context.visible.image[context.crop]
    assert context.thermal
    if not context.registration:
        return to_bgr(context.thermal.image)
    return to_bgr(render_aligned_thermal(context.thermal.image, context.registration)[context.crop])


def render_aligned_thermal(thermal: Image, registration: Registration) -> Image:
    """Return `thermal` warped to the visible frame, with its border feathered to black."""
    warped = registration.warp_thermal(thermal)
    alpha_mask = registration.get_alpha_mask()
    return warped if alpha_mask is None else cv2.multiply(warped, alpha_mask, scale=1 / 255)


class TextOverlay:
    """White text on a black box in the bottom left corner of an image.

    Args:
        text: ASCII text.
        size: The image's size.
        height_divisor: The image's height divided by the text's height. The text is at least 9 px
            high, unless it must shrink to fit the image's width.

    Attributes:
        box_size: The size of the black box.
    """

    def __init__(self, text: str, size: Size, height_divisor: int = 45) -> None:
        width, height = size
        (unscaled_width, unscaled_height), _ = cv2.getTextSize(text, FONT, 1, 2)
        target_height = max(9, height / height_divisor)
        self._scale = min(target_height / unscaled_height, 0.94 * width / unscaled_width)
        self._thickness = max(1, round(1.6 * self._scale))
        (text_width, ascent), descent = cv2.getTextSize(text, FONT, self._scale, self._thickness)
        padding = max(2, ascent // 3)
        self.box_size = text_width + 2 * padding, ascent + descent + 2 * padding
        self._image_width = width
        self._text = text
        self._origin = padding, height - padding - descent

    def get_box_region(self, plane: Image) -> Image:
        """Return a view of the box's pixels in `plane`, which may be a subsampled chroma plane."""
        subsampling = self._image_width // plane.shape[1]
        box_width, box_height = self.box_size
        return plane[-box_height // subsampling :, : box_width // subsampling]

    def draw_text(self, bgr_or_yuv: Sequence[Image]) -> None:
        """Draw in place on `bgr_or_yuv`: one BGR image, or limited-range luma and its chroma."""
        image, *chroma_planes = bgr_or_yuv
        for plane in chroma_planes:
            self.get_box_region(plane)[:] = yuv.NEUTRAL_CHROMA
        self.get_box_region(image)[:] = yuv.LIMITED_RANGE_BLACK if chroma_planes else 0
        color = (yuv.LIMITED_RANGE_WHITE,) * 3 if chroma_planes else WHITE_BGR
        cv2.putText(
            image, self._text, self._origin, FONT, self._scale, color, self._thickness, cv2.LINE_AA
        )


def draw_detections(image: Image, detections: Iterable[Detection]) -> None:
    """Draw the box and class name of each of `detections` on `image`, in place."""
    scale = max(0.4, len(image) / 1100)
    thickness = round(2 * scale)
    for name, _, box, *_ in detections:
        left, top, right, bottom = map(round, box)
        cv2.rectangle(image, (left, top), (right, bottom), GREEN_BGR, thickness)
        origin = left, max(top - 4, round(22 * scale))
        cv2.putText(image, anyascii(name), origin, FONT, scale, GREEN_BGR, thickness, cv2.LINE_AA)


def render_thermal_inset(visible: Image, thermal: Image) -> Image:
    """Return a copy of `visible` with a banner, and with `thermal` as an inset.

    This replaces fusion for unaligned cameras, where fusion would show people at wrong positions.
    """
    image = visible.copy()
    height, width = visible.shape[:2]
    inset_size = fit_size(get_size_wh(thermal), (width * 2 // 5, height * 2 // 5))
    inset = to_bgr(resize_image(thermal, inset_size))
    inset_height, inset_width = inset.shape[:2]
    cv2.rectangle(inset, (0, 0), (inset_width - 1, inset_height - 1), AMBER_BGR, 3)
    image[-inset_height:, -inset_width:] = inset
    draw_banner(image, "NOT ALIGNED: THERMAL IS IN THE INSET", AMBER_BGR)
    return image
