import torch
from torch.distributed.tensor import DTensor

from tests.oracle import GRADIENT_TOLERANCE, LOSS_TOLERANCE, MODEL, relative_error


def loud_model(model_type="qwen3", **fields):
    """Large matrices, norms away from 1 and biases away from 0, so that faults show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = MODEL | {"model_type": model_type, "eos_token_id": 1, "bos_token_id": 1, "pad_token_id": 0} | fields
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator) + ("norm" in name)
    return model.train()


def gradients(parameters):
    grads = [p.grad for p in parameters if p.requires_grad]
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad.clone() for grad in grads]


def stock_step(model, batches):
    """The mean loss over the batches' targets, and its gradients."""
    targets = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    model.zero_grad()
    loss = sum(model(**batch, use_cache=False, num_items_in_batch=max(1, targets)).loss for batch in batches)
    loss.backward()
    return loss.item(), gradients(model.parameters())


def assert_same_steps(steps, expected):
    """Each step is a loss and a list of gradients."""
    pairs = list(zip(steps, expected, strict=True))
    loss = max(abs(got[0] - wanted[0]) for got, wanted in pairs)
    errors = [relative_error(*pair) for got, wanted in pairs for pair in zip(got[1], wanted[1], strict=True)]
    print(f"errors in {len(pairs)} steps: loss {loss:.1e}, gradient {max(errors):.1e}")
    assert all(abs(got[0] - wanted[0]) <= LOSS_TOLERANCE for got, wanted in pairs), loss
    assert all(error <= GRADIENT_TOLERANCE for error in errors), max(errors)
