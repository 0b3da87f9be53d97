import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import cv2
import numpy as np
import pytest

from duskfuse import InputError
from duskfuse.runtime.service.events import writers
from duskfuse.runtime.service.events.mqtt import connection as mqtt_connection
from duskfuse.runtime.service.events.mqtt import writer as mqtt_writer
from duskfuse.runtime.service.events.mqtt.writer import MqttEventWriter
from duskfuse.runtime.service.events.payloads import RESTART_REASON, make_closing_event
from duskfuse.runtime.service.events.writers import JsonLinesEventWriter, close_writers
from tests.helpers import make_cli_command, run_cli, wait_until, write_video
from tests.servers import (
    PASSWORD,
    CliProcess,
    MqttBroker,
    TcpProxy,
    create_tls_context,
    find_free_port,
    send_request,
)

AVAILABILITY_TOPIC = "duskfuse/gate/availability"
DRIVE_TOPIC = "duskfuse/gate/zones/drive"
EVENT_TOPIC = "duskfuse/gate/events"
UNSUPPORTED_VERSION_CONNACK = b"\x20\x02\x00\x01"
NOT_AUTHORIZED_CONNACK = b"\x20\x02\x00\x05"


@pytest.fixture
def broker(add_cleanup, tmp_path):
    return add_cleanup(MqttBroker(tmp_path))


@pytest.fixture
def open_writer(broker, add_cleanup):
    """Return a function that opens an MQTT writer, which is closed before `broker` is."""

    def open_mqtt_writer(url=broker.url, rig_name="gate"):
        return add_cleanup(MqttEventWriter(url, rig_name, None, None))

    return open_mqtt_writer


@pytest.fixture
def proxy(broker, add_cleanup):
    proxy = add_cleanup(TcpProxy(broker.port))
    proxy.url = proxy.rewrite_url(f"{broker.url}/")
    return proxy


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(writers, "RETRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(mqtt_writer, "MIN_STATE_RETRY_DELAY_SECONDS", 0.1)


def make_alarm(event_id, **overrides):
    alarm = {"id": event_id, "kind": "entered", "rig": "gate", "zone": "drive", "time": 1.0}
    return alarm | {"count": 1, "class": "person"} | overrides


def make_zone_state(*alarms):
    return {"state": "watching", "reason": None, "alarms": list(alarms)}


def get_closing_id(alarm):
    return make_closing_event(alarm, RESTART_REASON)["id"]


def read_event_ids(broker):
    return [event["id"] for event in broker.read_messages()]


def wait_for_availability(broker, expected):
    wait_until(lambda: broker.read_retained().get(AVAILABILITY_TOPIC) == expected)


def is_mqtt5_connect(data):
    return b"\x00\x04MQTT\x05" in data


def test_file_writer_queues_events_during_an_outage_and_terminates_a_truncated_line(tmp_path):
    path = tmp_path / "missing/events.jsonl"
    writer = JsonLinesEventWriter(path)
    writer({"n": 1})
    wait_until(lambda: not writer.get_status()["up"])
    staging_directory = tmp_path / "staging"
    staging_directory.mkdir()
    (staging_directory / path.name).write_text('{"trunc')
    staging_directory.rename(path.parent)
    writer({"n": "\n"})
    assert writer.close() == 0
    assert path.read_text().splitlines() == ['{"trunc', '{"n": 1}', '{"n": "\\n"}']


def test_camera_events_are_delivered_after_a_broker_outage(cameras, add_cleanup, tmp_path):
    broker = add_cleanup(MqttBroker(tmp_path))
    sources = "--cam0", cameras[0].url, "--cam1", cameras[1].url, "--registered"
    process = add_cleanup(CliProcess("stream", *sources, "--out=web:0", "--events", broker.url))
    wait_until(lambda: send_request(process.address, "/healthz")[0] == 200)

    def fetch_json(path):
        return json.loads(send_request(process.address, path)[1])

    broker.close()
    wait_until(lambda: any("mqtt" in fault for fault in fetch_json("/healthz")["rig"]["faults"]))
    assert fetch_json("/healthz")["rig"]["fusing"]

    render_image = cameras[0].render_image
    pause_time = time.time()
    cameras[0].render_image = None
    wait_until(lambda: fetch_json("/status")[0]["events"])
    cameras[0].render_image = render_image
    resume_time = time.time()
    broker.start()
    events = []

    def has_received_both_events():
        events.extend(broker.read_messages())
        return len(events) > 1

    wait_until(has_received_both_events)
    assert [event["kind"] for event in events] == ["camera_fault", "camera_ok"]
    for event in events:
        assert (event["camera"], event["zone"]) == ("ir", None)
        assert event["topic"] == "duskfuse/rig/events"
    # The timestamp is that of the fault, and not that of the delivery.
    assert pause_time < events[0]["time"] < resume_time
    assert events[0]["reason"]
    assert process.stop() == 0
    assert PASSWORD not in process.log


def test_rejected_credentials_are_logged_and_undelivered_events_fail_the_run(
    pedestrian_command, add_cleanup, tmp_path
):
    url = add_cleanup(MqttBroker(tmp_path)).url.replace(PASSWORD, "Zq9")
    command = make_cli_command(*pedestrian_command, "--events", url)
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Zq9" not in result.stderr
    assert "Check the user name" in result.stderr
    assert '"kind": "entered"' in result.stderr
    assert "2 event(s) were never delivered" in result.stderr


@pytest.mark.parametrize("certificate_name", ["broker", "other"])
def test_mqtts_publishes_only_if_the_broker_has_the_configured_certificate(
    pedestrian_command, add_cleanup, tmp_path, certificate_name
):
    broker = add_cleanup(MqttBroker(tmp_path))
    tls_proxy = add_cleanup(TcpProxy(broker.port, create_tls_context(tmp_path, "broker")))
    create_tls_context(tmp_path, "other")
    url = tls_proxy.rewrite_url(f"{broker.url}/gate").replace("mqtt", "mqtts")
    certificate_path = tmp_path / f"{certificate_name}.pem"
    command = make_cli_command(
        *pedestrian_command, "--events", url, "--out-certificate", certificate_path
    )
    result = subprocess.run(command, capture_output=True, text=True)
    event_kinds = [event["kind"] for event in broker.read_messages()]
    if certificate_name == "broker":
        assert (result.returncode, event_kinds) == (0, ["entered", "left"])
    else:
        assert (result.returncode, event_kinds) == (1, [])
        assert "certificate" in result.stderr


def test_writer_reports_any_exception_and_recovers(tmp_path, monkeypatch, short_intervals):
    def raise_value_error(_descriptor):
        raise ValueError("cannot reach mqtt://cam:Zq9@host")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_value_error)
        writer = JsonLinesEventWriter(tmp_path / "events.jsonl")
        writer({"n": 1})
        reason = wait_until(lambda: writer.get_status()["reason"])
    assert reason == "ValueError: cannot reach mqtt:***@host"
    assert writer.close() == 0


