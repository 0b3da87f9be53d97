"""Measurements for `duskfuse compare`: baselines and models, evaluated on the same image pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

import numpy as np

from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.core.image_ops import Image, to_bgr
from duskfuse.runtime.evaluation import metrics, quality_checks
from duskfuse.runtime.evaluation.detection import ScoredBox, compute_ap50_by_class, to_scored_boxes
from duskfuse.runtime.evaluation.labels import NormalizedBox
from duskfuse.runtime.inference.detection.cameras import DetectorView, PairDetector
from duskfuse.runtime.inference.detection.merge import merge_detections

COMPARISON_METRICS = "EN", "SD", "SF", "MI", "SCD", "VIF", "Qabf", "SSIM"
BASELINE_METHODS: dict[str, quality_checks.FuseFunction] = {
    "Visible": lambda thermal, visible: visible,
    "Thermal": lambda thermal, visible: to_bgr(thermal),
    "Maximum": quality_checks.fuse_max,
}
# The detector's confidence threshold is low, because AP integrates the full precision-recall curve.
MIN_AP_CONFIDENCE = 0.01
BOTH_CAMERAS_ROW = "Both cameras"
PERSON_CLASS_NAMES = {"person", "people", "pedestrian", "human"}

# The thermal image comes first, and the visible image second.
ImagePair = tuple[Image, Image]
# The outer key is the method's name, and the inner key is the column's name.
ResultTable = dict[str, dict[str, float]]


@dataclass
class MethodComparison:
    """Accumulates results one pair at a time, so that an input of any length fits in memory.

    Attributes:
        methods: The fusion methods, keyed by name.
        detector: For labeled pairs, it runs as in a stream, and on each method's output.
        class_names: The class names, indexed by the labels' class IDs. Without them, class 0 is
            taken to be people, as in COCO.
        pair_count: The number of pairs added so far.
    """

    methods: Mapping[str, quality_checks.FuseFunction]
    detector: PairDetector | None = None
    class_names: Sequence[str] = ()
    pair_count: int = 0
    _scores_by_method: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    _latencies_ms_by_method: dict[str, list[float]] = field(default_factory=dict)
    _detections_by_method: dict[str, list[list[ScoredBox]]] = field(default_factory=dict)
    _contrasts_by_method: dict[str, list[float]] = field(default_factory=dict)
    _labels: list[list[NormalizedBox]] = field(default_factory=list)

    def add_pair(
        self, pair: ImagePair, labels: list[NormalizedBox] | None = None, should_score: bool = True
    ) -> None:
        """Fuse `pair` with every method, and record the results.

        Args:
            pair: The aligned thermal and visible images.
            labels: The pair's ground-truth boxes. None excludes it from the checks that need them.
            should_score: Whether to record the pair's fusion metrics and latency.
        """
        self.pair_count += 1
        if labels is not None:
            self._labels.append(labels)
            if self.detector:
                self._detect_in_cameras(self.detector, *pair)
        image_detector = self.detector.detectors.get("visible") if self.detector else None
        person_boxes = [box for box in labels or () if self._is_person_class(box.class_id)]
        for name, fuse in self.methods.items():
            start_time = perf_counter()
            fused = fuse(*pair)
            latency_ms = 1000 * (perf_counter() - start_time)
            if should_score:
                scores = metrics.score(fused, *pair, COMPARISON_METRICS)
                self._scores_by_method.setdefault(name, []).append(scores)
                self._latencies_ms_by_method.setdefault(name, []).append(latency_ms)
            contrasts = quality_checks.measure_pedestrian_contrasts(fused, pair[0], person_boxes)
            self._contrasts_by_method.setdefault(name, []).extend(contrasts)
            if image_detector and labels is not None:
                self._record_detections(name, image_detector(fused), fused)

    def _detect_in_cameras(self, detector: PairDetector, thermal: Image, visible: Image) -> None:
        thermal_detections = detector({"thermal": DetectorView(thermal)})
        if "visible" in detector.detectors:
            detections = thermal_detections + detector({"visible": DetectorView(visible)})
            self._record_detections(BOTH_CAMERAS_ROW, merge_detections(detections), visible)
        thermal_row = "Inverted thermal" if detector.is_thermal_inverted else "Thermal detector"
        self._record_detections(thermal_row, thermal_detections, thermal)

    def _record_detections(self, row_name: str, detections: list[Detection], image: Image) -> None:
        boxes = to_scored_boxes(detections, image, self.class_names)
        self._detections_by_method.setdefault(row_name, []).append(boxes)

    def _is_person_class(self, class_id: int) -> bool:
        if class_id >= len(self.class_names):
            return class_id == 0
        return self.class_names[class_id].casefold() in PERSON_CLASS_NAMES

    @property
    def pedestrian_count(self) -> int:
        """The number of labeled people who are warm enough for their contrast to be measured."""
        return max(map(len, self._contrasts_by_method.values()), default=0)

    def compute_pedestrian_table(self) -> ResultTable:
        """Return each method's pedestrian contrast. The table is empty if there are no people."""
        return {
            name: {"10th percentile": float(np.percentile(ratios, 10)), "median": median(ratios)}
            for name, ratios in self._contrasts_by_method.items()
            if ratios
        }

    def compute_mean_scores(self) -> ResultTable:
        """Return each method's mean of each of `COMPARISON_METRICS`."""
        return {
            name: metrics.average_scores(scores) for name, scores in self._scores_by_method.items()
        }

    def compute_median_latencies(self) -> ResultTable:
        """Return each method's median latency in milliseconds, in the column "ms"."""
        return {
            name: {"ms": median(latencies_ms)}
            for name, latencies_ms in self._latencies_ms_by_method.items()
        }

    def compute_ap50_table(self) -> ResultTable:
        """Return each method's AP50 per labeled class. The table is empty without a detector.

        Raises:
            InputError: A label's class ID has no entry in `class_names`.
        """
        return {
            name: compute_ap50_by_class(detections, self._labels, self.class_names)
            for name, detections in self._detections_by_method.items()
        }


def compare_contrast_retention(
    methods: Mapping[str, quality_checks.FuseFunction], pairs: Sequence[ImagePair]
) -> ResultTable:
    """Return the contrast retention of each of `methods` on `pairs`, for each target type."""
    return {
        name: {
            case: quality_checks.measure_contrast_retention(fuse, pairs, case)
            for case in quality_checks.CONTRAST_RETENTION_CASES
        }
        for name, fuse in methods.items()
    }
