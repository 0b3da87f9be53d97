"""Preprocessing of medical images for fusion. This software is not a medical device."""

from pathlib import Path

import cv2
import numpy as np

from duskfuse.runtime.core.image_files import is_image_path
from duskfuse.runtime.core.image_ops import (
    Array,
    Image,
    Size,
    get_size_wh,
    resize_image,
    to_bgr,
    to_luma,
)
from duskfuse.runtime.evaluation.metrics.information import compute_normalized_mutual_info

REGISTRATION_WIDTH_PX = 128


def find_dicom_files(input_path: Path) -> list[Path]:
    """Return the DICOM files in the directory `input_path`, or `input_path` itself if it is DICOM.

    DICOM files often have no extension, so they are identified by their magic number.
    """
    candidate_paths = sorted(input_path.iterdir()) if input_path.is_dir() else [input_path]
    dicom_paths = []
    for path in candidate_paths:
        if path.is_file() and not is_image_path(path) and path.name.upper() != "DICOMDIR":
            with path.open("rb") as file:
                if file.read(132)[128:] == b"DICM":
                    dicom_paths.append(path)
    return dicom_paths


def apply_clahe(image: Image) -> Image:
    """Apply CLAHE to a grayscale `image` with the settings of MSML-DenseXmer. Zeros stay zero.

    A color `image` is returned unchanged, because its colormap encodes values.
    """
    gray = to_luma(image)
    if image.ndim == 3 and not np.array_equal(image, to_bgr(gray)):
        return image
    return cv2.createCLAHE(2.0, (8, 8)).apply(gray) * (gray > 0)


def apply_rigid_transform(image: Image, transform: Array) -> Image:
    """Rotate `image` about its center, and then translate it.

    `transform` is (dx, dy, angle): the translation right and down as fractions of the width and
    height, and the counterclockwise rotation in radians.
    """
    size: Size = get_size_wh(image)
    matrix: Array = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), np.degrees(transform[2]), 1)
    matrix[:, 2] += transform[:2] * size
    return cv2.warpAffine(image, matrix, size)


def estimate_rigid_transform(fixed: Image, moving: Image) -> Array:
    """Return the `transform` for `apply_rigid_transform` that registers `moving` to `fixed`.

    A pattern search maximizes mutual information, which does not require similar intensities.
    """
    height = max(1, REGISTRATION_WIDTH_PX * moving.shape[0] // moving.shape[1])
    size = REGISTRATION_WIDTH_PX, height
    fixed = cv2.GaussianBlur(resize_image(to_luma(fixed), size), (3, 3), 0)
    moving = cv2.GaussianBlur(resize_image(to_luma(moving), size), (3, 3), 0)

    def compute_similarity(transform: Array) -> float:
        warped = apply_rigid_transform(moving, transform)
        return compute_normalized_mutual_info(fixed // 8, warped // 8)

    best_transform = np.zeros(3)
    # Step 0 keeps the current transform. When it is the best step, all steps are halved.
    steps = np.vstack([np.zeros(3), np.diag([1, 1, 2]), np.diag([-1, -1, -2])]) / 16
    while np.abs(steps).max() > 0.002:
        candidates = best_transform + steps
        best_index = np.argmax([compute_similarity(candidate) for candidate in candidates])
        best_transform = candidates[best_index]
        if best_index == 0:
            steps = steps / 2
    return best_transform
