"""Bundles with a rig built in, which provide aligned fusion to C++ and Triton."""

import logging

import numpy as np
import safetensors.numpy

from duskfuse.export.lint import lint_bundle
from duskfuse.runtime.alignment.geometry import matches_aspect_ratio
from duskfuse.runtime.alignment.warp import HomographyRegistration, ResizeRegistration
from duskfuse.runtime.cameras.preprocessing import INVERSION_LUT
from duskfuse.runtime.cameras.preprocessing.gain import LutImage
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.errors import GateError, InputError
from duskfuse.runtime.core.geometry import Roi
from duskfuse.runtime.core.image_ops import MIN_DIMENSION_PX, Array, Size, is_even_size
from duskfuse.runtime.core.lazy_image import LazyImage, Yuv420Image
from duskfuse.runtime.core.platform_info import get_cpu_count
from duskfuse.runtime.core.yuv import NV12_COLOR_SPACES, YuvBuffer
from duskfuse.runtime.fusion.graph.end_to_end import EndToEndGraph, get_frame_shape
from duskfuse.runtime.fusion.graph.executor import get_graph_spec
from duskfuse.runtime.fusion.graph.graph_inputs import IDENTITY_LUT, GraphInputBuilder
from duskfuse.runtime.fusion.params import FusionParams
from duskfuse.runtime.inference.backends.cpu import OnnxRuntimeBackend
from duskfuse.runtime.inference.bundle import (
    REFERENCES_FILENAME,
    Bundle,
    BundleManifest,
    RigFrameSpec,
)
from duskfuse.runtime.inference.model import BundleModel, to_host_array

log = logging.getLogger(__name__)


def build_rig_bundle(bundle: Bundle, rig: Rig, is_raw: bool, nv12: str | None) -> Bundle:
    """Return a static-shape bundle that orients, aligns and fuses the frames of `rig`.

    Args:
        bundle: The fusion model. The result has the same precisions.
        rig: The rig whose alignment, orientations and polarity become constants of the graphs.
        is_raw: Whether the thermal input is 16-bit counts, with the LUT input `levels`.
        nv12: The color space of an NV12 visible input, which also selects NV12 output. None
            selects BGR for both.

    Raises:
        InputError: `bundle` is not a fusion model, `rig` has masks or dead pixels or lacks an
            alignment, or `nv12` is set and a visible dimension is odd.
        GateError: A reduced-precision graph fails the accuracy check.
    """
    registration = _create_registration(rig)
    # The registration's sizes are upright, whereas the graph's inputs are not yet rotated.
    upright_thermal_size, fused_size = registration.sizes
    thermal_size = rig.thermal.get_rotated_size(upright_thermal_size)
    visible_size = rig.visible.get_rotated_size(fused_size)
    if nv12 and not is_even_size(fused_size):
        raise InputError(
            f"--nv12 requires an even width and height, but the visible size is "
            f"{fused_size[0]}x{fused_size[1]}."
        )
    crop = Roi.from_size(fused_size)
    roi_origin, roi = crop.crop_around(registration.bounds, MIN_DIMENSION_PX)
    images = _make_placeholder_images(rig, registration, is_raw, nv12)
    orientations = rig.thermal.orientation, rig.visible.orientation
    params = FusionParams(
        *images, registration, crop, roi, roi_origin, fused_size, orientations=orientations
    )
    spec = get_graph_spec(bundle.require_task("fusion"), params, as_planes=bool(nv12))

    frame_inputs = {
        "ir": np.zeros((1, *thermal_size[::-1], 1 + is_raw), np.uint8),
        spec.visible_format: np.zeros(get_frame_shape(spec.visible_format, visible_size), np.uint8),
    }
    graph = EndToEndGraph(
        bundle, spec, {**GraphInputBuilder()(spec, params), **frame_inputs}, fused_size
    )
    input_names = [*frame_inputs, "levels"] if is_raw else list(frame_inputs)
    files = {
        f"{precision}.onnx": graph.build_fixed_graph(precision, input_names)
        for precision in bundle.precisions
    }
    frame_spec = RigFrameSpec(
        ir_size_wh=thermal_size,
        rgb_size_wh=visible_size,
        fused_size_wh=fused_size,
        raw=is_raw,
        nv12=nv12,
    )
    manifest = BundleManifest(name=bundle.manifest.name, task="rig", frames=frame_spec)
    rig_bundle = Bundle(manifest, files)
    lint_bundle(rig_bundle)

    test_case = next(graph.generate_test_cases(visible_size))
    test_inputs = {name: to_host_array(test_case.inputs[name]) for name in input_names}
    references = _make_validated_references(rig_bundle, test_inputs)
    return Bundle(manifest, files | {REFERENCES_FILENAME: references})


