"""Creates sinks from `--out` and `--events` values, and protects inputs and other outputs."""

import logging
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from duskfuse.runtime.core import urls
from duskfuse.runtime.core.dates import add_timestamp_suffix
from duskfuse.runtime.core.endpoint import Endpoint
from duskfuse.runtime.core.errors import InputError, UnavailableError, require_extra
from duskfuse.runtime.core.files import check_output_path
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.locks import lock_output
from duskfuse.runtime.service.events.snapshots import SnapshotDirectorySink, SnapshotStore
from duskfuse.runtime.service.events.writers import EventWriter, JsonLinesEventWriter
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.service.site import OutputConfig
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.image_directory import ImageDirectorySink
from duskfuse.runtime.sinks.retrying import RetryingSink
from duskfuse.runtime.sinks.rtsp import RtspSink
from duskfuse.runtime.sinks.segments import SegmentSink, SegmentStore
from duskfuse.runtime.sinks.video import VideoSink, get_muxer_name

if TYPE_CHECKING:
    from duskfuse.runtime.service.web.server import WebServer

log = logging.getLogger(__name__)

# Applies if `keep_gb` is set and `segment_seconds` is not.
DEFAULT_SEGMENT_SECONDS = 60
DEFAULT_SNAPSHOTS_GB = 1

SinkType = Literal[
    "null", "window", "web", "rtsp", "directory", "bag", "video", "mqtt", "jsonl", "snapshots"
]
# The argument is whether the stream is live.
SinkOpener = Callable[[bool], Sink[Frame]]


@dataclass(frozen=True)
class SinkSpec:
    """One destination of frames or events.

    Attributes:
        destination: The value of `--out` or `--events`. It may contain a password.
        base_directory: The directory from which relative paths are resolved.
        output: The rig's output options.
    """

    sink_type: SinkType
    destination: str
    base_directory: Path
    output: OutputConfig

    @property
    def path(self) -> Path:
        """The destination as a file system path."""
        return self.base_directory / Path(self.destination).expanduser()

    @property
    def is_segmented(self) -> bool:
        """Whether this is a video that is split into segment files."""
        has_segment_option = bool(self.output.segment_seconds or self.output.keep_gb)
        return self.sink_type == "video" and has_segment_option

    @property
    def certificate_path(self) -> Path | None:
        """The path of `out_certificate`, if that is set."""
        certificate = self.output.out_certificate
        return certificate and self.base_directory / certificate.expanduser()

    @property
    def bitrate_bps(self) -> int | None:
        """The value of `bitrate_kbps` in bits per second, if that is set."""
        return self.output.bitrate_kbps and 1000 * self.output.bitrate_kbps


