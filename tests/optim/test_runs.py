"""Whole runs with Muon and GaLore: resuming on other layouts, the plan, and what is refused."""

import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planner import planned
from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.rehearsal import trace
from ithaca.engine.job.job import Job
from ithaca.engine.optim.dealing import deal
from ithaca.engine.optim.matrix import Matrices
from ithaca.engine.optim.muon import Muon
from ithaca.engine.plan.flops import checkpoint_bytes
from ithaca.engine.runtime.setup import start_runtime
from ithaca.parallel_state import Refusal
from tests.engine.runs import column, run, run_config, stored
from tests.experts.reference import QWEN
from tests.oracle import (
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    loud_weights,
    make_config,
    relative_error,
    start_trainer,
    uneven_samples,
)
from tests.ranks import run_ranks

OPTIMIZERS = {"muon": {"name": "muon", "eps": 1e-5}, "galore": {"name": "galore", "eps": 1e-5, "update_proj_gap": 3}}
FEW_EXPERTS = QWEN | {"num_experts": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_on_other_layouts(tmp_path, name):
    def train(run_name, ranks=1, stop=None, **more):
        sections = {"model": FEW_EXPERTS, "optimizer": OPTIMIZERS[name], "train": {"steps": 5}} | more
        run(tmp_path, run_name, ranks, run={"stop_at_step": stop}, **sections)
        return run_config(tmp_path, run_name, **sections)

    config = train("unbroken")
    train("moved", 4, 1, parallel={"tp": 2})  # Each expert is cut over two ranks.
    train("moved", 4, 3, parallel={"replicas": 2, "ep": 2}, memory={"offload_optimizer": True})
    train("moved", 2, parallel={"pp": 2})
    train("stopped", stop=2)
    train("stopped")
    unbroken, moved, stopped = (stored(tmp_path / each)[0] for each in ("unbroken", "moved", "stopped"))
    torch.testing.assert_close(stopped, unbroken, atol=0, rtol=0)
    expected = pytest.approx(column(tmp_path / "unbroken", "loss"), abs=LOSS_TOLERANCE, rel=0)
    assert column(tmp_path / "moved", "loss") == expected
    for key in (key for key in unbroken if key.startswith(("weights/", "momentum/", "projected_avg_sq/"))):
        assert relative_error(moved[key], unbroken[key]) <= GRADIENT_TOLERANCE, key
    assert checkpoint_bytes(config) == sum(x.nbytes for x in moved.values())
    if name == "galore":
        with pytest.raises(Refusal, match=r"optimizer.rank is 2, but .* has the state of rank auto"):
            train("stopped", optimizer=OPTIMIZERS[name] | {"rank": 2})


def state_and_traffic(config):
    plan, trainer, sent = start_runtime(config, Job()).plan, start_trainer(config, loud_weights(config)), []
    trainer.compute_gradients(trainer.batcher(uneven_samples(config), 0))
    real = dist.all_to_all_single

    def counting(received, send, receive_sizes, send_sizes, group, **options):
        sent.append(send.nbytes - send_sizes[group.rank()] * send.element_size())
        return real(received, send, receive_sizes, send_sizes, group, **options)

    dist.all_to_all_single = counting
    trainer.update(0.1, 1)
    state = sum(piece.data.nbytes for piece in trainer.optimizer.pieces().values())
    return state, sum(sent), plan.peak.parts["optimizer"], plan.traffic["optimizer"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_plan_has_the_busiest_ranks_state_and_the_mean_ranks_traffic(name):
    model = QWEN | {"vocab_size": 100, "intermediate_size": 48}
    parallel, optimizer = {"replicas": 2, "ep": 2}, {"name": name}
    config = make_config(model=model, optimizer=optimizer, parallel=parallel, train={"dtype": "bf16"})
    states, sent, [planned_state, *_], [planned_traffic, *_] = zip(
        *run_ranks(4, state_and_traffic, config), strict=True
    )
    assert max(states) == planned_state and sum(sent) / 4 == planned_traffic


@pytest.mark.parametrize(("name", "ranks"), [("muon", 8), ("galore", 1)])
def test_the_plan_is_near_the_trace_where_the_optimizer_is_the_peak(name, ranks):
    keys = (
        f"model.num_hidden_layers=4 model.vocab_size=1024 data.seq_len=64 train.global_batch={ranks} memory.mode=lean"
    )
    found = trace(planned("llama3.1-8b", f"{keys} optimizer.name={name}", ranks))
    assert found.estimated_tensor_bytes == pytest.approx(found.tensor_bytes, rel=0.1)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(1, 6)), min_size=1), st.integers(1, 12))
def test_each_matrix_has_one_owner_and_none_has_a_matrix_more_work_than_another(shapes, owners):
    counts, muon = Counter(Matrices(*shape) for shape in shapes), Muon()
    dealt = deal(counts, owners, muon)
    assert {each: [i for span in spans for i in span] for each, spans in dealt.items()} == {
        each: list(range(count)) for each, count in counts.items()
    }
    loads = [sum(len(spans[owner]) * muon.flops(each) for each, spans in dealt.items()) for owner in range(owners)]
    assert max(loads) - min(loads) <= max(map(muon.flops, counts))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "optimizer.groups=[{match:\t'*embd*'}]",
            "matches no weight that learns; .* such as model.embed_tokens.weight",
        ),
        ("optimizer.groups=[{match:\tq_proj}]", r"write '\*q_proj\*'"),
        ("optimizer.groups=[{match:\t'*'},{match:\t'*norm*'}]", "earlier groups have taken"),
        ("optimizer.groups=[{match:\t'lm_head*'}] model.tie_word_embeddings=true", "the head is tied"),
        ("optimizer.groups=[{match:\t'*embed*'}] lora.rank=2", "matches no weight that learns"),
        ("optimizer.groups=[{match:\t'*',lr:\t1}]", "lr_scale"),
        ("optimizer.name=muon optimizer.qk_clip=50 model.model_type=qwen3", "has QK norms"),
        ("optimizer.name=muon optimizer.qk_clip=50 lora.rank=2", "Q and K are frozen"),
        ("optimizer.name=muon optimizer.qk_clip=5", f"even attention has {math.log(256):.1f}"),
        ("optimizer.momentum=0.9", "has no effect with name=adamw"),
        ("optimizer.name=galore optimizer.rank=128", "would shrink the state of none"),
        ("optimizer.name=galore lora.rank=2", "set lora.rank=0"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        load_config("tiny", keys.split(" "))


def test_qk_clip_is_on_where_a_model_has_no_qk_norms():
    def limit(preset):
        config = load_config(preset, ["optimizer.name=muon"])
        return config.optimizer.logit_limit(config.model.spec, None)

    assert [limit(each) for each in ("llama3.1-8b", "deepseek-v3", "qwen3-4b", "qwen3.5-9b")] == [100, 100, 0, 0]
