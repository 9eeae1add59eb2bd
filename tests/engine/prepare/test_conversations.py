"""Prepared conversations against the raw files that they were made from, and against Transformers' own masks."""

import gzip
import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from ithaca.engine.data import fingerprints, open_samples, open_validation, sources
from ithaca.engine.data.chat import raw as chats
from ithaca.engine.data.chat import size as chat_size
from ithaca.engine.data.chat import table as chat_table
from ithaca.engine.data.chat.template import ChatTokenizer
from ithaca.engine.data.indexed import IndexedShard
from ithaca.engine.data.tokenizer import tokenizer_files
from ithaca.engine.prepare import conversations
from ithaca.engine.prepare.checksum import checksum
from ithaca.parallel_state.errors import Refusal
from tests.engine.data.chat_helpers import published, turns, write_records, write_tokenizer
from tests.engine.data.helpers import config, opened

WORDS = ["Say", "yes", "again", "The", "sky", "is", "blue.", "Ἰθάκη", "<|im_end|>"]
SETTINGS = {"tokenizer": "chat", "seq_len": 96, "shuffle": True}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def conversation(draw):
    """It has any of the formats. Some have no answer, and some make two documents under Qwen3's template."""
    a, b, c, d = (" ".join(draw.choices(WORDS, k=draw.choice([1, 2, 3, 5, 20]))) for _ in range(4))
    thinking = [message | {"reasoning_content": d} if i % 2 else message for i, message in enumerate(turns(a, b, c, b))]
    return draw.choice(
        [
            {"messages": turns(a, b)},
            {"messages": thinking},
            {"messages": turns(a)},
            {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}], "documents": [{"text": c}]},
            {"instruction": a, "input": b, "output": c},
            {"prompt": turns(a, b, c), "completion": d},
            {"prompt": a, "completion": b},
        ]
    )


def plain_chats(count, words=3):
    return [{"messages": turns(f"Say {number}", "yes " * words)} for number in range(count)]


@pytest.fixture(autouse=True)
def chat(prepare, monkeypatch):
    """Blocks and batches are small, so that a few records span many."""
    for module in "chat.table", "chat.prepared":
        monkeypatch.setattr(f"ithaca.engine.data.{module}.BLOCK_ROWS", 4)
    monkeypatch.setattr(chat_table, "BLOCKS_READ_AT_ONCE", 3)
    monkeypatch.setattr(conversations, "BATCH_BYTES", 3000)
    draw = random.Random(0)
    write_records(Path("chats.jsonl"), [conversation(draw) for _ in range(70)])
    write_records(Path("few.jsonl"), plain_chats(6))
    return write_tokenizer("chat", "qwen3")


@pytest.fixture
def prepared(prepare):
    def prepared(*arguments, shards=0, **expected):
        parts = [[f"--shard={index}/{shards}"] for index in range(shards)] or [[]]
        return [prepare("--tokenizer=chat", *arguments, *part, **expected) for part in parts][-1]

    return prepared


def contents(samples, indices):
    found = [samples[i] for i in indices]
    return [(it.tokens.tolist(), np.array(it.learned).tolist(), it.document_starts.tolist()) for it in found]


def origins(samples, indices):
    return [[(it.file, it.document, it.start, it.stop) for it in samples.documents(i)] for i in indices]


def assert_alike(raw, made, count=90):
    assert contents(made, range(count)) == contents(raw, range(count))
    assert origins(made, range(count)) == origins(raw, range(count))


def test_the_stored_mask_is_that_of_transformers(prepared, chat):
    dialogues = [turns("Say yes", "yes", "again", "yes"), turns("The sky is " * 12, "blue")]
    write_records(Path("two.jsonl"), [{"messages": dialogue} for dialogue in dialogues])
    report = prepared("two.jsonl", f"--chat-template={published('smollm2')}").out
    marked, expected = Path(published("smollm2_training")).read_text(), []
    for dialogue in dialogues:
        found = chat.apply_chat_template(dialogue, chat_template=marked, return_assistant_tokens_mask=True)
        expected += [
            i if mask else -1 - i for i, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)
        ]
    assert np.fromfile("out/c.bin", "<i2").tolist() == expected
    assert f"Learned: {np.mean(np.array(expected) >= 0):.1%}" in report and "with data.train=out/c\n" in report


