"""Transformers' models under DDP and under FSDP2."""

import contextlib
from argparse import Namespace

import torch
import torch.distributed as dist
import transformers

from ..corpora import Rows
from .common import CLIP, Step, adamw, build_hf_model, compile_blocks_and_loss, hf_batches, hf_loss
from .tiled_loss import use_tiled_loss


def _build(args: Namespace, config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    model = build_hf_model(args, config)
    if args.compile:
        compile_blocks_and_loss(model)
    if args.tiled_loss:
        use_tiled_loss(model, args.loss_tile, args.compile, args.learned_only)
    return model


def hf_ddp(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    model = _build(args, config)
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = adamw(model.parameters())

    def step(rows: Rows) -> tuple[float, float]:
        batches, total = hf_batches(rows, args), 0.0
        for i, batch in enumerate(batches, 1):
            with contextlib.nullcontext() if i == len(batches) else ddp.no_sync():
                with torch.autocast(args.device.type, torch.bfloat16, enabled=args.dtype == "bf16"):
                    loss = hf_loss(ddp, batch)
                loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return total, float(norm)

    return step


def hf_fsdp2(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = _build(args, config)
    mesh = init_device_mesh(args.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.dtype == "bf16" else None, reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=args.checkpointing)
    optimizer = adamw(model.parameters())

    def step(rows: Rows) -> tuple[float, float]:
        batches, total = hf_batches(rows, args), 0.0
        for i, batch in enumerate(batches, 1):
            model.set_requires_gradient_sync(i == len(batches))
            model.set_reshard_after_backward(i == len(batches))
            loss = hf_loss(model, batch)
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return total, float(norm.full_tensor())

    return step
