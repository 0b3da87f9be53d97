"""The `live` model: a small network predicts coefficients at 1/8 scale, which blend the pixels.

Thermal intensities enter only as differences from a local background, so a camera's black level
has no effect. There is no global operation, so a local change cannot affect distant pixels.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.inference import compositing
from duskfuse.training.live_losses import build_live_loss_terms
from duskfuse.training.models.base import (
    Batch,
    FusionModel,
    LossTerms,
    make_channel_buffer,
    upsample,
)
from duskfuse.training.morphology import apply_box_blur, dilate, erode, estimate_black_level

# Warm objects narrower than this many cells of 16 pixels are foreground.
BACKGROUND_KERNEL_CELLS = 9
MAX_BRIGHTNESS_OFFSET = 160  # gray levels


def compute_luma(visible: Tensor) -> Tensor:
    """Return the luma of BGR `visible`, rounded so that the CPU kernels can match it exactly."""
    blue, green, red = visible.split(1, dim=1)
    return torch.floor(blue * (29 / 256) + green * (150 / 256) + red * (77 / 256) + 0.5)


def compute_block_features(thermal: Tensor, luma: Tensor) -> Tensor:
    """Return five features, from about -1 to 1, for each 4x4 block of the two images.

    They are both means, both compressed variances, and the correlation. That is negative where
    the cameras cancel, as on a warm person in dark clothes.
    """
    planes = torch.cat([thermal, luma], dim=1)
    means = F.avg_pool2d(planes, 4)
    variances = F.avg_pool2d(planes * planes, 4) - means * means
    covariance = F.avg_pool2d(thermal * luma, 4) - means[:, :1] * means[:, 1:]
    total_variance = variances[:, :1] + variances[:, 1:] + compositing.NOISE_VARIANCE
    # A fourth root compresses like a logarithm, and CPUs have a vector square root instruction.
    textures = (variances + 1).sqrt().sqrt()
    return torch.cat(
        [means * (2 / 255) - 1, textures * 0.2 - 1, covariance * 2 / total_variance], dim=1
    )


def measure_structure(visible_texture: Tensor, visible_detail: Tensor) -> Tensor:
    """Return three features at 1/16 scale that tell visible noise from a real scene.

    The first two are about -1 for noise, which hardly changes the means of cells and has the same
    variance in neighboring cells. The third falls from 0 to -1 as the image becomes smooth.

    Args:
        visible_texture: The compressed variance from `compute_block_features`, for each cell.
        visible_detail: Each cell's mean luma minus that of its neighborhood.
    """
    root_sigma = visible_texture * 5 + 5
    sigma = root_sigma * root_sigma
    deviations = torch.cat([visible_detail, 2 * (sigma - apply_box_blur(sigma))], dim=1).abs()
    means = apply_box_blur(F.avg_pool2d(torch.cat([sigma, deviations], dim=1), 2), 5)
    mean_sigma = means[:, :1]
    relative_deviations = torch.tanh(means[:, 1:] / mean_sigma * 5 - 2)
    return torch.cat([relative_deviations, torch.tanh(mean_sigma * (1 / 3)) - 1], dim=1)


def estimate_background(coarse_means: Tensor) -> Tensor:
    """Return the thermal background, which excludes warm peaks, and the local mean of the luma."""
    thermal, visible = coarse_means.split(1, dim=1)
    # This is an opening and one more cell of dilation. Otherwise the blur would lower the
    # background on the warm side of every edge, which would then count as heat.
    opened = dilate(erode(thermal, BACKGROUND_KERNEL_CELLS), BACKGROUND_KERNEL_CELLS + 2)
    return torch.cat([apply_box_blur(opened), apply_box_blur(visible, 5)], dim=1)


def repeat_pixels(maps: Tensor) -> Tensor:
    """Double the height and width of `maps` by nearest-neighbor upsampling."""
    return F.interpolate(maps, scale_factor=2)


class LiveNetwork(nn.Module):
    """A U-Net from block features to the coefficients of `compositing.compute_maps`.

    It has `width` channels at 1/8 and 1/16 of the frame size, and twice as many at 1/32.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(5, width, 4, stride=2, padding=1)
        self.contrast_stem = nn.Conv2d(6, width, 1)
        self.structure_stem = nn.Conv2d(3, width, 1)
        self.down_16 = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.residual_16 = nn.Conv2d(width, width, 3, padding=1)
        self.down_32 = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)
        self.residuals_32 = nn.ModuleList(
            nn.Conv2d(2 * width, 2 * width, 3, padding=1) for _ in range(2)
        )
        self.up_32 = nn.Conv2d(2 * width, width, 1)
        self.merge_16 = nn.Conv2d(width, width, 3, padding=1)
        # A full 3x3 convolution at 1/8 scale would be a third of the total cost.
        self.depthwise_8 = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.merge_8 = nn.Conv2d(width, width, 1)
        self.base_head = nn.Conv2d(width, 5, 1)
        self.detail_head = nn.Conv2d(width, 5, 1)
        # As one more task of the U-Net, noise detection was patchy and erased foliage.
        self.noise_head = nn.Conv2d(3, 1, 1)
        self.base_gain_in_noise = make_channel_buffer((1, 0))
        self.detail_gain_in_noise = make_channel_buffer((1, -0.85))
        self.gain_scale = make_channel_buffer((0.6, 1))
        self.gain_center = make_channel_buffer((0.6, 0))
        for layer in (self.stem, self.down_16, self.down_32, self.merge_16, self.merge_8):
            nn.init.kaiming_normal_(layer.weight)
        nn.init.kaiming_normal_(self.depthwise_8.weight, nonlinearity="linear")
        # The initial output is the visible image with some thermal detail and a faint highlight.
        with torch.no_grad():
            for head, bias in (
                (self.base_head, [-0.3, 0, 0, 0, 0]),
                (self.detail_head, [0, 0, -0.2, -0.7, 0]),
            ):
                head.weight *= 0.1
                head.bias.copy_(torch.tensor(bias))  # type: ignore[union-attr]
            self.noise_head.weight.view(-1).copy_(torch.tensor([-4, -8, 16]))
            self.noise_head.bias.fill_(-5)  # type: ignore[union-attr]

    def extract_features(
        self, blocks: Tensor, contrasts: Tensor, structure: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return feature maps at 1/8 and 1/16 scale, from inputs at 1/4, 1/8 and 1/16 scale."""
        features_8 = F.relu(self.stem(blocks) + self.contrast_stem(contrasts))
        features_16 = F.relu(self.down_16(features_8) + self.structure_stem(structure))
        features_16 = F.relu(features_16 + self.residual_16(features_16))
        features_32 = F.relu(self.down_32(features_16))
        for layer in self.residuals_32:
            features_32 = F.relu(features_32 + layer(features_32))
        features_16 = F.relu(self.merge_16(features_16 + repeat_pixels(self.up_32(features_32))))
        features_8 = self.depthwise_8(features_8 + repeat_pixels(features_16))
        return F.relu(self.merge_8(features_8)), features_16

    def forward(self, blocks: Tensor) -> Tensor:
        cells = F.avg_pool2d(blocks, 2)
        # These maps have two channels, thermal and visible, in gray levels.
        cell_means = cells[:, :2] * 127.5 + 127.5
        local_means = apply_box_blur(cell_means)
        cell_details = cell_means - local_means
        coarse_means = F.avg_pool2d(cell_means, 2)
        coarse_background = estimate_background(coarse_means)
        background = upsample(coarse_background, 2)
        thermal_background = background[:, :1]
        # This is how far the thermal background lies above the coldest region nearby.
        warmth = coarse_background[:, :1] - upsample(estimate_black_level(coarse_means[:, :1]), 2)

        heat_blocks = blocks[:, :1] - repeat_pixels(thermal_background * (2 / 255) - 1)
        differences = torch.cat(
            [cell_means - background, repeat_pixels(warmth), 4 * cell_details], dim=1
        )
        contrasts = torch.tanh(differences * (1 / 64))
        structure = measure_structure(cells[:, 3:4], cell_details[:, 1:])
        # The product is negative where the cameras cancel, which convolutions are slow to learn.
        features_8, features_16 = self.extract_features(
            torch.cat([heat_blocks, blocks[:, 1:]], dim=1),
            torch.cat([contrasts, contrasts[:, :1] * contrasts[:, 1:2]], dim=1),
            structure,
        )
        noise_weight = torch.sigmoid(self.noise_head(structure).float())

        # The brightness and the base gains are smoothed, because their edges would be visible.
        base_output = apply_box_blur(torch.tanh(self.base_head(features_16).float()))
        base_gain, background_gain, brightness = base_output.split(2, dim=1)
        base_gain = self._scale_gains(base_gain)
        base_gain = base_gain + noise_weight * (self.base_gain_in_noise - base_gain)
        background_levels = torch.cat([warmth, coarse_background[:, 1:] - 100], dim=1)
        source_offsets = background_gain * background_levels - base_gain * coarse_background
        base_offset = source_offsets.sum(dim=1, keepdim=True) + MAX_BRIGHTNESS_OFFSET * brightness
        base_coefficients = upsample(torch.cat([base_gain, base_offset], dim=1), 2)
        base_gain, base_offset = base_coefficients.split(2, dim=1)

        detail_output = torch.tanh(self.detail_head(features_8).float())
        detail_gain, margin, confidence, locality = detail_output.split([2, 1, 1, 1], dim=1)
        detail_gain = self._scale_gains(detail_gain)
        gain_to_noise = self.detail_gain_in_noise - detail_gain
        detail_gain = detail_gain + repeat_pixels(noise_weight) * gain_to_noise
        # The detail gains apply only to each pixel's difference from its local mean.
        mean_offsets = (base_gain - detail_gain) * local_means
        offset = base_offset + mean_offsets.sum(dim=1, keepdim=True)
        # A small object is judged against its immediate surroundings, which a large one would fill.
        local_excess = local_means[:, :1] - thermal_background
        threshold = thermal_background + (0.5 * locality + 0.5) * local_excess + 56 * margin + 24
        return torch.cat([detail_gain, offset, threshold, 0.5 * confidence + 0.5], dim=1)

    def _scale_gains(self, activations: Tensor) -> Tensor:
        """Map tanh `activations` to a thermal gain in [0, 1] and a visible gain in [-1, 1].

        The weighted sum is added to the visible image. The thermal gain can reach 1 exactly, and
        is limited to it so that sensor noise and column stripes are never amplified.
        """
        return (activations * self.gain_scale + self.gain_center).clamp(-1, 1)


class LiveModel(FusionModel):
    """The real-time fusion model. `width` is the number of hidden channels in its network."""

    revision = 3
    stride = compositing.NETWORK_STRIDE_PX
    kernel_version: ClassVar[int | None] = compositing.KERNEL_VERSION
    needs_supervision = True
    network_class: ClassVar[type[nn.Module]] = LiveNetwork

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.network = self.network_class(width)
        self.highlight_chroma = make_channel_buffer(compositing.HIGHLIGHT_CHROMA_BGR)

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        return self.render(thermal, visible)[0]

    def render(self, thermal: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fused image, and the highlight as a fraction of its maximum."""
        luma = compute_luma(visible)
        cells = self.network(compute_block_features(thermal, luma))
        coefficients = upsample(cells, compositing.CELL_SIZE_PX).split(1, dim=1)
        maps = compositing.compute_maps(thermal, luma, coefficients)
        fused = compositing.apply_maps(maps, visible, luma, self.highlight_chroma)
        return fused, maps.opacity / compositing.DEFAULT_HIGHLIGHT.max_opacity

    def build_loss_terms(self, batch: Batch) -> LossTerms:
        return build_live_loss_terms(self.render, batch)