@pytest.mark.parametrize("shards", [slow(0), 5])
def test_at_any_length_they_give_the_raw_samples_notes_and_fingerprint(prepared, shards):
    prepared("chats.jsonl", "--workers=2", shards=shards)
    seen = ""
    for seq_len in 17, 64, 71, 1024:  # The second and the last are tallied.
        raw, made = (opened(source, **SETTINGS | {"seq_len": seq_len}) for source in ("chats.jsonl", "out/c"))
        assert_alike(raw, made)
        notes = [line.replace("chats.jsonl:", "out/c:") for line in raw.describe(90)]
        assert set(notes) <= set(made.describe(90))
        assert made.state(0)["sources"][0]["fingerprint"] == raw.state(0)["sources"][0]["fingerprint"]
        seen += " ".join(notes)
    assert all(words in seen for words in ("over-long", "answerless", "several documents", "no place for"))


def test_a_conversation_fits_from_exactly_its_length(prepared):
    prepared("few.jsonl")
    length = int(opened("few.jsonl", **SETTINGS).lengths(0)[0])
    assert opened("out/c", **SETTINGS | {"seq_len": length - 1}, chat={"overlong": "refuse"})[0].learned[-1]
    with pytest.raises(Refusal, match=r"no conversation to learn from.*6 of 6 records as over-long"):
        opened("out/c", **SETTINGS | {"seq_len": length - 2})
    with pytest.raises(Refusal, match=rf"few.jsonl, line 1 is too long for data.seq_len={length - 2}\."):
        opened("out/c", **SETTINGS | {"seq_len": length - 2}, chat={"overlong": "refuse"})


