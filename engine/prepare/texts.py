"""Prepares raw text: reads it, cuts long documents, and tokenises them."""

from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np

from ...parallel_state.errors import Refusal
from ..data.boundaries import Boundaries
from ..data.documents import TextChunk, holds_records, plain_texts, record_texts
from ..data.prepared import Prepared
from ..data.records import Broken
from ..data.streams import unpacked
from ..data.text import Passage, batches, cut, tokenise
from ..data.tokenizer import Tokenizer
from ..job.report import say
from .inputs import Input, InputReader
from .options import Options
from .report import skip_broken
from .shard import writing_shard
from .workers import worker_pool

WAYS_OUT = {  # The advice for a broken record is chosen by these words in its fault.
    "'messages'": "Give conversations by themselves, in a file named .jsonl, .json or .parquet, and without --field",
    "has no field": "Choose one with --field",
    "another encoding": "Save it as UTF-8",
}


def write_texts(prefix: str, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
    reader, used = _Reader(inputs, tokenizer, record, options), record.tokenizer
    work = partial(tokenise, tokenizer=tokenizer, boundaries=Boundaries(used.bos, used.eos))
    dtype = np.uint16 if used.size < 65500 else np.int32  # Megatron chooses alike.
    with worker_pool(work, options.workers) as in_order, writing_shard(prefix, dtype, record, reader) as shard:
        for ids, ends in in_order(batches(reader.passages())):
            shard.add(ids, ends)
        if not sum(record.documents) and not options.shard:
            raise Refusal(
                f"{', '.join(options.inputs[:3])}: no document has any text ({record.empty:,} are empty, and "
                f"{record.broken:,} broken). Check the inputs and --field."
            )
        shard.finish()


class _Reader(InputReader):
    """Reads the inputs in order, and counts in `record` what it skips."""

    def __init__(self, inputs: list[Input], tokenizer: Tokenizer, record: Prepared, options: Options) -> None:
        super().__init__(inputs)
        self._tokenizer, self._record, self._options = tokenizer, record, options

    def passages(self) -> Iterator[Passage]:
        for file in self.inputs:
            with self.opened(file) as raw:
                yield from cut(file.path, self._texts(file, raw), self._tokenizer)

    def _texts(self, file: Input, raw: IO[bytes]) -> Iterator[TextChunk]:
        if not holds_records(file.path, raw):
            if unpacked(raw).read(2) == b'{"':
                say(f"warning: {file.path} is read as plain text, but starts like JSON. For records, name it .jsonl.")
            yield from plain_texts(file.path, raw, file.part, self._options.separator)
            return
        for text, last in record_texts(file.path, raw, file.part, self._options.field or "text", self._on_broken):
            self._record.empty += not text
            yield text, last

    def _on_broken(self, record: Broken) -> None:
        if not self._options.skip_broken:
            usual = next((advice for cause, advice in WAYS_OUT.items() if cause in record.fault), "Mend the record")
            raise Refusal(f"{record.fault}. {record.way_out or usual}, or leave such records out with --skip-broken.")
        skip_broken(self._record, lambda: record.fault)
