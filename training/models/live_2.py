"""Revision 2 of `live`, with which its released weights are exported and fine-tuned."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.inference.compositing import GLARE_FULL_LUMA, GLARE_START_LUMA
from duskfuse.training.models.base import make_channel_buffer, upsample
from duskfuse.training.models.live import MAX_BRIGHTNESS_OFFSET, LiveModel, compute_luma
from duskfuse.training.morphology import apply_box_blur, dilate, erode

# The size of the opening's kernel, in cells of 16 pixels. Narrower warm objects are foreground.
BACKGROUND_KERNEL_CELLS = 7
# One step of the amber highlight, as a change of (blue, green, red) that preserves luma.
AMBER_BGR_STEP = (-1.0, -0.125, 0.625)
MAX_AMBER_STEPS = 40
GLARE_DARKENING_GAIN = 2.0


def estimate_background(cell_means: Tensor) -> Tensor:
    """Return the thermal and visible backgrounds of `cell_means`, at half its resolution.

    The thermal background excludes warm peaks. The visible background is a local mean.
    """
    thermal, visible = F.avg_pool2d(cell_means, 2).split(1, dim=1)
    opened = dilate(erode(thermal, BACKGROUND_KERNEL_CELLS), BACKGROUND_KERNEL_CELLS)
    thermal_background = apply_box_blur(opened)
    visible_background = apply_box_blur(visible, 5)
    return torch.cat([thermal_background, visible_background], dim=1)


def compute_block_features(planes: Tensor) -> Tensor:
    """Return five features, from about -1 to 1, for each 4x4 block of `planes`.

    They are the means of the three planes, and the compressed variances of the first two.
    """
    means = F.avg_pool2d(planes, 4)
    sources = planes[:, :2]
    source_means = means[:, :2]
    variance = F.avg_pool2d(sources * sources, 4) - source_means * source_means
    # A fourth root compresses like a logarithm, and CPUs have a vector square root instruction.
    texture = (variance + 1).sqrt().sqrt()
    return torch.cat([means * (2 / 255) - 1, texture * 0.2 - 1], dim=1)


class LiveNetworkV2(nn.Module):
    """Maps block features to the six coefficients of each 8x8 cell, with `width` hidden channels.

    `LiveModelV2.apply_coefficients` shows the order and the use of the coefficients.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine = nn.Conv2d(5, width, 4, stride=2, padding=1)
        self.contrasts = nn.Conv2d(3, width, 1)
        self.middle = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.shapes = nn.Conv2d(width, width, 3, padding=1)  # residual layer at 1/16 scale
        self.merge_middle = nn.Conv2d(width, width, 3, padding=1)
        # `spread` is depthwise, because a full 3x3 convolution at 1/8 scale would be a quarter of
        # the total cost.
        self.spread = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.merge_fine = nn.Conv2d(width, width, 1)
        self.slow = nn.Conv2d(width, 5, 1)  # low-frequency head, at 1/16 scale
        self.quick = nn.Conv2d(width, 5, 1)  # high-frequency head, at 1/8 scale
        self.gain_scale = make_channel_buffer((0.75, 1))
        self.gain_center = make_channel_buffer((0.75, 0))
        for layer in (self.fine, self.middle, self.merge_middle, self.merge_fine):
            nn.init.kaiming_normal_(layer.weight)
        nn.init.kaiming_normal_(self.spread.weight, nonlinearity="linear")
        # The initial output is the visible image with some thermal detail.
        with torch.no_grad():
            for head, bias in (
                (self.slow, [-0.5, 0, 0, 0, 0]),
                (self.quick, [-0.3, 0, 0, -0.8, -0.7]),
            ):
                head.weight *= 0.1
                head.bias.copy_(torch.tensor(bias))  # type: ignore[union-attr]

    def extract_features(self, block_features: Tensor, contrast: Tensor) -> tuple[Tensor, Tensor]:
        """Return feature maps at 1/8 and at 1/16 of the frame size.

        `contrast` is each camera's compressed difference from its background, at 1/8 scale.
        """
        # The product is negative where the cameras cancel, which convolutions are slow to learn.
        contrast_features = torch.cat([contrast, contrast[:, :1] * contrast[:, 1:]], dim=1)
        fine = F.relu(self.fine(block_features) + self.contrasts(contrast_features))
        coarse = F.relu(self.middle(fine))
        coarse = F.relu(coarse + self.shapes(coarse))
        coarse = F.relu(self.merge_middle(coarse))
        fine = self.spread(fine + F.interpolate(coarse, scale_factor=2))
        return F.relu(self.merge_fine(fine)), coarse

    def forward(self, block_features: Tensor) -> Tensor:
        # These maps have two channels, thermal and visible, in gray levels.
        cell_means = F.avg_pool2d(block_features[:, :2], 2) * 127.5 + 127.5
        local_means = apply_box_blur(cell_means)
        coarse_background = estimate_background(cell_means)
        background = upsample(coarse_background, 2)
        contrast = torch.tanh((cell_means - background) / 64)
        fine, coarse = self.extract_features(block_features, contrast)

        # The brightness and the base gains are smoothed, because their edges would be visible.
        coarse_output = apply_box_blur(torch.tanh(self.slow(coarse).float()))
        base_gain, background_gain, brightness = coarse_output.split(2, dim=1)
        base_gain = self._scale_gains(base_gain)
        source_offsets = background_gain * (coarse_background - 100) - base_gain * coarse_background
        base_offset = source_offsets.sum(dim=1, keepdim=True) + MAX_BRIGHTNESS_OFFSET * brightness
        base_coefficients = upsample(torch.cat([base_gain, base_offset], dim=1), 2)
        base_gain, base_offset = base_coefficients.split(2, dim=1)

        fine_output = torch.tanh(self.quick(fine).float())
        detail_gain, heat_gain, margin, highlight_gain = fine_output.split([2, 1, 1, 1], dim=1)
        detail_gain = self._scale_gains(detail_gain)
        offset = base_offset + ((base_gain - detail_gain) * local_means).sum(dim=1, keepdim=True)
        threshold = background[:, :1] + 48 * margin + 32
        return torch.cat([detail_gain, 2 * heat_gain, offset, threshold, highlight_gain + 1], dim=1)

    def _scale_gains(self, activations: Tensor) -> Tensor:
        """Map tanh `activations` to a thermal gain in [0, 1.5] and a visible gain in [-1, 1].

        The weighted sum is added to the visible image, so gains of 0 leave that image unchanged.
        """
        return activations * self.gain_scale + self.gain_center


