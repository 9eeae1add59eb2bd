"""What a start reads is counted: it must not grow with the ranks, nor faster than the shards."""

import json
import os
import shutil
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.data import (
    DataSource,
    counts_cache,
    division,
    fingerprints,
    integrity,
    long_documents,
    open_samples,
    open_validation,
    packing,
    stored_files,
    write_indexed,
)
from ithaca.engine.data.indexed import IndexedShard
from ithaca.engine.data.prepared import RECORD, Prepared, UsedTokenizer, shard_name
from ithaca.engine.job.team import Team
from ithaca.engine.prepare.checksum import checksum
from ithaca.engine.prepare.conversion import Options, prepare
from ithaca.models import register
from ithaca.parallel_state.errors import Refusal
from tests.ranks import run_ranks

from .helpers import config, counting, numbered, opened


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def prepared_set(name, shards, lengths=(3, 0, 30, 9, 8, 12) * 6):
    """Its files are those that `ithaca prepare` would write."""
    Path(name).parent.mkdir(exist_ok=True)
    used = UsedTokenizer(name="bytes", size=257, digest="0", eos=256, bos=None)
    for number in range(shards):
        numbered(prefix := shard_name(name, number, shards), lengths, base=1000 * number)
        list(checksum([f"{prefix}.bin"]))
        record = Prepared(tokenizer=used, job="0", stamp="0", bin_bytes=4 * sum(lengths))
        Path(prefix + RECORD).write_text(record.model_dump_json())


def as_if_large(patch):
    """A few hundred tokens are then probed, scanned in runs and packed in groups, as trillions are."""
    patch.setattr(fingerprints, "WHOLE_TOKENS", 600)
    patch.setattr(fingerprints, "PROBE_TOKENS", 8)
    patch.setattr(long_documents, "RUN_SEQUENCES", 4)
    patch.setattr(long_documents, "RUNS_A_SCAN", 3)
    patch.setattr(packing, "GROUP_SAMPLES", 4)
    patch.setattr(packing, "GROUP_UNITS", 64)
    patch.setattr(division, "ITEMS_A_ROUND", 5)


def start(settings, team=None):
    """Returns what a start gives, and counts its reads of each file, of a disk or a bucket."""
    reads = Counter()
    with pytest.MonkeyPatch.context() as patch:
        as_if_large(patch)
        for owner, name in (stored_files.DiskFile, "_map"), (stored_files.BucketFile, "read"):
            read = getattr(owner, name)
            patch.setattr(owner, name, lambda file, *a, read=read: reads.update([file.path]) or read(file, *a))
        samples = open_samples(settings, team=team)
        valid = open_validation(settings, samples.sources)
        found = [samples.describe(10), samples.state(0), {name: len(each) for name, each in valid.items()}]
        at_start = reads.copy()
        found += [
            [samples[i].tokens.tolist() for i in range(12)],
            [it[len(it) - 1].tokens.tolist() for it in valid.values()],
        ]
    return found, at_start


def start_together(settings):
    return start(settings, Team(dist.group.WORLD))


def blend(root):
    prepared_set("data/web", 6)
    counting("data/small", 200)
    counting("data/bare", 700)
    counting("data/valid", 90)
    train = [f"{root}/web", {"path": f"{root}/web", "min_tokens": 9}, f"{root}/small", f"{root}/bare"]
    return config(train, shuffle=True, pack=True, valid_share=0.3, valid=f"{root}/valid")


def test_three_ranks_together_read_what_one_does_and_get_the_same_samples():
    expected, alone = start(settings := blend("data"))
    found, reads = zip(*run_ranks(3, start_together, settings), strict=True)
    assert list(found) == [expected] * 3
    assert sum(reads, Counter()) == alone
    assert max(each.total() for each in reads) < 0.5 * alone.total()


@pytest.mark.slow
def test_three_ranks_list_a_bucket_once_and_divide_its_shards(s3, bucket):
    settings = blend(bucket)
    s3.upload("data", bucket)
    s3.requests()
    expected, alone = start(settings)
    listings = [request for request in s3.requests() if not request["range"]]
    found, reads = zip(*run_ranks(3, start_together, settings), strict=True)
    assert list(found) == [expected] * 3 and sum(reads, Counter()) == alone
    assert len([request for request in s3.requests() if not request["range"]]) == len(listings) == 4


