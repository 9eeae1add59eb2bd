"""The arguments with which megatron-core and Megatron-LM compute an architecture."""

import math
from typing import Any

from ...models.architecture import Architecture
from ...models.ffn.experts import experts_in
from ...models.mixers.softmax import attentions
from ...parallel_state.errors import Refusal
from .megatron import check_megatron_has, stacks_layers

# Megatron-LM's names for what megatron-core calls otherwise.
TRAINING_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "max_sequence_length": "max_position_embeddings",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
# These are on by default, so the flag turns them off.
_OFF_FLAGS = {
    "add_bias_linear": "--disable-bias-linear",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}


def model_arguments(model: Architecture, trained_length: int = 0) -> dict[str, Any]:
    """Returns what makes `GPTModel` compute this architecture."""
    check_megatron_has(model, "Use --format hf.")
    [attention, *_] = attentions(model.spec)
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
        "add_qkv_bias": attention.qkv_bias,
        "qk_layernorm": attention.qk_norm is not None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    windows = [model.window(layer) for layer in range(model.num_hidden_layers)]
    if window := next(filter(None, windows), None):
        config |= {"window_size": [window - 1, 0], "window_attn_skip_freq": [int(bool(each)) for each in windows]}
    config |= _expert_arguments(model)
    rope, attributes = _rope_arguments(model)
    gpt = {
        "vocab_size": model.vocab_size,
        "max_sequence_length": max(model.max_position_embeddings, trained_length),
        "share_embeddings_and_output_weights": model.tie_word_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": model.rope_theta,
    }
    return {"TransformerConfig": config, "config_attributes": attributes, "GPTModel": gpt | rope}


def _expert_arguments(model: Architecture) -> dict[str, Any]:
    """A softmax after the top k, Megatron's default, equals one before it whose top k are divided by their sum."""
    if not (by_layer := experts_in(model.spec)):
        return {}
    [experts, *_] = by_layer.values()
    if experts.top_k == 1 and experts.normalises:
        raise Refusal(
            "megatron-core refuses model.num_experts_per_tok=1 with normalised weights, which are then all 1; "
            "use --format hf"
        )
    arguments = {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": not experts.normalises,
        "moe_router_dtype": "fp32",
    }
    pattern = [int(layer in by_layer) for layer in range(model.num_hidden_layers)]
    return arguments | ({} if stacks_layers(model) else {"moe_layer_freq": pattern})


def _rope_arguments(model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns arguments for `GPTModel`, and attributes that it looks for on its config."""
    if (scaling := model.rope_scaling) is None:
        return {}, {}
    original = scaling.original_max_position_embeddings or model.max_position_embeddings
    if scaling.rope_type == "linear":
        return {"seq_len_interpolation_factor": scaling.factor}, {}
    if scaling.rope_type == "llama3" and (scaling.low_freq_factor, scaling.high_freq_factor, original) == (1, 4, 8192):
        return {"rope_scaling": True, "rope_scaling_factor": scaling.factor}, {}
    if scaling.rope_type == "yarn" and (scaling.factor > 1 or scaling.attention_factor is None):
        mscale, all_dim = (
            (scaling.mscale, scaling.mscale_all_dim) if scaling.mscale and scaling.mscale_all_dim else (1, 0)
        )
        if scaling.attention_factor is not None:  # Megatron's factor is 1 + 0.1 × mscale × ln(factor).
            mscale, all_dim = (scaling.attention_factor - 1) / (0.1 * math.log(scaling.factor)), 0
        return {"position_embedding_type": "yarn"}, {
            "yarn_rotary_scaling_factor": scaling.factor,
            "yarn_original_max_position_embeddings": original,
            "yarn_beta_fast": scaling.beta_fast or 32,
            "yarn_beta_slow": scaling.beta_slow or 1,
            "yarn_mscale": mscale,
            "yarn_mscale_all_dim": all_dim,
            "yarn_correction_range_round_to_int": scaling.truncate is not False,
        }
    raise Refusal(
        f"model.rope_scaling={scaling.model_dump(exclude_none=True)} has no equal in megatron-core, which has linear, "
        "yarn with a factor above 1, and llama3 with the factors 1 and 4 over 8192 positions; use --format hf"
    )


def training_arguments(core: dict[str, Any]) -> dict[str, Any]:
    """Returns `model_arguments` under Megatron-LM's names."""
    named: dict[str, Any] = {key: value for part in core.values() for key, value in part.items()}
    arguments = {TRAINING_NAMES.get(key, key): value for key, value in named.items()}
    arguments["swiglu"] = arguments.pop("gated_linear_unit")
    arguments["padded_vocab_size"] = arguments.pop("vocab_size")
    arguments["untie_embeddings_and_output_weights"] = not arguments.pop("share_embeddings_and_output_weights")
    return arguments | {"group_query_attention": True}


def command_line(arguments: dict[str, Any]) -> str:
    """Returns one flag a line. None needs quotes, so a shell can expand the text as it is."""
    lines = []
    for key, value in arguments.items():
        flag = f"--{key.replace('_', '-')}"
        if key in _OFF_FLAGS:
            lines += [] if value else [_OFF_FLAGS[key]]
        elif isinstance(value, bool):
            lines += [flag] if value else []
        elif key == "window_size":
            lines.append(f"{flag}={value[0]},{value[1]}")
        elif key == "rotary_base" and value % 1:  # The flag takes whole numbers alone.
            lines.append("--use-checkpoint-args")
        else:
            lines.append(f"{flag}={str(value).removesuffix('.0').replace(' ', '')}")
    return "".join(f"{line}\n" for line in lines)
