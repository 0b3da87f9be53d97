"""Train and export both papers' configs at full width."""

import pytest

from duskfuse import Fuser
from duskfuse.export.pytorch import build_bundle_from_checkpoint
from duskfuse.training.config import load_training_config
from duskfuse.training.loop import train_model
from tests.helpers import compute_max_difference, render_demo_pair, write_pairs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "crop_size"), [("mfra/paper", 64), ("densexmer/paper", 49)])
def test_paper_config_trains_and_exports(tmp_path, monkeypatch, name, crop_size):
    monkeypatch.setattr("duskfuse.training.loop.VALIDATION_BATCH_COUNT", 1)
    write_pairs(tmp_path / "pairs", 3)
    config = load_training_config(name, data=[tmp_path / "pairs"], steps=2, batch=1, crop=crop_size)
    bundle = build_bundle_from_checkpoint(train_model(config, tmp_path / "run"), "paper")
    pair = render_demo_pair(0, (50, 37))
    expected = Fuser(bundle, "torch", "fp32").fuse(*pair)
    actual = Fuser(bundle, "onnxruntime", "fp32").fuse(*pair)
    assert compute_max_difference(actual, expected) <= 1
