"""The web UI's live view, status display, zone editor and login form."""

import json
import os
import re
import statistics

import pytest
import tomlkit
from playwright.sync_api import expect

from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core.image_files import read_image
from duskfuse.runtime.core.image_ops import to_bgr, to_luma
from tests.browser_helpers import (
    get_canvas_pixel,
    get_element_point,
    post_json,
    save_screenshot,
    send_swipe,
    wait_until_connected,
)
from tests.fake_detectors import write_detector
from tests.helpers import wait_until
from tests.servers import (
    PASSWORD,
    CliProcess,
    RtspPublisher,
    TcpProxy,
    find_free_port,
    make_scene_renderer,
    send_request,
)

SPECIAL_CHARACTER_NAME = """<img src=x onerror="document.title='injected'"> \\ 'gate'/é {1}?"""


def get_roadside_intensity(page, x=0.97):
    """Return the red value at `x` on the demo's roadside, which is bright only in thermal."""
    return get_canvas_pixel(page, x, 0.645)[0]


def test_shows_live_view_wipe_snapshot_and_connection_errors(demo_process, page):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    wait_until_connected(page, demo_process.address)
    wait_until(lambda: get_roadside_intensity(page) > 25)
    page.mouse.click(*get_element_point(page, "#live-canvas", 0.5, 0.5))
    wait_until(lambda: get_roadside_intensity(page) < 15 < get_roadside_intensity(page, x=0.03))
    save_screenshot(page, "wipe")
    with page.expect_download() as download:
        page.click("#snapshot")
    assert read_image(download.value.path()).shape == (512, 640, 3)
    assert f"{demo_process.address}/page.js" in request_urls
    assert all(demo_process.address in url for url in request_urls)
    # The first status may have no frame rate yet.
    wait_until(lambda: float(page.inner_text("#fps")) > 0)

    page.context.set_offline(True)
    expect(page.locator("#offline-overlay")).to_contain_text("This device has no network")
    page.context.set_offline(False)
    wait_until_connected(page)
    demo_process.stop()
    expect(page.locator("#offline-overlay")).to_contain_text("Cannot reach duskfuse")
    expect(page.locator("#ir-status output")).to_have_text("unknown")
    expect(page.locator("#fps")).to_have_text("\N{EN DASH}")
    page.click("#snapshot")
    expect(page.locator("#watch-message.error")).to_contain_text("No snapshot was taken")


def test_changes_strength_at_run_time(demo_process, page):
    wait_until_connected(page, demo_process.address)
    wait_until(lambda: get_roadside_intensity(page) > 25)
    page.locator("#strength").fill("0")
    wait_until(lambda: get_roadside_intensity(page) < 15)
    assert post_json(demo_process.address, "/rigs/rig/strength", {"strength": 0.8})[0] == 204
    expect(page.locator("#strength-percent")).to_have_text("80%")
    for invalid_body in ({"strength": 80}, {"strength": float("nan")}, {}, 0.5):
        assert post_json(demo_process.address, "/rigs/rig/strength", invalid_body)[0] == 400


