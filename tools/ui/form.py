"""Turns the page's form into a config. Unlike the command line, it may not read or write wherever it likes."""

import json
import os
import shlex
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...engine.config.keys import Accepts, all_keys, shown
from ...engine.config.layers import Stack
from ...engine.config.load import load_config
from ...engine.config.presets import preset_names
from ...engine.config.schema import Config
from ...engine.plan.estimate import Cluster, changed
from ...engine.plan.hardware import built_in_names, load_hardware
from ...engine.plan.resolve import cluster_for
from ...parallel_state.errors import Refusal
from .folder import MAX_DEPTH, RunsFolder

MAX_RANKS = 2**14
# The page takes only these keys of free text. Their paths are the job's inputs, which the server never opens.
_TEXT_KEYS = {
    *("model.hf", "model.init", "data.train", "data.valid", "data.tokenizer", "data.chat.template"),
    *("data.bos", "data.eos", "model.override"),
    *("data.chat.variables", "checkpoint.rollback_to", "log.wandb.project", "log.wandb.entity", "log.wandb.name"),
    *(f"slurm.{key}" for key in ("partition", "account", "name", "time", "memory", "modules", "container", "mounts")),
}
_FIELDS = {"data.seq_len": "Context length", "slurm.nodes": "GPUs", "train.device": "Hardware"}


class Invalid(Refusal):
    """The page shows this refusal beside one of its fields."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise error if isinstance(error, Invalid) else Invalid(field, str(error)) from None


class PlanForm(BaseModel, frozen=True):
    preset: str
    seq_len: str
    hardware: str
    ranks: int
    data: str = ""  # It has paths, as on a command line.
    overrides: str = ""  # It has `key=value` words, likewise.
    layout: str = ""  # It has the overrides of the ranked layout that was picked.

    def load(self, folder: RunsFolder) -> tuple[Config, Cluster]:
        for field, names in (("preset", preset_names()), ("hardware", built_in_names())):
            if getattr(self, field) not in names:
                raise Invalid(field, f"{shown(getattr(self, field))} is not one of {', '.join(names)}")
        if not 1 <= self.ranks <= MAX_RANKS:
            raise Invalid("ranks", f"The page plans for 1 to {MAX_RANKS:,} ranks, not {self.ranks:,}.")
        with blaming("data"):
            paths = _words(self.data)
        with blaming("overrides"):
            overrides = checked_overrides(self.overrides, folder, _FIELDS) + checked_overrides(self.layout, folder)
        hardware = load_hardware(self.hardware)
        own = [f"slurm.ranks_per_node={min(self.ranks, hardware.devices_per_node)}", f"data.seq_len={self.seq_len}"]
        own += [f"data.train={json.dumps(paths, ensure_ascii=False)}"] * bool(paths)
        try:
            config = load_config(preset_path(self.preset), [*own, *overrides])
        except Refusal as error:
            raise Invalid("seq_len" if "data.seq_len=" in str(error) else "overrides", str(error)) from None
        per_node = min(self.ranks, config.slurm.ranks_per_node)
        if self.ranks % per_node:
            fewer = self.ranks - self.ranks % per_node
            advice = f"Take {fewer:,} or {fewer + per_node:,}, or set slurm.ranks_per_node below."
            raise Invalid("ranks", f"{self.ranks:,} ranks do not fill whole nodes of {per_node}. {advice}")
        if per_node > hardware.devices_per_node:
            raise Invalid("overrides", f"slurm.ranks_per_node={per_node}, but a node has {hardware.devices_per_node}.")
        slurm = {"nodes": self.ranks // per_node, "ranks_per_node": per_node, "hardware": self.hardware}
        config = changed(config, slurm=slurm, train={"device": hardware.device})
        return config, cluster_for(config, self.ranks, self.hardware)


def preset_path(name: str) -> Path:
    """Given only the name, the loader would prefer a file in the working directory."""
    return Path(str(resources.files("ithaca.configs") / f"{name}.yaml"))


def checked_overrides(text: str, folder: RunsFolder, fields: Container[str] = ()) -> list[str]:
    """Any key of free text could be a path, so one that is not listed above is refused."""
    overrides, stack = _words(text), Stack()
    stack.add_overrides(overrides)
    layer = stack.layers[0]
    if layer.stages:
        raise Refusal(
            "stages cannot be set from the page. Download the YAML, add them, and start it by the command line."
        )
    for key, info in all_keys():
        if key in layer.origins and key in fields:
            raise Refusal(f"{key} follows from the field {_FIELDS[key]}. Set it there.")
        if key in layer.origins and key not in _TEXT_KEYS and _takes_text(info.annotation):
            raise Refusal(
                f"{key} cannot be set from the page, since it could reach outside the runs' folder. "
                "Download the YAML, add the key, and start it from the command line."
            )
    if isinstance(model := layer.get("model", "hf"), str):  # Loading a config opens only this file.
        path = Path(os.path.expanduser(model))
        home = path.parent if os.path.isfile(path) else path
        if not (os.path.exists(path) and folder.contains(path) and folder.contains(home / "config.json")):
            raise Refusal(
                f"model.hf={shown(model)} is not in {folder.root}, and the page reads nothing else, not even the "
                "hub. Take a preset, download the model into that folder, or give the key on the command line."
            )
    return overrides


def new_run(folder: RunsFolder, name: str) -> Path:
    parts = name.split("/")
    plain = all(part and not part.startswith(".") and len(part.encode(errors="replace")) < 256 for part in parts)
    if not (plain and name.isprintable() and len(parts) <= MAX_DEPTH and folder.contains(folder.root / name)):
        raise Invalid("name", f"{shown(name)} is not the name of a folder in {folder.root}. Try sweep/lr-3e-4.")
    return Path(os.path.realpath(folder.root / name))


def _takes_text(annotation: Any) -> bool:
    accepts = Accepts.of(annotation)
    return bool(accepts.types & {str, dict}) or any(
        Accepts.of(item).section or _takes_text(item) for item in accepts.items
    )


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise Refusal(f"{error}. Write it as on a command line, with quotes around what has spaces.") from None
