import json
from itertools import groupby, pairwise
from pathlib import Path

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.data import chat_template, open_samples
from ithaca.engine.data.chats import holds_conversations, read_conversations
from ithaca.parallel_state.errors import Refusal
from tests.engine.data.chat_helpers import published, turns, write_records, write_tokenizer
from tests.engine.data.helpers import config, opened

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"at": "noon"}}}
WITH_TOOL = [
    {"role": "user", "content": "Sky?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "blue"},
    {"role": "assistant", "content": "The sky is blue."},
]
ECHO = turns("yes", "yes", "Say yes again", "né 🙂", "yes", "yes")  # a search for the answer would find the question


def read(folder, records, tokenizer=None, seq_len=2000, **chat):
    file = write_records(folder / "chats.jsonl", records)
    settings = config(file, seq_len=seq_len, tokenizer=tokenizer or str(folder), chat=chat)
    return read_conversations("chats", [file], settings)


def listed(found):
    return [(found.tokens[a:b].tolist(), found.learned[a:b].tolist()) for a, b in pairwise(found.bounds)]


def answers(tokenizer, found):
    runs = groupby(zip(found.tokens.tolist(), found.learned, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for learned, run in runs if learned]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3_instruct_2507", "llama3_1", "gemma", "mistral_v3"])
def test_tokens_and_masks_are_those_of_transformers_with_or_without_marks(tmp_path, name):
    tokenizer = write_tokenizer(tmp_path, name)
    records = [{"messages": ECHO}, {"messages": turns("Sky?", "blue", "Thanks")}]
    if name not in ("gemma", "mistral_v3"):
        records += [{"messages": [SYSTEM, *ECHO]}]
    if name.startswith(("qwen", "llama")):
        records += [{"messages": WITH_TOOL, "tools": TOOLS}]
    marked, expected = Path(published(f"{name}_training")), []
    for record in records:
        given = {"conversation": record["messages"], "tools": record.get("tools")}
        found = tokenizer.apply_chat_template(
            **given, chat_template=marked.read_text(), return_assistant_tokens_mask=True
        )
        assert found["input_ids"] == tokenizer.apply_chat_template(**given)["input_ids"]
        expected.append((found["input_ids"], found["assistant_masks"]))
    assert listed(read(tmp_path, records)) == expected
    assert listed(read(tmp_path, records, template=str(marked))) == expected


def test_templates_that_rewrite_earlier_turns(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "qwen3")
    messages = [*turns("yes", "<think>\nhm\n</think>\n\nyes"), *WITH_TOOL]
    messages[-1] = messages[-1] | {"reasoning_content": "so"}
    found = read(tmp_path, [{"messages": messages, "tools": TOOLS}])
    assert found.tokens.tolist() == tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert answers(tokenizer, found) == [
        "yes<|im_end|>\n",
        '<tool_call>\n{"name": "sky", "arguments": {"at": "noon"}}\n</tool_call><|im_end|>\n',
        "<think>\nso\n</think>\n\nThe sky is blue.<|im_end|>\n",
    ]
    assert "drops the reasoning of 1 answers" in found.notes[0]

    found = read(tmp_path, [{"messages": ECHO}], variables={"enable_thinking": False})
    assert answers(tokenizer, found) == ["yes<|im_end|>\n", "né 🙂<|im_end|>\n", "yes<|im_end|>\n"]
    assert not found.notes
    found = read(tmp_path, [{"messages": ECHO}], template=published("phi3"))  # only the last turn ends with EOS
    assert answers(tokenizer, found) == ["yes<|end|>\n", "né 🙂<|end|>\n", "yes<|end|>\n</s>"]


def test_a_template_that_always_opens_another_turn(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "llama3_1")
    tokenizer.eos_token = "<|eot_id|>"
    tokenizer.save_pretrained(tmp_path)
    found = read(tmp_path, [{"messages": ECHO}], template=published("llama3_1_v2"))
    assert answers(tokenizer, found) == ["yes<|eot_id|>", "né 🙂<|eot_id|>", "yes<|eot_id|>"]


def test_what_a_template_does_not_know_is_not_lost_silently(tmp_path):
    write_tokenizer(tmp_path, "smollm2")
    with pytest.raises(Refusal, match="leaves its tool calls out"):
        read(tmp_path, [{"messages": WITH_TOOL}])
    assert not read(tmp_path, [{"messages": WITH_TOOL}], template="plain").notes
    thinking = [WITH_TOOL[0], WITH_TOOL[-1] | {"reasoning_content": "look up"}]
    assert "drops the reasoning of 1 answers" in read(tmp_path, [{"messages": thinking}]).notes[0]
    # As Mistral's does: the system prompt goes into the last turn, if that is the user's.
    (own := tmp_path / "own.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    )
    found = read(tmp_path, [{"messages": [SYSTEM, *ECHO]}, {"messages": ECHO}], template=str(own))
    assert "the system prompt of 1 conversations" in found.notes[0]


def test_parquet_adds_no_fields_to_tool_calls(tmp_path):
    import pyarrow.parquet

    other = {"type": "function", "function": {"name": "sea", "arguments": {"depth": 3}}}
    records = [{"messages": [WITH_TOOL[0], WITH_TOOL[1] | {"tool_calls": [call]}]} for call in (CALL, other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := str(tmp_path / "a.parquet"))
    found = read_conversations("chats", [file], config(file, seq_len=2000, tokenizer="bytes"))
    assert listed(found) == listed(read(tmp_path, records, "bytes"))


def test_broken_records_are_skipped_on_request_and_counted(tmp_path):
    records = [{"messages": "hello"}, {"messages": ECHO}, ["no object"]]
    found = read(tmp_path, records, "bytes", broken="skip")
    assert listed(found) == listed(read(tmp_path, records[1:2], "bytes"))
    assert "2 of 3 records as broken" in found.notes[0] and "line 1: `messages` is 'hello'" in found.notes[0]


def test_a_misnamed_field_in_the_first_record_does_not_hide_the_conversations(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"mesages": ECHO}, {"messages": ECHO}])
    samples = opened(file, seq_len=2000, tokenizer="bytes", chat={"broken": "skip"})
    assert any("1 of 2 records as broken" in line for line in samples.describe(1))


def test_a_folder_with_a_description_and_a_stage_in_which_more_conversations_fit(tmp_path):
    write_records(tmp_path / "train.jsonl", [{"messages": turns("Hi", "yes")}, {"messages": ECHO}])
    (tmp_path / "dataset_info.json").write_text('{"train": {"file_name": "train.jsonl"}}')
    short, long = (config(str(tmp_path), seq_len=length, tokenizer="bytes") for length in (32, 256))
    stage = open_samples(long, open_samples(short).state(3), new_stage=True)
    assert len(stage.documents(0)) == 2 and "read from its start" in " ".join(stage.describe(1))
    assert open_samples(long, stage.state(2)).first == 2


def test_a_template_without_a_generation_prompt_keeps_its_headers_out(tmp_path):
    tokenizer, own = write_tokenizer(tmp_path), tmp_path / "own.jinja"
    own.write_text("{% for m in messages %}\r\n{{ m.role }}:\r\n{{ m.content }}</s>{% endfor %}", "utf-16")
    found = read(tmp_path, [{"messages": ECHO}], template=str(own))
    assert answers(tokenizer, found) == ["yes</s>", "né 🙂</s>", "yes</s>"]


def test_variables_keep_their_types():
    chat = load_config("tiny", ["data.chat.variables={enable_thinking: False, budget: 10, effort: low}"]).data.chat
    assert chat.variables == {"enable_thinking": False, "budget": 10, "effort": "low"}


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_any_day(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "llama3_2")
    expected = tokenizer.apply_chat_template(ECHO, date_string="26 Jul 2024")["input_ids"]
    assert read(tmp_path, [{"messages": ECHO}]).tokens.tolist() == expected


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "Say y", "completion": "es</s>"}],
        [{"prompt": ECHO[:3], "completion": ECHO[3:4]}],
    ],
)
def test_prompts_and_completions_are_labelled_as_trl_does(tmp_path, records):
    import datasets
    import trl

    from tests.oracle import make_config, transformers_model

    trainer = trl.SFTTrainer(
        transformers_model(make_config().model),
        trl.SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=write_tokenizer(tmp_path, "smollm2"),
    )
    expected = [(row["input_ids"], [label != -100 for label in row["labels"]]) for row in trainer.train_dataset]
    assert listed(read(tmp_path, records)) == expected


