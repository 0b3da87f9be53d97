"""Objects to composite into a scene: random shapes, and real targets from labeled pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from duskfuse.runtime.core.image_ops import (
    Array,
    Image,
    get_size_wh,
    resize_image,
    to_luma,
    to_uint8,
)
from duskfuse.training.augment import PixelBox, TrainingScene

# A labeled object counts as warm if it is this many gray levels above its thermal background.
MIN_THERMAL_CONTRAST = 15


class Cutout(NamedTuple):
    """An object to composite.

    Attributes:
        alpha_mask: The opacity, from 0 to 1.
        thermal_contrast: The thermal intensity above the background, scaled to a mean of about 1.
        visible: The BGR texture of a real target, or None for a random shape.
    """

    alpha_mask: Image
    thermal_contrast: Image
    visible: Image | None = None

    def resize_to_height(self, height: int) -> "Cutout":
        """Return a copy that is `height` pixels high and at most twice as wide."""
        width = max(3, round(height * self.alpha_mask.shape[1] / self.alpha_mask.shape[0]))
        size_wh = min(width, 2 * height), height
        return Cutout(
            resize_image(self.alpha_mask, size_wh),
            resize_image(self.thermal_contrast, size_wh),
            None if self.visible is None else resize_image(self.visible, size_wh),
        )

    def change_pose(self, rng: Generator) -> "Cutout":
        """Return a widened and rotated copy, like a person who crouches, leans or lies."""
        size_wh = np.array(get_size_wh(self.alpha_mask))
        rotation = cv2.getRotationMatrix2D((0, 0), rng.normal(0, 35), 1)[:, :2]
        linear = rotation @ np.diag([rng.uniform(1, 1.5), rng.uniform(0.6, 1)])
        output_size = np.ceil(np.abs(linear) @ size_wh).astype(int)
        affine = np.column_stack([linear, (output_size - linear @ size_wh) / 2])

        def warp(image: Image, border_mode: int = cv2.BORDER_CONSTANT) -> Image:
            return cv2.warpAffine(image, affine, output_size.tolist(), borderMode=border_mode)

        visible = None if self.visible is None else warp(self.visible, cv2.BORDER_REPLICATE)
        return Cutout(warp(self.alpha_mask), warp(self.thermal_contrast), visible)


def get_box_slices(box: PixelBox, margin: int) -> tuple[slice, slice]:
    """Return the row and column slices of `box`, expanded by `margin` pixels."""
    left, top, right, bottom = box
    return np.s_[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]


def estimate_background_level(image: Image, box: PixelBox, percentile: float = 50) -> float:
    """Return the `percentile` of `image` on a rectangle 4 pixels outside `box`."""
    patch = image[get_box_slices(box, 4)]
    perimeter = np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]])
    return float(np.sort(perimeter)[int(len(perimeter) * percentile / 100)])


def extract_cutouts(scene: TrainingScene) -> Iterator[Cutout]:
    """Yield each target of `scene` that is tall and warm enough to segment from its background."""
    for box in scene.targets:
        roi = get_box_slices(box, 2)
        background = estimate_background_level(scene.thermal, box)
        heat = np.maximum(scene.thermal[roi].astype(np.float32) - background, 0)
        peak_heat = float(np.percentile(heat, 90))
        if len(heat) >= 24 and peak_heat > 2 * MIN_THERMAL_CONTRAST:
            alpha_mask = np.clip((heat / peak_heat - 0.15) / 0.25, 0, 1)
            heat *= alpha_mask
            thermal_contrast = heat * (alpha_mask.sum() / heat.sum())
            yield Cutout(alpha_mask, thermal_contrast, scene.visible[roi].copy())


def make_random_cutout(height: int, rng: Generator) -> Cutout:
    """Return an ellipse, a rectangle or an irregular polygon that is about `height` pixels high.

    Most shapes have the aspect ratio of a standing person.
    """
    is_upright = rng.random() < 0.7
    aspect_ratio = rng.uniform(0.25, 0.5) if is_upright else rng.uniform(0.5, 1.5)
    width = max(3, round(height * aspect_ratio))
    vertex_count = int(rng.choice([32, 4, 9], p=[0.5, 0.2, 0.3]))
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + np.pi / 4
    radius = {32: 1, 4: 1.4, 9: rng.uniform(0.55, 1.05, vertex_count)}[vertex_count]
    vertices = np.column_stack([np.cos(angles) * radius * width, np.sin(angles) * radius * height])
    canvas = np.zeros((height + 4, width + 4), np.uint8)
    # The factor 8 halves the coordinates and converts them to fixed point with 4 fractional bits.
    fixed_point_vertices = (vertices + (width + 3, height + 3)) * 8
    cv2.fillPoly(canvas, [fixed_point_vertices.astype(np.int32)], (255,), cv2.LINE_8, shift=4)
    alpha_mask = cv2.GaussianBlur(canvas.astype(np.float32) / 255, (0, 0), rng.uniform(0.5, 1.1))
    return Cutout(alpha_mask, alpha_mask)


def sample_cutout(
    cutouts: Sequence[Cutout],
    real_probability: float,
    scene_size: int,
    rng: Generator,
    min_height: int = 10,
) -> Cutout:
    """Return one of `cutouts` with probability `real_probability`, or else a random shape.

    The height is random, at least `min_height`, and fits in a scene of `scene_size` pixels.
    """
    height = round(np.exp(rng.uniform(np.log(min_height), np.log(0.6 * scene_size))))
    if cutouts and rng.random() < real_probability:
        cutout = cutouts[int(rng.integers(len(cutouts)))]
        return cutout.resize_to_height(min(round(1.3 * height), scene_size - 8))
    return make_random_cutout(height, rng)


def get_cutout_box(cutout: Cutout, center: Array, scene_size: int) -> PixelBox:
    """Return the box of `cutout` around `center`, shifted into a square of `scene_size` pixels."""
    size_wh = np.array(get_size_wh(cutout.alpha_mask))
    origin = np.clip(center - size_wh // 2, 0, scene_size - size_wh)
    return (*origin.tolist(), *(origin + size_wh).tolist())


def composite_cutout(background: Image, cutout: Cutout, rng: Generator) -> Image:
    """Blend `cutout` over the BGR patch `background`, matching the patch's illumination."""
    foreground = np.zeros_like(background) if cutout.visible is None else cutout.visible
    # Without this offset, brightening a nighttime cutout would oversaturate its colors.
    foreground = foreground + np.float32(30)
    foreground_mean = np.average(foreground.mean(axis=2), weights=cutout.alpha_mask)
    # Most clothing is darker than the street.
    relative_luma = rng.uniform(0.15, 0.8) if rng.random() < 0.7 else rng.uniform(0.8, 1.6)
    foreground = foreground * (relative_luma * to_luma(background).mean() / foreground_mean)
    return to_uint8(background + cutout.alpha_mask[..., None] * (foreground - background))


