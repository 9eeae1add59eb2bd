"""Reading and writing a bucket, against a real server that misbehaves. Plain boto3 says what it holds."""

import http.client
import os
import random
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from botocore.credentials import CredentialResolver

from ithaca.engine.storage import s3 as requests
from ithaca.engine.storage import streams
from ithaca.engine.storage.locations import (
    checked_location,
    file_sizes,
    lies_in,
    locate,
    names_in,
    read_range,
    remove_files,
)
from ithaca.parallel_state.errors import Refusal
from tests.ports import reserved_port
from tests.s3_server import FAULTS, KEY, SECRET


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(streams, "PART_BYTES", 5 * 2**20)  # the least that S3 takes


def uploads_under_way(s3, bucket):
    return s3.client().list_multipart_uploads(Bucket=locate(bucket).bucket).get("Uploads", [])


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_retried(s3, bucket, small_parts, fault):
    content, folder = random.Random(0).randbytes(11 * 2**20), locate(bucket) / "a b+ü"
    s3.misbehave(0.4, [fault])
    with (folder / "large").open("wb") as file:
        for start in range(0, len(content), 3_000_001):
            file.write(content[start : start + 3_000_001])
    for number in range(5):
        (folder / "inner" / str(number)).create(b"x" * number)
    assert file_sizes(folder) == {"large": len(content)} | {f"inner/{number}": number for number in range(5)}
    assert sorted(folder.iterdir()) == [folder / "inner", folder / "large"]
    for start, length in (0, 10), (7_000_000, 2**20), (len(content) - 3, 10), (len(content), 1), (5, 0):
        assert read_range(folder / "large", start, length) == content[start : start + length]
    with (folder / "large").open() as file:
        assert (file.seek(-5, os.SEEK_END), file.read()) == (len(content) - 5, content[-5:])
    (folder / "inner/4").copy_to(folder / "copy")
    remove_files(folder / "inner", names_in(folder / "inner"))
    s3.misbehave(0)
    assert s3.objects(bucket) == {"a b+ü/large": content, "a b+ü/copy": b"xxxx"}
    assert sum(request["fault"] == fault for request in s3.requests()) > 5


def test_a_broken_tls_record_and_a_missed_look_up_of_credentials_are_retried(s3, bucket, monkeypatch):
    def once(owner, name, fault):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *_: monkeypatch.setattr(owner, name, real) or fault())

    def broken_record():
        raise ssl.SSLError(1, "bad record mac")

    once(CredentialResolver, "load_credentials", lambda: None)
    (path := locate(bucket) / "a").write_bytes(b"abc")
    once(http.client.HTTPResponse, "read", broken_record)
    assert path.read_range(0, 3) == b"abc"


def test_an_outage_is_waited_for_once(s3, bucket, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.6)
    locate(bucket).is_dir()
    s3.misbehave(1, ["throttled"])
    for _ in range(2):
        with pytest.raises(TimeoutError) as error:
            locate(bucket).is_dir()
    assert "after 3 tries" in str(error.value)


def test_an_upload_that_fails_leaves_nothing(s3, bucket, small_parts):
    with pytest.raises(KeyboardInterrupt), (locate(bucket) / "a").open("wb") as file:
        file.write(bytes(6 * 2**20))
        raise KeyboardInterrupt
    assert not s3.objects(bucket) and not uploads_under_way(s3, bucket)


def test_removing_a_folder_takes_its_unfinished_uploads_and_spares_its_neighbours(s3, bucket):
    root = locate(bucket)
    for key in "a/1", "ab/1":
        s3.client().create_multipart_upload(Bucket=root.bucket, Key=key)
        (root / key).write_bytes(b"")
    remove_files(root / "a", ["1"])
    (root / "a").abort_uploads()
    assert [*s3.objects(bucket)] == [each["Key"] for each in uploads_under_way(s3, bucket)] == ["ab/1"]


def test_one_of_several_creators_wins(s3, bucket):
    def create(number):
        try:
            (locate(bucket) / "turn").create(b"%d" % number)
        except FileExistsError:
            return []
        return [b"%d" % number]

    s3.misbehave(0.3)
    with ThreadPoolExecutor(8) as pool:
        winners = [each for won in pool.map(create, range(8)) for each in won]
    s3.misbehave(0)
    assert winners == [s3.objects(bucket)["turn"]]


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(bucket):
    (path := locate(bucket) / "a").write_bytes(b"old")
    with path.open() as file, pytest.raises(OSError, match="replaced while it was read"):
        path.write_bytes(b"new")
        file.read()


def test_no_fault_passes_for_absence(s3, bucket, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_S", 0.2)
    assert not (locate(bucket) / "a").exists()
    with pytest.raises(OSError, match="there is no such bucket"):
        locate("s3://no-such-bucket/a").exists()
    for fault, message in ("denied", "AccessDenied; check the credentials"), ("throttled", "tries, .* SlowDown"):
        s3.misbehave(1, [fault])
        with pytest.raises(OSError, match=message) as error:
            (locate(bucket) / "a").is_dir()
        assert KEY not in str(error.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no usable credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "check AWS_ENDPOINT_URL"),
    ],
)
def test_a_wrong_set_up_is_named(bucket, changes, message):
    program = "from ithaca.engine.storage import s3, locations as l; s3.FIRST_PATIENCE_S = 0.2; l.locate(a).is_dir()"
    with reserved_port() as port:
        environment = os.environ | {name: value.format(port=port) for name, value in changes.items()}
        command = [sys.executable, "-c", f"a = {bucket!r}; {program}"]
        error = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert message in error and SECRET not in error


@pytest.mark.parametrize("typed", ["s3://b/a/c", "S3://b/a/c/", " s3://b//a/./c"])
def test_an_address_as_people_type_it(typed):
    assert str(checked_location(typed, "key")) == "s3://b/a/c"
    assert lies_in(typed, "s3://b/a") and not lies_in(typed, "s3://b/a/cd") and not lies_in("s3://b/a/cd", typed)
    assert not lies_in(typed, Path.cwd()) and lies_in(".", "/")


@pytest.mark.parametrize(
    "typed",
    [
        "s3://id:hidden@b/a",
        "s3://id:hid/den@b/a",
        "s3://hidden@b",
        "s3://b/a?X-Amz-Signature=hidden",
        "s3://b?k=hidden",
    ],
)
def test_credentials_in_an_address_are_refused_unseen(typed):
    with pytest.raises(Refusal, match=r"^key: an address may hold no credentials") as refusal:
        checked_location(typed, "key")
    assert "hid" not in str(refusal.value)


@pytest.mark.parametrize("typed", ["s3://", "s3:///a", "s3://host:9000/b/a", "s3://b/a/../c", "gs://b/a", "s3:/b/a"])
def test_another_address_is_told_the_form(typed):
    with pytest.raises(Refusal, match=r"s3://BUCKET/PATH|two slashes"):
        checked_location(typed, "key")
