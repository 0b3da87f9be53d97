"""`PairDetector`, which runs detectors on each camera's own image and merges their boxes."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import cv2
import numpy as np

from duskfuse.runtime.core.constants import DEFAULT_DETECT_CONFIDENCE, DetectOn
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import Detection, DetectionSource
from duskfuse.runtime.core.geometry import IDENTITY_MATRIX, Matrix, transform_boxes
from duskfuse.runtime.core.image_ops import Image, Size, to_uint8
from duskfuse.runtime.inference.detection.detector import Detector
from duskfuse.runtime.inference.detection.merge import merge_detections

# These percentiles of the thermal image are mapped to these gray levels, within the gain's range.
NORMALIZATION_PERCENTILES = 10, 99.8
NORMALIZATION_LEVELS = 24, 244
NORMALIZATION_GAIN_RANGE = 1, 4


class DetectorOptions(NamedTuple):
    """The keywords of `Pipeline` that select the detectors. `Pipeline` documents them."""

    detect: str | Path | None = None
    detect_names: str | Path | None = None
    detect_format: str | None = None
    detect_thermal: str | Path | None = None
    detect_thermal_names: str | Path | None = None
    detect_thermal_format: str | None = None
    detect_on: DetectOn = "cameras"
    detect_confidence: float = DEFAULT_DETECT_CONFIDENCE


class DetectorView(NamedTuple):
    """An image to search, and the matrix from its pixels to those in which boxes are reported."""

    image: Image
    camera_from_image: Matrix = IDENTITY_MATRIX


class PairDetector:
    """The detectors that `options` select, on `backend`.

    Attributes:
        detectors: The detector for each source of images: "thermal", "visible" or "fused".
        is_thermal_inverted: Whether the thermal detector gets black-hot images.
        class_names: The classes of all detectors.
        max_input_size: The largest input size of any detector.

    Raises:
        InputError: The options contradict each other, or a model cannot be used.
    """

    def __init__(self, options: DetectorOptions, backend: str) -> None:
        _validate_options(options)
        self.detectors: dict[DetectionSource, Detector] = {}
        self.is_thermal_inverted = not options.detect_thermal
        if options.detect:
            detector = Detector(
                options.detect,
                options.detect_names,
                options.detect_confidence,
                backend,
                format_name=options.detect_format,
            )
            if options.detect_on == "cameras":
                self.detectors = {"visible": detector, "thermal": detector}
            else:
                self.detectors = {options.detect_on: detector}
        if options.detect_thermal:
            self.detectors["thermal"] = _open_thermal_detector(options, backend)
        detectors = self.detectors.values()
        self.class_names = list({name: 0 for model in detectors for name in model.class_names})
        self.max_input_size: Size = max(detector.max_input_size for detector in detectors)

    def __call__(
        self, views: Mapping[DetectionSource, DetectorView], time: float = 0
    ) -> list[Detection]:
        """Return the merged detections in `views`, each tagged with `time`.

        A thermal view is white-hot. A view for whose source there is no detector is skipped.
        """
        images = {source: view.image for source, view in views.items() if source in self.detectors}
        if "thermal" in images and self.is_thermal_inverted:
            images["thermal"] = _convert_to_black_hot(images["thermal"])
        detections = []
        for detector in dict.fromkeys(self.detectors[source] for source in images):
            sources = [source for source in images if self.detectors[source] is detector]
            batch = detector.detect_batch([images[source] for source in sources], time)
            for source, image_detections in zip(sources, batch, strict=True):
                for detection in image_detections:
                    box = transform_boxes(views[source].camera_from_image, detection.box)
                    detections.append(detection._replace(box=tuple(box.tolist()), source=source))
        return merge_detections(detections)


def _validate_options(options: DetectorOptions) -> None:
    if options.detect_on not in get_args(DetectOn):
        raise InputError(
            f"detect_on is {options.detect_on!r}; expected one of {', '.join(get_args(DetectOn))}."
        )
    if not options.detect_thermal:
        if options.detect_thermal_names or options.detect_thermal_format:
            raise InputError(
                "detect_thermal_names and detect_thermal_format require a thermal detector. Pass "
                "--detect-thermal (detect_thermal)."
            )
    elif options.detect_on in ("visible", "fused"):
        raise InputError(
            f"--detect-on {options.detect_on} (detect_on) would never run --detect-thermal "
            "(detect_thermal). Remove one of them."
        )
    elif options.detect and options.detect_on == "thermal":
        raise InputError(
            "--detect-on thermal (detect_on) runs only --detect-thermal, and never --detect "
            "(detect). Remove one of them."
        )


def _open_thermal_detector(options: DetectorOptions, backend: str) -> Detector:
    """Open `detect_thermal`. If it is the only model, the options of `detect` apply to it too."""
    assert options.detect_thermal
    defaults = DetectorOptions() if options.detect else options
    try:
        return Detector(
            options.detect_thermal,
            options.detect_thermal_names or defaults.detect_names,
            options.detect_confidence,
            backend,
            format_name=options.detect_thermal_format or defaults.detect_format,
        )
    except InputError as error:
        message = str(error)
        for option in "names", "format":
            message = message.replace(f"--detect-{option}", f"--detect-thermal-{option}")
            message = message.replace(f"detect_{option}", f"detect_thermal_{option}")
        raise InputError(message) from None


def _convert_to_black_hot(thermal: Image) -> Image:
    """Normalize and invert `thermal`. A detector trained on photos finds dark figures best."""
    low, high = np.percentile(thermal[::4, ::4], NORMALIZATION_PERCENTILES)
    low_level, high_level = NORMALIZATION_LEVELS
    gain = np.clip((high_level - low_level) / max(high - low, 1), *NORMALIZATION_GAIN_RANGE)
    return cv2.LUT(thermal, ~to_uint8((np.arange(256) - low) * gain + low_level))
