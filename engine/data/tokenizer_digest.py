"""Digests how a tokenizer encodes, whatever saved it. Prepared data stores the digest."""

import json
from typing import Any

import xxhash

# These change offsets, decoding or training, and never an id.
WITHOUT_EFFECT = {"trim_offsets", "special", "dropout"}


def encoding_digest(tokenizer: dict[str, Any], size: int) -> str:
    """`tokenizer` is a tokenizer.json as the library writes it. Ids from `size` on do not count."""
    model, normalizers = dict(tokenizer["model"]), _steps(tokenizer["normalizer"], "normalizers")
    added = [token for token in tokenizer["added_tokens"] if token["id"] < size]
    added = [_settings(token | {"normalized": token["normalized"] and bool(normalizers)}) for token in added]
    vocabulary, merges = model.pop("vocab"), model.pop("merges", [])
    if isinstance(vocabulary, list):  # Unigram lists its pieces with their scores.
        vocabulary = list(enumerate(vocabulary[:size]))
    else:
        prefix = model.get("continuing_subword_prefix") or ""
        merges = [(left, right) for left, right in merges if vocabulary[left + right[len(prefix) :]] < size]
        # An added token may or may not be listed in the model too.
        listed = {(number, token) for token, number in vocabulary.items() if number < size}
        vocabulary = sorted(listed | {(token["id"], token["content"]) for token in added})
    splitters = _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    parts = [normalizers, splitters, _settings(model), vocabulary, merges, added]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _steps(step: dict[str, Any] | None, members: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [_settings(step)] if step else []


def _settings(part: dict[str, Any]) -> dict[str, Any]:
    """Keeps the settings that are on. Off is spelled null, false or "", and a later library may add more."""
    return {
        name: value
        for name, value in part.items()
        if name not in WITHOUT_EFFECT and value is not None and value is not False and value != ""
    }
