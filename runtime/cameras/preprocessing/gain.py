"""Automatic gain control (AGC): temporally stable tone mapping of raw thermal counts to 8 bits."""

import math

import numpy as np

from duskfuse.runtime.core.image_ops import Array, Image, Size
from duskfuse.runtime.core.jit import jit_kernel
from duskfuse.runtime.core.lazy_image import LazyImage

# A piecewise linear curve of shape (2, N): the knots' counts, then their gray levels.
ToneCurve = Array

# The tails are excluded so that defective pixels do not affect the curve.
QUANTILES = np.linspace(0.003, 0.997, 49)
SAMPLE_PIXEL_COUNT = 5000
# The output range of `QUANTILES`. It leaves headroom for detail in the tails.
BLACK_LEVEL = 6
WHITE_LEVEL = 238
# Sensor noise is amplified to at most this standard deviation, in gray levels.
MAX_NOISE_LEVELS = 2.5
TIME_CONSTANT_SECONDS = 2.0
# If the median moves by this many gray levels, smoothing is skipped, because the image would be
# unusable until the curve caught up.
SCENE_CHANGE_LEVELS = 70


class GainControl:
    """Automatic gain control (AGC) that converts raw thermal frames to uint8 for `Fuser`.

    The tone curve equalizes the histogram between the 0.3% and 99.7% quantiles. Its slope is
    limited so that sensor noise stays within 2.5 gray levels. The curve is smoothed over time with
    a time constant of 2 seconds, except at a scene change.

    An instance keeps state between frames and is not thread-safe, so use one for each camera.

    Example:
        gain_control = GainControl()
        ir = gain_control(raw, frame_index / fps)
    """

    def __init__(self) -> None:
        self._curve: ToneCurve | None = None
        self._timestamp = 0.0
        # The (center, scale) with which `to_counts` quantizes its input.
        self._quantization: tuple[float, float] | None = None

    def __call__(self, raw: Image, time: float) -> Image:
        """Update the tone curve from one frame, and apply it.

        Args:
            raw: An HxW array of uint16 counts, or of floats in any unit, such as degrees Celsius.
                It is not modified.
            time: The frame's timestamp in seconds. Only differences between calls matter.

        Returns:
            A new uint8 HxW array in which higher input values are brighter.
        """
        counts = self.to_counts(raw)
        return apply_lut(counts, self.compute_lut(counts, time))

    def compute_lut(self, counts: Image, time: float) -> Image:
        """Update the tone curve from one frame, and return it as a lookup table (LUT).

        Args:
            counts: An HxW uint16 array.
            time: The frame's timestamp in seconds.

        Returns:
            A uint8 array of length 65,536 that maps each count to its gray level in this frame.
        """
        step = max(1, round(math.sqrt(math.prod(counts.shape) / SAMPLE_PIXEL_COUNT)))
        curve = _compute_tone_curve(counts[::step], step)
        previous_curve = self._curve
        if previous_curve is not None:
            median_index = curve.shape[1] // 2
            median_level = np.interp(curve[0, median_index], *previous_curve)
            if abs(median_level - previous_curve[1, median_index]) < SCENE_CHANGE_LEVELS:
                decay = math.exp(-abs(time - self._timestamp) / TIME_CONSTANT_SECONDS)
                curve += (previous_curve - curve) * decay
        self._curve = curve
        self._timestamp = time
        return _build_lut(curve[0], curve[1])

    def to_counts(self, values: Image) -> Image:
        """Quantize a frame to the uint16 counts that `compute_lut` takes.

        Floats have no known unit, so the first frame determines an offset and a scale. If a later
        frame approaches the limits of uint16, both are recomputed and the tone curve is reset.

        Args:
            values: An HxW array. NaN maps to the middle of the range, 32,768.

        Returns:
            `values` itself if it is uint16, and otherwise a new uint16 array.
        """
        if values.dtype == np.uint16:
            return values
        samples = values[::4, ::4]
        samples = samples[np.isfinite(samples)]
        percentiles = np.percentile(samples, (1, 50, 99)).tolist() if samples.size else (0, 0, 0)
        low, median, high = percentiles
        center, scale = self._quantization or (math.inf, 1)
        is_in_range = max(high - center, center - low) * scale < 30000
        if not is_in_range:
            center = median
            scale = 1000 / ((high - low) or 1)
            self._quantization = center, scale
            self._curve = None
        counts = np.nan_to_num((values - center) * scale + 32768, nan=32768)
        return np.clip(counts, 0, 65535).astype(np.uint16)


