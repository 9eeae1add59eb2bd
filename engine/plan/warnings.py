"""Settings that work, but probably not as their author meant. A plan, a submission and a run all name them."""

from collections.abc import Iterator

from ...models.attention.heads import group_count
from ...models.ffn.experts import DOWN, experts_in
from ...models.memory import MemoryOptions
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...models.mixture import Mixture
from ...parallel_state.layout import SHARD_AXES, Layout
from ..config.schema import Config
from .fit import BatchShape, fewest_heads
from .memory import RESHARDING

MOST_PADDING = 0.1  # A larger share of a step's tokens is worth a warning.


def setting_warnings(config: Config, layout: Layout, memory: MemoryOptions) -> list[str]:
    found = [
        *_about_the_model(config),
        *_about_the_layout(config, layout),
        *_about_head_groups(config, layout, memory),
        *_about_resharding(config, layout),
        *_about_experts(config),
        padding_warning(config, layout),
    ]
    return [f"warning: {text}" for text in found if text]


def _about_the_model(config: Config) -> Iterator[str]:
    model, seq_len = config.model, config.data.seq_len
    if seq_len > model.longest_context:
        yield (
            f"data.seq_len={seq_len} is above model.max_position_embeddings={model.max_position_embeddings}; "
            "a pretrained model may need model.rope_scaling"
        )
    if config.lora.rank and model.init == "random":
        yield "lora.rank adapts random weights; set model.init=pretrained, or name a run"
    if gated_deltas(model.spec) and not attentions(model.spec):
        yield (
            "no layer has softmax attention, and Transformers cannot generate with such a hybrid; lower "
            "model.full_attention_interval, or add layers"
        )
    for key in model.idle_keys():
        if key in model.override and key != "router_aux_loss_coef":
            yield f"model.{key} changes nothing in this model"


def _about_the_layout(config: Config, layout: Layout) -> Iterator[str]:
    parallel, heads = config.parallel, fewest_heads(config)
    if layout.size("tp", "sp") > heads.number:
        yield (
            f"tp × sp = {layout.size('tp', 'sp')} exceeds {heads.name}, so some ranks idle in attention; "
            "parallel.ring has no such limit"
        )
    if parallel.by_document is True and layout.size("ring", "sp") == 1:
        yield "parallel.by_document has no effect with parallel.sp=1 and parallel.ring=1"
    if parallel.by_document is True and not config.data.document_mask and BatchShape.of(config, layout).rows == 1:
        yield "parallel.by_document has no effect, since data.document_mask=false makes a micro-batch one document"
    if parallel.ring_mode != "p2p" and parallel.ring == 1:
        yield "parallel.ring_mode has no effect with parallel.ring=1"
    elif parallel.ring_mode != "p2p" and not attentions(config.model.spec):
        yield "parallel.ring_mode has no effect, since no layer has softmax attention"


def _about_head_groups(config: Config, layout: Layout, memory: MemoryOptions) -> Iterator[str]:
    """`memory.head_groups` is for recomputed layers, and `parallel.sp_overlap` for those that keep activations."""
    asked, overlap = config.memory, 1 if config.parallel.sp_overlap == "auto" else config.parallel.sp_overlap
    heads = [layer.mixer.num_heads for layer in config.model.spec.kinds if layer.mixer.has_kernels]

    def possible(wanted: int) -> int:
        return max((group_count(wanted, count, layout.tp, layout.sp) for count in heads), default=1)

    groups, overlapped = possible(memory.head_groups if memory.recompute_layers else overlap), possible(overlap)
    if isinstance(asked.head_groups, int) and asked.head_groups > groups:
        yield f"memory.head_groups={asked.head_groups} is more than a rank has heads; using {groups}"
    if asked.overlap_groups and groups == 1:
        yield "memory.overlap_groups has no effect with one group of heads"
    if asked.overlap_groups is False and not memory.recompute_layers and overlapped > 1:
        yield "memory.overlap_groups=false has no effect, since no layer is recomputed; set parallel.sp_overlap=1"
    if overlap > overlapped:
        yield f"parallel.sp_overlap={overlap} is more than a rank has heads; using {overlapped}"
    if overlap > 1 and memory.recompute_layers == config.model.num_hidden_layers and memory.head_groups != overlap:
        yield "parallel.sp_overlap has no effect, since every layer is recomputed in the groups of memory.head_groups"


def _about_resharding(config: Config, layout: Layout) -> Iterator[str]:
    asked = config.memory
    is_sharded = layout.size(*SHARD_AXES) > 1 or (experts_in(config.model.spec) and layout.expert_shards > 1)
    if asked.reshard_gradients_layers and not is_sharded:
        yield "memory.reshard_gradients_layers has no effect, since dp × ring × sp is 1"
    if asked.reshard_weights_layers and not is_sharded and config.train.dtype == "fp32":
        yield "memory.reshard_weights_layers has no effect in fp32, since dp × ring × sp is 1"
    if all(getattr(asked, key) is not None for key in ("reshard", *RESHARDING)):
        yield "memory.reshard has no effect beside both of reshard_weights_layers and reshard_gradients_layers"


def _about_experts(config: Config) -> Iterator[str]:
    model, lora, experts = config.model, config.lora, experts_in(config.model.spec).values()
    if "router_aux_loss_coef" in model.override:
        yield "model.router_aux_loss_coef is only written into exports; training uses moe.aux_loss"
    if not lora.rank and any(each.top_k == 1 and each.normalises for each in experts):
        yield (
            "with model.num_experts_per_tok=1, a normalised weight is always 1, so the loss teaches the routers "
            "nothing; set model.norm_topk_prob=false"
        )
    if experts and lora.rank and "down_proj" in lora.targets and DOWN not in lora.targets:
        yield (
            "lora.targets names an MLP's linears but no routed expert's, which are experts.gate_up_proj and "
            "experts.down_proj"
        )
    if isinstance(model, Mixture) and not experts:
        yield (
            f"all {model.num_hidden_layers} layers of this {model.model_type} are dense, so it has no experts; lower "
            "model.first_k_dense_replace or model.decoder_sparse_step, or add layers"
        )


def padding_warning(config: Config, layout: Layout) -> str | None:
    phases = config.timetable().phases
    for steps, batch in phases:
        shape = BatchShape.of(config, layout, batch)
        micro_batches = layout.size("replicas", "dp") * shape.micro_batches
        if (padding := 1 - batch * config.data.seq_len / (micro_batches * shape.tokens)) > MOST_PADDING:
            when = f" in steps {steps[0]:,} to {steps[-1]:,}" * (len(phases) > 1)
            larger = "batch in train.batch_schedule" if config.train.batch_schedule else "train.global_batch"
            advice = f"a larger {larger}, or one that divides by the {micro_batches} micro-batches of a step"
            return f"{padding:.0%} of the work{when} is padding; {advice}, would use it"
    return None