def test_every_format_gives_the_same_conversation(tmp_path):
    write_tokenizer(tmp_path, "qwen2_5")
    messages = [SYSTEM, *turns("Hi", "Hello", "Say\n\nyes", "yes")]
    speakers = {"system": "system", "user": "Human", "assistant": "gpt"}
    shared = [{"from": speakers[m["role"]], "value": m["content"], "weight": None} for m in messages]
    records = [
        {"messages": messages, "prompt": "Hi", "tools": None},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]},
        {"conversations": shared},
        {"conversations": shared[1:], "system": "Be brief.", "tools": ""},
        {"instruction": "Say", "input": "yes", "output": "yes", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    first, *others = listed(read(tmp_path, records))
    assert others == [first] * 5

    as_string = {"id": "1", "function": CALL["function"] | {"arguments": '{"at":"noon"}'}}
    speakers = ["human", "function_call", "observation", "gpt"]
    values = ["Sky?", json.dumps(CALL["function"]), "blue", "The sky is blue."]
    records = [
        {"messages": WITH_TOOL, "tools": TOOLS},
        {"messages": [WITH_TOOL[0], {"role": "assistant", "content": None, "tool_calls": [as_string]}, *WITH_TOOL[2:]]},
        {"conversations": [{"from": s, "value": v} for s, v in zip(speakers, values, strict=True)]},
    ]
    first, *others = listed(read(tmp_path, [{"tools": json.dumps(TOOLS)} | record for record in records]))
    assert others == [first] * 2


def test_an_answer_of_weight_zero_is_context(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "smollm2_training")
    found = read(tmp_path, [{"messages": [*ECHO[:3], ECHO[3] | {"weight": 0}, *ECHO[4:]]}])
    assert answers(tokenizer, found) == ["yes<|im_end|>\n"] * 2


def test_what_is_left_out_is_counted_and_nothing_is_cut(tmp_path):
    fits = [*"User:\né\n\nAssistant:\nok".encode(), 256]
    records = [
        {"messages": turns("é")},
        {"messages": turns("é", "ok!")},
        {"messages": turns("é", "ok")},
        {"instruction": "é", "output": " "},
        {"prompt": "é" * 10**4, "completion": "ok"},
        {"prompt": "é", "completion": None},
    ]
    found = read(tmp_path, records, "bytes", seq_len=len(fits) - 1)
    assert listed(found) == [(fits, [False] * (len(fits) - 3) + [True] * 3)]
    assert found.origins == [(str(tmp_path / "chats.jsonl"), 3)]
    assert "2 of 6 records as over-long" in found.notes[0] and "line 2" in found.notes[0]
    assert "3 of 6 records as answerless" in found.notes[1] and "line 1" in found.notes[1]
    with pytest.raises(Refusal, match=r"line 2 is too long for data.seq_len=23"):
        read(tmp_path, records, "bytes", seq_len=len(fits) - 1, overlong="refuse")
    with pytest.raises(Refusal, match=r"no conversation to learn from.*Raise data.seq_len"):
        read(tmp_path, records, "bytes", seq_len=8)


def test_the_first_record_tells_conversations_from_text(tmp_path):
    (tmp_path / "README.md").write_text("words")
    for record, expected in [
        ({"text": "a", "prompt": "b"}, False),
        ({"text": "", "instruction": "", "output": ""}, True),
    ]:
        files = [str(tmp_path / "README.md"), write_records(tmp_path / "a.jsonl", [record])]
        assert holds_conversations(files) == expected
    assert not holds_conversations(files[:1])


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"text": "a"}, "its fields are text"),
        ({"messages": "hello"}, "JSON list"),
        ({"messages": ["hello"]}, "an object with `role`"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "role 'asistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has only role, text"),
        ({"messages": turns([{"type": "image"}], "a")}, "not text"),
        ({"messages": turns("\ud800", "a")}, "half of a character"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "weight 0.5"),
        ({"system": "a", "prompt": "b", "completion": "c"}, "no place for `system`"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "pairs"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, fault):
    with pytest.raises(Refusal, match=f"chats.jsonl, line 2: .*{fault}"):
        read(tmp_path, [{"messages": ECHO}, record], "bytes")


def test_templates_that_are_missing_or_fail_are_refused(tmp_path, monkeypatch):
    tokenizer, records = write_tokenizer(tmp_path), [{"messages": [SYSTEM, *ECHO]}]
    with pytest.raises(Refusal, match=r"has no chat template. Set data.chat.template to `plain`"):
        read(tmp_path, records)
    assert answers(tokenizer, read(tmp_path, records, template="plain")) == ["yes</s>", "né 🙂</s>", "yes</s>"]
    with pytest.raises(Refusal, match=r"line 1: the chat template fails.*must alternate"):
        read(tmp_path, records, template=published("mistral_v3"))
    (tmp_path / "own.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(Refusal, match="SecurityError"):
        read(tmp_path, records, template=str(tmp_path / "own.jinja"))

    write_tokenizer(tmp_path / "other", "smollm2")
    monkeypatch.setattr(chat_template, "MAX_UNMARKED_ANSWERS", 2)
    with pytest.raises(Refusal, match="3 answers, over the limit of 2"):
        read(tmp_path, records, template=str(tmp_path / "other"))
