"""Uses each group as a step will, before the model is built.

NCCL makes a communicator, and the buffers of each algorithm and peer, at their first use. It cannot draw on torch's
cache, so a first use at the peak of a step could run out of memory in a plan that fits. Giving torch a `device_id`
would connect less, and would put a pipeline's unbatched sends in one queue.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from .manager import Group, ProcessGroupManager

Collective = Callable[[Tensor, Group], object]  # It takes a tensor with a row for each rank.

SMALL_ROW = 16  # It counts elements.
LARGE_BYTES = (2**20, 2**26)  # NCCL picks its algorithm by the size of the message.


def warm_up(
    groups: ProcessGroupManager,
    *,
    ring_modes: set[str],
    uneven_tp: bool,
    tied: bool,
    interleaved: bool,
    matrix_owners: Sequence[Group] = (),
) -> None:
    """All ranks call it together. The options leave out what this run never does, since a connection costs memory."""
    device, gathers = groups.device, [_all_gather, _reduce_scatter]
    _run(groups.world, [all_reduce, _all_gather], device, large=False)  # A step sends it only its totals.
    uses: list[tuple[Group, Sequence[Collective]]] = [
        (groups.tp, [*gathers, all_reduce, *[_all_to_all] * uneven_tp]),
        (groups.sp, [_all_to_all]),
        (groups.ring, [_all_to_all] * ("p2p" in ring_modes) + gathers * ("all_gather" in ring_modes)),
        (groups.shard, gathers),
        (groups.ep, [_all_to_all, _all_gather]),
        (groups.expert_shard, gathers),
        (groups.sequence, [all_reduce]),
        (groups.replicas, [all_reduce]),
        (groups.pp, [_all_to_all] * tied),
    ]
    if matrix_owners:  # The optimizer brings each matrix to one rank of these groups.
        uses += [*((group, [_all_to_all]) for group in matrix_owners), (groups.replicas, [_broadcast])]
    for group, collectives in uses:
        _run(group, collectives, device, large=device.type == "cuda")
    if groups.pp.size > 1:
        _send_between_stages(groups.pp, interleaved, device)


def _run(group: Group, collectives: Sequence[Collective], device: torch.device, large: bool) -> None:
    if group.size == 1:
        return
    large_rows = [size // torch.float32.itemsize // group.size for size in LARGE_BYTES] if large else []
    for collective in collectives:
        for row in (SMALL_ROW, *large_rows):
            collective(torch.zeros(group.size, row, dtype=torch.float32, device=device), group)


def _all_gather(rows: Tensor, group: Group) -> None:
    all_gather(rows.new_zeros(1, rows.shape[1]), group, out=rows).wait()


def _reduce_scatter(rows: Tensor, group: Group) -> None:
    reduce_scatter(rows, group).wait()


def _all_to_all(rows: Tensor, group: Group) -> None:
    all_to_all(rows, [1] * group.size, [1] * group.size, group).wait()


def _broadcast(rows: Tensor, group: Group) -> None:
    broadcast(rows, 0, group).wait()


def _send_between_stages(pp: Group, interleaved: bool, device: torch.device) -> None:
    """A batch of sends uses the group's communicator, and a single send uses one that torch makes for the pair."""
    links = list(pairwise(range(pp.size)))
    if interleaved and pp.size > 2:
        links.append((pp.size - 1, 0))
    peers = [b if a == pp.rank else a for a, b in links if pp.rank in (a, b)]
    group, batch = pp.process_group, []
    for peer in peers:  # All ranks take the links in one order, so these blocking calls cannot deadlock.
        for sender in sorted((pp.rank, peer)):
            message = torch.zeros(SMALL_ROW, device=device)
            if sender == pp.rank:
                dist.send(message, group=group, group_dst=peer)
            else:
                dist.recv(message, group=group, group_src=peer)
            batch.append(
                dist.P2POp(dist.isend if sender == pp.rank else dist.irecv, message, group=group, group_peer=peer)
            )
    for work in dist.batch_isend_irecv(batch):
        work.wait()
