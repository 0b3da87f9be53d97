"""The detector's accuracy check, and its conversion to FP16."""

import numpy as np
import onnx.parser
import pytest

from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend, open_session
from duskfuse.runtime.inference.detection.accuracy import compare_candidates
from duskfuse.runtime.inference.detection.decode import Candidates
from duskfuse.runtime.inference.detection.fp16 import convert_detector_to_fp16
from duskfuse.runtime.inference.detection.model import DetectorModel
from tests.helpers import get_test_dependency

# A subgraph reads `product`, and `square` is an output of the graph.
BRANCHING_MODEL_ONNX = """<ir_version: 8, opset_import: ["": 17]>
m (float[2,2] x, bool condition) => (float[2,2] y, float[2,2] square)
<float[2,2] weight = {1, 2, 3, 4}, float[1] bias = {5}> {
  hidden = MatMul(x, weight)
  product = MatMul(hidden, weight)
  square = MatMul(hidden, hidden)
  y = If(condition) <
    then_branch = a () => (float[2,2] sum) { sum = Add(product, bias) },
    else_branch = b () => (float[2,2] negative) { negative = Neg(product) }>
}"""


def make_candidates(max_score):
    """Return 100 random boxes with 3 class scores up to `max_score`."""
    generator = np.random.default_rng(0)
    scores = generator.uniform(0.01, 1, (100, 3)) ** 4
    return Candidates(generator.uniform(20, 400, (100, 4)), max_score * scores)


@pytest.mark.parametrize("max_score", [0.9, 0.005], ids=["confident", "below threshold"])
def test_accepts_reordered_candidates_and_rejects_wrong_ones(max_score):
    boxes, scores = expected = make_candidates(max_score)
    rounded = (values[::-1].astype(np.float16).astype(np.float32) for values in expected)
    assert compare_candidates(Candidates(*rounded), expected) is None
    for actual in (
        Candidates(boxes[::-1], scores),
        Candidates(boxes[:, [1, 0, 3, 2]], scores),
        Candidates(boxes, np.roll(scores, 1, axis=1)),
        Candidates(boxes, scores / 2),
        Candidates(boxes, scores * 0),
    ):
        assert "missing" in compare_candidates(actual, expected)


@pytest.mark.parametrize(
    ("actual_score", "expected_score", "message"),
    [
        (0, 0.6, "missing: an object"),
        (0.6, 0, "spurious: an object"),
        (np.nan, 0, "finite"),
    ],
)
def test_rejects_one_wrong_box(actual_score, expected_score, message):
    actual, expected = make_candidates(0.005), make_candidates(0.005)
    actual.scores[0], expected.scores[0] = actual_score, expected_score
    assert message in compare_candidates(actual, expected)


def test_accepts_object_that_moves_to_neighboring_query():
    actual, expected = make_candidates(0.005), make_candidates(0.005)
    actual.boxes[:2] = expected.boxes[:2] = (100, 100, 16, 46), (103, 100, 17, 46)
    actual.scores[:2, 0], expected.scores[:2, 0] = (0.98, 0.1), (0.1, 0.95)
    assert compare_candidates(actual, expected) is None


def test_fp16_conversion_keeps_types_of_outputs_and_subgraph_inputs():
    graph = onnx.parser.parse_model(BRANCHING_MODEL_ONNX).SerializeToString()
    inputs = {"x": np.float32([[0.1, 0.2], [0.3, 0.4]]), "condition": np.array(True)}
    expected_outputs = open_session(graph, 1).run(None, inputs)
    converted_graph = convert_detector_to_fp16(graph, [inputs])
    onnx.checker.check_model(converted_graph, full_check=True)
    assert b"weight/fp16" in converted_graph
    actual_outputs = open_session(converted_graph, 1).run(None, inputs)
    assert np.allclose(actual_outputs, expected_outputs, rtol=0.01)


@pytest.mark.slow
def test_pretrained_detr_passes_in_fp16_and_fails_with_shuffled_boxes(data_directory):
    model = DetectorModel(get_test_dependency("detr.onnx"))
    image = read_image(next(data_directory.glob("msrs/train/vi/00095D.*")))
    inputs = model.make_inputs([image], (640, 480))
    expected, actual = (
        OnnxRuntimeBackend(model, precision, 1).run(inputs) for precision in ("fp32", "fp16")
    )

    def compare_with_fp32(outputs):
        return model.compare_outputs(
            model.decode_outputs(outputs, inputs), model.decode_outputs(expected, inputs)
        )

    assert np.abs(actual["logits"] - expected["logits"]).max() > 1e-3
    assert compare_with_fp32({name: output[:, ::-1] for name, output in actual.items()}) is None
    assert compare_with_fp32(actual | {"pred_boxes": actual["pred_boxes"][:, ::-1]})
