"""What a run says of itself before its first step."""

import math

import torch

from ...models.ffn.experts import experts_in
from ..config.schema import Config
from ..config.timetable import Timetable
from ..plan.estimate import changed
from ..plan.flops import size_in_words, trained_count
from ..plan.pipeline import layers_by_rank
from ..plan.report import exchange_text
from ..plan.warnings import setting_warnings
from .backends import delta_needs_of, needs_of
from .batches import BatchShape
from .setup import Runtime
from .slow_attention import slow_attention_warning
from .slow_linear_attention import slow_linear_attention_warning


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def summary(config: Config, runtime: Runtime, timetable: Timetable) -> dict[str, str]:
    model, layout, execution = config.model, runtime.groups.layout, runtime.execution
    shape, steps = BatchShape.of(config, layout), config.train.steps
    own_tokens = shape.tokens // layout.size("ring", "sp", "tp")
    mode = runtime.plan.config.memory.mode + " (auto)" * (config.memory.mode == "auto")
    stages = f"; {layers_by_rank(config)}" * (layout.pp > 1)
    return {
        "model": f"{model.model_type}, {size_in_words(model.spec)}, {model.num_hidden_layers} layers"
        + f"; {trained_count(config):,} in adapters of rank {config.lora.rank}" * bool(config.lora.rank)
        + " on a 4-bit base" * (config.lora.quantize == "nf4"),
        "layout": f"{layout} on {device_name(runtime.groups.device)}"
        + f", ring by {execution.ring_mode}" * (layout.ring > 1)
        + exchange_text(runtime.plan)
        + stages,
        **({"balance": _balance(config)} if experts_in(model.spec) else {}),
        "batch": f"{_batches(timetable, config.data.seq_len)}, "
        f"{steps:,} steps, {timetable.tokens_after(steps):,} tokens",
        "a rank": f"{shape.micro_batches} × {own_tokens:,} tokens a step, as micro-batches",
        "kernels": f"{runtime.dtype}, {'compiled' if execution.compile else 'not compiled'}, {runtime.backends}",
        "memory": f"{mode}: {', '.join(_memory(runtime))}",
    }


def _batches(timetable: Timetable, seq_len: int) -> str:
    (_, first), *later = timetable.phases
    changes = [f"{batch} from step {steps[0]:,}" for steps, batch in later]
    shown = changes if len(changes) < 5 else [*changes[:2], "...", changes[-1]]
    return f"{first} × {seq_len:,} tokens a step" + f" ({', '.join(shown)})" * bool(shown)


def _balance(config: Config) -> str:
    balance = config.balance
    used = {
        f"a loss of {balance.aux_loss:g} by {balance.aux_scope}": balance.aux_loss,
        f"a routing bias that moves by {balance.bias_rate:g}": balance.bias_rate,
        f"a router z-loss of {balance.z_loss:g}": balance.z_loss,
    }
    return ", ".join(text for text, on in used.items() if on) or "none"


def _memory(runtime: Runtime) -> list[str]:
    memory, groups = runtime.execution.memory, runtime.plan.work.head_groups
    sharded = max(runtime.groups.shard.size, runtime.groups.expert_shard.size) > 1
    gathers = sharded or runtime.dtype != "fp32"  # One rank computes with its masters, or with a copy in bf16.
    used = {
        "all activations kept": not memory.recompute_layers,
        f"{memory.recompute_layers} layers recomputed": memory.recompute_layers,
        f"attention kept in {memory.keep_attention_layers}": memory.keep_attention_layers,
        f"one input in {memory.keep_inputs_every} kept": memory.keep_inputs_every > 1,
        f"{groups} head groups": groups > 1 and memory.recompute_layers,
        f"tiles of {memory.tile_tokens:,}": memory.tile_tokens,
        f"loss in tiles of {memory.loss_tile_tokens:,}": True,
        "activations offloaded": memory.offload_activations,
        "optimizer offloaded": memory.offload_optimizer,
        f"weights resharded in {memory.reshard_weights_layers} layers": gathers and memory.reshard_weights_layers,
        f"gradients resharded in {memory.reshard_gradients_layers} layers": sharded and memory.reshard_gradients_layers,
        "weights gathered once a step": sharded and not memory.reshard_weights_layers,
    }
    return [text for text, on in used.items() if on]


def warnings(config: Config, runtime: Runtime) -> list[str]:
    model, layout, groups = config.model, runtime.groups.layout, runtime.plan.work.head_groups
    needs = needs_of(config, runtime.groups.device, runtime.execution.dtype)
    heads_in_a_call = math.ceil(model.num_attention_heads / (layout.size("tp", "sp") * groups))
    slow = [slow_attention_warning(config, runtime.backends.attention, needs, heads_in_a_call)]
    if linear := runtime.backends.linear_attention:
        delta_needs = delta_needs_of(config, needs.device, needs.dtype)
        slow.append(slow_linear_attention_warning(config.kernels.linear_attention, linear, delta_needs))
    resolved = changed(config, train={"dtype": runtime.dtype})
    return [*setting_warnings(resolved, layout, runtime.execution.memory), *filter(None, slow)]
