"""A detector's accuracy through `Stream`, for each value of `detect_on`."""

from pathlib import Path
from typing import get_args

import click

from benchmarks.common import TableRow, print_table
from duskfuse import Stream
from duskfuse.runtime.core.constants import DEFAULT_DETECT_CONFIDENCE, DetectOn
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.evaluation.comparison import MIN_AP_CONFIDENCE
from duskfuse.runtime.evaluation.detection import (
    ScoredBox,
    compute_average_precision,
    match_detections,
    to_scored_boxes,
)
from duskfuse.runtime.evaluation.labels import NormalizedBox, read_labels
from duskfuse.runtime.inference.detection.class_names import COCO_CLASS_NAMES
from tests.helpers import DATA_DIRECTORY

# The labels of MSRS use COCO's class IDs.
PERSON_ID = COCO_CLASS_NAMES.index("person")
CAR_ID = COCO_CLASS_NAMES.index("car")


def detect_objects(
    directory: Path, model_path: Path, detect_on: DetectOn, confidence: float
) -> list[list[ScoredBox]]:
    """Return the detections in each pair of `directory`."""
    stream = Stream(
        directory / "ir",
        directory / "vi",
        detect=model_path,
        detect_on=detect_on,
        detect_confidence=confidence,
    )
    return [to_scored_boxes(frame.detections, frame.fused, COCO_CLASS_NAMES) for frame in stream]


def count_found_people(detections: list[list[ScoredBox]], labels: list[list[NormalizedBox]]) -> str:
    """Describe how many labeled people `detections` find, and at which precision."""
    is_true_positive = match_detections(detections, labels, PERSON_ID)
    label_count = sum(box.class_id == PERSON_ID for boxes in labels for box in boxes)
    return f"{is_true_positive.sum()} of {label_count}, precision {is_true_positive.mean():.2f}"


@click.command()
@click.argument("model_path", type=Path)
@click.option("--data", "directory", type=Path, default=DATA_DIRECTORY / "msrs/test")
def main(model_path: Path, directory: Path) -> None:
    """Score the COCO detector at MODEL_PATH."""
    path_pairs = match_images(directory / "ir", directory / "vi")
    labels = read_labels(directory / "labels", path_pairs)
    # In MSRS, an "N" in the file name marks a night image.
    night_indices = [index for index, paths in enumerate(path_pairs) if "N" in paths[0].stem]
    rows: list[TableRow] = []
    for detect_on in get_args(DetectOn):
        candidates = detect_objects(directory, model_path, detect_on, MIN_AP_CONFIDENCE)
        detections = detect_objects(directory, model_path, detect_on, DEFAULT_DETECT_CONFIDENCE)
        night_detections = [detections[index] for index in night_indices]
        night_labels = [labels[index] for index in night_indices]
        rows.append(
            {
                "detect_on": detect_on,
                "AP50, people": compute_average_precision(candidates, labels, PERSON_ID),
                "AP50, cars": compute_average_precision(candidates, labels, CAR_ID),
                "People found": count_found_people(detections, labels),
                "At night": count_found_people(night_detections, night_labels),
            }
        )
    print_table("Detection (targets: 0.74, 0.65, and 60% at a precision of 0.8)", rows, 3)


if __name__ == "__main__":
    main()