def test_close_flushes_writers_concurrently_and_logs_late_events(tmp_path, monkeypatch, caplog):
    class RendezvousWriter(JsonLinesEventWriter):
        def _disconnect(self):
            barrier.wait(30)
            disconnected_writers.append(self)

    monkeypatch.setattr(writers, "CLOSE_TIMEOUT_SECONDS", 10)
    barrier = threading.Barrier(3)
    disconnected_writers = []
    all_writers = [RendezvousWriter(tmp_path / f"{index}.jsonl") for index in range(3)]
    for writer in all_writers:
        writer({"n": 1})
    assert close_writers(all_writers) == 0
    assert len(disconnected_writers) == 3
    assert not barrier.broken
    all_writers[0]({"n": 2})
    assert f'Not sent to {tmp_path}/0.jsonl: {{"n": 2}}' in caplog.text


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("localhost..", "host name"),
        (f"{'a' * 64}.localhost", "host name"),
        ("127.0.0.1:99999", "port"),
        ("127.0.0.1/a%09b", "topic"),
        ("127.0.0.1/a/+", "topic"),
    ],
)
def test_invalid_mqtt_url_is_rejected(address, expected):
    with pytest.raises(InputError, match=f"MQTT {expected} in --events"):
        MqttEventWriter(f"mqtt://{address}", "gate", None, None)


def test_states_are_retained_before_online_and_final_at_close(broker, open_writer):
    broker.publish_retained(AVAILABILITY_TOPIC, "online")
    broker.publish_retained("duskfuse/gate/zones/removed", json.dumps(make_zone_state()))
    broker.publish_retained("duskfuse/yard/zones/other", "{}")
    broker.read_all_messages()
    writer = open_writer()
    writer({"id": "first"})
    wait_until(lambda: writer.get_status()["written"])
    writer.set_zone_states({"drive": make_zone_state()})
    wait_for_availability(broker, "online")
    assert broker.read_all_messages() == [
        (AVAILABILITY_TOPIC, "offline"),
        (EVENT_TOPIC, '{"id": "first"}'),
        (DRIVE_TOPIC, json.dumps(make_zone_state())),
        ("duskfuse/gate/zones/removed", ""),
        (AVAILABILITY_TOPIC, "online"),
    ]
    assert writer.get_status()["reason"] is None

    final_state = {"state": "blind", "reason": "stopped", "alarms": []}
    writer.set_zone_states({"roof": final_state})
    assert writer.close() == 0
    assert broker.read_retained() == {
        AVAILABILITY_TOPIC: "offline",
        "duskfuse/gate/zones/roof": json.dumps(final_state),
        "duskfuse/yard/zones/other": "{}",
    }


