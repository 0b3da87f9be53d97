"""The implementation of `duskfuse record`.

A recording is a directory with a rig file and one Matroska file per camera, which holds the raw
frames as lossless FFV1 with their timestamps.
"""

import logging
from contextlib import closing, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import tomlkit
from av.video.reformatter import VideoReformatter
from tqdm import tqdm

from duskfuse.runtime.cameras.preprocessing import Preprocessor
from duskfuse.runtime.cameras.reader import PairReader
from duskfuse.runtime.cameras.rig import PARALLAX_ONLY_KEY, RIG_FILENAME, Rig
from duskfuse.runtime.cameras.sources.video import RECORDING_FORMAT_VERSION, RECORDING_TAG
from duskfuse.runtime.core.dates import format_creation_time
from duskfuse.runtime.core.errors import DuskfuseError, InputError, summarize_error
from duskfuse.runtime.core.files import check_output_path, write_atomic
from duskfuse.runtime.core.frames import CapturedFrame, FramePair
from duskfuse.runtime.core.image_ops import get_size_wh
from duskfuse.runtime.core.locks import lock_output
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.sinks.base import Sink
from duskfuse.runtime.sinks.sink_worker import SinkWorker

log = logging.getLogger(__name__)

TRACK_NAMES = "ir", "rgb"
# Keeps live timestamps non-negative, whichever camera starts first or has a delay.
TIMESTAMP_OFFSET_SECONDS = 2
# Maps an array's (ndim, dtype) to its own pixel format and the one that FFV1 stores.
PIXEL_FORMATS_BY_LAYOUT = {
    (2, "uint8"): ("gray", "gray"),
    (2, "uint16"): ("gray16le", "gray16le"),
    (3, "uint8"): ("bgr24", "bgr0"),
}


class RecordingTrackSink(Sink[CapturedFrame]):
    """Writes one camera's raw frames to a Matroska file.

    Args:
        path: The output file.
        time_origin: The capture time, in seconds, that is stored as timestamp 0.
        fps: The nominal frame rate. Each frame keeps its own timestamp.
        creation_time: The value of the file's `creation_time` tag.
    """

    def __init__(self, path: Path, time_origin: float, fps: float, creation_time: str) -> None:
        self.name = str(path)
        self._time_origin = time_origin
        self._fps = fps
        muxer_options = {"flush_packets": "1", "cluster_time_limit": "200"}
        self._container = av.open(f"file:{path}", "w", "matroska", options=muxer_options)
        self._container.metadata[RECORDING_TAG] = str(RECORDING_FORMAT_VERSION)
        self._container.metadata["creation_time"] = creation_time
        self._reformatter = VideoReformatter()
        self._last_pts = -1

    def write(self, capture: CapturedFrame) -> None:
        """Encode `capture`. The first frame sets the track's size and pixel format.

        Raises:
            InputError: The dtype is unsupported, or the size or pixel format has changed.
            DuskfuseError: The file cannot be written.
        """
        image = capture.lazy_image.get_pixels()
        layout = image.ndim, image.dtype.name
        if layout not in PIXEL_FORMATS_BY_LAYOUT:
            raise InputError(
                f"Cannot record {image.dtype} frames of shape {image.shape}; expected uint8, or "
                "single-channel uint16. Stream the source files directly."
            )
        input_format, stored_format = PIXEL_FORMATS_BY_LAYOUT[layout]
        width, height = get_size_wh(image)
        if not self._container.streams:
            self._add_stream(width, height, stored_format)
        stream = self._container.streams.video[0]
        codec = stream.codec_context
        if (codec.width, codec.height, codec.pix_fmt) != (width, height, stored_format):
            raise InputError(
                f"The camera changed from {codec.width}x{codec.height} {codec.pix_fmt} to "
                f"{width}x{height} {stored_format}, so {self.name} ends here. Record again."
            )
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=input_format)
        frame = self._reformatter.reformat(frame, format=stored_format, threads=1)
        self._last_pts = max(self._last_pts + 1, round((capture.time - self._time_origin) * 1000))
        frame.pts = self._last_pts
        frame.time_base = Fraction(1, 1000)
        try:
            self._container.mux(stream.encode(frame))
        except av.FFmpegError as error:
            raise DuskfuseError(
                f"Cannot write {self.name}: {summarize_error(error)}. Free some disk space."
            ) from None

    def _add_stream(self, width: int, height: int, pixel_format: str) -> None:
        frame_rate = Fraction(self._fps).limit_denominator(1001)
        stream = self._container.add_stream("ffv1", frame_rate, {"level": "3", "g": "1"})
        codec = stream.codec_context
        codec.width = width
        codec.height = height
        codec.pix_fmt = pixel_format
        codec.time_base = Fraction(1, 1000)

    def close(self) -> None:
        with suppress(av.FFmpegError):  # Every frame has already been flushed.
            self._container.close()


