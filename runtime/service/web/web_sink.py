"""The sink for one rig in the web UI. Images are encoded on demand, and once for all clients."""

import asyncio
import time
from contextlib import suppress
from typing import Any, NamedTuple

from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.service.web import rendering
from duskfuse.runtime.service.web.rig_editor import RigConfigEditor
from duskfuse.runtime.sinks.base import Sink

# Requested widths are rounded up to these few values, so that clients share the encoded images.
JPEG_WIDTHS_PX = 320, 640, 1280, 2560
LONG_POLL_TIMEOUT_SECONDS = 1


class NumberedFrame(NamedTuple):
    """A frame, its sequence number and the monotonic time at which the sink received it."""

    number: int
    frame: Frame
    write_time: float


class WebSink(Sink[Frame]):
    """Stores the latest frame of `job` for the request handlers, which run on `loop`."""

    name = "web"
    is_realtime = True

    def __init__(self, job: RigJob, loop: asyncio.AbstractEventLoop) -> None:
        self.job = job
        self.editor = RigConfigEditor(job)
        self._loop = loop
        self._latest: NumberedFrame | None = None
        # Numbering starts at the time in microseconds, so that a restart never reuses a number.
        self._frame_number = time.time_ns() // 1000
        self._waiter_count = 0
        self._frame_event = asyncio.Event()
        # Maps a view and a width to the frame number and the future of the latest encoding.
        self._jpeg_cache: dict[tuple[str, int], tuple[int, asyncio.Future[bytes]]] = {}

    def write(self, frame: Frame) -> None:
        self._frame_number += 1
        self._latest = NumberedFrame(self._frame_number, frame, time.monotonic())
        if self._waiter_count:
            self._loop.call_soon_threadsafe(self._frame_event.set)

    def get_status(self) -> dict[str, Any]:
        """Return the rig's entry in the `/status` response."""
        return self.job.get_status() | {"editing": self.editor.get_status()}

    async def wait_for_frame(self, previous_frame_number: int) -> NumberedFrame | None:
        """Wait up to `LONG_POLL_TIMEOUT_SECONDS` for a frame other than `previous_frame_number`.

        Returns:
            The latest frame, which is the previous frame after a timeout, or None if the rig has
            no current frame.
        """
        self._waiter_count += 1
        try:
            with suppress(asyncio.TimeoutError):
                while (
                    not (self._latest and self.job.get_current_frame())
                    or self._latest.number == previous_frame_number
                ):
                    self._frame_event.clear()
                    await asyncio.wait_for(self._frame_event.wait(), LONG_POLL_TIMEOUT_SECONDS)
        finally:
            self._waiter_count -= 1
        return self._latest if self.job.get_current_frame() else None

    async def get_jpeg(
        self, frame_number: int, frame: Frame, view: str, requested_width_px: int
    ) -> bytes:
        """Return `view` of `frame` as a JPEG, from the cache if that has `frame_number`.

        The size limit is `requested_width_px` rounded up to, and capped by, `JPEG_WIDTHS_PX`.
        """
        sufficient_widths = (width for width in JPEG_WIDTHS_PX if width >= requested_width_px)
        width_px = next(sufficient_widths, JPEG_WIDTHS_PX[-1])
        cache_key = view, width_px
        if self._jpeg_cache.get(cache_key, (None,))[0] != frame_number:
            future = self._loop.run_in_executor(None, rendering.render_jpeg, frame, view, width_px)
            self._jpeg_cache[cache_key] = frame_number, future
        # Other clients await the same future, so one canceled request must not cancel it.
        return await asyncio.shield(self._jpeg_cache[cache_key][1])
