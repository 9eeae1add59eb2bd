"""Adds a traced step up by cause, for one micro-batch."""

from collections import defaultdict
from dataclasses import dataclass, fields

from ithaca.engine.config.schema import Config
from ithaca.engine.plan.estimate import Plan, changed, plan_for
from ithaca.engine.plan.flops import document_flops
from ithaca.engine.plan.resolve import cluster_for
from tests.cuda.jobs import trace_rank
from tests.cuda.trace import Trace

from . import rates
from .causes import cause_of
from .timeline import waits

TRACED_MICRO_BATCHES = 3  # a step's first and last differ from the others, and those are all alike


@dataclass
class Entry:
    flops: float = 0
    memory_bytes: float = 0
    sent_bytes: float = 0
    launches: float = 0
    device_s: float = 0
    waiting_s: float = 0

    @property
    def seconds(self) -> float:
        return self.device_s + self.waiting_s


@dataclass(frozen=True)
class Ledger:
    """One micro-batch on one rank, with its share of what a step does once."""

    plan: Plan
    trace: Trace
    entries: dict[str, Entry]
    other_bytes: float  # of device memory, outside matmuls, attention and collectives
    document_tokens: int

    @property
    def total(self) -> Entry:
        return Entry(*(sum(getattr(each, field.name) for each in self.entries.values()) for field in fields(Entry)))

    @property
    def host_syncs(self) -> int:
        """Those for experts' counts come with each micro-batch, and not all of these were traced."""
        syncs = [sync for sync in self.trace.host_syncs if sync.phase == _last_step(self.trace)]
        routings, count = sum("models/experts/" in sync.stack[0] for sync in syncs), self.plan.work.shape.micro_batches
        traced = count if self.plan.layout.pp > 1 else min(count, TRACED_MICRO_BATCHES)
        return len(syncs) + routings * (count - traced) // traced

    @property
    def gpu_seconds(self) -> float:
        """The time that a step takes, summed over all ranks."""
        return self.total.seconds * self.plan.work.shape.micro_batches * self.plan.cluster.ranks

    @property
    def tokens_per_s(self) -> float:
        return self.plan.config.step_tokens / self.gpu_seconds

    @property
    def mfu(self) -> float:
        config = self.plan.config
        length = self.document_tokens if config.data.document_mask else config.data.seq_len
        whole, rest = divmod(config.data.seq_len, length)
        flops = config.train.global_batch * (whole * document_flops(config, length) + document_flops(config, rest))
        return flops / self.gpu_seconds / (rates.PEAK_TFLOPS * 1e12)


def ledger_of(
    config: Config, ranks: int | None = None, rank: int | None = None, document_tokens: int | None = None
) -> Ledger:
    """With the savings that `ithaca plan` chooses for H100s. By default, the first rank that has the head."""
    config = changed(config, train={"device": "cuda"})
    plan = plan_for(config, cluster_for(config, config.slurm.ranks if ranks is None else ranks, "h100"))
    layout, count = plan.layout, plan.work.shape.micro_batches
    rank = (layout.pp - 1) * layout.world_size // layout.pp if rank is None else rank
    document_tokens = min(document_tokens or config.data.seq_len, config.data.seq_len)
    steps = [TRACED_MICRO_BATCHES] * (2 if layout.pp > 1 else 1)  # in a pipeline's first, the ranks agree on shapes
    trace = trace_rank(plan.config, layout.world_size, rank, steps, document_tokens)

    shares, entries, other_bytes = _shares(trace, count, layout.pp > 1), defaultdict(Entry), 0.0
    for index, share in shares.items():
        launch = trace.launches[index]
        entry, work = entries[cause_of(launch)], launch.work
        entry.flops += share * work.flops
        entry.memory_bytes += share * work.bytes
        entry.sent_bytes += share * (launch.collective.sent if launch.collective else 0)
        entry.launches += share
        entry.device_s += share * rates.device_seconds(work)
        other_bytes += share * work.bytes * (work.kind in ("other", "transfer"))
    for index, seconds in waits(trace, plan.cluster.ranks_per_node):
        if index in shares:  # its memory traffic falls into the time that the device would be idle
            launch = trace.launches[index]
            entries[cause_of(launch)].waiting_s += shares[index] * max(0, seconds - rates.device_seconds(launch.work))
    if layout.pp > 1:  # one rank's trace cannot show how long its peers take
        busy_s = sum(entry.device_s for entry in entries.values())
        bubble = (layout.pp - 1) / (count * config.parallel.pp_interleave)
        entries["the pipeline's bubble"].waiting_s = busy_s * bubble
    by_time = dict(sorted(entries.items(), key=lambda item: -item[1].seconds))
    return Ledger(plan, trace, by_time, other_bytes, document_tokens)


def _last_step(trace: Trace) -> str:
    return trace.launches[-1].phase


def _shares(trace: Trace, micro_batches: int, is_whole: bool) -> dict[int, float]:
    """For each launch of the step, how often a micro-batch has it on average."""
    step = [index for index, launch in enumerate(trace.launches) if launch.phase == _last_step(trace)]
    middle = range(0)
    if not is_whole and micro_batches > TRACED_MICRO_BATCHES:
        lookups = [index for index in step if trace.launches[index].operator == "aten::embedding"]
        # A micro-batch's last reduction ends in the next one's forward pass, so the middle runs from loss to loss.
        in_loss = [index for index in step if trace.launches[index].stack[:1] == ("models/loss:_exponentiate",)]
        middle = range(*(next(index for index in in_loss if index > lookup) for lookup in lookups[1:]))
    return {index: (micro_batches - 2 if index in middle else 1) / micro_batches for index in step}
