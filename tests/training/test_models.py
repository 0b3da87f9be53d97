import copy
from functools import partial
from itertools import pairwise

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.common import load_test_pairs
from duskfuse import Fuser, InputError
from duskfuse.runtime.core import platform_info
from duskfuse.runtime.core.image_ops import to_bgr, to_luma, to_uint8
from duskfuse.runtime.evaluation import quality_checks
from duskfuse.runtime.evaluation.labels import NormalizedBox
from duskfuse.training.checkpoint import Checkpoint, build_model
from duskfuse.training.config import BUILTIN_CONFIG_DIRECTORY, load_training_config
from duskfuse.training.data import BatchDataset, TrainingExample
from duskfuse.training.loop import LAST_CHECKPOINT_FILENAME, train_model
from duskfuse.training.models.base import fold_modules
from duskfuse.training.models.densexmer import _compute_glcm
from duskfuse.training.models.mfra import Attention
from duskfuse.training.models.repvgg import RepVggBlock, make_stage
from duskfuse.training.objective import TrainingObjective
from tests.helpers import compute_max_difference, render_demo_pair, write_pairs

BUILTIN_CONFIG_NAMES = sorted(
    str(path.relative_to(BUILTIN_CONFIG_DIRECTORY).with_suffix(""))
    for path in BUILTIN_CONFIG_DIRECTORY.rglob("*.toml")
)
assert BUILTIN_CONFIG_NAMES, "An empty parameter list would skip the gradient test."

# The pedestrian at the roadside of the demo scene.
PEDESTRIAN_BOX = NormalizedBox(0, 0.86, 0.42, 0.95, 0.6)
# The examples are shared, so that the dataset's cache renders each pair only once.
DEMO_EXAMPLES = [
    TrainingExample(partial(render_demo_pair, index), (PEDESTRIAN_BOX,)) for index in (0, 9)
]


@pytest.fixture(scope="module")
def densexmer():
    return Fuser("densexmer", "onnxruntime")


def make_demo_batch(config, model, crop_size):
    overrides = {"crop": crop_size, "batch": 6 if model.needs_supervision else 2}
    return BatchDataset([DEMO_EXAMPLES], config.model_copy(update=overrides), model)[0]


def find_layers_with_canceled_bias(model):
    """Yield the layers whose bias cannot affect the output of `model` in training mode."""
    for module in model.modules():
        if isinstance(module, Attention):
            # The key bias adds the same value to all logits of a query, which softmax cancels.
            yield module.key
        elif isinstance(module, nn.Sequential):
            for layer, next_layer in pairwise(module):
                # Batch norm subtracts each channel's mean, which includes the bias.
                if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                    yield layer


def compute_hue_error_degrees(actual_bgr, expected_bgr):
    """Return the mean absolute hue difference between two Nx3 arrays of colors."""
    actual_hue, expected_hue = (
        cv2.cvtColor(colors[None] / np.float32(255), cv2.COLOR_BGR2HSV)[0, :, 0]
        for colors in (actual_bgr, expected_bgr)
    )
    return np.abs((actual_hue - expected_hue + 180) % 360 - 180).mean()


@pytest.mark.parametrize("config_name", BUILTIN_CONFIG_NAMES)
def test_every_parameter_gets_a_gradient(config_name):
    config = load_training_config(config_name, teacher="live" if config_name == "distil" else None)
    torch.manual_seed(0)
    model = build_model(config.model, config.options)
    batch = make_demo_batch(config, model, 4 * model.stride)
    TrainingObjective(model, config)(batch)["loss"].backward()

    canceled_biases = set()
    for layer in find_layers_with_canceled_bias(model):
        # The exemption is valid only if the gradient is no more than rounding error.
        assert layer.bias.grad.abs().max() < 1e-2 * layer.weight.grad.abs().max(), layer
        canceled_biases.add(layer.bias)
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter in canceled_biases or parameter.grad.any(), name


@pytest.mark.parametrize("name", ["live", "mfra", "densexmer"])
def test_losses_in_mixed_precision_match_fp32(name):
    config = load_training_config(name)
    torch.manual_seed(0)
    model = build_model(name, config.options).eval()
    batch = make_demo_batch(config, model, 112 if name == "densexmer" else 128)

    def compute_losses(use_fp16):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=use_fp16):
            return {key: term().item() for key, term in model.build_loss_terms(batch).items()}

    expected = compute_losses(use_fp16=False)
    assert compute_losses(use_fp16=True) == pytest.approx(expected, rel=0.05, abs=0.01)


