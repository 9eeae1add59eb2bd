"""Whole runs with experts: resuming, validation, `verify`, and what is refused."""

import contextlib
import io

import pytest
import torch

from ithaca.engine.config.load import load_config
from ithaca.engine.diagnostics.verify import verify
from ithaca.engine.job.job import Job
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.resolve import cluster_for
from ithaca.engine.plan.warnings import setting_warnings
from ithaca.models.experts import feeding
from ithaca.models.memory import MemoryOptions
from ithaca.parallel_state import Layout
from ithaca.parallel_state.errors import Failure, Refusal
from tests.engine.runs import column, rank_train, run_config, stored, write_corpus
from tests.oracle import MODEL, joined, loud_weights, rank_steps, relative_error, uneven_samples
from tests.ranks import run_ranks

from .reference import BIAS, GLM, QWEN, experts_config


def train(folder, name, ranks, ep, model=GLM, stop=None, **sections):
    sections["train"] = {
        "steps": 6,
        "global_batch": 4,
        "micro_batch": 1,
        "dtype": "fp32",
        "device": "cpu",
    } | sections.get("train", {})
    run = {"dir": str(folder / name), "stop_at_step": stop}
    config = run_config(folder, name, model=MODEL | model, parallel={"ep": ep}, run=run, **sections)
    return run_ranks(ranks, rank_train, config)[0]


def test_a_run_resumes_at_another_ep_with_its_last_loads_and_its_bias(tmp_path):
    sections = {
        "moe": {"aux_loss": 0.1, "aux_scope": "step"},
        "data": {"valid": write_corpus(tmp_path / "valid", 8, 1)},
    }
    assert "a loss of 0.1 by step, a routing bias that moves by 0.001" in train(tmp_path, "whole", 1, 1, **sections)
    for ranks, ep, stop in (2, 2, 2), (4, 4, 4), (3, 1, None):
        train(tmp_path, "broken", ranks, ep, stop=stop, **sections)
    for key in "loss", "loss/balance", "grad_norm", "experts/load/1", "experts/dead", "valid_loss":
        found, wanted = ([x for x in column(tmp_path / name, key) if x is not None] for name in ("broken", "whole"))
        assert wanted and found == pytest.approx(wanted, rel=1e-5), key
    (whole, state), (broken, other) = stored(tmp_path / "whole"), stored(tmp_path / "broken")
    assert state["expert_loads"] == other["expert_loads"] and sum(state["expert_loads"]["1"]) == 4 * 32 * 3
    assert not [key for key in whole if BIAS in key and not key.startswith("weights/")]
    for key, x in whole.items():
        assert torch.equal(x, broken[key]) and x.any() if BIAS in key else relative_error(broken[key], x) < 1e-3, key


def test_in_bf16_a_resume_is_bit_equal_and_the_bias_is_not_rounded(tmp_path):
    sections = {"train": {"dtype": "bf16", "steps": 4}, "moe": {"bias_rate": 0.1001}}
    train(tmp_path, "whole", 2, 2, **sections)
    for stop in 2, None:
        train(tmp_path, "broken", 2, 2, stop=stop, **sections)
    whole, broken = stored(tmp_path / "whole")[0], stored(tmp_path / "broken")[0]
    assert all(torch.equal(x, broken[key]) for key, x in whole.items())
    moves = whole[f"weights/model.layers.1.mlp.gate.{BIAS}"] / 0.1001
    assert moves.any() and (moves - moves.round()).abs().max() < 1e-6


def rank_gradients(configs):
    return [rank_steps(each, loud_weights(each), uneven_samples(each))[0].grads for each in configs]


def test_fp8_rounds_the_experts_alike_on_every_layout():
    def gradients(name, *backends):
        configs = [
            experts_config(name, GLM | {"num_hidden_layers": 2}, kernels={"fp8": each}, train={"steps": 1})
            for each in backends
        ]
        by_rank = run_ranks(configs[0][0], rank_gradients, [config for _, config in configs])
        return [joined(each)["model.layers.1.mlp.experts.gate_up_proj"] for each in zip(*by_rank, strict=True)]

    (plain, alone), [shared] = gradients("dp1", "off", "emulated"), gradients("dp2 ep2", "emulated")
    assert relative_error(shared, alone) < 1e-5 < 0.02 < relative_error(alone, plain) < 0.6


