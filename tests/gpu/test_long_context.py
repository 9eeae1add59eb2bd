"""Linear attention, latent attention and sinks on CUDA."""

import pytest
import torch

from ithaca.models.attention.kernels import Needs, choose_kernel
from ithaca.models.delta.kernels import DeltaNeeds, delta_candidates
from ithaca.models.delta.self_test import self_test_linear_attention
from ithaca.models.self_test import self_test_attention
from tests.engine.runs import write_corpus
from tests.gpu.jobs import MODEL, TUNED, verified
from tests.gpu.test_kernels import GPU, KEYS, chosen
from tests.long_context.reference import DEEPSEEK, GPT_OSS, QWEN, assert_matches

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]
SMALL = {"linear attention": QWEN, "latent attention": DEEPSEEK, "sinks": GPT_OSS}
# These have the widths of the published models' heads.
WIDE = {
    "linear attention": QWEN | MODEL | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "latent attention": MODEL
    | DEEPSEEK
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 64},
    "sinks": GPT_OSS | MODEL | {"sliding_window": 128, "swiglu_limit": 7.0},
}


@pytest.mark.parametrize("key", ["fla", "torch"])
def test_linear_attention_passes_its_self_test(key):
    needs = [DeltaNeeds(GPU, torch.bfloat16, 2, 2, 128, 128, in_pieces=True)]
    assert self_test_linear_attention(chosen(delta_candidates, key, needs)[0], needs) is None


@pytest.mark.parametrize("key", KEYS)
def test_attention_passes_its_self_test_at_deepseeks_widths(key):
    needs = Needs(GPU, torch.bfloat16, 192, value_size=128)
    assert self_test_attention(chosen(choose_kernel, key, needs), needs) is None


@pytest.mark.parametrize("mode", ["fastest", "smallest"])
@pytest.mark.parametrize("sublayer", SMALL)
def test_fp32_matches_transformers(sublayer, mode):
    assert_matches("dp1", SMALL[sublayer], train={"device": "cuda"}, memory={"mode": mode})


@pytest.mark.parametrize(("axes", "mode"), [("", "fastest"), ("tp", "smallest"), ("sp ring", "lean")])
@pytest.mark.parametrize("sublayer", WIDE)
def test_the_tuned_path_verifies(tmp_path, sublayer, axes, mode):
    data = {"train": write_corpus(tmp_path / "long", documents=4000), "seq_len": 2048}
    sections = {"model": WIDE[sublayer], "data": data, "memory": {"mode": mode}}
    parallel = dict.fromkeys(axes.split(), 2)
    assert "OK" in verified(tmp_path, 2 ** len(parallel), train=TUNED, parallel=parallel, **sections)
