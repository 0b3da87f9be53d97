"""TIFF decoding, including raw counts, floats, multi-page stacks and no-data pixels."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import Image, check_image_size

SUFFIXES = ".tif", ".tiff"
NO_DATA_TAG = 42113  # GDAL_NODATA.
ORIENTATION_TAG = 274
PHOTOMETRIC_WHITE_IS_ZERO = 0
PHOTOMETRIC_BLACK_IS_ZERO = 1
PHOTOMETRIC_RGB = 2
MAX_SAMPLES_PER_PIXEL = 8

logging.getLogger("tifffile").disabled = True  # Its errors are also raised as exceptions.


@contextmanager
def _open_pages(path: Path) -> Iterator[list[Any]]:
    """Yield the pages that have the first page's shape, which excludes thumbnails and overviews."""
    import tifffile  # Deferred because it is slow to import.

    try:
        with tifffile.TiffFile(path) as file:
            yield [page for page in file.pages if page.shape == file.pages[0].shape]
    except InputError:
        raise
    except Exception as error:  # Each codec raises its own exception type.
        raise InputError(
            f"Cannot read {path} as an image: {summarize_error(error)}. Check the file."
        ) from None


def count_pages(path: Path) -> int:
    """Return the number of full-size pages in `path`. Raise `InputError` if it is unreadable."""
    with _open_pages(path) as pages:
        return len(pages)


def read_pages(path: Path) -> Iterator[Image]:
    """Yield each full-size page of `path` in the format of `read_image`. No-data pixels are NaN.

    Raises:
        InputError: The file is unreadable, or a page has an unsupported size, band count or depth.
    """
    with _open_pages(path) as pages:
        for page in pages:
            image = _decode_page(page, path)
            yield _apply_orientation(image, page.tags.valueof(ORIENTATION_TAG, 1))


def _decode_page(page: Any, path: Path) -> Image:
    check_image_size((page.imagewidth, page.imagelength), path)
    if page.samplesperpixel > MAX_SAMPLES_PER_PIXEL or page.imagedepth > 1:
        raise InputError(
            f"{path} has {page.samplesperpixel} bands and {page.imagedepth} layers; the maximum is "
            f"{MAX_SAMPLES_PER_PIXEL} bands and 1 layer. Export a single band or layer."
        )
    is_gray_or_rgb = page.photometric in (
        PHOTOMETRIC_BLACK_IS_ZERO,
        PHOTOMETRIC_WHITE_IS_ZERO,
        PHOTOMETRIC_RGB,
    )
    if not is_gray_or_rgb or page.bitspersample < 8:
        # Palette, CMYK and YCbCr pages never contain raw counts, so Pillow can convert them.
        with PIL.Image.open(path) as file:
            file.seek(page.index)
            return np.array(file.convert("RGB"))[..., ::-1]
    samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1)
    samples = samples.reshape(page.imagelength, page.imagewidth, -1)
    band_count = 3 if page.photometric == PHOTOMETRIC_RGB else 1
    if band_count == 3 and (samples.dtype == np.uint8 or np.ptp(samples[..., :3], axis=2).any()):
        return (samples[..., 2::-1] >> 8 * (samples.itemsize - 1)).astype(np.uint8)
    values = samples[..., 0]
    if values.dtype == np.uint8:
        return ~values if page.photometric == PHOTOMETRIC_WHITE_IS_ZERO else values
    has_alpha = page.extrasamples[:1] in ((1,), (2,))
    no_data_mask = samples[..., band_count] == 0 if has_alpha else np.False_
    no_data_text = page.tags.valueof(NO_DATA_TAG)
    if no_data_text is not None:
        no_data_value = float(no_data_text.replace(",", "."))
        no_data_mask = no_data_mask | np.isclose(values, no_data_value, rtol=1e-6, atol=0)
    is_integer = values.dtype.kind != "f"
    if is_integer and not no_data_mask.any() and 0 <= values.min() <= values.max() < 2**16:
        return values.astype(np.uint16)
    return np.where(no_data_mask, np.nan, values).astype(np.float32)


def _apply_orientation(image: Image, orientation: int) -> Image:
    """Transpose and flip `image` according to the TIFF `orientation` tag, which is 1 to 8."""
    image = image.swapaxes(0, 1) if orientation > 4 else image
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(image[::row_step, ::column_step])
