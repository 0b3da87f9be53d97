"""`PairReader`, through which every command reads its two cameras."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from duskfuse.runtime.cameras.pairing.live import LiveSynchronizer
from duskfuse.runtime.cameras.pairing.recorded import pair_recordings
from duskfuse.runtime.cameras.rig import CameraConfig, Rig
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.cameras.sources.factory import open_source, share_split_device
from duskfuse.runtime.cameras.sources.image_directory import (
    ImageDirectorySource,
    match_image_directories,
)
from duskfuse.runtime.cameras.sources.video import VideoSource
from duskfuse.runtime.core.constants import FollowMode
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CapturedFrame, FramePair, State
from duskfuse.runtime.core.threads import prefetch_items

PrefetchHook = Callable[[CapturedFrame], object] | None

# `close` waits this long for a read in another thread. After that, the reading thread cleans up.
CLOSE_TIMEOUT_SECONDS = 3


class PairReader:
    """Pairs two sources' captures by time. It processes pixels only for live health checks.

    Args:
        cam0: The thermal source. `cam0` and `cam1` are swapped if their names require it.
        cam1: The visible source.
        rig: The rig, or a reference to it that `Rig.open` accepts.
        follow: The camera whose frames set the output times: `faster`, `thermal` or `visible`.

    Attributes:
        files: The input files, which no output may overwrite.
        live_synchronizer: The synchronizer of live sources, or None for recorded sources.
        frame_count: The followed source's frame count, if known.
        loop_frame_count: The frame count after which the followed source repeats, if it does.
        closed_event: The event that `close` sets.

    Raises:
        InputError: `follow` is invalid, or the sources cannot be opened or paired.
    """

    def __init__(
        self,
        cam0: str | int | Path = "ir",
        cam1: str | int | Path = "rgb",
        rig: str | Path | Rig | None = None,
        follow: FollowMode = "faster",
    ) -> None:
        if follow not in get_args(FollowMode):
            raise InputError(
                f"follow is {follow!r}; expected one of {', '.join(get_args(FollowMode))}."
            )
        self.rig = Rig.open(rig)
        self._follow = follow
        self.thermal, self.visible = thermal, visible = _open_sources(cam0, cam1, self.rig)
        self.files = (*thermal.files, *visible.files, *filter(None, [self.rig.file_path]))
        self.live_synchronizer = (
            LiveSynchronizer(thermal, visible, self.rig, follow) if thermal.is_live else None
        )
        faster = thermal if thermal.fps > visible.fps else visible
        self._leader = {"faster": faster, "thermal": thermal, "visible": visible}[follow]
        self.frame_count = self._leader.frame_count
        self.loop_frame_count = self._leader.loop_frame_count
        self.closed_event = threading.Event()
        self._read_lock = threading.RLock()
        self._open_generators: list[Generator[FramePair, None, None]] = []

    @property
    def fps(self) -> float:
        """The followed source's frame rate, which is measured if the source is live."""
        return self.live_synchronizer.fps if self.live_synchronizer else self._leader.fps

    def count_frames(self) -> int | None:
        """Return the followed source's frame count, scanning its file if necessary."""
        return self._leader.count_frames()

    def read_pairs(
        self, prefetch_hooks: Sequence[PrefetchHook] = ()
    ) -> Generator[FramePair, None, None]:
        """Yield pairs until a source ends or `close` is called.

        `prefetch_hooks` are the thermal hook and the visible hook. Each recorded source's prefetch
        thread calls its hook with every capture before pairing. Live sources ignore the hooks.
        """
        pairs = (
            self.live_synchronizer.run(self.closed_event)
            if self.live_synchronizer
            else self._read_recorded_pairs(*prefetch_hooks)
        )
        self._open_generators.append(pairs)
        try:
            while pair := self._read_next_pair(pairs):
                yield pair
        finally:
            with self._read_lock:
                self._open_generators.remove(pairs)
                pairs.close()

    def _read_next_pair(self, pairs: Iterator[FramePair]) -> FramePair | None:
        with self._read_lock:
            pair = None if self.closed_event.is_set() else next(pairs, None)
            return None if self.closed_event.is_set() else pair

    def close(self) -> None:
        """Release the sources permanently, from any thread, even if no more pairs are read."""
        self.closed_event.set()
        if self._read_lock.acquire(timeout=CLOSE_TIMEOUT_SECONDS):
            try:
                for pairs in self._open_generators:
                    # A generator is still executing if a signal handler interrupted it.
                    with suppress(ValueError):
                        pairs.close()
            finally:
                self._read_lock.release()

    def _read_recorded_pairs(
        self, thermal_hook: PrefetchHook = None, visible_hook: PrefetchHook = None
    ) -> Generator[FramePair, None, None]:
        rig = self.rig
        frame_rates = self.thermal.fps, self.visible.fps
        thermal_captures = _read_captures(self.thermal, rig.thermal, thermal_hook)
        visible_captures = _read_captures(self.visible, rig.visible, visible_hook)
        with (
            closing(prefetch_items(thermal_captures)) as thermal,
            closing(prefetch_items(visible_captures)) as visible,
        ):
            yield from pair_recordings(thermal, visible, frame_rates, rig.max_skew_ms, self._follow)

    def get_status(self) -> list[dict[str, Any]]:
        """Return the status of the thermal camera, then of the visible camera."""
        if self.live_synchronizer:
            statuses = self.live_synchronizer.get_status()
        else:
            statuses = [
                {"state": State.OK.value, "reason": None, "dropped": 0, "reconnects": 0}
            ] * 2
        names = (
            self.rig.thermal.name or self.thermal.name,
            self.rig.visible.name or self.visible.name,
        )
        return [{"name": name} | status for name, status in zip(names, statuses, strict=True)]


