"""The diagnostic images of a training run: loss curves and sample outputs."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.image_ops import to_uint8
from duskfuse.training.models.base import FusionModel


def plot_history(history: list[dict[str, float]], path: Path) -> None:
    """Save a figure to `path` with one subplot for each validation loss in `history`."""
    loss_names = [name for name in history[-1] if name not in ("step", "training loss")]
    steps = [row["step"] for row in history]
    row_count = -(-len(loss_names) // 4)
    figure = Figure(figsize=(12, 2.4 * row_count), layout="tight")
    for index, name in enumerate(loss_names, 1):
        axes = figure.add_subplot(row_count, 4, index, title=name, xlabel="step")
        axes.plot(steps, [row[name] for row in history], ".-", label="validation")
    figure.axes[0].plot(steps, [row["training loss"] for row in history], ".-", label="training")
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


@torch.no_grad()
def save_sample_grid(model: FusionModel, thermal: Tensor, visible: Tensor, path: Path) -> None:
    """Save a grid to `path` with one column per sample: `thermal`, `visible` and the output."""
    output = F.interpolate(model(thermal, visible), visible.shape[2:])
    rows = [images.expand_as(visible) for images in (thermal, visible, output)]
    columns = torch.cat(rows, dim=2).permute(0, 2, 3, 1)
    write_image(path, to_uint8(np.hstack(list(columns.cpu().numpy()))))
