"""The client of systemd's `sd_notify` protocol."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    """Send `message` to `$NOTIFY_SOCKET` if it is set, without blocking or raising `OSError`."""
    if address := os.getenv("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            # A leading "@" denotes Linux's abstract socket namespace.
            socket_name = f"\0{address[1:]}" if address.startswith("@") else address
            client.sendto(message.encode(), socket.MSG_DONTWAIT, socket_name)
