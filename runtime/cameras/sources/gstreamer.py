"""Jetson CSI cameras and other GStreamer pipelines, read through the system's OpenCV."""

import re
import time
from collections.abc import Generator

import cv2

from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.core.errors import InputError, UnavailableError
from duskfuse.runtime.core.frames import CapturedFrame
from duskfuse.runtime.core.lazy_image import LazyImage

SYSTEM_OPENCV_HINT = (
    "csi:// and gst:// need the system's OpenCV: create the virtual environment with "
    "--system-site-packages, and run: pip uninstall opencv-python-headless opencv-python"
)
# OpenCV negotiates 16-bit frames only if no other format is offered. The appsink retains only the
# newest frame.
APPSINK_TEMPLATE = " ! videoconvert ! video/x-raw,format={} ! appsink drop=true max-buffers=1"


def has_gstreamer() -> bool:
    """Return whether the imported OpenCV was built with GStreamer."""
    return bool(re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()))


def build_csi_pipeline(sensor_id: str, camera: CameraConfig) -> str:
    """Return the pipeline of CSI sensor `sensor_id` at the size and frame rate of `camera`.

    The defaults are sensor 0, 1280x720 and 30 fps.

    Raises:
        InputError: `sensor_id` contains anything but digits.
    """
    if not re.fullmatch(r"[0-9]*", sensor_id):
        # The value is not quoted, because a mistyped URL may contain a password.
        raise InputError("The sensor ID after csi:// must be an integer, such as csi://0.")
    width, height = camera.size_wh or (1280, 720)
    return (
        f"nvarguscamerasrc sensor-id={sensor_id or 0} ! video/x-raw(memory:NVMM),format=NV12,"
        f"width={width},height={height},framerate={round(camera.fps or 30)}/1 "
        "! nvvidconv ! video/x-raw,format=BGRx"
    )


class GStreamerCamera(Source):
    """A live GStreamer `pipeline`. An appsink is appended unless `pipeline` contains one.

    Raises:
        UnavailableError: OpenCV was built without GStreamer.
    """

    is_live = True

    def __init__(self, pipeline: str) -> None:
        if not has_gstreamer():
            raise UnavailableError(f"This OpenCV was built without GStreamer. {SYSTEM_OPENCV_HINT}")
        # A pipeline may contain a password, so OpenCV's warnings, which quote the pipeline, are
        # disabled, and `name` contains only the first element.
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)
        first_element = re.split(r"[^a-z0-9]", pipeline.strip())[0]
        self.name = f"gst://{first_element}"
        sink = APPSINK_TEMPLATE.format("GRAY16_LE" if "GRAY16" in pipeline else "{BGR,GRAY8}")
        self._pipeline = pipeline if "appsink" in pipeline else pipeline + sink

    def iter_captures(self) -> Generator[CapturedFrame, None, None]:
        video_capture = cv2.VideoCapture(self._pipeline, cv2.CAP_GSTREAMER)
        try:
            if not video_capture.isOpened():
                raise OSError("the pipeline failed to start; test it with gst-launch-1.0")
            while video_capture.grab():
                arrival_time = time.monotonic()
                is_decoded, pixels = video_capture.retrieve()
                if is_decoded:
                    image = LazyImage.from_array(pixels)
                    yield CapturedFrame(image, arrival_time, arrival_time=arrival_time)
        finally:
            video_capture.release()
