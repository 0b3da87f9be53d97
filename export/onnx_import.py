"""Import of user-supplied ONNX fusion models, wrapped in the uint8 interface of a bundle."""

import logging
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.compose
import onnx.parser
import onnx.version_converter

from duskfuse.calibration.onnx_utils import copy_model, iter_activations
from duskfuse.export.bundle_builder import build_bundle
from duskfuse.export.lint import ONNX_OPSET_VERSION
from duskfuse.runtime.cameras.sources.demo import render_demo_frame
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import Image, resize_image
from duskfuse.runtime.inference.backends.cpu import open_session
from duskfuse.runtime.inference.bundle import Bundle, BundleManifest
from duskfuse.runtime.inference.onnx_files import get_graph_inputs

log = logging.getLogger(__name__)

INFRARED_NAME_PATTERN = re.compile(r"(?<![a-z])(ir|inf|infra(red)?|therm(al)?|lwir)(?![a-z])", re.I)
CANDIDATE_STRIDES_PX = (1, 2, 4, 8, 16, 32, 64)
# An output value is out of range if it lies this many gray levels outside 0-255.
MAX_INTENSITY_OVERSHOOT = 96
MAX_OUT_OF_RANGE_FRACTION = 0.1
# An output whose peak-to-peak range is below this many gray levels is considered constant.
MIN_OUTPUT_INTENSITY_RANGE = 4
# The thermal and visible channel counts for each channel count of a stacked input.
STACKED_CHANNEL_SPLITS: dict[Any, tuple[int, int]] = {2: (1, 1), 4: (1, 3), 6: (3, 3)}

# These fragments of `_format_wrapper_graph` are in ONNX text syntax. Their tensor names are stored
# in exported graphs. The first two produce `grey` and `colour`, the resized or padded NHWC inputs.
PAD_TO_STRIDE_NODES = """
    missing = Sub(strides, ones)
    over = Add(size, missing)
    count = Div(over, strides)
    padded_size = Mul(count, strides)
    after = Sub(padded_size, size)
    pads = Concat<axis = 0>(zeros, after)
    grey = Pad<mode = "edge">(ir_float, pads)
    colour = Pad<mode = "edge">(bgr_float, pads)
"""
RESIZE_TO_FIXED_NODES = """
    ir_planes = Transpose<perm = [0, 3, 1, 2]>(ir_float)
    bgr_planes = Transpose<perm = [0, 3, 1, 2]>(bgr_float)
    grey_size = Add(grey_planes, fixed_sides)
    colour_size = Add(colour_planes, fixed_sides)
    fixed_grey = Resize<mode = "linear">(ir_planes, , , grey_size)
    fixed_colour = Resize<mode = "linear">(bgr_planes, , , colour_size)
    grey = Transpose<perm = [0, 2, 3, 1]>(fixed_grey)
    colour = Transpose<perm = [0, 2, 3, 1]>(fixed_colour)
"""
# Only the residual (output minus visible input) is resized, which preserves visible detail.
RESTORE_SIZE_NODES = """
    change = Sub(picture, colour)
    change_planes = Transpose<perm = [0, 3, 1, 2]>(change)
    planes_size = Gather(size, planes_order)
    whole_change = Resize<mode = "linear">(change_planes, , , planes_size)
    changed = Add(bgr_planes, whole_change)
    cropped = Transpose<perm = [0, 2, 3, 1]>(changed)
"""

# The values that represent black and white.
ValueRange = tuple[float, float]


class ShapeConstraints(NamedTuple):
    """The input sizes that a model accepts, and the channel count of its output.

    Attributes:
        stride_px: The height and width must be multiples of this value.
        fixed_size_hw: The only accepted height and width, or None if they are dynamic.
        output_channel_count: 1 for luma or 3 for RGB.
    """

    stride_px: int
    fixed_size_hw: list[int] | None
    output_channel_count: int


