"""Presents the prepared conversations that fit `data.seq_len` as `raw.py` presents raw ones.

The mask is the sign of an id in the `.bin`: a token that is not learned is stored as `~id`. So tokens cannot be parted
from their mask, one checksum covers both, and a reader that knows nothing of masks meets an invalid id at once.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ....parallel_state.errors import Refusal
from ...config.data import ChatConfig
from ..indexed import IndexedShard
from ..records import Place
from ..shards import BoundedShard
from ..vocabulary import Vocabulary
from .census import Census, LeftOut, too_long
from .table import BLOCK_ROWS, COUNTS, ChatTable, InputPart, selected


def with_mask(ids: np.ndarray, learned: np.ndarray) -> np.ndarray:
    return np.where(learned, ids, ~ids)


class StoredShard:
    """Pairs a shard's tokens with its table, at one length. `before` is the shard before it in the source."""

    def __init__(
        self, tokens: IndexedShard, table: ChatTable, seq_len: int, tallies: np.ndarray, before: "StoredShard | None"
    ) -> None:
        self.tokens, self.table, self.seq_len, self.tallies = tokens, table, seq_len, tallies
        inputs, reached = table.header.inputs, before._reached if before else None
        self._paths, self._lines_before = [part.path for part in inputs], 0
        # A shard counts lines from the start of its own part of a file, so those of earlier shards are added here.
        if inputs and inputs[0].start:
            if reached and (reached.path, reached.stop) == (inputs[0].path, inputs[0].start):
                self._lines_before = reached.lines
            else:
                self._paths[0] += f" (from byte {inputs[0].start:,})"
        self._reached: InputPart | None = reached
        if inputs:
            lines = inputs[-1].lines + self._lines_before * (len(inputs) == 1)
            self._reached = InputPart(path=self._paths[-1], start=0, stop=inputs[-1].stop, lines=lines)

    def rows(self, block: int) -> np.ndarray:
        return self.table.rows(block, self.tallies[block : block + 1])

    def place(self, row: np.ndarray | np.void) -> Place:
        number, line = int(row["input"]), int(row["line"])
        if not line:  # Parquet's rows are counted from the start of the file.
            return Place(self.table.header.inputs[number].path, row=int(row["row"]))
        return Place(self._paths[number], line + self._lines_before * (number == 0), int(row["row"]))

    def first(self, count: str) -> str:
        """Names the first record that adds to one of `COUNTS`, with its fault if that is known."""
        number = int(np.flatnonzero(self.tallies[count])[0])
        rows = self.rows(number)
        at = int(np.argmax(selected(rows, self.seq_len)[count]))
        fault = self.table.header.faults.get(number * BLOCK_ROWS + at) if count == "broken" else None
        return f"{self.place(rows[at])}" + (f": {fault}" if fault else "")


class _Block(NamedTuple):
    """Describes the documents of a block of rows that fit."""

    rows: np.ndarray
    """Holds their numbers in the block."""
    edges: np.ndarray
    """Holds their bounds, from 0, as if those that do not fit were gone."""
    starts: np.ndarray
    """Says where each begins in the `.bin`."""


@lru_cache(1024)  # This bounds the memory for all sources together.
def _fitting(shard: StoredShard, number: int) -> _Block:
    rows = shard.rows(number)
    kept, lengths = np.flatnonzero(selected(rows, shard.seq_len)["documents"]), rows["length"].astype(np.int64)
    starts = shard.tallies["start"][number] + np.cumsum(lengths) - lengths
    return _Block(kept, np.r_[0, np.cumsum(lengths[kept])], starts[kept])


