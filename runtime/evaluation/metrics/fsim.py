"""Feature similarity (FSIM; Zhang et al., 2011), based on Kovesi's phase congruency."""

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numba import float32

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.jit import jit_kernel
from duskfuse.runtime.evaluation.metrics.structure import average_blocks

WAVELENGTHS_PX = (6, 12, 24, 48)
ORIENTATION_COUNT = 4


class _FeatureMaps(NamedTuple):
    phase_congruency: Image
    gradient_magnitude: Image


def compute_mean_fsim(fused: Image, thermal: Image, visible: Image) -> float:
    """Return the mean of the FSIM of `fused` with `thermal` and with `visible`."""
    fused_features = _extract_features(fused)
    thermal_fsim = _compute_fsim(fused_features, _extract_features(thermal))
    visible_fsim = _compute_fsim(fused_features, _extract_features(visible))
    return (thermal_fsim + visible_fsim) / 2


def _extract_features(image: Image) -> _FeatureMaps:
    image = average_blocks(image, max(1, round(min(image.shape) / 256)))
    gradient_x = cv2.Scharr(image, -1, 1, 0, scale=1 / 16, borderType=cv2.BORDER_CONSTANT)
    gradient_y = cv2.Scharr(image, -1, 0, 1, scale=1 / 16, borderType=cv2.BORDER_CONSTANT)
    return _FeatureMaps(_compute_phase_congruency(image), cv2.magnitude(gradient_x, gradient_y))


def _compute_fsim(fused: _FeatureMaps, source: _FeatureMaps) -> float:
    # The stabilizers are the paper's constants T1 and T2.
    phase_similarity = _compute_similarity(
        fused.phase_congruency, source.phase_congruency, stabilizer=0.85
    )
    gradient_similarity = _compute_similarity(
        fused.gradient_magnitude, source.gradient_magnitude, stabilizer=160
    )
    weights = np.maximum(fused.phase_congruency, source.phase_congruency) + 1e-9
    return float(np.average(phase_similarity * gradient_similarity, weights=weights))


def _compute_similarity(map_a: Image, map_b: Image, stabilizer: float) -> Image:
    return (2 * map_a * map_b + stabilizer) / (map_a * map_a + map_b * map_b + stabilizer)


@lru_cache(maxsize=4)
def _make_filter_bank(height: int, width: int) -> list[tuple[Image, float]]:
    """Return the log-Gabor filters and the noise factor of each orientation.

    The noise factor converts the median amplitude at the finest scale to the noise threshold.
    """
    frequency_y, frequency_x = (
        np.fft.fftfreq(length) * (length / (length - length % 2)) for length in (height, width)
    )
    radius = np.hypot(frequency_x, frequency_y[:, None])
    angle = np.arctan2(-frequency_x, frequency_y[:, None])
    low_pass = 1 / (1 + (radius / 0.45) ** 30)
    # Avoid log(0) at the DC term, and remove that term from every filter.
    radius[0, 0] = 1
    low_pass[0, 0] = 0
    log_frequency_ratios = np.log(radius * np.reshape(WAVELENGTHS_PX, (-1, 1, 1)))
    radial_filters = low_pass * np.exp(-(log_frequency_ratios**2) / (2 * math.log(0.55) ** 2))
    angular_sigma = math.pi / ORIENTATION_COUNT / 1.2
    # This is the mean plus two standard deviations of a Rayleigh distribution of scale 1.
    mean_plus_two_sigma = math.sqrt(math.pi / 2) + 2 * math.sqrt(2 - math.pi / 2)
    filter_bank = []
    for orientation_index in range(ORIENTATION_COUNT):
        orientation = orientation_index * math.pi / ORIENTATION_COUNT
        angle_offset = (angle - orientation + math.pi) % (2 * math.pi) - math.pi
        filters = radial_filters * np.exp(-(angle_offset**2) / (2 * angular_sigma**2))
        impulse_response = np.fft.ifft2(filters.sum(axis=0)).real
        total_energy = np.sum(impulse_response**2) * impulse_response.size
        rayleigh_scale_squared = total_energy / (math.log(2) * np.sum(filters[0] ** 2))
        noise_factor = math.sqrt(rayleigh_scale_squared) * mean_plus_two_sigma / 1.7
        filter_bank.append((filters.astype(np.float32), noise_factor))
    return filter_bank


def _compute_phase_congruency(image: Image) -> Image:
    interleaved_spectrum = cv2.dft(image, flags=cv2.DFT_COMPLEX_OUTPUT | cv2.DFT_SCALE)
    spectrum = interleaved_spectrum.view(np.complex64)[..., 0]
    energy = np.zeros_like(image)
    amplitude = np.full_like(image, 1e-4)
    responses = np.empty((len(WAVELENGTHS_PX), *image.shape), np.complex64)
    for filters, noise_factor in _make_filter_bank(*image.shape):
        np.multiply(spectrum, filters, out=responses)
        for response in responses[..., None].view(np.float32):
            cv2.idft(response, response)
        finest_amplitude = np.abs(responses[0]).ravel()
        median_index = finest_amplitude.size // 2
        noise_threshold = noise_factor * np.partition(finest_amplitude, median_index)[median_index]
        _accumulate_phase_energy(
            responses.view(np.float32).reshape(len(responses), -1),
            noise_threshold,
            energy.ravel(),
            amplitude.ravel(),
        )
    return energy / amplitude


@jit_kernel
def _accumulate_phase_energy(
    responses: Array, noise_threshold: float, energy: Array, amplitude: Array
) -> None:
    """Add one orientation's local energy above `noise_threshold`, and its amplitude, in place.

    Each row of `responses` holds the interleaved real and imaginary parts for one wavelength.
    """
    for pixel in range(len(energy)):
        real_sum = imaginary_sum = phase_energy = amplitude_sum = float32(0)
        for scale in range(len(WAVELENGTHS_PX)):
            real_sum += responses[scale, 2 * pixel]
            imaginary_sum += responses[scale, 2 * pixel + 1]
        for scale in range(len(WAVELENGTHS_PX)):
            even, odd = responses[scale, 2 * pixel], responses[scale, 2 * pixel + 1]
            phase_energy += (
                even * real_sum + odd * imaginary_sum - abs(odd * real_sum - even * imaginary_sum)
            )
            amplitude_sum += np.sqrt(even * even + odd * odd)
        magnitude = np.sqrt(real_sum * real_sum + imaginary_sum * imaginary_sum) + float32(1e-4)
        energy[pixel] += max(phase_energy / magnitude - noise_threshold, float32(0))
        amplitude[pixel] += amplitude_sum
