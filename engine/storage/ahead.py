"""Hides a bucket's latency by keeping several requests under way."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .locations import Location, in_bucket

IN_FLIGHT = 8

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(read: Callable[[T], R], items: Iterable[T], location: Location) -> Iterator[R]:
    """Works as `map` does, and holds at most `IN_FLIGHT` results. A file system reads ahead by itself."""
    if not in_bucket(location):
        yield from map(read, items)
        return
    pool = ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="read-ahead")
    try:
        under_way: deque[Future[R]] = deque()
        for item in items:
            under_way.append(pool.submit(read, item))
            if len(under_way) == IN_FLIGHT:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
