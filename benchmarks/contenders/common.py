"""What all contenders share, so that their losses can be compared."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from ..corpora import IGNORED, Rows
from .documents import attend_by_document

# It gives a loss whose mean over the ranks is the step's, and the gradient norm.
Step = Callable[[Rows], tuple[float, float]]

LR, BETAS, DECAY, CLIP = 3e-4, (0.9, 0.95), 0.1, 1.0


class Clock(Protocol):
    def start(self) -> Rows:
        """Waits for the contender's turn, and gives that step's sequences."""
        ...

    def stop(self, loss: float, grad_norm: float) -> None: ...


class OwnLoop(NamedTuple):
    """A trainer that cannot be called for one step gives this in place of a `Step`."""

    run: Callable[[Clock], None]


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


def hf_batches(rows: Rows, args: Namespace, shared: bool = False) -> list[dict[str, Tensor]]:
    """Gives this rank's micro-batches, or all if the ranks have `shared` them. The losses need no further scaling."""
    inputs = rows.for_transformers()
    targets_a_rank = (inputs["shift_labels"] != IGNORED).sum() / (1 if shared else dist.get_world_size())
    parts = (split((x if shared else own_rows(x)).to(args.device), args.micro_batch) for x in inputs.values())
    divisor = {"num_items_in_batch": targets_a_rank.to(args.device)}
    return [dict(zip(inputs, batch, strict=True)) | divisor for batch in zip(*parts, strict=True)]


def hf_loss(model: torch.nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch, labels=batch["shift_labels"], use_cache=False).loss


def build_hf_model(args: Namespace, config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    transformers.AttentionInterface.register("by_document", attend_by_document)
    torch.manual_seed(0)
    with args.device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=args.attention, dtype=torch.float32
        )
    model.train()
    if args.experts:
        model.set_experts_implementation(args.experts)
    if args.checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": args.tiled_mlp})
    return model


def compile_blocks_and_loss(model: transformers.PreTrainedModel) -> None:
    code: Any = sys.modules[type(model).__module__]
    if rule := getattr(code, "torch_chunk_gated_delta_rule", None):  # Unrolled, it was still compiling after 9 minutes.
        code.torch_chunk_gated_delta_rule = torch.compiler.disable(rule)
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
