"""The implementation of `duskfuse align`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from duskfuse.runtime.alignment.estimate.calibration_files import read_calibration
from duskfuse.runtime.alignment.estimate.chessboard import align_from_chessboard
from duskfuse.runtime.alignment.estimate.delay import estimate_delay
from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges, verify_alignment
from duskfuse.runtime.alignment.estimate.edges import ImagePairs, to_working_image
from duskfuse.runtime.alignment.estimate.parallax_estimation import estimate_parallax
from duskfuse.runtime.alignment.estimate.point_pairs import align_from_points, read_point_pairs
from duskfuse.runtime.alignment.estimate.stereo_calibration import (
    align_from_calibration,
    compute_parallax_from_baseline,
)
from duskfuse.runtime.alignment.geometry import get_initial_alignment
from duskfuse.runtime.alignment.parallax import create_parallax_runner
from duskfuse.runtime.alignment.warp import HomographyRegistration, render_edge_overlay
from duskfuse.runtime.cameras.rig import Alignment, Rig, parse_rig_reference
from duskfuse.runtime.cameras.rig_editing import (
    copy_rig_file,
    make_alignment_changes,
    update_rig_file,
)
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.files import check_output_path, find_unused_path
from duskfuse.runtime.core.frames import CameraFrame
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, resize_image
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.pipeline import overlays
from duskfuse.runtime.pipeline.pair_sampler import PairSampler

DEFAULT_SAMPLE_PAIR_COUNT = 12
BOARD_SAMPLE_PAIR_COUNT = 24
# With --points, frames only verify the alignment, so fewer are read.
MAX_VERIFICATION_PAIRS = 30
DEFAULT_FOV_DEGREES = 60.0


@dataclass(frozen=True)
class AlignOptions:
    """The options of `duskfuse align`.

    Attributes:
        cam0: The thermal source.
        cam1: The visible source.
        rig: The rig whose camera settings apply to the sources.
        save_path: The rig file, or `SITE.toml#NAME`, that receives the alignment.
        overlay_path: The edge overlay image. The default is next to `save_path`.
        max_pair_count: The maximum number of frame pairs to read.
        overwrite: Whether to replace an existing file at `overlay_path`.
        board_size: The chessboard's inner corner counts, horizontal and vertical.
        points_path: A CSV file of point correspondences.
        calibration_paths: Stereo or per-camera calibration files.
        distance_m: The scene distance at which the alignment is exact.
        baseline_m: The thermal lens's offset (right, down) from the visible lens.
        fov_degrees: The visible camera's horizontal field of view, for `baseline_m`.
    """

    cam0: str
    cam1: str
    rig: str | None
    save_path: Path | None
    overlay_path: Path | None
    max_pair_count: int
    overwrite: bool
    board_size: Size | None
    points_path: Path | None
    calibration_paths: Sequence[Path]
    distance_m: float | None
    baseline_m: tuple[float, float] | None
    fov_degrees: float | None


@dataclass
class RecordedFrames:
    """Both cameras' frames at the working resolution, without duplicates.

    Attributes:
        full_sizes: The thermal and visible frame sizes before downscaling.
        delay_seconds: The estimated delay of the thermal camera, or None if it is unknown.
    """

    thermal: list[CameraFrame]
    visible: list[CameraFrame]
    full_sizes: tuple[Size, Size]
    fps: float
    delay_seconds: float | None = None

    def sample_pairs(self, max_pair_count: int = DEFAULT_SAMPLE_PAIR_COUNT) -> ImagePairs:
        """Return up to `max_pair_count` (thermal, visible) image pairs.

        The slower camera's frames are sampled evenly, and each is paired with the other camera's
        nearest frame in time.
        """
        thermal_times = [frame.time - (self.delay_seconds or 0) for frame in self.thermal]
        visible_times = [frame.time for frame in self.visible]
        overlap_start = max(thermal_times[0], visible_times[0]) - 0.02
        slower_times = min(thermal_times, visible_times, key=len)
        candidate_times = [time for time in slower_times if time >= overlap_start] or visible_times
        stride = -(-len(candidate_times) // max_pair_count)  # ceiling division
        sample_times = candidate_times[::stride]
        thermal_indices = _find_nearest_indices(sample_times, thermal_times)
        visible_indices = _find_nearest_indices(sample_times, visible_times)
        return [
            (self.thermal[thermal_index].image, self.visible[visible_index].image)
            for thermal_index, visible_index in zip(thermal_indices, visible_indices, strict=True)
        ]


class AlignmentEstimator:
    """Estimates a rig's alignment by the method that `options` selects.

    `frames` may be None only if `options` has calibration files. The text to print accumulates
    in `report_lines`.
    """

    def __init__(self, options: AlignOptions, rig: Rig, frames: RecordedFrames | None) -> None:
        self.report_lines: list[str] = []
        self._options = options
        self._rig = rig
        self._frames = frames
        rig_distance_m = rig.alignment.distance_m if rig.alignment else None
        self._distance_m = options.distance_m or rig_distance_m

    def estimate_alignment(self) -> Alignment:
        """Return the alignment. Edge alignment also sets the frames' `delay_seconds`.

        Raises:
            InputError: The inputs do not determine an alignment, or the frames contradict it.
        """
        options = self._options
        frames = self._frames
        calibrated_baseline = None
        if options.calibration_paths:
            alignment, calibrated_baseline = self._align_from_calibration()
        elif frames:
            alignment = get_initial_alignment(self._rig.alignment, *frames.full_sizes)
        retained_fields = {
            "distance_m": self._distance_m,
            "parallax_px": alignment.parallax_px or self._rig.parallax_px,
        }
        alignment = alignment.model_copy(update=retained_fields)

        baseline = calibrated_baseline
        if calibrated_baseline is None:
            if not frames:
                raise InputError(
                    "The --calibration files contain only intrinsics. Also pass --cam0 and --cam1."
                )
            alignment = self._align_from_frames(frames, alignment)
            alignment = alignment.model_copy(update=retained_fields)
            baseline = None if options.baseline_m is None else np.array(options.baseline_m)
        alignment = self._add_parallax(alignment, baseline)

        if frames and (options.points_path or calibrated_baseline is not None):
            origin = "points" if calibrated_baseline is None else "calibration"
            self.report_lines.append(verify_alignment(frames.sample_pairs(4), alignment, origin))
        return alignment

    def _align_from_calibration(self) -> tuple[Alignment, Array | None]:
        """Return the alignment and the baseline in meters, which is None without extrinsics."""
        options = self._options
        paths, selectors = zip(*map(parse_rig_reference, options.calibration_paths), strict=True)
        camera_names = [name.strip().lower() for name in "".join(selectors).split(",") if name]
        frame_sizes = self._frames.full_sizes if self._frames else None
        baseline_length_m = options.baseline_m and float(np.hypot(*options.baseline_m))
        alignment, baseline = align_from_calibration(
            read_calibration(paths),
            camera_names,
            self._rig,
            frame_sizes,
            self._distance_m,
            baseline_length_m,
        )
        if baseline is not None:
            if options.board_size or options.points_path:
                raise InputError(
                    "The extrinsics in --calibration determine the alignment. "
                    "Remove --board and --points."
                )
            right_mm, down_mm = np.round(1000 * baseline).astype(int)
            distance_text = f"{self._distance_m:g} m" if self._distance_m else "infinity"
            self.report_lines.append(
                f"The thermal camera is {right_mm} mm right of and {down_mm} mm below the visible "
                f"camera. The alignment is exact at {distance_text}."
            )
        return alignment, baseline

    def _align_from_frames(self, frames: RecordedFrames, initial_alignment: Alignment) -> Alignment:
        options = self._options
        if options.points_path:
            point_pairs = read_point_pairs(options.points_path)
            alignment = align_from_points(point_pairs, *frames.full_sizes, initial_alignment)
            held_out_data = "points"
        elif options.board_size:
            image_pairs = frames.sample_pairs(BOARD_SAMPLE_PAIR_COUNT)
            alignment = align_from_chessboard(image_pairs, options.board_size, *frames.full_sizes)
            held_out_data = "frames"
        else:
            alignment = align_from_edges(frames.sample_pairs(), initial_alignment)
            frames.delay_seconds = estimate_delay(frames.thermal, frames.visible, alignment)
            if frames.delay_seconds is None:
                self.report_lines.append("There is too little motion to estimate the camera delay.")
            elif abs(frames.delay_seconds) > 0.5 / frames.fps:
                # A delay of over half a frame changes which frames `sample_pairs` pairs.
                alignment = align_from_edges(frames.sample_pairs(), initial_alignment)
            held_out_data = "regions"
        self.report_lines.append(f"Error on held-out {held_out_data}: {alignment.error_px} px")
        return alignment

    def _add_parallax(self, alignment: Alignment, baseline: Array | None) -> Alignment:
        """Set `parallax_px` from `baseline`, or else estimate it from the frames if it is unset."""
        parallax_px = alignment.parallax_px
        fov_degrees = self._options.fov_degrees
        if baseline is not None:
            parallax_px = compute_parallax_from_baseline(
                alignment, baseline, fov_degrees or DEFAULT_FOV_DEGREES
            )
            if not (fov_degrees or alignment.visible_lens):
                self.report_lines.append(
                    f"Assumed a visible field of view of {DEFAULT_FOV_DEGREES:g}°. See --fov."
                )
        elif self._frames and not parallax_px:
            image_pairs = self._frames.sample_pairs()
            runner = create_parallax_runner(self._rig, "onnxruntime")
            parallax_px = estimate_parallax(image_pairs, alignment, runner)
        self.report_lines.append(
            f"parallax_px = {list(parallax_px)}" if parallax_px else "No parallax was detected."
        )
        return alignment.model_copy(update={"parallax_px": parallax_px})


def align_cameras(options: AlignOptions) -> str:
    """Estimate the alignment, write the outputs that `options` names, and return a report.

    Raises:
        InputError: The options conflict, an output is unwritable, or the alignment fails.
    """
    if options.board_size and options.points_path:
        raise InputError("--board and --points are mutually exclusive. Pass only one.")
    save_path = options.save_path
    target_rig = _open_target_rig(save_path, options.rig)
    # The alignment depends on the rig's rotations, masks and delays.
    source_rig = Rig.open(options.rig) if options.rig else target_rig or Rig()
    has_sources = (
        (options.cam0, options.cam1) != ("ir", "rgb")
        or source_rig.thermal.source
        or source_rig.visible.source
    )
    sampler = None
    if has_sources or not options.calibration_paths:
        sampler = PairSampler(options.cam0, options.cam1, source_rig)

    input_paths = sampler.reader.files if sampler else ()
    if save_path and not target_rig:
        check_output_path(save_path, False, input_paths)
    overlay_path = options.overlay_path
    if overlay_path:
        check_output_path(overlay_path, options.overwrite, input_paths)
    elif save_path:
        rig_path = parse_rig_reference(save_path)[0]
        overlay_path = find_unused_path(rig_path.with_name(f"{rig_path.stem}-overlay.png"))

    max_pair_count = options.max_pair_count
    if options.points_path:
        max_pair_count = min(max_pair_count, MAX_VERIFICATION_PAIRS)
    frames = _read_frames(sampler, max_pair_count) if sampler else None

    estimator = AlignmentEstimator(options, source_rig, frames)
    alignment = estimator.estimate_alignment()
    changes = make_alignment_changes(alignment)
    report_lines = [f"rgb_from_ir = {changes['alignment.rgb_from_ir']}", *estimator.report_lines]
    if frames and frames.delay_seconds is not None:
        delay_ms = round(source_rig.thermal.delay_ms + 1000 * frames.delay_seconds)
        changes["ir.delay_ms"] = float(np.clip(delay_ms, -1000, 1000))
        report_lines.append(f"Delay of the thermal camera: {changes['ir.delay_ms']:g} ms")
    if overlay_path and frames:
        image_pairs = frames.sample_pairs()
        thermal, visible = image_pairs[len(image_pairs) // 2]
        write_image(overlay_path, _render_comparison(thermal, visible, alignment))
        report_lines.append(f"Edges before and after: {overlay_path}")

    if target_rig and target_rig.file_path:
        update_rig_file(target_rig.file_path, changes, target_rig.table_keys)
    elif save_path and source_rig.file_path:
        # The alignment is valid only with the source rig's settings, so they are copied too.
        copy_rig_file(source_rig, save_path, changes)
    elif save_path:
        update_rig_file(save_path, changes)
    report_lines.append(
        f"Saved to {save_path}" if save_path else "To save the alignment, add --save rig.toml"
    )
    return "\n".join(report_lines)


def _open_target_rig(save_path: Path | None, rig_reference: str | None) -> Rig | None:
    """Open the rig that `save_path` refers to, or return None if its file does not exist.

    If `save_path` is the file of `rig_reference` and has no `#NAME`, that rig is the target.
    """
    if not save_path:
        return None
    target_path, target_name = parse_rig_reference(save_path)
    if not target_path.exists():
        return None
    source_path = parse_rig_reference(rig_reference)[0] if rig_reference else None
    is_same_file = source_path and source_path.exists() and source_path.samefile(target_path)
    return Rig.open(rig_reference if is_same_file and not target_name else save_path)


def _read_frames(sampler: PairSampler, max_pair_count: int) -> RecordedFrames:
    thermal_frames: list[CameraFrame] = []
    visible_frames: list[CameraFrame] = []
    size_pairs = set()
    with closing(sampler.iter_unaligned_pairs()) as pairs:
        first_pairs = islice(pairs, max_pair_count)
        for pair in tqdm(first_pairs, "Reading", max_pair_count, unit="pair", disable=None):
            size_pairs.add((get_size_wh(pair[0].image), get_size_wh(pair[1].image)))
            for frames, frame in zip((thermal_frames, visible_frames), pair, strict=True):
                # The slower camera's frames repeat in consecutive pairs.
                if not frames or frame.time > frames[-1].time:
                    working_image = LazyImage.from_array(to_working_image(frame.image))
                    frames.append(CameraFrame(working_image, frame.time))
    if len(size_pairs) != 1:
        raise InputError(
            f"The input has {len(size_pairs)} combinations of thermal and visible frame size; "
            "expected 1. Use frames from one rig in one camera mode."
        )
    return RecordedFrames(thermal_frames, visible_frames, size_pairs.pop(), sampler.reader.fps)


def _find_nearest_indices(query_times: list[float], frame_times: list[float]) -> Array:
    return np.abs(np.subtract.outer(query_times, frame_times)).argmin(axis=1)


def _render_comparison(thermal: Image, visible: Image, alignment: Alignment) -> Image:
    """Render the edge overlays without and with `alignment`, from left to right."""
    before = render_edge_overlay(resize_image(thermal, get_size_wh(visible)), visible)
    registration = HomographyRegistration(alignment, get_size_wh(thermal), get_size_wh(visible))
    after = render_edge_overlay(registration.warp_thermal(thermal), visible)
    for image, title in ((before, "BEFORE"), (after, "AFTER")):
        overlays.draw_banner(image, f"{title}: THERMAL ORANGE, VISIBLE CYAN", (60, 60, 60))
    return np.hstack([before, after])
