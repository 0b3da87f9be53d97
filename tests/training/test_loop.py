import os
import signal
import subprocess
import sys

import pytest
import torch

from duskfuse import DuskfuseError, Fuser, InputError
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.training.checkpoint import Checkpoint
from duskfuse.training.config import load_training_config
from duskfuse.training.inference_wrapper import load_model
from duskfuse.training.loop import (
    BEST_CHECKPOINT_FILENAME,
    LAST_CHECKPOINT_FILENAME,
    Trainer,
    train_model,
)
from duskfuse.training.models.live import LiveModel
from tests.helpers import (
    compute_max_difference,
    make_cli_command,
    render_demo_pair,
    run_cli,
    write_pairs,
)

CONFIG_TOML = """\
base = "live"
data = ["my dataset"]
steps = 40
batch = 2
crop = 48
validate_every = 10
"""

# Runs the CLI, and sends itself SIGKILL after step 15, between the checkpoints of steps 10 and 20.
KILLED_CLI_SCRIPT = """
import os
import runpy
import signal
from duskfuse.training.loop import Trainer

compute_losses = Trainer._compute_losses

def compute_losses_or_kill(trainer, *args):
    if trainer.training_state.step == 15:
        os.kill(os.getpid(), signal.SIGKILL)
    return compute_losses(trainer, *args)

Trainer._compute_losses = compute_losses_or_kill
runpy.run_module("duskfuse", run_name="__main__")
"""

# This script has no `__main__` guard, so a worker that imports it prints "started" again.
UNGUARDED_LOADER_SCRIPT = """
import sys
from pathlib import Path
from duskfuse.training.checkpoint import build_model
from duskfuse.training.config import load_training_config
from duskfuse.training.data import BatchDataset, find_examples

print("started", flush=True)
examples = find_examples(Path(sys.argv[1]))
batches = BatchDataset([examples], load_training_config("live"), build_model("live", {}))
for step, batch in enumerate(batches.create_loader(range(3), worker_count=2, pin_memory=False)):
    print(batch["thermal"].equal(batches[step]["thermal"]))
"""


@pytest.fixture
def config_path(tmp_path):
    write_pairs(tmp_path / "my dataset", 6, step=9)
    path = tmp_path / "train.toml"
    path.write_text(CONFIG_TOML, "utf-8-sig", newline="\r\n")
    return path


@pytest.fixture
def short_validation(monkeypatch):
    """Validation on one batch, for tests that do not use the validation loss."""
    monkeypatch.setattr("duskfuse.training.loop.VALIDATION_BATCH_COUNT", 1)


def load_last_checkpoint(run_directory):
    return Checkpoint.load(run_directory / LAST_CHECKPOINT_FILENAME)


