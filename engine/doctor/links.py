"""Measures each axis's collectives, and single links between ranks. All rates count the bytes that one rank sends."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ...parallel_state import collectives
from ...parallel_state.layout import SHARD_AXES
from ...parallel_state.manager import Group, ProcessGroupManager
from ..cluster.health import neighbour_rounds
from ..job.job import Job
from .facts import Collective
from .rates import fastest_seconds

MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**22}
CALLS = {"cuda": 4, "cpu": 1}  # Every rank must make equally many in a round.
Link = tuple[int, int]


def _pass_on(x: Tensor, group: Group, to: int, source: int) -> None:
    send = dist.P2POp(dist.isend, x, group=group.process_group, group_peer=to)
    receive = dist.P2POp(dist.irecv, torch.empty_like(x), group=group.process_group, group_peer=source)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def _operation(name: str, x: Tensor, group: Group) -> tuple[Callable[[], object], float]:
    """Returns a call on `x`, which has a row for each rank, and the share of `x` that a rank sends in it."""
    size, rank = group.size, group.rank
    return {
        "all-gather": (lambda: collectives.all_gather(x[:1], group).wait(), 1 - 1 / size),
        "reduce-scatter": (lambda: collectives.reduce_scatter(x, group).wait(), 1 - 1 / size),
        "all-to-all": (lambda: collectives.all_to_all(x, [1] * size, [1] * size, group).wait(), 1 - 1 / size),
        "all-reduce": (lambda: collectives.all_reduce(x, group), 2 - 2 / size),
        "send": (lambda: _pass_on(x, group, (rank + 1) % size, (rank - 1) % size), 1),
    }[name]


def measure_axes(groups: ProcessGroupManager, ring_mode: str, job: Job) -> list[Collective]:
    """All groups of an axis work at once, as in a step."""
    device, gathering = groups.device, ("all-gather", "reduce-scatter")
    shard_axis = " × ".join(axis for axis in reversed(SHARD_AXES) if groups.layout.size(axis) > 1)
    axes = {
        "tp": (groups.tp, gathering),
        "sp": (groups.sp, ("all-to-all",)),
        "ring": (groups.ring, ("send",) if ring_mode == "p2p" else gathering),
        f"FSDP ({shard_axis})": (groups.shard, gathering),
        "ep": (groups.ep, ("all-to-all",)),
        "FSDP (experts)": (groups.expert_shard, gathering),
        "replicas": (groups.replicas, ("all-reduce",)),
        "pp": (groups.pp, ("send",)),
    }
    found = []
    for axis, (group, names) in axes.items():
        for name in names if group.size > 1 else ():
            x = torch.zeros(group.size, MESSAGE_BYTES[device.type] // 4 // group.size // 64 * 64 or 64, device=device)
            call, share = _operation(name, x, group)
            dist.barrier(job.host_group)
            rate = share * x.nbytes / fastest_seconds(call, device, CALLS[device.type]) / 1e9
            found.append(Collective(axis, name, tuple(dist.get_process_group_ranks(group.process_group)), rate))
            job.beat()
    return found


def link_rounds(nodes: list[list[int]]) -> list[list[Link]]:
    """Makes a ring in each node, then a ring through the nodes for each local rank. No rank is in a round twice.

    A rank has two links in a ring of three or more, which tells a slow rank from a slow link.
    """
    rails = [[ranks[i] for ranks in nodes if i < len(ranks)] for i in range(max(map(len, nodes)))]
    rounds: dict[tuple[bool, int], list[Link]] = {}
    for across, rings in ((False, nodes), (True, rails)):
        for ring in rings:
            for number, pairs in enumerate(neighbour_rounds(ring)):
                rounds.setdefault((across, number), []).extend(pairs)
    return list(rounds.values())


def measure_links(nodes: list[list[int]], world: Group, job: Job) -> dict[int, float]:
    x, found = torch.zeros(MESSAGE_BYTES[job.device.type] // 4, device=job.device), {}
    collectives.all_reduce(x[:1], world)  # NCCL needs every rank in a group's first call.
    for pairs in link_rounds(nodes):
        dist.barrier(job.host_group)
        for peer in (a + b - job.rank for a, b in pairs if job.rank in (a, b)):
            seconds = fastest_seconds(lambda to=peer: _pass_on(x, world, to, to), job.device, CALLS[job.device.type])
            found[peer] = x.nbytes / seconds / 1e9
        job.beat()
    return found
