"""Where the loop gives way to a program's own code, which may do something else on each rank, or fail on one.

After each such place the ranks compare what they want, so they stop, save and fail together.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist

from ...parallel_state.errors import Failure, Refusal
from ...parallel_state.values import broadcast_bytes, decode, encode
from ..job.job import Job

Event = Literal["gradients", "step", "validation", "save"]
# A rank that has failed waits no longer, since its peers may be waiting for it in a collective of the program's own.
MOST_PATIENCE_S = 60


class Requests(NamedTuple):
    """What one rank wants. Of all ranks' values, the highest counts."""

    stop: int = False
    save: int = False
    failed: int = False
    hooks_gradients: int = False
    call: int = 0  # It is the checksum of a call that all ranks must make, or 0 where the loop goes on.
    negated_call: int = 0  # Its highest is the lowest call.


class Hooks:
    """Until `connect`, all ranks must ask for the same, and nothing is sent. That is how `ithaca train` runs."""

    def __init__(self) -> None:
        self.functions: defaultdict[Event, list[Callable[[Any], object]]] = defaultdict(list)
        self.agreed = Requests()
        self.error: BaseException | None = None  # It is the first that this rank's program raised.
        self._stop = self._save = False
        self._group: dist.ProcessGroup | None = None

    def connect(self, job: Job, timeout_s: float) -> None:
        """The group is the hooks' own, so that nothing else can be taken for an answer. All ranks call it together."""
        self._job, self._patience = job, timedelta(seconds=min(timeout_s, MOST_PATIENCE_S))
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=job.backstop, group_desc="hooks"))

    def ask(self, stop: bool = False, save: bool = False) -> None:
        self._stop, self._save = self._stop or stop, self._save or save

    def saved(self) -> None:
        self._save = False

    def fail(self, error: BaseException) -> None:
        """An error that follows from another rank's is left out, so that all ranks name the cause."""
        if not (self.error or self.agreed.failed):
            self.error = error

    @property
    def failure(self) -> Failure | None:
        """Returns the error, as the other ranks hear of it."""
        return self.error and Failure(f"the program raised {self.error!r} on rank {self._job.rank}.")

    def call(self, event: Event, value: object) -> None:
        for function in self.functions[event]:
            function(value)

    def call_and_agree(self, event: Event, value: object) -> None:
        """Calls hooks from inside the loop, where an error has to wait until all ranks have heard of it."""
        try:
            self.call(event, value)
        except (Exception, SystemExit) as error:
            self.fail(error)
        self.agree()

    def agree(self) -> None:
        """Returns once all ranks are here. One that is in `together` instead is turned away, and comes here next."""
        while self._compare(0).call:
            pass

    def together(self, call: str) -> None:
        """Returns if all ranks make this same call now. Otherwise it raises, where a collective would hang."""
        own = 1 + zlib.crc32(call.encode())
        agreed = self._compare(own)
        if agreed.call != own or -agreed.negated_call != own:
            cause = "another rank has failed" if agreed.failed else "they did not"
            raise Refusal(f"All ranks must call {call} together, but {cause}. Call it on each, and use it on one.")

    def from_rank_0(self, value: Any) -> Any:
        return decode(broadcast_bytes(encode(value), self._group)) if self._group else value

    def _compare(self, call: int) -> Requests:
        failed = self.error is not None
        own = Requests(self._stop or failed, self._save, failed, bool(self.functions["gradients"]), call, -call)
        if self._group:
            options = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
            options.timeout = self._patience if failed else self._job.backstop
            values = torch.tensor(own._replace(stop=own.stop or self._job.stop_requested), device="cpu")
            self._group.allreduce([values], options).wait()
            own = Requests(*values.tolist())
        self.agreed = own
        return own
