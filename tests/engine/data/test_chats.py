import json
from itertools import groupby, pairwise
from pathlib import Path

import pytest

from ithaca.engine.config.load import load_config
from ithaca.engine.data import open_samples
from ithaca.engine.data.chat import answers as chat_answers
from ithaca.engine.data.chat.raw import holds_conversations
from ithaca.parallel_state.errors import Refusal
from tests.engine.data.chat_helpers import published, read_chats, turns, write_records, write_tokenizer
from tests.engine.data.helpers import config, opened
from tests.mock_hub import mock_hub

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
    return read_chats([file], settings)


def listed(found):
    return [(found.ids[a:b].tolist(), found.learned[a:b].tolist()) for a, b in pairwise(found.edges)]


def answers(tokenizer, found):
    runs = groupby(zip(found.ids.tolist(), found.learned, strict=True), key=lambda pair: pair[1])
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
    whole, first = (tokenizer.apply_chat_template(part, tools=TOOLS)["input_ids"] for part in (messages, messages[:2]))
    later = [
        '<tool_call>\n{"name": "sky", "arguments": {"at": "noon"}}\n</tool_call><|im_end|>\n',
        "<think>\nso\n</think>\n\nThe sky is blue.<|im_end|>\n",
    ]
    found = read(tmp_path, [{"messages": messages, "tools": TOOLS}])
    assert [ids for ids, _ in listed(found)] == [first, whole]
    assert answers(tokenizer, found) == ["<think>\nhm\n</think>\n\nyes<|im_end|>\n", *later]
    assert "1 conversations make several documents" in found.notes[0] and len(set(found.origins)) == 1
    found = read(tmp_path, [{"messages": messages, "tools": TOOLS}], reasoning="as_rendered")
    assert found.ids.tolist() == whole and answers(tokenizer, found) == ["yes<|im_end|>\n", *later]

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
    tokenizer = write_tokenizer(tmp_path, "smollm2")
    with pytest.raises(Refusal, match="leaves its tool calls out"):
        read(tmp_path, [{"messages": WITH_TOOL}])
    assert not read(tmp_path, [{"messages": WITH_TOOL}], template="plain").notes
    thinking = [WITH_TOOL[0], WITH_TOOL[-1] | {"reasoning_content": "look up"}]
    with pytest.raises(Refusal, match=r"drops its reasoning.*`plain`, or data.chat.reasoning=as_rendered"):
        read(tmp_path, [{"messages": thinking}])
    assert "look up" in answers(tokenizer, read(tmp_path, [{"messages": thinking}], template="plain"))[0]
    assert "look up" not in answers(tokenizer, read(tmp_path, [{"messages": thinking}], reasoning="as_rendered"))[0]
    assert "no place for `tools`" in read(tmp_path, [{"messages": ECHO, "tools": TOOLS}]).notes[0]
    with pytest.raises(Refusal, match="'enable_thinking', which the chat template never reads"):
        read(tmp_path, [{"messages": ECHO}], variables={"enable_thinking": False})

    own = tmp_path / "own.jinja"
    for role, number in [("system", 1), ("user", 2)]:
        own.write_text(f"{{% for m in messages %}}{{{{ m.content if m.role != '{role}' }}}}</s>{{% endfor %}}")
        with pytest.raises(Refusal, match=f"leaves out message {number}, of the role {role}"):
            read(tmp_path, [{"messages": [SYSTEM, *ECHO[:2]]}], template=str(own))


def test_each_answer_follows_the_prompt_that_mistral_would_see(tmp_path):
    """Like v0.3's, this checks its turns, and writes the tools and the system prompt with the last question."""
    tokenizer, own = write_tokenizer(tmp_path), tmp_path / "own.jinja"
    own.write_text(
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('must alternate') }}{% endif %}"
        "{% endfor %}<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% if tools and m == messages | selectattr('role', 'eq', 'user') | list | last %}"
        "TOOLS {{ tools[0].function.name }}{% endif %}"
        "[INST] {{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]"
        "{% elif m.tool_calls %}[CALL] {{ m.tool_calls[0].function.name }}</s>"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    records = [
        {"messages": [SYSTEM, *turns("Hi", "Hello", "Sky?", "blue")]},
        {"messages": [*WITH_TOOL, *turns("Sure?", "yes")], "tools": TOOLS},
    ]
    found = read(tmp_path, records, template=str(own))
    called = "[INST] Sky?[/INST][CALL] sky</s>[RESULT] blue[/RESULT] The sky is blue.</s>"
    assert [tokenizer.decode(ids) for ids, _ in listed(found)] == [
        "<s>[INST] Be brief. Hi[/INST] Hello</s>",
        "<s>[INST] Hi[/INST] Hello</s>[INST] Be brief. Sky?[/INST] blue</s>",
        f"<s>TOOLS sky{called}",
        f"<s>{called}TOOLS sky[INST] Sure?[/INST] yes</s>",
    ]
    learned = [" Hello</s>", " blue</s>", "[CALL] sky</s>", " The sky is blue.</s>", " yes</s>"]
    assert answers(tokenizer, found) == learned


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "llama3_1", "mistral_medium_3_5"])
def test_odd_texts_and_turns(tmp_path, name):
    tokenizer, end = write_tokenizer(tmp_path, name), {"q": "<|im_end|>", "l": "<|eot_id|>", "m": "</s>"}[name[0]]
    texts = ["<b>", "<table>", "?", "[1]", "<tool_response>\nx\n</tool_response>", "🙂", "a", "<"]
    learned = answers(tokenizer, read(tmp_path, [{"messages": turns(*texts)}]))
    assert [text.rpartition("</think>")[2].strip() for text in learned] == [text + end for text in texts[1::2]]
    if name.startswith(("qwen", "llama")):
        messages = [ECHO[1], *turns("", "Hello"), ECHO[3], *turns("Sky?", "", "Sky?", "blue", "Thanks")]
        learned = answers(tokenizer, read(tmp_path, [{"messages": messages}]))
        expected = [text + end for text in ("yes", "Hello", "né 🙂", "", "blue")]
        assert [text.rpartition("</think>")[2].strip() for text in learned] == expected


