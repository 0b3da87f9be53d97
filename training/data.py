"""Training batches from directories of image pairs and from recordings."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.rig import RIG_FILENAME
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.image_files import match_images
from duskfuse.runtime.core.image_ops import Image, Size, get_size_wh, resize_image
from duskfuse.runtime.evaluation.labels import NormalizedBox, read_labels
from duskfuse.runtime.pipeline.pair_sampler import PairSampler
from duskfuse.training.augment import AUGMENTATIONS, PixelBox, TrainingScene
from duskfuse.training.config import TrainingConfig
from duskfuse.training.disparity_augmentation import make_disparity_sample
from duskfuse.training.models.base import Batch, FusionModel
from duskfuse.training.supervision import make_supervision
from duskfuse.training.targets import extract_cutouts, get_box_slices, paste_target

log = logging.getLogger(__name__)

MAX_CACHED_PAIRS = 512
MAX_CUTOUTS = 1000
# The probability that a supervised sample gets one additional, pasted target.
PASTE_TARGET_PROBABILITY = 0.45
# The accepted subdirectory names for the thermal images, then for the visible images.
CAMERA_DIRECTORY_NAMES = (
    ("ir", "infrared", "thermal", "mri"),
    ("vi", "vis", "visible", "rgb", "ct", "pet", "spect"),
)


class TrainingExample(NamedTuple):
    """A lazily loaded (thermal, visible) pair and its labeled boxes."""

    read_pair: Callable[[], tuple[Image, Image]]
    targets: tuple[NormalizedBox, ...] = ()
    non_targets: tuple[NormalizedBox, ...] = ()


def find_examples(directory: Path, target_classes: Collection[int] = ()) -> list[TrainingExample]:
    """List the examples in one training directory.

    Args:
        directory: A recording, or a directory with one subdirectory per camera and an optional
            `labels` subdirectory.
        target_classes: The class IDs whose boxes are targets. If empty, all boxes are targets.

    Raises:
        InputError: The directory or its labels are invalid, or no label is in `target_classes`.
    """
    if not directory.is_dir():
        raise InputError(f"The training directory {directory} does not exist. Check the path.")
    if (directory / RIG_FILENAME).exists():  # The directory is a recording.
        pairs = list(PairSampler(rig=directory).sample_aligned_pairs(MAX_CACHED_PAIRS))
        return [TrainingExample(partial(pairs.__getitem__, index)) for index in range(len(pairs))]

    camera_directories = []
    for names in CAMERA_DIRECTORY_NAMES:
        matches = [child for child in directory.iterdir() if child.name.lower() in names]
        if len(matches) != 1:
            raise InputError(
                f"{directory} must contain exactly one subdirectory named {' or '.join(names)}; "
                f"it contains {len(matches)}."
            )
        camera_directories += matches
    path_pairs = match_images(*camera_directories)
    label_directory = next(
        (child for child in directory.iterdir() if child.name.lower() == "labels"), None
    )
    if not label_directory:
        return [TrainingExample(partial(read_image_pair, *paths)) for paths in path_pairs]

    examples = []
    for paths, boxes in zip(path_pairs, read_labels(label_directory, path_pairs), strict=True):
        targets = tuple(
            box for box in boxes if not target_classes or box.class_id in target_classes
        )
        non_targets = tuple(box for box in boxes if box not in targets)
        examples.append(TrainingExample(partial(read_image_pair, *paths), targets, non_targets))
    target_count = sum(len(example.targets) for example in examples)
    if not target_count and target_classes:
        raise InputError(
            f"{label_directory} contains no box with a class in {list(target_classes)}. "
            "Set target_classes to your class IDs, or to [] for all classes."
        )
    log.info("Using %d labeled targets from %s", target_count, label_directory)
    return examples


def split_train_validation(
    examples: list[TrainingExample], validation_fraction: float
) -> tuple[list[TrainingExample], list[TrainingExample]]:
    """Return (training, validation), where validation is the last `validation_fraction`.

    Consecutive video frames are near duplicates, so a random split would leak validation data.

    Raises:
        InputError: There are fewer than two examples.
    """
    if len(examples) < 2:
        raise InputError(
            f"A training directory has {len(examples)} image pair(s); the minimum is 2, because "
            "some are held out for validation. Add more pairs."
        )
    validation_count = max(1, round(len(examples) * validation_fraction))
    return examples[:-validation_count], examples[-validation_count:]


@lru_cache(maxsize=MAX_CACHED_PAIRS)
def _load_scene(example: TrainingExample) -> TrainingScene:
    thermal, visible = example.read_pair()
    size_wh = get_size_wh(visible)
    non_target_mask = np.zeros(visible.shape[:2], np.uint8)
    for box in _to_pixel_boxes(example.non_targets, size_wh):
        non_target_mask[get_box_slices(box, 2)] = 1
    targets = _to_pixel_boxes(example.targets, size_wh)
    return TrainingScene(resize_image(thermal, size_wh), visible, targets, non_target_mask)


def _to_pixel_boxes(boxes: Sequence[NormalizedBox], size_wh: Size) -> list[PixelBox]:
    """Scale `boxes` to `size_wh`, and drop those that are empty after rounding."""
    rounded = (np.multiply(box[1:], size_wh * 2).round().astype(int).tolist() for box in boxes)
    return [tuple(box) for box in rounded if box[0] < box[2] and box[1] < box[3]]


class BatchDataset(Dataset[Batch]):
    """Augmented batches for `model`, drawn from `datasets` and indexed by training step.

    A batch depends only on `config.seed` and the step, so a resumed run gets the same data.
    """

    def __init__(
        self,
        datasets: Sequence[Sequence[TrainingExample]],
        config: TrainingConfig,
        model: FusionModel,
    ) -> None:
        self.datasets = datasets
        self.config = config
        self.needs_supervision = model.needs_supervision
        self.is_parallax_task = model.task == "parallax"
        self.crop_size = math.ceil(config.crop / model.stride) * model.stride
        # A model that overfits one camera fails on others, so small datasets are oversampled.
        weights = np.sqrt([len(examples) for examples in datasets])
        self.dataset_probabilities = weights / weights.sum()
        needs_cutouts = self.needs_supervision or self.is_parallax_task
        labeled = (example for example in chain(*datasets) if example.targets and needs_cutouts)
        cutouts = chain.from_iterable(extract_cutouts(_load_scene(example)) for example in labeled)
        self.cutouts = list(islice(cutouts, MAX_CUTOUTS))

    def create_loader(self, steps: range, worker_count: int, pin_memory: bool) -> DataLoader[Batch]:
        """Return a loader of the batches for `steps`, with `worker_count` worker processes."""
        return DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=worker_count,
            pin_memory=pin_memory,
            # Python's default start method would import the caller's script again, and copy all
            # pairs to each worker.
            multiprocessing_context="fork" if worker_count else None,
        )

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.config.seed, step])
        indices = rng.choice(len(self.datasets), self.config.batch, p=self.dataset_probabilities)
        samples = [self._generate_sample(self.datasets[index], rng) for index in indices]
        return {key: _stack_arrays(key, [sample[key] for sample in samples]) for key in samples[0]}

    def _generate_sample(
        self, examples: Sequence[TrainingExample], rng: np.random.Generator
    ) -> dict[str, Image]:
        scene = _load_scene(examples[int(rng.integers(len(examples)))])
        if self.is_parallax_task:
            donor_scene = _load_scene(examples[int(rng.integers(len(examples)))])
            return make_disparity_sample(scene, donor_scene, self.cutouts, self.crop_size, rng)
        if self.needs_supervision and rng.random() < PASTE_TARGET_PROBABILITY:
            scene = paste_target(scene, self.cutouts, rng)
        scene = AUGMENTATIONS[self.config.augment](scene, self.crop_size, rng)
        pair = {"thermal": scene.thermal, "visible": scene.visible}
        return pair | make_supervision(scene, self.cutouts, rng) if self.needs_supervision else pair


def _stack_arrays(key: str, arrays: list[Image]) -> Tensor:
    """Stack `arrays` into one float tensor, in which images have the layout NxCxHxW."""
    batch = torch.from_numpy(np.stack(arrays))
    if key.endswith("visible"):
        return batch.permute(0, 3, 1, 2).contiguous().float()
    return (batch[:, None] if batch.ndim == 3 else batch).float()
