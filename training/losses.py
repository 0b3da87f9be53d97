"""Differentiable image metrics, for intensities from 0 to 255.

As an image, `fused` is Nx1xHxW luma and `sources` is Nx2xHxW. Windowed metrics use a stride of a
few pixels: adjacent windows are nearly redundant, and skipping them makes training several times
faster.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

SobelGradients = tuple[Tensor, Tensor]  # along x and along y


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `tensor`.

    In FP16, matrix products of squared intensities would overflow.
    """
    return torch.autocast(tensor.device.type, enabled=False)


def to_luma(bgr: Tensor) -> Tensor:
    """Convert Nx3xHxW `bgr` to Nx1xHxW BT.601 luma."""
    blue, green, red = bgr.split(1, dim=1)
    return 0.114 * blue + 0.587 * green + 0.299 * red


def add_noise(image: Tensor, sigma: Tensor | float) -> Tensor:
    """Add Gaussian noise with standard deviation `sigma` to `image`, then round and clip."""
    return (image + sigma * torch.randn_like(image)).round().clamp(0, 255)


def compute_sobel(image: Tensor) -> SobelGradients:
    """Return the 3x3 Sobel gradients of `image`, without padding."""
    smoothed_y = image[..., :-2, :] + 2 * image[..., 1:-1, :] + image[..., 2:, :]
    difference_y = image[..., 2:, :] - image[..., :-2, :]
    gradient_x = smoothed_y[..., 2:] - smoothed_y[..., :-2]
    gradient_y = difference_y[..., :-2] + 2 * difference_y[..., 1:-1] + difference_y[..., 2:]
    return gradient_x, gradient_y


