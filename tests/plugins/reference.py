"""The plugins' model, losses and optimizer in plain PyTorch, a document at a time. Attention is Transformers'."""

import torch
import torch.nn.functional as F

from tests.oracle import Step, documents, make_config, transformers_model

TAPS, PENALTY = 3, 0.01


def losses(weights, inputs, targets, llama):
    """The sums for one document. Layer 0 is a convolution with the usual MLP, and 1 attention with the sparse one."""

    def linear(x, name):
        y = F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
        adapted = f"{name}.lora_A.weight" in weights
        return y + 4 * x @ weights[f"{name}.lora_A.weight"].T @ weights[f"{name}.lora_B.weight"].T if adapted else y

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    x, positions, first, second = weights["model.embed_tokens.weight"][inputs], torch.arange(len(inputs)), *LAYERS
    normed, taps = norm(x, f"{first}.input_layernorm"), weights[f"{first}.conv.taps"]
    values = F.pad(linear(normed, f"{first}.conv.value_proj").T, (TAPS - 1, 0))
    convolved = F.conv1d(values, taps.flip(1)[:, None], groups=len(taps)).T
    x = x + linear(linear(normed, f"{first}.conv.gate_proj") * convolved, f"{first}.conv.out_proj")
    normed = norm(x, f"{first}.post_attention_layernorm")
    gated = F.silu(linear(normed, f"{first}.mlp.gate_proj")) * linear(normed, f"{first}.mlp.up_proj")
    x = x + linear(gated, f"{first}.mlp.down_proj")

    attention, mask = llama.model.layers[1].self_attn, torch.full([len(x)] * 2, -torch.inf).triu(1)
    own = {name: weights[f"{second}.self_attn.{name}"] for name, _ in attention.named_parameters()}
    arguments = norm(x, f"{second}.input_layernorm")[None], llama.model.rotary_emb(x, positions[None]), mask[None, None]
    x = x + torch.func.functional_call(attention, own, arguments)[0][0]
    active = linear(norm(x, f"{second}.post_attention_layernorm"), f"{second}.mlp.fc1").relu() ** 2
    y = linear(active, f"{second}.mlp.fc2")

    hidden = norm(x + y, "model.norm")
    logits = linear(hidden, "lm_head")
    entropy, hit = F.cross_entropy(logits, targets, reduction="none"), logits.softmax(1)[positions, targets]
    return {
        "loss": entropy.double().sum(),
        "loss/focal": (0.5 * (1 - hit) ** 2 * entropy).sum(),
        "loss/drift": (0.01 * hidden[:, 0] ** 2 * (positions + targets % 3)).sum(),
        "loss/activity": PENALTY * (active.sum(1) + 1).sqrt().sum(),
        "loss/size": PENALTY * (y**2).mean(1).sum(),
    }


LAYERS = "model.layers.0", "model.layers.1"


def reference_steps(config, weights, samples):
    """The steps, and each one's mean losses."""
    llama, settings = transformers_model(make_config(model={"model_type": "llama"}).model), config.optimizer
    weights = {name: x.clone().requires_grad_(name in config.trained_shapes()) for name, x in weights.items()}
    trained = {name: x for name, x in weights.items() if x.requires_grad}
    momenta, sizes, steps, means = dict.fromkeys(trained, 0), {name: [] for name in trained}, [], []
    for first in range(0, len(samples), config.train.global_batch):
        batch = [pair for s in samples[first : first + config.train.global_batch] for pair in documents(config, s)]
        sums, count = [losses(weights, *pair, llama) for pair in batch], sum(len(targets) for _, targets in batch)
        mean = {name: sum(each[name] for each in sums) / count for name in sums[0]}
        grads = dict(zip(trained, torch.autograd.grad(sum(mean.values()), list(trained.values())), strict=True))
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm().item()
        for name, weight in trained.items():
            momenta[name] = m = (momenta[name] + grads[name] / max(1, norm)) / 2
            sizes[name].append(m.norm())
            size, decays = torch.stack(sizes[name]).mean(), m.dim() == 2 and not name.endswith("taps")
            weight.data *= 1 - settings.lr * settings.weight_decay * decays
            weight.data -= settings.lr * (m @ m.T @ m / size**2 + m if m.dim() == 2 else m) / size
        steps.append(Step(mean.pop("loss").item(), norm, grads, {n: x.detach().clone() for n, x in trained.items()}))
        means.append({name: value.item() for name, value in mean.items()})
    return steps, means
