"""`Pipeline`, which runs the stages on each pair for the commands, `serve` and the Python API."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from duskfuse.runtime.alignment.parallax import create_parallax_runner
from duskfuse.runtime.cameras.rig import Alignment, Rig
from duskfuse.runtime.cameras.sources.source_spec import has_only_recorded_sources
from duskfuse.runtime.core.constants import (
    DEFAULT_DETECT_CONFIDENCE,
    DEFAULT_MODEL,
    MIN_FPS,
    BackendOption,
    DetectOn,
    PrecisionOption,
)
from duskfuse.runtime.core.device_image import DeviceImage
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.frames import (
    DEFAULT_FPS,
    MAX_TIME_GAP_SECONDS,
    CapturedFrame,
    Frame,
    FramePair,
    State,
)
from duskfuse.runtime.core.gpu import is_on_gpu
from duskfuse.runtime.core.image_ops import Size, is_even_size
from duskfuse.runtime.core.lazy_image import LazyImage
from duskfuse.runtime.core.yuv import BT601, NV12_COLOR_SPACES, I420Planes
from duskfuse.runtime.fusion.executor import OutputFormat
from duskfuse.runtime.fusion.fuser import Fuser
from duskfuse.runtime.inference.backends.cuda.pool import DeviceMemoryPool
from duskfuse.runtime.inference.bundle import Bundle
from duskfuse.runtime.inference.detection.cameras import DetectorOptions, PairDetector
from duskfuse.runtime.inference.model import to_host_array
from duskfuse.runtime.inference.runner import Runner
from duskfuse.runtime.pipeline.align import AlignStage
from duskfuse.runtime.pipeline.detect import DetectionStage
from duskfuse.runtime.pipeline.fuse import FusionStage
from duskfuse.runtime.pipeline.input_validation import import_pushed_image, resolve_timestamps
from duskfuse.runtime.pipeline.output_size import OutputSizeStage
from duskfuse.runtime.pipeline.overlay_stage import OverlayStage
from duskfuse.runtime.pipeline.parallax import ParallaxStage
from duskfuse.runtime.pipeline.preprocess import CameraPreprocessor, PreprocessStage
from duskfuse.runtime.pipeline.rate_limiter import RateLimiter
from duskfuse.runtime.pipeline.stage import FrameContext, Stage
from duskfuse.runtime.pipeline.timestamp import TimestampStage

PUSHED_FRAME_NAMES = "The thermal frame", "The visible frame"


class PipelineOptions(TypedDict, total=False):
    """The keyword arguments that `Stream` forwards to `Pipeline`, which documents them."""

    model: str | Path | Bundle
    backend: BackendOption
    precision: PrecisionOption
    threads: int | None
    registered: bool
    size: Size | None
    fps: float | None
    crop: bool
    tint: bool
    stamp: bool
    strength: float
    detect: str | Path | None
    detect_names: str | Path | None
    detect_format: str | None
    detect_thermal: str | Path | None
    detect_thermal_names: str | Path | None
    detect_thermal_format: str | None
    detect_on: DetectOn
    detect_confidence: float
    boxes: bool


class Pipeline:
    """Preprocesses, aligns and fuses the frames that the caller supplies for one rig.

    Only one thread at a time may process frames. A pipeline does not pair frames, apply `delay_ms`
    or detect a frozen camera; `Stream` does.

    >>> frame = Pipeline(rig="rig.toml").push(thermal, visible)

    Args:
        rig: A rig file, a recording's directory, `SITE#NAME`, `"demo"` or a `Rig`. None selects
            the default settings, with no alignment.
        model: The name of a built-in fusion model, the path of a bundle, or a `Bundle`.
        backend: The inference backend, or `"auto"` to select it for this machine.
        precision: The inference precision, or `"auto"` to select it for the backend.
        threads: The number of CPU threads for fusion. The default is the cores, at most 4. A
            `Stream` leaves half of them for decoding and encoding.
        registered: Whether the images are already aligned. Without this or an alignment in `rig`,
            thermal is shown as an inset until the pipeline has aligned the cameras. A rig whose
            sources are files is registered by default.
        size: The output's width and height. The default is the size of the first visible frame,
            after `crop`. Frames with another aspect ratio are letterboxed.
        fps: The maximum output frame rate, above which frames are dropped. None sets no limit.
        crop: Whether to crop the output to the region that both cameras see.
        tint: Whether to highlight people more strongly, and with any model.
        stamp: Whether to draw the rig's name and the capture time on the output.
        strength: The blend from the visible image at 0 to full fusion at 1.
        detect: The path of an ONNX object detector, whose results fill `Frame.detections`.
        detect_names: The detector's class names, separated by commas or as the path of a `.txt`
            file with one name per line. The default is the model's metadata, or else COCO's names.
        detect_format: The detector's family, if the model does not identify it.
        detect_thermal: The path of a detector that was trained on white-hot thermal images. It
            replaces `detect` for the thermal camera.
        detect_thermal_names: The class names of `detect_thermal`, as for `detect_names`.
        detect_thermal_format: The family of `detect_thermal`, as for `detect_format`.
        detect_on: The images to search: both `"cameras"`, only `"thermal"`, only `"visible"`, or
            the `"fused"` output.
        detect_confidence: The minimum confidence of a detection, from 0 to 1.
        boxes: Whether to draw the detections on the output.
        is_live: Internal, set by `Stream`. Whether the sources are live. By default they are live
            unless all of the sources of `rig` are recorded.
        camera_names: Internal, set by `Stream`. The thermal and visible sources' names in messages.

    Raises:
        InputError: An argument is invalid, the rig or a model cannot be loaded, or `boxes` or
            an option of the detector is set without a detector.
        UnavailableError: This machine lacks a package or device that `backend` needs.
    """

    def __init__(
        self,
        rig: str | Path | Rig | None = None,
        *,
        model: str | Path | Bundle = DEFAULT_MODEL,
        backend: BackendOption = "auto",
        precision: PrecisionOption = "auto",
        threads: int | None = None,
        registered: bool = False,
        size: Size | None = None,
        fps: float | None = None,
        crop: bool = False,
        tint: bool = False,
        stamp: bool = False,
        strength: float = 1.0,
        detect: str | Path | None = None,
        detect_names: str | Path | None = None,
        detect_format: str | None = None,
        detect_thermal: str | Path | None = None,
        detect_thermal_names: str | Path | None = None,
        detect_thermal_format: str | None = None,
        detect_on: DetectOn = "cameras",
        detect_confidence: float = DEFAULT_DETECT_CONFIDENCE,
        boxes: bool = False,
        is_live: bool | None = None,
        camera_names: tuple[str, str] = PUSHED_FRAME_NAMES,
    ) -> None:
        if fps is not None and not (isinstance(fps, Real) and fps >= MIN_FPS):
            raise InputError(f"fps is {fps!r}; expected a number of at least {MIN_FPS:f}.")
        self.rig = rig = Rig.open(rig)
        if is_live is None:
            is_live = not has_only_recorded_sources(rig)
        self.fuser = Fuser(model, backend, precision, threads, strength)
        self._fusion_stage = FusionStage(self.fuser, precision, tint, is_live)
        self._output_format = OutputFormat()
        self._is_input_on_gpu = False
        preprocess_stage = PreprocessStage(rig, camera_names)
        self._camera_preprocessors = preprocess_stage.camera_preprocessors
        self._align_stage = AlignStage(rig, registered, is_live)
        self._parallax_stage = ParallaxStage(
            partial(create_parallax_runner, rig, backend, precision)
        )
        if rig.parallax_px or (rig.alignment and rig.alignment.parallax_px):
            # Report an invalid model name now instead of on the first frame.
            self._parallax_stage.open_runner()
        self._output_size_stage = OutputSizeStage(size, rig.visible.size_wh, crop)
        self._stages: list[Stage] = [
            preprocess_stage,
            self._align_stage,
            self._parallax_stage,
            self._output_size_stage,
            self._fusion_stage,
            OverlayStage(),
        ]
        self.detection_stage: DetectionStage | None = None
        detector_options = DetectorOptions(
            detect,
            detect_names,
            detect_format,
            detect_thermal,
            detect_thermal_names,
            detect_thermal_format,
            detect_on,
            detect_confidence,
        )
        if detect or detect_thermal:
            detector = PairDetector(detector_options, backend)
            self.detection_stage = DetectionStage(detector, rig.zones, is_live, boxes)
            self._stages.append(self.detection_stage)
        elif boxes or detector_options != DetectorOptions(detect_confidence=detect_confidence):
            raise InputError(
                "boxes and the detect_ options require a detector. Pass --detect (detect)."
            )
        if stamp:
            self._stages.append(TimestampStage(rig.name, is_live))
        # A profiler sets this callback, which is called after each stage.
        self.on_stage: Callable[[Stage], None] | None = None
        self.max_fps = fps or math.inf
        self._rate_limiter = RateLimiter(self.max_fps)
        self._frame_count = 0
        self._previous_time = math.inf

    @property
    def strength(self) -> float:
        """The blend from the visible image at 0 to full fusion at 1.

        Any thread may set it. A value outside that range raises `InputError`.
        """
        return self.fuser.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self.fuser.strength = strength

    @property
    def alignment(self) -> Alignment | None:
        """The current alignment, or None if there is none. Any thread may set it."""
        return self._align_stage.alignment

    @alignment.setter
    def alignment(self, alignment: Alignment | None) -> None:
        self._align_stage.alignment = alignment

    @property
    def is_registered(self) -> bool:
        """Whether the images are treated as aligned without an `alignment`."""
        return self._align_stage.is_registered

    @property
    def runner(self) -> Runner:
        """The active runner: the end-to-end graph's on a GPU, and otherwise `fuser`."""
        return self._fusion_stage.executor.runner

    @property
    def size(self) -> Size | None:
        """The output's width and height, or None until the first visible frame sets them."""
        return self._output_size_stage.size

    def enable_yuv_output(self) -> None:
        """Keep video in YUV where possible, for an encoder. `Frame.fused` converts on demand."""
        self._output_format = OutputFormat(is_yuv=True)

    def make_prefetch_hooks(self) -> Sequence[Callable[[CapturedFrame], None]]:
        """Return a function for each camera, which does a frame's own work before pairing."""

        def prepare_frame(preprocess: CameraPreprocessor, capture: CapturedFrame) -> None:
            if frame := preprocess(capture):
                self._fusion_stage.executor.preconvert_image(frame.lazy_image, self._output_format)

        return [partial(prepare_frame, preprocess) for preprocess in self._camera_preprocessors]

    def get_status(self) -> dict[str, Any]:
        """Return the stages' JSON-serializable status values. Any thread may call this method.

        The key `preparing` is true while the fusion or the parallax backend is being prepared.
        """
        status: dict[str, Any] = {}
        for stage in self._stages:
            status.update(stage.get_status())
        runners = filter(None, (self.runner, self._parallax_stage.runner))
        return status | {"preparing": any(runner.is_preparing for runner in runners)}

    def push(
        self,
        thermal: Any,
        visible: Any,
        time: float | None = None,
        stamp_ns: int | None = None,
        *,
        nv12: Literal["bt601", "bt709"] | None = None,
    ) -> Frame | None:
        """Fuse two simultaneous frames, passed as the cameras produced them.

        The rig's rotation, flip, masks, gain control and alignment are applied. Both images are
        copied, so the caller may reuse its buffers. Each image is a NumPy array or, on a GPU
        backend, a contiguous object with `__cuda_array_interface__`. If either image is on the
        GPU, the result is available as `Frame.on_gpu`.

        Args:
            thermal: An HxW image of uint8 or raw sensor values, a uint8 BGR image in a thermal
                palette, or None if the camera is down.
            visible: A uint8 BGR or gray image, an NV12 image if `nv12` is set, or None if the
                camera is down.
            time: The capture time in seconds on any monotonic clock. The default is derived from
                `stamp_ns`, or else is the current time. A jump of more than 5 s resets gain
                control.
            stamp_ns: The source's timestamp in nanoseconds. The default is derived from `time`, or
                else is the current Unix time.
            nv12: The color space of `visible` if it is NV12, with shape (height * 3 / 2, width).

        Returns:
            The output frame, or None if the `fps` limit drops this pair.

        Raises:
            InputError: An image, a timestamp or `nv12` is invalid, or `nv12` is set and the output
                size is odd. The pipeline remains usable.
            CudaError: The GPU or its driver failed.
        """
        if nv12 not in (None, *NV12_COLOR_SPACES):
            raise InputError(f"nv12 is {nv12!r}; expected {' or '.join(NV12_COLOR_SPACES)}.")
        if nv12 and self.size and not is_even_size(self.size):
            width, height = self.size
            raise InputError(
                f"The output size is {width}x{height}, but NV12 needs an even width and height. "
                "Change `size`."
            )
        time, stamp_ns = resolve_timestamps(time, stamp_ns)

        def import_frame(image: Any, name: str, color_space: str | None) -> CapturedFrame | None:
            if image is None:
                return None
            lazy_image = import_pushed_image(image, name, color_space, self._get_memory_pool)
            return CapturedFrame(lazy_image, time, stamp_ns)

        thermal_name, visible_name = PUSHED_FRAME_NAMES
        thermal_frame = import_frame(thermal, thermal_name, None)
        visible_frame = import_frame(visible, visible_name, nv12)
        if thermal_frame or visible_frame:  # With neither, the output stays on the same device.
            self._is_input_on_gpu = is_on_gpu(thermal) or is_on_gpu(visible)
        gpu_format = OutputFormat(is_yuv=bool(nv12), is_on_gpu=True)
        thermal_state = State.OK if thermal_frame else State.LOST
        visible_state = State.OK if visible_frame else State.LOST
        pair = FramePair(time, stamp_ns, thermal_frame, visible_frame, thermal_state, visible_state)
        return self.process_pair(pair, DEFAULT_FPS, gpu_format if self._is_input_on_gpu else None)

    def process_still_images(self, thermal: LazyImage, visible: LazyImage) -> Frame:
        """Fuse `thermal` and `visible` at their own size, independently of earlier pairs.

        This clears `size` and disables alignment monitoring for the pipeline.
        """
        self._output_size_stage.size = None
        self._align_stage.is_monitoring = False
        # The gap between consecutive timestamps resets every stage.
        time = 2 * MAX_TIME_GAP_SECONDS * self._frame_count
        pair = FramePair(time, 0, CapturedFrame(thermal, time), CapturedFrame(visible, time))
        frame = self.process_pair(pair, DEFAULT_FPS)
        assert frame
        return frame

    def process_pair(
        self, pair: FramePair, source_fps: float, output_format: OutputFormat | None = None
    ) -> Frame | None:
        """Run every stage on `pair`.

        Args:
            pair: The captured frames and the cameras' states.
            source_fps: The input frame rate. `Frame.fps` is the minimum of this and `fps`.
            output_format: Replaces the pipeline's own format for this frame.

        Returns:
            The output frame, or None if the `fps` limit drops `pair` before any pixel is processed.
        """
        if not self._rate_limiter.admit_frame(pair.time):
            return None
        if abs(pair.time - self._previous_time) > MAX_TIME_GAP_SECONDS:
            for stage in self._stages:
                stage.reset()
        self._previous_time = pair.time
        context = FrameContext(pair, output_format or self._output_format)
        for stage in self._stages:
            stage(context)
            if self.on_stage:
                self.on_stage(stage)
        self._frame_count += 1
        assert context.image is not None
        image = LazyImage.from_array(context.image)
        if context.output_format.is_on_gpu and not image.gpu_array:
            image = self._upload_image(image, context.output_format.is_yuv)
        captures = filter(None, (pair.thermal, pair.visible))
        return Frame(
            index=self._frame_count - 1,
            time=pair.time,
            stamp_ns=pair.stamp_ns,
            fps=min(source_fps, self.max_fps),
            arrival_time=max((capture.arrival_time for capture in captures), default=None),
            lazy_image=image,
            thermal=context.thermal,
            visible=context.visible,
            ir_state=context.thermal_state,
            rgb_state=context.visible_state,
            registration=context.registration,
            camera_from_output=context.camera_from_output,
            detection_result=context.detection_result,
        )

    def _get_memory_pool(self) -> DeviceMemoryPool:
        return self.fuser.memory_pool

    def _upload_image(self, image: LazyImage, as_nv12: bool) -> LazyImage:
        """Copy an image that was rendered on the host to the GPU."""
        memory_pool = self._get_memory_pool()
        if not as_nv12:
            return DeviceImage(memory_pool.copy_array(np.ascontiguousarray(image.get_pixels())))
        if not image.has_planes:
            image = LazyImage.from_array(I420Planes.from_bgr(image.get_pixels()))
        nv12 = to_host_array(image.get_yuv())[0, ..., 0]
        return DeviceImage(memory_pool.copy_array(nv12), BT601)
