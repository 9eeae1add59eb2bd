"""What all contenders share, so that their losses can be compared."""

from argparse import Namespace
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

# [sequences, seq_len + 1] tokens -> a loss whose mean over the ranks is the step's, and the gradient norm
Step = Callable[[Tensor], tuple[float, float]]

LR, BETAS, DECAY, CLIP = 3e-4, (0.9, 0.95), 0.1, 1.0


def adamw(parameters: Iterable[Tensor]) -> torch.optim.AdamW:
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LR, betas=BETAS, eps=1e-8, fused=True)


def across_ranks(value: float | list[float], op: dist.ReduceOp.RedOpType) -> list[float]:
    tensor = torch.tensor(value, dtype=torch.float64).view(-1)
    dist.all_reduce(tensor, op=op)
    return tensor.tolist()


def split(rows: Tensor, micro_batch: int) -> tuple[Tensor, ...]:
    if len(rows) % micro_batch:
        raise SystemExit(f"{len(rows)} sequences a replica is not a multiple of --micro-batch {micro_batch}")
    return rows.split(micro_batch)


def own_rows(tokens: Tensor) -> Tensor:
    world = dist.get_world_size()
    if len(tokens) % world:
        raise SystemExit(f"data parallelism needs --global-batch to be a multiple of {world}")
    return tokens.chunk(world)[dist.get_rank()]


def build_hf_model(args: Namespace, config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    with args.device:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    model.train()
    if args.checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": args.tiled_mlp})
    return model


def compile_blocks_and_loss(model: transformers.PreTrainedModel) -> None:
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
