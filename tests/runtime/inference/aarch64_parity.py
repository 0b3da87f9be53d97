"""Parity tests of each Numba kernel against an independent implementation, without PyTorch.

`.ci/arm` runs this file on aarch64.
"""

import platform

import av
import cv2
import numpy as np
import pytest

from duskfuse import Fuser, GainControl, Pipeline
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.image_ops import resize_image
from duskfuse.runtime.inference.accuracy_check import ErrorMetrics
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.bundle import Bundle
from tests.helpers import (
    compute_max_difference,
    make_noise_image,
    make_raw_frame,
    render_demo_pair,
    run_cli_in_process,
    write_video,
)
from tests.nvidia.frames import to_nv12


def test_platform_is_aarch64():
    assert platform.machine() == "aarch64"


@pytest.mark.parametrize("size", [(16, 16), (211, 97), (640, 512)])
def test_kernels_match_full_onnx_graph(fuser, size):
    bundle = Bundle.open("live")
    onnx_fuser = Fuser(Bundle(bundle.manifest.model_copy(update={"cut": None}), bundle.files))
    width, height = size
    noise_pair = make_noise_image(height, width), make_noise_image(height, width, 3, seed=1)
    for pair in (render_demo_pair(72, size), noise_pair):
        assert compute_max_difference(fuser.fuse(*pair), onnx_fuser.fuse(*pair)) <= 1


@pytest.mark.parametrize("tint", [False, True])
def test_cpu_pipeline_matches_end_to_end_graph(monkeypatch, tint):
    """Cover AGC, both color conversions, warping, downscaled inference, tint and feathering."""
    rgb_from_ir = np.array([[5.2, 0.05, 30], [-0.05, 5.2, -90], [0, 0, 1]])
    rig = Rig(alignment=make_alignment(rgb_from_ir, (160, 120), (960, 400)))
    images = []
    for uses_graph in (False, True):
        # `Pipeline` selects the end-to-end graph when its backend reports a GPU.
        monkeypatch.setattr(
            OnnxRuntimeBackend, "is_on_gpu", classmethod(lambda _, result=uses_graph: result)
        )
        pipeline = Pipeline(rig, backend="onnxruntime", precision="fp32", tint=tint)
        if not tint:  # This also covers both output formats.
            pipeline.enable_yuv_output()
        visible = to_nv12(render_demo_pair(0, (960, 400))[1])
        frame = pipeline.push(make_raw_frame(), visible, 0, nv12="bt709")
        assert (pipeline.runner is not pipeline.fuser) == uses_graph
        images.append(frame.fused if tint else frame.lazy_image.to_i420().to_packed())
    # The warps round differently, and the higher gain of `tint` amplifies that.
    error = ErrorMetrics.from_images(*map(np.atleast_3d, images))
    assert error.is_within(ErrorMetrics(psnr=45, max_block_error=6 if tint else 3)), str(error)


def test_gain_control_is_monotonic():
    raw_counts = make_raw_frame()
    intensities = GainControl()(raw_counts, 0).ravel()[np.argsort(raw_counts, axis=None)]
    assert (np.diff(intensities.astype(int)) >= 0).all()
    assert np.ptp(intensities) > 200


def test_stream_command_writes_fused_video(tmp_path, fuser):
    thermal_frames, visible_frames = zip(*map(render_demo_pair, range(10)), strict=True)
    thermal_path = write_video(tmp_path / "ir.mp4", thermal_frames)
    visible_path = write_video(tmp_path / "vi.mp4", visible_frames)
    output_path = tmp_path / "fused.mp4"
    arguments = "stream", "--cam0", thermal_path, "--cam1", visible_path, "--out", output_path
    run_cli_in_process(*arguments)
    with av.open(output_path) as container:
        frames = [frame.to_ndarray(format="bgr24") for frame in container.decode(video=0)]
    assert len(frames) == 10
    expected = fuser.fuse(thermal_frames[-1], visible_frames[-1])
    assert cv2.PSNR(resize_image(frames[-1], (80, 64)), resize_image(expected, (80, 64))) > 30
