"""The `duskfuse cameras` command."""

import click


@click.command("cameras")
def cameras_command() -> None:
    """List V4L2 cameras and their formats, as a rig file template."""
    from duskfuse.runtime.cameras.sources.devices import list_devices, make_rig_template

    click.echo(make_rig_template(list_devices()))
