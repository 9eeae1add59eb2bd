"""Where a group's ranks lie among the nodes, and what that makes its collectives cost.

The latencies follow the tuning model of NCCL (`src/graph/tuning.cc`) for its Simple protocol, which every cluster has.
"""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from ...parallel_state.layout import SHARD_AXES, TOKEN_AXES, Layout
from .hardware import Hardware

LAUNCH_S = 8.4e-6  # Every collective pays it once.
MESSAGE_S = 1e-6  # A rank takes this to hand one message to its network adapter.
TREE_EFFICIENCY = 0.92  # A tree reaches this share of a ring's rate.
SMALL_MESSAGE_SHARE = 1 / 4  # A few bytes go by NCCL's LL protocol, whose hops take about this share of the time.

# A ring passes all data through each rank, a direct exchange sends it to its reader, and a chain to a neighbour.
Pattern = Literal["ring", "direct", "chain"]


class Group(NamedTuple):
    """The ranks along one axis. Where its groups lie differently among the nodes, the counts are the worst one's."""

    size: int
    nodes: int
    fewest_in_a_node: int
    crossing: dict[Pattern, float]  # The mean rank sends this share of its bytes over the network.


@lru_cache(maxsize=4096)
def group_of(size: int, stride: int, world_size: int, ranks_per_node: int) -> Group:
    """Describes the groups of `size` ranks that lie `stride` apart."""
    node_of = (np.arange(world_size) // ranks_per_node).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
    enters_a_node = np.diff(node_of, prepend=-1) != 0
    nodes, in_a_node = enters_a_node.sum(1), np.diff(np.flatnonzero(enters_a_node), append=world_size)
    peers = max(1, size - 1)
    crossing: dict[Pattern, float] = {
        "ring": float(np.where(nodes > 1, nodes, 0).mean()) / size,
        "direct": float((in_a_node * (size - in_a_node)).sum()) / world_size / peers,
        "chain": float((nodes - 1).mean()) / peers,
    }
    return Group(size, int(nodes.max()), int(in_a_node.min()), crossing)


class Link(NamedTuple):
    """What one axis's collectives travel over."""

    group: Group
    pattern: Pattern
    hardware: Hardware

    @property
    def name(self) -> Literal["node", "network"]:
        return "network" if self.group.nodes > 1 else "node"

    @property
    def network_share(self) -> float:
        return self.group.crossing[self.pattern]

    @property
    def bytes_per_s(self) -> float:
        """Returns the rate at which the slowest rank sends."""
        group, in_a_node = self.group, self.hardware.link_bytes_per_s("node")
        if group.nodes == 1:
            return in_a_node
        # A ring leaves a node through the adapters of all its ranks there. Direct sends to those ranks need none.
        gain = {"ring": group.fewest_in_a_node, "direct": (group.size - 1) / (group.size - group.fewest_in_a_node)}
        return min(in_a_node, gain.get(self.pattern, 1) * self.hardware.link_bytes_per_s("network"))

    @property
    def latency_s(self) -> float:
        """Returns what one collective takes besides its bytes' time: a gather, an all-to-all, or a send."""
        group = self.group
        if group.size == 1:
            return 0
        if self.pattern == "ring":
            return LAUNCH_S + self._hops_s(group.size - group.nodes, group.nodes - 1)
        return self.send_latency_s + MESSAGE_S * (group.size - group.fewest_in_a_node) * (self.pattern == "direct")

    @property
    def send_latency_s(self) -> float:
        return (LAUNCH_S + self.hardware.hop_s(self.name)) * (self.group.size > 1)

    def all_reduce_s(self, size: float, calls: float = 1, ring_only: bool = False) -> float:
        """Times some all-reduces of `size` bytes together, by the faster of a ring and a tree."""
        group, wire_s = self.group, 2 * size / self.bytes_per_s
        ring_s = calls * (2 * self.latency_s - LAUNCH_S) + wire_s * (1 - 1 / group.size)
        depth_s = self._hops_s(group.size / group.nodes - 1, math.log2(group.nodes))
        tree_s = calls * (LAUNCH_S + 2 * depth_s) + wire_s / TREE_EFFICIENCY
        return 0 if group.size == 1 else ring_s if ring_only else min(ring_s, tree_s)

    def _hops_s(self, in_nodes: float, between_nodes: float) -> float:
        return in_nodes * self.hardware.hop_s("node") + between_nodes * self.hardware.hop_s("network")


@lru_cache(maxsize=8192)
def links(layout: Layout, ring_mode: str, hardware: Hardware, ranks_per_node: int) -> dict[str, Link]:
    """Returns a link for each axis of `traffic`, for the experts' matrices in Muon, and for the whole job."""
    world_size = layout.world_size

    def link(size: int, stride: int, pattern: Pattern) -> Link:
        return Link(group_of(size, stride, world_size, ranks_per_node), pattern, hardware)

    def along(axis: str, pattern: Pattern) -> Link:
        return link(layout.size(axis), layout.stride(axis), pattern)

    return {
        "tp": along("tp", "ring"),
        "sp": along("sp", "direct"),
        "ring": along("ring", "direct" if ring_mode == "p2p" else "ring"),
        "pp": along("pp", "chain"),
        "replicas": along("replicas", "ring"),
        "ep": link(layout.ep, 1, "direct"),
        "fsdp": link(layout.size(*SHARD_AXES), layout.tp, "ring"),
        "expert_fsdp": link(layout.expert_shards, layout.ep, "ring"),
        "optimizer": link(layout.size(*TOKEN_AXES), 1, "direct"),
        "expert_optimizer": link(layout.expert_shards, layout.ep, "direct"),
        "world": link(world_size, 1, "ring"),
    }
