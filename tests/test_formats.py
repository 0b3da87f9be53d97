"""Files that a release stored must open in every later release. Never change a sample."""

import hashlib

import numpy as np
import pytest

from duskfuse import Fuser, Pipeline, Stream
from duskfuse.calibration.calibration_set import load_calibration_set
from duskfuse.export.pytorch import build_bundle_from_checkpoint
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.service.site import read_site
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.config import load_training_config
from duskfuse.training.inference_wrapper import InferenceWrapper
from duskfuse.training.loop import train_model
from tests.helpers import REPO_ROOT, compute_max_difference, render_demo_pair, write_pairs

SAMPLE_DIRECTORY = REPO_ROOT / "tests/formats/1"


@pytest.fixture(scope="module")
def pair():
    first, _ = load_calibration_set(SAMPLE_DIRECTORY / "calibration-set")
    return first


def matches_released_output(image, expected_path):
    """Return whether `image` is within 1 level of the release's output for `pair`."""
    return compute_max_difference(image, read_image(expected_path)) <= 1


def test_stored_calibration_set_opens():
    frames = [
        frame
        for pair in load_calibration_set(SAMPLE_DIRECTORY / "calibration-set")
        for frame in pair
    ]
    digests = [hashlib.sha256(frame.tobytes()).hexdigest()[:12] for frame in frames]
    assert digests == ["89d22a7932ac", "a5a1d5631942", "495e5bcf90f4", "9cd409fba1e0"]


def test_stored_recording_replays(pair):
    frames = list(Stream(rig=SAMPLE_DIRECTORY / "recording"))
    assert [frame.time for frame in frames] == [0, 0.033, 0.067]
    assert np.array_equal(frames[0].ir, pair[0]) and np.array_equal(frames[0].bgr, pair[1])


@pytest.fixture(params=[".", "live-2"], ids=["revision 1", "revision 2"])
def model_directory(request):
    """The stored bundle and checkpoint of one released revision of `live`."""
    return SAMPLE_DIRECTORY / request.param


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_stored_bundle_gives_released_output(model_directory, pair, precision):
    fused = Fuser(model_directory / "bundle", "onnxruntime", precision).fuse(*pair)
    assert matches_released_output(fused, model_directory / f"expected/bundle-{precision}.png")


def test_stored_checkpoint_gives_released_output(model_directory, pair):
    checkpoint = Checkpoint.load(model_directory / "checkpoint.safetensors")
    assert checkpoint.training_state.step == 1 and checkpoint.optimizer_state
    fused = InferenceWrapper(checkpoint.create_model()).fuse(*pair)
    assert matches_released_output(fused, model_directory / "expected/checkpoint.png")


@pytest.mark.parametrize("start", ["bundle", "checkpoint.safetensors"])
def test_stored_weights_fine_tune_and_export(model_directory, pair, tmp_path, monkeypatch, start):
    monkeypatch.setattr("duskfuse.training.loop.VALIDATION_BATCH_COUNT", 1)
    write_pairs(tmp_path / "pairs", 3)
    original = model_directory / start
    options = {}
    if original.is_file():
        options = Checkpoint.load(original).training_state.recipe.options
        original = build_bundle_from_checkpoint(original, "old")
    # The crop is a multiple of these revisions' stride, but not of the newest one's.
    changes = {"steps": 1, "batch": 2, "crop": 80, "learning_rate": 1e-9, "options": options}
    config = load_training_config(
        "fine-tune", data=[tmp_path / "pairs"], start_from=str(model_directory / start), **changes
    )
    bundle = build_bundle_from_checkpoint(train_model(config, tmp_path / "run"), "tuned")
    expected = Fuser(original, "onnxruntime").fuse(*pair)
    assert compute_max_difference(Fuser(bundle, "onnxruntime").fuse(*pair), expected) <= 1


def test_stored_bundle_matches_pytorch_and_runs_in_a_pipeline(model_directory, pair):
    bundle_directory = model_directory / "bundle"
    fuser, pytorch = (Fuser(bundle_directory, name, "fp32") for name in ("onnxruntime", "torch"))
    pipeline = Pipeline(
        model=bundle_directory, backend="onnxruntime", registered=True, is_live=False
    )
    pipeline.enable_yuv_output()
    assert np.array_equal(pipeline.push(*pair).fused, fuser.fuse(*pair))
    for frames in (pair, render_demo_pair(0, (333, 97))):
        assert compute_max_difference(fuser.fuse(*frames), pytorch.fuse(*frames)) <= 1


def test_stored_rig_and_site_open():
    rig = Rig.open(SAMPLE_DIRECTORY / "rig.toml")
    assert rig.thermal.delay_ms == 25
    assert rig.alignment.visible_from_thermal[1] == (0, 2, 7)
    assert rig.alignment.thermal_lens.k1 == -0.1
    site = read_site(SAMPLE_DIRECTORY / "site.toml")
    assert (site.monitor, site.rigs["gate"].output.keep_gb) == ("9100", 50)


def test_stored_rig_with_optional_keys_opens():
    rig = Rig.open(SAMPLE_DIRECTORY / "rig-with-zones.toml")
    zone = rig.zones["drive"]
    alignment = rig.alignment
    assert (zone.polygon[2], zone.classes, zone.above_celsius) == ((640, 330), ["person"], 80)
    assert (rig.thermal.palette, rig.visible.buffer_ms) == ("ironbow", 800)
    assert (alignment.thermal_lens.model, alignment.visible_lens.p1) == ("fisheye", 0.001)
    assert alignment.parallax_px == (24, 0)
