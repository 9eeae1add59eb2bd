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
from ..parallel_state.layout import within
from ..parallel_state.pieces import Piece
from .architecture import Architecture
from .hf_config import read_quantisation
from .hf_quantised import BlockFp8, Mxfp4
from .hf_tensors import Box, WeightPart, blocks_of
from .hub import WEIGHT_FILES, locate
from .spec import EMBEDDING, HEAD, ModelSpec, Shape

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_MAX_INDEX_BYTES = 64 * 2**20
_MAPPED_BYTES = 2**28  # A file is mapped anew after this many, or its pages would add up to the whole model.
_COMPARED_ROWS = 4096
_UNPACKED_VALUES = 2**22  # So many quantised values are unpacked at a time.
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

    def read(self, box: Box) -> torch.Tensor:
        with _opened(self.file) as tensors:
            return tensors.get_slice(self.name)[_slices(box)]


@dataclass(frozen=True)
class _Quantised:
    """Codes and their scales, which may be in another file. It has the shape of the tensor that they stand for."""

    form: BlockFp8 | Mxfp4
    codes: _Stored
    scales: _Stored
    shape: Shape

    def read(self, box: Box) -> torch.Tensor:
        return self.form.unpack(box, self.codes.read, self.scales.read)


_Tensor = _Stored | _Quantised


class HfWeights:
    """The weights in a folder or hub id. Their files are listed once, however often they are read."""

    def __init__(self, source: str, family: type[Architecture]) -> None:
        self._source = source
        self._stored = _with_scales(source, _list_tensors(locate(source, WEIGHT_FILES, "model.hf"), family))
        self._parts: dict[ModelSpec, dict[str, list[tuple[_Tensor, WeightPart]]]] = {}
        self.layers = 1 + max(map(_layer, self._stored), default=-1)  # `config.json` may say otherwise.
        tables = (self._stored[name].shape for name in (EMBEDDING, HEAD) if name in self._stored)
        self.vocab_size = next((shape[0] for shape in tables if shape), None)

    @torch.no_grad()
    def read(self, pieces: dict[str, Piece], model: Architecture) -> None:
        """Fills `pieces`. The whole model is checked, so that all ranks refuse alike."""
        by_file = defaultdict(deque)
        for target, tensor, box in self._reads(pieces, model):
            if isinstance(tensor, _Stored):
                by_file[tensor.file].append((target, tensor.name, _slices(box)))
                continue
            for block in blocks_of(box, _UNPACKED_VALUES):
                target[tuple(map(within, block, box))].copy_(tensor.read(block))
        for file, reads in by_file.items():
            while reads:
                with _opened(file) as tensors:
                    mapped = 0
                    while reads and mapped < _MAPPED_BYTES:
                        target, name, slices = reads.popleft()
                        mapped += target.copy_(tensors.get_slice(name)[slices]).nbytes

    def _reads(self, pieces: dict[str, Piece], model: Architecture) -> Iterator[tuple[torch.Tensor, _Tensor, Box]]:
        """Yields views of the pieces, each with the stored tensor and the box of it that it is to equal."""
        if (spec := model.spec) not in self._parts:
            self._parts[spec] = self._match(model)
        parts = self._parts[spec]
        for weight, piece in pieces.items():
            wanted = piece.ranges
            for tensor, part in parts[weight]:
                for common, box in part.find(wanted):
                    target = piece.data[tuple(map(within, common, wanted))]
                    target = target[0] if target.dim() > len(box) else target
                    yield target.mT if part.is_transposed else target, tensor, box

    def _match(self, model: Architecture) -> dict[str, list[tuple[_Tensor, WeightPart]]]:
        """Returns the tensors of each weight. Files that do not hold exactly this model are refused."""
        # Whether the config may have fewer layers than the files is decided where a run inherits its model.
        layers, source = model.num_hidden_layers, self._source
        stored = {name: tensor for name, tensor in self._stored.items() if _layer(name) < layers}
        for each in stored.values():
            if isinstance(each, _Stored) and each.dtype not in _FLOATS:
                raise Refusal(
                    f"{each.file}: {each.name} is {each.dtype}, so the model is quantised. That is read only as block "
                    "FP8 or MXFP4, with its scales and a quantization_config in config.json; use the model's files as "
                    "they were published, or a bf16 release of it"
                )
        if model.tie_word_embeddings and HEAD in stored:
            head = stored.pop(HEAD)
            if not _equal(head, stored.setdefault(EMBEDDING, head)):
                raise Refusal(
                    f"{source}: {HEAD} differs from {EMBEDDING}, and model.tie_word_embeddings=true would drop it; "
                    "set model.tie_word_embeddings=false"
                )
        # Transformers can save one of a layer's two weights of experts fused, and the other by expert.
        expected = model.published_tensors(fused=stored)
        _check_stored_once(source, stored, model)
        _check_experts(source, stored, expected)
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        check_shapes(source, shapes, {name: part.shape for name, part in expected.items()})
        parts = defaultdict(list)
        for name, part in expected.items():
            parts[part.weight].append((stored[name], part))
        return dict(parts)


