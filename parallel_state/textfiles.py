"""Small text files: read as people's editors save them, and written whole."""

import json
import os
import uuid
from pathlib import Path

from .errors import Refusal


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with `\\n` ending each line."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise Refusal(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB; is it the right file?")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Refusal(f"{path}, line {line}: this is not {error.encoding.upper()} text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def replace_file(path: Path, content: bytes | str) -> None:
    """A reader sees the old file or all of the new one, whoever else writes it and whenever this is killed."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content if isinstance(content, bytes) else content.encode(errors="replace"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
