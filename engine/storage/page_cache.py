"""Keeps the pages of objects that were read last, so that small reads near each other cost one request."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from .bucket_path import BucketPath
from .s3 import CONNECTIONS

CACHE_BYTES = 2**28
LARGEST_KEPT = 2**21  # A larger read is part of a scan, and would only push other pages out.

_Key = tuple[BucketPath, str, int, int]  # It holds the object, its ETag, the size of its pages and the page's number.
Page = tuple[str, str, int, int, bytes]  # It is a key, with the object's address as text, and the content.


class PageCache:
    """Any number of threads may read through it. A page that several want at once is fetched once."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._capacity, self.held_bytes = capacity, 0
        self._pages: OrderedDict[_Key, bytes] = OrderedDict()
        self._arriving: dict[_Key, Future[dict[int, bytes]]] = {}
        self._lock, self._connections = threading.Lock(), threading.Semaphore(2 * CONNECTIONS)

    def read(self, path: BucketPath, etag: str, start: int, stop: int, page_bytes: int) -> bytes:
        """Returns bytes `[start, stop)` of the version that has this ETag, with at most one request of its own."""
        if not 0 < stop - start <= LARGEST_KEPT:
            return self._request(path, etag, start, stop)
        keys = [(path, etag, page_bytes, number) for number in range(start // page_bytes, -(-stop // page_bytes))]
        own: Future[dict[int, bytes]] = Future()
        with self._lock:
            pages = {key[-1]: self._pages[key] for key in keys if key in self._pages}
            for key in keys:
                if key in self._pages:
                    self._pages.move_to_end(key)
            arriving = {self._arriving[key] for key in keys if key in self._arriving}
            missing = [key for key in keys if key not in self._pages and key not in self._arriving]
            self._arriving |= dict.fromkeys(missing, own)
        if missing:
            pages |= self._fetch(missing, own)
        for other in arriving:
            pages |= other.result()
        skipped = start % page_bytes
        return b"".join(pages[key[-1]] for key in keys)[skipped : skipped + stop - start]

    def held(self, addresses: Collection[str]) -> list[Page]:
        """Returns the pages that it has of these objects, for another process to `adopt`."""
        with self._lock:
            return [(str(key[0]), *key[1:], page) for key, page in self._pages.items() if str(key[0]) in addresses]

    def adopt(self, pages: Iterable[Page]) -> None:
        with self._lock:
            for address, etag, size, number, page in pages:
                self._keep((BucketPath.parse(address), etag, size, number), page)

    def _fetch(self, missing: list[_Key], promise: Future[dict[int, bytes]]) -> dict[int, bytes]:
        (path, etag, size, first), pages = missing[0], {}
        try:
            content = self._request(path, etag, first * size, (missing[-1][-1] + 1) * size)
            pages = {number: content[(number - first) * size : (number - first + 1) * size] for *_, number in missing}
            promise.set_result(pages)
            return pages
        except BaseException as error:
            promise.set_exception(error)
            raise
        finally:
            with self._lock:
                for key in missing:
                    del self._arriving[key]
                    if pages:
                        self._keep(key, pages[key[-1]])

    def _keep(self, key: _Key, page: bytes) -> None:
        self.held_bytes += len(page) - len(self._pages.get(key, b""))
        self._pages[key] = page
        while self.held_bytes > self._capacity:
            self.held_bytes -= len(self._pages.popitem(last=False)[1])

    def _request(self, path: BucketPath, etag: str, start: int, stop: int) -> bytes:
        with self._connections:
            return path.read_range(start, stop - start, etag)
