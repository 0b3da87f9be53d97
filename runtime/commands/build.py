"""The `duskfuse build` command."""

from pathlib import Path
from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE


@click.command("build")
@options.model_option
@options.precision_option
@click.option("--backend", **options.make_choice_kwargs("tensorrt", "tensorrt-rtx"))
@options.camera_options
@click.option("--tint", is_flag=True, help="With cameras: build for a stream that uses --tint.")
@click.option(
    "--size",
    type=options.parse_size,
    metavar="WxH",
    help="Frame size.  [default: 640x512, or the cameras' size]",
)
@click.option(
    "--out",
    "output_path",
    type=PATH_TYPE,
    metavar="FILE.engine",
    help="Also write the engine to this file.",
)
@options.overwrite_option
def build_command(output_path: Path | None, overwrite: bool, tint: bool, **arguments: Any) -> None:
    """Build, validate and cache a TensorRT engine for `Fuser`, or for a stream of these cameras."""
    from duskfuse.runtime.service.build_command import build_fuser_engine, build_stream_engine

    camera_options = options.pop_camera_options(arguments)
    if not camera_options:
        click.echo(build_fuser_engine(output_path, overwrite, **arguments))
        return
    if output_path:
        raise click.UsageError(
            "--out cannot be combined with camera options. To run a rig in another runtime, use "
            "`duskfuse export --rig`."
        )
    click.echo(build_stream_engine(tint=tint, **camera_options, **arguments))
