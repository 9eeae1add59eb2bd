"""What a run takes over from the weights that it starts from: their mathematics, tokenizer and template."""

from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic import BaseModel, SerializeAsAny

from ...models.architecture import Architecture
from ...models.hf_config import is_multimodal, read_hf_config, read_quantisation
from ...models.hf_weights import untrained_tensors
from ...models.hub import unpinned
from ...models.rope import RopeScaling
from ...parallel_state.errors import Refusal
from ..checkpoint import Checkpoint, glance_at
from ..checkpoint.files import CorruptCheckpoint, explained
from ..checkpoint.folder import CheckpointFolder, find_checkpoints
from ..checkpoint.manifest import TOKENIZER
from ..config.difference import changed_line
from ..config.model import ModelConfig
from ..config.revisions import commits_in
from ..config.schema import Config, TokenizerSource
from ..data.boundaries import as_setting
from ..data.tokenizer import Tokenizer, keeps_encoding, reachable
from ..job.team import Team
from ..storage.locations import Location, locate
from .commits import pin_revisions, with_commits
from .mathematics import changed_notes, check_same_shapes, continued, kept_notes, left_behind, mathematics
from .megatron import WITH_EXPERTS, check_megatron_has, is_megatron_checkpoint
from .megatron_architecture import stored_architecture
from .model_record import ModelRecord, check_tokenizer_of_format_1, has_record, stored_record
from .stored_config import stored_model

_NOT_IN_TENSORS = ("rope_theta", "rms_norm_eps", "num_experts_per_tok", "norm_topk_prob")


class Inherited(NamedTuple):
    config: Config
    notes: list[str]


class _Taken(BaseModel):
    """What rank 0 has taken from the weights, for all ranks to apply."""

    model: SerializeAsAny[ModelConfig]
    record: ModelRecord | None = None
    tokenizer: str | None = None  # It is the weights' own, if that is used in place of the config's.
    drops_named_tokenizer: bool = False
    boundaries: dict[str, str] = {}
    commits: dict[str, str] = {}  # A recipe's stages are loaded before the checkpoints that they start from exist.
    notes: list[str] = []


def inherit(
    config: Config, team: Team | None = None, weights: str | None = None, planned: Checkpoint | None = None
) -> Inherited:
    """Returns the config as it holds for `weights`: a run, a checkpoint, or `init` for `model.init`.

    By default they are the ones that training goes on from. Those that do not exist yet change nothing, unless
    they are `planned` by an earlier stage of a recipe.
    """
    team = team or Team()
    taken = _Taken.model_validate(team.lead(lambda: _find(config, weights, planned).model_dump(mode="json")))
    config = with_commits(config, taken.commits)
    config.model = config.model.replace(**mathematics(taken.model))
    data, record = config.data, taken.record
    config.model.inherit = []  # The values are resolved now, and one that is edited in `config.yaml` must count.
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


def _find(config: Config, weights: str | None, planned: Checkpoint | None) -> _Taken:
    if planned:
        return _of_checkpoint(config, planned, is_resume=False, trains=True)
    model, own = config.model, None if weights else _resumed(config)
    path = own or (model.init if weights in (None, "init") else weights)
    if path == "pretrained":
        return _of_pretrained(config)
    if path != "random" and is_megatron_checkpoint(path):
        return _of_megatron(config, path)
    if path != "random" and (checkpoint := _newest_readable(locate(path))):
        return _of_checkpoint(config, checkpoint, is_resume=bool(own), trains=weights in (None, "init"))
    return _Taken(model=model)


def _resumed(config: Config) -> str | None:
    """Opening the run says what is wrong with it, but an outage may be over by then."""
    with suppress(Refusal), explained(f"{config.checkpoint_dir} cannot be read", "Start again later", Refusal):
        if path := CheckpointFolder(config.checkpoint_dir).to_resume(config.checkpoint.rollback_to):
            return str(path)
    return None


