"""How `live` turns its coefficients into an image, for PyTorch tensors and for ONNX graphs.

The coefficients give four maps at the thermal camera's resolution, and the maps are applied to the
visible image at its own. The change of the image is linear in the maps, so one factor on all four
sets the strength or feathers a border. `backends/compositing_kernels.py` mirrors this module.

Tensors are float NxCxHxW on 0-255, of any type that has arithmetic and `clip`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from duskfuse.runtime.core.yuv import BT601, LIMITED_RANGE_BLACK, LIMITED_RANGE_WHITE

Tensor = Any

# A bundle whose manifest names this version of the kernels has the coefficients described here.
KERNEL_VERSION = 3
# The network's input is padded to a multiple of this size by edge replication.
NETWORK_STRIDE_PX = 32
# The network's output has one vector of coefficients for each cell of this many pixels squared.
CELL_SIZE_PX = 8
COEFFICIENT_COUNT = 5
# The correlation of the two cameras is scaled down in blocks whose variance is about this low.
NOISE_VARIANCE = 40
# The highlight is amber, which has contrast against black, gray and white. This is its color minus
# its luma, which rises with heat so that a body keeps its thermal detail.
HIGHLIGHT_CHROMA_BGR = (-133, -23, 97)
HIGHLIGHT_CHROMA_UV = tuple((BT601.yuv_from_rgb[1:] @ HIGHLIGHT_CHROMA_BGR[::-1] / 255).tolist())
HIGHLIGHT_MIN_LUMA = 143
HIGHLIGHT_LUMA_PER_HEAT = 0.5
# Heat is a pixel's thermal intensity above the predicted threshold, in gray levels.
FULL_HIGHLIGHT_HEAT = 24
MAX_HEAT = 120
# The visible camera saturates between these luma values. White stays white, except for highlights.
GLARE_START_LUMA = 224
GLARE_FULL_LUMA = 244
LIMITED_RANGE_SCALE = (LIMITED_RANGE_WHITE - LIMITED_RANGE_BLACK) / 255


class HighlightStyle(NamedTuple):
    """A body's opacity is `gain` times the network's confidence, and at most `max_opacity`."""

    gain: float
    max_opacity: float


DEFAULT_HIGHLIGHT = HighlightStyle(gain=0.8, max_opacity=0.8)
TINT_HIGHLIGHT = HighlightStyle(gain=2, max_opacity=0.95)


class FusionMaps(NamedTuple):
    """The change of each pixel. Where all four maps are 0, the visible image is unchanged.

    Attributes:
        luma_gain: The multiple of the visible luma that is added.
        offset: The gray levels that are added.
        desaturation: The fraction of the visible chroma that is removed.
        opacity: The multiple of `HIGHLIGHT_CHROMA_BGR` that is added.
    """

    luma_gain: Tensor
    offset: Tensor
    desaturation: Tensor
    opacity: Tensor


def compute_maps(
    thermal: Tensor,
    luma: Tensor,
    coefficients: Sequence[Tensor],
    style: HighlightStyle = DEFAULT_HIGHLIGHT,
) -> FusionMaps:
    """Blend `thermal` with the visible `luma`, and composite the highlight over that blend.

    `coefficients` have the size of the images. They are the thermal gain, the visible gain, the
    offset, the heat threshold, and the confidence that heat belongs to a body.
    """
    thermal_gain, visible_gain, offset, threshold, confidence = coefficients
    blend_weight = ((GLARE_FULL_LUMA - luma) * (1 / (GLARE_FULL_LUMA - GLARE_START_LUMA))).clip(
        0, 1
    )
    luma_scale = visible_gain * blend_weight + 1
    # Where luma is attenuated as noise, so is chroma. Chroma is never amplified.
    chroma_scale = (luma_scale * 2).clip(0, 1)
    offset = (thermal_gain * thermal + offset) * blend_weight

    # Thresholding each pixel makes the highlight follow a body's outline, without a halo.
    heat = (thermal - threshold).clip(0, MAX_HEAT)
    silhouette = (heat * (1 / FULL_HIGHLIGHT_HEAT)).clip(0, 1)
    opacity = (confidence * style.gain).clip(0, style.max_opacity) * silhouette
    highlight_luma = heat * HIGHLIGHT_LUMA_PER_HEAT + HIGHLIGHT_MIN_LUMA
    transparency = 1 - opacity
    return FusionMaps(
        luma_gain=luma_scale * transparency - 1,
        offset=offset * transparency + highlight_luma * opacity,
        desaturation=1 - chroma_scale * transparency,
        opacity=opacity,
    )


def apply_maps(maps: FusionMaps, bgr: Tensor, luma: Tensor, highlight_chroma: Tensor) -> Tensor:
    """Return `bgr` changed by `maps`, unclipped.

    `bgr` may have one channel or all three, and `highlight_chroma` is `HIGHLIGHT_CHROMA_BGR` there.
    """
    gray_delta = (maps.luma_gain + maps.desaturation) * luma + maps.offset
    return bgr * (1 - maps.desaturation) + gray_delta + maps.opacity * highlight_chroma
