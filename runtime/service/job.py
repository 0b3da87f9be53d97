"""`RigJob`: the frame loop that sends one rig's stream to its sinks."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.sources.source_spec import iter_source_paths
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.frames import Frame, State
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.core.urls import redact_credentials
from duskfuse.runtime.pipeline.stream import Stream
from duskfuse.runtime.service.callback import (
    LIVE_CALLBACK_TIMEOUT_SECONDS,
    RECORDED_CALLBACK_TIMEOUT_SECONDS,
    CallbackWorker,
    FrameCallback,
)
from duskfuse.runtime.service.events.alarms import AlarmMonitor, validate_zone_classes
from duskfuse.runtime.service.events.zones import ZoneContext
from duskfuse.runtime.service.stats import StreamStats
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.fan_out import FanOut

log = logging.getLogger(__name__)

# One frame period is added to each of these two limits.
MAX_FRAME_AGE_SECONDS = 1.5
HEARTBEAT_TIMEOUT_SECONDS = 15

OVERLOAD_LOG_INTERVAL_SECONDS = 60
NOT_STARTED_CAMERA_STATUS = {"name": "", "state": State.LOST.value, "dropped": 0, "reconnects": 0}


class RigJob:
    """One rig's frame loop and status.

    The job outlives its stream, so a rig that failed to start still reports a status.

    Args:
        rig: The rig to run.
        open_stream: Creates the stream from `rig`, at each start and restart.
        on_frame: A callback that receives each frame before the sinks do.

    Attributes:
        rig: The web UI replaces this when it saves an edit.
        input_files: The files that no output may overwrite or delete.
        stream: None until `open` succeeds, and after a failure.
        failure: The exception that stopped the job. The next fused frame clears it.
    """

    def __init__(
        self, rig: Rig, open_stream: Callable[[Rig], Stream], on_frame: FrameCallback | None = None
    ) -> None:
        self.rig = rig
        self.name = rig.name
        self.stats = StreamStats()
        self.alarm_monitor = AlarmMonitor(rig.name, rig.zones)
        self.event_writers = self.alarm_monitor.dispatcher.writers
        self.input_files: Sequence[Path] = list(iter_source_paths(rig))
        self.stream: Stream | None = None
        self.failure: Exception | None = None
        self._open_stream = open_stream
        self._on_frame = on_frame
        self._fan_out: FanOut | None = None
        self._callback: CallbackWorker | None = None
        self._latest_frame: Frame | None = None
        # Zones and masks without a size keep these, by camera, even if the stream restarts.
        self._first_sizes: dict[str, Size] = {}
        self._last_heartbeat_time = time.monotonic()  # Each loop iteration is a heartbeat.
        self._next_log_time = -math.inf

    def open(self) -> Stream:
        """Return the stream, and create it first if there is none.

        Raises:
            InputError: A zone has a class that the stream cannot detect.
        """
        if not self.stream:
            stream = self._open_stream(self.rig.with_default_mask_sizes(self._first_sizes))
            if detection_stage := stream.pipeline.detection_stage:
                detection_stage.default_zone_size = self._first_sizes.get("visible")
            if detection_stage or self.event_writers:
                class_names = detection_stage.detector.class_names if detection_stage else None
                validate_zone_classes(self.alarm_monitor.zones, class_names)
            self.stream = stream
            self.input_files = stream.reader.files
        return self.stream

    def require_stream(self) -> Stream:
        """Return the stream, or raise `InputError` if the rig is not running."""
        if not self.stream:
            raise InputError(f"The rig {self.name} is not running. See the log for the cause.")
        return self.stream

    def run(
        self, sinks: Sequence[Sink[Frame]], max_frames: int | None, show_progress: bool
    ) -> None:
        """Send frames to `sinks` until the stream ends, `max_frames` are sent or all sinks stop.

        The first sink error is raised only after that, so the other sinks continue.
        `show_progress` enables a progress bar if stderr is a terminal.
        """
        stream = self.open()
        pipeline = stream.pipeline
        has_realtime_sink = any(sink.is_realtime for sink in sinks)
        if not (self._on_frame or any(sink.requires_bgr for sink in sinks)):
            pipeline.enable_yuv_output()
        if has_realtime_sink and pipeline.detection_stage and not self.event_writers:
            # Only events need detections for every frame of recorded input.
            pipeline.detection_stage.is_background = True
        if not has_realtime_sink:
            max_frames = max_frames or stream.reader.loop_frame_count
        frame_count = min(filter(None, (max_frames, stream.reader.frame_count)), default=None)
        self._fan_out = FanOut(sinks, stream.is_live, self.stats.record_delivery)
        self.alarm_monitor.dispatcher.recording_index = self._fan_out.recording_index
        zone_context = _make_zone_context(stream)
        self._last_heartbeat_time = time.monotonic()
        with ExitStack() as stack:
            stack.callback(self.alarm_monitor.stop)
            stack.callback(self._fan_out.close)
            frames: Iterator[Frame] = islice(stack.enter_context(closing(iter(stream))), max_frames)
            if has_realtime_sink and not stream.is_live:
                frames = _pace_frames(frames, stream)
            if self._on_frame:
                if stream.is_live or has_realtime_sink:
                    timeout_seconds = LIVE_CALLBACK_TIMEOUT_SECONDS
                else:
                    timeout_seconds = RECORDED_CALLBACK_TIMEOUT_SECONDS
                self._callback = CallbackWorker(self._on_frame, self.name, timeout_seconds)
                frames = map(stack.enter_context(closing(self._callback)), frames)
            disable_progress = not show_progress or None  # With None, tqdm checks for a terminal.
            for frame in tqdm(frames, total=frame_count, unit="frame", disable=disable_progress):
                self._record_frame(frame)
                self._monitor_alarms(frame, stream, zone_context)
                if not self._fan_out.put(frame):
                    break
        self._fan_out.raise_first_error()

    def _monitor_alarms(self, frame: Frame, stream: Stream, context: ZoneContext) -> None:
        if first_size := self._first_sizes.get("visible"):
            context = context._replace(default_size=first_size)
        if detection_stage := stream.pipeline.detection_stage:
            detection_stage.zones = self.alarm_monitor.zones
            context = context._replace(detector_fault=detection_stage.fault)
        get_status = partial(_get_fault_status, stream, frame)
        self.alarm_monitor.process_frame(frame, stream.is_live, context, get_status)

    def _record_frame(self, frame: Frame) -> None:
        now = time.monotonic()
        if self.is_overloaded:
            self.stats.overloaded_seconds += now - self._last_heartbeat_time
            if now > self._next_log_time:
                self._next_log_time = now + OVERLOAD_LOG_INTERVAL_SECONDS
                log.warning(
                    "%s is overloaded and is dropping frames. Lower the cameras' resolution or "
                    "frame rate, or set --size or --fps.",
                    self.name,
                )
        if self.failure and frame.aligned:
            log.info("The rig %s has recovered", self.name)
            self.failure = None
        for camera, camera_frame in ("thermal", frame.thermal), ("visible", frame.visible):
            if camera_frame:
                self._first_sizes.setdefault(camera, camera_frame.size)
        self._latest_frame = frame
        self._last_heartbeat_time = now
        self.stats.record_frame(frame)

    @property
    def is_overloaded(self) -> bool:
        """Whether the pipeline or the sinks are too slow for the live cameras."""
        stream = self.stream
        fan_out = self._fan_out
        return bool(
            stream and stream.is_live and (stream.overloaded or (fan_out and fan_out.is_lagging))
        )

    @property
    def is_building_engine(self) -> bool:
        """Whether an engine build, which may take minutes, is in progress."""
        stream = self.stream
        return bool(stream and stream.pipeline.get_status()["preparing"])

    @property
    def is_alive(self) -> bool:
        """Whether the job is building an engine or producing frames, including no-signal frames."""
        return self.is_building_engine or self._has_heartbeat_within(HEARTBEAT_TIMEOUT_SECONDS)

    def get_current_frame(self) -> Frame | None:
        """Return the latest frame, or None if it is stale or the rig is not running."""
        return self._latest_frame if self._has_heartbeat_within(MAX_FRAME_AGE_SECONDS) else None

    def _has_heartbeat_within(self, seconds: float) -> bool:
        stream = self.stream
        return bool(
            stream and time.monotonic() - self._last_heartbeat_time < seconds + 1 / stream.fps
        )

    def get_status(self) -> dict[str, Any]:
        """Return the current state and cumulative statistics as JSON values, on any thread."""
        # Other threads reassign these attributes, so each is read once.
        stream = self.stream
        frame = self.get_current_frame()
        failure = self.failure
        error_message = redact_credentials(summarize_error(failure)) if failure else None
        return {
            "name": self.name,
            "fusing": bool(frame and frame.aligned),
            "overloaded": self.is_overloaded,
            "error": error_message,
            **(stream.pipeline.get_status() if stream else {}),
            **self.stats.get_summary(),
            "recent": self.stats.get_recent_averages(),
            "cameras": _get_camera_statuses(stream, frame, error_message),
            "sinks": self._get_sink_statuses(),
            **self.alarm_monitor.get_status(has_current_frame=bool(frame)),
            "callback": self._callback and self._callback.get_status(),
        }

    def _get_sink_statuses(self) -> dict[str, Any]:
        statuses = self._fan_out.get_status() if self._fan_out else {}
        if snapshots := self.alarm_monitor.dispatcher.snapshots:
            statuses |= snapshots.get_sink_statuses()
        return statuses | {writer.name: writer.get_status() for writer in self.event_writers}

    def flush_events(self) -> None:
        """Pass every pending event to `event_writers`. Call this before closing them."""
        dispatcher = self.alarm_monitor.dispatcher
        dispatcher.flush_events()
        if dispatcher.snapshots:
            dispatcher.snapshots.close()


def _make_zone_context(stream: Stream) -> ZoneContext:
    rig = stream.pipeline.rig
    detection_stage = stream.pipeline.detection_stage
    class_names = None
    if detection_stage:
        class_names = {name.casefold() for name in detection_stage.detector.class_names}
    sources = stream.reader.thermal, stream.reader.visible
    return ZoneContext(
        class_names=class_names,
        is_registered=stream.pipeline.is_registered,
        are_frames_unrelated=not (
            stream.is_live or any(source.has_timestamps for source in sources)
        ),
        aligned_size=rig.alignment.visible_size_wh if rig.alignment else None,
    )


def _get_fault_status(stream: Stream, frame: Frame) -> dict[str, Any]:
    return stream.pipeline.get_status() | {"cameras": _get_camera_statuses(stream, frame, None)}


def _get_camera_statuses(
    stream: Stream | None, frame: Frame | None, error_message: str | None
) -> dict[str, Any]:
    if not stream:
        return dict.fromkeys(("ir", "rgb"), NOT_STARTED_CAMERA_STATUS | {"reason": error_message})
    thermal_status, visible_status = stream.reader.get_status()
    # A frame's states also cover skew, which neither camera's own status can report.
    frame_states = (frame.ir_state, frame.rgb_state) if frame else (None, None)
    for status, frame_state in zip((thermal_status, visible_status), frame_states, strict=True):
        if status["state"] == State.OK and frame_state not in (None, State.OK):
            status["state"] = str(frame_state)
        elif not (frame or stream.is_live):
            status["state"] = str(State.CONNECTING)
    return {"ir": thermal_status, "rgb": visible_status}


def _pace_frames(frames: Iterator[Frame], stream: Stream) -> Iterator[Frame]:
    """Yield recorded `frames` in real time. `arrival_time` is reset so latency omits the wait."""
    time_offset = None
    for frame in frames:
        time_offset = time_offset or time.monotonic() - frame.time
        stream.reader.closed_event.wait(time_offset + frame.time - time.monotonic())
        yield replace(frame, arrival_time=time.monotonic())
