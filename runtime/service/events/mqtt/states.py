"""The retained availability and zone topics of a rig."""

import json
import math
import time
from collections.abc import Callable

from paho.mqtt.client import MQTTMessage

from duskfuse.runtime.service.events.mqtt.connection import KEEPALIVE_SECONDS, Connection
from duskfuse.runtime.service.events.mqtt.topics import escape_topic_level
from duskfuse.runtime.service.events.payloads import (
    CLOSING_KINDS,
    EventPayload,
    ZoneStates,
)

ECHO_TIMEOUT_SECONDS = 1
MAX_RETAINED_ALARMS_PER_ZONE = 256
MAX_RETAINED_CLASS_LENGTH = 1000


def _parse_open_alarms(message: MQTTMessage, rig_name: str) -> list[EventPayload]:
    """Return the valid alarms in a retained zone state, which any client may have published."""
    try:
        alarms = json.loads(message.payload)["alarms"][:MAX_RETAINED_ALARMS_PER_ZONE]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
    return [
        alarm
        for alarm in alarms
        if isinstance(alarm, dict)
        and all(isinstance(alarm.get(key), str) for key in ("id", "kind", "zone"))
        and alarm["kind"] in CLOSING_KINDS
        and alarm.get("rig") == rig_name
        and escape_topic_level(alarm["zone"]) == message.topic.rpartition("/")[2]
        and isinstance(class_name := alarm.get("class", ""), str)
        and len(class_name) <= MAX_RETAINED_CLASS_LENGTH
    ]


class StatePublisher:
    """Keeps a rig's retained availability and zone topics current, across connections.

    Attributes:
        topic_prefix: `duskfuse/RIG`.
        is_readable: Whether the current connection receives these topics.
    """

    def __init__(self, rig_name: str, on_retained_alarm: Callable[[EventPayload], None]) -> None:
        self.topic_prefix = f"duskfuse/{escape_topic_level(rig_name)}"
        self.availability_topic = f"{self.topic_prefix}/availability"
        self.is_readable = False
        self._rig_name = rig_name
        self._on_retained_alarm = on_retained_alarm
        # Each zone topic that the broker may retain, with its payload if this connection sent it.
        self._retained_payloads: dict[str, str | None] = {}
        self._online_time = -math.inf
        self._is_subscribed = False

    def start_session(self, connection: Connection) -> None:
        """Publish `offline` on a new `connection`, and read the retained zone states."""
        self.is_readable = False
        self._online_time = -math.inf
        self._retained_payloads = dict.fromkeys(self._retained_payloads)
        topic_filters = f"{self.topic_prefix}/zones/+", self.availability_topic
        self._is_subscribed = all(map(connection.subscribe, topic_filters))
        # MQTT does not mark the last retained message, so the echo of this one does. Without an
        # echo, the ACL denies reading or writing, which a broker need not report.
        connection.publish(self.availability_topic, "offline", retain=True)
        deadline = time.monotonic() + ECHO_TIMEOUT_SECONDS
        self._process_messages(connection)
        while self._is_subscribed and not self.is_readable and time.monotonic() < deadline:
            connection.poll(0.05)
            self._process_messages(connection)

    def _process_messages(self, connection: Connection) -> None:
        while connection.messages:
            message = connection.messages.popleft()
            if message.topic == self.availability_topic:
                self.is_readable |= not message.retain
                if message.payload != b"online":
                    # The will of a previous connection can arrive after this one's `online`.
                    self._online_time = -math.inf
            elif message.retain:  # The flag is set only on messages that predate the subscription.
                self._retained_payloads.setdefault(message.topic, None)
                for alarm in reversed(_parse_open_alarms(message, self._rig_name)):
                    self._on_retained_alarm(alarm)

    def publish_states(self, connection: Connection, states: ZoneStates | None) -> None:
        """Publish the changes in `states`, and then `online`. None means not yet known."""
        self._process_messages(connection)
        if states is None:
            return
        payloads = {
            f"{self.topic_prefix}/zones/{escape_topic_level(name)}": json.dumps(state)
            for name, state in states.items()
        }
        for topic, payload in payloads.items():
            if self._retained_payloads.setdefault(topic, None) != payload:
                connection.publish(topic, payload, retain=True)
                self._retained_payloads[topic] = payload
        for topic in self._retained_payloads.keys() - payloads.keys():
            connection.publish(topic, "", retain=True)
            del self._retained_payloads[topic]
        # Without read access a late will is undetectable, so `online` is repeated.
        repeat_interval_seconds = math.inf if self.is_readable else KEEPALIVE_SECONDS
        if time.monotonic() - self._online_time >= repeat_interval_seconds:
            connection.publish(self.availability_topic, "online", retain=True)
            self._online_time = time.monotonic()
