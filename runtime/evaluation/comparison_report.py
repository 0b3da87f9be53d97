"""`duskfuse compare`: runs the comparison, and writes it as a standalone HTML report."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import av
import jinja2
import numpy as np
from anyascii import anyascii
from tqdm import tqdm

from duskfuse.runtime.cameras.sources.image_directory import ImageDirectorySource
from duskfuse.runtime.core.constants import BackendOption, PrecisionOption
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import check_output_path, write_atomic
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh, letterbox_image, limit_size
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.evaluation.comparison import (
    BASELINE_METHODS,
    MIN_AP_CONFIDENCE,
    ImagePair,
    MethodComparison,
    ResultTable,
    compare_contrast_retention,
)
from duskfuse.runtime.evaluation.labels import NormalizedBox, read_labels
from duskfuse.runtime.evaluation.quality_checks import FuseFunction
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.inference.detection.cameras import DetectorOptions, PairDetector
from duskfuse.runtime.inference.detection.class_names import read_class_names
from duskfuse.runtime.pipeline import overlays
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from duskfuse.runtime.sinks.h264 import H264Encoder

# Each of these pairs costs up to 48 additional fusion calls per method.
CONTRAST_RETENTION_PAIR_COUNT = 30
MAX_TILE_SIZE = (640, 512)
VIDEO_SECONDS = 15
VIDEO_BITRATE_BPS = 4_000_000
STILL_IMAGES_FPS = 1
MAX_STILL_IMAGE_COUNT = 60


@dataclass(frozen=True)
class ComparisonOptions:
    """The options of `duskfuse compare`, other than those that select the cameras.

    Attributes:
        models: The names of built-in models, or the paths of bundles.
        backend: The backend of the models and the detector.
        precision: The precision of the models.
        max_pairs: The maximum number of pairs to score. Labeled checks use all pairs regardless.
        detectors: The detectors. Without one, AP50 is omitted.
        label_directory: The directory of YOLO label files. A detector requires it.
        html_path: The output path of the report.
        overwrite: Whether to replace an existing `html_path`.
    """

    models: Sequence[str]
    backend: BackendOption
    precision: PrecisionOption
    max_pairs: int
    detectors: DetectorOptions
    label_directory: Path | None
    html_path: Path
    overwrite: bool


def run_comparison(
    options: ComparisonOptions, camera_options: Mapping[str, Any]
) -> dict[str, ResultTable]:
    """Compare the baselines with `options.models`, and write the report to `options.html_path`.

    Args:
        options: The models, the detector and the output.
        camera_options: The keyword arguments of `PairSampler`.

    Returns:
        The tables "pedestrians", "kept" (contrast retention), "ap50", "metrics" and "speed".

    Raises:
        InputError: A detector is set without `label_directory`, or the sources, the labels, a
            model or the output path are invalid.
    """
    detectors = options.detectors._replace(detect_confidence=MIN_AP_CONFIDENCE)
    detector_paths = [Path(path) for path in (detectors.detect, detectors.detect_thermal) if path]
    label_directory = options.label_directory
    if detector_paths and not label_directory:
        raise InputError(
            f"Scoring the detector {detector_paths[0]} requires labels. Pass --labels."
        )
    sampler = PairSampler(**camera_options)
    input_paths = [*sampler.reader.files, *detector_paths]
    check_output_path(options.html_path, options.overwrite, input_paths)
    labels = _read_pair_labels(sampler, label_directory) if label_directory else None

    fusers = {
        model.removeprefix("builtin:"): Fuser(model, options.backend, options.precision)
        for model in options.models
    }
    methods = BASELINE_METHODS | {name: fuser.fuse for name, fuser in fusers.items()}
    comparison = MethodComparison(methods)
    if detector_paths:
        comparison.detector = PairDetector(detectors, options.backend)
    if label_directory:
        comparison.class_names = _read_label_class_names(label_directory, comparison.detector)
    retention_pairs = _evaluate_pairs(comparison, sampler, options.max_pairs, labels)
    tables = {
        "pedestrians": comparison.compute_pedestrian_table(),
        "kept": compare_contrast_retention(methods, retention_pairs),
        "ap50": comparison.compute_ap50_table(),
        "metrics": comparison.compute_mean_scores(),
        "speed": comparison.compute_median_latencies(),
    }

    video_pairs, fps = _select_video_pairs(PairSampler(**camera_options), options.max_pairs)
    template_text = Path(__file__).with_name("comparison.html").read_text("utf-8")
    html = jinja2.Template(template_text, autoescape=True).render(
        tables=tables,
        video_base64=base64.b64encode(_encode_grid_video(methods, video_pairs, fps)).decode(),
        source_names=[sampler.reader.thermal.name, sampler.reader.visible.name],
        fuser_descriptions=[str(fuser) for fuser in fusers.values()],
        pair_count=min(comparison.pair_count, options.max_pairs),
        label_counts=labels and {"pairs": len(labels), "boxes": sum(map(len, labels))},
        pedestrian_count=comparison.pedestrian_count,
        detector_name=" and ".join(path.name for path in detector_paths),
    )
    write_atomic(options.html_path, html.encode())
    return tables


def _evaluate_pairs(
    comparison: MethodComparison,
    sampler: PairSampler,
    max_pairs: int,
    labels: list[list[NormalizedBox]] | None,
) -> list[ImagePair]:
    """Add pairs to `comparison`, and return a subset of them for the contrast retention check.

    With `labels`, every pair is added, but at most `max_pairs` of them are scored.
    """
    if labels:
        pair_count = len(labels)
    else:
        pair_count = min(sampler.reader.count_frames() or max_pairs, max_pairs)
    scored_indices = _select_evenly_spaced_indices(pair_count, max_pairs)
    retention_indices = _select_evenly_spaced_indices(pair_count, CONTRAST_RETENTION_PAIR_COUNT)
    retention_pairs = []
    pairs = sampler.sample_aligned_pairs(pair_count)
    for index, pair in enumerate(tqdm(pairs, total=pair_count, unit="pair", disable=None)):
        pair_labels = labels[index] if labels else None
        comparison.add_pair(pair, pair_labels, should_score=index in scored_indices)
        if index in retention_indices:
            retention_pairs.append(pair)
    if not retention_pairs:
        raise InputError("The input has no frame pairs. Check both sources.")
    return retention_pairs


def _select_evenly_spaced_indices(length: int, max_count: int) -> set[float]:
    return set(np.linspace(0, length - 1, max_count).round().tolist())


def _read_pair_labels(sampler: PairSampler, label_directory: Path) -> list[list[NormalizedBox]]:
    thermal_source = sampler.reader.thermal
    visible_source = sampler.reader.visible
    if (
        not isinstance(thermal_source, ImageDirectorySource)
        or not isinstance(visible_source, ImageDirectorySource)
        or thermal_source.timestamps_ns
    ):
        raise InputError(
            "--labels matches label files to images by file name. Use two directories of paired "
            "images as the sources."
        )
    path_pairs = zip(thermal_source.image_paths, visible_source.image_paths, strict=True)
    return read_labels(label_directory, list(path_pairs))


def _read_label_class_names(label_directory: Path, detector: PairDetector | None) -> list[str]:
    """Return the names in classes.txt, which annotation tools write, or else any detector's."""
    for path in label_directory.iterdir():
        if path.name.lower() == "classes.txt":
            return read_class_names(path)
    return detector.class_names if detector else []


