"""The `duskfuse compare` command."""

import json
from typing import Any

import click
from tabulate import tabulate

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE, POSITIVE_INT
from duskfuse.runtime.core.constants import DEFAULT_MODEL


@click.command("compare")
@options.camera_options
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT_MODEL],
    metavar="NAME|BUNDLE",
    help="Model to compare. Repeatable.",
)
@options.backend_option
@options.precision_option
@click.option(
    "--frames",
    "max_pairs",
    type=POSITIVE_INT,
    default=50,
    help="Number of pairs to score, evenly spaced over the input.",
)
@options.detector_options
@click.option(
    "--labels",
    "label_directory",
    type=PATH_TYPE,
    metavar="DIRECTORY",
    help="Directory of YOLO labels, for pedestrian contrast and a detector's AP50.",
)
@click.option(
    "--html",
    "html_path",
    type=PATH_TYPE,
    required=True,
    metavar="FILE.html",
    help="Output path of the report.",
)
@options.json_option
@options.overwrite_option
def compare_command(as_json: bool, **arguments: Any) -> None:
    """Compare models with each camera and a per-pixel maximum, on your input."""
    from duskfuse.runtime.evaluation.comparison_report import ComparisonOptions, run_comparison
    from duskfuse.runtime.inference.detection.cameras import DetectorOptions

    camera_options = options.pop_camera_options(arguments) or {}
    detector_keys = [key for key in DetectorOptions._fields if key in arguments]
    detectors = DetectorOptions(**{key: arguments.pop(key) for key in detector_keys})
    comparison_options = ComparisonOptions(detectors=detectors, **arguments)
    tables = run_comparison(comparison_options, camera_options)
    if as_json:
        # JSON has no NaN.
        click.echo(json.dumps(tables).replace("NaN", "null"))
    else:
        click.echo(f"{_format_summary(tables)}\n\nOpen {comparison_options.html_path}")


def _format_summary(tables: dict[str, dict[str, dict[str, float]]]) -> str:
    """Join the pedestrian, contrast retention, AP50 and latency tables, with one row per method."""
    pedestrians = {
        name: {"pedestrians": row["10th percentile"]} for name, row in tables["pedestrians"].items()
    }
    rows = [
        {"": method_name, **pedestrians.get(method_name, {}), **retention}
        | tables["ap50"].get(method_name, {})
        | tables["speed"].get(method_name, {})
        for method_name, retention in tables["kept"].items()
    ]
    rows += [{"": name} | row for name, row in tables["ap50"].items() if name not in tables["kept"]]
    return tabulate(rows, "keys", floatfmt=".2f")
