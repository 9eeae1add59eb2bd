"""Small text files, as people's editors save them."""

import codecs
from pathlib import Path

from .errors import Refusal

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path, max_bytes: int) -> str:
    """A settings file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with `\\n` ending each line."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise Refusal(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB; is it the right file?")
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Refusal(f"{path}, line {line}: this is not {error.encoding.upper()} text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte of the first character, which in these formats is ASCII.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(raw[:2].find(0), "utf-8")
