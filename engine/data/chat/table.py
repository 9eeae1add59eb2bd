"""Reads and writes `PREFIX.conversations`, which says which prepared conversations fit a length, and where they lie.

The file has a row for each document and for each record without one, then tallies of each block of rows at the usual
lengths, and last a header in JSON. Checksums lead from `PREFIX.prepared.json` to the header, the tallies and the rows.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Any, Literal

import numpy as np
import xxhash
from pydantic import BaseModel, ValidationError

from ....parallel_state.errors import Refusal
from ..checksums import CHECKSUMS
from ..indexed import IndexedShard
from ..listing import Listing
from ..prepared import CONVERSATIONS, StoredConversations, TableHeader
from ..stored_files import stored_file

BLOCK_ROWS = 1024
BLOCKS_READ_AT_ONCE = 128
NEVER_FITS = 2**32 - 1
# At these values of `data.seq_len`, start-up reads the tallies and not the rows.
TALLIED_LENGTHS = sorted(factor << shift for factor in (2, 3) for shift in range(5, 21))

# `needs` is the least `seq_len + 1` at which the row's record fits. `line` and `row` are those of a `Place`.
ROW = np.dtype([("needs", "<u4"), ("length", "<u4"), ("kind", "u1"), ("input", "<u4"), ("line", "<i8"), ("row", "<i8")])
# `start` is the block's first token in the `.bin`. All that follow `records` depend on the length.
COUNTS = "records", "tokens", "documents", "overlong", "answerless", "broken", "split"
TALLY = np.dtype([("checksum", "<u8"), ("start", "<i8"), *((name, "<i8") for name in COUNTS)])


class RowKind(IntEnum):
    ONLY_DOCUMENT = 0
    FIRST_DOCUMENT = 1
    FURTHER_DOCUMENT = 2
    ANSWERLESS = 3
    BROKEN = 4


class UsedChat(BaseModel, frozen=True):
    """Says how `ithaca prepare` turned conversations into tokens."""

    named: str | None
    """This is `--chat-template`."""
    template: str | dict[str, str] | None
    """Prompts with completions need none."""
    variables: dict[str, Any]
    reasoning: Literal["learn", "as_rendered"]
    end_of_turn: int | None
    tokenizer_settings: str
    """Digests the files that name the special tokens, which a template may write."""
    probe: list[int] | None
    """This is `ChatTokenizer.probe_ids`."""


class InputPart(BaseModel):
    """Names a file whose records that begin in bytes `[start, stop)` went into this shard."""

    path: str
    start: int
    stop: int
    lines: int = 0
    """Counts the part's lines, if the next shard goes on in the same file."""


class Header(BaseModel):
    chat: UsedChat
    inputs: list[InputPart] = []
    rows: int = 0
    unwritten: dict[str, int] = {}
    """Maps what the template leaves out to the least `needs` of a record that has it."""
    faults: dict[int, str] = {}
    """Says what is wrong with the first broken records, by their rows."""
    tallies: dict[int, int] = {}
    """Maps each tallied length, in the file's order, to the checksum of its tallies."""


def selected(rows: np.ndarray, seq_len: int) -> dict[str, np.ndarray]:
    """Returns what each row adds to each of `COUNTS` at this length."""
    kind, fits = rows["kind"], rows["needs"] <= min(seq_len + 1, NEVER_FITS - 1)
    records = kind != RowKind.FURTHER_DOCUMENT
    return {
        "records": records,
        "tokens": rows["length"] * fits,
        "documents": fits & (rows["length"] > 0),
        "overlong": records & ~fits,
        "answerless": fits & (kind == RowKind.ANSWERLESS),
        "broken": fits & (kind == RowKind.BROKEN),
        "split": fits & (kind == RowKind.FIRST_DOCUMENT),
    }


def _tally(rows: np.ndarray, seq_len: int, known: np.ndarray) -> np.ndarray:
    """Returns the tallies `known`, of the blocks that `rows` make up, with the counts for this length."""
    tallies, firsts = known.copy(), np.arange(0, len(rows), BLOCK_ROWS)
    for name, values in selected(rows, seq_len).items():
        tallies[name] = np.add.reduceat(values, firsts, dtype=np.int64)
    return tallies


def _block_checksums(rows: np.ndarray) -> list[int]:
    return [xxhash.xxh3_64_intdigest(rows[at : at + BLOCK_ROWS].tobytes()) for at in range(0, len(rows), BLOCK_ROWS)]


