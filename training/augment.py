"""Data augmentations that turn a registered pair into a square training crop."""

import math
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.random import Generator

from duskfuse.runtime.core.image_ops import (
    Image,
    get_size_wh,
    resize_image,
    to_bgr,
    to_luma,
    to_uint8,
)

PixelBox = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


@dataclass(frozen=True)
class TrainingScene:
    """A registered pair and its annotations.

    Attributes:
        thermal: The HxW thermal image.
        visible: The HxWx3 BGR image.
        targets: The boxes of labeled objects that must be salient in the fused image.
        non_target_mask: 1 on labeled objects that are not targets, such as cars, and 0 elsewhere.
        occlusion: How much synthetic weather obscures `visible`, from 0 to 1.
        has_glare: Whether `occlusion` is caused by glare.
        visible_noise_sigma: The sensor noise to add to `visible` for the model's input only, in
            gray levels, so that losses can compare with the clean image.
    """

    thermal: Image
    visible: Image
    targets: list[PixelBox] = field(default_factory=list)
    non_target_mask: Image | None = None
    occlusion: Image | float = 0.0
    has_glare: bool = False
    visible_noise_sigma: float = 0.0


def augment_plain(
    scene: TrainingScene, crop_size: int, rng: Generator, zoom: float = 1
) -> TrainingScene:
    """Crop one random square from both images, and flip it horizontally with probability 0.5.

    The square is `crop_size * zoom` pixels wide, if that fits, and is resized to `crop_size`.
    """
    height, width = scene.thermal.shape
    roi_size = min(round(crop_size * zoom), height, width)
    top = rng.integers(height - roi_size + 1)
    left = rng.integers(width - roi_size + 1)
    # Targets are small, so a uniformly sampled crop would rarely contain one.
    if scene.targets and rng.random() < 0.6:
        box = scene.targets[rng.integers(len(scene.targets))]
        center = np.add(box[:2], box[2:]) / 2
        origin = center - roi_size * rng.uniform(0.15, 0.85, 2)
        left, top = np.clip(origin, 0, (width - roi_size, height - roi_size)).astype(int)
    roi = np.s_[top : top + roi_size, left : left + roi_size]
    boxes = (np.reshape(scene.targets, (-1, 4)) - (left, top, left, top)) * crop_size / roi_size
    is_flipped = rng.random() < 0.5
    if is_flipped:
        boxes[:, [0, 2]] = crop_size - boxes[:, [2, 0]]

    def crop_image(image: Image) -> Image:
        crop = resize_image(image[roi], (crop_size, crop_size))
        return cv2.flip(crop, 1) if is_flipped else crop

    clipped_boxes = boxes.round().clip(0, crop_size).astype(int).tolist()
    targets = [tuple(box) for box in clipped_boxes if min(box[2] - box[0], box[3] - box[1]) >= 3]
    non_target_mask = None if scene.non_target_mask is None else crop_image(scene.non_target_mask)
    return TrainingScene(
        crop_image(scene.thermal), crop_image(scene.visible), targets, non_target_mask
    )


def augment_medical(scene: TrainingScene, crop_size: int, rng: Generator) -> TrainingScene:
    """Apply MSML-DenseXmer's random affine transform, then crop to `crop_size`.

    The transform rotates by up to 20 degrees, and scales, shears and translates by up to 10%. It
    uses nearest-neighbor interpolation.
    """
    size_wh = get_size_wh(scene.thermal)
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-20, 20), rng.uniform(0.9, 1.1))[:, :2]
    linear = rotation @ [[1, rng.uniform(-0.1, 0.1)], [0, 1]]
    affine = np.column_stack([linear, size_wh * rng.uniform(0.4, 0.6, 2) - linear @ size_wh / 2])
    thermal, visible = (
        cv2.warpAffine(image, affine, size_wh, None, cv2.INTER_NEAREST, cv2.BORDER_REPLICATE)
        for image in (scene.thermal, scene.visible)
    )
    return augment_plain(TrainingScene(thermal, visible), crop_size, rng)


