"""A config is a stack of layers: files that extend one another, then the overrides. This reads and merges them."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from ...models.architecture import CONTEXT_KEYS, Architecture, spells_out
from ...models.hf_config import read_hf_config
from ...models.hf_fields import MOST_LAYERS
from ...parallel_state.errors import Refusal
from ...parallel_state.textfiles import read_text
from .keys import at_line, shown
from .model import ModelConfig
from .optimizer import OptimizerConfig
from .own_folder import in_its_own_folder
from .presets import PRESETS, find
from .revisions import keep_commits
from .schema import TWINS, Config
from .values import typed_section
from .yaml_reader import MAX_DEPTH, Plain, read_yaml

MAX_BYTES = 2**23
MAX_FILES = 256
MAX_EXTENDS_DEPTH = 32

_SECTION_HINTS = {"model": "for a preset write `extends: NAME`, or set model.hf", "optimizer": "set optimizer.name"}


@dataclass
class ConfigLayer:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # Each dotted key has its file and line, or its override.
    is_published: bool = False  # The layer is a `config.json`, or a preset's copy of one.
    is_explicit: bool = False  # The layer is the command line, or a stage.
    stages: list[tuple[Any, str]] = field(default_factory=list)  # These are its `stages` as given, with their origins.

    @property
    def describes_model(self) -> bool:
        return self.get("model", "hidden_size") is not None

    def add(self, data: Mapping[Any, Any], origin: str) -> "ConfigLayer":
        self.stages += [(data[name], at_line(origin, name)) for name in data if name == "stages"]
        data = {name: value for name, value in data.items() if name != "stages"}
        # A section whose keys are all commented out is null.
        given = {name: value for name, value in data.items() if value is not None or name not in Config.model_fields}
        values = typed_section(given, Config, "", origin)
        for name, section in values.items():
            if not isinstance(section, dict):
                hint = _SECTION_HINTS.get(name, "indent its keys")
                raise Refusal(f"{at_line(origin, name)}: {name} is a section of keys, not {shown(section)}; {hint}")
        self._record(values, "", origin)
        _merge(self.values, values)
        return self

    def _record(self, values: dict[str, Any], prefix: str, origin: str) -> None:
        for name, value in values.items():
            self.origins[f"{prefix}{name}"] = at_line(origin, name)
            if isinstance(value, dict):
                self._record(value, f"{prefix}{name}.", origin)

    def get(self, section: str, name: str) -> Any:
        return self.values.get(section, {}).get(name)


class Stack:
    """Layers, the earliest first. A file that several others extend counts once, where it first appears."""

    def __init__(self) -> None:
        self.layers: list[ConfigLayer] = []
        self._seen: set[Path] = set()

    def add_file(self, path: Path, chain: tuple[Path, ...] = ()) -> None:
        real = path.resolve()
        if real in chain:
            cycle = " -> ".join(map(str, (*chain[chain.index(real) :], real)))
            raise Refusal(f"`extends` goes round in a cycle: {cycle}; remove one link")
        if real in self._seen:
            return
        self._seen.add(real)
        if len(chain) >= MAX_EXTENDS_DEPTH or len(self._seen) > MAX_FILES:
            limits = f"{MAX_EXTENDS_DEPTH} levels or {MAX_FILES} files"
            raise Refusal(f"{path}: `extends` goes beyond the limit of {limits}; join some of the files")
        origin = f"preset {path.stem}" if path.parent == PRESETS else str(path)
        data = in_its_own_folder(read_yaml(read_text(path, MAX_BYTES), origin), path)
        if data is None and not chain:
            raise Refusal(f"{origin} is empty; the shortest config is `extends: tiny`")
        self.add_data({} if data is None else data, origin, path.parent, (*chain, real))
        self.layers[-1].is_published = path.parent == PRESETS and self.layers[-1].describes_model

    def add_data(self, data: Any, origin: str, folder: Path, chain: tuple[Path, ...] = ()) -> None:
        if not isinstance(data, Mapping):
            raise Refusal(f"{origin} must hold `key: value` pairs, such as `extends: tiny`, not {shown(data)}")
        parents = data.get("extends")
        for parent in parents if isinstance(parents, list | tuple) else [] if parents is None else [parents]:
            if not isinstance(parent, str | os.PathLike):
                raise Refusal(f"{origin}: extends takes a preset, a file or a list of them, not {shown(parent)}")
            self.add_file(find(str(parent), folder, f"{origin}: extends: "), chain)
        self.layers.append(ConfigLayer().add({name: data[name] for name in data if name != "extends"}, origin))

    def add_overrides(self, overrides: Sequence[str]) -> None:
        """They are one layer, so that `model.hf` among them keeps the others in whatever order they come."""
        layer = ConfigLayer(is_explicit=True)
        for override in overrides:
            # The value of slurm.environment may be a secret, also under a misspelt key.
            private = r"[\w.\s-]*env[\w.-]*|\s*slurm(?=\s*=)|\s*stages[\w.-]*(?=\s*=.*env)|.*--export"
            public = re.sub(rf"(?is)^({private})[^\w.-].*", r"\1=...", override)
            origin = f"override {shown(public)}"
            layer.add(_parse_override(override, origin), origin)
        self.layers.append(layer)

    def merged(self) -> dict[str, Any]:
        keep_commits([layer.values for layer in self.layers])
        self._take_architecture_from_hf()
        values: dict[str, Any] = {}
        for layer in self.layers:
            _drop_replaced(values, layer)
            _merge(values, layer.values)
        return values

    def setter(self, key: str) -> int:
        """Returns the number of the last layer that gives `key`, or -1."""
        return max((number for number, layer in enumerate(self.layers) if key in layer.origins), default=-1)

    def value(self, section: str, name: str) -> Any:
        """Returns what the last layer that gives a key gives it, or None."""
        return self.layers[self.setter(f"{section}.{name}")].get(section, name)

    def origin(self, key: str) -> str | None:
        return self.layers[number].origins[key] if (number := self.setter(key)) >= 0 else None

    def _take_architecture_from_hf(self) -> None:
        """The last `model.hf` replaces earlier architecture keys by a layer of its own, made from `config.json`."""
        *before, last = [number for number, layer in enumerate(self.layers) if layer.get("model", "hf")] or [-1]
        if last < 0 or not isinstance(source := self.layers[last].get("model", "hf"), str):
            return
        extension = ConfigLayer()  # What a recipe for a longer context changes in its model holds for a copy of it too.
        for number, layer in enumerate(self.layers[:last]):
            model = layer.values.get("model", {})
            if layer.describes_model:
                model.pop("override", None)
            taken = {
                name: model.pop(name) for name in Architecture.accepted_fields().keys() & model.keys() - {"sublayers"}
            }
            if number in before:  # What it says of its own model has overridden the recipe, and goes with that model.
                for name in taken:
                    extension.values.get("model", {}).pop(name, None)
                if not layer.is_published and taken.keys() & CONTEXT_KEYS:
                    _merge(extension.values, {"model": _extension_for_a_copy(taken, model["hf"], source)})
            elif before and number > before[0]:
                _merge(extension.values, {"model": {name: taken[name] for name in CONTEXT_KEYS if name in taken}})
        # Presets and resolved configs spell every key out, and so need neither the folder nor the hub.
        given = dict(ChainMap(*(layer.values.get("model", {}) for layer in self.layers[last:])))
        origin = self.layers[last].origins["model.hf"]
        self.layers.insert(last, extension)
        if not spells_out(given):
            try:
                fields = {name: value for name, value in read_hf_config(source).items() if name != "sublayers"}
            except Refusal as error:
                raise Refusal(f"{origin}: {error}") from error
            self.layers.insert(
                last, ConfigLayer(is_published=True).add({"model": fields}, f"the config.json of {source}")
            )


def _extension_for_a_copy(given: dict[str, Any], source: str, successor: str) -> dict[str, Any]:
    """Returns the context keys that `given` changes in the model `source`, if `successor` has that model's shapes."""
    try:
        published = new = read_hf_config(successor)
        with suppress(Refusal):  # The model may have moved, and `successor` be its new place.
            published = read_hf_config(str(source))
        old, changed, new = (Architecture.model_validate(keys) for keys in (published, published | given, new))
    except (Refusal, ValidationError):  # A fault that matters is refused when the layers are merged.
        return {}
    if changed.parameter_shapes() != new.parameter_shapes():
        return {}
    return {name: given[name] for name in CONTEXT_KEYS if getattr(changed, name) != getattr(old, name)}


