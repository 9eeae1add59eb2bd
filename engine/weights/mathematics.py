"""Which architecture a run computes with, when its config and its weights disagree."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ...models.architecture import ROPE_KEYS, WINDOW_KEYS, Architecture
from ...models.spec import EMBEDDING, HEAD
from ...parallel_state.errors import Refusal
from ..config.difference import changed_line
from ..config.model import ModelConfig

if TYPE_CHECKING:  # It imports torch, which a recipe's plan does without.
    from .model_record import ModelRecord

# These keys of every family decide what the stored tensors mean.
SHAPES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES += ("num_key_value_heads", "head_dim", "tie_word_embeddings", "attention_bias", "mlp_bias")


def mathematics(model: Architecture) -> dict[str, Any]:
    """Every other key goes with the weights, so that those of a new family do so without being listed."""
    return {key: getattr(model, key) for key in model.family_keys if key not in (*SHAPES, "initializer_range")}


def check_same_shapes(model: ModelConfig, trained: Architecture, name: str, way_out: str, may_grow: bool) -> None:
    """`name` says where the weights are. Unless they are the run's own, they `may_grow` a larger vocabulary."""

    def refusal(key: str) -> Refusal:
        new, old = (each.model_dump().get(key) or _resolved(each, key) for each in (model, trained))
        return Refusal(f"model.{key} is {new}, but {name} was trained with {old}. {way_out}")

    for key in SHAPES:
        if _resolved(trained, key) == _resolved(model, key):
            continue
        if key == "vocab_size" and model.vocab_size > trained.vocab_size:
            if may_grow and model.grow_vocab:
                continue
            way_out = "To add tokens, start a new stage with model.grow_vocab=mean."
        elif key == "vocab_size":  # An earlier stage may have added tokens, which its recipe's base does not know.
            way_out = f"A model cannot lose tokens: set model.vocab_size={trained.vocab_size}."
        # A family may take the width of its heads from keys of its own.
        raise refusal((key == "head_dim" and _reshaping_key(trained, model)) or key)
    if _tensors(model) != _tensors(trained):
        if key := _reshaping_key(trained, model):
            raise refusal(key)
        raise Refusal(f"`model` has other tensors than {name} was trained with. {way_out}")


def _reshaping_key(trained: Architecture, model: Architecture) -> str | None:
    shared = {key: value for key, value in mathematics(model).items() if key in trained.family_keys}
    return next((key for key, value in shared.items() if _reshapes(trained, key, value)), None)


def _reshapes(model: Architecture, key: str, value: Any) -> bool:
    """A value may not go with the other keys, as fewer experts than a token picks. Its tensors are known even so."""
    for change in (lambda: model.replace(**{key: value}), lambda: model.model_copy(update={key: value})):
        with suppress(ValueError):
            return _tensors(change()) != _tensors(model)
    return False


def _resolved(model: Architecture, key: str) -> Any:
    """Two of the shapes may be left out, and then follow from the others."""
    return getattr(model, {"num_key_value_heads": "kv_heads", "head_dim": "head_size"}.get(key, key))


def _tensors(model: Architecture) -> tuple[Any, ...]:
    """Returns the shapes and the heads of the layers."""
    shapes = {name: shape for name, shape in model.parameter_shapes().items() if name not in (EMBEDDING, HEAD)}
    return shapes, [layer.mixer.heads for layer in model.spec.layers]


def continued(
    model: ModelConfig, trained: Architecture, record: "ModelRecord", seq_len: int, last_seq_len: int, trains: bool
) -> ModelConfig:
    """Gives `model` the mathematics of `trained`, but for what it overrides, and for its context if that is longer."""
    explicit = {key for key in model.override if getattr(model, key, None) != getattr(trained, key, None)}
    if seq_len < last_seq_len and explicit.isdisjoint(ROPE_KEYS):
        trained = trained.at_length(last_seq_len)
    theirs = {key: value for key, value in mathematics(trained).items() if key not in explicit}
    kept = recipe = model.model_copy(update=theirs)
    for keys in ROPE_KEYS, WINDOW_KEYS:
        stated = _values(model, set(keys) - explicit - set(model.inherit))
        # A config that states what the weights have left behind is older than they are.
        if not any(stated.items() <= earlier.items() for earlier in record.earlier_contexts):
            recipe = recipe.model_copy(update={key: getattr(model, key) for key in stated})

    def context_length(candidate: ModelConfig, length: int) -> tuple[float, int, int]:
        return candidate.rope_stretch(seq_len), candidate.max_position_embeddings, length

    extends = context_length(recipe, seq_len) > context_length(kept, record.trained_length)
    chosen = recipe if extends and (trains or seq_len > record.trained_length) else kept
    try:
        return chosen.replace(layer_types=chosen.layer_types if chosen.sliding_window else None)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise Refusal(f"`model` does not go with what its weights were trained with: {cause}") from None


def left_behind(trained: Architecture, model: Architecture) -> list[dict[str, Any]]:
    """Returns the settings of the context that the weights had, and that `model` replaces."""
    return [old for keys in (ROPE_KEYS, WINDOW_KEYS) if (old := _values(trained, keys)) != _values(model, keys)]


def changed_notes(trained: Architecture, model: Architecture) -> list[str]:
    keys = [*mathematics(model), "vocab_size", "num_hidden_layers"]
    return [changed_line(f"model.{key}", old, new) for key, old, new in _differences(trained, model, keys)]


def kept_notes(given: Architecture, model: Architecture, name: str) -> list[str]:
    lines = [
        f"kept: model.{key}: {json.dumps(value)}, as in {name}, and not the config's {json.dumps(unused)}"
        for key, unused, value in _differences(given, model, mathematics(model))
    ]
    advice = "To change what was kept, give its key on the command line, or list it in model.override."
    return [*lines, advice] if lines else []


def _differences(old: Architecture, new: Architecture, keys: Iterable[str]) -> list[tuple[str, Any, Any]]:
    before, after = (model.model_dump(mode="json", exclude_none=True) for model in (old, new))
    return [(key, before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)]


def _values(model: Architecture, keys: Iterable[str]) -> dict[str, Any]:
    return model.model_dump(mode="json", include=set(keys))
