"""The operations of the end-to-end graph, for both ONNX and PyTorch. They mirror `CpuExecutor`.

Images are float NxCxHxW. The model runs on the canvas, which is the ROI that both cameras see,
padded by edge replication.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from duskfuse.runtime.alignment.sampling import GRID_STEP_PX
from duskfuse.runtime.core.yuv import (
    BT601,
    LIMITED_RANGE_BLACK,
    LIMITED_RANGE_WHITE,
    NEUTRAL_CHROMA,
)
from duskfuse.runtime.inference import compositing

Tensor = Any  # any tensor type that supports arithmetic, slicing and `clip`
GraphPixelFormat = Literal["bgr", "gray", "nv12"]

Y_FROM_BGR, *CHROMA_FROM_BGR = np.fliplr(BT601.yuv_from_rgb / 255).tolist()


class GraphSpec(NamedTuple):
    """The settings that are compiled into a graph. All other settings are graph inputs.

    Attributes:
        is_raw: Whether thermal samples have 16 bits. TensorRT has no uint16, so each sample is
            passed as two little-endian bytes.
        visible_format: The visible input's pixel format.
        fused_format: The output's pixel format.
        has_tint: Whether bodies get the stronger highlight. This requires a `downscale_factor`.
        downscale_factor: The factor by which the maps are smaller than the ROI, or None for a model
            without CPU kernels, which runs at full size and in BGR.
        supersampling_factor: The samples per pixel and axis with which the visible frame is
            rotated, cropped and resized, or 0 to use it as it is.
        is_letterboxed: Whether the fused image is resized and padded to the output size.
        is_fused_in_yuv: Whether NV12 is fused directly, without a conversion to BGR.
    """

    is_raw: bool
    visible_format: GraphPixelFormat
    fused_format: GraphPixelFormat
    has_tint: bool = False
    downscale_factor: int | None = None
    supersampling_factor: int = 0
    is_letterboxed: bool = False
    is_fused_in_yuv: bool = False


class GraphOperators(Protocol):
    """The tensor operators in which the graphs are written, with the semantics of ONNX."""

    def floor(self, tensor: Tensor) -> Tensor: ...
    def cast_to_int(self, tensor: Tensor) -> Tensor: ...
    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...
    def permute(self, tensor: Tensor, *axes: int) -> Tensor: ...
    def reshape(self, tensor: Tensor, *shape: int) -> Tensor: ...  # A 0 keeps that dimension.
    def take(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor: ...
    def upsample_2x(self, tensor: Tensor) -> Tensor: ...  # The mode is nearest neighbor.
    def upsample_bilinear(self, tensor: Tensor, factor: int) -> Tensor: ...
    def average_pool(self, tensor: Tensor, kernel_size: int) -> Tensor: ...

    def interpolate_nodes(self, tensor: Tensor, step: int) -> Tensor:
        """Upsample linearly, so that the values of `tensor` are `step` pixels apart."""

    def grid_sample(self, tensor: Tensor, grid: Tensor) -> Tensor:
        """Sample `tensor` at `grid`, in which -1 and 1 are the outer edges of the image."""

    def run_model(self, thermal: Tensor, bgr: Tensor) -> Tensor:
        """Return the fused BGR image, neither rounded nor clipped."""

    def predict_coefficients(self, thermal: Tensor, luma: Tensor) -> Tensor:
        """Return the network's output, for images whose size is a multiple of its stride."""


def fuse_rig(spec: GraphSpec, ops: GraphOperators, inputs: Mapping[str, Tensor]) -> Tensor:
    """Warp, fuse and composite one frame, and return NHWC floats with integer values.

    `inputs` are those of `GraphInputBuilder`, with uint8 tensors cast to float.
    """
    visible = _load_visible(ops, spec, inputs)
    if spec.supersampling_factor:
        samples = ops.grid_sample(visible, inputs["crop_rows"] + inputs["crop_columns"])
        visible = _round_and_clip(ops, ops.average_pool(samples, spec.supersampling_factor))
    thermal = _warp_thermal(ops, _load_thermal(ops, spec, inputs), inputs)
    canvas = _gather(ops, visible, inputs["rows"], inputs["columns"])
    weights = inputs["feather"] * (inputs["strength"] * (1 / 255))
    if spec.downscale_factor:
        maps = _restore_roi(ops, _compute_maps(ops, spec, thermal, canvas, weights, inputs), inputs)
        apply_maps = _apply_maps_to_yuv if spec.is_fused_in_yuv else _apply_maps_to_bgr
        output = apply_maps(ops, compositing.FusionMaps(*_split_channels(maps, 4)), visible)
    else:
        change = (ops.run_model(thermal, canvas).clip(0, 255) - canvas) * weights
        output = visible + _restore_roi(ops, change, inputs)
    if spec.is_letterboxed:
        output = _letterbox_image(ops, spec, output.clip(0, 255), inputs)
    if spec.fused_format == "bgr":
        return ops.permute(_round_and_clip(ops, output), 0, 2, 3, 1)
    return _to_nv12(ops, spec, output)


