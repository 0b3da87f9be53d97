"""Network cameras and servers: FFmpeg connection options and diagnosis of connection errors."""

import re
import socket
import ssl
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import av

from duskfuse.runtime.core import tls, urls
from duskfuse.runtime.core.errors import AuthenticationError, InputError, summarize_error

DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443}
RESPONSE_TIMEOUT_SECONDS = 4
MAX_RESPONSE_BYTES = 8192


class Endpoint:
    """An RTSP or HTTP endpoint.

    Args:
        url: The URL as the user typed it. Its credentials may be unescaped.
        user: Overrides the user name in `url`.
        password: Overrides the password in `url`.
        certificate: A PEM certificate to trust instead of the system's CAs.

    Attributes:
        url: The URL for FFmpeg. It contains the credentials and must not be logged.
        name: The redacted URL, for messages.
        ffmpeg_options: FFmpeg's TLS options.

    Raises:
        InputError: `url` or `certificate` is invalid, or `certificate` is set for a non-TLS URL.
    """

    def __init__(
        self, url: str, user: str | None, password: str | None, certificate: Path | None
    ) -> None:
        self.url = urls.add_credentials(url, user, password)
        self.name = urls.redact_url(url)
        self._scheme, _, self._host, self._path_and_query = urls.parse_url(self.url)
        if certificate and self._scheme not in tls.SCHEMES:
            raise InputError(
                f"{self.name} is not encrypted, so the certificate {certificate} would be ignored. "
                "Use rtsps:// or https://."
            )
        self._tls_config = tls.TlsConfig(certificate)
        self.ffmpeg_options = self._tls_config.get_ffmpeg_options()

    def connect(self) -> socket.socket:
        """Open a socket for `send_request`, with TLS if the scheme uses it, or raise `OSError`."""
        try:
            url_parts = urlsplit(f"//{self._host}")
            address = url_parts.hostname, url_parts.port or DEFAULT_PORTS[self._scheme]
            connection = socket.create_connection(address, RESPONSE_TIMEOUT_SECONDS)
        except ValueError as error:  # The port or hostname is invalid.
            raise OSError(summarize_error(error)) from None
        if self._scheme not in tls.SCHEMES:
            return connection
        with connection:
            return self._tls_config.create_ssl_context().wrap_socket(
                connection, server_hostname=url_parts.hostname
            )

    def send_request(
        self, connection: socket.socket, method: str = "OPTIONS", path: str = "/"
    ) -> str:
        """Send an unauthenticated `method` request for `path` on `connection`.

        Returns:
            The status line and headers of the response.

        Raises:
            OSError: The connection was closed or timed out.
        """
        if self._scheme.startswith("rtsp"):
            request = f"{method} {self._scheme}://{self._host}{path} RTSP/1.0\r\nCSeq: 1"
        else:
            request = f"{method} {path} HTTP/1.0\r\nHost: {self._host}"
        connection.sendall(f"{request}\r\n\r\n".encode())
        response = b""
        while b"\r\n\r\n" not in response and len(response) < MAX_RESPONSE_BYTES:
            chunk = connection.recv(MAX_RESPONSE_BYTES)
            if not chunk:
                raise ConnectionResetError
            response += chunk
        return response.partition(b"\r\n\r\n")[0].decode(errors="replace")

    def measure_round_trip(self) -> float | None:
        """Return the round-trip time of one request in seconds, or None on a connection error.

        If the response times out, the result is the time that elapsed until the timeout.
        """
        with suppress(OSError), self.connect() as connection:
            start_time = time.monotonic()
            with suppress(TimeoutError):
                self.send_request(connection)
            return time.monotonic() - start_time
        return None

    def translate_error(self, error: av.FFmpegError) -> Exception:
        """Return the exception to raise instead of `error`, whose message contains the password.

        This may connect to the endpoint to diagnose the cause.
        """
        if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
            return AuthenticationError(f"{self.name} {self._diagnose_auth_failure()}")
        if isinstance(error, av.error.ExitError):
            return OSError("timed out waiting for a response")
        return self._find_certificate_error() or OSError(summarize_error(error))

    def _diagnose_auth_failure(self) -> str:
        challenges: list[str] = []
        with suppress(OSError), self.connect() as connection:
            method = "DESCRIBE" if self._scheme.startswith("rtsp") else "GET"
            headers = self.send_request(connection, method, self._path_and_query or "/")
            challenges = re.findall(r"(?im)^WWW-Authenticate:(.*)", headers)
        if challenges and all(
            re.search(r'(?i)algorithm="?SHA', challenge) for challenge in challenges
        ):
            return (
                "offers only SHA-256 digest authentication, which FFmpeg does not support. "
                "Enable MD5 digest authentication on that device."
            )
        return "rejected the credentials. Check the user name and the password."

    def _find_certificate_error(self) -> InputError | None:
        """Repeat the handshake, because FFmpeg reports every TLS failure as an I/O error."""
        if self._scheme in tls.SCHEMES:
            try:
                self.connect().close()
            except ssl.SSLCertVerificationError as error:
                return InputError(
                    f"{self.name} has an untrusted certificate ({error.verify_message}). "
                    "If it is self-signed, set `certificate` in the rig, or `out_certificate` for "
                    "an output, to the path of a copy."
                )
            except OSError:
                pass
        return None
