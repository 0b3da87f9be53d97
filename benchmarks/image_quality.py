"""Image quality of `live` and of the compared models, and the plot of quality against time.

docs/metrics.md defines the checks. Each method's results have the same keys as a table of
`compared_models.toml`.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import cv2
import numpy as np
import onnx
from matplotlib.figure import Figure

from benchmarks.common import (
    ImagePairs,
    TableRow,
    load_contrast_check_pairs,
    load_test_pairs,
    print_table,
    time_interleaved,
)
from benchmarks.fusion_speed import make_baseline_call
from duskfuse import Fuser, Pipeline, Stream, score
from duskfuse.runtime.core.config import read_toml
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import (
    Image,
    get_size_wh,
    resize_image,
    to_bgr,
    to_luma,
    to_uint8,
)
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.evaluation.bench import make_sample_pair
from duskfuse.runtime.evaluation.comparison import (
    BASELINE_METHODS,
    MIN_AP_CONFIDENCE,
    MethodComparison,
    ResultTable,
    compare_contrast_retention,
)
from duskfuse.runtime.evaluation.labels import read_labels
from duskfuse.runtime.evaluation.metrics import average_scores
from duskfuse.runtime.evaluation.quality_checks import FuseFunction
from duskfuse.runtime.inference import accuracy_check
from duskfuse.runtime.inference.detection.cameras import DetectorOptions, PairDetector
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from tests.helpers import DATA_DIRECTORY, REPO_ROOT

DATASET_NAMES = "roadscene", "msrs", "m3fd"
METRIC_NAMES = "VIF", "Qabf", "SCD", "SSIM"
EDGE_CHECKS = {
    "smoke": quality_checks.measure_edges_in_smoke,
    "hot": quality_checks.measure_edges_in_heat,
    "dark": quality_checks.measure_edges_in_darkness,
}
MSRS_TEST_DIRECTORY = DATA_DIRECTORY / "msrs/test"
VIDEO_METHOD_NAME = "live, 1080p video"

MethodResults = dict[str, Any]


def make_video_path_fuser() -> FuseFunction:
    """Return a function that fuses a pair through the YUV path that a video stream uses.

    The function upscales the visible image to 1080 rows, and downscales the result again.
    """
    pipeline = Pipeline(registered=True, is_live=False)
    pipeline.enable_yuv_output()

    def fuse_pair(thermal: Image, visible: Image) -> Image:
        width, height = get_size_wh(visible)
        even_width = round(width * 540 / height) * 2
        planes = I420Planes.from_bgr(resize_image(visible, (even_width, 1080)))
        frame = pipeline.process_still_images(
            LazyImage.from_array(thermal), LazyImage.from_array(planes)
        )
        assert frame.lazy_image.has_planes
        return cv2.resize(frame.fused, (width, height), interpolation=cv2.INTER_AREA)

    return fuse_pair


def compute_mean_scores(fuse: FuseFunction, pairs: ImagePairs) -> dict[str, float]:
    """Return the mean of each metric in `METRIC_NAMES` for `fuse` over `pairs`."""
    return average_scores([score(fuse(*pair), *pair, METRIC_NAMES) for pair in pairs])


def evaluate_method(
    fuse: FuseFunction, datasets: dict[str, ImagePairs], clip_pairs: ImagePairs
) -> MethodResults:
    """Return the scores of `fuse` on `datasets`, its `checks`, and its time over the baseline's.

    Only the hallucination check (`phantom`) uses `clip_pairs`.
    """
    road_pairs = datasets["roadscene"][::5]
    all_pairs = [pair for pairs in (*datasets.values(), clip_pairs) for pair in pairs]
    checks = {}
    for name, measure_edges in EDGE_CHECKS.items():
        checks[name] = fmean(measure_edges(fuse, *pair) for pair in road_pairs)
    checks["flicker"] = fmean(
        quality_checks.measure_flicker(fuse, *pair) for pair in road_pairs[:2]
    )
    checks["phantom"] = max(
        quality_checks.measure_hallucination(fuse(*pair), *pair) for pair in all_pairs
    )
    times_ms = time_interleaved(
        {
            "method": partial(fuse, *make_sample_pair((640, 512))),
            "baseline": make_baseline_call((640, 512)),
        }
    )
    scores = {
        name: list(compute_mean_scores(fuse, pairs).values()) for name, pairs in datasets.items()
    }
    return scores | {"checks": checks, "relative_time": times_ms["method"] / times_ms["baseline"]}


def make_camera_variants(thermal: Image, visible: Image) -> dict[str, tuple[Image, Image]]:
    """Return the original pair and degraded copies that simulate other cameras, by name."""
    size = thermal.shape[1], thermal.shape[0]
    noisy_thermal = to_uint8(np.random.default_rng(0).normal(thermal, 5))
    low_resolution_thermal = resize_image(resize_image(thermal, (160, 120)), size)
    shifted_thermal = cv2.copyMakeBorder(thermal, 0, 0, 2, 0, cv2.BORDER_REPLICATE)[:, :-2]
    return {
        "as recorded": (thermal, visible),
        "gray visible": (thermal, to_bgr(to_luma(visible))),
        "thermal noise of 5": (noisy_thermal, visible),
        "160x120 thermal": (low_resolution_thermal, visible),
        "half the contrast": (thermal // 2 + 64, visible // 2 + 64),
        "2 px misaligned": (shifted_thermal, visible),
    }


def plot_quality_against_time(results_by_method: dict[str, MethodResults], path: Path) -> None:
    """Save a plot of each method's lowest contrast retention against its time to `path`."""
    figure = Figure(figsize=(7, 3.8), layout="tight")
    axes = figure.add_subplot(xscale="log", ylabel="Contrast retention, worst of four cases")
    axes.set_xlabel("Time at 640x512, relative to the baseline")
    for name, results in results_by_method.items():
        if "relative_time" in results and "kept" in results:
            retentions = [results["kept"][case] for case in quality_checks.CONTRAST_RETENTION_CASES]
            point = results["relative_time"], min(retentions)
            axes.scatter(*point, color="#e07000" if name == "live" else "#556")
            axes.annotate(name, point, (6, 3), textcoords="offset points")
    axes.margins(0.22, 0.14)
    axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def load_dynamic_yolox(yolox_path: Path, output_directory: Path) -> PairDetector:
    """Save the model at `yolox_path` with dynamic shapes in `output_directory`, and load the copy.

    The published model was exported at 416x416, but its graph runs at any multiple of 32.
    """
    model = onnx.load(yolox_path)
    graph = model.graph
    for dimension, name in zip(graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dimension.dim_param = name
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "cells"
    del graph.value_info[:]
    output_path = output_directory / yolox_path.name
    onnx.save(model, output_path)
    return PairDetector(DetectorOptions(output_path, detect_confidence=MIN_AP_CONFIDENCE), "auto")


def measure_detection_ap50(
    methods: dict[str, FuseFunction], msrs_pairs: ImagePairs, yolox_path: Path
) -> ResultTable:
    """Return the AP50 for people and cars of YOLOX on the output of each of `methods`.

    `msrs_pairs` must be the whole MSRS test split, in the order of its files.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        detector = load_dynamic_yolox(yolox_path, Path(temporary_directory))
    # The MSRS labels use the same class IDs as COCO.
    comparison = MethodComparison(methods, detector, detector.class_names)
    path_pairs = match_images(MSRS_TEST_DIRECTORY / "ir", MSRS_TEST_DIRECTORY / "vi")
    labels = read_labels(MSRS_TEST_DIRECTORY / "labels", path_pairs)
    for pair, boxes in zip(msrs_pairs, labels, strict=True):
        comparison.add_pair(pair, boxes, should_score=False)
    return {
        name: {"people": ap50_by_class["person"], "cars": ap50_by_class["car"]}
        for name, ap50_by_class in comparison.compute_ap50_table().items()
    }


def measure_retention(fuse: FuseFunction, msrs_pairs: ImagePairs) -> dict[str, float]:
    """Return the contrast retention and the daytime MAE (`day`) of `fuse`.

    `msrs_pairs` must be the whole MSRS test split, in the order of its files.
    """
    path_pairs = match_images(MSRS_TEST_DIRECTORY / "ir", MSRS_TEST_DIRECTORY / "vi")
    results = compare_contrast_retention({"method": fuse}, load_contrast_check_pairs())["method"]
    # MSRS marks daytime images with a "D" in the filename.
    daytime_pairs = [
        pair for pair, paths in zip(msrs_pairs, path_pairs, strict=True) if "D" in paths[0].stem
    ]
    results["day"] = fmean(
        quality_checks.measure_daytime_mae(fuse(thermal, visible), visible)
        for thermal, visible in daytime_pairs
    )
    return results


def measure_clip_instability(fuse: FuseFunction | None) -> float:
    """Return the temporal instability of `fuse` on the smoke clip, or of `Stream` if it is None."""
    frames: Any = Stream(
        DATA_DIRECTORY / "m3svd/smoke/ir.mp4", DATA_DIRECTORY / "m3svd/smoke/vi.mp4"
    )
    return quality_checks.measure_temporal_instability(
        (fuse(frame.ir, frame.bgr) if fuse else frame.fused, frame.ir, frame.bgr)
        for frame in frames
    )


def print_comparison(
    results_by_method: dict[str, MethodResults], ap50_by_camera: ResultTable
) -> None:
    """Print the tables of `results_by_method`, with `ap50_by_camera` for the unfused images."""
    rows = [
        {"Method": name} | results["kept"]
        for name, results in results_by_method.items()
        if "kept" in results
    ]
    rows += [{"Method": f"{camera} alone"} | ap50 for camera, ap50 in ap50_by_camera.items()]
    print_table("Contrast retention, detection and artifacts", rows, 3)
    for dataset_name in DATASET_NAMES:
        # The `target` table lists only the first two metrics.
        rows = [
            {"Method": name} | dict(zip(METRIC_NAMES, results[dataset_name], strict=False))
            for name, results in results_by_method.items()
        ]
        print_table(dataset_name, rows, 3)
    rows = [{"Method": name} | results["checks"] for name, results in results_by_method.items()]
    print_table("Edge retention, flicker and hallucination", rows, 3)


def print_camera_variant_scores(methods: dict[str, FuseFunction], pairs: ImagePairs) -> None:
    """Print the scores of `methods` on each camera variant of `pairs`."""
    variants_by_pair = [make_camera_variants(*pair) for pair in pairs]
    rows = []
    for variant_name in variants_by_pair[0]:
        variant_pairs = [variants[variant_name] for variants in variants_by_pair]
        row: TableRow = {"Camera": variant_name}
        for method_name, fuse in methods.items():
            for metric_name, value in compute_mean_scores(fuse, variant_pairs).items():
                if metric_name != "SSIM":
                    row[f"{method_name} {metric_name}"] = value
        rows.append(row)
    print_table("Other cameras", rows, 3)


def print_precision_errors(datasets: dict[str, ImagePairs]) -> None:
    """Print the errors of `live` in FP16 and INT8 against PyTorch FP32, on each of `datasets`."""
    fuse_reference = Fuser(backend="torch", precision="fp32").fuse
    rows = []
    for dataset_name, pairs in datasets.items():
        cases = [(*pair, fuse_reference(*pair)) for pair in pairs]
        reference_scores = compute_mean_scores(fuse_reference, pairs)
        for precision in ("fp16", "int8"):
            fuse = Fuser("live", "onnxruntime", precision).fuse
            score_drops = {
                f"{metric_name} drop %": 100 * (1 - value / reference_scores[metric_name])
                for metric_name, value in compute_mean_scores(fuse, pairs).items()
                if metric_name in ("VIF", "Qabf")
            }
            worst_error = accuracy_check.measure_worst_error(fuse, cases)
            rows.append(
                {"Set": dataset_name, "Precision": precision} | vars(worst_error) | score_drops
            )
    print_table("Worst frame against PyTorch", rows)


@click.command()
@click.option(
    "--yolox", "yolox_path", type=Path, metavar="FILE.onnx", help="YOLOX-nano model, for AP50."
)
def main(yolox_path: Path | None) -> None:
    """Print the image quality tables, and write docs/quality-time.png."""
    datasets = {name: load_test_pairs(name) for name in DATASET_NAMES}
    clip_pairs: ImagePairs = []
    for directory in (DATA_DIRECTORY / "m3svd").iterdir():
        sampler = PairSampler(directory / "ir.mp4", directory / "vi.mp4")
        clip_pairs.extend(sampler.sample_aligned_pairs(20))
    still_methods: dict[str, FuseFunction] = {
        "live": Fuser(backend="onnxruntime", threads=2).fuse,
        "max": quality_checks.fuse_max,
    }
    methods = still_methods | {VIDEO_METHOD_NAME: make_video_path_fuser()}

    results_by_method = {
        name: evaluate_method(fuse, datasets, clip_pairs) for name, fuse in methods.items()
    }
    del results_by_method[VIDEO_METHOD_NAME]["relative_time"]  # Resizing dominates this time.
    results_by_method |= read_toml(Path(__file__).with_name("compared_models.toml")).unwrap()
    ap50_table: ResultTable = {}
    if yolox_path:
        single_cameras = {name: BASELINE_METHODS[name] for name in ("Thermal", "Visible")}
        ap50_table = measure_detection_ap50(methods | single_cameras, datasets["msrs"], yolox_path)
    for name, fuse in methods.items():
        retention = measure_retention(fuse, datasets["msrs"]) | ap50_table.pop(name, {})
        retention["pumping"] = measure_clip_instability(None if name == "live" else fuse)
        results_by_method[name]["kept"] = retention

    # Only the single-camera rows remain in `ap50_table`.
    print_comparison(results_by_method, ap50_table)
    plot_quality_against_time(results_by_method, REPO_ROOT / "docs/quality-time.png")
    print_camera_variant_scores(still_methods, datasets["roadscene"][::5])
    print_precision_errors(datasets)


if __name__ == "__main__":
    main()
