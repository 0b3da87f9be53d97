"""The interface that every frame source implements."""

from collections.abc import Generator
from pathlib import Path

from duskfuse.runtime.core.frames import DEFAULT_FPS, CameraFault, CapturedFrame, State

# A live frame that has waited longer than this for its decoder is skipped.
MAX_DECODE_WAIT_SECONDS = 1.0
OVERLOADED_FAULT = CameraFault(State.OVERLOADED, "this machine cannot decode its frames in time")


class Source:
    """A sequence of frames from one camera, live or recorded.

    Attributes:
        name: The name for messages. It contains no credentials.
        is_live: Whether frames arrive in real time. A live source may fail and be reconnected.
        buffer_ms: The maximum frame latency, unless the rig sets `buffer_ms`.
        fps: The nominal frame rate.
        has_timestamps: Whether the frames have their own times. If not, they play at the other
            camera's frame rate.
        files: The input paths, which no output may overwrite.
        frame_count: The number of frames, or None if it is unknown.
        loop_frame_count: The period in frames of a source that loops indefinitely, or None.
    """

    name: str
    is_live = False
    buffer_ms: float = 200
    fps: float = DEFAULT_FPS
    has_timestamps = True
    files: tuple[Path, ...] = ()
    frame_count: int | None = None
    loop_frame_count: int | None = None

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        """Yield frames in time order. Closing the generator releases the source.

        A live source sets `time` on any clock of its own, and the caller sets `stamp_ns`.

        Raises:
            InputError: The source has a problem that the user must fix.
            OSError: A live source has a failure that may be transient.
            EOFError: A live source has ended permanently.
        """
        raise NotImplementedError

    def count_frames(self) -> int | None:
        """Return the number of frames, scanning the source if necessary, or None if unknown."""
        return self.frame_count
