"""Reads the `stages` of a config, and gives each stage the stack of layers that it stands for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from ...parallel_state.errors import Failure, Refusal
from .keys import at_line, shown
from .layers import ConfigLayer, Stack
from .recipe import Recipe
from .schema import TWINS
from .stored import STAGE_NAME
from .yaml_reader import MAX_DEPTH, Plain

MOST_STAGES = 64
_EXAMPLE = "[{name: base}, {name: long, data: {seq_len: 128K}}]"
_TAKEN_NAMES = ("checkpoints", "slurm", "ui")  # A run's folder has these.
# These count the steps or the samples of one stage, and so mean nothing in the next.
_NUMBERED = (("checkpoint", "rollback_to"), ("data", "skip_samples"))
_NOT_HANDED_ON = (*_NUMBERED, ("run", "stop_at_step"))
_FIXED = {
    "run.dir": "give it outside `stages`. Each stage gets a folder in it",
    "checkpoint.dir": "give it outside `stages`. Each stage gets a folder in it",
    "run.stage": "give it outside `stages`",
    "model.init": "only the first can have it. Each other starts from the one before",
}


@contextmanager
def naming(stage: str) -> Iterator[None]:
    """Puts the stage's name before any error's message."""
    try:
        yield
    except Failure as error:
        error.args = (f"stage {stage}: {error}",)
        raise


@dataclass
class _Stage:
    layer: ConfigLayer
    is_resolved: bool  # It has every key, as in a recipe that Ithaca stored, and takes none from before.
    changes: dict[int, ConfigLayer] = field(default_factory=dict)  # Later layers give them, each under its number.

    @property
    def layers(self) -> list[ConfigLayer]:
        return [self.layer, *self.changes.values()]


class Stages:
    """The stages lie on top of the file that lists them. Later files and the overrides go over all stages."""

    def __init__(self, stack: Stack) -> None:
        self.by_name: dict[str, _Stage] = {}
        self._layers, self._first_above = stack.layers, 0
        for number, layer in enumerate(stack.layers):
            for value, origin in layer.stages:
                if isinstance(value, Mapping):
                    self._change(value, origin, number)
                else:
                    self.by_name = _listed(value, origin)
                    is_resolved = any(stage.is_resolved for stage in self.by_name.values())
                    self._first_above = number if layer.is_explicit or is_resolved else number + 1
        if self.by_name:
            self._check_common_keys(stack)

    def stack(self, name: str, recipe: Recipe) -> Stack:
        """The recipe has the configs of all earlier stages."""
        before = recipe.stages
        stage, stack, previous = self.by_name[name], Stack(), next(reversed(before.values()), None)
        stack.layers += self._layers[: self._first_above]
        for earlier, config in () if stage.is_resolved else before.items():
            stack.layers += map(_handed_on, self.by_name[earlier].layers)
            if config.train.batch_schedule:  # The next stage goes on at the size that the ramp has reached.
                tokens = config.timetable().phases[-1][1] * config.data.seq_len
                stack.layers.append(ConfigLayer().add({"train": {"global_batch_tokens": tokens}}, f"stage {earlier}"))
        stack.layers.append(stage.layer)
        for number in range(self._first_above, len(self._layers)):
            stack.layers += filter(None, (self._layers[number], stage.changes.get(number)))
        link: dict[str, Any] = {"run": {"dir": os.path.join(recipe.dir, name)}}
        if recipe.checkpoint_dir:
            link["checkpoint"] = {"dir": os.path.join(recipe.checkpoint_dir, name)}
        if previous:
            link["model"] = {"init": previous.final_checkpoint, "init_keep": self.own(name, "model", "init_keep") or []}
            if stage.is_resolved:  # Its list is for these weights, although a later layer names them.
                link["model"]["override"] = self.own(name, "model", "override") or []
        stack.layers = deepcopy([*stack.layers, ConfigLayer().add(link, f"stage {name}")])  # Merging changes them.
        return stack

    def own(self, name: str, section: str, key: str) -> Any:
        """Returns the value that the stage itself gives a key, or None."""
        values = [layer.get(section, key) for layer in self.by_name[name].layers]
        return next((value for value in reversed(values) if value is not None), None)

    def replaced_keys(self, name: str) -> Iterator[str]:
        """Yields a note for each key of the stage that a later file or an override replaces."""
        stage = self.by_name[name]
        for section, keys in () if stage.is_resolved else stage.layer.values.items():
            for key in keys:
                twins = next((names for each, names in TWINS if each == section and key in names), (key,))
                above = self._layers[self._first_above :]
                origins = [layer.origins.get(f"{section}.{twin}") for layer in above for twin in twins]
                if key != "init_keep" and (origin := next(filter(None, reversed(origins)), None)):
                    yield f"stage {name}: its {section}.{key} gives way to {origin}, which holds for every stage"

    def _change(self, changes: Mapping[Any, Any], origin: str, number: int) -> None:
        for name, keys in changes.items():
            if str(name) not in self.by_name:
                known = f"the stages are {', '.join(self.by_name)}" if self.by_name else f"list them, as in {_EXAMPLE}"
                raise Refusal(f"{at_line(origin, name)}: stages has no stage {shown(name)} to change; {known}")
            stage, is_first = self.by_name[str(name)], str(name) == next(iter(self.by_name))
            with naming(name):
                _add(stage.changes.setdefault(number, ConfigLayer(is_explicit=True)), keys, origin, is_first)

    def _check_common_keys(self, stack: Stack) -> None:
        alone = [f"{section}.{key}" for section, key in _NUMBERED if stack.value(section, key)]
        starts_from_a_run = stack.value("model", "init") not in (None, "random", "pretrained")
        if stack.value("model", "init_keep") is not None and not starts_from_a_run:
            alone += ["model.init_keep"] * (not self._layers[stack.setter("model.init_keep")].describes_model)
        if alone:
            raise Refusal(
                f"{stack.origin(alone[0])}: {alone[0]} holds for one stage alone. Write it in that stage, or give "
                f"stages.NAME.{alone[0]}=...; the stages are {', '.join(self.by_name)}."
            )


def _listed(entries: Any, origin: str) -> dict[str, _Stage]:
    entries = [] if entries is None else entries
    if not isinstance(entries, list | tuple) or len(entries) > MOST_STAGES:
        raise Refusal(f"{origin}: stages takes a list of up to {MOST_STAGES} stages, such as {_EXAMPLE}")
    stages: dict[str, _Stage] = {}
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Mapping) or entry.get("name") is None:
            raise Refusal(f"{origin}: stage {number} needs a name beside its keys, as in {_EXAMPLE}")
        name, where = str(entry["name"]), at_line(origin, next(key for key in entry if key == "name"))
        if not STAGE_NAME.fullmatch(name) or name.lower() in _TAKEN_NAMES:
            raise Refusal(
                f"{where}: {shown(entry['name'])} cannot name a stage, since that names its folder. Use up to 64 "
                f"letters, digits, _ and -, with no - in front, and none of {', '.join(_TAKEN_NAMES)}."
            )
        if name.lower() in map(str.lower, stages):
            raise Refusal(f"{where}: two stages are named {name}; rename one")
        is_resolved = str(entry.get("resolved")).lower() == "true"
        keys = {key: value for key, value in entry.items() if key not in ("name", *["resolved"] * is_resolved)}
        stages[name] = _Stage(ConfigLayer(is_explicit=not is_resolved), is_resolved)
        with naming(name):
            _add(stages[name].layer, keys, origin, is_first=number == 1)
    return stages


def _add(layer: ConfigLayer, keys: Any, origin: str, is_first: bool) -> None:
    """A stage's keys stand for a command's overrides, so they may be dotted as those are."""
    if not isinstance(keys, Mapping):
        raise Refusal(f"{origin}: a stage takes keys, as in stages.NAME.optimizer.lr=1e-4, not {shown(keys)}")
    for dotted, value in keys.items():
        if dotted in ("extends", "stages"):
            raise Refusal(f"{at_line(origin, dotted)}: a stage cannot have `{dotted}`; write its keys in the stage")
        for part in reversed(str(dotted).split(".", MAX_DEPTH)):
            value = {_like(dotted, part): value}
        layer.add(value, origin)
    for key, where in layer.origins.items():
        if key in _FIXED and not (is_first and key == "model.init"):
            raise Refusal(f"{where}: {key} cannot be set in this stage; {_FIXED[key]}")
        if "." in key and key in keys and _is_nested(keys, key):
            raise Refusal(f"{where}: {key} is given twice; keep one")


def _like(key: Any, text: str) -> str:
    """Returns `text` with the line of `key`, which messages name."""
    if not isinstance(key, Plain):
        return text
    part = Plain(text)
    part.line = key.line
    return part


def _is_nested(keys: Any, dotted: str) -> bool:
    section, _, rest = dotted.partition(".")
    return isinstance(keys, Mapping) and section in keys and (not rest or _is_nested(keys[section], rest))


def _handed_on(layer: ConfigLayer) -> ConfigLayer:
    """The model's keys are no longer explicit, since the weights bring them."""
    values = deepcopy(layer.values)
    for section, key in _NOT_HANDED_ON:
        values.get(section, {}).pop(key, None)
    return ConfigLayer(values, layer.origins)
