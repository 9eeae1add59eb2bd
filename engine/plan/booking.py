"""What a whole run takes of a cluster: its steps, its saves, and its failures and restarts."""

import math
from functools import cached_property
from typing import NamedTuple

from ..config.slurm import seconds_of
from .estimate import Plan
from .flops import checkpoint_bytes, parameter_count
from .goodput import Interruptions, training_share
from .peak import checkpoint_share_bytes

HOUR_S, DAY_S = 3600, 86400
MEETING_S = 1.0  # It is assumed: besides the copy, the ranks take this long to agree on a save and to describe it.
NODE_STORAGE_BYTES_PER_S = 1e9  # Llama 3 had 2 TB/s for 2,048 nodes (arXiv 2407.21783, section 3.3.1).
PUBLISHED_VALUE_BYTES = 2  # The frozen weights under adapters are read in bf16.
LEAST_SHARE = 1e-6  # A run that trains for less of its time counts as never ending.
# These intervals are tried, from 6 seconds to a week. Each has two digits, so that it is easy to type.
MINUTES = [digits * 10**power / 100 for power in range(5) for digits in range(10, 100)]


class Cadence(NamedTuple):
    """It has the values of the two keys of `checkpoint` that decide when to save."""

    every: int
    every_minutes: float


class Outcome(NamedTuple):
    interval_s: float  # It is the mean training time between two saves.
    training_share: float
    days: float | None  # These two are None for a run that would never end.
    gpu_hours: float | None


class Booking:
    def __init__(self, plan: Plan) -> None:
        config, cluster, work = plan.config, plan.cluster, plan.work
        self._config, self._ranks, hardware = config, cluster.ranks, cluster.hardware
        self.training_s, self.checkpoint_bytes = plan.run_s, checkpoint_bytes(config)
        self.gpu_hours = self.training_s * cluster.ranks / HOUR_S
        nodes = -(-cluster.ranks // cluster.ranks_per_node)
        self.storage_bytes_per_s = hardware.storage_bytes_per_s or nodes * NODE_STORAGE_BYTES_PER_S

        largest_share = max(checkpoint_share_bytes(work, rank) for rank in range(plan.layout.pp))
        base = PUBLISHED_VALUE_BYTES * parameter_count(work.spec) * work.adapted
        # Every byte is read once to verify it, and then once by each replica.
        read = self.checkpoint_bytes + plan.layout.replicas * (self.checkpoint_bytes + base)
        self.resume_s = read / self.storage_bytes_per_s
        self.times = Interruptions(
            pause=MEETING_S + largest_share / hardware.link_bytes_per_s("host"),
            write=self.checkpoint_bytes / self.storage_bytes_per_s,
            background=config.checkpoint.background,
            restart=60 * hardware.restart_minutes + self.resume_s,
            between_failures=HOUR_S * hardware.gpu_mtbf_hours / cluster.ranks,
        )
        self.configured = Cadence(config.checkpoint.every, config.checkpoint.every_minutes or 0)

    @cached_property
    def best(self) -> Cadence:
        """`checkpoint.every` stays as it is, unless it would save more often than is best."""
        steps, own = self._config.train.steps, self.configured.every
        by_time = max((Cadence(steps, minutes) for minutes in MINUTES), key=self._share)
        if own < min(steps, self._steps_in(by_time.every_minutes)):
            return by_time
        return max([*(Cadence(own, minutes) for minutes in MINUTES), self.configured], key=self._share)

    def outcome(self, cadence: Cadence) -> Outcome:
        intervals, share = self._intervals(cadence), self._share(cadence)
        interval_s = sum(count * seconds for count, seconds in intervals) / sum(count for count, _ in intervals)
        if share < LEAST_SHARE:
            return Outcome(interval_s, 0, None, None)
        return Outcome(interval_s, share, self.training_s / share / DAY_S, self.gpu_hours / share)

    def _steps_in(self, minutes: float) -> int:
        """A save waits for the end of a step. With a ramp, that is a mean step."""
        return math.ceil(60 * minutes * self._config.train.steps / self.training_s)

    def _intervals(self, cadence: Cadence) -> list[tuple[int, float]]:
        """Returns how often each interval comes between two saves by `every`, which start the clock again."""
        steps = self._config.train.steps
        every = min(cadence.every or steps, steps)
        by_clock = (
            min(self._steps_in(cadence.every_minutes), every) if cadence.every and cadence.every_minutes else every
        )
        count, rest = divmod(every, by_clock)
        return [(times, self.training_s * gap / steps) for times, gap in ((count, by_clock), (1, rest)) if gap]

    def _share(self, cadence: Cadence) -> float:
        times = self.times
        if not cadence.every:
            times = times._replace(pause=0, write=0, restart=times.restart - self.resume_s)
        # A long interval loses more than its part, so their mean would book too little.
        parts = [(count * seconds, training_share(seconds, times)) for count, seconds in self._intervals(cadence)]
        share = sum(kept for kept, _ in parts) / sum(kept / part if part else math.inf for kept, part in parts)
        slurm = self._config.slurm
        until_warning = seconds_of(slurm.time) - slurm.warning_s if slurm.time else math.inf
        if not slurm.time or self.training_s <= share * until_warning:
            return share
        # At each time limit the job saves, waits for the write, and starts again.
        training = max(0, until_warning - times.restart) * bool(cadence.every)
        return share * training / (until_warning + times.pause + times.write)