@pytest.mark.slow
def test_the_tables_of_prepared_conversations_are_fetched_by_one_rank(s3, bucket):
    records = [{"prompt": "p" * (number % 9), "completion": f"{number}"} for number in range(1, 60)]
    Path("a.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    for shard in range(3):
        prepare(Options(inputs=["a.jsonl"], tokenizer="bytes", output="data/c", workers=1, shard=(shard, 3)))
    s3.upload("data", bucket)
    on_disk, in_bucket = (config({"path": root, "min_tokens": 6}, seq_len=64) for root in ("data", bucket))
    s3.requests()
    assert run_ranks(2, open_together, in_bucket) == [open_together(on_disk)] * 2
    fetched = Counter(it["path"] for it in s3.requests() if it["path"].endswith(".conversations"))
    assert list(fetched.values()) == [1, 1, 1]


def open_together(settings):
    samples = open_samples(settings, team=Team(dist.group.WORLD))
    return samples.state(0)["sources"][0]["fingerprint"], [samples[i].tokens.tolist() for i in range(4)]


def refusal_together(settings):
    with pytest.raises(Refusal) as refusal:
        start_together(settings)
    return str(refusal.value)


def test_a_fault_that_one_rank_finds_stops_all():
    settings = blend("data")
    os.truncate("data/web-00005-of-00006.idx", 100)
    assert all("web-00005-of-00006.idx is damaged" in it for it in run_ranks(2, refusal_together, settings))


def start_from_a_copy_of_its_own(settings):
    os.chdir(f"node{dist.get_rank()}")
    integrity.START_UP_BYTES = stored_files.CLOCK_LAG_NS = 0
    return start_together(settings)[0]


def test_nodes_may_have_their_own_copies_with_other_times():
    Path("node0").mkdir()
    counting("node0/c", 700)
    shutil.copytree("node0", "node1")
    for file in Path("node1").iterdir():
        os.utime(file, ns=(0, 0))
    first, second = run_ranks(2, start_from_a_copy_of_its_own, config("c"))
    assert first == second and first[3][1] == list(range(8, 17))


@pytest.mark.parametrize("ending", [None, "", "-*.bin"], ids=["one source", "a source each", "a glob each"])
def test_more_sets_in_a_folder_do_not_list_it_more_often(monkeypatch, ending):
    listed = Counter()
    for own in os.listdir, os.scandir:
        monkeypatch.setattr(os, own.__name__, lambda path, own=own: listed.update([str(path).strip("/")]) or own(path))
    for folder, sets in ("few", 2), ("many", 8):
        for number in range(sets):
            prepared_set(f"{folder}/set{number}", 2, [20])
        del listed[folder]
        opened(folder if ending is None else [f"{folder}/set{number}{ending}" for number in range(sets)])
    assert 0 < listed["few"] == listed["many"]


def test_long_work_counts_as_progress(monkeypatch):
    """The reads between two ticks do not grow with the corpus."""

    def longest_silence(shards, documents):
        prepared_set(name := f"data/web{shards}", shards, (3, 30, 9) * documents)
        counting(bare := f"data/bare{shards}", 1000 * shards)
        entries, silences = [{"path": name, "min_tokens": 9}, bare], [0]
        with pytest.MonkeyPatch.context() as patch:
            as_if_large(patch)
            patch.setattr(long_documents, "SCAN_THREADS", 1)
            patch.setattr(stored_files.DiskFile, "_map", lambda *a: silences.append(silences.pop() + 1) or read(*a))
            open_samples(config(entries, valid_share=0.1), team=Team(tick=lambda: silences.append(0)))
        return max(silences), sum(silences)

    read = stored_files.DiskFile._map
    (few, total_of_few), (many, total_of_many) = longest_silence(2, 10), longest_silence(16, 40)
    assert many <= few + 2 and total_of_many > 2 * total_of_few


@register("test_many_documents")
class ManyDocuments(DataSource):
    count: int = 0

    def __len__(self):
        return self.count

    def document(self, index, encode):
        return [index] * 9


def test_reading_raw_text_and_a_plugins_documents_counts_as_progress():
    def ticks(entry):
        count = Counter()
        open_samples(config(entry, tokenizer="bytes"), team=Team(tick=lambda: count.update("t")))
        return count.total()

    for folder, files in ("few", 1), ("many", 5):
        Path(folder).mkdir()
        for number in range(files):
            Path(folder, f"{number}.txt").write_text("some text")
    assert ticks("many") == ticks("few") + 4
    assert ticks({"type": "test_many_documents", "count": 1000}) > ticks({"type": "test_many_documents", "count": 9})


documents = st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=12)


