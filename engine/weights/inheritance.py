"""What a run takes over from the weights that it starts from: their mathematics, tokenizer and template."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, SerializeAsAny

from ...models.architecture import Architecture
from ...models.hf_config import is_multimodal, read_hf_config
from ...models.hub import unpinned
from ...models.rope import RopeScaling
from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint, glance_at
from ..checkpoint.files import CorruptCheckpoint
from ..checkpoint.folder import find_checkpoints, folder_of
from ..checkpoint.manifest import TOKENIZER
from ..checkpoint.team import Team
from ..config.difference import changed_line
from ..config.schema import Config, ModelConfig
from ..data.boundaries import as_setting
from ..data.tokenizer import reachable
from .base import stored_model
from .commits import pin_revisions
from .inherited_tokenizer import TokenizerChoice, choose_tokenizer
from .mathematics import check_same_shapes, continued, left_behind, mathematics
from .megatron import check_megatron_has, is_megatron_checkpoint
from .megatron_architecture import stored_architecture
from .model_record import ModelRecord, has_record
from .stored_record import check_tokenizer_of_format_1, stored_record


class Inherited(NamedTuple):
    config: Config
    notes: list[str]


class _Taken(BaseModel):
    """What rank 0 has taken from the weights, for all ranks to apply."""

    model: SerializeAsAny[ModelConfig]
    record: ModelRecord | None = None
    tokenizer: str | None = None  # the weights' own, if it is used in place of the config's
    drops_named_tokenizer: bool = False
    boundaries: dict[str, str] = {}
    notes: list[str] = []


def inherit(config: Config, team: Team | None = None, weights: str | None = None) -> Inherited:
    """The config as it holds for `weights`: a run, a checkpoint, or `init` for `model.init`.

    By default they are the ones that training goes on from. Those that do not exist yet change nothing.
    """
    team = team or Team()
    taken = _Taken.model_validate(team.lead(lambda: _find(config, weights).model_dump(mode="json")))
    config = config.model_copy(deep=True)
    config.model = config.model.replace(**mathematics(taken.model))
    data, record = config.data, taken.record
    config.model.inherit = []  # the values are resolved now, and one that is edited in `config.yaml` must count
    config._stored_tokenizer, config._inherited_record = taken.tokenizer, record and record.model_dump()
    if taken.drops_named_tokenizer:
        data.tokenizer = None
    data._inherited = frozenset(key for key in taken.boundaries if not data.is_explicit(key))
    for key in data._inherited:
        setattr(data, key, taken.boundaries[key])
    if record and record.chat and not data.chat.template:
        data.chat._inherited_template = record.chat.template
        data.chat.variables = record.chat.variables | data.chat.variables
    return Inherited(pin_revisions(config, team), taken.notes)


def check_shapes(config: Config, checkpoint: Checkpoint, way_out: str) -> None:
    is_own = checkpoint.path.resolve().is_relative_to(Path(config.run.dir).resolve())
    check_same_shapes(config.model, stored_model(checkpoint)[0], str(checkpoint.path), way_out, may_grow=not is_own)


def follow_tokenizer(config: Config, checkpoint: Checkpoint) -> None:
    """The checkpoint that `inherit` read may have been set aside as damaged since."""
    if config._stored_tokenizer and (folder := checkpoint.path / TOKENIZER).is_dir():
        config._stored_tokenizer = str(folder)


def _find(config: Config, weights: str | None) -> _Taken:
    model, own = config.model, None if weights else _resumed(config)
    path = own or (model.init if weights in (None, "init") else weights)
    if path == "pretrained":
        return _of_pretrained(config)
    if path != "random" and is_megatron_checkpoint(path):
        return _of_megatron(config, path)
    if path != "random" and (checkpoint := _newest_readable(Path(path))):
        return _of_checkpoint(config, checkpoint, is_resume=bool(own), trains=weights in (None, "init"))
    return _Taken(model=model)


def _resumed(config: Config) -> str | None:
    with suppress(Refusal, OSError):  # opening the run says what is wrong
        if path := folder_of(Path(config.run.dir)).to_resume(config.checkpoint.rollback_to):
            return str(path)
    return None


def _newest_readable(path: Path) -> Checkpoint | None:
    try:
        candidates = find_checkpoints(path)
    except Refusal:
        return None
    for candidate in reversed(candidates):
        try:
            checkpoint = glance_at(candidate)
            checkpoint.tokenizer_files()
            return checkpoint
        except CorruptCheckpoint:
            if candidate == path:  # of a run, the ranks go on to say which checkpoints are damaged
                raise
    return None


def _of_checkpoint(config: Config, checkpoint: Checkpoint, is_resume: bool, trains: bool) -> _Taken:
    stored, name, seq_len = stored_model(checkpoint)[0], str(checkpoint.path), config.data.seq_len
    try:
        check_same_shapes(config.model, stored, name, "", may_grow=True)
    except Refusal:  # `check_shapes` knows the way out
        return _Taken(model=config.model)
    record, last = _record_for(config, checkpoint), checkpoint.config["data"]
    model = continued(config.model, stored, record, seq_len, last["seq_len"], trains)
    record.earlier_contexts += left_behind(stored, model)
    taken = _Taken(model=model, record=record, notes=[*_kept(config.model, model, name)])
    if not is_resume:  # A resume shows every difference by itself.
        taken.notes += _changes(stored, model)
        taken.notes += [
            changed_line(f"data.{key}", last[key], getattr(config.data, key))
            for key in ("seq_len", "document_mask", "valid_share")
            if key in last and last[key] != getattr(config.data, key)
        ]
        if record.tokenizer and "tokenizer" not in config.model.override:
            try:
                check_tokenizer_of_format_1(checkpoint)
            except Refusal as refusal:
                raise Refusal(f"{refusal}. Give the right tokenizer as data.tokenizer, on the command line.") from None
    if record.tokenizer:
        _take_text(taken, record, config, checkpoint, is_resume)
    return taken


def _record_for(config: Config, checkpoint: Checkpoint) -> ModelRecord:
    """If the checkpoint's tokenizer is out of reach, the config's may be the same in a new place."""
    with suppress(Refusal):
        return stored_record(checkpoint)
    record, stored = ModelRecord.of(checkpoint), checkpoint.config
    name = record.tokenizer or stored["data"].get("tokenizer") or stored["model"].get("hf")
    with suppress(Refusal):  # If the data needs a tokenizer, opening it says what is wrong.
        record = stored_record(checkpoint, config.tokenizer and config.tokenizer.name)
    return record.model_copy(update={"tokenizer": name})


def _of_pretrained(config: Config) -> _Taken:
    """`model` was made from their `config.json`, so where it differs, that is meant."""
    taken, hf = _Taken(model=config.model), config.model.hf or ""
    with suppress(Refusal):  # reading the weights says what is wrong
        published = Architecture.model_validate(read_hf_config(hf))
        taken.notes += _changes(published, config.model)
        if is_multimodal(hf):
            taken.notes.append(f"{hf} is multimodal: its vision_tower and multi_modal_projector are left out")
        taken.record = ModelRecord(trained_length=1, earlier_contexts=left_behind(published, config.model))
    if config.data.tokenizer and (trained := reachable(hf, "model.hf")):
        choice = choose_tokenizer(config, hf, trained, hf, hf)
        taken.notes += filter(None, [choice.note])
        taken.drops_named_tokenizer = choice.is_the_weights
    return taken


def _of_megatron(config: Config, path: str) -> _Taken:
    model, stated = config.model, stored_architecture(path)
    check_megatron_has(model, f"Give model.init={path} the model that it was trained as.")
    if stated.get("rope_scaling"):
        stated["rope_scaling"] = RopeScaling.model_validate(stated["rope_scaling"])
    family = model.replace(model_type=stated.get("model_type", model.model_type))
    trained = whole = family.model_copy(update=stated)
    if "num_hidden_layers" in model.override and (depth := model.num_hidden_layers) < whole.num_hidden_layers:
        kinds = whole.layer_types and whole.layer_types[:depth]
        trained = whole.model_copy(update={"num_hidden_layers": depth, "layer_types": kinds})
    way_out = "Give the same. To take only its first layers, give model.num_hidden_layers on the command line."
    check_same_shapes(model, trained, path, way_out, may_grow=True)
    record, seq_len = ModelRecord(trained_length=trained.max_position_embeddings), config.data.seq_len
    result = continued(model, trained, record, seq_len, seq_len, trains=True)
    taken = _Taken(model=result, notes=[*_kept(model, result, path), *_changes(whole, result)])
    if "rope_theta" not in stated:
        if unset := [f"model.{key}" for key in ("rope_theta", "rms_norm_eps") if key not in model.model_fields_set]:
            raise Refusal(f"{path} stores no arguments. Set {' and '.join(unset)} to what it was trained with.")
        taken.notes.append(f"{path} stores no arguments, so its heads, RoPE and norms are taken to be those of `model`")
    if trained_with := reachable(path, "model.init"):  # An export has its run's tokenizer.
        _follow(taken, choose_tokenizer(config, path, trained_with, path, None), path)
    return taken


def _follow(taken: _Taken, choice: TokenizerChoice, place: str, keeps_name: bool = False) -> None:
    """`place` has the weights' tokenizer. With `keeps_name`, `data.tokenizer` still stands for it."""
    taken.notes += filter(None, [choice.note])
    if choice.is_the_weights:
        taken.tokenizer, taken.drops_named_tokenizer = place, not keeps_name


