"""Sources on a real V4L2 driver, and on real GStreamer through a system OpenCV as on Jetson."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from duskfuse.runtime.cameras.rig import CameraConfig
from duskfuse.runtime.cameras.sources.gstreamer import build_csi_pipeline
from tests.helpers import find_executable, get_test_dependency, run_expect_error


@pytest.mark.slow
def test_captures_from_vivid_v4l2_driver_in_qemu():
    script = Path(__file__).with_name("vivid_guest.py")
    command = [
        *(find_executable("qemu-system-x86_64"), "-nographic", "-no-reboot", "-nic", "none"),
        *("-cpu", "max", "-m", "1024", "-kernel", get_test_dependency("kernel/vmlinuz")),
        *("-initrd", get_test_dependency("kernel/initramfs")),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-append", f'console=ttyS0 quiet panic=-1 python="{sys.executable}" script="{script}"'),
    ]
    output = subprocess.check_output(
        command, stdin=subprocess.DEVNULL, timeout=400, errors="replace"
    )
    match = re.search("RESULTS (.*)", output)
    assert match, output
    results = json.loads(match[1])
    assert results["card_names"] == ["vivid"] * 2  # The second device is multi-planar.
    # The color bars begin with white (7), yellow (6) and cyan (3).
    assert results["color_bars"] == [[7, 6, 3, 2, 5, 4, 1, 0]] * 4
    assert results["half_color_bars"] == [[7, 6, 3, 2], [5, 4, 1, 0]]
    # Each of these is the shape, the dtype and whether a value exceeds 255.
    assert results["y16"] == [[180, 320], "uint16", True]
    assert results["grey"] == [[180, 320], "uint8", False]
    assert results["yuyv"] == [[180, 320, 3], "uint8", False]
    assert "123x45" in results["unsupported_size_error"]
    assert "no frames" in results["disconnect_error"]
    assert results["reconnected_shape"] == [180, 320, 3]


@pytest.mark.slow
def test_jetson_like_install_reads_gstreamer_sources():
    script = """
import cv2, numpy
from duskfuse import Stream
assert cv2.__file__.startswith("/usr/lib") and numpy.__version__ < "2"
source = "gst://videotestsrc is-live=true ! video/x-raw,width={},height=120,format={}"
frames = Stream(source.format(160, "GRAY16_LE"), source.format(200, "YUY2"), registered=True)
frame = next(frame for frame in frames if frame.aligned)
print(frame.thermal.raw.dtype, frame.fused.shape, (frame.bgr[10, 155] > 128).tolist())
"""
    output = subprocess.check_output(
        [get_test_dependency("jetson/bin/python"), "-c", script], text=True, timeout=120
    )
    assert output == "uint16 (120, 200, 3) [False, False, True]\n"  # The pixel is in the red bar.


@pytest.mark.slow
def test_jetson_like_install_runs_stream_align_and_validate(tmp_path):
    executable = get_test_dependency("jetson/bin/duskfuse")
    for arguments in [
        "stream --rig demo --frames 5 --tint --out a.mp4",
        "align --rig demo --frames 30 --save rig.toml",
        "validate --rig demo --frames 2",
    ]:
        subprocess.run([executable, *arguments.split()], cwd=tmp_path, check=True)
    assert (tmp_path / "a.mp4").exists()
    assert (tmp_path / "rig.toml").exists()


def test_error_suggests_system_opencv_when_gstreamer_is_missing():
    message = run_expect_error("stream", "--cam0", "csi://0", "--cam1", "csi://1")
    assert "--system-site-packages" in message


def test_csi_pipeline_contains_sensor_id_size_and_frame_rate():
    pipeline = build_csi_pipeline("1", CameraConfig(size_wh=(1920, 1080), fps=60))
    assert "sensor-id=1 !" in pipeline
    assert "width=1920,height=1080,framerate=60/1" in pipeline


def test_rejects_non_numeric_csi_sensor_id():
    message = run_expect_error("stream", "--cam0", "csi://0 ! filesink location=x")
    assert "must be an integer" in message
