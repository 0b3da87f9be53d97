"""Editing the alignment in the web UI."""

import json
import os
import re
import time
from functools import partial

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.parallax import load_clip_pairs
from duskfuse.runtime.alignment.estimate.point_pairs import align_from_points
from duskfuse.runtime.alignment.geometry import make_centered_alignment
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.core.geometry import transform_points
from duskfuse.runtime.service.web.rig_editor import MAX_POINT_ERROR_FRACTION
from tests.browser_helpers import (
    get_element_point,
    save_screenshot,
    send_swipe,
    wait_until_connected,
)
from tests.helpers import make_noise_image, wait_until
from tests.servers import CliProcess, RtspPublisher, send_request

NORMALIZED_POINTS = (0.15, 0.2), (0.8, 0.25), (0.75, 0.8), (0.2, 0.75), (0.5, 0.5)


def save_alignment(page, rig_path):
    """Save the unsaved alignment, and return `visible_from_thermal` from the file `rig_path`."""
    expect(page.locator("#unsaved-notice")).to_be_visible()
    page.click("#save-alignment")
    expect(page.locator("#alignment-message")).to_contain_text("Saved to")
    expect(page.locator("#unsaved-notice")).to_be_hidden()
    return Rig.open(rig_path).alignment.visible_from_thermal


def test_manual_adjustment_is_saved_and_undo_works_during_a_hung_save(demo_process, page, tmp_path):
    wait_until_connected(page, demo_process.address)
    page.get_by_role("link", name="Nudge").click()
    page.get_by_role("button", name="Right", exact=True).click()
    for key in ("ArrowRight", "Shift+ArrowUp"):
        page.keyboard.press(key)
    rig_path = tmp_path / "rig.toml"
    assert transform_points(save_alignment(page, rig_path), [100, 100]) == pytest.approx([102, 90])
    save_screenshot(page, "nudge")

    page.keyboard.press("ArrowLeft")
    rig_path.rename(tmp_path / "backup.toml")
    rig_path.mkdir()
    page.click("#save-alignment")
    expect(page.locator("#alignment-message.error")).to_contain_text("Nothing was saved")
    rig_path.rmdir()
    os.mkfifo(rig_path)  # Reading a FIFO blocks, which simulates a hung disk.
    page.click("#save-alignment")
    expect(page.locator("#alignment-message.error")).to_contain_text("Still saving")
    page.click("#undo-alignment")
    expect(page.locator("#alignment-message")).to_contain_text("Back to the alignment")
    wait_until_connected(page)
    page.click("#save-alignment")
    expect(page.locator("#alignment-message")).to_contain_text("no alignment to save")
    assert demo_process.stop() == 0


def test_saving_to_a_new_file_reports_the_rig_option(add_cleanup, page, tmp_path):
    process = add_cleanup(CliProcess("stream", "--rig=demo", "--out=web:0", cwd=tmp_path))
    wait_until_connected(page, f"{process.address}/#nudge")
    page.get_by_text("Wider").click()
    rig_path = tmp_path / "rig.toml"
    assert save_alignment(page, rig_path)[0][0] == pytest.approx(1.002)
    expect(page.locator("#alignment-message")).to_contain_text(f"start with --rig {rig_path}")


