"""Raw text files, tokenised in memory. A file is one document, ended by one EOS."""

import codecs
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...parallel_state.errors import Refusal
from .tokenizer import Tokenizer

MAX_SOURCE_BYTES = 2**30
CONVERT = "convert the data to Megatron .bin/.idx files"
NOT_PLAIN_TEXT = {
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".npy", ".npz", ".pt", ".pkl", ".h5"),
    *(".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".tar", ".tgz", ".pdf", ".docx", ".rtf"),
}
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}


@dataclass(frozen=True)
class TextShard:
    path: str
    tokens: np.ndarray
    documents = 1

    @property
    def size(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, int, np.ndarray]:
        return self.tokens[start:stop].astype(np.int64), 0, np.array([0, self.size])


def read_texts(source: str, files: list[str], get_tokenizer: Callable[[], Tokenizer]) -> list[TextShard]:
    """Empty files are no documents."""
    sizes = [_plain_size(file) for file in files]
    if sum(sizes) > MAX_SOURCE_BYTES:
        raise Refusal(
            f"{source} has {sum(sizes):,} bytes of raw text, over the limit of {MAX_SOURCE_BYTES:,}: "
            f"each rank would tokenise and hold all of it. Use less, or {CONVERT}."
        )
    tokenizer = get_tokenizer()
    if sizes and max(sizes) > tokenizer.max_file_bytes:
        raise Refusal(
            f"{files[sizes.index(max(sizes))]} has {max(sizes):,} bytes, over the {tokenizer.max_file_bytes:,} "
            f"that this tokenizer takes as one document. Split it into a folder of files, or {CONVERT}."
        )
    return [TextShard(file, tokenizer.encode(text)) for file in files if (text := _read_text(file))]


def _plain_size(file: str) -> int:
    suffixes = [suffix.lower() for suffix in Path(file).suffixes if not suffix[1:].isdigit()]  # as in a.jsonl.001
    if suffixes and suffixes[-1] in NOT_PLAIN_TEXT:
        raise Refusal(
            f"{file} is a {suffixes[-1]} file, not plain text. Extract its text to .txt files, "
            f"leave it out with a glob such as '*.txt', or {CONVERT}."
        )
    if not os.path.isfile(file):
        raise Refusal(f"{file} is a broken link, a pipe or a device. Every rank must be able to read it as a file.")
    return os.path.getsize(file)


def _read_text(file: str) -> str:
    try:
        raw = Path(file).read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read {file}: {error.strerror}. Check the file and its permissions.") from None
    encoding = next((name for name, marks in MARKS.items() if raw.startswith(marks)), "utf-8")
    way_out = f"Save it as UTF-8, leave it out with a glob such as '*.txt', or {CONVERT}."
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise Refusal(
            f"{file} is not {encoding.upper()} text (byte {error.start} is {raw[error.start]:#04x}): "
            f"it is binary, or in another encoding. {way_out}"
        ) from None
    if "\0" in text:
        raise Refusal(f"{file} holds NUL characters: it is binary, or UTF-16 without a byte order mark. {way_out}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
