"""`duskfuse validate`: runs the validation, and formats its report as text or standalone HTML."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import jinja2
from tabulate import tabulate

from duskfuse.runtime.core.constants import BackendOption, Precision
from duskfuse.runtime.core.files import check_output_path, write_atomic
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.evaluation.validate import FrameResult, PrecisionResult, validate_precisions
from duskfuse.runtime.inference.accuracy_check import ErrorMetrics
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.pipeline.pair_sampler import PairSampler

# Maps a key of a precision's summary to its row label and its format specification.
ROW_FORMATS = {
    "backend": ("Backend", ""),
    "psnr_mean": ("PSNR, mean (dB)", ".1f"),
    "psnr_worst": ("PSNR, worst frame (dB)", ".1f"),
    "block_worst": ("Worst 8x8 block (gray levels)", ".2f"),
    "ssim": ("SSIM", ".5f"),
    "brightness_shift": ("Brightness shift (gray levels)", "+.3f"),
    "latency_ms": ("Latency (ms)", ".2f"),
}
# The error, in gray levels, that a difference map shows as white.
DIFFERENCE_MAP_FULL_SCALE = 12


@dataclass(frozen=True)
class ValidationOptions:
    """The options of `duskfuse validate`, other than those that select the cameras.

    Attributes:
        model: The name of a built-in model, or the path of a bundle.
        backend: The backend that runs each precision.
        precisions: The precisions to test. If empty, all that `backend` can run are tested.
        max_pairs: The maximum number of pairs to sample from the input.
        min_psnr: The minimum PSNR of any frame, in dB.
        max_block: The maximum mean absolute error of any 8x8 block, in gray levels.
        html_path: The output path of the HTML report, or None to write no file.
        overwrite: Whether to replace an existing `html_path`.
    """

    model: str
    backend: BackendOption
    precisions: tuple[Precision, ...]
    max_pairs: int
    min_psnr: float
    max_block: float
    html_path: Path | None
    overwrite: bool


def run_validation(options: ValidationOptions, camera_options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a model, and write the report with the worst frames to `options.html_path`, if set.

    Args:
        options: The model, the error limits and the output.
        camera_options: The keyword arguments of `PairSampler`.

    Returns:
        The report of `validate_precisions`.

    Raises:
        InputError: The sources, the model or the output path are invalid.
    """
    sampler = PairSampler(**camera_options)
    error_limit = ErrorMetrics(options.min_psnr, options.max_block)
    if options.html_path:
        check_output_path(options.html_path, options.overwrite, sampler.reader.files)
    bundle = Bundle.open(options.model)
    pairs = sampler.sample_aligned_pairs(options.max_pairs)
    report, results = validate_precisions(
        bundle, pairs, options.backend, options.precisions, error_limit
    )
    if options.html_path:
        write_atomic(options.html_path, render_html_report(report, results).encode())
    return report


def _make_table_rows(report: dict[str, Any]) -> list[list[str]]:
    """Return a table with one column per precision. A cell is empty if its value is missing."""
    summaries = report["results"]
    rows = [
        ["", *(summary["precision"] for summary in summaries)],
        ["Result", *("pass" if summary["passed"] else "FAIL" for summary in summaries)],
    ]
    for key, (label, spec) in ROW_FORMATS.items():
        cells = [format(summary[key], spec) if key in summary else "" for summary in summaries]
        rows.append([label, *cells])
    drops_per_precision = [summary.get("drop_percent") for summary in summaries]
    for name in report["reference_metrics"]:
        cells = [f"{drops[name]:+.3f}" if drops else "" for drops in drops_per_precision]
        rows.append([f"{name} drop (%)", *cells])
    return rows


def _make_header_lines(report: dict[str, Any]) -> list[str]:
    return [
        "{model} on {pairs} pairs, against {reference}.".format(**report),
        "Limits: {psnr_worst:g} dB on the worst frame, and {block_worst:g} gray levels in the "
        "worst block.".format(**report["limits"]),
        *(summary["failure"] for summary in report["results"] if summary.get("failure")),
    ]


def format_text_report(report: dict[str, Any]) -> str:
    """Format the `report` of `validate_precisions` as plain text."""
    table = tabulate(_make_table_rows(report), "firstrow", disable_numparse=True)
    return "\n".join([*_make_header_lines(report), "", table])


def render_html_report(report: dict[str, Any], results: list[PrecisionResult]) -> str:
    """Render `report` as an HTML page that embeds the worst frames of each of `results`."""
    worst_frames = [
        _make_frame_section(result.precision, frame)
        for result in results
        for frame in result.worst_frames
    ]
    template_text = Path(__file__).with_name("report.html").read_text("utf-8")
    return jinja2.Template(template_text, autoescape=True).render(
        report=report,
        header_lines=_make_header_lines(report),
        table_rows=_make_table_rows(report),
        worst_frames=worst_frames,
    )


def _make_frame_section(precision: Precision, frame: FrameResult) -> dict[str, Any]:
    expected = frame.reference.fused
    difference_map = _render_difference_map(frame.actual, expected)
    difference_caption = f"Difference, 0 to {DIFFERENCE_MAP_FULL_SCALE} gray levels"
    return {
        "title": f"{precision}, {frame.reference.name.lower()}: {frame.error}",
        "images": {
            "Reference": _encode_data_url(expected),
            precision: _encode_data_url(frame.actual),
            difference_caption: _encode_data_url(difference_map),
        },
    }


def _render_difference_map(actual: Image, expected: Image) -> Image:
    max_channel_error = cv2.absdiff(actual, expected).max(axis=2)
    scaled_error = cv2.convertScaleAbs(max_channel_error, alpha=255 / DIFFERENCE_MAP_FULL_SCALE)
    return cv2.applyColorMap(scaled_error, cv2.COLORMAP_HOT)


def _encode_data_url(image: Image) -> str:
    png_bytes = cv2.imencode(".png", image)[1].tobytes()
    return "data:image/png;base64," + base64.b64encode(png_bytes).decode()
