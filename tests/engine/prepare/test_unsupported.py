"""Preferences and images are named as such, in training and in `ithaca prepare` alike."""

from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from ithaca.parallel_state.errors import Refusal

from ..data.chat_helpers import turns, write_records
from ..data.helpers import opened

ASK, ANSWER = TURNS = turns("2+2?", "4")
PREFERENCES, MEDIA = "does not train on preferences", "trains on text alone"


def notes_of(name):
    return "\n".join(opened(name, tokenizer="bytes", seq_len=32).describe(1))


@pytest.mark.parametrize(
    ("name", "records", "words"),
    [
        ("b.jsonl", [{"prompt": "2+2?", "chosen": "4", "rejected": "5"}], PREFERENCES),
        ("part-0", [{"chosen": "4", "rejected": "5"}], PREFERENCES),
        ("b.jsonl", [{"text": "a"}, {"chosen": "4", "rejected": "5"}], PREFERENCES),
        ("b.jsonl", [{"input": {"messages": [ASK]}, "preferred_output": [ANSWER]}], PREFERENCES),
        ("b.jsonl", [{"question": "2+2?", "response_j": "4", "response_k": "5"}], PREFERENCES),
        ("b.jsonl", [{"prompt": "2+2?", "completion": "5", "label": False}], PREFERENCES),
        ("b.jsonl", [{"image": "a.png", "caption": "A ship."}], MEDIA),
        ("b.jsonl", [{"messages": TURNS, "image_path": "a.png"}], MEDIA),
        ("b.jsonl", [{"messages": [ASK | {"content": [{"type": "image_url"}]}, ANSWER]}], MEDIA),
        ("b.jsonl", [{"messages": [ASK | {"content": [{"text": "?", "image": "a.png"}]}, ANSWER]}], MEDIA),
    ],
)
def test_they_are_refused_with_no_advice_to_take_a_part(prepare, name, records, words):
    write_records(Path(name), records)
    with pytest.raises(Refusal) as caught:
        notes_of(name)
    for message in str(caught.value), prepare(name, "--tokenizer=bytes", exit_code=2).err:
        assert words in message and "--field" not in message and "Remove the" not in message


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "The wine-dark sea. " * 3, "chosen": "4", "rejected": "5"}, PREFERENCES),
        ({"text": "The wine-dark sea. " * 3, "images": ["a.png"]}, MEDIA),
        ({"messages": TURNS, "chosen": TURNS, "rejected": turns("2+2?", "5")}, PREFERENCES),
        ({"text": "The wine-dark sea. " * 3, "images": [], "chosen": True}, None),
    ],
)
def test_beside_what_is_learned_they_get_a_warning(prepare, record, words):
    parquet.write_table(pyarrow.Table.from_pylist([record]), "b.parquet")
    for said in notes_of("b.parquet"), prepare("b.parquet", "--tokenizer=bytes").err:
        assert words in said if words else "warning" not in said


def test_a_field_of_a_pair_is_not_taken_silently(prepare):
    write_records(Path("b.jsonl"), [{"chosen": "4", "rejected": "5"}])
    assert f"{PREFERENCES} or rewards. Only `chosen` is learned" in prepare("b.jsonl", "--field=chosen").err
    write_records(Path("c.jsonl"), [{"chosen": TURNS}])
    assert PREFERENCES in prepare("c.jsonl", "--field=chosen", "--overwrite", exit_code=2).err
