"""The stage that selects each frame's registration, and estimates and monitors the alignment."""

import logging
import math
import threading
from typing import Any, Literal

from duskfuse.runtime.alignment.estimate.drift_monitor import (
    AlignmentMonitor,
    AlignmentResult,
    AlignmentSample,
)
from duskfuse.runtime.alignment.estimate.edges import to_working_image
from duskfuse.runtime.alignment.estimate.embedded_photo import align_embedded_photo
from duskfuse.runtime.alignment.geometry import (
    alignments_differ,
    make_identity_alignment,
    matches_aspect_ratio,
)
from duskfuse.runtime.alignment.warp import HomographyRegistration, ResizeRegistration
from duskfuse.runtime.cameras.rig import Alignment, Rig
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import CameraFrame, Registration
from duskfuse.runtime.core.image_ops import Size, check_aspect_ratios
from duskfuse.runtime.pipeline.stage import FrameContext, Stage

log = logging.getLogger(__name__)

# Intervals between samples, while checking an alignment and while searching for one.
CHECK_INTERVAL_SECONDS = 2
SEARCH_INTERVAL_SECONDS = 0.7
# Failed checks that recorded input tolerates before a search, which would take longer than fusing
# a short clip.
MAX_UNCONFIRMED_RECORDED_CHECKS = 8
SAVE_ALIGNMENT_HINT = (
    "To keep the alignment, press Save in the web UI, or run `duskfuse align --save rig.toml`."
)

AlignmentState = Literal["ok", "searching", "knocked", "realigned"]
STATE_REASONS: dict[AlignmentState, str] = {
    "searching": "The cameras are not aligned yet",
    "knocked": "A camera has moved, and the images are misaligned. Check the cameras' orientation",
    "realigned": "A camera has moved, and was realigned for this run. Check and save the alignment",
}

# One rig at a time checks or searches, so that the other rigs keep their frame rate.
_estimation_lock = threading.Lock()