def test_killed_run_resumes_to_the_same_weights_and_exports(config_path, tmp_path):
    train_model(load_training_config(str(config_path)), tmp_path / "uninterrupted")
    expected = load_last_checkpoint(tmp_path / "uninterrupted")
    history = expected.training_state.history
    assert history[-1]["loss"] < history[0]["loss"]
    assert (tmp_path / "uninterrupted/losses.png").exists()
    assert (tmp_path / "uninterrupted/samples.png").exists()

    run_directory = tmp_path / "killed"
    arguments = "train", config_path, "--out", run_directory
    process = subprocess.run([sys.executable, "-c", KILLED_CLI_SCRIPT, *arguments], timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert load_last_checkpoint(run_directory).training_state.step == 10
    assert "Resuming" in run_cli(*arguments).stderr
    torch.testing.assert_close(load_last_checkpoint(run_directory).weights, expected.weights)

    bundle_directory = tmp_path / "bundle"
    run_cli("export", run_directory / BEST_CHECKPOINT_FILENAME, "--out", bundle_directory)
    pair = render_demo_pair(0, (123, 77))
    torch_output = Fuser(bundle_directory, "torch", "fp32").fuse(*pair)
    onnx_output = Fuser(bundle_directory, "onnxruntime", "fp32").fuse(*pair)
    assert compute_max_difference(onnx_output, torch_output) <= 1


@pytest.mark.usefixtures("short_validation")
def test_rejects_resuming_with_a_different_config(config_path, tmp_path):
    train_model(load_training_config(str(config_path), steps=1), tmp_path / "run")
    with pytest.raises(InputError, match="different seed"):
        train_model(load_training_config(str(config_path), steps=1, seed=7), tmp_path / "run")


@pytest.mark.usefixtures("short_validation")
def test_nan_loss_stops_training_and_keeps_the_last_valid_checkpoint(
    config_path, tmp_path, monkeypatch
):
    build_loss_terms = LiveModel.build_loss_terms

    def inject_nan_after_first_checkpoint(model, batch):
        if (tmp_path / "run" / LAST_CHECKPOINT_FILENAME).exists():
            batch = batch | {"thermal": batch["thermal"] * torch.nan}
        return build_loss_terms(model, batch)

    monkeypatch.setattr(LiveModel, "build_loss_terms", inject_nan_after_first_checkpoint)
    with pytest.raises(DuskfuseError, match="finite at step 10"):
        train_model(load_training_config(str(config_path)), tmp_path / "run")
    weights = load_last_checkpoint(tmp_path / "run").weights
    assert weights.keys() == LiveModel().state_dict().keys()
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.usefixtures("short_validation")
def test_fine_tuning_starts_from_the_shipped_weights(config_path, tmp_path):
    config = load_training_config(str(config_path), steps=1, start_from="live", learning_rate=1e-9)
    weights = Checkpoint.load(train_model(config, tmp_path / "run")).weights
    torch.testing.assert_close(weights, load_model(Bundle.open("live")).state_dict())
    with pytest.raises(InputError, match="weights do not match"):
        train_model(config.model_copy(update={"options": {"width": 8}}), tmp_path / "other")


def test_two_processes_average_their_gradients(config_path, tmp_path):
    plain_sgd = "optimiser = 'sgd'\nschedule = 'constant'\nlearning_rate = 1.0\nweight_decay = 0.0"
    config_path.write_text(CONFIG_TOML + plain_sgd)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run_directory = tmp_path / "distributed"
    arguments = make_cli_command("train", config_path, "--out", run_directory, "--steps", 1)[1:]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *loopback, *arguments], check=True, timeout=200, env=env)

    # The expected result is one SGD step along the mean gradient of both processes' batches.
    config = load_training_config(str(config_path))
    trainer = Trainer(config, tmp_path / "single", overwrite=False, device=torch.device("cpu"))
    for index in (0, 1):
        losses = trainer._compute_losses(trainer.objective, trainer.train_dataset[index], index)
        (losses["loss"] / 2).backward()
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    expected = {name: weight - weight.grad for name, weight in trainer.model.named_parameters()}
    actual = load_last_checkpoint(run_directory).weights
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("setps = 3", "setps: unknown key"),
        ("seed = -1", "seed: "),
        ("model = 'other'", "no model named"),
        ("model = “live”", "straight quotes"),
        ("options.wdth = 3", "wdth"),
        ("loss.qbaf = 1", "Unknown loss qbaf"),
    ],
)
def test_config_error_names_its_cause(config_path, tmp_path, line, expected_message):
    config_path.write_text(CONFIG_TOML + line, "utf-8")
    with pytest.raises(InputError, match=expected_message):
        train_model(load_training_config(str(config_path)), tmp_path / "run")


def test_rejects_pickled_checkpoint(tmp_path):
    torch.save(LiveModel().state_dict(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="not a readable checkpoint"):
        Checkpoint.load(tmp_path / "model.pt")


def test_loader_workers_yield_the_same_batches_without_rerunning_the_script(tmp_path):
    write_pairs(tmp_path / "pairs", 3)
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_LOADER_SCRIPT)
    stdout = subprocess.check_output([sys.executable, script_path, tmp_path / "pairs"], text=True)
    assert stdout.split() == ["started", "True", "True", "True"]
