"""Exceptions that a user can cause or fix. Each message is one line: the cause, then the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class DuskfuseError(Exception):
    """Base class of the exceptions that duskfuse raises for expected failures.

    `str(error)` is one line that states the cause and the fix. The class itself is raised for
    failures that have no subclass, such as a failed write to an output file.
    """


class InputError(DuskfuseError, ValueError):
    """A file, frame, config value or argument is invalid.

    Examples are a missing file, an array of the wrong shape and an unknown config key. This
    exception is also a `ValueError`.
    """


class AuthenticationError(InputError):
    """A camera or server rejected the credentials. Frequent retries may lock the account."""


class UnavailableError(DuskfuseError):
    """A required package or device is not available on this machine.

    Examples are an optional extra that is not installed and a GPU backend without a GPU.
    """


class GateError(DuskfuseError):
    """An engine or exported graph failed the accuracy check.

    Its output differs from the reference output of the model by more than the limits allow. A
    higher precision or another backend may pass.
    """


class CudaError(DuskfuseError):
    """The GPU or its driver failed. A process seldom recovers from this and should be restarted.

    The first argument describes the failed call. `str(error)` adds the fix.
    """

    def __str__(self) -> str:
        return f"CUDA failed ({self.args[0]}). Check nvidia-smi and GPU memory, then restart."


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to an `UnavailableError` with the install command.

    Args:
        extra: The pip extra that provides the imported packages.
        purpose: The feature that needs the packages. It is the subject of the message.
    """
    try:
        yield
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs a package that failed to import ({summarize_error(error)}). "
            f'In the duskfuse source directory, run: pip install ".[{extra}]"'
        ) from error


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, with no final period, for quoting."""
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return message.strip().splitlines()[0].rstrip(".")
