"""What a run says of itself before its first step."""

import math

import torch

from ...models.attention.heads import group_count
from ...models.memory import MemoryOptions
from ...models.mixers.softmax import attentions
from ...parallel_state.layout import SHARD_AXES, Layout
from ..config.schema import Config
from ..plan.fit import layers_by_rank, padding_warning
from ..plan.flops import parameter_count, trained_count
from ..plan.memory import RESHARDING
from .backends import needs_of
from .batches import BatchShape
from .setup import Runtime
from .slow_attention import slow_attention_warning


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def summary(config: Config, runtime: Runtime) -> dict[str, str]:
    model, layout, execution = config.model, runtime.groups.layout, runtime.execution
    shape, steps = BatchShape.of(config, layout), config.train.steps
    own_tokens = shape.tokens // layout.size("ring", "sp", "tp")
    mode = runtime.plan.config.memory.mode + " (auto)" * (config.memory.mode == "auto")
    stages = f"; {layers_by_rank(config)}" * (layout.pp > 1)
    return {
        "model": f"{model.model_type}, {parameter_count(model.spec):,} parameters, {model.num_hidden_layers} layers"
        + f"; {trained_count(config):,} in adapters of rank {config.lora.rank}" * bool(config.lora.rank)
        + " on a 4-bit base" * (config.lora.quantize == "nf4"),
        "layout": f"{layout} on {device_name(runtime.groups.device)}"
        + f", ring by {execution.ring_mode}" * (layout.ring > 1)
        + stages,
        "batch": f"{config.train.global_batch} × {config.data.seq_len:,} tokens a step, "
        f"{steps:,} steps, {steps * config.step_tokens:,} tokens",
        "a rank": f"{shape.micro_batches} × {own_tokens:,} tokens a step, as micro-batches",
        "kernels": f"{runtime.dtype}, {'compiled' if execution.compile else 'not compiled'}, {runtime.backends}",
        "memory": f"{mode}: {', '.join(_memory(runtime))}",
    }


def _memory(runtime: Runtime) -> list[str]:
    memory, groups = runtime.execution.memory, runtime.plan.work.head_groups
    sharded = runtime.groups.shard.size > 1
    used = {
        "all activations kept": not memory.recompute_layers,
        f"{memory.recompute_layers} layers recomputed": memory.recompute_layers,
        f"attention kept in {memory.keep_attention_layers}": memory.keep_attention_layers,
        f"one input in {memory.keep_inputs_every} kept": memory.keep_inputs_every > 1,
        f"{groups} head groups": groups > 1,
        f"tiles of {memory.tile_tokens:,}": memory.tile_tokens,
        f"loss in tiles of {memory.loss_tile_tokens:,}": True,
        "activations offloaded": memory.offload_activations,
        "optimizer offloaded": memory.offload_optimizer,
        f"weights resharded in {memory.reshard_weights_layers} layers": memory.reshard_weights_layers,
        f"gradients resharded in {memory.reshard_gradients_layers} layers": sharded and memory.reshard_gradients_layers,
        "weights gathered once a step": sharded and not memory.reshard_weights_layers,
    }
    return [text for text, on in used.items() if on]


def warnings(config: Config, runtime: Runtime) -> list[str]:
    model, layout, groups = config.model, runtime.groups.layout, runtime.plan.work.head_groups
    needs = needs_of(config, runtime.groups.device, runtime.execution.dtype)
    heads_in_a_call = math.ceil(model.num_attention_heads / (layout.size("tp", "sp") * groups))
    slow = slow_attention_warning(config, runtime.backends.attention, needs, heads_in_a_call)
    return [*setting_warnings(config, layout, runtime.execution.memory), *filter(None, [slow])]


def setting_warnings(config: Config, layout: Layout, memory: MemoryOptions) -> list[str]:
    """Returns settings that work, but probably not as their author meant."""
    model, data, parallel = config.model, config.data, config.parallel
    overlap = 1 if parallel.sp_overlap == "auto" else parallel.sp_overlap
    groups, kept_groups = (
        max((group_count(asked, each.num_heads, layout.tp, layout.sp) for each in attentions(model.spec)), default=1)
        for asked in (memory.head_groups if memory.recompute_layers else overlap, overlap)
    )
    scaling = model.rope_scaling
    context_length = model.max_position_embeddings
    if scaling:
        context_length = max(
            context_length, int((scaling.original_max_position_embeddings or context_length) * scaling.factor)
        )
    recomputes_all = memory.recompute_layers == model.num_hidden_layers
    asked_groups = config.memory.head_groups
    found = {
        f"data.seq_len={data.seq_len} is above model.max_position_embeddings={model.max_position_embeddings}; "
        "a pretrained model may need model.rope_scaling": data.seq_len > context_length,
        f"tp × sp = {layout.size('tp', 'sp')} exceeds the {model.num_attention_heads} heads, so some ranks idle in "
        "attention; parallel.ring has no such limit": layout.size("tp", "sp") > model.num_attention_heads,
        f"memory.head_groups={asked_groups} is more than a rank has heads; using {groups}": (
            isinstance(asked_groups, int) and asked_groups > groups
        ),
        "memory.overlap_groups has no effect with one group of heads": config.memory.overlap_groups and groups == 1,
        f"parallel.sp_overlap={parallel.sp_overlap} is more than a rank has heads; using {kept_groups}": (
            overlap > kept_groups
        ),
        "parallel.sp_overlap has no effect, since every layer is recomputed in the groups of memory.head_groups": (
            overlap > 1 and recomputes_all and memory.head_groups != overlap
        ),
        "lora.rank adapts random weights; set model.init=pretrained, or name a run": (
            config.lora.rank and model.init == "random"
        ),
        "parallel.by_document has no effect with parallel.sp=1 and parallel.ring=1": (
            parallel.by_document is True and layout.size("ring", "sp") == 1
        ),
        "parallel.by_document has no effect, since data.document_mask=false makes a micro-batch one document": (
            parallel.by_document is True and not data.document_mask and BatchShape.of(config, layout).rows == 1
        ),
        "memory.reshard_gradients_layers has no effect, since dp × ring × sp is 1": (
            config.memory.reshard_gradients_layers and layout.size(*SHARD_AXES) == 1
        ),
        "memory.reshard has no effect beside both of reshard_weights_layers and reshard_gradients_layers": (
            all(getattr(config.memory, key) is not None for key in ("reshard", *RESHARDING))
        ),
        "parallel.ring_mode has no effect with parallel.ring=1": parallel.ring == 1 and parallel.ring_mode != "p2p",
    }
    lines = [f"warning: {text}" for text, applies in found.items() if applies]
    lines += [
        f"warning: model.{key} changes nothing in this model" for key in model.idle_keys() if key in model.override
    ]
    return [*lines, *filter(None, [padding_warning(config, layout)])]