def _newest_readable(path: Location) -> Checkpoint | None:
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
            if candidate == path:  # If a run was named, the ranks go on to say which checkpoints are damaged.
                raise
    return None


def _of_checkpoint(config: Config, checkpoint: Checkpoint, is_resume: bool, trains: bool) -> _Taken:
    stored, name, seq_len = stored_model(checkpoint)[0], str(checkpoint.path), config.data.seq_len
    try:
        check_same_shapes(config.model, stored, name, "", may_grow=True)
    except Refusal:  # `ResumeSource.find` refuses it again, and knows the way out.
        return _Taken(model=config.model)
    record, last = _record_for(config.tokenizer, checkpoint), checkpoint.config["data"]
    model = continued(config.model, stored, record, seq_len, last["seq_len"], trains)
    record.earlier_contexts += left_behind(stored, model)
    taken = _Taken(model=model, record=record, notes=kept_notes(config.model, model, name))
    taken.commits = commits_in(checkpoint.config)
    if not is_resume:  # A resume shows every difference by itself.
        taken.notes += changed_notes(stored, model)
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


def _record_for(tokenizer: TokenizerSource | None, checkpoint: Checkpoint) -> ModelRecord:
    """If the checkpoint's tokenizer is out of reach, the config's may be the same in a new place."""
    with suppress(Refusal):
        return stored_record(checkpoint)
    record, stored = ModelRecord.of(checkpoint), checkpoint.config
    name = record.tokenizer or stored["data"].get("tokenizer") or stored["model"].get("hf")
    with suppress(Refusal):  # If the data needs a tokenizer, opening it says what is wrong.
        record = stored_record(checkpoint, tokenizer and tokenizer.name)
    return record.model_copy(update={"tokenizer": name})


def _of_pretrained(config: Config) -> _Taken:
    """`model` was made from the published `config.json`, so where it differs, that is meant."""
    taken, hf, left_out = _Taken(model=config.model), config.model.hf or "", []
    with suppress(Refusal):  # Reading the weights says what is wrong.
        published = Architecture.model_validate(read_hf_config(hf))
        taken.notes += changed_notes(published, config.model)
        if is_multimodal(hf) and (vision := published.hf_vision):
            taken.notes.append(f"{hf} is multimodal: the tensors of its {' and '.join(vision)} are left out")
            left_out += [f"{module}.* (for images)" for module in vision]
        if quantisation := read_quantisation(hf):
            taken.notes.append(f"{hf} is in {quantisation.name}, which is dequantised as it is read")
        taken.record = ModelRecord(trained_length=1, earlier_contexts=left_behind(published, config.model))
    with suppress(Refusal):
        if untrained := untrained_tensors(hf, type(config.model)):
            taken.notes.append(f"{hf} has tensors that Ithaca does not train, and leaves out: {', '.join(untrained)}")
            left_out += untrained
    if left_out:
        taken.record = (taken.record or ModelRecord(trained_length=1)).model_copy(update={"left_out": left_out})
    if config.data.tokenizer and (trained := reachable(hf, "model.hf")):
        taken.drops_named_tokenizer = _choose_tokenizer(config, taken.notes, hf, trained, hf, hf) == "weights"
    return taken


