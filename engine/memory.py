"""From `memory.mode` and the keys beside it to the savings that a run uses."""

import math
from dataclasses import replace

from ..models.savings import Savings
from ..parallel_state.errors import Refusal
from ..parallel_state.layout import SHARD_AXES, Layout
from .config.schema import Config

MODES = ("fastest", "lean", "smallest")
# Keys that only recomputed layers use, and the value of each that asks for nothing.
NEED_RECOMPUTATION = {"keep_attention_layers": 0, "head_groups": 1, "tile_tokens": 0, "offload_activations": False}
USABLE_SHARE = 0.8  # the rest is for the runtime, the collectives' buffers and fragmentation


def savings_for(config: Config, mode: str, device_type: str) -> Savings:
    """The mode's bundle, changed by the keys that the config sets."""
    layers, most_groups = config.model.num_hidden_layers, config.model.num_attention_heads
    # Hundreds of tokens suit a CPU's cache; a GPU needs thousands to fill its matmuls.
    small, large = (4096, 16384) if device_type == "cuda" else (256, 1024)
    fastest = Savings(loss_tile_tokens=4096 if device_type == "cuda" else 512)
    lean = replace(fastest, recompute_layers=layers, keep_attention_layers=layers, tile_tokens=large, reshard=True)
    smallest = replace(
        lean,
        keep_attention_layers=0,
        head_groups=most_groups,
        overlap_groups=False,
        tile_tokens=small,
        loss_tile_tokens=small,
        offload_activations=True,
        offload_optimizer=True,
    )
    words = {"all": layers, "max": most_groups}
    keys = {k: words.get(v, v) for k, v in config.memory.model_dump(exclude={"mode"}, exclude_none=True).items()}
    savings = replace({"fastest": fastest, "lean": lean, "smallest": smallest}[mode], **keys)
    asking = [key for key, nothing in NEED_RECOMPUTATION.items() if keys.get(key, nothing) != nothing]
    if asking and keys.get("recompute_layers") == 0:
        raise Refusal(
            f"memory.{asking[0]}={getattr(config.memory, asking[0])} acts on recomputed layers, and "
            "memory.recompute_layers=0 leaves none. Remove one of the two."
        )
    if mode == "fastest":  # a key that needs recomputation turns on its cheapest form
        recomputed = keys.get("recompute_layers", layers if asking else 0)
        savings = replace(
            savings, recompute_layers=recomputed, keep_attention_layers=keys.get("keep_attention_layers", layers)
        )
    recomputed = min(savings.recompute_layers, layers)
    savings = replace(
        savings,
        recompute_layers=recomputed,
        keep_attention_layers=min(savings.keep_attention_layers, recomputed),
        reshard=savings.reshard and config.parallel.pp == 1,
    )
    return savings if recomputed else replace(savings, **NEED_RECOMPUTATION)


def choose_mode(config: Config, layout: Layout, device_type: str, value_bytes: int, capacity: int) -> str:
    """`auto` is the fastest mode whose estimate fits a rank's memory."""
    if config.memory.mode != "auto":
        return config.memory.mode
    for mode in MODES[:-1]:
        savings = savings_for(config, mode, device_type)
        if sum(estimate_bytes(config, layout, savings, value_bytes)) <= USABLE_SHARE * capacity:
            return mode
    return MODES[-1]


def estimate_bytes(config: Config, layout: Layout, savings: Savings, value_bytes: int) -> tuple[float, float]:
    """A rough, high estimate of a rank's memory: for the weights and their state, and for the activations."""
    model, layers = config.model, config.model.num_hidden_layers
    parameters = sum(map(math.prod, model.parameter_shapes().values())) / layout.size("tp", "pp")
    vocabulary = model.vocab_size * model.hidden_size / layout.tp
    gathered = 2 * (vocabulary + parameters / layers) if savings.reshard else parameters + vocabulary
    state = parameters * (8 if savings.offload_optimizer else 16) / layout.size(*SHARD_AXES) + gathered * (
        value_bytes + 4
    )

    tokens = config.train.micro_batch * config.data.seq_len / layout.size("ring", "sp", "tp")
    query, kv = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
    attention, mlp = 4 * query + 3 * kv, 6 * model.hidden_size + 4 * model.intermediate_size
    # The first stage of a pipeline has 1/pp of the layers, and pp micro-batches in flight.
    kept = (layers - savings.recompute_layers) * (attention + mlp)
    if not savings.offload_activations:
        kept += savings.recompute_layers * model.hidden_size + savings.keep_attention_layers * query
    working = tokens * (2 * attention / savings.head_groups + 4 * model.hidden_size)
    working += 2 * mlp * min(tokens, savings.tile_tokens or tokens)
    logits = min(tokens * layout.tp, savings.loss_tile_tokens) * model.vocab_size / layout.tp
    return state, (tokens * kept + working) * value_bytes + logits * (value_bytes + 4)
