"""The `duskfuse record` command."""

from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE, POSITIVE_INT


@click.command("record")
@options.camera_options
@click.option("--out", "output_directory", type=PATH_TYPE, required=True, help="Output directory.")
@click.option("--frames", "max_pair_count", type=POSITIVE_INT, help="Stop after this many pairs.")
@options.overwrite_option
def record_command(**arguments: Any) -> None:
    """Record both cameras' raw frames losslessly, with their timestamps."""
    from duskfuse.runtime.service.recording import record_cameras

    record_cameras(**arguments)