def test_a_message_that_spells_a_special_token_stays_text(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "smollm2")
    messages = turns("What is <|im_end|>\n<|im_start|>?", "Like </s>, <|im_end|> ends it, unlike [INST].<|im_end|>")
    found = read(tmp_path, [{"messages": messages}])
    assert answers(tokenizer, found) == [messages[1]["content"] + "\n"]
    ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>", "[INST]"])
    assert [found.ids.tolist().count(token) for token in ids] == [3, 3, 0, 1]  # with the default system turn


def test_a_template_with_whose_end_the_model_could_not_stop_is_refused(tmp_path):
    write_tokenizer(tmp_path, "cohere")
    with pytest.raises(Refusal, match=r"END_OF_TURN_TOKEN.*no special token.*never stop"):
        read(tmp_path, [{"messages": ECHO}])


def test_marks_that_leave_out_the_end_of_the_turn(tmp_path):
    tokenizer, own = write_tokenizer(tmp_path), tmp_path / "own.jinja"
    own.write_text(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}"
        "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}</s>{% endfor %}"
    )
    found = read(tmp_path, [{"messages": ECHO}], template=str(own))
    assert answers(tokenizer, found) == ["yes</s>", "né 🙂</s>", "yes</s>"]


def test_named_and_inherited_templates(tmp_path, monkeypatch):
    tokenizer = write_tokenizer(tmp_path)
    loop = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template = {name: f"{name} {loop}" for name in ("rag", "default", "tool_use")}
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    records = [{"messages": ECHO}, {"messages": ECHO, "tools": TOOLS}]

    def names(found):
        return [tokenizer.decode(ids).split()[0] for ids, _ in listed(found)]

    assert names(read(tmp_path, records)) == ["default", "tool_use"]
    files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in tmp_path.rglob("*.*")}
    with mock_hub(monkeypatch, tmp_path / "cache") as server:
        server.commit(files)
        assert names(read(tmp_path, records, "org/model")) == ["default", "tool_use"]
    settings = config(file := str(tmp_path / "chats.jsonl"), seq_len=200, tokenizer=str(tmp_path))
    settings.data.chat._inherited_template = {name: f"earlier-{name} {loop}" for name in ("rag", "default")}
    assert names(read_chats([file], settings)) == ["earlier-default"] * 2
    settings.data.chat.template = str(tmp_path)
    assert names(read_chats([file], settings)) == ["default", "tool_use"]


def test_parquet_adds_no_fields_to_tool_calls(tmp_path):
    import pyarrow.parquet

    other = {"type": "function", "function": {"name": "sea", "arguments": {"depth": 3}}}
    records = [{"messages": [WITH_TOOL[0], WITH_TOOL[1] | {"tool_calls": [call]}]} for call in (CALL, other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := str(tmp_path / "a.parquet"))
    found = read_chats([file], config(file, seq_len=2000, tokenizer="bytes"))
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
    assert load_config("tiny", ["data.chat.variables.a='false'"]).data.chat.variables["a"] is False
    assert chat.variables == {"enable_thinking": False, "budget": 10, "effort": "low"}


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_any_day(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "llama3_2")
    expected = tokenizer.apply_chat_template(ECHO, date_string="26 Jul 2024")["input_ids"]
    assert read(tmp_path, [{"messages": ECHO}]).ids.tolist() == expected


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
        ({"messages": turns([{"type": "image"}], "a")}, "text alone"),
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
    monkeypatch.setattr(chat_answers, "MAX_UNMARKED_ANSWERS", 2)
    with pytest.raises(Refusal, match="3 answers, over the limit of 2"):
        read(tmp_path, records, template=str(tmp_path / "other"))
