"""The `duskfuse fuse` command."""

from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE


@click.command("fuse")
@click.argument("thermal_path", type=PATH_TYPE, metavar="IR")
@click.argument("visible_path", type=PATH_TYPE, metavar="VISIBLE")
@click.option(
    "--out", "output_path", required=True, metavar="PATH", help="Output image or directory."
)
@click.option("--model", metavar="NAME|BUNDLE", help="[default: live, or densexmer for DICOM]")
@options.rig_options
@options.backend_option
@options.precision_option
@options.strength_option
@click.option(
    "--clahe",
    "use_clahe",
    is_flag=True,
    help="Apply CLAHE (local contrast enhancement) to grayscale inputs first.",
)
@click.option(
    "--register",
    "use_rigid_registration",
    is_flag=True,
    help="Register the images by translation and rotation first.",
)
@options.overwrite_option
def fuse_command(backend: str, precision: str, strength: float, **arguments: Any) -> None:
    """Fuse two images, two directories of images with matching names, or two DICOM series."""
    from duskfuse.runtime.service.still_images import FuseOptions, fuse_files

    fuse_options = FuseOptions(**arguments)
    pair_count = fuse_files(fuse_options, backend=backend, precision=precision, strength=strength)
    click.echo(f"Fused {pair_count} pair(s) into {fuse_options.output_path}", err=True)
