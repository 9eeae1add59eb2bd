"""Settings that work, but probably not as their author meant. A plan, a submission and a run all name them."""

from ...models.attention.heads import group_count
from ...models.ffn.experts import DOWN, experts_in
from ...models.memory import MemoryOptions
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...models.mixture import Mixture
from ...parallel_state.layout import SHARD_AXES, Layout
from ..config.schema import Config
from .fit import BatchShape, fewest_heads, padding_warning
from .memory import RESHARDING


def setting_warnings(config: Config, layout: Layout, memory: MemoryOptions) -> list[str]:
    model, data, parallel = config.model, config.data, config.parallel
    overlap = 1 if parallel.sp_overlap == "auto" else parallel.sp_overlap
    grouped = [layer.mixer for layer in model.spec.kinds if layer.mixer.has_kernels]
    groups, kept_groups = (
        max((group_count(asked, each.num_heads, layout.tp, layout.sp) for each in grouped), default=1)
        for asked in (memory.head_groups if memory.recompute_layers else overlap, overlap)
    )
    scaling = model.rope_scaling
    context_length = model.max_position_embeddings
    if scaling:
        context_length = max(
            context_length, int((scaling.original_max_position_embeddings or context_length) * scaling.factor)
        )
    recomputes_all = memory.recompute_layers == model.num_hidden_layers
    asked_groups, heads = config.memory.head_groups, fewest_heads(config)
    shards = layout.size(*SHARD_AXES) > 1 or bool(experts_in(model.spec) and layout.expert_shards > 1)
    experts, frozen, targets = experts_in(model.spec).values(), bool(config.lora.rank), config.lora.targets
    found = {
        f"data.seq_len={data.seq_len} is above model.max_position_embeddings={model.max_position_embeddings}; "
        "a pretrained model may need model.rope_scaling": data.seq_len > context_length,
        f"tp × sp = {layout.size('tp', 'sp')} exceeds {heads.name}, so some ranks idle in attention; "
        "parallel.ring has no such limit": layout.size("tp", "sp") > heads.number,
        f"memory.head_groups={asked_groups} is more than a rank has heads; using {groups}": (
            isinstance(asked_groups, int) and asked_groups > groups
        ),
        "memory.overlap_groups has no effect with one group of heads": config.memory.overlap_groups and groups == 1,
        "memory.overlap_groups=false has no effect, since no layer is recomputed; set parallel.sp_overlap=1": (
            config.memory.overlap_groups is False and not memory.recompute_layers and kept_groups > 1
        ),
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
            config.memory.reshard_gradients_layers and not shards
        ),
        "memory.reshard_weights_layers has no effect in fp32, since dp × ring × sp is 1": (
            config.memory.reshard_weights_layers and not shards and config.train.dtype == "fp32"
        ),
        "memory.reshard has no effect beside both of reshard_weights_layers and reshard_gradients_layers": (
            all(getattr(config.memory, key) is not None for key in ("reshard", *RESHARDING))
        ),
        "model.router_aux_loss_coef is only written into exports; training uses moe.aux_loss": (
            "router_aux_loss_coef" in model.override
        ),
        "with model.num_experts_per_tok=1, a normalised weight is always 1, so the loss teaches the routers nothing; "
        "set model.norm_topk_prob=false": any(each.top_k == 1 and each.normalises for each in experts) and not frozen,
        "lora.targets names an MLP's linears but no routed expert's, which are experts.gate_up_proj and "
        "experts.down_proj": bool(experts and frozen and "down_proj" in targets and DOWN not in targets),
        f"all {model.num_hidden_layers} layers of this {model.model_type} are dense, so it has no experts; lower "
        "model.first_k_dense_replace or model.decoder_sparse_step, or add layers": (
            isinstance(model, Mixture) and not experts
        ),
        "no layer has softmax attention, and Transformers cannot generate with such a hybrid; lower "
        "model.full_attention_interval, or add layers": bool(gated_deltas(model.spec)) and not attentions(model.spec),
        "parallel.ring_mode has no effect with parallel.ring=1": parallel.ring == 1 and parallel.ring_mode != "p2p",
        "parallel.ring_mode has no effect, since no layer has softmax attention": (
            parallel.ring > 1 and parallel.ring_mode != "p2p" and not attentions(model.spec)
        ),
    }
    lines = [f"warning: {text}" for text, applies in found.items() if applies]
    idle = (key for key in model.idle_keys() if key in model.override and key != "router_aux_loss_coef")
    lines += [f"warning: model.{key} changes nothing in this model" for key in idle]
    return [*lines, *filter(None, [padding_warning(config, layout)])]
