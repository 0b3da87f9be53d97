import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duskfuse import InputError
from duskfuse.runtime.core.image_ops import to_bgr
from duskfuse.runtime.evaluation.labels import read_boxes
from duskfuse.training.augment import TrainingScene, augment_plain
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.config import load_training_config
from duskfuse.training.data import BatchDataset, find_examples
from duskfuse.training.loop import train_model
from duskfuse.training.supervision import make_perturbed_pair, make_target_supervision
from tests.helpers import write_pairs

# The pedestrian at the roadside of the demo scene, as YOLO's x, y, width and height.
PEDESTRIAN_BOX = "0.9 0.51 0.07 0.18"


@pytest.fixture
def dataset_directory(tmp_path):
    directory = tmp_path / "dataset"
    write_pairs(directory, 4, size=(320, 256))
    (directory / "Labels").mkdir()
    return directory


def test_reads_label_files_in_the_formats_that_annotation_tools_write(dataset_directory):
    text = f"3 {PEDESTRIAN_BOX}\n\n1.0\t0.5  1.0 0.2 0.4 0.93 \n"
    (dataset_directory / "Labels/1.TXT").write_text(text, "utf-8-sig", newline="\r\n")
    (dataset_directory / "Labels/classes.txt").write_text("person\nfox\n")
    (dataset_directory / "Labels/2.txt").touch()
    assert [len(pair.targets) for pair in find_examples(dataset_directory)] == [0, 2, 0, 0]
    (box,) = find_examples(dataset_directory, [1])[1].targets
    assert box == pytest.approx((1, 0.4, 0.8, 0.6, 1))
    with pytest.raises(InputError, match="target_classes"):
        find_examples(dataset_directory, [0])


@pytest.mark.parametrize(
    "line", ["0 320 240 20 60", "person 0.5 0.5 0.1 0.1", "0 0,5 0,5 0,1 0,1", "0 nan 0.5 0.1 0.1"]
)
def test_invalid_label_error_names_the_file_and_line(dataset_directory, line):
    (dataset_directory / "Labels/0.txt").write_text(f"0 {PEDESTRIAN_BOX}\n{line}\n")
    with pytest.raises(InputError, match=r"Line 2 of .*0\.txt"):
        find_examples(dataset_directory)


def test_rejects_label_directory_without_matching_yolo_files(dataset_directory):
    (dataset_directory / "Labels/0.xml").write_text("<annotation/>")
    with pytest.raises(InputError, match="YOLO"):
        find_examples(dataset_directory)


# Random characters almost never form a box, so the second strategy generates well-formed lines.
LABEL_TEXTS = st.one_of(
    st.text("0123456789.e-+ \t\n#inf", max_size=40),
    st.tuples(*[st.floats(-0.05, 1.05)] * 4).map(lambda box: "0 {} {} {} {}".format(*box)),
)


@given(LABEL_TEXTS)
@example("0 0.01 0.99 0.5 0.5")
def test_any_label_text_is_rejected_or_yields_boxes_inside_the_image(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "boxes.txt"
    path.write_text(text)
    try:
        boxes = read_boxes(path)
    except InputError:
        return
    assert all(0 <= box.left <= box.right <= 1 and 0 <= box.top <= box.bottom <= 1 for box in boxes)


def make_warm_target_scene(background_luma, target_luma):
    thermal = np.full((150, 200), 40, np.uint8)
    luma = np.full((150, 200), background_luma, np.uint8)
    thermal[50:110, 120:140] = 140
    luma[50:110, 120:140] = target_luma
    return TrainingScene(thermal, to_bgr(luma), [(120, 50, 140, 110)])


@given(st.integers(0, 2**32), st.floats(0.5, 2))
def test_crop_transforms_boxes_with_the_images(seed, zoom):
    scene = augment_plain(make_warm_target_scene(0, 0), 96, np.random.default_rng(seed), zoom)
    for left, top, right, bottom in scene.targets:
        assert scene.thermal[top:bottom, left:right].mean() > 120
        scene.thermal[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = 0
    # Almost no warm pixels may remain outside the boxes.
    assert np.mean(scene.thermal > 100) < 0.02


@pytest.mark.parametrize(
    ("background_luma", "target_luma"), [(140, 50), (10, 8), (255, 255), (150, 150)]
)
def test_target_is_highlighted_on_any_background(background_luma, target_luma):
    scene = make_warm_target_scene(background_luma, target_luma)
    supervision = make_target_supervision(scene)
    assert np.array_equal(supervision.target_highlight, scene.thermal > 100)
    assert supervision.target_min_contrast.tolist() == [75, 0, 0, 0]
    assert supervision.target_weight[80, 116] > 0
    assert supervision.target_weight[80, 20] == 0


def test_each_probe_requires_a_fraction_of_the_drawn_contrast():
    scene = TrainingScene(np.full((96, 96), 60, np.uint8), np.full((96, 96, 3), 120, np.uint8))
    active_probe_count = 0

    @given(st.integers(0, 2**32))
    def check_probes(seed):
        nonlocal active_probe_count
        pair = make_perturbed_pair(scene, np.zeros((96, 96)), [], np.random.default_rng(seed))
        images = pair.perturbed_thermal, pair.perturbed_visible[..., 0]
        for probe, min_contrast in zip(pair.probes, pair.min_contrast, strict=True):
            if min_contrast:
                active_probe_count += 1
                drawn_contrast = max(abs((probe * image).sum()) for image in images)
                assert 0.3 * drawn_contrast < min_contrast < drawn_contrast

    check_probes()
    assert active_probe_count > 0


def test_fine_tuning_with_labels_lowers_the_target_loss(dataset_directory, tmp_path, monkeypatch):
    # Each run validates only once, so validation does not affect which checkpoint is the best.
    monkeypatch.setattr("duskfuse.training.loop.VALIDATION_BATCH_COUNT", 1)
    overrides = {"steps": 80, "batch": 3, "crop": 96, "learning_rate": 2e-3, "loss": {"targets": 1}}
    config = load_training_config("fine-tune", data=[dataset_directory], **overrides)
    # Label the oncoming car, which the shipped model does not highlight as a person.
    for index in range(4):
        (dataset_directory / f"Labels/{index}.txt").write_text("7 0.33 0.52 0.14 0.13")
    examples = find_examples(dataset_directory)
    labeled_checkpoint = train_model(config, tmp_path / "labeled")
    (dataset_directory / "Labels").rename(dataset_directory / "unused")
    unlabeled_checkpoint = train_model(config, tmp_path / "unlabeled")

    def compute_target_loss(checkpoint_path):
        model = Checkpoint.load(checkpoint_path).create_model()
        batches = BatchDataset([examples], config.model_copy(update={"seed": 1}), model)
        return sum(model.build_loss_terms(batches[step])["targets"]().item() for step in range(10))

    labeled_loss = compute_target_loss(labeled_checkpoint)
    assert labeled_loss < 0.95 * compute_target_loss(unlabeled_checkpoint)
