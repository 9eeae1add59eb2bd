"""Reads ahead of the training loop, so that no step waits for its samples."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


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
