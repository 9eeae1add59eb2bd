"""On every layout, Muon, GaLore and parameter groups give the reference's updates, and one rank's weights."""

import math

import pytest
import torch

from ithaca.engine.optim import dealing
from tests.engine.test_parity import layout
from tests.experts.reference import MIXTRAL, QWEN
from tests.long_context.reference import DEEPSEEK, GPT_OSS, QWEN_MOE, loud_weights
from tests.oracle import GRADIENT_TOLERANCE, joined_steps, make_config, rank_steps, relative_error, uneven_samples
from tests.ranks import run_ranks

from .reference import reference_weights

GROUPS = [
    {"match": "*embed*", "lr_scale": 3, "weight_decay": 0},
    {"match": "model.layers.1.*", "lr_scale": 0.5, "weight_decay": 0.4},
]
# The rate is so high that a weight's rounding is far below its update. For `eps`, see `make_config`.
OPTIMIZERS = {
    "muon": {"name": "muon", "lr": 0.01, "eps": 1e-5, "groups": GROUPS, "qk_clip": 0},
    "galore": {"name": "galore", "lr": 0.01, "eps": 1e-5, "groups": GROUPS, "update_proj_gap": 2, "scale": 0.5},
}


def rank_steps_of_each(jobs, batch_values):
    dealing.BATCH_VALUES[False] = batch_values
    return [rank_steps(*job) for job in jobs]


def run_each(name, optimizers, ep=1, parallel=None, batch_values=2**20, **sections):
    """Returns each optimizer's config, first weights and steps."""
    ranks, sizes = layout(name)
    sizes |= {"ep": ep} | (parallel or {})
    configs = [make_config(optimizer=optimizer, parallel=sizes, **sections) for optimizer in optimizers]
    jobs = [(config, loud_weights(config), uneven_samples(config)) for config in configs]
    by_rank = run_ranks(ranks, rank_steps_of_each, jobs, batch_values)
    return [(*job[:2], joined_steps(steps)) for job, steps in zip(jobs, zip(*by_rank, strict=True), strict=True)]


def worst_update(config, first, steps):
    return max(
        (relative_error(step.weights[name] - first[name], weight - first[name]), name)
        for step, expected in zip(steps, reference_weights(config, first, steps), strict=True)
        for name, weight in expected.items()
    )


_on_one_rank = {}


def assert_agree(name, ep=1, parallel=None, batch_values=2**20, memory=None, optimizers=OPTIMIZERS, **sections):
    optimizers = list(optimizers.values())
    if (key := repr([optimizers, sections])) not in _on_one_rank:
        _on_one_rank[key] = run_each("", optimizers, **sections)
    found = run_each(name, optimizers, ep, parallel, batch_values, memory=memory or {}, **sections)
    for (config, first, steps), (_, _, alone) in zip(found, _on_one_rank[key], strict=True):
        update = worst_update(config, first, steps)
        weight = max((relative_error(steps[-1].weights[name], x), name) for name, x in alone[-1].weights.items())
        print(f"{config.optimizer.name}: update against the reference {update}, weight against one rank {weight}")
        assert update[0] <= GRADIENT_TOLERANCE and weight[0] <= GRADIENT_TOLERANCE


@pytest.mark.parametrize("name", ["tp2 dp2", "tp3", "sp2 ring2", "pp2 replicas2", "replicas3 dp2"])
def test_a_dense_model(name):
    assert_agree(name)


def test_in_many_rounds_with_the_state_offloaded():
    assert_agree("replicas2 tp2", batch_values=1, memory={"offload_optimizer": True})


@pytest.mark.parametrize(("name", "ep"), [("dp2", 2), ("tp2 dp2", 2), ("replicas2 dp3", 3)])
def test_whole_experts(name, ep):
    assert_agree(name, ep, batch_values=2000, model=QWEN)


def test_experts_that_are_cut_over_ranks():
    assert_agree("tp2 dp3", model=MIXTRAL | {"num_local_experts": 2})


# The gradient jumps at gpt-oss's clamp. At the published limit no value is near enough for rounding to decide.
@pytest.mark.parametrize(
    "model", [DEEPSEEK, GPT_OSS | {"swiglu_limit": 7}, QWEN_MOE], ids=lambda model: model["model_type"]
)
def test_the_other_kinds_of_layer(model):
    assert_agree("tp2 dp2", 2, model=model, optimizers={"muon": OPTIMIZERS["muon"]})


def test_adapters_and_muons_other_keys():
    muon = {"name": "muon", "lr": 0.01, "momentum": 0.8, "nesterov": False, "ns_steps": 3}
    assert_agree("tp2 dp2", 2, model=QWEN, lora={"rank": 4, "alpha": 2}, optimizers={"muon": muon})


def test_groups_under_adamw():
    assert_agree("tp2 pp2", optimizers={"adamw": {"lr": 0.01, "groups": GROUPS}})


def test_in_bf16_muon_is_torchs_own_to_within_its_rounding():
    [(config, first, steps)] = run_each("dp2", [OPTIMIZERS["muon"]], train={"dtype": "bf16"})
    in_fp32 = config.model_copy(update={"train": config.train.model_copy(update={"dtype": "fp32"})})
    exact, rounded = ([*reference_weights(each, first, steps)][-1] for each in (in_fp32, config))
    for name in (name for name in first if "proj" in name):
        ours, theirs = (
            relative_error(x[name] - first[name], exact[name] - first[name]) for x in (steps[-1].weights, rounded)
        )
        assert theirs / 4 < ours < 2 * theirs, name


def test_galore_gives_idle_experts_one_basis_on_every_layout():
    """With 8 tokens a step, every gradient has fewer directions than the basis, and some experts have none."""
    few = {"data": {"seq_len": 4}, "train": {"global_batch": 2, "micro_batch": 1}}
    galore = {"name": "galore", "lr": 0.01, "eps": 1e-5, "rank": 6, "update_proj_gap": 2}
    [(_, _, alone)], [(_, _, steps)] = (
        run_each(*each, model=QWEN, **few) for each in [("", [galore]), ("tp2 dp2", [galore], 2)]
    )
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.linalg.matrix_rank(alone[0].grads[name]).min() < 2
    for name, weight in alone[-1].weights.items():
        assert relative_error(steps[-1].weights[name], weight) <= GRADIENT_TOLERANCE, name
    assert all(math.isfinite(step.loss) for step in steps)
