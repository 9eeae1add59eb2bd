"""Files of conversations, tokenised in memory. Each is one document, of which only the answers are learned."""

from array import array
from dataclasses import dataclass

import numpy as np

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .chat_formats import BadRecord, is_conversation, parse
from .chat_template import ChatTokenizer
from .records import Place, is_record_file, placed_records

MAX_TOKENS = 2**30  # each rank holds them all, at 5 bytes each


@dataclass(frozen=True)
class Conversations:
    tokens: np.ndarray
    """uint32, the conversations end to end."""
    learned: np.ndarray
    """bool, for each token: it is part of an answer, or ends one. A conversation's first token never is."""
    bounds: np.ndarray
    """int64, from 0 to the length. No conversation is longer than `seq_len + 1`."""
    origins: list[tuple[str, int]]
    """Each conversation's file, and its line or row there."""
    notes: list[str]
    """Lines for the start of the run: what was left out, and why."""


def holds_conversations(files: list[str]) -> bool:
    records = (record for file in filter(is_record_file, files) for _, record in placed_records(file))
    return is_conversation(next(records, {}))


def read_conversations(source: str, files: list[str], config: Config) -> Conversations:
    tokenizer = ChatTokenizer(config)
    tokens, learned, bounds = array("I"), bytearray(), array("q", [0])
    origins: list[tuple[str, int]] = []
    overlong: list[Place] = []
    answerless: list[Place] = []
    limit = f"data.seq_len={config.data.seq_len}"
    for file in filter(is_record_file, files):
        for place, record in placed_records(file):
            try:
                chat = parse(record)
                encoded = tokenizer.encode(chat) if chat else None
            except BadRecord as error:
                raise Refusal(f"{place}: {error}.") from None
            if chat and not encoded:
                if config.data.chat.overlong == "refuse":
                    raise Refusal(f"{place} is too long for {limit}. Raise that, or set data.chat.overlong=skip.")
                overlong.append(place)
            elif not encoded or not encoded[1][1:].any():
                answerless.append(place)
            else:
                tokens.extend(encoded[0])
                learned += b"\0" + encoded[1][1:].tobytes()
                bounds.append(len(tokens))
                origins.append((file, place.row or place.line))
            if len(tokens) > MAX_TOKENS:
                raise Refusal(f"{source} has over {MAX_TOKENS:,} tokens, and each rank holds them all. Use fewer.")

    total = len(origins) + len(overlong) + len(answerless)
    notes = [
        f"{source}: left out {len(places):,} of {total:,} records as {reason} (the first is {places[0]})."
        for places, reason in ((overlong, f"over-long for {limit}"), (answerless, "answerless"))
        if places
    ]
    if not origins:
        way_out = "Raise data.seq_len." if overlong else "Name a source whose records have answers."
        raise Refusal(" ".join([f"{source} has no conversation to learn from.", *notes, way_out]))
    if tokenizer.rewritten:
        notes.append(
            f"{source}: the chat template drops the reasoning of {tokenizer.rewritten:,} answers, so it is not "
            "learned. To learn it, end a record with each such answer, or set data.chat.template to one that keeps it."
        )
    if config.model.init == "random" and config.model.hf and not config.lora.rank:
        notes.append(f"warning: the weights are random. To tune {config.model.hf}, set model.init=pretrained.")
    if others := [file for file in files if not is_record_file(file)]:
        notes.append(f"{source}: left out {len(others):,} files that hold no records (the first is {others[0]}).")
    return Conversations(np.asarray(tokens), np.frombuffer(learned, bool), np.asarray(bounds), origins, notes)