def build_bundle_from_onnx(
    model: onnx.ModelProto,
    name: str,
    levels: ValueRange,
    ir_input: str | None = None,
    out_levels: ValueRange | None = None,
) -> Bundle:
    """Wrap a float ONNX fusion model in the uint8 interface, and build a bundle from it.

    Args:
        model: Takes two float32 images, each luma or RGB, as two inputs or as one stacked input.
            Its first output is the fused image. It is not modified.
        name: The bundle's name.
        levels: The input values that represent black and white.
        ir_input: The name of the infrared input, or "first" or "last" for a stacked input. It may
            be None if an input's name indicates infrared, or if the stacking order has no effect.
        out_levels: The output values that represent black and white. The default is `levels`.

    Raises:
        InputError: The model's opset, inputs, output or operators are not supported, the infrared
            input is ambiguous, or the output does not match `out_levels`.
        GateError: An exported graph fails the accuracy check.
    """
    out_levels = out_levels or levels
    model = _convert_opset(copy_model(model))
    if len(get_graph_inputs(model)) == 1:
        ir_input = _split_stacked_input(model, ir_input)
    thermal_input, visible_input = _identify_inputs(model, ir_input)
    is_thermal_channels_last, thermal_channel_count = _get_channel_layout(thermal_input)
    is_channels_last, visible_channel_count = _get_channel_layout(visible_input)
    if is_thermal_channels_last != is_channels_last:
        raise InputError(
            f"One of the inputs {thermal_input.name} and {visible_input.name} is NCHW and the "
            "other is NHWC. Export the model with the same layout for both."
        )
    declared_shape = [dimension.dim_value for dimension in visible_input.type.tensor_type.shape.dim]
    declared_size_hw = declared_shape[1:3] if is_channels_last else declared_shape[2:]

    # The declared shapes are removed so that ONNX Runtime accepts other sizes during probing.
    del model.graph.value_info[:], model.graph.output[1:]
    io_tensors = thermal_input, visible_input, model.graph.output[0]
    for tensor in io_tensors:
        tensor.type.tensor_type.ClearField("shape")
    channel_counts = {
        thermal_input.name: thermal_channel_count,
        visible_input.name: visible_channel_count,
    }
    constraints = _probe_shape_constraints(
        model, channel_counts, is_channels_last, declared_size_hw
    )

    wrapper_text = _format_wrapper_graph(
        constraints,
        levels,
        out_levels,
        is_channels_last,
        thermal_channel_count,
        visible_channel_count,
    )
    io_names = [tensor.name for tensor in io_tensors]
    wrapped_model = _embed_model(model, io_names, onnx.parser.parse_graph(wrapper_text), name)
    session = open_session(wrapped_model.SerializeToString(), 1)

    def run_reference(thermal: Image, visible: Image) -> Image:
        return session.run(None, {"ir": thermal[None, ..., None], "bgr": visible[None]})[0][0]

    _check_output_range(wrapped_model, out_levels)
    return build_bundle(BundleManifest(name=name), wrapped_model, run_reference)


def _convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.version_converter.convert_version(model, ONNX_OPSET_VERSION)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"Cannot convert the model's opset ({summarize_error(error)}). "
            f"Export the model at opset {ONNX_OPSET_VERSION}."
        ) from None


def _identify_inputs(model: onnx.ModelProto, ir_input: str | None) -> list[onnx.ValueInfoProto]:
    """Return the thermal and the visible input of `model`, in that order."""
    inputs = get_graph_inputs(model)
    names = [tensor.name for tensor in inputs]
    if len(inputs) != 2:
        raise InputError(
            f"The model has the inputs {names}; expected two inputs, or one that stacks both "
            "images."
        )
    is_thermal = [
        name == ir_input if ir_input else bool(INFRARED_NAME_PATTERN.search(name)) for name in names
    ]
    if sum(is_thermal) != 1:
        raise InputError(
            f"Cannot determine which of the inputs {names} is infrared. Pass its name as "
            "--ir-input."
        )
    return inputs if is_thermal[0] else inputs[::-1]


def _get_channel_layout(tensor: onnx.ValueInfoProto) -> tuple[bool, int]:
    """Return whether `tensor` is channels-last, and its channel count."""
    tensor_type = tensor.type.tensor_type
    shape = [dimension.dim_value for dimension in tensor_type.shape.dim]
    if tensor_type.elem_type == onnx.TensorProto.FLOAT and len(shape) == 4:
        for axis in (1, 3):
            if shape[axis] in (1, 3):
                return axis == 3, shape[axis]
    raise InputError(
        f"The input {tensor.name} must be a float32 NCHW or NHWC tensor with 1 or 3 channels."
    )


def _split_stacked_input(model: onnx.ModelProto, ir_position: str | None) -> str:
    """Replace the only input of `model` with two inputs and a Concat node, in place.

    `ir_position` is "first", "last" or None. Return the name of the new thermal input.
    """
    (stacked_input,) = get_graph_inputs(model)
    tensor_type = stacked_input.type.tensor_type
    shape = [
        dimension.dim_value or dimension.dim_param or None for dimension in tensor_type.shape.dim
    ]
    channel_axes = [
        axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in STACKED_CHANNEL_SPLITS
    ]
    if not channel_axes:
        raise InputError(
            f"The model's only input, {stacked_input.name}, has the shape {shape}; expected NCHW "
            "or NHWC with 2, 4 or 6 stacked channels."
        )
    axis = channel_axes[0]
    is_order_irrelevant = ir_position is None and _is_order_invariant(model, shape, axis)
    if ir_position not in ("first", "last") and not is_order_irrelevant:
        raise InputError(
            f"The input {stacked_input.name} stacks both images. Specify the position of the "
            "infrared channels with --ir-input first or --ir-input last."
        )

    input_names = ["stacked/ir", "stacked/visible"]
    concat_inputs = input_names[::-1] if ir_position == "last" else input_names
    concat_node = onnx.helper.make_node("Concat", concat_inputs, [stacked_input.name], axis=axis)
    model.graph.node.insert(0, concat_node)
    element_type = tensor_type.elem_type
    model.graph.input.remove(stacked_input)
    for name, channel_count in zip(input_names, STACKED_CHANNEL_SPLITS[shape[axis]], strict=True):
        input_shape = [*shape[:axis], channel_count, *shape[axis + 1 :]]
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, element_type, input_shape)
        )
    return "stacked/ir"


