"""Token files in a bucket, against the same files on a disk."""

import glob
import threading
from bisect import bisect_right
from pathlib import Path

import numpy as np
import pytest
import torch

from ithaca.engine.data import fingerprints, integrity, open_samples, open_validation, stored_files, write_indexed
from ithaca.engine.data.files import files_of, find_files
from ithaca.engine.data.listing import Listing
from ithaca.engine.data.tokenizer import tokenizer_files
from ithaca.engine.plan.sampling import sample_documents
from ithaca.engine.prepare.checksum import checksum
from ithaca.engine.prepare.conversion import Options, prepare
from ithaca.engine.runtime.batches import Batcher
from ithaca.engine.storage.bucket_path import BucketPath
from ithaca.engine.storage.page_cache import PageCache
from ithaca.engine.storage.s3 import _client
from ithaca.parallel_state.errors import Refusal
from ithaca.parallel_state.manager import ProcessGroupManager

from .helpers import config, counting, numbered, opened


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("disk").mkdir()


def write_skewed(prefix, documents):
    """It is far faster than `write_indexed` for many documents. A token's id is its place, modulo 2**16."""
    lengths = np.random.default_rng(0).lognormal(2, 1.5, documents).astype("<i4")
    ends = np.cumsum(lengths, dtype=np.int64)
    head = b"MMIDIDX\0\0" + np.int64(1).tobytes() + b"\x08" + np.array([documents, documents + 1]).tobytes()
    tables = lengths, 2 * (ends - lengths), np.arange(documents + 1)
    Path(f"{prefix}.idx").write_bytes(head + b"".join(table.tobytes() for table in tables))
    np.arange(ends[-1]).astype(np.uint16).tofile(f"{prefix}.bin")


def all_of(root, train, earlier=None, **data):
    """Returns some samples with their documents, the validation samples and the position, without the folder's name."""
    entries = [entry | {"path": f"{root}/{entry['path']}"} for entry in train]
    settings = config(entries, shuffle=True, **data | {"valid": [f"{root}/{path}" for path in data.get("valid", ())]})
    settings.train.steps = 5
    samples = open_samples(settings, earlier)
    valid = [sample for source in open_validation(settings, samples.sources).values() for sample in source]
    state = samples.state(20)
    for source in state["sources"]:
        source["path"] = source["path"].replace(root, "")
    return {
        "tokens": [
            (it.tokens.tolist(), it.document_starts.tolist()) for it in [*map(samples.__getitem__, range(40)), *valid]
        ],
        "documents": repr([samples.documents(i) for i in range(40)]).replace(root, ""),
        "state": state,
    }


@pytest.mark.parametrize(
    ("train", "data"),
    [
        ([{"path": "a", "weight": 1}, {"path": "set", "weight": 2}], {"valid": ["v.bin"]}),
        ([{"path": "set", "min_tokens": 9}, {"path": "a*.bin"}], {"pack": True, "valid_share": 0.2}),
        pytest.param(
            [{"path": "set"}, {"path": "a"}], {"megatron_order": True, "valid_share": 0.2}, marks=pytest.mark.slow
        ),
    ],
    ids=["a blend", "packed long documents", "megatron's order"],
)
def test_samples_are_those_of_the_disk_and_a_run_moves_both_ways(s3, bucket, train, data):
    numbered("disk/a", range(2, 20))
    numbered("disk/v", range(9), base=500)
    for number in range(2):
        numbered(f"disk/set-0000{number}-of-00002", [3, 0, 30, 9, 8, 12] * 3, base=1000 * (1 + number))
    list(checksum(["disk/a"]))
    s3.upload("disk", f"{bucket}/data")
    on_disk, in_bucket = all_of("disk", train, **data), all_of(f"{bucket}/data", train, **data)
    assert in_bucket == on_disk
    assert all_of(f"{bucket}/data", train, on_disk["state"], **data) == on_disk
    assert all_of("disk", train, in_bucket["state"], **data) == on_disk


def test_a_large_source_keeps_its_identity_in_a_bucket_that_misbehaves(s3, bucket, monkeypatch):
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 1000)
    write_skewed("disk/c", 30_000)
    s3.upload("disk", bucket)
    on_disk = opened("disk/c", shuffle=True, seq_len=500)
    s3.misbehave(0.25)
    moved = opened(f"{bucket}/c", on_disk.state(3), shuffle=True, seq_len=500)
    for i in range(20):
        assert (moved[i].tokens == on_disk[i].tokens).all() and (moved.lengths(i) == on_disk.lengths(i)).all()
    assert "not known" not in "".join(moved.describe(3))
    assert any(request["fault"] for request in s3.requests())


