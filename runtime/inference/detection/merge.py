"""Merging of the detections of the two cameras."""

from collections.abc import Sequence

import numpy as np

from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.core.geometry import compute_box_areas, compute_box_intersections

# This is low, because an alignment error of a few pixels is much of a distant person's width.
MIN_MERGE_IOU = 0.3


def merge_detections(detections: Sequence[Detection]) -> list[Detection]:
    """Return `detections` by descending confidence, with each object that both cameras saw once.

    Each box merges with at most one box of its class from another `source`, so that people in a
    group remain distinct. The result has the higher confidence, and the weighted mean of the boxes.
    """
    ranked = sorted(detections, key=lambda detection: -detection.confidence)
    boxes = np.reshape([detection.box for detection in ranked], (-1, 4))
    names = np.array([detection.name.casefold() for detection in ranked])
    sources = np.array([detection.source for detection in ranked])
    areas = compute_box_areas(boxes)
    intersections = compute_box_intersections(boxes)
    ious = intersections / (areas + areas[:, None] - intersections)
    is_mergeable = (
        (ious > MIN_MERGE_IOU) & (names == names[:, None]) & (sources != sources[:, None])
    )
    is_unpaired = np.ones(len(ranked), bool)
    merged: dict[int, Detection] = {}
    for index, detection in enumerate(ranked):
        candidates = np.flatnonzero(is_mergeable[index, :index] & is_unpaired[:index])
        if not candidates.size:
            merged[index] = detection
            continue
        partner_index = int(candidates[ious[index, candidates].argmax()])
        is_unpaired[[index, partner_index]] = False
        partner = ranked[partner_index]
        weights = detection.confidence, partner.confidence
        box = np.average(boxes[[index, partner_index]], axis=0, weights=weights)
        merged[partner_index] = partner._replace(box=tuple(box.tolist()), source="both")
    return list(merged.values())