def _of_megatron(config: Config, path: str) -> _Taken:
    check_megatron_has(config.model, f"Give model.init={path} the model that it was trained as.")
    model, stated = config.model, stored_architecture(path)
    if stated.get("rope_scaling"):
        stated["rope_scaling"] = RopeScaling.model_validate(stated["rope_scaling"])
    model_type = stated.get("model_type", model.model_type)
    if model_type in WITH_EXPERTS and model_type != model.model_type:
        raise Refusal(f"model.model_type is {model.model_type}, but {path} holds a {model_type}. Give the same.")
    family = model.replace(model_type=model_type)
    trained = whole = family.model_copy(update=stated)
    if "num_hidden_layers" in model.override and (depth := model.num_hidden_layers) < whole.num_hidden_layers:
        kinds = whole.layer_types and whole.layer_types[:depth]
        trained = whole.model_copy(update={"num_hidden_layers": depth, "layer_types": kinds})
    way_out = "Give the same. To take only its first layers, give model.num_hidden_layers on the command line."
    check_same_shapes(model, trained, path, way_out, may_grow=True)
    record, seq_len = ModelRecord(trained_length=trained.max_position_embeddings), config.data.seq_len
    result = continued(model, trained, record, seq_len, seq_len, trains=True)
    taken = _Taken(model=result, notes=kept_notes(model, result, path) + changed_notes(whole, result))
    if "rope_theta" not in stated:
        unseen = [key for key in _NOT_IN_TENSORS if key in model.family_keys]
        if unset := [f"model.{key}" for key in unseen if key not in model.model_fields_set]:
            raise Refusal(f"{path} stores no arguments. Set {' and '.join(unset)} to what it was trained with.")
        taken.notes.append(f"{path} stores no arguments, so its heads, RoPE and norms are taken to be those of `model`")
    trained_with = reachable(path, "model.init")  # An export has its run's tokenizer.
    if trained_with and _choose_tokenizer(config, taken.notes, path, trained_with, path, None) == "weights":
        taken.tokenizer, taken.drops_named_tokenizer = path, True
    return taken


def _take_text(taken: _Taken, record: ModelRecord, config: Config, checkpoint: Checkpoint, is_resume: bool) -> None:
    """Takes the tokenizer, the documents' BOS and EOS, and the template."""
    name, data, copy = record.tokenizer or "", config.data, checkpoint.path / TOKENIZER
    place = str(copy) if copy.is_dir() else name
    # Without a copy in the checkpoint, the files of that name may be others now.
    is_replaced = not has_record(checkpoint) and "tokenizer" in config.model.override
    trained = None if is_replaced else reachable(place, "the checkpoint's tokenizer")
    hf = checkpoint.config["model"].get("hf")
    choice = _choose_tokenizer(config, taken.notes, name, trained, str(checkpoint.path), hf, is_resume)
    if choice == "weights":
        taken.tokenizer, taken.drops_named_tokenizer = place, unpinned(data.tokenizer or name) != unpinned(name)
    if choice == "unrelated":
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


def _choose_tokenizer(
    config: Config,
    notes: list[str],
    name: str,
    trained: Tokenizer | None,
    weights: str,
    hf: str | None,
    is_resume: bool = False,
) -> Literal["weights", "config", "unrelated"]:
    """The `weights` were trained with `model.hf=hf` and the tokenizer `name`, which is `trained` if it is in reach.

    The config's tokenizer is used if it equals that one or adds tokens to it, or if the user insists on another.
    """
    key, given = ("data.tokenizer", config.data.tokenizer) if config.data.tokenizer else ("model.hf", config.model.hf)
    is_same_name = unpinned(given or "") == unpinned(name)
    if not given or (key == "model.hf" and not is_same_name and unpinned(given) == unpinned(hf or "")):
        return "weights"
    change = None if is_same_name else changed_line("data.tokenizer", name, given)
    if not trained:
        if change:
            notes.append(f"{change}; the checkpoint has no copy of the first, so the two are not compared")
        return "config"
    if not (own := reachable(given, key)):  # Another `data.tokenizer` that is missing is refused when it is opened.
        return "weights" if is_same_name or key == "model.hf" else "config"
    if keeps_encoding(trained, own):
        if change and not (is_resume and key == "data.tokenizer"):  # A resume shows every changed key by itself.
            notes.append(change)
        return "config"
    if change and "tokenizer" in config.model.override:
        notes.append(f"warning: {change}, which gives the ids other meanings than the weights have learned")
        return "unrelated"
    why = "is another. To use it, give it as data.tokenizer on the command line" if change else "has changed since"
    notes.append(f"kept: the tokenizer of {weights}, since {given} {why}.")
    return "weights"
