"""A model may have more tokens or fewer layers than its first weights, on request."""

import numpy as np
import pytest
import torch

from ithaca.engine.checkpoint import open_checkpoint
from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import write_indexed
from ithaca.engine.weights import base as base_weights
from ithaca.engine.weights import optimizer_state
from ithaca.engine.weights.base import Base
from ithaca.parallel_state.errors import Refusal
from tests.engine.checkpoint.helpers import blank, cut, save_steps, tensors_at
from tests.engine.runs import run, stored
from tests.ranks import run_ranks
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
    with pytest.raises(Refusal, match=r"cannot lose tokens: set model\.vocab_size=500"):
        run(tmp_path, "later", model={"init": str(tmp_path / "second")}, **step)
    run(tmp_path, "tuned", model={"init": grown["init"]}, lora={"rank": 2}, **step)
    with pytest.raises(Refusal, match="frozen base cannot gain tokens"):
        run(tmp_path, "third", model=grown | {"init": str(tmp_path / "tuned")}, lora={"rank": 2}, **step)


def test_old_tokens_keep_the_optimizers_state_on_any_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer_state, "AVERAGED_ROWS", 4)
    run_ranks(1, save_steps, tmp_path, [1])
    expected = {key: tensor for key, tensor in tensors_at(1).items() if not key.startswith("weights/")}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        first, second = expected[f"exp_avg/{name}"], expected[f"exp_avg_sq/{name}"]
        expected[f"exp_avg/{name}"] = torch.cat([first, torch.zeros(6, 8)])
        expected[f"exp_avg_sq/{name}"] = torch.cat([second, second.amax(0).expand(6, -1)])
    for rank in range(6):  # Of the 17 rows, a rank has old ones, new ones or both.
        pieces = blank(cut(expected, tp=2, rank=rank, world=6))
        optimizer_state.load_optimizer_state(open_checkpoint(tmp_path), pieces)
        for key, piece in pieces.items():
            assert torch.equal(piece.data, expected[key][piece.slices]), key


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.slow), True])
def test_with_the_optimizers_state_an_added_token_moves_by_less_than_the_rate(tmp_path, tied):
    def corpus(commonest):
        tokens = np.random.default_rng(0).integers(1, 101, 4000)
        tokens[::8], tokens[1::8] = commonest, 1
        write_indexed(tmp_path / f"with-{commonest}", [tokens], np.uint16)
        return {"train": str(tmp_path / f"with-{commonest}")}

    model = {"tie_word_embeddings": tied}
    optimizer = {"lr": 1e-3, "warmup_steps": 0, "schedule": "constant", "betas": [0.9, 0.99], "weight_decay": 0}
    run(tmp_path, "first", model=model, data=corpus(0), optimizer=optimizer, train={"steps": 60})
    model |= {"init": str(tmp_path / "first"), "init_keep": ["optimizer"], "vocab_size": 105, "grow_vocab": "mean"}
    run(
        tmp_path,
        "second",
        2,
        model=model,
        data=corpus(102),
        optimizer=optimizer,
        train={"steps": 6},
        parallel={"tp": 2},
    )
    (old, _), (new, state) = stored(tmp_path / "first"), stored(tmp_path / "second")
    assert state["updates"] == 66
    for key in old.keys() & {"weights/model.embed_tokens.weight", "weights/lm_head.weight"}:
        assert 0.1 < (new[key][102] - old[key].mean(0)).abs().max() / 6e-3 < 1