class LutImage(LazyImage):
    """The image `lut[counts]`. It exposes both parts so that a GPU graph can apply the LUT."""

    def __init__(self, counts: LazyImage, lut: Image) -> None:
        super().__init__(lambda: apply_lut(counts.get_pixels(), lut))
        self.counts = counts
        self.lut = lut

    @property
    def size(self) -> Size:
        return self.counts.size


def apply_lut(counts: Image, lut: Image) -> Image:
    """Return `lut[counts]` as uint8. `lut` must cover every value in `counts`."""
    output = np.empty(counts.shape, np.uint8)
    _apply_lut_kernel(counts.reshape(-1), lut, output.reshape(-1))
    return output


def _compute_tone_curve(rows: Image, column_step: int) -> ToneCurve:
    left, center, right = (rows[:, x : rows.shape[1] - 2 + x : column_step] for x in range(3))
    sorted_counts = np.sort(center, axis=None)
    quantile_counts = sorted_counts[(QUANTILES * sorted_counts.size).astype(int)]
    # The ramp keeps the knots strictly increasing when quantiles are equal.
    knots = quantile_counts + np.linspace(-0.5, 0.5, len(QUANTILES))
    # A second difference cancels smooth scene content. For noise with a standard deviation of 1,
    # the lower quartile of its magnitude is 0.78.
    second_differences = np.sort(np.abs(left + (right - 2.0 * center)), axis=None)
    noise_sigma = second_differences[second_differences.size // 4] / 0.78
    max_slope = MAX_NOISE_LEVELS / max(noise_sigma, 1)

    # Half of the gray levels are allocated by pixel count, and half by temperature range. Bin
    # widths are clipped so that the empty range between the scene and a hot object gets few
    # levels. Otherwise the scene would darken whenever such an object appeared.
    bin_widths = np.diff(knots)
    clipped_widths = np.minimum(bin_widths, 4 * np.sort(bin_widths)[len(bin_widths) // 2])
    fractions = (clipped_widths / clipped_widths.sum() + 1 / len(bin_widths)) / 2
    level_steps = np.minimum(fractions * (WHITE_LEVEL - BLACK_LEVEL), max_slope * bin_widths)
    first_level = (BLACK_LEVEL + WHITE_LEVEL - level_steps.sum()) / 2
    gray_levels = np.concatenate([[0], level_steps.cumsum()]) + first_level

    # The tails extend to 0 and 255. Each spans at least a quarter of the knots' range, so its
    # slope is low if little headroom remains.
    knot_range = knots[-1] - knots[0]
    lower_tail_width = max(gray_levels[0] / max_slope, knot_range / 4)
    upper_tail_width = max((255 - gray_levels[-1]) / max_slope, knot_range / 4)
    all_knots = [knots[0] - lower_tail_width, *knots, knots[-1] + upper_tail_width]
    return np.array([all_knots, [0, *gray_levels, 255]])


@jit_kernel
def _build_lut(knots: Array, gray_levels: Array) -> Image:
    lut = np.zeros(65536, np.uint8)
    for index in range(len(knots) - 1):
        start, stop = knots[index], knots[index + 1]
        slope = (gray_levels[index + 1] - gray_levels[index]) / (stop - start)
        for count in range(max(math.ceil(start), 0), min(math.ceil(stop), 65536)):
            lut[count] = int(gray_levels[index] + slope * (count - start) + 0.5)
    lut[math.ceil(knots[-1]) :] = 255
    return lut


@jit_kernel
def _apply_lut_kernel(counts: Image, lut: Image, output: Image) -> None:
    for index in range(len(counts)):
        output[index] = lut[counts[index]]
