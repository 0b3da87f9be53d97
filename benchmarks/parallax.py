"""Residual error of parallax correction on known disparities, and the time that it adds."""

from collections.abc import Callable
from itertools import cycle, islice

import cv2
import numpy as np

from benchmarks.common import ImagePairs, load_test_pairs, print_table, time_interleaved
from duskfuse.runtime.alignment.geometry import make_identity_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.geometry import make_pixel_grid
from duskfuse.runtime.core.image_ops import (
    Array,
    Image,
    Size,
    get_size_wh,
    resize_image,
    to_luma,
    to_uint8,
)
from duskfuse.runtime.pipeline.pipeline import Pipeline
from duskfuse.runtime.pipeline.stream import Stream
from tests.helpers import DATA_DIRECTORY

MAX_DISPARITY_PX = 24
SLOPE_DISPARITY_RANGE_PX = 2, 18  # in the top row and in the bottom row
PEDESTRIAN_DISPARITY_PX = 14

# Maps (thermal, visible) to each visible pixel's offset to the right in the thermal image.
DisparityEstimator = Callable[[Image, Image], Array]


def estimate_disparity(thermal: Image, visible: Image, model: str = "builtin:parallax") -> Array:
    """Return the horizontal offset into `thermal` that `model` gives each pixel of `visible`."""
    size = get_size_wh(visible)
    alignment = make_identity_alignment(size, size, parallax_px=(MAX_DISPARITY_PX, 0))
    frame = Pipeline(Rig(alignment=alignment, parallax_model=model)).push(thermal, visible)
    assert frame
    return (frame.to_thermal(make_pixel_grid(size)) - make_pixel_grid(size))[..., 0]


def _find_strong_edges(image: Image) -> Array:
    blurred = cv2.GaussianBlur(to_luma(image).astype(np.float32), (0, 0), 1)
    magnitude = np.hypot(*np.gradient(blurred))
    return magnitude > np.percentile(magnitude, 80)


def find_shared_edges(thermal: Image, visible: Image) -> Array:
    """Return a mask of the pixels whose gradient magnitude is in the top 20% of both images."""
    return np.logical_and(_find_strong_edges(thermal), _find_strong_edges(visible))


