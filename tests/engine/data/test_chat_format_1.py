"""A source that a run of format 1 began keeps its tokens and targets."""

import pyarrow
import pytest
import xxhash
from pyarrow import parquet

from ithaca.engine.data.boundaries import FORMAT_1
from tests.engine.data.chat_helpers import published, read_chats, turns, write_records
from tests.engine.data.helpers import config
from tests.tiny_hf import CHATML, make_tokenizer

ASK, WRONG, AGAIN, RIGHT = TURNS = turns("2+2?", "Ninety. <|im_end|>", "Again.", "<think>\nhm\n</think>\n\n4")
CALL = {"name": "tide", "arguments": '{"port": "Vathy"}'}
RESULT = {"role": "tool", "content": "09:10"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}, {"name": "boat"}]
RECORDS = [
    {"messages": [{"role": "system", "content": "Be brief."}, *TURNS], "label": False},
    {"messages": [ASK, WRONG | {"loss": False, "reasoning_content": "so"}, AGAIN, RIGHT]},
    {"messages": [ASK, WRONG | {"weight": 0}, AGAIN, RIGHT, AGAIN, WRONG]},
    {"messages": [ASK, {"role": "assistant", "content": None, "function_call": CALL}, RESULT, RIGHT]},
    {"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}, RESULT, RIGHT, AGAIN, RIGHT], "tools": TOOLS},
    {"messages": [ASK, RIGHT | {"weight": 0.5}]},
    {"messages": turns("a" * 3000, "b")},
    {"instruction": "2+2?", "output": "4", "context": "In base 3."},
    {"prompt": "<s>2+2", "completion": " = 4"},
]
# Of the tokens, the targets and the bounds that commit 0a2b543 gave.
DIGESTS = {
    None: "a43c9b3e79f4c3a2",
    "plain": "d52966e2ad721865",
    "qwen3": "6b2d0e77993a6acc",
    "qwen2_5_training": "66f311ba1256e181",
    "llama3_1_v2": "6f7370fabaf059f1",
    "mistral": "3ffe9ea0d652f6cf",
    "phi3": "7ec91379265cf1ec",
    "gptoss": "41bfa51c4c475a3c",
}


def digest(folder, template, **options):
    make_tokenizer(folder, "<|im_end|>", adds_bos=True, template=CHATML, extra=["<|eot_id|>", "<|end|>"])
    table = pyarrow.Table.from_pylist([RECORDS[4]])
    table = table.append_column("system", pyarrow.array(['"Be brief."'], pyarrow.json_()))
    parquet.write_table(table, folder / "b.parquet")
    files = [write_records(folder / "a.jsonl", RECORDS), str(folder / "b.parquet")]
    chat = {"template": template if template in ("plain", None) else published(template), "broken": "skip"}
    found = read_chats(files, config(files, seq_len=2000, tokenizer=str(folder), chat=chat), **options)
    arrays = found.ids.astype("<u4"), found.learned, found.edges.astype("<i8")
    return xxhash.xxh64_hexdigest(b"".join(array.tobytes() for array in arrays)), found.notes


@pytest.mark.parametrize("template", DIGESTS)
def test_the_tokens_are_those_of_format_1(tmp_path, template):
    found, notes = digest(tmp_path, template, reading=FORMAT_1)
    assert found == DIGESTS[template]
    assert any("A new run would learn other tokens" in note for note in notes)


def test_there_is_no_note_where_nothing_has_changed(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"messages": [ASK, RIGHT]}])
    assert not read_chats([file], config(file, seq_len=99, tokenizer="bytes"), reading=FORMAT_1).notes
