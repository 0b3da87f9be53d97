"""YUV 4:2:0 images.

Decoders produce a `YuvBuffer`, in any range and color matrix. Encoders take `I420Planes`, which are
limited-range BT.601 with even dimensions.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numba import float32, int16, int32, uint8, uint16, uint32

from duskfuse.runtime.core.image_ops import Array, Image, Size, get_size_wh, resize_image
from duskfuse.runtime.core.jit import jit_kernel

LIMITED_RANGE_BLACK = 16
LIMITED_RANGE_WHITE = 235
NEUTRAL_CHROMA = 128
# The largest deviation from `NEUTRAL_CHROMA` that compression causes in a grayscale image.
GRAY_CHROMA_TOLERANCE = 8
# The most fraction bits with which a color matrix conversion fits in int16.
FRACTION_BITS = 9


class ColorSpace(NamedTuple):
    """A YUV color matrix, defined by the luma coefficients Kr and Kb, and a value range."""

    red_weight: float
    blue_weight: float
    is_full_range: bool = False

    @property
    def yuv_from_rgb(self) -> Array:
        """The 3x3 matrix from RGB in [0, 1] to 8-bit YUV minus `black_yuv`."""
        luma = np.array([self.red_weight, 1 - self.red_weight - self.blue_weight, self.blue_weight])
        blue_difference = (0, 0, 1) - luma
        red_difference = (1, 0, 0) - luma
        u = blue_difference / (2 - 2 * self.blue_weight)
        v = red_difference / (2 - 2 * self.red_weight)
        channel_ranges = [[255]] * 3 if self.is_full_range else [[219], [224], [224]]
        return np.array([luma, u, v]) * np.array(channel_ranges)

    @property
    def black_yuv(self) -> tuple[int, int, int]:
        """The Y, U and V values of black."""
        return 0 if self.is_full_range else LIMITED_RANGE_BLACK, NEUTRAL_CHROMA, NEUTRAL_CHROMA


BT601 = ColorSpace(0.299, 0.114)
BT709 = ColorSpace(0.2126, 0.0722)
NV12_COLOR_SPACES = {"bt601": BT601, "bt709": BT709}


@cache
def _get_bt601_coefficients(color_space: ColorSpace) -> tuple[Array, int]:
    """Return the matrix from `color_space` to `BT601` minus the identity, and the luma's bias."""
    matrix = BT601.yuv_from_rgb @ np.linalg.inv(color_space.yuv_from_rgb)
    luma_bias = LIMITED_RANGE_BLACK - color_space.black_yuv[0] * matrix[0, 0]
    scale = 2**FRACTION_BITS
    return np.rint((matrix - np.eye(3)) * scale).astype(np.int16), round(luma_bias * scale)


