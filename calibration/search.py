"""The search for the most layers that can run in INT8 within the accuracy limits."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx
from tqdm import tqdm

from duskfuse.calibration.calibration_set import CalibrationSample, validate_samples
from duskfuse.calibration.fp16 import crop_probe_pairs, measure_peak_magnitudes
from duskfuse.calibration.quantize import (
    compute_weight_fraction,
    find_weighted_layers,
    measure_activation_ranges,
    quantize_model,
)
from duskfuse.runtime.core.errors import GateError, InputError
from duskfuse.runtime.core.image_ops import Image, get_size_wh, resize_image
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.inference.accuracy_check import (
    DEFAULT_ERROR_LIMIT,
    ErrorMetrics,
    measure_worst_error,
)
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.fp16_conversion import convert_to_fp16
from duskfuse.runtime.inference.model import BundleModel

# Ranges are measured on crops, because every layer's input is held in memory at once.
PROBE_CROP_SIZE_PX = 640
RANKING_CROP_SIZE_PX = 256
# The search tightens the error limit by this margin, so that the held-out frames also pass.
HELD_OUT_ERROR_MARGIN = ErrorMetrics(1, 0.5)

# A thermal image, a visible image and the FP32 graph's output for them.
PairWithExpectedOutput = tuple[Image, Image, Image]


@dataclass(frozen=True)
class QuantizationResult:
    """The result of `calibrate_bundle`. `str()` returns a one-line summary.

    Attributes:
        bundle: The input bundle with an INT8 graph added.
        quantized_layers: The output names of the weighted layers that run in INT8.
        float_layers: The output names of the other weighted layers.
        quantized_weight_fraction: The fraction of weights that are in `quantized_layers`.
        held_out_error: The worst error on the held-out samples.
    """

    bundle: Bundle
    quantized_layers: list[str]
    float_layers: list[str]
    quantized_weight_fraction: float
    held_out_error: ErrorMetrics

    def __str__(self) -> str:
        layer_count = len(self.quantized_layers) + len(self.float_layers)
        return (
            f"INT8 in {len(self.quantized_layers)} of {layer_count} layers "
            f"({self.quantized_weight_fraction:.0%} of the weights). "
            f"Worst held-out frame: {self.held_out_error}. "
            f"Float layers: {', '.join(self.float_layers) or 'none'}."
        )


def _crop_samples(
    samples: list[CalibrationSample], crop_size_px: int
) -> Iterator[CalibrationSample]:
    """Yield an unscaled crop of each sample, cycling through top left, center and bottom right."""
    for index, (thermal, visible) in enumerate(samples):
        top, left = (max(0, length - crop_size_px) * (index % 3) // 2 for length in thermal.shape)
        roi = slice(top, top + crop_size_px), slice(left, left + crop_size_px)
        yield thermal[roi].copy(), visible[roi].copy()


def calibrate_bundle(
    bundle: Bundle, samples: list[CalibrationSample], method: str, limit: ErrorMetrics
) -> QuantizationResult:
    """Add an INT8 graph to `bundle` that quantizes as many layers as `limit` allows.

    If quantizing every layer exceeds the limit, the layers are ranked by sensitivity, and a binary
    search finds how many of the least sensitive layers can be quantized. More then return to FP16
    until the held-out samples pass too.

    Args:
        bundle: The fusion model to quantize.
        samples: The calibration set. Every fourth sample is held out for validation.
        method: The range estimator, "minmax" or "percentile".
        limit: The error limit on `samples`, relative to the FP32 graph. The bundle's references
            must meet `DEFAULT_ERROR_LIMIT`.

    Raises:
        InputError: `samples` are too few or blank, or the model has no weighted layers.
        GateError: No layer can be quantized within `limit`.
    """
    validate_samples(samples)
    samples = [
        (resize_image(thermal, get_size_wh(visible)), visible) for thermal, visible in samples
    ]
    model = onnx.load_from_string(bundle.get_graph("fp32"))
    layers = list(find_weighted_layers(model))
    if not layers:
        raise InputError(f"{bundle.manifest.name} has no weighted layers to quantize. Use fp16.")
    held_out_samples = samples[::4]
    search_samples = [sample for index, sample in enumerate(samples) if index % 4]
    activation_ranges = measure_activation_ranges(
        model, _crop_samples(search_samples, PROBE_CROP_SIZE_PX), method
    )
    fp32_fuser = Fuser(bundle, "onnxruntime", "fp32")
    peaks = measure_peak_magnitudes(model, crop_probe_pairs(bundle.load_references()))

    def make_cases(pairs: Iterable[CalibrationSample]) -> list[PairWithExpectedOutput]:
        return [(*pair, fp32_fuser.fuse(*pair)) for pair in pairs]

    search_cases = make_cases(search_samples)
    ranking_cases = make_cases(_crop_samples(search_samples[:4], RANKING_CROP_SIZE_PX))
    reference_cases = [reference[1:] for reference in bundle.load_references()]
    search_limit = ErrorMetrics(
        limit.psnr + HELD_OUT_ERROR_MARGIN.psnr,
        limit.max_block_error - HELD_OUT_ERROR_MARGIN.max_block_error,
    )

    def build_candidate(int8_layers: Collection[str]) -> tuple[Bundle, OnnxRuntimeBackend]:
        int8_model = convert_to_fp16(quantize_model(model, activation_ranges, int8_layers), peaks)
        candidate = bundle.with_graph("int8", int8_model.SerializeToString())
        return candidate, OnnxRuntimeBackend(BundleModel(candidate), "int8", get_cpu_count())

    def measure_sensitivity(layer: str) -> float:
        """Return the larger PSNR shortfall, in dB, with only `layer` quantized."""
        _, backend = build_candidate([layer])
        return max(
            limit.psnr - measure_worst_error(backend.fuse, ranking_cases).psnr,
            DEFAULT_ERROR_LIMIT.psnr - measure_worst_error(backend.fuse, reference_cases).psnr,
        )

    def meets_limits(layer_count: int) -> bool:
        """Return whether every case passes with the first `layer_count` layers quantized."""
        _, backend = build_candidate(layers[:layer_count])
        checks = (reference_cases, DEFAULT_ERROR_LIMIT), (search_cases, search_limit)
        # Cases are measured one at a time, so that the first failure ends the check.
        return all(
            measure_worst_error(backend.fuse, [case]).is_within(case_limit)
            for cases, case_limit in checks
            for case in cases
        )

    held_out_cases = make_cases(held_out_samples)

    def meets_held_out_limit(layer_count: int) -> bool:
        _, backend = build_candidate(layers[:layer_count])
        return measure_worst_error(backend.fuse, held_out_cases).is_within(limit)

    quantized_count = len(layers)
    if not (meets_limits(quantized_count) and meets_held_out_limit(quantized_count)):
        sensitivities = {
            layer: measure_sensitivity(layer)
            for layer in tqdm(layers, "Ranking layers", disable=None)
        }
        layers.sort(key=sensitivities.__getitem__)
        # The range starts at 1, so the index of the first failing count is the last passing count.
        quantized_count = bisect_left(
            range(1, quantized_count), True, key=lambda count: not meets_limits(count)
        )
        while quantized_count and not (
            meets_held_out_limit(quantized_count) and meets_limits(quantized_count)
        ):
            quantized_count -= 1
    if not quantized_count:
        raise GateError(
            f"No layer can be quantized to INT8 within the limit ({limit}). "
            "Use fp16, or lower --min-psnr."
        )

    quantized_layers = layers[:quantized_count]
    int8_bundle, backend = build_candidate(quantized_layers)
    return QuantizationResult(
        bundle=int8_bundle,
        quantized_layers=quantized_layers,
        float_layers=layers[quantized_count:],
        quantized_weight_fraction=compute_weight_fraction(model, quantized_layers),
        held_out_error=measure_worst_error(backend.fuse, held_out_cases),
    )
