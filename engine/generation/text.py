"""From a user's text to the ids that the model was trained to read, and from its tokens back to text."""

from typing import NamedTuple

import numpy as np

from ...models.hub import unpinned
from ...parallel_state.errors import Refusal
from ..config.schema import Config
from ..data.boundaries import choose_bos, choose_boundaries
from ..data.chat.template import ChatTokenizer
from ..data.tokenizer import Tokenizer, open_tokenizer
from ..weights.model_record import ModelRecord
from .request import Prompt

MOST_BYTES_OF_A_CHARACTER = 4


class Encoded(NamedTuple):
    ids: list[int]
    stops: list[int]  # The answer ends with any of these tokens.
    is_chat: bool
    notes: list[str]


def tokenizer_of(config: Config) -> Tokenizer:
    if not config.tokenizer:
        raise Refusal("these weights name no tokenizer. Set data.tokenizer: `bytes`, or a Hugging Face folder or id.")
    return open_tokenizer(config.tokenizer)


def encode(prompt: Prompt, config: Config) -> Encoded:
    """`config` must have inherited what its weights were trained with."""
    tokenizer, notes = tokenizer_of(config), []
    record = ModelRecord.inherited_by(config)
    was_tuned = bool(record.chat and record.chat.has_turns)
    by_default = was_tuned or prompt.system is not None
    is_chat = by_default if prompt.chat is None else prompt.chat
    stops = declared_stops(config, tokenizer)
    if is_chat:
        chat = ChatTokenizer(config.data, config.tokenizer)
        system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
        ids = chat.prompt_ids([*system, {"role": "user", "content": prompt.text}])
        stops += [] if (end := chat.end_of_turn()) is None else [end]
    else:
        bos, [text] = choose_bos(tokenizer, config.data.bos), tokenizer.ids([prompt.text])
        ids = [*text] if bos is None or bos in text[:1] else [bos, *text]
        if prompt.chat is None and tokenizer.has_chat_template():
            notes.append("The prompt is continued as plain text. --chat puts it through the model's chat template.")
    if not ids:
        raise Refusal("the prompt is empty, and this model has no BOS to start from. Give it some text.")
    if max(ids) >= config.model.vocab_size:
        raise Refusal(
            f"the prompt has token id {max(ids)}, outside model.vocab_size={config.model.vocab_size}. "
            "Set data.tokenizer to the model's tokenizer."
        )
    return Encoded(ids, stops or document_stops(config, tokenizer), is_chat, notes)


def declared_stops(config: Config, tokenizer: Tokenizer) -> list[int]:
    """A config's own EOS is that of its Hugging Face model's tokenizer, or else a mere default."""
    record = ModelRecord.inherited_by(config)
    is_published = unpinned(record.tokenizer or config.data.tokenizer or "") in ("", unpinned(config.model.hf or ""))
    listed = tokenizer.settings("generation_config.json").get("eos_token_id")
    declared = listed if listed is not None else config.model.eos_token_id if is_published else None
    trained = [record.documents and record.documents.eos, record.chat and record.chat.end_of_turn]
    return [stop for stop in (*np.ravel(np.array(declared)).tolist(), *trained) if stop is not None]


def document_stops(config: Config, tokenizer: Tokenizer) -> list[int]:
    """Returns the token with which this config's data ends a document, if the tokenizer names one."""
    try:
        return [choose_boundaries(tokenizer, config.data.bos, config.data.eos).eos]
    except Refusal:
        return []


class Transcript:
    """Turns tokens into text as they come. A token's text may depend on the one before, or be part of a character.

    The library's own stream fails on bytes that are not UTF-8, which a young model often writes.
    """

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        self._backend, self._shown, self._held = tokenizer.backend, before[-MOST_BYTES_OF_A_CHARACTER:], list[int]()
        self.text = ""

    def add(self, token: int) -> str:
        """Returns the text that has become final."""
        self._held.append(token)
        may_be_cut = self._held_text().endswith("\ufffd") and len(self._held) < 4 * MOST_BYTES_OF_A_CHARACTER
        return "" if may_be_cut else self.flush()

    def flush(self) -> str:
        new = self._held_text()
        self.text, self._shown, self._held = self.text + new, self._held or self._shown, []
        return new

    def _held_text(self) -> str:
        shown, both = self._decode(self._shown), self._decode(self._shown + self._held)
        return both.removeprefix(shown) if both.startswith(shown) else self._decode(self._held)

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)
