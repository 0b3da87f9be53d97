"""The `duskfuse train` command."""

from pathlib import Path
from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE, POSITIVE_INT
from duskfuse.runtime.core.errors import require_extra


@click.command("train")
@click.argument("config", default="live")
@click.option(
    "--out",
    "run_directory",
    type=PATH_TYPE,
    required=True,
    help="Run directory. An interrupted run resumes from it.",
)
@click.option(
    "--data", type=PATH_TYPE, multiple=True, help="A directory with ir/ and vi/, or a recording."
)
@click.option("--start-from", metavar="NAME|BUNDLE|CHECKPOINT", help="Weights to fine-tune.")
@click.option("--teacher", metavar="NAME|BUNDLE", help="Teacher model for the `distil` config.")
@click.option("--steps", type=POSITIVE_INT)
@click.option("--seed", type=int)
@options.overwrite_option
def train_command(
    config: str, run_directory: Path, data: tuple[Path, ...], overwrite: bool, **overrides: Any
) -> None:
    """Train a model from CONFIG: a TOML file or a built-in config's name."""
    with require_extra("train", "Training"):
        from duskfuse.training.config import load_training_config
        from duskfuse.training.loop import train_model

    training_config = load_training_config(config, data=data or None, **overrides)
    best_checkpoint_path = train_model(training_config, run_directory, overwrite)
    click.echo(f"The best checkpoint is {best_checkpoint_path}", err=True)
