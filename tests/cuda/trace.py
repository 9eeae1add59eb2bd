"""What a rank did on the fake H100, as plain values. The checks and the ledger read nothing else."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAIN_STREAM = 0
MULTIPROCESSORS = 132


class Work(NamedTuple):
    """One launch's demands on the device."""

    kind: str = "other"  # or matmul, attention, linear attention, collective, transfer
    bytes: float = 0  # of device memory, read and written; a transfer's cross the bus
    flops: float = 0
    unit: str = ""  # what sets the rate: a matmul's dtype, an attention kernel, a transfer's direction
    blocks: int | None = None  # the most that run side by side, where that is known
    keys: int = 0  # of attention's longest document


class Transfer(NamedTuple):
    """One send or receive."""

    sends: bool
    peer: int  # a global rank
    dtype: str
    bytes: int


class Collective(NamedTuple):
    name: str  # `p2p` for sends and receives
    group: str
    ranks: tuple[int, ...]  # of the communicator: an unbatched send has one for its pair alone
    sent: float  # bytes
    signature: tuple = ()  # what all of the ranks must agree on
    transfers: tuple[Transfer, ...] = ()  # of `p2p` and `all_to_all`


class Launch(NamedTuple):
    operator: str
    phase: str
    stream: int
    after: dict[int, int]  # for each stream, the last launch that this one is ordered behind, counted from 1
    stack: tuple[str, ...]  # `file:function`, innermost first; in a backward pass, that of the forward operator
    work: Work
    collective: Collective | None = None


class HostSync(NamedTuple):
    what: str
    phase: str
    launches: int  # before it
    stack: tuple[str, ...]


@dataclass
class Trace:
    rank: int = 0
    backends: str = ""
    launches: list[Launch] = field(default_factory=list)
    host_syncs: list[HostSync] = field(default_factory=list)
    host_collectives: list[tuple[int, Launch]] = field(default_factory=list)  # with how many launches came before
    races: list[str] = field(default_factory=list)
    graphs: dict[int, str] = field(default_factory=dict)  # the phase in which each compiled graph first ran
    kernels: set[str] = field(default_factory=set)  # the source of each Triton kernel that ran
    peak_bytes: int = 0
