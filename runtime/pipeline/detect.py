"""The stage that runs the user's object detector on each camera's image, or on the fused image."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from duskfuse.runtime.cameras.rig import Zone
from duskfuse.runtime.core.frames import CameraImages, DetectionResult, DetectionSource
from duskfuse.runtime.core.geometry import transform_boxes
from duskfuse.runtime.core.image_ops import Size
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.inference.detection.cameras import DetectorView, PairDetector
from duskfuse.runtime.pipeline import overlays
from duskfuse.runtime.pipeline.detection_worker import DetectionTask, DetectionWorker
from duskfuse.runtime.pipeline.detector_views import (
    crop_visible_view,
    select_search_roi,
    warp_thermal_view,
)
from duskfuse.runtime.pipeline.stage import FrameContext, Stage


class DetectionStage(Stage):
    """Sets `context.detection_result`, and draws its boxes if `should_draw_boxes`.

    Attributes:
        zones: The zones to which the search may be cropped. Any thread may replace the mapping.
        default_zone_size: The size for zones without one. The first visible frame sets it.
        is_background: Whether a worker thread processes the newest frame, so that the result may
            belong to an earlier frame.
    """

    def __init__(
        self,
        detector: PairDetector,
        zones: Mapping[str, Zone],
        is_background: bool,
        should_draw_boxes: bool,
    ) -> None:
        self.detector = detector
        self.zones = zones
        self.is_background = is_background
        self._should_draw_boxes = should_draw_boxes
        self._worker = DetectionWorker()
        self._coordinate_system: object = None
        self.default_zone_size: Size | None = None
        self._classes_by_source = {
            source: frozenset(map(str.casefold, source_detector.class_names))
            for source, source_detector in detector.detectors.items()
        }

    def __call__(self, context: FrameContext) -> None:
        if not (context.thermal or context.visible):
            return self.reset()
        images = CameraImages(context.thermal, context.visible, context.registration)
        if context.visible:
            self.default_zone_size = self.default_zone_size or context.visible.size
        coordinate_system = images.size, bool(images.visible_size)
        if coordinate_system != self._coordinate_system:
            self._coordinate_system = coordinate_system
            self.reset()
        make_task = partial(self._make_task, context, images)
        if self.is_background:
            result = self._worker.poll_result(make_task, context.pair.time)
        else:
            result = self._worker.run_task(make_task())
        context.detection_result = result
        if self._should_draw_boxes and result and result.detections:
            assert context.image is not None
            context.image = LazyImage.from_array(context.image).get_pixels()
            overlays.draw_detections(context.image, result.to_output(context.camera_from_output))

    def _make_task(self, context: FrameContext, images: CameraImages) -> DetectionTask:
        """Return a task for this frame. It converts the pixels too, in the detector's thread."""
        if images.thermal and images.visible and not images.registration:
            # Without an alignment, a thermal box has no position in the visible frame.
            usable_images = images._replace(thermal=None)
        else:
            usable_images = images
        if "fused" not in self.detector.detectors:
            return partial(self._search_cameras, images, usable_images, context.pair.time)
        image = context.image
        assert image is not None
        if self.is_background and not isinstance(image, LazyImage):
            image = image.copy()  # Later stages and the caller draw in place.
        return partial(self._search_fused, images, usable_images, context, image)

    def _search_cameras(
        self, images: CameraImages, usable_images: CameraImages, timestamp: float
    ) -> DetectionResult:
        thermal, visible, registration = usable_images
        input_size = self.detector.max_input_size
        zones = self.zones.values() if images.visible_size else ()
        default_size = self.default_zone_size or images.size
        roi = select_search_roi(zones, default_size, images.size, input_size)
        views: dict[DetectionSource, DetectorView] = {}
        if visible and "visible" in self.detector.detectors:
            views["visible"] = crop_visible_view(visible.image, roi)
        if thermal and "thermal" in self.detector.detectors:
            views["thermal"] = (
                warp_thermal_view(thermal.image, registration, roi, input_size)
                if registration
                else DetectorView(thermal.image)
            )
        detections = tuple(self.detector(views, timestamp))
        classes_by_camera = {source: self._classes_by_source[source] for source in views}
        box = roi.left, roi.top, roi.left + roi.width, roi.top + roi.height
        return DetectionResult(timestamp, detections, images, classes_by_camera, box)

    def _search_fused(
        self, images: CameraImages, usable_images: CameraImages, context: FrameContext, image: Any
    ) -> DetectionResult:
        view = DetectorView(LazyImage.from_array(image).get_pixels(), context.camera_from_output)
        if images.visible and images.thermal is not usable_images.thermal:
            view = DetectorView(images.visible.image)  # The output has a thermal inset.
        detections = tuple(self.detector({"fused": view}, context.pair.time))
        classes_by_camera = dict.fromkeys(usable_images.cameras, self._classes_by_source["fused"])
        box = transform_boxes(context.camera_from_output, (0, 0, *context.output_size)).tolist()
        return DetectionResult(context.pair.time, detections, images, classes_by_camera, box)

    def reset(self) -> None:
        self._worker.reset()

    @property
    def fault(self) -> str | None:
        """The reason why objects may be missed, or None. Any thread may read it."""
        fault = self._worker.fault
        runners = (detector.runner for detector in self.detector.detectors.values())
        if fault and any(runner and runner.is_preparing for runner in runners):
            return "the engine is being built"
        return fault

    def get_status(self) -> dict[str, Any]:
        runners = dict.fromkeys(detector.runner for detector in self.detector.detectors.values())
        engine = ", ".join(str(runner) for runner in runners if runner) or None
        fault = self.fault
        status = {"engine": engine, "up": not fault, "reason": fault}
        return {"detector": status | self._worker.get_rate_and_age()}
