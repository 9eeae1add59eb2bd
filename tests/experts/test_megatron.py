"""Models with experts go to megatron-core and come from it, computing the same."""

import argparse
import json

import pytest
import torch
import torch.nn.functional as F

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.config.model import ModelConfig
from ithaca.engine.export.export import export
from ithaca.engine.weights.base import Base
from ithaca.engine.weights.inheritance import inherit
from ithaca.engine.weights.megatron_architecture import stored_architecture
from ithaca.parallel_state.errors import Refusal
from tests.engine.checkpoint.conftest import one_rank  # noqa: F401
from tests.engine.checkpoint.oracles import SIZES, megatron_logits, random_weights, reference_logits, save_run
from tests.engine.checkpoint.test_export import assert_same_logits, megatron, small_parts  # noqa: F401

from .reference import GLM, MIXTRAL, QWEN
from .test_formats import read_in_shards

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("megatron", "small_parts"),
]
MODELS = {
    "qwen3_moe": SIZES | QWEN | {"norm_topk_prob": True},
    "dense-layers": SIZES | QWEN | {"norm_topk_prob": False, "decoder_sparse_step": 2, "num_hidden_layers": 3},
    "mixtral": SIZES | MIXTRAL,
}
# These are Megatron-LM's arguments, written out so that they share no code with Ithaca.
CORE = {"num_layers": 2, "hidden_size": 24, "ffn_hidden_size": 20, "num_attention_heads": 6, "num_query_groups": 2}
CORE |= {"kv_channels": 8, "normalization": "RMSNorm", "qk_layernorm": True, "add_bias_linear": False}
CORE |= {"moe_ffn_hidden_size": 12, "moe_router_topk": 3, "hidden_dropout": 0.0, "attention_dropout": 0.0}
TRAINING = {"num_experts": 8, "norm_epsilon": 0.01, "swiglu": True, "rotary_base": 500}


@pytest.fixture(autouse=True)
def without_transformer_engine(monkeypatch):
    """megatron-core 0.16's router reads this name, which only Transformer Engine's presence defines."""
    monkeypatch.setattr("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, raising=False)


def gpt_model(core, gpt, engine_names=False):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(**core, activation_func=F.silu, use_cpu_initialization=True)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    for layer in spec.layer_specs:
        if engine_names and layer.submodules.mlp.module.__name__ == "MoELayer":  # Transformer Engine's keeps this name.
            layer.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return GPTModel(config, spec, **gpt, parallel_output=False).eval()


@pytest.mark.parametrize("name", MODELS)
def test_an_export_gives_the_same_logits(name, tmp_path):
    from megatron.core import dist_checkpointing

    save_run(tmp_path / "run", MODELS[name])
    export(tmp_path / "run", folder := tmp_path / "out", "megatron", None, print)
    arguments, weights = json.loads((folder / "gpt_model.json").read_text()), random_weights(MODELS[name])
    for engine_names in False, True:
        gpt = gpt_model(arguments["TransformerConfig"], arguments["GPTModel"], engine_names)
        state, unused, lacking = dist_checkpointing.load(gpt.sharded_state_dict(), str(folder), strict="return_all")
        assert not lacking and all("norm" in key for key in unused)
        gpt.load_state_dict(state)
        assert_same_logits(megatron_logits(gpt), reference_logits(MODELS[name], weights))
    assert "--num-experts=" in (folder / "megatron_lm_flags.txt").read_text()
    model = inherit(config_from_dict({"model": MODELS[name] | {"init": str(folder)}})).config.model
    assert model.spec == ModelConfig(**MODELS[name]).spec
    torch.testing.assert_close(read_in_shards(Base(model, 0)), weights, rtol=0, atol=0)


def save_from_megatron(folder, changes, engine_names=False, stores_arguments=True):
    from megatron.core import dist_checkpointing

    core = CORE | changes | {"num_moe_experts": 8, "layernorm_epsilon": 0.01, "gated_linear_unit": True}
    outer = {"vocab_size": 384, "max_sequence_length": 64, "position_embedding_type": "rope", "rotary_base": 500}
    gpt, generator = gpt_model(core, outer, engine_names), torch.Generator().manual_seed(2)
    for name, parameter in gpt.named_parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator) + ("norm" in name)
    arguments = {"args": argparse.Namespace(**CORE | TRAINING | changes)} if stores_arguments else {}
    dist_checkpointing.save({"model": gpt.sharded_state_dict()} | arguments, str(folder))
    return megatron_logits(gpt)[..., : SIZES["vocab_size"]]


@pytest.mark.parametrize(
    ("changes", "dense", "engine_names"),
    [({}, [], True), ({"moe_layer_freq": 2, "moe_router_pre_softmax": True}, [1], False)],
)
def test_what_megatron_saved_gives_its_logits(tmp_path, changes, dense, engine_names):
    expected = save_from_megatron(tmp_path, changes, engine_names)
    given = SIZES | QWEN | {"mlp_only_layers": dense, "num_experts_per_tok": 1}
    model = inherit(config_from_dict({"model": given | {"init": str(tmp_path)}})).config.model
    routing = {"num_experts_per_tok": model.num_experts_per_tok, "norm_topk_prob": model.norm_topk_prob}
    assert_same_logits(reference_logits(given | routing, read_in_shards(Base(model, 0))), expected)
    with pytest.raises(Refusal, match=r"model\.num_experts is 4, but .* was trained with 8"):
        inherit(config_from_dict({"model": given | {"init": str(tmp_path), "num_experts": 4}}))
    with pytest.raises(Refusal, match=r"model\.model_type is llama, but .* holds a qwen3_moe"):
        inherit(config_from_dict({"model": SIZES | {"init": str(tmp_path), "mlp_bias": True}}))


def test_routing_that_is_unknown_or_another_is_refused_by_name(tmp_path):
    save_from_megatron(tmp_path, {}, stores_arguments=False)
    with pytest.raises(Refusal, match=r"stores no arguments\. Set model\.norm_topk_prob to"):
        inherit(config_from_dict({"model": SIZES | QWEN | {"init": str(tmp_path)}}))
    for key, value in {
        "moe_router_score_function": "sigmoid",
        "moe_router_load_balancing_type": "sinkhorn",
        "moe_router_topk_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 8,
        "moe_expert_capacity_factor": 1.0,
    }.items():
        torch.save({"args": argparse.Namespace(**CORE | TRAINING | {key: value})}, tmp_path / "common.pt")
        with pytest.raises(Refusal, match=f"trained with {key}="):
            stored_architecture(tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [(GLM, "this glm4_moe computes something else"), (QWEN | {"num_experts_per_tok": 1}, "num_experts_per_tok=1")],
)
def test_what_megatron_lacks_is_not_exported(tmp_path, model, message):
    save_run(tmp_path / "run", SIZES | model)
    with pytest.raises(Refusal, match=message):
        export(tmp_path / "run", tmp_path / "out", "megatron", None, print)