class SinkFactory:
    """Creates the sinks, event writers and web servers of one process.

    Args:
        jobs: All jobs of the process, including those that the caller adds later. No output may
            replace their input files.
        overwrite: Whether to replace outputs that existed before this run.
        auto_restart: Whether the sinks of live streams reopen after any error, and whether an
            existing output leads to a new, timestamped path instead of an error.
    """

    def __init__(self, jobs: Collection[RigJob], overwrite: bool, auto_restart: bool) -> None:
        self.servers: dict[str, WebServer] = {}
        self._jobs = jobs
        self._overwrite = overwrite
        self._auto_restart = auto_restart
        self._reserved_destinations: set[Path | str] = set()
        # Maps each locked output path to the path that was last opened for it.
        self._current_paths: dict[Path, Path] = {}
        self._event_specs: dict[RigJob, list[SinkSpec]] = {}
        self._snapshot_specs: dict[RigJob, SinkSpec] = {}
        self._locks = ExitStack()

    def make_sink_openers(
        self, job: RigJob, output: OutputConfig, base_directory: Path
    ) -> list[SinkOpener]:
        """Return an opener for each entry of `output.out`, relative to `base_directory`.

        This also registers `output.events` and `output.snapshots` for `open_event_writer(job)`.

        Raises:
            InputError: `output` has an error that no retry could fix, such as a duplicate
                destination or an option that applies to none of the sinks.
        """
        specs = []
        for destination in output.out:
            sink_type = _infer_sink_type(destination, base_directory)
            specs.append(SinkSpec(sink_type, destination, base_directory, output))
        sink_types = {spec.sink_type for spec in specs}
        self._event_specs[job] = [
            SinkSpec(_infer_event_sink_type(destination), destination, base_directory, output)
            for destination in dict.fromkeys(output.events)
        ]
        sink_types |= {spec.sink_type for spec in self._event_specs[job]}
        if output.snapshots:
            sink_types.add("snapshots")
            spec = SinkSpec("snapshots", str(output.snapshots), base_directory, output)
            self._snapshot_specs[job] = spec
        elif "web" in sink_types:
            job.alarm_monitor.dispatcher.snapshots = SnapshotStore()
        _reject_unused_options(output, sink_types)
        return [self._make_sink_opener(spec, job) for spec in specs]

    def open_event_writer(self, job: RigJob) -> None:
        """Attach the event writers and the snapshot directory of `job`, unless that is done.

        The first events file supplies the history of earlier runs.
        """
        if not job.event_writers:
            specs = self._event_specs[job]
            job.event_writers += [self._create_event_writer(spec, job.name) for spec in specs]
            paths = [spec.path for spec in specs if spec.sink_type == "jsonl"]
            if history_path := next((path for path in paths if _contains_data(path)), None):
                job.alarm_monitor.restore_history(history_path)
        dispatcher = job.alarm_monitor.dispatcher
        if not dispatcher.snapshots and (spec := self._snapshot_specs.get(job)):
            # Only the files that the sink itself has named are ever deleted.
            check_output_path(spec.path / "snapshot.jpg", True, self._get_input_files())
            max_total_bytes = round(1e9 * (spec.output.snapshots_gb or DEFAULT_SNAPSHOTS_GB))
            dispatcher.snapshots = SnapshotStore(SnapshotDirectorySink(spec.path, max_total_bytes))

    def _create_event_writer(self, spec: SinkSpec, rig_name: str) -> EventWriter:
        if spec.sink_type == "jsonl":
            # The file may exist, because the writer only appends.
            check_output_path(spec.path, True, self._get_input_files())
            return JsonLinesEventWriter(spec.path)
        # This module is slow to import.
        from duskfuse.runtime.service.events.mqtt.writer import MqttEventWriter

        password = urls.get_password_from_env(spec.output.events_password_env)
        return MqttEventWriter(spec.destination, rig_name, password, spec.certificate_path)

    def _make_sink_opener(self, spec: SinkSpec, job: RigJob) -> SinkOpener:
        match spec.sink_type:
            case "null":
                return lambda _: Sink()
            case "window":
                return lambda _: _open_window_sink()
            case "web":
                address = spec.destination.partition(":")[2].strip("/")
                web_sink = self.get_or_create_server(address).get_or_create_sink(job)
                return lambda _: web_sink
            case "rtsp":
                url = urls.parse_url(spec.destination)
                redacted_url = urls.redact_url(spec.destination)
                self._reserve_destination(url.host + url.path_and_query, redacted_url)
                open_sink = partial(_open_rtsp_sink, spec)
                return lambda _: RetryingSink(redacted_url, open_sink, True, self._auto_restart)
            case _:
                self._reserve_destination(spec.path.resolve(), spec.path)
                return partial(self._open_file_sink_with_retries, spec)

    def _reserve_destination(self, destination: Path | str, display_name: object) -> None:
        if destination in self._reserved_destinations:
            raise InputError(
                f"Two outputs write to {display_name}. Use a different destination for each."
            )
        self._reserved_destinations.add(destination)

    def _open_file_sink_with_retries(self, spec: SinkSpec, is_live: bool) -> Sink[Frame]:
        """Open a file sink. Only a live stream with segments or `auto_restart` gets retries."""
        if not (is_live and (spec.is_segmented or self._auto_restart)):
            return self._open_file_sink(spec, is_live)
        name = f"{spec.path}/" if spec.sink_type == "directory" else str(spec.path)
        open_sink = partial(self._open_file_sink, spec, is_live)
        sink = RetryingSink(name, open_sink, False, self._auto_restart)
        sink.is_recording = spec.sink_type == "video"
        return sink

    def _open_file_sink(self, spec: SinkSpec, is_live: bool) -> Sink[Frame]:
        path = self._acquire_output_path(spec.path, spec.is_segmented)
        if spec.sink_type == "directory":
            return ImageDirectorySink(path)
        if spec.sink_type == "bag":
            with require_extra("ros", "Writing a bag"):
                from duskfuse.runtime.sinks.bag import BagSink
            return BagSink(path)
        is_unbounded = is_live and not spec.is_segmented
        video_sink = VideoSink(path, spec.bitrate_bps, is_unbounded=is_unbounded)
        if not spec.is_segmented:
            return video_sink
        keep_gb = spec.output.keep_gb
        max_total_bytes = max(1, round(keep_gb * 1e9)) if keep_gb else None
        segment_seconds = spec.output.segment_seconds or DEFAULT_SEGMENT_SECONDS
        store = SegmentStore(path, self._get_input_files)
        return SegmentSink(video_sink, store, segment_seconds, max_total_bytes)

    def reserve_report_path(self, path: Path) -> Path:
        """Lock `path` for the statistics report, and return it or its timestamped replacement.

        Raises:
            InputError: `path` is another output, is an input, or may not be written.
        """
        self._reserve_destination(path.resolve(), path)
        return self._acquire_output_path(path, is_segment_pattern=False)

    def _acquire_output_path(self, path: Path, is_segment_pattern: bool) -> Path:
        """Lock `path`, and return the path to write.

        That is a timestamped sibling if `path` has data from an earlier run or attempt that must
        be preserved. A segment pattern only names other files, so it is returned unchanged.
        """
        check_output_path(path, True, self._get_input_files())
        is_first_open = path not in self._current_paths
        if is_first_open:
            self._locks.enter_context(lock_output(path))
        selected_path = self._current_paths.setdefault(path, path)
        if is_segment_pattern or (self._overwrite and is_first_open):
            return path
        if not self._auto_restart:
            check_output_path(path, False)
        suffix_time = datetime.now(timezone.utc)
        while _contains_data(selected_path):
            selected_path = add_timestamp_suffix(path, suffix_time)
            suffix_time += timedelta(seconds=1)
        if selected_path != self._current_paths[path]:
            log.info("%s continues in %s", path, selected_path.name)
        self._current_paths[path] = selected_path
        return selected_path

    def _get_input_files(self) -> list[Path]:
        return [path for job in self._jobs for path in job.input_files]

    def get_or_create_server(self, address: str) -> "WebServer":
        """Return the web server for `address`, which is `[HOST:]PORT` or empty for the default."""
        # This module is slow to import, and many runs do not need it.
        from duskfuse.runtime.service.web.server import WebServer

        if address not in self.servers:
            self.servers[address] = WebServer(address, self._jobs)
        return self.servers[address]

    def close(self) -> None:
        """Stop the web servers and release the output locks."""
        with self._locks:
            for server in self.servers.values():
                server.close()


