"""Transformers' and megatron-core's own models, for exports to be held against."""

import contextlib
import functools
import json

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ithaca.engine.config.model import ModelConfig

from .helpers import cut, store_for

SIZES = {
    "vocab_size": 263,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 0.01,
    "rope_theta": 500.0,
}
TOKENS = torch.randint(263, (2, 24), generator=torch.Generator().manual_seed(0))


def random_weights(model):
    generator, shapes = torch.Generator().manual_seed(1), ModelConfig(**model).parameter_shapes()
    return {name: 0.3 * torch.randn(shape, generator=generator) + ("norm" in name) for name, shape in shapes.items()}


def save_run(run, model, data=None, dtype="fp32", **layout):
    with store_for(run, model=model, data=data) as store:
        pieces = cut({f"weights/{name}": weight for name, weight in random_weights(model).items()}, **layout)
        store.save(1, pieces, {"dtype": dtype})


@torch.no_grad()
def reference_logits(model, weights):
    import transformers

    fields = {key: value for key, value in model.items() if key not in ("rope_theta", "rope_scaling")}
    fields["rope_parameters"] = model.get("rope_scaling", {"rope_type": "default"}) | {
        "rope_theta": model["rope_theta"]
    }
    if model["model_type"].startswith("qwen"):
        fields["use_sliding_window"] = "sliding_window" in model
    config = transformers.AutoConfig.for_model(**{"max_position_embeddings": 131072} | fields)
    reference = transformers.AutoModelForCausalLM.from_config(config)
    reference.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    return reference(TOKENS).logits


@contextlib.contextmanager
def megatron_on_cpu(patch):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    def without_cuda(function, *args, device=None, **kwargs):
        return function(*args, device=None if device == "cuda" else device, **kwargs)

    patch.setattr(torch.cuda, "current_device", lambda: "cpu")
    patch.setattr(torch.cuda, "synchronize", lambda: None)
    patch.setattr(torch, "ones", functools.partial(without_cuda, torch.ones))
    patch.setattr(CudaRNGStatesTracker, "fork", lambda *_, **__: contextlib.nullcontext())
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def gpt_model(arguments):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **arguments["TransformerConfig"],
        activation_func=F.silu,
        use_cpu_initialization=True,
        tensor_model_parallel_size=dist.get_world_size(),
    )
    vars(config).update(arguments["config_attributes"])
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
    return GPTModel(config, spec, **arguments["GPTModel"], parallel_output=False)


@torch.no_grad()
def megatron_logits(gpt):
    return gpt(TOKENS, torch.arange(TOKENS.shape[1]).expand_as(TOKENS), None)


def load_in_megatron(folder):
    from megatron.core import dist_checkpointing

    gpt = gpt_model(json.loads((folder / "gpt_model.json").read_text()))
    state, unused, lacking = dist_checkpointing.load(gpt.sharded_state_dict(), str(folder), strict="return_all")
    assert not lacking and all(key.endswith("layernorm._extra_state") for key in unused)  # Transformer Engine's
    gpt.load_state_dict(state)
    return gpt
