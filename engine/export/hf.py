"""A folder that Transformers loads: safetensors, `config.json` and the tokenizer."""

import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from ...models.hf_config import to_hf_config
from ...models.hf_weights import INDEX_FILE, SINGLE_FILE
from ...parallel_state.errors import Refusal
from ..checkpoint.files import write_json, writing
from ..data.tokenizer_digest import encoding_digest
from .weights import ExportedWeights, in_shards

_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_hf(weights: ExportedWeights, folder: Path, token_ids: dict[str, Any], note: Callable[[str], None]) -> None:
    """The tokenizer is in the folder already, if there is one."""
    config, tokenizer = hf_config(weights), folder / "tokenizer.json"
    if config["model_type"] == "qwen2" and tokenizer.exists() and not _encodes_as_qwen(tokenizer):
        weights = _as_llama(weights)
        config = hf_config(weights)
        note(
            "For a qwen2 model, AutoTokenizer would put Qwen's rules in place of this tokenizer's. So the export is "
            "the llama that computes the same, with a bias of zero on each o_proj."
        )
    write_json(folder / "config.json", config | token_ids)
    _write_shards(weights, folder)


def hf_config(weights: ExportedWeights) -> dict[str, Any]:
    """The length is raised last, when the RoPE types that default to it have been given their original one."""
    config = to_hf_config(weights.architecture, str(weights.dtype))
    return config | {"max_position_embeddings": max(config["max_position_embeddings"], weights.trained_length)}


def _encodes_as_qwen(path: Path) -> bool:
    """Transformers 5 keeps only the vocabulary and the merges of a qwen2 model's tokenizer, whatever its class."""
    own, rules = json.loads(Tokenizer.from_file(str(path)).to_str()), Tokenizer(models.BPE())
    rules.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    rules.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    qwen = json.loads(rules.to_str()) | {"added_tokens": own["added_tokens"]}
    qwen["model"] |= {part: own["model"][part] for part in ("vocab", "merges") if part in own["model"]}
    return encoding_digest(own, sys.maxsize) == encoding_digest(qwen, sys.maxsize)


def _as_llama(weights: ExportedWeights) -> ExportedWeights:
    llama = weights.architecture.replace(model_type="llama", attention_bias=True)
    try:
        to_hf_config(llama, "fp32")
    except Refusal:
        raise Refusal(
            "for a qwen2 model, AutoTokenizer would put Qwen's rules in place of this run's tokenizer's, and no other "
            "family has this model's window or heads. Give --tokenizer none, and load the tokenizer from its own folder"
        ) from None
    return weights.recast(llama)


def _write_shards(weights: ExportedWeights, folder: Path) -> None:
    sizes = {name: weights.size(name) for name in weights.shapes}
    shards = in_shards(sizes)
    if len(shards) == 1:
        return write_safetensors(weights, sizes, folder / SINGLE_FILE)
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(weights, shard, folder / file)
        files |= dict.fromkeys(shard, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})


def write_safetensors(weights: ExportedWeights, names: Collection[str], path: Path, prefix: str = "") -> None:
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
