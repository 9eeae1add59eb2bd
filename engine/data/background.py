"""Reads ahead of the training loop, and many things at once, so that no one waits for each read in turn."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

THREADS = 16

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()


def concurrently(work: Callable[[T], R], items: Sequence[T], threads: int = THREADS) -> list[R]:
    """Returns the results in order, or raises the first item's error. Each call has its own threads, so calls nest."""
    if min(len(items), threads) <= 1:
        return [*map(work, items)]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="ithaca-read")
    try:
        return [*pool.map(work, items)]
    finally:
        pool.shutdown(cancel_futures=True)


def reading_threads(in_bucket: bool) -> int:
    """A request to a bucket is mostly waiting. Reads of a disk are too short to gain from threads."""
    return THREADS if in_bucket else 1


@contextmanager
def prefetch(items: Iterable[T], depth: int) -> Iterator[Iterator[T]]:
    """Iterates over `items` while a thread keeps `depth` of them ready. An error is raised in its item's place."""
    source = iter(items)
    pool = ThreadPoolExecutor(1, thread_name_prefix="ithaca-prefetch")
    try:
        ahead = deque(pool.submit(next, source, _END) for _ in range(depth))

        def in_order() -> Generator[T]:
            while True:
                ahead.append(pool.submit(next, source, _END))
                if (item := ahead.popleft().result()) is _END:
                    return
                yield item

        with closing(in_order()) as iterator:
            yield iterator
    finally:
        pool.shutdown(cancel_futures=True)
