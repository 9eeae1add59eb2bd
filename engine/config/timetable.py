"""Which samples each step takes, and at what rate. Both follow from the config and the batches so far."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from .optimizer import OptimizerConfig
from .train import TrainConfig


class Mark(NamedTuple):
    """So many samples are done after this step. Between two marks, all steps have one batch size."""

    step: int
    samples: int


class Timetable:
    def __init__(
        self, train: TrainConfig, optimizer: OptimizerConfig, seq_len: int, past: Sequence[Sequence[int]] = ()
    ) -> None:
        """`past` is a checkpoint's `marks_until`. The config's batch sizes hold from there on."""
        self._optimizer, self._seq_len, self._budget = optimizer, seq_len, train.tokens
        self._marks = [Mark(0, 0), *(Mark(*mark) for mark in past)]
        # A run of format 1 that has changed its batch stays on the curve in steps with which it began.
        self.counts_steps = False
        sizes = train.batch_sizes(seq_len)
        for size, next_from in zip(sizes.values(), [*sizes][1:], strict=False):
            self._extend(size, steps=-((self._marks[-1].samples * seq_len - next_from) // (size * seq_len)))
        self._extend([*sizes.values()][-1], steps=1)
        self.steps = self.step_reaching(train.tokens) if train.tokens else train.steps
        self._marks[1:] = self.marks_until(max([self.steps, *(step for step, _ in past)]))
        in_tokens = optimizer.warmup_tokens is not None
        self.warmup_steps = self.step_reaching(optimizer.warmup_tokens or 0) if in_tokens else optimizer.warmup_steps

    def samples_after(self, step: int) -> int:
        start, end = self._around(step, lambda mark: mark.step)
        return start.samples + (step - start.step) * (end.samples - start.samples) // (end.step - start.step)

    def tokens_after(self, step: int) -> int:
        return self.samples_after(step) * self._seq_len

    def samples_of(self, step: int) -> range:
        return range(self.samples_after(step - 1), self.samples_after(step))

    def steps_left(self, step: int) -> float:
        """Returns the samples that are left after `step`, in batches of its size."""
        return (self.samples_after(self.steps) - self.samples_after(step)) / len(self.samples_of(step))

    def step_reaching(self, tokens: int) -> int:
        """Returns the first step after which that many tokens are done."""
        samples = -(-tokens // self._seq_len)
        start, end = self._around(samples, lambda mark: mark.samples)
        return start.step - (start.samples - samples) * (end.step - start.step) // (end.samples - start.samples)

    def marks_until(self, step: int) -> list[Mark]:
        return [mark for mark in self._marks[1:-1] if mark.step < step] + [Mark(step, self.samples_after(step))]

    @property
    def phases(self) -> list[tuple[range, int]]:
        """Returns the run's steps, in stretches of one batch size, each with that size."""
        edges = pairwise([0, *(mark.step for mark in self.marks_until(self.steps))])
        return [(range(done + 1, last + 1), len(self.samples_of(last))) for done, last in edges]

    def rate(self, step: int) -> float:
        """With one batch size, a step is the unit, and amounts in tokens are rounded up to whole steps."""
        optimizer = self._optimizer
        if self.counts_steps or self._marks[1].step >= self.steps:
            return optimizer.rate(step, self.steps, self.warmup_steps)
        total = self._budget or self.tokens_after(self.steps)
        warmup = optimizer.warmup_tokens or self.tokens_after(self.warmup_steps)
        return optimizer.rate(min(self.tokens_after(step), total), total, warmup)

    def _around(self, value: int, key: Callable[[Mark], int]) -> list[Mark]:
        """Returns the marks on either side. Beyond the last, its batch size goes on."""
        index = bisect_left(self._marks, value, 1, len(self._marks) - 1, key=key)
        return self._marks[index - 1 : index + 1]

    def _extend(self, size: int, steps: int) -> None:
        if steps > 0:
            *earlier, last = self._marks
            goes_on = earlier and last.samples - earlier[-1].samples == size * (last.step - earlier[-1].step)
            self._marks = [*earlier, *[last] * (not goes_on), Mark(last.step + steps, last.samples + steps * size)]


def planned_steps(values: Any, step: int, tokens: int) -> int | None:
    """Returns the last step of a resolved config that has only been parsed, whose run has come so far."""
    with suppress(LookupError, TypeError, ValueError, ArithmeticError):
        if "steps" in values["train"]:
            return int(values["train"]["steps"])
        train, seq_len = TrainConfig.model_validate(values["train"]), int(values["data"]["seq_len"])
        past = [(step, tokens // seq_len)] if step and tokens >= seq_len else []
        return Timetable(train, OptimizerConfig.model_validate({}), seq_len, past).steps if train.tokens else None
    return None
