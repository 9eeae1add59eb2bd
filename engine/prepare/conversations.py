"""Prepares conversations for every `data.seq_len` at once, with the code that reads them raw."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...parallel_state.errors import Refusal
from ..config.data import ChatConfig, DataConfig
from ..config.schema import TokenizerSource
from ..data.boundaries import AUTO, Boundaries, Reading, as_setting
from ..data.chat.formats import BadRecord
from ..data.chat.options import in_options
from ..data.chat.prepared import with_mask
from ..data.chat.raw import documents_of
from ..data.chat.table import NEVER_FITS, ROW, Header, InputPart, RowKind, UsedChat, finish_table
from ..data.chat.template import ChatTokenizer, settings_digest
from ..data.indexed_writer import MAX_LENGTH
from ..data.prepared import CONVERSATIONS, Prepared, StoredConversations
from ..data.records import Broken, Place, holds_lines, scan
from ..data.streams import count_newlines, open_raw
from ..data.text import in_batches
from ..data.tokenizer import Tokenizer
from .inputs import Input, InputReader
from .options import Options
from .report import SHOWN_FAULTS, skip_broken
from .shard import writing_shard
from .workers import worker_pool

BATCH_BYTES = 2**17


class _Record(NamedTuple):
    input: int
    line: int
    row: int
    content: bytes
    """The reader pickles it, to know its size and to catch what is nested too deeply for that."""


class _Encoded(NamedTuple):
    """A worker returns this for a batch of records."""

    ids: np.ndarray
    rows: np.ndarray
    faults: dict[int, str]
    unwritten: dict[str, int]
    has_turns: bool
    has_completions: bool


class _AnyLength(ChatTokenizer):
    def __init__(self, data: DataConfig, source: TokenizerSource, reading: Reading) -> None:
        super().__init__(data, source, reading)
        self.longest = MAX_LENGTH

    def may_fit(self, text: str) -> bool:
        return len(text) <= Tokenizer.max_characters and super().may_fit(text)


class ChatWriter:
    """`boundaries` are those of plain prompts with completions, or None if the tokenizer settles none."""

    def __init__(self, options: Options, tokenizer: Tokenizer, boundaries: Boundaries | None) -> None:
        self._options = options
        chat = ChatConfig(
            template=options.chat_template,
            variables=options.chat_variables,
            reasoning=options.chat_reasoning or "learn",
        )
        bos, eos = (as_setting(tokenizer, number) for number in boundaries) if boundaries else (AUTO, AUTO)
        with _in_options():
            source = TokenizerSource(options.tokenizer, "--tokenizer")
            self._tokenizer = encoder = _AnyLength(DataConfig(chat=chat), source, Reading(bos=bos, eos=eos))
            template = encoder.template if chat.template else encoder.own_template or None
            end_of_turn, probe = None, None
            with suppress(Refusal):  # If a record needs the template, this fault is met again.
                end_of_turn, probe = encoder.end_of_turn(), encoder.probe_ids()
        self.used = UsedChat(
            named=chat.template,
            template=template,
            variables=chat.variables,
            reasoning=chat.reasoning,
            end_of_turn=end_of_turn,
            tokenizer_settings=settings_digest(tokenizer),
            probe=probe,
        )
        decisive = self.used.model_dump(exclude={"named"})
        self.settings = xxhash.xxh3_128_hexdigest(json.dumps(decisive, sort_keys=True).encode())

    def write(self, prefix: str, inputs: list[Input], record: Prepared) -> None:
        options, reader, header = self._options, InputReader(inputs), Header(chat=self.used)
        dtype = np.int16 if self._tokenizer.largest_id() < 2**15 else np.int32  # The sign is the mask.
        learned, has_turns, has_completions = 0, False, False
        with (
            worker_pool(self._encode, options.workers) as in_order,
            writing_shard(prefix, dtype, record, reader, (CONVERSATIONS,)) as shard,
        ):
            (table,) = shard.further_files
            for batch in in_order(in_batches(_records(reader, header), _work_of, BATCH_BYTES)):
                for at, fault in batch.faults.items():
                    where = partial(_describe, inputs, header, batch.rows[at], fault)
                    if not options.skip_broken:
                        raise Refusal(f"{in_options(where())}. --skip-broken leaves such records out.")
                    skip_broken(record, where)
                    if record.broken <= SHOWN_FAULTS:
                        header.faults[header.rows + at] = fault
                lengths = batch.rows["length"]
                shard.add(batch.ids, np.cumsum(lengths[lengths > 0]))
                table.write(batch.rows.tobytes())
                header.rows += len(batch.rows)
                has_turns |= batch.has_turns
                _keep_least(header.unwritten, batch.unwritten)
                has_completions |= batch.has_completions
                learned += int(np.count_nonzero(batch.ids >= 0))
                record.empty += int(np.count_nonzero(batch.rows["kind"] == RowKind.ANSWERLESS))
            if not sum(record.documents) and not options.shard:
                raise Refusal(
                    f"{', '.join(options.inputs[:3])}: no conversation has anything to learn ({record.empty:,} have no "
                    f"answer, and {record.broken:,} are broken). Name files whose records have answers."
                )
            record.format = 2
            record.conversations = StoredConversations(
                header=finish_table(table, header),
                checksum=shard.finish(),
                settings=self.settings,
                learned=learned,
                has_turns=has_turns,
                has_completions=has_completions,
            )

    def _encode(self, batch: list[_Record]) -> _Encoded:
        tokenizer, runs, rows, faults, unwritten = self._tokenizer, [np.zeros(0, np.int32)], [], {}, {}
        tokenizer.has_turns = False
        for record in batch:
            tokenizer.needs, tokenizer.unwritten, where = 0, set(), (record.input, record.line, record.row)
            try:
                with _in_options():
                    documents = documents_of(Place("", record.line), pickle.loads(record.content), tokenizer)
            except BadRecord as error:
                faults[len(rows)] = str(error)
                rows.append((tokenizer.needs, 0, RowKind.BROKEN, *where))
                continue
            _keep_least(unwritten, dict.fromkeys(tokenizer.unwritten, tokenizer.needs))
            if not documents:
                rows.append((NEVER_FITS if documents is None else tokenizer.needs, 0, RowKind.ANSWERLESS, *where))
                continue
            kind = RowKind.ONLY_DOCUMENT if len(documents) == 1 else RowKind.FIRST_DOCUMENT
            for ids, learned in documents:
                runs.append(with_mask(np.array(ids, np.int32), np.r_[False, learned[1:]]))
                rows.append((tokenizer.needs, len(ids), kind, *where))
                kind = RowKind.FURTHER_DOCUMENT
        flags = tokenizer.has_turns, bool(tokenizer.boundaries)
        return _Encoded(np.concatenate(runs), np.array(rows, ROW), faults, unwritten, *flags)


def _records(reader: InputReader, header: Header) -> Iterator[_Record]:
    """Notes in `header` each file that it opens."""
    for number, file in enumerate(reader.inputs):
        with reader.opened(file) as raw:
            part = file.part if holds_lines(file.path, raw) else range(file.size)
            header.inputs.append(noted := InputPart(path=file.path, start=part.start, stop=part.stop))
            for place, record in scan(file.path, raw, file.part):
                yield _Record(number, place.line, place.row, _pickled(record))
        if part.stop < file.size:
            noted.lines = _lines_begun(file, part)


def _pickled(record: dict[str, Any] | Broken) -> bytes:
    try:
        return pickle.dumps(record)
    except RecursionError:
        return pickle.dumps(Broken("the record is nested too deeply"))


def _work_of(record: _Record) -> int:
    return len(record.content) + 256  # Even a short record takes some work.


def _lines_begun(file: Input, part: range) -> int:
    """Counts the lines that begin in this part of the file's bytes."""
    if not part:
        return 0
    with open_raw(file.path, file.opener) as raw:
        return count_newlines(raw, max(part.start - 1, 0), part.stop - 1) + (part.start == 0)


def _describe(inputs: list[Input], header: Header, row: np.void, fault: str) -> str:
    file, before = inputs[row["input"]], range(header.inputs[row["input"]].start)
    return f"{Place(file.path, int(row['line']), int(row['row']), partial(_lines_begun, file, before))}: {fault}"


def _keep_least(least: dict[str, int], others: dict[str, int]) -> None:
    least |= {name: min(value, least.get(name, value)) for name, value in others.items()}


@contextmanager
def _in_options() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(in_options(str(refusal))) from None
