"""A `torch_dist` checkpoint that both megatron-core's `dist_checkpointing.load` and Megatron-LM's `--load` read.

Megatron-LM follows a tracker to a subfolder, and needs a version in the common state. `load_state_dict` would refuse
that entry, so the folder itself has an empty common state, and an index of its own to the same files.
"""

import math
from argparse import Namespace
from pathlib import Path

import torch

from ...models.architecture import Architecture
from ...models.mixers.softmax import attentions
from ..checkpoint.chunks import METADATA, Chunk
from ..checkpoint.files import write_json, write_whole, writing
from ..checkpoint.shards import Box, shard_name, torch_metadata, whole_tensors, write_shard
from ..weights.megatron import BACKENDS, COMMON, GPT_MODEL, TRACKER, spans
from ..weights.megatron_arguments import command_line, model_arguments, training_arguments
from .weights import ExportedWeights, in_shards

RELEASE = "release"  # Megatron-LM calls weights this if they have no optimizer and no iteration.
FLAGS = "megatron_lm_flags.txt"
_EXTRA_STATE = "__0_1.distcp"  # All slots for extra state name this one empty value.
_LINEARS = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
_QK_NORMS = ("self_attention.q_layernorm", "self_attention.k_layernorm")


def write_megatron(weights: ExportedWeights, folder: Path) -> None:
    core = model_arguments(weights.architecture, weights.trained_length)
    training = training_arguments(core)
    write_whole(folder / FLAGS, command_line(training).encode())
    write_whole(folder / TRACKER, RELEASE.encode())
    (folder / RELEASE).mkdir()
    layout = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    common = {"checkpoint_version": 3.0, "iteration": 0, "args": Namespace(**training | layout)}
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    for place, state in ((folder, {}), (folder / RELEASE, common)):
        write_json(place / GPT_MODEL, core)
        write_json(place / BACKENDS, backends | {f"{name}_version": 1 for name in backends})
        with writing(place / COMMON) as file:
            torch.save(state, file)
    _write_shards(weights, folder)


def _extra_states(model: Architecture) -> list[str]:
    """Each linear has a slot for FP8 state, and with Transformer Engine so has each norm outside a linear."""
    layers = model.num_hidden_layers
    modules = _LINEARS + _QK_NORMS * any(each.qk_norm for each in attentions(model.spec))
    slots = [f"decoder.layers.{module}._extra_state/shard_{i}_{layers}" for i in range(layers) for module in modules]
    return [*slots, "decoder.final_layernorm._extra_state/shard_0_1"]


def _write_shards(weights: ExportedWeights, folder: Path) -> None:
    sources = _boxes(weights)

    def values_of(box: Box) -> torch.Tensor:
        return weights.read(*sources[box]).view(box.shape)

    written = []
    for number, boxes in enumerate(in_shards({box: math.prod(box.shape) * weights.dtype.itemsize for box in sources})):
        chunks, _ = write_shard(folder / RELEASE / shard_name(number), boxes, values_of)
        written += zip(boxes, chunks, strict=True)
    with writing(folder / RELEASE / _EXTRA_STATE) as file:
        torch.save([None], file)
        slots = dict.fromkeys(_extra_states(weights.architecture), Chunk((), (), _EXTRA_STATE, 0, file.tell()))
    tensors = whole_tensors(written)
    write_whole(folder / RELEASE / METADATA, torch_metadata(tensors, weights.dtype, slots))
    write_whole(folder / METADATA, torch_metadata(tensors, weights.dtype, slots, inside=f"{RELEASE}/"))


def _boxes(weights: ExportedWeights) -> dict[Box, tuple[str, range]]:
    """Returns the boxes of Megatron's tensors, each with the weight and the rows that fill it."""
    layers, boxes = weights.architecture.num_hidden_layers, {}
    for span in spans(weights.architecture):
        stack, columns = len(span.layer), span.shape[1:]
        for rows in weights.blocks(span.name, span.rows):
            offset = (*span.layer, span.first_row + rows.start - span.rows.start, *[0] * len(columns))
            box = Box(span.key, offset, (*[1] * stack, len(rows), *columns), (layers,) * stack + span.shape)
            boxes[box] = span.name, rows
    return boxes
