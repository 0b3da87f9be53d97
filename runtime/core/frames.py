"""Frame types: two `CapturedFrame`s form a `FramePair`, which the pipeline turns into a `Frame`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from time import monotonic
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import Matrix, Points, Roi, transform_boxes, transform_points
from duskfuse.runtime.core.gpu import GpuArray
from duskfuse.runtime.core.image_ops import Array, Image, Size
from duskfuse.runtime.core.lazy_image import LazyImage, RadiometricCalibration

DEFAULT_FPS = 30.0
ZERO_CELSIUS_IN_KELVIN = 273.15
# After a longer jump in time, state derived from earlier frames no longer describes the scene.
MAX_TIME_GAP_SECONDS = 5

DetectionSource = Literal["thermal", "visible", "both", "fused"]
Rectangle = tuple[int, int, int, int]  # left, top, width and height, in pixels


class State(str, Enum):
    """The state of a camera. Each member equals its lowercase name: `State.OK == "ok"`.

    A `Frame` contains a camera's image only while that camera is `OK`. `docs/cameras.md` lists the
    detection and reconnect times.

    Attributes:
        OK: The newest frame is recent enough to use.
        CONNECTING: No frame has arrived yet.
        STALE: Frames are missing, late, or too far in time from those of the other camera.
        FROZEN: The camera repeats an old image.
        OVERLOADED: Frames arrive, but this machine cannot decode them in time.
        LOST: The camera is disconnected. A `Stream` keeps trying to reconnect.
    """

    OK = "ok"
    CONNECTING = "connecting"
    STALE = "stale"
    FROZEN = "frozen"
    OVERLOADED = "overloaded"
    LOST = "lost"

    def __str__(self) -> str:
        return self.value


class CameraFault(NamedTuple):
    """The state of a live camera that is not `State.OK`, and the reason."""

    state: State
    reason: str
    reconnect_after_seconds: float = math.inf  # Reconnect once the fault has lasted this long.


@dataclass(frozen=True, eq=False)
class CapturedFrame:
    """One camera's frame as its source produced it, before preprocessing.

    Attributes:
        lazy_image: The pixels, which are decoded on first use.
        time: Seconds from the start of the recording, or on the monotonic clock if live.
        stamp_ns: The source's own timestamp, or wall-clock time if live.
        arrival_time: When the frame was received, in seconds on the monotonic clock.
        kelvin_per_count: The scale of the raw counts, if the source reports it.
        frame_id: The name of the camera's coordinate frame in ROS.
        is_congested: Whether the network link is saturated, so that any latency is a backlog.
        fault: The reason why the frame has no usable image, or None.
    """

    lazy_image: LazyImage
    time: float
    stamp_ns: int = 0
    arrival_time: float = field(default_factory=monotonic)
    kelvin_per_count: float | None = None
    frame_id: str = ""
    is_congested: bool = False
    fault: CameraFault | None = None

    @classmethod
    def from_fault(cls, fault: CameraFault, arrival_time: float) -> "CapturedFrame":
        """Create an empty placeholder for a live frame that is unusable because of `fault`."""
        return cls(
            LazyImage.from_array(np.empty((0, 0), np.uint8)),
            arrival_time,
            arrival_time=arrival_time,
            fault=fault,
        )


@dataclass(frozen=True, eq=False)
class FramePair:
    """Time-matched frames of both cameras. The frame of a camera that is not `OK` is None."""

    time: float
    stamp_ns: int
    thermal: CapturedFrame | None
    visible: CapturedFrame | None
    thermal_state: State = State.OK
    visible_state: State = State.OK


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """One camera's frame after preprocessing. This is the type of `Frame.thermal` and `.visible`.

    Attributes:
        lazy_image: The source of `image`.
        time: Seconds from the start of the recording, or on the monotonic clock if live.
        stamp_ns: The source's own timestamp, or wall-clock time if live.
        raw_image: The source of `raw`.
        radiometric_calibration: Converts `raw` to `celsius`.
        frame_id: The name of the camera's coordinate frame in ROS.
        filled_rectangles: The masks and listed dead pixels, where `image` is not the sensor's.
    """

    lazy_image: LazyImage
    time: float
    stamp_ns: int = 0
    raw_image: LazyImage | None = None
    radiometric_calibration: RadiometricCalibration | None = None
    frame_id: str = ""
    filled_rectangles: tuple[Rectangle, ...] = ()

    @property
    def image(self) -> Image:
        """The uint8 image after rotation, flip and masks: HxW if thermal, HxWx3 BGR if visible."""
        return self.lazy_image.get_pixels()

    @property
    def size(self) -> Size:
        """The width and height of `image`."""
        return self.lazy_image.size

    @property
    def raw(self) -> Image | None:
        """The thermal sensor's value for each pixel of `image`, or None if unavailable."""
        return self.raw_image.get_pixels() if self.raw_image else None

    @property
    def celsius(self) -> Image | None:
        """The temperature of each pixel of `image`, or None without `raw` or a calibration."""
        raw = self.raw
        if raw is None or not self.radiometric_calibration:
            return None
        return self.radiometric_calibration(raw)