def _is_order_invariant(
    model: onnx.ModelProto, declared_shape: list[Any], channel_axis: int
) -> bool:
    """Return whether swapping the two images in the stacked input leaves the output unchanged."""
    shape = [1, *(length if isinstance(length, int) else 64 for length in declared_shape[1:])]
    images = np.random.default_rng(0).random(shape, np.float32)
    session = open_session(model.SerializeToString(), 1)
    input_name = get_graph_inputs(model)[0].name
    # ONNX Runtime's exceptions have no common base class.
    with suppress(Exception):
        swapped_images = np.roll(images, shape[channel_axis] // 2, channel_axis)
        output = session.run(None, {input_name: images})[0]
        swapped_output = session.run(None, {input_name: swapped_images})[0]
        # Four channels are a luma and an RGB image, which are not interchangeable.
        return shape[channel_axis] != 4 and np.allclose(output, swapped_output, atol=1e-5)
    return False


def _probe_shape_constraints(
    model: onnx.ModelProto,
    channel_counts: dict[str, int],
    is_channels_last: bool,
    declared_size_hw: list[int],
) -> ShapeConstraints:
    """Find the accepted sizes by running `model`, because many that declare a size accept any.

    `channel_counts` is keyed by input name. A dynamic dimension in `declared_size_hw` is 0.
    """

    def make_shape(channel_count: int, size_hw: list[int]) -> tuple[int, ...]:
        return (1, *size_hw, channel_count) if is_channels_last else (1, channel_count, *size_hw)

    session = open_session(model.SerializeToString(), 1)
    candidates: list[tuple[int, list[int] | None]] = [
        (stride_px, None) for stride_px in CANDIDATE_STRIDES_PX
    ]
    if all(declared_size_hw):
        candidates.append((1, declared_size_hw))
    for stride_px, fixed_size_hw in candidates:
        size_hw = fixed_size_hw or [64 + stride_px, 128 + stride_px]
        feed = {
            name: np.zeros(make_shape(channel_count, size_hw), np.float32)
            for name, channel_count in channel_counts.items()
        }
        with suppress(Exception):
            output = session.run(None, feed)[0]
            for output_channel_count in (1, 3):
                if output.shape != make_shape(output_channel_count, size_hw):
                    continue
                if fixed_size_hw:
                    log.warning(
                        "The model accepts only %dx%d, so its inputs are resized to that size.",
                        *fixed_size_hw[::-1],
                    )
                return ShapeConstraints(stride_px, fixed_size_hw, output_channel_count)
    raise InputError(
        "The model does not return an image of the same size as its inputs. Export it with a "
        "batch size of 1 and with the fused image as its first output."
    )


def _embed_model(
    model: onnx.ModelProto, io_names: list[str], wrapper: onnx.GraphProto, graph_name: str
) -> onnx.ModelProto:
    """Return `wrapper` with the nodes of `model` inserted between its tensors A, B and Y.

    `io_names` are the thermal input, visible input and output of `model`.
    """
    inner_graph = onnx.compose.add_prefix_graph(model.graph, "model/")
    prefixed_names = [f"model/{name}" for name in io_names]
    replacements = dict(zip(("A", "B", "Y"), prefixed_names, strict=True))
    for node in wrapper.node:
        for names in (node.input, node.output):
            names[:] = [replacements.get(name, name) for name in names]
    # ONNX requires topological order, so the model precedes the first node that reads its output.
    insert_index = next(
        index for index, node in enumerate(wrapper.node) if prefixed_names[2] in node.input
    )
    nodes = [*wrapper.node[:insert_index], *inner_graph.node, *wrapper.node[insert_index:]]
    initializers = [*wrapper.initializer, *inner_graph.initializer]
    graph = onnx.helper.make_graph(nodes, graph_name, wrapper.input, wrapper.output, initializers)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def _check_output_range(wrapped_model: onnx.ModelProto, out_levels: ValueRange) -> None:
    """Raise `InputError` if the model's output is nearly constant or far outside `out_levels`.

    With a wrong range, the output would clip to white or black and still pass every other check.
    """
    thermal = resize_image(render_demo_frame(20, is_thermal=True), (160, 128))
    visible = resize_image(render_demo_frame(20, is_thermal=False), (160, 128))
    pairs = [(thermal, visible), (~thermal, ~visible)]
    # `y_levels` is the model's output scaled to 0-255, before clipping.
    activations = iter_activations(wrapped_model, ["y_levels"], pairs)
    intensities = np.array([tensors["y_levels"] for tensors in activations])
    # The comparison is negated so that NaN counts as out of range.
    is_out_of_range = ~(np.abs(intensities - 127.5) < 127.5 + MAX_INTENSITY_OVERSHOOT)
    if (
        np.mean(is_out_of_range) > MAX_OUT_OF_RANGE_FRACTION
        or np.ptp(intensities) < MIN_OUTPUT_INTENSITY_RANGE
    ):
        black, white = out_levels
        low, high = np.array([intensities.min(), intensities.max()]) * (white - black) / 255 + black
        raise InputError(
            f"The model's output ranges from {low:.3g} to {high:.3g}, but the expected range is "
            f"{black:g} to {white:g}. Set --levels, and also --out-levels if the output range "
            "differs from the input range."
        )


def _format_wrapper_graph(
    constraints: ShapeConstraints,
    levels: ValueRange,
    out_levels: ValueRange,
    is_channels_last: bool,
    thermal_channel_count: int,
    visible_channel_count: int,
) -> str:
    """Return the pre- and postprocessing graph in ONNX text syntax.

    A and B are placeholders for the model's thermal and visible inputs, and Y for its output.
    """
    black, white = map(float, levels)
    out_black, out_white = map(float, out_levels)
    stride_px, fixed_size_hw, output_channel_count = constraints
    if is_channels_last:
        input_permutation = output_permutation = "0, 1, 2, 3"
    else:
        input_permutation = "0, 3, 1, 2"
        output_permutation = "0, 2, 3, 1"
    # The Gather nodes convert between BGR and RGB. A luma output keeps the visible chroma.
    if visible_channel_count == 3:
        visible_expression = "Gather<axis = 3>(colour, reverse)"
    else:
        visible_expression = "Identity(luma)"
    if output_channel_count == 3:
        output_expression = "Gather<axis = 3>(y_levels, reverse)"
    else:
        output_expression = "Add(chroma, y_levels)"
    return f"""
    wrapper (uint8[1, height, width, 1] ir, uint8[1, height, width, 3] bgr)
        => (uint8[1, height, width, 3] fused)
    <
        int64[4] strides = {{1, {stride_px}, {stride_px}, 1}}, int64[4] ones = {{1, 1, 1, 1}},
        int64[4] zeros = {{0, 0, 0, 0}}, int64[1] channel = {{3}}, int64[3] reverse = {{2, 1, 0}},
        float[3] luma_weights = {{0.114, 0.587, 0.299}}, float dark = {{0}}, float bright = {{255}},
        float gain = {{{(white - black) / 255:.12f}}}, float black = {{{black:.12f}}},
        float out_gain = {{{(out_white - out_black) / 255:.12f}}},
        float out_black = {{{out_black:.12f}}},
        int64[4] planes_order = {{0, 3, 1, 2}},
        int64[4] fixed_sides = {{0, 0, {", ".join(map(str, fixed_size_hw or (0, 0)))}}},
        int64[4] grey_planes = {{1, 1, 0, 0}}, int64[4] colour_planes = {{1, 3, 0, 0}}
    > {{
        ir_float = Cast<to = 1>(ir)
        bgr_float = Cast<to = 1>(bgr)
        size = Shape(bgr_float)
        {RESIZE_TO_FIXED_NODES if fixed_size_hw else PAD_TO_STRIDE_NODES}
        weighted = Mul(colour, luma_weights)
        luma = ReduceSum(weighted, channel)

        a = Concat<axis = 3>({", ".join(["grey"] * thermal_channel_count)})
        a_scaled = Mul(a, gain)
        a_ready = Add(a_scaled, black)
        A = Transpose<perm = [{input_permutation}]>(a_ready)
        b = {visible_expression}
        b_scaled = Mul(b, gain)
        b_ready = Add(b_scaled, black)
        B = Transpose<perm = [{input_permutation}]>(b_ready)

        y = Transpose<perm = [{output_permutation}]>(Y)
        y_shifted = Sub(y, out_black)
        y_levels = Div(y_shifted, out_gain)
        chroma = Sub(colour, luma)
        picture = {output_expression}
        {RESTORE_SIZE_NODES if fixed_size_hw else "cropped = Slice(picture, zeros, size)"}
        rounded = Round(cropped)
        clipped = Clip(rounded, dark, bright)
        fused = Cast<to = 2>(clipped)
    }}"""
