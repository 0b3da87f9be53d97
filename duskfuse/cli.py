"""The `duskfuse` command group. Each subcommand imports its dependencies lazily."""

import click

from duskfuse.commands import calibrate, export, train
from duskfuse.runtime.commands import (
    align,
    bench,
    build,
    cameras,
    compare,
    doctor,
    fuse,
    record,
    score,
    serve,
    stream,
    validate,
)
from duskfuse.runtime.commands.entry_point import run_entry_point

COMMANDS = [
    align.align_command,
    bench.bench_command,
    build.build_command,
    calibrate.calibrate_command,
    cameras.cameras_command,
    compare.compare_command,
    doctor.doctor_command,
    export.export_command,
    fuse.fuse_command,
    record.record_command,
    score.score_command,
    serve.serve_command,
    stream.stream_command,
    train.train_command,
    validate.validate_command,
]


@click.group(commands=COMMANDS, invoke_without_command=True)
@click.version_option(package_name="duskfuse")
@click.pass_context
def cli(context: click.Context) -> None:
    """Real-time infrared and visible image fusion."""
    if not context.invoked_subcommand:
        click.echo(context.get_help())
    elif context.invoked_subcommand in ("score", "validate", "train", "align", "compare"):
        from duskfuse.runtime.core.platform_info import configure_allocator

        configure_allocator()


def main() -> None:
    """Run the `duskfuse` command with `sys.argv`, and exit the process."""
    run_entry_point(cli)
