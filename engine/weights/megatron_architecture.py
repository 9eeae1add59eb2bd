"""What a Megatron checkpoint says of its model: the shapes of its tensors, and the arguments stored beside them."""

import json
import math
import re
import reprlib
from typing import Any

import yaml
from pydantic import ValidationError

from ...models.architecture import Architecture
from ...models.hf_fields import FULL, SLIDING
from ...models.spec import EMBEDDING, HEAD
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from ..checkpoint.dcp.chunks import find_object, read_metadata, read_object
from ..checkpoint.files import CorruptCheckpoint
from ..storage.copies import local_copy
from ..storage.locations import Location, locate
from .megatron import COMMON, GPT_MODEL, MODEL_KEYS, OUTER_KEYS, WITH_EXPERTS, find_iteration
from .megatron_arguments import TRAINING_NAMES

_MAX_BYTES = 2**22
_RUN_CONFIG = "run_config.yaml"  # Megatron Bridge stores this in place of Megatron-LM's arguments.
_CORE_NAMES = {training: core for core, training in TRAINING_NAMES.items()}
_FIELDS = {
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "max_sequence_length": "max_position_embeddings",
    "unpadded_vocab_size": "vocab_size",
}
# Arguments that change what a model computes, and the values at which it is a model that Ithaca has.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_func": ("silu",),
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope", "yarn"),
    "softmax_type": ("vanilla",),
    **dict.fromkeys(("swiglu", "gated_linear_unit", "rotary_percent"), (1,)),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "wide_residual"), ()),
    **dict.fromkeys(("experimental_attention_variant", "wide_residual_num_streams"), ()),
    **dict.fromkeys(("apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved"), (0,)),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "attention_output_gate", "qk_l2_norm"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "glu_linear_offset", "use_mup"), (0,)),
    **dict.fromkeys(("multi_latent_attention", "no_rope_freq"), (0,)),
    **dict.fromkeys(("quick_geglu", "squared_relu", "enable_mhc_connections", "is_hybrid_model"), (0,)),
}
_SUPPORTED_ROUTING: dict[str, tuple[Any, ...]] = {
    "moe_router_score_function": ("softmax",),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_router_topk_scaling_factor": (0, 1),
    **dict.fromkeys(("moe_expert_capacity_factor", "moe_latent_size"), ()),
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_router_force_load_balancing"), (0,)),
    **dict.fromkeys(("moe_router_group_topk", "moe_router_topk_limited_devices"), (0,)),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_apply_probs_on_input"), (0,)),
}
_DENSE_DOWN, _EXPERTS_DOWN = "mlp.linear_fc2.weight", "mlp.experts.experts.linear_fc2.weight"


