"""Playwright and HTTP helpers for the web UI's tests."""

import json
import os

import numpy as np
from playwright.sync_api import expect

from tests.servers import send_request


def get_canvas_pixel(page, x, y):
    """Return the live view's RGB value at `x` and `y`, which are fractions of its size."""
    script = """(canvas, [x, y]) => {
        const context = canvas.getContext("2d");
        return [...context.getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
    }"""
    return page.eval_on_selector("#live-canvas", script, [x, y])[:3]


def wait_until_connected(page, url=None):
    """Open `url` if given, and wait until `page` shows a frame and the thermal camera is ok."""
    if url:
        page.goto(url)
    expect(page.locator("#offline-overlay")).to_be_hidden()
    expect(page.locator("#ir-status output")).to_have_text("ok")


def get_element_point(page, selector, x, y):
    """Scroll to `selector`, and map `x` and `y` from fractions of its size to viewport pixels."""
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def send_swipe(page, *touch_paths):
    """Send simultaneous touches. Each of `touch_paths` is a start point and an end point."""
    cdp_session = page.context.new_cdp_session(page)
    start_points, end_points = zip(*touch_paths, strict=True)
    for step, points in enumerate(np.linspace(start_points, end_points, 12).tolist()):
        touch_points = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
        event = {"type": "touchMove" if step else "touchStart", "touchPoints": touch_points}
        cdp_session.send("Input.dispatchTouchEvent", event)
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def post_json(address, path, body, **headers):
    """POST `body` as JSON, and return the response's status code and body."""
    return send_request(
        address, path, "POST", json.dumps(body), Content_Type="application/json", **headers
    )


def save_screenshot(page, name):
    """Save NAME.png for manual review, if the SCREENSHOTS variable names an output directory."""
    if output_directory := os.getenv("SCREENSHOTS"):
        page.screenshot(path=f"{output_directory}/{name}.png", full_page=True)
