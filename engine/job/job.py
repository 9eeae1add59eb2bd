"""A rank's program reaches its peers and the watchdog through a `Job`."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from ...parallel_state.values import all_gather_bytes, decode, encode
from .caches import use_private_caches
from .heartbeat import Heartbeat

T = TypeVar("T")


class Job:
    """`launch` makes one for each rank. With a default group, all ranks may also call `Job()`, which is unwatched."""

    def __init__(
        self,
        device: torch.device | str = "cpu",
        *,
        local_world_size: int | None = None,
        backstop: timedelta = timedelta(hours=1),
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self.rank, self.world_size, self.device = dist.get_rank(), dist.get_world_size(), torch.device(device)
        self.local_world_size = local_world_size or self.world_size
        self.backstop = backstop  # Process groups time out after this, later than the watchdog, which can name a rank.
        # The main thread's small collectives use this group. Another thread needs one of its own.
        self.host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=backstop, group_desc="host"))
        self._heartbeat = heartbeat or Heartbeat()
        use_private_caches()

    @property
    def stop_requested(self) -> bool:
        """This rank was asked to save and leave. Ranks hear at different moments, so they must agree before acting."""
        return self._heartbeat.stop_requested

    def request_stop(self) -> None:
        """Asks the job to save and leave, as SIGTERM, SIGUSR1 and the first Ctrl-C do."""
        self._heartbeat.request_stop()

    def beat(self) -> None:
        """Reports progress that all ranks make. In a stall, the watchdog suspects the rank with the fewest beats."""
        self._heartbeat.beat()

    def tick(self) -> None:
        """Reports progress that only this rank makes."""
        self._heartbeat.tick()

    def from_all(self, own: T, kind: type[T] | None = None) -> list[T]:
        """Gathers each rank's value. All ranks call it. A dataclass or a named tuple needs its type as `kind`."""
        adapter = TypeAdapter[T](kind) if kind else None
        contents = all_gather_bytes(encode(adapter.dump_python(own) if adapter else own), self.host_group)
        self.beat()
        values = list(map(decode, contents))
        return list(map(adapter.validate_python, values)) if adapter else values

    def long_phase(self, name: str) -> AbstractContextManager[None]:
        """While any rank is inside, the job's allowance is `run.long_timeout_s`. Phases may nest."""
        return self._heartbeat.long_phase(name)
