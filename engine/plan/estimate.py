"""One layout with its memory options on some hardware, and the fastest options that fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby, islice
from typing import Any

from ...models.memory import MemoryOptions
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout
from ..config.execution import MemoryConfig, ParallelConfig
from ..config.schema import Config
from .documents import Documents
from .fit import check_fit
from .hardware import Hardware
from .kernels import Kernels, choose_kernels, takes_narrow_values
from .memory import RESHARDING, memory_options
from .network import Link, links
from .peak import Peak, peak
from .speed import step_seconds, useful_flops
from .traffic import network_traffic, traffic
from .work import Work

LEAST_GAIN = 1e-4  # Spare memory is not spent for a smaller share of a step.
REFINED = 3  # Of the options that fit, so many of the fastest get their counts of layers lowered.


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    ranks: int
    ranks_per_node: int
    libraries: frozenset[str] = frozenset()  # These optional kernels are installed.


@dataclass(frozen=True)
class Plan:
    """Every figure is an estimate."""

    config: Config  # Its `memory.mode`, `train.dtype` and `train.compile` are resolved.
    layout: Layout
    memory: MemoryOptions
    cluster: Cluster
    documents: Documents | None = None  # Without them, each sample is one document.

    @cached_property
    def work(self) -> Work:
        config, hardware = self.config, self.cluster.hardware
        return Work(
            config=config,
            layout=self.layout,
            memory=self.memory,
            value_bytes=2 if config.train.dtype == "bf16" else 4,
            device=hardware.device,
            compiled=config.train.compile is True,
            sampled=self.documents,
            narrow_values=takes_narrow_values(config, hardware, frozenset()),
        )

    @cached_property
    def kernels(self) -> Kernels:
        return choose_kernels(self.config, self.cluster.hardware, self.cluster.libraries)

    @cached_property
    def peak(self) -> Peak:
        return peak(self.work)

    @property
    def usable_bytes(self) -> int:
        return self.cluster.hardware.usable_bytes(self.cluster.ranks_per_node)

    @property
    def node_host_bytes(self) -> int:
        on_host = sum(self.peak.host_parts.values()) + self.peak.bytes * (self.work.device == "cpu")
        return self.cluster.ranks_per_node * on_host

    @property
    def load(self) -> float:
        """Returns the share of the device's usable memory that is needed, or of the node's, if that is larger."""
        host = self.node_host_bytes / max(1, self.cluster.hardware.usable_host_bytes)
        return max(self.peak.bytes / max(1, self.usable_bytes), host)

    @property
    def fits(self) -> bool:
        return self.load <= 1

    @cached_property
    def traffic(self) -> dict[str, float]:
        return traffic(self.work)

    @cached_property
    def links(self) -> dict[str, Link]:
        return links(self.layout, self.config.parallel.ring_mode, self.cluster.hardware, self.cluster.ranks_per_node)

    @property
    def network_traffic(self) -> dict[str, float]:
        return network_traffic(self.work, self.traffic, self.links)

    @cached_property
    def seconds(self) -> dict[str, float]:
        return step_seconds(self.work, self.traffic, self.cluster.hardware, self.kernels, self.links)

    @cached_property
    def least_step_s(self) -> float:
        """Returns a quick bound, which places no documents."""
        work, cluster = replace(self.work, at_best=True), self.cluster
        return sum(step_seconds(work, traffic(work), cluster.hardware, self.kernels, self.links).values())

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def longest_step_s(self) -> float:
        """Returns the time of a step in which each sample is one document."""
        return (replace(self, documents=None) if self.documents else self).step_s

    @property
    def tokens_per_s(self) -> float:
        return self.config.step_tokens / self.step_s

    @cached_property
    def run_s(self) -> float:
        """Returns the time of all steps, each at its own batch size."""

        def step_s(batch: int) -> float:
            keys = {"global_batch": batch, "micro_batch": self.work.shape.rows, "batch_schedule": None}
            is_planned = batch == self.config.train.global_batch
            return (self if is_planned else replace(self, config=changed(self.config, train=keys))).step_s

        return sum(len(steps) * step_s(batch) for steps, batch in self.config.timetable().phases)

    @property
    def mfu(self) -> float:
        peak_flops = self.cluster.ranks * self.cluster.hardware.peak_flops(self.config.train.dtype)
        return useful_flops(self.config, self.documents) / self.step_s / peak_flops


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    """Returns a copy with some keys replaced. The values are not checked again."""
    return config.model_copy(
        update={name: getattr(config, name).model_copy(update=keys) for name, keys in sections.items()}
    )


def for_hardware(config: Config, hardware: Hardware) -> Config:
    """Returns the config with the dtype and the compiling that `auto` means there."""
    train = config.train
    dtype = train.dtype if train.dtype != "auto" else "bf16" if hardware.bf16_tflops else "fp32"
    compiles = hardware.device == "cuda" if train.compile == "auto" else train.compile
    return changed(config, train={"dtype": dtype, "compile": compiles})


def plan_for(config: Config, cluster: Cluster, documents: Documents | None = None) -> Plan:
    """Plans the config's own layout. `memory.mode: auto` gets the fastest options that fit, or else the smallest."""
    check_fit(config)
    layout, config = config.parallel.layout(cluster.ranks), for_hardware(config, cluster.hardware)
    choices = options(config, cluster.hardware)
    return best([Plan(option, layout, memory, cluster, documents) for option, memory in choices], config.memory)


