"""How real people appear in the fused image, and what else gets the highlight.

docs/metrics.md defines the checks.
"""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import click
import cv2
import numpy as np

from benchmarks.common import TableRow, print_table
from duskfuse import Frame, Pipeline, Stream
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.constants import DEFAULT_MODEL
from duskfuse.runtime.core.geometry import make_pixel_grid
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import Array, Image, get_size_wh, to_luma
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.evaluation.labels import NormalizedBox, read_labels
from duskfuse.runtime.evaluation.quality_checks import FuseFunction
from duskfuse.runtime.inference.compositing import HIGHLIGHT_CHROMA_BGR
from tests.helpers import DATA_DIRECTORY

# No training image comes from the cameras of the first group.
DATASET_GROUPS = {
    "LLVIP, M3SVD": ("pedestrians/llvip", "pedestrians/m3svd"),
    "MSRS, M3FD": ("msrs/test", "m3fd/test"),
}
MAX_NIGHT_LUMA = 60
MIN_BODY_PIXELS = 200


class LabeledPair(NamedTuple):
    """A registered pair and the boxes of its people."""

    thermal: Image
    visible: Image
    people: list[NormalizedBox]


def load_labeled_pairs(*dataset_names: str) -> list[LabeledPair]:
    """Load each of `dataset_names`, in all of which people have class 0."""
    pairs = []
    for name in dataset_names:
        directory = DATA_DIRECTORY / name
        path_pairs = match_images(directory / "ir", directory / "vi")
        labels = read_labels(directory / "labels", path_pairs)
        for paths, boxes in zip(path_pairs, labels, strict=True):
            people = [box for box in boxes if box.class_id == 0]
            pairs.append(LabeledPair(*read_image_pair(*paths), people))
    return pairs


def make_pipeline_fuser(model: str = DEFAULT_MODEL) -> FuseFunction:
    """Return a function that fuses each pair through a new `Pipeline`, which has no history."""

    def fuse_pair(thermal: Image, visible: Image) -> Image:
        frame = Pipeline(model=model, registered=True, is_live=False).push(thermal, visible)
        assert frame
        return frame.fused

    return fuse_pair


def measure_people(fuse: FuseFunction, groups: dict[str, list[LabeledPair]]) -> TableRow:
    """Return the pedestrian contrast on each of `groups`, and the other checks on all of them."""
    row: TableRow = {}
    color_casts = []
    for name, pairs in groups.items():
        contrasts = []
        for thermal, visible, people in pairs:
            fused = fuse(thermal, visible)
            contrasts += quality_checks.measure_pedestrian_contrasts(fused, thermal, people)
            color_casts.append(quality_checks.measure_color_cast(fused, visible, people))
        row[f"{name} ({len(contrasts)} people)"] = float(np.percentile(contrasts, 10))
    all_pairs = [pair[:2] for pairs in groups.values() for pair in pairs]
    night_pairs = [pair for pair in all_pairs if np.median(to_luma(pair[1])) < MAX_NIGHT_LUMA]
    return row | {
        "color cast, mean": fmean(color_casts),
        "worst": max(color_casts),
        "offset": fmean(
            quality_checks.measure_offset_sensitivity(fuse, *pair) for pair in night_pairs
        ),
        "border": fmean(
            quality_checks.measure_border_color_cast(fuse, *pair) for pair in all_pairs
        ),
    }


def estimate_highlight_opacity(frame: Frame) -> Array:
    """Return how far each pixel's color has moved from the visible one to amber, from 0 to 1."""
    fused_redness, visible_redness = (
        image[..., 2].astype(np.float32) - image[..., 0]
        for image in (frame.fused, frame.bgr)
        if image is not None
    )
    amber_redness = HIGHLIGHT_CHROMA_BGR[2] - HIGHLIGHT_CHROMA_BGR[0]
    headroom = np.maximum(amber_redness - visible_redness, 50)
    return ((fused_redness - visible_redness) / headroom).clip(0, 1)


def draw_people_mask(frame: Frame) -> Array:
    """Return a mask of the boxes of the people who are detected in `frame`."""
    mask = np.zeros(frame.size[::-1], bool)
    for detection in frame.detections:
        if detection.name == "person":
            left, top, right, bottom = (max(round(edge), 0) for edge in detection.box)
            mask[top:bottom, left:right] = True
    return mask


def iter_highlight_changes(stream: Stream, are_people_only: bool = False) -> Iterator[float]:
    """Yield the change of mean opacity between consecutive frames, for each highlighted region.

    Optical flow in the thermal image follows the regions, so that motion itself is no change.
    `are_people_only` needs a stream with a detector.
    """
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    frames = ((frame, estimate_highlight_opacity(frame)) for frame in stream)
    for (frame, opacity), (next_frame, next_opacity) in pairwise(frames):
        thermal, next_thermal = frame.ir, next_frame.ir
        assert thermal is not None and next_thermal is not None
        flow = flow_estimator.calc(thermal, next_thermal, None)  # type: ignore[call-overload]
        coordinates = (make_pixel_grid(get_size_wh(thermal)) + flow).astype(np.float32)
        followed_opacity = cv2.remap(
            next_opacity, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )  # type: ignore[call-overload]
        is_highlighted = np.maximum(opacity, followed_opacity) > 0.3
        if are_people_only:
            is_highlighted &= draw_people_mask(frame)
        region_ids: Array = cv2.connectedComponents(is_highlighted.view(np.uint8))[1].ravel()
        areas = np.bincount(region_ids)[1:]
        changes = np.bincount(region_ids, (followed_opacity - opacity).ravel())[1:]
        yield from np.abs(changes / areas)[areas >= MIN_BODY_PIXELS].tolist()


def measure_highlight_flicker(clip_name: str, model: str, detector_path: str | None) -> TableRow:
    """Return the count and two percentiles of `iter_highlight_changes` on an M3SVD clip."""
    directory = DATA_DIRECTORY / "m3svd" / clip_name
    with Stream(
        directory / "ir.mp4", directory / "vi.mp4", model=model, detect=detector_path
    ) as stream:
        changes = list(iter_highlight_changes(stream, are_people_only=bool(detector_path)))
    median, percentile_99 = np.percentile(changes or [0], (50, 99))
    return {"Clip": clip_name, "Regions": len(changes), "Median": median, "p99": percentile_99}


@click.command()
@click.option("--model", default=DEFAULT_MODEL, metavar="NAME|BUNDLE")
@click.option("--yolox", "detector_path", help="Measures flicker only on the people that it finds.")
def main(model: str, detector_path: str | None) -> None:
    """Print the checks on real people."""
    groups = {name: load_labeled_pairs(*datasets) for name, datasets in DATASET_GROUPS.items()}
    methods = {"live": make_pipeline_fuser(model), "max": quality_checks.fuse_max}
    rows = [{"Method": name} | measure_people(fuse, groups) for name, fuse in methods.items()]
    print_table("Pedestrian contrast and artifacts", rows, 3)
    rows = [
        measure_highlight_flicker(name, model, detector_path)
        for name in ("stairs", "scooters", "smoke")
    ]
    print_table("Change of the highlight's opacity between frames", rows, 3)


if __name__ == "__main__":
    main()
