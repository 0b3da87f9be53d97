"""Revision 1 of `live`, with which the weights of release 0.1.0 are exported and fine-tuned."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.training.models.base import upsample
from duskfuse.training.models.live_2 import LiveModelV2
from duskfuse.training.morphology import apply_box_blur

MAX_DETAIL_GAIN = 2.0
MAX_BASE_GAIN = 1.5


class LiveNetworkV1(nn.Module):
    """Maps block features to a gain per plane and an offset in gray levels, for each 8x8 cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine = nn.Conv2d(5, width, 4, stride=2, padding=1)
        self.coarse = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.context = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
            for dilation in (1, 2, 4)
        )
        self.scene = nn.Conv2d(width, width, 1)
        self.merge = nn.Conv2d(width, width, 3, padding=1)
        self.detail_gain = nn.Conv2d(width, 3, 1)
        self.base_gain = nn.Conv2d(width, 3, 1)
        self.exposure = nn.Conv2d(width, 3, 1)
        # The initial output is an even blend of the planes.
        for head in (self.detail_gain, self.base_gain):
            nn.init.constant_(head.bias, -1.0)  # type: ignore[arg-type]

    def forward(self, block_features: Tensor) -> Tensor:
        fine = F.relu(self.fine(block_features))
        coarse = F.relu(self.coarse(fine))
        coarse = coarse + self.scene(F.adaptive_avg_pool2d(coarse, 1))
        for layer in self.context:
            coarse = F.relu(coarse + layer(coarse))
        fine = F.relu(self.merge(fine + F.interpolate(coarse, scale_factor=2)))
        detail_gain = MAX_DETAIL_GAIN * torch.sigmoid(self.detail_gain(fine).float())
        # The base gains are smoothed, because their edges would be visible in the output.
        coarse_base_gain = MAX_BASE_GAIN * torch.sigmoid(self.base_gain(coarse).float())
        base_gain = upsample(apply_box_blur(coarse_base_gain), 2)

        # The offset is derived from the gains, because a learned offset hallucinates warm blobs in
        # smoke.
        local_mean = apply_box_blur(F.avg_pool2d(block_features[:, :3], 2) * 127.5 + 127.5)
        frame_mean = F.adaptive_avg_pool2d(local_mean, 1)
        plane_offsets = base_gain * (local_mean - frame_mean) - detail_gain * local_mean
        # The brightness is a learned mix of the frame means, which can exclude a washed-out camera.
        exposure = self.exposure(F.adaptive_avg_pool2d(coarse, 1)).float().softmax(dim=1)
        offset = (plane_offsets + exposure * frame_mean).sum(dim=1, keepdim=True)
        return torch.cat([detail_gain, offset], dim=1)


class LiveModelV1(LiveModelV2):
    """Replaces the visible luma with an affine combination of the three input planes."""

    revision = 1
    network_class = LiveNetworkV1

    def apply_coefficients(
        self, planes: Tensor, visible: Tensor, coefficients: Tensor
    ) -> tuple[Tensor, Tensor]:
        gains, offset = coefficients.split([3, 1], dim=1)
        fused_luma = (gains * planes).sum(dim=1, keepdim=True) + offset
        return visible + (fused_luma - planes[:, 1:2]), torch.zeros_like(offset)
