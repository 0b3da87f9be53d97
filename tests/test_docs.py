"""Every `sh` and `python` block in the manual runs, and every `toml` block is valid.

A `console` block needs hardware, a network peer or root, or does not terminate.
"""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import onnx.parser
import pytest

from duskfuse.runtime.cameras.preprocessing import read_image_pair
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.image_files import write_image
from duskfuse.runtime.core.urls import add_credentials
from duskfuse.runtime.service.site import read_site
from duskfuse.training.config import load_training_config
from tests.helpers import (
    REPO_ROOT,
    get_test_dependency,
    render_demo_pair,
    run_cli,
    wait_until,
    write_pairs,
    write_video,
)
from tests.runtime.cameras.test_bags import TIMESTAMPS_NS, make_image_message, write_bag
from tests.servers import PASSWORD, CliProcess, MqttBroker, RtspPublisher, send_request

PAGES = [REPO_ROOT / "README.md", *sorted((REPO_ROOT / "docs").glob("*.md"))]
MAXIMUM_MODEL_ONNX = """<ir_version: 8, opset_import: ["": 17]>
mine (float[1,1,h,w] ir, float[1,1,h,w] vis) => (float[1,1,h,w] y) { y = Max(ir, vis) }"""


LENS = """
  camera_model: pinhole
  intrinsics: [400, 400, 239.5, 191.5]
  distortion_model: radtan
  distortion_coeffs: [0, 0, 0, 0]
  resolution: [480, 384]"""
CAMCHAIN = f"""cam0:{LENS}
  rostopic: /front/image
cam1:{LENS}
  rostopic: /thermal/image
  T_cn_cnm1: [[1, 0, 0, -0.05], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
"""


def extract_code_blocks(page, languages="sh|python|toml"):
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def write_example_inputs(directory):
    thermal_frames, visible_frames = zip(
        *(render_demo_pair(2 * index, (480, 384)) for index in range(24)), strict=True
    )
    write_video(directory / "ir.mp4", thermal_frames)
    write_video(directory / "rgb.mp4", visible_frames)
    write_pairs(directory / "pairs", 3)
    write_image(directory / "mri.png", thermal_frames[0])
    write_image(directory / "pet.png", cv2.applyColorMap(thermal_frames[5], cv2.COLORMAP_JET))
    (directory / "camchain.yaml").write_text(CAMCHAIN)
    cameras = {
        "/thermal/image": ("mono8", thermal_frames),
        "/front/image": ("bgr8", visible_frames),
    }
    topics = {}
    for topic, (encoding, images) in cameras.items():
        topics[topic] = [
            make_image_message(encoding, image, timestamp_ns, width=480)
            for image, timestamp_ns in zip(images, TIMESTAMPS_NS, strict=False)
        ]
    write_bag(directory / "drive", topics)
    onnx.save(onnx.parser.parse_model(MAXIMUM_MODEL_ONNX), directory / "mine.onnx")


@pytest.mark.parametrize(
    "page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    write_example_inputs(tmp_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, text in extract_code_blocks(page):
        if language == "toml":
            path = tmp_path / "example.toml"
            path.write_text(text, "utf-8")
            if "[rigs." in text:
                read_site(path)
            elif "base =" in text:
                load_training_config(path)
            else:
                Rig.open(path)
        else:
            shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            subprocess.run([*shell, text], cwd=tmp_path, env=env, check=True)


def test_guide_ip_camera_reaches_recorder_and_raises_alarm(
    data_directory, rtsp_server, add_cleanup, tmp_path
):
    broker = add_cleanup(MqttBroker(tmp_path))
    guide = REPO_ROOT / "docs/guide.md"
    # Pedestrians by day. The thermal image is cropped, to imitate a narrower field of view.
    paths = [next(data_directory.glob(f"msrs/train/{name}/00095D.*")) for name in ("ir", "vi")]
    thermal, visible = read_image_pair(*paths)
    for path, image in ("thermal", thermal[40:440, 60:560]), ("visible", visible):
        add_cleanup(RtspPublisher(rtsp_server, path, partial(np.copy, image), fps=10))
    site = extract_code_blocks(guide, "toml")[0][1]
    for documented, local in {
        "camera.example": f"127.0.0.1:{rtsp_server.port}",
        "8554": str(rtsp_server.port),
        "gate@broker.example": f"cam@127.0.0.1:{broker.port}",
        "viewer": "recorder",
        '"web"': '"web:0"',
    }.items():
        site = site.replace(documented, local)
    (tmp_path / "site.toml").write_text(site)
    (tmp_path / "detector.onnx").symlink_to(get_test_dependency("detr.onnx"))
    env = os.environ | dict.fromkeys(re.findall(r"\w+_PASSWORD", site), PASSWORD)
    align, serve = (
        line.split()[1:] for line in extract_code_blocks(guide, "console")[0][1].splitlines()
    )

    run_cli(*align, cwd=tmp_path, env=env)
    service = add_cleanup(CliProcess(*serve, cwd=tmp_path, env=env))
    events = []
    wait_until(lambda: events.extend(broker.read_messages()) or "entered" in str(events), 90)
    entered = next(event for event in events if event["kind"] == "entered")
    assert (entered["topic"], entered["class"]) == ("duskfuse/gate/events", "person")
    output_url = add_credentials(rtsp_server.make_url("gate"))
    with av.open(output_url, options={"rtsp_transport": "tcp"}) as recorder:
        recorded = next(recorder.decode()).to_ndarray(format="bgr24")
    assert 2 < cv2.absdiff(recorded, visible).mean() < 25 and service.stop() == 0


def list_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_heading_anchors(target), link


def test_demo_script_becomes_healthy():
    arguments = [REPO_ROOT / "scripts/demo", "--out", "web:0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as demo:
        try:
            line = next(line for line in demo.stderr if "http://127" in line)
            address = re.search(r"http://127[\d.:]+", line)[0]
            wait_until(lambda: send_request(address, "/healthz")[0] == 200)
        finally:
            demo.terminate()
    assert demo.returncode == 0