class I420Planes(NamedTuple):
    """Contiguous Y, U and V planes in limited-range BT.601. A decoder's rows may be padded."""

    y: Image
    u: Image
    v: Image
    size: Size
    packed: Image | None = None  # The I420 buffer of which the planes are views, if there is one.

    @classmethod
    def allocate(cls, size: Size) -> "I420Planes":
        """Allocate uninitialized planes of `size` in one packed buffer."""
        width, height = size
        packed = np.empty((height * 3 // 2, width), np.uint8)
        u, v = packed[height:].reshape(2, height // 2, width // 2)
        return cls(packed[:height], u, v, size, packed)

    @classmethod
    def from_bgr(cls, bgr: Image) -> "I420Planes":
        """Convert `bgr`, which must have even dimensions."""
        planes = cls.allocate(get_size_wh(bgr))
        cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420, planes.packed)
        return planes

    @classmethod
    def from_nv12(cls, packed: Image) -> "I420Planes":
        """Return views of the NV12 buffer `packed`.

        The chroma views are not contiguous, so the result must not be passed to a kernel.
        """
        y, chroma = np.split(packed, [len(packed) * 2 // 3])
        return cls(y, chroma[:, ::2], chroma[:, 1::2], get_size_wh(y))

    def trim_padding(self) -> tuple[Image, Image, Image]:
        """Return views of Y, U and V without row padding."""
        width = self.size[0]
        return self.y[:, :width], self.u[:, : width // 2], self.v[:, : width // 2]

    def copy(self) -> "I420Planes":
        """Return a packed copy without row padding."""
        copy = I420Planes.allocate(self.size)
        for destination, source in zip(copy.trim_padding(), self.trim_padding(), strict=True):
            destination[:] = source
        return copy

    def crop_and_resize(self, rows: slice, columns: slice, size: Size) -> "I420Planes":
        """Crop to `rows` and `columns` and resize to `size`. Return `self` if nothing changes."""
        top, bottom, _ = rows.indices(self.size[1])
        left, right, _ = columns.indices(self.size[0])
        if size == self.size == (right - left, bottom - top):
            return self
        y, u, v = self.trim_padding()
        chroma_crop = np.s_[top // 2 : (bottom + 1) // 2, left // 2 : (right + 1) // 2]
        chroma_size = size[0] // 2, size[1] // 2
        resized_planes = (
            resize_image(y[rows, columns], size),
            resize_image(u[chroma_crop], chroma_size),
            resize_image(v[chroma_crop], chroma_size),
        )
        y, u, v = map(np.ascontiguousarray, resized_planes)
        return I420Planes(y, u, v, size)

    def to_packed(self) -> Image:
        """Return the planes as one I420 buffer, copying them only if `packed` is None."""
        return self.copy().to_packed() if self.packed is None else self.packed

    def to_bgr(self) -> Image:
        """Convert to a new BGR image."""
        return cv2.cvtColor(self.to_packed(), cv2.COLOR_YUV2BGR_I420)


class YuvBuffer(NamedTuple):
    """YUV 4:2:0 planes in any color space. Rows may be padded beyond the width in `size`."""

    y: Image
    chroma: tuple[Image, Image] | Image  # Separate U and V planes, or one interleaved UV plane.
    size: Size
    color_space: ColorSpace

    @classmethod
    def from_nv12(cls, packed: Image, color_space: ColorSpace) -> "YuvBuffer":
        """Wrap the NV12 buffer `packed`, which is in `color_space`, without copying."""
        height = len(packed) * 2 // 3
        return cls(packed[:height], packed[height:], (packed.shape[1], height), color_space)

    @property
    def shape(self) -> tuple[int, ...]:
        """The NHWC shape of this image as an NV12 graph input."""
        return 1, self.size[1] * 3 // 2, self.size[0], 1

    def write_nv12(self, packed: Image) -> None:
        """Copy the planes into the buffer `packed` as NV12, without row padding."""
        width, height = self.size
        luma, chroma = np.split(packed.reshape(-1, width), [height])
        luma[:] = self.y[:, :width]
        if isinstance(self.chroma, tuple):
            chroma_planes = [plane[:, : width // 2] for plane in self.chroma]
            cv2.merge(chroma_planes, chroma.reshape(len(chroma), -1, 2))
        else:
            chroma[:] = self.chroma[:, :width]

    def split_planes(self) -> tuple[Image, Image, Image]:
        """Return Y, U and V as separate planes, including any row padding."""
        if isinstance(self.chroma, tuple):
            return self.y, *self.chroma
        u, v = cv2.split(self.chroma.reshape(len(self.chroma), -1, 2))
        return self.y, u, v

    def to_i420(self) -> I420Planes:
        """Return the planes in limited-range BT.601, converting them only if necessary."""
        if self.color_space == BT601:
            return I420Planes(*self.split_planes(), self.size)
        return self.copy_as_i420()

    def copy_as_i420(self) -> I420Planes:
        """Return new, packed planes in limited-range BT.601."""
        if self.color_space == BT601:
            return self.to_i420().copy()
        planes = I420Planes.allocate(self.size)
        _convert_to_bt601(
            *self.split_planes(), *_get_bt601_coefficients(self.color_space), *planes[:3]
        )
        return planes

    def to_gray(self) -> Image:
        """Return a copy of the luma in full range."""
        luma = self.y[:, : self.size[0]].copy()
        if not self.color_space.is_full_range:
            expand_luma_range(luma.reshape(-1))
        return luma

    def is_gray(self) -> bool:
        """Return whether all chroma is within `GRAY_CHROMA_TOLERANCE` of neutral."""
        if isinstance(self.chroma, tuple):
            deviation = max(_find_max_chroma(plane, self.size[0] // 2) for plane in self.chroma)
        else:
            deviation = _find_max_chroma(self.chroma, self.size[0])
        return bool(deviation <= GRAY_CHROMA_TOLERANCE)

    def to_bgr(self) -> Image:
        """Convert to a new BGR image."""
        image = np.empty((self.size[1], self.size[0], 3), np.uint8)
        _convert_to_bgr(*self.split_planes(), *self.color_space, image.reshape(len(image), -1))
        return image


@jit_kernel
def expand_luma_range(luma: Image) -> None:
    """Convert the flat `luma` from limited to full range, in place."""
    gain = float32(255 / (LIMITED_RANGE_WHITE - LIMITED_RANGE_BLACK))
    for x in range(len(luma)):
        value = (float32(luma[x]) - float32(LIMITED_RANGE_BLACK)) * gain + float32(0.5)
        luma[x] = uint8(int32(min(max(value, float32(0)), float32(255))))


@jit_kernel
def _find_max_chroma(plane: Image, width: int) -> int:
    """Return the largest deviation from `NEUTRAL_CHROMA` in the first `width` columns."""
    low = high = uint8(NEUTRAL_CHROMA)
    for y in range(len(plane)):
        row = plane[y]
        for x in range(width):
            low, high = min(low, row[x]), max(high, row[x])
    return max(NEUTRAL_CHROMA - int32(low), int32(high) - NEUTRAL_CHROMA)


@jit_kernel
def _mix_chroma(u: int, v: int, u_weight: int, v_weight: int, bias: int) -> int:
    """Return the weighted sum of two chroma samples and `bias`, with `FRACTION_BITS`."""
    neutral = int16(NEUTRAL_CHROMA)
    u_term, v_term = int16(int16(u - neutral) * u_weight), int16(int16(v - neutral) * v_weight)
    return int16(int16(u_term + v_term) + bias)


@jit_kernel
def _add_correction(sample: int, correction: int) -> int:
    """Return the saturated sum of `sample` and `correction`, which has `FRACTION_BITS`."""
    # LLVM keeps only an unsigned shift in 16 bits.
    biased = uint16(uint16(correction) + uint16(0x8000)) >> FRACTION_BITS
    corrected = int16(int16(sample) + int16(biased) - int16(0x8000 >> FRACTION_BITS))
    return uint8(min(max(corrected, int16(0)), int16(255)))


@jit_kernel
def _convert_to_bt601(
    y: Image,
    u: Image,
    v: Image,
    matrix: Array,
    luma_bias: int,
    out_y: Image,
    out_u: Image,
    out_v: Image,
) -> None:
    """Apply the result of `_get_bt601_coefficients`, in 16-bit loops that LLVM can vectorize."""
    rounding = int16(1 << (FRACTION_BITS - 1))
    y_bias = int16(luma_bias + rounding)
    offset_pairs = np.empty(out_u.shape[1], np.uint32)
    luma_offsets = offset_pairs.view(np.int16)
    y_from_y, y_from_u, y_from_v = matrix[0]
    for row in range(len(out_u)):
        u_row, v_row = u[row], v[row]
        for x in range(len(offset_pairs)):
            offset = uint16(_mix_chroma(u_row[x], v_row[x], y_from_u, y_from_v, y_bias))
            offset_pairs[x] = offset * uint32(0x10001)
        for channel, in_row, out_row in ((1, u_row, out_u[row]), (2, v_row, out_v[row])):
            _, u_weight, v_weight = matrix[channel]
            for x in range(len(out_row)):
                correction = _mix_chroma(u_row[x], v_row[x], u_weight, v_weight, rounding)
                out_row[x] = _add_correction(in_row[x], correction)
        for luma_row in (2 * row, 2 * row + 1):
            y_row, out_y_row = y[luma_row], out_y[luma_row]
            for x in range(len(out_y_row)):
                correction = int16(int16(y_row[x]) * y_from_y) + luma_offsets[x]
                out_y_row[x] = _add_correction(y_row[x], correction)


@jit_kernel
def _convert_to_bgr(
    y: Image, u: Image, v: Image, kr: float, kb: float, is_full_range: bool, bgr: Image
) -> None:
    """Fill `bgr`, of shape (H, 3 * W). `kr` and `kb` are the luma coefficients of red and blue."""
    width = bgr.shape[1] // 3
    black_level, luma_gain, chroma_gain = (
        (0.0, 1.0, 2.0) if is_full_range else (16.0, 255 / 219, 255 / 112)
    )
    # The bias includes 0.5, so that the final truncation rounds to nearest.
    luma_scale, luma_bias = float32(luma_gain), float32(0.5 - black_level * luma_gain)
    b_from_u, r_from_v = float32(chroma_gain * (1 - kb)), float32(chroma_gain * (1 - kr))
    g_from_b, g_from_r = float32(kb / (kr + kb - 1)), float32(kr / (kr + kb - 1))
    b_offsets, r_offsets = np.empty(width + 1, np.float32), np.empty(width + 1, np.float32)
    for row in range(len(bgr)):
        y_row, u_row, v_row, bgr_row = y[row], u[row // 2], v[row // 2], bgr[row]
        if row % 2 == 0:  # Two luma rows use the same chroma row.
            for x in range((width + 1) // 2):
                b_offsets[2 * x] = b_offsets[2 * x + 1] = b_from_u * (
                    float32(u_row[x]) - float32(128)
                )
                r_offsets[2 * x] = r_offsets[2 * x + 1] = r_from_v * (
                    float32(v_row[x]) - float32(128)
                )
        for x in range(width):
            luma = float32(y_row[x]) * luma_scale + luma_bias
            pixel = (
                luma + b_offsets[x],
                luma + g_from_b * b_offsets[x] + g_from_r * r_offsets[x],
                luma + r_offsets[x],
            )
            for channel in range(3):
                bgr_row[3 * x + channel] = uint8(
                    int32(min(max(pixel[channel], float32(0)), float32(255)))
                )
