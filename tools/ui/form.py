"""Turns the plan's form into a job. A field that is empty leaves the config's own value."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from ...engine.config.keys import shown
from ...engine.config.numbers import Length
from ...engine.config.presets import preset_names
from ...engine.config.schema import Config
from ...engine.plan.estimate import changed
from ...engine.plan.flops import parameter_count
from ...engine.plan.hardware import built_in_names, load_hardware
from ...models.hf_config import read_hf_config
from ...parallel_state.errors import Refusal
from .folder import MAX_DEPTH, RunsFolder
from .job import Job, in_stage
from .overrides import Overrides, split
from .wording import Invalid, blaming

MAX_RANKS = 2**14
SMALL_MODEL = 10**7  # With fewer parameters, a model is planned for the CPU.
OWN_MODEL, OWN_FILE = "hf", "yaml"  # These stand in the place of a preset's name.
_LENGTH = TypeAdapter(Length)


class PlanForm(BaseModel, frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True):
    preset: str
    model: str = ""  # It is a Hugging Face folder or hub id, for `OWN_MODEL`.
    file: str = ""  # It is a YAML file, for `OWN_FILE`.
    seq_len: str = ""
    ranks: str = ""
    hardware: str = ""
    data: str = ""  # It has paths, as on a command line.
    overrides: str = ""  # It has `key=value` words, likewise.
    name: str = ""

    @property
    def run_name(self) -> str:
        own = {OWN_MODEL: Path(self.model).name, OWN_FILE: Path(self.file).stem}
        return self.name or own.get(self.preset, self.preset).lstrip(".") or "run"

    def typed(self) -> Overrides:
        """A key that a field sets too is refused, since one of the two would be shown and have no effect."""
        with blaming("overrides"):
            typed = Overrides(self.overrides)
        fields = {
            "data.seq_len": ("Context length", self.seq_len),
            "data.train": ("Training data", self.data),
            "slurm.nodes": ("GPUs", self.ranks),
            "model.hf": ("Hub id or folder", self.preset == OWN_MODEL),
            "train.device": ("Hardware", True),
        }
        for key, (label, is_set) in fields.items():
            if is_set and typed.gives(key):
                raise Invalid("overrides", f"{key} follows from the field {label}. Set it there.")
        return typed

    def load(self, folder: RunsFolder) -> tuple[Job, list[str]]:
        """Returns the job, and notes on what the form has changed in it besides."""
        source, typed = self._source(folder), self.typed()
        fields = {"run.dir": str(new_run(folder, self.run_name))}
        if self.preset == OWN_MODEL:
            fields["model.hf"] = self.model
        with blaming("data"):
            paths = split(self.data, ",")
        words = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
        # A file that loads by itself is not at fault.
        with blaming("file" if self.preset == OWN_FILE and not _stages(source, words) else "overrides"):
            words += [f"data.train={json.dumps(paths, ensure_ascii=False)}"] * bool(paths) + typed.words
            batches = {}
            if self.seq_len:
                batches = dict(_whole_batches(source, words, self._length(), typed))
                words += [*batches, f"data.seq_len={self._length()}"]
            job = Job.load(source, words)
        if job.recipe and job.recipe.chosen != list(job.stages):
            raise Invalid("file", "The page launches all stages of a recipe. Remove run.stage from the file.")
        stages = {}
        for name, config in job.stages.items():
            with in_stage(name):
                stages[name] = self._on_its_nodes(config, typed.gives("slurm.ranks_per_node"))
        return replace(job, stages=stages), [*batches.values(), *(job.recipe.notes if job.recipe else ())]

    def _source(self, folder: RunsFolder) -> Path:
        if self.preset == OWN_MODEL:
            if not self.model:
                raise Invalid("model", "Give a hub id, such as HuggingFaceTB/SmolLM2-135M, or a model's folder.")
            try:
                read_hf_config(self.model)
            except Refusal as error:
                raise Invalid("model", str(error).removeprefix("model.hf: ")) from None
            return Path(__file__).with_name("pretrained.yaml")
        if self.preset == OWN_FILE:
            return _own_file(self.file, folder)
        if self.preset not in preset_names():
            raise Invalid("preset", f"There is no preset {shown(self.preset)}. Pick one from the list.")
        return preset_path(self.preset)

    def _length(self) -> int:
        try:
            return _LENGTH.validate_python(_without_separators(self.seq_len))
        except ValidationError:
            advice = "Write a number of tokens up to 1024M, such as 8192, 96K or 131,072."
            raise Invalid("seq_len", f"{shown(self.seq_len)} is not a length. {advice}") from None

    def _on_its_nodes(self, config: Config, per_node_is_typed: bool) -> Config:
        """Returns the config with its hardware and its ranks spelled out."""
        slurm, is_small = config.slurm, parameter_count(config.model.spec) < SMALL_MODEL
        if self.hardware and self.hardware not in built_in_names():
            raise Invalid("hardware", f"There is no hardware {shown(self.hardware)}. Pick one from the list.")
        on_cpu = config.train.device == "cpu" or (is_small and config.train.device == "auto")
        name = self.hardware or (slurm.hardware if slurm.hardware != "auto" else "cpu" if on_cpu else "h100")
        with blaming("hardware"):
            hardware = load_hardware(name)
        has_nodes = bool({"nodes", "ranks_per_node"} & slurm.model_fields_set)
        ranks = slurm.ranks if has_nodes or not is_small else 2
        if self.ranks:
            number = _without_separators(self.ranks)
            if not (re.fullmatch("[0-9]{1,5}", number) and 1 <= (ranks := int(number)) <= MAX_RANKS):
                raise Invalid("ranks", f"{shown(self.ranks)} is not a whole number from 1 to {MAX_RANKS:,}.")
        # A config for part of one node says nothing of how full its nodes would be.
        is_given = per_node_is_typed or (has_nodes and slurm.nodes > 1)
        per_node = min(ranks, hardware.devices_per_node, slurm.ranks_per_node if is_given else ranks)
        if per_node_is_typed and slurm.ranks_per_node > hardware.devices_per_node:
            too_many = f"slurm.ranks_per_node={slurm.ranks_per_node}, but a node has {hardware.devices_per_node}."
            raise Invalid("overrides", too_many)
        if ranks % per_node:
            fewer = ranks - ranks % per_node
            advice = f"Take {fewer:,} or {fewer + per_node:,}, or set slurm.ranks_per_node under Overrides."
            raise Invalid("ranks", f"{ranks:,} do not fill whole nodes of {per_node}. {advice}")
        nodes = {"nodes": ranks // per_node, "ranks_per_node": per_node, "hardware": name}
        return changed(config, slurm=nodes, train={"device": hardware.device})


def preset_path(name: str) -> Path:
    """Given only the name, the loader would prefer a file in the working directory."""
    return Path(str(resources.files("ithaca.configs") / f"{name}.yaml"))


def new_run(folder: RunsFolder, name: str) -> Path:
    parts = name.split("/")
    plain = all(part and not part.startswith(".") and len(part.encode(errors="replace")) < 256 for part in parts)
    if not (plain and name.isprintable() and len(parts) <= MAX_DEPTH and folder.contains(folder.root / name)):
        raise Invalid("name", f"{shown(name)} is not the name of a folder in {folder.root}. Try sweep/lr-3e-4.")
    return Path(os.path.realpath(folder.root / name))


def _own_file(name: str, folder: RunsFolder) -> Path:
    """An error quotes its file, so the page opens only a YAML file of the project or of the runs."""
    home, path = Path.cwd().resolve(), Path(os.path.expanduser(name))
    if not (name.isprintable() and path.suffix in (".yaml", ".yml")):
        raise Invalid("file", f"Give the path of a .yaml file, from {home}.")
    real = Path(os.path.realpath(path))
    in_project = real.is_relative_to(home) and not any(part.startswith(".") for part in real.relative_to(home).parts)
    if not (real.suffix in (".yaml", ".yml") and (in_project or folder.contains(real))):
        raise Invalid(
            "file",
            f"The page opens only the runs' files, and those in {home} that are not hidden. "
            f"Write a file there with the line `extends: {path}`, and give that.",
        )
    if not os.path.isfile(path):
        raise Invalid("file", f"There is no file {os.path.abspath(path)}.")
    return path


def _stages(source: Path, words: list[str]) -> dict[str, Config]:
    """A config that does not load has none."""
    with suppress(Refusal):
        return Job.load(source, words).stages
    return {}


def _whole_batches(source: Path, words: list[str], length: int, typed: Overrides) -> Iterator[tuple[str, str]]:
    """Yields overrides that round the config's batches in tokens to whole sequences, each with a note that says so."""
    for name, config in _stages(source, words).items():
        train, prefix = config.train, f"stages.{name}." * bool(name)
        sizes = train.batch_schedule or ({0: train.global_batch_tokens} if train.global_batch_tokens else {})
        whole = {start: max(1, round(tokens / length)) * length for start, tokens in sizes.items()}
        is_typed = typed.gives("train.global_batch_tokens", name) or typed.gives("train.batch_schedule", name)
        if whole != sizes and not is_typed:
            word = f"batch_schedule={whole}" if train.batch_schedule else f"global_batch_tokens={whole[0]}"
            old, new = (", then ".join(f"{tokens:,}" for tokens in each.values()) for each in (sizes, whole))
            note = f"A step has {new} tokens instead of {old}, so that it holds whole sequences."
            yield f"{prefix}train.{word}", f"stage {name}: " * bool(name) + note


def _without_separators(number: str) -> str:
    return re.sub(r"(?<=[0-9])[,_ ](?=[0-9]{3}(?![0-9]))", "", number)
