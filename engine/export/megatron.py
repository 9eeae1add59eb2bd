"""A `torch_dist` checkpoint that both megatron-core's `dist_checkpointing.load` and Megatron-LM's `--load` read.

Megatron-LM follows a tracker to a subfolder, and needs a version in the common state. `load_state_dict` would refuse
that entry, so the folder itself has an empty common state, and an index of its own to the same files.
"""

import io
import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from ...models.architecture import Architecture
from ...models.mixers.softmax import attentions
from ..checkpoint.files import write_json, write_whole, writing
from ..checkpoint.staging import Box
from ..checkpoint.writer import PartPlanner, ShardWriter, write_items
from ..weights.megatron import BACKENDS, COMMON, GPT_MODEL, TRACKER, spans
from ..weights.megatron_arguments import command_line, model_arguments, training_arguments
from .weights import SHARD_BYTES, ExportedWeights

RELEASE = "release"  # Megatron-LM's name for weights without an optimizer or an iteration
FLAGS = "megatron_lm_flags.txt"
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
    layers, modules = (
        model.num_hidden_layers,
        _LINEARS + _QK_NORMS * any(each.qk_norm for each in attentions(model.spec)),
    )
    slots = [f"decoder.layers.{module}._extra_state/shard_{i}_{layers}" for i in range(layers) for module in modules]
    return [*slots, "decoder.final_layernorm._extra_state/shard_0_1"]


def _write_shards(weights: ExportedWeights, folder: Path) -> None:
    layers = weights.architecture.num_hidden_layers
    sources: dict[MetadataIndex, tuple[str, range, Box]] = {}
    slots = [WriteItem(MetadataIndex(slot), WriteItemType.BYTE_IO) for slot in _extra_states(weights.architecture)]
    plans, filled = [SavePlan(slots)], 0
    for span in spans(weights.architecture):
        for rows in weights.blocks(span.name, span.rows):
            stack, columns = len(span.layer), span.shape[1:]
            offset = (*span.layer, span.first_row + rows.start - span.rows.start, *[0] * len(columns))
            part = Box(span.key, offset, (*[1] * stack, len(rows), *columns), (layers,) * stack + span.shape)
            sources[MetadataIndex(part.key, part.offset)] = (span.name, rows, part)
            if filled > SHARD_BYTES:
                plans, filled = [*plans, SavePlan([])], 0
            plans[-1].items.extend(write_items([part], weights.dtype))
            filled += math.prod(part.shape) * weights.dtype.itemsize

    def resolve(index: MetadataIndex) -> torch.Tensor | io.BytesIO:
        if index not in sources:
            torch.save([None], empty := io.BytesIO())
            return empty
        name, rows, part = sources[index]
        return weights.read(name, rows).view(part.shape)

    planner, writer = PartPlanner(resolve), ShardWriter(folder / RELEASE)
    plans, metadata = planner.create_global_plan(plans)
    written = [
        result for plan in writer.prepare_global_plan(plans) for result in writer.write_data(plan, planner).wait()
    ]
    writer.finish(metadata, [written])
    from_above = []
    for result in written:
        place = replace(result.storage_data, relative_path=f"{RELEASE}/{result.storage_data.relative_path}")
        from_above.append(replace(result, storage_data=place))
    ShardWriter(folder).finish(metadata, [from_above])
