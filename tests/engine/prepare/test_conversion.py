import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tokenizers
import zstandard

from ithaca.engine.data import documents, indexed_writer, write_indexed
from ithaca.engine.data.tokenizer import Tokenizer
from ithaca.parallel_state.errors import Refusal
from tests.engine.data.helpers import opened
from tests.engine.data.test_records import as_parquet
from tests.local_cluster import until

from .conftest import TEXTS, jsonl, trained


def written(*prefixes):
    """As megatron-core reads them."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    found = []
    for prefix in prefixes or ["out/c"]:
        if os.path.getsize(f"{prefix}.bin"):
            dataset = IndexedDataset(prefix)
            assert dataset.document_indices.tolist() == [*range(len(dataset) + 1)]
            found += [dataset[index].tolist() for index in range(len(dataset))]
    return found


def expected(tokenizer, texts):
    """A text that spells out the BOS gets no second one."""
    return [[*tokenizer.encode(text, add_special_tokens=not text.startswith("<s>")).ids, 1] for text in texts]


def files(folder="out"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stream(source, size, **settings):
    sample = opened(source, seq_len=size - 1, **{"tokenizer": "tok"} | settings)[0]
    return [document.tolist() for document in np.split(sample.tokens, sample.document_starts)]


@pytest.fixture
def mixed(tokenizer):
    """`TEXTS`, in a file of each kind."""
    Path("in/deeper").mkdir(parents=True)
    for name, content in {
        "1.JSONL": jsonl([*TEXTS[:60], ""]),
        "2.json.gz": gzip.compress(jsonl(TEXTS[60:70])),
        "3.json": json.dumps([{"text": text} for text in TEXTS[70:80]], indent=2).encode("utf-16"),
        "4.parquet": as_parquet([{"text": text, "id": 1} for text in TEXTS[80:140]], compression="none"),
        "5.part-1.zst": zstandard.compress(jsonl(TEXTS[140:148])),
        "6.jsonl": b"",
        "README.md": b"About the data",
        "SHA256SUMS": b"0123abc  1.JSONL",
        "1.JSONL:Zone.Identifier": b"[ZoneTransfer]",
        "_committed_123": b'{"added": []}',
        "deeper/desktop.ini": "[.ShellClassInfo]".encode("utf-16"),
        "deeper/Thumbs.db": b"\xd0\xcf\0",
        "deeper/7.txt": TEXTS[148].replace("\n", "\r\n").encode("utf-8-sig"),
        "deeper/8.txt.gz": gzip.compress(TEXTS[149].encode()),
    }.items():
        Path("in", name).write_bytes(content)
    return expected(tokenizer, TEXTS)


def test_megatron_and_training_read_the_tokenizers_own_output(prepare, mixed, monkeypatch):
    monkeypatch.setattr(indexed_writer, "ENTRIES_WRITTEN_AT_ONCE", 16)
    report, size = prepare("in").out, sum(map(len, mixed))
    assert written() == stream("out/c", size) == stream("in", size) == mixed
    copy = json.loads(Path("out/c.prepared.json").read_text())["tokenizer"]["folder"]
    assert sorted(os.listdir("out")) == ["c.bin", "c.checksums", "c.idx", "c.prepared.json", copy]
    assert os.path.getsize("out/c.bin") == 2 * size
    assert f"150 documents, {size:,} tokens" in report and f"longest {max(map(len, mixed)):,}" in report
    assert "0 broken records, 1 empty" in report
    middle = [len(each) for each in mixed if 64 <= len(each) < 128]
    share = sum(len(each) for each in mixed if len(each) >= 64) / size
    assert ["64", str(len(middle)), f"{sum(middle):,}", f"{share:.1%}"] in [row.split() for row in report.split("\n")]
    prepare("in/*", "in/1.JSONL", "--workers=3", "--output=again/c")
    assert files("again") == files()


def test_a_field_a_bos_another_eos_and_a_large_vocabulary(prepare, tokenizer):
    tokenizer.add_tokens([*(f"<{number}>" for number in range(66000)), "rosy dawn"])
    tokenizer.save("tok/tokenizer.json")
    Path("a.jsonl").write_bytes(jsonl(TEXTS, "body"))
    prepare("a.jsonl", "--field=body", "--bos", "--eos=<s>")
    assert written() == [[*ids[:-1], 0] for ids in expected(tokenizer, TEXTS)]
    assert max(map(max, written())) > 2**16


def test_a_tokenizer_saved_the_old_way(prepare, tokenizer):
    os.mkdir("old")
    tokenizer.model.save("old")
    tokenizer.normalizer = tokenizer.post_processor = None
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    Path("old/tokenizer_config.json").write_text(json.dumps(settings))
    prepare("a.jsonl", "--tokenizer=old")
    assert written() == expected(tokenizer, TEXTS)


@pytest.mark.parametrize("style", ["bytes", "metaspace"])
def test_long_documents_are_cut_without_changing_a_token(prepare, monkeypatch, style):
    tokenizer, long = trained("tok", style=style), "".join(TEXTS)
    monkeypatch.setattr("ithaca.engine.data.text.PASSAGE", 1500)
    monkeypatch.setattr(documents, "CHUNK", 1001)
    monkeypatch.setattr(Tokenizer, "max_characters", len(long) // 3)
    Path("a.jsonl").write_bytes(jsonl(["a", long, "b"]))
    Path("b.txt").write_bytes(long.replace("\n", "\r\n").encode("utf-16"))
    prepare("a.jsonl", "b.txt", "--bos")
    assert written() == expected(tokenizer, ["a", long, "b", long])


def test_records_under_a_text_files_name_get_a_warning(prepare):
    os.rename("a.jsonl", "a.txt")
    assert "a.txt is read as plain text" in prepare("a.txt").err


@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", None), ("utf-16", 2)])
def test_records_are_known_by_their_content_where_the_name_does_not_tell(prepare, tokenizer, encoding, indent):
    records = [{"text": text} for text in TEXTS]
    content = json.dumps(records, indent=indent) if indent else "\n".join(map(json.dumps, records))
    os.mkdir("spark")
    Path("spark/part-00000").write_text(content, encoding)
    Path("spark/part-00001").touch()
    prepare("spark")
    assert written() == expected(tokenizer, TEXTS)
    assert opened("spark", tokenizer="tok").state(0)["sources"][0]["order"]["size"] == sum(map(len, written()))


def test_a_stray_file_among_records_is_not_taken_in(prepare):
    Path("a.sh").write_text("export HF_TOKEN=secret")
    for inputs in ["a.*"], ["a.jsonl", "a.sh"]:
        assert "a.sh is plain text, among files of records" in prepare(*inputs, exit_code=2).err
    with pytest.raises(Refusal, match=r"a\.sh is plain text, among files of records"):
        opened("a.*", tokenizer="tok")


@pytest.mark.parametrize(
    ("train", "other", "fault"),
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "held-out data by its name"),
        ("c4-train.00000.json", "c4-validation.00000.json", "held-out data by its name"),
        ("train/part-00000", "test/part-00000", "held-out data by its name"),
        ("train/part-00000", "_temporary/0/attempt_1/part-00000", "Spark job that has not finished"),
    ],
)
def test_a_folder_does_not_bring_in_what_is_not_for_training(prepare, tokenizer, train, other, fault):
    for name in train, other:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(Path("a.jsonl").read_bytes())
    for inputs in ["set"], [f"set/{train}", f"set/{other}"]:
        assert fault in prepare(*inputs, exit_code=2).err
    with pytest.raises(Refusal, match=fault):
        opened("set", tokenizer="tok")
    opened([f"set/{train}", f"set/{other}"], tokenizer="tok")
    prepare("set/**/*train*")
    assert written() == expected(tokenizer, TEXTS)


@pytest.mark.parametrize("names", ["train.txt latest.txt Test.txt", "train.py test.py train.txt requirements-dev.txt"])
def test_names_that_only_resemble_splits_are_taken(prepare, names):
    os.mkdir("test")
    for name in names.split():
        Path("test", name).write_text(name)
    prepare("test")
    assert len(written()) == len(names.split())


def test_text_is_split_at_a_separator(prepare, tokenizer, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK", 7)
    Path("b.txt").write_text("\n<end>\n".join(["", *TEXTS[:20]]), newline="\r\n")
    for separator in (r"\n<end>\n", r"\r\n<end>\r\n"):
        assert "warning" not in prepare("b.txt", f"--separator={separator}", "--overwrite").err
        assert written() == expected(tokenizer, TEXTS[:20])
    assert "split no file" in prepare("b.txt", "--separator=<End>", "--overwrite").err


def test_shards_share_the_bytes_and_train_under_one_name(prepare, mixed):
    size, names = sum(map(len, mixed)), [f"out/c-0000{index}-of-00005" for index in range(5)]
    for index in (4, 0, 1, 3):
        assert "All shards" not in prepare("in", f"--shard={index}/5").out
    for source in ("out/c", "out", "out/c-*"):
        with pytest.raises(Refusal, match=r"out/c is missing 1 of its 5 shards.*--shard 2/5"):
            stream(source, 2)
    assert stream(names[0], 2) == [mixed[0][:2]]
    assert "All shards of out/c: 150 documents" in prepare("in", "--shard=2/5").out
    assert written(*names) == stream("out/c", size) == mixed

    before = {path: path.stat().st_mtime_ns for path in Path("out").iterdir()}
    assert "skipped" in prepare("in", "--shard=2/5", "--overwrite").err
    assert {path: path.stat().st_mtime_ns for path in Path("out").iterdir()} == before
    os.unlink(f"{names[3]}.idx")
    prepare("in", "--shard=3/5")
    assert written(*names) == mixed
    for other in (["--shard=0/4"], []):
        assert "another number of shards" in prepare("in", *other, exit_code=2).err
    prepare("in", "--shard=3/5", "--no-bos", "--overwrite")
    with pytest.raises(Refusal, match="different inputs, or with another tokenizer or options"):
        stream("out/c", 2)


def test_one_file_is_shared_evenly_unless_it_is_compressed(prepare, tokenizer):
    Path("a.jsonl").write_bytes(jsonl(["dawn"] * 99))
    Path("a.jsonl.gz").write_bytes(gzip.compress(jsonl(["dawn"] * 99)))
    for name, counts in {"a.jsonl": [33, 33, 33], "a.jsonl.gz": [0, 99, 0]}.items():
        for index, count in enumerate(counts):
            assert f": {count} documents" in prepare(name, f"--shard={index}/3", f"--output=out/{name}").out
        whole = expected(tokenizer, ["dawn"] * 99)
        assert stream(f"out/{name}", sum(map(len, whole))) == whole


def test_output_is_replaced_only_on_request_and_may_lie_among_the_inputs(prepare, tokenizer):
    os.renames("a.jsonl", "out/a.jsonl")
    prepare("out")
    assert "skipped" in prepare("out").err
    before = Path("out/c.bin").read_bytes()
    Path("out/a.jsonl").write_bytes(jsonl(TEXTS[::-1]))
    assert "--overwrite" in prepare("out", exit_code=2).err
    assert Path("out/c.bin").read_bytes() == before
    prepare("out", "--overwrite")
    assert written() == expected(tokenizer, TEXTS[::-1])
    changed = os.stat("out/a.jsonl").st_mtime_ns
    Path("out/a.jsonl").write_bytes(jsonl(TEXTS))
    os.utime("out/a.jsonl", ns=(changed, changed))
    prepare("out", "--overwrite")
    assert written() == expected(tokenizer, TEXTS)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"text": "cut', "this is not JSON"),
        (b'{"text": null}', "the field 'text' is null"),
        (b'{"text": ["a"]}', "the field 'text' is ['a'], not text"),
        (b'{"body": "a"}', "the record has no field 'text', only ['body']"),
        (b'{"text": "\\ud800"}', "the field 'text' is not valid Unicode"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "it has NUL characters"),
    ],
)
def test_a_broken_record_is_named_and_skipped_only_on_request(prepare, tokenizer, line, fault):
    Path("a.jsonl").write_bytes(jsonl(TEXTS[:140]) + line + b"\n" + jsonl(TEXTS[140:]))
    for shard in ([], ["--shard=1/2"]):
        assert f"a.jsonl, line 141: {fault}" in prepare("a.jsonl", *shard, exit_code=2).err
        assert os.listdir("out") == []
    output = prepare("a.jsonl", "--skip-broken")
    assert "line 141" in output.err and "1 broken" in output.out
    assert written() == expected(tokenizer, TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data/missing.jsonl", "data/missing.jsonl matches no file"),
        ("tok/missing", "tok/missing matches no file"),
        ("b.csv", "b.csv is a .csv file"),
        ("empty.txt", "no document has any text"),
        ("a.jsonl --field=body --skip-broken", "150 broken"),
        ("empty.txt --field=body", "plain text by its name"),
        ("a.jsonl --separator=x", "all inputs hold records"),
        ("a.jsonl --split=test", "all inputs are files"),
        ("a.jsonl --shard=4/4", "from 0 to N - 1"),
        ("a.jsonl --tokenizer=bytes --bos", "has no BOS"),
        ("a.jsonl --tokenizer=./none", "--tokenizer: there is no file"),
        ("a.jsonl --no-bos --bos-token=<s>", "contradicts"),
        ("a.jsonl --eos=none", "every document ends"),
        ("a.jsonl --eos=<end>", "the tokenizer lacks"),
        ("a.jsonl --output=weights", "weights.bin exists"),
        ("a.jsonl --output=out/", "is a folder"),
        ("a.jsonl --output=out/c.bin", "without its ending"),
        ("pointer.txt", "git lfs pull"),
        ("chat.jsonl", "no conversation has anything to learn"),
        ("a.jsonl --output=a.jsonl/c", "Cannot write in a.jsonl"),
    ],
)
def test_refusals_write_nothing(prepare, arguments, message):
    Path("b.csv").touch()
    Path("empty.txt").touch()
    Path("weights.bin").touch()
    Path("pointer.txt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    Path("chat.jsonl").write_text('{"messages": []}')
    assert message in prepare(*arguments.split(), exit_code=2).err
    assert not files()


def test_a_killed_worker_and_a_full_disk_leave_the_earlier_output(prepare, monkeypatch):
    prepare("a.jsonl")
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr("ithaca.engine.prepare.texts.tokenise", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        assert "was killed" in prepare("a.jsonl", "--bos", "--overwrite", exit_code=1).err
    os.symlink("/dev/full", "out/.c.bin.partial")
    assert "No space left" in prepare("a.jsonl", "--bos", "--overwrite", exit_code=1).err
    assert files() == before


STALLING = """
import sys, time
from ithaca.engine.prepare.shard import ShardWriter
from ithaca.tools import cli
def stall(*_):
    print("torch" in sys.modules, flush=True)
    time.sleep(300)