def test_lists_all_rigs_and_keeps_rig_urls_across_restarts(cameras, add_cleanup, page, tmp_path):
    thermal_camera, visible_camera = cameras
    base_rig = {
        "registered": True,
        "output": {"out": f"web:{find_free_port()}"},
        "rgb": {"source": visible_camera.url},
    }
    demo_camera = {"source": "demo://"}
    rigs = {
        "drive": base_rig | {"ir": {"source": thermal_camera.url}},
        SPECIAL_CHARACTER_NAME: base_rig | {"ir": demo_camera, "rgb": demo_camera},
        "yard": base_rig | {"ir": {"source": thermal_camera.url.replace(PASSWORD, "Zq9")}},
    }

    def start_site(*rig_names):
        site_path = tmp_path / "site.toml"
        site_path.write_text(tomlkit.dumps({"rigs": {name: rigs[name] for name in rig_names}}))
        return add_cleanup(CliProcess("serve", site_path))

    process = start_site(*rigs)
    wait_until_connected(page, process.address)
    rig_states = page.locator("#rig-list small")
    expect(rig_states).to_have_text(["Fusing", "Fusing", "Thermal camera lost"])
    page.get_by_text("yard").click()
    login_warning = re.compile("Thermal camera.*rejected the credentials")
    expect(page.locator("#warning")).to_contain_text(login_warning)
    expect(page.locator("#rgb-status output")).to_have_text("ok")
    save_screenshot(page, "rigs")
    assert "Zq9" not in page.content()

    page.locator("#rig-list b").get_by_text(SPECIAL_CHARACTER_NAME).click()
    wait_until_connected(page)
    thermal_camera.render_image = None
    expect(page.locator("#rig-list .has-warning")).to_have_count(2)
    process.stop()
    expect(rig_states).to_have_text(["Unknown"] * 3)
    start_site("yard", "drive", SPECIAL_CHARACTER_NAME).wait_for_log("Open")
    page.reload()
    wait_until_connected(page)
    expect(page.locator("#rig-name")).to_have_text(SPECIAL_CHARACTER_NAME)
    assert page.get_attribute("#live-canvas", "height") == "512"
    assert page.title() == f"{SPECIAL_CHARACTER_NAME} · duskfuse"
    assert page.locator("img").count() == 0
    page.goto(f"{process.address}/?rig=missing")
    expect(page.locator("#offline-overlay")).to_contain_text("There is no rig missing")


def test_wipe_views_match_when_cropped_and_never_cover_the_fault_banner(
    cameras, add_cleanup, page, tmp_path
):
    thermal_camera, visible_camera = cameras
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(
        "[alignment]\nrgb_from_ir = [[0.5, 0, 120], [0, 0.5, 100], [0, 0, 1]]\n"
        "ir_size_wh = [320, 256]\nrgb_size_wh = [320, 256]"
    )
    options = "--cam0", thermal_camera.url, "--cam1", visible_camera.url
    options += "--rig", rig_path, "--crop", "--strength=0", "--out=web:0"
    process = add_cleanup(CliProcess("stream", *options))
    wait_until_connected(page, process.address)
    expect(page.locator("#rgb-status output")).to_have_text("ok")
    mean_difference = page.evaluate("""async () => {
        const { fetchFrame } = await import("./common.js");
        const { bitmaps } = await fetchFrame(["fused", "rgb"], 640, "", 9);
        const [fused, visible] = bitmaps.map((bitmap) => {
            const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
            context.drawImage(bitmap, 0, 0);
            return context.getImageData(0, 0, bitmap.width, bitmap.height).data;
        });
        const errors = Array.from(fused, (value, index) => Math.abs(value - visible[index]));
        return errors.reduce((sum, error) => sum + error, 0) / errors.length;
    }""")
    assert mean_difference < 1

    def has_red_banner(x):
        red, _, blue = get_canvas_pixel(page, x, 0.004)
        return red > 120 > blue

    page.locator("#wipe").fill("30")
    thermal_camera.render_image = None
    expect(page.locator("#warning")).to_contain_text("Thermal camera")
    wait_until(lambda: has_red_banner(0.01) and has_red_banner(0.99))
    save_screenshot(page, "fault")


def test_vertical_swipe_scrolls_and_horizontal_swipe_wipes_on_a_phone(demo_process, open_page):
    page = open_page(360, 640, has_touch=True)
    wait_until_connected(page, demo_process.address)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    save_screenshot(page, "phone")
    x, y = get_element_point(page, "#live-canvas", 0.3, 0.9)
    send_swipe(page, [(x, y), (x + 8, y - 180)])
    wait_until(lambda: page.evaluate("scrollY") > 50)
    assert page.input_value("#wipe") == "100"

    page.reload()
    wait_until_connected(page)
    start_point = get_element_point(page, "#live-canvas", 0.9, 0.7)
    end_point = get_element_point(page, "#live-canvas", 0.4, 0.7)
    send_swipe(page, [start_point, end_point])
    assert float(page.input_value("#wipe")) == pytest.approx(40, abs=3)