def test_reconnect_publishes_only_the_latest_states_and_keeps_alarms_open(
    broker, proxy, open_writer, short_intervals
):
    writer = open_writer(proxy.url)
    ended, active = make_alarm("ended"), make_alarm("active", kind="hot")
    writer(ended)
    writer.set_zone_states({"drive": make_zone_state(ended, active), "roof": make_zone_state()})
    wait_for_availability(broker, "online")

    proxy.make_rejection = lambda data: b""
    writer({"id": "left"})
    wait_for_availability(broker, "offline")
    wait_until(lambda: not writer.get_status()["up"])
    for state in make_zone_state(), make_zone_state(active):
        writer.set_zone_states({"drive": state, "roof": make_zone_state()})
    broker.read_all_messages()
    proxy.make_rejection = lambda data: None
    wait_for_availability(broker, "online")
    assert [item for item in broker.read_all_messages() if item[0] != AVAILABILITY_TOPIC] == [
        (EVENT_TOPIC, '{"id": "left"}'),
        (DRIVE_TOPIC, json.dumps(make_zone_state(active))),
        ("duskfuse/gate/zones/roof", json.dumps(make_zone_state())),
    ]


@pytest.mark.parametrize("acl", ["topic #", "topic write #"])
def test_online_is_restored_after_a_late_will(
    broker, open_writer, short_intervals, monkeypatch, acl
):
    monkeypatch.setattr(mqtt_connection, "KEEPALIVE_SECONDS", 2)
    broker.set_acl(acl)
    writer = open_writer()
    writer.set_zone_states({})
    wait_for_availability(broker, "online")
    broker.publish_retained(AVAILABILITY_TOPIC, "offline")
    wait_for_availability(broker, "online")


def test_retained_alarms_are_closed_once_and_before_new_events(
    broker, proxy, open_writer, short_intervals
):
    first, second, in_file = (make_alarm(name) for name in ("first", "second", "in file"))
    broker.publish_retained(DRIVE_TOPIC, json.dumps(make_zone_state(first, second, in_file)))
    proxy.make_rejection = lambda data: b""
    writer = open_writer(proxy.url)
    writer(make_closing_event(in_file, RESTART_REASON))
    writer({"id": "new"})
    proxy.make_rejection = lambda data: None
    wait_until(lambda: writer.get_status()["written"] >= 4)
    writer(make_closing_event(first, RESTART_REASON))
    assert writer.close() == 0
    assert read_event_ids(broker) == [*map(get_closing_id, (first, second, in_file)), "new"]


def test_invalid_retained_states_are_cleared_without_events(broker, open_writer):
    invalid_states = b"\xff", "[" * 100_000, "[]", "1", '{"alarms": {}}', '{"alarms": "a"}', "{}"
    for index, payload in enumerate(invalid_states):
        broker.publish_retained(f"duskfuse/gate/zones/{index}", payload)
    invalid_fields = [("kind", "left"), ("kind", []), ("id", None), ("rig", "yard")]
    invalid_fields += [("zone", "roof"), ("zone", 1), ("class", {}), ("class", "a" * 5000)]
    alarms = [make_alarm(str(field), **dict([field])) for field in invalid_fields]
    valid = make_alarm("valid")
    broker.publish_retained(DRIVE_TOPIC, json.dumps(make_zone_state(None, {}, *alarms, valid)))
    writer = open_writer()
    writer.set_zone_states({})
    assert writer.close() == 0
    assert broker.read_retained() == {AVAILABILITY_TOPIC: "offline"}
    assert read_event_ids(broker) == [get_closing_id(valid)]