def test_names_mean_in_a_bucket_what_they_do_on_a_disk(s3, bucket):
    names = "a.bin a.idx a.txt ab.bin .h.bin x/1.bin x/1.idx x/.g/2.bin x/y/2.bin x/y/_SUCCESS x2/3.bin z[1]/4.bin"
    for name in (*names.split(), "x/p.tokenizer-0123456789abcdef/tokenizer.json"):
        Path("disk", name).parent.mkdir(parents=True, exist_ok=True)
        Path("disk", name).write_bytes(b"0")
    s3.upload("disk", bucket)
    for pattern in (
        "",
        "x",
        "x/",
        "a.bin",
        "*",
        "a?.bin",
        "*/",
        "x*",
        "x/**",
        "**/*.bin",
        "*/y",
        ".*",
        "x/.g",
        "[ax]*.bin",
    ):
        expected = [file.removeprefix("disk/") for file in files_of(glob.glob(f"disk/{pattern}", recursive=True))]
        for root in "disk", bucket:
            assert find_files(f"{root}/{pattern}") == [f"{root}/{name}" for name in expected], pattern
    assert find_files(f"{bucket}/z[1]") == [f"{bucket}/z[1]/4.bin"]
    assert find_files(f"{bucket}/x/?") == [f"{bucket}/x/y/2.bin"]
    assert find_files(f"{bucket}/*/[1]") == [f"{bucket}/x/1.idx"]


