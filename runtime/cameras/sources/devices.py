"""V4L2 camera discovery. The ioctl codes and struct layouts are from Linux's `videodev2.h`."""

import fcntl
import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from natsort import natsorted

from duskfuse.runtime.cameras.formats import infiray
from duskfuse.runtime.core.errors import InputError, summarize_error
from duskfuse.runtime.core.image_ops import Size

VIDIOC_QUERYCAP = 0x80685600
VIDIOC_ENUM_FMT = 0xC0405602
VIDIOC_ENUM_FRAMESIZES = 0xC02C564A
# These are V4L2_BUF_TYPE_VIDEO_CAPTURE and V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE.
CAPTURE_BUFFER_TYPES = (1, 9)
FRMSIZE_TYPE_DISCRETE = 1

FOURCC_BY_PIXEL_FORMAT = {
    "y16": "Y16 ",
    "grey": "GREY",
    "mjpeg": "MJPG",
    "yuyv": "YUYV",
    "uyvy": "UYVY",
    "nv12": "NV12",
}
THERMAL_USB_IDS = {"09cb:4007": "FLIR Boson", "1e4e:0100": "FLIR Lepton"}


@dataclass(frozen=True)
class V4l2Device:
    """A V4L2 device node and its capture formats.

    Attributes:
        path: The device path. `list_devices` sets the most stable symlink that exists.
        card: The device name that the driver reports.
        usb_id: The USB ID as VENDOR:PRODUCT, or an empty string if there is none.
        formats: The discrete frame sizes of each supported pixel format. An empty list means that
            the format accepts a range of sizes.
    """

    path: Path
    card: str
    usb_id: str
    formats: dict[str, list[Size]]

    @property
    def is_infiray(self) -> bool:
        """Whether this is an InfiRay module, by frame size since other modules share its USB ID."""
        return infiray.STACKED_FRAME_SIZE in self.formats.get("yuyv", [])

    @property
    def is_thermal(self) -> bool:
        """Whether this is a known thermal camera, or supports Y16 but neither MJPEG nor YUYV."""
        is_raw_only = (
            "y16" in self.formats and "mjpeg" not in self.formats and "yuyv" not in self.formats
        )
        return self.usb_id in THERMAL_USB_IDS or self.is_infiray or is_raw_only

    def __str__(self) -> str:
        return f"{self.path} ({self.card})"


def _call_ioctl(descriptor: int, request: int, *fields: int) -> bytes:
    """Run `request` on a zeroed struct that begins with the uint32 `fields`, and return it."""
    struct_size = request >> 16 & 0x3FFF  # The request code encodes the size of its struct.
    argument = struct.pack(f"{len(fields)}I", *fields).ljust(struct_size, b"\0")
    return fcntl.ioctl(descriptor, request, argument)


def _iter_ioctl_entries(descriptor: int, request: int, selector: int) -> Iterator[bytes]:
    """Yield each entry of an enumeration `request`. `selector` is the struct's second field."""
    for index in itertools.count():
        try:
            yield _call_ioctl(descriptor, request, index, selector)
        except OSError:
            return


def _query_formats(descriptor: int) -> dict[str, list[Size]]:
    supported_fourccs = {
        entry[44:48]
        for buffer_type in CAPTURE_BUFFER_TYPES
        for entry in _iter_ioctl_entries(descriptor, VIDIOC_ENUM_FMT, buffer_type)
    }
    return {
        pixel_format: _query_frame_sizes(descriptor, fourcc)
        for pixel_format, fourcc in FOURCC_BY_PIXEL_FORMAT.items()
        if fourcc.encode() in supported_fourccs
    }


def _query_frame_sizes(descriptor: int, fourcc: str) -> list[Size]:
    format_code = int.from_bytes(fourcc.encode(), "little")
    sizes = []
    for entry in _iter_ioctl_entries(descriptor, VIDIOC_ENUM_FRAMESIZES, format_code):
        size_type, width, height = struct.unpack_from("3I", entry, 8)
        if size_type == FRMSIZE_TYPE_DISCRETE:
            sizes.append((width, height))
    return sizes


