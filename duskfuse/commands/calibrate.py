"""The `duskfuse calibrate` command."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE, POSITIVE_INT
from duskfuse.runtime.core.errors import InputError


@click.command("calibrate")
@options.model_option
@click.option(
    "--cam0", multiple=True, metavar="SOURCE", help="Infrared source. Repeat to add sources."
)
@click.option("--cam1", multiple=True, metavar="SOURCE", help="Visible source, one per --cam0.")
@options.rig_options
@click.option(
    "--out", "output_directory", type=PATH_TYPE, required=True, help="Output bundle directory."
)
@click.option(
    "--set",
    "set_directory",
    type=PATH_TYPE,
    help="Calibration set to write, or to read if no source is given.  [default: OUT-set]",
)
@click.option(
    "--frames", "frame_count", type=POSITIVE_INT, default=1000, help="Pairs to sample per source."
)
@click.option(
    "--keep",
    "max_sample_count",
    type=click.IntRange(8, 1024),
    default=64,
    help="Maximum number of pairs in the set.",
)
@click.option("--method", **options.make_choice_kwargs("minmax", "percentile"))
@options.accuracy_limit_options
@options.overwrite_option
def calibrate_command(
    model: str,
    cam0: tuple[str, ...],
    cam1: tuple[str, ...],
    output_directory: Path,
    set_directory: Path | None,
    frame_count: int,
    max_sample_count: int,
    method: str,
    min_psnr: float,
    max_block: float,
    overwrite: bool,
    **rig_options: Any,
) -> None:
    """Add an INT8 graph to a model, calibrated on your input."""
    from duskfuse.calibration import calibration_set, search
    from duskfuse.export.lint import lint_bundle
    from duskfuse.runtime.core.files import check_output_path
    from duskfuse.runtime.inference.accuracy_check import ErrorMetrics
    from duskfuse.runtime.inference.bundle import Bundle
    from duskfuse.runtime.pipeline.pair_sampler import PairSampler

    bundle = Bundle.open(model)
    if len(cam0) != len(cam1):
        raise InputError(
            f"Got {len(cam0)} --cam0 and {len(cam1)} --cam1. Pass one --cam1 for each --cam0."
        )
    if set_directory and not (cam0 or rig_options["rig"]):
        check_output_path(output_directory, overwrite, [set_directory])
        samples = calibration_set.load_calibration_set(set_directory)
    else:
        set_directory = set_directory or Path(f"{output_directory.resolve()}-set")
        source_pairs = zip(cam0 or ["ir"], cam1 or ["rgb"], strict=True)
        samplers = [PairSampler(*sources, **rig_options) for sources in source_pairs]
        input_paths = [path for sampler in samplers for path in sampler.reader.files]
        for directory in (output_directory, set_directory):
            check_output_path(directory, overwrite, input_paths)
        pairs = chain(*(sampler.sample_aligned_pairs(frame_count) for sampler in samplers))
        samples = calibration_set.select_diverse_samples(pairs, max_sample_count)
        calibration_set.validate_samples(samples)
        calibration_set.save_calibration_set(samples, set_directory, overwrite)
    result = search.calibrate_bundle(bundle, samples, method, ErrorMetrics(min_psnr, max_block))
    lint_bundle(result.bundle)
    result.bundle.save(output_directory, overwrite)
    click.echo(
        f"Wrote {output_directory}, from the {len(samples)} pairs in {set_directory}. {result}"
    )
