"""Transformers' models under DeepSpeed's ZeRO, with or without its Ulysses attention."""

import math
from argparse import Namespace

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, UlyssesSPAttentionHF
from torch import Tensor

from ..corpora import Rows
from .common import CLIP, Step, adamw, build_hf_model, compile_blocks_and_loss, hf_batches, hf_loss


def enable_deepspeed_tiling(args: Namespace, model: transformers.PreTrainedModel) -> None:
    """DeepSpeed ships the autograd functions but no switch: the user has to wire them in."""

    def tiles(x: Tensor, tile_tokens: int) -> int:
        return math.ceil(x.shape[0] * x.shape[1] / tile_tokens)

    if args.tiled_mlp:
        mlp_class = type(model.model.layers[0].mlp)
        whole = mlp_class.forward
        mlp_class.forward = lambda mlp, x: TiledMLP.apply(
            whole, mlp, x, tiles(x, args.mlp_tile), list(mlp.parameters())
        )

    if args.tiled_loss:

        def summed_loss(logits: Tensor, y: Tensor) -> Tensor:
            return F.cross_entropy(logits.float(), y, reduction="sum")

        if args.compile:
            summed_loss = torch.compile(summed_loss)

        def forward(
            input_ids: Tensor, position_ids: Tensor, shift_labels: Tensor, num_items_in_batch: Tensor, **_: object
        ) -> object:
            x = model.model(input_ids=input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
            # The head's weight gradient is made inside this call and never sees a later scale
            # factor, so the whole normalisation has to happen here.
            loss = TiledFusedLogitsLoss.apply(
                lambda head, x, y: summed_loss(head(x), y) / num_items_in_batch,
                model.lm_head, x, shift_labels, None, tiles(x, args.loss_tile), [model.lm_head.weight], "sum",
            )  # fmt: skip
            return transformers.modeling_outputs.CausalLMOutput(loss=loss)

        model.forward = forward


def deepspeed_peer(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    world, rank = dist.get_world_size(), dist.get_rank()
    sp = world if args.contender == "deepspeed-ulysses" else 1
    if args.seq_len % sp:
        raise SystemExit(f"--seq-len must be a multiple of {sp}")
    if sp > 1 and args.corpus != "uniform" and args.attention == "sdpa":
        raise SystemExit("DeepSpeed's Ulysses lets documents see each other with sdpa. Give --attention by_document")
    accumulation = args.global_batch * sp // (world * args.micro_batch)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = build_hf_model(args, config)
    mpu = UlyssesSPAttentionHF.register_with_transformers(
        model, args.attention, sp, args.micro_batch, seq_length=args.seq_len, seq_length_is_variable=False
    )
    enable_deepspeed_tiling(args, model)
    if args.compile:
        compile_blocks_and_loss(model)
    elements = sum(p.numel() for p in model.parameters())
    zero = {"stage": args.zero_stage}
    if not args.default_buckets:  # the default bucket is 5e8 elements whatever the model's size
        zero |= {"reduce_bucket_size": min(elements, 500_000_000)}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=adamw(model.parameters()),
        mpu=mpu,
        config={
            "train_micro_batch_size_per_gpu": args.micro_batch,
            "gradient_accumulation_steps": accumulation,
            "sequence_parallel_size": sp,
            "bf16": {"enabled": args.dtype == "bf16"},
            "gradient_clipping": CLIP,
            "zero_optimization": zero,
            "steps_per_print": 10**9,
        },
    )
    positions = torch.arange(args.seq_len).repeat(args.micro_batch, 1)

    def step(rows: Rows) -> tuple[float, float]:
        total = 0.0
        # DeepSpeed >= 0.20.2 sums gradients over the sequence-parallel group, so each rank divides by all its targets.
        for batch in hf_batches(rows, args, shared=sp > 1):
            batch.setdefault("position_ids", positions)
            for name in "input_ids", "position_ids", "shift_labels":
                batch[name] = batch[name].chunk(sp, dim=1)[rank % sp].contiguous()
            loss = hf_loss(engine, batch)
            engine.backward(loss, scale_wrt_gas=False)
            engine.step()
            total += loss.item() * sp
        return total, float(engine.get_global_grad_norm())

    return step
