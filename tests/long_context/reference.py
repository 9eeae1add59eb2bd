"""Transformers' hybrids, DeepSeek-V3 and gpt-oss in float64 on one process, each document by itself."""

import torch
from torch.overrides import TorchFunctionMode

from tests.engine.test_parity import layout
from tests.experts.reference import BIAS, with_adapters
from tests.oracle import Step, assert_same, documents, make_config, run_ithaca, transformers_model, uneven_samples

# A linear head's output is normalised, which magnifies rounding wherever q · k nearly cancels. With keys of 8 channels
# that is common, and Transformers in fp32 is then 2.5e-4 from itself in float64. So keys have their published width.
QWEN = {"model_type": "qwen3_5_text", "full_attention_interval": 2, "num_hidden_layers": 3, "head_dim": 16}
QWEN |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 12,
}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 10,
}
QWEN_MOE = QWEN | _EXPERTS | {"model_type": "qwen3_5_moe_text"}
NEXT = QWEN | _EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [1], "attention_bias": True}
DEEPSEEK = {"model_type": "deepseek_v3", "num_key_value_heads": None, "head_dim": None, "first_k_dense_replace": 1}
DEEPSEEK |= {"kv_lora_rank": 12, "q_lora_rank": 20, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
DEEPSEEK |= {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "n_group": 4,
    "topk_group": 2,
}
DEEPSEEK |= {"rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 0.7}}
DEEPSEEK["rope_scaling"]["original_max_position_embeddings"], DEEPSEEK["max_position_embeddings"] = 16, 640
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24}
GPT_OSS |= {"sliding_window": 6, "swiglu_limit": 1.5}  # So low a limit clamps many values.
MODELS = {model["model_type"]: model for model in (QWEN, QWEN_MOE, NEXT, DEEPSEEK, GPT_OSS)}


def loud_weights(config, seed=0):
    """Large matrices, norms away from 1, and linear heads that remember for between one token and a hundred."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in (config.model.parameter_shapes() | config.trained_shapes()).items():
        noise, is_plain = torch.randn(shape, generator=generator), not config.model.norm.unit_offset
        if name.endswith(("A_log", "sinks", "conv1d.weight")):
            weights[name] = 1.5 * noise - 2 if name.endswith("A_log") else noise
        else:
            weights[name] = 0.2 * noise + ("norm" in name and (is_plain or "linear_attn" in name))
    return weights


def as_transformers_holds(model, weights):
    """Ithaca keeps a linear head's Q, K and V together, and gpt-oss's experts as [experts, outputs, inputs]."""
    theirs = dict(weights)
    for name, weight in weights.items():
        if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
            by_head, key = weight.unflatten(0, (model.linear_num_key_heads, -1)), model.linear_key_head_dim
            theirs[name] = torch.cat([part.flatten(0, 1) for part in by_head.tensor_split([key, 2 * key], dim=1)])
        elif model.model_type == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
            theirs[name] = weight.mT
    return theirs


class Float64(TorchFunctionMode):
    """Transformers casts to fp32 in its norms, routers and linear layers, whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(x):
            return torch.float64 if x is torch.float32 else x

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()})


def hf_model(model):
    built = transformers_model(model)
    built.set_experts_implementation("eager")
    return built


def reference(config, weights, samples):
    model, settings, steps = hf_model(config.model).double(), config.optimizer, []
    weights = {name: x.double() for name, x in weights.items()}
    learning = {name: weights[name].requires_grad_() for name in config.trained_shapes() if BIAS not in name}
    decays = [
        {"params": [x], "weight_decay": settings.weight_decay * (x.dim() > 1 and not name.endswith("bias"))}
        for name, x in learning.items()
    ]
    optimizer = torch.optim.AdamW(decays, settings.lr, settings.betas, settings.eps)
    for first in range(0, len(samples), config.train.global_batch):
        batch = [pair for s in samples[first : first + config.train.global_batch] for pair in documents(config, s)]
        used = as_transformers_holds(config.model, with_adapters(config, weights) if config.lora.rank else weights)
        assert used.keys() >= dict(model.named_parameters()).keys()
        with Float64():
            logits = [
                torch.func.functional_call(model, used, x[None], {"use_cache": False}).logits[0] for x, _ in batch
            ]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([targets for _, targets in batch]))
        for x in learning.values():
            x.grad = torch.zeros_like(x)
        loss.backward()
        grads = {name: x.grad.clone() for name, x in learning.items()}
        norm = torch.nn.utils.clip_grad_norm_(learning.values(), settings.clip_grad or torch.inf).item()
        optimizer.step()
        steps.append(Step(loss.item(), norm, grads, {name: x.detach().clone() for name, x in learning.items()}))
    return steps


def config_on(name, model, **sections):
    """`dp2 tp2 ep4` gives 4 ranks and their config. Balancing is off, since Transformers has another."""
    ranks, sizes = layout(name)
    sections["parallel"] = sizes | sections.get("parallel", {})
    sections["train"] = {"global_batch": 4, "steps": 2} | sections.get("train", {})
    if "num_experts_per_tok" in model:
        sections.setdefault("moe", {"aux_loss": 0} | ({"bias_rate": 0} if "n_routed_experts" in model else {}))
    return ranks // sizes.get("ep", 1), make_config(model=model, **sections)


_references = {}  # Many layouts share one.


def assert_matches(name, model, samples=uneven_samples, **sections):
    ranks, config = config_on(name, model, **sections)
    weights, samples = loud_weights(config), samples(config)
    key = repr([config.model, config.data, config.train.global_batch, config.lora, samples])
    steps = run_ithaca(ranks, config, weights, samples)
    if key not in _references:
        _references[key] = reference(config, weights, samples)
    assert_same(steps, _references[key])
    return steps
