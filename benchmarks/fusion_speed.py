"""Time of `Fuser.fuse` against a baseline graph.

The baseline has the architecture of MMDRFuse, the fastest compared model.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from benchmarks.common import print_table, time_interleaved
from duskfuse import Fuser
from duskfuse.runtime.core.image_ops import Image, Size
from duskfuse.runtime.evaluation.bench import make_sample_pair
from duskfuse.runtime.evaluation.quality_checks import fuse_max

LIVE_MODEL_SIZES = (384, 288), (640, 512), (1283, 721), (1920, 1080), (3840, 2160)
PAPER_MODEL_SIZES = (256, 256), (640, 512)
BASELINE_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
baseline (float[1, 2, h, w] x) => (float[1, 1, h, w] y)
<int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
    a = Pad<mode = "reflect">(x, pads)
    b = Conv(a, w1, b1)
    c = Relu(b)
    d = Pad<mode = "reflect">(c, pads)
    e = Conv(d, w2, b2)
    y = Tanh(e)
}"""
BASELINE_WEIGHT_SHAPES = {"w1": (4, 2, 3, 3), "b1": (4,), "w2": (1, 4, 3, 3), "b2": (1,)}


def make_baseline_call(size: Size) -> Callable[[], object]:
    """Return a function that runs the baseline graph with random weights at `size`."""
    model = onnx.parser.parse_model(BASELINE_GRAPH)
    rng = np.random.default_rng(0)
    for name, shape in BASELINE_WEIGHT_SHAPES.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.random(shape, np.float32), name))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    # Threads that keep spinning after a run would slow down the functions that are timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": rng.random((1, 2, *size[::-1]), np.float32)})


def _copy_pair(thermal: Image, visible: Image) -> tuple[Image, Image]:
    return thermal.copy(), visible.copy()


def benchmark_live_model() -> None:
    """Print the times of `live`, the baseline, the per-pixel maximum and a copy of the inputs."""
    fuser = Fuser(backend="onnxruntime", threads=2)
    rows = []
    for size in LIVE_MODEL_SIZES:
        pair = make_sample_pair(size)
        times_ms = time_interleaved(
            {
                "live": partial(fuser.fuse, *pair),
                "baseline": make_baseline_call(size),
                "max": partial(fuse_max, *pair),
                "copy": partial(_copy_pair, *pair),
            }
        )
        speedup = times_ms["baseline"] / times_ms["live"]
        ratios = {
            "baseline / live (targets 5, 7 and 12 at 1080p)": speedup,
            "live / copy": times_ms["live"] / times_ms["copy"],
        }
        rows.append({"Size": "{}x{}".format(*size)} | times_ms | ratios)
    print_table("Milliseconds per frame", rows)


def benchmark_paper_models() -> None:
    """Print the times of `mfra` and `densexmer` in ONNX Runtime and in eager PyTorch."""
    rows = []
    for model_name, size in product(("mfra", "densexmer"), PAPER_MODEL_SIZES):
        pair = make_sample_pair(size)
        calls = {
            "deployed": partial(Fuser(model_name, "onnxruntime").fuse, *pair),
            "eager": partial(Fuser(model_name, "torch", "fp32").fuse, *pair),
        }
        times_ms = time_interleaved(calls, 0)
        ratios = {"eager / deployed (target 1.5)": times_ms["eager"] / times_ms["deployed"]}
        rows.append({"Model": model_name, "Size": "{}x{}".format(*size)} | times_ms | ratios)
    print_table("The papers' models, milliseconds per frame", rows)


def main() -> None:
    """Time every built-in fusion model on the CPU."""
    benchmark_live_model()
    benchmark_paper_models()


if __name__ == "__main__":
    main()
