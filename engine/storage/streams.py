"""Presents an object in a bucket as a file: one that is read by range, or one that is uploaded in parts."""

import base64
import errno
import hashlib
import io
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from .s3 import request

PART_BYTES = 16 * 2**20  # It doubles after each thousand parts, since an object may have only 10,000.
_PARTS_IN_FLIGHT = 4


def get_range(address: object, where: dict[str, str], start: int, length: int) -> bytes:
    """Returns fewer bytes where the object ends sooner, as a file does."""

    def get(client: Any) -> bytes:
        try:
            return client.get_object(**where, Range=f"bytes={start}-{start + length - 1}")["Body"].read()
        except client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            raise

    try:
        return request(address, get) if length > 0 else b""
    except FileExistsError:  # The precondition, `IfMatch`, has failed.
        raise OSError(errno.ESTALE, "it was replaced while it was read", str(address)) from None


def body(content: bytes | bytearray) -> dict[str, Any]:
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


class Download(io.RawIOBase):
    """Each read is one request, for the version of the object that was opened."""

    def __init__(self, address: object, where: dict[str, str], size: int, version: str) -> None:
        self.name, self._where, self._size, self._position = str(address), where | {"IfMatch": version}, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._next(self._size)

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        content = self._next(len(room))
        room[: len(content)] = content
        return len(content)

    def _next(self, length: int) -> bytes:
        content = get_range(self.name, self._where, self._position, min(length, self._size - self._position))
        self._position += len(content)
        return content


class Upload(io.RawIOBase):
    """Use it in a `with` block. The object appears, whole, when that ends without an error, and otherwise never."""

    def __init__(self, address: object, where: dict[str, str]) -> None:
        self.name, self._where, self._upload = str(address), where, {}
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, thread_name_prefix="upload")
        self._parts: list[dict[str, Any]] = []
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._held, self._size = bytearray(), 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        rest = whole = memoryview(content).cast("B")
        while rest:
            if not (room := (PART_BYTES << len(self._parts) // 1000) - len(self._held)):
                self._send_part()
                continue
            self._held += rest[:room]
            rest = rest[room:]
        self._size += len(whole)
        return len(whole)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_whole = False
        try:
            if kind is None:
                self._complete()
                is_whole = True
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self.close()
            if self._upload and not is_whole:
                with suppress(OSError):  # The parts would be billed for ever.
                    request(self.name, lambda client: client.abort_multipart_upload(**self._upload))

    def _send_part(self) -> None:
        if not self._upload:
            begun = request(self.name, lambda client: client.create_multipart_upload(**self._where))
            self._upload = self._where | {"UploadId": begun["UploadId"]}
        if len(self._in_flight) == _PARTS_IN_FLIGHT:
            self._parts.append(self._in_flight.popleft().result())
        content, self._held = self._held, bytearray()
        self._in_flight.append(self._pool.submit(self._put_part, len(self._parts) + len(self._in_flight) + 1, content))

    def _put_part(self, number: int, content: bytearray) -> dict[str, Any]:
        fields = self._upload | body(content)
        sent = request(self.name, lambda client: client.upload_part(**fields, PartNumber=number))
        return {"PartNumber": number, "ETag": sent["ETag"]}

    def _complete(self) -> None:
        if not self._upload:
            request(self.name, lambda client: client.put_object(**self._where, **body(self._held)))
            return
        self._send_part()
        parts = {"Parts": self._parts + [part.result() for part in self._in_flight]}
        try:
            request(self.name, lambda client: client.complete_multipart_upload(**self._upload, MultipartUpload=parts))
        except FileNotFoundError:  # An earlier try may have succeeded, and its answer been lost.
            if request(self.name, lambda client: client.head_object(**self._where))["ContentLength"] != self._size:
                raise
