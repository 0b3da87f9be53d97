"""Fake ONNX detectors in each output format.

Each detects a single red object, provided that its input is preprocessed as the format requires.
"""

import warnings

import cv2
import numpy as np
import onnx
import torch
from torch import nn

INPUT_SIZE_WH = 320, 192
CELL_COUNTS = {
    stride: (INPUT_SIZE_WH[0] // stride) * (INPUT_SIZE_WH[1] // stride)
    for stride in (4, 8, 16, 32, 64)
}
GRID_CELL_COUNT = CELL_COUNTS[8] + CELL_COUNTS[16] + CELL_COUNTS[32]
# The formats whose exporters name their outputs, or give them a second input.
OUTPUT_NAMES = {"rf-detr": ["dets", "labels"], "official rt-detr": ["labels", "boxes", "scores"]}
IMAGENET_MEAN = torch.tensor((0.485, 0.456, 0.406)).view(3, 1, 1)
IMAGENET_STD = torch.tensor((0.229, 0.224, 0.225)).view(3, 1, 1)
TARGET_BOX = 400, 120, 480, 320


def render_scene(box=TARGET_BOX):
    """Return a blue image with a red rectangle at `box`, which the fake detectors detect."""
    image = np.full((480, 640, 3), (200, 60, 30), np.uint8)
    return cv2.rectangle(image, box[:2], box[2:], (0, 0, 255), -1) if box else image


def make_rows(detection, row_count, background=0.0):
    """Return a batch of `row_count` rows: `detection`, followed by `background` rows.

    Dense formats contain `detection` twice, so that they require non-maximum suppression.
    """
    copy_count = 2 if row_count >= GRID_CELL_COUNT else 1
    background_rows = torch.zeros(row_count - copy_count, len(detection)) + background
    return torch.cat([detection.expand(copy_count, -1), background_rows])[None]


class FakeDetectorModel(nn.Module):
    """Reports the bounding box of the red pixels as one `class_id` object in `detector_format`."""

    def __init__(self, detector_format, class_id, class_count):
        super().__init__()
        self.detector_format = detector_format
        self.class_id = class_id
        self.class_count = class_count

    def forward(self, images, second_input=None):
        rgb = self._undo_preprocessing(images[0])
        red_mask = ((rgb[0] > 0.7) & (rgb[0] < 1.1) & (rgb[2] < 0.3) & (rgb[2] > -0.1)).float()
        if second_input is not None and second_input.ndim == 3:
            red_mask = red_mask * second_input[0]
        projections = red_mask.amax(dim=0), red_mask.amax(dim=1)
        size_wh = torch.stack([projection.sum() for projection in projections]) + 1e-3
        moments = [
            (projection * (torch.arange(len(projection)) + 0.5)).sum() for projection in projections
        ]
        center = torch.stack(moments) / size_wh
        score = 0.9 * red_mask.amax().view(1)
        return self._encode_detection(center, size_wh, score, second_input)

    def _undo_preprocessing(self, image):
        """Convert `image` from the format's input convention to RGB in the range 0 to 1."""
        if "yolox" in self.detector_format:
            return image.flip(0) / 255
        if self.detector_format in ("detr", "deformable-detr", "rf-detr"):
            return image * IMAGENET_STD + IMAGENET_MEAN
        return image

    def _encode_detection(self, center, size_wh, score, target_sizes):
        box = torch.cat([center, size_wh])
        normalized_box = box / torch.tensor(INPUT_SIZE_WH * 2)
        one_hot = torch.eye(self.class_count)[self.class_id]
        class_scores = one_hot * score
        class_id = torch.tensor([self.class_id])
        corners = torch.cat([center - size_wh / 2, center + size_wh / 2])
        match self.detector_format:
            case "yolox":
                # The stride-8 cell that contains the center reports it, as an offset in cells.
                row = torch.cat([center / 8, (size_wh / 8).log(), score, one_hot])
                cell_xy = (center / 8).floor()
                cell_index = cell_xy[1] * (INPUT_SIZE_WH[0] // 8) + cell_xy[0]
                cell_mask = (torch.arange(GRID_CELL_COUNT) == cell_index).float()
                relative_row = row - torch.cat([cell_xy, torch.zeros(len(row) - 2)])
                return (cell_mask[:, None] * relative_row)[None]
            case "yolox in pixels":
                background = torch.eye(5 + self.class_count)[0] * 300
                return make_rows(torch.cat([box, score, one_hot]), GRID_CELL_COUNT, background)
            case "v6":
                # Every row has an objectness of 1.
                unit_rows = torch.eye(5 + self.class_count)
                row = torch.cat([box, torch.ones(1), class_scores])
                return make_rows(row, GRID_CELL_COUNT, unit_rows[0] * 300 + unit_rows[4])
            case "v5":
                return make_rows(torch.cat([box, score, one_hot]), 3 * GRID_CELL_COUNT)
            case "v8" | "v8 p2" | "v8 p6":
                extra_cell_counts = {"v8": 0, "v8 p2": CELL_COUNTS[4], "v8 p6": CELL_COUNTS[64]}
                cell_count = GRID_CELL_COUNT + extra_cell_counts[self.detector_format]
                return make_rows(torch.cat([box, class_scores]), cell_count).transpose(1, 2)
            case "end to end":
                return make_rows(torch.cat([corners, score, class_id]), 300)
            case "ultralytics rt-detr":
                return make_rows(torch.cat([normalized_box, score, class_id]), 300)
            case "ultralytics 8.3 rt-detr":
                return make_rows(torch.cat([normalized_box, class_scores + 0.01]), 300)
            case "official rt-detr":
                scaled_corners = (
                    corners / torch.tensor(INPUT_SIZE_WH * 2) * target_sizes.repeat(1, 2)
                )
                labels = make_rows(class_id, 300)[..., 0].long()
                return labels, make_rows(scaled_corners[0], 300), make_rows(score, 300)[..., 0]
            case "detr":
                no_object_logits = 6 * torch.eye(self.class_count + 1)[-1]
                logits = no_object_logits + torch.cat([15 * class_scores, torch.zeros(1)])
                return make_rows(logits, 100, no_object_logits), make_rows(normalized_box, 100)
            case "rt-detr" | "deformable-detr" | "rf-detr":
                # The last class is the most likely one, as "no object" is in DETR.
                background = 2 * torch.eye(self.class_count)[-1] - 6
                logits = make_rows(background + 10 * class_scores, 100, background)
                boxes = make_rows(normalized_box, 100)
                if self.detector_format == "rf-detr":  # Its boxes can be outside the image.
                    boxes = boxes - 0.05 * (torch.arange(100) == 99)[:, None]
                return boxes, logits


class ConvolutionalDetectorModel(nn.Module):
    """Reports each red cell of the coarsest of `strides` as a person, in YOLOv8's layout.

    Unlike `FakeDetectorModel`, it accepts any batch size and image size, and converts to FP16.
    `gain` scales one intermediate tensor.
    """

    def __init__(self, strides, gain):
        super().__init__()
        self.strides = strides
        self.color_layer = nn.Conv2d(3, 1, 1, bias=False)
        self.color_layer.weight.data = gain * torch.tensor((1.0, 0, -1)).view(1, 3, 1, 1)
        self.class_layer = nn.Conv2d(1, 80, 1)
        self.class_layer.weight.data = (10 / gain * torch.eye(80)[0]).view(80, 1, 1, 1)
        self.class_layer.bias.data = 10 * torch.eye(80)[0] - 17

    def forward(self, images):
        levels = []
        for stride in self.strides:
            redness = self.color_layer(nn.functional.avg_pool2d(images, stride))
            scores = self.class_layer(redness).sigmoid() * float(stride == self.strides[-1])
            ones = torch.ones_like(redness)
            boxes = torch.cat([ones.cumsum(3) - 0.5, ones.cumsum(2) - 0.5, ones, ones], 1) * stride
            levels.append(torch.cat([boxes, scores], 1).flatten(2))
        return torch.cat(levels, 2)


def write_detector(
    path, detector_format="v8", class_id=0, class_count=80, with_mask=False, **metadata
):
    """Export a `FakeDetectorModel` with the ONNX `metadata` to `path`, and return `path`.

    `with_mask` adds the second input `pixel_mask`.
    """
    inputs = {"images": torch.zeros(1, 3, *INPUT_SIZE_WH[::-1])}
    if with_mask:
        inputs["pixel_mask"] = torch.ones(1, *INPUT_SIZE_WH[::-1], dtype=torch.long)
    if detector_format == "official rt-detr":
        inputs["orig_target_sizes"] = torch.tensor([INPUT_SIZE_WH])
    module = FakeDetectorModel(detector_format, class_id, class_count)
    export_module(module, inputs, path, output_names=OUTPUT_NAMES.get(detector_format))
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_convolutional_detector(path, dynamic_axes=(), strides=(8, 16, 32), gain=1):
    """Export a `ConvolutionalDetectorModel` to `path`, and return `path`.

    `dynamic_axes` are indices into the input's shape.
    """
    return export_module(
        ConvolutionalDetectorModel(strides, gain),
        {"images": torch.zeros(1, 3, *INPUT_SIZE_WH[::-1])},
        path,
        dynamic_axes={"images": {axis: f"axis_{axis}" for axis in dynamic_axes}},
    )


def export_module(module, inputs, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            dynamo=False,
            opset_version=17,
            input_names=list(inputs),
            **options,
        )
    return path


def render_red_cell(size_wh, left, top, cell_size=32):
    """Return a black image with a red square, which a `ConvolutionalDetectorModel` detects."""
    image = np.zeros((*size_wh[::-1], 3), np.uint8)
    image[top : top + cell_size, left : left + cell_size, 2] = 255
    return image