def stored_architecture(path: str | Location) -> dict[str, Any]:
    """Returns the fields of `Architecture` that the checkpoint states. Mathematics that Ithaca lacks is refused."""
    folder = find_iteration(locate(path))
    fields = _from_tensors(folder)
    try:
        arguments = {_CORE_NAMES.get(key, key): value for key, value in _arguments(folder).items() if value is not None}
        if arguments:
            _refuse_unsupported(folder, arguments)
            fields |= _routing(folder, arguments, fields.get("model_type"))
            fields |= {field: arguments[key] for key, field in _FIELDS.items() if key in arguments}
            fields |= {"rope_scaling": _rope_scaling(folder, arguments)}
            fields |= _windows(folder, arguments, fields["num_hidden_layers"])
        unstated = {"vocab_size": 1, "num_attention_heads": 1, "intermediate_size": 1}
        unstated |= {"num_experts_per_tok": 1} if fields.get("model_type") in WITH_EXPERTS else {}
        checked = Architecture.model_validate(unstated | fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise Refusal(f"{folder} describes a model that Ithaca cannot build: {cause}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, yaml.YAMLError):
        raise CorruptCheckpoint(f"the model's arguments in {folder} are damaged; copy the checkpoint again") from None
    return checked.model_dump(include=set(fields))


def _from_tensors(folder: Location) -> dict[str, Any]:
    shapes, apart, dense = {}, set(), []
    for key, tensor in read_metadata(folder, MODEL_KEYS).items():
        if layer := re.match(r"decoder\.layers\.(\d{1,9})\.(.*)", key):
            apart.add(int(layer[1]))
            dense += [int(layer[1])] * (layer[2] == _DENSE_DOWN)
        shapes[re.sub(r"^decoder\.layers\.(\d+\.)?", "", key)] = tensor.shape
    stack = 0 if apart else 1  # So many axes come before a layer's own.
    mlp, experts = shapes.get(_DENSE_DOWN, ()), shapes.get(_EXPERTS_DOWN, ())
    down = experts or mlp
    if len(down) != stack + 2 + bool(experts) or len(mlp) not in (0, stack + 2) or OUTER_KEYS[EMBEDDING] not in shapes:
        raise Refusal(f"{folder} lacks the embedding, or the MLP or experts, of a GPTModel, which is all Ithaca reads")
    fields: dict[str, Any] = {
        "num_hidden_layers": max(apart) + 1 if apart else down[0],
        "hidden_size": down[-2],
        "tie_word_embeddings": OUTER_KEYS[HEAD] not in shapes,
        "attention_bias": "self_attention.linear_proj.bias" in shapes,
        "mlp_bias": any(key.endswith("linear_fc2.bias") for key in shapes),
    }
    fields |= {"intermediate_size": mlp[-1]} if mlp else {}
    has_qk_norm = "self_attention.q_layernorm.weight" in shapes
    if experts and has_qk_norm:
        fields |= {"model_type": "qwen3_moe", "num_experts": experts[-3], "moe_intermediate_size": experts[-1]}
        fields |= {"decoder_sparse_step": 1, "mlp_only_layers": sorted(dense)}
    elif experts and mlp:
        raise Refusal(f"{folder} has dense layers among experts, and no QK norms, so it is no qwen3_moe or mixtral")
    elif experts:
        fields |= {"model_type": "mixtral", "num_local_experts": experts[-3], "intermediate_size": experts[-1]}
    elif has_qk_norm:
        fields["model_type"] = "qwen3"
    elif "self_attention.linear_qkv.bias" in shapes and not fields["attention_bias"]:
        fields["model_type"] = "qwen2"
    return fields


def _routing(folder: Location, arguments: dict[str, Any], model_type: str | None) -> dict[str, Any]:
    if model_type not in WITH_EXPERTS:
        return {}
    _refuse_others(folder, arguments, _SUPPORTED_ROUTING)
    fields = {"num_experts_per_tok": arguments.get("moe_router_topk", 2)}
    if model_type == "qwen3_moe":
        return fields | {"norm_topk_prob": not arguments.get("moe_router_pre_softmax")}
    _refuse_others(folder, arguments, {"moe_router_pre_softmax": (0,)})
    return fields


def _arguments(folder: Location) -> dict[str, Any]:
    """They come from an export of Ithaca's, Megatron-LM or Megatron Bridge. megatron-core alone stores none."""
    if (folder / GPT_MODEL).exists():
        parts = json.loads(read_text(local_copy(folder, [GPT_MODEL]) / GPT_MODEL, _MAX_BYTES))
        exact = {"unpadded_vocab_size": parts["GPTModel"]["vocab_size"]}
        return parts["TransformerConfig"] | parts["config_attributes"] | parts["GPTModel"] | exact
    if stored := _common_state(folder).get("args"):
        arguments = dict(stored.state)
        if not arguments.get("group_query_attention", True):
            arguments["num_query_groups"] = arguments["num_attention_heads"]
        if arguments.get("swiglu"):  # It overrides these two.
            arguments |= {"gated_linear_unit": True, "activation_func": "silu"}
        return arguments
    if (folder / _RUN_CONFIG).exists():
        model = yaml.safe_load(read_text(local_copy(folder, [_RUN_CONFIG]) / _RUN_CONFIG, _MAX_BYTES))["model"]
        arguments = model | (model.get("transformer") or {}) | {"max_sequence_length": model.get("seq_length")}
        if isinstance(function := arguments.get("activation_func"), dict):
            arguments["activation_func"] = function["_target_"].rpartition(".")[2]
        return arguments
    return {}


def _common_state(folder: Location) -> dict[str, Any]:
    if (folder / COMMON).exists():
        return read_object(folder / COMMON)
    chunk = find_object(folder, "common_state/shard_0_1")  # Newer releases keep it among the tensors.
    return read_object(folder / chunk.file, chunk)[0] if chunk else {}


def _lacking(folder: Location, arguments: dict[str, Any], *keys: str) -> Refusal:
    stated = " and ".join(f"{key}={reprlib.repr(arguments[key])}" for key in keys)
    return Refusal(
        f"{folder} was trained with {stated}, which Ithaca does not have, so its weights would compute something else "
        "here; give model.init a model with Llama's RMSNorm, SwiGLU and RoPE, and any experts routed as Qwen3's are"
    )


def _refuse_others(folder: Location, arguments: dict[str, Any], supported: dict[str, tuple[Any, ...]]) -> None:
    for key, values in supported.items():
        value = arguments.get(key)
        if value is not None and any(each not in values for each in (value if isinstance(value, list) else [value])):
            raise _lacking(folder, arguments, key)


def _refuse_unsupported(folder: Location, arguments: dict[str, Any]) -> None:
    _refuse_others(folder, arguments, _SUPPORTED)
    if scale := arguments.get("softmax_scale"):
        head_size = arguments.get("kv_channels") or arguments["hidden_size"] // arguments["num_attention_heads"]
        if not math.isclose(scale, head_size**-0.5, rel_tol=1e-6):
            raise _lacking(folder, arguments, "softmax_scale")


def _rope_scaling(folder: Location, arguments: dict[str, Any]) -> dict[str, Any] | None:
    linear = arguments.get("seq_len_interpolation_factor", 1)
    if arguments.get("position_embedding_type") == "yarn":
        if "yarn_rotary_scaling_factor" not in arguments:
            raise Refusal(
                f"{folder} was trained with YaRN, but does not store its settings. Move {_RUN_CONFIG} out of it, and "
                "state the whole model, with model.rope_scaling, in the config"
            )
        key, scaling = "position_embedding_type", _yarn(arguments)
    elif arguments.get("rope_scaling"):
        key, scaling = "rope_scaling", _llama3(arguments.get("rope_scaling_factor", 8))
    elif "old_context_len" in arguments:  # Megatron Bridge's Llama 3.1 scales its frequencies by itself.
        settings = (
            arguments[key] for key in ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
        )
        key, scaling = "old_context_len", _llama3(*settings)
    else:
        return {"rope_type": "linear", "factor": linear} if linear != 1 else None
    if linear != 1:
        raise _lacking(folder, arguments, key, "seq_len_interpolation_factor")
    return scaling


def _llama3(factor: float, low: float = 1, high: float = 4, original: int = 8192) -> dict[str, Any]:
    ramp = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor} | ramp


def _yarn(arguments: dict[str, Any]) -> dict[str, Any]:
    """Settings that are at their defaults are left out, as in a `config.json`."""
    factor = arguments["yarn_rotary_scaling_factor"]
    original = arguments.get("yarn_original_max_position_embeddings", 4096)
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    for key, field, default in (
        ("yarn_beta_fast", "beta_fast", 32),
        ("yarn_beta_slow", "beta_slow", 1),
        ("yarn_correction_range_round_to_int", "truncate", True),
    ):
        if arguments.get(key, default) != default:
            scaling[field] = arguments[key]
    mscale, all_dim = arguments.get("yarn_mscale", 1), arguments.get("yarn_mscale_all_dim", 0)
    if mscale and all_dim:
        scaling |= {"mscale": mscale, "mscale_all_dim": all_dim}
    elif (mscale, all_dim) != (1, 0):  # Transformers ignores both unless both are set.
        growth = 0.1 * math.log(factor)
        scaling["attention_factor"] = (1 + growth * mscale) / (1 + growth * all_dim)
    return scaling


def _windows(folder: Location, arguments: dict[str, Any], layers: int) -> dict[str, Any]:
    before, after = arguments.get("window_size") or (-1, 0)
    if after > 0:
        raise _lacking(folder, arguments, "window_size")
    sliding = arguments.get("window_attn_skip_freq", layers + 1)
    if isinstance(sliding, int):  # Every layer of this number has full attention.
        sliding = [number % sliding for number in range(1, min(layers, 2**16) + 1)]
    if before < 0 or not any(sliding):
        return {"sliding_window": None, "layer_types": None}
    kinds = None if all(sliding) else [SLIDING if each else FULL for each in sliding]
    return {"sliding_window": before + 1, "layer_types": kinds}
