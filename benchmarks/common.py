"""Timing, dataset and table helpers for the benchmarks."""

from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any

from tabulate import tabulate

from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import Image
from duskfuse.runtime.evaluation.bench import time_calls

BATCH_COUNT = 7

ImagePairs = list[tuple[Image, Image]]  # (thermal, visible)
TableRow = dict[str, Any]


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], batch_seconds: float = 0.15
) -> dict[str, float]:
    """Return the median duration of each function in `calls`, in milliseconds.

    The functions run in alternating batches of at least `batch_seconds`, so that changes in
    machine load affect all of them equally.
    """
    batch_medians = [
        {name: median(time_calls(call, batch_seconds)) for name, call in calls.items()}
        for _ in range(BATCH_COUNT)
    ]
    return {name: median(batch[name] for batch in batch_medians) for name in calls}


def load_test_pairs(
    dataset_name: str, first_modality: str = "ir", second_modality: str = "vi"
) -> ImagePairs:
    """Load the test split of `dataset_name` from the two subdirectories named by the modalities."""
    # Imported lazily: tests.helpers needs pytest, and the GPU report must run without pytest.
    from tests.helpers import DATA_DIRECTORY

    directory = DATA_DIRECTORY / dataset_name / "test"
    path_pairs = match_images(directory / first_modality, directory / second_modality)
    return [read_image_pair(*paths) for paths in path_pairs]


def load_contrast_check_pairs() -> ImagePairs:
    """Load the pairs for the contrast retention (`kept`) and color cast (`stain`) checks."""
    return (
        load_test_pairs("roadscene")[::5] + load_test_pairs("msrs")[::4] + load_test_pairs("m3fd")
    )


def print_table(title: str, rows: Iterable[Mapping[str, Any]], decimals: int = 2) -> None:
    """Print `title`, then `rows` as a Markdown table with `decimals` digits after the point."""
    table = tabulate(rows, "keys", "github", f".{decimals}f")
    print(f"\n{title}\n\n{table}", flush=True)