def finish_table(file: IO[bytes], header: Header) -> TableHeader:
    """Appends the tallies and the header to a file that holds the rows, and says how to find the header."""
    rows_end = file.tell()
    header.rows = rows_end // ROW.itemsize
    blocks, start = -(-header.rows // BLOCK_ROWS), 0
    digests = {length: xxhash.xxh3_64() for length in TALLIED_LENGTHS}
    for first in range(0, blocks, BLOCKS_READ_AT_ONCE):
        offset = file.seek(first * BLOCK_ROWS * ROW.itemsize)
        rows = np.frombuffer(file.read(min(BLOCKS_READ_AT_ONCE * BLOCK_ROWS * ROW.itemsize, rows_end - offset)), ROW)
        ends = start + np.cumsum(rows["length"], dtype=np.int64)
        known = np.zeros(-(-len(rows) // BLOCK_ROWS), TALLY)
        known["checksum"], known["start"] = _block_checksums(rows), (ends - rows["length"])[::BLOCK_ROWS]
        start = int(ends[-1])
        for number, (length, digest) in enumerate(digests.items()):
            digest.update(content := _tally(rows, length, known).tobytes())
            file.seek(rows_end + (number * blocks + first) * TALLY.itemsize)
            file.write(content)
    header.tallies = {length: digest.intdigest() for length, digest in digests.items()}
    offset = file.seek(rows_end + len(digests) * blocks * TALLY.itemsize)
    file.write(content := header.model_dump_json().encode())
    return TableHeader(offset=offset, size=len(content), checksum=xxhash.xxh3_64_intdigest(content))


class ChatTable:
    """Reads a shard's table, on a disk or in a bucket. All that is read must match its checksum."""

    def __init__(self, shard: IndexedShard, stored: StoredConversations, listing: Listing | None = None) -> None:
        self.path, self.has_turns, place = shard.prefix + CONVERSATIONS, stored.has_turns, stored.header
        if shard.size and not (shard.checksums and shard.checksums.total == stored.checksum):
            raise Refusal(
                f"{shard.path} does not have the checksums that `ithaca prepare` recorded, so its mask cannot be "
                f"trusted. Copy it again with {shard.prefix}{CHECKSUMS}, or prepare it again with --overwrite."
            )
        if not (stamp := (listing or Listing()).stamp(self.path)):
            raise self._damaged("is missing")
        if stamp.size != place.end:
            raise self._damaged(f"has {stamp.size:,} bytes, but `ithaca prepare` wrote {place.end:,}")
        self._file = stored_file(self.path, stamp)
        self._file.may_be_touched = True
        try:
            self.header = Header.model_validate_json(self._checked(place.offset, place.size, place.checksum))
        except ValidationError:
            raise Refusal(f"{self.path} is from a later Ithaca. Use that, or prepare the data again.") from None

    def tallies(self, seq_len: int) -> np.ndarray:
        """Returns a `TALLY` for each block of rows."""
        stored, blocks = self.header.tallies, -(-self.header.rows // BLOCK_ROWS)
        length = seq_len if seq_len in stored else next(iter(stored))
        offset = self.header.rows * ROW.itemsize + list(stored).index(length) * blocks * TALLY.itemsize
        known = np.frombuffer(self._checked(offset, blocks * TALLY.itemsize, stored[length]), TALLY)
        return known if length == seq_len or not blocks else np.concatenate([*self._tallied_anew(known, seq_len)])

    def rows(self, first_block: int, tallies: np.ndarray) -> np.ndarray:
        """Returns the rows of the blocks that have these tallies."""
        first = first_block * BLOCK_ROWS
        end = min(first + len(tallies) * BLOCK_ROWS, self.header.rows)
        rows = np.frombuffer(bytes(self._file.read(first * ROW.itemsize, end * ROW.itemsize)), ROW)
        if _block_checksums(rows) != tallies["checksum"].tolist():
            raise self._damaged("does not match its checksum")
        return rows

    def verify_whole(self) -> None:
        for seq_len in *self.header.tallies, 0:  # A length that has no tallies takes reading every row.
            self.tallies(seq_len)

    def _tallied_anew(self, known: np.ndarray, seq_len: int) -> Iterator[np.ndarray]:
        for first in range(0, len(known), BLOCKS_READ_AT_ONCE):
            some = known[first : first + BLOCKS_READ_AT_ONCE]
            yield _tally(self.rows(first, some), seq_len, some)

    def _checked(self, offset: int, size: int, checksum: int) -> bytes:
        if xxhash.xxh3_64_intdigest(content := bytes(self._file.read(offset, offset + size))) != checksum:
            raise self._damaged("does not match its checksum")
        return content

    def _damaged(self, fault: str) -> Refusal:
        return Refusal(f"{self.path} {fault}. Copy it again, or run `ithaca prepare` again with --overwrite.")
