"""The error of each precision against the original model, measured on the user's frames."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, NamedTuple

from tqdm import tqdm

from duskfuse.runtime.core.constants import BackendOption, Precision
from duskfuse.runtime.core.errors import DuskfuseError, GateError, InputError, UnavailableError
from duskfuse.runtime.core.image_ops import Image, get_size_wh, resize_image, to_luma
from duskfuse.runtime.evaluation import metrics
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.inference.accuracy_check import ErrorMetrics
from duskfuse.runtime.inference.backends import load_backend
from duskfuse.runtime.inference.bundle import Bundle, ReferenceSample

MAX_WORST_FRAMES = 2


class FrameResult(NamedTuple):
    """One precision's output for a reference sample, and the error of that output."""

    error: ErrorMetrics
    reference: ReferenceSample
    actual: Image


@dataclass
class PrecisionResult:
    """The accumulated results of one precision.

    Attributes:
        precision: The precision under test.
        fuser: The `Fuser` that runs at `precision`, or None before the first frame.
        failure_message: The message of the `GateError` that ended the evaluation, if any.
        frame_errors: Each frame's error against the reference output.
        frame_scores: Each frame's fusion metrics, plus "ssim" and "brightness", which are the SSIM
            and the mean luma difference against the reference output.
        latencies_ms: Each frame's fusion latency.
        worst_frames: Up to `MAX_WORST_FRAMES` frames. Those beyond the error limit come first, and
            then those with the lowest PSNR.
    """

    precision: Precision
    fuser: Fuser | None = None
    failure_message: str | None = None
    frame_errors: list[ErrorMetrics] = field(default_factory=list)
    frame_scores: list[dict[str, float]] = field(default_factory=list)
    latencies_ms: list[float] = field(default_factory=list)
    worst_frames: list[FrameResult] = field(default_factory=list)

    def evaluate_frame(
        self,
        reference: ReferenceSample,
        reference_scores: dict[str, float],
        error_limit: ErrorMetrics,
    ) -> None:
        """Fuse the inputs of `reference` with `fuser`, and record the results.

        Args:
            reference: The inputs and the original model's output.
            reference_scores: The fusion metrics of that output, reused if `fuser` reproduces it.
            error_limit: The limit by which `worst_frames` is ordered.

        Raises:
            GateError: `fuser` fails its accuracy check.
        """
        assert self.fuser
        _, thermal, visible, expected = reference
        # The first call warms up, so that the second has the latency of a running stream.
        self.fuser.fuse(thermal, visible)
        start_time = time.perf_counter()
        actual = self.fuser.fuse(thermal, visible)
        self.latencies_ms.append(1000 * (time.perf_counter() - start_time))

        error = ErrorMetrics.from_images(actual, expected)
        self.frame_errors.append(error)
        is_identical = error.max_block_error == 0
        scores = reference_scores if is_identical else metrics.score(actual, thermal, visible)
        ssim = metrics.score(actual, expected, expected, ["SSIM-standard"])["SSIM-standard"]
        brightness_shift = float(to_luma(actual).mean() - to_luma(expected).mean())
        self.frame_scores.append(scores | {"ssim": ssim, "brightness": brightness_shift})

        self.worst_frames.append(FrameResult(error, reference, actual))
        self.worst_frames.sort(
            key=lambda frame: (frame.error.is_within(error_limit), frame.error.psnr)
        )
        del self.worst_frames[MAX_WORST_FRAMES:]

    def get_summary(
        self, mean_reference_scores: dict[str, float], error_limit: ErrorMetrics
    ) -> dict[str, Any]:
        """Return this precision's entry in the "results" of `duskfuse validate --json`.

        The precision passes if every frame is within `error_limit`. The drop of each metric is a
        percentage of its value in `mean_reference_scores`.
        """
        if self.failure_message or not self.fuser:
            return {"precision": self.precision, "passed": False, "failure": self.failure_message}
        mean_scores = metrics.average_scores(self.frame_scores)
        worst_error = ErrorMetrics.aggregate_worst(self.frame_errors)
        return {
            "precision": self.precision,
            "passed": worst_error.is_within(error_limit),
            "backend": self.fuser.backend,
            "psnr_mean": fmean(error.psnr for error in self.frame_errors),
            "psnr_worst": worst_error.psnr,
            "block_worst": worst_error.max_block_error,
            "ssim": mean_scores["ssim"],
            "brightness_shift": mean_scores["brightness"],
            "latency_ms": median(self.latencies_ms),
            "drop_percent": {
                name: 100 * (expected - mean_scores[name]) / abs(expected) if expected else 0.0
                for name, expected in mean_reference_scores.items()
            },
        }


