"""The `duskfuse bench` command."""

import json
from typing import Any

import click
from tabulate import tabulate

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import POSITIVE_INT

DEFAULT_SIZES = (640, 512), (1920, 1080)


@click.command("bench")
@options.fuser_options
@options.camera_options
@click.option(
    "--size",
    "sizes",
    type=options.parse_size,
    multiple=True,
    metavar="WxH",
    help="Frame size, repeatable. For a rig, the output size.  [default: 640x512 and 1920x1080]",
)
@click.option("--threads", "thread_count", type=POSITIVE_INT)
@click.option(
    "--seconds",
    "duration_seconds",
    type=options.POSITIVE_FLOAT,
    help="Measurement duration.  [default: 1 per size, or 5 for a rig]",
)
@options.json_option
def bench_command(
    sizes: list[tuple[int, int]],
    thread_count: int | None,
    duration_seconds: float | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Benchmark fusion on this machine or, with a rig or cameras, each step of that stream."""
    camera_options = options.pop_camera_options(arguments)
    if not camera_options:
        from duskfuse.runtime.evaluation.bench import benchmark_fuser
        from duskfuse.runtime.fusion.fuser import Fuser

        fuser = Fuser(threads=thread_count, **arguments)
        rows = benchmark_fuser(fuser, sizes or DEFAULT_SIZES, duration_seconds or 1)
        click.echo(json.dumps(rows) if as_json else tabulate(rows, "keys", floatfmt=".2f"))
        return
    from duskfuse.runtime.core.platform_info import configure_streaming_process
    from duskfuse.runtime.service.profiling import profile_rig

    if thread_count or sizes[1:]:
        raise click.UsageError(
            "A rig is profiled on one thread at one size. Omit --threads, and pass at most one "
            "--size."
        )
    configure_streaming_process()
    size = sizes[0] if sizes else None
    report = profile_rig(duration_seconds or 5, size=size, **camera_options, **arguments)
    click.echo(json.dumps(report) if as_json else _format_rig_report(report))


def _format_rig_report(report: dict[str, Any]) -> str:
    table = tabulate(report["cpu_ms"].items(), ("Step", "CPU ms per frame"), floatfmt=".2f")
    return (
        "{size} at {fps:.3g} fps, with {engine}\n\n{table}\n\nEach frame holds Python's GIL for "
        "{gil_ms:.2f} ms.\nOne process on {cores} core(s) can run about {rigs} such rigs, or "
        "{rigs_encoded} if each is also recorded or published."
    ).format(table=table, **report)
