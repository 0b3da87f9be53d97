"""The output layouts of detectors. A `match_` function returns None if its layout does not fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.core.image_ops import Array, Size
from duskfuse.runtime.inference.detection import decode

# The standard YOLO head, and those with a P2 level, a P6 level or both.
YOLO_STRIDE_SETS_PX = (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32, 64)
YOLOV5_ANCHORS_PER_CELL = 3
MAX_QUERIES = 1000
# The names of the logits and boxes in transformers, the DETR repository and RF-DETR.
LOGITS_AND_BOXES_NAMES = ("logits", "pred_boxes"), ("pred_logits", "pred_boxes"), ("labels", "dets")
# The official RT-DETR and D-FINE exports multiply their normalized boxes by a second input.
LABELED_CORNERS_NAMES = "labels", "boxes", "scores"
SIZES_INPUT_NAME = "orig_target_sizes"

Decoder = Callable[[Sequence[Array], Size], decode.Candidates]


class ModelProbe(NamedTuple):
    """What a model declares, and its outputs for one test image.

    Attributes:
        metadata: The ONNX metadata.
        tensor_names: The names of the graph's weights and activations, one on each line.
        input_size: The (width, height) of the test image.
        outputs: The outputs by name, without their batch axis.
    """

    metadata: Mapping[str, str]
    tensor_names: str
    input_size: Size
    outputs: Mapping[str, Array]

    @property
    def is_ultralytics(self) -> bool:
        """Whether the metadata names Ultralytics as the exporter."""
        return self.metadata.get("author") == "Ultralytics"

    @property
    def matrix(self) -> Array:
        """The model's only output if that is two-dimensional, or else an empty matrix."""
        outputs = list(self.outputs.values())
        return outputs[0] if len(outputs) == 1 and outputs[0].ndim == 2 else np.empty((0, 0))


class OutputLayout(NamedTuple):
    """How to read a model's outputs.

    Attributes:
        decode_outputs: Decodes the outputs for one image, given the input's (width, height).
        output_names: The outputs that `decode_outputs` takes, in order.
        class_count: The number of classes, or None if the outputs do not determine it.
        needs_nms: Whether the model outputs duplicate boxes that need non-maximum suppression.
        stride_px: A dynamic input size must be a multiple of this.
    """

    decode_outputs: Decoder
    output_names: Sequence[str]
    class_count: int | None
    needs_nms: bool = False
    stride_px: int = 32


def match_columns(probe: ModelProbe) -> OutputLayout | None:
    """Match a column of (box, class scores) for each cell."""
    row_count, column_count = probe.matrix.shape
    strides_px = _find_strides(column_count, probe.input_size)
    if not strides_px and probe.is_ultralytics and column_count > max(row_count, MAX_QUERIES):
        strides_px = YOLO_STRIDE_SETS_PX[-1]  # A custom head, such as one without P5.
    if not strides_px or row_count <= 4:
        return None
    names = list(probe.outputs)
    return OutputLayout(decode.decode_columns, names, row_count - 4, True, strides_px[-1])


def match_objectness_rows(probe: ModelProbe, rows_per_cell: int = 1) -> OutputLayout | None:
    """Match `rows_per_cell` rows of (box, objectness, class scores) for each cell."""
    row_count, column_count = probe.matrix.shape
    strides_px = _find_strides(row_count / rows_per_cell, probe.input_size)
    if not strides_px or column_count <= 5:
        return None
    decoder: Decoder = decode.decode_objectness_rows
    has_pixel_coordinates = probe.matrix[:, 0].max() > probe.input_size[0] / 2
    if rows_per_cell == 1 and not has_pixel_coordinates:
        decoder = partial(decode.decode_cell_offsets, strides_px)
    return OutputLayout(decoder, list(probe.outputs), column_count - 5, True, strides_px[-1])


def match_anchor_rows(probe: ModelProbe) -> OutputLayout | None:
    """Match a row of (box, objectness, class scores) for each anchor of each cell."""
    return match_objectness_rows(probe, YOLOV5_ANCHORS_PER_CELL)


