"""`Model`: a graph with named tensors that a backend runs, and its accuracy test cases."""

from collections.abc import Collection, Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.gpu import GpuArray, Shape
from duskfuse.runtime.core.image_ops import (
    MIN_DIMENSION_PX,
    Array,
    Image,
    Size,
    get_size_wh,
    resize_image,
)
from duskfuse.runtime.core.yuv import YuvBuffer
from duskfuse.runtime.inference.accuracy_check import DEFAULT_ERROR_LIMIT, ErrorMetrics
from duskfuse.runtime.inference.bundle import Bundle

TensorLike = Array | GpuArray | YuvBuffer
ModelInputs = Mapping[str, TensorLike]
# The values are NumPy arrays, unless the caller requested `GpuArray`s with `to_host=False`.
ModelOutputs = dict[str, Any]
# TensorRT's (min, opt, max) shapes for each dynamic input.
OptimizationProfile = dict[str, tuple[Shape, ...]]

MOSAIC_TILE_SIZE = 160, 128


class ShapeRange(NamedTuple):
    """The frame size that a backend is optimized for and the largest it accepts, as (W, H)."""

    opt: Size
    max: Size


class ValidationCase(NamedTuple):
    """One test case of the accuracy check.

    Attributes:
        name: Describes the case in error messages.
        inputs: The input tensors.
        expected: The expected outputs, or None to use those of the FP32 graph on the CPU.
    """

    name: str
    inputs: ModelInputs
    expected: ModelOutputs | None = None


class Model:
    """The base class of the graphs that a `Runner` runs.

    Attributes:
        name: Identifies the model in messages.
        precisions: The precisions that `get_graph` supports.
        bytes_per_pixel: Host memory per input pixel that the full FP32 graph needs.
        frame_input_names: The inputs whose arrays the caller may overwrite between runs. Any
            other input is uploaded to the GPU only when it is a different array object.
    """

    name: str
    precisions: list[Precision]
    bytes_per_pixel = 0
    frame_input_names: Collection[str]

    def get_graph(self, precision: Precision) -> bytes:
        """Return the serialized ONNX graph for `precision`."""
        raise NotImplementedError

    def get_optimization_profile(self, shape_range: ShapeRange) -> OptimizationProfile:
        """Return the shapes of each dynamic input for the frame sizes in `shape_range`."""
        raise NotImplementedError

    def get_reference_cases(self) -> list[ValidationCase]:
        """Return the stored cases, whose `expected` outputs come from the original model."""
        return []

    def generate_test_cases(self, size: Size) -> Iterator[ValidationCase]:
        """Yield cases with synthetic inputs for frames of `size` (width, height)."""
        raise NotImplementedError

    def decode_outputs(self, outputs: ModelOutputs, inputs: ModelInputs) -> ModelOutputs:
        """Convert the graph's `outputs` for `inputs` to the values that `compare_outputs` takes."""
        return outputs

    def compare_outputs(self, actual: ModelOutputs, expected: ModelOutputs) -> str | None:
        """Describe how `actual` differs from `expected`, or return None if within tolerance."""
        (actual_batch,) = actual.values()
        (expected_batch,) = expected.values()
        error = ErrorMetrics.from_images(actual_batch[0], expected_batch[0])
        if error.is_within(DEFAULT_ERROR_LIMIT):
            return None
        return f"{error}; the limit is {DEFAULT_ERROR_LIMIT}"


class BundleModel(Model):
    """The graphs stored in `bundle`, whose inputs are an aligned pair of frames."""

    frame_input_names = "ir", "bgr"

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.name = bundle.manifest.name
        self.precisions = bundle.precisions
        self.bytes_per_pixel = bundle.manifest.bytes_per_pixel

    def get_graph(self, precision: Precision) -> bytes:
        return self.bundle.get_graph(precision)

    def get_optimization_profile(self, shape_range: ShapeRange) -> OptimizationProfile:
        # The engine must also accept the reference frames of the accuracy check.
        reference_sizes = [get_size_wh(sample.thermal) for sample in self.bundle.load_references()]
        min_size = MIN_DIMENSION_PX, MIN_DIMENSION_PX
        max_size = np.max([shape_range.max, *reference_sizes], axis=0).tolist()
        sizes = min_size, shape_range.opt, max_size
        return {
            name: tuple((1, height, width, channel_count) for width, height in sizes)
            for name, channel_count in zip(self.frame_input_names, (1, 3), strict=True)
        }

    def get_reference_cases(self) -> list[ValidationCase]:
        output_name = self.bundle.output_spec.name
        return [
            ValidationCase(
                f"the reference frame '{name}'",
                make_pair_inputs(thermal, visible),
                {output_name: fused[None]},
            )
            for name, thermal, visible, fused in self.bundle.load_references()
        ]

    def generate_test_cases(self, size: Size) -> Iterator[ValidationCase]:
        for name, thermal, visible in generate_test_pairs(self.bundle, size):
            yield ValidationCase(name, make_pair_inputs(thermal, visible))


def make_pair_inputs(thermal: Any, visible: Any) -> ModelInputs:
    """Reshape `thermal` (H, W) and `visible` (H, W, 3) to the NHWC inputs of a bundle's graph."""
    return {
        "ir": thermal.reshape((1, *thermal.shape, 1)),
        "bgr": visible.reshape((1, *visible.shape)),
    }


def generate_test_pairs(bundle: Bundle, size: Size) -> Iterator[tuple[str, Image, Image]]:
    """Yield two (name, thermal, visible) test pairs of `size` (width, height).

    The first is a mosaic of the reference frames of `bundle`. The second is white, which maximizes
    every sum over pixels.
    """
    width, height = size
    tile_width, tile_height = MOSAIC_TILE_SIZE
    references = cycle(bundle.load_references())
    thermal = np.empty((height, width), np.uint8)
    visible = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, tile_height):
        for left in range(0, width, tile_width):
            reference = next(references)
            for mosaic, tile in ((thermal, reference.thermal), (visible, reference.visible)):
                roi = mosaic[top : top + tile_height, left : left + tile_width]
                roi[:] = resize_image(tile, MOSAIC_TILE_SIZE)[: len(roi), : roi.shape[1]]
    yield f"a {width}x{height} mosaic", thermal, visible
    yield f"a white {width}x{height} frame", np.full_like(thermal, 255), np.full_like(visible, 255)


def get_dtype(tensor: TensorLike) -> np.dtype[Any]:
    """Return the dtype of `tensor`, which is uint8 for a `YuvBuffer`."""
    return np.dtype(np.uint8) if isinstance(tensor, YuvBuffer) else tensor.dtype


def to_host_array(tensor: TensorLike) -> Array:
    """Return `tensor` as a NumPy array: download a `GpuArray`, and pack a `YuvBuffer` as NV12."""
    if isinstance(tensor, YuvBuffer):
        nv12 = np.empty(tensor.shape, np.uint8)
        tensor.write_nv12(nv12)
        return nv12
    return tensor.download() if isinstance(tensor, GpuArray) else tensor
