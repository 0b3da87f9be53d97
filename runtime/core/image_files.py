"""Reading and writing image files, and matching them by name across directories."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
from natsort import natsorted

from duskfuse.runtime.core import tiff
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.files import write_atomic
from duskfuse.runtime.core.image_ops import Image, check_image_size

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
# The number of numeric fields, from the end of a filename, that are tried as its sequence number.
MAX_NUMERIC_FIELDS = 4

ImagePathsByKey = dict[str, Path]


def is_image_path(path: Path) -> bool:
    """Return whether `path` has one of `IMAGE_SUFFIXES`, in any letter case."""
    return path.suffix.lower() in IMAGE_SUFFIXES


@contextmanager
def open_image(path: Path | IO[bytes], name: object) -> Iterator[PIL.Image.Image]:
    """Open `path` with Pillow, without decoding its pixels.

    Raises:
        InputError: The size is out of range, or opening or decoding in the block fails. The message
            refers to the file as `name`.
    """
    try:
        with PIL.Image.open(path, formats=("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")) as file:
            check_image_size(file.size, name)
            yield file
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read {name} as an image: {summarize_error(error)}. Check the file."
        ) from None


def read_image(path: Path | IO[bytes], name: object = None) -> Image:
    """Decode the image at `path` and apply its orientation tag.

    Returns:
        HxW grayscale (uint8, or uint16 or float32 for raw thermal data), or uint8 HxWx3 BGR.

    Raises:
        InputError: The file is unreadable, its size is out of range, or it is a multi-page TIFF.
            `name`, if given, replaces `path` in Pillow's errors.
    """
    if isinstance(path, Path) and path.suffix.lower() in tiff.SUFFIXES:
        first_page, *other_pages = islice(tiff.read_pages(path), 2)
        if other_pages:
            raise InputError(
                f"{path} contains multiple frames; expected a single image. Pass the file as a "
                "source to `duskfuse stream`."
            )
        return first_page
    with open_image(path, name or path) as file:
        if file.mode.startswith("RGB") and ";16" in str(file.tile):  # type: ignore[attr-defined]
            # Pillow would keep only the high byte of raw counts that were saved as 16-bit RGB.
            file.fp.seek(0)  # type: ignore[attr-defined]
            data = np.frombuffer(file.fp.read(), np.uint8)  # type: ignore[attr-defined]
            raw_values = cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
            if raw_values is not None and not np.ptp(raw_values, axis=2).any():
                return raw_values[..., 0].copy()
        PIL.ImageOps.exif_transpose(file, in_place=True)
        if file.mode.startswith(("I", "F")):
            raw_values = np.asarray(file)
            return raw_values.astype(np.uint16 if _fits_uint16(raw_values) else np.float32)
        if file.mode in ("1", "L", "LA"):
            return np.array(file.convert("L"))
        rgb = file if file.mode == "RGB" else file.convert("RGBA")
        return cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2BGR)


def _fits_uint16(values: Image) -> bool:
    return values.dtype.kind != "f" and 0 <= values.min() <= values.max() < 2**16


def write_image(path: Path, image: Image) -> None:
    """Write `image` to `path` atomically, in the format that the extension selects.

    Raises:
        InputError: The extension is unsupported, or its format cannot store `image`.
        OSError: The write failed.
    """
    if not is_image_path(path):
        raise InputError(f"{path} has no supported image extension. Use .png or .jpg.")
    is_encoded, data = cv2.imencode(path.suffix.lower(), image)
    if not is_encoded:
        raise InputError(
            f"The format of {path} cannot store a {image.dtype} image of shape {image.shape}. "
            "Use .png."
        )
    write_atomic(path, data.tobytes(), durable=False)


def get_name_key(path: Path) -> str:
    """Return the stem of `path`, normalized for letter case and Unicode form."""
    return unicodedata.normalize("NFC", path.stem).casefold()


def list_images(directory: Path) -> ImagePathsByKey:
    """Return the non-hidden images in `directory` in natural order, keyed by `get_name_key`.

    Raises:
        InputError: There are no images, or two images have the same key.
    """
    paths: ImagePathsByKey = {}
    for path in directory.iterdir():
        if is_image_path(path) and not path.name.startswith(".") and not path.is_dir():
            key = get_name_key(path)
            if paths.setdefault(key, path) != path:
                raise InputError(
                    f"{paths[key]} and {path} have the same name, ignoring case and extension. "
                    "Remove one."
                )
    if not paths:
        raise InputError(
            f"{directory} contains no images. Expected files such as .png, .jpg or .tiff."
        )
    return {key: paths[key] for key in natsorted(paths)}


def _parse_all_numbers(name: str) -> list[int] | None:
    return list(map(int, re.findall(r"\d+", name))) or None


def _parse_numeric_field(negative_index: int, name: str) -> int | None:
    """Return the number at `negative_index` among those in `name` that touch no letter."""
    fields = re.findall(r"(?<![a-z\d])\d+(?![a-z\d])", name)
    return int(fields[negative_index]) if -negative_index <= len(fields) else None


def _find_common_keys(listings: list[ImagePathsByKey]) -> set[str]:
    return set(listings[0]).intersection(*listings)


def _rekey_by_sequence_number(listings: list[ImagePathsByKey]) -> list[ImagePathsByKey]:
    """Rekey `listings` by all numbers in each name or by one field, whichever matches most files.

    A keying is valid only if every file gets a unique key. If none is valid, return `listings`.
    """
    key_parsers: list[Callable[[str], object]] = [_parse_all_numbers]
    for index in range(1, MAX_NUMERIC_FIELDS + 1):
        key_parsers.append(partial(_parse_numeric_field, -index))
    file_counts = list(map(len, listings))
    candidates = []
    for parse_key in key_parsers:
        rekeyed = []
        for listing in listings:
            rekeyed.append({str(parse_key(name)): path for name, path in listing.items()})
        has_unique_keys = list(map(len, rekeyed)) == file_counts
        if has_unique_keys and not any("None" in listing for listing in rekeyed):
            candidates.append(rekeyed)
    return max(
        candidates, key=lambda candidate: len(_find_common_keys(candidate)), default=listings
    )


def _split_by_camera(listing: ImagePathsByKey) -> list[ImagePathsByKey] | None:
    """Split a drone's files into thermal (`_T`) and visible (`_V`, `_W` or `_Z`), if both exist."""
    listings_by_letter = {}
    for letter in "tvwz":
        listings_by_letter[letter] = {
            key[:-2]: path for key, path in listing.items() if key.endswith(f"_{letter}")
        }
    thermal = listings_by_letter["t"]
    visible = listings_by_letter["v"] or listings_by_letter["w"] or listings_by_letter["z"]
    return [thermal, visible] if thermal and visible else None