def test_a_search_of_a_table_agrees_with_bisect_in_few_requests(s3, bucket, monkeypatch):
    random = np.random.default_rng(0)
    even, uneven = np.cumsum(random.integers(0, 9, 200_000)), np.cumsum(np.repeat([0, 1, 10**6, 0], 5000))
    Path("disk/t").write_bytes(b"00" + even.tobytes() + uneven.tobytes())
    s3.upload("disk", bucket)
    file = stored_files.stored_file(f"{bucket}/t", Listing().stamp(f"{bucket}/t"))
    tables = file.tables(2, [(len(even), "<i8"), (len(uneven), "<i8")])
    s3.requests()
    for value in (values := random.integers(0, even[-1], 10).tolist()):
        assert stored_files.search(tables[0], value, 0, len(even), int(even[-1])) == bisect_right(even, value)
    assert len(s3.requests()) <= 2 * len(values)  # Halving would take eight for each.
    at_the_edges_of_pages = uneven[[*range(-(2 + 8 * len(even)) % 8192 // 8 - 1, len(uneven), 1024)]]
    for value in [-1, 10**12, *(at_the_edges_of_pages[:, None] + np.arange(-1, 3)).flatten().tolist()]:
        for low, high in (0, len(uneven)), (7000, 12_000):
            found = stored_files.search(tables[1], value, low, high, int(uneven[-1]))
            assert found == bisect_right(uneven, value, low, high)


def test_a_steps_reads_go_out_together_and_fetch_little_more_than_they_use(s3, bucket, monkeypatch):
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 1000)
    monkeypatch.setattr(fingerprints, "PROBES", 0)
    monkeypatch.setattr(integrity, "START_UP_BYTES", 0)
    write_skewed("disk/c", 200_000)
    s3.upload("disk", bucket)
    settings = config(f"{bucket}/c", shuffle=True, seq_len=2**14)
    settings.train.global_batch, settings.train.micro_batch = 8, 1
    samples, read_range, all_eight = open_samples(settings), BucketPath.read_range, threading.Barrier(8, timeout=60)

    def once_all_are_waiting(path, *where):
        if path.suffix == ".bin":
            all_eight.wait()
        return read_range(path, *where)

    monkeypatch.setattr(BucketPath, "read_range", once_all_are_waiting)
    s3.requests()
    batch = Batcher(settings, ProcessGroupManager.alone(torch.device("cpu")))(samples, 0)
    assert len(batch.micro_batches) == 8
    requests = s3.requests()
    assert len(requests) <= 8 * 8 and sum(request["bytes"] for request in requests) < 8 * 4 * 2 * 2**14
    assert [samples[i].tokens[0] for i in range(8)] and not s3.requests()  # They are in the cache.


def test_the_cache_is_bounded_and_fetches_a_page_once(s3, bucket):
    content = np.random.default_rng(0).bytes(1000)
    (path := BucketPath.parse(f"{bucket}/o")).write_bytes(content)
    etag, cache = path.stat().etag, PageCache(300)
    s3.misbehave(latency_s=0.05)
    s3.requests()
    found = []
    threads = [threading.Thread(target=lambda: found.append(cache.read(path, etag, 110, 290, 100))) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == [content[110:290]] * 8 and [it["range"] for it in s3.requests()] == ["bytes=100-299"]
    s3.misbehave()
    for start, stop in (0, 400), (950, 1000), (399, 400), (0, 1000), (5, 5):
        assert cache.read(path, etag, start, stop, 100) == content[start:stop] and cache.held_bytes <= 300
    assert [it["range"] for it in s3.requests()] == ["bytes=0-399", "bytes=900-999", "bytes=100-899"]


def test_prepared_files_bring_their_record_checksums_and_tokenizer(s3, bucket, monkeypatch):
    from tokenizers import Tokenizer, models

    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 1000)
    monkeypatch.setattr(fingerprints, "PROBES", 0)
    Path("words").mkdir()
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save("words/tokenizer.json")
    Path("words/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    Path("a.jsonl").write_text(f'{{"text": "{"ab" * 500}"}}\n' * 200)
    prepare(Options(inputs=["a.jsonl"], tokenizer="words", output="disk/p", workers=1))
    tokens = bytearray(Path("disk/p.bin").read_bytes())
    Path("words").rename("gone")
    tokens[len(tokens) // 2] ^= 1
    Path("disk/p.bin").write_bytes(tokens)
    s3.upload("disk", bucket)
    Path("disk").rename("gone too")
    samples = opened(bucket, seq_len=1000)
    assert "end with '</s>'" in "".join(samples.describe(1)) and samples[0].tokens[-2:].tolist() == [1, 2]
    copy = Tokenizer.from_buffer(tokenizer_files(*samples.sources.prepared_tokenizer())["tokenizer.json"])
    assert copy.get_vocab() == tokenizer.get_vocab()
    with pytest.raises(Refusal, match=rf"{bucket}/p\.bin does not match its checksum"):
        samples[100]
    with pytest.raises(Refusal, match=r"was prepared with the tokenizer .*words, but") as refusal:
        opened(bucket, tokenizer="bytes")
    assert "ithaca-copy" not in str(refusal.value)


def test_a_plan_samples_the_documents_that_it_would_on_a_disk(s3, bucket):
    write_skewed("disk/c", 5000)
    s3.upload("disk", bucket)
    on_disk, in_bucket = (sample_documents(config(f"{root}/c", seq_len=512)) for root in ("disk", bucket))
    assert in_bucket.lengths.tolist() == on_disk.lengths.tolist() and len(on_disk.lengths) > 1000


@pytest.mark.parametrize("fate", ["replaced", "deleted"])
def test_an_object_that_changes_under_the_run_is_an_error(s3, bucket, monkeypatch, fate):
    counting("disk/c", 100)
    s3.upload("disk", bucket)
    samples, tokens = opened(f"{bucket}/c"), BucketPath.parse(f"{bucket}/c.bin")
    monkeypatch.setattr(stored_files, "pages", PageCache())
    tokens.write_bytes(bytes(400)) if fate == "replaced" else tokens.unlink()
    with pytest.raises(Refusal, match=rf"{bucket}/c\.bin was {fate} under the run"):
        samples[3]


def test_what_cannot_be_read_is_refused_with_its_cause(s3, bucket, monkeypatch):
    monkeypatch.setattr("ithaca.engine.storage.s3.PATIENCE_S", 0.2)  # credentials that were there may come back
    counting("disk/c", 100)
    write_indexed("disk/s-00000-of-00002", [range(20)])
    Path("disk/raw.jsonl").write_text('{"text": "a"}')
    s3.upload("disk", bucket)
    for path, message in (
        (f"{bucket}/raw.jsonl", r"raw\.jsonl, are not read from a bucket\. Run `ithaca prepare`"),
        (f"{bucket}/none", r"none matches no file.*Check the address"),
        (f"{bucket}/s", "is missing 1 of its 2 shards"),
        (f"{bucket}-other/c", "there is no such bucket"),
    ):
        with pytest.raises(Refusal, match=message):
            opened(path, tokenizer="bytes")
    s3.misbehave(1, ["denied"], only="c.idx")
    with pytest.raises(Refusal, match=r"Cannot read .*c\.idx: .*AccessDenied; check the credentials"):
        opened(f"{bucket}/c")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    _client.cache_clear()
    with pytest.raises(Refusal, match="no usable credentials"):
        opened(f"{bucket}/c")
