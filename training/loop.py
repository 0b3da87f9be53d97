"""The training loop, for one process or for several under `torchrun`."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from duskfuse.runtime.core.errors import DuskfuseError, InputError
from duskfuse.runtime.core.files import check_output_path
from duskfuse.runtime.core.locks import lock_output
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.training import plots
from duskfuse.training.checkpoint import Checkpoint, TrainingState, build_model, restore_model
from duskfuse.training.config import TrainingConfig
from duskfuse.training.data import BatchDataset, find_examples, split_train_validation
from duskfuse.training.inference_wrapper import load_model
from duskfuse.training.models.base import Batch, FusionModel
from duskfuse.training.objective import TrainingObjective
from duskfuse.training.soap import Soap

log = logging.getLogger(__name__)

LAST_CHECKPOINT_FILENAME = "last.safetensors"
BEST_CHECKPOINT_FILENAME = "best.safetensors"
VALIDATION_BATCH_COUNT = 24
CHECKPOINT_INTERVAL_STEPS = 100

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "soap": Soap,
}


def train_model(config: TrainingConfig, output_directory: Path, overwrite: bool = False) -> Path:
    """Train a model, or resume the run in `output_directory`.

    Args:
        config: The training config.
        output_directory: The directory for checkpoints and plots.
        overwrite: Whether to restart an existing run instead of resuming it.

    Returns:
        The path of the checkpoint with the lowest validation loss.

    Raises:
        InputError: `config` or its data is invalid, or the existing run has a different config.
        DuskfuseError: The loss, the gradients or the weights are not finite.
    """
    if not config.data:
        raise InputError("There is no training data. Pass --data, or set `data` in the config.")
    config = config.model_copy(update={"data": [directory.resolve() for directory in config.data]})
    is_rank_zero = os.getenv("RANK", "0") == "0"
    with (
        _join_process_group() as device,
        lock_output(output_directory) if is_rank_zero else nullcontext(),
    ):
        Trainer(config, output_directory, overwrite, device).run()
    return output_directory / BEST_CHECKPOINT_FILENAME


@contextmanager
def _join_process_group() -> Iterator[torch.device]:
    """Join the process group of `torchrun`, if there is one, and yield this process's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