def assert_shows_new_frames(page, frame_count):
    """Wait for `frame_count` new frames, and fail if the offline overlay appears meanwhile."""
    script = """async (frameCount) => {
        const liveView = await import("./live_view.js");
        const overlay = document.getElementById("offline-overlay");
        const frameNumbers = new Set();
        const deadline = performance.now() + 60_000;
        while (performance.now() < deadline) {
            if (!overlay.hidden) return overlay.textContent;
            frameNumbers.add(liveView.currentFrame.number);
            if (frameNumbers.size > frameCount) return "ok";
            await new Promise((resolve) => setTimeout(resolve, 50));
        }
        return "timeout";
    }"""
    assert page.evaluate(script, frame_count) == "ok"


def test_slow_link_keeps_showing_frames_and_reports_their_age(add_cleanup, page):
    process = add_cleanup(CliProcess("stream", "--rig=demo", "--size=1920x1536", "--out=web:0"))
    proxy = add_cleanup(TcpProxy(int(process.address.rpartition(":")[2])))
    proxy.bytes_per_second = 500_000 / 8
    wait_until_connected(page, proxy.rewrite_url(f"{process.address}/"))
    page.locator("#wipe").fill("50")
    page.evaluate("performance.clearResourceTimings()")
    assert_shows_new_frames(page, 6)
    # The responses are small enough for the link to carry 4 frames in 5 s.
    entries = page.evaluate("performance.getEntriesByType('resource').map((e) => e.toJSON())")
    response_sizes = [entry["encodedBodySize"] for entry in entries if "/views?" in entry["name"]]
    assert 0 < statistics.mean(response_sizes) / proxy.bytes_per_second <= 5 / 4

    proxy.pause_forwarding(60)
    expect(page.locator("#frame-age")).to_have_text(re.compile(r"[23] s old"))
    proxy.pause_forwarding(0)
    expect(page.locator("#frame-age")).to_be_hidden()
    wait_until_connected(page)  # The age is also hidden while there is no frame.


def test_low_frame_rate_keeps_showing_frames_and_reports_their_age(add_cleanup, page):
    process = add_cleanup(CliProcess("stream", "--rig=demo", "--fps=0.4", "--out=web:0"))
    wait_until_connected(page, process.address)
    assert_shows_new_frames(page, 2)
    expect(page.locator("#frame-age")).to_be_visible()


def test_creates_a_zone_shows_its_alarm_and_deletes_it(rtsp_server, add_cleanup, page, tmp_path):
    def render_scene_with_person():
        image = to_bgr(to_luma(make_scene_renderer(False)()))
        image[100:180, 200:230] = 0, 0, 255  # The fake detector classifies red as a person.
        return image

    thermal_camera = add_cleanup(RtspPublisher(rtsp_server, "ir", make_scene_renderer(True)))
    visible_camera = add_cleanup(RtspPublisher(rtsp_server, "rgb", render_scene_with_person))
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text("# user comment\nregistered = true\n")
    events_path = tmp_path / "events.jsonl"
    options = "--cam0", thermal_camera.url, "--cam1", visible_camera.url
    options += "--rig", rig_path, "--strength=0", "--size=640x360", "--out=web:0"
    options += "--detect", write_detector(tmp_path / "detector.onnx"), "--events", events_path
    process = add_cleanup(CliProcess("stream", *options))
    wait_until_connected(page, f"{process.address}/#zones")

    zone_name = "door 1.b"
    page.fill("#zone-name", zone_name)
    page.fill("#zone-classes", "persn")
    page.get_by_text("Save zone").click()
    expect(page.locator("#zone-message.error")).to_contain_text("three or more corners")
    for x, y in (0.5, 0.25), (0.8, 0.25), (0.8, 0.9), (0.5, 0.9), (0.2, 0.5):
        page.mouse.click(*get_element_point(page, "#live-canvas", x, y))
    page.click("#undo-vertex")
    page.get_by_text("Save zone").click()
    expect(page.locator("#zone-message.error")).to_contain_text("does not support")
    page.fill("#zone-classes", "person")
    page.get_by_text("Save zone").click()
    expect(page.locator("#warning")).to_have_text(f"Alarm: person in {zone_name}")
    expect(page.locator("#event-list")).to_contain_text(f"person entered {zone_name}")
    save_screenshot(page, "zones")
    polygon = Rig.open(rig_path).zones[zone_name].polygon
    assert len(polygon) == 4
    assert Rig.open(rig_path).zones[zone_name].size_wh == (320, 256)
    expect(page.locator("#event-list img")).to_have_js_property("naturalWidth", 960)
    assert polygon[0] == pytest.approx((160, 64), abs=2)

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label(f"Delete {zone_name}").click()
    expect(page.locator("#warning")).to_be_hidden()
    expect(page.locator("#event-list li").first).to_contain_text("stoppedthe zone was deleted")
    assert not Rig.open(rig_path).zones
    assert rig_path.read_text().startswith("# user comment\n")
    events = [json.loads(line) for line in events_path.read_text().splitlines()]
    assert events[0]["kind"] == "entered"