def augment_weather(scene: TrainingScene, crop_size: int, rng: Generator) -> TrainingScene:
    """Crop to `crop_size`, and simulate cameras and adverse conditions that the dataset lacks."""
    zoom = 1 if rng.random() < 0.35 else np.exp(rng.uniform(np.log(0.35), np.log(2)))
    scene = augment_plain(scene, crop_size, rng, zoom)
    size_wh = crop_size, crop_size
    thermal = jitter_tone_curve(scene.thermal, rng)
    visible = jitter_tone_curve(scene.visible, rng)
    if rng.random() < 0.25:
        thermal = _stretch_contrast(thermal, rng)
    if rng.random() < 0.15:  # Sharp real texture must not be mistaken for noise.
        visible = visible + rng.uniform(0.5, 3) * (visible - cv2.GaussianBlur(visible, (0, 0), 1.5))
        visible = visible.clip(0, 255)
    elif rng.random() < 0.12:
        visible = _add_foliage(visible, rng)
    if rng.random() < 0.1:  # monochrome visible camera
        visible = to_bgr(to_luma(visible))
    if rng.random() < 0.1:  # low-resolution thermal sensor
        sensor_size = round(crop_size / rng.uniform(1.5, 4))
        thermal = resize_image(resize_image(thermal, (sensor_size, sensor_size)), size_wh)
    if rng.random() < 0.1:  # registration error
        translation = np.column_stack([np.eye(2), rng.integers(-2, 3, 2).astype(float)])
        thermal = cv2.warpAffine(thermal, translation, size_wh, borderMode=cv2.BORDER_REFLECT)
    scene = replace(scene, thermal=thermal)
    if rng.random() < 0.15:
        scene = _add_border(scene, rng)
    thermal = scene.thermal

    occlusion = scene.occlusion
    weather_draw = rng.random()
    if weather_draw < 0.17:
        visible, occlusion = add_smoke(visible, rng)
    elif weather_draw < 0.26:  # fire or sun-heated ground
        thermal = thermal + (rng.uniform(120, 255) - thermal) * make_cloud_mask(crop_size, rng)
    elif weather_draw < 0.32:  # night
        exposure = rng.uniform(0.1, 0.4) ** 2
        noise = rng.standard_normal(visible.shape, np.float32) * rng.uniform(0, 1.5)
        visible = visible * exposure + rng.uniform(0, 10) + noise
        occlusion = 1 - 3 * exposure
    elif weather_draw < 0.51:
        exposure = 1 if rng.random() < 0.6 else rng.uniform(0.1, 1)
        visible, occlusion = _add_glare(visible * exposure, rng)
        scene = replace(scene, has_glare=True)
    elif weather_draw < 0.57:  # a starved sensor at a high gain
        exposure = rng.uniform(0, 0.5) ** 2
        sigma = rng.uniform(3, 15)
        pedestal = rng.uniform(5, 180) * (1 - 0.5 * make_cloud_mask(crop_size, rng, (0, 1)))
        visible = visible * exposure + pedestal[..., None]
        occlusion = max(1 - 30 * exposure / sigma, 0)
        scene = replace(scene, visible_noise_sigma=sigma)
    return replace(scene, thermal=to_uint8(thermal), visible=to_uint8(visible), occlusion=occlusion)


def _stretch_contrast(thermal: Image, rng: Generator) -> Image:
    """Simulate a camera whose AGC uses most of the range, and may saturate on people."""
    low, high = np.percentile(thermal[::4, ::4], (2, rng.uniform(97, 100)))
    gain = min(rng.uniform(170, 260) / max(high - low, 1), 3.5)
    return ((thermal - low) * gain + rng.uniform(0, 50)).clip(0, 255).astype(np.float32)


def _add_foliage(visible: Image, rng: Generator) -> Image:
    """Multiply part of `visible` by a dense texture, which unlike noise varies at every scale."""
    size = len(visible)

    def make_octave(period_px: float) -> Image:
        grid = rng.standard_normal((round(size / period_px),) * 2, np.float32)
        return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)

    decay = rng.uniform(0.1, 0.6)
    texture = sum(make_octave(period_px) / period_px**decay for period_px in (1.3, 2, 4, 8, 16))
    amplitude = rng.uniform(0.12, 0.4) * (1 + 0.3 * make_octave(10)) * make_cloud_mask(size, rng)
    mean = cv2.blur(visible, (25, 25)) if rng.random() < 0.5 else visible
    return (np.minimum(mean, 150) * np.exp(amplitude * texture)[..., None]).clip(0, 255)