def test_invalid_point_pairs_can_be_corrected_and_applied(demo_process, page, tmp_path):
    wait_until_connected(page, demo_process.address)
    page.get_by_role("link", name="Points").click()
    expect(page.locator("#capture-status")).to_contain_text("frozen")
    page.go_back()
    expect(page.locator("#snapshot")).to_be_visible()
    page.go_forward()

    outlier = 0.3, 0.6
    visible_points = list(NORMALIZED_POINTS)
    visible_points[2] = outlier
    for thermal_point, visible_point in zip(NORMALIZED_POINTS, visible_points, strict=True):
        page.mouse.click(*get_element_point(page, "#thermal-canvas", *thermal_point))
        page.mouse.click(*get_element_point(page, "#visible-canvas", *visible_point))
    page.mouse.click(*get_element_point(page, "#thermal-canvas", 0.95, 0.5))
    page.click("#apply-points")
    error_message = page.locator("#alignment-message.error")
    expect(error_message).to_contain_text("Pair 6 has no mark in the visible")
    page.get_by_text("Delete pair 6").click()
    page.click("#clear-points")
    page.click("#undo-point")
    page.click("#apply-points")
    expect(error_message).to_contain_text("Pair 3 has the largest error")
    save_screenshot(page, "points")

    page.mouse.move(*get_element_point(page, "#visible-canvas", *outlier))
    page.mouse.down()
    page.mouse.move(*get_element_point(page, "#visible-canvas", *NORMALIZED_POINTS[2]), steps=4)
    page.mouse.up()
    page.click("#apply-points")
    expect(page.locator("#live-canvas")).to_be_visible()
    wait_until_connected(page)
    visible_from_thermal = save_alignment(page, tmp_path / "rig.toml")
    assert transform_points(visible_from_thermal, [300, 250]) == pytest.approx([300, 250], abs=2)


class StairsRig:
    """A `stream` process whose registered RTSP cameras replay the "stairs" clip at 320x240.

    Attributes:
        thermal_shift_px: Shifts the thermal image to the right, to simulate a moved camera.
    """

    def __init__(self, rtsp_server, add_cleanup, directory):
        self.thermal_shift_px = 0
        self.rig_path = directory / "rig.toml"
        self.rig_path.write_text("registered = true")
        self._pairs = load_clip_pairs("stairs")
        options = ["--rig", self.rig_path, "--out=web:0"]
        for index in (0, 1):
            render_image = partial(self._render_image, index)
            camera = add_cleanup(RtspPublisher(rtsp_server, f"cam{index}", render_image, 10))
            options += [f"--cam{index}", camera.url]
        self.address = add_cleanup(CliProcess("stream", *options)).address

    def _render_image(self, camera_index):
        pair = self._pairs[int(time.monotonic() * 2) % len(self._pairs)]
        image = cv2.resize(pair[camera_index], (320, 240))
        return np.roll(image, self.thermal_shift_px if camera_index == 0 else 0, axis=1)


@pytest.fixture
def stairs_rig(data_directory, rtsp_server, add_cleanup, tmp_path):
    return StairsRig(rtsp_server, add_cleanup, tmp_path)


def get_canvas_data_url(page, selector):
    return page.eval_on_selector(selector, "canvas => canvas.toDataURL()")


def wait_for_fused_frames(address, frame_count):
    def get_fused_frame_count():
        return json.loads(send_request(address, "/status")[1])[0]["frames_fused"]

    target_count = get_fused_frame_count() + frame_count
    wait_until(lambda: get_fused_frame_count() >= target_count)


def test_edges_refine_imprecise_touch_points_on_a_tablet(stairs_rig, open_page):
    page = open_page(820, 1180, has_touch=True)
    page.goto(f"{stairs_rig.address}/#points")
    expect(page.locator("#capture-status")).to_contain_text("frozen")
    assert page.locator("#thermal-canvas").bounding_box()["width"] > 750

    # The scene changes every 5 frames, but neither new frames nor status polls update the image.
    still_image = get_canvas_data_url(page, "#thermal-canvas")
    wait_for_fused_frames(stairs_rig.address, 7)
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("/status"))
    assert get_canvas_data_url(page, "#thermal-canvas") == still_image

    rng = np.random.default_rng(1)
    for point in NORMALIZED_POINTS[:4]:
        for selector in ("#thermal-canvas", "#visible-canvas"):
            page.touchscreen.tap(*rng.normal(get_element_point(page, selector, *point), 10))
    x, y = get_element_point(page, "#visible-canvas", 0.5, 0.5)
    unzoomed_image = get_canvas_data_url(page, "#visible-canvas")
    send_swipe(page, [(x - 40, y), (x - 120, y)], [(x + 40, y), (x + 120, y)])
    assert get_canvas_data_url(page, "#visible-canvas") != unzoomed_image
    save_screenshot(page, "tablet")

    page.locator("#apply-points").tap()
    expect(page.locator("#alignment-message")).to_contain_text("sharpened")
    corners = np.array([[20, 20], [300, 220]])
    visible_from_thermal = save_alignment(page, stairs_rig.rig_path)
    assert transform_points(visible_from_thermal, corners) == pytest.approx(corners, abs=3)