def match_images(*paths: Path) -> list[tuple[Path, ...]]:
    """Group the images that have the same name, or else sequence number, across directories.

    Args:
        paths: Directories, or image files, which form a single group. If the last two are the same
            directory, its files are split by the camera suffixes that drones use.

    Returns:
        The groups in natural order. Each has one file for each of `paths`.

    Raises:
        InputError: A path does not exist, `paths` mixes files and directories, or a file is
            unpaired.
    """
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if not any(path.is_dir() for path in paths):
        return [paths]
    if not all(path.is_dir() for path in paths):
        raise InputError(
            f"{', '.join(map(str, paths))} mix files and directories. Pass only files or only "
            "directories."
        )
    listings = [list_images(path) for path in paths]
    if len(paths) > 1 and paths[-2].samefile(paths[-1]):
        listings[-2:] = _split_by_camera(listings[-1]) or listings[-2:]
        # The timestamps in the two names of a pair may differ by a second.
        if set(listings[-2]) != set(listings[-1]):
            listings = _rekey_by_sequence_number(listings)
    if not _find_common_keys(listings):  # For example, ir_001 and vis_001.
        listings = _rekey_by_sequence_number(listings)
    common_keys = _find_common_keys(listings)
    unpaired_paths = []
    for listing in listings:
        unpaired_paths += [path for key, path in listing.items() if key not in common_keys]
    if unpaired_paths:
        examples = ", ".join(map(str, unpaired_paths[:3]))
        raise InputError(
            f"{len(unpaired_paths)} unpaired file(s), such as {examples}. For each, add a file of "
            "the same name to the other directory, or remove it."
        )
    return [tuple(listing[key] for listing in listings) for key in listings[0]]


# `check_image_size` rejects oversized images with a one-line error, so the warning is redundant.
warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
