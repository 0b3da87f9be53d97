"""MSML-DenseXmer.

Equation numbers refer to the paper. `docs/densexmer.md` lists the implementation decisions.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from duskfuse.training import losses
from duskfuse.training.models.base import Batch, FusionModel, LossTerms, get_choice
from duskfuse.training.models.swin import SwinBranch

# tanh never reaches its limits, so its range is scaled to extend past 0 and 255, and then clipped.
TANH_SCALE = 400
# The weight of the MRI in the luma of saturated false-color pixels.
FALSE_COLOR_MRI_WEIGHT = 0.5


class DenseBlock(nn.Module):
    """Densely connected convolutions and a 1x1 transition layer (equation 1)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        growth_rate: int,
        layer_count: int,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for index in range(layer_count):
            layer_channels = in_channels + index * growth_rate
            conv = nn.Conv2d(layer_channels, growth_rate, kernel_size, padding=kernel_size // 2)
            self.layers.append(nn.Sequential(conv, nn.BatchNorm2d(growth_rate), nn.ReLU()))
        self.transition = nn.Conv2d(in_channels + layer_count * growth_rate, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], dim=1)
        return self.transition(x)

    def fold_weights(self) -> nn.Module:
        """Return the equivalent `FoldedDenseBlock`."""
        return FoldedDenseBlock(self)


class FoldedDenseBlock(nn.Module):
    """The inference form of `block`, which convolves each feature map once for all later layers.

    Those convolutions have enough output channels to fill a CPU's vector registers.
    """

    @torch.no_grad()
    def __init__(self, block: DenseBlock) -> None:
        super().__init__()
        convs = [fuse_conv_bn_eval(*layer.eval()[:2]) for layer in block.layers]  # type: ignore[index]
        self.growth_rate = convs[0].out_channels
        self.transition = block.transition
        self.scatters = nn.ModuleList()
        kernel_size = convs[0].weight.shape[-1]
        first_channel = 0
        for index, conv in enumerate(convs):
            channels = slice(first_channel, conv.in_channels)
            weight = torch.cat([consumer.weight[:, channels] for consumer in convs[index:]])
            scatter = nn.Conv2d(
                weight.shape[1], len(weight), kernel_size, padding=kernel_size // 2, bias=not index
            )
            scatter.weight.copy_(weight)
            if scatter.bias is not None:  # The first convolution adds the biases of all layers.
                scatter.bias.copy_(torch.cat([consumer.bias for consumer in convs]))
            self.scatters.append(scatter)
            first_channel = conv.in_channels

    def forward(self, x: Tensor) -> Tensor:
        feature_maps = [x]
        partial_sums = None
        for scatter in self.scatters:
            sums = scatter(feature_maps[-1])
            if partial_sums is not None:
                sums = sums + partial_sums
            feature_maps.append(F.relu(sums[:, : self.growth_rate]))
            partial_sums = sums[:, self.growth_rate :]
        return self.transition(torch.cat(feature_maps, dim=1))


class DenseBranch(nn.Module):
    """Three dense blocks, with kernel sizes 3, 5 and 7, and their merge (equations 2 and 3)."""

    def __init__(
        self, width: int, block_channels: Sequence[int], growth_rate: int, layer_count: int
    ) -> None:
        super().__init__()
        block_specs = zip([1, *block_channels[:-1]], block_channels, (3, 5, 7), strict=True)
        self.blocks = nn.ModuleList(
            DenseBlock(in_channels, out_channels, kernel_size, growth_rate, layer_count)
            for in_channels, out_channels, kernel_size in block_specs
        )
        self.merge = nn.Conv2d(sum(block_channels), width, 1)

    def forward(self, x: Tensor) -> Tensor:
        block_outputs = []
        for block in self.blocks:
            x = block(x)
            block_outputs.append(x)
        return self.merge(torch.cat(block_outputs, dim=1))


