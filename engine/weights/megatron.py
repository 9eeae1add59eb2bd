"""megatron-core's `torch_dist` format: where each weight lies in it, and reading it by slice. Needs no Megatron."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...models.architecture import Architecture
from ...models.ffn.experts import experts_in
from ...models.hf_weights import check_shapes
from ...models.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec
from ...parallel_state.errors import Refusal
from ...parallel_state.pieces import Piece
from ..checkpoint.blocks import fill
from ..checkpoint.dcp.chunks import METADATA, StoredTensor, read_metadata
from ..checkpoint.dcp.values import read_values
from ..checkpoint.files import CorruptCheckpoint, read_whole
from ..storage.locations import Location, locate

BACKENDS, TRACKER, COMMON = "metadata.json", "latest_checkpointed_iteration.txt", "common.pt"
GPT_MODEL = "gpt_model.json"
MODEL_KEYS = r"(embedding|decoder|output_layer|mtp)\.[\w.]{1,200}(?<!_extra_state)"
_MAX_PADDING = 128 * 64  # Megatron-LM pads the vocabulary to a multiple of 128 × tp.
OUTER_KEYS = {
    EMBEDDING: "embedding.word_embeddings.weight",
    FINAL_NORM: "decoder.final_layernorm.weight",
    HEAD: "output_layer.weight",
}
_IN_LAYER = {
    "input_layernorm": "self_attention.linear_qkv.layer_norm_",
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attention.linear_qkv."),
    "self_attn.q_norm": "self_attention.q_layernorm.",
    "self_attn.k_norm": "self_attention.k_layernorm.",
    "self_attn.o_proj": "self_attention.linear_proj.",
    "post_attention_layernorm": "mlp.linear_fc1.layer_norm_",
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), "mlp.linear_fc1."),
    "mlp.down_proj": "mlp.linear_fc2.",
    "mlp.gate": "mlp.router.",
    "mlp.experts.gate_up_proj": "mlp.experts.experts.linear_fc1.",
    "mlp.experts.down_proj": "mlp.experts.experts.linear_fc2.",
}
# The norm before experts has the first name in Megatron's local layers, and the second in Transformer Engine's.
LOCAL_NORM, ENGINE_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"
WITH_EXPERTS = ("mixtral", "qwen3_moe")
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", *WITH_EXPERTS)


class Span(NamedTuple):
    """Rows of one of our weights, or all its experts, that lie together in one of Megatron's tensors."""

    name: str
    rows: range
    key: str
    layer: tuple[int, ...]  # It is the index on the axis along which Megatron stacks its layers, if there is one.
    first_row: int
    shape: tuple[int, ...]  # It is the shape of Megatron's tensor, without that axis.


def check_megatron_has(model: Architecture, way_out: str) -> None:
    """Megatron's tensors and arguments are mapped for the layers of a few families alone."""
    names = [model.model_type] if model.model_type in WITH_EXPERTS else ["llama", "qwen2", "qwen3"]
    for name in names:
        with suppress(ValueError):  # Another family's keys need not make a valid model of this one.
            if model.replace(model_type=name, hidden_act="silu", sublayers=[]).spec == model.spec:
                return
    raise Refusal(
        f"Megatron's format is read and written for {', '.join(_FAMILIES[:-1])} and {_FAMILIES[-1]}, with SwiGLU "
        f"and their own sublayers, and this {model.model_type} computes something else. {way_out}"
    )


def stacks_layers(model: Architecture) -> bool:
    """Megatron stacks the layers in one tensor, unless only some of them have experts."""
    return len(experts_in(model.spec)) in (0, model.num_hidden_layers)


