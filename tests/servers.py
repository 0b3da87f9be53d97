"""A real RTSP server and cameras that publish to it, all on loopback."""

import base64
import hashlib
import http.client
import itertools
import json
import os
import re
import select
import signal
import socket
import ssl
import subprocess
import threading
import time
import uuid
from collections import deque
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache

import av
import numpy as np
from paho.mqtt import client as mqtt

from duskfuse.runtime.core.image_ops import to_bgr
from duskfuse.runtime.core.urls import add_credentials
from tests.helpers import REPO_ROOT, find_executable, make_cli_command, render_demo_pair, wait_until

PASSWORD = "p@ssw/rd#?&+ 'Zq9%"
X264_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "g": "15", "threads": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def send_request(address, path="/", method="GET", body=None, **headers):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=10)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


class RtspServer:
    """MediaMTX with the config that we ship."""

    def __init__(self, certificate=None):
        self.port = find_free_port()
        self.scheme = "rtsp"
        self.env_overrides = {}
        if certificate:
            self.scheme = "rtsps"
            self.env_overrides = {
                "MTX_RTSPENCRYPTION": "strict",
                "MTX_RTSPSADDRESS": f"127.0.0.1:{self.port}",
                "MTX_RTSPSERVERCERT": str(certificate),
                "MTX_RTSPSERVERKEY": str(certificate.with_suffix(".key")),
            }
        self.start()

    def start(self):
        password_hash = (
            "sha256:" + base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        )
        settings = {f"MTX_AUTHINTERNALUSERS_{index}_PASS": password_hash for index in (0, 1)}
        settings |= {
            "MTX_RTSPADDRESS": f"127.0.0.1:{self.port}",
            "MTX_MOQ": "false",
            "MTX_LOGLEVEL": "error",
        }
        settings |= self.env_overrides
        arguments = [find_executable("mediamtx"), REPO_ROOT / "deploy/mediamtx.yml"]
        self.process = subprocess.Popen(arguments, env=os.environ | settings)
        wait_until(lambda: is_listening(self.port))

    def close(self):
        self.process.kill()
        self.process.wait()

    def make_url(self, path, user="recorder", password=PASSWORD):
        """Return the URL as a user would type it, with no percent-encoding."""
        return f"{self.scheme}://{user}:{password}@127.0.0.1:{self.port}/{path}"


@cache
def _render_cached_pair(index, size):
    return render_demo_pair(index, size)


def make_scene_renderer(is_thermal, size=(320, 256)):
    """Return a renderer of the demo scene. It follows the clock, so cameras stay in sync."""
    return lambda: _render_cached_pair(int(time.monotonic() * 30) % 50, size)[not is_thermal]


class RtspPublisher:
    """A fake IP camera. Replace `render_image` to change the scene, or set None to pause."""

    def __init__(self, server, path, render_image, fps=30, **encoder_options):
        self.url = server.make_url(path)
        self.render_image = render_image
        self.should_corrupt_packets = False
        self.frame_interval_scale = 1  # the real frame interval divided by the timestamp interval
        self.packets_to_drop = 0
        self._fps = fps
        self._encoder_options = X264_OPTIONS | encoder_options
        self._publish_url = add_credentials(server.make_url(path, "duskfuse"))
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        options = {"rtsp_transport": "tcp", "timeout": "2000000"}
        while not self._close_event.wait(0.05):
            with (
                suppress(av.FFmpegError),
                av.open(self._publish_url, "w", "rtsp", container_options=options) as container,
            ):
                self._publish_frames(container)

    def _publish_frames(self, container):
        stream = None
        deadline = time.monotonic()
        for index in itertools.count():
            deadline += self.frame_interval_scale / self._fps
            if self._close_event.wait(deadline - time.monotonic()):
                return
            render_image = self.render_image
            if not render_image or time.monotonic() > deadline + 0.1:
                continue
            frame = av.VideoFrame.from_ndarray(to_bgr(render_image()), format="bgr24")
            if stream is None:
                frame_rate = Fraction(self._fps).limit_denominator(10)
                stream = container.add_stream("libx264", frame_rate, self._encoder_options)
                context = stream.codec_context
                context.width, context.height = frame.width, frame.height
            if (context.width, context.height) != (frame.width, frame.height):
                return
            frame.pts = index
            for packet in stream.encode(frame):
                if self.should_corrupt_packets:
                    noise = np.random.default_rng(index).integers(4, 256, packet.size - 6, np.uint8)
                    packet.update(bytes(packet)[:6] + noise.tobytes())
                if self.packets_to_drop:
                    self.packets_to_drop -= 1
                else:
                    container.mux(packet)

    def close(self):
        self._close_event.set()
        self._thread.join()


