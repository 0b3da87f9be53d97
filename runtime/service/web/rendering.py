"""Rendering of the views of a frame that the web UI can request."""

from collections.abc import Callable

import cv2
import numpy as np

from duskfuse.runtime.alignment.geometry import make_centered_alignment
from duskfuse.runtime.alignment.warp import HomographyRegistration, render_edge_overlay
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.geometry import Roi, make_scale_matrix
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh, limit_size, resize_image
from duskfuse.runtime.pipeline.overlays import render_aligned_thermal

MAX_EDGE_VIEW_SIZE_WH = 960, 960


def _warp_to_output(image: Image, frame: Frame, size: Size) -> Image:
    """Crop `image`, which covers the full visible frame, like `frame.fused`; resize to `size`."""
    image_from_result = frame.camera_from_output @ make_scale_matrix(frame.size, size)
    scaled_size = np.maximum(get_size_wh(image) / image_from_result.diagonal()[:2], 1).round()
    scaled = resize_image(image, (int(scaled_size[0]), int(scaled_size[1])))
    scaled_from_image = make_scale_matrix(get_size_wh(scaled), get_size_wh(image))
    scaled_from_result = scaled_from_image @ image_from_result
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(scaled, scaled_from_result[:2], size, flags=flags)


def _downscale_to_fit(image: Image | None, max_size: Size) -> Image:
    assert image is not None
    return resize_image(image, limit_size(get_size_wh(image), max_size))


def _render_fused(frame: Frame, max_size: Size) -> Image:
    return _downscale_to_fit(frame.fused, max_size)


def _render_thermal(frame: Frame, max_size: Size) -> Image:
    assert frame.thermal and frame.registration
    aligned_thermal = render_aligned_thermal(frame.thermal.image, frame.registration)
    return _warp_to_output(aligned_thermal, frame, limit_size(frame.size, max_size))


def _render_visible(frame: Frame, max_size: Size) -> Image:
    assert frame.visible
    return _warp_to_output(frame.visible.image, frame, limit_size(frame.size, max_size))


def _render_edges(frame: Frame, max_size: Size) -> Image:
    assert frame.thermal and frame.visible
    sizes = frame.thermal.size, frame.visible.size
    registration = frame.registration or HomographyRegistration(
        make_centered_alignment(*sizes), *sizes
    )
    view_size = limit_size(limit_size(frame.visible.size, MAX_EDGE_VIEW_SIZE_WH), max_size)
    roi = Roi(0, 0, *frame.visible.size, view_size)
    thermal = registration.warp_thermal(frame.thermal.image, roi)
    return render_edge_overlay(thermal, resize_image(frame.visible.image, view_size))


def _render_unwarped_thermal(frame: Frame, max_size: Size) -> Image:
    return _downscale_to_fit(frame.thermal.image if frame.thermal else None, max_size)


def _render_unwarped_visible(frame: Frame, max_size: Size) -> Image:
    return _downscale_to_fit(frame.bgr, max_size)


# The keys are the values of the `views` query parameter.
VIEW_RENDERERS: dict[str, Callable[[Frame, Size], Image]] = {
    "fused": _render_fused,
    "ir": _render_thermal,
    "rgb": _render_visible,
    "edges": _render_edges,
    "own-ir": _render_unwarped_thermal,
    "own-rgb": _render_unwarped_visible,
}
# These views require both cameras, but no alignment.
ALIGNMENT_VIEWS = {"edges", "own-ir", "own-rgb"}


def select_available_views(frame: Frame, views: tuple[str, ...]) -> tuple[str, ...]:
    """Return `views` if `frame` can provide them, and otherwise only the "fused" view.

    During a fault, that view has a warning banner, which no second view may cover.
    """
    are_alignment_views = frame.thermal and frame.visible and ALIGNMENT_VIEWS.issuperset(views)
    return views if frame.aligned or are_alignment_views else ("fused",)


def render_jpeg(frame: Frame, view: str, max_size_px: int) -> bytes:
    """Encode `view` of `frame` as a JPEG whose width and height are at most `max_size_px`."""
    quality = 85 if max_size_px > 640 else 70
    image = VIEW_RENDERERS[view](frame, (max_size_px, max_size_px))
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
