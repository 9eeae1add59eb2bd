"""The planner on models with experts, against published counts, real ranks and traces."""

import pytest
import torch

from benchmarks.planner import EXPERTS, SAME_PICKS, planned, predicted_and_measured
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.rehearsal import measure, trace
from ithaca.engine.plan.flops import size_in_words
from ithaca.engine.plan.peak import INTERPRETER_BYTES
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.search import search
from tests.engine.plan.test_traffic import MEMORIES, counted_step
from tests.oracle import loud_weights, uneven_samples
from tests.ranks import run_ranks

from .reference import GLM, QWEN, experts_config


def test_a_token_uses_the_published_share_of_a_preset():
    assert "(3,353,032,704 active: 8 of 128 experts of width 768)" in size_in_words(
        load_config("qwen3-30b-a3b").model.spec
    )
    assert "(22,190,763,520 active" in size_in_words(load_config("qwen3-235b-a22b").model.spec)


def counted_steps(configs):
    counted = (counted_step(config, uneven_samples, loud_weights(config)) for config in configs)
    return [(sent, plan.traffic) for sent, plan in counted]


@pytest.mark.parametrize(("name", "model"), [("tp2 dp2 ep2", GLM), ("tp2 replicas2 ep2", QWEN | {"num_experts": 7})])
def test_the_formulas_give_what_ranks_send(name, model):
    sections = {"data": {"seq_len": 96, "document_mask": False}, "train": {"micro_batch": 1}, "moe": {"aux_loss": 0}}
    configs = [experts_config(name, model, memory=memory, **sections)[1] for memory in (*MEMORIES[::2], MEMORIES[3])]
    for by_rank in zip(*run_ranks(4, counted_steps, configs), strict=True):
        predicted = by_rank[0][1]
        counted = {axis: sum(sent[axis] for sent, _ in by_rank) / 4 for axis in predicted}
        assert counted.pop("ep") == pytest.approx(predicted.pop("ep"), rel=0.1)  # It depends on the routing.
        assert counted == pytest.approx(predicted, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("skew", ["", SAME_PICKS], ids=["random", "all pick the same"])
def test_the_estimate_is_near_a_real_runs_peak(skew):
    keys = f"{EXPERTS} parallel.sp=2 parallel.ep=2 memory.mode=fastest data.seq_len=16K {skew}"
    predicted, measured = predicted_and_measured(2, keys)
    assert measured > 2 * INTERPRETER_BYTES, "the tensors should outweigh the interpreter"
    assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    "keys",
    [
        "parallel.ep=8 memory.mode=fastest",
        "parallel.ep=2 parallel.tp=2 memory.mode=lean train.global_batch_tokens=64K",
        "parallel.ep=8 memory.mode=lean lora.rank=16 lora.quantize=nf4",
    ],
)
def test_the_estimate_is_near_the_trace(keys):
    found = trace(planned("qwen3-30b-a3b-8k", f"model.num_hidden_layers=2 model.vocab_size=8192 {keys}"))
    assert found.estimated_tensor_bytes == pytest.approx(found.tensor_bytes, rel=0.1)


def test_a_rank_can_be_played_with_real_tensors(monkeypatch):
    for name in "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, "")
    keys = "parallel.ep=4 parallel.sp=2 data.seq_len=30 train.dtype=fp32 model.num_experts_per_tok=1"
    assert measure(planned("tiny-moe", keys, 4, "cpu"), torch.device("cpu")).compute_s > 0


def test_the_search_chooses_ep_and_allows_for_skew():
    config = load_config("qwen3-30b-a3b", ["data.seq_len=4K", "train.global_batch=512"])
    winner = search(config, cluster_for(config, 8, "h100")).winner
    assert winner.config.parallel.ep == winner.layout.ep > 1
    by_ep = [planned("qwen3-30b-a3b-8k", f"parallel.ep={ep}").seconds["skewed routing"] for ep in (1, 2, 8)]
    assert 0 == by_ep[0] < by_ep[1] < by_ep[2]
