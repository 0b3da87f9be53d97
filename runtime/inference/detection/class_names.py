"""The class names of a detector: from the user, from the model's metadata, or COCO's."""

import ast
import json
from collections.abc import Mapping
from pathlib import Path

from duskfuse.runtime.core.config import read_text_file
from duskfuse.runtime.core.errors import InputError

# The index is the COCO category ID, which starts at 1. Most detectors omit the unused IDs.
COCO_NAMES_BY_ID = [
    "", "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "", "stop sign", "parking meter", "bench", "bird", "cat",
    "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "", "backpack",
    "umbrella", "", "", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball",
    "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich",
    "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch",
    "potted plant", "bed", "", "dining table", "", "", "toilet", "", "tv", "laptop", "mouse",
    "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "",
    "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
]  # fmt: skip
COCO_CLASS_NAMES = [name for name in COCO_NAMES_BY_ID if name]
MAX_METADATA_LENGTH = 100_000


def resolve_class_names(
    class_count: int | None,
    names_option: str | Path | None,
    metadata: Mapping[str, str],
    model_path: Path,
) -> list[str]:
    """Return the name of each class ID. An unused ID has an empty name.

    Args:
        class_count: The number of classes, or None if the model's outputs do not determine it.
        names_option: The value of `detect_names`, which takes precedence if it is set.
        metadata: The model's ONNX metadata. If it has no names either, COCO's are used.
        model_path: Identifies the model in the error message.

    Raises:
        InputError: The number of names differs from `class_count`.
    """
    default_names = _parse_metadata_names(metadata)
    if not default_names and class_count in (None, len(COCO_CLASS_NAMES)):
        default_names = COCO_CLASS_NAMES
    elif not default_names and class_count == len(COCO_NAMES_BY_ID):
        default_names = COCO_NAMES_BY_ID
    names = read_class_names(names_option) if names_option else default_names
    if len(names) == sum(map(bool, default_names)):  # The list omits the unused IDs.
        used_names = iter(names)
        names = [next(used_names) if name else "" for name in default_names]
    if class_count not in (None, len(names)):
        unused_class_hint = (
            " Give an unused class an empty name: in a fine-tuned RF-DETR, it is the last (a,b,) "
            "or, if trained with rfdetr 1.3 on a Roboflow dataset, the first (,a,b)."
        )
        raise InputError(
            f"{model_path} has {class_count} classes, and {len(names)} names. List the names in "
            "order with --detect-names (detect_names), as a,b,c or as a file with one per line."
            + (unused_class_hint if names and class_count == len(names) + 1 else "")
        )
    return names


def is_class_names_file(names_option: str | Path) -> bool:
    """Return True if `names_option` is a file path rather than a comma-separated list."""
    return isinstance(names_option, Path) or names_option.lower().endswith((".txt", ".names"))


def read_class_names(names_option: str | Path) -> list[str]:
    """Return the names in `names_option`: a comma-separated list, or a file with one per line."""
    if is_class_names_file(names_option):
        names = read_text_file(Path(names_option), 10**6).strip().splitlines()
    else:
        names = str(names_option).split(",")
    return [name.strip() for name in names]


def _parse_metadata_names(metadata: Mapping[str, str]) -> list[str]:
    """Return the class names in `metadata`, or an empty list if they are missing or malformed.

    Ultralytics stores a Python dict, which is parsed as a literal and never executed.
    RF-DETR stores JSON, and has one more class ID than its `num_classes`.
    """
    text = metadata.get("names") or metadata.get("id2label") or "[]"
    try:
        if rf_detr_text := metadata.get("rfdetr_inference"):
            settings = json.loads(rf_detr_text[:MAX_METADATA_LENGTH])
            class_ids = range(min(settings["num_classes"], MAX_METADATA_LENGTH) + 1)
            names_by_id = dict(settings["class_id_to_name"])
            return [str(names_by_id.get(str(class_id), "")) for class_id in class_ids]
        names = ast.literal_eval(text[:MAX_METADATA_LENGTH])
        name_count = len(names)
        if isinstance(names, dict):
            names = {int(class_id): name for class_id, name in names.items()}
        return [str(names[class_id]) for class_id in range(name_count)]
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        return []
