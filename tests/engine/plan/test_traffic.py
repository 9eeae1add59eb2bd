"""The formulas against the bytes that real ranks hand to torch.distributed."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from ithaca.engine.job.job import Job
from ithaca.engine.plan.documents import Documents
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.manager import Group
from tests.engine.test_by_document import SECTIONS, STARTS, skewed
from tests.oracle import make_config, uneven_samples
from tests.ranks import run_ranks

MEMORIES = [
    {"mode": "fastest"},
    {"mode": "lean"},
    {"mode": "smallest", "tile_tokens": 24, "loss_tile_tokens": 24},
    {"mode": "lean", "recompute_layers": 2, "keep_attention_layers": 1, "head_groups": 2, "reshard": False},
    {"keep_inputs_every": 2, "reshard_weights_layers": 2, "reshard_gradients_layers": 1},
]
ODD_HEADS = {"model_type": "qwen2", "num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 30}


def fill(pieces):
    for piece in pieces.values():
        piece.data.fill_(0.01)


def counted_step(config, samples=uneven_samples, weights=None):
    """The second step's bytes by axis: the first also gathers frozen weights, and agrees on a pipeline's shapes."""
    runtime = start_runtime(config, Job())
    groups, trainer, sent = runtime.groups, Trainer(config, runtime), Counter()
    trainer.fill_frozen(fill)
    fill(trainer.weight_pieces())
    for name, piece in trainer.weight_pieces().items() if weights else ():
        piece.data.copy_(weights[name][piece.slices])
    groups.world = Group.of(dist.new_group())  # an axis that spans the job shares the world's group
    axes = {getattr(groups, axis).name: axis for axis in ("tp", "sp", "ring", "pp", "replicas", "ep")}
    axes |= {groups.shard.name: "fsdp", groups.expert_shard.name: "expert_fsdp"}

    def counting(name, size):
        real = getattr(dist, name)

        def call(*args, **kwargs):
            group, count = size(*args, **kwargs)
            sent[axes.get(group.group_name, "world")] += count
            return real(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    def all_to_all(received, send, receive_sizes, send_sizes, group, **_):
        return group, send.nbytes - (send.nbytes and send_sizes[group.rank()] * send[0].nbytes)

    def broadcast(part, group, group_src, **_):
        return group, part.nbytes * (group.size() - 1) * (group_src == group.rank())

    def all_reduce(x, group, **_):
        return group, 2 * x.nbytes * (group.size() - 1) / group.size()

    def point_to_point(op, tensor, peer, group):
        return group, tensor.nbytes * (op is dist.isend)

    batch = trainer.batcher(samples(config), 0)
    if groups.pp.size > 1 or config.lora.rank:
        trainer.compute_gradients(batch)
    with (
        counting("all_to_all_single", all_to_all),
        counting("broadcast", broadcast),
        counting("all_reduce", all_reduce),
        counting("P2POp", point_to_point),
    ):
        trainer.compute_gradients(batch)
    return sent, runtime.plan


def counted_steps(configs):
    return [(sent, plan.traffic) for sent, plan in map(counted_step, configs)]


def counted_steps_on_documents(configs):
    documents = Documents([np.diff([0, *starts, 64]) for starts in STARTS], 1 - sum(map(len, STARTS)) / 256, "")
    counted = (counted_step(config, skewed) for config in configs)
    return [(sent, replace(plan, documents=documents).traffic, plan.traffic) for sent, plan in counted]


@pytest.mark.parametrize(
    ("ranks", "parallel", "model", "dtype"),
    [
        (2, {"tp": 2}, {}, "fp32"),
        (4, {"tp": 4}, ODD_HEADS, "bf16"),
        (4, {"sp": 4}, {"num_key_value_heads": 2}, "fp32"),
        (4, {"tp": 2, "sp": 2}, ODD_HEADS | {"tie_word_embeddings": True}, "fp32"),
        (3, {"ring": 3}, {}, "bf16"),
        (4, {"ring": 2, "sp": 2, "ring_mode": "all_gather"}, {"num_key_value_heads": 1}, "bf16"),
        (4, {"pp": 2}, {"tie_word_embeddings": True}, "bf16"),
        (2, {"pp": 2, "pp_interleave": 2}, {}, "fp32"),
        (4, {"replicas": 2}, {}, "bf16"),
        (4, {"tp": 2, "sp": 2}, ODD_HEADS | {"model_type": "olmo2"}, "fp32"),
        (2, {"tp": 2}, {"model_type": "gemma3_text", "sliding_window": 9, "sliding_window_pattern": 2}, "fp32"),
    ],
    ids=str,
)
def test_the_formulas_give_what_ranks_send(ranks, parallel, model, dtype):
    sections = {
        "parallel": parallel,
        "model": model | {"num_hidden_layers": 4 if "pp_interleave" in parallel else 3},
        "data": {"seq_len": 48, "document_mask": False},
        "train": {"dtype": dtype, "micro_batch": 1, "global_batch": 8 if "replicas" in parallel else 2},
    }
    configs = [
        make_config(memory=memory, **sections) for memory in MEMORIES[: 4 if "pp_interleave" in parallel else None]
    ]
    if "tp" in parallel or "replicas" in parallel or "pp_interleave" in parallel:
        loras = [{"rank": 4}, {"rank": 4, "targets": ["k_proj", "down_proj"], "quantize": "nf4"}]
        configs += [make_config(memory=MEMORIES[3], lora=lora, **sections) for lora in loras]
    if "replicas" in parallel:
        configs.append(make_config(memory=MEMORIES[4], lora={"rank": 4}, **sections))
    if "sp" in parallel:
        configs.append(make_config(**sections | {"parallel": parallel | {"sp_overlap": 2}}))
    for config, by_rank in zip(configs, zip(*run_ranks(ranks, counted_steps, configs), strict=True), strict=True):
        predicted = by_rank[0][1]
        counted = {axis: sum(sent[axis] for sent, _ in by_rank) / ranks for axis in predicted}
        assert counted == pytest.approx(predicted, rel=1e-12), (config.memory, config.lora)
        assert all(counted[axis] for axis in parallel.keys() & counted.keys())
        assert max(sent["world"] for sent, _ in by_rank) < 200


def test_documents_send_what_their_placement_says():
    window = {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    cases = [
        ({"sp": 4, "sp_overlap": 2}, {"num_key_value_heads": 2}, MEMORIES[3], 2),
        ({"sp": 4}, {"num_attention_heads": 3, "num_key_value_heads": 1}, MEMORIES[4], 1),
        ({"sp": 2, "tp": 2}, ODD_HEADS, MEMORIES[1], 1),
        ({"sp": 2, "ring": 2, "ring_mode": "all_gather"}, window, MEMORIES[3], 1),
        ({"ring": 4}, window, MEMORIES[0], 1),
        ({"ring": 4, "by_document": False}, {}, MEMORIES[0], 1),
    ]
    configs = [
        make_config(
            parallel=parallel,
            model=model | {"num_hidden_layers": 3},
            memory=memory,
            **SECTIONS | {"train": SECTIONS["train"] | {"micro_batch": rows}},
        )
        for parallel, model, memory, rows in cases
    ]
    for case, by_rank in zip(cases, zip(*run_ranks(4, counted_steps_on_documents, configs), strict=True), strict=True):
        _, predicted, for_whole_samples = by_rank[0]
        counted = {axis: sum(sent[axis] for sent, *_ in by_rank) / 4 for axis in predicted}
        assert counted == pytest.approx(predicted, rel=1e-12), case
        assert counted != pytest.approx(for_whole_samples, rel=0.01), case
