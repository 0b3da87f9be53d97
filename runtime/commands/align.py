"""The `duskfuse align` command."""

from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE


@click.command("align")
@options.source_options
@options.rig_option
@click.option(
    "--save",
    "save_path",
    type=PATH_TYPE,
    metavar="RIG.toml|SITE.toml#NAME",
    help="Write the alignment to this rig.",
)
@click.option(
    "--overlay",
    "overlay_path",
    type=PATH_TYPE,
    metavar="FILE.png",
    help="Edge overlay before and after alignment.  [default: next to the rig file]",
)
@click.option(
    "--frames",
    "max_pair_count",
    type=click.IntRange(1, 2000),
    default=300,
    help="Number of frame pairs to read.",
)
@click.option(
    "--board",
    "board_size",
    type=options.parse_size,
    metavar="WxH",
    help="Use a heated chessboard with this many inner corners.",
)
@click.option(
    "--points",
    "points_path",
    type=PATH_TYPE,
    metavar="FILE.csv",
    help="Use point correspondences, as rows of ir_x,ir_y,rgb_x,rgb_y.",
)
@click.option(
    "--calibration",
    "calibration_paths",
    type=PATH_TYPE,
    multiple=True,
    metavar="FILE",
    help="Use a Kalibr chain, an OpenCV stereo file, or each camera's ROS camera_info.",
)
@click.option(
    "--distance",
    "distance_m",
    type=options.FiniteFloatRange(0.1, 1e6),
    help="Meters at which the alignment is exact: the scene distance, or any with --calibration.",
)
@click.option(
    "--baseline",
    "baseline_m",
    type=(options.FiniteFloatRange(-2, 2),) * 2,
    metavar="RIGHT DOWN",
    help="Offset in meters from the visible lens to the thermal lens, viewed from behind.",
)
@click.option(
    "--fov",
    "fov_degrees",
    type=options.FiniteFloatRange(1, 170),
    help="Horizontal field of view of the visible camera in degrees, for --baseline.",
)
@options.overwrite_option
def align_command(**arguments: Any) -> None:
    """Estimate the thermal-to-visible alignment and the delay between the cameras."""
    from duskfuse.runtime.service.align_command import AlignOptions, align_cameras

    click.echo(align_cameras(AlignOptions(**arguments)))
