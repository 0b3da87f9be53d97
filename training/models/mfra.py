"""MFRA-Fuse.

Equation numbers refer to the paper. `docs/mfra.md` lists the implementation decisions.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.training import losses
from duskfuse.training.models import repvgg
from duskfuse.training.models.base import Batch, FusionModel, LossTerms, get_choice, upsample

# Keys and values are pooled to this many regions along each axis.
REGION_GRID_SIZE = 4


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution that preserves the image size, followed by batch norm and ReLU."""
    padding = dilation * (kernel_size // 2)
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


def make_shallow_embedding(width: int, out_channels: int) -> nn.Sequential:
    """Return two 3x3 convolutions with `width` hidden channels, and a batch norm (equation 6)."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, padding_mode="replicate"),
        nn.ReLU(),
        nn.Conv2d(width, out_channels, 3, padding=1, padding_mode="replicate"),
        nn.BatchNorm2d(out_channels),
    )


class Aspp(nn.Module):
    """Atrous spatial pyramid pooling with `width` channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # This generator is lazy, so the 1x1 branch draws its initial weights first.
        dilated = (make_conv_block(width, width, 3, dilation) for dilation in (1, 2, 4))
        self.branches = nn.ModuleList([make_conv_block(width, width), *dilated])
        self.whole_image = nn.Conv2d(width, width, 1)
        self.merge = make_conv_block(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        local = self.merge(torch.cat([branch(x) for branch in self.branches], dim=1))
        return local + self.whole_image(F.adaptive_avg_pool2d(x, 1))


def make_backbone(stage_widths: Sequence[int], stage_depths: Sequence[int]) -> list[nn.Module]:
    """Return RepVGG stages with `stage_widths` channels and `stage_depths` blocks."""
    stage_specs = zip(pairwise([3, *stage_widths]), stage_depths, strict=True)
    return [
        repvgg.make_stage(in_channels, out_channels, depth)
        for (in_channels, out_channels), depth in stage_specs
    ]


class DeepEmbedding(nn.Module):
    """A RepVGG backbone, ASPP and a feature pyramid with `width` channels (equations 1 to 5)."""

    def __init__(
        self, width: int, stage_widths: Sequence[int], stage_depths: Sequence[int]
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(make_backbone(stage_widths, stage_depths))
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in stage_widths)
        self.aspp = Aspp(width)
        self.cascade = nn.ModuleList(make_conv_block(width, width, 3) for _ in stage_widths[1:])
        # A 1x1 convolution of upsampled, concatenated maps equals the sum of a 1x1 convolution of
        # each map at its own resolution.
        self.merges = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in stage_widths)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            pyramid.append(lateral(x))
        x = self.aspp(pyramid.pop())
        merged = self.merges[0](x)
        for refine, merge in zip(self.cascade, self.merges[1:], strict=True):
            x = refine(upsample(x, 2) + pyramid.pop())
            merged = upsample(merged, 2) + merge(x)
        return upsample(merged, 2)


def make_repvgg_embedding(
    width: int, stage_widths: Sequence[int], stage_depths: Sequence[int]
) -> nn.Module:
    """Return the backbone alone, projected to `width` channels and upsampled to the input size."""
    return nn.Sequential(
        *make_backbone(stage_widths, stage_depths),
        nn.Conv2d(stage_widths[-1], width, 1),
        nn.Upsample(scale_factor=2 ** len(stage_widths), mode="bilinear"),
    )


QUERY_EMBEDDINGS: dict[str, Callable[..., nn.Module]] = {
    "deep": DeepEmbedding,
    "repvgg": make_repvgg_embedding,
    "shallow": lambda width, *_: make_shallow_embedding(width, width),
}


def to_tokens(maps: Tensor) -> Tensor:
    """Convert NxCxHxW `maps` to Nx(HW)xC tokens."""
    # ONNX Runtime fuses this permutation with a convolution.
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def pool_region_tokens(maps: Tensor) -> Tensor:
    """Average `maps` to one token per cell of a fixed grid.

    With a fixed number of keys, the cost of global attention is linear in the number of pixels.
    """
    maps = F.avg_pool2d(maps, 4)
    batch_size, channels, height, width = maps.shape
    leading_shape = batch_size, channels, REGION_GRID_SIZE
    rows = maps.reshape(*leading_shape, height // REGION_GRID_SIZE, width).mean(dim=3)
    regions = rows.reshape(*leading_shape, REGION_GRID_SIZE, width // REGION_GRID_SIZE).mean(dim=4)
    return to_tokens(regions)


class Attention(nn.Module):
    """Attention with a query per pixel, and a key and a value per region (equations 7 to 11)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def compute_attention(self, queries: Tensor, region_tokens: Tensor) -> Tensor:
        """Attend from `queries` to `region_tokens`, which concatenates keys and values.

        The result includes the output projection. To save computation, all four projections are
        applied to the few region tokens instead of to every pixel.
        """
        keys, values = region_tokens.chunk(2, dim=2)
        keys = (self.key(keys) * keys.shape[2] ** -0.5).transpose(1, 2)
        logits = queries @ (self.query.weight.T @ keys) + self.query.bias[None] @ keys
        return logits.softmax(dim=2) @ self.out(self.value(values))

    def forward(self, queries: Tensor, region_tokens: Tensor, _pixel_values: Tensor) -> Tensor:
        return self.dropout(self.compute_attention(queries, region_tokens))


class ResidualAttention(Attention):
    """`Attention` with a residual connection from the per-pixel values (equation 12)."""

    def forward(self, queries: Tensor, region_tokens: Tensor, pixel_values: Tensor) -> Tensor:
        weight = self.out.weight @ self.value.weight
        bias = self.out.weight @ self.value.bias
        residual = F.linear(pixel_values, weight, bias)
        return self.dropout(residual + self.compute_attention(queries, region_tokens))


ATTENTION_CLASSES = {"residual": ResidualAttention, "plain": Attention}

NORMALIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda edges: edges.flatten(2).softmax(dim=2).view_as(edges),
}


class Mfra(FusionModel):
    """Fuses the two images with self-attention and two rounds of cross-attention.

    Args:
        width: The number of channels of queries, keys and values.
        head_width: The hidden width of the output MLP.
        stage_widths: The number of channels of each RepVGG stage.
        stage_depths: The number of blocks of each RepVGG stage.
        query: A key of `QUERY_EMBEDDINGS`.
        attention: A key of `ATTENTION_CLASSES`, which selects the cross-attention.
        normaliser: A key of `NORMALIZERS`, which selects the function in equation 18.
        dropout: The dropout probability after each attention layer.
        visible_colour: Whether to predict only the luma and preserve the visible chroma.
    """

    stride = 16

    def __init__(
        self,
        width: int = 32,
        head_width: int = 64,
        stage_widths: Sequence[int] = (48, 48, 96, 192),
        stage_depths: Sequence[int] = (1, 2, 4, 14),
        query: str = "deep",
        attention: str = "residual",
        normaliser: str = "sigmoid",
        dropout: float = 0.0,
        visible_colour: bool = False,
    ) -> None:
        super().__init__()
        self.keep_visible_color = visible_colour
        self.normalize_edges = get_choice(NORMALIZERS, normaliser)
        self.queries = get_choice(QUERY_EMBEDDINGS, query)(width, stage_widths, stage_depths)
        self.keys_values = nn.ModuleList(make_shallow_embedding(width, 2 * width) for _ in range(2))
        self.self_attention = nn.ModuleList(Attention(width, dropout) for _ in range(2))
        self.cross_attention = nn.ModuleList(
            get_choice(ATTENTION_CLASSES, attention)(width, dropout) for _ in range(4)
        )
        self.head = nn.Sequential(
            nn.Linear(2 * width, head_width), nn.ReLU(), nn.Linear(head_width, 3)
        )

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        images = [image / 127.5 - 1 for image in (torch.cat([thermal] * 3, dim=1), visible)]
        embeddings = [embed(image) for embed, image in zip(self.keys_values, images, strict=True)]
        # Each camera's memory consists of its region tokens and its per-pixel values.
        thermal_memory, visible_memory = (
            (pool_region_tokens(maps), to_tokens(maps).chunk(2, dim=2)[1]) for maps in embeddings
        )
        thermal_query, visible_query = to_tokens(self.queries(torch.cat(images))).chunk(2)
        thermal_query = self.self_attention[0](thermal_query, *thermal_memory)
        visible_query = self.self_attention[1](visible_query, *visible_memory)
        for index in (0, 2):
            thermal_query, visible_query = (
                self.cross_attention[index](visible_query, *thermal_memory),
                self.cross_attention[index + 1](thermal_query, *visible_memory),
            )
        attended = (thermal_query + visible_query) / 2  # equation 13
        detailed = attended + (thermal_memory[1] + visible_memory[1]) / 2  # equation 14
        fused = self.head(torch.cat([attended, detailed], dim=2))  # equation 15
        fused = fused.transpose(1, 2).reshape(visible.shape).float() * 127.5 + 127.5
        # Three unconstrained channels can tint a gray scene, whereas a luma change cannot.
        return visible + losses.to_luma(fused - visible) if self.keep_visible_color else fused

    def build_loss_terms(self, batch: Batch) -> LossTerms:
        """Return the terms of the paper's loss (equations 16 to 28), and a VIF term."""
        thermal, visible = batch["thermal"], batch["visible"]
        fused = self(thermal, visible)
        sources = torch.cat([thermal, losses.to_luma(visible)], dim=1)
        fused_gradients, source_gradients = (
            losses.compute_sobel(F.pad(images, [1] * 4, mode="replicate"))
            for images in (losses.to_luma(fused), sources)
        )
        source_magnitudes = source_gradients[0].abs() + source_gradients[1].abs()
        weight = self.normalize_edges(source_magnitudes.amax(dim=1, keepdim=True))  # equation 18
        target = torch.lerp(visible, torch.maximum(thermal, visible), weight)  # equation 19
        return {
            # Equation 20.
            "pixel": lambda: F.smooth_l1_loss(fused / 255, target / 255, beta=0.3),
            # Equation 17.
            "texture": lambda: losses.compute_max_gradient_loss(fused_gradients, source_gradients),
            "colour": lambda: _compute_color_loss(fused / 255, visible / 255),
            # This term is not in the paper. It compensates for the contrast that three
            # unconstrained output channels would provide.
            "vif": lambda: 2 - losses.compute_vif(losses.to_luma(fused), sources),
        }


def _compute_color_loss(fused: Tensor, visible: Tensor) -> Tensor:
    """Implement equations 21 to 28. Equation 27 is misprinted, and read as the redmean distance."""
    red_mean = (fused[:, 2] + visible[:, 2]).clamp(0, 2) * (255 / 512)
    blue, green, red = ((visible - fused) ** 2).unbind(dim=1)
    squared_distance = (2 + red_mean) * red + 4 * green + (2 + 255 / 256 - red_mean) * blue
    # The epsilon avoids the infinite derivative of the square root at zero.
    distance = (squared_distance + 1e-8).sqrt()
    return F.mse_loss(fused, visible) + (1 - torch.exp(-distance / 255)).mean()