def match_corner_rows(probe: ModelProbe) -> OutputLayout | None:
    """Match rows of (left, top, right, bottom, score, class ID), in pixels."""
    rows = probe.matrix
    if len(rows) > MAX_QUERIES or not _has_class_id_column(rows) or _has_normalized_boxes(rows):
        return None
    # These outputs do not reveal the strides.
    stride_px = 64 if probe.metadata.get("stride") == "64" else 32
    return OutputLayout(decode.decode_corner_rows, list(probe.outputs), None, stride_px=stride_px)


def match_normalized_rows(probe: ModelProbe) -> OutputLayout | None:
    """Match rows of a normalized box and either its class scores or a score and a class ID."""
    rows = probe.matrix
    if len(rows) > MAX_QUERIES or rows.shape[1] <= 4 or not _has_normalized_boxes(rows):
        return None
    if _has_class_id_column(rows):
        return OutputLayout(decode.decode_normalized_top_rows, list(probe.outputs), None)
    return OutputLayout(decode.decode_normalized_rows, list(probe.outputs), rows.shape[1] - 4)


def match_labeled_corners(probe: ModelProbe) -> OutputLayout | None:
    """Match the outputs `labels`, `boxes` and `scores` of a model with `orig_target_sizes`."""
    shapes = [probe.outputs[name].shape for name in LABELED_CORNERS_NAMES if name in probe.outputs]
    has_sizes_input = SIZES_INPUT_NAME in probe.tensor_names
    if not has_sizes_input or [shape[1:] for shape in shapes] != [(), (4,), ()]:
        return None
    return OutputLayout(decode.decode_labeled_corners, LABELED_CORNERS_NAMES, None)


def match_sigmoid_logits(probe: ModelProbe) -> OutputLayout | None:
    """Match logits for each class, and normalized boxes."""
    first_names = tuple(probe.outputs)[:2]
    for names in (*LOGITS_AND_BOXES_NAMES, first_names, first_names[::-1]):
        outputs = [probe.outputs[name] for name in names if name in probe.outputs]
        if [output.ndim for output in outputs] == [2, 2]:
            logits, boxes = outputs
            # RF-DETR's boxes have no sigmoid, so some of their values are outside 0-1.
            has_boxes = boxes.shape == (len(logits), 4) and _is_in_unit_range(boxes).mean() > 0.5
            has_probabilities = _is_in_unit_range(logits).all()
            if has_boxes and not has_probabilities:
                return OutputLayout(decode.decode_sigmoid_logits, names, logits.shape[1])
    return None


def match_softmax_logits(probe: ModelProbe) -> OutputLayout | None:
    """Match logits for each class and for "no object", and normalized boxes."""
    layout = match_sigmoid_logits(probe)
    if not layout or layout.class_count in (None, 1):
        return None
    class_count = probe.outputs[layout.output_names[0]].shape[1] - 1
    return OutputLayout(decode.decode_softmax_logits, layout.output_names, class_count)


def _find_strides(cell_count: float, input_size: Size) -> tuple[int, ...] | None:
    """Return the strides of the YOLO head that has `cell_count` cells at `input_size`."""
    for strides_px in YOLO_STRIDE_SETS_PX:
        if len(decode.make_cell_grid(input_size, strides_px)) == cell_count:
            return strides_px
    return None


def _has_class_id_column(rows: Array) -> bool:
    """Distinguish (box, score, class ID) from a box and two class scores, which are fractional."""
    return rows.shape[1] == 6 and bool((rows[:, 5] % 1 == 0).all())


def _has_normalized_boxes(rows: Array) -> bool:
    # A model with embedded non-maximum suppression pads its rows with zeros.
    return bool(_is_in_unit_range(rows[:, :4]).all() and rows[:, :4].any())


def _is_in_unit_range(values: Array) -> Array:
    return (values >= 0) & (values <= 1)
