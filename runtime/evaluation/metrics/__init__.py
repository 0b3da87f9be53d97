"""Fusion metrics on luma in the range 0-255. `docs/metrics.md` defines each metric."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import numpy as np

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_ops import (
    Image,
    compute_mse,
    compute_psnr,
    get_size_wh,
    resize_image,
    to_luma,
)
from duskfuse.runtime.evaluation.metrics import fsim, information, statistics, structure

# The arguments are the fused, thermal and visible luma, as float32 arrays of one shape.
MetricFunction = Callable[[Image, Image, Image], float]


def _make_no_reference_metric(measure: Callable[[Image], float]) -> MetricFunction:
    return lambda fused, _thermal, _visible: measure(fused)


def _sum_over_sources(measure: Callable[[Image, Image], float]) -> MetricFunction:
    return lambda fused, thermal, visible: measure(fused, thermal) + measure(fused, visible)


def _average_over_sources(measure: Callable[[Image, Image], float]) -> MetricFunction:
    return lambda fused, thermal, visible: (measure(fused, thermal) + measure(fused, visible)) / 2


_compute_mean_mse = _average_over_sources(compute_mse)

METRICS: dict[str, MetricFunction] = {
    "EN": _make_no_reference_metric(information.compute_entropy),
    "SD": _make_no_reference_metric(statistics.compute_standard_deviation),
    "SF": _make_no_reference_metric(statistics.compute_spatial_frequency),
    "AG": _make_no_reference_metric(statistics.compute_average_gradient),
    "MI": _sum_over_sources(information.compute_mutual_information),
    "NMI": _sum_over_sources(information.compute_normalized_mutual_info),
    "CC": _average_over_sources(statistics.compute_correlation),
    "SCD": statistics.compute_scd,
    "VIF": _sum_over_sources(structure.compute_vif),
    "Qabf": structure.compute_qabf,
    "SSIM": _sum_over_sources(structure.compute_box_window_ssim),
    "SSIM-standard": _average_over_sources(structure.compute_ssim),
    "MS-SSIM": _average_over_sources(structure.compute_ms_ssim),
    "FSIM": fsim.compute_mean_fsim,
    "MSE": _compute_mean_mse,
    "RMSE": lambda *lumas: _compute_mean_mse(*lumas) ** 0.5,
    "PSNR": lambda *lumas: compute_psnr(_compute_mean_mse(*lumas)),
}


def score(
    fused: Image, ir: Image, visible: Image, names: Iterable[str] = METRICS
) -> dict[str, float]:
    """Compute fusion quality metrics of one fused image against its two source images.

    Each image is a uint8 array, either grayscale (H, W) or BGR (H, W, 3), and is converted to
    BT.601 luma in the range 0-255. `docs/metrics.md` defines each metric, and states whether it is
    summed or averaged over the two sources. Lower is better for MSE and RMSE, and higher is better
    for the other metrics.

    Args:
        fused: The fused image.
        ir: The infrared image, aligned with `visible`. It is resized to the size of `fused`.
        visible: The visible image, which must have the size of `fused`.
        names: The case-sensitive names of the metrics to compute. The default is all of them: EN,
            SD, SF, AG, MI, NMI, CC, SCD, VIF, Qabf, SSIM, SSIM-standard, MS-SSIM, FSIM, MSE, RMSE
            and PSNR.

    Returns:
        The value of each metric, keyed by name, in the order of `names`.

    Raises:
        InputError: `fused` and `visible` differ in size.
        KeyError: `names` contains an unknown name.
    """
    fused_size = get_size_wh(fused)
    visible_size = get_size_wh(visible)
    if fused_size != visible_size:
        raise InputError(
            f"The fused image is {fused_size[0]}x{fused_size[1]}, but the visible image is "
            f"{visible_size[0]}x{visible_size[1]}. Resize them to the same size."
        )
    thermal = resize_image(ir, fused_size)
    lumas = [to_luma(image).astype(np.float32) for image in (fused, thermal, visible)]
    names = list(names)
    if "FSIM" not in names:
        return {name: float(METRICS[name](*lumas)) for name in names}
    # FSIM takes as long as all other metrics together, so it runs on a second thread.
    with ThreadPoolExecutor(1) as executor:
        fsim_future = executor.submit(METRICS["FSIM"], *lumas)
        scores = {name: METRICS[name](*lumas) for name in names if name != "FSIM"}
        scores["FSIM"] = fsim_future.result()
    return {name: float(scores[name]) for name in names}


def average_scores(image_scores: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over the non-empty `image_scores`."""
    return {name: fmean(scores[name] for scores in image_scores) for name in image_scores[0]}