def test_point_error_limit_rarely_rejects_touch_input():
    rng = np.random.default_rng(0)
    thermal_size = 384, 288
    visible_size = 1920, 1080
    alignment = make_centered_alignment(thermal_size, visible_size)
    thermal_points = np.multiply(NORMALIZED_POINTS[:4], thermal_size)
    visible_points = transform_points(alignment.visible_from_thermal, thermal_points)
    exact_pairs = np.hstack([thermal_points, visible_points])
    # The standard deviation is 10 screen pixels, on images that are displayed 790 pixels wide.
    noise_std_px = np.repeat([thermal_size[0], visible_size[0]], 2) / 79
    rejected_count = 0
    for _ in range(30):
        point_pairs = rng.normal(exact_pairs, noise_std_px)
        try:
            align_from_points(
                point_pairs, thermal_size, visible_size, alignment, MAX_POINT_ERROR_FRACTION
            )
        except InputError:
            rejected_count += 1
    assert rejected_count <= 1


def test_reports_a_failed_search_and_adjusts_from_a_centered_alignment(
    rtsp_server, add_cleanup, page, tmp_path
):
    # The thermal image has no edges, so every search fails, whichever frames it samples.
    thermal = np.full((240, 320), 128, np.uint8)
    visible = cv2.resize(make_noise_image(12, 16), (640, 360), interpolation=cv2.INTER_NEAREST)
    thermal_camera = add_cleanup(RtspPublisher(rtsp_server, "ir", lambda: thermal, 10))
    visible_camera = add_cleanup(RtspPublisher(rtsp_server, "rgb", lambda: visible, 10))
    options = "--cam0", thermal_camera.url, "--cam1", visible_camera.url, "--out=web:0"
    process = add_cleanup(CliProcess("stream", *options, cwd=tmp_path))
    wait_until_connected(page, f"{process.address}/#nudge")
    alignment_details = page.locator("#alignment-status small")
    expect(alignment_details).to_have_text(re.compile(r"Try 1 failed\. \w.{20}"), timeout=60_000)

    page.keyboard.press("ArrowRight")
    expect(page.locator("#alignment-message")).to_contain_text("search has stopped")
    expect(alignment_details).to_have_text("Not saved yet")
    visible_from_thermal = save_alignment(page, tmp_path / "rig.toml")
    assert np.diagonal(visible_from_thermal) == pytest.approx([1.5, 1.5, 1])
    page.click("#search-alignment")
    expect(page.locator("#alignment-status output")).to_have_text("searching")


def test_realignment_of_a_moved_camera_is_reported_and_can_be_saved(stairs_rig, page):
    wait_until_connected(page, f"{stairs_rig.address}/#nudge")
    alignment_state = page.locator("#alignment-status output")
    expect(alignment_state).to_have_text("ok")
    stairs_rig.thermal_shift_px = 48
    expect(alignment_state).to_have_text("realigned", timeout=90_000)
    health = json.loads(send_request(stairs_rig.address, "/healthz")[1])["rig"]
    assert health["alignment"] == "realigned"
    assert "has moved" in health["faults"]["alignment"]
    expect(page.locator("#event-list")).to_contain_text("The alignment is realigned")
    visible_from_thermal = save_alignment(page, stairs_rig.rig_path)
    assert transform_points(visible_from_thermal, (208, 120)) == pytest.approx((160, 120), abs=2)
    expect(alignment_state).to_have_text("ok")
