"""Reads Hugging Face weights by slice, so that no rank ever holds more than its own part of a model."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..parallel_state.errors import Refusal
from ..parallel_state.layout import overlap, within
from ..parallel_state.pieces import Piece
from .architecture import Architecture
from .ffn.experts import DOWN, GATE_UP
from .hf_tensors import WeightPart
from .hub import WEIGHT_FILES, locate
from .mixture import Mixture, published_tensors
from .spec import EMBEDDING, HEAD, ModelSpec

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_MAX_INDEX_BYTES = 64 * 2**20
_MAPPED_BYTES = 2**28  # A file is mapped anew after this many, or its pages would add up to the whole model.
_COMPARED_ROWS = 4096
_FLOATS = ("F64", "F32", "F16", "BF16")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.")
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
        with _opened(self.file) as tensors:
            return tensors.get_slice(self.name)[slices]


class HfWeights:
    """The weights in a folder or hub id. Their files are listed once, however often they are read."""

    def __init__(self, source: str, family: type[Architecture]) -> None:
        self._source = source
        self._stored = _list_tensors(locate(source, WEIGHT_FILES, "model.hf"), family)
        self._parts: dict[ModelSpec, dict[str, list[tuple[_Stored, WeightPart]]]] = {}
        self.layers = 1 + max(map(_layer, self._stored), default=-1)  # `config.json` may say otherwise.
        tables = (self._stored[name].shape for name in (EMBEDDING, HEAD) if name in self._stored)
        self.vocab_size = next((shape[0] for shape in tables if shape), None)

    @torch.no_grad()
    def read(self, pieces: dict[str, Piece], model: Architecture) -> None:
        """Fills `pieces`. The whole model is checked, so that all ranks refuse alike."""
        if (spec := model.spec) not in self._parts:
            self._parts[spec] = self._match(model)
        parts, by_file = self._parts[spec], defaultdict(deque)
        for weight, piece in pieces.items():
            wanted = piece.ranges
            for tensor, part in parts[weight]:
                if all(common := [overlap(own, span) for own, span in zip(wanted, part.box, strict=True)]):
                    slices = tuple(map(within, common, part.box))[-len(part.shape) :]
                    by_file[tensor.file].append((piece.data[tuple(map(within, common, wanted))], tensor.name, slices))
        for file, reads in by_file.items():
            while reads:
                with _opened(file) as tensors:
                    mapped = 0
                    while reads and mapped < _MAPPED_BYTES:
                        target, name, slices = reads.popleft()
                        mapped += target.copy_(tensors.get_slice(name)[slices]).nbytes

    def _match(self, model: Architecture) -> dict[str, list[tuple[_Stored, WeightPart]]]:
        """Returns the tensors of each weight. Files that do not hold exactly this model are refused."""
        # Whether the config may have fewer layers than the files is decided where a run inherits its model.
        layers, source = model.num_hidden_layers, self._source
        stored = {name: tensor for name, tensor in self._stored.items() if _layer(name) < layers}
        if quantised := next((each for each in stored.values() if each.dtype not in _FLOATS), None):
            raise Refusal(
                f"{quantised.file}: {quantised.name} is {quantised.dtype}, so the model is quantised; "
                "use a bf16 release of it"
            )
        if model.tie_word_embeddings and HEAD in stored:
            head = stored.pop(HEAD)
            if not _equal(head, stored.setdefault(EMBEDDING, head)):
                raise Refusal(
                    f"{source}: {HEAD} differs from {EMBEDDING}, and model.tie_word_embeddings=true would drop it; "
                    "set model.tie_word_embeddings=false"
                )
        expected = published_tensors(model, fused=_is_fused(source, stored))
        _check_experts(source, stored, expected)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        check_shapes(source, shapes, {name: part.shape for name, part in expected.items()})
        parts = defaultdict(list)
        for name, part in expected.items():
            parts[part.weight].append((stored[name], part))
        return dict(parts)


def untrained_tensors(source: str, family: type[Architecture]) -> list[str]:
    """Describes the groups of stored tensors that the family leaves out. Of a sharded model it needs only the index."""
    if not (issubclass(family, Mixture) and family.hf_untrained):
        return []
    folder = None
    with suppress(Refusal):
        folder = locate(source, [INDEX_FILE], "model.hf")
    if not (folder and (folder / INDEX_FILE).exists()):
        folder = locate(source, WEIGHT_FILES, "model.hf")
    return [f"{prefix}* ({what})" for prefix, what in _untrained(_files_by_tensor(folder), family).items()]


def _is_fused(source: str, stored: Collection[str]) -> bool:
    fused = next((name for name in stored if name.endswith((f".{GATE_UP}", f".{DOWN}"))), None)
    if fused and (single := next(filter(_EXPERT.match, stored), None)):
        raise Refusal(
            f"{source} holds both fused experts ({fused}) and single ones ({single}), so its files come from two "
            f"saves; {_FETCH_AGAIN}"
        )
    return bool(fused)


def _check_experts(source: str, stored: Collection[str], expected: Collection[str]) -> None:
    """Tells a config with another number of experts from files that have lost some."""
    found, needed = _experts_by_layer(stored), _experts_by_layer(expected)
    for layer, experts in needed.items():
        if layer in found and found[layer] != experts:
            odd = min(found[layer] ^ experts)
            all_alike = all(each == set(range(len(found[layer]))) for each in found.values())
            raise Refusal(
                f"{source} {'lacks' if odd in experts else 'holds'} {layer}.{odd}: it has {len(found[layer])} experts "
                f"there, and the model has {len(experts)}; {_DESCRIBE if all_alike else _FETCH_AGAIN}"
            )


def _experts_by_layer(names: Collection[str]) -> dict[str, set[int]]:
    experts = defaultdict(set)
    for match in filter(None, map(_EXPERT.match, names)):
        experts[match[1]].add(int(match[2]))
    return experts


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


def _untrained(names: Collection[str], family: type[Architecture]) -> dict[str, str]:
    """Returns the prefix of each group of tensors that the family leaves out, and what the group is."""
    markers = family.hf_untrained if issubclass(family, Mixture) else {}
    return {
        (_own_name(name) or name).removesuffix(marker): what
        for marker, what in markers.items()
        for name in sorted(names)
        if name.endswith(f".{marker}")
    }


def _list_tensors(folder: Path, family: type[Architecture]) -> dict[str, _Stored]:
    """A file that holds only untrained tensors is not opened, so it need not have been fetched."""
    files, stored = _files_by_tensor(folder), {}
    untrained = tuple(_untrained(files, family))
    for file in sorted({file for name, file in files.items() if not name.startswith(untrained)}):
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                if name.endswith("rotary_emb.inv_freq"):  # Old files carry this table, which the config decides.
                    continue
                if not (full_name := _own_name(name)) or full_name.startswith(untrained):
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


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists():  # It wins over an index, as in Transformers.
        with _opened(folder / SINGLE_FILE) as tensors:
            return dict.fromkeys(tensors.keys(), folder / SINGLE_FILE)
    if not index.exists():
        raise Refusal(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Weights in .bin or .pt files are pickles, which can "
            "run code, and are never read. Load the model and its tokenizer in Transformers, `save_pretrained` both to "
            "a FOLDER, and set model.hf=FOLDER; or set model.init=random"
        )
    try:
        with index.open("rb") as file:
            names = json.loads(file.read(_MAX_INDEX_BYTES))["weight_map"]
        paths = {name: folder / name for name in sorted(set(names.values()))}
        if outside := [name for name in paths if Path(name).name != name]:
            raise Refusal(f"{index} names {outside[0]}, which is outside its folder; {_FETCH_AGAIN}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{index} is not a readable index of weights ({error!r}); {_FETCH_AGAIN}") from None
    return {tensor: paths[name] for tensor, name in names.items()}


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
