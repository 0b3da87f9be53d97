"""CPU, memory and GPU queries, and tuning of the process."""

import ctypes
import gc
import os
from pathlib import Path

import cv2
import platformdirs
import psutil

DEVICE_DIRECTORY = Path("/dev")
GPU_NODE_PATTERNS = "nvidiactl", "nvidia[0-9]", "nvidia-uvm", "nvmap", "dri/renderD*"

# `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_available_memory() -> int:
    """Return the available memory in bytes, within the cgroup limit if there is one."""
    available_bytes = psutil.virtual_memory().available
    limit_path = Path("/sys/fs/cgroup/memory.max")
    limit = limit_path.read_text().strip() if limit_path.exists() else "max"
    if limit == "max":
        return available_bytes
    return min(available_bytes, int(limit) - psutil.Process().memory_info().rss)


def get_cache_directory() -> Path:
    """Return `$DUSKFUSE_CACHE`, or by default the user's cache directory for duskfuse."""
    return Path(os.getenv("DUSKFUSE_CACHE") or platformdirs.user_cache_dir("duskfuse"))


def is_jetson() -> bool:
    """Return whether this machine is an NVIDIA Jetson."""
    return Path("/etc/nv_tegra_release").exists()


def _load_cuda_driver() -> ctypes.CDLL | None:
    """Load the driver library with ctypes, so that GPU queries need no CUDA package."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def get_driver_cuda_version() -> int:
    """Return the newest major CUDA version that the driver supports, or 0 without a driver."""
    version = ctypes.c_int()
    if driver := _load_cuda_driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def get_gpu_hint() -> str:
    """Return the likely fix for a GPU that CUDA does not detect, for use in an error message."""
    if not _load_cuda_driver():
        return "Install NVIDIA's driver, or start the container with --gpus all."
    nodes = [node for pattern in GPU_NODE_PATTERNS for node in DEVICE_DIRECTORY.glob(pattern)]
    if unreadable_nodes := [node for node in nodes if not os.access(node, os.R_OK)]:
        groups = ",".join(sorted({_get_group_name(node) for node in unreadable_nodes}))
        return f"This user cannot read {unreadable_nodes[0]}. Add it to the groups {groups}."
    uvm_node = DEVICE_DIRECTORY / "nvidia-uvm"
    if not is_jetson() and not uvm_node.exists():
        return f"The device file {uvm_node} is missing. As root, run: nvidia-modprobe -u -c=0"
    return "Check nvidia-smi and CUDA_VISIBLE_DEVICES. A driver update needs a reboot."


def _get_group_name(path: Path) -> str:
    try:
        return path.group()
    except KeyError:  # In a container, the group ID may have no name.
        return str(path.stat().st_gid)


def get_gpu_name() -> str | None:
    """Return the name of CUDA device 0, or None if there is no driver or device."""
    driver = _load_cuda_driver()
    if not driver:
        return None
    name = ctypes.create_string_buffer(256)
    error_code = driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0)
    return None if error_code else name.value.decode()


def has_gpu_without_driver() -> bool:
    """Return whether an NVIDIA GPU is installed that CUDA does not detect."""
    # 0x10de is NVIDIA's PCI vendor ID, and class 0x03 is a display controller.
    has_gpu = is_jetson() or any(
        (device / "vendor").read_text().startswith("0x10de")
        and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
    return has_gpu and not get_gpu_name()


def configure_allocator() -> None:
    """Make glibc retain freed memory. This affects the whole process, so it is meant for the CLI.

    By default, glibc unmaps each large array when it is freed, and the next one page-faults again.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        sizes_mib = {_M_TRIM_THRESHOLD: 256, _M_TOP_PAD: 64, _M_MMAP_THRESHOLD: 32}
        for parameter, size_mib in sizes_mib.items():
            mallopt(parameter, size_mib << 20)


def configure_streaming_process() -> None:
    """Tune the whole process for streams, which have a thread for each camera, rig and output."""
    configure_allocator()
    cv2.setNumThreads(1)  # OpenCV's pool spins after each call, on cores that those threads need.


def trim_heap() -> None:
    """Collect garbage and return free heap pages to the OS.

    Long-running processes need this: each reconnect leaves codecs in reference cycles and fragments
    the heap.
    """
    gc.collect()
    if not gc.get_freeze_count():
        gc.freeze()  # Objects loaded so far are long-lived. Skipping them shortens later passes.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
