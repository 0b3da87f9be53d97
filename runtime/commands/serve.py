"""The `duskfuse serve` command."""

from typing import Any

import click

from duskfuse.runtime.commands import options


@click.command("serve")
@click.argument("site", type=options.PATH_TYPE)
@options.run_options
def serve_command(**arguments: Any) -> None:
    """Run all the rigs of a site file in one process."""
    from duskfuse.runtime.core.platform_info import configure_streaming_process
    from duskfuse.runtime.service.service import serve

    configure_streaming_process()
    serve(**arguments)
