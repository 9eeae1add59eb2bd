"""A `torch_dist` checkpoint that megatron-core's `GPTModel` loads, and the arguments that build that model."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from ...models.architecture import Architecture
from ...parallel_state.errors import Refusal
from .files import write_json, writing
from .megatron import BACKENDS, spans
from .staging import Part
from .weights import SHARD_BYTES, Weights
from .writer import PartPlanner, ShardWriter, write_items

_LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")


def write_megatron(weights: Weights, folder: Path, note: Callable[[str], None]) -> None:
    write_json(folder / "gpt_model.json", model_arguments(weights.architecture))
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(folder / BACKENDS, backends | {f"{name}_version": 1 for name in backends})
    with writing(folder / "common.pt") as file:
        torch.save({}, file)
    _write_shards(weights, folder)


def _write_shards(weights: Weights, folder: Path) -> None:
    layers = weights.architecture.num_hidden_layers
    sources: dict[MetadataIndex, tuple[str, range, Part]] = {}
    # Each linear has an empty slot for FP8 state, which the loader insists on.
    slots = [f"decoder.layers.{linear}._extra_state/shard_{i}_{layers}" for i in range(layers) for linear in _LINEARS]
    plans, filled = [SavePlan([WriteItem(MetadataIndex(slot), WriteItemType.BYTE_IO) for slot in slots])], 0
    for span in spans(weights.architecture):
        for rows in weights.blocks(span.name, span.rows):
            stack, columns = len(span.layer), span.shape[1:]
            offset = (*span.layer, span.first_row + rows.start - span.rows.start, *[0] * len(columns))
            part = Part(span.key, offset, (*[1] * stack, len(rows), *columns), (layers,) * stack + span.shape)
            sources[MetadataIndex(part.key, part.offset)] = (span.name, rows, part)
            if filled > SHARD_BYTES:
                plans, filled = [*plans, SavePlan([])], 0
            plans[-1].items.extend(write_items([part], weights.dtype))
            filled += math.prod(part.shape) * weights.dtype.itemsize

    def resolve(index: MetadataIndex) -> torch.Tensor | io.BytesIO:
        if index not in sources:
            torch.save([None], empty := io.BytesIO())
            return empty
        name, rows, part = sources[index]
        return weights.read(name, rows).view(part.shape)

    planner, writer = PartPlanner(resolve), ShardWriter(folder)
    plans, metadata = planner.create_global_plan(plans)
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)])


def model_arguments(model: Architecture) -> dict[str, Any]:
    """What makes `GPTModel` compute this architecture."""
    if model.attention_bias != model.mlp_bias:
        raise Refusal(
            f"model.attention_bias={model.attention_bias} with model.mlp_bias={model.mlp_bias} has no equal in "
            "megatron-core, where one switch sets both; use --format hf"
        )
    config = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    windows = [model.window(layer) for layer in range(model.num_hidden_layers)]
    if window := next(filter(None, windows), None):
        config |= {"window_size": [window - 1, 0], "window_attn_skip_freq": [int(bool(each)) for each in windows]}
    rope, attributes = _rope_arguments(model)
    gpt = {
        "vocab_size": model.vocab_size,
        "max_sequence_length": model.max_position_embeddings,
        "share_embeddings_and_output_weights": model.tie_word_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": model.rope_theta,
    }
    return {"TransformerConfig": config, "config_attributes": attributes, "GPTModel": gpt | rope}


def _rope_arguments(model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """Arguments for `GPTModel`, and attributes that it looks for on its config."""
    if (scaling := model.rope_scaling) is None:
        return {}, {}
    original = scaling.original_max_position_embeddings or model.max_position_embeddings
    if scaling.rope_type == "linear":
        return {"seq_len_interpolation_factor": scaling.factor}, {}
    if scaling.rope_type == "llama3" and (scaling.low_freq_factor, scaling.high_freq_factor, original) == (1, 4, 8192):
        return {"rope_scaling": True, "rope_scaling_factor": scaling.factor}, {}
    if scaling.rope_type == "yarn" and scaling.attention_factor is None:
        is_scaled = scaling.mscale and scaling.mscale_all_dim
        return {"position_embedding_type": "yarn"}, {
            "yarn_rotary_scaling_factor": scaling.factor,
            "yarn_original_max_position_embeddings": original,
            "yarn_beta_fast": scaling.beta_fast or 32,
            "yarn_beta_slow": scaling.beta_slow or 1,
            "yarn_mscale": scaling.mscale if is_scaled else 1,
            "yarn_mscale_all_dim": scaling.mscale_all_dim if is_scaled else 0,
            "yarn_correction_range_round_to_int": scaling.truncate is not False,
        }
    raise Refusal(
        f"model.rope_scaling={scaling.model_dump(exclude_none=True)} has no equal in megatron-core, which has linear, "
        "yarn without attention_factor, and llama3 with the factors 1 and 4 over 8192 positions; use --format hf"
    )