def paste_target(scene: TrainingScene, cutouts: Sequence[Cutout], rng: Generator) -> TrainingScene:
    """Return `scene` with one more labeled target, unless the sampled target is too large.

    The target is one of `cutouts`, or a random shape if `cutouts` is empty.
    """
    height, width = scene.thermal.shape
    cutout = sample_cutout(cutouts, 1, min(height, width, 320), rng)
    if rng.random() < 0.3:
        cutout = cutout.change_pose(rng)
    cutout_height, cutout_width = cutout.alpha_mask.shape
    if cutout_width > width or cutout_height > height:
        return scene
    left = int(rng.integers(width - cutout_width + 1))
    top = int(rng.integers(height - cutout_height + 1))
    box = left, top, left + cutout_width, top + cutout_height
    roi = get_box_slices(box, 0)
    thermal = scene.thermal.copy()
    visible = scene.visible.copy()
    background = estimate_background_level(thermal, box)
    amplitude = rng.uniform(25, 170) * min(1, (275 - background) / 170)
    thermal[roi] = to_uint8(
        thermal[roi]
        + cutout.alpha_mask * (background - thermal[roi])
        + amplitude * cutout.thermal_contrast
    )
    visible[roi] = composite_cutout(visible[roi], cutout, rng)
    return replace(scene, thermal=thermal, visible=visible, targets=[*scene.targets, box])
