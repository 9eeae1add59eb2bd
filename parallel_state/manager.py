"""The process groups of one rank. One manager is built for a job and passed to whatever communicates."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from .layout import SHARD_AXES, TOKEN_AXES, Layout
from .torch_private import group_named, set_group_timeout


@dataclass(frozen=True)
class Group:
    """This rank's group along one axis. It is plain data, so that compiled code can hold it; `Group()` is one rank."""

    size: int = 1
    rank: int = 0
    name: str = ""

    @classmethod
    def of(cls, process_group: dist.ProcessGroup) -> "Group":
        return cls(process_group.size(), process_group.rank(), process_group.group_name)

    @property
    def process_group(self) -> dist.ProcessGroup:
        return group_named(self.name)


class ProcessGroupManager:
    """Orthogonal groups for a layout. Every rank of the default process group must build it, at the same point."""

    ep = expert_shard = sequence = Group()  # Only a model with experts needs these.

    def __init__(
        self, layout: Layout, device: torch.device, timeout: timedelta = timedelta(minutes=30), experts: bool = False
    ) -> None:
        if layout.world_size != dist.get_world_size():
            raise ValueError(f"{layout} needs {layout.world_size} ranks, but the job has {dist.get_world_size()}")
        self.layout, self.device, self.rank = layout, device, dist.get_rank()
        self._timeout = timeout
        # Parameters see dp, ring and sp as one axis: all three hold different tokens for the same weights.
        sizes = {"pp": layout.pp, "replicas": layout.replicas, "shard": layout.size(*SHARD_AXES), "tp": layout.tp}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for process_group in mesh.get_all_groups():
            set_group_timeout(process_group, timeout)
        assert dist.group.WORLD is not None
        self.world = Group.of(dist.group.WORLD)
        self.pp, self.replicas, self.shard, self.tp = (Group.of(mesh.get_group(axis)) for axis in sizes)
        self.dp, self.ring, self.sp = (self.new_group(axis) for axis in SHARD_AXES)
        if experts or layout.ep > 1:
            self.ep = self._own_of(layout.ep_groups(), "ep")
            self.expert_shard = self._own_of(layout.expert_shard_groups(), "expert_shard")
            self.sequence = self.new_group("ring", "sp", "tp")

    @classmethod
    def alone(cls, device: torch.device) -> "ProcessGroupManager":
        """Returns one rank by itself, inside a job or outside any. It has no mesh, so its models are not sharded."""
        self = cls.__new__(cls)
        self.layout, self.device, self.rank = Layout(), device, 0
        self.world = self.pp = self.replicas = self.shard = self.tp = self.dp = self.ring = self.sp = Group()
        return self

    @cached_property
    def holders(self) -> Group:
        """Returns the ranks among which one copy of a plain weight is split. All ranks must first ask together."""
        if self.tp.size == 1 or self.shard.size == 1:
            return self.shard if self.tp.size == 1 else self.tp
        return self.new_group(*TOKEN_AXES)

    def new_group(self, *axes: str) -> Group:
        """Returns the ranks that differ from this one only along `axes`. All ranks must ask together."""
        return self._own_of(self.layout.groups(*axes), "_".join(axes))

    def index(self, *axes: str) -> int:
        return self.layout.index(self.rank, *axes)

    def _own_of(self, groups: list[list[int]], name: str) -> Group:
        """A stall's message shows the `name`."""
        if len(groups[0]) == 1:
            return Group()
        own, _ = dist.new_subgroups_by_enumeration(groups, timeout=self._timeout, group_desc=name)
        assert isinstance(own, dist.ProcessGroup)
        return Group.of(own)
