"""Bounding boxes in YOLO's text format: `class x y width height`, normalized by the image size."""

from pathlib import Path
from typing import NamedTuple

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_files import get_name_key

MAX_LABEL_FILE_BYTES = 1 << 20
# Annotation tools round coordinates, and allow a box to extend past the image border.
COORDINATE_TOLERANCE = 0.01


class NormalizedBox(NamedTuple):
    """A bounding box whose edges are fractions of the image's width and height."""

    class_id: int
    left: float
    top: float
    right: float
    bottom: float


def read_labels(
    label_directory: Path, path_pairs: list[tuple[Path, ...]]
) -> list[list[NormalizedBox]]:
    """Read the boxes of each image pair from the .txt file that has the stem of either image.

    Args:
        label_directory: The directory of the label files.
        path_pairs: The image paths of each pair. If both have a label file, the last one is used.

    Returns:
        One list of boxes per pair. The list is empty if the pair has no label file.

    Raises:
        InputError: No pair has a label file, or `read_boxes` rejects a file.
    """
    label_paths_by_key = {
        get_name_key(path): path
        for path in label_directory.iterdir()
        if path.suffix.lower() == ".txt"
    }
    label_paths_per_pair = [
        [label_paths_by_key[key] for key in map(get_name_key, pair) if key in label_paths_by_key]
        for pair in path_pairs
    ]
    if not any(label_paths_per_pair):
        raise InputError(
            f"{label_directory} has no label file that matches an image name, such as "
            f"{path_pairs[0][0].stem}.txt. Save the boxes in YOLO's text format, or remove the "
            "directory."
        )
    return [read_boxes(paths[-1]) if paths else [] for paths in label_paths_per_pair]


def read_boxes(path: Path) -> list[NormalizedBox]:
    """Read the boxes in the label file `path`, clipped to the image. `#` starts a comment.

    Raises:
        InputError: The file exceeds `MAX_LABEL_FILE_BYTES`, is not UTF-8, or has an invalid line.
    """
    size_bytes = path.stat().st_size
    if size_bytes > MAX_LABEL_FILE_BYTES:
        raise InputError(
            f"{path} has {size_bytes} bytes; the limit for a label file is {MAX_LABEL_FILE_BYTES}. "
            "Check that it contains the boxes of one image."
        )
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Convert it to UTF-8.") from None
    boxes = []
    for line_number, line in enumerate(lines, 1):
        if fields := line.partition("#")[0].split():
            try:
                boxes.append(_parse_box(fields))
            except ValueError:
                raise InputError(
                    f"Line {line_number} of {path} is not a YOLO box. Expected a class ID, then x, "
                    "y, width and height between 0 and 1, such as: 0 0.52 0.61 0.04 0.18"
                ) from None
    return boxes


def _parse_box(fields: list[str]) -> NormalizedBox:
    if len(fields) == 6:  # Detectors append a confidence.
        fields = fields[:5]
    class_id, x, y, width, height = map(float, fields)
    is_in_range = all(0 <= value <= 1 + COORDINATE_TOLERANCE for value in (x, y, width, height))
    if not (is_in_range and class_id.is_integer() and class_id >= 0):
        raise ValueError
    edges = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return NormalizedBox(int(class_id), *(min(max(edge, 0), 1) for edge in edges))
