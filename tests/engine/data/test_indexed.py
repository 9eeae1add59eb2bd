import os
import resource
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ithaca.engine.data import DocumentSpan, fingerprints, open_validation, write_indexed
from ithaca.parallel_state.errors import Refusal

from .helpers import config, counting, heads, opened


@pytest.fixture(scope="module")
def megatron():
    from megatron.core.datasets import indexed_dataset

    return indexed_dataset


def build(megatron, prefix, documents, dtype):
    """Each document is a list of sequences."""
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sequences in documents:
        builder.add_document([token for sequence in sequences for token in sequence], list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_reads_what_megatron_writes(megatron, tmp_path, dtype):
    rng = np.random.default_rng(0)
    top = min(np.iinfo(dtype).max, 151935)
    documents = [
        [rng.integers(0, top + 1, rng.integers(0, 7)).tolist() for _ in range(rng.integers(0, 4))] for _ in range(60)
    ]
    documents = [[], [[]], *documents, [[]], []]
    samples = opened(build(megatron, tmp_path / "c", documents, dtype), seq_len=5)
    places = [(d, at, t) for d, doc in enumerate(documents) for at, t in enumerate(t for part in doc for t in part)]
    count = (len(places) - 1) // 5
    for i in range(count + 3):
        window = places[i % count * 5 :][:6]
        assert samples[i].tokens.tolist() == [token for _, _, token in window]
        assert samples[i].document_starts.tolist() == [k for k in range(1, 6) if window[k][1] == 0]
        assert samples[i].tokens.dtype == samples[i].document_starts.dtype == np.int64
        spans = samples.documents(i)
        assert [(s.document, at) for s in spans for at in range(s.start, s.stop)] == [place[:2] for place in window]


def test_megatron_reads_what_we_write(megatron, tmp_path):
    documents = [[1, 65535, 3], [], [4]]
    write_indexed(tmp_path / "c", documents, np.uint16)
    dataset = megatron.IndexedDataset(str(tmp_path / "c"))
    assert [dataset[i].tolist() for i in range(len(dataset))] == documents
    assert dataset.document_indices.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="cannot hold"):
        write_indexed(tmp_path / "c", [[65536]], np.uint16)


def test_document_ends_come_from_the_index(megatron, tmp_path):
    documents = [[[7] * 16], [[7] * 4 + [0]], [[7, 7, 0, 7], [7] * 6 + [0]]]
    samples = opened(build(megatron, tmp_path / "c", documents, np.uint16), seq_len=31)
    assert samples[0].document_starts.tolist() == [16, 21]


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_ids_do_not_wrap(tmp_path, suffix):
    ids = [0, 32768, 65535, 65536, 151935]
    write_indexed(tmp_path / "c.v1", [ids], np.int32)
    assert opened(tmp_path / f"c.v1{suffix}", seq_len=4, vocab_size=151936)[0].tokens.tolist() == ids
    with pytest.raises(Refusal, match=r"c\.v1\.bin has token id 151935 at token 4.*vocab_size=151935"):
        opened(tmp_path / f"c.v1{suffix}", seq_len=4, vocab_size=151935)


@pytest.mark.parametrize("bad", [-1, 100])
def test_a_bad_id_that_start_up_cannot_see_is_refused_when_read(tmp_path, monkeypatch, bad):
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 1000)
    tokens = np.zeros(200_000, np.int32)
    tokens[2001] = bad
    write_indexed(tmp_path / "c", [tokens])
    samples = opened(tmp_path / "c", vocab_size=100)
    with pytest.raises(Refusal, match=f"token id {bad} at token 2001"):
        samples[250]
    tokens[100_000:107_000] = bad
    write_indexed(tmp_path / "c", [tokens])
    with pytest.raises(Refusal, match=f"token id {bad} at token 10"):
        opened(tmp_path / "c", vocab_size=100)


