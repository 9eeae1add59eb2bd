"""A `torch_dist` checkpoint that both megatron-core's `dist_checkpointing.load` and Megatron-LM's `--load` read.

Megatron-LM follows a tracker to a subfolder, and needs a version in the common state. `load_state_dict` would refuse
that entry, so the folder itself has an empty common state, and an index of its own to the same files.
"""

import math
from argparse import Namespace

import torch

from ...models import hf_tensors
from ...models.architecture import Architecture
from ...models.ffn.experts import experts_in
from ...models.mixers.softmax import attentions
from ..checkpoint.dcp.chunks import METADATA, Chunk
from ..checkpoint.files import write_json, write_whole, writing
from ..storage.locations import Location
from ..weights.megatron import BACKENDS, COMMON, ENGINE_NORM, GPT_MODEL, LOCAL_NORM, TRACKER, spans, stacks_layers
from ..weights.megatron_arguments import command_line, model_arguments, training_arguments
from .dcp_writer import PlannedChunk, shard_name, torch_metadata, whole_tensors, write_shard
from .destination import Folders
from .weights import ExportedWeights, in_shards

RELEASE = "release"  # Megatron-LM calls weights this if they have no optimizer and no iteration.
FLAGS = "megatron_lm_flags.txt"
_EXTRA_STATE = "__0_1.distcp"  # All slots for extra state name this one empty value.
_ATTENTION = ("self_attention.linear_qkv", "self_attention.linear_proj")
_MLP = ("linear_fc1", "linear_fc2")
_QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")


def write_megatron(weights: ExportedWeights, folders: Folders) -> None:
    folder = folders.small
    core = model_arguments(weights.architecture, weights.trained_length)
    training = training_arguments(core)
    write_whole(folder / FLAGS, command_line(training).encode())
    write_whole(folder / TRACKER, RELEASE.encode())
    folders.inner(RELEASE)
    layout = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    common = {"checkpoint_version": 3.0, "iteration": 0, "args": Namespace(**training | layout)}
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    for place, state in ((folder, {}), (folder / RELEASE, common)):
        write_json(place / GPT_MODEL, core)
        write_json(place / BACKENDS, backends | {f"{name}_version": 1 for name in backends})
        with writing(place / COMMON) as file:
            torch.save(state, file)
    _write_shards(weights, folders.large)


def _extra_states(model: Architecture) -> list[str]:
    """Each linear has a slot for FP8 state, and with Transformer Engine so has each norm outside a linear."""
    layers, stacked, experts = model.num_hidden_layers, stacks_layers(model), experts_in(model.spec)
    attention = _ATTENTION + _QK_NORMS * any(each.qk_norm for each in attentions(model.spec))
    slots = [_slot("decoder.final_layernorm", [])]
    for layer in range(layers):
        prefix, axes = ("decoder.layers", [(layer, layers)]) if stacked else (f"decoder.layers.{layer}", [])
        own = ["pre_mlp_layernorm"] if layer in experts else [f"mlp.{linear}" for linear in _MLP]
        slots += [_slot(f"{prefix}.{module}", axes) for module in (*attention, *own)]
        for expert in range(count := experts[layer].count if layer in experts else 0):
            slots += [_slot(f"{prefix}.mlp.experts.experts.{linear}", [*axes, (expert, count)]) for linear in _MLP]
    return slots


def _slot(module: str, axes: list[tuple[int, int]]) -> str:
    """`axes` has the module's place, and the number of places, on each axis along which such modules are stacked."""
    place, shape = (".".join(map(str, numbers)) for numbers in zip(*axes or [(0, 1)], strict=True))
    return f"{module}._extra_state/shard_{place}_{shape}"


def _write_shards(weights: ExportedWeights, folder: Location) -> None:
    sources = _boxes(weights)

    def values_of(box: PlannedChunk) -> torch.Tensor:
        return weights.read(*sources[box]).view(box.shape)

    written = []
    for number, boxes in enumerate(in_shards({box: math.prod(box.shape) * weights.dtype.itemsize for box in sources})):
        chunks = write_shard(folder / RELEASE / shard_name(number), boxes, values_of)
        written += zip(boxes, chunks, strict=True)
    with writing(folder / RELEASE / _EXTRA_STATE) as file:
        torch.save([None], file)
        slots = dict.fromkeys(_extra_states(weights.architecture), Chunk((), (), _EXTRA_STATE, 0, file.tell()))
    tensors = whole_tensors(written)
    write_whole(folder / RELEASE / METADATA, torch_metadata(tensors, weights.dtype, slots))
    write_whole(folder / METADATA, torch_metadata(tensors, weights.dtype, slots, inside=f"{RELEASE}/"))


def _boxes(weights: ExportedWeights) -> dict[PlannedChunk, tuple[str, hf_tensors.Box]]:
    """Returns the boxes of Megatron's tensors, each with the weight and the block of it that fill it."""
    model, boxes = weights.architecture, {}
    expert_norms = {f"model.layers.{layer}.post_attention_layernorm.weight" for layer in experts_in(model.spec)}
    for span in spans(model, stacks_layers(model)):
        stack = len(span.layer)
        for block in weights.blocks((span.rows, *map(range, span.shape[1:]))):
            first, *others = (each.start for each in block)
            offset = (*span.layer, span.first_row + first - span.rows.start, *others)
            full_shape = (model.num_hidden_layers,) * stack + span.shape
            box = PlannedChunk(span.key, offset, (*[1] * stack, *map(len, block)), full_shape)
            boxes[box] = span.name, block
            if span.name in expert_norms:  # It is written under both its names, so that both kinds of layer load it.
                boxes[box._replace(key=span.key.replace(LOCAL_NORM, ENGINE_NORM))] = span.name, block
    return boxes
