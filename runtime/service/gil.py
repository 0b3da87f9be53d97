"""Measures how long the other threads of this process hold the global interpreter lock."""

import resource
import threading
import time

SAMPLE_INTERVAL_SECONDS = 0.0013  # not a divisor of a usual frame period


class GilSampler:
    """A context manager that samples the GIL from a thread.

    A sleep is one voluntary context switch. It is more if the thread then waits for the GIL.

    Attributes:
        held_seconds: The estimated time for which other threads held the GIL.
        cpu_seconds: The sampler's own CPU time.
    """

    def __init__(self) -> None:
        self.held_seconds = self.cpu_seconds = 0.0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._sample_gil, name="GIL sampler")

    def __enter__(self) -> "GilSampler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        self._thread.join()

    def _sample_gil(self) -> None:
        while not self._is_stopping:
            start_time, switch_count = time.monotonic(), _get_switch_count()
            time.sleep(SAMPLE_INTERVAL_SECONDS)
            if _get_switch_count() - switch_count > 1:
                # A long wait stands for each sample that it has displaced.
                sample_count = (time.monotonic() - start_time) // SAMPLE_INTERVAL_SECONDS
                self.held_seconds += sample_count * SAMPLE_INTERVAL_SECONDS
        self.cpu_seconds = time.thread_time()


def _get_switch_count() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
