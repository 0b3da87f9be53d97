"""The `duskfuse stream` command."""

from pathlib import Path
from typing import Any, get_args

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.core.constants import DEFAULT_DETECT_CONFIDENCE, DetectOn, FollowMode


@click.command("stream")
@options.camera_options
@options.fuser_options
@click.option(
    "--out",
    multiple=True,
    default=["web"],
    metavar="SINK",
    help="A video, bag.mcap, directory/, web[:[HOST:]PORT], window, null or rtsp://. Repeatable.",
)
@click.option(
    "--out-password-env",
    metavar="NAME",
    help="Environment variable that holds the RTSP server's password.",
)
@click.option(
    "--out-certificate",
    type=options.PATH_TYPE,
    metavar="FILE.pem",
    help="Certificate of the rtsps or mqtts server.",
)
@click.option(
    "--size",
    "size_wh",
    type=options.parse_size,
    metavar="WxH",
    help="Scale the output to fit this size.",
)
@click.option(
    "--follow",
    **options.make_choice_kwargs(*get_args(FollowMode)),
    help="Output one frame for each frame of this camera.",
)
@click.option("--fps", type=options.POSITIVE_FLOAT, help="Maximum output frame rate.")
@click.option(
    "--bitrate",
    "bitrate_kbps",
    type=options.parse_bitrate_kbps,
    metavar="RATE",
    help="Video bitrate, such as 4M or 800k.",
)
@click.option("--crop", is_flag=True, help="Crop the output to the cameras' overlap.")
@click.option("--tint", is_flag=True, help="Highlight people more strongly, and with any model.")
@click.option("--stamp", is_flag=True, help="Overlay the rig name and a UTC timestamp.")
@options.strength_option
@click.option(
    "--segment",
    "segment_seconds",
    type=click.FloatRange(1),
    metavar="SECONDS",
    help="Split video files into segments of this duration.",
)
@click.option(
    "--keep-gb",
    type=options.POSITIVE_FLOAT,
    help="Delete the oldest segments when their total size exceeds this.",
)
@options.detector_options
@click.option(
    "--detect-on",
    **options.make_choice_kwargs(*get_args(DetectOn)),
    help="The images that the detector searches.",
)
@click.option("--detect-confidence", type=options.POSITIVE_FLOAT, default=DEFAULT_DETECT_CONFIDENCE)
@click.option("--boxes", is_flag=True, help="Also draw the detector's boxes in every output.")
@click.option(
    "--events",
    multiple=True,
    metavar="FILE.jsonl|mqtt://HOST",
    help="Destination of zone and fault events. Repeatable.",
)
@click.option(
    "--events-password-env",
    metavar="NAME",
    help="Environment variable that holds the MQTT broker's password.",
)
@click.option(
    "--snapshots",
    type=options.PATH_TYPE,
    metavar="DIRECTORY",
    help="Keep each alarm's snapshot in this directory.",
)
@click.option(
    "--snapshots-gb",
    type=options.POSITIVE_FLOAT,
    help="Delete the oldest snapshots when their total size exceeds this.  [default: 1]",
)
@click.option(
    "--monitor",
    "monitor_address",
    metavar="[HOST:]PORT",
    help="Serve /healthz and /metrics at this address.",
)
@options.run_options
def stream_command(
    frames: int | None,
    stats: Path | None,
    monitor_address: str | None,
    overwrite: bool,
    **arguments: Any,
) -> None:
    """Fuse two cameras, video files or image directories."""
    from duskfuse.runtime.core.platform_info import configure_streaming_process
    from duskfuse.runtime.service.service import CameraOptions, run_rig

    configure_streaming_process()
    cameras = CameraOptions(**{name: arguments.pop(name) for name in CameraOptions._fields})
    run_rig(
        cameras,
        output_options=arguments,
        max_frames=frames,
        report_path=stats,
        monitor_address=monitor_address,
        overwrite=overwrite,
    )