class Recorder:
    """Writes the cameras of `reader`, and a rig file that replays them, to `output_directory`.

    `is_registered` is stored as the rig's `registered` key. `tracks` maps a camera index (0 for
    thermal, 1 for visible) to its writer, once that camera has delivered a frame.
    """

    def __init__(self, reader: PairReader, output_directory: Path, is_registered: bool) -> None:
        self.tracks: dict[int, SinkWorker[CapturedFrame]] = {}
        self._reader = reader
        self._output_directory = output_directory
        self._is_registered = is_registered
        self._last_captures: dict[int, CapturedFrame] = {}
        self._time_origin = 0.0

    def add_pair(self, pair: FramePair) -> None:
        """Open a track for each new camera in `pair`, and queue the new frames of recorded input.

        Live cameras write to their tracks directly, because pairing skips some of their frames.
        """
        for camera_index, capture in enumerate((pair.thermal, pair.visible)):
            if not capture:
                continue
            if camera_index not in self.tracks:
                self._open_track(camera_index, capture)
            is_new_capture = capture is not self._last_captures.get(camera_index)
            if is_new_capture and not self._reader.live_synchronizer:
                self.tracks[camera_index].put(capture)
                self._last_captures[camera_index] = capture

    def _open_track(self, camera_index: int, first_capture: CapturedFrame) -> None:
        reader = self._reader
        synchronizer = reader.live_synchronizer
        directory = self._output_directory
        source = (reader.thermal, reader.visible)[camera_index]
        camera_config = (reader.rig.thermal, reader.rig.visible)[camera_index]
        # This raises an error now for frames that a replay could not preprocess.
        Preprocessor(camera_config, source.name).preprocess_thumbnail(first_capture)
        if not self.tracks:
            self._time_origin = first_capture.time - TIMESTAMP_OFFSET_SECONDS if synchronizer else 0
            directory.mkdir(exist_ok=True)
            # If one camera never delivers a frame, an old track must not be replayed for it.
            for track_name in TRACK_NAMES:
                (directory / f"{track_name}.mkv").unlink(missing_ok=True)
        if first_capture.lazy_image.radiometric_calibration:
            log.warning(
                "The recording stores the raw counts of %s without its radiometric calibration.",
                source.name,
            )
        if camera_index == 0 or not self.tracks:
            rig_toml = _format_replay_rig(
                reader.rig, self._is_registered, first_capture.kelvin_per_count
            )
            write_atomic(directory / RIG_FILENAME, rig_toml.encode())

        live_camera = synchronizer.cameras[camera_index] if synchronizer else None
        fps = 1 / live_camera.health.frame_period if live_camera else source.fps
        # Timestamps are stored without the delay correction, because the rig keeps `delay_ms`.
        time_origin = self._time_origin - camera_config.delay_ms / 1000
        track_path = directory / f"{TRACK_NAMES[camera_index]}.mkv"
        creation_time = format_creation_time(first_capture.stamp_ns)
        sink = RecordingTrackSink(track_path, time_origin, fps, creation_time)
        self.tracks[camera_index] = SinkWorker(sink, queue_size=60, drop_oldest=bool(live_camera))
        if live_camera:
            live_camera.set_capture_listener(self.tracks[camera_index].put)

    def close(self) -> None:
        """Close every track."""
        for track in self.tracks.values():
            track.close()


def record_cameras(
    output_directory: Path,
    max_pair_count: int | None,
    overwrite: bool,
    registered: bool,
    **reader_options: Any,
) -> None:
    """Record `PairReader(**reader_options)` until the input ends or Ctrl-C is pressed.

    Args:
        output_directory: The directory of the recording.
        max_pair_count: Stop after this many frame pairs.
        overwrite: Whether to write into a non-empty `output_directory`.
        registered: Whether the two cameras' images are already aligned.

    Raises:
        InputError: The output is unwritable, or a camera delivers no usable frame.
        DuskfuseError: Writing a track fails.
        KeyboardInterrupt: Ctrl-C was pressed before the end of a finite input.
    """
    reader = PairReader(**reader_options)
    check_output_path(output_directory, overwrite, reader.files)
    max_pair_count = max_pair_count or reader.loop_frame_count
    is_registered = reader.rig.is_registered(bool(reader.live_synchronizer), registered)
    with (
        lock_output(output_directory),
        closing(Recorder(reader, output_directory, is_registered)) as recorder,
        closing(reader.read_pairs()) as pairs,
    ):
        pair_count = max_pair_count or reader.frame_count
        first_pairs = islice(pairs, max_pair_count)
        try:
            for pair in tqdm(first_pairs, total=pair_count, unit="pair", disable=None):
                recorder.add_pair(pair)
                if any(track.error for track in recorder.tracks.values()):
                    break
        except KeyboardInterrupt:
            # Ctrl-C is the normal end of a live recording, but it truncates a finite input.
            if reader.frame_count:
                raise
    for track in recorder.tracks.values():
        if track.error:
            raise track.error
        if track.dropped_count:
            log.warning(
                "%s dropped %d frames. Use a faster disk.", track.sink.name, track.dropped_count
            )
    if len(recorder.tracks) < 2:
        raise InputError(
            f"Only {len(recorder.tracks)} of 2 cameras delivered a frame, so the recording cannot "
            "be replayed. Check both cameras."
        )
    log.info("Recorded to %s. Replay it with --rig %s", output_directory, output_directory)


def _format_replay_rig(rig: Rig, is_registered: bool, kelvin_per_count: float | None) -> str:
    """Return the TOML of `rig` with the recorded tracks as sources, and without credentials."""
    capture_fields = {"source", "pixel_format", "size_wh", "buffer_ms"}
    credential_fields = {"user", "password", "password_env", "certificate"}
    excluded_fields = dict.fromkeys(("thermal", "visible"), capture_fields | credential_fields)
    table = rig.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, exclude=excluded_fields
    )
    for track_name in TRACK_NAMES:
        table[track_name] = {"source": f"{track_name}.mkv"} | table.pop(track_name, {})
    if kelvin_per_count:
        table["ir"]["kelvin_per_count"] = kelvin_per_count
    if parallax_px := table.pop(PARALLAX_ONLY_KEY, None):
        table["alignment"] = {"parallax_px": parallax_px}
    if "parallax_model" in table:
        table["parallax_model"] = Bundle.resolve_model_name(rig.parallax_model, rig.directory)
    return tomlkit.dumps({"format": rig.format} | table | {"registered": is_registered})
