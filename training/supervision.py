"""Supervision for the `live` model, in addition to the image metrics.

`TargetSupervision` specifies the highlight on labeled targets. `PerturbedPair` is a copy of the
scene with synthetic objects: they must appear in the output, and nothing else may change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from duskfuse.runtime.core.image_ops import Array, Image, to_luma, to_uint8
from duskfuse.training import targets
from duskfuse.training.augment import PixelBox, TrainingScene, add_smoke
from duskfuse.training.targets import (
    MIN_THERMAL_CONTRAST,
    Cutout,
    estimate_background_level,
    get_box_slices,
)

MAX_SYNTHETIC_PROBES = 6  # synthetic objects per perturbed pair
MAX_TARGET_PROBES = 4  # labeled targets per scene whose contrast is measured
# Above this visible luma, the background is saturated.
MIN_GLARE_LUMA = 238
# No target needs more contrast than this in the output, in gray levels.
SALIENT_CONTRAST = 75


class TargetSupervision(NamedTuple):
    """The expected output around labeled targets.

    Attributes:
        target_weight: The loss weight. It is positive only in and around targets, and higher for
            small targets.
        target_highlight: The expected highlight, from 0 to 1. It does not depend on the visible
            image, so that it stays the same while a person crosses a changing background.
        target_probes: Contrast probes, as in `PerturbedPair`.
        target_min_contrast: The minimum contrast for each probe, or 0 if the probe is unused.
    """

    target_weight: Image
    target_highlight: Image
    target_probes: Array
    target_min_contrast: Array


class PerturbedPair(NamedTuple):
    """A copy of a scene with synthetic objects or smoke.

    Attributes:
        perturbed_thermal: The modified thermal image.
        perturbed_visible: The modified visible image.
        probes: A weight map for each object. Its dot product with an image is the object's
            contrast: the mean inside the object minus the mean of a ring around it.
        min_contrast: The minimum contrast for each probe in gray levels, or 0 if it is unused.
    """

    perturbed_thermal: Image
    perturbed_visible: Image
    probes: Array
    min_contrast: Array


def make_supervision(
    scene: TrainingScene, cutouts: Sequence[Cutout], rng: Generator
) -> dict[str, Image]:
    """Return the arrays that the `live` losses need besides the pair in `scene`, by batch key."""
    occlusion = np.broadcast_to(np.float32(scene.occlusion), scene.thermal.shape)
    non_target_mask = (
        np.zeros_like(scene.thermal) if scene.non_target_mask is None else scene.non_target_mask
    )
    annotations = {
        "occlusion": occlusion,
        "has_glare": np.array(scene.has_glare),
        "non_target_mask": non_target_mask,
        "visible_noise_sigma": np.array(scene.visible_noise_sigma),
    }
    return (
        annotations
        | make_target_supervision(scene)._asdict()
        | make_perturbed_pair(scene, occlusion, cutouts, rng)._asdict()
    )


def make_target_supervision(scene: TrainingScene) -> TargetSupervision:
    """Segment each target of `scene` from its thermal background."""
    thermal = scene.thermal.astype(np.float32)
    supervision = TargetSupervision(
        target_weight=np.zeros_like(thermal),
        target_highlight=np.zeros_like(thermal),
        target_probes=np.zeros((MAX_TARGET_PROBES, *thermal.shape), np.float32),
        target_min_contrast=np.zeros(MAX_TARGET_PROBES, np.float32),
    )
    for index, box in enumerate(scene.targets):
        roi = get_box_slices(box, 1)
        # In a crowd, much of a target's perimeter lies on other people.
        heat = thermal[roi] - estimate_background_level(thermal, box, percentile=35)
        peak_heat = np.percentile(heat, 90)
        weight = supervision.target_weight[get_box_slices(box, 5)]
        if peak_heat < MIN_THERMAL_CONTRAST:
            # A cold target has no outline to learn, but a highlight on it is no error.
            np.maximum(weight, 1e-3, out=weight)
            continue
        # Faint targets count less, because highlighting them takes faintly warm scenery along.
        np.maximum(weight, min(50 / weight.size**0.5, 2) * min(peak_heat / 40, 1), out=weight)
        silhouette = np.clip((heat - 0.2 * peak_heat) / max(0.2 * peak_heat, 16), 0, 1)
        np.maximum(supervision.target_highlight[roi], silhouette, out=silhouette)
        supervision.target_highlight[roi] = silhouette

        probe = _make_contrast_probe(heat > 0.4 * peak_heat, roi, thermal.shape)
        supervision.target_probes[index % MAX_TARGET_PROBES] = probe
        min_contrast = _compute_required_contrast(float((probe * thermal).sum()))
        supervision.target_min_contrast[index % MAX_TARGET_PROBES] = min_contrast
    return supervision


def _compute_required_contrast(source_contrast: float) -> float:
    """Return the output contrast that makes an object salient, or 0 if it is too faint to ask."""
    return min(source_contrast, SALIENT_CONTRAST) if source_contrast > MIN_THERMAL_CONTRAST else 0


def make_perturbed_pair(
    scene: TrainingScene, occlusion: Image, cutouts: Sequence[Cutout], rng: Generator
) -> PerturbedPair:
    """Copy the square `scene`, and add either partial smoke or non-overlapping objects.

    Each object is a random shape or one of `cutouts`. If the scene has glare, half of the objects
    are positioned between points at which `occlusion` is 1.
    """
    size = len(scene.thermal)
    pair = PerturbedPair(
        perturbed_thermal=scene.thermal.copy(),
        perturbed_visible=scene.visible.copy(),
        probes=np.zeros((MAX_SYNTHETIC_PROBES, size, size), np.float32),
        min_contrast=np.zeros(MAX_SYNTHETIC_PROBES, np.float32),
    )
    if rng.random() < 0.2:
        visible_with_smoke, _ = add_smoke(scene.visible, rng, density_range=(-1.5, 0))
        pair.perturbed_visible[:] = to_uint8(visible_with_smoke)
        return pair
    glare_points = np.argwhere(scene.has_glare & (occlusion[::4, ::4] == 1))[:, ::-1] * 4
    occupied_mask = np.zeros((size, size), bool)
    for box in scene.targets:
        occupied_mask[get_box_slices(box, 4)] = True
    for index in range(MAX_SYNTHETIC_PROBES):
        cutout = targets.sample_cutout(cutouts, 0.2, size // (1 + index % 2), rng)
        center = rng.integers(size, size=2)
        if index < MAX_SYNTHETIC_PROBES // 2 and len(glare_points):
            center = glare_points[rng.integers(len(glare_points), size=2)].mean(axis=0).astype(int)
        box = targets.get_cutout_box(cutout, center, size)
        if not occupied_mask[get_box_slices(box, 8)].any():
            occupied_mask[get_box_slices(box, 8)] = True
            object_mask = cutout.alpha_mask > 0.5 * cutout.alpha_mask.max()
            roi = get_box_slices(box, 0)
            pair.probes[index] = _make_contrast_probe(object_mask, roi, scene.thermal.shape)
            min_contrast = _draw_cutout(pair, index, cutout, box, rng)
            pair.min_contrast[index] = min_contrast
    return pair


def _make_contrast_probe(
    object_mask: Image, roi: tuple[slice, slice], image_shape: tuple[int, ...]
) -> Image:
    """Return a probe, as in `PerturbedPair`, for the object that `object_mask` marks in `roi`."""
    interior = np.zeros(image_shape, np.uint8)
    interior[roi] = object_mask
    inner_size = 3 + object_mask.shape[1] // 10 * 2
    outer_size = 2 * inner_size + 3
    inner_mask = cv2.dilate(interior, np.ones((inner_size, inner_size)))
    outer_mask = cv2.dilate(interior, np.ones((outer_size, outer_size)))
    ring = outer_mask - inner_mask
    return interior / np.float32(interior.sum()) - ring / np.float32(max(ring.sum(), 1))


def _draw_cutout(
    pair: PerturbedPair, probe_index: int, cutout: Cutout, box: PixelBox, rng: Generator
) -> float:
    """Draw `cutout` into one or both images of `pair`. Return its minimum contrast."""
    roi = get_box_slices(box, 0)
    thermal = pair.perturbed_thermal[roi]
    visible = pair.perturbed_visible[roi]
    probe = pair.probes[probe_index][roi]
    original_thermal = thermal.astype(np.float32)
    original_luma = to_luma(visible).astype(np.float32)
    background_luma = original_luma.mean()
    amplitude = float(np.exp(rng.normal(np.log(42), 0.4)))
    if rng.random() < 0.3:  # Only a very hot object reveals a halo.
        amplitude = rng.uniform(90, 200)
    is_saturated = background_luma > MIN_GLARE_LUMA
    probabilities = [0.9, 0.05, 0.05] if is_saturated else [0.42, 0.46, 0.12]
    object_type = rng.choice(["thermal_only", "pedestrian", "visible_only"], p=probabilities)
    if object_type != "visible_only":
        thermal[:] = to_uint8(thermal + amplitude * cutout.thermal_contrast)
    if object_type == "pedestrian" and cutout.visible is not None:
        visible[:] = targets.composite_cutout(visible, cutout, rng)
    elif object_type == "pedestrian":
        darkening = amplitude * np.exp(rng.normal(-0.1, 0.4))
        visible[:] = to_uint8(visible - darkening * cutout.alpha_mask[..., None])
    elif object_type == "visible_only":
        sign = 1 if background_luma < rng.uniform(60, 200) else -1
        visible[:] = to_uint8(visible + sign * amplitude * cutout.alpha_mask[..., None])
    # Clipping may have reduced the contrast below `amplitude`, so the contrast is measured.
    deltas = thermal - original_thermal, to_luma(visible) - original_luma
    source_contrast = max(abs(float((probe * delta).sum())) for delta in deltas)
    required_contrast = _compute_required_contrast(source_contrast)
    # On white, only the highlight shows an object.
    return (1.4 if is_saturated else 0.9) * required_contrast
