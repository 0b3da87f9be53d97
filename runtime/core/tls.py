"""TLS server verification, against the system's CAs or one user-supplied certificate."""

import ssl
from pathlib import Path

from duskfuse.runtime.core.errors import InputError, summarize_error

SCHEMES = "rtsps", "https"


class TlsConfig:
    """Verification settings that trust `certificate`, or the system's CAs if it is None.

    Raises:
        InputError: `certificate` is unreadable or not in PEM format.
    """

    def __init__(self, certificate: Path | None = None) -> None:
        self._ca_file = str(certificate) if certificate else ssl.get_default_verify_paths().cafile
        self._hostname = _read_certificate_hostname(certificate) if certificate else None

    def get_ffmpeg_options(self) -> dict[str, str]:
        """Return the options that enable verification, which FFmpeg skips by default.

        Unencrypted URLs need them too, because they may redirect to a TLS URL.
        """
        options = {"tls_verify": "1", "ca_file": self._ca_file, "verifyhost": self._hostname}
        return {key: value for key, value in options.items() if value}

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a client context. It checks the hostname unless the certificate names a host."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._ca_file:
            context.load_verify_locations(self._ca_file)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = self._hostname is None
        return context


def _read_certificate_hostname(path: Path) -> str | None:
    """Return the host that the certificate at `path` was issued for, or None for a CA certificate.

    That host is seldom the address at which a camera is reached.
    """
    from cryptography import x509  # Deferred because it is slow to import and seldom needed.

    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {summarize_error(error)}. Check the certificate path."
        ) from None
    except ValueError:
        raise InputError(
            f"{path} is not a PEM certificate. Export it as Base64, or convert it with "
            "`openssl x509 -inform der`."
        ) from None
    extensions = [extension.value for extension in certificate.extensions]
    for extension in extensions:
        if isinstance(extension, x509.SubjectAlternativeName):
            for name in extension:
                if isinstance(name, x509.DNSName | x509.IPAddress):
                    return str(name.value).replace("*", "any")  # Any label matches a wildcard.
    if any(
        isinstance(extension, x509.KeyUsage) and not extension.digital_signature
        for extension in extensions
    ):
        return None
    common_names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(common_names[0].value) if common_names else None
