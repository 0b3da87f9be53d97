"""A blocking MQTT connection that reports the broker's reason codes."""

import secrets
import time
from collections import deque
from typing import NamedTuple

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from duskfuse.runtime.core import tls
from duskfuse.runtime.service.events.writers import describe_error

KEEPALIVE_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 10


class Broker(NamedTuple):
    """A broker's host and port, and the user name and password if there are any."""

    address: tuple[str, int]
    credentials: list[str]
    tls_config: tls.TlsConfig | None


class HandshakeError(OSError):
    """The broker accepted the socket, but not the CONNECT packet."""


class _CredentialsError(HandshakeError):
    """The broker rejected the user. Some brokers also report a denied will this way."""


class PublishRejectedError(OSError):
    """The broker rejected one message, and the connection is still usable."""


class Connection:
    """A blocking MQTT connection, whose will is a retained `offline` on `will_topic`, if set.

    Attributes:
        messages: The received messages, oldest first. The caller removes them.
    """

    def __init__(
        self, broker: Broker, protocol: MQTTProtocolVersion, will_topic: str | None
    ) -> None:
        # The callbacks must not reference `self`, because a cycle would delay closing sockets.
        messages: deque[MQTTMessage] = deque()
        codes: dict[int, ReasonCode] = {}  # By packet identifier, which is 0 only for CONNACK.
        # Every broker must accept 23 alphanumeric characters.
        client_id = f"duskfuse{secrets.token_hex(7)}"
        client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol)
        client.on_connect = lambda _client, _data, _flags, code, _props: codes.update({0: code})
        client.on_publish = lambda _client, _data, mid, code, _props: codes.update({mid: code})
        client.on_subscribe = lambda _client, _data, mid, granted, _props: codes.update(
            {mid: granted[0]}
        )
        client.on_message = lambda _client, _data, message: messages.append(message)
        self.messages = messages
        self._reason_codes = codes
        self._client = client
        if broker.credentials:
            client.username_pw_set(*broker.credentials)
        if broker.tls_config:
            client.tls_set_context(broker.tls_config.create_ssl_context())
        if will_topic:
            client.will_set(will_topic, "offline", qos=1, retain=True)
        client.connect(*broker.address, keepalive=KEEPALIVE_SECONDS)
        try:
            code = self._wait_for_reason_code(0)
        except Exception as error:  # paho also raises if it cannot decode an older CONNACK.
            self.abort()
            if isinstance(error, TimeoutError):
                raise  # Each fallback would delay the report of the outage by another timeout.
            if 0 not in codes:
                raise HandshakeError(
                    f"{describe_error(error)}. Check the port, and whether it requires mqtts://"
                ) from error
            code = codes[0]
        if code.is_failure:
            message = f"the broker rejected the connection ({code})"
            if str(code) in ("Not authorized", "Bad user name or password"):
                raise _CredentialsError(f"{message}. Check the user name and the password")
            raise HandshakeError(f"{message}. Check the broker's log")

    def publish(self, topic: str, payload: str, retain: bool = False) -> None:
        """Publish at QoS 1 and wait for the acknowledgement, or raise `OSError`."""
        code = self._wait_for_reason_code(self._client.publish(topic, payload, 1, retain).mid)
        if code.is_failure:
            # The message omits `topic`, which in a mistyped URL may be part of the password.
            raise PublishRejectedError(
                f"the broker rejected the message ({code}). Check its ACL and its limits"
            )

    def subscribe(self, topic_filter: str) -> bool:
        """Subscribe at QoS 0 and return whether the broker granted it, or raise `OSError`."""
        _, packet_id = self._client.subscribe(topic_filter)
        return not self._wait_for_reason_code(packet_id or 0).is_failure

    def poll(self, timeout_seconds: float) -> None:
        """Read at most one packet and send a keepalive if it is due, or raise `OSError`."""
        if self._client.loop(timeout_seconds):
            raise OSError("the connection was lost")

    def _wait_for_reason_code(self, packet_id: int) -> ReasonCode:
        deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
        while packet_id not in self._reason_codes:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no response within {RESPONSE_TIMEOUT_SECONDS} s")
            self.poll(0.05)
        return self._reason_codes.pop(packet_id)

    def disconnect(self) -> None:
        """Send DISCONNECT, so that the broker discards the will."""
        self._client.disconnect()

    def abort(self) -> None:
        """Close the socket, so that the broker publishes the will."""
        if connection_socket := self._client.socket():
            connection_socket.close()


def connect_broker(broker: Broker, will_topic: str | None) -> Connection:
    """Connect with MQTT 5, which reports denied messages, or else with 3.1.1."""
    try:
        return Connection(broker, MQTTProtocolVersion.MQTTv5, will_topic)
    except _CredentialsError:
        raise
    except HandshakeError:
        fallback = Connection(broker, MQTTProtocolVersion.MQTTv311, will_topic)
    try:
        # The first attempt may have failed only because the broker was starting.
        connection = Connection(broker, MQTTProtocolVersion.MQTTv5, will_topic)
    except OSError:
        return fallback
    fallback.disconnect()
    return connection
