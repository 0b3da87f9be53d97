"""Captures from the `vivid` driver inside QEMU, and prints JSON for `test_v4l2_gstreamer.py`."""

import fcntl
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

from duskfuse.runtime.cameras.rig import CameraConfig, Rig
from duskfuse.runtime.cameras.sources import devices
from duskfuse.runtime.cameras.sources.factory import open_source, share_split_device
from duskfuse.runtime.cameras.sources.v4l2 import V4l2Camera
from duskfuse.runtime.core.errors import InputError

VIDIOC_S_CTRL = 0xC008561C
VIVID_CID_DISCONNECT = 0x00F0F000 + 65
CAMERA_OPTIONS = {"size_wh": (320, 180), "fps": 5}


def open_captures(device_path, **options):
    config = CameraConfig(**CAMERA_OPTIONS | options)
    return V4l2Camera(device_path, config, is_thermal=False).iter_captures()


def decode_color_bars(capture):
    """Return each bar of the test pattern as a 3-bit code: blue is 1, green 2 and red 4."""
    is_channel_set = capture.lazy_image.get_pixels()[150, 20::40] > 100
    return (is_channel_set @ (1, 2, 4)).tolist()


vivid_devices = devices.list_devices()
single_planar_path, multi_planar_path = (device.path for device in vivid_devices)
results = {"card_names": [device.card for device in vivid_devices], "color_bars": []}

for pixel_format in ("y16", "grey", "yuyv"):
    with closing(open_captures(single_planar_path, pixel_format=pixel_format)) as captures:
        first, second = islice(captures, 2)
    image = second.lazy_image.get_pixels()
    results[pixel_format] = [image.shape, image.dtype.name, int(image.max()) > 255]
    assert second.time > first.time
    assert image.std() > 10

for path in (single_planar_path, multi_planar_path):
    for pixel_format in ("uyvy", "nv12"):
        with closing(open_captures(path, pixel_format=pixel_format)) as captures:
            results["color_bars"].append(decode_color_bars(next(captures)))

try:
    next(open_captures(single_planar_path, size_wh=(123, 45)))
except InputError as error:
    results["unsupported_size_error"] = str(error)

rig = Rig(rgb=CameraConfig(**CAMERA_OPTIONS))
with ExitStack() as stack, ThreadPoolExecutor() as pool:
    sources = (
        open_source(f"{single_planar_path}#left", is_thermal=True, rig=rig),
        open_source(f"{single_planar_path}#right", is_thermal=False, rig=rig),
    )
    share_split_device(*sources)
    generators = [stack.enter_context(closing(source.iter_captures())) for source in sources]
    last_captures = pool.map(lambda generator: list(islice(generator, 4))[-1], generators)
    results["half_color_bars"] = [decode_color_bars(capture) for capture in last_captures]

captures = open_captures(single_planar_path)
next(captures)
with single_planar_path.open("rb") as device_file:
    fcntl.ioctl(device_file, VIDIOC_S_CTRL, struct.pack("Ii", VIVID_CID_DISCONNECT, 1))
try:
    results["disconnect_error"] = f"no error after {len(list(islice(captures, 50)))} frames"
except OSError as error:
    results["disconnect_error"] = str(error)
results["reconnected_shape"] = next(open_captures(single_planar_path)).lazy_image.get_pixels().shape

print("RESULTS", json.dumps(results), flush=True)
os._exit(0)
