"""Reads the records of JSON Lines, JSON array and Parquet files as a stream."""

import io
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any, NamedTuple

from ...parallel_state.errors import Refusal
from .streams import CHUNK, TextReader, count_newlines, open_raw, owns_whole, peek, suffix_of, unpacked

PARQUET = {".parquet", ".pq"}
SUFFIXES = {".json", ".jsonl", ".jsonlines", ".ndjson", *PARQUET}
MAX_RECORD_CHARACTERS = 2**27
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
NOT_ONE_A_LINE = re.compile(r"\s*(\[\s*[{\]]|[\[{][ \t]*[\r\n])")  # An array or an indented object starts so.
KEEP_BAD_BYTES = "surrogateescape"  # Bad bytes are then blamed on their record, and the next one can be read.
SPACE = re.compile(r"[ \t\n]*")


class Place(NamedTuple):
    """Says where a record stands. JSON Lines has lines, Parquet has rows, and an array has both. They count from 1."""

    path: str
    line: int = 0
    row: int = 0
    lines_before: Callable[[], int] = int
    """Counts the lines before a reader's part of the file, which is done only when a message needs them."""

    def __str__(self) -> str:
        if not self.line:
            return f"{self.path}, row {self.row}"
        return f"{self.path}, line {self.lines_before() + self.line}" + (f" (record {self.row})" if self.row else "")


class Broken(NamedTuple):
    """Stands in for a record that cannot be read, where the next one can."""

    fault: str
    way_out: str = ""  # Without one, the reader gives its usual advice.


class Json(str):
    """Marks a value of Parquet's JSON type, which is still encoded."""


Scan = Iterator[tuple[Place, dict[str, Any] | Broken]]


def is_record_file(path: str) -> bool:
    return suffix_of(path) in SUFFIXES


def records_in(files: list[str]) -> Scan:
    """Yields the records of those files whose names say that they hold records."""
    for file in filter(is_record_file, files):
        with open_raw(file) as raw:
            yield from scan(file, raw)


def _layout(path: str, raw: IO[bytes]) -> tuple[str, bool, bool]:
    """Returns a file's encoding, whether it is Parquet, and whether it has a record on each line."""
    encoding, head = peek(raw)
    is_parquet = head.startswith("PAR1") or (suffix_of(path) in PARQUET and not head.startswith("{"))
    return encoding, is_parquet, not is_parquet and not NOT_ONE_A_LINE.match(head)


def holds_lines(path: str, raw: IO[bytes]) -> bool:
    """Tells whether a scan can begin at any line of the file."""
    encoding, _, is_lines = _layout(path, raw)
    return is_lines and encoding.startswith("utf-8") and unpacked(raw) is raw


def scan(path: str, raw: IO[bytes], part: range | None = None, column: str | None = None) -> Scan:
    """Yields the records that begin in `part` of the file's bytes. Parquet reads only `column`, if it has it.

    Parts that tile a file give each record once. One of them gets all of an array, a compressed file or UTF-16.
    """
    part = range(raw.seek(0, io.SEEK_END)) if part is None else part
    is_plain, (encoding, is_parquet, is_lines) = unpacked(raw) is raw, _layout(path, raw)
    try:
        if is_plain and is_parquet:
            yield from _parquet(path, raw, part, column)
        elif is_plain and is_lines and encoding.startswith("utf-8"):
            stop, start = _line_start(raw, part.stop), raw.seek(_line_start(raw, part.start))
            place = Place(path, lines_before=cache(lambda: count_newlines(raw, 0, start) if start else 0))
            yield from _lines(place, TextReader(raw, "utf-8", KEEP_BAD_BYTES, newline=""), stop - start)
        elif not owns_whole(raw, part):
            return
        elif is_parquet:
            with tempfile.TemporaryFile() as copy:  # Parquet is read from its end.
                shutil.copyfileobj(unpacked(raw), copy)
                yield from _parquet(path, copy, range(copy.tell()), column)
        else:
            text = TextReader(unpacked(raw), encoding, KEEP_BAD_BYTES)
            yield from _lines(Place(path), text) if is_lines else _Values(path, text).records()
    except UnicodeError as error:
        raise Refusal(f"{path} is not {encoding.upper()} text: {error}. Save it as UTF-8.") from None


def from_table(value: Any) -> Any:
    """Returns a Parquet record as JSON would have it, without the nulls that stand for other rows' fields."""
    if isinstance(value, Json):
        return json.loads(value)
    if isinstance(value, list):
        is_map = value and isinstance(value[0], tuple)
        return {k: from_table(v) for k, v in value} if is_map else [from_table(item) for item in value]
    if isinstance(value, dict):
        return {k: from_table(v) for k, v in value.items() if v is not None}
    return value


def _checked(value: Any, source: str) -> dict[str, Any] | Broken:
    try:
        source.encode()
    except UnicodeEncodeError as error:
        return Broken(f"byte {ord(source[error.start]) & 0xFF:#04x} is not UTF-8: the file has another encoding")
    return value if isinstance(value, dict) else Broken(f"{source.strip()[:40]!r} is not a JSON object")