def _contains_data(path: Path) -> bool:
    entries = path.iterdir() if path.is_dir() else [path]
    return any(entry.exists() and entry.stat().st_size for entry in entries)


def _infer_sink_type(destination: str, base_directory: Path) -> SinkType:
    if destination == "null":
        return "null"
    if destination == "window":
        return "window"
    if destination.partition(":")[0] == "web":
        return "web"
    if destination.lower().startswith(("rtsp://", "rtsps://")):
        return "rtsp"
    if "://" in destination:
        raise InputError(
            f"Cannot publish to {urls.redact_url(destination)}: unsupported scheme. "
            "Use rtsp:// or rtsps://."
        )
    if urls.redact_credentials(destination) != destination:
        raise InputError(
            "A value of --out (out) contains credentials but is not a URL. Start it with rtsp://."
        )
    path = base_directory / Path(destination).expanduser()
    if destination.endswith(("/", os.sep)) or path.is_dir():
        return "directory"
    if path.suffix.lower() == ".mcap":
        return "bag"
    get_muxer_name(path)  # This raises `InputError` for an unsupported extension.
    return "video"


def _infer_event_sink_type(destination: str) -> SinkType:
    if destination.lower().startswith(("mqtt://", "mqtts://")):
        urls.parse_url(destination)  # This raises `InputError` for a malformed URL.
        return "mqtt"
    has_json_extension = destination.lower().endswith((".jsonl", ".ndjson", ".json"))
    if urls.can_contain_credentials(destination) or not has_json_extension:
        # The message omits the value, which may be a mistyped URL with a password.
        raise InputError("--events (events) must be a .jsonl file, mqtt://HOST or mqtts://HOST.")
    return "jsonl"


def _reject_unused_options(output: OutputConfig, sink_types: set[SinkType]) -> None:
    """Raise `InputError` for an option that would have no effect, since users rely on it."""
    if output.keep_gb and sink_types & {"directory", "bag"}:
        raise InputError(
            "--keep-gb (keep_gb) limits only video files, so a directory or bag output would fill "
            "the disk. Write a video such as road.mp4, or remove the option."
        )
    requirements: list[tuple[object, str, set[SinkType]]] = [
        (output.keep_gb, "--keep-gb (keep_gb)", {"video"}),
        (output.segment_seconds, "--segment (segment_seconds)", {"video"}),
        (output.bitrate_kbps, "--bitrate (bitrate_kbps)", {"video", "rtsp"}),
        (output.out_password_env, "--out-password-env (out_password_env)", {"rtsp"}),
        (output.out_certificate, "--out-certificate (out_certificate)", {"rtsp", "mqtt"}),
        (output.events_password_env, "--events-password-env (events_password_env)", {"mqtt"}),
        (output.snapshots_gb, "--snapshots-gb (snapshots_gb)", {"snapshots"}),
    ]
    for value, option_name, supported_types in requirements:
        if value and not sink_types & supported_types:
            type_names = " or ".join(sorted(supported_types))
            raise InputError(
                f"{option_name} applies only to {type_names} outputs. "
                "Add such an output, or remove the option."
            )


def _open_rtsp_sink(spec: SinkSpec) -> Sink[Frame]:
    password = urls.get_password_from_env(spec.output.out_password_env)
    endpoint = Endpoint(spec.destination, None, password, spec.certificate_path)
    return RtspSink(endpoint, spec.bitrate_bps)


def _open_window_sink() -> Sink[Frame]:
    try:
        from duskfuse.runtime.sinks.window import WindowSink
    except ImportError:
        raise UnavailableError("--out window requires Tk. Run: apt install python3-tk") from None
    return WindowSink()
