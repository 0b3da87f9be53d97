"""The `duskfuse score` command."""

import json
from pathlib import Path

import click
from tabulate import tabulate

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE


@click.command("score")
@click.argument("fused_path", type=PATH_TYPE, metavar="FUSED")
@click.argument("thermal_path", type=PATH_TYPE, metavar="IR")
@click.argument("visible_path", type=PATH_TYPE, metavar="VISIBLE")
@click.option(
    "--metrics", default="", metavar="A,B", help="Compute only these metrics, such as VIF,Qabf."
)
@options.json_option
def score_command(
    fused_path: Path, thermal_path: Path, visible_path: Path, metrics: str, as_json: bool
) -> None:
    """Score fused images against their sources."""
    from duskfuse.runtime.evaluation.scoring import score_files

    metric_names = metrics.replace(",", " ").split()
    scores = score_files(fused_path, thermal_path, visible_path, metric_names)
    click.echo(json.dumps(scores) if as_json else tabulate(scores.items(), floatfmt=".4f"))
