"""The TensorRT lint, FP16 conversion, and export of ONNX models and PyTorch modules."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from duskfuse import DuskfuseError, Fuser, GateError, InputError, export_module
from duskfuse.calibration.search import calibrate_bundle
from duskfuse.export.lint import find_lint_errors, lint_bundle
from duskfuse.export.onnx_import import build_bundle_from_onnx
from duskfuse.runtime.core.image_ops import to_luma, to_uint8
from duskfuse.runtime.evaluation.quality_checks import fuse_max
from duskfuse.runtime.inference.accuracy_check import DEFAULT_ERROR_LIMIT
from duskfuse.runtime.inference.backends.tensorrt_build import TensorRtApi
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import (
    compute_max_difference,
    render_demo_pair,
    run_cli_in_process,
    run_expect_error,
)

FP32_ONLY_OPS = {"Sqrt", "ReduceMean", "ReduceSum", "Round"}


def make_model(body, inputs="float[1,1,h,w] ir, float[1,1,h,w] vis", constants="", opset=17):
    """Parse a model with the output `y` from fragments in ONNX text syntax."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> '
        f"m ({inputs}) => (float[n,c,h,w] y) {constants} {{ {body} }}"
    )


def blend_luma(ir, bgr, ir_weight):
    """Return `bgr` with its luma replaced by a weighted mean of that luma and `ir`."""
    return to_uint8(bgr + ir_weight * (ir.astype(float) - to_luma(bgr))[..., None])


@pytest.fixture
def onnx_directory(data_directory):
    return data_directory / "files/made/onnx"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Det(ir)", "node y (Det): unsupported operator"),
        ('y = Resize<mode = "cubic">(ir)', "node y (Resize): mode cubic"),
        ('y = Pad<mode = "wrap">(ir, vis)', "mode wrap"),
        ('y = Einsum<equation = "...ij->...ji">(ir)', "ellipsis"),
        ('y = ScatterND<reduction = "add">(ir, ir, ir)', "reduction add"),
        ("axes = Shape(ir) y = Unsqueeze(ir, axes)", "input 1 must be a constant"),
        ("bytes = Cast<to = 2>(ir) y = Cast<to = 1>(bytes)", "node bytes (Cast): uint8"),
        ("y, indices = MaxPool<kernel_shape = [1, 1]>(ir)", "first output"),
        ("y = MaxPool<kernel_shape = [3, 3], dilations = [2, 2]>(ir)", "dilation"),
        ("y, indices = TopK<sorted = 0>(ir, k)", "must be sorted"),
        ("y, indices = TopK(ir, large_k)", "at most 3840"),
        ("volume = Unsqueeze(ir, k) y = GridSample(volume, volume)", "4-D"),
        ("y = QuantizeLinear(ir, one, three)", "zero point"),
    ],
)
def test_lint_reports_unsupported_node(body, message):
    constants = "<float one = {1}, int8 three = {3}, int64[1] k = {1}, int64[1] large_k = {3841}>"
    assert message in " ".join(find_lint_errors(make_model(body, constants=constants)))


def test_lint_error_fails_export():
    with pytest.raises(InputError, match=r"node \S+ \(Hardmax"):
        build_bundle_from_onnx(make_model("a = Add(ir, vis) y = Hardmax(a)"), "custom", (0, 1))


@pytest.mark.parametrize("name", ["live", "mfra", "densexmer"])
def test_builtin_graphs_pass_lint_and_accuracy_check(name):
    bundle = Bundle.open(name)
    lint_bundle(bundle)
    for precision in ("fp32", "fp16", "int8"):
        onnx.checker.check_model(bundle.get_graph(precision), full_check=True)
        assert Fuser(bundle, "onnxruntime", precision).precision == precision
    for precision, expected_fp16_op in ("fp16", "Conv"), ("int8", "Add"):
        graph = onnx.load_from_string(bundle.get_graph(precision)).graph
        fp16_names = {
            tensor.name
            for tensor in graph.value_info
            if tensor.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        }
        fp16_ops = {node.op_type for node in graph.node if node.output[0] in fp16_names}
        assert expected_fp16_op in fp16_ops
        assert any(node.op_type in FP32_ONLY_OPS for node in graph.node)
        assert not fp16_ops & FP32_ONLY_OPS


