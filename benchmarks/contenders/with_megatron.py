"""megatron-core: tensor parallel on CPU ranks, and with Transformer Engine and its own optimizer on GPUs."""

import contextlib
import math
from argparse import Namespace
from importlib.util import find_spec

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import AdamOptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import get_batch_on_this_cp_rank
from torch import Tensor

from ithaca.engine.config.load import load_config
from ithaca.engine.weights.megatron import spans

from ..corpora import Rows
from .common import BETAS, CLIP, DECAY, LR, Step, across_ranks, adamw, build_hf_model, split


def build_gpt(args: Namespace, config: transformers.PretrainedConfig, spec: ModuleSpec, **settings: object) -> GPTModel:
    rope = config.rope_parameters
    if config.model_type not in ("llama", "qwen3") or rope["rope_type"] not in ("default", "llama3") or args.compile:
        raise SystemExit(
            "the Megatron contenders take Llama or Qwen3, with plain or llama3 positions, and no --compile"
        )
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return GPTModel(
        TransformerConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=config.head_dim,
            normalization="RMSNorm",
            layernorm_epsilon=config.rms_norm_eps,
            qk_layernorm=config.model_type == "qwen3",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bf16=args.dtype == "bf16",
            params_dtype=torch.bfloat16 if args.dtype == "bf16" else torch.float32,
            **(recompute if args.checkpointing else {}),
            **settings,
        ),
        spec,
        vocab_size=config.vocab_size,
        max_sequence_length=args.seq_len,
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=rope["rope_theta"],
        rope_scaling=rope["rope_type"] == "llama3",
        rope_scaling_factor=rope.get("factor", 1.0),
    )


