"""A model may have more tokens or fewer layers than its first weights, on request."""

import pytest
import torch

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.weights import base as base_weights
from ithaca.engine.weights.base import Base
from ithaca.parallel_state.errors import Refusal
from tests.engine.checkpoint.helpers import blank, cut
from tests.engine.runs import run, stored
from tests.tiny_hf import make_model


def base_of(folder, vocab_size, rank=0, **keys):
    model = {"hf": str(folder), "init": "pretrained", "vocab_size": vocab_size} | keys
    return Base.of(config_from_dict({"model": model, "lora": {"rank": rank}}), open_checkpoint)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_start_as_in_transformers_on_any_layout(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(base_weights, "AVERAGED_ROWS", 100)
    model = make_model(tmp_path, tie_word_embeddings=tied)
    model.resize_token_embeddings(400)  # It draws them with a deviation of 1e-5.
    expected = {name: weight.detach() for name, weight in model.named_parameters()}
    for rank in range(6):
        base_of(tmp_path, 400, grow_vocab="mean").fill(pieces := blank(cut(expected, tp=2, rank=rank, world=6)))
        for name, piece in pieces.items():
            torch.testing.assert_close(piece.data, expected[name][piece.slices], rtol=0, atol=1e-4)


def test_tokens_that_could_not_be_learned_or_would_be_dropped_are_refused(tmp_path):
    make_model(tmp_path)
    with pytest.raises(Refusal, match=r"adds 8 tokens .* set model\.grow_vocab=mean"):
        base_of(tmp_path, 280).fill({})
    with pytest.raises(Refusal, match=r"adds 8 tokens .* Set lora\.rank=0"):
        base_of(tmp_path, 280, rank=2).fill({})
    with pytest.raises(Refusal, match=r"set model\.vocab_size=272"):
        base_of(tmp_path, 270).fill({})


def test_layers_are_cut_only_on_request(tmp_path):
    config = make_model(tmp_path, num_hidden_layers=3).config
    base_of(tmp_path, 272, num_hidden_layers=2).fill({})
    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"have 3 layers.*model\.num_hidden_layers=3, or =2"):
        base_of(tmp_path, 272).fill({})
    base_of(tmp_path, 272, override=["num_hidden_layers"]).fill({})


def test_a_stage_adds_tokens_to_a_run(tmp_path):
    step = {"train": {"steps": 1}, "optimizer": {"lr": 0, "warmup_steps": 0}}
    run(tmp_path, "first", **step)
    grown = {"init": str(tmp_path / "first"), "vocab_size": 500, "grow_vocab": "mean"}
    run(tmp_path, "second", model=grown, **step)
    old, new = (stored(tmp_path / name)[0]["weights/model.embed_tokens.weight"] for name in ("first", "second"))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(500 - len(old), -1)]))
    run(tmp_path, "tuned", model={"init": grown["init"]}, lora={"rank": 2}, **step)
    with pytest.raises(Refusal, match="frozen base cannot gain tokens"):
        run(tmp_path, "third", model=grown | {"init": str(tmp_path / "tuned")}, lora={"rank": 2}, **step)
