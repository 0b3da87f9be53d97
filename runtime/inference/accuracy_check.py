"""Error metrics and limits for comparing a backend's output with the original model's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from duskfuse.runtime.core.constants import MAX_BLOCK_ERROR, MIN_PSNR_DB
from duskfuse.runtime.core.image_ops import Image, compute_mse, compute_psnr


@dataclass(frozen=True)
class ErrorMetrics:
    """The difference between two images, or a limit on that difference.

    Attributes:
        psnr: Peak signal-to-noise ratio, in dB.
        max_block_error: Largest mean absolute error of any 8x8 block, in gray levels. PSNR alone
            would accept an image from which a small pedestrian is missing.
    """

    psnr: float
    max_block_error: float

    @classmethod
    def from_images(cls, actual: Image, expected: Image) -> "ErrorMetrics":
        """Measure the error of `actual` against `expected`. Both are uint8 (H, W, C)."""
        block_errors = cv2.blur(cv2.absdiff(actual, expected).astype(np.float32), (8, 8))
        channel_count = actual.shape[2]
        channel_weights = np.full((1, channel_count), 1 / channel_count)
        max_block_error = cv2.transform(block_errors, channel_weights).max()
        return cls(compute_psnr(compute_mse(actual, expected)), float(max_block_error))

    @classmethod
    def aggregate_worst(cls, errors: Iterable["ErrorMetrics"]) -> "ErrorMetrics":
        """Return the lowest PSNR and the largest block error of the non-empty `errors`."""
        errors = list(errors)
        return cls(
            min(error.psnr for error in errors), max(error.max_block_error for error in errors)
        )

    def is_within(self, limit: "ErrorMetrics") -> bool:
        """Return True if both metrics are at least as good as those of `limit`."""
        return self.psnr >= limit.psnr and self.max_block_error <= limit.max_block_error

    def __str__(self) -> str:
        return f"{self.psnr:.1f} dB, max block error {self.max_block_error:.1f}"


DEFAULT_ERROR_LIMIT = ErrorMetrics(MIN_PSNR_DB, MAX_BLOCK_ERROR)


def measure_worst_error(
    fuse: Callable[[Image, Image], Image], cases: Iterable[tuple[Image, Image, Image]]
) -> ErrorMetrics:
    """Return the worst error of `fuse` over `cases` of (thermal, visible, expected output)."""
    return ErrorMetrics.aggregate_worst(
        ErrorMetrics.from_images(fuse(thermal, visible), expected)
        for thermal, visible, expected in cases
    )
