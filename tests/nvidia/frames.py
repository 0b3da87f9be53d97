"""A test rig, its frames, and the pipeline cases that run on both the fake and a real GPU."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import cv2
import numpy as np

from duskfuse import Pipeline
from duskfuse.runtime.alignment.geometry import make_alignment
from duskfuse.runtime.cameras.rig import CameraConfig, Rig, ThermalCameraConfig
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import I420Planes
from duskfuse.runtime.inference.accuracy_check import ErrorMetrics
from duskfuse.runtime.inference.model import to_host_array
from tests.helpers import render_demo_pair

VISIBLE_SIZE = 1280, 720
THERMAL_SIZE = 256, 192
VISIBLE_FROM_THERMAL = np.array([[3.4, 0.05, 201], [-0.05, 3.4, 41], [0, 0, 1]])
# Every warning about a fallback to the CPU or to eager mode contains this text.
FALLBACK_LOG_TEXT = "slower"
# The first two masks overlap. The fourth is partly, and the fifth entirely, outside the frame.
MASKS = [
    (300, 300, 90, 50),
    (340, 330, 91, 51),
    (0, 0, 75, 30),
    (700, 1, 20, 9000),
    (9000, 0, 5, 5),
]
# A thermal frame that needs any correction is downloaded.
THERMAL_BYTES = THERMAL_SIZE[0] * THERMAL_SIZE[1]


class PipelineCase(NamedTuple):
    """A configuration in which frames are pushed from the GPU.

    Attributes:
        rig_options: The keyword arguments of `make_rig`.
        pipeline_options: The keyword arguments of `Pipeline`.
        is_raw: Whether thermal frames are uint16 raw counts.
        color_space: The color space of NV12 visible frames, or None for BGR frames.
        max_download_bytes: The limit on the bytes downloaded per frame, after the first frames.
    """

    rig_options: dict[str, Any] = {}
    pipeline_options: dict[str, Any] = {}
    is_raw: bool = False
    color_space: str | None = None
    max_download_bytes: int = 0


PIPELINE_CASES = {
    "default": PipelineCase(),
    "raw_nv12": PipelineCase(
        is_raw=True, color_space="bt709", max_download_bytes=2 * THERMAL_BYTES
    ),
    "orientation_nv12": PipelineCase(
        rig_options={
            "ir": ThermalCameraConfig(rotate=90, polarity="black-hot"),
            "rgb": CameraConfig(rotate=270, flip="vertical"),
        },
        color_space="bt601",
        max_download_bytes=THERMAL_BYTES,
    ),
    "masks": PipelineCase(
        rig_options={
            "ir": ThermalCameraConfig(masks=[(9, 9, 50, 20)]),
            "rgb": CameraConfig(rotate=180, masks=MASKS),
        },
        is_raw=True,
        max_download_bytes=2 * THERMAL_BYTES + 2000,
    ),
    "masks_nv12": PipelineCase(
        rig_options={"rgb": CameraConfig(rotate=90, masks=MASKS[:3])},
        color_space="bt601",
        max_download_bytes=2000,
    ),
    "telemetry_dead_pixels": PipelineCase(
        rig_options={
            "ir": ThermalCameraConfig(telemetry="top", dead_pixels=[(9, 9), (0, 191), (999, 0)])
        },
        is_raw=True,
        max_download_bytes=2 * THERMAL_BYTES + 1024,
    ),
    "crop_stamp": PipelineCase(pipeline_options={"crop": True, "stamp": True}),
    "resize_stamp_nv12": PipelineCase(
        pipeline_options={"size": (480, 270), "stamp": True}, color_space="bt601"
    ),
    "letterbox": PipelineCase(pipeline_options={"size": (700, 500)}),
    "letterbox_nv12": PipelineCase(pipeline_options={"size": (500, 500)}, color_space="bt601"),
    "tint": PipelineCase(pipeline_options={"tint": True}),
}


def make_rig(parallax_px=None, shift_px=0, **cameras):
    """Return an aligned rig, with `shift_px` added to the x translation of its alignment."""
    matrix = VISIBLE_FROM_THERMAL + np.array([[0, 0, shift_px], [0, 0, 0], [0, 0, 0]])
    alignment = make_alignment(matrix, THERMAL_SIZE, VISIBLE_SIZE, parallax_px=parallax_px)
    return Rig(alignment=alignment, **cameras)


def make_fp32_pipelines(gpu_backend, rig=None, **options):
    """Return an FP32 pipeline on `gpu_backend`, and the same pipeline on ONNX Runtime."""
    return [
        Pipeline(rig, backend=backend, precision="fp32", **options)
        for backend in (gpu_backend, "onnxruntime")
    ]


def render_rig_pair(index, is_raw=False):
    """Return the rig's thermal and visible images. With `is_raw`, thermal is noisy uint16."""
    thermal, visible = map(np.copy, _render_cached_pair(index))
    if is_raw:
        baseline_counts = np.random.default_rng(index).normal(7000, 4, thermal.shape)
        thermal = (baseline_counts + 8.0 * thermal).astype(np.uint16)
    return thermal, visible


