"""One layout with its memory options on some hardware, and the fastest options that fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from ...models.memory import MemoryOptions
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout
from ..config.schema import Config, MemoryConfig, ParallelConfig
from .fit import check_fit
from .hardware import Hardware
from .memory import RESHARDING, memory_options
from .peak import Peak, peak
from .speed import step_seconds, useful_flops
from .traffic import traffic
from .work import Work


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    ranks: int
    ranks_per_node: int


@dataclass(frozen=True)
class Plan:
    """Every figure is an estimate."""

    config: Config  # Its `memory.mode`, `train.dtype` and `train.compile` are resolved.
    layout: Layout
    memory: MemoryOptions
    cluster: Cluster

    @cached_property
    def work(self) -> Work:
        train, device = self.config.train, self.cluster.hardware.device
        return Work(
            self.config, self.layout, self.memory, 2 if train.dtype == "bf16" else 4, device, train.compile is True
        )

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
    def seconds(self) -> dict[str, float]:
        return step_seconds(self.work, self.traffic, self.cluster.hardware, self.cluster.ranks_per_node)

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def tokens_per_s(self) -> float:
        return self.config.step_tokens / self.step_s

    @property
    def mfu(self) -> float:
        peak_flops = self.cluster.ranks * self.cluster.hardware.peak_flops(self.config.train.dtype)
        return useful_flops(self.config) / self.step_s / peak_flops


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


def plan_for(config: Config, cluster: Cluster) -> Plan:
    """Plans the config's own layout. `memory.mode: auto` gets the fastest options that fit, or else the smallest."""
    check_fit(config)
    layout, config = config.parallel.layout(cluster.ranks), for_hardware(config, cluster.hardware)
    return best(
        [Plan(option, layout, memory, cluster) for option, memory in options(config, cluster.hardware)], config.memory
    )


def one_rank_bytes(config: Config) -> int:
    """Counts the tensors of one rank that trains alone, a row at a time, in fp32 and with no saving."""
    alone = changed(config, parallel=ParallelConfig().model_dump(), train={"micro_batch": 1}, checkpoint={"every": 0})
    return peak(Work(alone, Layout(), MemoryOptions(), 4, "cpu")).tensor_bytes


def best(plans: list[Plan], asked: MemoryConfig) -> Plan:
    """The first is the mode `fastest`, or the only one. It is taken if it fits, whatever the estimates of speed say."""
    if plans[0].fits:
        return plans[0]
    fitting = next((plan for plan in sorted(plans, key=lambda plan: plan.step_s) if plan.fits), None)
    if not fitting:
        return min(plans, key=lambda plan: plan.load)
    given = asked.model_dump(exclude_none=True)
    counts = ["recompute_layers", *(() if "reshard" in given else RESHARDING)]
    free = [key for key in counts if key not in given]
    # Spare memory goes to whole layers: first to their activations, or else first to their weights and gradients.
    found = [reduce(_with_fewest, keys, fitting) for keys in (free, free[1:] + free[:1])]
    return min(found, key=lambda plan: plan.step_s)


def _with_fewest(plan: Plan, key: str) -> Plan:
    """Lowers a count of layers for as long as the plan fits, by bisection."""
    found, low, high = plan, 0, getattr(plan.memory, key)
    while low < high:
        count = (low + high) // 2
        config, trial = changed(plan.config, memory={key: count}), None
        with suppress(Refusal):  # Other keys may need those layers.
            trial = replace(plan, config=config, memory=memory_options(config, config.memory.mode, plan.work.device))
        if trial and trial.fits:
            found, high = trial, count
        else:
            low = count + 1
    return found if found.step_s <= plan.step_s else plan


def options(config: Config, hardware: Hardware) -> list[tuple[Config, MemoryOptions]]:
    """Returns what `memory.mode: auto` chooses between. Keys that the config sets stay as they are."""
    if config.memory.mode != "auto":
        return [(config, memory_options(config, config.memory.mode, hardware.device))]
    memory_options(config, "fastest", hardware.device)  # It refuses keys that contradict each other.
    given, found = config.memory.model_dump(exclude={"mode"}, exclude_none=True), {}
    for keys in _ladder(config.model.num_hidden_layers, config.parallel.pp, hardware.device):
        option = changed(config, memory=keys | given)
        with suppress(Refusal):  # The config's own keys may rule an option out.
            found.setdefault(memory_options(option, keys["mode"], hardware.device), option)
    return [(option, memory) for memory, option in found.items()]


def _ladder(layers: int, pp: int, device: str) -> Iterator[dict[str, Any]]:
    """Yields the three modes, and steps between them."""
    yield from ({"mode": mode} for mode in ("fastest", "lean", "smallest"))
    if pp == 1:
        yield {"mode": "fastest", "reshard": True}
    yield {"mode": "lean", "tile_tokens": 0}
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
