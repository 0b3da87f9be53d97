"""The on-disk cache of TensorRT engines and timing caches."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from duskfuse.runtime.core.errors import summarize_error
from duskfuse.runtime.core.files import write_atomic
from duskfuse.runtime.core.platform_info import get_cache_directory

log = logging.getLogger(__name__)


class CacheEntry:
    """A cache file, named by a hash of `key` and the extension `suffix`.

    The file starts with a SHA-256 checksum of its name and its data.
    """

    def __init__(self, suffix: str, *key: object) -> None:
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self.path: Path = get_cache_directory() / "engines" / f"{key_hash}.{suffix}"

    def _compute_checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + data).digest()

    def read(self) -> bytes | None:
        """Return the data, or None if the file is missing, corrupt or written for another key."""
        contents = self.path.read_bytes() if self.path.exists() else b""
        checksum, data = contents[:32], contents[32:]
        return data if checksum == self._compute_checksum(data) else None

    def write(self, data: bytes) -> None:
        """Store `data` atomically. A write error is logged and not raised."""
        try:
            write_atomic(self.path, self._compute_checksum(data) + data)
        except OSError as error:
            log.warning(
                "Cannot write the cache file %s: %s. The engine will be rebuilt at every start.",
                self.path,
                summarize_error(error),
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold this entry's file lock, or continue without it if it cannot be created."""
        with ExitStack() as stack:
            with suppress(OSError):  # On a full disk, there is no entry to protect.
                # An engine is executable code, so other users must not be able to write one.
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{self.path}.lock"))
            yield
