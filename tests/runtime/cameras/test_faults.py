"""Faults of H.264 cameras behind a real RTSP server and a fault-injecting TCP proxy.

These tests assert only states, order and content. test_live.py checks timing on a simulated clock.
"""

import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from duskfuse import InputError, State, Stream
from duskfuse.runtime.cameras.formats.hardware import AutoSelectDecoder
from duskfuse.runtime.cameras.health.camera import MAX_BACKOFF_SECONDS
from duskfuse.runtime.cameras.health.monitor import CONGESTED_FAULT
from duskfuse.runtime.cameras.rig import Rig
from duskfuse.runtime.core import backoff
from tests.helpers import collect_frames, make_noise_image, read_until, run_expect_error
from tests.servers import (
    CliProcess,
    RtspPublisher,
    RtspServer,
    TcpProxy,
    create_tls_context,
    make_scene_renderer,
)

# With this buffer, scheduling delays on a loaded host cause no camera faults.
MAX_BUFFER_MS = 10_000
HANG_TIMEOUT_SECONDS = 90


@pytest.fixture
def proxy(rtsp_server, add_cleanup):
    return add_cleanup(TcpProxy(rtsp_server.port))


@pytest.fixture
def open_proxied_stream(cameras, proxy, add_cleanup):
    """A function that returns a stream and its frame iterator, after the first fused frame.

    The visible camera is behind `proxy`, and `buffer_ms` applies to both cameras.
    """

    def open_stream(buffer_ms=None):
        rig = Rig(ir={"buffer_ms": buffer_ms}, rgb={"buffer_ms": buffer_ms})
        stream = Stream(cameras[0].url, proxy.rewrite_url(cameras[1].url), rig, registered=True)
        frames = add_cleanup(iter(stream))
        read_until(frames, lambda frame: frame.aligned, HANG_TIMEOUT_SECONDS)
        return stream, frames

    return open_stream


def test_stall_within_buffer_causes_no_fault(open_proxied_stream, proxy):
    _, frames = open_proxied_stream(MAX_BUFFER_MS)
    proxy.pause_forwarding(1.2)

    def is_captured_after_stall(frame):
        assert frame.aligned
        return frame.visible.time > proxy.paused_until

    read_until(frames, is_captured_after_stall, HANG_TIMEOUT_SECONDS)


def test_network_delay_is_detected_after_reconnect(
    open_proxied_stream, proxy, rtsp_server, cameras, add_cleanup, caplog
):
    _, frames = open_proxied_stream()
    proxy.delay_seconds = 2
    # The server disconnects a path's readers when its publisher leaves.
    cameras[1].close()
    add_cleanup(RtspPublisher(rtsp_server, "rgb", make_scene_renderer(False)))
    read_until(frames, lambda frame: "round-trip time rose" in caplog.text, HANG_TIMEOUT_SECONDS)
    for _ in range(30):
        frame = next(frames)
        assert frame.rgb_state == State.LOST and not frame.visible
    proxy.delay_seconds = 0
    read_until(frames, lambda frame: frame.aligned, HANG_TIMEOUT_SECONDS)


def test_saturated_link_is_reported(open_proxied_stream, proxy, caplog):
    _, frames = open_proxied_stream()
    proxy.bytes_per_second = 25_000
    read_until(frames, lambda frame: CONGESTED_FAULT.reason in caplog.text, HANG_TIMEOUT_SECONDS)


def test_packet_loss_at_scene_cut_does_not_show_old_scene(rtsp_server, cameras, add_cleanup):
    old_scene = make_noise_image(32, 40, 3, seed=0).repeat(8, 0).repeat(8, 1) // 2
    new_scene = make_noise_image(32, 40, 3, seed=1).repeat(8, 0).repeat(8, 1) // 2 + 127
    # A marker turns white after the lost packets. A decoder that conceals the loss shows the white
    # marker on the old scene.
    marker = np.s_[:32, :32]
    old_scene[marker] = new_scene[marker] = 0
    marked_scene = new_scene.copy()
    marked_scene[marker] = 255
    camera = add_cleanup(RtspPublisher(rtsp_server, "cut", lambda: old_scene, g="90"))
    frames = add_cleanup(iter(Stream(cameras[0].url, camera.url, registered=True)))
    read_until(frames, lambda frame: frame.aligned, HANG_TIMEOUT_SECONDS)

    def render_scene_cut():
        # This runs on the publisher's thread, so the first frame of the new scene is always lost.
        camera.packets_to_drop = 3
        camera.render_image = lambda: new_scene if camera.packets_to_drop else marked_scene
        return new_scene

    camera.render_image = render_scene_cut
    frame = read_until(
        frames, lambda frame: frame.visible and frame.bgr[marker].mean() > 127, HANG_TIMEOUT_SECONDS
    )
    assert abs(frame.bgr.mean() - marked_scene.mean()) < 3


