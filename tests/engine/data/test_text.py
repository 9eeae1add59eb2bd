import gzip
import json
import os

import pytest
import tokenizers

from ithaca.engine.data import text
from ithaca.engine.data.files import stdlib_files
from ithaca.engine.data.tokenizer import Tokenizer
from ithaca.parallel_state.errors import Refusal

from .helpers import opened

TEXT = "Sing, Muse —\n\nπολύτροπον\u2028 🚢\n"


def whole(path, size, tokenizer="bytes", **settings):
    return opened(path, seq_len=size - 1, tokenizer=tokenizer, **settings)[0]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_files_as_they_are_saved(tmp_path, encoding, newline):
    (tmp_path / "A.TXT").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    expected = [*TEXT.encode(), 256]
    assert whole(tmp_path / "A.TXT", len(expected)).tokens.tolist() == expected


def test_a_folder_is_its_files_in_order_and_is_left_as_it_was(tmp_path):
    (tmp_path / "c").mkdir()
    for name, content in {"b.txt": "b", "a.md": "aa", "c/d": "d", "bb.txt": "", ".hidden": "\0"}.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "c" / "loop").symlink_to(tmp_path)
    before = sorted(os.listdir(tmp_path))
    sample = whole(tmp_path, 7)
    assert sample.tokens.tolist() == [97, 97, 256, 98, 256, 100, 256]
    assert sample.document_starts.tolist() == [3, 5]
    assert whole(tmp_path / "*.txt", 2).tokens.tolist() == [98, 256]
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.CSV.gz", gzip.compress(b"text\nhello\n"), r"is a \.csv file"),
        ("a.jsonl", b'{"body": "hello"}\n', "line 1: the record has no field 'text'.*--field"),
        ("a.txt.gz", gzip.compress(b"hello")[:-1], "is damaged or cut short"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.txt", "café au lait".encode("latin-1"), r"is not UTF-8 text \(byte 3 is 0xe9\)"),
        ("a.txt", "no byte order mark".encode("utf-16-le"), "holds NUL"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "is not UTF-16"),
        ("a.txt", b"\xef\xbb\xbf", "is empty"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 1\n", "is a Git LFS pointer"),
    ],
    ids=range(9),
)
def test_what_is_not_text_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=f"{name},? {message}"):
        opened(tmp_path / name, tokenizer="bytes")


def test_limits_pipes_and_missing_settings(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(Refusal, match=r"set data\.tokenizer"):
        opened(tmp_path / "a.txt")
    with pytest.raises(Refusal, match=r"a\.txt has token id 256"):
        opened(tmp_path / "a.txt", tokenizer="bytes", vocab_size=256)
    os.truncate(tmp_path / "a.txt", text.MAX_SOURCE_BYTES + 1)
    with pytest.raises(Refusal, match="over the limit"):
        opened(tmp_path / "a.txt", tokenizer="bytes")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"a" * 1001))
    monkeypatch.setattr(text, "MAX_SOURCE_BYTES", 1000)
    with pytest.raises(Refusal, match="over the limit"):
        opened(tmp_path / "b.txt.gz", tokenizer="bytes")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Refusal, match="a pipe"):
        opened(tmp_path / "pipe", tokenizer="bytes")


def test_the_standard_library():
    names = [file.split(os.sep) for file in stdlib_files()]
    assert not any({"test", "site-packages"} & set(parts[-3:]) for parts in names)
    samples = opened("python-stdlib", tokenizer="bytes", seq_len=40, vocab_size=257)
    with open(samples.documents(0)[0].file, "rb") as file:
        assert bytes(samples[0].tokens.tolist()) == file.read(41)
    assert samples.state(0)["sources"][0]["order"]["size"] > 2_000_000


@pytest.fixture
def model(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 70000}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=10)
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("a b b a")
    return tmp_path / "model"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "</s>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "</s>"}}),
        ("config.json", {"eos_token_id": [1, 0]}),
    ],
)
def test_a_hugging_face_tokenizer(model, name, content, encoding):
    (model / name).write_text(json.dumps(content), encoding)
    for settings in {"tokenizer": str(model)}, {"tokenizer": None, "hf": str(model / name)}:
        assert whole(model.parent / "a.txt", 6, **settings).tokens.tolist() == [0, 2, 70000, 70000, 2, 1]


def test_a_tokenizer_that_cannot_be_used(model, monkeypatch):
    def refused(message):
        with pytest.raises(Refusal, match=message):
            whole(model.parent / "a.txt", 5, str(model))

    refused("names no EOS")
    (model / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    refused("which the tokenizer lacks")
    (model / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    monkeypatch.setattr(Tokenizer, "max_characters", 6)
    refused("takes at once")
    (model / "tokenizer.json").write_text("{}")
    refused("is not a tokenizer")
    (model / "tokenizer.json").write_text("{")
    refused("as JSON")
    (model / "tokenizer.json").unlink()
    refused(r"has no tokenizer\.json")
