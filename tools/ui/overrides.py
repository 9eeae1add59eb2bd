"""Reads the overrides that are typed into the page, and writes a picked layout among them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ...engine.config.keys import Accepts, all_keys
from ...engine.config.layers import Stack
from ...engine.config.schema import Config, ParallelConfig
from ...parallel_state.errors import Refusal

# The page takes only these keys of free text. None names a file that the server or the job would write.
_TEXT_KEYS = {
    f"{section}.{key}"
    for section, keys in {
        "model": "hf init override inherit model_type sublayers sliding_window_pattern",
        "data": "train valid tokenizer bos eos chat.template chat.variables",
        "train": "batch_schedule",
        "optimizer": "name schedule groups",
        "lora": "targets",
        "eval": "tasks",
        "checkpoint": "rollback_to",
        "log.wandb": "project entity name",
        "slurm": "partition account name time memory modules container mounts",
    }.items()
    for key in keys.split()
}
_LAYOUT_KEYS = ("parallel", "train.micro_batch")


class Overrides:
    """Stages are named by `stage`, which is empty for a config that has none."""

    def __init__(self, text: str) -> None:
        self.words, stack = split(text), Stack()
        stack.add_overrides(self.words)
        self.keys = set(stack.layers[0].origins)  # These hold for every stage.
        self.stage_keys: dict[str, set[str]] = {}
        for stages, _ in stack.layers[0].stages:
            for name, keys in _by_name(stages):
                self.stage_keys.setdefault(name, set()).update(_dotted(keys))
        for key, info in all_keys():
            if self.gives(key) and key not in _TEXT_KEYS and _takes_text(info.annotation):
                raise Refusal(
                    f"{key} cannot be typed here, since it could reach outside the runs' folder. Put it in a YAML."
                )

    def gives(self, key: str, stage: str | None = None) -> bool:
        """Without a `stage`, a key of any stage counts."""
        given = self.stage_keys.values() if stage is None else [self.stage_keys.get(stage, set())]
        return any(key in keys for keys in (self.keys, *given))

    def gives_layout(self, stage: str) -> bool:
        return any(self.gives(key, stage) for key in _LAYOUT_KEYS)

    def without_layout(self, stage: str) -> str:
        starts = tuple(f"{_prefix(stage)}{key}{sign}" for key in _LAYOUT_KEYS for sign in ".=")
        return "\n".join(shlex.quote(word) for word in self.words if not word.replace(" ", "").startswith(starts))

    def with_layout(self, stage: str, picked: Config, own: Config) -> str:
        """Returns the text in which the layout of `picked` replaces any other. `own` is the config without either."""
        new, old, default = (each.model_dump() for each in (picked.parallel, own.parallel, ParallelConfig()))
        keys = [key for key in new if not new[key] == old[key] == default[key]] or ["sp"]
        if stage:  # It names every axis, or it would inherit what is later picked for the stages before it.
            keys = list(dict.fromkeys(["tp", "sp", "ring", "pp", "ep", "replicas", *keys]))
        values = {key: "null" if new[key] is None else str(new[key]).lower() for key in keys}
        words = [f"parallel.{key}={value}" for key, value in values.items()]
        if stage:
            words = [f"parallel={{{', '.join(f'{key}: {value}' for key, value in values.items())}}}"]
        if stage or not picked.train.micro_batch == own.train.micro_batch == 1:
            words.append(f"train.micro_batch={picked.train.micro_batch}")
        return "\n".join([self.without_layout(stage), *(shlex.quote(_prefix(stage) + word) for word in words)]).strip()


def split(text: str, separators: str = "") -> list[str]:
    """Splits the text as a shell does, and also at the `separators` that stand outside quotes."""
    words = shlex.shlex(text, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = words.whitespace + separators, True, ""
    try:
        return list(words)
    except ValueError as error:
        raise Refusal(f"{error}. Write it as on a command line, with quotes around what has spaces.") from None


def _prefix(stage: str) -> str:
    return f"stages.{stage}." if stage else ""


def _by_name(stages: Any) -> list[tuple[str, Any]]:
    """The loader refuses any other form of `stages`."""
    if isinstance(stages, Mapping):
        return [(str(name), keys) for name, keys in stages.items()]
    listed = stages if isinstance(stages, list) else []
    return [(str(stage.get("name")), stage) for stage in listed if isinstance(stage, Mapping)]


def _dotted(values: Any, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields each key, and the sections around it. A stage's keys may be dotted already."""
    for name, value in values.items() if isinstance(values, Mapping) else ():
        parts = (*parents, *str(name).split("."))
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        yield from _dotted(value, parts)


def _takes_text(annotation: Any) -> bool:
    accepts = Accepts.of(annotation)
    return bool(accepts.types & {str, dict}) or any(
        Accepts.of(item).section or _takes_text(item) for item in accepts.items
    )