def _add_border(scene: TrainingScene, rng: Generator) -> TrainingScene:
    """Fill one or two thermal margins with black or white, unless that would hide a target.

    The strip beside a margin becomes a non-target, because it looks warmer than its surroundings.
    """
    is_border = np.zeros(scene.thermal.shape, np.uint8)
    for quarter_turns in rng.integers(4, size=2):
        np.rot90(is_border, quarter_turns)[: round(2 * 20 ** rng.random())] = 1
    if any(is_border[top:bottom, left:right].any() for left, top, right, bottom in scene.targets):
        return scene
    thermal = np.where(is_border, np.float32(0 if rng.random() < 0.85 else 255), scene.thermal)
    non_target_mask = cv2.dilate(is_border, np.ones((41, 41), np.uint8))
    if scene.non_target_mask is not None:
        non_target_mask = np.maximum(non_target_mask, scene.non_target_mask)
    return replace(scene, thermal=thermal, non_target_mask=non_target_mask)


def jitter_tone_curve(image: Image, rng: Generator) -> Image:
    """Convert uint8 `image` to float32, and randomize its range and gamma with probability 0.5."""
    if rng.random() < 0.5:
        return image.astype(np.float32)
    black = 70 * rng.random() ** 3
    white = 255 - 90 * rng.random() ** 3
    if rng.random() < 0.25:  # higher gain than the original camera
        white = rng.uniform(255, 420)
    lut = black + (white - black) * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.5, 0.5))
    return cv2.LUT(image, lut.clip(0, 255).astype(np.float32))


def make_cloud_mask(
    size: int, rng: Generator, density_range: tuple[float, float] = (0.5, 1.6)
) -> Image:
    """Return a `size` x `size` alpha mask of low-frequency noise, with values from 0 to 1.

    The mean of the noise before clipping is drawn from `density_range`.
    """
    grid_size = rng.integers(2, 6)
    coarse_noise = rng.standard_normal((grid_size, grid_size)).astype(np.float32)
    noise = cv2.resize(coarse_noise, (size, size), interpolation=cv2.INTER_CUBIC)
    sharpness = math.exp(rng.uniform(-1.2, 1.1))
    alpha_mask = np.clip(noise * sharpness + rng.uniform(*density_range), 0, 1)
    return alpha_mask * rng.uniform(0.75, 1)


def add_smoke(
    visible: Image, rng: Generator, density_range: tuple[float, float] = (0.5, 1.6)
) -> tuple[Image, Image]:
    """Blend smoke or fog over the square image `visible`. Return the image and the occlusion.

    `density_range` is passed to `make_cloud_mask`.
    """
    occlusion = make_cloud_mask(len(visible), rng, density_range)
    smoke_bgr = (rng.triangular(80, 222, 222) + rng.normal(0, 5, 3)).astype(np.float32)
    return visible + (smoke_bgr - visible) * occlusion[..., None], occlusion


def _add_glare(visible: Image, rng: Generator) -> tuple[Image, Image]:
    """Add a headlight whose center saturates the sensor. Return the image and the occlusion."""
    coordinates = np.linspace(0, 1, len(visible), dtype=np.float32)
    x, y = rng.uniform(0.2, 0.8, 2).tolist()
    radius = float(np.exp(rng.uniform(np.log(0.05), np.log(0.7))))
    distance = np.hypot(coordinates - x, coordinates[:, None] - y)
    bloom = rng.uniform(350, 1600) / (1 + (distance / radius) ** 2) ** 2
    tint = 1 + rng.uniform(-0.1, 0.25) * np.array([-1, 0, 0.5], np.float32) * (rng.random() < 0.5)
    white = 255 if rng.random() < 0.75 else rng.uniform(235, 255)
    return np.minimum(visible + bloom[..., None] * tint, white), np.minimum(bloom / 255, 1)


AUGMENTATIONS = {"weather": augment_weather, "plain": augment_plain, "medical": augment_medical}
