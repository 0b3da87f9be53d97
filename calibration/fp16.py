"""Measures the peak magnitudes that decide which tensors of a fusion graph can be FP16."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import onnx

from duskfuse.calibration.onnx_utils import iter_activations
from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.inference.bundle import ReferenceSample
from duskfuse.runtime.inference.fp16_conversion import FP16_SEED_OPS, PeakMagnitudes, load_constants

# The rows and columns of the headlights in the references. Probing retains every activation at
# once, which for a deep model fits in memory only on small crops.
PROBE_CROP_SLICES = slice(40, 88), slice(32, 80)
# The widths are congruent modulo 7 and 32, so both have the same border at either stride.
STRIP_WIDTHS_PX = 64, 288
# A peak that changes by more than this ratio between the two widths depends on the frame size.
# Even the square root of a sum over pixels doubles.
MAX_PEAK_GROWTH_RATIO = 1.7


def crop_probe_pairs(references: Iterable[ReferenceSample]) -> list[tuple[Image, Image]]:
    """Return the thermal and visible images of `references`, cropped to `PROBE_CROP_SLICES`."""
    return [
        (reference.thermal[PROBE_CROP_SLICES].copy(), reference.visible[PROBE_CROP_SLICES].copy())
        for reference in references
    ]


def measure_peak_magnitudes(
    model: onnx.ModelProto, pairs: Sequence[tuple[Image, Image]]
) -> PeakMagnitudes:
    """Return the peak magnitude of each float constant and activation of `model` over `pairs`.

    The peak is infinite for a tensor whose magnitude depends on the frame size.
    """
    nodes = model.graph.node
    constants = load_constants(model)
    activation_names = [name for node in nodes for name in node.output if name]
    activations = iter_activations(model, activation_names, pairs)
    peaks = _compute_peak_magnitudes(chain([constants], activations))

    # No other FP16 operator can sum over pixels or consume such a sum.
    operand_names = {
        name
        for node in nodes
        if node.op_type in (*FP16_SEED_OPS, "Softmax")
        for name in chain(node.input, node.output)
    }
    candidate_names = sorted(peaks.keys() & (operand_names - constants.keys()))
    if candidate_names:
        narrow_peaks, wide_peaks = (
            _compute_peak_magnitudes(
                iter_activations(model, candidate_names, _make_strip_pairs(pairs, width_px))
            )
            for width_px in STRIP_WIDTHS_PX
        )
        for name in candidate_names:
            is_shrinking = narrow_peaks[name] > MAX_PEAK_GROWTH_RATIO * wide_peaks[name]
            # A tensor that stays below 1 on the wide strip cannot overflow at any frame size.
            is_growing = wide_peaks[name] > max(MAX_PEAK_GROWTH_RATIO * narrow_peaks[name], 1)
            if is_shrinking or is_growing:
                peaks[name] = np.inf
    return peaks


def _compute_peak_magnitudes(tensor_sets: Iterable[dict[str, Array]]) -> PeakMagnitudes:
    peaks: PeakMagnitudes = {}
    for tensors in tensor_sets:
        for name, tensor in tensors.items():
            if tensor.dtype == np.float32:
                peaks[name] = max(peaks.get(name, 0), float(np.abs(tensor).max(initial=0)))
    return peaks


def _make_strip_pairs(
    pairs: Sequence[tuple[Image, Image]], width_px: int
) -> list[tuple[Image, Image]]:
    """Tile a small patch of each image to `width_px` columns, mirrored to avoid seams."""

    def make_strip(image: Image) -> Image:
        patch = image[16:32, 22:26]
        return np.hstack([patch, patch[:, ::-1]] * (width_px // 8))

    return [(make_strip(thermal), make_strip(visible)) for thermal, visible in pairs]