def _explain(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        if error.doc[error.pos : error.pos + 8].count("\0") > 2:  # PowerShell's >> appends UTF-16.
            return "it has NUL characters: the file is damaged, or goes on in another encoding"
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        return f"this is not JSON ({error.msg.removesuffix(' at')}, near {near!r})"
    return "the record is nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"


def _lines(file: Place, text: IO[str], bytes_left: float = math.inf) -> Scan:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if (bytes_left := bytes_left - len(line.encode(errors=KEEP_BAD_BYTES))) < 0:
            return
        place = Place(file.path, number, 0, file.lines_before)
        if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            raise Refusal(f"{place}: {TOO_LONG}. JSON Lines has one record a line.")
        line = line.removeprefix("\ufeff")  # Joined files have byte order marks in the middle too.
        if line and not line.isspace():
            try:
                record = _checked(json.loads(line), line)
            except (ValueError, RecursionError) as error:
                record = Broken(_explain(error))
            yield place, record


def _line_start(raw: IO[bytes], offset: int) -> int:
    """Returns the offset of the first line that begins at or after `offset`."""
    if offset == 0:
        return 0
    raw.seek(offset - 1)
    while (line := raw.readline(CHUNK)) and not line.endswith(b"\n"):
        pass
    return raw.tell()


class _Values:
    """Parses an array's items, or objects that follow one another, from a window that slides over the text."""

    def __init__(self, path: str, text: IO[str]) -> None:
        self._path, self._text, self._decode = path, text, json.JSONDecoder().raw_decode
        self._window, self._at, self._line, self._row = "", 0, 1, 0

    def records(self) -> Scan:
        in_array = self._take("[")
        while not (in_array and self._take("]")) and (in_array or self._peek()):
            if in_array and self._row and not self._take(","):
                raise self._refusal("a comma is missing" if self._peek() else "the file ends inside the array")
            self._row += 1
            self._peek()
            yield Place(self._path, self._line, self._row), self._value()
        if self._peek():
            raise self._refusal("more follows the end of the array")

    def _value(self) -> dict[str, Any] | Broken:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
                if end + 16 < len(self._window) or not self._widen():  # A number may go on past the window.
                    return _checked(value, self._advance(end))
            except json.JSONDecodeError as error:
                at_the_edge = error.pos + 16 > len(self._window) or error.msg.startswith("Unterminated")
                if not (at_the_edge and self._widen()):
                    self._advance(error.pos)
                    raise self._refusal(_explain(error)) from None
            except UnicodeError:
                raise
            except (ValueError, RecursionError) as error:
                raise self._refusal(_explain(error)) from None

    def _widen(self) -> bool:
        if (left := len(self._window) - self._at) >= MAX_RECORD_CHARACTERS:
            raise self._refusal(TOO_LONG)
        if more := self._text.read(max(left, CHUNK)):  # Doubling keeps a long record's cost linear.
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> str:
        passed, self._at = self._window[self._at : end], end
        self._line += passed.count("\n")
        return passed

    def _peek(self) -> str:
        """Returns the next character that is not blank, or nothing at the end."""
        while space := SPACE.match(self._window, self._at):
            self._advance(space.end())
            if self._at < len(self._window) or not self._widen():
                break
        return self._window[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        return self._peek() == mark and bool(self._advance(self._at + 1))

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"{Place(self._path, self._line, self._row)}: {fault}. Mend the file, or save it again.")


def _parquet(path: str, raw: IO[bytes], part: range, column: str | None) -> Scan:
    import pyarrow
    from pyarrow import parquet

    row, size = 0, raw.seek(0, io.SEEK_END)
    try:
        file = parquet.ParquetFile(raw, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True)
        columns = [column] if column in file.schema_arrow.names else None
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        rows = sum(group.num_rows for group in groups)
        if rows != file.metadata.num_rows:
            raise ValueError("its counts of rows disagree")
        for index, group in enumerate(groups):
            end = row + group.num_rows
            if end > row and (row + end) * size // (2 * rows) in part:  # Rows count as equally large.
                at_once = min(max(group.num_rows * CHUNK // max(group.total_byte_size, 1), 1), 256)
                for batch in file.iter_batches(at_once, [index], columns, use_threads=False):
                    batch.validate(full=True)
                    kind = pyarrow.struct(batch.schema)
                    has_json = "arrow.json" in str(kind)
                    for record in batch.to_pylist():
                        row += 1
                        yield Place(path, row=row), _with_json_marked(record, kind) if has_json else record
                if row != end:
                    raise ValueError("a group of rows is not as long as the footer says")
            row = end
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:200]
        place = f"{path}, after row {row}," if row else path
        raise Refusal(f"{place} cannot be read as Parquet: {cause} Copy or download it again.") from None


def _with_json_marked(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_json_marked(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return [(key, _with_json_marked(item, kind.item_type)) for key, item in value]
    if isinstance(value, list):
        return [_with_json_marked(item, kind.value_type) for item in value]
    return Json(value) if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json" else value