def validate_precisions(
    bundle: Bundle,
    pairs: Iterable[tuple[Image, Image]],
    backend: BackendOption,
    precisions: Iterable[Precision],
    error_limit: ErrorMetrics,
) -> tuple[dict[str, Any], list[PrecisionResult]]:
    """Compare the output of each precision with that of the original model.

    Args:
        bundle: The model.
        pairs: The aligned thermal and visible images.
        backend: The backend that runs each precision.
        precisions: The precisions to test. If empty, all that `backend` can run are tested.
        error_limit: The limit that every frame must meet.

    Returns:
        The report that `duskfuse validate --json` prints, and each precision's result, which holds
        its worst frames.

    Raises:
        InputError: `pairs` is empty.
    """
    fuse_reference, reference_description = _load_reference_model(bundle)
    precisions = precisions or _get_supported_precisions(bundle, backend)
    results = [PrecisionResult(precision) for precision in precisions]
    reference_scores = []
    for index, (thermal, visible) in enumerate(tqdm(pairs, unit="pair", disable=None)):
        thermal = resize_image(thermal, get_size_wh(visible))
        expected = fuse_reference(thermal, visible)
        reference = ReferenceSample(f"Pair {index + 1}", thermal, visible, expected)
        reference_scores.append(metrics.score(expected, thermal, visible))
        for result in results:
            if result.failure_message:
                continue
            try:
                result.fuser = result.fuser or Fuser(bundle, backend, result.precision)
                result.fuser.should_check_real_frames = False
                result.evaluate_frame(reference, reference_scores[-1], error_limit)
            except GateError as error:
                result.failure_message = str(error)
    if not reference_scores:
        raise InputError("The input has no frame pairs. Check both sources.")
    mean_reference_scores = metrics.average_scores(reference_scores)
    summaries = [result.get_summary(mean_reference_scores, error_limit) for result in results]
    report = {
        "model": bundle.manifest.name,
        "reference": reference_description,
        "pairs": len(reference_scores),
        "limits": {"psnr_worst": error_limit.psnr, "block_worst": error_limit.max_block_error},
        "passed": all(summary["passed"] for summary in summaries),
        "reference_metrics": mean_reference_scores,
        "results": summaries,
    }
    return report, results


def _get_supported_precisions(bundle: Bundle, backend: BackendOption) -> list[Precision]:
    if backend != "torch":
        return list(bundle.precisions)
    return ["fp32", "fp16"] if load_backend("torch").is_on_gpu() else ["fp32"]


def _load_reference_model(bundle: Bundle) -> tuple[Callable[[Image, Image], Image], str]:
    """Return the function that computes the reference output, and its description."""
    if bundle.manifest.architecture is None:
        return Fuser(bundle, "onnxruntime", "fp32").fuse, "the model's own FP32 output"
    try:
        return Fuser(bundle, "torch", "fp32").fuse, "PyTorch in FP32"
    except DuskfuseError as error:
        is_missing = isinstance(error, UnavailableError)
        reason = "is not installed" if is_missing else "cannot run this model"
        description = f"the FP32 graph, which export verified against PyTorch (PyTorch {reason})"
        return Fuser(bundle, "onnxruntime", "fp32").fuse, description
