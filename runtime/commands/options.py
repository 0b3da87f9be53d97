"""Click options and parameter types that several commands use."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from duskfuse.runtime.core.constants import (
    DEFAULT_MODEL,
    MAX_BLOCK_ERROR,
    MIN_PSNR_DB,
    BackendOption,
    PrecisionOption,
)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH_TYPE = click.Path(path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
_CAMERA_OPTION_DEFAULTS = {"cam0": "ir", "cam1": "rgb", "rig": None, "registered": False}


class FiniteFloatRange(click.FloatRange):
    """A `click.FloatRange` that rejects infinity and NaN. Click accepts NaN in every range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


POSITIVE_FLOAT = FiniteFloatRange(min=0, min_open=True)


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply_decorators(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def make_choice_kwargs(*choices: str) -> dict[str, Any]:
    """Return `click.option` keywords for case-insensitive `choices`. The first is the default."""
    return {"type": click.Choice(choices, case_sensitive=False), "default": choices[0]}


def parse_size(text: str) -> tuple[int, int]:
    """Parse `text` such as "640x512" into (width, height), or raise `ValueError`."""
    match = re.fullmatch(r"(\d+)x(\d+)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size. Expected WIDTHxHEIGHT, such as 640x512.")
    return int(match[1]), int(match[2])


def parse_bitrate_kbps(text: str) -> int:
    """Parse `text` such as "4M" or "800k" into kilobits per second, or raise `ValueError`."""
    match = re.fullmatch(r"([\d.]+) ?([km])", text.strip().lower())
    if not match:
        raise ValueError(
            f"{text!r} is not a bitrate with a unit. Expected bits per second, such as 4M or 800k."
        )
    return round(float(match[1]) * (1000 if match[2] == "m" else 1))


def pop_camera_options(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the values of `camera_options` from `arguments`.

    Returns:
        The removed values by name, or None if all of them are the defaults.
    """
    values = {name: arguments.pop(name) for name in _CAMERA_OPTION_DEFAULTS}
    return None if values == _CAMERA_OPTION_DEFAULTS else values


rig_option = click.option(
    "--rig", metavar="FILE|SITE#NAME|demo", help="Rig config: cameras, options and alignment."
)
rig_options = compose_decorators(
    rig_option,
    click.option("--registered", is_flag=True, help="The cameras' images are already aligned."),
)
source_options = compose_decorators(
    click.option("--cam0", default="ir", metavar="SOURCE", help="Infrared camera."),
    click.option("--cam1", default="rgb", metavar="SOURCE", help="Visible camera."),
)
camera_options = compose_decorators(source_options, rig_options)
model_option = click.option("--model", default=DEFAULT_MODEL, metavar="NAME|BUNDLE")
backend_option = click.option("--backend", **make_choice_kwargs(*get_args(BackendOption)))
precision_option = click.option("--precision", **make_choice_kwargs(*get_args(PrecisionOption)))
fuser_options = compose_decorators(model_option, backend_option, precision_option)
strength_option = click.option(
    "--strength",
    type=click.FloatRange(0, 1),
    default=1.0,
    help="Blend weight: 0 is the visible image, and 1 is full fusion.",
)
detector_options = compose_decorators(
    click.option(
        "--detect", type=PATH_TYPE, metavar="MODEL.onnx", help="Your YOLO or DETR object detector."
    ),
    click.option(
        "--detect-names", metavar="A,B,C|FILE.txt", help="Detector class names, if not COCO's."
    ),
    click.option(
        "--detect-format",
        metavar="NAME",
        help="Detector family, if the model does not identify it.",
    ),
    click.option(
        "--detect-thermal",
        type=PATH_TYPE,
        metavar="MODEL.onnx",
        help="A detector trained on white-hot thermal images, for the thermal camera.",
    ),
    click.option("--detect-thermal-names", metavar="A,B,C|FILE.txt"),
    click.option("--detect-thermal-format", metavar="NAME"),
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
accuracy_limit_options = compose_decorators(
    click.option("--min-psnr", default=MIN_PSNR_DB, help="Minimum PSNR of any frame, in dB."),
    click.option(
        "--max-block",
        default=MAX_BLOCK_ERROR,
        help="Maximum mean error of any 8x8 block, in gray levels.",
    ),
)
run_options = compose_decorators(
    click.option("--frames", type=POSITIVE_INT, help="Stop after this many frames."),
    click.option("--stats", type=PATH_TYPE, metavar="FILE.json", help="Write run statistics."),
    overwrite_option,
)
