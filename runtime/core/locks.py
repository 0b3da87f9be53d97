"""Interprocess locks on output paths."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path

from duskfuse.runtime.core.errors import InputError


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold an exclusive `flock` for the output `path`. The kernel releases it if the process dies.

    Raises:
        InputError: Another process holds the lock.
    """
    resolved_path = path.resolve()
    resolved_path.parent.mkdir(parents=True, exist_ok=True)
    # The parent of a mount point may be read-only. In that case the output itself is locked.
    use_lock_file = os.access(resolved_path.parent, os.W_OK) or not resolved_path.exists()
    if use_lock_file:
        name_hash = sha256(os.fsencode(resolved_path.name)).hexdigest()[:12]
        lock_path = resolved_path.with_name(f".{name_hash}.lock")
        flags = os.O_RDWR | os.O_CREAT
    else:
        lock_path = resolved_path
        flags = os.O_NONBLOCK
    with ExitStack() as stack:
        descriptor = os.open(lock_path, flags, 0o666)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock_path.stat()  # The previous holder may have unlinked the file since `os.open`.
        except (BlockingIOError, FileNotFoundError):
            raise InputError(
                f"Another process is writing {path}. Stop it, or choose another output path."
            ) from None
        if use_lock_file:
            stack.callback(lock_path.unlink, missing_ok=True)
        yield