def rank_verify(config, fault):
    pick, weigh = feeding.pick, feeding.weigh
    if torch.distributed.get_rank() and fault == "picks":
        feeding.pick = lambda logits, *rest: pick(logits.roll(1, 1), *rest)
    if torch.distributed.get_rank() and fault == "loads":
        feeding.weigh = lambda logits, picks, rows, loads, *rest: weigh(logits, picks, rows, loads.roll(1, 1), *rest)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, Job())
    return output.getvalue()


@pytest.mark.parametrize(
    ("dtype", "fault", "words"),
    [("bf16", None, None), ("bf16", "picks", "the share of tokens with other experts"), ("fp32", "loads", "weight")],
)
def test_verify_compares_under_the_same_picks_and_then_the_picks(tmp_path, dtype, fault, words):
    config = run_config(
        tmp_path,
        "run",
        model=MODEL | GLM,
        parallel={"ep": 2, "sp": 2},
        train={"dtype": dtype},
        moe={"aux_loss": 0.1, "aux_scope": "step" if fault == "loads" else "sequence"},
    )
    with pytest.raises(Failure, match=words) if fault else contextlib.nullcontext():
        assert "OK: the loss" in run_ranks(2, rank_verify, config, fault)[0]


@pytest.mark.parametrize(
    ("preset", "keys", "words"),
    [
        ("tiny", "parallel.ep=2", "parallel.ep=2 shares out experts, and this model has none"),
        ("tiny", "moe.aux_loss=0.1", "moe.aux_loss=0.1 has no effect, since this llama has no experts"),
        (
            "tiny-moe",
            "parallel.ep=4",
            r"must divide dp × ring × sp × tp, which is 6 .* Lower it to 3, .* multiple of 4",
        ),
        ("tiny-moe", "parallel.ep=6 parallel.pp=2", "which is 3 "),
        ("tiny-moe", "parallel.ep=6 model.num_experts=4", "exceeds a layer's 4 experts"),
        ("tiny-moe", "model.num_experts=2", "num_experts_per_tok=4 exceeds the 2 experts"),
        ("tiny-moe", "model.num_local_experts=4", "with model_type=qwen3_moe; call it num_experts"),
        ("tiny-moe", "parallel.expert_model_parallel_size=2", "did you mean parallel.ep"),
        ("tiny-moe", "model.moe_aux_loss_coeff=0.1", "did you mean moe.aux_loss"),
        ("tiny-moe", "moe.capacity_factor=1.25", "no token is ever dropped"),
        ("tiny-moe", "model.mlp_bias=true", "mlp_bias does not decide the biases of a qwen3_moe's experts"),
        ("tiny-moe", "moe.bias_rate=0.001", "a qwen3_moe has no routing bias"),
        ("tiny-moe", "moe.aux_scope=step moe.aux_loss=0", "moe.aux_scope=step has no effect"),
        ("tiny-moe", "kernels.fp8=auto model.moe_intermediate_size=40", "multiples of 16, and one is 40"),
        ("tiny-moe", "kernels.fp8=auto model.num_experts=1024", "at most 1,023 of a layer's experts"),
        ("tiny", "model.model_type=glm4_moe moe.bias_rate=0.01 lora.rank=2", "which lora.rank leaves frozen"),
        ("tiny", "model.model_type=glm4_moe model.n_group=3", "n_group=3 must divide n_routed_experts=128"),
        ("tiny", "model.model_type=glm4_moe model.n_group=32", "must hold num_experts_per_tok=8"),
    ],
)
def test_what_cannot_work_is_refused_by_name(preset, keys, words):
    with pytest.raises(Refusal, match=words):
        config = load_config(preset, keys.split())
        plan_for(config, cluster_for(config, 6, "cpu"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("model.num_experts_per_tok=1", "teaches the routers nothing"),
        ("model.router_aux_loss_coef=0.5", "training uses moe.aux_loss"),
        ("model.mlp_only_layers=[0] lora.rank=2 lora.targets=[down_proj] model.init=runs/a", "no routed expert's"),
    ],
)
def test_a_likely_slip_gets_one_warning(keys, words):
    [line] = setting_warnings(load_config("tiny-moe", keys.split()), Layout(), MemoryOptions())
    assert words in line


def test_the_defaults_suit_the_family():
    softmax, sigmoid = (experts_config("dp1", model, moe={})[1].balance for model in (QWEN, GLM))
    assert softmax.aux_loss > sigmoid.aux_loss > 0 == softmax.bias_rate < sigmoid.bias_rate
    assert not load_config("tiny").balance.losses
