"""Each check fails when its fault is put into the product."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ithaca.engine.config.load import load_config
from ithaca.engine.optim import fused_adamw as optimizer
from ithaca.engine.runtime import setup as runtime
from ithaca.engine.runtime import trainer
from ithaca.engine.runtime.gradients import Gradients
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.training.profiling import Profiler
from ithaca.models.attention import ulysses
from ithaca.models.batch import MicroBatch
from ithaca.models.loss import HeadLoss
from ithaca.models.offload import Offloader
from ithaca.models.ops import fp8, matmuls
from ithaca.models.ops.rotary import Rotary
from ithaca.parallel_state import collectives

from .checks import narrow_kernels, violations
from .cubins import unfit_kernels
from .jobs import run_job, trace_rank
from .test_runs import SHORT, job_config

SP, OFFLOADED = "parallel.sp=2", "memory.mode=lean memory.offload_activations=true"


def after(owner, name, extra):
    """`extra` gets the method's object, once the method has run."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda self, *args: (method(self, *args), extra(self))[0])


def unawaited_collective():
    return mock.patch.object(collectives.Pending, "wait", lambda self: self._finish())


def unawaited_fetch():
    """The side stream brings an activation back, and the block reads it at once."""
    fetch = Offloader.fetch
    return mock.patch.object(Offloader, "fetch", lambda *args: (fetch(*args)[0], torch.cuda.Event()))


def early_release():
    """An activation goes back to the allocator while the side stream still copies it."""
    return mock.patch.object(Offloader, "_release", lambda self: setattr(self, "_leaving", None))


def unawaited_save():
    return mock.patch.object(torch.cuda, "synchronize")


def swapped_collectives():
    """Rank 1 takes two collectives of different groups in the other order."""

    def two_collectives(self):
        groups, x = self._groups, torch.ones(2, device=self._groups.device)
        calls = [
            functools.partial(collectives.all_to_all, x, [1, 1], [1, 1], groups.sp),
            functools.partial(collectives.all_gather, x, groups.shard),
        ]
        for call in reversed(calls) if groups.rank else calls:
            call().wait()

    return after(Gradients, "complete", two_collectives)


def uneven_exchange():
    """Rank 1 sends rank 0 a row too few."""

    def all_to_all(send, send_sizes, receive_sizes, group):
        sizes = [send_sizes[0] - group.rank, send_sizes[1] + group.rank]
        return collectives.all_to_all(send, sizes, receive_sizes, group)

    return mock.patch.object(ulysses, "all_to_all", all_to_all)


def second_host_sync():
    return after(Gradients, "complete", lambda self: self.squared_norm().item())


def sync_between_steps():
    return after(Profiler, "step", lambda self: torch.cuda.empty_cache())


def unawaited_totals():
    return after(Gradients, "complete", lambda self: self.squared_norm().to("cpu", non_blocking=True).tolist())


def barrier_on_either_side():
    """Rank 0 meets the others over gloo before the step's collectives, and rank 1 after them."""
    compute, host_group = Trainer.compute_gradients, functools.cache(lambda: dist.new_group(backend="gloo"))

    def with_barrier(self, *args):
        group = host_group()
        if self.groups.rank == 0:
            dist.barrier(group)
        totals = compute(self, *args)
        if self.groups.rank == 1:
            dist.barrier(group)
        return totals

    return mock.patch.object(Trainer, "compute_gradients", with_barrier)


def step_count_on_the_cpu():
    def adamw(*tensors, **settings):
        return torch_adamw(*tensors[:5], [torch.zeros(()) for _ in tensors[5]], **settings)

    torch_adamw = optimizer.adamw
    return mock.patch.object(optimizer, "adamw", adamw)


def backward_in_autograds_thread():
    return mock.patch.object(trainer, "backward_in_this_thread", contextlib.nullcontext)


def changing_shape():
    def smaller_tiles(self):
        head = self.stages[0].lm_head
        head._loss = HeadLoss(**vars(head._loss) | {"tile_tokens": 512})

    return after(Trainer, "update", smaller_tiles)


def no_warm_up():
    return mock.patch.object(runtime, "warm_up")


def frequencies_on_the_cpu():
    return after(Rotary, "__init__", lambda self: setattr(self, "_frequencies", self._frequencies.cpu()))


def tokens_on_the_cpu():
    return mock.patch.object(MicroBatch, "to", lambda self, *_: self)


def sum_on_the_cpu():
    return after(Gradients, "complete", lambda self: collectives.all_reduce(torch.ones(1), self._groups.world))


def strided_collective():
    def sum_a_column(self):
        collectives.all_reduce(torch.ones(4, 4, device=self._groups.device)[:, 0], self._groups.world)

    return after(Gradients, "complete", sum_a_column)


