"""Edge features for cross-modal matching.

Thermal and visible intensities are uncorrelated, but an edge has the same orientation in both.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, to_luma

ImagePairs = Sequence[tuple[Image, Image]]  # grayscale (thermal, visible) pairs

MAX_WORKING_DIMENSION_PX = 960
WHITENING_EXPONENT = 0.75
# This is the squared Sobel response to a step of about two gray levels.
GRADIENT_POWER_FLOOR = 60
# The contrast threshold for text, in gray levels, in a flat image and in a textured image.
TEXT_CONTRAST_RANGE = 25, 70


def to_working_image(image: Image, max_dimension_px: int = MAX_WORKING_DIMENSION_PX) -> Image:
    """Convert `image` to grayscale, and downscale it to at most `max_dimension_px` per axis."""
    size = compute_working_size(get_size_wh(image), max_dimension_px)
    return resize_antialiased(to_luma(image), size)


def compute_working_size(size: Size, max_dimension_px: int = MAX_WORKING_DIMENSION_PX) -> Size:
    """Scale `size` down, if necessary, so that neither dimension exceeds `max_dimension_px`."""
    return scale_size(size, min(1, max_dimension_px / max(size)))


def scale_size(size: Size, scale: float) -> Size:
    """Multiply `size` by `scale`, rounding each dimension to at least 1 pixel."""
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_antialiased(image: Image, size: Size) -> Image:
    """Resize `image` to `size` without aliasing, which would add spurious edges."""
    # Repeated halving is faster than a single large reduction.
    while image.shape[1] >= 4 * size[0] and not (image.shape[0] % 2 or image.shape[1] % 2):
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(image, size, interpolation=interpolation)


def compute_orientation_field(
    gray: Image, valid_mask: Image | None = None, equalize: bool = False
) -> Array:
    """Encode the gradients of `gray` at twice their angle, which makes them polarity-invariant.

    Args:
        gray: The grayscale image.
        valid_mask: The field is zero wherever this mask is zero.
        equalize: Weight weak edges nearly as much as strong edges, which reduces chance matches.

    Returns:
        A float32 array of shape (height, width, 2). Channel 0 responds to horizontal and vertical
        edges, and channel 1 to diagonal edges.
    """
    blurred = cv2.GaussianBlur(gray.astype(np.float32), (5, 5), 0.8)
    dx, dy = cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)
    power = dx * dx + dy * dy
    # Local contrast normalization keeps one hot object from dominating low-contrast structure.
    local_magnitude = cv2.blur(np.sqrt(power), (25, 25))
    regularizer = 5 * local_magnitude * local_magnitude + GRADIENT_POWER_FLOOR
    weight = 1 / (power + regularizer * (0.2 if equalize else 1))
    field = cv2.merge([(dx * dx - dy * dy) * weight, 2 * dx * dy * weight])
    # The local mean is subtracted; otherwise any two scenes with vertical edges would correlate.
    field = field - cv2.blur(field, (9, 9) if equalize else (25, 25))
    return field if valid_mask is None else cv2.copyTo(field, valid_mask)


def compute_edge_density(gray: Image) -> float:
    """Return the fraction of edge pixels in `gray`.

    The top and bottom sixths are excluded, because they may contain text overlays.
    """
    gradient = cv2.morphologyEx(to_working_image(gray, 128), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    return float(np.mean(gradient[len(gradient) // 6 : -len(gradient) // 6] > 8))


def mask_text_overlay(thermal: Image) -> Image:
    """Return a mask that is 0 around burned-in text in `thermal` and 255 elsewhere.

    Text is detected by its strokes, which are thinner and higher in contrast than warm objects.
    """
    percent_px = max(thermal.shape) / 100
    stroke_kernel = np.ones((3 + 2 * round(percent_px / 2),) * 2, np.uint8)
    contrast = np.maximum(
        cv2.morphologyEx(thermal, cv2.MORPH_TOPHAT, stroke_kernel),
        cv2.morphologyEx(thermal, cv2.MORPH_BLACKHAT, stroke_kernel),
    )
    is_stroke = contrast > np.clip(6 * np.percentile(contrast[::2, ::2], 70), *TEXT_CONTRAST_RANGE)
    window_size = round(8 * percent_px) + 1, round(3 * percent_px) + 1
    is_text = cv2.blur(is_stroke.astype(np.float32), window_size) > 0.13
    margin_kernel = np.ones((round(6 * percent_px) + 1, round(9 * percent_px) + 1), np.uint8)
    return np.uint8(255) * (cv2.dilate(is_text.astype(np.uint8), margin_kernel) == 0)


def compute_spectrum(field: Array, size: Size) -> Array:
    """Return the DFT of the complex-valued `field`, zero-padded to `size`."""
    padding = 0, size[1] - field.shape[0], 0, size[0] - field.shape[1]
    return cv2.dft(cv2.copyMakeBorder(field, *padding, cv2.BORDER_CONSTANT), nonzeroRows=len(field))


def compute_cross_correlation(
    moving_spectra: Sequence[Array], fixed_spectra: Sequence[Array]
) -> Array:
    """Return the circular cross-correlation of two sets of fields, summed over all frames.

    Element [y, x] scores the translation of the moving fields by (x, y). The cross-power spectrum
    is partly whitened to suppress long straight edges and periodic patterns, which match by chance.
    """
    products = [
        cv2.mulSpectrums(fixed, moving, 0, conjB=True)
        for moving, fixed in zip(moving_spectra, fixed_spectra, strict=True)
    ]
    cross_power = sum(products[1:], products[0]).view(np.complex64)
    magnitude = np.abs(cross_power)
    cross_power *= (magnitude + 0.3 * magnitude.mean() + 1e-6) ** -WHITENING_EXPONENT
    return cv2.idft(cross_power.view(np.float32), flags=cv2.DFT_SCALE)[..., 0]