def _restore_roi(ops: GraphOperators, canvas: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return a full frame that has `canvas` at the ROI, and is zero elsewhere."""
    frame = _gather(ops, canvas, inputs["roi_rows"], inputs["roi_columns"])
    return frame * (inputs["row_mask"] * inputs["column_mask"])


def _letterbox_image(
    ops: GraphOperators, spec: GraphSpec, image: Tensor, inputs: Mapping[str, Tensor]
) -> Tensor:
    resized = ops.grid_sample(image, inputs["output_rows"] + inputs["output_columns"])
    mask = inputs["output_row_mask"] * inputs["output_column_mask"]
    channels = zip(_split_channels(resized, 3), BT601.black_yuv, strict=True)
    if not spec.is_fused_in_yuv:
        return resized * mask
    return ops.concat([(plane - black) * mask + black for plane, black in channels], 1)


def _gather(ops: GraphOperators, image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return ops.take(ops.take(image, rows, 2), columns, 3)


def _split_channels(image: Tensor, channel_count: int) -> list[Tensor]:
    return [image[:, channel : channel + 1] for channel in range(channel_count)]


def _round_and_clip(ops: GraphOperators, tensor: Tensor) -> Tensor:
    """Round `tensor` half up, and clip it to the uint8 range."""
    return ops.floor(tensor + 0.5).clip(0, 255)


def _sum_weighted_channels(image: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the sum of the three channels of `image`, multiplied by `weights`.

    This is not a matrix product, which a GPU would compute with a 10-bit mantissa.
    """
    terms = [
        plane * weight for plane, weight in zip(_split_channels(image, 3), weights, strict=True)
    ]
    return terms[0] + terms[1] + terms[2]


def _load_visible(ops: GraphOperators, spec: GraphSpec, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the visible input as BGR, or as YUV 4:4:4 if `spec.is_fused_in_yuv`."""
    if spec.visible_format != "nv12":
        image = ops.permute(inputs[spec.visible_format], 0, 3, 1, 2)
        return image if spec.visible_format == "bgr" else ops.concat([image] * 3, 1)
    luma, chroma = _split_nv12(ops, inputs["nv12"])
    chroma = ops.upsample_2x(chroma)
    y_gain, u_gain, v_gain, offset = (inputs["colors"][row : row + 1] for row in range(4))
    converted = luma * y_gain + chroma[:, :1] * u_gain + chroma[:, 1:] * v_gain + offset
    return _round_and_clip(ops, converted)


def _load_thermal(ops: GraphOperators, spec: GraphSpec, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the thermal input, mapped to 0-255 through the LUT `inputs["levels"]`."""
    samples = ops.cast_to_int(ops.permute(inputs["ir"], 0, 3, 1, 2))
    if spec.is_raw:
        samples = samples[:, :1] + samples[:, 1:] * 256
    return ops.take(inputs["levels"], samples, 0)


def _warp_thermal(ops: GraphOperators, thermal: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """Sample `thermal` at the interpolated nodes of `inputs["grid"]`, with the maps' padding."""
    grid = ops.interpolate_nodes(inputs["grid"], GRID_STEP_PX)
    grid = _gather(ops, grid, inputs["map_rows"], inputs["map_columns"])
    return _round_and_clip(ops, ops.grid_sample(thermal, ops.permute(grid, 0, 2, 3, 1)))


def _compute_luma(ops: GraphOperators, bgr: Tensor) -> Tensor:
    return _round_and_clip(ops, _sum_weighted_channels(bgr, (29 / 256, 150 / 256, 77 / 256)))


def _compute_maps(
    ops: GraphOperators,
    spec: GraphSpec,
    thermal: Tensor,
    canvas: Tensor,
    weights: Tensor,
    inputs: Mapping[str, Tensor],
) -> Tensor:
    """Return the four `FusionMaps` as channels, upsampled to the size of `canvas`."""
    factor = spec.downscale_factor or 1
    luma = canvas[:, :1] if spec.is_fused_in_yuv else _compute_luma(ops, canvas)
    # Gathering these rows and columns replicates the last ones of the ROI, as the CPU does.
    padding = inputs["map_rows"], inputs["map_columns"]
    # The epsilon stops floating-point error from rounding an exact half down.
    luma = _gather(ops, _round_and_clip(ops, ops.average_pool(luma, factor) + 1e-3), *padding)
    if spec.is_fused_in_yuv:
        limited_luma = luma.clip(LIMITED_RANGE_BLACK, LIMITED_RANGE_WHITE)
        luma = _round_and_clip(ops, (limited_luma - LIMITED_RANGE_BLACK) * (255 / 219))
    cells = ops.predict_coefficients(thermal, luma)
    coefficients = ops.upsample_bilinear(cells, compositing.CELL_SIZE_PX)
    style = compositing.TINT_HIGHLIGHT if spec.has_tint else compositing.DEFAULT_HIGHLIGHT
    maps = compositing.compute_maps(
        thermal, luma, _split_channels(coefficients, compositing.COEFFICIENT_COUNT), style
    )
    weighted_maps = ops.concat(maps, 1) * weights
    if factor == 1:
        return weighted_maps
    return ops.upsample_bilinear(_gather(ops, weighted_maps, *padding), factor)


def _apply_maps_to_bgr(ops: GraphOperators, maps: compositing.FusionMaps, bgr: Tensor) -> Tensor:
    luma = _compute_luma(ops, bgr)
    channels = zip(_split_channels(bgr, 3), compositing.HIGHLIGHT_CHROMA_BGR, strict=True)
    return ops.concat(
        [compositing.apply_maps(maps, plane, luma, chroma) for plane, chroma in channels], 1
    )


def _apply_maps_to_yuv(ops: GraphOperators, maps: compositing.FusionMaps, yuv: Tensor) -> Tensor:
    luma, *chroma_planes = _split_channels(yuv, 3)
    luma_delta = (
        maps.luma_gain * (luma - LIMITED_RANGE_BLACK)
        + maps.offset * compositing.LIMITED_RANGE_SCALE
    )
    planes = [(luma + luma_delta).clip(LIMITED_RANGE_BLACK, LIMITED_RANGE_WHITE)]
    for plane, highlight in zip(chroma_planes, compositing.HIGHLIGHT_CHROMA_UV, strict=True):
        planes.append(
            plane - maps.desaturation * (plane - NEUTRAL_CHROMA) + maps.opacity * highlight
        )
    return ops.concat(planes, 1)


def _to_nv12(ops: GraphOperators, spec: GraphSpec, image: Tensor) -> Tensor:
    """Convert `image`, which is YUV if `spec.is_fused_in_yuv` and otherwise BGR, to BT.601 NV12."""
    if spec.is_fused_in_yuv:
        luma = image[:, :1]
        chroma = ops.average_pool(image[:, 1:], 2)
    else:
        luma = _sum_weighted_channels(image, Y_FROM_BGR) + LIMITED_RANGE_BLACK
        subsampled = image[:, :, ::2, ::2]  # OpenCV uses the top left pixel of each 2x2 block.
        chroma_planes = [_sum_weighted_channels(subsampled, row) for row in CHROMA_FROM_BGR]
        chroma = ops.concat(chroma_planes, 1) + NEUTRAL_CHROMA
    return _round_and_clip(ops, _join_nv12(ops, luma, chroma))


def _split_nv12(ops: GraphOperators, nv12: Tensor) -> tuple[Tensor, Tensor]:
    """Split the NHWC tensor `nv12` into NCHW luma and half-size, two-channel chroma."""
    thirds = ops.reshape(nv12, 3, -1, 0, 1)
    luma = ops.reshape(thirds[:2], 1, -1, 0, 1)
    chroma = ops.reshape(thirds[2:], 1, 0, -1, 2)
    return ops.permute(luma, 0, 3, 1, 2), ops.permute(chroma, 0, 3, 1, 2)


def _join_nv12(ops: GraphOperators, luma: Tensor, chroma: Tensor) -> Tensor:
    """Pack `luma` and `chroma` into one NV12 tensor. This is the inverse of `_split_nv12`."""
    interleaved = ops.reshape(ops.permute(chroma, 0, 2, 3, 1), 1, 0, -1, 1)
    return ops.concat([ops.permute(luma, 0, 2, 3, 1), interleaved], 1)
