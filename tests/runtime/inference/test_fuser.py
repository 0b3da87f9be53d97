"""`Fuser` on the CPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duskfuse import Fuser, InputError, Pipeline
from duskfuse.runtime.core.image_ops import resize_image, to_bgr, to_luma
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import compute_max_difference, make_noise_image, render_demo_pair


@pytest.fixture(scope="module")
def torch_fuser():
    return Fuser(backend="torch", precision="fp32")


@given(st.integers(16, 200), st.integers(16, 200))
def test_kernels_match_pytorch_at_any_size(fuser, torch_fuser, height, width):
    noise_pair = make_noise_image(height, width), make_noise_image(height, width, 3, seed=1)
    for pair in (noise_pair, render_demo_pair(5, (width, height))):
        assert compute_max_difference(fuser.fuse(*pair), torch_fuser.fuse(*pair)) <= 1


@pytest.mark.parametrize("size", [(1283, 721), (8192, 16), (16, 8192)])
def test_output_is_independent_of_thread_count(torch_fuser, size):
    pair = render_demo_pair(0, size)
    fused = Fuser(backend="onnxruntime", threads=5).fuse(*pair)
    assert np.array_equal(fused, Fuser(backend="onnxruntime", threads=1).fuse(*pair))
    assert compute_max_difference(fused, torch_fuser.fuse(*pair)) <= 1


def test_kernels_match_pytorch_at_maximum_size(fuser, torch_fuser):
    def make_tiled_pair(tile_count):
        thermal, visible = render_demo_pair(0, (512, 512))
        repeats = tile_count, tile_count
        return np.tile(thermal, repeats), np.tile(visible, (*repeats, 1))

    # The model's receptive field is local, so the last tile does not depend on `tile_count`.
    last_tile = np.s_[-512:, -512:]
    actual = fuser.fuse(*make_tiled_pair(16))[last_tile]
    expected = torch_fuser.fuse(*make_tiled_pair(2))[last_tile]
    assert compute_max_difference(actual, expected) <= 1


def test_unknown_kernel_version_runs_full_onnx_graph(fuser):
    bundle = Bundle.open("live")
    boundary = bundle.manifest.cut.model_copy(update={"kernels": 0, "start": "nonexistent"})
    manifest = bundle.manifest.model_copy(update={"cut": boundary})
    onnx_fuser = Fuser(Bundle(manifest, bundle.files), "onnxruntime")
    pair = render_demo_pair(0, (211, 97))
    assert compute_max_difference(onnx_fuser.fuse(*pair), fuser.fuse(*pair)) <= 1


def test_normalizes_input_layout_channels_and_size(fuser):
    ir, bgr = render_demo_pair(0)
    expected = fuser.fuse(ir, bgr)
    read_only_bgr = np.frombuffer(bgr.tobytes(), np.uint8).reshape(bgr.shape)
    for pair in [
        (ir[..., None], np.asfortranarray(bgr)),
        (to_bgr(ir), bgr[..., ::-1].copy()[..., ::-1]),
        (ir.repeat(2, axis=1)[:, ::2], read_only_bgr),
    ]:
        assert np.array_equal(fuser.fuse(*pair), expected)
    assert np.array_equal(fuser.fuse(ir, to_luma(bgr)), fuser.fuse(ir, to_bgr(to_luma(bgr))))
    small_ir = resize_image(ir, (80, 60))
    upscaled_ir = resize_image(small_ir, (160, 128))
    assert np.array_equal(fuser.fuse(small_ir, bgr), fuser.fuse(upscaled_ir, bgr))


def test_returns_new_array_and_does_not_modify_inputs(fuser):
    ir, bgr = render_demo_pair(0)
    original_ir, original_bgr = ir.copy(), bgr.copy()
    first_output = fuser.fuse(ir, bgr)
    original_output = first_output.copy()
    second_output = fuser.fuse(*render_demo_pair(30))
    assert not np.array_equal(second_output, original_output)
    assert np.array_equal(first_output, original_output)
    assert np.array_equal(ir, original_ir)
    assert np.array_equal(bgr, original_bgr)


def test_separate_instances_run_concurrently(fuser):
    def fuse_repeatedly(index):
        thread_fuser = Fuser(backend="onnxruntime")
        pair = render_demo_pair(index, (640, 512))
        return [thread_fuser.fuse(*pair) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for index, outputs in enumerate(pool.map(fuse_repeatedly, range(4))):
            expected = fuser.fuse(*render_demo_pair(index, (640, 512)))
            assert all(np.array_equal(output, expected) for output in outputs)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (np.zeros((32, 32), np.float32), "float32"),
        (np.zeros((32, 32), np.uint16), "uint16"),
        (None, "NoneType"),
        (make_noise_image(32), "shape"),
        (make_noise_image(3, 32, 32), "shape"),
        (make_noise_image(32, 32, 4), "shape"),
        (make_noise_image(15, 32), "32x15"),
        (make_noise_image(16, 8193), "8193x16"),
    ],
)
def test_invalid_frame_error_names_frame_and_cause(fuser, frame, cause):
    with pytest.raises(InputError, match=f"infrared.*{cause}"):
        fuser.fuse(frame, make_noise_image(32, 32, 3))
    with pytest.raises(InputError, match=f"visible.*{cause}"):
        fuser.fuse(make_noise_image(32, 32), frame)


@pytest.mark.parametrize("option", ["model", "backend", "precision"])
def test_invalid_option_error_names_value(option):
    with pytest.raises(InputError, match="nonsense"):
        Fuser(**{option: "nonsense"})


def test_default_backend_needs_no_optional_package():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "av", "onnxsim", "tensorrt", "cuda"]))
import numpy, duskfuse
print(duskfuse.Fuser().fuse(*[numpy.zeros((20, 30), "uint8")] * 2).shape)
duskfuse.Fuser(backend="torch")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "(20, 30, 3)\n"
    assert 'pip install ".[train]"' in result.stderr


@pytest.mark.parametrize("thermal_size", [(320, 180), (1280, 720)])
@pytest.mark.parametrize("strength", [1, 0.5])
def test_fuser_equals_pipeline(thermal_size, strength):
    thermal, visible = render_demo_pair(70, (1280, 720))
    pair = resize_image(thermal, thermal_size), visible
    expected = Pipeline(registered=True, strength=strength).push(*pair).fused
    assert np.array_equal(Fuser(strength=strength).fuse(*pair), expected)
