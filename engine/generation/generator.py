"""Continues prompts on any layout.

A prompt goes through the same forward pass as a training sample, which leaves each rank its part of the cache. Every
later token is one small pass that reads the cache where it lies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from ...models.decoding.cache import Cache
from ...parallel_state.errors import Failure, Interrupted
from ..job.job import Job
from ..runtime.sharded_model import ShardedModel
from .batches import next_tokens_batch, prompt_batch
from .sampling import GREEDY, Sampling

MOST_SEQUENCES = 32  # A data-parallel rank continues no more at once, since it attends to them one by one.
DEVICE_SHARE = 1 / 4  # Caches take no more of a GPU, since a context that trains by offloading might not fit.
_NOT_FINITE = -1

Finished = Callable[[int, list[int]], bool]  # It gets a prompt's number and its new tokens so far.


class Generator:
    """All ranks make one, and call it together with the same arguments."""

    def __init__(self, model: ShardedModel, job: Job) -> None:
        self._model, self._job, self._groups = model, job, model.groups
        self._dp_size, self._dp_rank = model.groups.layout.size("replicas", "dp"), model.groups.index("replicas", "dp")

    def complete(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, finished: Finished, sampling: Sampling = GREEDY
    ) -> list[list[int]]:
        """Returns each prompt's new tokens. Every rank calls `finished` after each token, and must get the same."""
        assert all(len(prompt) for prompt in prompts), "a prompt needs a token"
        written: list[list[int]] = [[] for _ in prompts]
        with self._passes():
            for going in self._batches(prompts, max_tokens):
                rows = -(-len(going) // self._dp_size)  # No data-parallel rank has more of these prompts.
                caches = self._read(prompts, going, rows)
                while going := [number for number in going if len(written[number]) < max_tokens]:
                    last = {number: (written[number] or prompts[number])[-1] for number in going}
                    for number, token in self._next_tokens(last, caches, rows, sampling).items():
                        written[number].append(token)
                    going = [number for number in going if not finished(number, written[number])]
                caches.clear()
        return written

    @contextmanager
    def _passes(self) -> Iterator[None]:
        """Every prompt has a length of its own, for which compiling would take longer than reading it."""
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._model.sharding.release()

    def _batches(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> Iterator[list[int]]:
        """Yields the prompts' numbers, the longest first. A rank caches a micro-batch's tokens, or one sequence."""
        waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        while waiting:
            fitting = self._model.batcher.shape.tokens // (len(prompts[waiting[0]]) + max_tokens)
            count = self._dp_size * min(max(fitting, 1), MOST_SEQUENCES)
            yield waiting[:count]
            del waiting[:count]

    def _read(self, prompts: Sequence[Sequence[int]], numbers: list[int], rows: int) -> dict[int, Cache]:
        """Returns the caches of this data-parallel rank's prompts. A prompt's last token is left for `_next_tokens`."""
        caches, device = {}, self._groups.device
        room = DEVICE_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else np.inf
        for first in range(0, len(numbers), self._dp_size):
            together = numbers[first : first + self._dp_size]
            number = together[self._dp_rank] if self._dp_rank < len(together) else None
            tokens = () if number is None else prompts[number][:-1]
            cache = Cache(len(tokens), room / rows)
            if longest := len(prompts[together[0]]) - 1:
                batch = prompt_batch(tokens, longest, self._model.config.model.spec, self._groups)
                batch.prompt_cache = cache if cache.length else None
                with self._job.long_phase("reading a prompt"):  # A kernel may tune itself.
                    list(self._model.forward([batch], "stream"))
            if number is not None:
                caches[number] = cache
        return caches

    def _next_tokens(
        self, last: dict[int, int], caches: dict[int, Cache], rows: int, sampling: Sampling
    ) -> dict[int, int]:
        """Takes each unfinished prompt's last token, and returns its next. One rank chooses each, and tells all."""
        own = [number for number in last if number in caches]
        batch = next_tokens_batch([last[n] for n in own], [caches[n] for n in own], min(rows, len(last)), self._groups)
        chosen = dict.fromkeys(last, 0)
        for logits in self._model.forward([batch], "logits"):
            if self._groups.index("ring", "sp", "tp") == 0:
                for number, row in zip(own, logits[: len(own)].float().cpu().numpy(), strict=True):
                    is_finite = np.isfinite(row).all()
                    chosen[number] = sampling.choose(row, number, caches[number].length) if is_finite else _NOT_FINITE
        for number in own:
            caches[number].length += 1
        summed = torch.tensor([self._job.stop_requested, *chosen.values()])
        dist.all_reduce(summed, group=self._job.host_group)
        stops, *tokens = summed.tolist()
        if stops:
            raise Interrupted("stopped while generating")
        if _NOT_FINITE in tokens:
            raise Failure("the model's logits are not finite. If its run diverged, take an earlier checkpoint.")
        return dict(zip(last, tokens, strict=True))
