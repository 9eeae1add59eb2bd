"""On every layout, linear attention, latent attention and sinks give Transformers' loss and gradients."""

import numpy as np
import pytest

from tests.oracle import make_sample

from .reference import DEEPSEEK, GPT_OSS, NEXT, QWEN, QWEN_MOE, assert_matches

SMALLEST = {"memory": {"mode": "smallest", "tile_tokens": 12, "loss_tile_tokens": 12}}
LEAN, IN_ORDER = {"memory": {"mode": "lean"}}, {"parallel": {"by_document": False}}
GATHERED = {"parallel": {"ring_mode": "all_gather"}}
# Its queries have no latent, its values are wider than its keys, and its rotation is Llama's.
OTHER_DEEPSEEK = DEEPSEEK | {"q_lora_rank": None, "v_head_dim": 12, "rope_interleave": False, "attention_bias": True}


def names(value):
    return value.get("model_type", " ".join(value)) if isinstance(value, dict) else value


@pytest.mark.parametrize(
    ("name", "model", "sections"),
    [
        ("dp1", QWEN, {}),
        ("sp2 ring2", QWEN, {"parallel": {"sp_overlap": 2}}),
        ("tp2 ring2", QWEN, SMALLEST | IN_ORDER),
        ("tp3", QWEN, LEAN),
        ("sp5", QWEN, SMALLEST),
        ("replicas2 pp2", QWEN, {"memory": {"keep_inputs_every": 2}, "parallel": {"pp_layers": [2, 1]}}),
        ("dp2 ring2 ep2", QWEN_MOE, LEAN),
        ("tp2 sp2 ep4", NEXT, {}),
        ("ring2 ep2", NEXT, SMALLEST),
        ("tp2 sp2 ep2", DEEPSEEK, {"parallel": {"sp_overlap": 2}}),
        ("sp2 ring2 ep4", DEEPSEEK, SMALLEST),
        ("dp2 pp2", DEEPSEEK, LEAN),
        ("ring3", OTHER_DEEPSEEK, GATHERED),
        ("tp3", OTHER_DEEPSEEK, SMALLEST),
        ("tp2 sp2 ep4", GPT_OSS, {}),
        ("sp2 ring2 ep2", GPT_OSS, SMALLEST),
        ("dp2 pp2", GPT_OSS, LEAN | {"kernels": {"attention": "matmuls"}}),
    ],
    ids=names,
)
def test_every_family_on_every_axis(name, model, sections):
    assert_matches(name, model, **sections)


@pytest.mark.parametrize("name", ["dp1", "ring2", "ring4"])
def test_a_sink_counts_once_whatever_the_ring(name):
    assert_matches(name, GPT_OSS, **IN_ORDER)


def documents_at_the_edges(config):
    """A rank's chunks are 8 tokens at ring2. Documents end on an edge, a token to either side, and nowhere."""
    rng = np.random.default_rng(0)
    return [make_sample(config, rng, starts) for starts in ([8, 24], [7, 17, 23], [9, 15, 25, 26], [])]


@pytest.mark.parametrize("name", ["ring2", "sp2 ring2"])
def test_no_state_leaks_into_the_next_document(name):
    assert_matches(name, QWEN, documents_at_the_edges, train={"micro_batch": 1, "steps": 1}, **IN_ORDER)


def test_a_convolution_that_is_wider_than_a_ring_chunk():
    model = QWEN | {"linear_conv_kernel_dim": 7, "full_attention_layers": []}
    del model["full_attention_interval"]
    assert_matches("ring4", model, documents_at_the_edges, train={"micro_batch": 1, "steps": 1}, **IN_ORDER)


def test_documents_of_many_chunks():
    assert_matches("ring2", QWEN, data={"seq_len": 1200}, train={"global_batch": 2, "steps": 1}, **LEAN)


WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
WIDE_LINEAR = WIDE | {"linear_value_head_dim": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
WIDE_LATENT = WIDE | {"kv_lora_rank": 64, "q_lora_rank": 64, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("name", "model", "sections"),
    [
        ("tp2 ring2", QWEN, SMALLEST),
        ("tp2 sp2 ep2", NEXT | WIDE_LINEAR, {"lora": {"rank": 4, "quantize": "nf4"}}),
        ("tp2 ring2", DEEPSEEK, {}),
        ("tp2 sp2", DEEPSEEK | WIDE_LATENT, SMALLEST | {"lora": {"rank": 4, "alpha": 2, "quantize": "nf4"}}),
        ("sp2 ep2", GPT_OSS, LEAN),
    ],
    ids=names,
)
def test_adapters(name, model, sections):
    assert_matches(name, model, **{"lora": {"rank": 4}} | sections)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("tp2 ring2", NEXT), ("tp2", DEEPSEEK), ("sp2 ep2", GPT_OSS)], ids=names)
def test_compiled(name, model):
    assert_matches(name, model, train={"compile": True}, memory={"recompute_layers": 1, "head_groups": 2})
