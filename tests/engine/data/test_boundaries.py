import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from ithaca.engine.data import open_for_evaluation, open_samples, open_validation, write_indexed
from ithaca.engine.data.boundaries import FORMAT_1, choose_boundaries
from ithaca.engine.data.chat import sources as chat_sources
from ithaca.engine.data.chat.format_1 import Format1Tokenizer
from ithaca.engine.data.chat.template import ChatTokenizer
from ithaca.engine.data.tokenizer import open_tokenizer, tokenizer_named
from ithaca.engine.prepare.conversion import Options, prepare
from ithaca.parallel_state.errors import Refusal
from tests.tiny_hf import BOS, CHATML, END_OF_TEXT, END_OF_TURN, make_tokenizer, write_records

from .helpers import as_first_record, config, opened

TEXT = "The ferry leaves at nine."
SETTINGS = {"tokenizer": "tok", "pack": True, "seq_len": 40}
AS_FORMAT_1 = {"bos": "none", "eos": "<|im_end|>"}


@pytest.fixture
def ids(tmp_path, monkeypatch):
    """Of `TEXT` alone. The tokenizer adds a BOS, and its EOS ends a turn."""
    monkeypatch.chdir(tmp_path)
    write_records("a.jsonl", {"text": TEXT})
    return make_tokenizer("tok", "<|im_end|>", adds_bos=True, template=CHATML).encode(TEXT, add_special_tokens=False)


def prepared(output="c", **options):
    return prepare(Options(inputs=["a.jsonl"], tokenizer="tok", output=output, workers=1, **options))


def document(samples, index=0):
    return samples[index].tokens[samples[index].learned].tolist()


def lines(samples):
    return "\n".join(samples.describe(1))


def inheriting(train, **tokens):
    made = config(train, **SETTINGS | tokens)
    made.data._inherited = frozenset(tokens)
    return made


def format_1_position(train, **settings):
    state = opened(train, **SETTINGS | AS_FORMAT_1 | settings).state(1)
    del state["validation"]
    for source in state["sources"]:
        del source["reading"], source["version"]
    return state


@pytest.mark.parametrize(
    ("declared", "specials", "files", "right"),
    [
        ("<|im_end|>", ["<|endoftext|>"], {"chat_template.jinja": "x"}, "<|endoftext|>"),  # SmolLM2-Instruct, Phi-4
        ("<|im_end|>", ["<|endoftext|>"], {"generation_config.json": '{"eos_token_id": [0, 1]}'}, "<|endoftext|>"),
        ("<|eot_id|>", ["<|end_of_text|>"], {"chat_template.jinja": "x"}, "<|end_of_text|>"),  # Llama-3-Instruct
        ("<end_of_turn>", ["</s>", "<eos>"], {"chat_template.jinja": "x"}, "<eos>"),  # Gemma-it
        ("<|end|>", ["</s>", "<|endoftext|>"], {"chat_template.jinja": "x"}, "<|endoftext|>"),  # Phi-3
        ("</s>", ["<|endoftext|>"], {"chat_template.jinja": "x"}, "</s>"),  # Mistral
        ("<|im_end|>", [], {"chat_template.jinja": "x"}, "<|im_end|>"),
        ("<mine>", ["<|endoftext|>"], {}, "<mine>"),  # no chat model
    ],
)
def test_a_document_ends_with_the_end_of_text(tmp_path, declared, specials, files, right):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.add_special_tokens([declared, *specials])
    files |= {"tokenizer.json": core.to_str(), "tokenizer_config.json": json.dumps({"eos_token": declared})}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert choose_boundaries(open_tokenizer(config([], hf=str(tmp_path)).tokenizer)) == (None, core.token_to_id(right))
    assert FORMAT_1.boundaries(tokenizer_named(str(tmp_path), "model.hf")) == (None, 0)


@pytest.mark.parametrize(("adds", "right"), [(True, BOS), (False, None)])
def test_a_bos_that_is_only_named_is_not_added(tmp_path, adds, right):
    make_tokenizer(tmp_path, bos_token="<s>")
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"add_bos_token": adds}))
    assert choose_boundaries(open_tokenizer(config([], tokenizer=str(tmp_path)).tokenizer)).bos == right


def test_every_path_gives_the_same_tokens_and_names_them(ids):
    named = "documents start with '<s>' (259), and end with '<|endoftext|>' (256)"
    assert named in prepared()
    write_records("spelled.jsonl", {"text": f"<s>{TEXT}"})
    for source in "a.jsonl", "c", "spelled.jsonl":
        samples = opened(source, **SETTINGS)
        (valid,) = open_validation(config("c", valid=[source], **SETTINGS)).values()
        (evaluated,) = open_for_evaluation(config(source, **SETTINGS)).values()
        assert document(samples) == document(valid) == document(evaluated) == [BOS, *ids, END_OF_TEXT]
        assert f"{source}: {named}" in lines(samples) and "warning" not in lines(samples)
        assert samples.sources.document_ends == [(BOS, END_OF_TEXT)]
        assert not samples.sources.has_conversations


def test_a_prompt_and_its_completion_get_them_too(ids):
    write_records("pairs.jsonl", {"prompt": TEXT[:9], "completion": TEXT[9:]})
    samples = opened("pairs.jsonl", **SETTINGS)
    assert samples[0].tokens[: len(ids) + 3].tolist() == [BOS, *ids, END_OF_TEXT, 0]
    assert "pairs.jsonl: documents start with '<s>'" in lines(samples)


