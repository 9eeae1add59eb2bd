"""Which architecture a run computes with, when its config and its weights disagree."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from ...models.architecture import ROPE_KEYS, WINDOW_KEYS, Architecture
from ...models.hf_weights import EMBEDDING, HEAD
from ...parallel_state.errors import Refusal
from ..config.schema import ModelConfig
from .model_record import ModelRecord

# These decide what the stored tensors mean. Each is an attribute, with the key that a message names for it.
SHAPES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "tie_word_embeddings": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "qkv_bias": "model_type",
    "qk_norm": "model_type",
}
# Every other key goes with the weights, so that those of a new family do so without being listed.
MATHEMATICS = [
    "model_type",
    *(key for key in Architecture.model_fields if key not in (*SHAPES.values(), "initializer_range")),
]


def check_same_shapes(model: ModelConfig, trained: Architecture, name: str, way_out: str, may_grow: bool) -> None:
    """`name` says where the weights are. Unless they are the run's own, they `may_grow` a larger vocabulary."""
    for attribute, key in SHAPES.items():
        if getattr(trained, attribute) == getattr(model, attribute):
            continue
        if key == "vocab_size" and model.vocab_size > trained.vocab_size:
            if may_grow and model.grow_vocab and "optimizer" not in model.init_keep:
                continue
            way_out = "To add tokens, start a new stage with model.grow_vocab=mean and without AdamW's state."
        old, new = (getattr(each, key if key == "model_type" else attribute) for each in (trained, model))
        raise Refusal(f"model.{key} is {new}, but {name} was trained with {old}. {way_out}")
    differing = model.parameter_shapes().items() ^ trained.parameter_shapes().items()  # by a key that is not listed
    if tensor := min({tensor for tensor, _ in differing} - {EMBEDDING, HEAD}, default=None):
        raise Refusal(f"`model` gives {tensor} another shape than {name} was trained with. {way_out}")


def continued(
    model: ModelConfig, trained: Architecture, record: ModelRecord, seq_len: int, last_seq_len: int, trains: bool
) -> ModelConfig:
    """`model` with the mathematics of `trained`, but for what it overrides, and for its context if that is longer."""
    explicit = {key for key in model.override if getattr(model, key, None) != getattr(trained, key, None)}
    if seq_len < last_seq_len and explicit.isdisjoint(ROPE_KEYS):
        trained = trained.at_length(last_seq_len)
    theirs = {key: getattr(trained, key) for key in MATHEMATICS if key not in explicit}
    kept = recipe = model.model_copy(update=theirs)
    for keys in ROPE_KEYS, WINDOW_KEYS:
        stated = _values(model, set(keys) - explicit - set(model.inherit))
        # A config that states what the weights have left behind is older than they are.
        if not any(stated.items() <= earlier.items() for earlier in record.earlier_contexts):
            recipe = recipe.model_copy(update={key: getattr(model, key) for key in stated})

    def reach(candidate: ModelConfig, length: int) -> tuple[float, int, int]:
        return candidate.rope_stretch(seq_len), candidate.max_position_embeddings, length

    extends = reach(recipe, seq_len) > reach(kept, record.trained_length)
    chosen = recipe if extends and (trains or seq_len > record.trained_length) else kept
    try:
        return ModelConfig.model_validate(
            chosen.model_dump() | ({} if chosen.sliding_window else {"layer_types": None})
        )
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise Refusal(f"`model` does not go with what its weights were trained with: {cause}") from None


def left_behind(trained: Architecture, model: Architecture) -> list[dict[str, Any]]:
    """The settings of the context that the weights had, and that `model` replaces."""
    return [old for keys in (ROPE_KEYS, WINDOW_KEYS) if (old := _values(trained, keys)) != _values(model, keys)]


def _values(model: Architecture, keys: Iterable[str]) -> dict[str, Any]:
    return model.model_dump(mode="json", include=set(keys))