class LiveModelV2(LiveModel):
    """Adds a luma change and an amber highlight to the visible image. It has no CPU kernels."""

    revision = 2
    stride = 16
    kernel_version = None
    network_class: ClassVar[type[nn.Module]] = LiveNetworkV2

    def __init__(self, width: int = 16) -> None:
        super().__init__(width)
        self.amber = make_channel_buffer(AMBER_BGR_STEP)

    def render(self, thermal: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        luma = compute_luma(visible)
        planes = torch.cat([thermal, luma, torch.maximum(thermal, luma)], dim=1)
        coefficients = self.network(compute_block_features(planes))
        return self.apply_coefficients(planes, visible, upsample(coefficients, 8))

    def apply_coefficients(
        self, planes: Tensor, visible: Tensor, coefficients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the results of `render`, from the input `planes` and per-pixel `coefficients`."""
        thermal_gain, visible_gain, heat_gain, offset, threshold, highlight_gain = (
            coefficients.split(1, dim=1)
        )
        thermal = planes[:, :1]
        luma = planes[:, 1:2]
        # Thresholding each pixel makes `heat` follow a target's silhouette, without a halo.
        heat = F.relu(thermal - threshold)
        luma_delta = thermal_gain * thermal + visible_gain * luma + heat_gain * heat + offset
        highlight = highlight_gain * heat
        # Saturated pixels cannot get brighter, so in glare, white is preserved and the highlight
        # becomes a dark silhouette.
        glare = ((luma - GLARE_START_LUMA) / (GLARE_FULL_LUMA - GLARE_START_LUMA)).clamp(0, 1)
        luma_delta = luma_delta - glare * (luma_delta + GLARE_DARKENING_GAIN * highlight)
        amber_steps = highlight.clamp(max=MAX_AMBER_STEPS)
        return visible + luma_delta + amber_steps * self.amber, amber_steps / MAX_AMBER_STEPS
