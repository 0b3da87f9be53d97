"""The loss terms of the `live` model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from duskfuse.training import losses
from duskfuse.training.models.base import Batch, LossTerms, upsample
from duskfuse.training.morphology import estimate_black_level

# Maps a thermal and a visible image to the fused image and the highlight, from 0 to 1.
RenderFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# The thermal image fades in as the ambient visible luma falls from DUSK_LUMA to NIGHT_LUMA.
DUSK_LUMA = 85
NIGHT_LUMA = 25
# Smoke that is brighter than this luma is dimmed to it.
MAX_SMOKE_LUMA = 135
# The output luma for the coldest region at night.
NIGHT_BLACK_LEVEL = 20
# A change of the B, G and R values that spans more gray levels than this is a color cast.
COLOR_CAST_THRESHOLD = 20
# A block counts as textured if its mean squared Sobel gradient is well above this.
MIN_TEXTURE_ENERGY = 2500


def build_live_loss_terms(render: RenderFunction, batch: Batch) -> LossTerms:
    """Run `render` on the pairs of `batch`, and return the loss terms.

    The keys are the names that a config's `loss` table uses. `docs/live.md` describes them.
    """
    # Recognizing people takes many samples, and its losses are cheap. Blending takes few, and its
    # losses cost five times as much, so they use only a third of the batch.
    blend_count = math.ceil(len(batch["thermal"]) / 3)
    # The model's inputs have sensor noise, whereas the losses use the clean sources.
    add_sensor_noise = _make_noise_function(batch)
    unclipped, highlight = render(*add_sensor_noise(batch["thermal"], batch["visible"]))
    blend_batch = {key: tensor[:blend_count] for key, tensor in batch.items()}
    perturbed, _ = render(
        *add_sensor_noise(blend_batch["perturbed_thermal"], blend_batch["perturbed_visible"])
    )
    return {
        "bodies": lambda: _compute_contrast_loss(
            _clip_intensity(unclipped), batch["target_probes"], batch["target_min_contrast"]
        ),
        "targets": lambda: _compute_target_loss(highlight, batch),
        "stain": lambda: _compute_color_cast_loss(unclipped, highlight, batch),
    } | _build_blend_loss_terms(unclipped[:blend_count], perturbed, blend_batch)


def _build_blend_loss_terms(unclipped: Tensor, perturbed: Tensor, batch: Batch) -> LossTerms:
    """Return the terms that compare the output for the original and for the perturbed pairs."""
    thermal, visible = batch["thermal"], batch["visible"]
    fused_bgr = _clip_intensity(unclipped)
    bgr_delta = _clip_intensity(perturbed) - fused_bgr
    luma_delta = losses.to_luma(bgr_delta)
    clipped_luma = losses.to_luma(fused_bgr)
    # Neither camera has the highlight, so the image metrics must not act on targets.
    fused_luma = torch.where(batch["target_weight"] > 0, clipped_luma.detach(), clipped_luma)
    visible_luma = losses.to_luma(visible)
    sources = torch.cat([thermal, visible_luma], dim=1)
    fused_gradients = losses.compute_sobel(fused_luma)
    source_gradients = losses.compute_sobel(sources)
    return {
        "kept": lambda: _compute_contrast_loss(bgr_delta, batch["probes"], batch["min_contrast"]),
        "natural": lambda: _compute_appearance_loss(fused_luma, visible_luma, batch),
        "blind": lambda: _compute_thermal_gradient_loss(fused_gradients, source_gradients, batch),
        "texture": lambda: _compute_visible_gradient_loss(fused_gradients, source_gradients, batch),
        "halo": lambda: _compute_stability_loss(luma_delta, batch, block_size=4, tolerance=2),
        "flicker": lambda: _compute_stability_loss(luma_delta, batch, block_size=16, tolerance=0),
        "pumping": lambda: _compute_stability_loss(luma_delta, batch, block_size=16, tolerance=1),
        "gradient": lambda: losses.compute_max_gradient_loss(fused_gradients, source_gradients),
        "intensity": lambda: F.l1_loss(fused_luma, torch.maximum(thermal, visible_luma)) / 255,
        "range": lambda: F.l1_loss(losses.to_luma(unclipped), fused_luma.detach()) / 255,
        "phantom": lambda: losses.compute_hallucination_loss(fused_luma, sources),
        "qabf": lambda: 1 - losses.compute_qabf(fused_gradients, source_gradients),
        "vif": lambda: 2 - losses.compute_vif(fused_luma, sources),
        "ssim": lambda: 2 - losses.compute_ssim(fused_luma, sources),
        "scd": lambda: 2 - losses.compute_scd(fused_luma, sources),
    }


def _make_noise_function(batch: Batch) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Draw two sensors for each sample, and return a function that adds fresh noise of theirs.

    The function also accepts just the first samples of `batch`.
    """
    sample_count, _, height, width = batch["thermal"].shape
    device = batch["thermal"].device
    draws = torch.rand(5, sample_count, 1, 1, 1, device=device)
    thermal_sigma, stripe_sigma, visible_sigma = 4 * draws[:3] ** 2
    visible_sigma = visible_sigma + batch["visible_noise_sigma"].view(-1, 1, 1, 1)
    stripes = stripe_sigma * torch.randn(sample_count, 1, 1, width, device=device)
    # Demosaicing and compression correlate the noise of adjacent pixels and of the channels.
    white_sigma = visible_sigma * (1 - draws[3]).square()
    coarse_sigma = 1.7 * visible_sigma * draws[3].sqrt()
    color_sigma = 0.7 * visible_sigma * draws[4]

    def add_noise(thermal: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        count = len(thermal)
        coarse = torch.randn(count, 4, height // 2, width // 2, device=device)
        coarse = coarse_sigma[:count] * coarse[:, :1] + color_sigma[:count] * coarse[:, 1:]
        noise = upsample(coarse, 2) + white_sigma[:count] * torch.randn_like(thermal)
        noisy_thermal = losses.add_noise(thermal + stripes[:count], thermal_sigma[:count])
        return noisy_thermal, (visible + noise).round().clamp(0, 255)

    return add_noise


def _clip_intensity(image: Tensor) -> Tensor:
    return image.clamp(0, 255)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1)


def _compute_contrast_loss(bgr: Tensor, probes: Tensor, min_contrast: Tensor) -> Tensor:
    """Penalize the fraction by which each probe's contrast in `bgr` is below `min_contrast`.

    The contrast is the root mean square over B, G and R. `PerturbedPair` describes the probes.
    """
    with losses.disable_autocast(bgr):
        channel_contrast = probes.flatten(2) @ bgr.flatten(2).transpose(1, 2)
    contrast = (channel_contrast.square().mean(dim=2) + 0.25).sqrt()
    deficit = F.relu(1 - contrast / min_contrast.clamp(min=1))
    # The logarithm puts most of the gradient on the few objects that are nearly lost.
    return _compute_weighted_mean(deficit - torch.log(1 - 0.97 * deficit), min_contrast > 0)


def _compute_target_loss(highlight: Tensor, batch: Batch) -> Tensor:
    """Penalize a missing `highlight` on labeled targets, and any beside their silhouettes."""
    expected = batch["target_highlight"]
    # The logarithm keeps a gradient on the targets that the model misses entirely.
    miss = -torch.log(0.97 * highlight + 0.03)
    return ((expected * miss + (1 - expected) * highlight) * batch["target_weight"]).mean()


def _compute_appearance_loss(fused_luma: Tensor, visible_luma: Tensor, batch: Batch) -> Tensor:
    """Penalize the distance to a reference image.

    By day, the reference is `visible_luma`. At night, it is brighter and includes thermal.
    """
    thermal = batch["thermal"]
    # Bright lights are clamped, because each would otherwise get a dark halo.
    ambient = upsample(losses.apply_gaussian_blur(visible_luma.clamp(max=130), 40, 8), 8)
    night_weight = ((DUSK_LUMA - ambient) / (DUSK_LUMA - NIGHT_LUMA)).clamp(0, 1)
    thermal_only_weight = _compute_thermal_only_weight(batch)
    brightened = visible_luma * (1 + 0.7 * night_weight**2 * (1 - visible_luma / 255))
    # Night takes all thermal detail, but little of a warm region's mean, which would look like fog.
    black_level = upsample(estimate_black_level(F.avg_pool2d(thermal, 16)), 32)
    # This resizing matters only for revisions 1 and 2, whose crops are multiples of 16 pixels.
    black_level = F.interpolate(black_level, thermal.shape[2:])
    thermal_mean = upsample(losses.apply_gaussian_blur(thermal, 48, 8), 8)
    night_thermal = thermal - black_level - 0.4 * F.relu(thermal_mean - black_level - 20)
    night_thermal = F.softplus(night_thermal + NIGHT_BLACK_LEVEL, beta=0.2)
    reference = torch.hypot(brightened, night_weight * night_thermal).clamp(max=255)
    # Bright smoke is dimmed to leave headroom for thermal detail. It is preserved where the thermal
    # image has no texture, as in a hazy sky.
    texture = (thermal - upsample(losses.apply_gaussian_blur(thermal, 4, 4), 4)).abs()
    mean_texture = upsample(losses.apply_gaussian_blur(texture, 16, 8), 8)
    texture_weight = ((mean_texture - 1.5) / 2.5).clamp(0, 1)
    thermal_detail = thermal - thermal_mean
    reference = reference + thermal_only_weight * texture_weight * (
        (1 - night_weight) * thermal_detail - F.relu(visible_luma - MAX_SMOKE_LUMA)
    )
    visibility_weight = 1 - 0.85 * batch["occlusion"] + 0.6 * thermal_only_weight
    weight = visibility_weight * _compute_background_weight(batch)
    error = (fused_luma - reference).abs()
    # The quadratic term prevents thermal texture from fully replacing a white car or the sky.
    return (weight * (error + error.square() / 40)).mean() / 255


def _compute_background_weight(batch: Batch) -> Tensor:
    """Return 0 around targets, up to 5 on labeled non-targets such as cars, and 1 elsewhere."""
    non_target_weight = 1 + 4 * batch["non_target_mask"] * (1 - batch["occlusion"])
    return (batch["target_weight"] == 0) * non_target_weight


def _compute_thermal_only_weight(batch: Batch) -> Tensor:
    """Return 0 to 1, where 1 means that smoke or darkness (not glare) hides the visible image."""
    return (4 * batch["occlusion"] - 2.4).clamp(0, 1) * (1 - batch["has_glare"].view(-1, 1, 1, 1))


def _compute_thermal_gradient_loss(
    fused: losses.SobelGradients, sources: losses.SobelGradients, batch: Batch
) -> Tensor:
    """Penalize thermal edges that are missing from `fused` where the visible image is occluded."""
    thermal = sources[0][:, :1], sources[1][:, :1]
    preservation, magnitude = losses.compute_edge_preservation(fused, thermal)
    # `preservation` ignores the sign of an edge, so the L1 distance penalizes inverted edges.
    distance = (fused[0] - thermal[0]).abs() + (fused[1] - thermal[1]).abs()
    weight = (_compute_thermal_only_weight(batch) * (batch["target_weight"] == 0))[..., 1:-1, 1:-1]
    error = ((1 - preservation) * magnitude + 0.3 * distance) * weight
    return (error.sum((1, 2, 3)) / (magnitude + 4).sum((1, 2, 3))).mean()


def _compute_visible_gradient_loss(
    fused: losses.SobelGradients, sources: losses.SobelGradients, batch: Batch
) -> Tensor:
    """Penalize each block in which `fused` attenuates real visible texture, such as foliage."""
    visible_x, visible_y = sources[0][:, 1:], sources[1][:, 1:]
    weight = ((1 - batch["occlusion"]) ** 3 * (batch["target_weight"] == 0))[..., 1:-1, 1:-1]
    energy = F.avg_pool2d(weight * (visible_x.square() + visible_y.square()), 16)
    retained = F.avg_pool2d(weight * (fused[0] * visible_x + fused[1] * visible_y), 16)
    return (F.relu(energy - retained) / (energy + MIN_TEXTURE_ENERGY)).mean()


def _compute_color_cast_loss(fused_bgr: Tensor, highlight: Tensor, batch: Batch) -> Tensor:
    """Penalize any `highlight` on the background, and the loss of colors that are not occluded."""
    bgr_change = _clip_intensity(fused_bgr) - batch["visible"]
    excess = F.relu(bgr_change.amax(1, True) - bgr_change.amin(1, True) - COLOR_CAST_THRESHOLD)
    # The penalties are concave, because a faint highlight already changes a color visibly.
    penalty = (
        torch.log1p(6 * highlight) / 2 + torch.tanh(excess / 30) * (1 - batch["occlusion"]) / 2
    )
    # In glare, only the highlight can show anything, so a doubtful object should get it.
    glare_weight = 1 - 0.8 * batch["occlusion"] ** 4 * batch["has_glare"].view(-1, 1, 1, 1)
    return (penalty * glare_weight * _compute_background_weight(batch)).mean()


def _compute_stability_loss(
    luma_delta: Tensor, batch: Batch, block_size: int, tolerance: float
) -> Tensor:
    """Penalize block means of `luma_delta` beyond `tolerance` gray levels in unperturbed blocks."""
    thermal_changed = batch["perturbed_thermal"] != batch["thermal"]
    green_changed = (batch["perturbed_visible"] != batch["visible"])[:, 1:2]
    is_static = F.avg_pool2d((thermal_changed | green_changed).float(), block_size) == 0
    excess = F.relu(F.avg_pool2d(luma_delta, block_size).abs() - tolerance)
    return _compute_weighted_mean(excess, is_static)
