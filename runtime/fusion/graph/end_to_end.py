"""`EndToEndGraph`: a bundle inside `fuse_rig`, as a model that any backend can run and check."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from duskfuse.runtime.alignment.sampling import compute_grid_size
from duskfuse.runtime.core.constants import Precision
from duskfuse.runtime.core.geometry import UPRIGHT, Roi
from duskfuse.runtime.core.gpu import Shape
from duskfuse.runtime.core.image_ops import MIN_DIMENSION_PX, Size, resize_image, to_luma
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.fusion.graph.graph_inputs import (
    get_padded_map_size,
    make_crop_inputs,
    make_roi_inputs,
)
from duskfuse.runtime.fusion.graph.graph_ops import GraphSpec, fuse_rig
from duskfuse.runtime.fusion.graph.onnx_builder import OnnxGraphBuilder
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.model import (
    Model,
    ModelInputs,
    OptimizationProfile,
    ShapeRange,
    ValidationCase,
    generate_test_pairs,
    get_dtype,
    to_host_array,
)

GRAPH_OPS_BYTES_PER_PIXEL = 160


class EndToEndGraph(Model):
    """The graph `spec` around `bundle`, for any alignment.

    The frames in `example_inputs` and `output_size` set the maximum sizes.
    """

    frame_input_names = "ir", "bgr", "gray", "nv12"

    def __init__(
        self, bundle: Bundle, spec: GraphSpec, example_inputs: ModelInputs, output_size: Size
    ) -> None:
        self.bundle = bundle
        self.name = bundle.manifest.name
        self.precisions = bundle.precisions
        self.bytes_per_pixel = bundle.manifest.bytes_per_pixel + GRAPH_OPS_BYTES_PER_PIXEL
        self.spec = spec
        self.graph_function = partial(fuse_rig, spec)
        self._dtypes = {name: get_dtype(tensor) for name, tensor in example_inputs.items()}
        self._parameter_inputs = {
            name: tensor
            for name, tensor in example_inputs.items()
            if name not in self.frame_input_names
        }
        self._shapes = {name: tensor.shape for name, tensor in example_inputs.items()}
        self._thermal_size = self._shapes["ir"][2], self._shapes["ir"][1]
        _, row_count, width, _ = self._shapes[spec.visible_format]
        height = row_count * 2 // 3 if spec.visible_format == "nv12" else row_count
        self._visible_size = width, height
        self._output_size = output_size
        min_size = MIN_DIMENSION_PX, MIN_DIMENSION_PX
        self._min_shapes = self._compute_shapes(min_size, min_size, min_size)
        self._max_shapes = self._compute_shapes(self._thermal_size, self._visible_size, output_size)

    def accepts_inputs(self, inputs: ModelInputs) -> bool:
        """Return whether an engine of this graph can run `inputs`, which must have its spec."""
        return all(
            low <= length <= high
            for name, tensor in inputs.items()
            for low, length, high in zip(
                self._min_shapes[name], tensor.shape, self._max_shapes[name], strict=True
            )
        )

    def get_graph(self, precision: Precision) -> bytes:
        builder = OnnxGraphBuilder(self.bundle.get_graph(precision), self.bundle.manifest.cut)
        inputs = {}
        for name, dtype in self._dtypes.items():
            bounds = enumerate(zip(self._min_shapes[name], self._max_shapes[name], strict=True))
            shape = [low if low == high else f"{name}_{axis}" for axis, (low, high) in bounds]
            inputs[name] = builder.add_input(name, dtype, shape)
        channel_count = 3 if self.spec.fused_format == "bgr" else 1
        output_shape = 1, "rows", "columns", channel_count
        return builder.serialize_model(self.graph_function(builder, inputs), output_shape)

    def build_fixed_graph(self, precision: Precision, input_names: Collection[str]) -> bytes:
        """Return an ONNX model in `precision` with the static shapes of the example inputs.

        Only `input_names` remain inputs. The others become constants with their example values.
        """
        builder = OnnxGraphBuilder(self.bundle.get_graph(precision), self.bundle.manifest.cut)
        inputs = {
            name: builder.add_input(name, self._dtypes[name], self._shapes[name])
            for name in input_names
        }
        for name in sorted(self._parameter_inputs.keys() - inputs.keys()):
            inputs[name] = builder.add_constant(to_host_array(self._parameter_inputs[name]))
        output_shape = get_frame_shape(self.spec.fused_format, self._output_size)
        return builder.serialize_model(self.graph_function(builder, inputs), output_shape)

    def get_optimization_profile(self, shape_range: ShapeRange) -> OptimizationProfile:
        """Optimize for a full-frame ROI, so that a new alignment reuses the cached engine."""
        return {
            name: (self._min_shapes[name], self._max_shapes[name], self._max_shapes[name])
            for name in self._dtypes
        }

    def _compute_shapes(
        self, thermal_size: Size, visible_size: Size, size: Size
    ) -> dict[str, Shape]:
        """Return the inputs' shapes for frames that are fused at `size`, with a full-frame ROI."""
        spec = self.spec
        roi = Roi.from_size(size)
        inputs = make_roi_inputs(spec, size, (0, 0), size)
        inputs |= make_crop_inputs(roi, size, UPRIGHT, spec.supersampling_factor or 1)
        grid_size = compute_grid_size(roi.downscale(spec.downscale_factor or 1).size)
        return self._shapes | {
            **{name: tensor.shape for name, tensor in inputs.items()},
            "ir": (1, *thermal_size[::-1], 1 + spec.is_raw),
            spec.visible_format: get_frame_shape(spec.visible_format, visible_size),
            "feather": (1, 1, *get_padded_map_size(spec, size)[::-1]),
            "grid": (1, 2, *grid_size[::-1]),
        }

    def generate_test_cases(self, size: Size) -> Iterator[ValidationCase]:
        """Yield the bundle's test pairs, with the example inputs' sizes and alignment."""
        bytes_per_sample = 1 + self.spec.is_raw
        # Both bytes of a raw sample hold the 8-bit intensity, which this LUT recovers.
        neutral_inputs: ModelInputs = {
            "levels": np.arange(256, dtype=np.uint8).repeat(256 ** (bytes_per_sample - 1)),
            "strength": np.ones(1, np.float32),
        }
        for case_name, thermal, visible in generate_test_pairs(self.bundle, self._visible_size):
            resized_thermal = resize_image(thermal, self._thermal_size)
            inputs = {**self._parameter_inputs, **neutral_inputs}
            inputs["ir"] = resized_thermal[None, ..., None].repeat(bytes_per_sample, axis=3)
            if self.spec.visible_format == "nv12":
                inputs["nv12"] = LazyImage.from_array(I420Planes.from_bgr(visible)).get_yuv()
            else:
                inputs |= {"bgr": visible[None], "gray": to_luma(visible)[None, ..., None]}
            yield ValidationCase(case_name, {name: inputs[name] for name in self._dtypes})


def get_frame_shape(pixel_format: str, size: Size) -> Shape:
    """Return the NHWC shape of a frame of `size` in the `GraphPixelFormat` `pixel_format`."""
    width, height = size
    row_count = height * 3 // 2 if pixel_format == "nv12" else height
    return 1, row_count, width, 3 if pixel_format == "bgr" else 1
