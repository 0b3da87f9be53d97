"""`Stream`, which reads and pairs two sources and passes the pairs to a `Pipeline`."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from duskfuse.runtime.cameras.reader import PairReader
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.constants import FollowMode
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.pipeline.pipeline import Pipeline, PipelineOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack  # in `typing` from Python 3.11

# Load is the processing time per frame, in frame periods.
OVERLOAD_THRESHOLD = 1.2
LOAD_AVERAGING_SECONDS = 2


class Stream:
    """An iterable of the fused frames of two cameras, video files, image directories or bags.

    Leaving a `with` block calls `close`.

    >>> with Stream("ir.mp4", "rgb.mp4") as stream:
    ...     for frame in stream:
    ...         print(frame.index, frame.fused.shape)

    Args:
        cam0: The thermal source: a path, a URL, a device index, or `"ir"` for the rig's source.
        cam1: The visible source, in the same forms, or `"rgb"` for the rig's source.
        rig: A rig file, a recording's directory, `SITE#NAME`, `"demo"` or a `Rig`. None selects
            the default settings, with no alignment.
        follow: The camera for each of whose frames one frame is output: `"faster"`, `"visible"` or
            `"thermal"`.
        **options: The keyword arguments of `Pipeline`.

    Attributes:
        reader: The `PairReader` that reads both sources.
        pipeline: The `Pipeline` that processes the pairs.
        is_live: Whether the sources are live cameras rather than recorded input.

    Raises:
        InputError: An argument is invalid, or a source, the rig or a model cannot be used.
        UnavailableError: This machine lacks a package or device that a source or the backend needs.
    """

    def __init__(
        self,
        cam0: str | int | Path = "ir",
        cam1: str | int | Path = "rgb",
        rig: str | Path | Rig | None = None,
        *,
        follow: FollowMode = "faster",
        **options: "Unpack[PipelineOptions]",
    ) -> None:
        self.reader = reader = PairReader(cam0, cam1, rig, follow)
        self.is_live = bool(reader.live_synchronizer)
        camera_names = reader.thermal.name, reader.visible.name
        if options.get("threads") is None:  # The other cores are for decoding and encoding.
            options["threads"] = min(max(get_cpu_count() // 2, 1), 4)
        self.pipeline = Pipeline(
            reader.rig, is_live=self.is_live, camera_names=camera_names, **options
        )
        self._average_load = 0.0  # includes the time that the caller spends on each frame
        self._load_update_time = monotonic()

    @property
    def fps(self) -> float:
        """The output frame rate: the followed camera's rate, capped by the `fps` option."""
        return min(self.reader.fps, self.pipeline.max_fps)

    @property
    def overloaded(self) -> bool:
        """Whether live frames are being dropped because the machine or the caller is too slow."""
        return self._average_load > OVERLOAD_THRESHOLD

    @property
    def strength(self) -> float:
        """The blend from the visible image at 0 to full fusion at 1.

        Any thread may set it. A value outside that range raises `InputError`.
        """
        return self.pipeline.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self.pipeline.strength = strength

    def close(self) -> None:
        """Release the sources and end the iteration. Any thread may call this method."""
        self.reader.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Frame, None, None]:
        """Yield output frames until the input ends or `close` is called.

        Raises:
            InputError: A frame cannot be used, or recorded input is neither registered nor aligned.
            CudaError: The GPU or its driver failed.
        """
        reader = self.reader
        pipeline = self.pipeline
        # Preprocessing in advance would be wasted on frames that the rate limiter drops, and
        # would hide its cost from a profiler.
        should_prefetch = pipeline.max_fps >= reader.fps and not pipeline.on_stage
        prefetch_hooks = pipeline.make_prefetch_hooks() if should_prefetch else ()
        with closing(reader.read_pairs(prefetch_hooks)) as pairs:
            for pair in pairs:
                synchronizer = reader.live_synchronizer
                if synchronizer:
                    synchronizer.set_alignment(pipeline.alignment, pipeline.is_registered)
                # An output file cannot change size, so recorded input starts at the first visible
                # frame, which sets the size.
                can_start = self.is_live or pair.visible or pipeline.size
                start_time = monotonic()
                if can_start and (frame := pipeline.process_pair(pair, reader.fps)):
                    yield frame
                    if synchronizer:
                        load = (monotonic() - start_time) * frame.fps
                        self._record_load(load, synchronizer.is_overloaded)

    def _record_load(self, load: float, is_decoder_overloaded: bool) -> None:
        """Update the exponential moving average of `load`.

        The sample and its weight are capped, so that one slow frame, as during JIT compilation or
        an engine build, does not count as overload.
        """
        now = monotonic()
        max_load = 2 * OVERLOAD_THRESHOLD
        weight = min((now - self._load_update_time) / LOAD_AVERAGING_SECONDS, 0.2)
        capped_load = max_load if is_decoder_overloaded else min(load, max_load)
        self._average_load += weight * (capped_load - self._average_load)
        self._load_update_time = now
