"""A checkpoint's whole record of its model. For format 1, which stores none, it is worked out from the run's config."""

from contextlib import suppress

from ...parallel_state.errors import Failure, Refusal
from ..checkpoint import Checkpoint
from ..config.schema import Config, TokenizerSource
from ..data import open_samples
from ..data.boundaries import format_1_boundaries
from ..data.chats import holds_conversations
from ..data.files import STDLIB, find_files, prefixes_in
from ..data.prepared import UsedTokenizer, read_record
from ..data.provenance import Ends, Provenance, is_prepared_with
from ..data.tokenizer import open_tokenizer, tokenizer_named
from .base import run_config
from .model_record import ChatFormat, ModelRecord, has_record


def stored_record(checkpoint: Checkpoint, named: str | None = None) -> ModelRecord:
    """Refuses if the run had a tokenizer that is not to be found. `named` says where it is now."""
    record, given = ModelRecord.of(checkpoint), named and TokenizerSource(named, "--tokenizer")
    if not has_record(checkpoint):
        return _of_format_1(checkpoint, record, given or None)
    if (used := record.prepared_with) and not record.tokenizer:
        source = given or TokenizerSource(used.name, "the prepared data's tokenizer")
        if not is_prepared_with(tokenizer_named(*source), used):
            raise Refusal(f"{source.name} is not the tokenizer that the run's data was prepared with")
        return record.with_tokenizer(source)
    if given:
        return record.with_tokenizer(given)
    if record.tokenizer and not record.tokenizer_files:
        return record.with_tokenizer(TokenizerSource(record.tokenizer, "the run's tokenizer"))
    return record


def _of_format_1(checkpoint: Checkpoint, record: ModelRecord, given: TokenizerSource | None) -> ModelRecord:
    config = run_config(checkpoint)
    files = {entry.path: _files(entry.path) for entry in config.data.train if entry.weight != 0}
    prefixes = prefixes_in([file for found in files.values() for file in found or []])
    prepared = next(((prefix, found.tokenizer) for prefix in prefixes if (found := read_record(prefix))), None)
    is_missing = None in files.values()
    if source := given or config.tokenizer:
        record = record.with_tokenizer(source)
    if prepared:
        record.documents = Ends(prepared[1].bos, prepared[1].eos)
        record = record if record.tokenizer else record.with_tokenizer(_tokenizer_of_prepared(config, *prepared))
    if not record.tokenizer:
        if is_missing:
            raise Refusal(f"Only the run's data can name its tokenizer, and it is gone: {', '.join(files)}")
        return record

    config._stored_tokenizer = record.tokenizer
    has_chats = [holds_conversations(found or []) for found in files.values()]
    # Conversations are always packed, and that is all that tells what files held that are gone.
    is_packed = any(source["order"].get("packed") for source in checkpoint.state.get("data", {}).get("sources", []))
    if any(has_chats) or (is_missing and is_packed):
        record.chat = ChatFormat.of(config, format_1=True)
    if not prefixes and not all(has_chats):
        with suppress(Refusal):
            record.documents = Ends(*format_1_boundaries(open_tokenizer(config)))
    return record


def check_tokenizer_of_format_1(checkpoint: Checkpoint) -> None:
    """Only its data can show that such a run's tokenizer is as it was. This opens the data as a resume does."""
    if has_record(checkpoint) or not (position := checkpoint.state.get("data")):
        return
    config = run_config(checkpoint)
    if not config.tokenizer or config.tokenizer.name == "bytes":
        return
    if all(_files(entry.path) is not None for entry in config.data.train):
        try:
            open_samples(config, position)
        except Refusal:
            raise Refusal(
                f"{config.tokenizer.name} no longer gives the tokens that {checkpoint.path} was trained on, so that "
                "tokenizer or the data has changed"
            ) from None


def _files(path: str) -> list[str] | None:
    """None if they are gone."""
    with suppress(Failure):
        return [] if path == STDLIB else find_files(path)
    return None


def _tokenizer_of_prepared(config: Config, prefix: str, used: UsedTokenizer) -> TokenizerSource:
    if source := Provenance(config).tokenizer_of(prefix, used):
        return source
    raise Refusal(f"{prefix} was prepared with the tokenizer {used.name}, which is out of reach or has changed")