class PreparedConversations(BoundedShard):
    """Lays end to end the documents of some shards that fit. It keeps an entry for each block of them."""

    def __init__(self, stored: Sequence[StoredShard]) -> None:
        self.path, self.origins, self._stored = stored[0].tokens.path, _Origins(self), stored
        tallies = [shard.tallies for shard in stored]
        self._first_blocks = np.cumsum([0, *map(len, tallies)])
        self._first_tokens, self._first_documents = (
            np.cumsum(np.concatenate([[0], *(each[count] for each in tallies)])) for count in ("tokens", "documents")
        )

    @property
    def size(self) -> int:
        return int(self._first_tokens[-1])

    @property
    def documents(self) -> int:
        return int(self._first_documents[-1])

    def bounds(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        firsts, edges = [], []
        for index, _, block, documents in self._touched(start, stop):
            firsts.append(int(self._first_documents[index]) + documents.start)
            edges.append(self._first_tokens[index] + block.edges[documents.start + bool(edges) : documents.stop + 1])
        return firsts[0], np.concatenate(edges)

    def read(self, start: int, stop: int, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
        runs = []
        for index, shard, block, documents in self._touched(start, stop):
            edges = self._first_tokens[index] + block.edges[documents.start : documents.stop + 1]
            shifts = block.starts[documents] - edges[:-1]
            heads = np.flatnonzero(np.r_[True, shifts[1:] != shifts[:-1]])  # Adjacent documents are read in one go.
            cuts = np.r_[edges[heads], edges[-1]].clip(start, stop).tolist()
            for low, high, shift in zip(cuts, cuts[1:], shifts[heads].tolist(), strict=False):
                runs.append(shard.tokens.tokens(low + shift, high + shift))
        stored = np.concatenate(runs)
        ids = with_mask(stored, learned := stored >= 0)
        vocabulary.check(ids, self.path, start)
        return ids, learned

    def origin(self, document: int) -> tuple[str, int]:
        if not 0 <= document < self.documents:
            raise IndexError(document)
        index = int(np.searchsorted(self._first_documents, document, "right")) - 1
        shard, number = self._block_at(index)
        row = _fitting(shard, number).rows[document - self._first_documents[index]]
        place = shard.place(shard.rows(number)[row])
        return place.path, place.row or place.line

    def _touched(self, start: int, stop: int) -> Iterator[tuple[int, StoredShard, _Block, slice]]:
        """Yields each block that has tokens of `[start, stop)`: its index, its shard, itself, and those documents."""
        firsts = self._first_tokens
        for index in range(np.searchsorted(firsts, start, "right") - 1, np.searchsorted(firsts, stop)):
            if firsts[index] < firsts[index + 1]:
                shard, number = self._block_at(index)
                block = _fitting(shard, number)
                first = int(np.searchsorted(block.edges[1:], start - firsts[index], "right"))
                yield index, shard, block, slice(first, int(np.searchsorted(block.edges[:-1], stop - firsts[index])))

    def _block_at(self, index: int) -> tuple[StoredShard, int]:
        shard = int(np.searchsorted(self._first_blocks, index, "right")) - 1
        return self._stored[shard], index - int(self._first_blocks[shard])


class _Origins(Sequence[tuple[str, int]]):
    def __init__(self, shard: PreparedConversations) -> None:
        self._shard = shard

    def __len__(self) -> int:
        return self._shard.documents

    def __getitem__(self, document: Any) -> Any:
        return self._shard.origin(document)


def census_of(source: str, stored: Sequence[StoredShard], settings: ChatConfig, seq_len: int) -> Census:
    """Counts what this length leaves out, and refuses what `settings` would refuse of the raw files."""
    totals = {count: sum(int(shard.tallies[count].sum()) for shard in stored) for count in COUNTS}

    def left_out(count: str) -> LeftOut:
        firsts = (shard.first(count) for shard in stored if shard.tallies[count].any())
        return LeftOut(totals[count], next(firsts, ""))

    overlong, broken = left_out("overlong"), left_out("broken")
    if broken.count and settings.broken == "refuse":
        raise Refusal(
            f"data.chat.broken is refuse, but {source} was prepared with --skip-broken, which left out "
            f"{broken.count:,} records (the first is {broken.first}). Set data.chat.broken=skip, or mend them and "
            "prepare it again."
        )
    if overlong.count and settings.overlong == "refuse":
        raise too_long(overlong.first, seq_len)
    unwritten = (pair for shard in stored for pair in shard.table.header.unwritten.items())
    return Census(
        records=totals["records"],
        documents=totals["documents"],
        split=totals["split"],
        overlong=overlong,
        answerless=left_out("answerless"),
        broken=broken,
        unwritten={name for name, needs in unwritten if needs <= seq_len + 1},
    )
