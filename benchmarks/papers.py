"""The score and ablation tables of `docs/mfra.md` and `docs/densexmer.md`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.common import load_test_pairs, print_table
from duskfuse import Fuser, score
from duskfuse.runtime.core.image_ops import to_bgr, to_luma
from duskfuse.runtime.evaluation.metrics import average_scores
from duskfuse.runtime.evaluation.quality_checks import (
    FuseFunction,
    fuse_max,
    measure_mri_detail_retention,
)
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.config import BUILTIN_CONFIG_DIRECTORY, load_training_config
from duskfuse.training.inference_wrapper import InferenceWrapper
from duskfuse.training.loop import train_model
from tests.helpers import DATA_DIRECTORY


class DatasetSpec(NamedTuple):
    """A dataset's directory name and the subdirectory names of its two modalities."""

    name: str
    first_modality: str
    second_modality: str


BRAIN_DATASETS = [
    DatasetSpec(f"harvard/mri-{modality}", "mri", modality) for modality in ("ct", "pet", "spect")
]
MRI_PET_DATASET = BRAIN_DATASETS[1]
ROAD_DATASETS = [DatasetSpec(name, "ir", "vi") for name in ("roadscene", "m3fd", "msrs")]
METRICS_BY_MODEL = {
    "mfra": ["EN", "SD", "SF", "AG", "VIF", "CC", "MI", "Qabf", "SCD"],
    "densexmer": ["Qabf", "SSIM-standard", "SCD", "FSIM", "VIF", "PSNR"],
}


def compute_mean_scores(
    model_name: str, fuse: FuseFunction, dataset: DatasetSpec, stride: int = 1
) -> dict[str, float]:
    """Average the metrics for `model_name` over every `stride`-th test pair of `dataset`."""
    pairs = load_test_pairs(*dataset)[::stride]
    metric_names = METRICS_BY_MODEL[model_name]
    return average_scores([score(fuse(*pair), *pair, metric_names) for pair in pairs])


def run_ablation(model_name: str, step_count: int) -> None:
    """Train `model_name` and its built-in variants for `step_count` steps, and print the scores."""
    datasets = ROAD_DATASETS if model_name == "mfra" else BRAIN_DATASETS
    training_directories = [DATA_DIRECTORY / dataset.name / "train" for dataset in datasets]
    variant_paths = (BUILTIN_CONFIG_DIRECTORY / model_name).iterdir()
    variant_names = sorted(f"{model_name}/{path.stem}" for path in variant_paths)
    config_names = [model_name, *(name for name in variant_names if not name.endswith("paper"))]
    rows = []
    for config_name in config_names:
        config = load_training_config(config_name, data=training_directories, steps=step_count)
        with tempfile.TemporaryDirectory() as run_directory:
            checkpoint = Checkpoint.load(train_model(config, Path(run_directory)))
            fuse = InferenceWrapper(checkpoint.create_model()).fuse
        scores = compute_mean_scores(model_name, fuse, datasets[0], stride=3)
        rows.append({"Config": config_name} | scores)
    title = f"After {step_count} steps, on every third pair of {datasets[0].name}/test"
    print_table(title, rows, 3)


def print_channel_spread(fuse: FuseFunction) -> None:
    """Print how much the output channels of `fuse` differ when the visible input is grayscale."""
    gray_pairs = [
        (thermal, to_bgr(to_luma(visible)))
        for thermal, visible in load_test_pairs("roadscene")[::5]
    ]
    max_spread = max(np.ptp(fuse(*pair), axis=2).mean() for pair in gray_pairs)
    print_table("Grayscale visible input", [{"Worst mean difference between channels": max_spread}])


def print_mri_detail_retention(methods: dict[str, FuseFunction]) -> None:
    """Print the fraction of MRI detail that each of `methods` retains where the PET is bright."""
    hot_spot_pairs = [
        (mri, pet)
        for mri, pet in load_test_pairs(*MRI_PET_DATASET)
        if np.mean(to_luma(pet) > 128) > 0.005
    ]
    rows = []
    for name, fuse in methods.items():
        retentions = [measure_mri_detail_retention(fuse(*pair), *pair) for pair in hot_spot_pairs]
        rows.append({"Method": name, "Mean": np.mean(retentions), "Worst": min(retentions)})
    print_table("MRI detail retention under PET hot spots", rows)


def print_reconstruction_ssim(fuse: FuseFunction) -> None:
    """Print the mean SSIM between a brain slice and the result of fusing it with itself."""
    slices = [
        to_luma(image)
        for dataset in BRAIN_DATASETS
        for pair in load_test_pairs(*dataset)[::4]
        for image in pair
    ]
    scores = [
        score(fuse(image, to_bgr(image)), image, image, ["SSIM-standard"]) for image in slices
    ]
    print_table("Each slice fused with itself", [average_scores(scores)], 4)


@click.command()
@click.argument("model_name", type=click.Choice(list(METRICS_BY_MODEL)))
@click.option(
    "--ablate", "ablation_steps", type=int, metavar="STEPS", help="Train each variant for STEPS."
)
def main(model_name: str, ablation_steps: int | None) -> None:
    """Print the scores of a paper's model, or of its variants with --ablate."""
    if ablation_steps:
        run_ablation(model_name, ablation_steps)
        return
    methods: dict[str, FuseFunction] = {
        model_name: Fuser(model_name, "onnxruntime").fuse,
        "max": fuse_max,
    }
    datasets = ROAD_DATASETS + BRAIN_DATASETS if model_name == "mfra" else BRAIN_DATASETS
    rows = [
        {"Set": dataset.name, "Method": name} | compute_mean_scores(model_name, fuse, dataset)
        for dataset in datasets
        for name, fuse in methods.items()
    ]
    print_table(model_name, rows, 3)
    if model_name == "mfra":
        print_channel_spread(methods[model_name])
    if model_name == "densexmer":
        print_mri_detail_retention(methods)
        print_reconstruction_ssim(methods[model_name])


if __name__ == "__main__":
    main()
