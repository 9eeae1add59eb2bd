"""Holds what the ranks find out, as plain values. The findings, the report and the hardware file need nothing else."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
UNITS = dict.fromkeys(["bf16 matmuls", "fp32 matmuls", "attention"], "TFLOP/s")
UNITS |= dict.fromkeys(["memory", "copies to the host"], "GB/s")


@dataclass(frozen=True, kw_only=True)
class Machine:
    node: str
    versions: dict[str, str]
    device_type: str
    device_name: str
    memory_bytes: int | None = None  # Only a GPU has it.
    host_memory_bytes: int
    cores: frozenset[int]  # The rank may run on these.
    threads: int
    place: str = ""  # It is a GPU's PCI address and NUMA node.
    near_cores: frozenset[int] = frozenset()  # These belong to that NUMA node.
    adapters: tuple[str, ...] = ()  # These are the node's RDMA ports.


class Verdict(NamedTuple):
    """A verdict is what the doctor found out about one value of one `kernels.*` key."""

    key: str
    name: str
    text: str
    chosen: bool = False
    wrong: bool = False  # It disagrees with the reference, or the config asks for it and it cannot run.


class Collective(NamedTuple):
    axis: str
    name: str
    ranks: tuple[int, ...]
    gb_per_s: float  # It counts what one rank sends.


class Transports(NamedTuple):
    used: frozenset[str]  # NCCL's log names them, as in P2P, SHM and NET/IB/GDRDMA.
    tcp: bool
    clues: tuple[str, ...]  # These lines say why there is no faster network.


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Holds what one rank found. A list of them is in the order of the ranks."""

    machine: Machine
    verdicts: list[Verdict]
    dtype: str  # Attention is measured in this, the run's dtype.
    rates: dict[str, float]  # The keys are among those of `UNITS`. All devices are measured at once.
    collectives: list[Collective] = field(default_factory=list)
    links: dict[int, float] = field(default_factory=dict)  # It maps a peer's rank to the GB/s in each direction.
    transports: Transports | None = None


def ranks_with(values_by_rank: Iterable[Iterable[K]]) -> dict[K, list[int]]:
    """Lists, for each value, the ranks that have it."""
    found: dict[K, list[int]] = {}
    for rank, values in enumerate(values_by_rank):
        for value in values:
            found.setdefault(value, []).append(rank)
    return found


def ranks_by_node(machines: list[Machine]) -> dict[str, list[int]]:
    return ranks_with([machine.node] for machine in machines)


def device_rates(facts: list[Facts]) -> dict[str, dict[int, float]]:
    """Returns each rate that any rank measured, by name and rank."""
    having = ranks_with(own.rates for own in facts)
    return {name: {rank: facts[rank].rates[name] for rank in ranks} for name, ranks in having.items()}


def link_rates(facts: list[Facts], across_nodes: bool) -> dict[tuple[int, int], float]:
    """Rates each link of one kind at the lower of its two ends' figures."""
    return {
        (rank, peer): min(rate, facts[peer].links[rank])
        for rank, own in enumerate(facts)
        for peer, rate in own.links.items()
        if rank < peer and (own.machine.node != facts[peer].machine.node) == across_nodes
    }


def group_rates(facts: list[Facts]) -> dict[tuple[str, str], dict[tuple[int, ...], float]]:
    """Rates each group at the pace of its slowest rank, by axis and collective."""
    found: dict[tuple[str, str], dict[tuple[int, ...], float]] = {}
    for axis, name, ranks, rate in (each for own in facts for each in own.collectives):
        groups = found.setdefault((axis, name), {})
        groups[ranks] = min(rate, groups.get(ranks, rate))
    return found
