"""Compares the fixed-point YUV kernels with the color matrices in floating point."""

import numpy as np
import pytest

from duskfuse.runtime.core.yuv import BT601, BT709, GRAY_CHROMA_TOLERANCE, YuvBuffer

SIZE = WIDTH, HEIGHT = 250, 128
PADDED_WIDTH = 256
COLOR_SPACES = [
    matrix._replace(is_full_range=is_full_range)
    for matrix in (BT601, BT709)
    for is_full_range in (False, True)
]


def make_random_buffer(color_space):
    """Return planes in which a third of the samples are 0 or 255, to provoke an overflow."""
    rng = np.random.default_rng(0)
    y, u, v = (
        rng.integers(-64, 320, (HEIGHT // step, PADDED_WIDTH // step)).clip(0, 255).astype(np.uint8)
        for step in (1, 2, 2)
    )
    return YuvBuffer(y, (u, v), SIZE, color_space)


@pytest.mark.parametrize("color_space", COLOR_SPACES)
def test_conversion_to_bt601_matches_floating_point(color_space):
    buffer = make_random_buffer(color_space)
    y, u, v = buffer.split_planes()
    source = np.dstack([y, *(plane.repeat(2, 0).repeat(2, 1) for plane in (u, v))])[:, :WIDTH]
    matrix = BT601.yuv_from_rgb @ np.linalg.inv(color_space.yuv_from_rgb)
    expected = ((source - np.array(color_space.black_yuv)) @ matrix.T + BT601.black_yuv).clip(
        0, 255
    )
    planes = buffer.copy_as_i420()
    assert not np.shares_memory(planes.y, y)
    assert np.abs(planes.y - expected[..., 0]).max() < 1
    assert np.abs(np.dstack([planes.u, planes.v]) - expected[::2, ::2, 1:]).max() < 1


@pytest.mark.parametrize("color_space", COLOR_SPACES[:2])
def test_gray_image_has_full_range(color_space):
    buffer = make_random_buffer(color_space)
    expected = buffer.y[:, :WIDTH].astype(float)
    if not color_space.is_full_range:
        expected = np.rint((expected - 16) * 255 / 219).clip(0, 255)
    assert np.array_equal(buffer.to_gray(), expected)


@pytest.mark.parametrize("sign", [-1, 1])
def test_one_colored_sample_is_not_gray_unless_it_is_padding(sign):
    buffer = make_random_buffer(BT601)
    u, v = buffer.chroma
    u[:, : WIDTH // 2] = v[:, : WIDTH // 2] = 128 + sign * GRAY_CHROMA_TOLERANCE
    assert buffer.is_gray()
    v[-1, WIDTH // 2 - 1] = 128 + sign * (GRAY_CHROMA_TOLERANCE + 1)
    assert not buffer.is_gray()