ShardWriter.add = stall
cli.main()
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_leaves_no_corpus_and_no_worker(prepare, tokenizer, ending):
    command = [sys.executable, "-c", STALLING, "prepare", "a.jsonl", "--tokenizer=tok", "--output=out/c", "--workers=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "False\n"
            workers = psutil.Process(run.pid).children()
            assert "Another `ithaca prepare` is writing" in prepare("a.jsonl", exit_code=2).err
        finally:
            run.send_signal(ending)

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: len(workers) == 2 and all(map(is_gone, workers)), timeout_s=60)
    assert all(name.startswith(".") and ending == signal.SIGKILL for name in os.listdir("out"))
    prepare("a.jsonl")
    assert len(os.listdir("out")) == 5 and written() == expected(tokenizer, TEXTS)


def test_training_refuses_another_tokenizer(prepare, tokenizer):
    def refused(message, source="out/c", **settings):
        with pytest.raises(Refusal, match=message):
            opened(source, **settings)

    prepare("a.jsonl")
    trained("other", size=100)
    prepare("a.jsonl", "--tokenizer=other", "--output=out/d")
    refused(r"out/c was prepared with the tokenizer .*/tok, but data\.tokenizer=other", tokenizer="other")
    refused(r"but data\.tokenizer=bytes", tokenizer="bytes")
    refused(r"but model\.hf=other", hf="other")
    refused("out/d was prepared with .*other, but out/c with", ["out/c", "out/d"])
    refused("but out/c with", "out")
    refused(r"outside model\.vocab_size=50", vocab_size=50)

    os.rename("tok", "moved")
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save("moved/tokenizer.json", pretty=False)
    first = opened("out/c")[0].tokens.tolist()
    assert (
        opened("out/c", tokenizer="moved")[0].tokens.tolist() == opened("out/c", hf="out")[0].tokens.tolist() == first
    )
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save("moved/tokenizer.json")
    refused("is another", tokenizer="moved")

    write_indexed("out/c", [range(20)])
    refused("If another tool has replaced it")
    Path("out/c.prepared.json").write_text("{")
    refused(r"c\.prepared\.json is damaged")
    os.unlink("out/c.prepared.json")
    assert opened("out/c", tokenizer="bytes")[0].tokens.tolist() == [*range(9)]