def test_tensorrt_rtx_builds_parallax_model(monkeypatch):
    engines = []
    build_engine = TensorRtApi.build_engine

    def record_engine(*args, **kwargs):
        engines.append(build_engine(*args, **kwargs))

    monkeypatch.setattr(TensorRtApi, "build_engine", record_engine)
    lint_bundle(Bundle.open("parallax"))
    assert len(engines) == 2
    assert min(map(len, engines)) > 50_000


def test_tensorrt_rtx_rejects_graph_that_lint_misses(monkeypatch):
    monkeypatch.setattr("duskfuse.export.lint.find_lint_errors", lambda model: [])
    body = "a = Max(ir, vis) y = MaxPool<kernel_shape=[3,3], dilations=[2,2], pads=[2,2,2,2]>(a)"
    with pytest.raises(DuskfuseError, match=r"cannot parse.*dilation"):
        build_bundle_from_onnx(make_model(body), "custom", (0, 1))


def test_values_outside_fp16_range_stay_in_fp32():
    body = "a = Conv(ir, large) b = Conv(a, small) c = Max(b, vis) y = Conv(c, one)"
    weights = (
        "<float[1,1,1,1] large = {100000}, float[1,1,1,1] small = {0.00001}, "
        "float[1,1,1,1] one = {1}>"
    )
    bundle = build_bundle_from_onnx(make_model(body, constants=weights), "custom", (0, 1))
    ir, bgr = render_demo_pair(0, (32, 16))
    feed = {"ir": ir[None, ..., None], "bgr": bgr[None]}
    fp32_output = ReferenceEvaluator(bundle.get_graph("fp32")).run(None, feed)[0]
    fp16_output = ReferenceEvaluator(bundle.get_graph("fp16")).run(None, feed)[0]
    assert compute_max_difference(fp32_output, fp16_output) <= 1


class ChannelAttentionModel(nn.Module):
    """Computes a Gram matrix, whose elements are sums over all pixels."""

    def __init__(self):
        super().__init__()
        self.input_conv = nn.Conv2d(2, 4, 1)
        self.output_conv = nn.Conv2d(4, 1, 1)

    def forward(self, ir, visible):
        features = self.input_conv(torch.cat([ir, visible], dim=1))
        query = features.flatten(2)
        attended = (query @ query.transpose(1, 2) / query.shape[2]) @ query
        return (ir + visible) / 2 + 0.3 * self.output_conv(attended.reshape(features.shape))


def test_sums_over_pixels_stay_in_fp32(tmp_path):
    torch.manual_seed(0)
    export_module(ChannelAttentionModel(), tmp_path / "bundle")
    pair = render_demo_pair(0, (1920, 1080))
    fp32_output = Fuser(tmp_path / "bundle", "onnxruntime", "fp32").fuse(*pair)
    fp16_output = Fuser(tmp_path / "bundle", "onnxruntime", "fp16").fuse(*pair)
    assert compute_max_difference(fp32_output, fp16_output) <= 1


@pytest.mark.parametrize("opset", [11, 20])
def test_imports_luma_model_with_declared_size_and_visible_input_first(tmp_path, opset):
    inputs = "float[1,1,64,64] x, float[1,1,64,64] z"
    body = "a = Add(x, z) b = Add(a, z) y = Div(b, three)"
    model_path = tmp_path / "model.ONNX"
    bundle_path = tmp_path / "bundle"
    onnx.save(make_model(body, inputs, "<float three = {3}>", opset), model_path)
    arguments = "export", model_path, "--out", bundle_path
    assert "--ir-input" in run_expect_error(*arguments)

    run_cli_in_process(*arguments, "--ir-input", "z", "--levels", -1, 1)
    ir, bgr = render_demo_pair(0, (101, 53))
    expected = blend_luma(ir, bgr, ir_weight=2 / 3)
    assert compute_max_difference(Fuser(bundle_path).fuse(ir, bgr), expected) <= 1
    with pytest.raises(InputError, match="no built-in"):
        Fuser(bundle_path, "torch")


def test_imports_channels_last_model():
    model = make_model("y = Max(thermal, rgb)", "float[1,h,w,3] rgb, float[1,h,w,1] thermal")
    ir, bgr = render_demo_pair(0)
    fused = Fuser(build_bundle_from_onnx(model, "custom", (0, 255))).fuse(ir, bgr)
    assert np.array_equal(fused, np.maximum(ir[..., None], bgr))