def megatron_te(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    """GPTModel on Transformer Engine's layers, with the fusions, the overlap and the distributed optimizer on."""
    parallel_state.initialize_model_parallel(context_parallel_size=args.context_parallel)
    megatron_random.model_parallel_cuda_manual_seed(0)
    model = build_gpt(
        args,
        config,
        gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.model_type == "qwen3"),
        context_parallel_size=args.context_parallel,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        gradient_accumulation_fusion=bool(find_spec("fused_weight_gradient_mlp_cuda")),  # apex's, for the head
        **({"fp8": "hybrid", "fp8_recipe": "tensorwise"} if args.fp8 else {}),
    ).to(args.device)
    _copy_weights(model, args, config)
    settings = model.config
    overlap = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    ddp = DistributedDataParallel(
        settings,
        DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True, **overlap),
        Float16Module(settings, model) if settings.bf16 else model,
    )
    adam = {"lr": LR, "adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "weight_decay": DECAY, "clip_grad": CLIP}
    types = {"bf16": settings.bf16, "params_dtype": settings.params_dtype}
    optimizer = get_megatron_optimizer(AdamOptimizerConfig(**adam, **types, **overlap), [ddp])
    for group in optimizer.param_groups:  # Megatron leaves this to its scheduler
        group["weight_decay"] = DECAY * group["wd_mult"]
    positions = torch.arange(args.seq_len, device=args.device).repeat(args.micro_batch, 1)
    replicas, replica = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()

    def step(given: Rows) -> tuple[float, float]:
        batches, losses = split(given.tokens.chunk(replicas)[replica].to(args.device), args.micro_batch), []
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        model.set_is_first_microbatch()  # or FP8 would go on with the last step's weights
        for i, rows in enumerate(batches, 1):
            whole = {"input_ids": rows[:, :-1], "labels": rows[:, 1:], "position_ids": positions}
            own = get_batch_on_this_cp_rank({name: x.contiguous() for name, x in whole.items()})
            with contextlib.nullcontext() if i == len(batches) else ddp.no_sync():
                loss = ddp(**own, attention_mask=None).mean() / len(batches)
                loss.backward()
            losses.append(loss.detach())
        finalize_model_grads([ddp])
        _, norm, _ = optimizer.step()
        return sum(losses).item(), float(norm)

    return step


def _copy_weights(model: GPTModel, args: Namespace, config: transformers.PretrainedConfig) -> None:
    hf, own = build_hf_model(args, config).state_dict(), dict(model.named_parameters())
    for span in spans(load_config("tiny", [f"model.hf={args.folder}"]).model, stacked=False):
        if len(span.shape) > 1:  # norms start at 1 on both sides
            rows = hf[span.name][span.rows.start : span.rows.stop]
            own[span.key].data[span.first_row : span.first_row + len(rows)] = rows


def _tp_shards(hf: dict[str, Tensor], config: transformers.PretrainedConfig) -> dict[str, Tensor]:
    """This rank's weights, by Megatron's names."""
    world, rank = dist.get_world_size(), dist.get_rank()

    def shard(name: str, dim: int = 0) -> Tensor:
        return hf[name + ".weight"].chunk(world, dim)[rank]

    weights = {
        "embedding.word_embeddings": shard("model.embed_tokens"),
        "decoder.final_layernorm": hf["model.norm.weight"],
        "output_layer": shard("lm_head"),
    }
    groups = config.num_key_value_heads // world
    for i in range(config.num_hidden_layers):
        src, dst = f"model.layers.{i}.", f"decoder.layers.{i}."
        qkv = [shard(f"{src}self_attn.{x}_proj").unflatten(0, (groups, -1)) for x in "qkv"]
        weights |= {
            dst + "input_layernorm": hf[src + "input_layernorm.weight"],
            dst + "self_attention.linear_qkv": torch.cat(qkv, 1).flatten(0, 1),
            dst + "self_attention.linear_proj": shard(src + "self_attn.o_proj", 1),
            dst + "pre_mlp_layernorm": hf[src + "post_attention_layernorm.weight"],
            dst + "mlp.linear_fc1": torch.cat([shard(src + "mlp.gate_proj"), shard(src + "mlp.up_proj")]),
            dst + "mlp.linear_fc2": shard(src + "mlp.down_proj", 1),
        }
    return weights


def megatron_tp(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    """GPTModel on its local layers, with unfused attention, tensor parallel over all ranks.

    Only the model is Megatron's: accumulation, clipping and master weights are plain PyTorch.
    """
    if config.model_type != "llama" or config.tie_word_embeddings:
        raise SystemExit("megatron-tp takes an untied Llama")

    # What Megatron needs to run without CUDA. Dropout is off, so the RNG state does not matter.
    torch.cuda.current_device = lambda: "cpu"
    megatron_random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    if args.checkpointing:
        megatron_random._get_cuda_rng_state = megatron_random._set_cuda_rng_state = lambda *_, **__: None

    world, rank = dist.get_world_size(), dist.get_rank()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=world)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    on_cpu = {"use_cpu_initialization": True, "perform_initialization": False}
    model = build_gpt(args, config, spec, tensor_model_parallel_size=world, **on_cpu)
    model.to(model.config.params_dtype)

    weights = _tp_shards(build_hf_model(args, config).state_dict(), config)
    params = list(model.parameters())
    masters = [weights[name.removesuffix(".weight")].contiguous().clone() for name, _ in model.named_parameters()]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = adamw(masters)
    positions = torch.arange(args.seq_len).repeat(args.micro_batch, 1)
    future = torch.ones(1, 1, args.seq_len, args.seq_len, dtype=torch.bool).triu(1)  # the default mask is CUDA-only

    def publish() -> None:
        for param, master in zip(params, masters, strict=True):
            param.data.copy_(master)

    def step(given: Rows) -> tuple[float, float]:
        batches, total = split(given.tokens, args.micro_batch), 0.0
        for rows in batches:
            loss = model(rows[:, :-1], positions, future, labels=rows[:, 1:]).mean() / len(batches)
            loss.backward()
            total += loss.item()
            for param, master in zip(params, masters, strict=True):
                master.grad += param.grad
                param.grad = None
        # Norm weights (1-D) are replicated, so only rank 0 counts them.
        squares = sum(m.grad.square().sum().item() for m in masters if m.dim() > 1 or rank == 0)
        norm = math.sqrt(across_ranks(squares, dist.ReduceOp.SUM)[0])
        torch.nn.utils.clip_grads_with_norm_(masters, CLIP, torch.tensor(norm))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        publish()
        return total, norm

    publish()
    return step
