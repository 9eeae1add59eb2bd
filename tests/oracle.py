"""Holds Ithaca against Transformers on one plain process, which runs each document by itself, without any mask."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from tests.ranks import run_ranks

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 5e-6, 1e-4
MODEL = {
    "model_type": "qwen3",
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
}


@dataclass
class Step:
    loss: float
    grad_norm: float
    grads: dict
    weights: dict  # after the update
    figures: dict = field(default_factory=dict)  # the other losses, and the experts' loads


def make_config(**sections):
    defaults = {
        "model": MODEL,
        "data": {"seq_len": 32},
        "train": {"steps": 3, "global_batch": 8, "micro_batch": 2, "dtype": "fp32", "device": "cpu", "compile": False},
        # With eps 1e-8, AdamW makes a full-sized step of the rounding in a gradient that happens to be near zero, and
        # Transformers in fp32 can part from itself in fp64 by 1.5e-4 at the second step.
        "optimizer": {"lr": 1e-3, "eps": 1e-5, "warmup_steps": 0, "schedule": "constant"},
        "memory": {"mode": "fastest"},
    }
    if "name" in sections.get("optimizer", {}):
        del defaults["optimizer"]["eps"]  # It is AdamW's.
    return config_from_dict({name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections})


def loud_weights(config, seed=0):
    """Large matrices, norms away from 1 and biases away from 0, so that faults show."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: 0.2 * torch.randn(shape, generator=generator)
        + ("norm" in name and config.model.model_type != "gemma3_text")
        for name, shape in (config.model.parameter_shapes() | config.trained_shapes()).items()
    }


def make_sample(config, rng, starts):
    return Sample(rng.integers(config.model.vocab_size, size=config.data.seq_len + 1), np.array(starts, np.int64))


def uneven_samples(config, seed=0):
    rng, length = np.random.default_rng(seed), config.data.seq_len
    return [
        make_sample(config, rng, sorted(set(rng.integers(1, length + 1, size=rng.integers(5)))))
        for _ in range(config.train.steps * config.train.global_batch)
    ]


def transformers_model(model):
    """Built from the config's own fields, so that it shares no conversion code with Ithaca."""
    import transformers

    fields = model.model_dump(include=set(model.family_keys) - {"rope_theta", "rope_scaling", "sublayers"})
    scaling = model.rope_scaling.model_dump(exclude_none=True) if model.rope_scaling else {"rope_type": "default"}
    fields |= {"rope_parameters": scaling | {"rope_theta": model.rope_theta}, "head_dim": model.head_size}
    fields["num_key_value_heads"] = model.kv_heads
    if model.model_type.startswith("qwen") and model.sliding_window:
        fields |= {"use_sliding_window": True, "max_window_layers": 0}
    if "rope_local_base_freq" in fields:
        local = {"rope_type": "default", "rope_theta": fields.pop("rope_local_base_freq")}
        fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    if model.model_type == "gemma3_text":
        fields["hidden_activation"] = model.hidden_act
        fields["query_pre_attn_scalar"] = model.query_pre_attn_scalar or model.head_size
    if model.layer_types is None:
        del fields["layer_types"]
    if (full := fields.pop("full_attention_layers", None)) is not None:
        fields["layer_types"] = [
            f"{'full' if i in full else 'linear'}_attention" for i in range(model.num_hidden_layers)
        ]
    config = transformers.AutoConfig.for_model(**fields)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)


def documents(config, sample):
    """Each document's inputs and targets."""
    length, tokens = config.data.seq_len, torch.from_numpy(sample.tokens)
    starts = sample.document_starts.tolist() if config.data.document_mask else []
    return [(tokens[a : b - 1], tokens[a + 1 : b]) for a, b in pairwise([0, *starts, length + 1]) if b - a > 1]


def reference_model(config, weights):
    """And its trained parameters, under Ithaca's names. Adapters are PEFT's, and 4-bit weights bitsandbytes'."""
    model, lora = transformers_model(config.model), config.lora
    if lora.rank:
        import peft

        settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
        model = peft.inject_adapter_in_model(settings, model)
    parameters = {re.sub(r"\.(base_layer|default)", "", name): p for name, p in model.named_parameters()}
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])
        if lora.quantize == "nf4" and name.endswith("_proj.weight"):
            from bitsandbytes.functional import dequantize_4bit, quantize_4bit

            parameter.data.copy_(dequantize_4bit(*quantize_4bit(weights[name], quant_type="nf4")))
    return model, {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}