def apply_sloped_disparity(thermal: Image) -> tuple[Image, Array]:
    """Shift the rows of `thermal` as for a ground plane that is nearest at the bottom.

    Returns:
        The shifted image, and the disparity of each row in pixels, with shape (height, 1).
    """
    coordinates = make_pixel_grid(get_size_wh(thermal)).astype(np.float32)
    disparity = np.linspace(*SLOPE_DISPARITY_RANGE_PX, len(thermal), dtype=np.float32)[:, None]
    map_x = coordinates[..., 0] - disparity
    map_y = coordinates[..., 1]
    shifted = cv2.remap(thermal, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return shifted, disparity


def add_near_pedestrian(
    thermal: Image, visible: Image, center: tuple[int, int], height_px: int
) -> tuple[Image, Image, Array]:
    """Draw an ellipse of `height_px` that is bright in `thermal` and dark in `visible`.

    The ellipse is at `center` in `visible`, and `PEDESTRIAN_DISPARITY_PX` to the right of `center`
    in `thermal`.

    Returns:
        The new thermal image, the new visible image, and the ellipse's mask in the visible image.
    """
    axes = height_px // 6, height_px // 2
    mask = cv2.ellipse(np.zeros(thermal.shape, np.float32), center, axes, 0, 0, 360, (1,), -1)
    visible_alpha = cv2.GaussianBlur(mask, (0, 0), 0.7)
    thermal_alpha = np.roll(visible_alpha, PEDESTRIAN_DISPARITY_PX, axis=1)
    new_visible = to_uint8(visible + visible_alpha[..., None] * (35.0 - visible))
    new_thermal = to_uint8(thermal + thermal_alpha * (225.0 - thermal))
    return new_thermal, new_visible, mask > 0


def measure_disparity_errors(
    pairs: ImagePairs, estimator: DisparityEstimator = estimate_disparity
) -> dict[str, float]:
    """Return the mean absolute error of `estimator` on the registered `pairs`, in pixels.

    The keys are `slope` (a ground plane), `pedestrian` (a near person), `registered` (no disparity)
    and `dark` (a visible image of noise, for which the expected estimate is zero).
    """
    rng = np.random.default_rng(0)
    errors_px = []
    for thermal, visible in pairs:
        edge_mask = find_shared_edges(thermal, visible)
        sloped_thermal, slope_disparity = apply_sloped_disparity(thermal)
        x, y = (rng.uniform(0.25, 0.75, 2) * get_size_wh(thermal)).astype(int).tolist()
        height_px = int(rng.integers(70, 200))
        *pedestrian_pair, body_mask = add_near_pedestrian(thermal, visible, (x, y), height_px)
        dark_visible = to_uint8(rng.normal(8, 2, visible.shape))
        errors_px.append(
            [
                np.abs(estimator(sloped_thermal, visible) - slope_disparity)[edge_mask].mean(),
                np.abs(estimator(*pedestrian_pair) - PEDESTRIAN_DISPARITY_PX)[body_mask].mean(),
                np.abs(estimator(thermal, visible))[edge_mask].mean(),
                np.abs(estimator(sloped_thermal, dark_visible)).mean(),
            ]
        )
    case_names = "slope", "pedestrian", "registered", "dark"
    return dict(zip(case_names, np.mean(errors_px, axis=0), strict=True))


def load_clip_pairs(clip_name: str) -> ImagePairs:
    """Load every 15th pair of the M3SVD clip `clip_name`."""
    directory = DATA_DIRECTORY / "m3svd" / clip_name
    frames = Stream(directory / "ir.mp4", directory / "vi.mp4")
    return [
        (frame.thermal.image, frame.visible.image)
        for frame in islice(frames, 0, None, 15)
        if frame.thermal and frame.visible
    ]


def measure_overhead_ms(pairs: ImagePairs, visible_size: Size) -> dict[str, float]:
    """Time `Pipeline.push` at `visible_size` without and with parallax correction.

    The `pairs` must all differ, because correcting a static scene takes a third of the time.
    """
    thermal_size = 640, 512
    resized_pairs = [
        (resize_image(thermal, thermal_size), resize_image(visible, visible_size))
        for thermal, visible in pairs
    ]
    pair_cycle = cycle(resized_pairs)

    def make_push_call(parallax_px: tuple[float, float] | None) -> Callable[[], object]:
        alignment = make_identity_alignment(thermal_size, visible_size, parallax_px=parallax_px)
        pipeline = Pipeline(Rig(alignment=alignment), threads=1)
        return lambda: pipeline.push(*next(pair_cycle), 0)

    max_disparity_px = MAX_DISPARITY_PX * visible_size[0] / thermal_size[0]
    times_ms = time_interleaved(
        {"without": make_push_call(None), "with": make_push_call((max_disparity_px, 0))}
    )
    return times_ms | {"added": times_ms["with"] - times_ms["without"]}


def main() -> None:
    """Print the residual errors for each dataset, and the overhead at three frame sizes."""
    datasets = {"roadscene": load_test_pairs("roadscene")}
    datasets |= {name: load_clip_pairs(name) for name in ("stairs", "scooters", "smoke")}
    rows = [{"Set": name} | measure_disparity_errors(pairs) for name, pairs in datasets.items()]
    print_table("Mean disparity error, px", rows)

    cv2.setNumThreads(1)
    sizes = (640, 512), (1920, 1080), (3840, 2160)
    timing_rows = [
        {"Visible": size} | measure_overhead_ms(datasets["stairs"][:3], size) for size in sizes
    ]
    print_table("Pipeline.push on one thread, ms", timing_rows)


if __name__ == "__main__":
    main()