class HybridNormFusion(nn.Module):
    """Blends two feature maps with per-pixel and per-channel weights (equations 4 to 12).

    Args:
        norm_weights: The weights of the L1, L2 and L-infinity norms.
        sharpness: The inverse temperature of the softmax over the two sources.
        pixel_weight: The fraction of the blend that the per-pixel weights determine.
    """

    def __init__(
        self, norm_weights: Sequence[float], sharpness: float, pixel_weight: float
    ) -> None:
        super().__init__()
        self.pixel_weight = pixel_weight
        self.l1_weight, self.l2_weight, self.linf_weight = (
            sharpness * weight for weight in norm_weights
        )

    def compute_activity(self, features: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Return the weighted sum of the three norms of `features` over `axes`."""
        # The norms use means, because sums over a frame saturate the softmax and overflow FP16.
        magnitude = features.float().abs()
        return (
            self.l1_weight * magnitude.mean(axes, keepdim=True)
            + self.l2_weight * ((magnitude * magnitude).mean(axes, keepdim=True) + 1e-12).sqrt()
            + self.linf_weight * magnitude.amax(axes, keepdim=True)
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        # The sigmoid of a difference equals a softmax over two values.
        per_pixel, per_channel = (
            torch.sigmoid(self.compute_activity(first, axes) - self.compute_activity(second, axes))
            for axes in ((1,), (2, 3))
        )
        # The branches are averaged, not summed, so that an image fused with itself is unchanged.
        weight = self.pixel_weight * per_pixel + (1 - self.pixel_weight) * per_channel
        return second + weight * (first - second)


class DenseXmer(FusionModel):
    """An autoencoder whose features are fused by `HybridNormFusion`.

    Args:
        branches: The encoder branches to use: "dense", "swin" or both.
        width: The number of feature channels.
        filters: The output channels of the three dense blocks.
        growth: The number of channels that each dense layer adds.
        dense_layers: The number of layers per dense block.
        groups: The number of residual Swin groups.
        swin_layers: The number of layers per Swin group.
        heads: The number of attention heads.
        mlp_ratio: The hidden width of the Swin MLPs, as a multiple of `width`.
        norms: The `norm_weights` of `HybridNormFusion`.
        sharpness: The `sharpness` of `HybridNormFusion`.
        pixel_share: The `pixel_weight` of `HybridNormFusion`.
        keep_anatomy: Whether to restore MRI detail in hot spots, which the paper does not do.
    """

    stride = 7  # also the Swin window size

    def __init__(
        self,
        branches: Sequence[str] = ("dense", "swin"),
        width: int = 96,
        filters: Sequence[int] = (32, 64, 128),
        growth: int = 32,
        dense_layers: int = 6,
        groups: int = 3,
        swin_layers: int = 6,
        heads: int = 3,
        mlp_ratio: int = 4,
        norms: Sequence[float] = (0.15, 0.05, 0.8),
        sharpness: float = 20.0,
        pixel_share: float = 0.5,
        keep_anatomy: bool = False,
    ) -> None:
        super().__init__()
        self.keep_anatomy = keep_anatomy
        factories: dict[str, Callable[[], nn.Module]] = {
            "dense": partial(DenseBranch, width, filters, growth, dense_layers),
            "swin": partial(SwinBranch, width, groups, swin_layers, heads, self.stride, mlp_ratio),
        }
        self.branches = nn.ModuleDict({name: get_choice(factories, name)() for name in branches})
        self.aggregate = nn.Conv2d(len(branches) * width, width, 1)
        self.fusion = HybridNormFusion(norms, sharpness, pixel_share)
        self.decoder = nn.Conv2d(width, 1, 1, bias=False)

    def encode(self, gray: Tensor) -> Tensor:
        """Return the features of the Nx1xHxW image `gray`."""
        branch_outputs = [branch(gray / 255) for branch in self.branches.values()]
        return self.aggregate(torch.cat(branch_outputs, dim=1))

    def decode(self, features: Tensor) -> Tensor:
        """Return the unclipped Nx1xHxW image for `features`."""
        return TANH_SCALE * torch.tanh(self.decoder(features).float())

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        luma = losses.to_luma(visible)
        features = self.encode(torch.cat([thermal, luma]))
        fused = self.decode(self.fusion(*features.chunk(2)))
        if self.keep_anatomy:
            fused = _restore_mri_detail(fused, thermal, luma, visible)
        # Changing only the luma preserves the false color of PET and SPECT.
        return visible + (fused - luma)

    def build_loss_terms(self, batch: Batch) -> LossTerms:
        """Return the self-reconstruction losses (equations 13 to 16), and three additional ones."""
        thermal, visible = batch["thermal"], batch["visible"]
        images = torch.cat([thermal, losses.to_luma(visible)])
        features = self.encode(images)
        reconstructed = self.decode(features)
        fused = self.decode(self.fusion(*features.chunk(2)))
        sources = torch.cat(images.chunk(2), dim=1)
        return {
            "mae": lambda: F.l1_loss(reconstructed, images) / 255,
            "ssim": lambda: 1 - losses.compute_standard_ssim(reconstructed, images),
            "glcm": lambda: (
                (_compute_glcm(reconstructed) - _compute_glcm(images)).abs().sum((1, 2)).mean()
            ),
            # The remaining terms are not in the paper. The fusion rule assumes that a large norm
            # means a strong signal, which reconstruction alone does not ensure.
            "activity": lambda: features.float().square().mean(),
            "intensity": lambda: F.l1_loss(fused, sources.amax(dim=1, keepdim=True)) / 255,
            "qabf": lambda: (
                1 - losses.compute_qabf(losses.compute_sobel(fused), losses.compute_sobel(sources))
            ),
        }


def _apply_low_pass(image: Tensor) -> Tensor:
    """Approximate a Gaussian blur of sigma 2 with two box filters."""
    for _ in range(2):
        image = F.avg_pool2d(image, 5, stride=1, padding=2, count_include_pad=False)
    return image


def _restore_mri_detail(fused: Tensor, mri: Tensor, luma: Tensor, visible: Tensor) -> Tensor:
    """Restore the detail of `mri` in hot spots of `visible`, which dominate the fusion rule."""
    # In false color, the chroma encodes the scan's value, so the luma can show the MRI.
    chroma = visible.amax(dim=1, keepdim=True) - visible.amin(dim=1, keepdim=True)
    fused = fused + FALSE_COLOR_MRI_WEIGHT * (chroma / 128).clamp(max=1) * (mri - fused)
    # Otherwise, a hot spot keeps its luma, and only the highest frequencies come from the MRI.
    mri_detail = mri - _apply_low_pass(mri)
    luma_detail = luma - _apply_low_pass(luma)
    mri_energy = _apply_low_pass(mri_detail.abs())
    luma_energy = _apply_low_pass(luma_detail.abs())
    mri_weight = (2 * (mri_energy - luma_energy) / (mri_energy + luma_energy + 1)).clamp(0, 1)
    hot_spot_mask = ((luma - 96) / 32).clamp(0, 1)
    residual = mri - fused
    return fused + hot_spot_mask * mri_weight * (residual - _apply_low_pass(residual))


def _compute_glcm(image: Tensor, bin_count: int = 16) -> Tensor:
    """Return the normalized gray-level co-occurrence matrix of horizontally adjacent pixels.

    Soft binning makes the counts differentiable.
    """
    bin_position = image.clamp(0, 255) * ((bin_count - 1) / 255)
    bin_centers = torch.arange(bin_count, device=image.device)[:, None, None]
    bin_weights = F.relu(1 - (bin_position - bin_centers).abs())
    left = bin_weights[..., :-1].flatten(2)
    right = bin_weights[..., 1:].flatten(2)
    with losses.disable_autocast(image):
        return left @ right.transpose(1, 2) / left.shape[2]
