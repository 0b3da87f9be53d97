"""Conversion of stored DICOM values to uint8, with one window so that slices are comparable."""

from collections.abc import Sequence

import numpy as np
import pydicom
from pydicom import pixels

from duskfuse.runtime.core.image_ops import Array, Image, to_uint8


def to_modality_values(stored: Image, dataset: pydicom.Dataset) -> Array:
    """Apply the modality LUT of `dataset` to `stored`. Padding outside the scan becomes NaN."""
    values = pixels.apply_modality_lut(stored, dataset).astype(np.float32)
    padding_value = dataset.get("PixelPaddingValue")
    if padding_value is not None:
        limits = np.array([padding_value, dataset.get("PixelPaddingRangeLimit", padding_value)])
        # The cast is needed because some scanners write a negative padding value as unsigned.
        low, high = np.sort(limits.astype(stored.dtype))
        values[(stored >= low) & (stored <= high)] = np.nan
    return values


def apply_series_window(
    slices: Sequence[Array], datasets: Sequence[pydicom.Dataset]
) -> list[Image]:
    """Convert the modality values of `slices` to uint8 images, in which NaN is 0.

    The VOI LUT of the middle element of `datasets` is used if it has one. Otherwise one window
    spans the windows of all `datasets`. MONOCHROME1 is inverted.
    """
    middle_dataset = datasets[len(datasets) // 2]
    # With these tags, the output of pydicom's windowing ranges from 0 to 255.
    window_dataset = pydicom.Dataset()
    window_dataset.PhotometricInterpretation = "MONOCHROME2"
    window_dataset.BitsStored = 8
    window_dataset.PixelRepresentation = 0
    voi_luts = middle_dataset.get("VOILUTSequence")
    if not voi_luts:
        center, width, voi_function = _compute_series_window(slices, datasets)
        window_dataset.WindowCenter = center
        window_dataset.WindowWidth = width
        window_dataset.VOILUTFunction = voi_function
    is_inverted = middle_dataset.PhotometricInterpretation == "MONOCHROME1"

    def apply_window(values: Array) -> Image:
        finite_values = np.nan_to_num(values)
        if voi_luts:
            intensity = pixels.apply_voi(finite_values.round().astype(int), middle_dataset)
            lut_bit_depth = voi_luts[0].LUTDescriptor[2]
            intensity = intensity * (255 / (2**lut_bit_depth - 1))
        else:
            intensity = pixels.apply_windowing(finite_values, window_dataset)
        if is_inverted:
            intensity = 255 - intensity
        return to_uint8(np.where(np.isnan(values), 0, intensity))

    return [apply_window(values) for values in slices]


def _compute_series_window(
    slices: Sequence[Array], datasets: Sequence[pydicom.Dataset]
) -> tuple[float, float, str]:
    """Return the center, width and VOI LUT function of a window that spans those of `datasets`.

    PET often has one window per slice, which ends at that slice's maximum. If no dataset has a
    window, the result spans the values of `slices`.
    """
    windowed_datasets = [
        dataset for dataset in datasets if dataset.get("WindowWidth") and "WindowCenter" in dataset
    ]
    if windowed_datasets:
        centers = _read_first_values(windowed_datasets, "WindowCenter")
        widths = _read_first_values(windowed_datasets, "WindowWidth")
        low = (centers - widths / 2).min()
        high = (centers + widths / 2).max()
        voi_function = windowed_datasets[0].get("VOILUTFunction") or "LINEAR"
    else:
        low = np.nanmin([np.nanmin(values) for values in slices])
        high = np.nanmax([np.nanmax(values) for values in slices])
        voi_function = "LINEAR_EXACT"
    if voi_function == "LINEAR" and high - low <= 1:  # LINEAR needs a width above 1.
        voi_function = "LINEAR_EXACT"
    return float(low + high) / 2, float(high - low) or 1, voi_function


def _read_first_values(datasets: Sequence[pydicom.Dataset], tag: str) -> Array:
    """Return the first value of `tag`, which may be multi-valued, from each of `datasets`."""
    return np.array([float(np.ravel(dataset[tag].value)[0]) for dataset in datasets])
