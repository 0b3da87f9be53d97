"""Parsing and redaction of URLs with credentials.

Users paste passwords unescaped, so standard URL parsers cannot split these URLs.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

from duskfuse.runtime.core.errors import InputError

_IP_ADDRESS_PATTERN = r"\d{1,3}(?:\.\d{1,3}){3}|\[[0-9A-Fa-f:.]+(?:%[\w.-]+)?\]"
_HOST_REGEX = re.compile(
    rf"(?:(?P<address>{_IP_ADDRESS_PATTERN})|[\w.-]+)(?P<port>:\d{{1,5}})?(?=[/?]|\Z)"
)
# Some cameras take credentials in the path or the query string.
_SECRET_KEY_PATTERN = r"(?:pass(?:word|wd)?|pwd?|token|user(?:name)?|auth|key)="
_SECRET_BEFORE_AT_REGEX = re.compile(rf"[^@]*{_SECRET_KEY_PATTERN}", re.IGNORECASE)
_INVALID_URL_PLACEHOLDER = "<invalid URL>"


class ParsedUrl(NamedTuple):
    """The components of `scheme://credentials@host/path?query`."""

    scheme: str
    credentials: str  # As typed, so escaped or unescaped.
    host: str  # Includes the port.
    path_and_query: str


def parse_url(url: str) -> ParsedUrl:
    """Split `url`, whose credentials may contain unescaped characters.

    Raises:
        InputError: `url` is ambiguous or has no valid host. The message never quotes `url`, because
            any part of an unparsable URL may be a password.
    """
    scheme, _, remainder = url.partition("://")
    for credentials, host, path_and_query in _iter_candidate_splits(remainder):
        # A later @ may be the end of the credentials, unless `host` cannot be their start.
        is_unambiguous_host = host["address"] or not (host["port"] or credentials)
        if "@" in path_and_query and not (
            is_unambiguous_host or _SECRET_BEFORE_AT_REGEX.match(path_and_query)
        ):
            continue
        is_bare_hostname = not (path_and_query or host["port"] or host["address"])
        if "/" in credentials and _HOST_REGEX.match(credentials) and is_bare_hostname:
            raise InputError(
                "A URL is ambiguous. Escape / in a password as %2F, and @ in a path as %40."
            )
        return ParsedUrl(scheme, credentials, host[0], path_and_query)
    raise InputError("A URL has no valid host. Write it as rtsp://user:password@host:port/path.")


def _iter_candidate_splits(text: str) -> Iterator[tuple[str, re.Match[str], str]]:
    """Yield each (credentials, host, path and query) of `text`, shortest credentials first."""
    for start in (0, *(separator.end() for separator in re.finditer("@", text))):
        if host := _HOST_REGEX.match(text, start):
            yield text[:start].removesuffix("@"), host, text[host.end() :]


def add_credentials(url: str, user: str | None = None, password: str | None = None) -> str:
    """Return `url` with percent-encoded credentials, as FFmpeg requires.

    `user` and `password` override the credentials in `url`, which may be escaped or unescaped.
    Raises `InputError` as `parse_url` does.
    """
    scheme, credentials, host, path_and_query = parse_url(url)
    url_user, _, url_password = credentials.partition(":")
    user = user or _unescape_credential(url_user)
    password = password or _unescape_credential(url_password)
    userinfo = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user or password else ""
    return f"{scheme.lower()}://{userinfo}{host}{path_and_query}"


def _unescape_credential(text: str) -> str:
    """Percent-decode `text`, unless any % is an invalid escape or encodes a letter or digit."""
    has_literal_percent = re.search(r"%(?![0-9a-f]{2})|%(3\d|[46][1-9a-f]|[57][0-9a])", text, re.I)
    try:
        return text if has_literal_percent else unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def redact_url(url: str) -> str:
    """Return `url` without credentials, or a placeholder if it is invalid.

    The path is omitted if it has a query or special characters, which may carry credentials.
    """
    try:
        scheme, _, host, path_and_query = parse_url(url)
    except InputError:
        return _INVALID_URL_PLACEHOLDER
    path = path_and_query if re.fullmatch(r"/[\w/.-]*", path_and_query) else ""
    return f"{scheme}://{host}{path}" if scheme.isalnum() else _INVALID_URL_PLACEHOLDER


def can_contain_credentials(path_text: str) -> bool:
    """Return whether `path_text` may be a mistyped URL, which must not be quoted in a message."""
    return bool(re.search(rf":|(?i:{_SECRET_KEY_PATTERN})", path_text))


def redact_credentials(text: str) -> str:
    """Mask credentials in `text`, which may quote user input such as a misplaced URL."""
    masked_text = re.sub(rf"(?i)\b({_SECRET_KEY_PATTERN})\S+", r"\1***", text)
    return re.sub(r":\S.*@", ":***@", masked_text)


def get_password_from_env(variable_name: str | None) -> str | None:
    """Return the value of the environment variable `variable_name`, or None without a name.

    Raises:
        InputError: The variable is not set.
    """
    if variable_name and variable_name not in os.environ:
        # The message omits `variable_name`, in case the user typed the password itself there.
        raise InputError("The environment variable for a password is not set. Export it first.")
    return os.environ[variable_name] if variable_name else None
