"""Fusion metrics of image files, for `duskfuse score`."""

from collections.abc import Sequence
from pathlib import Path

from duskfuse.runtime.cameras.preprocessing import preprocess_still_image, read_image_pair
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_files import match_images, read_image
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.core.threads import map_parallel
from duskfuse.runtime.evaluation import metrics

MAX_WORKER_COUNT = 8


def score_files(
    fused_path: Path, thermal_path: Path, visible_path: Path, metric_names: Sequence[str]
) -> dict[str, float]:
    """Return the mean of each metric over three image files or three directories of images.

    Args:
        fused_path: The fused image, or a directory of fused images.
        thermal_path: The corresponding thermal image or directory.
        visible_path: The corresponding visible image or directory.
        metric_names: Case-insensitive metric names. An empty sequence selects all metrics.

    Raises:
        InputError: A metric name is unknown, an image is unreadable or unpaired, or a fused image
            and its visible image differ in size.
    """
    names_by_lowercase = {name.lower(): name for name in metrics.METRICS}
    for name in metric_names:
        if name.lower() not in names_by_lowercase:
            raise InputError(
                f"Unknown metric {name!r}; expected one of {', '.join(metrics.METRICS)}."
            )
    selected_names = [names_by_lowercase[name.lower()] for name in metric_names or metrics.METRICS]

    def score_group(paths: tuple[Path, ...]) -> dict[str, float]:
        fused = preprocess_still_image(read_image(paths[0]), is_thermal=False, name=paths[0])
        thermal, visible = read_image_pair(*paths[1:])
        try:
            return metrics.score(fused, thermal, visible, selected_names)
        except InputError as error:
            raise InputError(f"{paths[0]}: {error}") from None

    path_groups = match_images(fused_path, thermal_path, visible_path)
    worker_count = min(get_cpu_count(), MAX_WORKER_COUNT)
    return metrics.average_scores(map_parallel(score_group, path_groups, worker_count))
