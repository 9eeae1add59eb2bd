"""Greedy tokens, and the logits behind them, against Transformers' `generate` on one process."""

import pytest
import torch

from ithaca.models.architecture import FAMILIES
from tests.engine.test_parity import layout
from tests.generation.reference import MODELS, assert_as_transformers, make_case, rank_generate
from tests.long_context.reference import DEEPSEEK, GPT_OSS, NEXT, QWEN
from tests.models.families import GEMMA, OLMO2, SHARED_KV
from tests.oracle import relative_error
from tests.ranks import run_ranks

SMALLEST = {"memory": {"mode": "smallest", "tile_tokens": 12}}
UNEVEN = {"lengths": (41, 1, 2, 5, 18), "max_tokens": 8}  # Some are shorter than a window, a convolution or the ranks.


def assert_layout_matches(text, models, parallel=None, **settings):
    ranks, sizes = layout(text)
    cases = [make_case(model, parallel=sizes | (parallel or {}), **settings) for model in models]
    by_rank = run_ranks(ranks, rank_generate, cases)
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        assert_as_transformers(case, results)


def test_every_family_at_tp2_and_sp2():
    assert MODELS.keys() == {name for name, kind in FAMILIES.all().items() if kind.__module__.startswith("ithaca.")}
    assert_layout_matches("tp2 sp2", MODELS.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "models", "settings"),
    [
        ("dp1", [GEMMA, QWEN, DEEPSEEK], {}),
        ("ring2 sp2", [GEMMA, QWEN, DEEPSEEK, GPT_OSS], SMALLEST),
        ("ring3", [GPT_OSS, NEXT], {"parallel": {"ring_mode": "all_gather"}}),
        ("sp5", [OLMO2 | SHARED_KV, QWEN], {"parallel": {"sp_overlap": 2}}),
        ("tp2 dp2", [OLMO2 | SHARED_KV, GEMMA], SMALLEST),
        ("dp2 sp2", [NEXT, GPT_OSS], {"parallel": {"ep": 4}}),
        ("pp2 replicas2", [MODELS["olmo3"], MODELS["smollm3"]], {"parallel": {"pp_interleave": 2}}),
        ("pp2 tp2", [QWEN, GEMMA], {"train": {"compile": True}}),
        ("tp2 sp2", [GEMMA, QWEN, DEEPSEEK], {"lora": {"rank": 4}}),
        (
            "tp2",
            [MODELS["qwen3"] | {"hidden_size": 64, "intermediate_size": 64}],
            {"lora": {"rank": 4, "quantize": "nf4"}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_several_prompts_on_every_axis(text, models, settings):
    assert_layout_matches(text, models, **UNEVEN | settings)


@pytest.mark.slow
def test_an_answer_outgrows_the_room_that_its_cache_began_with():
    assert_layout_matches("dp1", [GEMMA], lengths=(9,), max_tokens=300)


@pytest.mark.slow
def test_in_bf16_the_first_tokens_logits_stay_near_those_in_fp32():
    """Later tokens may differ, once a near tie has gone the other way."""
    models = GEMMA, QWEN, DEEPSEEK | {"first_k_dense_replace": 2}
    cases = [make_case(model, max_tokens=2, train={"dtype": dtype}) for model in models for dtype in ("fp32", "bf16")]
    [results] = run_ranks(1, rank_generate, cases)
    first = [torch.from_numpy(logits[0, 36]) for _, logits in results]
    assert all(0 < relative_error(narrow, wide) < 0.05 for wide, narrow in zip(first[::2], first[1::2], strict=True))
