"""The schema and loader of training config files."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from duskfuse.runtime.core.config import StrictConfig, read_toml, validate_config
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.inference.bundle import Bundle

BUILTIN_CONFIG_DIRECTORY = Path(__file__).parent / "configs"


class TrainingConfig(StrictConfig):
    """The settings of one training run. `docs/models.md` describes the keys."""

    model: str
    options: dict[str, Any] = {}  # keyword arguments for the model's constructor
    start_from: str | None = None  # a bundle or a checkpoint to fine-tune
    teacher: str | None = None  # a bundle to distill from
    data: list[Path] = []
    # The class IDs in `labels/` that must be salient. An empty list selects all classes.
    target_classes: list[NonNegativeInt] = []
    augment: Literal["weather", "plain", "medical"] = "weather"
    seed: int = Field(default=0, ge=0)
    steps: int = Field(gt=0)
    batch: int = Field(default=8, gt=0)
    crop: int = Field(default=160, ge=48)
    optimiser: Literal["adamw", "adam", "sgd", "soap"] = "adamw"
    schedule: Literal["cosine", "constant"] = "cosine"
    learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: NonNegativeFloat = 1e-4
    # The fraction of `steps` after which batch norm statistics are frozen. The statistics of small
    # batches of crops are noisy, which prevents the model from learning exact gray levels.
    freeze_norms_after: float = Field(default=1, ge=0, le=1)
    validation_share: float = Field(default=0.08, gt=0, le=0.5)
    validate_every: int = Field(default=500, gt=0)
    loss: dict[str, NonNegativeFloat] = Field(min_length=1)  # the weight of each loss term


def load_training_config(name: str, **overrides: object) -> TrainingConfig:
    """Load a training config, merged with the configs that it inherits from through `base`.

    Args:
        name: The name of a built-in config, or the path of a TOML file.
        **overrides: Values that replace those in the file. `None` keeps the file's value.

    Raises:
        InputError: A file or a value is invalid, or `base` forms a cycle.
    """
    values = _read_config_values(name, Path(), visited_paths=())
    values |= {key: value for key, value in overrides.items() if value is not None}
    return validate_config(TrainingConfig, values, "The command line")


def _read_config_values(
    name: str, base_directory: Path, visited_paths: tuple[Path, ...]
) -> dict[str, Any]:
    builtin_path = BUILTIN_CONFIG_DIRECTORY / f"{name}.toml"
    path = builtin_path if builtin_path.is_file() else base_directory / name
    if path.resolve() in visited_paths:
        raise InputError(f"{path} inherits from itself through `base`. Remove `base` from it.")
    file_values = read_toml(path).unwrap()
    values: dict[str, Any] = {}
    if "base" in file_values:
        base_name = str(file_values.pop("base"))
        values = _read_config_values(base_name, path.parent, (*visited_paths, path.resolve()))
    for key, value in file_values.items():
        both_are_tables = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if both_are_tables else value
    values = validate_config(TrainingConfig, values, path).model_dump()
    # Paths are relative to the file that contains them.
    if "data" in file_values:
        values["data"] = [path.parent / directory.expanduser() for directory in values["data"]]
    for key in file_values.keys() & {"start_from", "teacher"}:
        values[key] = Bundle.resolve_model_name(file_values[key], path.parent)
    return values
