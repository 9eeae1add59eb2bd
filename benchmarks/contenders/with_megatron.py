"""megatron-core on CPU ranks."""

import contextlib
import math
from argparse import Namespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor

from .common import CLIP, Step, across_ranks, adamw, build_hf_model, split


def megatron_tp(args: Namespace, config: transformers.PretrainedConfig) -> Step:
    """megatron-core's GPTModel (local spec, unfused attention), tensor parallel over all ranks.

    Only the model is Megatron's: accumulation, clipping and master weights are plain PyTorch.
    """
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import random as megatron_random
    from megatron.core.transformer import TransformerConfig

    if config.model_type != "llama" or config.tie_word_embeddings or args.compile:
        raise SystemExit("megatron-tp takes an untied Llama config and no --compile")
    hf = build_hf_model(args, config).state_dict()

    # What Megatron needs to run without CUDA. Dropout is off, so the RNG state does not matter.
    torch.cuda.current_device = lambda: "cpu"
    megatron_random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    if args.checkpointing:
        megatron_random._get_cuda_rng_state = megatron_random._set_cuda_rng_state = lambda *_, **__: None

    world, rank = dist.get_world_size(), dist.get_rank()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=world)
    dtype = torch.bfloat16 if args.dtype == "bf16" else torch.float32
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    model = GPTModel(
        TransformerConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=config.head_dim,
            normalization="RMSNorm",
            layernorm_epsilon=config.rms_norm_eps,
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            tensor_model_parallel_size=world,
            use_cpu_initialization=True,
            perform_initialization=False,
            bf16=args.dtype == "bf16",
            params_dtype=dtype,
            **(recompute if args.checkpointing else {}),
        ),
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=config.vocab_size,
        max_sequence_length=args.seq_len,
        position_embedding_type="rope",
        rotary_base=config.rope_parameters["rope_theta"],
    ).to(dtype)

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

    def step(tokens: Tensor) -> tuple[float, float]:
        batches, total = split(tokens, args.micro_batch), 0.0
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
