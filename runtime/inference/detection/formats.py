"""The supported detector formats, and the identification of a model's format."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.inference.detection import layouts
from duskfuse.runtime.inference.detection.class_names import COCO_CLASS_NAMES, COCO_NAMES_BY_ID
from duskfuse.runtime.inference.detection.decode import compute_softmax
from duskfuse.runtime.inference.detection.layouts import ModelProbe, OutputLayout

IMAGENET_NORMALIZATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
UNIT_RANGE_NORMALIZATION = (0, 0, 0), (255, 255, 255)


class DetectorFormat(NamedTuple):
    """The input and output conventions of a detector family.

    Attributes:
        layout_matchers: A function for each output layout that the family is exported with.
        rgb_mean_and_scale: The input is (RGB - mean) / scale, or unnormalized BGR if None.
        is_letterboxed: Whether the image is padded to the input size instead of stretched.
    """

    layout_matchers: Sequence[Callable[[ModelProbe], OutputLayout | None]]
    rgb_mean_and_scale: tuple[Sequence[float], Sequence[float]] | None = UNIT_RANGE_NORMALIZATION
    is_letterboxed: bool = True


DETECTOR_FORMATS = {
    "yolox": DetectorFormat([layouts.match_objectness_rows], rgb_mean_and_scale=None),
    "yolov5": DetectorFormat([layouts.match_anchor_rows]),
    "yolov6": DetectorFormat([layouts.match_objectness_rows]),
    "ultralytics": DetectorFormat([layouts.match_columns, layouts.match_corner_rows]),
    "rt-detr": DetectorFormat(
        [
            layouts.match_normalized_rows,
            layouts.match_labeled_corners,
            layouts.match_sigmoid_logits,
        ],
        is_letterboxed=False,
    ),
    "detr": DetectorFormat(
        [layouts.match_softmax_logits], IMAGENET_NORMALIZATION, is_letterboxed=False
    ),
    "deformable-detr": DetectorFormat(
        [layouts.match_labeled_corners, layouts.match_sigmoid_logits],
        IMAGENET_NORMALIZATION,
        is_letterboxed=False,
    ),
    "rf-detr": DetectorFormat(
        [layouts.match_sigmoid_logits], IMAGENET_NORMALIZATION, is_letterboxed=False
    ),
}
FORMAT_NAMES_MESSAGE = f"The supported formats are {', '.join(DETECTOR_FORMATS)}."
# PyTorch names tensors after their modules. A model can match several patterns; the first applies.
FORMAT_NAMES_BY_TENSOR_PATTERN = {
    # DEIMv2 with a DINOv3 backbone has RT-DETR's decoder, but takes ImageNet's normalization.
    r"backbone\.dinov3|spatial_tuning_adapter": "deformable-detr",
    "enc_score_head|query_pos_head|orig_target_sizes": "rt-detr",
    "sampling_offsets|ref_point_head": "deformable-detr",
    "class_labels_classifier": "detr",
}


def select_format(
    probe: ModelProbe, format_name: str | None, path: Path
) -> tuple[DetectorFormat, OutputLayout]:
    """Return the format and output layout of the model at `path`.

    Args:
        probe: The model's metadata, tensor names and outputs.
        format_name: A key of `DETECTOR_FORMATS` in any case, or None to identify the format.
        path: Identifies the model in error messages.

    Raises:
        InputError: `format_name` is unknown or does not fit the outputs, no format fits them, or
            nothing identifies one of the formats that do.
    """
    if format_name is not None and format_name.lower() not in DETECTOR_FORMATS:
        raise InputError(
            f"--detect-format (detect_format) is {format_name!r}; "
            f"expected one of {', '.join(DETECTOR_FORMATS)}."
        )
    if (task := probe.metadata.get("task", "detect")) != "detect":
        raise InputError(
            f"{path} has the task {task!r}, and is not a supported detector. "
            "Export a model whose task is 'detect'."
        )
    layouts_by_name = {
        name: layout
        for name, detector_format in DETECTOR_FORMATS.items()
        for match_layout in detector_format.layout_matchers
        if (layout := match_layout(probe))
    }
    shapes = " and ".join(
        "x".join(map(str, (1, *output.shape))) for output in probe.outputs.values()
    )
    if not layouts_by_name:
        raise InputError(
            f"{path} outputs {shapes}, and is not a supported detector. {FORMAT_NAMES_MESSAGE}"
        )
    for name in [format_name.lower()] if format_name else _infer_names(probe, layouts_by_name):
        if name in layouts_by_name:
            return DETECTOR_FORMATS[name], layouts_by_name[name]
    cause = (
        f"which does not fit the format {format_name!r}"
        if format_name
        else "and neither its metadata nor its tensor names identify its format"
    )
    raise InputError(
        f"{path} outputs {shapes}, {cause}. Set --detect-format (detect_format) to the model's "
        f"family; these fit its outputs: {', '.join(layouts_by_name)}. {FORMAT_NAMES_MESSAGE}"
    )


def _infer_names(probe: ModelProbe, layouts_by_name: Mapping[str, OutputLayout]) -> Iterator[str]:
    """Yield the format names that the metadata, the tensor names and then the outputs indicate."""
    has_detr_description = "detr" in probe.metadata.get("description", "").lower()
    if len(probe.outputs) == 1 and (probe.is_ultralytics or has_detr_description):
        yield from ("ultralytics", "rt-detr")
    if probe.outputs.keys() >= {"dets", "labels"}:
        yield "rf-detr"
    for pattern, name in FORMAT_NAMES_BY_TENSOR_PATTERN.items():
        if re.search(pattern, probe.tensor_names):
            yield name

    if "yolov6" in layouts_by_name:
        # YOLOv6 has no objectness branch, and fills that column with ones.
        yield "yolov6" if (probe.matrix[:, 4] == 1).all() else "yolox"
    yield from ("yolov5", "ultralytics")  # No other family has their layouts.
    if "detr" in layouts_by_name:
        logits = probe.outputs[layouts_by_name["detr"].output_names[0]]
        # Most of DETR's queries predict "no object". Most sigmoid logits are negative.
        if np.median(compute_softmax(logits)[:, -1]) > 0.5:
            if np.median(logits[:, -1]) > 0:
                yield "detr"
        elif logits.shape[1] == len(COCO_CLASS_NAMES):
            yield "rt-detr"
        elif logits.shape[1] == len(COCO_NAMES_BY_ID):
            yield "deformable-detr"