class TcpProxy:
    """A proxy to `port` on loopback that can add delay, limit bandwidth and terminate TLS."""

    def __init__(self, port, tls=None):
        self.delay_seconds = 0.0  # added to data from the server
        self.paused_until = 0.0
        self.bytes_per_second = None
        self.client_bytes = b""  # the first 64 KiB that clients sent
        # If this returns bytes for a client's data, the proxy replies with them and disconnects.
        self.make_rejection = lambda data: None
        self._server_port = port
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def rewrite_url(self, url):
        return url.replace(f":{self._server_port}/", f":{self.port}/")

    def pause_forwarding(self, seconds):
        self.paused_until = time.monotonic() + seconds

    def _accept_clients(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
        ):
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(client, server_side=True) if self._tls else client as client:
                self._relay_data(client, server)

    def _relay_data(self, client, server):
        pending_chunks = deque()
        link_free_time = 0.0
        sockets = [client, server]
        while server in sockets or pending_chunks:
            for connection in select.select(sockets, [], [], 0.002 if pending_chunks else 0.5)[0]:
                data = connection.recv(65536)
                if connection is client and not data:
                    return
                if connection is client and (rejection := self.make_rejection(data)) is not None:
                    client.sendall(rejection)
                    return
                if connection is client:
                    self.client_bytes = (self.client_bytes + data)[:65536]
                    server.sendall(data)
                elif data:
                    pending_chunks.append((time.monotonic(), data))
                else:
                    sockets.remove(server)
            while pending_chunks:
                sent_at, data = pending_chunks[0]
                rate = self.bytes_per_second
                deadline = max(sent_at + self.delay_seconds, self.paused_until)
                deadline = max(deadline, link_free_time) + len(data) / rate if rate else deadline
                if deadline > time.monotonic():
                    break
                client.sendall(pending_chunks.popleft()[1])
                link_free_time = deadline

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def create_tls_context(directory, name, *options):
    """Write NAME.pem and NAME.key. Like a camera's, the certificate is self-signed for no host."""
    files = directory / f"{name}.pem", directory / f"{name}.key"
    request_options = (
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=IP Camera",
        *options,
    )
    arguments = [
        find_executable("openssl"),
        *request_options,
        "-out",
        files[0],
        "-keyout",
        files[1],
    ]
    subprocess.run(arguments, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    return context


class MqttBroker:
    """Mosquitto, and a subscriber to all topics whose session survives a broker restart.

    `acl` holds the rules for the user in `url`, and `config` additional lines of mosquitto.conf.
    """

    def __init__(self, directory, acl="topic #", config=""):
        self.port = find_free_port()
        self.url = f"mqtt://cam:{PASSWORD}@127.0.0.1:{self.port}"
        self._config_path = directory / "mosquitto.conf"
        self._acl_path = directory / "mosquitto.acl"
        password_path = directory / "mosquitto.passwords"
        password_path.touch(0o600)
        for user in ("cam", "monitor"):
            command = [find_executable("mosquitto_passwd"), "-b", password_path, user, PASSWORD]
            subprocess.run(command, check=True)
        self._config_path.write_text(
            f"user root\nlistener {self.port} 127.0.0.1\npassword_file {password_path}\n"
            f"acl_file {self._acl_path}\npersistence true\npersistence_location {directory}/\n"
            f"set_tcp_nodelay true\n{config}\n"
        )
        self._write_acl(acl)
        self.start()
        self._receive_messages("monitor")

    def _write_acl(self, acl):
        self._acl_path.write_text(f"user monitor\ntopic #\nuser cam\n{acl}\n")

    def set_acl(self, acl):
        self._write_acl(acl)
        self._process.send_signal(signal.SIGHUP)

    def start(self):
        self._process = subprocess.Popen(["/usr/sbin/mosquitto", "-c", self._config_path])
        wait_until(lambda: is_listening(self.port))

    def close(self):
        self._process.terminate()
        self._process.wait()

    @contextmanager
    def _connect_client(self, session_id=""):
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, session_id, not session_id)
        client.username_pw_set("monitor", PASSWORD)
        client.connect("127.0.0.1", self.port)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield client
        # This round trip makes the broker process every earlier packet. It would otherwise
        # redeliver the messages whose acknowledgements are lost when the socket closes.
        replies = []
        client.on_unsubscribe = lambda *arguments: replies.append(arguments)
        client.unsubscribe("unused")
        while not replies:
            assert client.loop() == mqtt.MQTT_ERR_SUCCESS
        client.disconnect()

    def _receive_messages(self, session_id=""):
        """Return the messages up to a marker. Without `session_id`, these are the retained ones."""
        messages = []
        with self._connect_client(session_id) as client:
            client.on_message = lambda _client, _data, message: messages.append(message)
            client.subscribe("#", qos=1)
            marker = uuid.uuid4().hex.encode()
            client.publish("marker", marker, qos=1)
            while not any(message.payload == marker for message in messages):
                assert client.loop() == mqtt.MQTT_ERR_SUCCESS
        return [message for message in messages if message.topic != "marker"]

    def read_all_messages(self):
        """Return the (topic, payload) of each message published since the previous read."""
        messages = self._receive_messages("monitor")
        return [
            (item.topic, item.payload.decode(errors="replace"))
            for item in messages
            if not item.retain
        ]

    def read_messages(self):
        """Return the events published since the previous read, each with its `topic`."""
        return [
            json.loads(payload) | {"topic": topic}
            for topic, payload in self.read_all_messages()
            if not re.fullmatch(r"duskfuse/[^/]*/(availability|zones/[^/]*)", topic)
        ]

    def read_retained(self):
        """Return the retained payload of each topic."""
        return {
            item.topic: item.payload.decode() for item in self._receive_messages() if item.retain
        }

    def publish_retained(self, topic, payload):
        with self._connect_client() as client:
            client.publish(topic, payload, qos=1, retain=True)


class CliProcess:
    """A duskfuse command in the background, with its log."""

    def __init__(self, *arguments, **options):
        self.log = ""
        self.process = subprocess.Popen(
            make_cli_command(*arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stdout:
            self.log += line

    def wait_for_log(self, pattern, timeout_seconds=40):
        wait_until(
            lambda: re.search(pattern, self.log) or self.process.poll() is not None, timeout_seconds
        )
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    @property
    def address(self):
        return self.wait_for_log(r"http://[\d.]+:\d+")[0]

    def stop(self, signal_number=signal.SIGINT):
        self.process.send_signal(signal_number)
        code = self.process.wait(10)
        self._reader.join()
        return code

    def close(self):
        self.stop(signal.SIGKILL)
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log)
