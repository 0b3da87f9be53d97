"""Decoders from a detector's outputs for one image to candidate boxes and class scores."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.core.image_ops import Array, Size

# Limits the width of the score matrix if an output holds a corrupt class ID.
MAX_CLASS_ID = 10_000


class Candidates(NamedTuple):
    """A detector's predictions for one image, before the threshold and non-maximum suppression.

    Attributes:
        boxes: [N, 4], as center x, center y, width and height, in input pixels.
        scores: [N, classes], from 0 to 1.
    """

    boxes: Array
    scores: Array


@lru_cache(16)
def make_cell_grid(input_size: Size, strides_px: tuple[int, ...]) -> Array:
    """Return a row of (grid x, grid y, stride) for each cell of each YOLO feature map."""
    width, height = input_size
    grids = [
        np.mgrid[: height // stride, : width // stride, stride : stride + 1]
        for stride in strides_px
    ]
    return np.vstack([grid.reshape(3, -1).T[:, [1, 0, 2]] for grid in grids])


def compute_softmax(logits: Array) -> Array:
    """Return the softmax of each row of `logits`."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def decode_columns(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode columns of (box, class scores)."""
    (columns,) = outputs
    return Candidates(columns[:4].T, columns[4:].T)


def decode_objectness_rows(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode rows of (box, objectness, class scores)."""
    (rows,) = outputs
    return Candidates(rows[:, :4], rows[:, 4:5] * rows[:, 5:])


def decode_cell_offsets(
    strides_px: tuple[int, ...], outputs: Sequence[Array], input_size: Size
) -> Candidates:
    """Decode objectness rows whose boxes are an offset from the cell and a log size, in strides."""
    raw_boxes, scores = decode_objectness_rows(outputs, input_size)
    grid = make_cell_grid(input_size, strides_px)
    box_sizes = np.exp(raw_boxes[:, 2:].clip(max=10))
    return Candidates(np.hstack([raw_boxes[:, :2] + grid[:, :2], box_sizes]) * grid[:, 2:], scores)


def decode_corner_rows(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode rows of (left, top, right, bottom, score, class ID)."""
    (rows,) = outputs
    return Candidates(_convert_corners(rows[:, :4]), _scatter_scores(rows[:, 4], rows[:, 5]))


def decode_normalized_rows(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode rows of (normalized box, class scores)."""
    (rows,) = outputs
    return Candidates(rows[:, :4] * np.tile(input_size, 2), rows[:, 4:])


def decode_normalized_top_rows(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode rows of (normalized box, score, class ID)."""
    (rows,) = outputs
    return Candidates(rows[:, :4] * np.tile(input_size, 2), _scatter_scores(rows[:, 4], rows[:, 5]))


def decode_labeled_corners(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode class IDs, normalized (left, top, right, bottom) boxes, and scores."""
    class_ids, corners, scores = outputs
    boxes = _convert_corners(corners) * np.tile(input_size, 2)
    return Candidates(boxes, _scatter_scores(scores, class_ids))


def decode_softmax_logits(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode logits whose last class is "no object", and normalized boxes."""
    logits, boxes = outputs
    return Candidates(boxes * np.tile(input_size, 2), compute_softmax(logits)[:, :-1])


def decode_sigmoid_logits(outputs: Sequence[Array], input_size: Size) -> Candidates:
    """Decode independent logits for each class, and normalized boxes."""
    logits, boxes = outputs
    scores = (1 + np.tanh(logits / 2)) / 2  # This form of the sigmoid cannot overflow.
    return Candidates(boxes * np.tile(input_size, 2), scores)


def _convert_corners(corners: Array) -> Array:
    """Convert (left, top, right, bottom) rows to (center x, center y, width, height)."""
    top_left, bottom_right = corners[:, :2], corners[:, 2:]
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])


def _scatter_scores(scores: Array, class_ids: Array) -> Array:
    """Return [N, classes] scores that are 0 except at each row's class ID."""
    max_class_id = np.nan_to_num(class_ids).clip(max=MAX_CLASS_ID).max(initial=0)
    return scores[:, None] * (class_ids[:, None] == np.arange(max_class_id + 1))