def _parse_override(override: str, origin: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (equals and re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key)) or key.count(".") > MAX_DEPTH:
        raise Refusal(f"{origin} is not of the form key=value; write, for example, optimizer.lr=3e-4")
    if not text:
        raise Refusal(f"{origin} has no value; to clear the key, write {key}=null")
    if key.partition(".")[0] == "extends":
        raise Refusal(f"{origin}: extends belongs in a file; give that file as the config")
    # Only lists, mappings and quotes need the parser. It would cut a path at ` #` and take a glob for an alias.
    value: Any = Plain(text)
    if text[0] in "[{\"'!" or text in ("~", "null", "Null", "NULL"):
        value = read_yaml(text, origin)
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _drop_replaced(earlier: dict[str, Any], layer: ConfigLayer) -> None:
    """Takes out of `earlier` what `layer` replaces under another name."""
    for section, twins in TWINS:
        given = [name for name in reversed(twins) if layer.get(section, name) is not None]
        if len(given) > 1:
            one, other = (f"{section}.{name}={shown(layer.get(section, name))}" for name in given[:2])
            raise Refusal(f"{layer.origins[f'{section}.{given[0]}']}: {one} and {other} set the same thing; keep one")
        for name in twins[1:] if given else ():  # The first gives way by itself.
            earlier.get(section, {}).pop(name, None)

    for name, section in ("model", ModelConfig), ("optimizer", OptimizerConfig):
        old, new = earlier.get(name, {}), layer.values.get(name, {})
        with suppress(ValueError):  # A name that is not registered is refused later.
            before, after = section.fields_for(old), section.fields_for(old | new)
            for key in old.keys() & before.keys():  # What another class lacks goes, and so do the old one's defaults.
                default = to_jsonable_python(before[key].default, fallback=str)
                if key not in after or (after[key].default != before[key].default and old[key] == default):
                    del old[key]

    old, new = earlier.get("model", {}), layer.values.get("model", {})
    kinds, depth = old.get("layer_types"), new.get("num_hidden_layers")
    if "sliding_window" in new and new["sliding_window"] is None:
        old.pop("layer_types", None)
    elif isinstance(kinds, list) and kinds and isinstance(depth, int) and 0 < depth <= MOST_LAYERS:
        # A shallower model has the first layers. A deeper one goes on as it ended, unless its layers alternate.
        changes = sum(kinds[index] != kinds[index - 1] for index in range(1, len(kinds)))
        old["layer_types"] = (kinds + kinds[-1:] * depth if changes <= 1 else kinds)[:depth]


def _merge(into: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        old = into.get(name)
        if isinstance(value, dict):
            if not isinstance(old, dict) or _changes_rope_type(old, value):
                into[name] = {}
            _merge(into[name], value)
        elif not (value is True and isinstance(old, dict)):  # It is on already: keep its settings.
            into[name] = value


def _changes_rope_type(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return "rope_type" in old and "rope_type" in new and old["rope_type"] != new["rope_type"]