def spans(architecture: Architecture, stacked: bool = True) -> Iterator[Span]:
    for name, shape in architecture.parameter_shapes().items():
        if name in OUTER_KEYS:
            yield Span(name, range(shape[0]), OUTER_KEYS[name], (), 0, shape)
            continue
        is_experts = len(shape) == 3
        _, _, layer, *path, kind = f"{name}{'.weight' * is_experts}".split(".")
        key = f"decoder.layers.{'' if stacked else f'{layer}.'}{_IN_LAYER['.'.join(path)]}{kind}"
        groups, before, group_rows = _fusion(architecture, path[-1], shape[0])
        for group in range(groups):
            rows = range(group * shape[0] // groups, (group + 1) * shape[0] // groups)
            fused_shape = (groups * group_rows, *shape[1:])
            yield Span(name, rows, key, (int(layer),) if stacked else (), group * group_rows + before, fused_shape)


def _fusion(architecture: Architecture, module: str, rows: int) -> tuple[int, int, int]:
    """Returns the groups in the fused tensor, this module's first row in each, and a group's rows.

    Each KV head follows its own query heads; the gate precedes the up projection.
    """
    head = architecture.head_size
    queries = architecture.num_attention_heads // architecture.kv_heads * head
    if module in (before := {"q_proj": 0, "k_proj": queries, "v_proj": queries + head}):
        return architecture.kv_heads, before[module], queries + 2 * head
    return {"gate_proj": (1, 0, 2 * rows), "up_proj": (1, rows, 2 * rows)}.get(module, (1, 0, rows))


def is_megatron_checkpoint(path: str | Location) -> bool:
    """Tells whether it is a checkpoint that megatron-core saved, or the folder of a Megatron-LM run."""
    folder = locate(path)
    with suppress(OSError, ValueError):  # Whatever opens it says why it cannot be read.
        names = {entry.name for entry in folder.iterdir()}
        return bool(
            names & {TRACKER, "mp_rank_00", "mp_rank_00_000"} or (BACKENDS in names and names & {METADATA, COMMON})
        )
    return False


class MegatronWeights:
    """The weights in a checkpoint or a Megatron-LM folder. Its index is read once, however often they are."""

    def __init__(self, path: str | Location) -> None:
        self._folder = find_iteration(locate(path))
        stored = read_metadata(self._folder, MODEL_KEYS)
        self._stored = {key.replace(ENGINE_NORM, LOCAL_NORM): tensor for key, tensor in stored.items()}
        self._spans: dict[ModelSpec, dict[str, list[Span]]] = {}
        self._layers: dict[tuple[str, tuple[int, ...]], StoredTensor] = {}
        embedding = stored.get(OUTER_KEYS[EMBEDDING])
        self.vocab_size = embedding.shape[0] if embedding and embedding.shape else None  # It includes any padding.

    def read(self, pieces: dict[str, Piece], model: Architecture) -> None:
        """Fills `pieces`, whose keys are Hugging Face names. The whole model is checked, so all ranks refuse alike."""
        if (spec := model.spec) not in self._spans:
            self._spans[spec] = self._match(model)
        for name, piece in pieces.items():
            for span in self._spans[spec][name]:
                own = piece.ranges[0]
                if rows := range(max(own.start, span.rows.start), min(own.stop, span.rows.stop)):
                    data = piece.data.detach()[rows.start - own.start : rows.stop - own.start]
                    offset = (*span.layer, span.first_row + rows.start - span.rows.start, *piece.offset[1:])
                    tensor = self._of_layer(span)
                    part = Piece(data[None] if span.layer else data, offset, tensor.shape)
                    fill({span.key: part}, read_values(span.key, tensor, part.ranges, self._folder), self._folder)

    def _match(self, model: Architecture) -> dict[str, list[Span]]:
        all_spans = list(spans(model, stacked=not any(key.startswith("decoder.layers.0.") for key in self._stored)))
        _check(self._folder, self._stored, all_spans, model)
        by_name = defaultdict(list)
        for span in all_spans:
            by_name[span.name].append(span)
        return dict(by_name)

    def _of_layer(self, span: Span) -> StoredTensor:
        """Keeps the chunks of the span's layer, since stacked experts have tens of thousands to search."""
        if not span.layer:
            return self._stored[span.key]
        if (place := (span.key, span.layer)) not in self._layers:
            shape, chunks = self._stored[span.key]
            own = [chunk for chunk in chunks if 0 <= span.layer[0] - chunk.offset[0] < chunk.shape[0]]
            self._layers[place] = StoredTensor(shape, own)
        return self._layers[place]


def find_iteration(folder: Location) -> Location:
    """Returns the checkpoint that a Megatron-LM folder's tracker names, or else the folder itself."""
    if (folder / TRACKER).exists():
        latest = read_whole(folder / TRACKER, 1000).decode("ascii", "ignore").replace("\0", "").strip()
        if not re.fullmatch(r"[0-9]{1,18}|release", latest):
            raise Refusal(f"{folder / TRACKER} holds no iteration's number; give one of the iter_ folders instead")
        folder /= latest if latest == "release" else f"iter_{int(latest):07d}"
        if not folder.is_dir():
            raise Refusal(f"{TRACKER} names {folder}, which is missing; give one of the iter_ folders instead")
    backend = "torch"  # The older format, of one pickle a rank, has no such file.
    if (folder / BACKENDS).exists():
        try:
            backend = json.loads(read_whole(folder / BACKENDS, 2**16))["sharded_backend"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise CorruptCheckpoint(
                f"{folder / BACKENDS} does not name the checkpoint's format; copy it again"
            ) from None
    if backend != "torch_dist":
        raise Refusal(
            f"{folder} has Megatron's format `{str(backend)[:120]}`, and only `torch_dist` can be read; "
            "convert it with Megatron-LM's --ckpt-convert-format torch_dist"
        )
    return folder


def _check(
    folder: Location, stored: dict[str, StoredTensor], all_spans: list[Span], architecture: Architecture
) -> None:
    layers, vocabulary = architecture.num_hidden_layers, architecture.vocab_size
    expected = {span.key: (layers,) * len(span.layer) + span.shape for span in all_spans}
    stacked = {span.key for span in all_spans if span.layer}
    shapes = {}
    for key, (shape, _) in stored.items():
        if (layer := re.match(r"decoder\.layers\.(\d{1,9})\.", key)) and int(layer[1]) >= layers:
            continue
        if shape and key in stacked:  # A cut is allowed or refused where a run inherits its model.
            shape = (min(shape[0], layers), *shape[1:])
        elif shape and key in (OUTER_KEYS[EMBEDDING], OUTER_KEYS[HEAD]) and 0 < shape[0] - vocabulary < _MAX_PADDING:
            shape = (vocabulary, *shape[1:])
        shapes[key] = shape
    check_shapes(str(folder), shapes, expected, head=OUTER_KEYS[HEAD])
    for key in expected:
        if not stored[key].is_tiled():
            raise CorruptCheckpoint(
                f"{folder / METADATA} does not hold each element of {key} once; copy the checkpoint again"
            )
