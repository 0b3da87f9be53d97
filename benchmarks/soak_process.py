"""The process under test in `benchmarks.faults`: `serve` or `Stream`, with a frame log.

Usage: `python -m benchmarks.soak_process API CONFIG FRAME_LOG`. Each line of the frame log holds
the output time of a frame and the true capture times of its thermal and visible images, in seconds.
"""

import signal
import sys
import time
from pathlib import Path

import numpy as np

from duskfuse import Frame, Stream, serve
from duskfuse.runtime.core.image_ops import Image, to_luma

TIMESTAMP_BIT_COUNT = 28
CELL_SIZE_PX = 10
STRIP_WIDTH_PX = TIMESTAMP_BIT_COUNT * CELL_SIZE_PX
BIT_AMPLITUDE = 40  # in gray levels


def embed_timestamp(image: Image, seconds: float) -> Image:
    """Encode `seconds`, to 10 ms, in a strip at the top of `image`, and return `image`.

    Each bit sets the sign of the difference between the upper and lower half of a cell. The cell's
    mean is constant, so the freeze detector does not take the changing timestamp for motion.
    """
    bits = round(100 * seconds) >> np.arange(TIMESTAMP_BIT_COUNT) & 1
    column_signs = bits.repeat(CELL_SIZE_PX) * 2 - 1
    row_signs = [1] * 4 + [0] * 2 + [-1] * 4
    strip = 128 + BIT_AMPLITUDE * np.outer(row_signs, column_signs)
    image[:CELL_SIZE_PX, :STRIP_WIDTH_PX] = strip[..., None] if image.ndim == 3 else strip
    return image


def decode_timestamp(image: Image) -> float:
    """Return the time in seconds that `embed_timestamp` encoded in `image`."""
    upper, lower = to_luma(image)[[1, 8], CELL_SIZE_PX // 2 : STRIP_WIDTH_PX : CELL_SIZE_PX]
    return int(((upper > lower) << np.arange(TIMESTAMP_BIT_COUNT)).sum()) / 100


def main(api_name: str, config_path: Path, frame_log_path: Path) -> None:
    """Run `api_name`, "serve" or "Stream", on `config_path`, and write `frame_log_path`."""
    # A background job of a shell inherits SIG_IGN for SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with frame_log_path.open("w", buffering=1) as frame_log:

        def log_frame(_rig_name: str, frame: Frame) -> None:
            output_time = time.monotonic()
            capture_times = [
                decode_timestamp(camera_frame.image) if camera_frame else np.nan
                for camera_frame in (frame.thermal, frame.visible)
            ]
            print(output_time, *capture_times, file=frame_log)

        if api_name == "serve":
            serve(config_path, log_frame)
        else:
            for frame in Stream(rig=config_path):
                log_frame("", frame)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
