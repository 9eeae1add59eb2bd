"""Whole runs on prepared conversations, against the same runs on the raw file."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from ithaca.engine.config.load import load_config
from ithaca.engine.export.export import export
from tests.engine.runs import column, rank_train, stored
from tests.ranks import run_ranks
from tests.tiny_hf import CHATML, END_OF_TURN, make_model, make_tokenizer, write_records

from ..data.chat_helpers import turns

BASE = """\
model: {hf: model, init: pretrained}
data: {seq_len: 96, valid_share: 0.2}
train: {steps: 4, global_batch: 2, dtype: fp32, device: cpu, compile: false}
optimizer: {lr: 0.01}
checkpoint: {every: 2}
"""


def train(run, *keys, ranks):
    return run_ranks(ranks, rank_train, load_config("base.yaml", [f"run.dir={run}", *keys]))[0]


@pytest.mark.parametrize(("keys", "ranks"), [([], 1), pytest.param(["lora.rank=2"], 2, marks=pytest.mark.slow)])
def test_losses_weights_and_exports_are_those_of_the_raw_file_across_a_resume(prepare, keys, ranks):
    make_model("model", max_position_embeddings=128)
    make_tokenizer("model", adds_bos=True)
    Path("base.yaml").write_text(BASE)
    Path("own.jinja").write_text("{{ greeting }}" + CHATML)
    write_records("chats.jsonl", *({"messages": turns(f"{n}?", "Nine. " * (n % 17))} for n in range(40)))
    chat = "data.chat.template=own.jinja", "data.chat.variables={greeting: Hail}"
    assert "as over-long" in train("raw", "data.train=chats.jsonl", *chat, *keys, ranks=ranks)
    for shard in "--shard=0/2", "--shard=1/2":
        prepare("chats.jsonl", "--tokenizer=model", "--chat-template=own.jinja", "--chat-variable=greeting=Hail", shard)
    for name in "own.jinja", "chats.jsonl":
        Path(name).unlink()

    train("made", "data.train=out/c", *keys, ranks=ranks)
    unbroken = column("made", "loss")
    shutil.rmtree("made/checkpoints/step-000004")
    assert "step-000002" in train("made", "data.train=out/c", *keys, ranks=ranks)
    assert column("made", "loss") == unbroken == column("raw", "loss") and len(set(unbroken) - {None}) == 4
    (raw, raw_state), (made, made_state) = (stored(Path(run, "checkpoints/step-000004")) for run in ("raw", "made"))
    assert raw.keys() == made.keys() and all(torch.equal(raw[name], made[name]) for name in raw)
    assert made_state["model"] == raw_state["model"]

    export(Path("made"), Path("hf"), "hf", None, note=print)
    text = transformers.AutoTokenizer.from_pretrained("hf").apply_chat_template(turns("?", "!"), tokenize=False)
    assert text.startswith("Hail<|im_start|>user")
    assert END_OF_TURN in transformers.GenerationConfig.from_pretrained("hf").eos_token_id
