"""Preprocessed, unfused frame pairs for training, calibration, validation and alignment."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from duskfuse.runtime.cameras.reader import PairReader
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CameraFrame
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.pipeline.align import AlignStage
from duskfuse.runtime.pipeline.preprocess import PreprocessStage
from duskfuse.runtime.pipeline.stage import FrameContext

PAIR_TIMEOUT_SECONDS = 60


class PairSampler:
    """Runs the preprocessing and alignment stages, and skips pairs that lack a camera's frame.

    The arguments are those of `Stream`. Iteration raises `InputError` if live cameras produce no
    usable pair for `PAIR_TIMEOUT_SECONDS`.
    """

    def __init__(
        self,
        cam0: str | int | Path = "ir",
        cam1: str | int | Path = "rgb",
        rig: str | Path | Rig | None = None,
        registered: bool = False,
    ) -> None:
        self.reader = reader = PairReader(cam0, cam1, rig)
        camera_names = reader.thermal.name, reader.visible.name
        self._preprocess_stage = PreprocessStage(reader.rig, camera_names)
        self._align_stage = AlignStage(reader.rig, registered, bool(reader.live_synchronizer))
        if synchronizer := reader.live_synchronizer:
            synchronizer.set_alignment(reader.rig.alignment, self._align_stage.is_registered)

    def iter_unaligned_pairs(self) -> Generator[tuple[CameraFrame, CameraFrame], None, None]:
        """Yield the thermal and the visible frame of every pair, without aligning them."""
        with closing(self._iter_contexts(stride=1, should_align=False)) as contexts:
            for context in contexts:
                assert context.thermal and context.visible
                yield context.thermal, context.visible

    def sample_aligned_pairs(self, count: int) -> Iterator[tuple[Image, Image]]:
        """Yield up to `count` pairs of a warped thermal image and a visible image.

        The pairs are evenly spaced over the input if its frame count is known.
        """
        stride = max(1, (self.reader.count_frames() or 0) / count)
        with closing(self._iter_contexts(stride, should_align=True)) as contexts:
            for context in islice(contexts, count):
                assert context.registration and context.thermal and context.visible
                warped_thermal = context.registration.warp_thermal(context.thermal.image)
                yield warped_thermal, context.visible.image

    def _iter_contexts(
        self, stride: float, should_align: bool
    ) -> Generator[FrameContext, None, None]:
        last_usable_time = time.monotonic()
        next_index = 0.0
        prefetch_hooks = self._preprocess_stage.camera_preprocessors if stride == 1 else ()
        with closing(self.reader.read_pairs(prefetch_hooks)) as pairs:
            for index, pair in enumerate(pairs):
                if index < next_index:
                    continue
                context = FrameContext(pair)
                self._preprocess_stage(context)
                if should_align:
                    self._align_stage(context)
                has_both_frames = context.thermal and context.visible
                if has_both_frames and (context.registration or not should_align):
                    yield context
                    last_usable_time = time.monotonic()
                    next_index += stride
                elif (
                    self.reader.live_synchronizer
                    and time.monotonic() - last_usable_time > PAIR_TIMEOUT_SECONDS
                ):
                    raise InputError(
                        f"No usable pair arrived within {PAIR_TIMEOUT_SECONDS} s (thermal "
                        f"{context.thermal_state}, visible {context.visible_state}). "
                        "Check both cameras, and run `duskfuse align`."
                    )