@pytest.mark.parametrize(
    ("ir_position", "weights"), [("first", "0.25, 0.75"), ("last", "0.75, 0.25")]
)
def test_imports_stacked_input_given_infrared_position(ir_position, weights):
    model = make_model("y = Conv(x, k)", "float[1,2,h,w] x", f"<float[1,2,1,1] k = {{{weights}}}>")
    with pytest.raises(InputError, match="--ir-input first or"):
        build_bundle_from_onnx(model, "custom", (0, 1))
    ir, bgr = render_demo_pair(0)
    fuser = Fuser(build_bundle_from_onnx(model, "custom", (0, 1), ir_position))
    assert compute_max_difference(fuser.fuse(ir, bgr), blend_luma(ir, bgr, ir_weight=1 / 4)) <= 1


def test_imports_order_invariant_stacked_input_without_position(onnx_directory):
    # The model returns the mean of its two channels.
    model = onnx.load(onnx_directory / "one-input.onnx")
    fuser = Fuser(build_bundle_from_onnx(model, "custom", (0, 1)))
    ir, bgr = render_demo_pair(0)
    assert compute_max_difference(fuser.fuse(ir, bgr), blend_luma(ir, bgr, ir_weight=1 / 2)) <= 1


def test_different_output_range_requires_out_levels(onnx_directory, tmp_path):
    arguments = "export", onnx_directory / "out-255.onnx", "--out", tmp_path / "bundle"
    assert "--levels" in run_expect_error(*arguments)
    run_cli_in_process(*arguments, "--out-levels", 0, 255)
    pair = render_demo_pair(72, (640, 480))
    assert compute_max_difference(Fuser(tmp_path / "bundle").fuse(*pair), fuse_max(*pair)) <= 1


def test_fixed_size_model_fuses_other_sizes(onnx_directory):
    model = onnx.load(onnx_directory / "fixed-size.onnx")
    fuser = Fuser(build_bundle_from_onnx(model, "custom", (0, 1)))
    pair = render_demo_pair(72, (640, 480))
    assert compute_max_difference(fuser.fuse(*pair), fuse_max(*pair)) <= 1
    larger_pair = render_demo_pair(72, (1000, 700))
    assert np.abs(fuser.fuse(*larger_pair) - fuse_max(*larger_pair).astype(int)).mean() < 0.5


def test_invalid_onnx_file_reports_one_line_error(tmp_path):
    model_path = tmp_path / "model.onnx"
    model_path.write_text("hello")
    assert "not valid ONNX" in run_expect_error("export", model_path, "--out", tmp_path / "bundle")


class StridedRgbModel(nn.Module):
    """An encoder and decoder whose input size must be a multiple of 4."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(4, 8, 4, stride=4)
        self.decoder = nn.ConvTranspose2d(8, 3, 4, stride=4)

    def forward(self, ir, rgb):
        return rgb + 0.3 * self.decoder(self.encoder(torch.cat([ir, rgb], dim=1)).relu())


def test_rgb_module_matches_pytorch_in_every_precision(tmp_path):
    def to_tensor(image):
        return torch.tensor(image.copy()).permute(2, 0, 1)[None] / 255

    torch.manual_seed(0)
    module = StridedRgbModel()
    export_module(module, tmp_path / "bundle", channels=(1, 3))
    ir, bgr = render_demo_pair(0)
    rgb_output = module(to_tensor(ir[..., None]), to_tensor(bgr[..., ::-1]))
    expected = to_uint8(255 * rgb_output[0].detach().permute(1, 2, 0).numpy())[..., ::-1]

    samples = [render_demo_pair(index) for index in range(0, 90, 9)]
    float_bundle = Bundle.open(tmp_path / "bundle")
    bundle = calibrate_bundle(float_bundle, samples, "percentile", DEFAULT_ERROR_LIMIT).bundle
    lint_bundle(bundle)
    for precision in ("fp32", "fp16", "int8"):
        fused = Fuser(bundle, precision=precision).fuse(ir, bgr)
        assert compute_max_difference(fused, expected) <= 2
    assert Fuser(bundle).fuse(*render_demo_pair(0, (33, 17))).shape == (17, 33, 3)


def test_rejects_module_with_size_dependent_control_flow(tmp_path):
    class SizeDependentModel(nn.Module):
        def forward(self, ir, visible):
            return ir + 0 * visible if ir.shape[2] < ir.shape[3] else visible

    with pytest.raises(GateError, match="other than the traced size"):
        export_module(SizeDependentModel(), tmp_path / "bundle")
