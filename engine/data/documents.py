"""Reads the texts in a file of any kind: one for each record, or one for a plain text file."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from ...parallel_state.errors import Refusal
from .records import Broken, Json, from_table, is_record_file, scan
from .streams import CHUNK, TextReader, open_raw, owns_whole, peek, suffix_of, unpacked
from .unsupported import media_in, preferences_in

NOT_TEXT = {
    *(".csv", ".tsv", ".arrow", ".npy", ".npz", ".pt", ".pkl", ".h5"),
    *(".bz2", ".xz", ".lz4", ".zip", ".tar", ".tgz", ".pdf", ".docx", ".rtf"),
}
# A data set's repository holds these files beside its records.
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|(sha\d+|md5)sums)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)
# One indented object, such as a notebook, is plain text.
START_OF_RECORDS = re.compile(r'PAR1|\s*(\{ *"|\[\s*\{\s*")')
LEAVE_OUT = "leave it out with a glob such as '*.txt'"

# This is some of a document's text, and whether the document ends with it.
TextChunk = tuple[str, bool]


def data_files(files: list[str]) -> list[str]:
    """Leaves out the files of a folder or a glob that only describe its records."""
    data = [file for file in files if not ABOUT_THE_DATA.fullmatch(os.path.basename(file))]
    files = data if any(map(is_record_file, data)) else files
    for file in files:
        if (suffix := suffix_of(file)) in NOT_TEXT:
            raise Refusal(f"{file} is a {suffix} file. Convert it to text, JSON Lines or Parquet, or {LEAVE_OUT}.")
    return files


def holds_records(path: str, raw: IO[bytes], format_1: bool = False) -> bool:
    """Decides by name, and by content where that does not tell, as with RC_2020.zst and Spark's part-00000.

    Runs of `format_1` looked only into compressed files, and only at the first bytes.
    """
    if is_record_file(path) or suffix_of(path) == ".txt":
        return is_record_file(path)
    if format_1:
        return (content := unpacked(raw)) is not raw and content.read(4).startswith((b'{"', b'[{"', b"PAR1"))
    _, head = peek(raw)
    return bool(START_OF_RECORDS.match(head))


class Kinds(NamedTuple):
    """Names the first file of each kind in a list of files."""

    records: str | None = None
    text: str | None = None
    """This is plain text that is named .txt."""
    other_text: str | None = None

    @classmethod
    def of(cls, files: Iterable[tuple[str, Callable[[str], IO[bytes]]]]) -> "Kinds":
        """Each file comes with its opener. An empty one is of no kind, unless its name tells."""
        first: dict[str, str] = {}
        for path, opener in files:
            if is_record_file(path) or suffix_of(path) == ".txt":
                first.setdefault("records" if is_record_file(path) else "text", path)
                continue
            with open_raw(path, opener) as raw:
                if unpacked(raw).read(1):
                    first.setdefault("records" if holds_records(path, raw) else "other_text", path)
        return cls(**first)

    @property
    def stray(self) -> str | None:
        """Returns a fault if a file lies among the records that may be a script, a log or a secret."""
        if not (self.records and self.other_text):
            return None
        return (
            f"{self.other_text} is plain text, among files of records such as {self.records}. Choose one kind with "
            "a glob such as 'FOLDER/**/*.jsonl' or 'FOLDER/**/*.py', or, if both are data, name the text .txt."
        )


def record_texts(
    path: str,
    raw: IO[bytes],
    part: range | None,
    field: str,
    on_broken: Callable[[Broken], None],
    format_1: bool = False,
) -> Iterator[TextChunk]:
    """`format_1` leaves a text of Parquet's JSON type in its quotes, as runs of that format read it."""
    for place, record in scan(path, raw, part, field):
        text = record if isinstance(record, Broken) else _text_of(record, field, format_1)
        if isinstance(text, Broken):
            on_broken(text._replace(fault=f"{place}: {text.fault}"))
        else:
            yield text, True


def _text_of(record: dict[str, Any], field: str, format_1: bool) -> str | Broken:
    if field not in record:
        lacking = Broken(f"the record has no field {field!r}, only {reprlib.repr(list(record))}")
        return preferences_in(record) or media_in(record) or lacking
    try:
        text = record[field].decode() if isinstance(record[field], bytes) else record[field]
        text = from_table(text) if isinstance(text, Json) and not format_1 else text
        if not isinstance(text, str):
            wrong = Broken(f"the field {field!r} is {'null' if text is None else reprlib.repr(text)}, not text")
            return preferences_in({field: text}) or media_in({field: text}) or wrong
        text.encode()
    except UnicodeError as error:
        return Broken(f"the field {field!r} is not valid Unicode ({getattr(error, 'reason', error)})")
    except (ValueError, RecursionError):
        return Broken(f"the field {field!r} has Parquet's JSON type, but is not JSON")
    return text


def plain_texts(path: str, raw: IO[bytes], part: range | None, separator: str | None) -> Iterator[TextChunk]:
    """Yields the file as one document, or the documents between its separators."""
    if part is not None and not owns_whole(raw, part):
        return
    held = ""  # This is held back, since it may be the start of a separator.
    for text in _decode(path, raw):
        if separator:
            *whole, rest = (held + text).split(separator)
            yield from ((document, True) for document in whole)
            edge = max(len(rest) - len(separator) + 1, 0)
            text, held = rest[:edge], rest[edge:]
        yield text, False
    yield held, True


def _decode(path: str, raw: IO[bytes]) -> Iterator[str]:
    encoding, _ = peek(raw)
    if encoding not in ("utf-16", "utf-32"):  # Without a byte order mark, a binary file could pass for either.
        encoding = "utf-8"
    content, way_out = unpacked(raw), f"Save it as UTF-8, or {LEAVE_OUT}."
    reader = TextReader(content, encoding)
    try:
        for number, text in enumerate(iter(lambda: reader.read(CHUNK), "")):
            if "\0" in text:
                raise Refusal(f"{path} holds NULs: it is binary, or UTF-16 without a byte order mark. {way_out}")
            yield text if number else text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        byte = content.tell() - len(error.object) + error.start
        raise Refusal(
            f"{path} is not {encoding.upper()} text (byte {byte} is {error.object[error.start]:#04x}): "
            f"it is binary, or in another encoding. {way_out}"
        ) from None
