"""`serve` and `duskfuse stream`: starting, supervising, restarting and stopping rig jobs."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.sources.source_spec import has_live_source
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.backoff import ExponentialBackoff
from duskfuse.runtime.core.config import validate_config
from duskfuse.runtime.core.errors import CudaError, DuskfuseError, InputError, summarize_error
from duskfuse.runtime.core.files import write_atomic
from duskfuse.runtime.core.frames import Frame
from duskfuse.runtime.core.urls import redact_credentials
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.pipeline.stream import Stream
from duskfuse.runtime.service import systemd
from duskfuse.runtime.service.callback import FrameCallback
from duskfuse.runtime.service.events.writers import close_writers
from duskfuse.runtime.service.job import RigJob
from duskfuse.runtime.service.sink_factory import SinkFactory, SinkOpener
from duskfuse.runtime.service.site import OutputConfig, read_site
from duskfuse.runtime.service.stats import format_summary
from duskfuse.runtime.sinks.base import Sink

log = logging.getLogger(__name__)

MIN_RESTART_DELAY_SECONDS = 2
MAX_RESTART_DELAY_SECONDS = 60
MEMORY_TRIM_INTERVAL_SECONDS = 10


def serve(
    site: str | Path,
    on_frame: FrameCallback | None = None,
    *,
    frames: int | None = None,
    stats: str | Path | None = None,
    overwrite: bool = False,
    stop: threading.Event | None = None,
) -> None:
    """Run all the rigs of a site file, and block until they end, `stop` is set or Ctrl-C.

    Each rig runs on its own thread. If one fails, the error is logged and the others continue.
    A rig with live cameras is restarted with exponential backoff, unless `frames` is set and
    it has already produced a frame. A rig that reads files is never restarted after its first
    frame.

    Args:
        site: The site file. Relative paths in it are resolved from its directory.
        on_frame: Called as `on_frame(rig_name, frame)` before a frame reaches the sinks, on one
            worker thread per rig. Changes to `frame.fused` appear in every output, and the return
            value is ignored. If the call raises or exceeds its timeout, that is logged and the
            frame is output unmodified, so do not rely on it for privacy masks. The timeout is
            0.5 s, or 5 s for recorded input that is not played in real time.
        frames: Stop each rig after this many frames.
        stats: A JSON file that receives the run's statistics at the end, if any frame was output.
        overwrite: Whether to replace existing outputs. If False, the new output is written next
            to the existing one, with a timestamp in its name.
        stop: An event that any thread may set to end the run.

    Raises:
        InputError: `on_frame` is not callable, or the site file is invalid.
        CudaError: The GPU or its driver failed, which stops every rig at once.
        DuskfuseError: Events were not delivered, or a rig failed permanently. That rig's own
            exception, which may also be an `OSError`, is raised after the other rigs have ended.
        KeyboardInterrupt: Ctrl-C was pressed and a rig has a finite input. With only live cameras,
            Ctrl-C is a normal stop.

    Example:
        >>> def draw_name(rig_name, frame):
        ...     cv2.putText(frame.fused, rig_name, (10, 30), cv2.FONT_HERSHEY_SIMPLEX, 1, 255)
        >>> serve("site.toml", on_frame=draw_name)
    """
    if on_frame is not None and not callable(on_frame):
        raise InputError(
            f"on_frame has type {type(on_frame).__name__}; expected a callable that takes "
            "(rig_name, frame)."
        )
    site_path = Path(site)
    site_config = read_site(site_path)
    with closing(FusionService(overwrite, on_frame, stop, auto_restart=True)) as service:
        for rig in site_config.rigs.values():
            with _prefix_errors(rig.name):
                service.add_rig(rig, rig.output, site_path.resolve().parent)
        service.run(frames, Path(stats) if stats else None, site_config.monitor)


class CameraOptions(NamedTuple):
    """The command-line options that select the cameras. `Stream` documents each of them."""

    cam0: str
    cam1: str
    rig: str | None
    registered: bool


def run_rig(
    cameras: CameraOptions,
    output_options: dict[str, Any],
    *,
    max_frames: int | None,
    report_path: Path | None,
    monitor_address: str | None,
    overwrite: bool,
) -> None:
    """Run one rig for `duskfuse stream`, without restarts.

    `output_options` holds the keys of `OutputConfig`, and `overwrite` permits replacing existing
    outputs. `FusionService.run` documents the other keywords and the exceptions.
    """
    output = validate_config(OutputConfig, output_options, "The command line")
    with closing(FusionService(overwrite)) as service:
        service.add_rig(
            Rig.open(cameras.rig),
            output,
            Path(),
            cam0=cameras.cam0,
            cam1=cameras.cam1,
            registered=cameras.registered,
        )
        service.run(max_frames, report_path, monitor_address)


@contextmanager
def _prefix_errors(rig_name: str) -> Iterator[None]:
    """Prefix `rig_name` to a `DuskfuseError`, except a `CudaError`, which affects every rig."""
    try:
        yield
    except DuskfuseError as error:
        if not isinstance(error, CudaError):
            error.args = (f"The rig {rig_name}: {error}",)
        raise


class FusionService:
    """Runs each added rig on its own thread, and supervises them from the calling thread.

    Args:
        overwrite: Whether to replace existing outputs.
        on_frame: The callback of every rig. See `serve`.
        stop: An event that ends `run` when it is set.
        auto_restart: Whether to retry a failed rig or sink while the others continue.
    """

    def __init__(
        self,
        overwrite: bool = False,
        on_frame: FrameCallback | None = None,
        stop: threading.Event | None = None,
        auto_restart: bool = False,
    ) -> None:
        self._jobs: dict[RigJob, list[SinkOpener]] = {}
        # These jobs are restarted indefinitely, and keep the service running while they are down.
        self._persistent_jobs: set[RigJob] = set()
        self._bundle_cache: dict[str, Bundle] = {}
        self._sink_factory = SinkFactory(self._jobs, overwrite, auto_restart)
        self._on_frame = on_frame
        self._auto_restart = auto_restart
        self._stop_request = stop or threading.Event()
        self._shutdown_event = threading.Event()

    def add_rig(
        self, rig: Rig, output: OutputConfig, base_directory: Path, **source_options: Any
    ) -> None:
        """Add a job for `rig`, or raise `InputError` if `output` is invalid.

        Paths in `output` are relative to `base_directory`. `source_options` are passed to `Stream`.
        """
        open_stream = partial(self._create_stream, output, base_directory, source_options)
        job = RigJob(rig, open_stream, self._on_frame)
        self._jobs[job] = self._sink_factory.make_sink_openers(job, output, base_directory)
        if self._auto_restart and has_live_source(rig):
            self._persistent_jobs.add(job)

    def _create_stream(
        self, output: OutputConfig, base_directory: Path, source_options: dict[str, Any], rig: Rig
    ) -> Stream:
        model_name = Bundle.resolve_model_name(output.model, base_directory)
        if model_name not in self._bundle_cache:
            self._bundle_cache[model_name] = Bundle.open(model_name)
        stream_options = output.to_stream_kwargs(base_directory)
        stream_options["model"] = self._bundle_cache[model_name]
        stream = Stream(rig=rig, **source_options, **stream_options)
        if stream.reader.live_synchronizer:
            stream.reader.live_synchronizer.should_retry_setup_errors = self._auto_restart
        return stream

    def _open_job(self, job: RigJob) -> Stream:
        # The event writer opens first, so that it can report a failure to open the stream.
        self._sink_factory.open_event_writer(job)
        return job.open()

    def _open_sinks(self, job: RigJob) -> list[Sink[Frame]]:
        is_live = self._open_job(job).is_live
        return [open_sink(is_live) for open_sink in self._jobs[job]]

    def close(self) -> None:
        """Close the event writers, stop the web servers and release the output locks."""
        with closing(self._sink_factory):
            # `run` skips this after a failed start or a second Ctrl-C.
            self._close_event_writers()

    def _close_event_writers(self) -> int:
        """Flush the events of all jobs, and return the count of undelivered events."""
        writers = [writer for job in self._jobs for writer in job.event_writers]
        try:
            for job in self._jobs:
                job.flush_events()
        finally:
            undelivered_count = close_writers(writers)
        return undelivered_count

    def run(
        self, max_frames: int | None, report_path: Path | None, monitor_address: str | None
    ) -> None:
        """Run all jobs until they end, the `stop` event is set or Ctrl-C is pressed.

        Args:
            max_frames: Stop each job after this many frames.
            report_path: A JSON file that receives the final status of each job.
            monitor_address: The `[HOST:]PORT` at which to serve /healthz and /metrics.

        Raises:
            DuskfuseError: Events were not delivered, or a job failed permanently. In that case
                the job's own exception is raised, whatever its type.
            KeyboardInterrupt: Ctrl-C was pressed and a job has a finite input.
        """
        if max_frames:
            self._persistent_jobs.clear()
        sinks_by_job = self._open_all_jobs()
        if report_path:
            report_path = self._sink_factory.reserve_report_path(report_path)
        if monitor_address:
            self._sink_factory.get_or_create_server(monitor_address)
        for server in self._sink_factory.servers.values():
            server.start()
        # Events replace `Thread.join`, in which Ctrl-C can mark a running thread as stopped.
        done_events: dict[RigJob, threading.Event] = {}
        is_interrupted = False
        try:
            for job in self._jobs:
                done_event = threading.Event()
                arguments = job, sinks_by_job.get(job), max_frames, done_event
                threading.Thread(
                    target=self._run_job_thread, args=arguments, name="rig", daemon=True
                ).start()
                done_events[job] = done_event
            self._supervise_jobs(done_events)
        except KeyboardInterrupt:
            is_interrupted = True
        self._stop_jobs(done_events)
        self._report_results(report_path)
        # Ctrl-C is the normal end of a live stream, but it truncates a finite input.
        if is_interrupted and any(
            job.stream and job.stream.reader.frame_count for job in self._jobs
        ):
            raise KeyboardInterrupt

    def _open_all_jobs(self) -> dict[RigJob, list[Sink[Frame]]]:
        """Open every stream before any sink, so that no sink can overwrite another rig's input."""
        sinks_by_job: dict[RigJob, list[Sink[Frame]]] = {}
        for job in self._jobs:
            with self._catch_job_errors(job):
                self._open_job(job)
        for job in self._jobs:
            with self._catch_job_errors(job):
                sinks_by_job[job] = self._open_sinks(job) if job.stream else []
        if not self._persistent_jobs and all(job.failure for job in self._jobs):
            self._raise_first_failure()
        return sinks_by_job

    @contextmanager
    def _catch_job_errors(self, job: RigJob) -> Iterator[None]:
        """Suppress an exception, store it in `job.failure`, and report it."""
        try:
            yield
        except Exception as error:
            is_new_error = str(error) != str(job.failure)
            job.failure = error
            job.stream = None
            if self._can_restart(job) or job.stats.output_frame_count:
                job.alarm_monitor.report_rig_failure(redact_credentials(summarize_error(error)))
            self._bundle_cache.clear()  # The model may be repaired on disk before the retry.
            # A CUDA failure affects every rig, and a failure during shutdown cannot be retried.
            if isinstance(error, CudaError) or self._shutdown_event.is_set():
                self._persistent_jobs.discard(job)
                self._shutdown_event.set()
            elif is_new_error and (job in self._persistent_jobs or len(self._jobs) > 1):
                cause = redact_credentials(summarize_error(error))
                retry_suffix = " Retrying." if self._can_restart(job) else ""
                log.error("The rig %s stopped: %s.%s", job.name, cause, retry_suffix)

    def _can_restart(self, job: RigJob) -> bool:
        if job in self._persistent_jobs:
            return True
        # Restarting recorded input after its first frame would write frames twice.
        return self._auto_restart and not job.stats.output_frame_count

    def _run_job_thread(
        self,
        job: RigJob,
        sinks: list[Sink[Frame]] | None,
        max_frames: int | None,
        done_event: threading.Event,
    ) -> None:
        try:
            self._run_job_with_restarts(job, sinks, max_frames)
        finally:
            done_event.set()

    def _run_job_with_restarts(
        self, job: RigJob, sinks: list[Sink[Frame]] | None, max_frames: int | None
    ) -> None:
        """Run `job` to its end. `sinks` is empty or None if the previous attempt failed."""
        backoff = ExponentialBackoff(MIN_RESTART_DELAY_SECONDS, MAX_RESTART_DELAY_SECONDS)
        while True:
            if not sinks and not self._can_restart(job):
                return
            if not sinks and self._shutdown_event.wait(backoff.get_next_delay(job.failure)):
                return
            start_time = time.monotonic()
            with self._catch_job_errors(job):
                sinks = sinks or self._open_sinks(job)
                if not self._shutdown_event.is_set():
                    job.run(sinks, max_frames, show_progress=len(self._jobs) == 1)
                return
            sinks = None
            if time.monotonic() - start_time > MAX_RESTART_DELAY_SECONDS:
                backoff.reset()

    def _supervise_jobs(self, done_events: dict[RigJob, threading.Event]) -> None:
        """Notify systemd's watchdog and trim the heap until the jobs end or must stop."""
        systemd.notify("READY=1")
        last_trim_time = time.monotonic()
        while not (self._shutdown_event.is_set() or self._stop_request.is_set()):
            pending_events = [
                done_event
                for job, done_event in done_events.items()
                if not done_event.is_set() and (job.stream or job in self._persistent_jobs)
            ]
            if not pending_events:
                return
            # Neither a disconnected camera nor one failed rig of several justifies a restart.
            if any(job.is_alive for job in self._jobs):
                systemd.notify("WATCHDOG=1")
            now = time.monotonic()
            if now - last_trim_time > MEMORY_TRIM_INTERVAL_SECONDS:
                platform_info.trim_heap()
                last_trim_time = now
            pending_events[0].wait(0.5)

    def _stop_jobs(self, done_events: dict[RigJob, threading.Event]) -> None:
        """Signal all jobs to stop, and wait for those that are not building an engine."""
        self._shutdown_event.set()
        systemd.notify("STOPPING=1")
        # The jobs stop concurrently, because each thread releases its own cameras.
        for job in self._jobs:
            if stream := job.stream:
                stream.reader.closed_event.set()
        for job, done_event in done_events.items():
            while not done_event.is_set() and not job.is_building_engine:
                done_event.wait(0.1)

    def _report_results(self, report_path: Path | None) -> None:
        """Flush the events and write the report, then raise any failure or log the summaries."""
        undelivered_count = self._close_event_writers()
        statuses = [job.get_status() for job in self._jobs]
        try:
            if report_path and any(status["frames_out"] for status in statuses):
                report = statuses[0] if len(statuses) == 1 else {"rigs": statuses}
                write_atomic(report_path, json.dumps(report, indent=2).encode() + b"\n")
        finally:
            self._raise_first_failure()
        for status in statuses:
            log.info("%s", format_summary(status))
        if undelivered_count:
            raise DuskfuseError(
                f"{undelivered_count} event(s) were never delivered. See the log for the cause."
            )

    def _raise_first_failure(self) -> None:
        for job in self._jobs:
            if job.failure and job not in self._persistent_jobs:
                with _prefix_errors(job.name) if self._auto_restart else nullcontext():
                    raise job.failure
