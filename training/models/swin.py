"""Swin transformer blocks (Liu et al., 2021), for feature maps with the layout NxHxWxC."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The maximum batch size of PyTorch's attention on CUDA.
MAX_WINDOWS_PER_BATCH = 65_535


class WindowAttention(nn.Module):
    """Self-attention within square windows of `window_size`, shifted by `shift_size` pixels.

    The input has `channels` channels, and its height and width are multiples of `window_size`.
    """

    offsets: Tensor  # the index into `position_bias` for each pair of tokens

    def __init__(self, channels: int, head_count: int, window_size: int, shift_size: int) -> None:
        super().__init__()
        self.channels = channels
        self.head_count = head_count
        self.window_size = window_size
        self.shift_size = shift_size
        self.project = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)
        table_size = 2 * window_size - 1  # relative positions along one axis
        self.position_bias = nn.Parameter(0.02 * torch.randn(head_count, table_size * table_size))
        coordinates = torch.arange(window_size)
        positions = (coordinates[:, None] * table_size + coordinates).flatten()
        offsets = positions[:, None] - positions + table_size**2 // 2
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        window_size = self.window_size
        channels = self.channels
        # Unlike a cyclic shift, padding does not join opposite borders, so no mask is needed.
        pad_start = self.shift_size
        pad_end = -self.shift_size % window_size
        x = F.pad(x, (0, 0, pad_start, pad_end, pad_start, pad_end))
        batch_size, height, width, _ = x.shape
        windows = x.reshape(-1, window_size, width // window_size, window_size * channels)
        tokens = windows.transpose(1, 2).reshape(-1, window_size * window_size, channels)
        # Three matrix products are faster than one product followed by a split.
        projections = zip(self.project.weight.chunk(3), self.project.bias.chunk(3), strict=True)
        queries, keys, values = (
            self._split_heads(F.linear(tokens, weight, bias)) for weight, bias in projections
        )
        position_bias = self.position_bias[:, self.offsets].to(queries.dtype)
        scale = (channels // self.head_count) ** -0.5
        attend = partial(F.scaled_dot_product_attention, attn_mask=position_bias, scale=scale)
        if torch.onnx.is_in_onnx_export() or len(queries) <= MAX_WINDOWS_PER_BATCH:
            attended = attend(queries, keys, values)
        else:
            batches = (tensor.split(MAX_WINDOWS_PER_BATCH) for tensor in (queries, keys, values))
            attended = torch.cat([attend(*batch) for batch in zip(*batches, strict=True)])
        if self.head_count > 1:
            attended = attended.transpose(1, 2)
        windows = attended.reshape(-1, width // window_size, window_size, window_size * channels)
        x = windows.transpose(1, 2).reshape(batch_size, height, width, channels)
        return self.out(x[:, pad_start : height - pad_end, pad_start : width - pad_end])

    def _split_heads(self, tokens: Tensor) -> Tensor:
        if self.head_count == 1:  # A single head needs no transposition.
            return tokens
        head_channels = self.channels // self.head_count
        heads = tokens.reshape(-1, self.window_size**2, self.head_count, head_channels)
        return heads.transpose(1, 2)


class SwinBlock(nn.Module):
    """`WindowAttention` and an MLP, each with a layer norm and a residual connection."""

    def __init__(
        self, channels: int, head_count: int, window_size: int, shift_size: int, mlp_ratio: int
    ) -> None:
        super().__init__()
        hidden_channels = mlp_ratio * channels
        self.attend = nn.Sequential(
            nn.LayerNorm(channels), WindowAttention(channels, head_count, window_size, shift_size)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, hidden_channels),
            nn.GELU(),
            nn.Linear(hidden_channels, channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.mlp(x)


class SwinBranch(nn.Module):
    """`group_count` residual groups of `layer_count` layers, with NxCxHxW input and output.

    Each layer consists of an unshifted `SwinBlock` and a shifted `SwinBlock`.
    """

    def __init__(
        self,
        channels: int,
        group_count: int,
        layer_count: int,
        head_count: int,
        window_size: int,
        mlp_ratio: int,
    ) -> None:
        super().__init__()
        shift_sizes = [0, window_size // 2] * layer_count
        self.embed = nn.Conv2d(1, channels, 1)
        self.groups = nn.ModuleList()
        for _ in range(group_count):
            blocks = [
                SwinBlock(channels, head_count, window_size, shift_size, mlp_ratio)
                for shift_size in shift_sizes
            ]
            self.groups.append(nn.Sequential(*blocks))

    def forward(self, image: Tensor) -> Tensor:
        x = self.embed(image).permute(0, 2, 3, 1)
        for group in self.groups:
            x = x + group(x)
        return x.permute(0, 3, 1, 2)
