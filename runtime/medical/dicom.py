"""Reading of DICOM series, and matching of their slices by position in patient coordinates.

Tag values may identify a patient, so they must never appear in a message, a log or an output.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pydicom
from pydicom import pixels

from duskfuse.runtime import medical
from duskfuse.runtime.core import geometry
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import (
    Array,
    Image,
    check_image_size,
    get_size_wh,
    to_bgr,
    to_luma,
    to_uint8,
)
from duskfuse.runtime.medical.windowing import apply_series_window, to_modality_values

log = logging.getLogger(__name__)

logging.getLogger("pydicom").disabled = True  # pydicom logs the values of malformed tags.

# The normals of two series may differ by up to 3.6 degrees.
MIN_NORMAL_COSINE = 0.998


@dataclass(frozen=True)
class DicomSlice:
    """One image and its geometry in patient coordinates.

    Attributes:
        image: The pixels, in gray or BGR.
        origin_mm: The center of the first pixel, or None if the slice has no position.
        pixel_steps_mm: A 2x3 array of the displacement per column and the displacement per row.
        thickness_mm: The slice thickness.
    """

    image: Image
    origin_mm: Array | None
    pixel_steps_mm: Array
    thickness_mm: float

    @property
    def normal(self) -> Array:
        """The unit normal of the slice plane."""
        normal = np.cross(*self.pixel_steps_mm)
        return normal / np.linalg.norm(normal)

    @property
    def center_offset_mm(self) -> Array:
        """The displacement from `origin_mm` to the center of the image."""
        return np.subtract(get_size_wh(self.image), 1) / 2 @ self.pixel_steps_mm


class DicomSeries(NamedTuple):
    """The slices of one series. The identifiers may be empty, and are used only for comparison."""

    slices: list[DicomSlice]
    patient_id: str
    frame_of_reference_uid: str


def match_slices(
    first_path: Path, second_path: Path, register: bool, registered: bool = False
) -> list[Callable[[], tuple[Image, Image]]]:
    """Pair the slices of two series by position, on the pixel grid of the finer series.

    Args:
        first_path: A DICOM file, or a directory that contains one series.
        second_path: The other series. At most one of the two series may be in color.
        register: Whether to apply a rigid registration, which is estimated on the middle slice.
        registered: Whether to skip the comparison of the patients and frames of reference.

    Returns:
        One function per pair, in order of position, which returns the gray and the BGR image.

    Raises:
        InputError: A series is unreadable, or the two series cannot be matched.
    """
    gray_series, color_series = sorted(
        map(read_series, (first_path, second_path)), key=lambda series: series.slices[0].image.ndim
    )
    gray_slices = gray_series.slices
    color_slices = color_series.slices  # These may also be gray.
    if gray_slices[0].image.ndim == 3:
        raise InputError("Both series are in color; one must be grayscale, such as MRI or CT.")
    are_single_slices = len(gray_slices) == len(color_slices) == 1
    if not registered:
        _check_same_patient(gray_series, color_series)
        if _have_different_frames_of_reference(gray_series, color_series):
            if not (register and are_single_slices):
                raise InputError(
                    "The series have different frames of reference, so their positions are not "
                    "comparable. Register them first and pass --registered, or fuse two single "
                    "slices with --register."
                )
            gray_slices = [replace(gray_slices[0], origin_mm=None)]
            color_slices = [replace(color_slices[0], origin_mm=None)]

    gray_spacing = np.linalg.norm(gray_slices[0].pixel_steps_mm)
    color_spacing = np.linalg.norm(color_slices[0].pixel_steps_mm)
    is_gray_finer = gray_spacing <= color_spacing
    fine_slices = gray_slices if is_gray_finer else color_slices
    coarse_slices = color_slices if is_gray_finer else gray_slices
    if abs(fine_slices[0].normal @ coarse_slices[0].normal) < MIN_NORMAL_COSINE:
        raise InputError(
            "The series are in different planes; the maximum angle between them is 3.6 degrees. "
            "Reslice one series to match the other."
        )

    resample_coarse: Callable[[DicomSlice], Image]
    if all(dicom_slice.origin_mm is not None for dicom_slice in (*fine_slices, *coarse_slices)):
        stack = SliceStack(coarse_slices, fine_slices[0].thickness_mm)
        fine_slices = _select_matched_slices(fine_slices, stack)
        resample_coarse = stack.resample_to_grid
    elif are_single_slices:
        resample_coarse = partial(_resample_slice, coarse_slices[0])
    else:
        raise InputError(
            "Slices without ImagePositionPatient cannot be matched. Fuse one pair at a time."
        )
    if register:
        middle_slice = fine_slices[len(fine_slices) // 2]
        transform = medical.estimate_rigid_transform(
            middle_slice.image, resample_coarse(middle_slice)
        )
    else:
        transform = np.zeros(3)

    def load_pair(fine_slice: DicomSlice) -> tuple[Image, Image]:
        coarse_image = medical.apply_rigid_transform(resample_coarse(fine_slice), transform)
        if is_gray_finer:
            return to_luma(fine_slice.image), to_bgr(coarse_image)
        return to_luma(coarse_image), to_bgr(fine_slice.image)

    return [partial(load_pair, fine_slice) for fine_slice in fine_slices]


def _check_same_patient(first: DicomSeries, second: DicomSeries) -> None:
    if first.patient_id and second.patient_id and first.patient_id != second.patient_id:
        raise InputError(
            "The series are from different patients. Check the inputs, or pass --registered if "
            "only their anonymized identifiers differ."
        )


def _have_different_frames_of_reference(first: DicomSeries, second: DicomSeries) -> bool:
    uids = first.frame_of_reference_uid, second.frame_of_reference_uid
    return all(uids) and uids[0] != uids[1]


class SliceStack:
    """Parallel slices that can be sampled on the plane of another series, which may be oblique.

    Args:
        slices: Slices that all have an `origin_mm`.
        other_thickness_mm: The slice thickness of the other series.
    """

    def __init__(self, slices: list[DicomSlice], other_thickness_mm: float) -> None:
        self._normal = slices[0].normal
        self._slices = sorted(slices, key=self._compute_depth_mm)
        origins_mm = np.array([dicom_slice.origin_mm for dicom_slice in self._slices])
        self._depths_mm = origins_mm @ self._normal
        spacing_mm = np.median(np.diff(self._depths_mm)) if len(slices) > 1 else 0
        extent_mm = max(spacing_mm, slices[0].thickness_mm, other_thickness_mm)
        self._max_distance_mm = extent_mm / 2 + 0.01

    def _compute_depth_mm(self, dicom_slice: DicomSlice) -> float:
        return dicom_slice.origin_mm @ self._normal  # type: ignore[operator, return-value]

    def find_nearest_slices(self, points_mm: Array) -> Array:
        """Return the index of the slice nearest to each of `points_mm`, or -1 if none is in range.

        The range is half of the largest of the slice spacing and the two slice thicknesses.
        """
        depths_mm = points_mm @ self._normal
        boundaries_mm = (self._depths_mm[1:] + self._depths_mm[:-1]) / 2
        indices = np.searchsorted(boundaries_mm, depths_mm)
        distances_mm = np.abs(self._depths_mm[indices] - depths_mm)
        return np.where(distances_mm <= self._max_distance_mm, indices, -1)

    def resample_to_grid(self, target: DicomSlice) -> Image:
        """Sample the stack on the pixel grid of `target`. Pixels with no slice in range are 0.

        Each pixel comes from its nearest slice, because colormapped values cannot be blended.
        """
        pixel_grid = geometry.make_pixel_grid(get_size_wh(target.image))
        indices = self.find_nearest_slices(target.origin_mm + pixel_grid @ target.pixel_steps_mm)
        image = np.zeros(indices.shape + self._slices[0].image.shape[2:], np.uint8)
        for index in np.unique(indices[indices >= 0]):
            mask = indices == index
            image[mask] = _resample_slice(self._slices[index], target)[mask]
        return image


def _select_matched_slices(slices: list[DicomSlice], stack: SliceStack) -> list[DicomSlice]:
    """Return the `slices` whose center is in range of `stack`, in order of position."""
    centers_mm = np.array(
        [dicom_slice.origin_mm + dicom_slice.center_offset_mm for dicom_slice in slices]
    )
    order = np.argsort(centers_mm @ slices[0].normal)
    has_match = stack.find_nearest_slices(centers_mm[order]) >= 0
    matched_slices = [slices[index] for index in order[has_match]]
    if not matched_slices:
        raise InputError(
            "The series have no slices at the same position. Use series from one examination."
        )
    if len(matched_slices) < len(slices):
        log.warning(
            "Skipping %d of %d slices, because the other series has no slice at their position.",
            len(slices) - len(matched_slices),
            len(slices),
        )
    return matched_slices


def _resample_slice(source: DicomSlice, target: DicomSlice) -> Image:
    """Warp `source` onto the pixel grid of `target`. Without positions, their centers coincide."""
    if target.origin_mm is not None and source.origin_mm is not None:
        offset_mm = np.subtract(target.origin_mm, source.origin_mm)
    else:
        offset_mm = source.center_offset_mm - target.center_offset_mm
    mm_from_target = np.column_stack([*target.pixel_steps_mm, offset_mm])
    source_from_target = np.linalg.pinv(source.pixel_steps_mm.T) @ mm_from_target
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source.image, source_from_target, get_size_wh(target.image), flags=flags)


def read_series(input_path: Path) -> DicomSeries:
    """Read the DICOM file or directory `input_path` as uint8 slices, in gray or BGR.

    Raises:
        InputError: The input is not exactly one decodable series, is enhanced multi-frame DICOM,
            has burned-in annotations, or has multiple images at one position.
    """
    paths = medical.find_dicom_files(input_path)
    if not paths:
        raise InputError(
            f"{input_path} is not DICOM, but the other input is. Use DICOM for both or for neither."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            datasets = [
                dataset for dataset in map(pydicom.dcmread, paths) if "PixelData" in dataset
            ]
            slices = _read_slices(datasets, input_path)
            first_dataset = datasets[0]
            patient_id = first_dataset.get("PatientID") or first_dataset.get("PatientName") or ""
            frame_of_reference_uid = first_dataset.get("FrameOfReferenceUID") or ""
            return DicomSeries(slices, str(patient_id).strip(), str(frame_of_reference_uid))
    except InputError:
        raise
    except Exception as error:
        # Only the exception type is reported, because its message may quote a tag.
        raise InputError(
            f"Cannot decode the DICOM data in {input_path} ({type(error).__name__}). It is corrupt "
            "or uses an unsupported compression. Export it again without compression."
        ) from None


def _read_slices(datasets: Sequence[pydicom.Dataset], input_path: Path) -> list[DicomSlice]:
    series_count = len({dataset.get("SeriesInstanceUID") for dataset in datasets})
    if series_count != 1:
        raise InputError(
            f"{input_path} contains {series_count} image series; expected 1. "
            "Put each series in its own directory."
        )
    if any(dataset.get("BurnedInAnnotation") == "YES" for dataset in datasets):
        raise InputError(
            f"{input_path} has patient information burned into its pixels. De-identify it first."
        )
    slices: list[DicomSlice] = []
    for dataset in datasets:
        check_image_size((dataset.Columns, dataset.Rows), input_path)
        if "PerFrameFunctionalGroupsSequence" in dataset:
            raise InputError(
                f"{input_path} is enhanced multi-frame DICOM, which is not supported. "
                "Export it as single slices."
            )
        slices.extend(_iter_dataset_slices(dataset))
    positions = [
        tuple(dicom_slice.origin_mm.round(2))
        for dicom_slice in slices
        if dicom_slice.origin_mm is not None
    ]
    if len(set(positions)) < len(positions):
        raise InputError(
            f"{input_path} has multiple images at one position, as in a dynamic or multi-echo "
            "series. Put one time point or echo in its own directory."
        )
    if slices[0].image.ndim == 3:
        return slices
    images = apply_series_window([dicom_slice.image for dicom_slice in slices], datasets)
    return [
        replace(dicom_slice, image=image) for dicom_slice, image in zip(slices, images, strict=True)
    ]


def _iter_dataset_slices(dataset: pydicom.Dataset) -> Iterator[DicomSlice]:
    """Yield one slice for each frame of `dataset`, before windowing."""
    # SPECT stores the position and orientation in DetectorInformationSequence.
    geometry_tags = (dataset.get("DetectorInformationSequence") or [dataset])[0]
    orientation = geometry_tags.get("ImageOrientationPatient") or np.eye(3)[:2]
    axes = np.array(orientation, float).reshape(2, 3)
    # PixelSpacing lists the spacing between rows first.
    pixel_steps_mm = axes * np.array(dataset.get("PixelSpacing") or (1, 1), float)[::-1, None]
    position = geometry_tags.get("ImagePositionPatient")
    slice_spacing_mm = float(dataset.get("SpacingBetweenSlices") or 0)
    thickness_mm = float(dataset.get("SliceThickness") or 1)
    for index, stored in enumerate(pixels.iter_pixels(dataset)):
        origin_mm = None
        if position:
            origin_mm = np.array(position, float) + index * slice_spacing_mm * np.cross(*axes)
        image = _decode_pixel_values(stored, dataset)
        yield DicomSlice(image, origin_mm, pixel_steps_mm, thickness_mm)


def _decode_pixel_values(stored: Image, dataset: pydicom.Dataset) -> Image:
    """Return `stored` as uint8 BGR if it is in color, and otherwise in the modality's own unit."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)
    if stored.ndim == 2:
        return to_modality_values(stored, dataset)
    return to_uint8(stored[..., 2::-1] / (257 if stored.max() > 255 else 1))
