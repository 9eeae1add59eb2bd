"""On every layout, models with experts give Transformers' loss and gradients, and the plain reference's balance."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ithaca.engine.data import Sample
from tests.engine.test_parity import rows_with
from tests.oracle import loud_weights

from .reference import BIAS, GLM, LOUD, MIXTRAL, QWEN, assert_experts_match

SMALLEST = {"mode": "smallest", "tile_tokens": 12, "loss_tile_tokens": 12}


@pytest.mark.parametrize("name", ["dp1", "dp4", "dp4 ep2", "dp4 ep4", "tp2 ep2", "tp2 dp2", "dp3 ep3"])
def test_gradients_are_not_scaled_by_a_groups_size(name):
    assert_experts_match(name)


@pytest.mark.parametrize(
    ("name", "model", "sections"),
    [
        ("tp2 sp2 ep4", QWEN, {"memory": {"mode": "lean"}}),
        ("sp2 ring2 ep2", QWEN, {"memory": SMALLEST}),
        ("replicas2 dp2 ep2", QWEN, {"memory": {"reshard": True}, "train": {"micro_batch": 1}}),
        ("ring2 ep2", QWEN | {"norm_topk_prob": False, "mlp_only_layers": [0]}, {"data": {"document_mask": False}}),
        ("dp2 ep2", QWEN, {"memory": {"keep_inputs_every": 2}}),
        ("tp2 dp2 ep4", MIXTRAL, {}),
        ("sp2 pp2 ep2", MIXTRAL | {"tie_word_embeddings": True}, {"memory": {"recompute_layers": 1}}),
        ("dp4 ep2", MIXTRAL | {"num_local_experts": 2, "num_experts_per_tok": 1}, {"train": {"steps": 1}}),
        ("tp2 sp2 ep2", GLM, {}),
        ("tp2 ring2 ep4", GLM, {"memory": SMALLEST, "parallel": {"ring_mode": "all_gather"}}),
        ("pp2 dp2 ep2", GLM | {"num_hidden_layers": 4}, {"parallel": {"pp_interleave": 2}}),
    ],
    ids=lambda value: value.get("model_type", " ".join(value)) if isinstance(value, dict) else value,
)
def test_every_family_on_every_axis(name, model, sections):
    assert_experts_match(name, model, **sections)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("tp2 ep2", GLM), ("dp2 ep2", QWEN)], ids=["glm4_moe", "qwen3_moe"])
def test_compiled(name, model):
    assert_experts_match(name, model, train={"compile": True}, memory={"recompute_layers": len(model) // 5 + 1})


@pytest.mark.parametrize(
    ("name", "lora", "memory"),
    [("tp2 dp2 ep2", {}, "fastest"), ("sp2 ep2", {"quantize": "nf4"}, "lean")],
    ids=["plain", "nf4"],
)
def test_adapters(name, lora, memory):
    wide = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    steps = assert_experts_match(name, GLM | wide, lora={"rank": 4} | lora, memory={"mode": memory}, moe={})
    assert steps[0].grads["model.layers.1.mlp.experts.down_proj.lora_A.weight"].shape == (12, 4, 64)
    assert "loss/balance" not in steps[0].figures and not any(BIAS in name for name in steps[0].weights)


def fixed_to_the_first_experts(config):
    weights = loud_weights(config)
    for name in (name for name in weights if BIAS in name):
        weights[name][: config.model.num_experts_per_tok] += 100
    return weights


@pytest.mark.parametrize(("name", "memory"), [("sp2 ep2", {}), ("sp2 dp2 ep4", {}), ("sp2 dp2 ep4", SMALLEST)])
def test_ranks_whose_experts_get_no_tokens(name, memory):
    model = GLM | {"num_experts_per_tok": 1, "norm_topk_prob": False}
    steps = assert_experts_match(name, model, weights=fixed_to_the_first_experts, train={"steps": 2}, memory=memory)
    for step in steps:
        assert (step.figures["experts/dead"], step.figures["experts/worst_rank_share"]) == (2 * 11, 1)
        grad = step.grads["model.layers.2.mlp.experts.gate_up_proj"]
        assert grad[0].any() and not grad[1:].any()


def padded_documents(config):
    """Documents of 5, 1, 14 and 9 tokens, then padding. The first four tokens are a prompt."""
    rng, learned = np.random.default_rng(0), (np.arange(33) < 29) & (np.arange(33) > 3)
    return [Sample(rng.integers(101, size=33), np.array([5, 6, 20, 29]), learned) for _ in range(6)]


@pytest.mark.parametrize("name", ["dp1", "ring2 ep2", "dp4 ep2"])
def test_padding_and_recomputation_stay_out_of_the_balance(name):
    assert_experts_match(name, GLM, padded_documents, memory=SMALLEST, train={"global_batch": 3})


@pytest.mark.parametrize("scope", ["sequence", "step"])
def test_the_balance_does_not_follow_the_micro_batch(scope):
    runs = [
        assert_experts_match(name, moe=LOUD | {"aux_scope": scope}, train={"micro_batch": micro_batch})
        for name, micro_batch in [("dp1", 1), ("dp1", 2), ("dp1", 4), ("dp2", 1), ("pp2", 2)]
    ]
    for steps in zip(*runs, strict=True):
        assert np.ptp([step.figures["loss/balance"] for step in steps]) < 1e-6
        assert len({step.figures["experts/load"] for step in steps}) == 1


def test_without_balancing_the_gradients_are_transformers_own():
    steps = assert_experts_match("dp2 ep2", GLM, moe={"aux_loss": 0, "bias_rate": 0})
    assert not [name for name in steps[0].figures if name.startswith("loss")]
    name = f"model.layers.1.mlp.gate.{BIAS}"
    assert torch.equal(steps[0].weights[name], steps[-1].weights[name])


def test_a_step_without_targets_still_balances():
    def samples(config):
        """Documents of one token would leave Q and K a gradient of exactly 0, to which no error is relative."""
        few, none, many = rows_with(range(5, 33), [9, 32], [])(config)
        return [few, replace(none, learned=np.arange(33) == 32), many]

    steps = assert_experts_match("sp2 ep2", QWEN, samples, train={"global_batch": 1})
    assert steps[1].loss == 0 < steps[1].grad_norm
