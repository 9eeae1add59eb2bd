"""A folder that Transformers loads: safetensors, `config.json` and the tokenizer."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ...models.hf_config import to_hf_config
from ...models.hf_weights import INDEX_FILE, SINGLE_FILE
from ...models.hub import TOKENIZER_FILES, VOCABULARIES, locate
from ...parallel_state.errors import Failure, Refusal
from .files import printable, read_whole, write_json, write_whole, writing
from .weights import SHARD_BYTES, Weights

_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_BYTES_EOS = "<|endoftext|>"


def write_hf(weights: Weights, folder: Path, note: Callable[[str], None]) -> None:
    config, run = to_hf_config(weights.architecture, str(weights.dtype)), weights.checkpoint.config
    tokenizer = run["data"].get("tokenizer") if isinstance(run.get("data"), dict) else None
    if tokenizer == "bytes":
        _write_byte_tokenizer(folder)
        config |= {"bos_token_id": None, "eos_token_id": 256}
    else:
        try:
            for name, content in _tokenizer_files(tokenizer, run["model"].get("hf")).items():
                write_whole(folder / name, content)
        except Failure as error:  # the weights must not be lost for want of a file that lies elsewhere
            note(f"The export has no tokenizer, so copy one into it. {printable(str(error), 600)}")
    settings = folder / "tokenizer_config.json"
    if config["model_type"] == "qwen2" and settings.exists() and b"Qwen2Tokenizer" not in settings.read_bytes():
        note(
            "For a qwen2 model, Transformers 5's AutoTokenizer normalises and splits text as Qwen does. "
            "Load this tokenizer with PreTrainedTokenizerFast to get the ids that the run trained on."
        )
    write_json(folder / "config.json", config)
    _write_shards(weights, folder)


def _write_shards(weights: Weights, folder: Path) -> None:
    sizes = {name: math.prod(shape) * weights.dtype.itemsize for name, shape in weights.shapes.items()}
    shards: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not shards or sum(shards[-1].values()) + size > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = size
    if len(shards) == 1:
        return _write_safetensors(weights, sizes, folder / SINGLE_FILE)
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_safetensors(weights, shard, folder / file)
        files |= dict.fromkeys(shard, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})


def _write_safetensors(weights: Weights, sizes: dict[str, int], path: Path) -> None:
    """The library's own writer needs all of a file's tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        place, end = [end, end + size], end + size
        header[name] = {
            "dtype": _SAFETENSORS_DTYPES[weights.dtype],
            "shape": weights.shapes[name],
            "data_offsets": place,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with writing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in sizes:
            for rows in weights.blocks(name, range(weights.shapes[name][0])):
                file.write(weights.read(name, rows).view(torch.uint8).numpy().data)


def _tokenizer_files(tokenizer: Any, hf: str | None) -> dict[str, bytes]:
    key, source = ("data.tokenizer", str(tokenizer)) if tokenizer else ("model.hf", hf)
    if not source:
        raise Refusal("The run sets neither data.tokenizer nor model.hf.")
    folder, named = locate(source, TOKENIZER_FILES, key), Path(source).expanduser()
    paths = {name: folder / name for name in TOKENIZER_FILES if (folder / name).is_file()}
    if tokenizer and named.is_file() and named.name not in (*TOKENIZER_FILES, "config.json"):
        paths["tokenizer.json"] = named
    if not paths.keys() & VOCABULARIES:
        raise Refusal(f"{key}={source} has none.")
    files = {name: read_whole(path, 2**30) for name, path in paths.items()}
    if "tokenizer.json" in files:
        try:  # training accepts other encodings than Transformers does, and a checkpoint could name any file here
            files["tokenizer.json"] = json.dumps(json.loads(files["tokenizer.json"]), ensure_ascii=False).encode()
            Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception:  # the library raises nothing more specific
            raise Refusal(f"{paths['tokenizer.json']} is not a tokenizer.") from None
        files.setdefault("tokenizer_config.json", b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n')
    return files


def _write_byte_tokenizer(folder: Path) -> None:
    # Byte-level tokenizers spell a visible Latin-1 byte as itself, and the others in turn from U+0100.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_BYTES_EOS])
    write_whole(folder / "tokenizer.json", tokenizer.to_str().encode())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _BYTES_EOS,
        "split_special_tokens": True,  # text that spells the EOS is still its bytes
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", settings)
