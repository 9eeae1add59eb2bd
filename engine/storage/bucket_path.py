"""An address such as `s3://bucket/runs/a`, with the methods of `pathlib.Path` that Ithaca uses."""

import errno
import io
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple, cast

from ...parallel_state.errors import Refusal
from ...parallel_state.paths import without_password
from .s3 import request
from .streams import Download, Upload, body, get_range

MOST_COPIED_BYTES = 5 * 10**9  # S3 takes no more in one request, of this and the next.
_MOST_DELETED = 1000


class Status(NamedTuple):
    """The first fields are named as those of `os.stat_result` are."""

    st_size: int
    st_mtime: float
    etag: str
    st_mode: int = stat.S_IFREG


@dataclass(frozen=True, order=True)
class BucketPath:
    """A folder exists while an object's key starts with it. Faults are `OSError`s, and none is taken for absence.

    It is no `os.PathLike`, so that code which knows only local files fails, and makes no folder named `s3:`.
    """

    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, text: str) -> "BucketPath":
        bucket, _, key = text.strip().partition("://")[2].partition("/")
        if re.match(r"[^/]*:.*@|[^/]*@", f"{bucket}/{key}") or re.search(r"\?.*=", f"{bucket}/{key}"):
            raise Refusal(
                "an address may hold no credentials or options, since it is stored and shown. Write s3://BUCKET/PATH, "
                "and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or AWS_PROFILE."
            )
        if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII) or ".." in key.split("/"):
            raise Refusal(
                f"{without_password(text)} is not s3://BUCKET/PATH, with a bucket's name and no `..`. A server other "
                "than Amazon's is named in AWS_ENDPOINT_URL."
            )
        return cls(bucket) / key

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        parts = f"{self.key}/{name}".split("/")
        return BucketPath(self.bucket, "/".join(part for part in parts if part not in ("", ".")))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.rpartition("/")[0])

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def is_relative_to(self, other: object) -> bool:
        return f"{self}/".startswith(f"{other}/")

    def resolve(self) -> "BucketPath":
        return self

    expanduser = resolve

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders to make."""

    def stat(self) -> Status:
        head = request(self, lambda client: client.head_object(**self._where))
        return Status(head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.key and self.stat())
        return False

    def is_dir(self) -> bool:
        return bool(self._list(MaxKeys=1).get("Contents")) or not self.key

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["BucketPath"]:
        """A folder that does not exist is empty."""
        for page in self._pages(Delimiter="/"):
            keys = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
            keys += [each["Key"] for each in page.get("Contents", ())]
            yield from (self / name for key in keys if (name := key.removeprefix(self._prefix).strip("/")))

    def files(self, starting: str = "") -> Iterator[tuple[str, Status]]:
        """Yields each object at any depth below this folder whose path from here is `starting` so, with that path."""
        for page in self._pages(Prefix=self._prefix + starting):
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):  # Consoles and mounts make such objects to stand for folders.
                    status = Status(each["Size"], each["LastModified"].timestamp(), each["ETag"])
                    yield each["Key"].removeprefix(self._prefix), status

    def open(self, mode: str = "rb", buffering: int = 2**16) -> BinaryIO:
        if mode == "wb":
            return cast(BinaryIO, Upload(self, self._where))
        assert mode == "rb", mode
        size, _, etag, _ = self.stat()
        return cast(BinaryIO, io.BufferedReader(Download(self, self._where, size, etag), buffering))

    def read_range(self, start: int, length: int, etag: str | None = None) -> bytes:
        """It takes one request. With an `etag`, an object that has been replaced is an error."""
        return get_range(self, self._where | ({"IfMatch": etag} if etag else {}), start, length)

    def read_bytes(self) -> bytes:
        return request(self, lambda client: client.get_object(**self._where)["Body"].read())

    def write_bytes(self, content: bytes) -> None:
        request(self, lambda client: client.put_object(**self._where, **body(content)))

    def create(self, content: bytes) -> None:
        """Raises `FileExistsError` if the object exists with other content. The server decides any race."""
        try:
            request(self, lambda client: client.put_object(**self._where, **body(content), IfNoneMatch="*"))
        except FileExistsError:
            with suppress(FileNotFoundError):
                if self.read_range(0, len(content) + 1) == content:  # An earlier try's answer was lost.
                    return
            raise

    def copy_to(self, target: "BucketPath") -> None:
        """The server copies it, so no byte passes through this machine. It may have up to `MOST_COPIED_BYTES`."""
        request(self, lambda client: client.copy_object(**target._where, CopySource=self._where))

    def unlink(self, missing_ok: bool = True) -> None:
        request(self, lambda client: client.delete_object(**self._where))

    def remove_files(self, names: Sequence[str]) -> None:
        """Removes these objects below this folder, and the objects that stand for folders there."""
        listed = (each["Key"] for page in self._pages() for each in page.get("Contents", ()))
        keys = [self._prefix + name for name in names] + [key for key in listed if key.endswith("/")]
        for first in range(0, len(keys), _MOST_DELETED):
            request(self, partial(self._delete, keys[first : first + _MOST_DELETED]))

    def abort_uploads(self) -> None:
        """Removes the parts of the uploads below this folder that a kill has cut short."""
        with suppress(PermissionError, FileNotFoundError):  # A policy may leave this to the bucket's own rules.
            for upload in request(self, self._uploads):
                request(self, lambda client, upload=upload: client.abort_multipart_upload(**upload))

    @property
    def _where(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def _prefix(self) -> str:
        return f"{self.key}/".lstrip("/")

    def _list(self, **options: Any) -> dict[str, Any]:
        options = {"Bucket": self.bucket, "Prefix": self._prefix} | options
        try:
            return request(self, lambda client: client.list_objects_v2(**options))
        except FileNotFoundError:  # It would pass for a run without checkpoints.
            raise OSError(errno.ENXIO, "there is no such bucket", str(self)) from None

    def _pages(self, **options: Any) -> Iterator[dict[str, Any]]:
        """Each page is a request of its own, so that a fault repeats only that."""
        yield (page := self._list(**options))
        while page.get("IsTruncated"):
            yield (page := self._list(**options, ContinuationToken=page["NextContinuationToken"]))

    def _delete(self, keys: Sequence[str], client: Any) -> None:
        objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        for failed in client.delete_objects(Bucket=self.bucket, Delete=objects).get("Errors", ()):
            client.delete_object(Bucket=self.bucket, Key=failed["Key"])  # Alone, it raises its own error.

    def _uploads(self, client: Any) -> list[dict[str, str]]:
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket, Prefix=self._prefix)
        uploads = (each for page in pages for each in page.get("Uploads", ()))
        return [{"Bucket": self.bucket, "Key": each["Key"], "UploadId": each["UploadId"]} for each in uploads]
