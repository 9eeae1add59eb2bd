"""A tokenizer as files, for the copies that prepared data and checkpoints keep."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from ...models.hub import TOKENIZER_FILES, VOCABULARIES, locate
from ...parallel_state.errors import Refusal

MAX_BYTES = 2**28  # of one file; the largest tokenizers have about 35 MB
# `config.json` names the EOS of some tokenizers, and tells Transformers the class of others.
PATTERNS = [*TOKENIZER_FILES, "config.json"]


def tokenizer_files(name: str, key: str) -> dict[str, bytes]:
    """Reads a tokenizer's files, by their paths in a Hugging Face folder. A model without a tokenizer has none."""
    folder, named = locate(name, PATTERNS, key), Path(name).expanduser()
    paths = {str(path.relative_to(folder)): path for pattern in PATTERNS for path in sorted(folder.glob(pattern))}
    if key != "model.hf" and named.is_file() and named.name not in paths:
        paths["tokenizer.json"] = named
    if not paths.keys() & VOCABULARIES:
        return {}
    files = {relative: _read(path, is_json=relative.endswith(".json")) for relative, path in paths.items()}
    if "tokenizer.json" in files:
        try:  # A checkpoint's config could name any file here.
            Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception:  # the library raises nothing more specific
            raise Refusal(f"{paths['tokenizer.json']} is not a tokenizer. Copy it again, or change {key}.") from None
    return files


def _read(path: Path, is_json: bool) -> bytes:
    """JSON becomes plain UTF-8, which is all that Transformers reads."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is not a file of at most {MAX_BYTES:,} bytes, as a tokenizer's are. Remove it.")
        content = path.read_bytes()
        return json.dumps(json.loads(content), ensure_ascii=False).encode() if is_json else content
    except (ValueError, RecursionError):
        raise Refusal(f"{path} is not a tokenizer's JSON. Mend it, or copy it again.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