def _select_video_pairs(sampler: PairSampler, max_pairs: int) -> tuple[Iterable[ImagePair], float]:
    """Return the pairs and the frame rate of the report's video.

    Images without timestamps become a slideshow. Other inputs play their first `VIDEO_SECONDS`.
    """
    visible_source = sampler.reader.visible
    if isinstance(visible_source, ImageDirectorySource) and not visible_source.has_timestamps:
        return sampler.sample_aligned_pairs(min(max_pairs, MAX_STILL_IMAGE_COUNT)), STILL_IMAGES_FPS
    fps = sampler.reader.fps
    # A count above the input's length makes the sampler yield consecutive pairs.
    consecutive_pairs = sampler.sample_aligned_pairs(10**9)
    return islice(consecutive_pairs, round(VIDEO_SECONDS * fps)), fps


def _encode_grid_video(
    methods: Mapping[str, FuseFunction], pairs: Iterable[ImagePair], fps: float
) -> bytes:
    """Return an H.264 MP4 file that shows each method's output in one tile of a grid."""
    column_count = 2 if len(methods) <= 4 else 3
    row_count = math.ceil(len(methods) / column_count)
    buffer = io.BytesIO()
    encoder = None
    tile_size = MAX_TILE_SIZE
    for index, (thermal, visible) in enumerate(pairs):
        if not encoder:
            width, height = limit_size(get_size_wh(visible), MAX_TILE_SIZE)
            tile_size = width + width % 2, height + height % 2
            grid_size = column_count * tile_size[0], row_count * tile_size[1]
            encoder = H264Encoder(av.open(buffer, "w", "mp4"), grid_size, fps, VIDEO_BITRATE_BPS)
        tiles = [
            _render_tile(fuse(thermal, visible), tile_size, name) for name, fuse in methods.items()
        ]
        # Pad the last row with black tiles.
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
        rows = [
            np.hstack(tiles[start : start + column_count])
            for start in range(0, len(tiles), column_count)
        ]
        encoder.write_image(LazyImage.from_array(np.vstack(rows)), index / fps)
    if encoder:
        encoder.close()
    return buffer.getvalue()


def _render_tile(image: Image, size: Size, caption: str) -> Image:
    tile = letterbox_image(image, size).copy()
    overlays.TextOverlay(anyascii(caption)[-40:], size, height_divisor=24).draw_text([tile])
    return tile
