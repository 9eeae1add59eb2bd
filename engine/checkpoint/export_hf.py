"""A folder that Transformers loads: safetensors, `config.json` and the tokenizer."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from ...models.hf_config import to_hf_config
from ...models.hf_weights import INDEX_FILE, SINGLE_FILE
from .export_tokenizer import write_tokenizer
from .files import write_json, writing
from .weights import SHARD_BYTES, Weights

_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_hf(weights: Weights, folder: Path, note: Callable[[str], None]) -> None:
    config = to_hf_config(weights.architecture, str(weights.dtype)) | write_tokenizer(weights.checkpoint, folder, note)
    settings = folder / "tokenizer_config.json"
    if config["model_type"] == "qwen2" and settings.exists() and b"Qwen2Tokenizer" not in settings.read_bytes():
        note(
            "For a qwen2 model, Transformers 5's AutoTokenizer normalises and splits text as Qwen does. "
            "Load this tokenizer with PreTrainedTokenizerFast to get the ids that the run trained on."
        )
    write_json(folder / "config.json", config)
    _write_shards(weights, folder)


def _write_shards(weights: Weights, folder: Path) -> None:
    sizes = {name: weights.size(name) for name in weights.shapes}
    shards: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not shards or sum(shards[-1].values()) + size > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = size
    if len(shards) == 1:
        return write_safetensors(weights, sizes, folder / SINGLE_FILE)
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(weights, shard, folder / file)
        files |= dict.fromkeys(shard, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})


def write_safetensors(weights: Weights, names: Collection[str], path: Path, prefix: str = "") -> None:
    """The library's own writer needs all of a file's tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + weights.size(name)
        header[prefix + name] = {
            "dtype": _SAFETENSORS_DTYPES[weights.dtype],
            "shape": weights.shapes[name],
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for rows in weights.blocks(name, range(weights.shapes[name][0])):
                file.write(weights.read(name, rows).view(torch.uint8).numpy().data)
