"""Average precision of a detector's boxes against ground-truth labels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.core.image_ops import Array, Image, get_size_wh
from duskfuse.runtime.evaluation.labels import NormalizedBox

MIN_MATCH_IOU = 0.5


class ScoredBox(NamedTuple):
    """A detected box and its confidence. Instances sort by confidence."""

    confidence: float
    box: NormalizedBox


def to_scored_boxes(
    detections: Iterable[Detection], image: Image, class_names: Sequence[str]
) -> list[ScoredBox]:
    """Convert `detections` in `image` to normalized boxes whose class IDs index `class_names`.

    Names are compared case-insensitively, and detections of other classes are dropped.
    """
    class_ids_by_name = {name.casefold(): class_id for class_id, name in enumerate(class_names)}
    image_size_whwh = np.tile(get_size_wh(image), 2)
    scored_boxes = []
    for detection in detections:
        class_id = class_ids_by_name.get(detection.name.casefold())
        if class_id is not None:
            box = NormalizedBox(class_id, *(detection.box / image_size_whwh).tolist())
            scored_boxes.append(ScoredBox(detection.confidence, box))
    return scored_boxes


def compute_iou(box_a: NormalizedBox, box_b: NormalizedBox) -> float:
    """Return the intersection over union of `box_a` and `box_b`."""
    width = min(box_a.right, box_b.right) - max(box_a.left, box_b.left)
    height = min(box_a.bottom, box_b.bottom) - max(box_a.top, box_b.top)
    intersection_area = max(width, 0) * max(height, 0)
    area_sum = sum((box.right - box.left) * (box.bottom - box.top) for box in (box_a, box_b))
    return intersection_area / (area_sum - intersection_area)


def match_detections(
    detections: Sequence[list[ScoredBox]], labels: Sequence[list[NormalizedBox]], class_id: int
) -> Array:
    """Return whether each detection of `class_id` matches a label, by descending confidence.

    `detections` and `labels` each hold one list per image.
    """
    unmatched_labels = [[box for box in boxes if box.class_id == class_id] for boxes in labels]
    ranked_detections = [
        (detection, image_index)
        for image_index, image_detections in enumerate(detections)
        for detection in image_detections
        if detection.box.class_id == class_id
    ]
    ranked_detections.sort(reverse=True)
    is_true_positive = np.zeros(len(ranked_detections), bool)
    for rank, (detection, image_index) in enumerate(ranked_detections):
        ious = [compute_iou(detection.box, label) for label in unmatched_labels[image_index]]
        if max(ious, default=0) >= MIN_MATCH_IOU:
            is_true_positive[rank] = True
            del unmatched_labels[image_index][np.argmax(ious)]
    return is_true_positive


def compute_average_precision(
    detections: Sequence[list[ScoredBox]], labels: Sequence[list[NormalizedBox]], class_id: int
) -> float:
    """Return the all-point interpolated AP50 of `class_id`, which must have at least one label."""
    is_true_positive = match_detections(detections, labels, class_id)
    label_count = sum(box.class_id == class_id for boxes in labels for box in boxes)
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    return float(interpolated_precision[is_true_positive].sum() / label_count)


def compute_ap50_by_class(
    detections: Sequence[list[ScoredBox]],
    labels: Sequence[list[NormalizedBox]],
    class_names: Sequence[str],
) -> dict[str, float]:
    """Return the AP50 of `detections` for each class that occurs in `labels`, keyed by class name.

    Raises:
        InputError: A label's class ID has no entry in `class_names`.
    """
    class_ids = sorted({box.class_id for boxes in labels for box in boxes})
    if class_ids and class_ids[-1] >= len(class_names):
        raise InputError(
            f"A label has class ID {class_ids[-1]}, but there are only {len(class_names)} class "
            "names. List all class names in classes.txt in the --labels directory."
        )
    return {
        class_names[class_id]: compute_average_precision(detections, labels, class_id)
        for class_id in class_ids
    }
