"""Opens tokenizers for raw text: the built-in `bytes`, or one in Hugging Face's format."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers

from ...models.hub import TOKENIZER_FILES, VOCABULARIES, locate
from ...parallel_state.errors import Refusal
from ..config.schema import TokenizerSource
from ..storage.bucket_path import BucketPath
from ..storage.copies import local_copy
from ..storage.locations import in_bucket
from .tokenizer_digest import encoding_digest

# These files are asked for the EOS and the BOS in this order.
CONFIG_FILES = ["tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"]
TEMPLATE_FILE = "chat_template.jinja"
OLDER_FILES = ["*.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"]
# `config.json` names the EOS of some tokenizers, and tells Transformers the class of others.
ALL_FILES = [*TOKENIZER_FILES, "config.json"]
MAX_FILE_BYTES = 2**28  # The largest tokenizers have about 35 MB.
CONVERT = """import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
print("\\n" + tokenizer.backend_tokenizer.to_str())"""
# This is part of `probe_digest`, the only digest that older records of `ithaca prepare` have.
PROBE = "Sing, O Muse: it's 1234567 LEAGUES  to Ithaca!\n\n\tdef f(x): café Ἰθάκη 漢字 🚢"


class Tokenizer:
    """Loads a tokenizer in Hugging Face's format from a folder, a file or the hub. Messages call the source `key`."""

    max_characters = 2**25  # The library needs over 100 bytes of memory for each character that it takes at once.

    def __init__(self, source: str, key: str) -> None:
        self.folder = locate(local_name(source), ["tokenizer.json", TEMPLATE_FILE, *CONFIG_FILES], key)
        named = Path(source).expanduser()
        self.name = str(named.absolute()) if named.exists() else source
        is_the_file = key != "model.hf" and named.is_file() and named.name not in CONFIG_FILES
        file = named if is_the_file else self.folder / "tokenizer.json"
        try:
            self.backend = _load(file) if file.is_file() else tokenizers.Tokenizer.from_str(_converted(source, key))
        except Refusal:
            raise
        except Exception as error:  # The library raises nothing more specific.
            raise Refusal(f"{file} is not a tokenizer: {error}. Copy it again, or change {key}.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(model := self.backend.model, tokenizers.models.BPE):
            model.dropout = None  # Ranks must agree on the tokens.
        self._digests: dict[int, str] = {}

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def size(self) -> int:
        """Returns one more than the largest id."""
        return max(self._vocabulary.values(), default=-1) + 1

    def ids(self, texts: list[str]) -> list[Sequence[int]]:
        """Encodes each text, and adds no special token."""
        try:
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise Refusal(f"The tokenizer {self.name} cannot encode the text: {error}. Choose another.") from None

    def token(self, number: int) -> str | None:
        return self.backend.id_to_token(number)

    def id_of(self, token: str, origin: str) -> int:
        if (number := self.backend.token_to_id(token)) is None:
            raise Refusal(f"{origin} {token!r}, which the tokenizer lacks. Name one that it has.")
        return number

    def digest(self, size: int) -> str:
        """Digests all that decides how text becomes the ids below `size`. Tokens added later do not count."""
        if size not in self._digests:
            self._digests[size] = encoding_digest(json.loads(self.backend.to_str()), size)
        return self._digests[size]

    def probe_digest(self, size: int) -> str:
        """Digests the vocabulary below `size` and one sentence's tokens. Different tokenizers can agree on it."""
        vocabulary = sorted((number, token) for token, number in self._vocabulary.items() if number < size)
        probe = None
        with suppress(Refusal):
            probe = self.ids([PROBE])
        return xxhash.xxh3_128_hexdigest(json.dumps([vocabulary, probe]).encode())

    def settings(self, name: str) -> dict[str, Any]:
        """Reads one of `CONFIG_FILES`, which may be missing."""
        settings = json.loads(_read(file)) if (file := self.folder / name).is_file() else {}
        if not isinstance(settings, dict):
            raise Refusal(f"{file} does not hold a JSON object. Mend it, or copy it again.")
        return settings

    def has_chat_template(self) -> bool:
        return (self.folder / TEMPLATE_FILE).exists() or bool(
            self.settings("tokenizer_config.json").get("chat_template")
        )

    def declared(self, kind: str) -> int:
        """Returns the id that the tokenizer's files give as its `eos` or its `bos`."""
        for name in CONFIG_FILES:
            settings = self.settings(name)
            token, number = settings.get(f"{kind}_token"), settings.get(f"{kind}_token_id")
            token = token.get("content") if isinstance(token, dict) else token
            number = number[0] if isinstance(number, list) and number else number
            if isinstance(token, str):
                return self.id_of(token, f"{self.folder / name} has {kind}_token")
            if isinstance(number, int) and 0 <= number < 2**31:
                return number
        raise Refusal(
            f"The tokenizer {self.name} names no {kind.upper()}. Set `{kind}_token` in its tokenizer_config.json, "
            "or choose another."
        )

    def leading_ids(self) -> list[int]:
        """Returns the ids that the post-processor puts before a text."""
        text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        encoding = self.backend.post_process(text)
        return encoding.ids[: len(list(takewhile(bool, encoding.special_tokens_mask)))]


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes are ids 0 to 255, and EOS is 256. It has no files."""

    eos_token, max_characters = "<|endoftext|>", 2**30

    def __init__(self) -> None:
        self.name, self.backend, self._digests = "bytes", byte_tokenizer(), {}

    def ids(self, texts: list[str]) -> list[Sequence[int]]:
        return [memoryview(text.encode()) for text in texts]

    def id_of(self, token: str, origin: str) -> int:
        if token != self.eos_token:
            raise Refusal(f"{origin} {token!r}, but the tokenizer `bytes` has no BOS, and one EOS. Leave it out.")
        return 256

    def probe_digest(self, size: int) -> str:
        return self.name

    def settings(self, name: str) -> dict[str, Any]:
        return {"eos_token_id": 256}

    def has_chat_template(self) -> bool:
        return False


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Builds the tokenizer `bytes` in Hugging Face's format."""
    # Byte-level tokenizers spell a visible Latin-1 byte as itself, and the others in turn from U+0100.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([ByteTokenizer.eos_token])
    return tokenizer


def local_name(name: str) -> str:
    """A checkpoint's tokenizer may lie in a bucket, and the libraries read only local files."""
    return str(local_copy(BucketPath.parse(name), [*ALL_FILES, *OLDER_FILES])) if in_bucket(name) else name


def tokenizer_named(name: str, key: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" and key != "model.hf" else Tokenizer(name, key)


def reachable(name: str, key: str = "the prepared data's tokenizer") -> Tokenizer | None:
    with suppress(Refusal):
        return tokenizer_named(name, key)
    return None


def open_tokenizer(source: TokenizerSource | None) -> Tokenizer:
    if not source:
        raise Refusal("The data has raw text, so set data.tokenizer: `bytes`, or a Hugging Face folder or hub id.")
    return tokenizer_named(*source)


def keeps_encoding(earlier: Tokenizer, later: Tokenizer) -> bool:
    """Tells whether `later` equals `earlier`, or only adds tokens to it."""
    return later.digest(earlier.size) == earlier.digest(earlier.size)


def tokenizer_files(name: str, key: str) -> dict[str, bytes]:
    """Reads the files that prepared data and checkpoints keep, by their paths. A model without a tokenizer has none."""
    folder, named = locate(local_name(name), ALL_FILES, key), Path(name).expanduser()
    paths = {str(path.relative_to(folder)): path for pattern in ALL_FILES for path in sorted(folder.glob(pattern))}
    if key != "model.hf" and named.is_file() and named.name not in paths:
        paths["tokenizer.json"] = named
    if not paths.keys() & VOCABULARIES:
        return {}
    files = {relative: _read(path, is_json=relative.endswith(".json")) for relative, path in paths.items()}
    if "tokenizer.json" in files:
        try:  # A checkpoint's config could name any file here.
            tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception:  # The library raises nothing more specific.
            raise Refusal(f"{paths['tokenizer.json']} is not a tokenizer. Copy it again, or change {key}.") from None
    return files


def _load(file: Path) -> tokenizers.Tokenizer:
    with suppress(Exception):
        return tokenizers.Tokenizer.from_file(str(file))
    return tokenizers.Tokenizer.from_buffer(_read(file))  # This is slower, but takes any encoding.


def _converted(source: str, key: str) -> str:
    """Converts an older tokenizer with Transformers. That imports torch, so it runs in a process of its own."""
    folder = locate(local_name(source), [*OLDER_FILES, *CONFIG_FILES], key)
    fault = f"{key}={source} has no tokenizer.json"
    if any(file for pattern in OLDER_FILES for file in folder.glob(pattern)):
        command = [sys.executable, "-P", "-X", "utf8", "-c", CONVERT, str(folder)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if not done.returncode:
            return done.stdout.splitlines()[-1].decode()
        cause = " ".join(done.stderr.decode(errors="replace").splitlines()[-1:])[:200]
        fault += f", and its other files could not be converted ({cause}), which needs `pip install transformers`"
    raise Refusal(f"{fault}. Give as the tokenizer `bytes`, or a folder or hub id that has that file.")


def _read(path: Path, is_json: bool = True) -> bytes:
    """JSON in any encoding becomes plain UTF-8, which is all that the libraries read."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise Refusal(f"{path} is not a file of at most {MAX_FILE_BYTES:,} bytes, as a tokenizer's are. Remove it.")
        content = path.read_bytes()
        return json.dumps(json.loads(content), ensure_ascii=False).encode() if is_json else content
    except (ValueError, RecursionError) as error:
        raise Refusal(f"Cannot read {path} as JSON: {error}. Mend it, or copy it again.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