@pytest.mark.parametrize(
    ("rig_name", "event_level", "state_level"),
    [
        ("north gate é", "north gate é", "north gate é"),
        ("a/b+#%", "a/b__%", "a%2Fb%2B%23%25"),
        ("a\tb", "a%09b", "a%09b"),
        ("", "", ""),
    ],
)
def test_any_name_gives_a_valid_and_distinct_topic(
    broker, open_writer, rig_name, event_level, state_level
):
    zone_names = ["", "a/b", "a%2Fb", "a_b", "+", "#", "\0", "\x7f", "\x85", "\ud800", "\ufdd0"]
    zone_names += ["\U0001ffff", "é" * 70_000, "é" * 70_001]
    writer = open_writer(rig_name=rig_name)
    writer.set_zone_states({name: make_zone_state() for name in zone_names})
    writer({"id": "first"})
    assert writer.close() == 0
    assert broker.read_messages() == [{"id": "first", "topic": f"duskfuse/{event_level}/events"}]
    retained = broker.read_retained()
    assert retained.pop(f"duskfuse/{state_level}/availability") == "offline"
    parent_topics = [topic.rpartition("/")[0] for topic in retained]
    assert parent_topics == [f"duskfuse/{state_level}/zones"] * len(zone_names)


def test_denied_event_is_a_fault_until_the_acl_allows_it(add_cleanup, tmp_path, short_intervals):
    broker = add_cleanup(MqttBroker(tmp_path, f"topic {AVAILABILITY_TOPIC}"))
    writer = add_cleanup(MqttEventWriter(broker.url, "gate", None, None))
    writer({"id": "first"})
    wait_until(lambda: not writer.get_status()["up"])
    writer.set_zone_states({})
    wait_for_availability(broker, "online")
    status = writer.get_status()
    assert status["written"] == 0
    assert "(Not authorized). Check its ACL" in status["reason"]
    broker.set_acl("topic #")
    assert writer.close() == 0
    assert read_event_ids(broker) == ["first"]


def assert_events_flow_with_state_warning(broker, writer, caplog):
    writer.set_zone_states({"drive": make_zone_state()})
    writer({"id": "first"})
    wait_until(lambda: "read and write duskfuse/gate/#" in str(writer.get_status()["reason"]))
    writer({"id": "second"})
    wait_until(lambda: writer.get_status()["written"] == 2)
    assert read_event_ids(broker) == ["first", "second"]
    assert writer.get_status()["up"]
    assert "Cannot send events" not in caplog.text
    assert caplog.text.count("read and write duskfuse/gate/#") == 1


@pytest.mark.parametrize(
    ("acl", "supports_mqtt5"),
    [
        (f"topic write {EVENT_TOPIC}", True),
        (f"topic write {EVENT_TOPIC}", False),
        (f"topic write {EVENT_TOPIC}\ntopic {AVAILABILITY_TOPIC}", True),
        ("topic write #", True),
    ],
)
def test_acl_for_state_topics_is_reported_and_does_not_block_events(
    add_cleanup, tmp_path, short_intervals, caplog, acl, supports_mqtt5
):
    broker = add_cleanup(MqttBroker(tmp_path, acl))
    proxy = add_cleanup(TcpProxy(broker.port))
    if not supports_mqtt5:
        proxy.make_rejection = lambda data: (
            UNSUPPORTED_VERSION_CONNACK if is_mqtt5_connect(data) else None
        )
    writer = add_cleanup(MqttEventWriter(proxy.rewrite_url(f"{broker.url}/"), "gate", None, None))
    assert_events_flow_with_state_warning(broker, writer, caplog)


@pytest.mark.parametrize(
    ("denied_bytes", "reply"),
    [(b"offline", NOT_AUTHORIZED_CONNACK), (b"zones/+", b""), (b"zones/drive", b"")],
    ids=["will", "subscription", "state"],
)
def test_broker_that_disconnects_on_denial_gets_events_and_later_states(
    broker, proxy, open_writer, short_intervals, caplog, denied_bytes, reply
):
    def make_rejection(data):
        if is_mqtt5_connect(data):
            return UNSUPPORTED_VERSION_CONNACK
        return reply if denied_bytes in data else None

    proxy.make_rejection = make_rejection
    writer = open_writer(proxy.url)
    assert_events_flow_with_state_warning(broker, writer, caplog)
    assert broker.read_retained().get(AVAILABILITY_TOPIC) != "online"
    proxy.make_rejection = lambda data: None
    wait_for_availability(broker, "online")
    wait_until(lambda: writer.get_status()["reason"] is None)


def test_broker_without_retained_messages_gets_events(add_cleanup, tmp_path, caplog):
    broker = add_cleanup(MqttBroker(tmp_path, config="retain_available false"))
    writer = add_cleanup(MqttEventWriter(broker.url, "gate", None, None))
    assert_events_flow_with_state_warning(broker, writer, caplog)


@pytest.mark.parametrize("reply", [UNSUPPORTED_VERSION_CONNACK, b"\x20\x02\x00\x02", b""])
def test_falls_back_to_mqtt_311(broker, proxy, open_writer, reply):
    proxy.make_rejection = lambda data: reply if is_mqtt5_connect(data) else None
    writer = open_writer(proxy.url)
    writer.set_zone_states({"drive": make_zone_state()})
    writer({"id": "first"})
    assert writer.close() == 0
    assert read_event_ids(broker) == ["first"]
    assert broker.read_retained().keys() == {AVAILABILITY_TOPIC, DRIVE_TOPIC}