def query_device(path: Path) -> V4l2Device:
    """Describe the device at `path`, or raise `OSError` if it is not an accessible V4L2 node.

    `formats` is empty for a node that produces no images, such as a camera's metadata node.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    try:
        capability = _call_ioctl(descriptor, VIDIOC_QUERYCAP)
        card = capability[16:48].partition(b"\0")[0].decode(errors="replace")
        formats = _query_formats(descriptor)
    finally:
        os.close(descriptor)
    sysfs_directory = Path("/sys/class/video4linux") / path.resolve().name
    usb_directory = (sysfs_directory / "device").resolve().parent
    id_paths = usb_directory / "idVendor", usb_directory / "idProduct"
    usb_id = ":".join(id_path.read_text().strip() for id_path in id_paths if id_path.exists())
    return V4l2Device(path, card, usb_id, formats)


def list_devices(device_directory: Path = Path("/dev")) -> list[V4l2Device]:
    """Return the cameras in `device_directory` that support a known pixel format.

    Raises:
        InputError: The user lacks permission to open a device node.
    """
    devices = []
    for node_path in natsorted(device_directory.glob("video*")):
        try:
            devices.append(query_device(node_path))
        except PermissionError as error:
            raise make_permission_error(node_path, error) from None
        except OSError:
            continue
    cameras = [device for device in devices if device.formats]
    return [_resolve_stable_path(device, cameras, device_directory) for device in cameras]


def _resolve_stable_path(
    device: V4l2Device, cameras: list[V4l2Device], device_directory: Path
) -> V4l2Device:
    """Return `device` with its path replaced by a udev symlink, if there is one."""
    # Identical cameras without serial numbers overwrite each other's link in by-id.
    same_model_count = sum(
        (camera.card, camera.usb_id) == (device.card, device.usb_id) for camera in cameras
    )
    link_directories = ("by-path",) if same_model_count > 1 else ("by-id", "by-path")
    for link_directory in link_directories:
        for link in sorted((device_directory / "v4l" / link_directory).glob("*")):
            if link.resolve() == device.path.resolve():
                return V4l2Device(link, device.card, device.usb_id, device.formats)
    return device


def make_permission_error(path: Path, error: OSError) -> InputError:
    """Return the exception to raise for the permission `error` on the device at `path`."""
    return InputError(
        f"Cannot open {path}: {summarize_error(error)}. Add this user to the `video` group."
    )


def discover_camera(is_thermal: bool) -> Path:
    """Return the path of the only thermal camera if `is_thermal`, or of the only visible camera.

    Raises:
        InputError: No camera or more than one camera matches, or a device is not accessible.
    """
    devices = list_devices()
    rig_key = "ir" if is_thermal else "rgb"
    candidates = [device for device in devices if device.is_thermal == is_thermal]
    if len(candidates) > 1:
        raise InputError(
            f"Multiple cameras match `{rig_key}`: {', '.join(map(str, candidates))}. "
            "Specify one by its path, or in a rig file from `duskfuse cameras`."
        )
    if not candidates:
        modality = "thermal" if is_thermal else "visible"
        expected = "a Boson, Lepton, InfiRay or Y16" if is_thermal else "a color or grayscale"
        raise InputError(
            f"Found no {modality} camera for `{rig_key}`: expected {expected} device in "
            f"/dev/video*, but found {', '.join(map(str, devices)) or 'none'}. Specify a source, "
            "or add --rig demo to run the demo."
        )
    return candidates[0].path


def make_rig_template(devices: list[V4l2Device]) -> str:
    """Return the text of a rig file that lists `devices` and their formats in comments.

    The first thermal device and the first visible device are selected as the sources.
    """
    lines = ["format = 1"] if devices else ["# No V4L2 camera is connected.", "format = 1"]
    for rig_key, is_thermal in (("ir", True), ("rgb", False)):
        lines += ["", f"[{rig_key}]"]
        candidates = [device for device in devices if device.is_thermal == is_thermal]
        for device in candidates:
            lines.append(f"# {device.card!r} {device.usb_id}".rstrip())
            for pixel_format, sizes in device.formats.items():
                size_list = " ".join(f"{width}x{height}" for width, height in sizes)
                lines.append(f"#   {pixel_format}: {size_list or 'any size'}")
            comment_prefix = "" if device is candidates[0] else "# "
            lines.append(f"{comment_prefix}source = '{device.path}'")
        if not candidates:
            lines.append("# source = 'rtsp://camera/stream'")
    return "\n".join(lines)