def make_linear_calibration(kelvin_per_count: float) -> RadiometricCalibration:
    """Return a function that converts raw counts of `kelvin_per_count` each to degrees Celsius."""
    return lambda raw_counts: (
        raw_counts * np.float32(kelvin_per_count) - np.float32(ZERO_CELSIUS_IN_KELVIN)
    )


class Registration(Protocol):
    """The geometric mapping between the thermal image and the visible image."""

    @property
    def sizes(self) -> tuple[Size, Size]:
        """The sizes of the thermal frame and the visible frame."""

    @property
    def bounds(self) -> Roi:
        """The bounding box of the region that both cameras cover."""

    @property
    def overlap(self) -> tuple[slice, slice]:
        """The rows and columns of a visible-frame rectangle that both cameras cover completely."""

    @property
    def resolution_ratio(self) -> float:
        """The width of one thermal pixel in visible pixels."""

    @property
    def get_alpha_mask(self) -> Callable[..., Image | None]:
        """A function from an ROI to each pixel's fusion weight (0-255), or None if all are 255."""

    @property
    def get_sampling_grid(self) -> Callable[[Roi], Array | None]:
        """A function from an ROI to the thermal (x, y) of every eighth pixel.

        The function returns None if the thermal image only needs resizing.
        """

    def warp_thermal(self, thermal: Image, roi: Roi | None = None) -> Image:
        """Warp `thermal` onto `roi` of the visible frame, or onto the full frame by default."""

    def to_thermal_points(self, visible_points: Points) -> Points:
        """Map `visible_points` to pixel coordinates of the thermal image."""


class Detection(NamedTuple):
    """One detected object.

    Attributes:
        name: The class name.
        confidence: The detector's score.
        box: Left, top, right and bottom, in pixels of `Frame.fused`.
        time: The `time` of the frame in which the object was detected.
        source: The image in which it was detected: "thermal", "visible", "both" or "fused".
    """

    name: str
    confidence: float
    box: tuple[float, ...]
    time: float
    source: DetectionSource = "visible"


class CameraImages(NamedTuple):
    """The frames of the cameras that are up at one time, and the mapping between them if known."""

    thermal: CameraFrame | None
    visible: CameraFrame | None
    registration: Registration | None

    @property
    def cameras(self) -> list[DetectionSource]:
        """The cameras that have a frame."""
        frames: dict[DetectionSource, object] = {"thermal": self.thermal, "visible": self.visible}
        return [camera for camera, frame in frames.items() if frame]

    @property
    def visible_size(self) -> Size | None:
        """The size of the visible frame, which `registration` retains while that camera is down."""
        if self.visible:
            return self.visible.size
        return self.registration.sizes[1] if self.registration else None

    @property
    def size(self) -> Size:
        """The size of the frame that `Frame.camera_from_output` maps to. A camera must be up."""
        size = self.visible_size or (self.thermal and self.thermal.size)
        assert size
        return size