def _create_registration(rig: Rig) -> ResizeRegistration | HomographyRegistration:
    if rig.thermal.masks or rig.visible.masks or rig.thermal.dead_pixels:
        raise InputError(
            "An exported graph does not support a rig's masks or dead_pixels. Export a copy of the "
            "rig without them, and apply them in your application."
        )
    alignment = rig.alignment
    thermal_size, visible_size = (
        camera.size_wh and camera.get_rotated_size(camera.size_wh)
        for camera in (rig.thermal, rig.visible)
    )
    if rig.parallax_px or (alignment and alignment.parallax_px):
        log.warning("The exported graph applies the rig's alignment but does not correct parallax.")
    if alignment:
        # The thermal camera's `size_wh` is not used, because it may include telemetry rows.
        sizes: tuple[Size, Size] = (
            alignment.thermal_size_wh,
            visible_size or alignment.visible_size_wh,
        )
        if matches_aspect_ratio(alignment, *sizes):
            return HomographyRegistration(alignment, *sizes)
    elif rig.registered and thermal_size and visible_size:
        return ResizeRegistration(thermal_size, visible_size)
    raise InputError(
        "The rig has no alignment for its cameras' sizes. Run `duskfuse align --save RIG`, or set "
        "registered = true and each camera's size_wh."
    )


def _make_placeholder_images(
    rig: Rig,
    registration: ResizeRegistration | HomographyRegistration,
    is_raw: bool,
    nv12: str | None,
) -> tuple[LazyImage, LazyImage]:
    """Return zero-filled upright thermal and visible images in the graph's input formats."""
    thermal_size, (width, height) = registration.sizes
    counts = LazyImage.from_array(np.zeros(thermal_size[::-1], np.uint16 if is_raw else np.uint8))
    lut = INVERSION_LUT if rig.thermal.polarity == "black-hot" else IDENTITY_LUT
    thermal = LutImage(counts, lut.repeat(256) if is_raw else lut)
    if not nv12:
        return thermal, LazyImage.from_array(np.zeros((height, width, 3), np.uint8))
    nv12_frame = np.zeros((height * 3 // 2, width), np.uint8)
    return thermal, Yuv420Image(YuvBuffer.from_nv12(nv12_frame, NV12_COLOR_SPACES[nv12]))


def _make_validated_references(bundle: Bundle, inputs: dict[str, Array]) -> bytes:
    """Serialize `inputs` and their FP32 output, after checking the other precisions against it."""
    model = BundleModel(bundle)
    expected, *reduced_precision_outputs = (
        OnnxRuntimeBackend(model, precision, get_cpu_count()).run(inputs)
        for precision in bundle.precisions
    )
    for precision, actual in zip(bundle.precisions[1:], reduced_precision_outputs, strict=True):
        if mismatch := model.compare_outputs(actual, expected):
            raise GateError(
                f"With this rig, the {precision} graph fails the accuracy check ({mismatch}). "
                "Export or calibrate the model again."
            )
    tensors = inputs | expected
    return safetensors.numpy.save({f"mosaic/{name}": tensor for name, tensor in tensors.items()})
