"""Detection and inversion of the false-color palette (colormap) of a thermal image."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import cv2
import numpy as np

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Array, Image, to_luma, to_uint8
from duskfuse.runtime.core.jit import jit_kernel

# Evenly spaced RGB colors, from cold to hot. Ironbow is read from a FLIR E40's JPEG, and the others
# from the tables of Max Ritter's DIY-Thermocam. Cameras display them in limited or full range.
FLIR_PALETTES_HEX = {
    "ironbow": "001f25 1d1167 480b8e 6e0aa0 8f11a1 ab1d95 c12e7f d24162 e05745 ea6d2b f18516 "
    "f39d0a f5b40c f3c821 efda49 e8e78d e1efef",
    "arctic": "0f1092 0e0fc5 0f2cee 186fee 2cbcec 3ee0e1 51bbbb 5a9291 666666 8a664c af6534 d86518 "
    "ec780d eba70c eccc1b ecdc7b ebe6c2",
    "glowbow": "101010 3a1417 6c1921 981e29 c32331 cd3126 d8421e e35016 ec600d ec7a0c ed950c "
    "ecb00c ebca0c ecd444 ebdb7a ebe1af ebebeb",
    "lava": "101010 253b7a 1d589c 0e6c9c 0e7a92 0e8688 43637e 85366c a5294d ba2539 d52f2f ed4427 "
    "ed5e0c eb8f0c ebb50b ebd343 ebebeb",
    "rainbow": "01034a 001c6a 003d9a 0058c8 0071df 088eac 43ab3c 92c606 d4d703 edd008 fcb212 "
    "ff7f20 fb2739 f71a51 fa646f ffb099 ffe9d0",
}
# The iron palette as a Lepton displays it.
LEPTON_IRON_HEX = "000009 1f0076 6f0187 ba078d df373b ee6d0c f7a70d ffe01e"
OPENCV_PALETTE_NAMES = "inferno", "magma", "plasma", "viridis", "hot", "jet", "turbo"
# Red-hot is gray, except that the hottest pixels are red.
GRAY_PALETTE_NAMES = "white-hot", "red-hot"

# Palette detection samples the image at this size.
SAMPLE_SIZE = 40, 30
# A pixel is colored if its channels differ by more than this many levels.
CHROMA_THRESHOLD = 32
# Below this fraction of colored pixels, no palette is fitted.
MIN_COLORED_FRACTION = 0.05
# Above this fraction of colored pixels, an image that matches no palette is rejected.
MAX_UNMATCHED_COLOR_FRACTION = 0.2
# The fit error is this quantile of the pixels' errors, because text may cover the other pixels.
FIT_QUANTILE = 0.7
MAX_FIT_ERROR_LEVELS = 22
# The extra error allowed if every pixel is colored. Compression distorts such images more, and
# photos are never that saturated.
SATURATED_FIT_MARGIN_LEVELS = 8
# The inverse LUT quantizes and down-weights chroma, which compression degrades more than luma.
CHROMA_BITS = 6
CHROMA_WEIGHT = 0.1
# In a red-hot image, more than this fraction of the colored pixels is red.
MIN_RED_HOT_FRACTION = 0.9

# Edges of the hue bands of ironblack's colored half.
IRON_HUE_EDGES_DEGREES = (230, 280, 312, 345, 435)
# Minimum fraction of the colored pixels in each hue band, and maximum fraction outside all bands.
MIN_HUE_BAND_FRACTION = 0.02
MAX_OUTLIER_HUE_FRACTION = 0.08
# These thresholds distinguish ironblack from a colored overlay on a gray image.
MAX_VIOLET_BLUE_LEVEL = 140
MIN_INTERIOR_FRACTION = 0.2
MAX_LUMA_ERROR_LEVELS = 36

# A palette's name, and an index into its list of variants in `get_palettes`.
PaletteVariant = tuple[str, int]
IRONBLACK_VARIANT = "ironblack", 0


@cache
def get_palettes() -> dict[str, list[Image]]:
    """Return the variants of each palette by name, as uint8 arrays of 256 BGR colors."""
    palettes = {}
    for name, hex_colors in FLIR_PALETTES_HEX.items():
        limited_range = _interpolate_colors(hex_colors)
        palettes[name] = [limited_range, (limited_range - 16) * 255 / 219]
    ramp = np.arange(256, dtype=np.uint8)[None]
    for name in OPENCV_PALETTE_NAMES:
        palettes[name] = [cv2.applyColorMap(ramp, getattr(cv2, f"COLORMAP_{name.upper()}"))[0]]
    palettes["ironbow"].append(_interpolate_colors(f"{LEPTON_IRON_HEX} ffffff"))
    gray_hex = "ffffff dfdfdf bfbfbf 9f9f9f 7e7e7e 5e5e5e 3e3e3e 1e1e1e"
    palettes["ironblack"] = [_interpolate_colors(f"{gray_hex} {LEPTON_IRON_HEX} ffff18")]
    palettes["rainbow"].append(_interpolate_colors("0000ff 00ffff 00ff00 ffff00 ff0000"))
    return {name: list(map(to_uint8, variants)) for name, variants in palettes.items()}


def _interpolate_colors(hex_colors: str) -> Array:
    """Interpolate space-separated hexadecimal RGB colors to 256 BGR colors."""
    rgb = np.array([list(bytes.fromhex(color)) for color in hex_colors.split()])
    positions = np.linspace(0, len(rgb) - 1, 256)
    channels = [np.interp(positions, range(len(rgb)), channel) for channel in rgb.T[::-1]]
    return np.stack(channels, axis=1)


class ColormapInverter:
    """Tracks the palette of one camera, which an operator may change at any time, and inverts it.

    Args:
        palette_name: The rig's `palette` option: a palette's name, or "auto" to detect it.
        camera_name: The camera's name in error messages.
    """

    def __init__(self, palette_name: str, camera_name: object) -> None:
        self._palette_name = palette_name
        self._camera_name = camera_name
        self._variant: PaletteVariant | None = None

    def detect_palette(self, thumbnail: Image) -> bool:
        """Update the current palette from the BGR `thumbnail`.

        Returns:
            True if the image uses a color palette, and False if it is gray or red-hot.

        Raises:
            InputError: `palette_name` is "auto", and the image is in color but matches no palette.
        """
        pixels = cv2.resize(thumbnail, SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST).reshape(-1, 3)
        is_colored = np.ptp(pixels, axis=1) > CHROMA_THRESHOLD
        blue, green, red = pixels.T.astype(int)
        if self._palette_name in GRAY_PALETTE_NAMES:
            return False
        is_auto = self._palette_name == "auto"
        colored_fraction = is_colored.mean()
        if is_auto and colored_fraction < MIN_COLORED_FRACTION:
            return self._detect_ironblack(thumbnail)

        # Black and white pixels are excluded, because they may be a border or text.
        is_included = is_colored | (np.abs(green - 128) < 110)
        compute_error = partial(
            _compute_fit_error, pixels.astype(np.float32), (is_included, is_colored)
        )
        if self._variant and compute_error(self._variant) < MAX_FIT_ERROR_LEVELS / 2:
            return True

        is_red = (np.abs(green - blue) < CHROMA_THRESHOLD) & (red > green)
        has_gray_pixels = np.mean(is_included & ~is_colored) > MIN_COLORED_FRACTION
        if is_auto and has_gray_pixels and is_red[is_colored].mean() > MIN_RED_HOT_FRACTION:
            return self._detect_ironblack(thumbnail)

        max_error = MAX_FIT_ERROR_LEVELS + SATURATED_FIT_MARGIN_LEVELS * colored_fraction**2
        best_variant = self._find_best_variant(compute_error, max_error)
        if best_variant:
            self._variant = best_variant
        elif (
            not self._detect_ironblack(thumbnail)
            and colored_fraction > MAX_UNMATCHED_COLOR_FRACTION
        ):
            raise InputError(
                f"{self._camera_name} is in color and matches no thermal palette. If it is the "
                "visible camera, swap the two inputs. Otherwise set `palette` in the rig file to "
                "the closest one."
            )
        return bool(self._variant)

    def _detect_ironblack(self, thumbnail: Image) -> bool:
        """Select ironblack if the hues of `thumbnail` match it, and otherwise clear the palette.

        This is the fallback because ironblack is half gray and compression distorts its colors.
        """
        is_ironblack = _has_iron_hues(thumbnail, is_lenient=self._variant == IRONBLACK_VARIANT)
        self._variant = IRONBLACK_VARIANT if is_ironblack else None
        return is_ironblack

    def _find_best_variant(
        self, compute_error: Callable[..., float], max_error: float
    ) -> PaletteVariant | None:
        palettes = get_palettes()
        names = list(palettes) if self._palette_name == "auto" else [self._palette_name]
        variants = [(name, index) for name in names for index in range(len(palettes[name]))]
        errors = {variant: compute_error(variant) for variant in variants}
        if self._variant:
            # Apply hysteresis, because alternating between two palettes is worse than either.
            errors[self._variant] /= 1.5
        best_variant = min(errors, key=errors.__getitem__)
        if self._palette_name == "auto" and errors[best_variant] >= max_error:
            return None
        if best_variant == self._variant:
            return best_variant
        # Compression desaturates edges, which then resemble the limited-range variant. The median
        # error ignores the edges, so it selects among the variants of the best palette.
        candidates = [variant for variant in errors if variant[0] == best_variant[0]]
        return min(candidates, key=lambda variant: compute_error(variant, 0.5))

    def invert_colormap(self, bgr: Image) -> Image:
        """Convert `bgr` to white-hot gray by the current palette, or as red-hot without one."""
        if not self._variant:
            return _invert_red_hot(bgr)
        gray = np.empty(bgr.shape[:2], np.uint8)
        _apply_inverse_lut(
            cv2.cvtColor(bgr, cv2.COLOR_BGR2YCrCb).reshape(-1, 3),
            _get_inverse_lut(*self._variant),
            gray.reshape(-1),
        )
        return gray


def _compute_fit_error(
    pixels: Array, masks: Sequence[Array], variant: PaletteVariant, quantile: float = FIT_QUANTILE
) -> float:
    """Return the `quantile` of the BGR distances from `pixels` to the palette, in levels.

    It is computed for the pixels in each of the boolean `masks`, and the maximum is returned.
    """
    name, variant_index = variant
    colors = get_palettes()[name][variant_index][::2].astype(np.float32)
    # |p - c|^2 = |c|^2 - 2 p.c + |p|^2, and the last term does not affect the minimum over c.
    partial_distances = ((colors**2).sum(axis=1) - 2 * pixels @ colors.T).min(axis=1)
    distances = np.sqrt((partial_distances + (pixels**2).sum(axis=1)).clip(0))
    errors = [float(np.quantile(distances[mask], quantile)) for mask in masks if mask.any()]
    return max(errors, default=0)


def _has_iron_hues(thumbnail: Image, is_lenient: bool) -> bool:
    """Return whether the hues cover violet to orange with no gap and few outliers, unlike a photo.

    With `is_lenient`, only the first hue band is required, and the overlay test is skipped.
    """
    blue, green, red = cv2.split(thumbnail)
    chroma = cv2.max(cv2.max(blue, green), red) - cv2.min(cv2.min(blue, green), red)
    is_colored = chroma > CHROMA_THRESHOLD
    pixels = thumbnail[is_colored][None]
    if not pixels.size:
        return False
    hues = _compute_hue_degrees(pixels)
    is_blue_overlay = (pixels[0, :, 0] > MAX_VIOLET_BLUE_LEVEL) & (hues < IRON_HUE_EDGES_DEGREES[1])
    histogram, _ = np.histogram(hues[~is_blue_overlay], IRON_HUE_EDGES_DEGREES)
    required_bins = histogram[:1] if is_lenient else histogram
    has_gap = required_bins.min() < max(MIN_HUE_BAND_FRACTION * len(hues), 2)
    if has_gap or np.mean(hues > IRON_HUE_EDGES_DEGREES[-1]) > MAX_OUTLIER_HUE_FRACTION:
        return False
    # Compression also gives an overlay many hues, but an overlay is thin, and its luma differs
    # from the palette's luma at those hues.
    interior = cv2.erode(is_colored.view(np.uint8), np.ones((3, 3), np.uint8))
    if is_lenient or np.count_nonzero(interior) > MIN_INTERIOR_FRACTION * len(hues):
        return True
    iron_colors = get_palettes()["ironblack"][0][None, 140:]
    iron_hues = np.maximum.accumulate(_compute_hue_degrees(iron_colors))
    expected_luma = np.interp(hues, iron_hues, to_luma(iron_colors)[0])
    luma_errors = np.abs(to_luma(pixels)[0] - expected_luma)
    return bool(np.quantile(luma_errors, 0.8) < MAX_LUMA_ERROR_LEVELS)


def _compute_hue_degrees(bgr_row: Image) -> Array:
    """Return the hues of a 1xN image, unwrapped to be continuous from blue through red."""
    hues = 2 * cv2.cvtColor(bgr_row, cv2.COLOR_BGR2HSV)[0, :, 0].astype(int)
    return (hues - IRON_HUE_EDGES_DEGREES[0]) % 360 + IRON_HUE_EDGES_DEGREES[0]


def _invert_red_hot(bgr: Image) -> Image:
    """Return the luma of `bgr`, with red pixels brightened so that they stay the hottest."""
    blue, _, red = cv2.split(bgr)
    redness = cv2.subtract(cv2.subtract(red, blue), np.full_like(red, CHROMA_THRESHOLD))
    return cv2.addWeighted(to_luma(bgr), 1, redness, 1.5, 0)


@cache
def _get_inverse_lut(name: str, variant_index: int) -> Image:
    ycrcb = cv2.cvtColor(get_palettes()[name][variant_index][None], cv2.COLOR_BGR2YCrCb)[0]
    return _build_inverse_lut(np.ascontiguousarray(ycrcb.T, np.float32))


@jit_kernel
def _build_inverse_lut(palette_ycrcb: Array) -> Image:
    """Return the index of the nearest palette color for each (quantized Cr, quantized Cb, Y)."""
    bin_count = 1 << CHROMA_BITS
    bin_width = 256 >> CHROMA_BITS
    lut = np.empty((bin_count, bin_count, 256), np.uint8)
    min_distances = np.empty(256, np.float32)
    for cr in range(bin_count):
        for cb in range(bin_count):
            min_distances[:] = 1e9
            row = lut[cr, cb]
            for level in range(256):
                cr_delta = (cr + 0.5) * bin_width - palette_ycrcb[1, level]
                cb_delta = (cb + 0.5) * bin_width - palette_ycrcb[2, level]
                chroma_term = np.float32(CHROMA_WEIGHT * (cr_delta**2 + cb_delta**2))
                luma = palette_ycrcb[0, level]
                for y in range(256):
                    distance = chroma_term + (np.float32(y) - luma) * (np.float32(y) - luma)
                    row[y] = level if distance < min_distances[y] else row[y]
                    min_distances[y] = min(distance, min_distances[y])
    return lut


@jit_kernel
def _apply_inverse_lut(ycrcb: Image, lut: Image, output: Image) -> None:
    for index in range(len(output)):
        cr = ycrcb[index, 1] >> 8 - CHROMA_BITS
        cb = ycrcb[index, 2] >> 8 - CHROMA_BITS
        output[index] = lut[cr, cb, ycrcb[index, 0]]