def _take_text(taken: _Taken, record: ModelRecord, config: Config, checkpoint: Checkpoint, is_resume: bool) -> None:
    name, data, copy = record.tokenizer or "", config.data, checkpoint.path / TOKENIZER
    place = str(copy) if copy.is_dir() else name
    # Without a copy in the checkpoint, the files of that name may be others now.
    is_replaced = not has_record(checkpoint) and "tokenizer" in config.model.override
    trained = None if is_replaced else reachable(place, "the checkpoint's tokenizer")
    hf = checkpoint.config["model"].get("hf")
    choice = choose_tokenizer(config, name, trained, str(checkpoint.path), hf, is_resume)
    _follow(taken, choice, place, keeps_name=unpinned(data.tokenizer or name) == unpinned(name))
    if choice.is_unrelated:
        record.tokenizer = record.documents = record.chat = None
        return
    trained = trained or (config.tokenizer and reachable(*config.tokenizer))
    if trained and (documents := record.documents):
        taken.boundaries = {"bos": as_setting(trained, documents.bos)}
        taken.boundaries |= {"eos": as_setting(trained, documents.eos)} if documents.eos is not None else {}
    if not is_resume:
        taken.notes += [
            changed_line(f"data.{key}", token, getattr(data, key))
            for key, token in taken.boundaries.items()
            if data.is_explicit(key) and getattr(data, key) != token
        ]
        template = checkpoint.config["data"].get("chat", {}).get("template")
        if record.chat and data.chat.template not in (None, template):
            taken.notes.append(changed_line("data.chat.template", template, data.chat.template))


def _differences(old: Architecture, new: Architecture, keys: list[str]) -> Iterator[tuple[str, Any, Any]]:
    before, after = (model.model_dump(mode="json", exclude_none=True) for model in (old, new))
    return ((key, before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key))


def _changes(trained: Architecture, model: Architecture) -> Iterator[str]:
    keys = [*mathematics(model), "vocab_size", "num_hidden_layers"]
    return (changed_line(f"model.{key}", old, new) for key, old, new in _differences(trained, model, keys))


def _kept(given: Architecture, model: Architecture, name: str) -> Iterator[str]:
    lines = [
        f"kept: model.{key}: {json.dumps(value)}, as in {name}, and not the config's {json.dumps(unused)}"
        for key, unused, value in _differences(given, model, list(mathematics(model)))
    ]
    yield from lines
    if lines:
        yield "To change what was kept, give its key on the command line, or list it in model.override."
