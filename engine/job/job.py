"""What a rank's program knows of the job."""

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
    """`launch` makes one for each rank. Where the default group exists, all ranks may also call `Job()`: unwatched."""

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
        self.backstop = backstop  # for process groups: so long that the watchdog, which can name the rank, comes first
        # For the main thread's small agreements. Another thread needs a group of its own.
        self.host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=backstop, group_desc="host"))
        self._heartbeat = heartbeat or Heartbeat()
        use_private_caches()

    @property
    def stop_requested(self) -> bool:
        """This rank was asked to save and leave. Ranks hear at different moments, so they must agree before acting."""
        return self._heartbeat.stop_requested

    def request_stop(self) -> None:
        """What SIGTERM, SIGUSR1 and the first Ctrl-C do."""
        self._heartbeat.request_stop()

    def beat(self) -> None:
        """Tell the watchdog of progress that all ranks make. In a stall, it suspects the one with the fewest beats."""
        self._heartbeat.beat()

    def tick(self) -> None:
        """Tell it of progress that is this rank's own."""
        self._heartbeat.tick()

    def from_all(self, own: T, kind: type[T] | None = None) -> list[T]:
        """Each rank's value. All ranks call it together. A dataclass or a named tuple needs its type as `kind`."""
        adapter = TypeAdapter[T](kind) if kind else None
        contents = all_gather_bytes(encode(adapter.dump_python(own) if adapter else own), self.host_group)
        self.beat()
        values = list(map(decode, contents))
        return list(map(adapter.validate_python, values)) if adapter else values

    def long_phase(self, name: str) -> AbstractContextManager[None]:
        """While any rank is inside, the job's allowance is `run.long_timeout_s`. Phases may nest."""
        return self._heartbeat.long_phase(name)
