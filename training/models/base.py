"""The base class of all models, and the helpers that they share.

The attribute names of submodules are `state_dict` keys in released checkpoints and bundles, and the
constructor parameters of a model are its stored `options`. Renaming either breaks those files.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.inference.bundle import ModelTask

T = TypeVar("T")

# Contains `thermal`, `visible`, and any supervision that the model needs.
Batch = dict[str, Tensor]
# The terms are lazy, so that only those with a nonzero weight are computed.
LossTerms = dict[str, Callable[[], Tensor]]


class FusionModel(nn.Module):
    """A model that can be trained and exported.

    `forward` maps float thermal (Nx1xHxW) and BGR (Nx3xHxW) images to the output of `task`. Inputs
    and output use the scale 0 to 255, and the output is not clipped.

    Attributes:
        task: What the model outputs.
        revision: The architecture's revision, incremented when old weights become incompatible.
            Every released revision stays supported.
        stride: The height and width of the inputs are padded to a multiple of this value.
        kernel_version: The version of the CPU kernels that implement everything outside
            `self.network`, or None if there are no such kernels.
        needs_supervision: Whether batches must include the arrays from `make_supervision`.
    """

    task: ClassVar[ModelTask] = "fusion"
    revision: ClassVar[int] = 1
    stride: ClassVar[int] = 1
    kernel_version: ClassVar[int | None] = None
    needs_supervision: ClassVar[bool] = False

    def build_loss_terms(self, batch: Batch) -> LossTerms:
        """Return the unweighted loss terms for `batch`, by name."""
        raise NotImplementedError


def fold_modules(module: nn.Module) -> nn.Module:
    """Replace each submodule that has a `fold_weights` method with that method's result.

    The result is the submodule's inference form. `module` is modified in place and returned.
    """
    for name, child in module.named_children():
        if hasattr(child, "fold_weights"):
            setattr(module, name, child.fold_weights())  # type: ignore[operator]
        else:
            setattr(module, name, fold_modules(child))
    return module


def get_choice(choices: Mapping[str, T], name: str) -> T:
    """Return `choices[name]`. Raise a `ValueError` that lists the choices if `name` is unknown."""
    if name not in choices:
        raise ValueError(f"{name!r} is not one of {', '.join(choices)}")
    return choices[name]


def make_channel_buffer(values: Sequence[float]) -> Tensor:
    """Return the per-channel constants `values` as a non-persistent 1xCx1x1 buffer.

    A tensor created in `forward` would need a copy to the device, which CUDA graphs cannot capture.
    """
    return nn.Buffer(torch.tensor(values).float().view(1, -1, 1, 1), persistent=False)


def upsample(maps: Tensor, factor: int) -> Tensor:
    """Upsample NxCxHxW `maps` by `factor`, with bilinear interpolation."""
    return F.interpolate(maps, scale_factor=factor, mode="bilinear")
