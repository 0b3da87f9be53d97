import math

import cv2
import numpy as np
import pytest
from skimage import measure
from skimage import metrics as skimage_metrics

from duskfuse import score
from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import to_luma
from duskfuse.runtime.evaluation.metrics import average_scores
from duskfuse.runtime.evaluation.quality_checks import fuse_max
from tests.helpers import make_noise_image, render_demo_pair

CDDFUSE_METRIC_NAMES = ["EN", "SD", "SF", "MI", "SCD", "VIF", "Qabf", "SSIM"]
# The scores of the per-pixel maximum on each test set, in the convention of CDDFuse's evaluator.
EXPECTED_MAX_FUSION_SCORES = {
    "roadscene": [7.028, 43.975, 11.616, 5.087, 1.402, 0.850, 0.603, 0.972],
    "msrs": [6.643, 41.603, 10.912, 4.597, 1.590, 1.046, 0.741, 0.999],
    "m3fd": [6.613, 29.808, 11.301, 4.736, 1.222, 0.823, 0.602, 0.981],
}


@pytest.mark.parametrize("dataset_name", EXPECTED_MAX_FUSION_SCORES)
def test_scores_match_cddfuse_evaluator(data_directory, dataset_name):
    test_directory = data_directory / dataset_name / "test"
    image_scores = []
    for paths in match_images(test_directory / "ir", test_directory / "vi"):
        pair = read_image_pair(*paths)
        image_scores.append(score(fuse_max(*pair), *pair, CDDFUSE_METRIC_NAMES))
    actual = list(average_scores(image_scores).values())
    assert actual == pytest.approx(EXPECTED_MAX_FUSION_SCORES[dataset_name], rel=0.005)


def test_scores_match_scikit_image():
    fused, source = map(to_luma, render_demo_pair(0))
    wang_options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    expected = {
        "EN": measure.shannon_entropy(fused),
        "CC": np.corrcoef(fused.ravel(), source.ravel())[0, 1],
        "MSE": skimage_metrics.mean_squared_error(fused, source),
        "RMSE": skimage_metrics.mean_squared_error(fused, source) ** 0.5,
        "PSNR": skimage_metrics.peak_signal_noise_ratio(fused, source),
        "NMI": 4 * (1 - 1 / skimage_metrics.normalized_mutual_information(fused, source, bins=256)),
        "SSIM": 2 * skimage_metrics.structural_similarity(fused / 1, source / 1, data_range=2),
        "SSIM-standard": skimage_metrics.structural_similarity(fused, source, **wang_options),
    }
    assert score(fused, source, source, expected.keys()) == pytest.approx(expected, rel=1e-3)


def test_fsim_and_ms_ssim_match_piq():
    fused = cv2.resize(make_noise_image(40, 48), (240, 208), interpolation=cv2.INTER_NEAREST)
    source = fused // 2 + make_noise_image(208, 240, seed=1) // 4
    # These are the results of piq 0.8's `fsim` and `multi_scale_ssim` on the same two images.
    expected = {"FSIM": 0.6499, "MS-SSIM": 0.7879}
    assert score(fused, source, source, ["FSIM", "MS-SSIM"]) == pytest.approx(expected, rel=1e-3)


def test_gradient_metrics_of_linear_ramp_match_analytic_values():
    ramp = np.add.outer(3 * np.arange(20), 4 * np.arange(20)).astype(np.uint8)
    assert score(ramp, ramp, ramp, ["SF", "AG"]) == pytest.approx({"SF": 5, "AG": 5 / 2**0.5})


@pytest.mark.parametrize(
    "image",
    [np.zeros((16, 16), np.uint8), make_noise_image(17, 300), np.full((64, 64), 255, np.uint8)],
    ids=["black", "narrow", "white"],
)
def test_scores_of_constant_and_small_images_are_finite(image):
    scores = score(image, image, image)
    assert all(map(math.isfinite, scores.values()))
    similarities = [scores[name] for name in ("FSIM", "MS-SSIM", "VIF")]
    assert similarities == pytest.approx([1, 1, 2], abs=1e-3)
