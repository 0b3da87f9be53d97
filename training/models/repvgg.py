"""RepVGG (Ding et al., 2021): three branches in training, folded into one for inference."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights


class RepVggBlock(nn.Module):
    """Sums a 3x3 convolution (`wide`), a 1x1 convolution (`point`) and the identity.

    Each branch has its own batch norm. The identity is omitted if the block changes the shape.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.wide = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.point = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        has_identity = in_channels == out_channels and stride == 1
        self.norms = nn.ModuleList(nn.BatchNorm2d(out_channels) for _ in range(2 + has_identity))

    def forward(self, x: Tensor) -> Tensor:
        branches = zip(self.norms, (self.wide(x), self.point(x), x), strict=False)
        return F.relu(sum((norm(branch) for norm, branch in branches), x.new_zeros(())))

    @torch.no_grad()
    def fold_weights(self) -> nn.Module:
        """Return one 3x3 convolution and a ReLU that equal this block in evaluation mode."""
        conv = self.wide
        identity = torch.eye(conv.out_channels, conv.in_channels)[..., None, None].to(conv.weight)
        kernels = conv.weight, F.pad(self.point.weight, [1] * 4), F.pad(identity, [1] * 4)
        folded = nn.Conv2d(conv.in_channels, conv.out_channels, 3, conv.stride[0], padding=1)
        norms: list[Any] = list(self.norms)
        branches = [
            fuse_conv_bn_weights(
                kernel, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            for norm, kernel in zip(norms, kernels, strict=False)
        ]
        weights, biases = zip(*branches, strict=True)
        folded.load_state_dict({"weight": sum(weights), "bias": sum(biases)})
        return nn.Sequential(folded, nn.ReLU())


def make_stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
    """Return `depth` blocks, of which the first halves the resolution."""
    # This generator is lazy, so the first block draws its initial weights first.
    later_blocks = (RepVggBlock(out_channels, out_channels, 1) for _ in range(depth - 1))
    return nn.Sequential(RepVggBlock(in_channels, out_channels, 2), *later_blocks)
