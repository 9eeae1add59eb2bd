"""Which of a config's keys hold against the weights that it starts from. Where a key was written decides that."""

from ...models.architecture import CONTEXT_KEYS, Architecture
from .layers import ConfigLayer, Stack


def precedence(stack: Stack) -> dict[str, list[str]]:
    """Works out `model.override` and `model.inherit`, through which a resolved config means what its layers meant."""
    choice = max(_chooses_weights(stack, "model", "init"), _chooses_weights(stack, "eval", "weights"))
    override, inherit = [], []
    for name, section in (dict.fromkeys(Architecture.accepted_fields(), "model") | {"tokenizer": "data"}).items():
        number, layer = _last(stack, section, name)
        # A file that gives the shapes describes a model, and may be older than the weights that it is used with.
        is_beside_choice = 0 <= choice <= number and not layer.describes_model
        if name == "tokenizer" and _last(stack, "model", "init")[1].get("model", "init") == "pretrained":
            is_beside_choice = number >= _last(stack, "model", "hf")[0] and not layer.describes_model
        if layer.is_explicit or is_beside_choice:
            override.append(name)
        elif name in CONTEXT_KEYS and (number < 0 or layer.is_published or name in _listed(layer, "inherit")):
            inherit.append(name)
    number, layer = _last(stack, "model", "override")
    if number >= choice or not layer.describes_model:  # A resolved config's list was for other weights.
        override += _listed(layer, "override")
    number, layer = _last(stack, "model", "inherit")
    if not layer.describes_model:
        inherit += _listed(layer, "inherit")
    return {
        "override": list(dict.fromkeys(override)),
        "inherit": [name for name in dict.fromkeys(inherit) if name not in override],
    }


def _last(stack: Stack, section: str, name: str) -> tuple[int, ConfigLayer]:
    givers = [(number, layer) for number, layer in enumerate(stack.layers) if name in layer.values.get(section, {})]
    return givers[-1] if givers else (-1, ConfigLayer())


def _chooses_weights(stack: Stack, section: str, name: str) -> int:
    """Returns the number of the layer that names a run or a checkpoint there, or -1."""
    number, layer = _last(stack, section, name)
    return -1 if layer.get(section, name) in (None, "random", "pretrained", "init") else number


def _listed(layer: ConfigLayer, name: str) -> list[str]:
    return [str(entry) for entry in layer.get("model", name) or []]