class DetectionResult(NamedTuple):
    """The objects in one pair of frames, independent of the output's size and crop.

    Attributes:
        time: The pair's time.
        detections: The objects, with boxes in pixels of a frame of `images.size`.
        images: The pair.
        classes_by_camera: The case-folded class names for which each camera was searched.
        search_box: The region that was searched, in the same pixels as the boxes.
    """

    time: float
    detections: tuple[Detection, ...]
    images: CameraImages
    classes_by_camera: Mapping[DetectionSource, frozenset[str]]
    search_box: Sequence[float]

    def to_output(self, camera_from_output: Matrix) -> list[Detection]:
        """Return `detections` with their boxes in pixels of the output."""
        camera_boxes = [detection.box for detection in self.detections]
        boxes = transform_boxes(np.linalg.inv(camera_from_output), camera_boxes).tolist()
        return [
            detection._replace(box=tuple(box))
            for detection, box in zip(self.detections, boxes, strict=True)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Frame:
    """One output of a `Pipeline` or `Stream`: the fused image, its inputs and its metadata.

    Images are decoded, converted or downloaded from the GPU on first access. `docs/python.md` has
    examples.

    Attributes:
        index: The output frame number, from 0.
        time: Seconds from the start of the recording, or on `time.monotonic()` if live.
        stamp_ns: The source's own timestamp in nanoseconds, from the camera that this frame
            follows.
        fps: The nominal output frame rate.
        arrival_time: When the later input frame was received, on `time.monotonic()`, or None.
        lazy_image: The source of `fused`.
        thermal: The preprocessed thermal frame, with `image`, `raw`, `celsius`, `time` and
            `stamp_ns`. It is None unless `ir_state` is `State.OK`.
        visible: The preprocessed visible frame. It is None unless `rgb_state` is `State.OK`.
        ir_state: The state of the thermal camera.
        rgb_state: The state of the visible camera.
        registration: The mapping between the cameras, or None if it is unknown. It is retained
            during a camera fault, so that the output geometry does not change.
        camera_from_output: The 3x3 matrix from pixels of `fused` to pixels of the visible camera,
            or of the thermal camera if there is neither a visible frame nor a `registration`.
        detection_result: The source of `detections`.
    """

    index: int
    time: float
    stamp_ns: int
    fps: float
    arrival_time: float | None
    lazy_image: LazyImage
    thermal: CameraFrame | None
    visible: CameraFrame | None
    ir_state: State
    rgb_state: State
    registration: Registration | None
    camera_from_output: Matrix
    detection_result: DetectionResult | None = None

    @property
    def detections(self) -> list[Detection]:
        """The detected objects, each with `name`, `confidence`, `box`, `time` and `source`.

        With live or pushed frames the detector runs in the background, so the objects may come from
        an earlier frame. A box may lie outside a cropped output. Without a detector there are none.
        """
        result = self.detection_result
        return result.to_output(self.camera_from_output) if result else []

    @property
    def fused(self) -> Image:
        """The output image, as uint8 HxWx3 BGR. It has a banner whenever `aligned` is false."""
        return self.lazy_image.get_pixels()

    @property
    def size(self) -> Size:
        """The width and height of `fused`."""
        return self.lazy_image.size

    @property
    def on_gpu(self) -> GpuArray | None:
        """The output image in GPU memory if either input was pushed from the GPU, or else None.

        The format is BGR, or limited-range BT.601 NV12 if the visible input was NV12. The array has
        `__cuda_array_interface__`. Its memory is reused once it is no longer referenced.
        """
        return self.lazy_image.gpu_array

    @property
    def aligned(self) -> bool:
        """Whether both camera frames are present and registered to each other."""
        return bool(self.registration and self.thermal and self.visible)

    @cached_property
    def ir(self) -> Image | None:
        """The uint8 HxW thermal image, warped onto `bgr` if `aligned`. None without `thermal`."""
        if self.registration and self.thermal and self.visible:
            return self.registration.warp_thermal(self.thermal.image)
        return self.thermal.image if self.thermal else None

    @property
    def bgr(self) -> Image | None:
        """The uint8 HxWx3 visible image. None without `visible`."""
        return self.visible.image if self.visible else None

    @property
    def skew(self) -> float | None:
        """`thermal.time - visible.time` in seconds, or None if either frame is missing."""
        return self.thermal.time - self.visible.time if self.thermal and self.visible else None

    def to_visible(self, points: ArrayLike) -> Points:
        """Map pixel coordinates from `fused` to `visible.image`.

        Args:
            points: An Nx2 array of (x, y) in `fused`.

        Returns:
            A float64 Nx2 array of (x, y). A point that the camera does not cover lies outside its
            image.

        Raises:
            InputError: `visible` is None, or `points` has the wrong shape.
        """
        if not self.visible:
            raise InputError(
                f"The visible camera is {self.rgb_state}. Check frame.visible before calling "
                "to_visible()."
            )
        return transform_points(self.camera_from_output, _validate_points(points))

    def to_thermal(self, points: ArrayLike) -> Points:
        """Map pixel coordinates from `fused` to `thermal.image`, `.raw` and `.celsius`.

        The mapping includes the crop, output size, lens distortion, alignment and parallax.

        Args:
            points: An Nx2 array of (x, y) in `fused`.

        Returns:
            A float64 Nx2 array of (x, y). A point that the camera does not cover lies outside its
            image.

        Raises:
            InputError: `thermal` is None, both frames are present but not aligned, or `points` has
                the wrong shape.
        """
        if self.registration and self.thermal:
            visible_points = transform_points(self.camera_from_output, _validate_points(points))
            return self.registration.to_thermal_points(visible_points)
        if self.thermal and not self.visible:
            return transform_points(self.camera_from_output, _validate_points(points))
        reason = "not aligned" if self.thermal else self.ir_state
        raise InputError(
            f"The thermal camera is {reason}. Check frame.aligned before calling to_thermal()."
        )


def _validate_points(points: ArrayLike) -> Points:
    array = np.asarray(points, np.float64)
    if array.size and array.shape[-1:] != (2,):
        raise InputError(f"points has shape {array.shape}; expected an Nx2 array of (x, y).")
    return array if array.size else np.empty((0, 2))