def test_the_keys_choose_other_tokens(ids):
    prepared(bos_token="<|im_start|>", eos="<s>")
    for source in "a.jsonl", "c":
        assert document(opened(source, bos="<|im_start|>", eos="<s>", **SETTINGS)) == [257, *ids, BOS]
    assert document(opened("a.jsonl", bos=None, **SETTINGS)) == [*ids, END_OF_TEXT]
    with pytest.raises(Refusal, match=r"data\.bos is '<b>', which the tokenizer lacks"):
        opened("a.jsonl", bos="<b>", **SETTINGS)


@pytest.mark.parametrize("recorded", [True, False])
def test_token_files_without_the_bos_are_pointed_out_and_refuse_a_key(ids, recorded):
    prepared(bos=False) if recorded else write_indexed("c", [[*ids, END_OF_TEXT]])
    assert "warning: c: its documents lack the BOS that the tokenizer calls for" in lines(opened("c", **SETTINGS))
    assert "lack the" not in lines(opened("c", bos="none", **SETTINGS))
    for key in "bos", "eos":
        with pytest.raises(Refusal, match=f"data.{key} is <s>, but c is tokenised already"):
            opened("c", **SETTINGS | {key: "<s>"})
        inherited = inheriting("c", **{key: "<s>"})
        assert f"lack the {key.upper()} that the weights were trained with" in lines(open_samples(inherited))
        assert inherited.model_dump()["data"][key] == "auto"


def test_a_key_is_not_ignored_for_want_of_a_tokenizer(ids):
    write_indexed("c", [ids * 3])
    with pytest.raises(Refusal, match="cannot be checked"):
        opened("c", bos="<s>")


@pytest.mark.parametrize("new_stage", [False, True])
def test_a_run_of_format_1_keeps_its_tokens_also_in_a_moved_source(ids, new_stage):
    state = format_1_position("a.jsonl")
    os.rename("a.jsonl", "moved.jsonl")
    write_records("new.jsonl", {"text": "!"})
    blend = config([("moved.jsonl", 1), ("new.jsonl", 1)], valid=["new.jsonl"], **SETTINGS)
    for _ in range(2):
        samples = open_samples(blend, state, new_stage=new_stage)
        found = sorted(document(samples, samples.first + i) for i in range(2))
        assert found == [[*ids, END_OF_TURN], [BOS, 0, END_OF_TEXT]]
        assert document(open_validation(blend, samples.sources)["new.jsonl"]) == [0, END_OF_TURN]
        state = samples.state(samples.first + 2)


def test_a_run_keeps_its_tokens_whatever_it_inherits_and_refuses_another_key(ids):
    state = opened("a.jsonl", **SETTINGS).state(1)
    assert document(open_samples(inheriting("a.jsonl", **AS_FORMAT_1), state), 1) == [BOS, *ids, END_OF_TEXT]
    with pytest.raises(Refusal, match=r"data\.bos is none, but the checkpoint's position in a\.jsonl"):
        opened("a.jsonl", state, bos="none", **SETTINGS)


def test_conversations_of_format_1_are_read_by_its_rules(ids, monkeypatch):
    write_records(
        "chats.jsonl", {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]}
    )
    state, asked, read = format_1_position("chats.jsonl", bos="auto", eos="auto"), [], chat_sources.read_conversations
    monkeypatch.setattr(chat_sources, "read_conversations", lambda *a: asked.append(type(a[-1])) or read(*a))
    assert opened(
        "chats.jsonl", opened("chats.jsonl", state, **SETTINGS).state(2), **SETTINGS
    ).sources.has_conversations
    opened("chats.jsonl", **SETTINGS)
    assert asked == [Format1Tokenizer, Format1Tokenizer, ChatTokenizer]


def test_a_text_of_parquets_json_type_has_its_quotes_only_in_format_1(ids):
    pq.write_table(pa.table({"text": pa.array([json.dumps(TEXT)], pa.json_())}), "a.parquet")
    assert document(opened("a.parquet", **SETTINGS)) == [BOS, *ids, END_OF_TEXT]
    write_records("quoted.jsonl", {"text": json.dumps(TEXT)})
    assert document(opened("a.parquet", format_1_position("quoted.jsonl"), **SETTINGS)) == [1, *ids, 1, END_OF_TURN]


def test_an_array_that_began_with_other_tokens_goes_on_only_with_those(ids):
    write_records("a.jsonl", *[{"text": TEXT}] * 2)
    prepared(shard=(0, 2), bos=False, eos="<|im_end|>")
    as_first_record("c-00000-of-00002")
    for index in 0, 1:
        with pytest.raises(Refusal, match=r"To go on as it began, give --no-bos --eos '<\|im_end\|>'"):
            prepared(shard=(index, 2))
    assert "All shards" in prepared(shard=(1, 2), bos=False, eos="<|im_end|>")
    assert document(opened("c", **SETTINGS), 1) == [*ids, END_OF_TURN]


def test_prepared_data_brings_its_tokenizer_which_is_no_data(ids):
    prepared("here/c")
    shutil.move("here", "there")
    found = opened("there").sources.prepared_tokenizer()
    assert Path(found.name).parent == Path("there").absolute()
    assert list(tokenizer_named(*found).ids([TEXT])[0]) == ids
    assert "only .bin" not in lines(opened("there/*"))
    shutil.copy("a.jsonl", "there")
    prepare(Options(inputs=["there"], tokenizer="tok", output="again", workers=1))
    assert np.fromfile("again.bin", "uint16").tolist() == [BOS, *ids, END_OF_TEXT]

    as_first_record("there/c")
    assert opened("there/c").sources.prepared_tokenizer().name == str(Path("tok").absolute())
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("tok/tokenizer.json")
    assert opened("there/c").sources.prepared_tokenizer() is None