def test_lists_earlier_events_by_zone_and_reports_a_blind_zone(add_cleanup, page, tmp_path):
    intrusion = {"rig": "rig", "zone": "<b>door</b>", "time": 0, "kind": "entered", "class": "cat"}
    intrusion["date"] = "2026-03-04T12:00:00.000+00:00"
    fault = {"rig": "rig", "zone": None, "time": 1, "kind": "camera_ok", "camera": "ir"}
    events_path = tmp_path / "events.jsonl"
    events = [intrusion, intrusion | {"kind": "left"}, *[fault] * 120]
    events_path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text(
        'ir.source = "demo://"\nrgb.source = "demo://"\n'
        "zones.pile = { polygon = [[0, 0], [80, 0], [80, 120]], above_celsius = 80 }"
    )
    options = "--rig", rig_path, "--fps=5", "--out=web:0", "--events", events_path
    process = add_cleanup(CliProcess("stream", *options))
    wait_until_connected(page, process.address)
    expect(page.locator("#warning")).to_contain_text("Zone pile is blind")
    status_code, body = send_request(process.address, "/healthz")[:2]
    assert (status_code, json.loads(body)["rig"]["zones"]) == (503, {"pile": "blind"})

    rows = page.locator("#event-list li")
    expect(rows).to_have_count(50)
    page.click("#older-events")
    expect(rows).to_have_count(123)
    page.select_option("#event-zone", "<b>door</b>")
    expect(rows).to_have_count(2)
    expect(rows.last).to_contain_text("cat entered <b>door</b>")
    expect(rows.last).to_contain_text("2026")


def test_login_is_per_server_and_expires_when_the_token_changes(add_cleanup, page):
    def start_server(token, port=0):
        env = os.environ | {"DUSKFUSE_TOKEN": token}
        options = "--rig=demo", "--fps=5", f"--out=web:{port}"
        return add_cleanup(CliProcess("stream", *options, env=env))

    def submit_token(page, token):
        page.fill("[name=token]", token)
        page.click("button")

    port = find_free_port()
    first_server = start_server("first secret", port)
    second_server = start_server("second secret")
    page.goto(f"{first_server.address}/?rig=demo")
    submit_token(page, "wrong")
    expect(page.locator(".error")).to_contain_text("That token is wrong")
    # The stylesheet is served without a token.
    expect(page.locator("#login-form")).not_to_have_css("border-radius", "0px")
    save_screenshot(page, "login")
    submit_token(page, "first secret")
    wait_until_connected(page)

    second_page = page.context.new_page()
    second_page.goto(second_server.address)
    submit_token(second_page, "second secret")
    wait_until_connected(second_page)
    page.reload()
    wait_until_connected(page)

    first_server.stop()
    start_server("a new secret", port)
    expect(page.locator("#offline-overlay")).to_contain_text("the token has changed")
    page.click("#login-button")
    submit_token(page, "a new secret")
    wait_until_connected(page)
    assert "first secret" not in first_server.log
    assert send_request(first_server.address, "/page.js")[0] == 401
