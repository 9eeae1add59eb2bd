"""A field that changes a record's meaning is honoured, or refused by name."""

import datetime
import json

import pyarrow
import pytest
from pyarrow import parquet

from ithaca.engine.data.chat.fields import parse_record
from ithaca.engine.data.chat.formats import BadRecord
from ithaca.engine.data.chat.raw import holds_conversations
from ithaca.engine.data.records import records_in
from tests.engine.data.chat_helpers import turns, write_records

ASK, WRONG, AGAIN, RIGHT = TURNS = turns("2+2?", "Ninety.", "Again.", "4")
FUNCTION = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
ALPACA = {"instruction": "2+2?", "output": "4"}


def read(record):
    return parse_record(record, is_table=False)


@pytest.mark.parametrize("name", ["weight", "loss", "train", "training", "trainable", "loss_weight", "loss_scale"])
def test_a_switch_decides_whether_an_answer_is_learned(name):
    for values, expected in [((False, 0, 0.0, "false", "False", "0"), [3]), ((True, 1, 1.0, "true", None), [1, 3])]:
        for value in values:
            assert read({"messages": [ASK, WRONG | {name: value}, AGAIN, RIGHT]}).answers == expected
            assert (read({"messages": TURNS, name: value}) is None) == (expected == [3])
    shared = [{"from": "human", "value": "a", name: False}, {"from": "gpt", "value": "b", name: False}]
    assert read({"conversations": json.dumps([*shared, AGAIN, RIGHT])}).answers == [3]
    assert read({"prompt": [ASK], "completion": [WRONG | {name: 0}, AGAIN, RIGHT]}).answers == [3]


def test_other_spellings():
    assert read({"messages": [ASK | {"masked": True}, WRONG | {"masked": True}, AGAIN, RIGHT]}).answers == [3]
    assert read({"messages": [ASK, WRONG | {"label": False}, AGAIN, RIGHT]}).answers == [3]
    assert read({"messages": [ASK, {"role": "assistant", "refusal": "No."}]}).messages[1]["content"] == "No."
    assert read({"messages": TURNS, "enable_thinking": "False"}).variables == {"enable_thinking": False}
    assert read({"messages": TURNS, "documents": [{"text": "a"}]}).variables == {"documents": [{"text": "a"}]}

    call, result = {"name": "tide", "arguments": '{"port": "Vathy"}'}, {"name": "tide", "content": "09:10"}
    old = [ASK, {"role": "assistant", "function_call": call}, {"role": "function", **result}]
    new = [
        ASK,
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", **result},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    assert read({"messages": old, "functions": [FUNCTION]}) == read({"messages": new, "tools": tools})


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 0, "source": "web", "score": 0.5, "category": None, "images": [], "context": "Sums."},
        {"label": True, "labels": ["sums"], "weight": 1.0, "loss": 1.83, "chosen": True},
        {"label": "sums", "prompt": "2+2?", "completion": "4", "system": "", "history": []},
        {"chosen": TURNS, "rejected": TURNS[:2]},
    ],
)
def test_harmless_fields_are_accepted(extra):
    assert read({"messages": TURNS} | extra) == read({"messages": TURNS})


