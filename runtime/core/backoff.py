"""Retry delays."""

from duskfuse.runtime.core.errors import AuthenticationError

# Five attempts in the first half hour and two in each later one, to avoid an account lockout.
AUTH_RETRY_DELAYS_SECONDS = 15, 60, 240, 900


class ExponentialBackoff:
    """A retry delay that doubles from `initial_delay_seconds` up to `max_delay_seconds`."""

    def __init__(self, initial_delay_seconds: float, max_delay_seconds: float) -> None:
        self._initial_delay_seconds = initial_delay_seconds
        self._max_delay_seconds = max_delay_seconds
        self.reset()

    def reset(self) -> None:
        """Restore the initial delay and clear the count of authentication failures."""
        self._delay_seconds = self._initial_delay_seconds
        self._auth_failure_count = 0

    def get_next_delay(self, error: Exception | None) -> float:
        """Record a failure and return the delay in seconds before the next attempt.

        If `error` is an `AuthenticationError`, the delay comes from `AUTH_RETRY_DELAYS_SECONDS`.
        """
        if isinstance(error, AuthenticationError):
            self._auth_failure_count += 1
            index = min(self._auth_failure_count, len(AUTH_RETRY_DELAYS_SECONDS)) - 1
            return AUTH_RETRY_DELAYS_SECONDS[index]
        delay_seconds = self._delay_seconds
        self._delay_seconds = min(2 * delay_seconds, self._max_delay_seconds)
        return delay_seconds
