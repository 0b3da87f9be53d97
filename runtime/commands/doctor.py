"""The `duskfuse doctor` command."""

import click
from tabulate import tabulate


@click.command("doctor")
def doctor_command() -> None:
    """Show the hardware, packages and backends, and how to fix those that are unavailable."""
    from duskfuse.runtime.service.doctor import collect_diagnostics

    click.echo(tabulate(collect_diagnostics(), tablefmt="plain"))