def test_slow_decoder_causes_overload_and_no_reconnect(open_proxied_stream, monkeypatch, caplog):
    stream, frames = open_proxied_stream(MAX_BUFFER_MS)
    caplog.clear()
    decode = AutoSelectDecoder.decode

    def decode_slowly(decoder, packet):
        time.sleep(0.07)
        return decode(decoder, packet)

    monkeypatch.setattr(AutoSelectDecoder, "decode", decode_slowly)
    synchronizer = stream.reader.live_synchronizer
    for _ in range(12):
        read_until(
            frames, lambda frame: frame.aligned and synchronizer.is_overloaded, HANG_TIMEOUT_SECONDS
        )
    assert "is lost" not in caplog.text


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_unsupported_digest_algorithm_is_not_reported_as_wrong_password(
    add_cleanup, cameras, scheme
):
    listener = add_cleanup(socket.create_server(("127.0.0.1", 0)))
    challenge = 'WWW-Authenticate: Digest realm="x", nonce="1", algorithm=SHA-256'

    def serve_challenges():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    while request := client.recv(9999).decode():
                        sequence_number = request.partition("CSeq: ")[2][:1]
                        head = f"{scheme.upper()}/1.0 401 Unauthorized\r\nCSeq: {sequence_number}"
                        client.sendall(f"{head}\r\n{challenge}\r\n\r\n".encode())

    threading.Thread(target=serve_challenges, daemon=True).start()
    url = f"{scheme}://admin:right@127.0.0.1:{listener.getsockname()[1]}/x"
    with pytest.raises(InputError, match="only SHA-256"):
        read_until(Stream(url, cameras[1].url), lambda frame: False)


def test_password_rejected_after_reconnect_uses_authentication_retry_delays(
    open_proxied_stream, proxy, rtsp_server, monkeypatch
):
    monkeypatch.setattr(backoff, "AUTH_RETRY_DELAYS_SECONDS", (0.2, 600))
    _, frames = open_proxied_stream(MAX_BUFFER_MS)
    rtsp_server.close()
    read_until(frames, lambda frame: frame.rgb_state == State.LOST, HANG_TIMEOUT_SECONDS)
    rtsp_server.env_overrides = {"MTX_AUTHINTERNALUSERS_1_PASS": "another"}
    proxy.client_bytes = b""
    rtsp_server.start()

    def count_login_attempts():
        return proxy.client_bytes.count(b"Authorization")

    read_until(frames, lambda frame: count_login_attempts() >= 2, HANG_TIMEOUT_SECONDS)
    # The ordinary backoff would retry within this interval.
    assert collect_frames(frames, 2 * MAX_BACKOFF_SECONDS)[-1].rgb_state == State.LOST
    assert count_login_attempts() == 2


@pytest.mark.parametrize("scheme", ["rtsps", "https"])
@pytest.mark.parametrize("certificate_name", [None, "other.pem"])
def test_credentials_are_not_sent_to_untrusted_server(
    rtsp_server, cameras, add_cleanup, tmp_path, scheme, certificate_name
):
    tls_proxy = add_cleanup(TcpProxy(rtsp_server.port, create_tls_context(tmp_path, "camera")))
    create_tls_context(tmp_path, "other")
    url = tls_proxy.rewrite_url(cameras[1].url).replace("rtsp", scheme)
    rig = Rig(rgb={"certificate": certificate_name and tmp_path / certificate_name})
    with pytest.raises(InputError, match="untrusted certificate"):
        read_until(Stream(cameras[0].url, url, rig), lambda frame: frame.visible)
    assert tls_proxy.client_bytes == b""


@pytest.mark.parametrize("openssl_options", [(), ("-addext", "subjectAltName=DNS:camera.example")])
def test_configured_certificate_is_trusted_for_input_and_output(
    cameras, add_cleanup, tmp_path, openssl_options
):
    create_tls_context(tmp_path, "server", *openssl_options)
    certificate_path = tmp_path / "server.pem"
    tls_server = add_cleanup(RtspServer(certificate_path))
    arguments = "stream", "--rig=demo", "--out", tls_server.make_url("fused", "duskfuse")
    assert "untrusted certificate" in run_expect_error(*arguments)
    publisher = CliProcess(*arguments, "--size=320x256", "--out-certificate", certificate_path)
    add_cleanup(publisher).wait_for_log("Publi", HANG_TIMEOUT_SECONDS)
    rig_path = tmp_path / "rig.toml"
    rig_path.write_text("[rgb]\ncertificate = 'server.pem'")
    frames = add_cleanup(iter(Stream(cameras[0].url, tls_server.make_url("fused"), rig_path)))
    read_until(frames, lambda frame: frame.visible, HANG_TIMEOUT_SECONDS)
