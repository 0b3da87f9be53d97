"""Creation of a `Source` from a source spec: a path, URL, device number or camera key."""

from pathlib import Path

from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.cameras.sources import devices, network
from duskfuse.runtime.cameras.sources.base import Source
from duskfuse.runtime.cameras.sources.demo import DemoSource
from duskfuse.runtime.cameras.sources.gstreamer import GStreamerCamera, build_csi_pipeline
from duskfuse.runtime.cameras.sources.image_directory import ImageDirectorySource
from duskfuse.runtime.cameras.sources.sequences import (
    FLIR_SUFFIXES,
    FlirSequenceSource,
    TiffStackSource,
)
from duskfuse.runtime.cameras.sources.split_frame import (
    HALF_AXIS_AND_INDEX,
    HalfFrameSource,
    SharedDeviceSource,
)
from duskfuse.runtime.cameras.sources.v4l2 import V4l2Camera
from duskfuse.runtime.cameras.sources.video import VideoSource
from duskfuse.runtime.core import tiff, urls
from duskfuse.runtime.core.errors import InputError, require_extra
from duskfuse.runtime.core.image_files import is_image_path

DEVICE_PREFIXES = "/dev/video", "/dev/v4l/"


def share_split_device(thermal: Source, visible: Source) -> None:
    """Make `thermal` and `visible` share one capture if they are halves of the same V4L2 device."""
    if isinstance(thermal, HalfFrameSource) and isinstance(visible, HalfFrameSource):
        full_source = visible.full_source
        if isinstance(full_source, V4l2Camera) and full_source.name == thermal.full_source.name:
            thermal.full_source = visible.full_source = SharedDeviceSource(full_source)


def open_source(source_spec: str | int | Path, is_thermal: bool, rig: Rig) -> Source:
    """Create the source that `source_spec` refers to. A live source does not connect yet.

    Args:
        source_spec: A path, URL or V4L2 device number. A `#` suffix selects a half of the frame, a
            video track or a bag topic. `ir` and `rgb` select the source in `rig`, or else a
            discovered V4L2 camera.
        is_thermal: Whether the source is for the thermal camera.
        rig: The camera settings. Source paths in the rig are relative to its directory.

    Raises:
        InputError: `source_spec` is ambiguous, unsupported, or refers to an unreadable file.
        UnavailableError: The source needs the `ros` extra or an OpenCV build with GStreamer.
    """
    camera = rig.thermal if is_thermal else rig.visible
    base_directory = Path()
    spec = str(source_spec)
    if source_spec in ("ir", "rgb"):
        if not camera.source and Path(spec).exists():
            raise InputError(
                f"The source {spec} is ambiguous: it may be a camera or {Path(spec).resolve()}. "
                f"Write ./{spec}, or specify the camera by its device path."
            )
        spec = camera.source or str(devices.discover_camera(is_thermal))
        base_directory = rig.directory
    full_spec, _, suffix = spec.rpartition("#")
    half_name = suffix.strip().lower()
    # A device is recognized by name, because it may not be connected yet.
    is_device = full_spec.isdigit() or full_spec.startswith(DEVICE_PREFIXES)
    is_full_spec_valid = (
        is_device or "://" in full_spec or (base_directory / Path(full_spec).expanduser()).exists()
    )
    if (
        full_spec
        and is_full_spec_valid
        and half_name in HALF_AXIS_AND_INDEX
        and not _is_bag(base_directory / full_spec)
    ):
        full_source = _open_full_source(full_spec, base_directory, is_thermal, rig)
        return HalfFrameSource(full_source, half_name)
    return _open_full_source(spec, base_directory, is_thermal, rig)


def _is_bag(path: Path) -> bool:
    return path.suffix.lower() in (".bag", ".mcap", ".db3") or (path / "metadata.yaml").exists()


def _open_file_source(path: Path, is_thermal: bool, rig: Rig) -> Source:
    if path.suffix.lower() in FLIR_SUFFIXES and path.is_file():
        return FlirSequenceSource(path)
    if path.suffix.lower() in tiff.SUFFIXES and path.is_file():
        page_count = tiff.count_pages(path)
        if page_count > 1:
            return TiffStackSource(path, page_count)
    if path.is_dir() or is_image_path(path):
        return ImageDirectorySource(path, is_thermal)
    return VideoSource(path, is_thermal=is_thermal, aligned_size=rig.get_aligned_size(is_thermal))


def _open_full_source(spec: str, base_directory: Path, is_thermal: bool, rig: Rig) -> Source:
    """Create the source for a `spec` that does not select a half of the frame."""
    camera = rig.thermal if is_thermal else rig.visible
    scheme, separator, address = spec.strip().partition("://")
    match scheme.lower() if separator else None:
        case None:
            pass
        case "demo":
            return DemoSource(is_thermal)
        case "gst":
            return GStreamerCamera(address)
        case "csi":
            return GStreamerCamera(build_csi_pipeline(address, camera))
        case network_scheme if network_scheme in network.URL_SCHEMES:
            return network.NetworkCamera(
                spec.strip(), camera, rig.directory, rig.get_aligned_size(is_thermal)
            )
        case _:
            raise InputError(
                f"Cannot open {urls.redact_url(spec)}: the URL scheme is not supported. "
                "Use rtsp://, http://, csi:// or gst://."
            )
    path = base_directory / Path(spec).expanduser()
    if spec.isdigit() and not path.exists():
        path = Path(f"/dev/video{spec}")
    # The prefix matches a camera that is not connected yet.
    if path.is_char_device() or str(path).startswith(DEVICE_PREFIXES):
        return V4l2Camera(path, camera, is_thermal)
    if path.exists():
        return _open_file_source(path, is_thermal, rig)
    # The suffix selects a track of a video or a topic of a bag.
    file_spec, _, suffix = spec.rpartition("#")
    file_path = base_directory / file_spec
    if file_spec and file_path.is_file() and suffix.isdecimal() and not _is_bag(file_path):
        return VideoSource(file_path, int(suffix), is_thermal, rig.get_aligned_size(is_thermal))
    if file_spec and file_path.exists():
        with require_extra("ros", "Reading a bag"):
            from duskfuse.runtime.cameras.sources.bag import BagTopicSource
        return BagTopicSource(file_path, suffix)
    if urls.can_contain_credentials(spec):
        raise InputError(
            f"The {'thermal' if is_thermal else 'visible'} source does not exist as a file and is "
            "not a URL. Check the path, or write rtsp://user:password@host/path."
        )
    raise InputError(f"{path} does not exist. Check the path.")
