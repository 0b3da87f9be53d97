"""InfiRay's stacked frames: a gray YUYV preview above 16-bit counts, all labeled as YUYV."""

import numpy as np

from duskfuse.runtime.core.image_ops import Image

STACKED_FRAME_SIZE = 256, 384
KELVIN_PER_COUNT = 1 / 64


def extract_counts(frame: Image) -> Image:
    """Return a uint16 view of the lower half of `frame`, a buffer of `STACKED_FRAME_SIZE`."""
    width, height = STACKED_FRAME_SIZE
    words = frame.reshape(-1).view("<u2").reshape(height, width)
    return words[height // 2 :]


def extract_counts_if_stacked(words: Image) -> Image | None:
    """Return the counts if the uint16 image `words` is a stacked frame of any size, else None."""
    if words.dtype != np.uint16 or len(words) % 2 or len(words) < words.shape[1]:
        return None
    preview, counts = np.split(words, 2)
    # The high byte of a YUYV word is chroma, which is 128 for gray.
    is_stacked = (preview[::4] >> 8 == 128).all() and not (counts[::4] >> 8 == 128).all()
    return counts.copy() if is_stacked else None