def untrained_tensors(source: str, family: type[Architecture]) -> list[str]:
    """Describes the groups of stored tensors that the family leaves out. Of a sharded model it needs only the index."""
    if not family.hf_untrained:
        return []
    folder = None
    with suppress(Refusal):
        folder = locate(source, [INDEX_FILE], "model.hf")
    if not (folder and (folder / INDEX_FILE).exists()):
        folder = locate(source, WEIGHT_FILES, "model.hf")
    return [f"{prefix}* ({what})" for prefix, what in _untrained(_files_by_tensor(folder), family).items()]


def _with_scales(source: str, stored: dict[str, _Stored]) -> dict[str, _Tensor]:
    """Joins quantised tensors to their scales. Only if there are any does it need `config.json`."""
    tensors: dict[str, _Tensor] = dict(stored)
    stated = None
    if any(each.dtype not in _FLOATS for each in stored.values()):
        with suppress(Refusal):  # A tensor that is left without its scales is refused by name.
            stated = read_quantisation(source)
    if not stated:
        return tensors
    form = BlockFp8(*stated.block) if stated.block else Mxfp4()
    of_codes, of_scales = form.suffixes
    for name in [name.removesuffix(of_scales) for name in stored if name.endswith(of_scales)]:
        scales = stored[name + of_scales]
        if not (codes := stored.get(name + of_codes)) or (of_codes and name in stored):
            raise Refusal(f"{scales.file}: {scales.name} has no quantised tensor of its own to scale; {_FETCH_AGAIN}")
        shapes = form.shapes(codes.shape)
        if not (shapes and shapes[1] == scales.shape and form.holds(codes.dtype, scales.dtype)):
            size = f" with weight_block_size={list(stated.block)}" if stated.block else ""
            raise Refusal(
                f"{codes.file}: {codes.name} is {codes.dtype} {list(codes.shape)} and its scales are {scales.dtype} "
                f"{list(scales.shape)}, which is not the {stated.name}{size} that config.json states; use the "
                "config.json that came with these files, or a bf16 release of the model"
            )
        del tensors[name + of_codes], tensors[name + of_scales]
        tensors[name] = _Quantised(form, codes, scales, shapes[0])
    return tensors


def _check_stored_once(source: str, stored: Collection[str], model: Architecture) -> None:
    for single, part in model.published_tensors().items():
        if _EXPERT.match(single) and single in stored and part.weight in stored:
            raise Refusal(
                f"{source} holds both fused experts ({part.weight}) and single ones ({single}), so its files come "
                f"from two saves; {_FETCH_AGAIN}"
            )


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
    own_names = sorted(_own_name(name) for name in names)
    return {
        match[0]: what
        for pattern, what in family.hf_untrained.items()
        for match in filter(None, map(re.compile(pattern).match, own_names))
    }


def _list_tensors(folder: Path, family: type[Architecture]) -> dict[str, _Stored]:
    """A file that holds only untrained tensors is not opened, so it need not have been fetched."""
    files, stored = _files_by_tensor(folder), {}
    vision = (f"{outer}{module}." for module in family.hf_vision for outer in ("", "model."))
    left_out = (*_untrained(files, family), *vision)
    for file in sorted({file for name, file in files.items() if not _own_name(name).startswith(left_out)}):
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                if name.endswith("rotary_emb.inv_freq"):  # Old files carry this table, which the config decides.
                    continue
                if (full_name := _own_name(name)).startswith(left_out):
                    continue
                if full_name in stored:
                    raise Refusal(f"{name} is in both {stored[full_name].file} and {file}; {_FETCH_AGAIN}")
                header = tensors.get_slice(name)
                stored[full_name] = _Stored(file, name, tuple(header.get_shape()), header.get_dtype())
    return stored


def _own_name(name: str) -> str:
    """Returns the name that a tensor has in a causal language model."""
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


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _equal(first: _Tensor, second: _Tensor) -> bool:
    if first.shape != second.shape or not first.shape:
        return False
    rows, *others = map(range, first.shape)
    blocks = [(rows[start : start + _COMPARED_ROWS], *others) for start in rows[::_COMPARED_ROWS]]
    return first is second or all(torch.equal(first.read(b).float(), second.read(b).float()) for b in blocks)
