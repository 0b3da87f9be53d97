"""The `duskfuse validate` command."""

import json
from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE, POSITIVE_INT
from duskfuse.runtime.core.constants import PRECISIONS


@click.command("validate")
@options.camera_options
@options.model_option
@options.backend_option
@click.option(
    "--precision",
    "precisions",
    type=click.Choice(PRECISIONS),
    multiple=True,
    help="[default: all]",
)
@click.option(
    "--frames",
    "max_pairs",
    type=POSITIVE_INT,
    default=50,
    help="Number of pairs to check, evenly spaced over the input.",
)
@options.accuracy_limit_options
@options.json_option
@click.option(
    "--html",
    "html_path",
    type=PATH_TYPE,
    metavar="FILE.html",
    help="Write a report with the worst frames.",
)
@options.overwrite_option
def validate_command(as_json: bool, **arguments: Any) -> None:
    """Compare each precision with PyTorch on your input. Exit with 1 if a limit is exceeded."""
    from duskfuse.runtime.evaluation.validation_report import (
        ValidationOptions,
        format_text_report,
        run_validation,
    )

    camera_options = options.pop_camera_options(arguments) or {}
    report = run_validation(ValidationOptions(**arguments), camera_options)
    click.echo(json.dumps(report) if as_json else format_text_report(report))
    click.get_current_context().exit(int(not report["passed"]))
