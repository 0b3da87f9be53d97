"""Accuracy of automatic alignment on synthetic rigs.

The estimator must accept no incorrect alignment, and must align most well-lit scenes.
"""

import time
from collections.abc import Callable

import click
import numpy as np

from benchmarks.common import TableRow, print_table
from benchmarks.rigs import SyntheticRig, generate_rig
from duskfuse.runtime.alignment.estimate.edge_alignment import align_from_edges
from duskfuse.runtime.alignment.estimate.edges import to_working_image
from duskfuse.runtime.alignment.geometry import make_identity_alignment, map_visible_to_thermal
from duskfuse.runtime.cameras.rig import Alignment
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import make_point_grid, transform_points
from duskfuse.runtime.core.image_ops import get_size_wh

# An accepted alignment with a larger mean error, in thermal pixels, is incorrect.
MAX_ERROR_PX = 3

GROUP_FILTERS: dict[str, Callable[[TableRow], bool]] = {
    "All": lambda result: True,
    "Lit": lambda result: result["is_lit"],
    "Lit, one pair of still images": lambda result: (
        result["is_lit"] and "still" in result["source"]
    ),
    "Lit, with text overlay": lambda result: result["is_lit"] and result["has_text_overlay"],
    "Lit, compressed": lambda result: result["is_lit"] and result["is_compressed"],
    "Lit, 160x120": lambda result: result["is_lit"] and result["thermal_width"] == 160,
    "Lit, narrow": lambda result: result["is_lit"] and result["thermal_fov"] == "narrow",
    "The clip that is full of smoke": lambda result: (
        "smoke" in result["source"] and result["weather"] == "clear"
    ),
    "Dark": lambda result: result["weather"] == "dark",
    "Fog": lambda result: result["weather"] == "fog",
}


def compute_error_px(alignment: Alignment, rig: SyntheticRig) -> float:
    """Return the mean error of `alignment`, in thermal pixels, over the true overlap of `rig`."""
    thermal_points = make_point_grid(alignment.thermal_size_wh, 16)
    visible_points = transform_points(rig.visible_from_thermal, thermal_points)
    in_overlap = ((visible_points >= 0) & (visible_points < alignment.visible_size_wh)).all(axis=1)
    residuals = map_visible_to_thermal(alignment, visible_points) - thermal_points
    return float(np.linalg.norm(residuals, axis=1)[in_overlap].mean())


def evaluate_alignment(rig: SyntheticRig) -> TableRow:
    """Estimate the alignment of `rig` and compare the estimate with the ground truth.

    Returns:
        `rig.metadata`, the thread's CPU time as `seconds`, and the mean error in thermal pixels as
        `miss`. If the estimator rejects the frames, `miss` is None and `reason` gives the cause.
    """
    frames = [
        (to_working_image(thermal), to_working_image(visible)) for thermal, visible in rig.frames
    ]
    initial_alignment = make_identity_alignment(*map(get_size_wh, rig.frames[0]))
    start_time = time.thread_time()
    try:
        alignment = align_from_edges(frames, initial_alignment)
        outcome: TableRow = {"error_px": compute_error_px(alignment, rig)}
    except InputError as error:
        outcome = {"error_px": None, "reason": str(error).split(": ")[-1].partition(".")[0]}
    return rig.metadata | outcome | {"seconds": time.thread_time() - start_time}


def summarize_group(group_name: str, results: list[TableRow]) -> TableRow:
    """Return the summary row of `group_name` for `results` from `evaluate_alignment`."""
    errors_px = [result["error_px"] for result in results if result["error_px"] is not None]
    return {
        "Rigs": group_name,
        "Count": len(results),
        "Accepted": len(errors_px),
        "Incorrect": sum(error_px > MAX_ERROR_PX for error_px in errors_px),
        "Median error": np.median(errors_px) if errors_px else None,
        "Worst": max(errors_px, default=None),
        "Seconds": np.median([result["seconds"] for result in results] or 0),
    }


def _is_failure(result: TableRow) -> bool:
    return result["error_px"] > MAX_ERROR_PX if result["error_px"] else result["is_lit"]


@click.command()
@click.option("--count", "rig_count", default=240)
@click.option("--first-seed", default=1000)
@click.option("--split", default="test", help="Dataset split. Use `train` for tuning.")
def main(rig_count: int, first_seed: int, split: str) -> None:
    """Print the accuracy of automatic alignment on synthetic rigs."""
    seeds = range(first_seed, first_seed + rig_count)
    results = [{"seed": seed} | evaluate_alignment(generate_rig(seed, split)) for seed in seeds]
    summaries = [
        summarize_group(group_name, list(filter(is_in_group, results)))
        for group_name, is_in_group in GROUP_FILTERS.items()
    ]
    print_table("Alignment", summaries)
    failures = [result for result in results if _is_failure(result)]
    print_table("Incorrect alignments and rejected lit scenes", failures)


if __name__ == "__main__":
    main()
