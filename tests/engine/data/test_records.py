import gzip
import io
import json
import tracemalloc
from itertools import pairwise

import pyarrow
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from ithaca.engine.data import records
from ithaca.engine.data.records import Broken, is_record_file, scan
from ithaca.engine.data.streams import open_raw
from ithaca.parallel_state.errors import Refusal

RECORDS = [{"text": f'{n}: Ἰθάκη\u2028\x85 "]}},\r\n🚢' + "x" * (n % 7 * 9), "id": n * 1001} for n in range(40)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES).encode() + b"\n"
ARRAY = json.dumps(RECORDS, indent=1).encode()
zstd = zstandard.ZstdCompressor(write_checksum=True).compress


def zstd_with_a_long_window(content):
    """As `zstd --long=28` writes it. Readers refuse such a window by default."""
    packer = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=28)
    ).compressobj()
    return packer.compress(content) + packer.flush()


def as_parquet(rows, **options):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=7, **options)
    return file.getvalue()


PARQUET = as_parquet(RECORDS, write_page_checksum=True)
SAVED = {
    "plain.jsonl": JSONL,
    "no final newline.JSONL": JSONL[:-1],
    "windows.ndjson": "\r\n".join(LINES).encode("utf-8-sig"),
    "old mac.jsonl": "\r".join(LINES).encode(),
    "blank lines.jsonl": ("\n \n" + "\n\t\n".join(LINES) + "\n\n").encode(),
    "joined.jsonl.001": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    **{f"{name}.jsonl": "\r\n".join(LINES).encode(name) for name in ("utf-16", "utf-16-be", "utf-16-le", "utf-32")},
    "lines.json.gz": gzip.compress(JSONL[:99]) + gzip.compress(JSONL[99:]),
    "frames.jsonl.ZST": b"\x50\x2a\x4d\x18\0\0\0\0" + zstd(JSONL[:99]) + zstd(JSONL[99:]),
    "long window.jsonl.zst": zstd_with_a_long_window(JSONL),
    "unpacked by a browser.jsonl.gz": JSONL,
    "packed.jsonl": gzip.compress(JSONL.decode().encode("utf-16")),
    "array.json": ARRAY,
    "one line.jsonl": json.dumps(RECORDS).encode("utf-8-sig"),
    "powershell.json.zst": zstd(ARRAY.decode().replace("\n", "\r\n").encode("utf-16")),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "table.PARQUET": PARQUET,
    "pandas.parquet.gzip": as_parquet(RECORDS, compression="gzip"),
    "wrapped.parquet.gz": gzip.compress(PARQUET),
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    with open_raw(path := str(folder / name)) as raw:
        found = list(scan(path, raw))
    for place, record in found:
        if isinstance(record, Broken):
            raise Refusal(f"{place}: {record.fault}")
    return [(place.row or place.line, record) for place, record in found]


@pytest.mark.parametrize("name", SAVED)
def test_files_as_they_are_saved_whole_and_in_parts(tmp_path, name):
    content = SAVED[name]
    assert is_record_file(name)
    assert [record for _, record in read(tmp_path, name, content)] == RECORDS
    raw = io.BytesIO(content)
    whole = [(str(place), record) for place, record in scan(name, raw)]
    for count in (2, 61):
        edges = [len(content) * index // count for index in range(count + 1)]
        parts = [[(str(place), record) for place, record in scan(name, raw, range(*ends))] for ends in pairwise(edges)]
        assert [each for part in parts for each in part] == whole


def test_a_cut_at_any_byte_loses_and_doubles_nothing():
    content = b'\xef\xbb\xbf{"a": 1}\r\n\n{"a": 2}\n{"a": 3}'
    for cut in range(len(content) + 1):
        parts = range(cut), range(cut, len(content))
        assert [record["a"] for part in parts for _, record in scan("a.jsonl", io.BytesIO(content), part)] == [1, 2, 3]


@pytest.mark.parametrize("chunk", [1, 2, 3, 17])
def test_an_array_is_read_alike_wherever_the_window_ends(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "CHUNK", chunk)
    rows = [{"a": [True, None, -1.5e-7, float("-inf")] * n, "b": "🚢" * n} for n in range(30)]
    assert read(tmp_path, "a.json", json.dumps(rows).encode()) == list(enumerate(rows, 1))


def test_numbers_and_names(tmp_path):
    assert [number for number, _ in read(tmp_path, "a.jsonl", b"\n{}\n\n{}")] == [2, 4]
    assert [number for number, _ in read(tmp_path, "a.parquet", PARQUET)] == [*range(1, 41)]
    assert read(tmp_path, "a.json", b" [ ] ") == read(tmp_path, "a.jsonl", b"") == []
    assert not any(map(is_record_file, ["a.txt", "a.txt.gz", "a.jsonl/b", "a.json.txt", "jsonl"]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n\n{"text": "cut', "line 3: this is not JSON"),
        ("a.jsonl", b"{}\n[1]\n", r"line 2: '\[1\]' is not a JSON object"),
        ("a.jsonl", b'{}\r\n{"text": "caf\xe9"}', "line 2: byte 0xe9 is not UTF-8"),
        ("a.jsonl", b"{}\n" + b'{"a":' * 10**5, "line 2: the record is nested too deeply"),
        ("a.jsonl", b'{"a": ' + b"1" * 10**4 + b"}", "line 1: a number has too many digits"),
        ("a.jsonl", "{}\n{}".encode("utf-16")[:-1], "is not UTF-16"),
        ("a.json", b'[{},\n{"a":\n nope}]', r"line 3 \(record 2\): this is not JSON"),
        ("a.json", b"[{}\n{}]", "line 2.*a comma is missing"),
        ("a.json", b"[{}, 3]", r"line 1 \(record 2\): '3' is not a JSON object"),
        ("a.json", b"[{},\n{}", "line 2.*ends inside the array"),
        ("a.json", b"[{}]\n[{}]", "line 2.*more follows"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-4], "is damaged or cut short"),
        ("a.jsonl.zst", zstd(JSONL)[:-4], "is damaged or cut short"),
        ("a.parquet", PARQUET[:-1], "cannot be read as Parquet"),
        ("a.parquet", b"", "cannot be read as Parquet"),
    ],
    ids=range(15),
)
def test_damage_is_named(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=f"{name},? {message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("start", [b'{"text": "', b'[{"text": "'])
def test_an_endless_record_is_refused_at_the_limit(tmp_path, monkeypatch, start):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 2**20)
    bomb = zstd(start) + zstd(b"a" * 2**22) * 2**12  # 16 GiB
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=r"line 1.*longer than the limit"):
            read(tmp_path, "a.json.zst", bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), st.binary(max_size=6)), min_size=1, max_size=3)


def damaged(content, edits, cut):
    for where, removed, inserted in edits:
        at = int(where * len(content))
        content = content[:at] + inserted + content[at + (len(inserted) if removed > 3 else removed) :]
    return content if cut is None else content[: int(cut * len(content))]


@pytest.mark.parametrize(
    "name", ["plain.jsonl", "array.json", "utf-16.jsonl", "packed.jsonl", "a.json.zst", "a.parquet"]
)
@settings(max_examples=120)
@given(edits=EDITS, cut=st.none() | st.floats(0, 1))
def test_any_damage_is_refused_or_read_as_another_reader_does(tmp_path, name, edits, cut):
    content = damaged((SAVED | {"a.json.zst": zstd(JSONL), "a.parquet": PARQUET})[name], edits, cut)
    try:
        got = [record for _, record in read(tmp_path, name, content)]
    except Refusal as refusal:
        assert name in str(refusal)
    else:
        if name == "a.parquet":  # its footer has no checksum
            assert got == parquet.read_table(tmp_path / name, use_threads=False).to_pylist()
        elif not (text := content.decode(json.detect_encoding(content), "replace")).strip():
            assert got == []
        elif name in ("packed.jsonl", "a.json.zst"):
            assert got == RECORDS
        elif name == "array.json":
            assert got == json.loads(content)
        else:
            assert got == [json.loads(line) for line in text.replace("\r", "\n").split("\n") if line.strip()]
    assert pyarrow.default_memory_pool().max_memory() < 2**30
