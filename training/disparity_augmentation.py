"""Training samples for `parallax`: registered pairs with a synthetic horizontal disparity."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from duskfuse.runtime.core.image_ops import Image, resize_image, to_bgr, to_luma, to_uint8
from duskfuse.runtime.inference.disparity_encoding import (
    DISPARITY_CANDIDATES_PX,
    DISPARITY_CELL_SIZE_PX,
    MAX_MODEL_DISPARITY_PX,
)
from duskfuse.training.augment import TrainingScene, jitter_tone_curve, make_cloud_mask
from duskfuse.training.targets import Cutout, sample_cutout

MIN_DISPARITY_PX = DISPARITY_CANDIDATES_PX[0] + 1
# Foreground objects cover few cells, but matter most to the viewer.
FOREGROUND_LOSS_WEIGHT = 4


def make_disparity_sample(
    scene: TrainingScene,
    donor_scene: TrainingScene,
    cutouts: Sequence[Cutout],
    crop_size: int,
    rng: Generator,
) -> dict[str, Image]:
    """Crop `scene`, displace its thermal image, and add up to three foreground objects.

    Args:
        scene: The background.
        donor_scene: The source of the foreground objects' textures.
        cutouts: Real targets, whose silhouettes some foreground objects use.
        crop_size: The width and height of the images, in pixels.
        rng: The source of all randomness.

    Returns:
        The images `thermal` and `visible` and, for each cell, the ground-truth `disparity` in
        pixels and a loss `weight`.
    """
    quarter_turns = int(rng.choice([0, 1, 2, 3], p=[0.35, 0.15, 0.35, 0.15]))
    angle_degrees = 90 * quarter_turns + (rng.uniform(-45, 45) if rng.random() < 0.2 else 0)
    thermal, visible = _sample_rotated_crop(scene, crop_size, angle_degrees, rng)
    # Real pairs have small registration errors, whereas a pair derived from one image has none.
    if rng.random() < 0.07:
        thermal = np.abs(visible - np.float32(rng.uniform(0, 255)))
    if rng.random() < 0.25:
        _draw_stripes(thermal, visible, rng)
    disparity = _sample_background_disparity(crop_size, angle_degrees, rng)
    thermal = _warp_by_disparity(thermal, disparity)

    # 1 on objects that both cameras resolve, -1 on low-contrast objects, and 0 on the background.
    foreground = np.zeros_like(disparity)
    textures = _sample_rotated_crop(donor_scene, crop_size, angle_degrees, rng)
    object_count = rng.choice([0, 0, 1, 1, 2, 3])
    for object_disparity in np.sort(rng.uniform(0, MAX_MODEL_DISPARITY_PX + 1, object_count)):
        alpha_mask = _make_foreground_mask(cutouts, crop_size, quarter_turns, rng)
        if alpha_mask.max() > 0.5:
            object_disparity = max(object_disparity, disparity[alpha_mask > 0.5].max())
            has_contrast = _draw_foreground_object(
                thermal, visible, textures, alpha_mask, float(object_disparity), rng
            )
            object_mask = cv2.dilate((alpha_mask > 0.3).astype(np.uint8), np.ones((3, 3))) > 0
            disparity[object_mask] = object_disparity
            foreground[object_mask] = 1 if has_contrast else -1
    visible, occlusion = _degrade_visible(visible, textures[1], rng)
    thermal = _degrade_thermal(thermal, rng)

    # Disparity errors are visible at edges, so cells with edges get more weight.
    luma = to_luma(visible)
    high_pass = cv2.absdiff(luma, cv2.blur(luma, (3, 3)))
    edge_strength = np.minimum(_downsample_to_cells(high_pass) / 2, 1)
    cell_foreground = _downsample_to_cells(foreground)
    weight = np.where(cell_foreground > 0.2, FOREGROUND_LOSS_WEIGHT, 0.3 + edge_strength)
    weight = weight * (cell_foreground > -0.2)

    # Fully occluded cells get a disparity of 0, which is the rig's static alignment.
    cell_occlusion = _downsample_to_cells(np.broadcast_to(occlusion, disparity.shape))
    is_occluded = cell_occlusion > 0.92
    dilated_disparity = cv2.dilate(disparity, np.ones((3, 3)))
    cell_disparity = dilated_disparity[2::DISPARITY_CELL_SIZE_PX, 2::DISPARITY_CELL_SIZE_PX]
    weight = np.where(is_occluded, 1, weight * np.clip((0.92 - cell_occlusion) / 0.15, 0, 1))
    return {
        "thermal": thermal,
        "visible": visible,
        "disparity": cell_disparity * ~is_occluded,
        "weight": weight,
    }


def _downsample_to_cells(image: Image) -> Image:
    return resize_image(image.astype(np.float32), (len(image) // DISPARITY_CELL_SIZE_PX,) * 2)


def _sample_rotated_crop(
    scene: TrainingScene, crop_size: int, angle_degrees: float, rng: Generator
) -> tuple[Image, Image]:
    """Return single-channel float crops of both images, rotated and at about half scale."""
    center = np.multiply(scene.thermal.shape[::-1], rng.uniform(0.25, 0.75, 2))
    scale = 0.5 * np.exp(rng.uniform(-0.3, 0.5))
    matrix = cv2.getRotationMatrix2D(center.tolist(), angle_degrees, scale)
    matrix[:, 2] = matrix[:, 2] + crop_size / 2 - center
    border_mode = cv2.BORDER_REFLECT if rng.random() < 0.8 else cv2.BORDER_REPLICATE
    thermal, visible = (
        cv2.warpAffine(image, matrix, (crop_size, crop_size), borderMode=border_mode)
        for image in (scene.thermal, scene.visible)
    )
    column_step = rng.choice([1, -1])  # A step of -1 flips the crop horizontally.
    thermal = jitter_tone_curve(thermal[:, ::column_step], rng)
    visible = jitter_tone_curve(visible[:, ::column_step, rng.integers(3)], rng)
    return thermal, visible


def _draw_stripes(thermal: Image, visible: Image, rng: Generator) -> None:
    """Draw a periodic pattern, like stairs or a fence, into both images in place.

    Such a pattern matches equally well one period further, and cannot be matched along a stripe.
    """
    size = len(thermal)
    angle_radians = rng.choice([0, np.pi / 2]) + rng.normal(0, 0.1)
    y, x = np.ogrid[:size, :size]
    position = (np.cos(angle_radians) * x + np.sin(angle_radians) * y).astype(np.float32)
    phase = position * (1 + position * rng.uniform(-0.2, 0.2) / size) / rng.uniform(4, 18)
    alpha_mask = np.clip(make_cloud_mask(size, rng, (0, 1.2)) * 6 - 2, 0, 1)
    for image in (thermal, visible):
        wave = np.clip(3 * (np.sin(2 * np.pi * phase) + rng.uniform(-0.6, 0.6)), -1, 1)
        stripes = image.mean() + wave * rng.uniform(-40, 40) + (phase % 1) * rng.uniform(-20, 20)
        image += rng.uniform(0.7, 1) * alpha_mask * (stripes - image)


def _sample_background_disparity(size: int, angle_degrees: float, rng: Generator) -> Image:
    """Return zero disparity, or the disparity of a plane that may end at a horizon."""
    if rng.random() < 0.3:
        return np.zeros((size, size), np.float32)
    direction_radians = np.radians(
        90 - angle_degrees + rng.normal(0, 15) if rng.random() < 0.6 else rng.uniform(0, 360)
    )
    coordinates = np.linspace(-0.5, 0.5, size)
    position = (
        np.cos(direction_radians) * coordinates + np.sin(direction_radians) * coordinates[:, None]
    )
    ramp = position * rng.uniform(0, 0.06) * size
    horizon_disparity = 0 if rng.random() < 0.75 else rng.uniform(MIN_DISPARITY_PX, 2)
    disparity = rng.uniform(-1, 0.8 * MAX_MODEL_DISPARITY_PX) + ramp
    return np.clip(disparity, horizon_disparity, MAX_MODEL_DISPARITY_PX + 1).astype(np.float32)


def _warp_by_disparity(image: Image, disparity: Image) -> Image:
    """Move the pixel at x to x + `disparity`. The disparity must vary slowly."""
    x, y = np.meshgrid(*[np.arange(len(image), dtype=np.float32)] * 2)
    disparity = cv2.remap(disparity, x - disparity, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return cv2.remap(image, x - disparity, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def _make_foreground_mask(
    cutouts: Sequence[Cutout], size: int, quarter_turns: int, rng: Generator
) -> Image:
    cutout = sample_cutout(cutouts, 0.5, 2 * size, rng, min_height=16)
    alpha_mask = cutout.alpha_mask.astype(np.float32)
    center = (alpha_mask.shape[1] / 2, alpha_mask.shape[0] / 2)
    matrix = cv2.getRotationMatrix2D(center, 90 * quarter_turns + rng.normal(0, 10), 1)
    matrix[:, 2] += rng.uniform(0.1, 0.9, 2) * size - center
    return cv2.warpAffine(alpha_mask, matrix, (size, size))


def _draw_foreground_object(
    thermal: Image,
    visible: Image,
    textures: tuple[Image, Image],
    alpha_mask: Image,
    disparity_px: float,
    rng: Generator,
) -> bool:
    """Draw an object into both images in place. Return whether it has contrast in both."""
    object_mask = alpha_mask > 0.5
    contrasts = []
    # Most objects are warmer than the background, and darker in the visible image.
    intensity_offsets = rng.uniform(-30, 110), rng.uniform(-90, 60)
    for image, texture, intensity_offset, shift_px in zip(
        (thermal, visible), textures, intensity_offsets, (disparity_px, 0), strict=True
    ):
        intensity = np.clip(image[object_mask].mean() + intensity_offset, 8, 245)
        foreground = np.float32(intensity) + (texture - texture[object_mask].mean()) * rng.random()
        translation = np.array([[1.0, 0, shift_px], [0, 1, 0]])
        shifted_foreground = cv2.warpAffine(foreground * alpha_mask, translation, alpha_mask.shape)
        shifted_alpha = cv2.warpAffine(alpha_mask, translation, alpha_mask.shape)
        delta = shifted_foreground - shifted_alpha * image
        contrasts.append(np.abs(delta).sum() / alpha_mask.sum())
        image += delta
    return min(contrasts) > 8


def _degrade_visible(
    visible: Image, unrelated_texture: Image, rng: Generator
) -> tuple[Image, Image | float]:
    """Simulate smoke, low light, noise and JPEG loss. Return the BGR image and the occlusion."""
    occlusion: Image | float = 0.0
    weather_draw = rng.random()
    noise_sigma = 4 * rng.random() ** 3
    if weather_draw < 0.22:  # smoke, often fully opaque
        cloud_mask = make_cloud_mask(len(visible), rng, (0, 1.3))
        occlusion = np.minimum(cloud_mask * rng.uniform(1, 1.4), 1)
        # Smoke has its own texture, which the model must not match with the scene behind it.
        smoke_texture = (
            _make_fractal_noise(len(visible), rng)
            + (unrelated_texture.T - unrelated_texture.mean()) * rng.random() ** 6
        )
        visible = visible + (rng.uniform(80, 230) + smoke_texture - visible) * occlusion
    elif weather_draw < 0.28:  # dusk
        visible = visible * rng.uniform(0.2, 0.8) ** 2 + rng.uniform(0, 20)
    elif weather_draw < 0.33:  # night
        visible = visible * rng.uniform(0, 0.01) + rng.uniform(0, 30)
        occlusion = 1.0
        noise_sigma = 6 * rng.random() ** 2
    noise = rng.standard_normal(visible.shape, np.float32) * noise_sigma
    gray = to_uint8(visible + noise)
    if rng.random() < 0.3:
        quality = int(rng.integers(50, 95))
        _, jpeg = cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, quality])
        gray = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    return to_bgr(gray), occlusion


def _make_fractal_noise(size: int, rng: Generator) -> Image:
    falloff_exponent = rng.uniform(0.6, 1.5)
    amplitude = rng.uniform(0, 16)
    octaves = []
    for grid_size in (4, 9, 20, 45):
        coarse_noise = rng.standard_normal((grid_size, grid_size), np.float32)
        noise = cv2.resize(coarse_noise, (size, size), interpolation=cv2.INTER_CUBIC)
        octaves.append(noise * np.float32(amplitude * (4 / grid_size) ** falloff_exponent))
    return np.sum(octaves, axis=0)


def _degrade_thermal(thermal: Image, rng: Generator) -> Image:
    if rng.random() < 0.4:  # low-resolution or defocused sensor
        thermal = cv2.GaussianBlur(thermal, (0, 0), rng.uniform(0.3, 1.2))
    noise = rng.standard_normal(thermal.shape, np.float32) * 3 * rng.random() ** 3
    return to_uint8(thermal + noise)