@pytest.mark.slow
def test_files_of_every_kind_in_more_shards_than_they_fill(prepared):
    records = plain_chats(24)
    os.mkdir("mixed")
    Path("mixed/a.json").write_text(json.dumps(records[:5], indent=1))
    Path("mixed/b.jsonl").write_text("".join(f"\r\n{json.dumps(record)}\r\n" for record in records[5:14]))
    Path("mixed/c.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records[14:18])).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(records[18:]), "mixed/d.parquet", row_group_size=2)
    Path("mixed/get.sh").write_text("echo no data")
    assert "left out 1 files" in prepared("mixed", shards=11).err
    assert not all(IndexedShard(f"out/c-{index:05d}-of-00011").size for index in range(11))
    assert_alike(opened("mixed", **SETTINGS), opened("out/c", **SETTINGS))


@pytest.mark.slow
@pytest.mark.parametrize("whole_tokens", [2**24, 100])
def test_a_blend_with_long_documents_validation_and_a_resume(prepared, monkeypatch, whole_tokens):
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", whole_tokens)
    monkeypatch.setattr("ithaca.engine.data.packing.GROUP_SAMPLES", 2)
    monkeypatch.setattr("ithaca.engine.data.packing.GROUP_UNITS", 2)
    prepared("chats.jsonl", shards=3)
    write_records(Path("held.jsonl"), plain_chats(5, words=7))
    prepared("held.jsonl", "--output=out/held")

    def blend(source, valid):
        train = [(source, 2), {"path": source, "min_tokens": 50, "weight": 1}, ("few.jsonl", 1), ("a.jsonl", 1)]
        return config(train, **SETTINGS, valid=valid, valid_share=0.2)

    configs = blend("chats.jsonl", "held.jsonl"), blend("out/c", "out/held")
    raw, made = map(open_samples, configs)
    assert_alike(raw, made, 200)
    held = [open_validation(*pair).values() for pair in zip(configs, (raw.sources, made.sources), strict=True)]
    pairs = [pair for pair in zip(*held, strict=True) if pair[0][0].source != "a.jsonl"]
    assert len(pairs) == 4 and all(contents(a, range(len(a))) == contents(b, range(len(b))) for a, b in pairs)
    for earlier in (made, raw) if whole_tokens > 100 else (made,):
        assert contents(open_samples(configs[1], earlier.state(77)), range(77, 120)) == contents(raw, range(77, 120))


def test_a_stage_at_another_length_goes_on_as_the_raw_one(prepared):
    prepared("chats.jsonl")
    longer = SETTINGS | {"seq_len": 200, "new_stage": True}
    assert_alike(*(opened(path, opened(path, **SETTINGS).state(7), **longer) for path in ("chats.jsonl", "out/c")))


@pytest.mark.slow
def test_start_up_reads_few_rows_at_a_tallied_length(prepared, monkeypatch):
    write_records(
        Path("many.jsonl"), [{"prompt": "?", "completion": "!" * (number % 90 + 1)} for number in range(4000)]
    )
    prepared("many.jsonl", "--tokenizer=bytes")
    monkeypatch.setattr(fingerprints, "WHOLE_TOKENS", 0)
    monkeypatch.setattr(fingerprints, "PROBE_TOKENS", 8)
    read, rows = [], chat_table.ChatTable.rows
    monkeypatch.setattr(chat_table.ChatTable, "rows", lambda *a: read.append(len(found := rows(*a))) or found)
    settings = config("out/c", seq_len=64)
    (corpus,) = sources.open_sources(settings).for_training(settings.data.train)
    assert corpus.size == sum(length for number in range(4000) if (length := number % 90 + 3) <= 65)
    assert 0 < sum(read) < 400


def test_settings_are_taken_from_the_data_and_one_that_differs_is_refused(prepared):
    options = "--chat-variable=enable_thinking=false", "--chat-reasoning=as_rendered"
    assert "data.chat.reasoning=as_rendered" in prepared("chats.jsonl", *options).out
    same = {"variables": {"enable_thinking": False}, "reasoning": "as_rendered"}
    raw = opened("chats.jsonl", **SETTINGS, chat=same)
    assert contents(raw, range(9)) != contents(opened("chats.jsonl", **SETTINGS), range(9))
    assert_alike(raw, opened("out/c", **SETTINGS, chat=same | {"template": published("qwen3")}))
    assert_alike(raw, opened("out/c", **SETTINGS | {"tokenizer": None}, chat={"reasoning": "as_rendered"}))
    for key, value in [
        ("template", "plain"),
        ("variables", {"enable_thinking": True}),
        ("variables", {"enable_thinking": 0}),
        ("variables", {"tools": "x"}),
        ("reasoning", "learn"),
    ]:
        with pytest.raises(Refusal, match=f"^data.chat.{key} .*out/c was prepared with"):
            opened("out/c", **SETTINGS, chat=same | {key: value})
    with pytest.raises(Refusal, match=r"data\.document_mask is false"):
        opened("out/c", **SETTINGS, chat=same, document_mask=False)
    with pytest.raises(Refusal, match=r"data\.bos is none, but out/c is tokenised already"):
        opened("out/c", **SETTINGS, chat=same, bos="none")


def test_a_run_has_one_template_and_one_set_of_special_tokens(prepared):
    prepared("few.jsonl", "--chat-template=plain")
    prepared("few.jsonl", "--output=out/own")
    for other in "out/own", "few.jsonl":
        with pytest.raises(Refusal, match=f"out/c and {other} differ in data.chat.template"):
            opened(["out/c", other], **SETTINGS)
    inheriting = config("out/c", **SETTINGS)
    inheriting.data.chat._inherited_template = Path(published("qwen3")).read_text()
    with pytest.raises(Refusal, match="The weights were tuned with another chat template"):
        open_samples(inheriting)
    file = Path(shutil.copytree("chat", "other"), "tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<|im_end|>"}))
    assert opened("out/own", **SETTINGS | {"tokenizer": "other"})[0].learned.any()  # That template writes no EOS.
    with pytest.raises(Refusal, match="other has other special tokens"):
        opened("out/c", **SETTINGS | {"tokenizer": "other"})


def test_adapters_are_refused_an_end_of_turn_that_the_base_never_writes(prepared):
    prepared("few.jsonl")
    prepared("few.jsonl", "--output=out/chosen", "--chat-template=chat")
    refused, chosen = config("out/c", **SETTINGS, hf="chat"), config("out/chosen", **SETTINGS, hf="chat")
    for each in refused, chosen:
        each.model.init, each.lora.rank = "pretrained", 2
    assert open_samples(chosen)[0].learned.any()
    with pytest.raises(Refusal, match=r"ends an answer with '<\|im_end\|>', at which chat does not stop"):
        open_samples(refused)


def test_broken_records_are_named_by_their_line_in_any_shard(prepared):
    lines = [json.dumps(record) for record in plain_chats(30)]
    lines[24], lines[27] = '{"messages": [{"role": "cook", "content": ""}]}', '{"messages": ['
    Path("bad.jsonl").write_text("\n".join(lines))
    error = prepared("bad.jsonl", "--shard=2/3", exit_code=2).err
    assert "bad.jsonl, line 25: `messages[0]` has the role 'cook'" in error and "--skip-broken" in error
    output = prepared("bad.jsonl", "--skip-broken", shards=3)
    assert "skipped bad.jsonl, line 28" in output.err and "data.train=out/c data.chat.broken=skip" in output.out
    with pytest.raises(Refusal, match=r"^data.chat.broken is refuse.* 2 records \(the first is bad.jsonl, line 25: "):
        opened("out/c", **SETTINGS)
    raw, made = (opened(source, **SETTINGS, chat={"broken": "skip"}) for source in ("bad.jsonl", "out/c"))
    assert_alike(raw, made)
    assert {line.replace("bad.jsonl:", "out/c:") for line in raw.describe(9)} <= set(made.describe(9))
    assert re.fullmatch(
        r"bad.jsonl \(from byte [\d,]+\)", opened("out/c-00001-of-00003", **SETTINGS).documents(0)[0].file
    )


