"""Task-oriented image quality checks that complement the standard fusion metrics.

`docs/metrics.md` defines each check. All images are uint8: `thermal` is grayscale, and `visible`
and `fused` are BGR of the same size.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise

import cv2
import numpy as np

from duskfuse.runtime.core.image_ops import Image, get_size_wh, to_bgr, to_luma, to_uint8
from duskfuse.runtime.evaluation.labels import NormalizedBox
from duskfuse.runtime.evaluation.metrics import score
from duskfuse.runtime.evaluation.metrics.structure import average_blocks

# The arguments are the thermal and the visible image, and the result is the fused image.
FuseFunction = Callable[[Image, Image], Image]

CONTRAST_RETENTION_CASES = "warm", "glare", "walker", "sign"
TARGET_CONTRAST = 40  # In gray levels.
TARGET_HEIGHTS_PX = (12, 24, 48, 96)
TARGETS_PER_PAIR = 6
# These contrasts of real people are in thermal gray levels.
MIN_PEDESTRIAN_CONTRAST = 30
SUFFICIENT_PEDESTRIAN_CONTRAST = 80


def fuse_max(thermal: Image, visible: Image) -> Image:
    """Fuse by the baseline rule: the per-pixel maximum of `thermal` and the luma of `visible`."""
    return cv2.add(visible, to_bgr(cv2.subtract(thermal, to_luma(visible))))


def reduce_left_contrast(image: Image) -> Image:
    """Blend the left half of `image` with gray level 220, at an opacity of 0.9.

    The opacity falls linearly to 0 between 50% and 60% of the width.
    """
    alpha = np.interp(np.linspace(0, 1, image.shape[1]), (0.5, 0.6), (0.9, 0))
    return to_uint8(image + (220.0 - image) * (alpha[:, None] if image.ndim == 3 else alpha))


def _compute_left_half_qabf(fused: Image, source: Image) -> float:
    fused, source = (image[:, : image.shape[1] // 2] for image in (fused, source))
    return score(fused, source, source, ["Qabf"])["Qabf"]


def measure_edges_in_smoke(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the left half's Qabf against `thermal`, with low contrast in `visible` there."""
    return _compute_left_half_qabf(fuse(thermal, reduce_left_contrast(visible)), thermal)


