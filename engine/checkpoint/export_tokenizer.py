"""What an export needs to read and write text: the tokenizer, the chat template, and the tokens that end an answer."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...models.hub import TOKENIZER_FILES, VOCABULARIES, locate
from ...parallel_state.errors import Failure, Refusal
from ..data.chat_formats import BadRecord
from ..data.chat_template import BYTES_EOS, ChatTokenizer, byte_tokenizer
from ..data.chats import holds_conversations
from ..data.files import find_files
from .files import printable, read_whole, write_json, write_whole
from .reader import Checkpoint
from .weights import run_config

GENERATION = "generation_config.json"


def write_tokenizer(checkpoint: Checkpoint, folder: Path, note: Callable[[str], None]) -> dict[str, Any]:
    """Returns what the tokenizer changes in the model's `config.json`."""
    run, chats, ids = checkpoint.config, _trained_on_conversations(checkpoint), {}
    tokenizer = run["data"].get("tokenizer") if isinstance(run.get("data"), dict) else None
    lacking = "tokenizer"
    try:
        if tokenizer == "bytes":
            files, ids = _byte_files(chats), {"bos_token_id": None, "eos_token_id": 256}
        else:
            files = _tokenizer_files(tokenizer, run["model"].get("hf"))
        for name, content in files.items():
            write_whole(folder / name, content)
        if chats:
            lacking = "chat template of the run's, nor its end-of-turn token"
            _write_chat(checkpoint, folder, ids, note)
    except (Failure, BadRecord) as error:  # the weights must not be lost for want of a file that lies elsewhere
        note(f"The export has no {lacking}, so copy one into it. {printable(str(error), 600)}")
    return ids


def _write_chat(checkpoint: Checkpoint, folder: Path, ids: dict[str, Any], note: Callable[[str], None]) -> None:
    """A base model's own settings do not stop at the end of a turn."""
    config = run_config(checkpoint)
    chat = ChatTokenizer(config)
    if variables := config.data.chat.variables:
        note(f"Pass the run's data.chat.variables to `apply_chat_template`: {printable(json.dumps(variables), 300)}")
    ends = [chat.tokenizer.eos_token_id]
    if config.data.chat.template or config.data.tokenizer == "bytes" or chat.tokenizer.chat_template:
        ends.insert(0, chat.end_of_turn())
        if chat.template != chat.tokenizer.chat_template:  # Transformers prefers this file to tokenizer_config.json
            (folder / "chat_template.jinja").unlink(missing_ok=True)
            write_whole(folder / "chat_template.jinja", chat.template_for(tools=False).encode())
    settings = config.model.model_dump(include={"bos_token_id", "eos_token_id", "pad_token_id"}) | ids
    with suppress(Failure, ValueError, TypeError, RecursionError):
        settings |= json.loads(read_whole(folder / GENERATION, 2**20))
    ends += known if isinstance(known := settings["eos_token_id"], list) else [known]
    settings["eos_token_id"] = list(dict.fromkeys(end for end in ends if isinstance(end, int)))
    (folder / GENERATION).unlink(missing_ok=True)
    write_json(folder / GENERATION, {key: value for key, value in settings.items() if value is not None})


def _trained_on_conversations(checkpoint: Checkpoint) -> bool:
    """They are always packed. If the files of a packed source are gone, it may have held some."""
    sources = checkpoint.state.get("data", {}).get("sources", [])
    try:
        return any(holds_conversations(find_files(s["path"])) for s in sources if s["order"].get("packed"))
    except Failure:
        return True


def _tokenizer_files(tokenizer: Any, hf: str | None) -> dict[str, bytes]:
    key, source = ("data.tokenizer", str(tokenizer)) if tokenizer else ("model.hf", hf)
    if not source:
        raise Refusal("The run sets neither data.tokenizer nor model.hf.")
    names = [*TOKENIZER_FILES, GENERATION]
    folder, named = locate(source, names, key), Path(source).expanduser()
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    if tokenizer and named.is_file() and named.name not in (*names, "config.json"):
        paths["tokenizer.json"] = named
    if not paths.keys() & VOCABULARIES:
        raise Refusal(f"{key}={source} has none.")
    files = {name: read_whole(path, 2**30) for name, path in paths.items()}
    if "tokenizer.json" in files:
        try:  # training accepts other encodings than Transformers does, and a checkpoint could name any file here
            files["tokenizer.json"] = json.dumps(json.loads(files["tokenizer.json"]), ensure_ascii=False).encode()
            Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception:  # the library raises nothing more specific
            raise Refusal(f"{paths['tokenizer.json']} is not a tokenizer.") from None
        files.setdefault("tokenizer_config.json", b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n')
    return files


def _byte_files(chats: bool) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": BYTES_EOS,
        "split_special_tokens": not chats,  # text that spells the EOS is still its bytes, but a template must write it
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    texts = {"tokenizer.json": byte_tokenizer().to_str(), "tokenizer_config.json": json.dumps(settings, indent=1)}
    return {name: text.encode() for name, text in texts.items()}
