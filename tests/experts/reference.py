"""Transformers' models with experts on one process, each document by itself, and the balance terms written plainly."""

from itertools import pairwise

import pytest
import torch

from tests.engine.test_parity import layout
from tests.oracle import (
    GRADIENT_TOLERANCE,
    Step,
    assert_same,
    loud_weights,
    make_config,
    run_ithaca,
    transformers_model,
    uneven_samples,
)

QWEN = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 24, "sliding_window": 9}
GLM = {"model_type": "glm4_moe", "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
GLM |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2, "num_hidden_layers": 3}
GLM |= {"attention_bias": True, "use_qk_norm": True}
MODELS = {model["model_type"]: model for model in (QWEN, MIXTRAL, GLM)}
LOUD = {"aux_loss": 0.3, "z_loss": 0.02}  # So they make up much of a router's gradient.
BIAS = "e_score_correction_bias"


def hf_model(config, weights):
    model = transformers_model(config.model)
    model.set_experts_implementation("eager")
    model.load_state_dict(
        {name: x for name, x in weights.items() if "lora_" not in name}, strict=not model.config.tie_word_embeddings
    )
    return model


def with_adapters(config, weights):
    """The model's weights, as functions of those that learn."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    merged, lora = {}, config.lora
    for name in config.model.parameter_shapes():
        weight, linear = weights[name], name.removesuffix(".weight")
        if lora.quantize == "nf4" and name in config.model.spec.linears:
            weight = dequantize_4bit(*quantize_4bit(weight.float().contiguous(), quant_type="nf4")).to(weight.dtype)
        if (a := weights.get(f"{linear}.lora_A.weight")) is not None:
            weight = weight + lora.alpha / lora.rank * weights[f"{linear}.lora_B.weight"] @ a
        merged[name] = weight
    return merged


def run_sample(config, model, weights, sample):
    """The sum of its cross-entropies, their number, and each router's logits and picks for its tokens."""
    length, tokens = config.data.seq_len, torch.from_numpy(sample.tokens)
    learned = torch.ones(length + 1, dtype=torch.bool) if sample.learned is None else torch.from_numpy(sample.learned)
    end = int(learned.nonzero().max())  # What follows the last target is padding.
    starts = [start for start in sample.document_starts.tolist() if config.data.document_mask and start <= end]
    seen, entropies = {}, []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda _, __, out, index=index: seen.setdefault(index, []).append(out))
        for index, layer in enumerate(model.model.layers)
        if hasattr(layer.mlp, "gate")
    ]
    for first, stop in pairwise([0, *starts, end + 1]):
        if first < end:
            inputs = tokens[None, first : min(stop, end)]
            logits = torch.func.functional_call(model, weights, inputs, {"use_cache": False}).logits[0]
            losses = torch.nn.functional.cross_entropy(
                logits[: stop - first - 1], tokens[first + 1 : stop], reduction="none"
            )
            entropies.append(losses[learned[first + 1 : stop]].double())
    for hook in hooks:
        hook.remove()
    routers = {index: [torch.cat([out[part] for out in outs]) for part in (0, 2)] for index, outs in seen.items()}
    return torch.cat(entropies), routers


def reference(config, weights, samples):
    model, settings, balance, steps = hf_model(config, weights), config.optimizer, config.balance, []
    weights = {name: x.clone() for name, x in weights.items()}
    learning = {name: weights[name].requires_grad_() for name in config.trained_shapes() if BIAS not in name}
    decays = [{"params": [x], "weight_decay": settings.weight_decay * (x.dim() > 1)} for x in learning.values()]
    optimizer, last_loads = torch.optim.AdamW(decays, settings.lr, settings.betas, settings.eps), {}
    for first in range(0, len(samples), config.train.global_batch):
        used = with_adapters(config, weights) if config.lora.rank else weights
        results = [run_sample(config, model, used, s) for s in samples[first : first + config.train.global_batch]]
        entropies, loads, terms = torch.cat([each for each, _ in results]), {}, dict.fromkeys(balance.losses, 0)
        tokens = sum(len(next(iter(routers.values()))[0]) for _, routers in results)
        for index, (logits, picks) in (pair for _, routers in results for pair in routers.items()):
            experts = logits.shape[1]
            own = picks.flatten().bincount(minlength=experts)
            loads[index] = loads.get(index, 0) + own
            counts = own if balance.aux_scope == "sequence" else last_loads.get(index, torch.ones(experts))
            scores = logits.sigmoid() if config.model.model_type == "glm4_moe" else logits.exp()
            mean_probability = (scores / scores.sum(1, keepdim=True)).mean(0)
            if balance.aux_loss:
                imbalance = experts * (counts / counts.sum() * mean_probability).sum()
                terms["loss/balance"] += balance.aux_loss * imbalance * len(logits) / tokens
            if balance.z_loss:
                terms["loss/router_z"] += balance.z_loss * logits.logsumexp(1).square().sum() / tokens
        loss = entropies.sum() / max(1, len(entropies))
        for x in learning.values():
            x.grad = torch.zeros_like(x)
        (loss + sum(terms.values())).backward()
        grads = {name: x.grad.clone() for name, x in learning.items()}
        norm = torch.nn.utils.clip_grad_norm_(learning.values(), settings.clip_grad or torch.inf).item()
        optimizer.step()
        for index, load in loads.items() if balance.bias_rate else ():
            weights[f"model.layers.{index}.mlp.gate.{BIAS}"] += balance.bias_rate * (load.double().mean() - load).sign()
        last_loads, figures = loads, {name: term.item() for name, term in terms.items()}
        figures |= {
            f"experts/load/{index}": (load.max() / load.double().mean()).item() for index, load in loads.items()
        }
        figures["experts/dead"] = sum(int((load == 0).sum()) for load in loads.values())
        after = {name: weights[name].detach().clone() for name in config.trained_shapes()}
        steps.append(Step(loss.item(), norm, grads, after, figures))
    return steps


def assert_same_routing(steps, expected):
    assert_same(steps, expected)
    for step, wanted in zip(steps, expected, strict=True):
        assert {name: step.figures[name] for name in wanted.figures} == pytest.approx(wanted.figures, rel=2e-6)
        for name in (name for name in wanted.weights if BIAS in name):
            torch.testing.assert_close(step.weights[name], wanted.weights[name], atol=GRADIENT_TOLERANCE / 100, rtol=0)


_references = {}  # Many layouts share one.


def experts_config(name, model=QWEN, **sections):
    """`dp2 tp2 ep4` gives 4 ranks and their config."""
    ranks, sizes = layout(name)
    sections["parallel"] = sizes | sections.get("parallel", {})
    sections["train"] = {"global_batch": 4} | sections.get("train", {})
    return ranks // sizes.get("ep", 1), make_config(model=model, **{"moe": LOUD} | sections)


def assert_experts_match(name, model=QWEN, samples=uneven_samples, weights=loud_weights, **sections):
    ranks, config = experts_config(name, model, **sections)
    key = repr([config.model, config.data, config.optimizer, config.moe, config.lora, weights, samples(config)])
    steps = run_ithaca(ranks, config, weights(config), samples(config))
    if key not in _references:
        _references[key] = reference(config, weights(config), samples(config))
    assert_same_routing(steps, _references[key])
    return steps
