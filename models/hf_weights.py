"""Reads Hugging Face weights by slice, so that no rank ever holds more than its own part of a model."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..parallel_state.errors import Refusal
from ..parallel_state.pieces import Piece
from .architecture import Architecture
from .hub import WEIGHT_FILES, locate
from .spec import EMBEDDING, HEAD

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_MAX_INDEX_BYTES = 64 * 2**20
_COMPARED_ROWS = 4096
_DESCRIBE = "give `model` the sizes and the model_type that these weights were trained with"
_FETCH_AGAIN = "copy the model again, or for a hub id run `hf download ID --force-download`"
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, slices: tuple[slice, ...]) -> torch.Tensor:
        # Mapped anew for each read: the pages of a file that stayed open would add up to the whole model.
        with _opened(self.file) as tensors:
            return tensors.get_slice(self.name)[slices]


def read_hf_weights(source: str, pieces: dict[str, Piece], architecture: Architecture) -> None:
    """Fills `pieces` from a folder or hub id. The whole model is checked, so that all ranks refuse alike."""
    folder = locate(source, WEIGHT_FILES, "model.hf")
    stored = _list_tensors(folder)
    for tensor in stored.values():
        if tensor.dtype not in ("F64", "F32", "F16", "BF16"):
            raise Refusal(
                f"{tensor.file}: {tensor.name} is {tensor.dtype}, so the model is quantised; use a bf16 release of it"
            )
    if architecture.tie_word_embeddings and HEAD in stored:
        head = stored.pop(HEAD)
        if not _equal(head, stored.setdefault(EMBEDDING, head)):
            raise Refusal(
                f"{source}: {HEAD} differs from {EMBEDDING}, and model.tie_word_embeddings=true would drop it; "
                "set model.tie_word_embeddings=false"
            )
    # Whether the config may have fewer layers than the files is decided where a run inherits its model.
    shapes = {name: tensor.shape for name, tensor in stored.items() if _layer(name) < architecture.num_hidden_layers}
    check_shapes(source, shapes, architecture.parameter_shapes())
    with torch.no_grad():
        for name, piece in pieces.items():
            if piece.data.numel():
                piece.data.copy_(stored[name].read(piece.slices))


def stored_layers(source: str) -> int:
    """Tells how many layers the files hold, whatever `config.json` says."""
    return 1 + max(map(_layer, _list_tensors(locate(source, WEIGHT_FILES, "model.hf"))), default=-1)


def stored_vocab_size(source: str) -> int | None:
    stored = _list_tensors(locate(source, WEIGHT_FILES, "model.hf"))
    return next((stored[name].shape[0] for name in (EMBEDDING, HEAD) if name in stored and stored[name].shape), None)


def check_shapes(source: str, stored: Shapes, expected: Shapes, head: str = HEAD) -> None:
    """Refuses stored weights that are not exactly the model's."""
    for name, shape in expected.items():
        if name not in stored:
            way_out = "set model.tie_word_embeddings=true" if name == head else _DESCRIBE
            raise Refusal(f"{source} has no tensor {name}, which the model needs; {way_out}")
        if stored[name] != shape:
            is_vocabulary = name == head or "embed" in name
            fits_but_for_rows = is_vocabulary and len(shape) == 2 and stored[name][1:] == shape[1:]
            way_out = f"set model.vocab_size={stored[name][0]}" if fits_but_for_rows else _DESCRIBE
            raise Refusal(
                f"{source}: {name} has shape {list(stored[name])}, but the model needs {list(shape)}; {way_out}"
            )
    dropped = [name for name in stored if name not in expected]
    if dropped:
        more = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
        raise Refusal(
            f"{source} holds {min(dropped)}{more}, which the model would drop; check model.model_type, "
            "model.attention_bias, model.mlp_bias and model.tie_word_embeddings"
        )


def _layer(name: str) -> int:
    """Returns -1 for a weight outside the layers."""
    return int(match[1]) if (match := re.match(r"model\.layers\.(\d{1,9})\.", name)) else -1


def _list_tensors(folder: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for file in _weight_files(folder):
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                if name.endswith("rotary_emb.inv_freq"):  # Old files carry this table, which the config decides.
                    continue
                if not (full_name := _own_name(name)):
                    continue
                if full_name in stored:
                    raise Refusal(f"{name} is in both {stored[full_name].file} and {file}; {_FETCH_AGAIN}")
                header = tensors.get_slice(name)
                stored[full_name] = _Stored(file, name, tuple(header.get_shape()), header.get_dtype())
    return stored


def _own_name(name: str) -> str | None:
    """Returns None for a tensor that only a multimodal model's images pass through."""
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
        return None
    name = re.sub(r"^(model\.)?language_model\.", "", name)
    return f"model.{name}" if name.startswith(("layers.", "embed_tokens.", "norm.")) else name  # It had no head.


def _weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists():  # It wins over an index, as in Transformers.
        return [folder / SINGLE_FILE]
    if not index.exists():
        raise Refusal(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Weights in .bin or .pt files are pickles, which can "
            "run code, and are never read. Load the model and its tokenizer in Transformers, `save_pretrained` both to "
            "a FOLDER, and set model.hf=FOLDER; or set model.init=random"
        )
    try:
        with index.open("rb") as file:
            names = sorted(set(json.loads(file.read(_MAX_INDEX_BYTES))["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise Refusal(f"{index} names {outside[0]}, which is outside its folder; {_FETCH_AGAIN}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{index} is not a readable index of weights ({error!r}); {_FETCH_AGAIN}") from None
    return [folder / name for name in names]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise Refusal(f"{file} is missing, unreadable or damaged ({error}); {_FETCH_AGAIN}") from None


def _equal(first: _Stored, second: _Stored) -> bool:
    if first.shape != second.shape or not first.shape:
        return False
    rows = first.shape[0]
    blocks = [(slice(start, min(start + _COMPARED_ROWS, rows)),) for start in range(0, rows, _COMPARED_ROWS)]
    return first is second or all(torch.equal(first.read(b).float(), second.read(b).float()) for b in blocks)