class AlignStage(Stage):
    """Sets `context.registration`, which stays None while the cameras are not aligned.

    Live input is checked and aligned in a background thread. Recorded input is checked
    synchronously, and raises `InputError` if it is neither registered nor aligned.

    Attributes:
        is_registered: Whether the images are aligned without an `Alignment`.
        is_monitoring: Whether frames are sampled to check or estimate the alignment.
    """

    def __init__(self, rig: Rig, registered: bool, is_live: bool) -> None:
        self.is_registered = rig.is_registered(is_live, registered)
        self.is_monitoring = True
        self._alignment = rig.alignment
        self._baseline_alignment = rig.alignment  # the alignment before any drift
        self._is_live = is_live
        self._parallax_px = rig.parallax_px
        self._is_registration_assumed = self.is_registered and not (registered or rig.registered)
        self._frame_sizes: tuple[Size, Size] | None = None
        self._configured_visible_size = rig.visible.size_wh
        self._registration: ResizeRegistration | HomographyRegistration | None = None
        self._registration_key: object = None
        self._has_native_orientation = not any(
            camera.rotate or camera.flip != "none" for camera in (rig.thermal, rig.visible)
        )
        self._state: AlignmentState = "ok"
        self._monitor = AlignmentMonitor(0 if is_live else MAX_UNCONFIRMED_RECORDED_CHECKS)
        self._next_sample_time = -math.inf
        self._is_evaluating = False
        self._search_attempt_count = 0
        self._search_failure_reason = ""

    @property
    def alignment(self) -> Alignment | None:
        """The current alignment, which any thread may set.

        A value that was set is not reported as drifted until one sample has confirmed it.
        """
        return self._alignment

    @alignment.setter
    def alignment(self, alignment: Alignment | None) -> None:
        self._monitor = AlignmentMonitor(max_unconfirmed_checks=math.inf)
        self._state = "ok"
        self._alignment = self._baseline_alignment = alignment

    def __call__(self, context: FrameContext) -> None:
        if not (context.thermal and context.visible):
            return self._retain_registration(context)
        sizes = context.thermal.size, context.visible.size
        assert context.pair.visible
        if not self._alignment and (embedded := context.pair.visible.lazy_image.embedded_thermal):
            is_metadata_valid = embedded.size == sizes[0] and self._has_native_orientation
            photo_from_thermal = embedded.photo_from_thermal if is_metadata_valid else None
            alignment = align_embedded_photo(context.thermal, context.visible, photo_from_thermal)
            context.registration = HomographyRegistration(alignment, *sizes)
            return None
        if sizes != self._frame_sizes:
            if self._is_registration_assumed and not self._alignment:
                check_aspect_ratios(*sizes)
            if self._frame_sizes:
                self._monitor = AlignmentMonitor()
            self._frame_sizes = sizes
        registration = self._get_registration(*sizes)
        if not registration:
            self._handle_missing_registration(*sizes)
        elif self._state == "searching":
            self._state = "ok"
        # Registered files have no camera mount that could drift.
        if self.is_monitoring and (self._is_live or self._alignment):
            self._sample_frames(context.thermal, context.visible, context.pair.time)
        context.registration = None if self._state == "knocked" else registration

    def _retain_registration(self, context: FrameContext) -> None:
        """Keep the output geometry while a camera is down, because a recorder's zones are fixed."""
        known_sizes = self._frame_sizes
        if not known_sizes and (alignment := self._alignment):
            visible_size = self._configured_visible_size or alignment.visible_size_wh
            known_sizes = alignment.thermal_size_wh, visible_size
        if known_sizes and self._state != "knocked":
            thermal_size = context.thermal.size if context.thermal else known_sizes[0]
            visible_size = context.visible.size if context.visible else known_sizes[1]
            context.registration = self._get_registration(thermal_size, visible_size)

    def reset(self) -> None:
        self._next_sample_time = -math.inf

    def get_status(self) -> dict[str, Any]:
        search = {"tries": self._search_attempt_count, "why_not": self._search_failure_reason}
        status = {"state": self._state, "reason": STATE_REASONS.get(self._state)}
        return {
            "alignment": status | (search if self._state == "searching" else {}),
            "alignment_error_px": self._alignment and self._alignment.error_px,
        }

    def _get_registration(self, thermal_size: Size, visible_size: Size) -> Registration | None:
        alignment = self._alignment
        sizes = thermal_size, visible_size
        is_usable = matches_aspect_ratio(alignment, *sizes) if alignment else self.is_registered
        if not is_usable:
            return None
        if self._registration_key != (alignment, sizes):
            self._registration_key = alignment, sizes
            # Parallax correction needs a homography, even for registered cameras.
            if not alignment and self._parallax_px:
                alignment = self._make_identity_alignment(*sizes)
            if alignment:
                self._registration = HomographyRegistration(alignment, *sizes)
            else:
                self._registration = ResizeRegistration(*sizes)
        return self._registration

    def _make_identity_alignment(self, thermal_size: Size, visible_size: Size) -> Alignment:
        return make_identity_alignment(thermal_size, visible_size, parallax_px=self._parallax_px)

    def _handle_missing_registration(self, thermal_size: Size, visible_size: Size) -> None:
        """Raise `InputError` for recorded input, or start a search for live input."""
        if alignment := self._alignment:
            reason = (
                "The frame sizes (thermal {}x{}, visible {}x{}) differ in aspect ratio from the "
                "alignment's ({}x{}, {}x{})"
            ).format(
                *thermal_size, *visible_size, *alignment.thermal_size_wh, *alignment.visible_size_wh
            )
        else:
            reason = "The cameras are not aligned"
        if not self._is_live:
            alternative_fix = "" if alignment else ", or pass --registered"
            raise InputError(f"{reason}. Run `duskfuse align --save RIG`{alternative_fix}.")
        if self._state != "searching":
            log.warning("%s. Aligning them now; until then, thermal is shown as an inset.", reason)
            self._state = "searching"
            self._search_attempt_count = 0
            self._search_failure_reason = ""

    def _sample_frames(self, thermal: CameraFrame, visible: CameraFrame, timestamp: float) -> None:
        """Evaluate these frames if a sample is due and no evaluation is running."""
        if timestamp < self._next_sample_time or self._is_evaluating:
            return
        is_searching = self._state == "searching"
        interval_seconds = SEARCH_INTERVAL_SECONDS if is_searching else CHECK_INTERVAL_SECONDS
        self._next_sample_time = timestamp + interval_seconds
        sample = to_working_image(thermal.image), to_working_image(visible.lazy_image.to_gray())
        # The state is read again, because another thread may have set `alignment` meanwhile.
        is_aligned = self._state != "searching"
        initial_alignment = self._alignment if is_aligned else None
        if not initial_alignment:
            initial_alignment = self._make_identity_alignment(thermal.size, visible.size)
        arguments = self._monitor, sample, timestamp, initial_alignment, is_aligned
        self._is_evaluating = True
        if self._is_live:
            threading.Thread(target=self._evaluate_sample, args=arguments, name="align").start()
        else:  # The output for recorded input must be deterministic.
            self._evaluate_sample(*arguments)

    def _evaluate_sample(
        self,
        monitor: AlignmentMonitor,
        sample: AlignmentSample,
        timestamp: float,
        initial_alignment: Alignment,
        is_aligned: bool,
    ) -> None:
        """Check `initial_alignment` if `is_aligned`, and otherwise search from it."""
        try:
            evaluate_sample = monitor.check_alignment if is_aligned else monitor.search_alignment
            with _estimation_lock:
                result = evaluate_sample(sample, timestamp, initial_alignment)
            if monitor is not self._monitor:  # The user has set an alignment meanwhile.
                return
            if result is True and self._state == "knocked":
                self._apply_alignment(self._alignment)
            elif isinstance(result, AlignmentResult) and not is_aligned:
                self._handle_search_result(result)
            elif isinstance(result, AlignmentResult):
                self._handle_drift(result.alignment)
        finally:
            self._is_evaluating = False

    def _handle_search_result(self, result: AlignmentResult) -> None:
        if alignment := result.alignment:
            self._alignment = self._baseline_alignment = alignment
            self._monitor = AlignmentMonitor()
            log.info(
                "Aligned the cameras with an error of %.1f px, for this run. %s",
                alignment.error_px,
                SAVE_ALIGNMENT_HINT,
            )
            return
        if not self._search_attempt_count:
            log.warning("%s Retrying as the scene changes.", result.failure_reason)
        self._search_attempt_count += 1
        self._search_failure_reason = result.failure_reason

    def _handle_drift(self, new_alignment: Alignment | None) -> None:
        if new_alignment:
            self._apply_alignment(new_alignment)
        elif self._state != "knocked":
            self._state = "knocked"
            log.warning(
                "%s. Until they are aligned, thermal is shown as an inset.",
                STATE_REASONS["knocked"],
            )

    def _apply_alignment(self, alignment: Alignment | None) -> None:
        """Use `alignment` if it differs from the baseline, and otherwise restore the baseline."""
        assert self._frame_sizes
        baseline = self._baseline_alignment or self._make_identity_alignment(*self._frame_sizes)
        if alignment and alignments_differ(alignment, baseline):
            self._alignment = alignment
            self._state = "realigned"
            log.warning(
                "A camera has moved. Realigned the cameras for this run. %s", SAVE_ALIGNMENT_HINT
            )
        else:
            self._alignment = self._baseline_alignment
            self._state = "ok"
            log.info("The cameras match their original alignment again")
