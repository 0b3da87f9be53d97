"""The MQTT event writer, which also publishes a rig's availability and zone states."""

import json
import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from duskfuse.runtime.core import tls, urls
from duskfuse.runtime.core.backoff import ExponentialBackoff
from duskfuse.runtime.core.errors import InputError
from duskfuse.runtime.service.events.mqtt.connection import (
    Broker,
    Connection,
    HandshakeError,
    PublishRejectedError,
    connect_broker,
)
from duskfuse.runtime.service.events.mqtt.states import StatePublisher
from duskfuse.runtime.service.events.mqtt.topics import (
    MAX_TOPIC_BYTES,
    is_valid_topic,
    make_default_event_topic,
)
from duskfuse.runtime.service.events.payloads import (
    RESTART_REASON,
    EventPayload,
    ZoneStates,
    make_closing_event,
)
from duskfuse.runtime.service.events.writers import EventWriter, describe_error

log = logging.getLogger(__name__)

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
MIN_STATE_RETRY_DELAY_SECONDS = 1
MAX_STATE_RETRY_DELAY_SECONDS = 60


class MqttEventWriter(EventWriter):
    """Publishes events at QoS 1, and the rig's availability and zone states as retained messages.

    A broker may deny the will, a subscription or a state topic by closing the connection. After
    any such failure the writer reconnects for events only, and retries the rest with backoff.

    Args:
        url: An `mqtt://` or `mqtts://` URL. Its path is the topic of the events.
        rig_name: The name in the state topics, and in the default topic `duskfuse/RIG/events`.
        password: The broker password, as an alternative to one in `url`.
        certificate_path: The broker's certificate, if it is self-signed.

    Raises:
        InputError: The host name, the port or the topic is invalid.
    """

    def __init__(
        self, url: str, rig_name: str, password: str | None, certificate_path: Path | None
    ) -> None:
        scheme, credentials, host, path = urls.parse_url(urls.add_credentials(url, None, password))
        self._event_topic = unquote(path.lstrip("/")) or make_default_event_topic(rig_name)
        # No error quotes its value, which in a mistyped URL may be part of the password.
        try:
            address = urlsplit(f"//{host}")
            hostname, port = str(address.hostname), address.port or DEFAULT_PORTS[scheme]
            hostname.encode("idna")
        except UnicodeError:
            raise InputError(
                "The MQTT host name in --events (events) is invalid. Each label between its dots "
                "must have 1 to 63 characters."
            ) from None
        except ValueError:
            raise InputError("The MQTT port in --events (events) must be 1 to 65535.") from None
        if not is_valid_topic(self._event_topic):
            raise InputError(
                "The MQTT topic in --events (events) is invalid. Remove any wildcard (+ or #) and "
                f"control character, and keep it within {MAX_TOPIC_BYTES} bytes."
            )
        self._broker = Broker(
            (hostname, port),
            list(map(unquote, credentials.split(":"))) if credentials else [],
            tls.TlsConfig(certificate_path) if scheme == "mqtts" else None,
        )
        self._connection: Connection | None = None
        self._zone_states: ZoneStates | None = None
        self._state_publisher = StatePublisher(rig_name, self._close_retained_alarm)
        self._state_error: str | None = None  # If set, the connection is for events only.
        self._state_warning: str | None = None
        self._state_retry_time = 0.0
        self._state_backoff = ExponentialBackoff(
            MIN_STATE_RETRY_DELAY_SECONDS, MAX_STATE_RETRY_DELAY_SECONDS
        )
        super().__init__(urls.redact_url(url))

    def set_zone_states(self, states: ZoneStates) -> None:
        self._zone_states = json.loads(json.dumps(states))  # The caller may modify `states`.
        self._wake_worker()

    def get_status(self) -> dict[str, Any]:
        """Also return a failure of the state topics as `reason`. It does not clear `up`."""
        status = super().get_status()
        return status | {"reason": status["reason"] or self._state_warning}

    def _close_retained_alarm(self, alarm: EventPayload) -> None:
        """Queue the closing event of `alarm` before all others, unless this run opened it."""
        states = self._zone_states or {}
        active_ids = {active["id"] for state in states.values() for active in state["alarms"]}
        with self._lock:
            if alarm["id"] not in active_ids and alarm["id"] not in self._recent_ids:
                event = make_closing_event(alarm, RESTART_REASON)
                self._queue_event(event, self._pending_lines.appendleft)

    def _update_destination(self) -> None:
        if self._state_error and time.monotonic() > self._state_retry_time:
            if self._connection:
                self._connection.disconnect()
            self._connection = self._state_error = None
        connection = self._connection = self._connection or self._connect()
        try:
            connection.poll(0)
            # Events go first, so that an alarm stays in its zone's state until it is closed.
            self._deliver_pending_lines(partial(connection.publish, self._event_topic))
        except PublishRejectedError:
            self._publish_states(connection)
            raise
        except Exception:
            connection.abort()
            self._connection = None
            raise
        self._publish_states(connection)

    def _connect(self) -> Connection:
        """Connect for the state topics if possible, and otherwise for events only."""
        state_error = None
        if not self._state_error:
            try:
                connection = connect_broker(self._broker, self._state_publisher.availability_topic)
            except HandshakeError:
                state_error = "the broker rejected a connection with a last will"
            else:
                try:
                    self._state_publisher.start_session(connection)
                    return connection
                except Exception as error:
                    connection.abort()
                    state_error = describe_error(error)
        try:
            connection = connect_broker(self._broker, None)
        except Exception:
            self._state_error = None  # The cause was an outage, and not the state topics.
            raise
        if state_error:
            self._suspend_states(state_error)
        return connection

    def _suspend_states(self, state_error: str) -> None:
        self._state_error = state_error
        self._state_retry_time = time.monotonic() + self._state_backoff.get_next_delay(None)

    def _publish_states(self, connection: Connection) -> None:
        publisher = self._state_publisher
        if self._state_error:
            self._set_state_warning(f"availability and zone states fail: {self._state_error}")
            return
        try:
            publisher.publish_states(connection, self._zone_states)
        except Exception as error:
            connection.abort()
            self._connection = None
            self._suspend_states(describe_error(error))
            self._wake_worker()
            return
        self._state_backoff.reset()
        self._set_state_warning(
            None
            if publisher.is_readable
            else "the broker does not return availability and zone states, so it may be "
            "discarding them, and alarms are not closed after a crash"
        )

    def _set_state_warning(self, cause: str | None) -> None:
        topic_filter = f"{self._state_publisher.topic_prefix}/#"
        warning = cause and f"{cause}. Allow this user to read and write {topic_filter}"
        if warning and warning != self._state_warning:
            log.warning("On %s, %s. This does not block events.", self.name, warning)
        elif self._state_warning and not warning:
            log.info("Sending availability and zone states to %s again", self.name)
        self._state_warning = warning

    def _disconnect(self) -> None:
        if connection := self._connection:
            with suppress(OSError):  # In that case, the will says `offline`.
                if not self._state_error:
                    topic = self._state_publisher.availability_topic
                    connection.publish(topic, "offline", retain=True)
                connection.disconnect()
            connection.abort()
