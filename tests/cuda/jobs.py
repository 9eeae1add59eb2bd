"""The real trainer on the fake H100: one rank of a job of any size, or all ranks of a small job's whole run."""

import contextlib
import gc
import io
import multiprocessing.connection
import pickle
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from ithaca.engine.data import Sample
from ithaca.engine.job.job import Job
from ithaca.engine.runtime import backends
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.sharded_model import ShardedModel
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.training import loop
from ithaca.engine.training.state import RunState
from ithaca.models.experts import feeding
from ithaca.models.experts.exchange import agree_on_counts

from .fake_h100 import DEVICE, world
from .libraries import installed_for

GPU = torch.device("cuda", 0)
CLIPPED_NORM = 1e3


class Documents:
    """Every sample is cut into documents of this length."""

    def __init__(self, config, length):
        seq_len = config.data.seq_len
        self._sample = Sample(np.zeros(seq_len + 1, np.int64), np.arange(length, seq_len, length))

    def __getitem__(self, i):
        return self._sample


def trace_rank(config, ranks, rank, micro_batches, document_tokens=None):
    """A step for each of `micro_batches`, cut to that many, with no peers. A pipeline's steps are always whole."""
    installed_for(config.kernels)
    with world(rank, ranks) as trace, _phases(), _routing(), _no_recurrence():
        runtime = start_runtime(config, Job(GPU, local_world_size=min(ranks, config.slurm.ranks_per_node)))
        trainer, trace.backends = Trainer(config, runtime), str(runtime.backends)
        batch = trainer.batcher(Documents(config, document_tokens or config.data.seq_len), 0)
        for step, count in enumerate(micro_batches, 1):
            DEVICE.phase = f"step {step}"
            kept = batch.micro_batches[: count if config.parallel.pp == 1 else None]
            trainer.compute_gradients(replace(batch, micro_batches=kept))
            trainer.update(config.optimizer.lr, CLIPPED_NORM)
    del trainer
    gc.collect()  # a model and its sharding form cycles
    return trace


def run_job(config, ranks, program=loop.train):
    """A verb on processes that agree through real gloo. They fork from this one, with its compiled code."""
    installed_for(config.kernels)
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=_rank_main, args=(program, config, ranks, rank, folder)) for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            return _results(processes, Path(folder))
        finally:
            for process in processes:
                process.kill()
                process.join()


def _results(processes, folder):
    results, running = {}, dict(enumerate(processes))
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running.values()])
        for rank in [rank for rank, process in running.items() if process.exitcode is not None]:
            if code := running.pop(rank).exitcode:
                raise RuntimeError(f"rank {rank} died with code {code}")
            results[rank] = pickle.loads((folder / str(rank)).read_bytes())
            if isinstance(results[rank], str):
                raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
    return [results[rank] for rank in sorted(results)]


def _rank_main(program, config, ranks, rank, folder):
    result = Path(folder, str(rank))
    try:
        with (
            world(rank, ranks, dist.FileStore(f"{folder}/store", ranks)) as trace,
            _phases(),
            _routing(),
            _no_recurrence(),
        ):
            job = Job(GPU)
            with contextlib.redirect_stdout(io.StringIO()):
                program(config, job)
            result.write_bytes(pickle.dumps(trace))
            dist.barrier(job.host_group)
    except Exception:
        result.write_bytes(pickle.dumps(traceback.format_exc()))


def assumed_counts(rounds, rank):
    return rounds.even_counts(rank)


def _routing():
    """Fake logits pick nothing. The host still waits for its counts, and then takes those of an even routing."""

    def agree(own, rounds, ep):
        agree_on_counts(own, rounds, ep)
        return assumed_counts(rounds, ep.rank)

    return mock.patch.object(feeding, "agree_on_counts", agree)


def _no_recurrence():
    """That self-test goes token by token, which takes each rank many seconds here. test_fla.py runs it once."""
    return mock.patch.object(backends, "self_test_linear_attention", return_value=None)


@contextlib.contextmanager
def _phases():
    """Names the parts of a run in the trace."""

    def named(owner, name, phase):
        function = getattr(owner, name)

        def in_phase(first, second, *rest):
            outer, DEVICE.phase = DEVICE.phase, phase.format(second)
            try:
                return function(first, second, *rest)
            finally:
                if outer.startswith("step") and name != "_take_step":  # all else lasts until the next phase
                    DEVICE.phase = outer

        return mock.patch.object(owner, name, in_phase)

    with (
        named(ShardedModel, "__init__", "building"),
        named(loop, "_take_step", "step {}"),
        named(RunState, "validate", "validation {}"),
        named(RunState, "save", "save {}"),
    ):
        yield
