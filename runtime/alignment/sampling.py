"""Bilinear warping by a coarse sampling grid, which is cheap enough to update for every frame."""

import numpy as np
from numba import int32, uint8, uint16, uint32

from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh
from duskfuse.runtime.core.jit import jit_kernel

# Output pixels between grid nodes. The first node is at pixel (0, 0).
GRID_STEP_PX = 1 << 3
# Below this many source pixels per output row, odd rows are the mean of the adjacent rows.
ROW_INTERPOLATION_THRESHOLD = 1 / 3
# Fixed-point units per source pixel.
SUBPIXEL_SCALE = 2048


def compute_grid_size(size: Size) -> Size:
    """Return the numbers of node columns and rows that cover an output image of `size`."""
    return (size[0] - 1) // GRID_STEP_PX + 2, (size[1] - 1) // GRID_STEP_PX + 2


def sample_grid(gray: Image, grid: Array, size: Size) -> Image:
    """Warp `gray` to an image of `size`, replicating the border.

    `grid` has shape (2, rows, columns) and holds each node's x and y coordinates in `gray`.
    """
    warped = np.empty(size[::-1], np.uint8)
    _sample_bilinear(
        _pack_neighbors(gray),
        *get_size_wh(gray),
        np.rint(grid * SUBPIXEL_SCALE).astype(np.int32),
        _can_interpolate_rows(grid),
        warped,
    )
    return warped


def _can_interpolate_rows(grid: Array) -> bool:
    """Return whether `grid` upsamples enough for odd output rows to be averaged, not sampled."""
    center_column = grid.shape[2] // 2
    node_step_px = np.abs(grid[:, 1, center_column] - grid[:, 0, center_column]).sum()
    return bool(node_step_px / GRID_STEP_PX < ROW_INTERPOLATION_THRESHOLD)


@jit_kernel
def _pack_neighbors(gray: Image) -> Array:
    """Pack each pixel's 2x2 neighborhood into a uint32, so that bilinear sampling needs one load.

    The neighborhood extends right and down.
    """
    height, width = gray.shape
    packed = np.empty((height, width), np.uint32)
    for y in range(height):
        upper = gray[y]
        lower = gray[min(y + 1, height - 1)]
        row = packed[y]
        for x in range(width - 1):
            row[x] = upper[x] | upper[x + 1] << 8 | lower[x] << 16 | lower[x + 1] << 24
        row[-1] = upper[-1] | lower[-1] << 16
    return packed.reshape(-1)


@jit_kernel
def _sample_bilinear(
    packed: Array, width: int, height: int, grid: Array, interpolate_rows: bool, warped: Image
) -> None:
    """Fill `warped` from the `width` x `height` source `packed`, at the fixed-point `grid`."""
    column_count = grid.shape[2]
    nodes = np.empty(column_count, np.int32)
    coordinates = np.empty((2, column_count * GRID_STEP_PX), np.int32)
    indices = np.empty(column_count * GRID_STEP_PX, np.uint32)
    gathered = np.empty(column_count * GRID_STEP_PX, np.uint32)
    xs, ys = coordinates[0], coordinates[1]
    max_x = int32((width - 1) * SUBPIXEL_SCALE)
    max_y = int32((height - 1) * SUBPIXEL_SCALE)
    for y in range(len(warped)):
        if interpolate_rows and y % 2 and y + 1 < len(warped):
            continue
        # The grid is interpolated vertically into `nodes`, then horizontally into `coordinates`.
        for axis in range(2):
            upper_nodes = grid[axis, y // GRID_STEP_PX]
            lower_nodes = grid[axis, y // GRID_STEP_PX + 1]
            axis_coordinates = coordinates[axis]
            for column in range(column_count):
                nodes[column] = upper_nodes[column] + (
                    int32((lower_nodes[column] - upper_nodes[column]) * (y % GRID_STEP_PX)) >> 3
                )
            for column in range(column_count - 1):
                start = nodes[column]
                delta = int32(nodes[column + 1] - nodes[column])
                for offset in range(GRID_STEP_PX):
                    axis_coordinates[column * GRID_STEP_PX + offset] = int32(
                        start + int32(int32(delta * int32(offset)) >> 3)
                    )
        row = warped[y]
        # The gather cannot be vectorized, so it is separate from the two loops that can.
        for x in range(len(row)):
            source_x = min(max(xs[x], int32(0)), max_x)
            source_y = min(max(ys[x], int32(0)), max_y)
            xs[x], ys[x] = source_x & (SUBPIXEL_SCALE - 1), source_y & (SUBPIXEL_SCALE - 1)
            row_offset = uint32(source_y) // uint32(SUBPIXEL_SCALE) * uint32(width)
            indices[x] = row_offset + uint32(source_x) // uint32(SUBPIXEL_SCALE)
        for x in range(len(row)):
            gathered[x] = packed[indices[x]]
        for x in range(len(row)):
            word = gathered[x]
            # `left`, `right`, `top` and `bottom` are the bilinear weights.
            right, bottom = uint16(xs[x]), uint16(ys[x])
            left, top = uint16(SUBPIXEL_SCALE - right), uint16(SUBPIXEL_SCALE - bottom)
            upper = uint16(uint32(uint8(word) * left + uint8(word >> 8) * right) >> 4)
            lower = uint16(uint32(uint8(word >> 16) * left + uint8(word >> 24) * right) >> 4)
            value_x4 = uint16(uint32(upper * top) >> 16) + uint16(uint32(lower * bottom) >> 16)
            row[x] = uint16(value_x4 + 2) >> 2
        if interpolate_rows and y and y % 2 == 0:
            previous_even_row, odd_row = warped[y - 2], warped[y - 1]
            for x in range(len(row)):
                odd_row[x] = uint16(previous_even_row[x] + row[x] + 1) >> 1