@settings(max_examples=60)
@given(documents, st.integers(1, 9))
def test_long_documents_may_have_any_number_of_sequences(tmp_path_factory, documents, shortest):
    documents = [*documents, [4, 5], []]  # With these, there may be as many sequences as documents.
    prefix, lengths = tmp_path_factory.getbasetemp() / "split", np.array([n for each in documents for n in each], "<i4")
    tables = lengths, 4 * (np.cumsum(lengths, dtype="<i8") - lengths), np.cumsum([0, *map(len, documents)])
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(documents) + 1)
    prefix.with_suffix(".idx").write_bytes(head + b"".join(table.tobytes() for table in tables))
    np.arange(lengths.sum(), dtype="<i4").tofile(prefix.with_suffix(".bin"))
    ids = iter(range(lengths.sum()))
    whole = [[next(ids) for _ in range(sum(each))] for each in documents]
    stream = [token for document in whole if len(document) >= shortest for token in document]
    with pytest.MonkeyPatch.context() as patch:
        as_if_large(patch)
        samples = opened({"path": str(prefix), "min_tokens": shortest}, seq_len=2)
        for i in range((len(stream) - 1) // 2):
            assert samples[i].tokens.tolist() == stream[2 * i : 2 * i + 3]
            assert all(len(whole[span.document]) >= shortest for span in samples.documents(i))


def test_long_documents_of_raw_text_are_found_in_runs_of_tokens(monkeypatch):
    monkeypatch.setattr(long_documents, "RUN_TOKENS", 7)
    monkeypatch.setattr(long_documents, "RUNS_A_SCAN", 2)
    texts = [letter * length for letter, length in zip("abcdefg", (2, 20, 6, 1, 5, 3, 9), strict=True)]
    Path("a.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    stream = [token for text in texts if len(text) >= 5 for token in [*text.encode(), 256]]
    samples = opened({"path": "a.jsonl", "min_tokens": 6}, seq_len=len(stream) - 1, tokenizer="bytes")
    assert samples[0].tokens.tolist() == stream


def test_a_later_start_does_not_scan_again_unless_the_files_or_the_counts_differ(monkeypatch):
    monkeypatch.setattr(long_documents, "CACHED_DOCUMENTS", 0)
    scans, lengths_of = [], IndexedShard.document_lengths
    monkeypatch.setattr(IndexedShard, "document_lengths", lambda *a: scans.append(a) or lengths_of(*a))

    def size_and_scans(shortest=9):
        scans.clear()
        return opened({"path": "c", "min_tokens": shortest}).state(0)["sources"][0]["order"]["size"], len(scans)

    numbered("c", [10, 2, 20])
    assert [size_and_scans(), size_and_scans(), size_and_scans(11)] == [(30, 1), (30, 0), (20, 1)]
    for file in Path("cache/ithaca/long-documents").iterdir():
        file.write_bytes(file.read_bytes()[:-8] + np.int64(31).tobytes())
    assert [size_and_scans(), size_and_scans()] == [(30, 1), (30, 0)]
    write_indexed("c", [range(1), range(1), range(30)])
    os.utime("c.idx", ns=(0, 0))
    monkeypatch.setattr(counts_cache, "MOST_BYTES", 40)
    assert size_and_scans() == (30, 1) and len(os.listdir("cache/ithaca/long-documents")) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert [size_and_scans(), size_and_scans()] == [(30, 1), (30, 1)]
