import re
from pathlib import Path

import pytest

from ithaca.engine.checkpoint import glance_at
from ithaca.engine.config.load import load_config
from ithaca.engine.data import open_samples
from ithaca.parallel_state.errors import Refusal
from tests.engine.runs import rank_train, stored
from tests.ranks import run_ranks
from tests.tiny_hf import make_model, make_tokenizer, write_records

RECIPE = """
model: {hf: model}
data: {train: added.jsonl, seq_len: 16, pack: true}
train: {steps: 1, global_batch: 1, dtype: fp32}
"""


def advised(*keys, position=None):
    with pytest.raises(Refusal, match=r"token id 260 .* outside the vocabulary") as refusal:
        open_samples(load_config("recipe.yaml", keys), position)
    return [*keys, *re.findall(r"\S+=\S+", str(refusal.value).rpartition(", or ")[2].rstrip("."))]


def train_as_advised():
    rank_train(load_config("recipe.yaml", ["run.dir=first", "data.train=plain.jsonl"]))
    cases = {
        "random": advised(),
        "pretrained": advised("model.init=pretrained"),
        "adapters": advised("model.init=pretrained", "lora.rank=2"),
        "stage": advised("model.init=first", "model.init_keep=[optimizer]"),
        "resume": advised("run.dir=first", position=glance_at("first").state["data"]),
    }
    for name, keys in cases.items():
        rank_train(load_config("recipe.yaml", [*keys, f"run.dir={name}"]))
    return list(cases)


def test_following_the_advice_about_an_added_token_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model("model", vocab_size=260), make_tokenizer("model", extra=["<new>"])
    write_records("plain.jsonl", {"text": "the sea"}), write_records("added.jsonl", {"text": "the <new> sea"})
    Path("recipe.yaml").write_text(RECIPE)
    for name in run_ranks(1, train_as_advised)[0]:
        assert len(stored(name)[0]["weights/model.embed_tokens.weight"]) == 261
