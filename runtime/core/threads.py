"""Thread-based parallel map and prefetching."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

S = TypeVar("S")
T = TypeVar("T")


def map_parallel(function: Callable[[S], T], items: list[S], worker_count: int) -> list[T]:
    """Apply `function` to `items` on `worker_count` threads, with a progress bar.

    The results are in the order of `items`. An exception cancels the pending items and propagates.
    """
    pool = ThreadPoolExecutor(worker_count)
    try:
        return list(tqdm(pool.map(function, items), total=len(items), unit="pair", disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_items(items: Iterator[T], queue_size: int = 3) -> Generator[T, None, None]:
    """Iterate over `items` in a background thread, buffering at most `queue_size` of them.

    An exception from `items` is raised after the items that preceded it. Closing the returned
    generator stops the thread and closes `items`.
    """
    # Items are wrapped in a tuple to distinguish them from an exception and the None sentinel.
    item_queue: queue.Queue[tuple[T] | Exception | None] = queue.Queue(queue_size)
    stop_event = threading.Event()

    def produce_items() -> None:
        try:
            for item in items:
                item_queue.put((item,))
                if stop_event.is_set():
                    return
            item_queue.put(None)
        except Exception as error:
            item_queue.put(error)
        finally:
            if isinstance(items, Generator):
                items.close()

    producer = threading.Thread(target=produce_items, name="read ahead", daemon=True)
    producer.start()
    try:
        while (entry := item_queue.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            yield entry[0]
    finally:
        stop_event.set()
        while not item_queue.empty():  # Unblock a producer that is waiting in `put`.
            item_queue.get()
        producer.join(1)
