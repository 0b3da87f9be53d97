"""The inference form of a model, which is exported and run: uint8 input and output, any size."""

import copy

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.inference.bundle import OUTPUT_SPECS_BY_TASK, WEIGHTS_FILENAME, Bundle
from duskfuse.training.checkpoint import restore_model
from duskfuse.training.models.base import FusionModel, fold_modules


class InferenceWrapper(nn.Module):
    """A frozen copy of `model` with folded weights and the interface of a bundle's graph."""

    def __init__(self, model: FusionModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        fold_modules(self.model)
        self.eval().requires_grad_(False)

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        """Map uint8 `thermal` [1,H,W,1] and `visible` [1,H,W,3] to the task's uint8 output.

        For fusion, the output is [1,H,W,3].
        """
        # TensorRT supports no uint8 operator except a cast, so the cast precedes the permutation.
        thermal = thermal.float().permute(0, 3, 1, 2)
        visible = visible.float().permute(0, 3, 1, 2)
        output = self.forward_float(thermal, visible)
        return output.round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)

    def forward_float(self, thermal: Tensor, visible: Tensor) -> Tensor:
        """Pad float NxCxHxW inputs to the model's stride, run the model, and crop its output."""
        height, width = thermal.shape[2:]
        stride = self.model.stride
        pad_right, pad_bottom = (
            (length + stride - 1) // stride * stride - length for length in (width, height)
        )
        padding = (0, pad_right, 0, pad_bottom)
        padded = (F.pad(image, padding, mode="replicate") for image in (thermal, visible))
        output_spec = OUTPUT_SPECS_BY_TASK[self.model.task]
        output_height, output_width, _ = output_spec.compute_shape(height, width)
        return self.model(*padded)[:, :, :output_height, :output_width]

    @torch.inference_mode()
    def fuse(self, thermal: Image, visible: Image) -> Image:
        """Run the model on the CPU, on the uint8 arrays `thermal` (HxW) and `visible` (HxWx3)."""
        output = self(torch.tensor(thermal)[None, ..., None], torch.tensor(visible)[None])
        return output[0].contiguous().numpy()


def load_model(bundle: Bundle) -> FusionModel:
    """Return the PyTorch model of `bundle`. Raise `InputError` if it has only ONNX graphs."""
    architecture = bundle.manifest.architecture
    if architecture is None or WEIGHTS_FILENAME not in bundle.files:
        raise InputError(
            f"The model {bundle.manifest.name} has no built-in PyTorch architecture. "
            "Run it on onnxruntime or tensorrt."
        )
    weights = safetensors.torch.load(bundle.files[WEIGHTS_FILENAME])
    return restore_model(architecture.name, architecture.revision, architecture.options, weights)