def one_rank_bytes(config: Config) -> int:
    """Counts the tensors of one rank that trains alone, a row at a time, in fp32 and with no memory option."""
    alone = changed(config, parallel=ParallelConfig().model_dump(), train={"micro_batch": 1}, checkpoint={"every": 0})
    return peak(Work(config=alone, layout=Layout(), memory=MemoryOptions(), value_bytes=4, device="cpu")).tensor_bytes


def best(plans: list[Plan], asked: MemoryConfig) -> Plan:
    """Returns the fastest of the plans that fit, or else the smallest.

    The choice sees neither the data nor what is installed, since those can differ between ranks, and after a resume.
    It takes flash-linear-attention for granted, since a GPU's run without it is slow whatever is chosen.
    """
    cluster, documents = plans[0].cluster, plans[0].documents
    bare = replace(cluster, libraries=frozenset({"fla"}))
    chosen = _fastest_that_fits([replace(plan, cluster=bare, documents=None) for plan in plans], asked)
    return replace(chosen, cluster=cluster, documents=documents)


def _fastest_that_fits(plans: list[Plan], asked: MemoryConfig) -> Plan:
    """The first plan has the mode `fastest`, or is the only one. If it fits, it is taken without timing any."""
    if plans[0].fits:
        return plans[0]
    by_speed = sorted(plans, key=_step_s)
    alike = (next((plan for plan in group if plan.fits), None) for _, group in groupby(by_speed, _step_s))
    if not (fitting := list(islice(filter(None, alike), REFINED))):
        return min(plans, key=lambda plan: plan.load)
    given = asked.model_dump(exclude_none=True)
    activations = [key for key in ["recompute_layers"] if key not in given]
    sharding = [key for key in RESHARDING if key not in given and "reshard" not in given]
    # Spare memory goes to whole layers: to their activations, then to their weights, and then to their gradients.
    first = min((reduce(_with_fewest, activations, plan) for plan in fitting), key=_step_s)
    found = [reduce(_with_fewest, sharding, first)]
    if fitting[0].seconds["sharding"] > fitting[0].step_s - first.step_s:  # Over slow links, the other order may win.
        found.append(reduce(_with_fewest, sharding + activations, fitting[0]))
    return min(found, key=_step_s)


def _step_s(plan: Plan) -> float:
    return plan.step_s


def _with_fewest(plan: Plan, key: str) -> Plan:
    """Lowers a count of layers for as long as the plan fits. Often not one can go, so the bisection starts there."""
    found, low, high = plan, 0, getattr(plan.memory, key)
    while low < high:
        count = high - 1 if found is plan else (low + high) // 2
        config, trial = changed(plan.config, memory={key: count}), None
        with suppress(Refusal):  # Other keys may need those layers.
            trial = replace(plan, config=config, memory=memory_options(config, config.memory.mode, plan.work.device))
        if trial and trial.fits:
            found, high = trial, count
        else:
            low = count + 1
    return found if found.step_s <= (1 - LEAST_GAIN) * plan.step_s else plan


def options(config: Config, hardware: Hardware) -> list[tuple[Config, MemoryOptions]]:
    """Returns what `memory.mode: auto` chooses between. Keys that the config sets stay as they are."""
    if config.memory.mode != "auto":
        return [(config, memory_options(config, config.memory.mode, hardware.device))]
    memory_options(config, "fastest", hardware.device)  # It refuses keys that contradict each other.
    given, found = config.memory.model_dump(exclude={"mode"}, exclude_none=True), {}
    may_reshard = config.parallel.pp == 1 and "reshard" not in given
    for keys in _candidates(config.model.num_hidden_layers, may_reshard, hardware.device):
        option = changed(config, memory=keys | given)
        with suppress(Refusal):  # The config's own keys may rule an option out.
            found.setdefault(memory_options(option, keys["mode"], hardware.device), option)
    return [(option, memory) for memory, option in found.items()]


def _candidates(layers: int, may_reshard: bool, device: str) -> Iterator[dict[str, Any]]:
    """Yields the three modes, and steps between them."""
    yield from ({"mode": mode} for mode in ("fastest", "lean", "smallest"))
    if may_reshard:
        yield {"mode": "fastest"} | dict.fromkeys(RESHARDING, "all")
    yield {"mode": "lean", "tile_tokens": 0}
    if device == "cuda":
        yield {"mode": "lean", "tile_tokens": 0, "offload_activations": True}
    for optimizer in ({}, {"offload_optimizer": True}):
        yield {"mode": "lean"} | optimizer
        yield {"mode": "lean", "head_groups": 4} | optimizer
        if device == "cuda":
            yield {"mode": "lean", "offload_activations": True} | optimizer
            yield {"mode": "lean", "offload_activations": True, "head_groups": 4} | optimizer
    yield {"mode": "smallest", "keep_attention_layers": "all"}
    yield {"mode": "smallest", "offload_optimizer": False}
    for optimizer in ({}, {"offload_optimizer": False}):  # These suit nodes with little host memory.
        yield {"mode": "smallest", "offload_activations": False} | optimizer
        yield {"mode": "smallest", "offload_activations": False, "keep_attention_layers": layers // 2} | optimizer
    for every in 2, 4:  # These suit a context whose layers' inputs fill the host.
        yield {"mode": "smallest", "keep_inputs_every": every}