class Trainer:
    """One process of a training run on `device`. `train_model` describes the other arguments.

    Only rank 0 validates and writes files.
    """

    def __init__(
        self, config: TrainingConfig, output_directory: Path, overwrite: bool, device: torch.device
    ) -> None:
        self.config = config
        self.output_directory = output_directory
        self.device = device
        self.rank = int(os.getenv("RANK", "0"))
        self.world_size = int(os.getenv("WORLD_SIZE", "1"))
        datasets = [find_examples(directory, config.target_classes) for directory in config.data]
        splits = [split_train_validation(dataset, config.validation_share) for dataset in datasets]
        train_splits, validation_splits = zip(*splits, strict=True)

        torch.manual_seed(config.seed)
        should_resume = (output_directory / LAST_CHECKPOINT_FILENAME).exists() and not overwrite
        checkpoint = self._load_last_checkpoint() if should_resume else None
        model = checkpoint.create_model() if checkpoint else _create_initial_model(config)
        self.model = model.to(device)
        self.train_dataset = BatchDataset(train_splits, config, self.model)
        self.validation_dataset = BatchDataset(validation_splits, config, self.model)
        self.objective = TrainingObjective(self.model, config)
        self.optimizer = OPTIMIZERS[config.optimiser](
            self.model.parameters(), lr=config.learning_rate, weight_decay=config.weight_decay
        )
        self.training_state = TrainingState(recipe=config, revision=self.model.revision)
        if checkpoint:
            self.training_state = checkpoint.training_state
            optimizer_state = self.optimizer.state_dict() | {"state": checkpoint.optimizer_state}
            self.optimizer.load_state_dict(optimizer_state)
            log.info("Resuming %s at step %d", output_directory, self.training_state.step)
        elif self.rank == 0:
            check_output_path(output_directory, overwrite)
            output_directory.mkdir(exist_ok=True)
            for filename in (LAST_CHECKPOINT_FILENAME, BEST_CHECKPOINT_FILENAME):
                (output_directory / filename).unlink(missing_ok=True)

    def _load_last_checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self.output_directory / LAST_CHECKPOINT_FILENAME)
        saved_config = checkpoint.training_state.recipe
        changed_keys = [key for key, value in self.config if getattr(saved_config, key) != value]
        if changed_keys:
            raise InputError(
                f"{self.output_directory} contains a run with different {', '.join(changed_keys)}. "
                "Choose another --out, or pass --overwrite to restart the run."
            )
        return checkpoint

    def run(self) -> None:
        """Train from the current step to `config.steps`, validating and saving periodically."""
        config = self.config
        state = self.training_state
        is_on_gpu = self.device.type == "cuda"
        objective = (
            DistributedDataParallel(self.objective) if self.world_size > 1 else self.objective
        )
        scaler = torch.GradScaler(enabled=is_on_gpu)
        batch_indices = range(
            state.step * self.world_size + self.rank,
            config.steps * self.world_size,
            self.world_size,
        )
        worker_count = min(get_cpu_count() // self.world_size, 8) if is_on_gpu else 0
        loader = self.train_dataset.create_loader(batch_indices, worker_count, pin_memory=is_on_gpu)
        # With `disable=None`, tqdm shows the progress bar only on a terminal.
        batches = tqdm(
            loader, initial=state.step, total=config.steps, disable=self.rank > 0 or None
        )
        recent_losses = []
        for batch, batch_index in zip(batches, batch_indices, strict=True):
            self.optimizer.param_groups[0]["lr"] = _compute_learning_rate(config, state.step)
            self.optimizer.zero_grad()
            objective.train()
            if state.step >= config.freeze_norms_after * config.steps:
                self.model.apply(_freeze_batch_norm)
            loss = self._compute_losses(objective, batch, batch_index)["loss"]
            scaler.scale(loss).backward()
            scaler.unscale_(self.optimizer)
            gradient_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            # On a GPU, the scaler skips the steps whose FP16 gradients overflow.
            self._require_finite(loss.item() + (0 if is_on_gpu else gradient_norm.item()))
            scaler.step(self.optimizer)
            scaler.update()
            recent_losses.append(loss.item())
            state.step += 1
            if state.step % config.validate_every == 0 or state.step == config.steps:
                self._validate_and_save(fmean(recent_losses))
                recent_losses.clear()
            elif state.step % CHECKPOINT_INTERVAL_STEPS == 0:
                self._save_checkpoint(LAST_CHECKPOINT_FILENAME)

    def _compute_losses(
        self, objective: torch.nn.Module, batch: Batch, batch_index: int
    ) -> dict[str, Tensor]:
        # Seeding each batch reproduces the same noise in a resumed run.
        torch.manual_seed(self.config.seed << 32 | batch_index)
        return objective(
            {key: tensor.to(self.device, non_blocking=True) for key, tensor in batch.items()}
        )

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise DuskfuseError(
                f"The loss, gradients or weights are not finite at step {self.training_state.step}."
                f" Lower learning_rate (currently {self.config.learning_rate}). The last valid "
                f"checkpoint remains in {self.output_directory}."
            )

    @torch.no_grad()
    def _validate_and_save(self, training_loss: float) -> None:
        if self.rank:
            return
        objective = self.objective.eval()
        step = self.training_state.step
        history = self.training_state.history
        batch_losses = [
            self._compute_losses(objective, self.validation_dataset[index], index)
            for index in range(VALIDATION_BATCH_COUNT)
        ]
        mean_losses = {
            name: fmean(losses[name].item() for losses in batch_losses) for name in batch_losses[0]
        }
        self._require_finite(mean_losses["loss"])
        history.append({"step": step, "training loss": training_loss, **mean_losses})
        log.info("Step %d: validation loss %.4f", step, mean_losses["loss"])
        if mean_losses["loss"] <= min(row["loss"] for row in history):
            self._save_checkpoint(BEST_CHECKPOINT_FILENAME)
        self._save_checkpoint(LAST_CHECKPOINT_FILENAME)
        plots.plot_history(history, self.output_directory / "losses.png")
        thermal, visible = (
            self.validation_dataset[0][key].to(self.device) for key in ("thermal", "visible")
        )
        plots.save_sample_grid(self.model, thermal, visible, self.output_directory / "samples.png")

    def _save_checkpoint(self, filename: str) -> None:
        if self.rank == 0:
            weights = self.model.state_dict()
            optimizer_state = self.optimizer.state_dict()["state"]
            self._require_finite(sum(tensor.sum().item() for tensor in weights.values()))
            checkpoint = Checkpoint(self.training_state, weights, optimizer_state)
            checkpoint.save(self.output_directory / filename)


def _create_initial_model(config: TrainingConfig) -> FusionModel:
    if not config.start_from:
        return build_model(config.model, config.options)
    if Path(config.start_from).is_file():
        pretrained = Checkpoint.load(Path(config.start_from)).create_model()
    else:
        pretrained = load_model(Bundle.open(config.start_from))
    return restore_model(config.model, pretrained.revision, config.options, pretrained.state_dict())


def _freeze_batch_norm(module: torch.nn.Module) -> None:
    if isinstance(module, torch.nn.BatchNorm2d):
        module.eval()


def _compute_learning_rate(config: TrainingConfig, step: int) -> float:
    """Return the constant rate, or a cosine decay with a linear warmup over 1% of the steps."""
    if config.schedule == "constant":
        return config.learning_rate
    warmup_factor = min(1, (step + 1) / (0.01 * config.steps))
    return config.learning_rate * warmup_factor * (1 + math.cos(math.pi * step / config.steps)) / 2