def reference(config, weights, samples):
    (model, parameters), settings = reference_model(config, weights), config.optimizer
    groups = [
        {"params": [p for p in parameters.values() if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer, steps = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps), []
    for first in range(0, len(samples), config.train.global_batch):
        batch = [pair for s in samples[first : first + config.train.global_batch] for pair in documents(config, s)]
        count, loss = sum(len(targets) for _, targets in batch), 0.0
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        for inputs, targets in batch:
            logits = model(inputs[None], use_cache=False).logits[0]
            entropy = torch.nn.functional.cross_entropy(logits, targets, reduction="none").double().sum()
            ((entropy + config.train.z_loss * logits.logsumexp(1).square().sum()) / count).backward()
            loss += entropy.item() / count
        grads = {name: parameter.grad.clone() for name, parameter in parameters.items()}
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), settings.clip_grad or torch.inf).item()
        optimizer.step()
        steps.append(Step(loss, norm, grads, {name: p.detach().clone() for name, p in parameters.items()}))
    return steps


def rank_job(config):
    if config.train.device != "cuda":
        return Job()
    torch.cuda.set_device(torch.distributed.get_rank())
    return Job(torch.device("cuda", torch.distributed.get_rank()))


def start_trainer(config, weights):
    def fill(pieces):
        for name, piece in pieces.items():
            piece.data.copy_(weights[name][piece.slices])

    trainer = Trainer(config, start_runtime(config, rank_job(config)))
    trainer.fill_frozen(fill)
    fill(trainer.weight_pieces())
    return trainer


def copied(pieces):
    return {name: (piece.full_shape, piece.slices, piece.data.cpu().clone()) for name, piece in pieces.items()}


def rank_steps(config, weights, samples):
    trainer, steps = start_trainer(config, weights), []
    for first in range(0, len(samples), config.train.global_batch):
        totals = trainer.compute_gradients(trainer.batcher(samples, first))
        grads = copied(trainer.gradient_pieces())
        trainer.update(config.optimizer.lr, totals.grad_norm)
        steps.append(
            Step(totals.loss, totals.grad_norm, grads, copied(trainer.weight_pieces()), totals.terms | totals.routing)
        )
    return steps


def joined(by_rank):
    """Whole tensors from every rank's `copied` pieces. Each element must be there, and its copies bit-equal."""
    wholes = {}
    for pieces in by_rank:
        for name, (shape, slices, data) in pieces.items():
            box = wholes.setdefault(name, torch.full(shape, torch.nan))[slices]
            assert torch.equal(torch.where(box.isnan(), data, box), data), f"copies of {name} differ"
            box.copy_(data)
    assert not any(whole.isnan().any() for whole in wholes.values())
    return wholes


def joined_steps(by_rank):
    steps = []
    for ranks in zip(*by_rank, strict=True):
        assert len({(step.loss, step.grad_norm, str(step.figures)) for step in ranks}) == 1, "the ranks disagree"
        grads, weights = joined(step.grads for step in ranks), joined(step.weights for step in ranks)
        steps.append(Step(ranks[0].loss, ranks[0].grad_norm, grads, weights, ranks[0].figures))
    return steps


def run_ithaca(ranks, config, weights, samples):
    backend = "nccl" if config.train.device == "cuda" else "gloo"
    return joined_steps(run_ranks(ranks, rank_steps, config, weights, samples, backend=backend))


def relative_error(value, expected):
    return ((value.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def worst_errors(steps, expected):
    """Of the loss, the gradient norm, and any parameter's gradient."""
    pairs = list(zip(steps, expected, strict=True))
    assert all(step.grads.keys() == wanted.grads.keys() for step, wanted in pairs)
    for step in (*steps, *expected):  # `max` passes over a NaN unless it comes first
        assert np.isfinite([step.loss, step.grad_norm]).all() and all(x.isfinite().all() for x in step.grads.values())
    return (
        max(abs(step.loss - wanted.loss) for step, wanted in pairs),
        max(abs(step.grad_norm - wanted.grad_norm) / (wanted.grad_norm or 1) for step, wanted in pairs),
        max((relative_error(s.grads[name], grad), name) for s, wanted in pairs for name, grad in wanted.grads.items()),
    )


def assert_same(steps, expected):
    loss, norm, (gradient, name) = worst_errors(steps, expected)
    print(f"errors: loss {loss:.1e}, norm {norm:.1e}, gradient {gradient:.1e} in {name}")
    assert loss <= LOSS_TOLERANCE
    assert norm <= GRADIENT_TOLERANCE
    assert gradient <= GRADIENT_TOLERANCE, name
    for name, weight in expected[-1].weights.items():
        assert relative_error(steps[-1].weights[name], weight) <= GRADIENT_TOLERANCE, name


_references = {}  # many layouts share one


def assert_matches(ranks, samples=None, **sections):
    config = make_config(**sections)
    weights, samples = loud_weights(config), samples(config) if samples else uneven_samples(config)
    steps = run_ithaca(ranks, config, weights, samples)
    key = repr([config.model, config.data, config.optimizer, config.train.global_batch, config.train.z_loss, samples])
    key += repr(config.lora)
    if key not in _references:
        _references[key] = reference(config, weights, samples)
    assert_same(steps, _references[key])
    return steps
