"""`Detector`, which runs a user-supplied ONNX object detector on images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from duskfuse.runtime.core.constants import DEFAULT_DETECT_CONFIDENCE
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import Detection
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh
from duskfuse.runtime.inference.backends.selection import TENSORRT_BACKEND_NAMES
from duskfuse.runtime.inference.detection.class_names import resolve_class_names
from duskfuse.runtime.inference.detection.decode import Candidates
from duskfuse.runtime.inference.detection.model import DetectorModel
from duskfuse.runtime.inference.runner import Runner

NMS_IOU_THRESHOLD = 0.45
MAX_NMS_CANDIDATES = 3000
MAX_DETECTIONS = 300


class Detector:
    """Detects objects with the ONNX model at `path`.

    Args:
        path: The ONNX file.
        names: The class names, as a comma-separated list or a file. The default is the names in
            the model's metadata, or else COCO's.
        confidence: The minimum score of a detection, above 0 and at most 1.
        backend: "auto" or a TensorRT backend. Any other value selects "onnxruntime".
        threads: Number of CPU threads for inference, as for `Runner`.
        format_name: A key of `DETECTOR_FORMATS` in any case, or None to identify the format.

    Attributes:
        class_names: The names of the used classes, indexed as in YOLO label files.
        max_input_size: The model's fixed input size, or the largest dynamic one.
        runner: Runs the model. It is None until the first call.

    Raises:
        InputError: `confidence` is out of range, the model is not a supported detector, its format
            is ambiguous or is not `format_name`, or the numbers of names and classes differ.
    """

    def __init__(
        self,
        path: str | Path,
        names: str | Path | None = None,
        confidence: float = DEFAULT_DETECT_CONFIDENCE,
        backend: str = "auto",
        threads: int | None = None,
        format_name: str | None = None,
    ) -> None:
        if not 0 < confidence <= 1:
            raise InputError(
                f"detect_confidence is {confidence!r}; expected a number above 0 and at most 1."
            )
        path = Path(path).expanduser()
        self._model = DetectorModel(path, format_name)
        self._names_by_class_id = resolve_class_names(
            self._model.layout.class_count, names, self._model.metadata, path
        )
        self.class_names = [name for name in self._names_by_class_id if name]
        self.max_input_size = self._model.max_input_size
        self._min_confidence = confidence
        self._thread_count = threads
        self._backend_name = (
            backend if backend in ("auto", *TENSORRT_BACKEND_NAMES) else "onnxruntime"
        )
        self.runner: Runner | None = None

    def __call__(self, image: Image, time: float = 0) -> list[Detection]:
        """Return the detections in `image`, by descending confidence, each tagged with `time`."""
        return self.detect_batch([image], time)[0]

    def detect_batch(self, images: Sequence[Image], time: float = 0) -> list[list[Detection]]:
        """Return the detections in each of the gray or BGR `images`, which may differ in size.

        On a GPU, two images run as one batch if the model allows it. The first call opens the
        backend, so that its threads inherit the calling thread's priority.
        """
        model = self._model
        if not self.runner:
            self.runner = Runner(model, self._backend_name, "auto", self._thread_count)
        # One engine serves every image size.
        self.runner.prepare_backend(self.max_input_size)
        is_on_gpu = self.runner.is_on_gpu
        input_sizes = {model.compute_input_size(image, is_on_gpu) for image in images}
        max_batch_size = model.max_batch_size if is_on_gpu else 1
        if len(input_sizes) != 1 or len(images) > max_batch_size:
            return [self.detect_batch([image], time)[0] for image in images]

        (input_size,) = input_sizes
        inputs = model.make_inputs(images, input_size)
        batch = model.decode_batch(self.runner.run(inputs, input_size), inputs)
        return [
            self._select_detections(
                candidates, model.compute_content_size(image, input_size), get_size_wh(image), time
            )
            for image, candidates in zip(images, batch, strict=True)
        ]

    def _select_detections(
        self, candidates: Candidates, content_size: Size, image_size: Size, time: float
    ) -> list[Detection]:
        """Apply the threshold and NMS, and scale the boxes from `content_size` to `image_size`."""
        all_boxes, all_scores = candidates
        is_confident = all_scores[:, : len(self._names_by_class_id)] >= self._min_confidence
        rows, class_ids = np.nonzero(is_confident)
        order = np.argsort(-all_scores[rows, class_ids], kind="stable")[:MAX_NMS_CANDIDATES]
        order = order[np.isfinite(all_boxes[rows[order]]).all(axis=1)]
        boxes = all_boxes[rows[order]]
        scores = all_scores[rows, class_ids][order]
        class_ids = class_ids[order]

        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        selected_indices: Any = range(len(boxes))
        if self._model.layout.needs_nms and len(boxes):
            rectangles = np.hstack([corners[:, :2], boxes[:, 2:]]).tolist()
            selected_indices = cv2.dnn.NMSBoxesBatched(
                rectangles, scores.tolist(), class_ids.tolist(), 0, NMS_IOU_THRESHOLD
            )

        image_boxes = (corners / np.tile(content_size, 2)).clip(0, 1) * np.tile(image_size, 2)
        detections = []
        for index in sorted(selected_indices)[:MAX_DETECTIONS]:
            name = self._names_by_class_id[class_ids[index]]
            box = image_boxes[index]
            if name and (box[2:] > box[:2]).all():
                detections.append(Detection(name, float(scores[index]), tuple(box.tolist()), time))
        return detections
