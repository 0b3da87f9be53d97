"""Training checkpoints. A checkpoint is one safetensors file, so loading it executes no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from duskfuse.runtime.core.config import validate_config
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.files import write_atomic
from duskfuse.training.config import TrainingConfig
from duskfuse.training.models import ARCHITECTURES
from duskfuse.training.models.base import FusionModel

CHECKPOINT_FORMAT_VERSION = 1


class TrainingState(BaseModel):
    """The state of a run, stored as JSON in the checkpoint's header.

    Attributes:
        recipe: The training config.
        revision: The revision of the model's architecture.
        step: The number of completed training steps.
        history: The step and the losses of each validation.
    """

    recipe: TrainingConfig
    revision: int
    step: int = 0
    history: list[dict[str, float]] = []


@dataclass
class Checkpoint:
    """Everything that is needed to resume a run or to export its model."""

    training_state: TrainingState
    weights: dict[str, Tensor]
    optimizer_state: dict[int, dict[str, Tensor]]

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        tensors = {f"model.{name}": tensor for name, tensor in self.weights.items()}
        for index, state in self.optimizer_state.items():
            tensors |= {f"optimiser.{index}.{name}": tensor for name, tensor in state.items()}
        header = {
            "format": str(CHECKPOINT_FORMAT_VERSION),
            "progress": self.training_state.model_dump_json(),
        }
        write_atomic(path, safetensors.torch.save(tensors, header))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read the checkpoint at `path`. Raise `InputError` if it is invalid or too new."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
            version = int(header["format"])
            state_values = json.loads(header["progress"])
            tensors = safetensors.torch.load_file(path)
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{path} is not a readable checkpoint ({summarize_error(error)}). "
                "Pass a file written by `duskfuse train`."
            ) from None
        if version > CHECKPOINT_FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}; the newest supported format is "
                f"{CHECKPOINT_FORMAT_VERSION}. Upgrade duskfuse."
            )
        checkpoint = cls(validate_config(TrainingState, state_values, path), {}, {})
        for key, tensor in tensors.items():
            prefix, name = key.split(".", 1)
            if prefix == "model":
                checkpoint.weights[name] = tensor
            else:
                index, name = name.split(".")
                checkpoint.optimizer_state.setdefault(int(index), {})[name] = tensor
        return checkpoint

    def create_model(self) -> FusionModel:
        """Return the model with the checkpoint's weights, in evaluation mode."""
        config = self.training_state.recipe
        return restore_model(
            config.model, self.training_state.revision, config.options, self.weights
        )


def build_model(name: str, options: dict[str, Any], revision: int | None = None) -> FusionModel:
    """Create a model with random weights.

    Args:
        name: A key of `ARCHITECTURES`.
        options: Keyword arguments for the model's constructor.
        revision: The revision of the architecture. The default is the newest.

    Raises:
        InputError: `name` or `revision` is unknown, or `options` is invalid.
    """
    if name not in ARCHITECTURES:
        raise InputError(f"There is no model named {name!r}. Use {' or '.join(ARCHITECTURES)}.")
    classes_by_revision = {model_class.revision: model_class for model_class in ARCHITECTURES[name]}
    revision = revision or max(classes_by_revision)
    if revision not in classes_by_revision:
        raise InputError(
            f"The weights are for revision {revision} of {name}; the supported revisions are "
            f"{list(classes_by_revision)}. Upgrade duskfuse."
        )
    try:
        return classes_by_revision[revision](**options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Invalid options for {name}: {summarize_error(error)}. Correct `options`."
        ) from None


def restore_model(
    name: str, revision: int, options: dict[str, Any], weights: dict[str, Tensor]
) -> FusionModel:
    """Create a model with `build_model`, load `weights`, and return it in evaluation mode.

    Raises:
        InputError: The model cannot be built, or the keys or shapes of `weights` do not match it.
    """
    model = build_model(name, options, revision)
    expected_shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if expected_shapes != {key: tensor.shape for key, tensor in weights.items()}:
        raise InputError(
            f"The keys or shapes of the weights do not match {name} with options={options}. "
            "Use the model and options that the weights were trained with."
        )
    model.load_state_dict(weights)
    return model.eval()
