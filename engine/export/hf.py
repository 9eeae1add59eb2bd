"""A folder that Transformers loads: safetensors, `config.json` and the tokenizer."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from ...models.hf_config import to_hf_config
from ...models.hf_weights import INDEX_FILE, SINGLE_FILE
from ...parallel_state.errors import Refusal
from ..checkpoint.files import write_json
from ..data.tokenizer_digest import encoding_digest
from ..storage.locations import Location
from .destination import Folders
from .safetensors import LazyTensor, write_safetensors
from .weights import ExportedWeights, in_shards

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_hf(
    weights: ExportedWeights,
    folders: Folders,
    token_ids: dict[str, Any],
    note: Callable[[str], None],
    fused: bool = False,
) -> None:
    """The tokenizer is in the folder already, if there is one."""
    config, tokenizer = hf_config(weights), folders.small / "tokenizer.json"
    if config["model_type"] == "qwen2" and tokenizer.exists() and not _encodes_as_qwen(tokenizer):
        weights = _as_llama(weights)
        config = hf_config(weights)
        note(
            "For a qwen2 model, AutoTokenizer would put Qwen's rules in place of this tokenizer's. So the export is "
            "the llama that computes the same, with a bias of zero on each o_proj."
        )
    write_json(folders.small / "config.json", config | token_ids)
    if weights.left_out:
        note(
            f"The export lacks the pretrained model's {', '.join(weights.left_out)}, which Ithaca does not train. "
            "Its config.json declares no such tensors."
        )
    parts = weights.architecture.published_tensors(fused=weights.shapes if fused else ())
    _write_shards({name: LazyTensor.of(weights, part) for name, part in parts.items()}, folders.large)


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


def _write_shards(tensors: dict[str, LazyTensor], folder: Location) -> None:
    sizes = {name: tensor.size for name, tensor in tensors.items()}
    shards = in_shards(sizes)
    if len(shards) == 1:
        return write_safetensors(tensors, folder / SINGLE_FILE)
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors({name: tensors[name] for name in shard}, folder / file)
        files |= dict.fromkeys(shard, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})
