"""What an export needs to read and write text as its run did: the tokenizer, the template and the tokens that stop."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import processors

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from ..checkpoint.files import CorruptCheckpoint, write_json, write_whole
from ..checkpoint.manifest import TOKENIZER
from ..checkpoint.reader import Checkpoint
from ..data.chat.tokens import make_as_tuned
from ..data.tokenizer import (
    TEMPLATE_FILE,
    ByteTokenizer,
    Tokenizer,
    byte_tokenizer,
    keeps_encoding,
    tokenizer_named,
)
from ..weights.model_record import ChatFormat, ModelRecord, check_tokenizer_of_format_1, stored_record
from ..weights.stored_config import stored_model

SETTINGS, GENERATION, NAMED_TEMPLATES = "tokenizer_config.json", "generation_config.json", "additional_chat_templates"


def write_tokenizer(
    checkpoint: Checkpoint, folder: Path, note: Callable[[str], None], named: str | None = None
) -> dict[str, Any]:
    """Returns the token ids for the model's `config.json`. `named` is a tokenizer's place, or `none`."""
    record = ModelRecord.of(checkpoint) if named == "none" else _record(checkpoint, named)
    model = stored_model(checkpoint)[0]
    # A config's ids are those of its own model's tokenizer, or mere defaults.
    are_its_ids = named == "none" or not record.tokenizer or unpinned(record.tokenizer) == unpinned(model.hf or "")
    stops = [record.chat and record.chat.end_of_turn, record.documents and record.documents.eos]
    bos, generation = model.bos_token_id if are_its_ids else None, {}
    if record.tokenizer and named != "none":
        tokenizer = _write_files(record, folder)
        _check_size(tokenizer, model.vocab_size, named, note)
        generation = tokenizer.settings(GENERATION)
        settings = _write_settings(record, tokenizer, note)
        stops += [tokenizer.backend.token_to_id(settings.get("eos_token") or ""), generation.get("eos_token_id")]
        bos = tokenizer.backend.token_to_id(settings.get("bos_token") or "") if bos is None else bos
    elif named != "none":
        note("The export has no tokenizer, since the run had only token ids. --tokenizer adds one.")
    stops += [model.eos_token_id] * are_its_ids
    flat = [token for stop in stops for token in (stop if isinstance(stop, list) else [stop]) if isinstance(token, int)]
    eos = list(dict.fromkeys(flat))
    ids = {"bos_token_id": bos, "eos_token_id": eos if len(eos) > 1 else next(iter(eos), None)}
    generation |= ids
    write_json(folder / GENERATION, {key: value for key, value in generation.items() if value is not None})
    return ids


def _record(checkpoint: Checkpoint, named: str | None) -> ModelRecord:
    try:
        record = stored_record(checkpoint, named)
        if record.tokenizer and not named:
            check_tokenizer_of_format_1(checkpoint)
    except CorruptCheckpoint:
        raise
    except Refusal as refusal:
        raise Refusal(
            f"The export needs the run's tokenizer and chat template. {str(refusal).rstrip('.')}. "
            "Say where the tokenizer is with --tokenizer, or export the weights alone with --tokenizer none."
        ) from None
    if named:
        given, copy = tokenizer_named(named, "--tokenizer"), checkpoint.path / TOKENIZER
        if copy.is_dir() and not keeps_encoding(tokenizer_named(str(copy), "the checkpoint's tokenizer"), given):
            raise Refusal(f"--tokenizer {named} is not the one that {checkpoint.path} was trained with. Leave it out.")
    return record


def _check_size(tokenizer: Tokenizer, vocab_size: int, named: str | None, note: Callable[[str], None]) -> None:
    """Some published tokenizers add a token, such as one for padding, that their model lacks."""
    sizes = f"has {tokenizer.size:,} tokens, and the model has embeddings for {vocab_size:,}"
    if named and tokenizer.backend.get_vocab_size(with_added_tokens=False) > vocab_size:
        raise Refusal(f"--tokenizer {named} {sizes}. Name the one that the run was trained with.")
    if tokenizer.size > vocab_size:
        note(f"warning: the tokenizer {sizes}. A stage with model.grow_vocab=mean can add the others.")


def _write_files(record: ModelRecord, folder: Path) -> Tokenizer:
    """Returns the tokenizer as the run had it."""
    files = record.tokenizer_files or _byte_files(has_template=bool(record.chat))
    if record.chat:
        files = {name: content for name, content in files.items() if not name.endswith(".jinja")}
        files |= _template_files(record.chat)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_whole(folder / name, content)
    return Tokenizer(str(folder), "the run's tokenizer")


def _write_settings(record: ModelRecord, tokenizer: Tokenizer, note: Callable[[str], None]) -> dict[str, Any]:
    """Makes Transformers take `tokenizer.json` as it is, where a class of its own might split text otherwise."""
    folder, settings, documents = tokenizer.folder, tokenizer.settings(SETTINGS), record.documents
    if record.chat:
        make_as_tuned(tokenizer, record.chat.format_1)
        settings.pop("added_tokens_decoder", None)  # They are all in tokenizer.json now.
    for kind in "bos", "eos":
        trained = documents and getattr(documents, kind)
        try:
            number = trained if kind == "bos" and trained is not None else tokenizer.declared(kind)
        except Refusal:
            number = trained
        settings[f"{kind}_token"] = None if number is None else tokenizer.token(number)
    if documents and tokenizer.leading_ids() != (start := [] if documents.bos is None else [documents.bos]):
        _start_texts_with(tokenizer, start)
        note(f"The export's tokenizer starts a text as the run's documents did: with {'a' if start else 'no'} BOS.")
    if documents and "add_bos_token" in settings:
        settings["add_bos_token"] = documents.bos is not None
    if isinstance(length := settings.get("model_max_length"), int | float):
        settings["model_max_length"] = max(length, record.trained_length)
    for key in ("auto_map", *["chat_template"] * bool(record.chat)):
        settings.pop(key, None)
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / SETTINGS, settings)
    write_whole(folder / "tokenizer.json", tokenizer.backend.to_str().encode())
    (folder / "config.json").unlink(missing_ok=True)  # It came with the tokenizer, and describes another model.
    return settings


def _start_texts_with(tokenizer: Tokenizer, ids: list[int]) -> None:
    tokens = [{"id": "bos", "ids": ids, "tokens": [tokenizer.token(number) for number in ids]}] * bool(ids)
    start = "bos " * bool(ids)
    tokenizer.backend.post_processor = processors.TemplateProcessing(f"{start}$A", f"{start}$A {start}$B:1", tokens)


def _template_files(chat: ChatFormat) -> dict[str, bytes]:
    """The run's variables become the template's defaults. Transformers drops the line break after each."""
    defaults = "".join(
        f"{{% set {name} = {name} if {name} is defined else {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in chat.variables.items()
        if name.isidentifier()
    )
    templates = chat.template if isinstance(chat.template, dict) else {"default": chat.template}
    templates = {"default": next(iter(templates.values()))} | templates
    paths = {name: f"{NAMED_TEMPLATES}/{Path(name).name}.jinja" for name in templates} | {"default": TEMPLATE_FILE}
    return {paths[name]: (defaults + text).encode() for name, text in templates.items()}


def _byte_files(has_template: bool) -> dict[str, bytes]:
    settings = {
        "eos_token": ByteTokenizer.eos_token,
        "split_special_tokens": not has_template,  # Text that spells the EOS is bytes, but a template must write it.
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer.json": byte_tokenizer().to_str().encode(), SETTINGS: json.dumps(settings).encode()}
