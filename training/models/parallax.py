"""The `parallax` model, which estimates the disparity between the thermal and visible images.

`runtime/inference/disparity_encoding.py` defines the encoding of its output.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.inference.disparity_encoding import (
    DISPARITY_CANDIDATES_PX,
    DISPARITY_CELL_SIZE_PX,
    DISPARITY_STEPS_PER_PX,
    DISPARITY_STRIDE_PX,
    DISPARITY_ZERO_POINT,
)
from duskfuse.training.models.base import Batch, FusionModel, LossTerms

DISPARITY_STEP_PX = DISPARITY_CANDIDATES_PX[1] - DISPARITY_CANDIDATES_PX[0]
EDGE_CHANNELS = 16
DESCRIPTOR_CHANNELS = 8


class EdgeEncoder(nn.Module):
    """Encodes one camera's edges as descriptors that are comparable across cameras.

    Disparity is horizontal, so only the vertical stride is as large as a cell.
    """

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(
            torch.randn(EDGE_CHANNELS, 1, DISPARITY_CELL_SIZE_PX + 2, DISPARITY_STEP_PX + 2) / 5
        )
        self.mix = nn.Conv2d(EDGE_CHANNELS, EDGE_CHANNELS, (1, 3), padding=(0, 1))
        self.code = nn.Conv2d(EDGE_CHANNELS, DESCRIPTOR_CHANNELS, 1)

    def forward(self, gray: Tensor) -> Tensor:
        # Intensity and edge polarity differ between the cameras, so the filters have zero mean and
        # only the magnitude of their response is used.
        filters = self.filters - self.filters.mean(dim=(2, 3), keepdim=True)
        stride = DISPARITY_CELL_SIZE_PX, DISPARITY_STEP_PX
        edges = F.conv2d(gray, filters, stride=stride, padding=1).abs()
        edges = edges * (_sum_channels(edges) / EDGE_CHANNELS + 3).reciprocal()
        return self.code(F.relu(self.mix(edges)))

    def fold_weights(self) -> "EdgeEncoder":
        """Quantize the filters in place, so that each sums to exactly 0 in FP16. Return `self`.

        Otherwise, a bright uniform region would produce an edge response.
        """
        flat_filters = self.filters.data.flatten(1)
        quantized = ((flat_filters - flat_filters.mean(dim=1, keepdim=True)) * 512).round() / 512
        quantized[:, 0] -= quantized.sum(dim=1)
        self.filters.data = quantized.view_as(self.filters)
        return self


class ContextPyramidLevel(nn.Module):
    """Computes a residual at half resolution, which enlarges the receptive field.

    The input and output have `channels` channels. This level has `width` hidden channels, and each
    of `inner_widths` adds a nested level.
    """

    def __init__(self, channels: int, width: int, *inner_widths: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(channels, width, 3, stride=2, padding=1)
        self.inner = (
            ContextPyramidLevel(width, *inner_widths)
            if inner_widths
            else nn.Conv2d(width, width, 5, padding=2)
        )
        self.merge = nn.Conv2d(width, width, 3, padding=1)
        self.up = nn.Conv2d(width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        coarse = F.relu(self.down(x))
        coarse = F.relu(self.merge(F.relu(coarse + self.inner(coarse))))
        return F.interpolate(self.up(coarse), scale_factor=2)


class ParallaxModel(FusionModel):
    """Correlates edge descriptors at each candidate disparity, and aggregates the cost volume."""

    task = "parallax"
    stride = DISPARITY_STRIDE_PX

    def __init__(self) -> None:
        super().__init__()
        self.thermal = EdgeEncoder()
        self.visible = EdgeEncoder()
        self.gather = nn.Conv2d(len(DISPARITY_CANDIDATES_PX) + 6, 16, (1, 2), stride=(1, 2))
        self.wider = ContextPyramidLevel(16, 16, 32, 32)
        self.spread = nn.Conv2d(16, 16, 3, padding=1)
        self.score = nn.Conv2d(16, len(DISPARITY_CANDIDATES_PX), 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, a=0.7)

    def compute_logits(self, thermal: Tensor, visible: Tensor) -> Tensor:
        """Return one logit per candidate disparity for each cell of `visible`."""
        thermal_descriptors = self.thermal(thermal)
        visible_descriptors = self.visible(visible[:, 1:2])
        pad_left = -DISPARITY_CANDIDATES_PX[0] // DISPARITY_STEP_PX
        pad_right = DISPARITY_CANDIDATES_PX[-1] // DISPARITY_STEP_PX
        width = visible_descriptors.shape[3]
        thermal_descriptors = F.pad(thermal_descriptors, (pad_left, pad_right))
        correlations = [
            _sum_channels(thermal_descriptors[..., offset : offset + width] * visible_descriptors)
            for offset in range(len(DISPARITY_CANDIDATES_PX))
        ]
        # Six visible descriptor channels indicate object boundaries, and whether there is signal.
        cost_volume = torch.cat([*correlations, visible_descriptors[:, :6]], dim=1)
        features = F.relu(self.gather(cost_volume))
        features = F.relu(features + self.wider(features))
        return self.score(F.relu(self.spread(features))).float()

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        disparity_px = _compute_soft_argmax(self.compute_logits(thermal, visible))
        return DISPARITY_ZERO_POINT + DISPARITY_STEPS_PER_PX * disparity_px

    def build_loss_terms(self, batch: Batch) -> LossTerms:
        """Return the cross-entropy (`surprise`) and the L1 error in pixels (`miss`)."""
        logits = self.compute_logits(batch["thermal"], batch["visible"])
        target_px = batch["disparity"]
        weight = batch["weight"]
        candidates_px = _make_candidate_tensor(target_px.device)
        # The target distribution interpolates linearly between the two nearest candidates.
        target_probabilities = F.relu(1 - (target_px - candidates_px).abs() / DISPARITY_STEP_PX)
        cross_entropy = -(target_probabilities * logits.log_softmax(dim=1)).sum(dim=1, keepdim=True)
        return {
            "surprise": lambda: (weight * cross_entropy).mean(),
            "miss": lambda: (weight * (_compute_soft_argmax(logits) - target_px).abs()).mean(),
        }


def _sum_channels(maps: Tensor) -> Tensor:
    # ONNX Runtime runs this matrix product much faster than ReduceSum.
    ones = torch.ones(1, int(maps.shape[1]), device=maps.device)
    return (ones @ maps.flatten(2)).view(-1, 1, maps.shape[2], maps.shape[3])


def _make_candidate_tensor(device: torch.device) -> Tensor:
    return torch.linspace(
        DISPARITY_CANDIDATES_PX[0],
        DISPARITY_CANDIDATES_PX[-1],
        len(DISPARITY_CANDIDATES_PX),
        device=device,
    ).view(1, -1, 1, 1)


def _compute_soft_argmax(logits: Tensor) -> Tensor:
    """Return the expected disparity in pixels under a softmax of `logits` at temperature 0.5.

    The result is close to the most likely candidate, but is continuous in `logits`.
    """
    weights = (2 * (logits - logits.amax(dim=1, keepdim=True))).exp()
    weighted_sum = (weights * _make_candidate_tensor(logits.device)).sum(dim=1, keepdim=True)
    return weighted_sum / weights.sum(dim=1, keepdim=True)
