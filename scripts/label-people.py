"""Adds model-labelled people and cars to a training directory that has no labels."""

from pathlib import Path

import click
import cv2
import numpy as np
from tqdm import tqdm

from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import fit_size, get_size_wh, resize_image, to_bgr
from duskfuse.runtime.inference.detection.detector import Detector

# These are the class IDs of MSRS.
CLASS_IDS = {"person": 0, "car": 2}
DETECTOR_INPUT_SIZE = 640, 640


@click.command()
@click.argument("detector_path", type=Path)
@click.argument("input_directory", type=Path)
@click.argument("output_directory", type=Path)
def main(detector_path: Path, input_directory: Path, output_directory: Path) -> None:
    """Link the ir/ and vi/ of INPUT_DIRECTORY into OUTPUT_DIRECTORY, and write labels/ there."""
    detector = Detector(detector_path, confidence=0.88)
    (output_directory / "labels").mkdir(parents=True)
    for name in ("ir", "vi"):
        (output_directory / name).symlink_to((input_directory / name).resolve())
    for paths in tqdm(match_images(input_directory / "ir", input_directory / "vi")):
        thermal, _ = read_image_pair(*paths)
        # A detector that was trained on photos finds people best as dark figures.
        image = to_bgr(resize_image(~thermal, fit_size(get_size_wh(thermal), DETECTOR_INPUT_SIZE)))
        detections = [detection for detection in detector(image) if detection.name in CLASS_IDS]
        corners = np.reshape([detection.box for detection in detections], (-1, 2, 2))
        origins, sizes = corners[:, 0], corners[:, 1] - corners[:, 0]
        # DETR gives many overlapping boxes in a crowd.
        scores = [detection.confidence for detection in detections]
        indices = cv2.dnn.NMSBoxes(np.hstack([origins, sizes]).tolist(), scores, 0, 0.4)
        lines = []
        for index in indices:
            box = np.divide([origins[index] + sizes[index] / 2, sizes[index]], get_size_wh(image))
            fields = " ".join(f"{value:.4f}" for value in box.ravel())
            lines.append(f"{CLASS_IDS[detections[index].name]} {fields}\n")
        (output_directory / "labels" / f"{paths[0].stem}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
