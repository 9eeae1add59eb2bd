"""Tokenizers for raw text: the built-in `bytes`, or one in Hugging Face's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ...models.hub import locate
from ...parallel_state.errors import Refusal
from ..config.schema import Config

# In the order in which they are asked for the EOS.
CONFIG_FILES = ["tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"]


class ByteTokenizer:
    """UTF-8 bytes are ids 0 to 255, and EOS is 256."""

    max_file_bytes = 2**30

    def encode(self, text: str) -> np.ndarray:
        return np.concatenate([np.frombuffer(text.encode(), np.uint8), np.array([256], np.uint16)])


class HuggingFaceTokenizer:
    max_file_bytes = 2**25  # the library needs over 100 bytes of memory for each byte of a document

    def __init__(self, source: str, key: str) -> None:
        folder, named = locate(source, ["tokenizer.json", *CONFIG_FILES], key), Path(source).expanduser()
        is_the_file = key == "data.tokenizer" and named.is_file() and named.name not in CONFIG_FILES
        file = named if is_the_file else folder / "tokenizer.json"
        if not file.is_file():
            raise Refusal(
                f"{key}={source} has no tokenizer.json, and raw text needs a tokenizer. "
                "Set data.tokenizer to `bytes`, or to a folder or hub id that has that file."
            )
        definition = json.dumps(_read_json(file))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise Refusal(f"{file} is not a tokenizer: {error}. Copy it again, or change {key}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(model := self._tokenizer.model, tokenizers.models.BPE):
            model.dropout = None  # ranks must agree on the tokens
        self._eos = self._find_eos(folder)

    def encode(self, text: str) -> np.ndarray:
        return np.array([*self._tokenizer.encode(text, add_special_tokens=False).ids, self._eos], np.uint32)

    def _find_eos(self, folder: Path) -> int:
        for file in filter(Path.is_file, (folder / name for name in CONFIG_FILES)):
            settings = _read_json(file)
            token, number = settings.get("eos_token"), settings.get("eos_token_id")
            token = token.get("content") if isinstance(token, dict) else token
            number = number[0] if isinstance(number, list) and number else number
            if isinstance(token, str):
                if (number := self._tokenizer.token_to_id(token)) is None:
                    raise Refusal(f"{file} has eos_token {token!r}, which the tokenizer lacks. Name one that it has.")
                return number
            if isinstance(number, int) and 0 <= number < 2**32:
                return number
        raise Refusal(f"{folder} names no EOS to end documents with. Set `eos_token` in its tokenizer_config.json.")


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def open_tokenizer(config: Config) -> Tokenizer:
    if config.data.tokenizer == "bytes":
        return ByteTokenizer()
    if config.data.tokenizer:
        return HuggingFaceTokenizer(config.data.tokenizer, "data.tokenizer")
    if config.model.hf:
        return HuggingFaceTokenizer(config.model.hf, "model.hf")
    raise Refusal("data.train has raw text, so set data.tokenizer: `bytes`, or a Hugging Face folder or hub id.")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # given bytes, json knows byte order marks and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"Cannot read {file} as JSON: {error}. Mend it, or copy it again.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{file} does not hold a JSON object. Mend it, or copy it again.")
    return content