def to_sensor_layout(image, camera):
    """Return the sensor frame that the preprocessing for `camera` converts to `image`."""
    if camera.flip == "vertical":
        image = image[::-1]
    if isinstance(camera, ThermalCameraConfig) and camera.telemetry == "top":
        image = np.vstack([np.zeros_like(image[:2]), image])
    return np.ascontiguousarray(np.rot90(image, camera.rotate // 90))


def to_nv12(bgr):
    """Convert `bgr` to an NV12 array of shape (height * 3 / 2, width)."""
    return _pack_nv12(LazyImage.from_array(I420Planes.from_bgr(bgr)))


def to_fake_device_array(array, **overrides):
    """Expose `array` through `__cuda_array_interface__`, with `overrides` applied to its keys.

    No copy is needed, because the fake driver's device memory is host memory.
    """
    interface = array.__array_interface__ | {"stream": None} | overrides
    return SimpleNamespace(__cuda_array_interface__=interface, array=array)


def push_frame(pipeline, index, is_raw=False, color_space=None, to_device=np.asarray):
    """Push the rig's pair `index` to `pipeline`, and return the output frame.

    The visible image is NV12 if `color_space` is set. `to_device` converts each array.
    """
    thermal, visible = render_rig_pair(index, is_raw)
    thermal = to_sensor_layout(thermal, pipeline.rig.thermal)
    visible = to_sensor_layout(visible, pipeline.rig.visible)
    if color_space:
        visible = to_nv12(visible)
    return pipeline.push(
        to_device(thermal), to_device(visible), time=index * 0.137, nv12=color_space
    )


def get_output_pixels(frame):
    """Return the output of `frame` as packed I420 if it is YUV, and otherwise as BGR."""
    return frame.lazy_image.to_i420().to_packed() if frame.lazy_image.has_planes else frame.fused


def get_output_nv12(frame):
    """Return the output of `frame` as NV12, converting it only if it is BGR."""
    return _pack_nv12(frame.lazy_image) if frame.lazy_image.has_planes else to_nv12(frame.fused)


def get_transfer_bytes(driver):
    """Return the enqueued upload and download bytes of `driver`, excluding graph launches."""
    counter_names = "enqueued_upload_bytes", "enqueued_download_bytes"
    return [driver.get_variable(name).value for name in counter_names]


def assert_images_close(actual, expected):
    """Assert the agreement that `docs/gpu.md` states for the two executors."""
    error = ErrorMetrics.from_images(*map(np.atleast_3d, (actual, expected)))
    assert error.is_within(ErrorMetrics(psnr=45, max_block_error=3)), str(error)


@lru_cache(8)
def _render_cached_pair(index):
    thermal, visible = render_demo_pair(70 + index, VISIBLE_SIZE)
    return cv2.warpPerspective(thermal, np.linalg.inv(VISIBLE_FROM_THERMAL), THERMAL_SIZE), visible


def _pack_nv12(lazy_image):
    return to_host_array(lazy_image.get_yuv())[0, ..., 0]