@lru_cache(maxsize=256)
def _make_gaussian_matrix(length: int, sigma: float, stride: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    distance = (positions[::stride, None] - positions) / sigma
    weights = torch.exp(-0.5 * distance**2) * (distance.abs() <= 3)
    return weights / weights.sum(dim=1, keepdim=True)


def apply_gaussian_blur(image: Tensor, sigma: float, stride: int) -> Tensor:
    """Blur `image` with a Gaussian of `sigma` pixels, evaluated at every `stride`-th pixel."""
    # Matrix products are faster than a depthwise convolution here.
    height, width = image.shape[-2:]
    vertical = _make_gaussian_matrix(height, sigma, stride, image.device)
    horizontal = _make_gaussian_matrix(width, sigma, stride, image.device)
    with disable_autocast(image):
        return vertical @ (image @ horizontal.T)


def _compute_local_moments(a: Tensor, b: Tensor, sigma: float, stride: int) -> tuple[Tensor, ...]:
    """Return the local means of `a` and `b`, their variances, and their covariance."""
    # Centering reduces the rounding error of the squares.
    a = a - 128
    b = b - 128
    mean_a = apply_gaussian_blur(a, sigma, stride)
    mean_b = apply_gaussian_blur(b, sigma, stride)
    return (
        mean_a + 128,
        mean_b + 128,
        (apply_gaussian_blur(a * a, sigma, stride) - mean_a**2).clamp(min=0),
        (apply_gaussian_blur(b * b, sigma, stride) - mean_b**2).clamp(min=0),
        apply_gaussian_blur(a * b, sigma, stride) - mean_a * mean_b,
    )


def compute_max_gradient_loss(fused: SobelGradients, sources: SobelGradients) -> Tensor:
    """Return the L1 distance of `fused` to the signed gradient of the stronger of `sources`."""
    squared_magnitude = sources[0] ** 2 + sources[1] ** 2
    first_is_stronger = squared_magnitude[:, :1] > squared_magnitude[:, 1:]
    loss_x, loss_y = (
        F.l1_loss(gradient, torch.where(first_is_stronger, source[:, :1], source[:, 1:]))
        for gradient, source in zip(fused, sources, strict=True)
    )
    return (loss_x + loss_y) / (4 * 255)


def compute_edge_preservation(
    fused: SobelGradients, sources: SobelGradients
) -> tuple[Tensor, Tensor]:
    """Compare the gradients `fused` with the gradients of each source.

    Returns:
        How well each source edge's magnitude and orientation are preserved, from 0 to 1, and the
        magnitude of that edge.
    """
    fused_x, fused_y = fused
    source_x, source_y = sources
    fused_magnitude = (fused_x * fused_x + fused_y * fused_y + 0.25).sqrt()
    source_magnitude = (source_x * source_x + source_y * source_y + 0.25).sqrt()
    magnitude_ratio = torch.exp(-(fused_magnitude.log() - source_magnitude.log()).abs())
    cross_product = (fused_x * source_y - fused_y * source_x).abs()
    dot_product = (fused_x * source_x + fused_y * source_y).abs()
    angle_radians = torch.atan(cross_product / (dot_product + 0.25))
    magnitude_score = torch.sigmoid(15 * (magnitude_ratio - 0.5))
    orientation_score = torch.sigmoid(4.4 - 44 / math.pi * angle_radians)
    return magnitude_score * orientation_score, source_magnitude


def compute_qabf(fused: SobelGradients, sources: SobelGradients) -> Tensor:
    """Return Qabf: the edge preservation of `fused`, weighted by the magnitudes of `sources`."""
    preservation, magnitude = compute_edge_preservation(fused, sources)
    return ((preservation * magnitude).sum((1, 2, 3)) / magnitude.sum((1, 2, 3))).mean()


def compute_vif(fused: Tensor, sources: Tensor) -> Tensor:
    """Return the visual information fidelity of `fused` at four scales, summed over `sources`."""
    fused_information = source_information = torch.zeros((), device=fused.device)
    for sigma in (3.4, 1.8, 1.0, 0.6):
        if sigma < 3:  # Each scale after the first halves the resolution.
            fused = apply_gaussian_blur(fused, sigma, 2)
            sources = apply_gaussian_blur(sources, sigma, 2)
        stride = math.ceil(sigma)
        _, _, fused_variance, source_variance, covariance = _compute_local_moments(
            fused, sources, sigma, stride
        )
        gain = covariance.clamp(min=0) / (source_variance + 0.01)
        noise_variance = (fused_variance - gain * covariance).clamp(min=0)
        fused_snr = gain**2 * source_variance / (noise_variance + 2)
        fused_information = fused_information + stride**2 * torch.log1p(fused_snr).sum((2, 3))
        source_snr = source_variance / 2
        source_information = source_information + stride**2 * torch.log1p(source_snr).sum((2, 3))
    # The lower bound removes the reward for amplifying a nearly uniform source.
    min_information = 0.25 * source_information.mean(dim=1, keepdim=True) + 1
    return (fused_information / source_information.clamp(min=min_information)).sum(dim=1).mean()


def _compute_windowed_ssim(
    a: Tensor, b: Tensor, sigma: float, stride: int, c1: float, c2: float
) -> Tensor:
    mean_a, mean_b, variance_a, variance_b, covariance = _compute_local_moments(a, b, sigma, stride)
    luminance = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    ssim_map = luminance * (2 * covariance + c2) / (variance_a + variance_b + c2)
    return ssim_map.mean((0, 2, 3)).sum()


def compute_ssim(fused: Tensor, sources: Tensor) -> Tensor:
    """Return the SSIM of `fused`, summed over `sources`.

    The stabilizing constants are small, so that low-contrast texture affects the result.
    """
    return _compute_windowed_ssim(fused, sources, 2.0, 3, c1=1, c2=0.3)


def compute_standard_ssim(a: Tensor, b: Tensor) -> Tensor:
    """Return the SSIM of `a` and `b` with the standard window and constants."""
    return _compute_windowed_ssim(a, b, 1.5, 1, c1=2.55**2, c2=7.65**2)


def compute_scd(fused: Tensor, sources: Tensor) -> Tensor:
    """Return the sum of the correlations of differences (SCD).

    Each term correlates `fused` minus one of `sources` with the other source.
    """
    difference, other_source = (
        image - image.mean((2, 3), keepdim=True) for image in (fused - sources, sources.flip(1))
    )
    variance_product = ((difference**2).mean((2, 3)) + 1) * ((other_source**2).mean((2, 3)) + 1)
    return ((difference * other_source).mean((2, 3)) / variance_product.sqrt()).sum(dim=1).mean()


def compute_hallucination_loss(fused: Tensor, sources: Tensor) -> Tensor:
    """Return the band-pass amplitude of `fused` beyond that of nearby `sources`, in gray levels."""
    loss = torch.zeros((), device=fused.device)
    for sigma in (2, 4, 8, 16):
        fused_amplitude = _apply_band_pass(fused, sigma).abs()
        source_amplitude = _apply_band_pass(sources, sigma).abs().sum(dim=1, keepdim=True)
        local_maximum = F.max_pool2d(source_amplitude, 3, stride=1, padding=1)
        excess = F.relu(fused_amplitude - 1.3 * local_maximum)
        loss = loss + excess.mean() + 0.05 * excess.amax((1, 2, 3)).mean()
    return loss


def _apply_band_pass(image: Tensor, sigma: int) -> Tensor:
    return apply_gaussian_blur(image, sigma, sigma) - apply_gaussian_blur(image, 2 * sigma, sigma)
