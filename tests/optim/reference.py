"""Muon by `torch.optim.Muon`, and GaLore as its paper has it, on one process with each matrix by itself."""

from fnmatch import fnmatch
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.long_context.reference import hf_model


def matrices_of(config, name, x):
    """Views of a weight's matrices, as Hugging Face's files have them, or none if AdamW takes it."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        apart = "gate_up" in name and config.model.model_type != "gpt_oss"
        return [matrix for expert in x for matrix in expert.chunk(2 if apart else 1)]
    if ".experts." in name and "lora_" in name:
        return list(x)
    return [x] if x.dim() == 2 and "proj" in name and not name.endswith("bias") else []


class PlainGaLore(torch.optim.Optimizer):
    def __init__(self, groups, settings):
        super().__init__(groups, {})
        self.settings, self.count = settings, 0

    def step(self):
        settings, self.count = self.settings, self.count + 1
        for group in self.param_groups:
            [weight] = group["params"]
            state, (beta1, beta2), is_tall = self.state[weight], settings.betas, len(weight) >= weight.shape[1]
            grad = weight.grad.double().T if is_tall else weight.grad.double()
            if (self.count - 1) % settings.update_proj_gap == 0:
                rank = len(grad) // 4 if settings.rank == "auto" else settings.rank
                new = torch.linalg.svd(grad).U[:, :rank]
                state["basis"] = new * (new * state.get("basis", new)).sum(0).sign()
            small = state["basis"].T @ grad
            state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * small
            state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * small**2
            mean, squares = state["m"] / (1 - beta1**self.count), state["v"] / (1 - beta2**self.count)
            update = settings.scale * state["basis"] @ (mean / (squares.sqrt() + settings.eps))
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * (update.T if is_tall else update))


def reference_weights(config, first, steps):
    """The weights after each step, from the gradients that the `steps` had."""
    settings, weights = config.optimizer, {name: first[name].clone() for name in steps[0].grads}
    whole, rest, grads = [], [], {name: torch.zeros_like(x) for name, x in weights.items()}
    for name, weight in weights.items():
        decay = settings.weight_decay * (weight.dim() > 1 and not name.endswith("bias"))
        own = {"lr": settings.lr, "weight_decay": decay}
        for group in [group for group in settings.groups if fnmatch(name, group.match)][:1]:
            own["lr"] *= group.lr_scale
            own["weight_decay"] = decay if group.weight_decay is None else group.weight_decay
        views, grad_views = (matrices_of(config, name, x) * (settings.name != "adamw") for x in (weight, grads[name]))
        for view, grad in zip(views or [weight], grad_views or [grads[name]], strict=True):
            view.grad = grad
            (whole if views else rest).append({"params": [view]} | own)
    optimizers = [torch.optim.AdamW(rest, betas=settings.betas, eps=settings.eps)] if rest else []
    if settings.name == "muon":
        keys = settings.model_dump(include={"momentum", "nesterov", "ns_steps"})
        optimizers.append(torch.optim.Muon(whole, adjust_lr_fn="match_rms_adamw", **keys))
    elif settings.name == "galore":
        optimizers.append(PlainGaLore(whole, settings))
    # Torch iterates in bf16 whatever the weights are.
    as_the_run = torch.Tensor.bfloat16 if config.train.dtype == "bf16" else torch.Tensor.clone
    for step in steps:
        for name, grad in grads.items():
            grad.copy_(step.grads[name] / max(1, (step.grad_norm + 1e-6) / settings.clip_grad))
        with mock.patch.object(torch.Tensor, "bfloat16", as_the_run):
            for optimizer in optimizers:
                optimizer.step()
        yield {name: x.clone() for name, x in weights.items()}


class AttentionLogits(TorchFunctionMode):
    """Collects what Transformers' eager attention gives to its softmax: [heads, queries, keys], layer after layer."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.softmax and args[0].dim() == 4:
            self.seen.append(args[0][0].detach())
        return function(*args, **kwargs or {})


def logits_by_document(config, weights, samples):
    model, found = hf_model(config.model), []
    model.load_state_dict(weights)
    for sample in samples:
        for inputs in attended_documents(config, sample):
            with AttentionLogits() as logits:
                model(inputs[None], use_cache=False)
            found.append(logits.seen)
    return found


def attended_documents(config, sample):
    """Each document's inputs, with its last token, which has no target."""
    starts = [start for start in sample.document_starts.tolist() if start < config.data.seq_len]
    return torch.from_numpy(sample.tokens[:-1]).tensor_split(starts)
