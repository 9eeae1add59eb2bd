"""Whatever real ranks send in a step and in validation, they have sent in the same way before the model was built."""

import sys
from unittest import mock

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.parallel_state.torch_private import DispatchMode
from tests.oracle import make_config, uneven_samples
from tests.ranks import run_ranks

TIED = {"tie_word_embeddings": True}
CASES = [
    ({"tp": 2, "sp": 2}, {"num_key_value_heads": 1}),
    ({"ring": 4}, {}),
    ({"ring": 2, "replicas": 2, "ring_mode": "all_gather"}, {}),
    ({"pp": 2}, TIED),
    ({"pp": 4, "pp_interleave": 2}, {"num_hidden_layers": 8}),
]


class Uses(DispatchMode):
    """Each (group, operator, peer, what it is part of), as torch's dispatcher sees it."""

    def __init__(self):
        super().__init__()
        self.seen, self.part_of = set(), ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            group = dist.ProcessGroup.unbox(named["process_group"]).group_name
            self.seen.add((group, func.name(), named.get("dst", named.get("src")), self.part_of))
        return func(*args, **(kwargs or {}))

    def of(self, action):
        def batch(operations):
            with mock.patch.object(self, "part_of", "batch"):
                return distributed_c10d.batch_isend_irecv(operations)

        def noted(name):  # the operators of tp hide theirs from a dispatch mode, so those are seen on the way in
            real = getattr(dist, name)

            def call(*args, **kwargs):
                # On a CPU a reduce-scatter is made of an all-to-all, but on a GPU neither connects the other.
                scatters = sys._getframe(2).f_code.co_name == "reduce_scatter"
                with self, mock.patch.object(self, "part_of", "reduce_scatter" * scatters):
                    return real(*args, **kwargs)

            return mock.patch.object(dist, name, call)

        with self, mock.patch.object(dist, "batch_isend_irecv", batch), noted("broadcast"), noted("all_to_all_single"):
            return action()


def first_uses(parallel, model):
    config = make_config(parallel=parallel, model=model, train={"global_batch": 8, "micro_batch": 1})
    job, early, late = Job(), Uses(), Uses()
    trainer = Trainer(config, early.of(lambda: start_runtime(config, job)))
    for piece in trainer.weight_pieces().values():
        piece.data.fill_(0.01)
    batch = trainer.batcher(uneven_samples(config), 0)
    late.of(lambda: trainer.compute_gradients(batch))
    late.of(lambda: trainer.score(batch))
    return late.seen, late.seen - early.seen


def all_first_uses():
    return [first_uses(*case) for case in CASES]


def test_no_step_is_the_first_to_use_a_group_a_collective_or_a_peer():
    seen = set()
    for by_case in run_ranks(4, all_first_uses):
        for case, (used, for_the_first_time) in zip(CASES, by_case, strict=True):
            assert not for_the_first_time, case
            seen |= {(name, part_of) for _, name, _, part_of in used}
    assert seen >= {(f"c10d::{name}", part_of) for name in ("send", "recv_") for part_of in ("", "batch")}
    assert seen >= {(f"c10d::{name}", "") for name in ("allreduce_", "broadcast_", "alltoall_base_")}
    assert ("c10d::alltoall_base_", "reduce_scatter") in seen