def other_strides_than_declared():
    """The compiled code was told that the operator's result is contiguous."""
    return mock.patch.object(matmuls, "reduce_scatter", lambda y, tp: collectives.ready(y.T.contiguous().T))


def dynamic_scale():
    """The self-test compiles it for its small shapes, and the step reuses that code."""
    amax = torch.compile(lambda x: x.abs().amax().float())
    return mock.patch.object(fp8, "scale_of", lambda x, dtype: amax(x.detach()))


def run_with(fault, config, ranks):
    trace_rank(config, ranks, 0, micro_batches=[1])  # compiles once, for all of the forks
    with fault():
        return violations(run_job(config, ranks))


@pytest.mark.parametrize(
    ("fault", "overrides", "check", "said"),
    [
        (unawaited_collective, SP, "races", "reads memory without waiting for all_to_all"),
        (unawaited_fetch, OFFLOADED, "races", "reads memory without waiting for copy to the device"),
        (early_release, OFFLOADED, "races", "handed out again, without waiting for copy to the host"),
        (swapped_collectives, SP, "deadlock", "rank 1 waits in step 1 for all_gather"),
        (uneven_exchange, SP, "deadlock", "rank 0 waits in step 1 for all_to_all"),
        (second_host_sync, "", "host_syncs", "waits 2 times in step 1: item in"),
        (sync_between_steps, "", "host_syncs", "waits 2 times in step 1"),
        (unawaited_totals, "", "races", "the host's tolist in"),
        (barrier_on_either_side, "", "deadlock", "rank 0 waits in step 1 for c10d::barrier"),
        (changing_shape, "", "recompilations", "compiled in step 2"),
        (no_warm_up, SP, "late_connections", "first connects in step 1"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_check_finds_its_fault_and_no_other_check_does(on_h100, tmp_path, fault, overrides, check, said):
    found = on_h100(run_with, fault, job_config(tmp_path, f"{SHORT} {overrides}"), 2)
    assert found.keys() == {check} and said in "\n".join(found[check])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (frequencies_on_the_cpu, "mul.Tensor got tensors on both the CPU and the GPU"),
        (tokens_on_the_cpu, "embedding got tensors on both the CPU and the GPU"),
        (sum_on_the_cpu, "all_reduce got a tensor on the CPU"),
        (strided_collective, "all_reduce got a tensor that is not contiguous"),
        (step_count_on_the_cpu, "adamw_ got tensors on both the CPU and the GPU"),
        (backward_in_autograds_thread, "compiled in autograd's thread"),
        (other_strides_than_declared, "expected size .* stride"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_device_refuses_what_a_gpu_would(on_h100, tmp_path, fault, said):
    with pytest.raises(AssertionError, match=said):
        on_h100(run_with, fault, job_config(tmp_path, f"{SHORT} memory.recompute_layers=1"), 2)


def test_a_save_that_does_not_wait_is_found_and_so_is_its_writers_read(on_h100, tmp_path):
    found = on_h100(run_with, unawaited_save, job_config(tmp_path, SHORT), 2)
    assert found.keys() == {"unfinished_saves", "races"}
    assert found["unfinished_saves"] == ["save 3 does not wait for its copies to the host"]
    assert "the host's numpy in engine/checkpoint/staging" in found["races"][0]


def narrow_kernels_with(fault, config):
    with fault():
        return list(narrow_kernels(trace_rank(config, 8, 0, micro_batches=[1])))


def test_a_dynamic_fp8_scale_leaves_the_gpu_idle(on_h100):
    config = load_config("llama3.1-8b-8k", ["model.num_hidden_layers=1", "kernels.fp8=torchao", "train.compile=false"])
    found = on_h100(narrow_kernels_with, dynamic_scale, config)
    assert any("models/ops/fp8_matmuls:_gradients moves 470 MB on" in line for line in found)


@pytest.fixture
def swiglu(on_h100, tmp_path):
    """The source of one generated kernel, the same in every run."""
    kernels = on_h100(trace_rank, job_config(tmp_path, SHORT), 2, 0, [1]).kernels
    return min(source for source in kernels if "silu" in source)


def test_a_kernel_that_cannot_compile_is_found(on_h100, swiglu):
    with pytest.raises(Exception, match="power of 2"):
        on_h100(unfit_kernels, [swiglu.replace("tl.arange(0, XBLOCK)", "tl.arange(0, XBLOCK + 1)")])


def test_a_kernel_that_needs_too_much_shared_memory_is_found(on_h100, swiglu):
    """A gather across warps puts its whole source in shared memory: here 256 KiB, where a block may have 227."""
    greedy = "tl.arange(0, XBLOCK)[:] + tl.gather(tl.arange(0, 65536), tl.arange(0, XBLOCK) * xoffset, 0)"
    (said,) = on_h100(unfit_kernels, [swiglu.replace("tl.arange(0, XBLOCK)[:]", greedy)])
    assert "needs 262,144 bytes of shared memory" in said