def test_folded_repvgg_matches_the_original():
    torch.manual_seed(0)
    stage = make_stage(3, 8, depth=3).eval()
    for norm in (module for module in stage.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
            tensor.uniform_(0.3, 2)
    folded = fold_modules(copy.deepcopy(stage))
    images = torch.randn(2, 3, 17, 20)
    assert not any(isinstance(module, RepVggBlock | nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), stage(images), rtol=1e-4, atol=1e-4)


def test_densexmer_parameter_count_matches_the_paper():
    model = build_model("densexmer", load_training_config("densexmer/paper").options)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count == pytest.approx(6.52e6, rel=0.1)


def test_glcm_counts_adjacent_pixels_and_is_differentiable():
    stripes = torch.tensor([0.0, 255.0]).repeat(1, 1, 4, 4)[..., :7]
    glcm = _compute_glcm(stripes)
    assert glcm[0, 0, 15] == glcm[0, 15, 0] == 0.5
    image = torch.full((1, 1, 4, 4), 100.0, requires_grad=True)
    _compute_glcm(image)[0, 6, 6].backward()
    assert image.grad.abs().min() > 0


def test_densexmer_preserves_an_image_fused_with_itself_including_black(densexmer):
    gray = to_luma(render_demo_pair(0)[1])
    gray[:, :50] = 0
    fused = densexmer.fuse(gray, to_bgr(gray))
    assert compute_max_difference(fused, to_bgr(gray)) <= 2
    assert fused[:, :45].max() == 0


def test_densexmer_preserves_mri_detail_and_pet_hue_in_hot_spots(densexmer, data_directory):
    pairs = load_test_pairs("harvard/mri-pet", "mri", "pet")[10:70:12]
    assert pairs
    for mri, pet in pairs:
        fused = densexmer.fuse(mri, pet)
        hot_spot_mask = to_luma(pet) > 128
        assert quality_checks.measure_mri_detail_retention(fused, mri, pet) >= 0.5
        assert compute_hue_error_degrees(fused[hot_spot_mask], pet[hot_spot_mask]) < 10


def test_densexmer_preserves_mri_detail_and_brightness_in_a_gray_hot_spot(densexmer):
    y, x = np.mgrid[:96, :96]
    mri = to_uint8(90 + 30 * np.sin(x / 1.3))
    pet = to_bgr(to_uint8(220 * np.exp(-((x - 48) ** 2 + (y - 48) ** 2) / 800)))
    fused = densexmer.fuse(mri, pet)
    assert quality_checks.measure_mri_detail_retention(fused, mri, pet) >= 0.5
    assert fused[40:56, 40:56].mean() > 190


def test_mfra_adds_no_color_to_gray_scenes_and_preserves_hue(data_directory):
    fuser = Fuser("mfra", "onnxruntime")
    pairs = load_test_pairs("roadscene")[::17]
    assert pairs
    for thermal, visible in pairs:
        assert np.ptp(fuser.fuse(thermal, to_bgr(to_luma(visible))), axis=2).mean() <= 2
        color_mask = np.ptp(visible, axis=2) > 15
        fused = fuser.fuse(thermal, visible)
        assert compute_hue_error_degrees(fused[color_mask], visible[color_mask]) < 3


@pytest.mark.parametrize("name", ["mfra", "densexmer"])
def test_onnx_output_matches_pytorch_at_any_size_and_has_no_seams(name):
    onnx_fuser = Fuser(name, "onnxruntime", "fp32")
    torch_fuser = Fuser(name, "torch", "fp32")
    for size_wh in (16, 16), (131, 67):
        pair = render_demo_pair(0, size_wh)
        assert compute_max_difference(onnx_fuser.fuse(*pair), torch_fuser.fuse(*pair)) <= 1
    ramp = np.tile(np.linspace(40, 200, 320).astype(np.uint8), (200, 1))
    fused = to_luma(onnx_fuser.fuse(ramp, to_bgr(ramp // 2)))[20:-20, 20:-20].astype(int)
    assert max(np.abs(np.diff(fused, axis=axis)).max() for axis in (0, 1)) <= 3


def test_rejects_frame_that_exceeds_available_memory(densexmer, monkeypatch):
    monkeypatch.setattr(platform_info, "get_available_memory", lambda: 10**9)
    frame = np.zeros((3000, 4000), np.uint8)
    with pytest.raises(InputError, match="GB for 4000x3000"):
        densexmer.fuse(frame, frame)


def test_distillation_lowers_the_teacher_loss(tmp_path):
    write_pairs(tmp_path / "pairs", 4)
    overrides = {"steps": 60, "batch": 2, "crop": 48, "validate_every": 20, "teacher": "mfra"}
    config = load_training_config("distil", data=[tmp_path / "pairs"], **overrides)
    train_model(config, tmp_path / "run")
    history = Checkpoint.load(tmp_path / "run" / LAST_CHECKPOINT_FILENAME).training_state.history
    assert history[-1]["teacher"] < history[0]["teacher"]
