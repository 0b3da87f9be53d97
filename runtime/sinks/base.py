"""The base class of all sinks."""

from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class RecordingPosition(NamedTuple):
    """The video file that contains a frame, and the frame's time in that file."""

    path: Path
    offset_seconds: float


class SinkClosedError(Exception):
    """The user closed the sink, which ends the stream normally.

    The message is reported as the `reason` in the sink's status.
    """

    def __init__(self, message: str = "closed by the user") -> None:
        super().__init__(message)


class Sink(Generic[T]):
    """A consumer of frames. This base class discards them.

    After construction, `write` and `close` are called only from the sink's own thread.

    Attributes:
        name: The name in logs and statuses. It must not contain credentials.
        is_realtime: Whether the output is viewed live, and so needs the newest frame on time.
        requires_bgr: Whether the sink reads every frame as BGR. Fusing in BGR is then cheaper than
            fusing in YUV and converting the result.
        fault: For a sink that recovers from its own errors, the reason why it dropped the latest
            frame. Otherwise None.
        is_recording: Whether the sink sets `position`.
        position: The position of the frame that was written last.
    """

    name = "null"
    is_realtime = False
    requires_bgr = False
    fault: str | None = None
    is_recording = False
    position: RecordingPosition | None = None

    def write(self, frame: T, /) -> None:
        """Write `frame`. Raise an exception on failure, or `SinkClosedError` to end the stream."""

    def close(self) -> None:
        """Flush the output and release its resources."""