def flip(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 0x80
    Path(path).write_bytes(content)


DAMAGE = {
    "a prompt's token is learned": (lambda c: flip(f"{c}.bin", 3), "does not match its checksum"),
    "and the checksums are gone": (
        lambda c: (flip(f"{c}.bin", 3), os.remove(f"{c}.checksums")),
        "its mask cannot be trusted",
    ),
    "no table": (lambda c: os.remove(f"{c}.conversations"), "conversations is missing"),
    "a cut table": (lambda c: os.truncate(f"{c}.conversations", 99), "conversations has 99 bytes"),
    "a changed row": (lambda c: flip(f"{c}.conversations", 4), "conversations does not match its checksum"),
    "a changed header": (lambda c: flip(f"{c}.conversations", -9), "conversations does not match its checksum"),
    "no record": (lambda c: os.remove(f"{c}.prepared.json"), "prepared.json"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_refused_and_overwrite_mends_only_that_shard(prepared, damage, message):
    prepared("few.jsonl", "--tokenizer=bytes", shards=2)
    expected = contents(opened("out/c", seq_len=64), range(6))
    damage("out/c-00001-of-00002")
    for source in "out/c", "out/c-00001-of-00002":
        with pytest.raises(Refusal, match=message):
            opened(source, seq_len=64)
    if message != "prepared.json":
        with pytest.raises(Refusal, match=message):
            list(checksum(["out/c"]))
    assert "skipped" in prepared("few.jsonl", "--tokenizer=bytes", "--overwrite", "--shard=0/2").err
    assert "skipped" not in prepared("few.jsonl", "--tokenizer=bytes", "--overwrite", "--shard=1/2").err
    assert contents(opened("out/c", seq_len=64), range(6)) == expected


def test_a_bare_pair_of_token_files_is_not_taken_for_text(prepared):
    prepared("few.jsonl")
    for suffix in ".prepared.json", ".conversations", ".checksums":
        os.remove(f"out/c{suffix}")
    with pytest.raises(Refusal, match=r"has token id -\d+ at token 0"):
        opened("out/c")


def test_finished_work_is_kept_and_other_settings_need_overwrite(prepared):
    prepared("few.jsonl", "--shard=0/2")
    assert "already finished" in prepared("few.jsonl", "--shard=0/2").err
    error = prepared("few.jsonl", "--shard=1/2", "--chat-template=plain", exit_code=2).err
    assert "holds conversations with other chat settings" in error
    prepared("few.jsonl", "--shard=1/2", "--chat-template=plain", "--overwrite")
    with pytest.raises(Refusal, match="prepared from different inputs, or with another tokenizer or options"):
        opened("out/c", **SETTINGS)


def test_a_field_makes_them_text(prepared):
    write_records(Path("both.jsonl"), [{"instruction": "?", "output": "!", "text": "abcdefghi"}])
    prepared("both.jsonl", "--tokenizer=bytes")
    assert opened("out/c", seq_len=64)[0].learned.sum() == 2
    prepared("both.jsonl", "--tokenizer=bytes", "--field=text", "--overwrite")
    assert opened("out/c")[0].tokens.tolist() == [*b"abcdefghi"] and not os.path.exists("out/c.conversations")
    assert "holds text. To go on as it began, give --field" in prepared("both.jsonl", exit_code=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.jsonl --chat-template=plain", "--chat-template is for conversations"),
        ("few.jsonl --separator=x", "the inputs hold conversations"),
        ("few.jsonl --chat-variable=mood", "must be NAME=VALUE"),
        ("few.jsonl --chat-variable=mood=1", "--chat-variable has 'mood', which the chat template never reads"),
        ("few.jsonl --chat-reasoning=all", "must be learn or as_rendered"),
        ("few.jsonl --tokenizer=tok", "--tokenizer=tok has no chat template. Set --chat-template"),
        ("few.jsonl --eos=<end>", "the tokenizer lacks"),
    ],
)
def test_refusals_name_the_option_and_write_nothing(prepared, arguments, message):
    assert message in prepared(*arguments.split(), exit_code=2).err
    assert not list(Path("out").glob("*"))


def write_as(name, records):
    if name.endswith(".parquet"):
        parquet.write_table(pyarrow.Table.from_pylist(records), name, row_group_size=3000)
    else:
        text = json.dumps(records) if name.endswith(".json") else "\n".join(map(json.dumps, records))
        Path(name).write_bytes(gzip.compress(text.encode(), 0) if name.endswith(".gz") else text.encode())


@pytest.mark.parametrize("name", ["big.jsonl", "big.jsonl.gz", *(slow(name) for name in ("big.json", "big.parquet"))])
def test_too_many_raw_ones_are_refused_from_a_sample_and_only_if_they_are(monkeypatch, name):
    """The first half of the records is most of the tokens, since the rest are over-long."""
    records = [{"prompt": f"{n:05d}", "completion": "!" * (n % 40 + 1 if n < 10000 else 70)} for n in range(20000)]
    write_as(name, records)
    tokens, settings = sum(n % 40 + 7 for n in range(10000)), config(name, tokenizer="bytes", seq_len=64)
    tokenizer = ChatTokenizer(settings.data, settings.tokenizer)
    monkeypatch.setattr(chat_size, "PROBE_BYTES", 500)
    monkeypatch.setattr(chat_size, "MAX_TOKENS", tokens)
    chat_size.check_size(name, [name], tokenizer)

    encoded, encode = [], ChatTokenizer.encode
    monkeypatch.setattr(ChatTokenizer, "encode", lambda *a: encoded.append(1) or encode(*a))
    monkeypatch.setattr(chat_size, "MAX_TOKENS", tokens * 2 // 5)
    with pytest.raises(Refusal, match=f"Run `ithaca prepare {name} --tokenizer bytes --output prepared/big` once"):
        open_samples(settings)
    assert len(encoded) < 1000


def test_the_command_in_that_refusal_gives_the_runs_samples(prepare, monkeypatch):
    shutil.copy("chats.jsonl", "my chats.jsonl")
    chat = {"template": "chat", "variables": {"enable_thinking": False}, "reasoning": "as_rendered", "broken": "skip"}
    settings = SETTINGS | {"chat": chat, "bos": "none", "eos": "<|end|>"}
    raw = opened("my chats.jsonl", **settings)
    monkeypatch.setattr(chats, "MAX_TOKENS", 100)
    with pytest.raises(Refusal) as refusal:
        opened("my chats.jsonl", **settings)
    command, output = re.search(r"`ithaca prepare (.*)` once, and name (\S+)", str(refusal.value)).groups()
    prepare(*shlex.split(command))
    assert_alike(raw, opened(output, **settings))


def test_in_a_bucket_they_give_the_raw_samples_and_their_tokenizer(prepared, s3, bucket):
    prepared("chats.jsonl", shards=2)
    raw = opened("chats.jsonl", **SETTINGS)
    s3.upload("out", f"{bucket}/data")
    for folder in "out", "chat":
        shutil.rmtree(folder)
    made = opened(f"{bucket}/data/c", **SETTINGS | {"tokenizer": None})
    assert_alike(raw, made)
    tokenizer = made.sources.prepared_tokenizer()
    assert tokenizer.name.startswith(f"{bucket}/data/")
    assert "tokenizer.json" in tokenizer_files(*tokenizer)
    reads = [request for request in s3.requests() if request["path"].endswith(".conversations")]
    assert 0 < sum(request["method"] == "GET" and bool(request["range"]) for request in reads) <= 8
    name, sums = bucket.removeprefix("s3://"), s3.objects(f"{bucket}/data")["c-00001-of-00002.checksums"]
    s3.client().delete_object(Bucket=name, Key="data/c-00001-of-00002.checksums")
    assert "wrote" in list(checksum([f"{bucket}/data/c"]))[1]
    assert s3.objects(f"{bucket}/data")["c-00001-of-00002.checksums"] == sums
    s3.client().delete_object(Bucket=name, Key="data/c-00001-of-00002.conversations")
    with pytest.raises(Refusal, match=r"s3://.*c-00001-of-00002\.conversations is missing"):
        opened(f"{bucket}/data/c", **SETTINGS | {"tokenizer": None})
