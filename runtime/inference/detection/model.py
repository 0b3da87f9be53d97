"""`DetectorModel`: a user-supplied ONNX detector as a `Model` that a `Runner` runs."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import (
    Array,
    Image,
    Size,
    fit_size,
    get_size_wh,
    limit_size,
    resize_image,
    to_bgr,
)
from duskfuse.runtime.inference.backends.cpu import open_session
from duskfuse.runtime.inference.detection.accuracy import compare_candidates
from duskfuse.runtime.inference.detection.decode import Candidates
from duskfuse.runtime.inference.detection.formats import (
    FORMAT_NAMES_MESSAGE,
    DetectorFormat,
    select_format,
)
from duskfuse.runtime.inference.detection.fp16 import convert_detector_to_fp16
from duskfuse.runtime.inference.detection.layouts import SIZES_INPUT_NAME, ModelProbe
from duskfuse.runtime.inference.model import (
    Model,
    ModelInputs,
    ModelOutputs,
    OptimizationProfile,
    ShapeRange,
    ValidationCase,
)
from duskfuse.runtime.inference.onnx_files import get_graph_inputs, read_onnx

MAX_DYNAMIC_INPUT_SIZE = 640, 640
# A multiple of every stride.
DYNAMIC_PROBE_SIZE = 320, 256
# One image for each camera.
MAX_BATCH_SIZE = 2
# YOLO models are trained with this gray value as padding.
LETTERBOX_FILL_VALUE = 114


class DetectorModel(Model):
    """The ONNX detector at `path`, in the format `format_name` or else the one that it indicates.

    Attributes:
        max_input_size: The fixed input size, or the largest dynamic one, as (width, height).
        metadata: The model's ONNX metadata.
        layout: The layout of the model's outputs.

    Raises:
        InputError: The file is not valid ONNX, does not run, or is not a supported detector, or
            `select_format` fails.
    """

    # For a detector, "fp32" means the precision in which the model was exported.
    precisions: list[Precision] = ["fp16", "fp32"]

    def __init__(self, path: Path, format_name: str | None = None) -> None:
        self.name = path.name
        model = read_onnx(path)
        graph_inputs = get_graph_inputs(model) or [onnx.ValueInfoProto()]
        self._image_input, *self._extra_inputs = graph_inputs
        shape = _get_declared_shape(self._image_input)
        has_known_extras = all(
            "mask" in tensor.name or tensor.name == SIZES_INPUT_NAME
            for tensor in self._extra_inputs
        )
        if len(shape) != 4 or shape[0] > 1 or shape[1] not in (0, 3) or not has_known_extras:
            raise InputError(
                f"{path} has the inputs {', '.join(map(_describe_tensor, graph_inputs))}; "
                "expected one image input of shape 1x3xHxW. Export it with a batch size of 1, or "
                "a dynamic one."
            )
        self._fixed_input_size = (shape[3], shape[2]) if all(shape[2:]) else None
        self._probe_size = self._fixed_input_size or DYNAMIC_PROBE_SIZE
        self.max_input_size = self._fixed_input_size or MAX_DYNAMIC_INPUT_SIZE
        # Embedded non-maximum suppression is traced for the batch size of the export.
        self._has_dynamic_batch = not shape[0] and all(
            node.op_type != "NonMaxSuppression" for node in model.graph.node
        )
        self.frame_input_names = [self._image_input.name]
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._graph = model.SerializeToString()

        self._format = DetectorFormat([])  # The default preprocessing, for the probe.
        try:
            outputs = self._run_probe(1)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise InputError(
                f"{path} does not run: {summarize_error(error)}. {FORMAT_NAMES_MESSAGE}"
            ) from None
        tensor_names = {name for node in model.graph.node for name in node.input}
        probe = ModelProbe(
            self.metadata,
            "\n".join(tensor_names),
            self._probe_size,
            {
                name: output[0] if output.shape[:1] == (1,) else output[None]
                for name, output in outputs.items()
            },
        )
        self._format, self.layout = select_format(probe, format_name, path)

    def _run_probe(self, batch_size: int) -> dict[str, Array]:
        """Run the model on the CPU, on `batch_size` copies of a test image."""
        session = open_session(self._graph, 1)
        inputs = self.make_inputs(_render_test_images()[:1] * batch_size, self._probe_size)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, map(np.asarray, session.run(None, inputs)), strict=True))

    @cached_property
    def max_batch_size(self) -> int:
        """The number of images that one run accepts."""
        if not self._has_dynamic_batch:
            return 1
        # Some graphs declare a dynamic batch axis, and then reshape to a batch of 1.
        try:
            outputs = self._run_probe(MAX_BATCH_SIZE)
        except Exception:  # ONNX Runtime's exceptions share no base class.
            return 1
        is_batched = all(len(outputs[name]) == MAX_BATCH_SIZE for name in self.layout.output_names)
        return MAX_BATCH_SIZE if is_batched else 1

    @property
    def _has_constant_gpu_size(self) -> bool:
        """Whether every image has `max_input_size` on a GPU, so that any two form a batch."""
        return bool(self._fixed_input_size) or (
            self._format.is_letterboxed and self.max_batch_size > 1
        )

    def compute_input_size(self, image: Image, is_on_gpu: bool) -> Size:
        """Return the (width, height) of the model's input for `image`."""
        if self._fixed_input_size or (is_on_gpu and self._has_constant_gpu_size):
            return self.max_input_size
        stride_px = self.layout.stride_px
        width, height = (
            -(-dimension // stride_px) * stride_px
            for dimension in limit_size(get_size_wh(image), self.max_input_size)
        )
        return width, height

    def compute_content_size(self, image: Image, input_size: Size) -> Size:
        """Return the size to which `image` is resized, without the padding up to `input_size`."""
        if not self._format.is_letterboxed:
            return input_size
        return fit_size(get_size_wh(image), input_size)

    def make_inputs(self, images: Sequence[Image], input_size: Size) -> ModelInputs:
        """Convert BGR or grayscale `images` to one batch at `input_size` (width, height)."""
        canvas = np.full((len(images), *input_size[::-1], 3), LETTERBOX_FILL_VALUE, np.uint8)
        for index, image in enumerate(images):
            width, height = self.compute_content_size(image, input_size)
            canvas[index, :height, :width] = resize_image(to_bgr(image), (width, height))
        planes: Array = canvas.transpose(0, 3, 1, 2).astype(np.float32)
        if normalization := self._format.rgb_mean_and_scale:
            mean, scale = np.array(normalization, np.float32)[..., None, None]
            planes = (planes[:, ::-1] - mean) / scale
        inputs = {}
        for tensor in (self._image_input, *self._extra_inputs):
            # With ones, a mask selects every pixel, and `SIZES_INPUT_NAME` leaves boxes normalized.
            shape = self._resolve_input_shape(tensor, len(images), input_size)
            array = planes if tensor is self._image_input else np.ones(shape)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
            inputs[tensor.name] = np.ascontiguousarray(array, dtype)
        return inputs

    def _resolve_input_shape(
        self, tensor: onnx.ValueInfoProto, batch_size: int, size: Size
    ) -> tuple[int, ...]:
        """Return the shape of `tensor`, with dynamic dimensions from `batch_size` and `size`."""
        declared_shape = _get_declared_shape(tensor)
        channel_counts = [3 if tensor is self._image_input else 1] * (len(declared_shape) - 3)
        item_shape = (2,) if tensor.name == SIZES_INPUT_NAME else (*channel_counts, *size[::-1])
        default_shape = (batch_size, *item_shape)[-len(declared_shape) :]
        return tuple(
            declared or default
            for declared, default in zip(declared_shape, default_shape, strict=True)
        )

    def decode_batch(self, outputs: ModelOutputs, inputs: ModelInputs) -> list[Candidates]:
        """Return the candidates for each image of `inputs`."""
        batch_size, _, height, width = inputs[self._image_input.name].shape
        arrays = [np.asarray(outputs[name], np.float32) for name in self.layout.output_names]
        with np.errstate(invalid="ignore"):  # The callers handle NaN.
            return [
                self.layout.decode_outputs([array[index] for array in arrays], (width, height))
                for index in range(batch_size)
            ]

    def get_graph(self, precision: Precision) -> bytes:
        return self._fp16_graph if precision == "fp16" else self._graph

    @cached_property
    def _fp16_graph(self) -> bytes:
        images = *_render_test_images(), np.full(self.max_input_size[::-1], 255, np.uint8)
        probe_inputs = (self.make_inputs([image], self.max_input_size) for image in images)
        return convert_detector_to_fp16(self._graph, probe_inputs)

    def get_optimization_profile(self, shape_range: ShapeRange) -> OptimizationProfile:
        stride_px = self.layout.stride_px
        min_size = shape_range.max if self._has_constant_gpu_size else (stride_px, stride_px)
        limits = (1, min_size), *((self.max_batch_size, size) for size in shape_range)
        return {
            tensor.name: tuple(self._resolve_input_shape(tensor, *limit) for limit in limits)
            for tensor in (self._image_input, *self._extra_inputs)
            if not all(_get_declared_shape(tensor))
        }

    def generate_test_cases(self, size: Size) -> Iterator[ValidationCase]:
        images = _render_test_images()
        yield ValidationCase("a synthetic road scene", self.make_inputs(images[:1], size))
        if self.max_batch_size > 1:
            yield ValidationCase("a batch of two synthetic scenes", self.make_inputs(images, size))

    def decode_outputs(self, outputs: ModelOutputs, inputs: ModelInputs) -> ModelOutputs:
        return {"candidates": self.decode_batch(outputs, inputs)}

    def compare_outputs(self, actual: ModelOutputs, expected: ModelOutputs) -> str | None:
        mismatches = map(compare_candidates, actual["candidates"], expected["candidates"])
        return next(filter(None, mismatches), None)


def _render_test_images() -> list[Image]:
    """Return a synthetic road scene in color, and another in black-hot thermal."""
    return [render_demo_frame(20, False), 255 - render_demo_frame(60, True)]


def _get_declared_shape(tensor: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of `tensor`, with 0 for each dynamic dimension."""
    return [max(axis.dim_value, 0) for axis in tensor.type.tensor_type.shape.dim]


def _describe_tensor(tensor: onnx.ValueInfoProto) -> str:
    dimensions = (str(dimension or "?") for dimension in _get_declared_shape(tensor))
    return f"{tensor.name} ({'x'.join(dimensions)})"