@pytest.mark.parametrize(
    ("record", "name"),
    [
        *(({"messages": TURNS, "label": value}, "label") for value in (False, 0, "false", -1)),
        ({"prompt": "2+2?", "completion": "Ninety.", "label": False}, "label"),
        (ALPACA | {"kto_tag": False}, "kto_tag"),
        ({"prompt": "2+2?", "completions": ["4", "Ninety."], "labels": [True, False]}, "labels"),
        ({"prompt": "2+2?", "completions": ["4"], "labels": [True]}, "completions"),
        ({"chosen": [ASK, RIGHT], "rejected": [ASK, WRONG]}, "chosen"),
        ({"conversations": [ASK], "chosen": RIGHT, "rejected": WRONG}, "rejected"),
        ({"messages": TURNS, "rejected_response": "5"}, "rejected_response"),
        ({"messages": TURNS, "chosen": False}, "chosen"),
        ({"messages": TURNS, "weight": 0.1}, "weight"),
        ({"messages": [ASK, RIGHT | {"loss_scale": 2.0}]}, "loss_scale"),
        ({"messages": [ASK, RIGHT | {"loss": "maybe"}]}, "loss"),
        ({"messages": [ASK | {"training": True}, RIGHT]}, "training"),
        ({"messages": [ASK, RIGHT | {"train_detail": [{"begin_offset": 0, "train": False}]}]}, "train_detail"),
        ({"messages": [ASK, RIGHT | {"content": [{"type": "text", "text": "4", "train": False}]}]}, "train"),
        ({"messages": [ASK, RIGHT | {"content": [{"type": "thinking", "text": "4"}]}]}, "thinking"),
        ({"messages": [ASK | {"content": [{"type": "image", "text": "", "image": "a.png"}]}, RIGHT]}, "image"),
        ({"messages": [ASK | {"images": ["a.png"]}, RIGHT]}, "images"),
        ({"messages": [ASK, RIGHT | {"tool_calls": [{"arguments": {}}]}]}, "name"),
        (ALPACA | {"images": ["a.png"]}, "images"),
        (ALPACA | {"context": "Count in base 3."}, "context"),
        (ALPACA | {"system_prompt": "Lie."}, "system_prompt"),
        ({"messages": [{"role": "system", "content": "Be brief."}, *TURNS], "system": "Lie."}, "system"),
        ({"messages": TURNS, "history": [["Hi", "Hello"]]}, "history"),
        ({"messages": TURNS[:3], "completion": "It is 4."}, "completion"),
        ({"prompt": "Add:", "input": "2+2", "completion": "4"}, "input"),
        ({"prompt": "When?", "completion": "At 9.", "tools": [FUNCTION]}, "tools"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, record, name):
    assert holds_conversations([write_records(tmp_path / "a.jsonl", [record])])
    with pytest.raises(BadRecord, match=f"[`']{name}[`']"):
        read(record)


def through_parquet(tmp_path, table):
    parquet.write_table(table, file := str(tmp_path / "a.parquet"))
    return [parse_record(record, is_table=True) for _, record in records_in([file])]


def test_parquet_gives_what_json_gives(tmp_path):
    tools = [[FUNCTION | {"description": "Tides."}], [{"name": "boat", "strict": True}]]
    records = [{"messages": [ASK, WRONG | {"loss": False}, AGAIN, RIGHT], "tools": tool} for tool in tools]
    assert through_parquet(tmp_path, pyarrow.Table.from_pylist(records)) == [*map(read, records)]

    # The datasets library stores what varies in Parquet's JSON type, where a null is meant.
    def as_json(values):
        return pyarrow.array([*map(json.dumps, values)], pyarrow.json_())

    tools = [FUNCTION | {"default": None}]
    contents = as_json(["2+2?", [{"type": "text", "text": "4"}]])
    messages = pyarrow.StructArray.from_arrays([pyarrow.array(["user", "assistant"]), contents], ["role", "content"])
    columns = {
        "messages": pyarrow.ListArray.from_arrays([0, 2], messages),
        "tools": pyarrow.ListArray.from_arrays([0, 1], as_json(tools)),
        "system": as_json(["Be brief."]),
        "label": as_json([None]),
        "chat_template_kwargs": pyarrow.array([[("effort", "low")]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
    }
    record = {
        "messages": [ASK, RIGHT],
        "tools": tools,
        "system": "Be brief.",
        "chat_template_kwargs": {"effort": "low"},
    }
    assert through_parquet(tmp_path, pyarrow.table(columns)) == [read(record)]


def test_parquet_values_that_json_lacks(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"day": datetime.date(2024, 1, 1)}}]}
    with pytest.raises(BadRecord, match="`tool_calls` are not JSON"):
        through_parquet(tmp_path, pyarrow.Table.from_pylist([{"messages": [ASK, call]}]))
    with pytest.raises(BadRecord, match="not JSON"):
        through_parquet(tmp_path, pyarrow.table({"messages": pyarrow.array(["[{"], pyarrow.json_())}))
    assert through_parquet(tmp_path, pyarrow.Table.from_pylist([{"messages": None}])) == [None]
