"""Checks every device and collective briefly, in an order that lets a failure point to a node."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
import torch.distributed as dist

from ...parallel_state.errors import Failure
from ..job.job import Job
from ..job.report import show
from ..job.status import Status, node_name, tell_keeper, trying_device

LIMIT_S = 120  # Each check gets this long, since NCCL's first connection can take many seconds.
ELEMENTS = 2**16  # A collective carries this many for each peer.
Pair = tuple[str, str]
T = TypeVar("T")


def check_health(job: Job) -> None:
    """Checks each device, then each node, then each node with its two neighbours. All ranks call it together."""
    started, own = time.monotonic(), node_name()
    ranks_of: dict[str, list[int]] = {}
    for rank, node in enumerate(job.from_all(own)):
        ranks_of.setdefault(node, []).append(rank)
    made: list[dist.ProcessGroup] = []

    def try_groups(groups: list[list[int]]) -> str:
        group, _ = dist.new_subgroups_by_enumeration(groups, timeout=job.backstop)
        if not isinstance(group, dist.ProcessGroup):
            return ""
        made.append(group)
        return _attempt(partial(_check_collectives, group, job.device), job.device)

    with trying_device():
        fault = _attempt(partial(_check_device, job.device), job.device)
    _raise_together(job, "its device", fault)
    _raise_together(job, "collectives inside the node", try_groups(list(ranks_of.values())))
    broken: dict[Pair, str] = {}
    for pairs in neighbour_rounds(list(ranks_of)):
        faults = job.from_all(try_groups([sorted(ranks_of[a] + ranks_of[b]) for a, b in pairs]))
        broken |= {(a, b): faults[rank] for a, b in pairs for rank in ranks_of[a] + ranks_of[b] if faults[rank]}
    if broken:
        if own in suspects(list(broken), len(ranks_of)):
            tell_keeper(Status.UNFIT)
        lines = [f"collectives between {a} and {b} failed the start-up check: {why}" for (a, b), why in broken.items()]
        raise Failure("\n".join(lines[:8]))
    for group in made:  # NCCL's buffers would stay for the whole run. After a failure, this could hang.
        dist.destroy_process_group(group)
    if job.rank == 0:
        show(f"Devices and collectives passed their check in {time.monotonic() - started:.1f} s.")


def neighbour_rounds(nodes: list[T]) -> list[list[tuple[T, T]]]:
    """Returns the links of a ring, in rounds in which no node appears twice."""
    links = list(pairwise(nodes))
    rounds = [links[::2], links[1::2], [(nodes[-1], nodes[0])] if len(nodes) > 2 else []]
    return [pairs for pairs in rounds if pairs]


def suspects(broken: list[Pair], nodes: int) -> set[str]:
    """Returns the nodes that reach neither neighbour. If no link works, the fault is the network's or a setting's."""
    links = Counter(node for pair in broken for node in pair)
    return {node for node, count in links.items() if count == 2} if len(broken) < nodes else set()


def _raise_together(job: Job, what: str, fault: str) -> None:
    if fault:
        tell_keeper(Status.UNFIT)
    line = fault and f"rank {job.rank} on {node_name()} failed the start-up check of {what}: {fault}"
    if lines := [each for each in job.from_all(line) if each]:
        raise Failure("\n".join(lines[:8]))


def _attempt(check: Callable[[], list[str]], device: torch.device) -> str:
    """Returns what went wrong, if anything. A check that hangs is left behind, with its thread and its stream."""
    outcome = [f"no answer in {LIMIT_S:g} s"]

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
                outcome[0] = "; ".join(check())
        except Exception as error:
            outcome[0] = str(error).strip()[:500] or type(error).__name__

    thread = threading.Thread(target=run, name="start-up check", daemon=True)
    thread.start()
    thread.join(LIMIT_S)
    return outcome[0]


def _check_device(device: torch.device) -> list[str]:
    """The entries are -1, 0 and 1, and a sum has 256 terms, so every type must give the exact result."""
    a, b = torch.randint(-1, 2, (2, 256, 256), generator=torch.Generator().manual_seed(0))
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported()
    faults = []
    for dtype in [torch.float32, torch.bfloat16] if has_bf16 else [torch.float32]:
        faults += _differences(f"a matmul in {dtype}", torch.mm(a.to(device, dtype), b.to(device, dtype)), a @ b)
    return faults


def _check_collectives(group: dist.ProcessGroup, device: torch.device) -> list[str]:
    size, rank = group.size(), group.rank()

    def held_by(sender: int) -> torch.Tensor:  # Row r is meant for rank r. The values are small, so sums are exact.
        return (torch.arange(size * ELEMENTS, dtype=torch.int32).view(size, -1) + 7 * sender).remainder(251).float()

    mine, total = held_by(rank).to(device), sum(map(held_by, range(1, size)), held_by(0))
    got = mine.clone()
    faults = []  # A rank goes on after a wrong value, or its peers would wait for it.
    dist.all_reduce(got, group=group)
    faults += _differences("all_reduce", got, total)
    dist.reduce_scatter(got[0], list(mine.clone()), group=group)
    faults += _differences("reduce_scatter", got[0], total[rank])
    dist.all_gather(list(got), mine[0], group)
    faults += _differences("all_gather", got, torch.stack([held_by(sender)[0].clone() for sender in range(size)]))
    dist.all_to_all_single(got, mine, group=group)
    faults += _differences("all_to_all", got, torch.stack([held_by(sender)[rank].clone() for sender in range(size)]))
    dist.broadcast(got.copy_(mine), group=group, group_src=0)
    faults += _differences("broadcast", got, held_by(0))
    if size > 1:
        send = dist.P2POp(dist.isend, mine, group=group, group_peer=(rank + 1) % size)
        receive = dist.P2POp(dist.irecv, got, group=group, group_peer=(rank - 1) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        faults += _differences("send and receive", got, held_by((rank - 1) % size))
    return faults


def _differences(what: str, got: torch.Tensor, wanted: torch.Tensor) -> list[str]:
    wrong = int((got.cpu().float() != wanted).sum())
    return [f"{what} gave {wrong:,} wrong values of {wanted.numel():,}"] if wrong else []
