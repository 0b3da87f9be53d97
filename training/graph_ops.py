"""The `GraphOperators` protocol of the pipeline's graphs, implemented with PyTorch."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from duskfuse.training.inference_wrapper import InferenceWrapper
from duskfuse.training.models.base import upsample
from duskfuse.training.models.live import compute_block_features


def run_graph(
    graph_function: Callable[..., Tensor],
    wrapper: InferenceWrapper,
    inputs: Mapping[str, Tensor],
) -> Tensor:
    """Run `graph_function` on `inputs`, with uint8 cast to float, and return a uint8 result."""
    float_inputs = {
        name: tensor.float() if tensor.dtype == torch.uint8 else tensor
        for name, tensor in inputs.items()
    }
    return graph_function(TorchOperators(wrapper), float_inputs).to(torch.uint8)


class TorchOperators:
    """`GraphOperators` for PyTorch tensors. `run_model` runs the model in `wrapper`."""

    def __init__(self, wrapper: InferenceWrapper) -> None:
        self._wrapper = wrapper

    def floor(self, tensor: Tensor) -> Tensor:
        return tensor.floor()

    def cast_to_int(self, tensor: Tensor) -> Tensor:
        return tensor.int()

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def permute(self, tensor: Tensor, *axes: int) -> Tensor:
        return tensor.permute(axes)

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return tensor.reshape([length or tensor.shape[axis] for axis, length in enumerate(shape)])

    def take(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        return tensor[(slice(None),) * axis + (indices,)]

    def upsample_2x(self, tensor: Tensor) -> Tensor:
        return F.interpolate(tensor, scale_factor=2)

    def upsample_bilinear(self, tensor: Tensor, factor: int) -> Tensor:
        return upsample(tensor, factor)

    def interpolate_nodes(self, tensor: Tensor, step: int) -> Tensor:
        size = [(length - 1) * step + 1 for length in tensor.shape[2:]]
        return F.interpolate(tensor, size, mode="bilinear", align_corners=True)

    def average_pool(self, tensor: Tensor, kernel_size: int) -> Tensor:
        return F.avg_pool2d(tensor, kernel_size)

    def grid_sample(self, tensor: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(tensor, grid, padding_mode="border", align_corners=False)

    def run_model(self, thermal: Tensor, bgr: Tensor) -> Tensor:
        return self._wrapper.forward_float(thermal, bgr).float()

    def predict_coefficients(self, thermal: Tensor, luma: Tensor) -> Tensor:
        return self._wrapper.model.get_submodule("network")(compute_block_features(thermal, luma))
