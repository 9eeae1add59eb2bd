"""The fields of a Hugging Face `config.json` that families share, read as Transformers reads them."""

import json
import reprlib
from collections.abc import Callable
from typing import Any

from .rope import KEYS_OF_TYPE, RopeScaling

FULL, SLIDING = "full_attention", "sliding_attention"
MOST_LAYERS = 4096

# Fields that ask for mathematics that Ithaca lacks, and the values besides null at which they ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (),
    "attention_dropout": (0,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "auto_map": ({},),
    "clip_qkv": (),
    "dual_chunk_attention_config": ({},),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "moe_layer_freq": (1,),
    "n_routed_experts": (0,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({}, []),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "router_jitter_noise": (0,),
    "scoring_func": (),
    "shared_expert_intermediate_size": (0,),
    "topk_method": (),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
}
# Released configs have these among RoPE's settings, and Transformers computes without them.
_IGNORED_ROPE_KEYS = {"attn_factor", "extrapolation_factor", "finetuned"}


class Editable(ValueError):
    """A fault that an edit of the file mends."""


def read(given: dict[str, Any], defaults: dict[str, Any], flags: set[str]) -> dict[str, Any]:
    """Reads the keys that `defaults` has. Transformers ignores the others, but some show a model to be another."""
    for name, neutral in _UNSUPPORTED.items():
        if name not in defaults and given.get(name) is not None and given[name] not in neutral:
            raise Editable(
                f"{name}={reprlib.repr(given[name])} changes what the model computes, and Ithaca does not have it; "
                "to train without it, remove it"
            )
    fields = {name: given.get(name, default) for name, default in defaults.items()}
    for name, value in fields.items():
        if isinstance(value, bool) and name not in flags:
            raise ValueError(f"{name} cannot be {json.dumps(value)}")
    if fields["hidden_act"] == "swish":
        fields["hidden_act"] = "silu"
    hidden, heads = fields["hidden_size"], fields["num_attention_heads"]
    if fields["head_dim"] is None and isinstance(hidden, int) and isinstance(heads, int) and heads and hidden % heads:
        fields["head_dim"] = hidden // heads
    return fields | read_rope(given, fields["rope_theta"], fields["max_position_embeddings"])


def layer_types(fields: dict[str, Any], slides: Callable[[int], Any]) -> Any:
    """Returns the types that `fields` give, or else those that Transformers fills in."""
    layers = fields["num_hidden_layers"]
    if fields.get("layer_types") is None and isinstance(layers, int) and layers <= MOST_LAYERS:
        return [SLIDING if slides(index) else FULL for index in range(layers)]
    return fields.get("layer_types")


def read_rope(given: dict[str, Any], default_theta: float, max_positions: Any) -> dict[str, Any]:
    name = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = given.get(name) or {}
    if not isinstance(rope, dict):
        raise ValueError(f"{name}={reprlib.repr(rope)} must be an object")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in KEYS_OF_TYPE:
        raise Editable(f"{name}: rope_type={reprlib.repr(kind)} is not one of {', '.join(KEYS_OF_TYPE)}")
    harmless = {*RopeScaling.model_fields, "type", "rope_theta", *_IGNORED_ROPE_KEYS}
    for key, value in rope.items():
        if key not in harmless and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise Editable(f"{name}: Ithaca does not have {key}={reprlib.repr(value)}; to train without it, remove it")

    theta = rope.get("rope_theta", given.get("rope_theta", default_theta))
    newer = given.get("rope_parameters")
    if isinstance(newer, dict) and newer.get("rope_theta", theta) != theta:
        raise Editable(
            f"rope_scaling hides rope_parameters, so rope_theta would be {theta}, not {newer['rope_theta']}; "
            "move the scaling into rope_parameters"
        )
    if kind == "default":
        return {"rope_theta": theta, "rope_scaling": None}

    scaling = {key: value for key, value in rope.items() if key in KEYS_OF_TYPE[kind] and value is not None}
    if kind in ("yarn", "llama3"):
        key = "original_max_position_embeddings"
        original = scaling[key] = given.get(key) or scaling.get(key, max_positions)
        if kind == "yarn" and isinstance(max_positions, int) and isinstance(original, int) and original > 0:
            scaling.setdefault("factor", max_positions / original)
        if kind == "yarn" and rope.get("truncate", True) is None:
            scaling["truncate"] = False
    return {"rope_theta": theta, "rope_scaling": {"rope_type": kind} | scaling}


def write_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Writes RoPE's settings in the spellings of Transformers 4 and of 5."""
    theta, length = values["rope_theta"], values["max_position_embeddings"]
    scaling = {key: value for key, value in (values["rope_scaling"] or {}).items() if value is not None}
    if scaling.get("rope_type") in ("yarn", "llama3"):
        scaling.setdefault("original_max_position_embeddings", length)
    if scaling.get("rope_type") == "yarn":  # Some releases of Transformers 4 take the factor from the lengths.
        length = round(scaling["factor"] * scaling["original_max_position_embeddings"])
    parameters = (scaling or {"rope_type": "default"}) | {"rope_theta": theta}
    return {"rope_parameters": parameters, "rope_scaling": scaling or None, "max_position_embeddings": length}


def check_whole_heads(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers demands this of some families, even where `head_dim` is given."""
    if config["hidden_size"] % config["num_attention_heads"]:
        raise ValueError("num_attention_heads does not divide hidden_size")
    return config
