"""The `duskfuse export` command."""

from pathlib import Path

import click

from duskfuse.runtime.commands import options
from duskfuse.runtime.commands.options import PATH_TYPE
from duskfuse.runtime.core.constants import PRECISIONS, Precision
from duskfuse.runtime.core.errors import require_extra


@click.command("export")
@click.argument("model")
@click.option(
    "--out", "output_directory", type=PATH_TYPE, required=True, help="Output bundle directory."
)
@click.option(
    "--ir-input",
    metavar="NAME",
    help="For ONNX: name of the infrared input, or first or last in a stacked input.",
)
@click.option(
    "--levels", type=(float, float), default=(0, 1), help="For ONNX: values of black and white."
)
@click.option(
    "--out-levels", type=(float, float), help="For ONNX: --levels of the output, if different."
)
@click.option(
    "--triton",
    "triton_precision",
    type=click.Choice(PRECISIONS),
    help="Write the graph of this precision to OUT as a Triton model repository.",
)
@click.option(
    "--rig", "rig_spec", metavar="FILE", help="Embed this rig's alignment, for C++ or Triton."
)
@click.option("--raw", "is_raw", is_flag=True, help="With --rig: thermal input is 16-bit, not 8.")
@click.option(
    "--nv12",
    type=click.Choice(("bt601", "bt709"), case_sensitive=False),
    help="With --rig: use NV12 input in this color space and NV12 output, instead of BGR.",
)
@options.overwrite_option
def export_command(
    model: str,
    output_directory: Path,
    ir_input: str | None,
    levels: tuple[float, float],
    out_levels: tuple[float, float] | None,
    triton_precision: Precision | None,
    rig_spec: str | None,
    is_raw: bool,
    nv12: str | None,
    overwrite: bool,
) -> None:
    """Convert a checkpoint or an ONNX fusion model to a validated bundle."""
    from duskfuse.export.triton import write_triton_repository
    from duskfuse.runtime.cameras.rig import Rig
    from duskfuse.runtime.core.files import check_output_path
    from duskfuse.runtime.inference.bundle import Bundle
    from duskfuse.runtime.inference.onnx_files import read_onnx

    if (is_raw or nv12) and not rig_spec:
        raise click.UsageError("--raw and --nv12 require --rig.")
    rig = Rig.open(rig_spec) if rig_spec else None
    model_path = Path(model)
    bundle_name = output_directory.resolve().name
    if not triton_precision:
        check_output_path(output_directory, overwrite, [model_path])

    if model_path.suffix.lower() == ".onnx":
        with require_extra("export", "Export"):
            from duskfuse.export.onnx_import import build_bundle_from_onnx
        onnx_model = read_onnx(model_path)
        bundle = build_bundle_from_onnx(onnx_model, bundle_name, levels, ir_input, out_levels)
    elif model_path.suffix and not model_path.is_dir():
        with require_extra("train", "Export"):
            from duskfuse.export.pytorch import build_bundle_from_checkpoint
        bundle = build_bundle_from_checkpoint(model_path, bundle_name)
    else:
        bundle = Bundle.open(model)
    if rig:
        from duskfuse.export.rig_bundle import build_rig_bundle

        bundle = build_rig_bundle(bundle, rig, is_raw, nv12)

    if triton_precision:
        model_directory = write_triton_repository(
            bundle, triton_precision, output_directory, overwrite
        )
        click.echo(f"Wrote {model_directory}", err=True)
    else:
        bundle.save(output_directory, overwrite)
        click.echo(f"Wrote {output_directory}, in {' and '.join(bundle.precisions)}", err=True)
