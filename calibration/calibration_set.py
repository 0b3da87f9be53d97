"""Calibration sets: a few representative image pairs, stored as a directory of PNG files."""

import json
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import check_output_path, stage_directory
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import Array, Image, to_luma

# A thermal and a visible image.
CalibrationSample = tuple[Image, Image]

CALIBRATION_SET_VERSION = 1
CALIBRATION_SET_FILENAME = "calibration-set.json"
MIN_SAMPLE_COUNT = 8
# Samples are duplicates if the RMSE between their thumbnails is below this many gray levels.
NEAR_DUPLICATE_RMSE = 2.0
# An image is blank if the peak-to-peak range of its thumbnail is at most this many gray levels.
MAX_BLANK_INTENSITY_RANGE = 4


def _compute_thumbnails(sample: CalibrationSample) -> Array:
    """Return the flattened 16x16 luma thumbnails of both images, as a (2, 256) array."""
    thumbnails = [
        cv2.resize(to_luma(image), (16, 16), interpolation=cv2.INTER_AREA) for image in sample
    ]
    return np.reshape(thumbnails, (2, -1)).astype(np.float32)


def select_diverse_samples(
    samples: Iterable[CalibrationSample], max_count: int
) -> list[CalibrationSample]:
    """Select up to `max_count` mutually dissimilar `samples`, in one pass and constant memory.

    Day, night and glare differ most, so each condition is retained even if it has few frames.
    """
    selected: list[CalibrationSample] = []
    # Both arrays have an extra slot for the incoming sample.
    thumbnails = np.zeros((max_count + 1, 2, 256), np.float32)
    distance_matrix = np.full((max_count + 1, max_count + 1), np.inf)
    for sample in samples:
        new_index = len(selected)
        thumbnails[new_index] = _compute_thumbnails(sample)
        differences = thumbnails[:new_index] - thumbnails[new_index]
        distances = np.sqrt((differences**2).mean(axis=(1, 2)))
        if distances.min(initial=np.inf) < NEAR_DUPLICATE_RMSE:
            continue
        distance_matrix[new_index, :new_index] = distances
        distance_matrix[:new_index, new_index] = distances
        selected.append(sample)
        if new_index == max_count:
            # Of the two closest samples, the one with the higher index is evicted, and the new
            # sample takes its slot.
            evicted_index = max(divmod(int(distance_matrix.argmin()), max_count + 1))
            selected[evicted_index] = sample
            thumbnails[evicted_index] = thumbnails[new_index]
            distance_matrix[evicted_index] = distance_matrix[new_index]
            distance_matrix[:, evicted_index] = distance_matrix[:, new_index]
            distance_matrix[evicted_index, evicted_index] = np.inf
            selected.pop()
    return selected


def validate_samples(samples: list[CalibrationSample]) -> None:
    """Raise `InputError` if `samples` are too few, or if all frames of a camera are blank."""
    intensity_ranges = [np.ptp(_compute_thumbnails(sample), axis=1) for sample in samples]
    max_ranges = np.reshape(intensity_ranges, (-1, 2)).max(axis=0, initial=0)
    for camera, max_range in zip(("infrared", "visible"), max_ranges, strict=True):
        if samples and max_range <= MAX_BLANK_INTENSITY_RANGE:
            raise InputError(f"Every {camera} frame is black or blank. Uncover the camera's lens.")
    if len(samples) < MIN_SAMPLE_COUNT:
        raise InputError(
            f"The calibration set is too small: it has {len(samples)} distinct pair(s), and the "
            f"minimum is {MIN_SAMPLE_COUNT}. Use longer or more varied input."
        )


def _get_sample_paths(directory: Path, index: int) -> list[Path]:
    return [directory / f"{index:04d}-{camera}.png" for camera in ("ir", "visible")]


def save_calibration_set(
    samples: list[CalibrationSample], output_directory: Path, overwrite: bool
) -> None:
    """Write `samples` to `output_directory` as numbered PNG pairs and a JSON header.

    Raises:
        InputError: `output_directory` is in use and `overwrite` is False, or it contains
            something other than a calibration set.
    """
    check_output_path(output_directory, overwrite)
    with stage_directory(output_directory, CALIBRATION_SET_FILENAME) as staging_directory:
        for index, sample in enumerate(samples):
            for path, image in zip(
                _get_sample_paths(staging_directory, index), sample, strict=True
            ):
                write_image(path, image)
        header = {"format": CALIBRATION_SET_VERSION, "pairs": len(samples)}
        (staging_directory / CALIBRATION_SET_FILENAME).write_text(json.dumps(header) + "\n")


def load_calibration_set(directory: Path) -> list[CalibrationSample]:
    """Read the samples that `save_calibration_set` wrote to `directory`.

    Raises:
        InputError: `directory` is not a calibration set, or its format is newer than this release.
    """
    try:
        header = json.loads((directory / CALIBRATION_SET_FILENAME).read_bytes())
        version = int(header["format"])
        sample_count = int(header["pairs"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{directory} is not a calibration set: {CALIBRATION_SET_FILENAME} is missing or "
            "invalid. Pass --cam0 and --cam1 to create a set."
        ) from None
    if version > CALIBRATION_SET_VERSION:
        raise InputError(
            f"{directory} has calibration set format {version}; this release supports up to "
            f"{CALIBRATION_SET_VERSION}. Upgrade duskfuse."
        )
    return [
        read_image_pair(*_get_sample_paths(directory, index), allow_aspect_mismatch=True)
        for index in range(sample_count)
    ]