@pytest.mark.parametrize("pattern", ["", "*", "*.bin", "**/*.idx", "s[0-9][0-9][0-9]"])
def test_shards_lie_end_to_end_with_few_files_open(tmp_path, pattern):
    for shard in range(100):
        write_indexed(tmp_path / f"s{shard:03}", [range(3 * shard, 3 * shard + 3)])
    write_indexed(tmp_path / "s050-empty", [])
    (tmp_path / "manifest.json").write_text("{}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        samples = opened(tmp_path / pattern, seq_len=7)
        assert heads(samples, 0, 43) == [*range(0, 294, 7), 0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert samples[1].document_starts.tolist() == [2, 5]
    assert samples.documents(1)[0] == DocumentSpan(str(tmp_path / pattern), str(tmp_path / "s002.bin"), 0, 1, 3)
    assert ("manifest.json" in "".join(samples.describe(1))) == (pattern in ("", "*"))


def test_missing_empty_and_short_sources(tmp_path):
    with pytest.raises(Refusal, match="nothing matches no file"):
        opened(tmp_path / "nothing")
    with pytest.raises(Refusal, match="Several sources are written"):
        opened("0.7 web 0.3 code")
    with pytest.raises(Refusal, match="holds no files"):
        opened(tmp_path)
    write_indexed(tmp_path / "c", [[], []])
    with pytest.raises(Refusal, match="c is empty"):
        opened(tmp_path / "c")
    with pytest.raises(Refusal, match=r"c has 8 tokens.*seq_len=8"):
        opened(counting(tmp_path / "c", 8))
    assert heads(opened(counting(tmp_path / "c", 9)), 0, 2) == [0, 0]
    (tmp_path / "c.idx").unlink()
    with pytest.raises(Refusal, match=r"c\.idx is missing"):
        opened(tmp_path / "c")


def test_a_file_cut_under_the_run_is_refused(tmp_path):
    samples = opened(counting(tmp_path / "c", 5000))
    os.truncate(tmp_path / "c.bin", 100)
    with pytest.raises(Refusal, match=r"c\.bin changed under the run"):
        samples[600]


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"TNTIDX", "starts with"),
        (9, b"\2", "version is 2"),
        (17, b"\7", "dtype code 7"),
        (17, b"\5", "not a pair"),
        (18, struct.pack("<Q", 2**62), "header that counts"),
        (34 + 4, struct.pack("<i", -10), "offsets and lengths disagree"),
        (54 + 16, struct.pack("<q", 2**62), "offsets and lengths disagree"),
        (94 + 16, struct.pack("<q", 0), "out of order"),
        (94 + 16, bytes(16), "out of order"),
        (94 + 40, struct.pack("<q", 4), "cover sequences 0 to 4"),
    ],
)
def test_damage_is_named(tmp_path, offset, data, message):
    with open(f"{counting(tmp_path / 'c', 50)}.idx", "r+b") as file:
        file.seek(offset)
        file.write(data)
    with pytest.raises(Refusal, match=rf"c\.idx.*{message}"):
        opened(tmp_path / "c")


numbers = st.sampled_from([-(2**63), -1, 0, 1, 4, 40, 41, 2**31, 2**63 - 1]).map(lambda n: struct.pack("<q", n))
edits = st.tuples(st.integers(0, 141) | st.sampled_from(range(54, 142, 8)), numbers | st.binary(min_size=1, max_size=4))


@settings(max_examples=250)
@given(st.lists(edits, max_size=2), st.sampled_from(["", "", "", "", "idx", "bin"]), st.integers(0, 220), st.booleans())
def test_any_damage_is_refused_or_leaves_the_tokens_right(tmp_path_factory, edits, resized, size, after_opening):
    prefix = counting(tmp_path_factory.getbasetemp() / "damaged", 50)
    samples = opened(prefix) if after_opening else None  # as with a corpus too large to check at start-up
    with open(f"{prefix}.idx", "r+b") as file:
        for offset, data in edits:
            file.seek(offset)
            file.write(data)
    if resized:
        os.truncate(f"{prefix}.{resized}", size)
    try:
        samples = samples or opened(prefix)
        for i in range(6):
            assert samples[i].tokens.tolist() == list(range(8 * i, 8 * i + 9))
            assert sum(span.stop - span.start for span in samples.documents(i)) == 9
    except Refusal as refusal:
        assert str(prefix) in str(refusal)


@settings(max_examples=200)
@given(st.lists(edits, min_size=1, max_size=3), st.booleans(), st.sampled_from([None, 5]), st.sampled_from([0, 0.3]))
def test_damage_that_start_up_misses_never_crashes_packing_or_selecting(tmp_path_factory, edits, pack, shortest, share):
    prefix = counting(tmp_path_factory.getbasetemp() / "damaged", 50)
    with open(f"{prefix}.idx", "r+b") as file:
        for offset, data in edits:
            file.seek(max(offset, 34))  # past the header
            file.write(data)
    entry, options = {"path": str(prefix), "min_tokens": shortest}, {"pack": pack, "valid_share": share}
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fingerprints, "WHOLE_TOKENS", 0)
            patch.setattr(fingerprints, "PROBES", 0)
            patch.setattr(fingerprints, "PROBE_TOKENS", 1)
            samples, held = opened(entry, **options), open_validation(config(entry, **options))
        for sample in [*map(samples.__getitem__, range(8)), *(s for source in held.values() for s in source)]:
            assert len(sample.tokens) == 9 and sample.tokens.max() < 50
    except Refusal as refusal:
        assert str(prefix) in str(refusal)


def test_a_blend_of_a_trillion_tokens_needs_little_memory(tmp_path):
    for name, sequences in ("a", 900), ("b", 124):
        with open(tmp_path / f"{name}.idx", "wb") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, sequences, sequences + 1))
            file.write(np.full(sequences, 2**30, "<i4").tobytes() + (np.arange(sequences) * 2**31).tobytes())
            file.write(np.arange(sequences + 1).tobytes())
        with open(tmp_path / f"{name}.bin", "wb") as file:
            file.truncate(sequences * 2**31)
    tracemalloc.start()
    try:
        samples = opened([(tmp_path / "a", 1 / 3), (tmp_path / "b", 1 / 7)], seq_len=1000, shuffle=True)
        assert len(samples[0].tokens) == len(samples[10**9].tokens) == 1001
        assert abs(samples.state(10**9)["sources"][0]["position"] - 7 * 10**8) <= 1
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
        for name in "ab":
            (tmp_path / f"{name}.bin").unlink()
