"""CPU kernels that mirror `compositing.py`, in one pass over the output.

Each row of the maps is computed in floats at the thermal image's resolution. It is then upsampled
and applied in 16-bit fixed point. The steps are separate loops over one row, which stays in the
cache, so that LLVM can vectorize each at its own width.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int16, uint8, uint64
from numba.extending import intrinsic

from duskfuse.runtime.core.image_ops import Array, Image
from duskfuse.runtime.core.jit import jit_kernel
from duskfuse.runtime.core.yuv import LIMITED_RANGE_BLACK, LIMITED_RANGE_WHITE, NEUTRAL_CHROMA
from duskfuse.runtime.inference.backends.feature_kernels import convert_bgr_to_luma, copy_row
from duskfuse.runtime.inference.compositing import (
    CELL_SIZE_PX,
    COEFFICIENT_COUNT,
    FULL_HIGHLIGHT_HEAT,
    GLARE_FULL_LUMA,
    GLARE_START_LUMA,
    HIGHLIGHT_CHROMA_BGR,
    HIGHLIGHT_CHROMA_UV,
    HIGHLIGHT_LUMA_PER_HEAT,
    HIGHLIGHT_MIN_LUMA,
    LIMITED_RANGE_SCALE,
    MAX_HEAT,
)

# The rows of an array of maps are in the order of `FusionMaps`.
LUMA_GAIN, OFFSET, DESATURATION, OPACITY = range(4)
MAP_COUNT = 4
# The high half of a factor times an intensity shifted by `INTENSITY_SHIFT` has `DELTA_BITS`
# fractional bits, as the offset has. Twice the difference of two values still fits in int16.
FACTOR_SCALE = 1 << 13
INTENSITY_SHIFT = 7
DELTA_BITS = 4
MAX_OFFSET = 500  # A larger offset saturates the output at any luma and gain.
# This rounds a delta to the nearest level, and makes up for the truncation of its products.
DELTA_ROUNDING = (1 << DELTA_BITS) // 2 + 1
SHIFTED_HIGHLIGHT_BGR = tuple(round(value * 2**INTENSITY_SHIFT) for value in HIGHLIGHT_CHROMA_BGR)


@intrinsic
def _multiply_high(_context: Any, _first: Any, _second: Any) -> Any:
    """Return the high half of the product of two int16. LLVM vectorizes only this exact form."""

    def generate_code(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        int32_type = ir.IntType(32)
        product = builder.mul(*(builder.sext(argument, int32_type) for argument in arguments))
        return builder.trunc(builder.lshr(product, int32_type(16)), ir.IntType(16))

    return int16(int16, int16), generate_code


@jit_kernel
def _clip(value: float, high: float) -> float:
    return min(max(value, float32(0)), float32(high))


@jit_kernel
def _to_fixed_point(value: float) -> int:
    return int16(np.int32(np.rint(value)))


@jit_kernel
def _upsample_cell_row(cells: Array, output: Array) -> None:
    """Upsample `cells` linearly into `output`, which starts half a cell left of the image."""
    output[:CELL_SIZE_PX] = cells[0]
    output[CELL_SIZE_PX * len(cells) :] = cells[-1]
    inner = output[CELL_SIZE_PX:]
    for index in range(len(cells) - 1):
        start, slope = cells[index], cells[index + 1] - cells[index]
        for x in range(CELL_SIZE_PX):
            inner[index * CELL_SIZE_PX + x] = start + slope * float32((x + 0.5) / CELL_SIZE_PX)


@jit_kernel
def _load_cell_rows(cells: Array, row: int, upper: Array, slope: Array) -> None:
    """Upsample `row` of `cells` into `upper`, and the next row minus that one into `slope`."""
    for channel in range(COEFFICIENT_COUNT):
        upper_row, slope_row = upper[channel], slope[channel]
        _upsample_cell_row(cells[channel, max(row, 0)], upper_row)
        _upsample_cell_row(cells[channel, min(row + 1, cells.shape[1] - 1)], slope_row)
        for x in range(len(slope_row)):
            slope_row[x] -= upper_row[x]


@jit_kernel
def _compute_map_row(
    thermal: Image,
    luma: Image,
    upper: Array,
    slope: Array,
    fraction: float,
    style: tuple[float, float],
    weights: Array,
    offset_scale: float,
    maps: Array,
) -> None:
    """Write one row of `compositing.compute_maps`, times `weights`, to `maps` in fixed point.

    The row's coefficients are `upper + fraction * slope`. `offset_scale` converts gray levels to
    the output's range in fixed point.
    """
    luma_gain_map, offset_map = maps[LUMA_GAIN], maps[OFFSET]
    desaturation_map, opacity_map = maps[DESATURATION], maps[OPACITY]
    highlight_gain, max_opacity = style

    def get_coefficient(channel: int, x: int) -> float:
        column = uint64(x + CELL_SIZE_PX // 2)
        return upper[channel, column] + fraction * slope[channel, column]

    for x in range(len(thermal)):
        intensity = float32(thermal[x])
        headroom = float32(GLARE_FULL_LUMA) - float32(luma[x])
        blend_weight = _clip(headroom * float32(1 / (GLARE_FULL_LUMA - GLARE_START_LUMA)), 1)
        luma_scale = get_coefficient(1, x) * blend_weight + float32(1)
        chroma_scale = _clip(luma_scale * float32(2), 1)
        offset = (get_coefficient(0, x) * intensity + get_coefficient(2, x)) * blend_weight

        heat = _clip(intensity - get_coefficient(3, x), MAX_HEAT)
        silhouette = _clip(heat * float32(1 / FULL_HIGHLIGHT_HEAT), 1)
        opacity = _clip(get_coefficient(4, x) * highlight_gain, max_opacity) * silhouette
        highlight_luma = heat * float32(HIGHLIGHT_LUMA_PER_HEAT) + float32(HIGHLIGHT_MIN_LUMA)
        transparency = float32(1) - opacity
        offset += (highlight_luma - offset) * opacity
        offset = min(max(offset, float32(-MAX_OFFSET)), float32(MAX_OFFSET))

        weight = weights[x]
        scale = weight * float32(FACTOR_SCALE)
        luma_gain_map[x] = _to_fixed_point((luma_scale * transparency - float32(1)) * scale)
        offset_map[x] = _to_fixed_point(offset * weight * offset_scale)
        desaturation_map[x] = _to_fixed_point((float32(1) - chroma_scale * transparency) * scale)
        opacity_map[x] = _to_fixed_point(opacity * scale)


@jit_kernel
def _get_upsampling_weight(phase: int, factor: int) -> int:
    """Return the weight of the later of two samples, for `_interpolate`.

    `phase` is the output's position modulo `factor`, after a shift by half of `factor`, rounded up.
    """
    return int16(((phase + 0.5 - (factor + 1) // 2) / factor + 0.5) * 2**15)


@jit_kernel
def _interpolate(start: int, end: int, weight: int) -> int:
    return int16(start + _multiply_high(int16(int16(end - start) * int16(2) + int16(1)), weight))


@jit_kernel
def _upsample_segments(padded_row: Array, factor: int, output: Array) -> None:
    for index in range(len(padded_row) - 1):
        start, end = padded_row[index], padded_row[index + 1]
        for phase in range(factor):
            weight = _get_upsampling_weight(phase, factor)
            output[uint64(index * factor + phase)] = _interpolate(start, end, weight)


@jit_kernel
def _upsample_map_rows(maps: Array, factor: int, padded_row: Array, output: Array) -> None:
    """Upsample each row of `maps` by `factor`. `output` starts `(factor + 1) // 2` pixels early."""
    inner = padded_row[1:-1]
    for index in range(MAP_COUNT):
        output_row = output[index]
        copy_row(maps[index], inner)
        padded_row[0], padded_row[-1] = inner[0], inner[-1]
        # LLVM vectorizes the loop only if the factor is a compile-time constant.
        if factor == 2:
            _upsample_segments(padded_row, 2, output_row)
        elif factor == 3:
            _upsample_segments(padded_row, 3, output_row)
        elif factor == 4:
            _upsample_segments(padded_row, 4, output_row)
        else:
            _upsample_segments(padded_row, factor, output_row)


@jit_kernel
def _interpolate_map_rows(upper: Array, lower: Array, shift: int, weight: int, maps: Array) -> None:
    for index in range(MAP_COUNT):
        upper_row, lower_row, output_row = upper[index, shift:], lower[index, shift:], maps[index]
        for x in range(len(output_row)):
            output_row[x] = _interpolate(upper_row[x], lower_row[x], weight)


@jit_kernel
def _scale_intensity(intensity: int, factor: int) -> int:
    """Return `intensity` times the fixed-point `factor`, with `DELTA_BITS` fractional bits."""
    return _multiply_high(int16(int16(intensity) << INTENSITY_SHIFT), factor)


@jit_kernel
def _add_delta(intensity: int, delta: int, low: int, high: int) -> int:
    total = int16(intensity + int16(int16(delta + int16(DELTA_ROUNDING)) >> DELTA_BITS))
    return uint8(min(max(total, int16(low)), int16(high)))


@jit_kernel
def _apply_maps_to_bgr(maps: Array, visible: Image, luma: Image, fused: Image) -> None:
    """`maps` is overwritten."""
    luma_gains, gray_deltas = maps[LUMA_GAIN], maps[OFFSET]
    desaturations, opacities = maps[DESATURATION], maps[OPACITY]
    for x in range(len(luma)):
        gray_deltas[x] += _scale_intensity(luma[x], int16(luma_gains[x] + desaturations[x]))
    for x in range(len(luma)):
        gray_delta, desaturation, opacity = gray_deltas[x], desaturations[x], opacities[x]
        for channel, highlight in enumerate(SHIFTED_HIGHLIGHT_BGR):
            intensity = visible[3 * x + channel]
            delta = int16(gray_delta + _multiply_high(opacity, int16(highlight)))
            delta = int16(delta + _scale_intensity(intensity, int16(-desaturation)))
            fused[3 * x + channel] = _add_delta(intensity, delta, 0, 255)


@jit_kernel
def _apply_maps_to_luma(maps: Array, luma: Image) -> None:
    """Update `luma` in place. It has limited range, and so do the offsets in `maps`."""
    luma_gains, offsets = maps[LUMA_GAIN], maps[OFFSET]
    for x in range(len(offsets)):
        intensity = luma[x]
        delta = _scale_intensity(int16(intensity - int16(LIMITED_RANGE_BLACK)), luma_gains[x])
        luma[x] = _add_delta(
            intensity, int16(delta + offsets[x]), LIMITED_RANGE_BLACK, LIMITED_RANGE_WHITE
        )


@jit_kernel
def _average_quads(upper: Array, lower: Array, means: Array) -> None:
    for x in range(len(means)):
        total = int16(upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1])
        means[x] = total >> 2


@jit_kernel
def _apply_maps_to_chroma(chroma_maps: Array, highlight: float, chroma: Image) -> None:
    """Update `chroma` in place. `chroma_maps` are its desaturation and its opacity."""
    desaturations, opacities = chroma_maps[0], chroma_maps[1]
    shifted_highlight = int16(highlight * 2**INTENSITY_SHIFT)
    for x in range(len(opacities)):
        removed = _scale_intensity(int16(int16(NEUTRAL_CHROMA) - chroma[x]), desaturations[x])
        delta = int16(removed + _multiply_high(opacities[x], shifted_highlight))
        chroma[x] = _add_delta(chroma[x], delta, 0, 255)


@jit_kernel
def apply_coefficients(
    thermal: Image,
    visible: Image,
    roi: tuple[int, int, int, int],
    is_bgr: bool,
    downscale_factor: int,
    luma: Image,
    cells: Array,
    style: tuple[float, float],
    strength: float,
    alpha_mask: Image,
    fused: Image,
    u: Image,
    v: Image,
    start_row_pair: int,
    stop_row_pair: int,
) -> None:
    """Compute the maps from the network's coefficients, and apply them to a range of row pairs.

    Args:
        thermal: The first six arguments are those of `compute_block_features`, after it has run.
        cells: The coefficients, [5, rows, columns].
        style: The fields of a `HighlightStyle`, as float32.
        strength: A factor from 0 to 1 on the maps.
        alpha_mask: Another factor, from 0 to 255, at the size of `thermal`. It may be empty.
        fused: Receives BGR output. As luma it is updated in place, and may be `visible`.
        u: The output's U plane, updated in place. It is ignored if `is_bgr`.
        v: The output's V plane, updated in place. It is ignored if `is_bgr`.
        start_row_pair: The first pair of rows of `roi` to process.
        stop_row_pair: The exclusive end of the range.
    """
    left, top, width, height = roi
    map_height, map_width = thermal.shape
    upper_cells = np.empty((COEFFICIENT_COUNT, (cells.shape[2] + 1) * CELL_SIZE_PX), np.float32)
    cell_slopes = np.empty_like(upper_cells)
    weights = np.full(map_width, strength, np.float32)
    small_maps = np.empty((MAP_COUNT, map_width), np.int16)
    padded_row = np.empty(map_width + 2, np.int16)
    # These two pairs hold the maps of an even and an odd row: of `thermal`, and of the output.
    upsampled_maps = np.empty((2, MAP_COUNT, (map_width + 1) * downscale_factor), np.int16)
    output_maps = np.empty((2, MAP_COUNT, width), np.int16)
    chroma_maps = np.empty((2, width // 2), np.int16)
    luma_row = np.empty(width, np.uint8)

    offset_scale = float32((1 << DELTA_BITS) * (1 if is_bgr else LIMITED_RANGE_SCALE))
    shift = (downscale_factor + 1) // 2
    loaded_cell_row = -2
    next_map_row = (2 * start_row_pair + shift) // downscale_factor - 1
    for y in range(2 * start_row_pair, min(2 * stop_row_pair, height)):
        maps = output_maps[y % 2]
        lower_map_row, phase = divmod(y + shift, downscale_factor)
        last_map_row = y if downscale_factor == 1 else lower_map_row
        for map_row in range(next_map_row, last_map_row + 1):
            map_y = min(max(map_row, 0), map_height - 1)
            cell_row, cell_offset = divmod(map_y - CELL_SIZE_PX // 2, CELL_SIZE_PX)
            if cell_row != loaded_cell_row:
                _load_cell_rows(cells, cell_row, upper_cells, cell_slopes)
                loaded_cell_row = cell_row
            if len(alpha_mask):
                alpha_row = alpha_mask[map_y]
                for x in range(map_width):
                    weights[x] = float32(alpha_row[x]) * float32(strength / 255)
            _compute_map_row(
                thermal[map_y],
                luma[map_y],
                upper_cells,
                cell_slopes,
                float32((cell_offset + 0.5) / CELL_SIZE_PX),
                style,
                weights,
                offset_scale,
                maps if downscale_factor == 1 else small_maps,
            )
            if downscale_factor > 1:
                _upsample_map_rows(
                    small_maps, downscale_factor, padded_row, upsampled_maps[map_row % 2]
                )
        next_map_row = last_map_row + 1
        if downscale_factor > 1:
            upper, lower = (
                upsampled_maps[(lower_map_row - 1) % 2],
                upsampled_maps[lower_map_row % 2],
            )
            weight = _get_upsampling_weight(phase, downscale_factor)
            _interpolate_map_rows(upper, lower, shift, weight, maps)

        if is_bgr:
            visible_row = visible[top + y, 3 * left :]
            if downscale_factor > 1:
                convert_bgr_to_luma(visible_row, luma_row)
            full_size_luma = luma[y] if downscale_factor == 1 else luma_row
            _apply_maps_to_bgr(maps, visible_row, full_size_luma, fused[top + y, 3 * left :])
            continue
        _apply_maps_to_luma(maps, fused[top + y, left:])
        if y % 2:
            for index, name in enumerate((DESATURATION, OPACITY)):
                _average_quads(output_maps[0, name], output_maps[1, name], chroma_maps[index])
            chroma_y = (top + y) // 2
            _apply_maps_to_chroma(chroma_maps, HIGHLIGHT_CHROMA_UV[0], u[chroma_y, left // 2 :])
            _apply_maps_to_chroma(chroma_maps, HIGHLIGHT_CHROMA_UV[1], v[chroma_y, left // 2 :])
