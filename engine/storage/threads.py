"""Hides a bucket's latency by keeping several requests under way."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .locations import Location, in_bucket

THREADS, IN_FLIGHT = 16, 8

T = TypeVar("T")
R = TypeVar("R")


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


def submitted_ahead(submit: Callable[[T], Future[R]], items: Iterable[T], most: int) -> Iterator[R]:
    """Yields the results in order, with at most `most` items under way."""
    under_way: deque[Future[R]] = deque()
    for item in items:
        under_way.append(submit(item))
        if len(under_way) == most:
            yield under_way.popleft().result()
    while under_way:
        yield under_way.popleft().result()


def read_ahead(read: Callable[[T], R], items: Iterable[T], location: Location) -> Iterator[R]:
    """Works as `map` does, and holds at most `IN_FLIGHT` results. A file system reads ahead by itself."""
    if not in_bucket(location):
        yield from map(read, items)
        return
    pool = ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="read-ahead")
    try:
        yield from submitted_ahead(lambda item: pool.submit(read, item), items, IN_FLIGHT)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