def measure_edges_in_heat(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the left half's Qabf against `visible`, with low contrast in `thermal` there."""
    return _compute_left_half_qabf(fuse(reduce_left_contrast(thermal), visible), visible)


def measure_edges_in_darkness(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the left half's Qabf against `thermal`, with `visible` underexposed and noisy."""
    noise = np.random.default_rng(0).standard_normal(visible.shape)
    dark_visible = to_uint8(visible * 0.03 + 4 + noise)
    return _compute_left_half_qabf(fuse(thermal, dark_visible), thermal)


def _to_float_luma(image: Image) -> Image:
    return to_luma(image).astype(np.float32)


def _compute_block_lumas(image: Image) -> Image:
    return average_blocks(_to_float_luma(image), 16)


def measure_flicker(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the mean frame-to-frame change of the fused 16x16 block means, in gray levels.

    Each of six frames is `thermal` and `visible` plus independent Gaussian noise of sigma 2.
    """
    rng = np.random.default_rng(0)
    block_lumas = []
    for _ in range(6):
        noisy_thermal = to_uint8(rng.normal(thermal, 2))
        noisy_visible = to_uint8(rng.normal(visible, 2))
        block_lumas.append(_compute_block_lumas(fuse(noisy_thermal, noisy_visible)))
    changes = [np.abs(previous - current).mean() for previous, current in pairwise(block_lumas)]
    return float(np.mean(changes))


def _compute_band_amplitude(luma: Image, sigma: int) -> Image:
    """Return the absolute difference of Gaussians of `luma`, at `sigma` and 2 * `sigma`."""
    return np.abs(cv2.GaussianBlur(luma, (0, 0), sigma) - cv2.GaussianBlur(luma, (0, 0), 2 * sigma))


def measure_hallucination(fused: Image, thermal: Image, visible: Image) -> float:
    """Return the largest band-pass amplitude in `fused` that neither source explains.

    The result is the excess over 1.5 times the sources' local maximum amplitude, in gray levels.
    """
    lumas = [_to_float_luma(image) for image in (fused, thermal, visible)]
    max_excess = 0.0
    for sigma in (2, 4, 8, 16):
        fused_band, thermal_band, visible_band = (
            _compute_band_amplitude(luma, sigma) for luma in lumas
        )
        kernel = np.ones((2 * sigma + 1,) * 2, np.uint8)
        source_envelope = cv2.dilate(thermal_band + visible_band, kernel)
        max_excess = max(max_excess, float((fused_band - 1.5 * source_envelope).max()))
    return max_excess


def _extract_fine_detail(image: Image) -> Image:
    luma = _to_float_luma(image)
    return luma - cv2.GaussianBlur(luma, (0, 0), 2)


def measure_mri_detail_retention(fused: Image, mri: Image, pet: Image) -> float:
    """Return the regression slope of the high-pass detail of `fused` on that of `mri`.

    Only pixels where the luma of `pet` exceeds 128 are included.
    """
    is_pet_bright = to_luma(pet) > 128
    fused_detail = _extract_fine_detail(fused)[is_pet_bright]
    mri_detail = _extract_fine_detail(mri)[is_pet_bright]
    return float(fused_detail @ mri_detail / (mri_detail @ mri_detail))


def measure_contrast_retention(
    fuse: FuseFunction, pairs: Iterable[tuple[Image, Image]], case: str, seed: int = 0
) -> float:
    """Measure the fraction of a synthetic target's contrast that the fused image retains.

    Args:
        fuse: The fusion method.
        pairs: The thermal and visible backgrounds. Each pair gets `TARGETS_PER_PAIR` targets.
        case: The target type, one of `CONTRAST_RETENTION_CASES`.
        seed: The seed of the targets' random sizes and positions.

    Returns:
        The 10th percentile over all targets, or NaN if no target could be drawn.
    """
    rng = np.random.default_rng(seed)
    retentions = []
    for thermal, visible in pairs:
        for _ in range(TARGETS_PER_PAIR):
            retention = _measure_target_retention(fuse, thermal, visible, case, rng)
            if retention is not None:
                retentions.append(retention)
    return float(np.percentile(retentions or np.nan, 10))


def _measure_target_retention(
    fuse: FuseFunction, thermal: Image, visible: Image, case: str, rng: np.random.Generator
) -> float | None:
    """Return the contrast retention of one elliptical target at a random position.

    Return None if the target does not fit in the image, or if over 5% of its values would clip.
    """
    target_height = rng.choice(TARGET_HEIGHTS_PX)
    margin = target_height // 2 + 8
    if 2 * margin >= min(thermal.shape):
        return None
    y, x = (rng.integers(margin, dimension - margin) for dimension in thermal.shape)
    offset_y, offset_x = np.ogrid[-y : thermal.shape[0] - y, -x : thermal.shape[1] - x]
    normalized_radius = np.hypot(offset_x / (target_height / 6), offset_y / (target_height / 2))
    target_mask = normalized_radius <= 1
    surround_mask = (normalized_radius > 1.3) & (normalized_radius <= 2)
    target = TARGET_CONTRAST * cv2.GaussianBlur(target_mask.astype(np.float32), (0, 0), 0.7)
    if case == "glare":
        glare_radius = target_height * rng.uniform(1, 2)
        glare = 1000 / (1 + (offset_x**2 + offset_y**2) / glare_radius**2) ** 2
        visible = to_uint8(visible + glare[..., None])

    polarity_toward_gray = 1 if to_luma(visible)[target_mask].mean() < 128 else -1
    polarities_by_case = {"walker": (1, -1), "sign": (0, polarity_toward_gray)}
    thermal_polarity, visible_polarity = polarities_by_case.get(case, (1, 0))
    thermal_with_target = thermal + thermal_polarity * target
    visible_with_target = visible + visible_polarity * target[..., None]
    for image in (thermal_with_target, visible_with_target):
        if np.mean((image[target_mask] < 0) | (image[target_mask] > 255)) > 0.05:
            return None

    fused_with_target = fuse(to_uint8(thermal_with_target), to_uint8(visible_with_target))
    difference = fused_with_target.astype(np.float32) - fuse(thermal, visible)
    bgr_contrast = difference[target_mask].mean(axis=0) - difference[surround_mask].mean(axis=0)
    input_contrast = target[target_mask].mean() - target[surround_mask].mean()
    return float(np.sqrt(np.mean(bgr_contrast**2)) / input_contrast)


def measure_daytime_mae(fused: Image, visible: Image) -> float:
    """Return the mean absolute difference of `fused` from `visible`, in gray levels."""
    return float(cv2.absdiff(fused, visible).mean())


def _find_color_cast(fused: Image, visible: Image) -> Image:
    """Return whether each pixel's changes of B, G and R from `visible` span over 30 levels."""
    return np.ptp(fused.astype(np.int16) - visible, axis=2) > 30


def measure_color_cast(
    fused: Image, visible: Image, person_boxes: Iterable[NormalizedBox] = ()
) -> float:
    """Return the fraction of pixels outside `person_boxes` whose color differs from `visible`."""
    is_background = np.ones(fused.shape[:2], bool)
    for box in person_boxes:
        is_background[_get_box_slices(box, fused)] = False
    return float(np.mean(_find_color_cast(fused, visible)[is_background]))


def _get_box_slices(box: NormalizedBox, image: Image, margin_px: int = 0) -> tuple[slice, slice]:
    left, top, right, bottom = np.multiply(box[1:], get_size_wh(image) * 2).round().astype(int)
    rows = slice(max(top - margin_px, 0), bottom + margin_px)
    return rows, slice(max(left - margin_px, 0), right + margin_px)


def measure_pedestrian_contrasts(
    fused: Image, thermal: Image, person_boxes: Iterable[NormalizedBox]
) -> list[float]:
    """Return each warm person's contrast in `fused`, relative to their contrast in `thermal`.

    Contrast is the mean of the body minus that of a ring 2 to 8 pixels outside its box. People
    under `MIN_PEDESTRIAN_CONTRAST` in `thermal` are skipped, and thermal contrast counts only up to
    `SUFFICIENT_PEDESTRIAN_CONTRAST`.
    """
    ratios = []
    for box in person_boxes:
        box_mask, ring_mask = np.zeros((2, *thermal.shape), bool)
        box_mask[_get_box_slices(box, thermal)] = True
        ring_mask[_get_box_slices(box, thermal, 8)] = True
        ring_mask[_get_box_slices(box, thermal, 2)] = False
        if not (box_mask.any() and ring_mask.any()):
            continue
        background = np.median(thermal[ring_mask])
        threshold = background + 0.4 * (np.percentile(thermal[box_mask], 90) - background)
        body_mask = box_mask & (thermal > threshold)
        if not body_mask.any():
            continue
        thermal_contrast = thermal[body_mask].mean() - thermal[ring_mask].mean()
        if thermal_contrast >= MIN_PEDESTRIAN_CONTRAST:
            bgr_contrast = fused[body_mask].mean(axis=0) - fused[ring_mask].mean(axis=0)
            reference_contrast = min(thermal_contrast, SUFFICIENT_PEDESTRIAN_CONTRAST)
            ratios.append(float(np.sqrt(np.mean(bgr_contrast**2)) / reference_contrast))
    return ratios


def measure_offset_sensitivity(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the mean absolute change of the output when the thermal black level rises by 40."""
    dimmed_thermal = to_uint8(thermal * 0.8)
    outputs = fuse(dimmed_thermal, visible), fuse(dimmed_thermal + 40, visible)
    return float(cv2.absdiff(*outputs).mean())


def measure_border_color_cast(fuse: FuseFunction, thermal: Image, visible: Image) -> float:
    """Return the rise in color cast in the 16 columns beside a black thermal border of 10."""
    bordered_thermal = thermal.copy()
    bordered_thermal[:, :10] = 0
    cast_without, cast_with = (
        _find_color_cast(fuse(image, visible), visible)[:, 10:26].mean()
        for image in (thermal, bordered_thermal)
    )
    return float(cast_with - cast_without)


def measure_temporal_instability(frames: Iterable[tuple[Image, Image, Image]]) -> float:
    """Return the 99th percentile of the fused luma change of static 16x16 blocks over ten frames.

    Each of `frames` is (fused, thermal, visible). A block is static if its mean changes by less
    than one gray level in both sources.
    """
    history: deque[Image] = deque(maxlen=11)
    static_block_changes = []
    for images in frames:
        history.append(np.stack([_compute_block_lumas(image) for image in images]))
        if len(history) == history.maxlen:
            fused_change, thermal_change, visible_change = np.abs(history[-1] - history[0])
            static_block_changes.append(fused_change[(thermal_change < 1) & (visible_change < 1)])
    return float(np.percentile(np.concatenate(static_block_changes), 99))