def test_one_failed_handshake_does_not_disable_reason_codes(add_cleanup, tmp_path):
    broker = add_cleanup(MqttBroker(tmp_path, f"topic {AVAILABILITY_TOPIC}"))
    proxy = add_cleanup(TcpProxy(broker.port))
    rejections = iter([b""])
    proxy.make_rejection = lambda data: next(rejections, None)
    writer = add_cleanup(MqttEventWriter(proxy.rewrite_url(f"{broker.url}/"), "gate", None, None))
    writer({"id": "first"})
    wait_until(lambda: "Not authorized" in str(writer.get_status()["reason"]))
    broker.set_acl("topic #")


def test_unresponsive_broker_is_a_fault_after_one_timeout(add_cleanup, monkeypatch):
    monkeypatch.setattr(mqtt_connection, "RESPONSE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(writers, "RETRY_INTERVAL_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"mqtt://127.0.0.1:{listener.getsockname()[1]}"
        writer = add_cleanup(MqttEventWriter(url, "gate", None, None))
        assert "no response" in wait_until(lambda: writer.get_status()["reason"])
        listener.setblocking(False)
        listener.accept()[0].close()
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture
def start_alarm_process(pedestrian_command, add_cleanup, tmp_path):
    """Return a function that starts `duskfuse stream`, and waits until its alarm is active."""
    image = np.zeros((192, 320, 3), np.uint8)
    cv2.rectangle(image, (150, 80), (170, 150), (0, 0, 255), -1)
    thermal_path = write_video(tmp_path / "ir.mp4", [image[..., 0]] * 300, fps=5)
    visible_path = write_video(tmp_path / "vi.mp4", [image] * 300, fps=5)

    def start_process(destination, **options):
        arguments = "--cam0", thermal_path, "--cam1", visible_path, "--out=web:0"
        process = add_cleanup(
            CliProcess(*pedestrian_command, *arguments, "--events", destination, **options)
        )
        wait_until(lambda: b'"entered"' in send_request(process.address, "/status")[1])
        return process

    return start_process


def test_sigkill_publishes_offline_and_the_next_run_closes_the_alarm(
    broker, start_alarm_process, pedestrian_command
):
    process = start_alarm_process(broker.url)
    events = wait_until(broker.read_messages)
    wait_until(lambda: events[0]["id"] in broker.read_retained().get(DRIVE_TOPIC, ""))
    wait_for_availability(broker, "online")
    process.stop(signal.SIGKILL)
    wait_for_availability(broker, "offline")

    run_cli(*pedestrian_command, "--events", broker.url)
    events += broker.read_messages()
    assert [event["kind"] for event in events] == ["entered", "left", "entered", "left"]
    assert (events[1]["id"], events[1]["reason"]) == (get_closing_id(events[0]), RESTART_REASON)
    assert json.loads(broker.read_retained()[DRIVE_TOPIC])["alarms"] == []


def test_repeated_sighup_delivers_queued_events(broker, proxy, start_alarm_process):
    proxy.make_rejection = lambda data: b""
    # The test itself may run under nohup.
    reset_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    process = start_alarm_process(proxy.url, preexec_fn=reset_sighup)
    process.process.send_signal(signal.SIGHUP)
    wait_until(lambda: b'"left"' in send_request(process.address, "/status")[1])
    process.process.send_signal(signal.SIGHUP)
    proxy.make_rejection = lambda data: None
    process.process.wait(30)
    assert [event["kind"] for event in broker.read_messages()] == ["entered", "left"]


def test_second_sigint_logs_queued_events(start_alarm_process):
    process = start_alarm_process(f"mqtt://127.0.0.1:{find_free_port()}")
    process.process.send_signal(signal.SIGINT)
    wait_until(lambda: b'"left"' in send_request(process.address, "/status")[1])
    assert process.stop() == 130
    assert re.findall(r'Not sent to .*"kind": "(\w+)"', process.log) == ["entered", "left"]
    assert "Traceback" not in process.log


def test_sighup_stays_ignored_under_nohup():
    script = (
        "import click, signal\n"
        "from duskfuse.runtime.commands.entry_point import run_entry_point\n"
        "run_entry_point(click.Command('a', callback=lambda: signal.raise_signal(signal.SIGHUP)))"
    )
    assert subprocess.run(["nohup", sys.executable, "-c", script]).returncode == 0
