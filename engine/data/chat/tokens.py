"""Turns a template's text into ids, with the tokenizer.json that raw text and `ithaca prepare` use."""

import json
import re
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from ....models.hub import locate
from ....parallel_state.errors import Refusal
from ..tokenizer import ALL_FILES, ByteTokenizer, Tokenizer, byte_tokenizer, local_name
from .answers import Span, Tag
from .formats import BadRecord

# Inside a special token's text, this keeps it from being found. The normalizer, which comes after that, removes it.
_BREAK = str(Tag(0, "break"))


def load_tokenizer(source: str, key: str) -> Any:
    """Loads a tokenizer as Transformers has it, for its chat template and the settings of its special tokens."""
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
    except ImportError:
        raise Refusal('Conversations need Transformers. In the checkout, run: pip install -e ".[tuning]"') from None

    if source == "bytes":
        return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token=ByteTokenizer.eos_token)
    folder = locate(local_name(source), ALL_FILES, key)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The library raises nothing more specific.
        raise Refusal(
            f"{key}={source}: Transformers cannot load a tokenizer from {folder} ({str(error)[:300]}). "
            "Name a folder or hub id that has tokenizer.json and tokenizer_config.json."
        ) from None


def make_as_tuned(own: Tokenizer, format_1: bool) -> None:
    """Changes an export's tokenizer so that it gives the ids that the run's conversations got."""
    automatic = load_tokenizer(str(own.folder.absolute()), "the run's tokenizer")
    if format_1:
        own.backend = automatic.backend_tokenizer
    else:
        follow_settings(own, automatic.added_tokens_decoder)


def follow_settings(own: Tokenizer, added: dict[int, AddedToken]) -> None:
    """Applies to tokenizer.json what tokenizer_config.json says of special tokens. `added` is Transformers' list."""
    backend = own.backend
    if own.settings("tokenizer_config.json").get("legacy") is False and _prepends_spaces(backend):
        # Older SentencePiece files put a space after every special token, and `legacy: false` takes that back.
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokens = []
    for _, token in sorted(added.items()):
        # Those files find a `normalized` token only after a space, so an answer's EOS would be spelled out.
        flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word", "special")}
        tokens.append(AddedToken(token.content, normalized=token.normalized and not token.special, **flags))
    backend.add_tokens(tokens)


class Encoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """The backend is changed in place."""
        steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *steps])
        backend.post_processor = None  # It may trim the offsets.
        self.backend = backend
        self.added = {n: token for n, token in backend.get_added_tokens_decoder().items() if token.content.strip()}

    @cached_property
    def _unknown(self) -> int | None:
        model = json.loads(self.backend.model.__getstate__())
        return self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def encode(self, text: str) -> tokenizers.Encoding:
        return self.backend.encode(text, add_special_tokens=False)

    def words(self, text: str) -> list[tuple[int, int]]:
        """Returns the id and the end offset of each token that is not blank."""
        found = self.encode(text)
        return [(token, b) for token, (a, b) in zip(found.ids, found.offsets, strict=True) if text[a:b].strip()]

    def learned(self, text: str, found: tokenizers.Encoding, spans: list[Span], end_of_turn: int) -> np.ndarray:
        """Marks the tokens of these spans, and the token that ends a turn if its span stops short of it."""
        ids, offsets = found.ids, found.offsets
        ends, learned = np.array([end for _, end in offsets]), np.zeros(len(ids), bool)

        def word(places: range) -> int | None:
            return next((at for at in places if text[slice(*offsets[at])].strip()), None)

        def closes(at: int | None) -> bool:
            return at is not None and ids[at] in self.added and (self.added[ids[at]].special or ids[at] == end_of_turn)

        for span in spans:
            start, stop = np.searchsorted(ends, span, side="right")
            if stop < len(ids) and text[offsets[stop][0] : span[1]].strip():  # A token lies across the end.
                stop += 1
            last, following = word(range(stop - 1, start - 1, -1)), word(range(stop, len(ids)))
            if following is not None and closes(following) and (last is None or ids[last] != end_of_turn):
                stop = following + 1 if ids[following] == end_of_turn or not closes(last) else stop
            learned[start:stop] = True
        self.refuse_unknown(text, found, learned)
        return learned

    def refuse_unknown(self, text: str, found: tokenizers.Encoding, learned: np.ndarray) -> None:
        """Refuses an answer that needs the unknown token, since the model would learn to write that."""
        for at in np.flatnonzero(learned & (np.array(found.ids) == self._unknown)):
            if (spelled := text[slice(*found.offsets[at])]).strip() != found.tokens[at]:
                raise BadRecord(
                    f"the tokenizer has no token for {spelled!r:.40}. Remove that, or use another tokenizer"
                )


def as_text(value: Any, special: re.Pattern[str]) -> Any:
    """Breaks the `special` tokens in each string, so that they are encoded as the letters that spell them."""
    if isinstance(value, dict):
        return {key: as_text(item, special) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item, special) for item in value]
    return special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value) if isinstance(value, str) else value


def _prepends_spaces(backend: tokenizers.Tokenizer) -> bool:
    steps = json.loads(backend.normalizer.__getstate__()).get("normalizers", []) if backend.normalizer else []
    return [step["type"] for step in steps] == ["Prepend", "Replace"] and not backend.pre_tokenizer