def _open_sources(
    cam0: str | int | Path, cam1: str | int | Path, rig: Rig
) -> tuple[Source, Source]:
    """Open and return the thermal source and the visible source."""
    if cam0 == "rgb" or cam1 == "ir":  # These names identify a camera in either position.
        cam0, cam1 = cam1, cam0
    if cam0 == "rgb" or cam1 == "ir":
        raise InputError(
            f"cam0 and cam1 have the same name, {cam0!r}. Pass `ir` for one camera and `rgb` for "
            "the other."
        )
    thermal = open_source(cam0, True, rig)
    visible = open_source(cam1, False, rig)
    share_split_device(thermal, visible)
    if thermal.is_live != visible.is_live:
        live, recorded = (thermal, visible) if thermal.is_live else (visible, thermal)
        raise InputError(
            f"{live.name} is live and {recorded.name} is recorded, so their frames cannot be "
            "synchronized. Pass two cameras, or two recordings."
        )
    if (
        isinstance(thermal, VideoSource)
        and isinstance(visible, VideoSource)
        and thermal.is_same_track(visible)
    ):
        raise InputError(
            f"cam0 and cam1 are the same track of {thermal.name}. Append #left and #right, or #top "
            "and #bottom, to select halves of its frames, or #1 and #2 to select tracks."
        )
    if isinstance(thermal, ImageDirectorySource) and isinstance(visible, ImageDirectorySource):
        match_image_directories(thermal, visible)
    thermal.fps = rig.thermal.fps or thermal.fps
    visible.fps = rig.visible.fps or visible.fps
    for source, config, peer in (thermal, rig.thermal, visible), (visible, rig.visible, thermal):
        if not (source.has_timestamps or config.fps):
            source.fps = peer.fps
    return thermal, visible


def _read_captures(
    source: Source, config: CameraConfig, prefetch_hook: PrefetchHook
) -> Iterator[CapturedFrame]:
    """Yield the captures of `source`, corrected by `config.delay_ms`, after `prefetch_hook`."""
    with closing(source.iter_captures()) as captures:
        for capture in captures:
            if config.delay_ms:
                capture = replace(capture, time=capture.time - config.delay_ms / 1000)
            if prefetch_hook:
                prefetch_hook(capture)
            yield capture
