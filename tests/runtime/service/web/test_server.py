"""The HTTP server: access control, reverse proxies, the health check and metrics."""

import http.client
import os
import re
import socket
import subprocess
from contextlib import closing

import pytest
import tomlkit
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.browser_helpers import post_json, wait_until_connected
from tests.helpers import REPO_ROOT, run_expect_error, wait_until
from tests.servers import CliProcess, find_free_port, is_listening, send_request

SPECIAL_CHARACTER_NAME = """<img src=x onerror="document.title='injected'"> \\ 'gate'"""
TOKEN = "correct horse battery"


def test_rejects_cross_origin_reads_and_writes(demo_process):
    address = demo_process.address
    path = "/rigs/rig/alignment"
    body = {"action": "nudge"}
    wait_until(lambda: send_request(address, "/healthz")[0] == 200)
    assert send_request(address, "/status", Host="rebound.example")[0] == 403
    assert send_request(address, "/rigs/rig/snapshot.png", Sec_Fetch_Site="cross-site")[0] == 403
    cross_origin_headers = {"Origin": "http://other.example", "X_Forwarded_Host": "other.example"}
    assert post_json(address, path, body, **cross_origin_headers)[0] == 403
    assert send_request(address, path, "POST", "{}", Content_Type="text/plain")[0] == 415
    assert post_json(address, path, body, Origin=address)[0] == 200
    assert post_json(address, path, body | {"right_px": 1e9})[0] == 400


@pytest.fixture
def token_process(add_cleanup):
    """A `stream` process that serves the demo rig and requires `TOKEN`."""
    env = os.environ | {"DUSKFUSE_TOKEN": TOKEN}
    return add_cleanup(CliProcess("stream", "--rig", "demo", "--out", "web:0", env=env))


def test_non_loopback_address_requires_a_token(monkeypatch):
    monkeypatch.delenv("DUSKFUSE_TOKEN", raising=False)
    assert "DUSKFUSE_TOKEN" in run_expect_error("stream", "--rig", "demo", "--out", "web:0.0.0.0:0")


def test_token_protects_all_routes(token_process):
    address = token_process.address
    for path in ("/", "/metrics", "/status", "/rigs/demo/snapshot.png"):
        assert send_request(address, path, Authorization="Bearer wrong")[0] == 401
    for scheme in ("Bearer", "bearer"):
        assert send_request(address, "/metrics", Authorization=f"{scheme} {TOKEN}")[0] == 200
    with closing(http.client.HTTPConnection(address.removeprefix("http://"))) as connection:
        connection.request("GET", "/status")
        assert connection.getresponse().headers["WWW-Authenticate"].startswith("Bearer")
    headers = {"Origin": "https://other.example", "Authorization": f"Bearer {TOKEN}"}
    assert post_json(address, "/rigs/demo/strength", {"strength": 0}, **headers)[0] == 403


def write_nginx_config(directory, port, upstream_address):
    """Write the nginx example from docs/page.md and a certificate; return the config path."""
    documentation = (REPO_ROOT / "docs/page.md").read_text()
    (server_block,) = re.findall(r"(?s)```nginx\n(.*?)```", documentation)
    server_block = server_block.replace("443", f"127.0.0.1:{port}").replace("/etc/ssl", ".")
    server_block = server_block.replace("http://127.0.0.1:8780", upstream_address)
    temp_directives = "".join(
        f"{prefix}_temp_path {directory};"
        for prefix in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config_path = directory / "nginx.conf"
    config_path.write_text(
        f"daemon off; master_process off; pid {directory}/pid; events {{}} "
        f"http {{ access_log off; {temp_directives} {server_block} }}"
    )
    output_options = "-keyout", "cameras.key", "-out", "cameras.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=a", *output_options]
    subprocess.run(command, cwd=directory, check=True)
    return config_path


def test_works_behind_the_documented_tls_proxy(token_process, page, tmp_path):
    upstream_address = token_process.address
    port = find_free_port()
    config_path = write_nginx_config(tmp_path, port, upstream_address)
    with subprocess.Popen(["/usr/sbin/nginx", "-e", "stderr", "-c", config_path]) as nginx:
        try:
            wait_until(lambda: is_listening(port))
            page.goto(f"https://127.0.0.1:{port}/duskfuse/")
            page.fill("[name=token]", TOKEN)
            page.click("button")
            wait_until_connected(page)
            page.get_by_role("link", name="Nudge").click()
            page.keyboard.press("ArrowUp")
            expect(page.locator("#unsaved-notice")).to_be_visible()
            assert page.context.cookies()[0]["secure"]
            token_process.stop()
            offline_overlay = page.locator("#offline-overlay")
            expect(offline_overlay).to_contain_text("A proxy cannot reach duskfuse")
        finally:
            nginx.terminate()


def test_reports_a_port_in_use(add_cleanup):
    port = add_cleanup(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    error = run_expect_error("stream", "--rig", "demo", "--out", f"web:{port}")
    assert "in use" in error
    assert f"127.0.0.1:{port}" in error


def test_serves_health_and_metrics_for_two_rigs_without_the_ui(cameras, add_cleanup, tmp_path):
    thermal_camera, visible_camera = cameras
    unreachable_url = f"rtsp://a:Zq9@127.0.0.1:{find_free_port()}/a?password=Zq9"
    base_rig = {
        "registered": True,
        "output": {"out": "null"},
        "rgb": {"source": visible_camera.url},
    }
    rigs = {
        "gate": base_rig | {"ir": {"source": thermal_camera.url, "name": SPECIAL_CHARACTER_NAME}},
        "yard": base_rig | {"ir": {"source": unreachable_url}},
    }
    site_path = tmp_path / "site.toml"
    site_path.write_text(tomlkit.dumps({"monitor": 0, "rigs": rigs}))
    process = add_cleanup(CliProcess("serve", site_path))
    address = process.address
    wait_until(lambda: send_request(address, "/healthz?rig=gate")[0] == 200)
    assert send_request(address, "/healthz")[0] == 503
    assert send_request(address, "/")[0] == 404

    metrics_text = send_request(address, "/metrics")[1].decode()
    families = text_string_to_metric_families(metrics_text)
    samples = [sample for family in families for sample in family.samples]
    fusing_by_rig = {
        sample.labels["rig"]: sample.value for sample in samples if sample.name == "duskfuse_fusing"
    }
    assert fusing_by_rig == {"gate": 1, "yard": 0}
    assert SPECIAL_CHARACTER_NAME in {sample.labels.get("name") for sample in samples}
    thermal_camera.render_image = None
    wait_until(lambda: send_request(address, "/healthz?rig=gate")[0] == 503)
    assert "Zq9" not in metrics_text + process.log
