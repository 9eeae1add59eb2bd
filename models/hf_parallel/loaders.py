"""Accelerate's loaders, dealing batches to groups where they would deal them to ranks."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from ...parallel_state.errors import Refusal
from ...parallel_state.manager import Group, ProcessGroupManager


class Splitter(Protocol):
    """What a loader needs of `SequenceParallel`."""

    groups: ProcessGroupManager
    group: Group

    def split(self, batch: Any, /) -> dict[str, Any]: ...

    def weighted(self, step: Any, /, *, divided_by: int) -> list[dict[str, Any]]: ...


_STREAM_SETTINGS = (
    *("batch_size", "collate_fn", "drop_last", "num_workers", "worker_init_fn", "prefetch_factor"),
    *("persistent_workers", "multiprocessing_context", "timeout", "generator"),
)


def loader_of_batches(loader: DataLoader, accelerator: Any, dp: Group) -> Any:
    """Whole batches, on the host: those that a job of one rank a group would get."""
    from accelerate.data_loader import DataLoaderAdapter, IterableDatasetShard, prepare_data_loader

    if isinstance(loader, DataLoaderAdapter):
        raise Refusal("This loader is already dealt out to ranks. Leave it out of `accelerator.prepare`.")
    config = accelerator.dataloader_config
    if unfit := [name for name in ("dispatch_batches", "use_stateful_dataloader") if getattr(config, name)]:
        raise Refusal(f"Accelerate's {' and '.join(unfit)} cannot deal batches to groups of ranks. Leave that unset.")
    if isinstance(loader.dataset, IterableDataset) and dp.size > 1:
        # Accelerate would deal out a stream's files, and a group that ran out early would leave the others waiting.
        rows = loader.batch_size or 1
        shard = IterableDatasetShard(loader.dataset, rows, loader.drop_last, dp.size, dp.rank, config.split_batches)
        settings = {name: getattr(loader, name) for name in _STREAM_SETTINGS}
        if config.split_batches:
            settings["batch_size"] = rows // dp.size
        loader, dp = DataLoader(shard, **settings), Group()
    return prepare_data_loader(
        loader,
        num_processes=dp.size,
        process_index=dp.rank,
        rng_types=list(accelerator.rng_types),
        **{name: getattr(config, name) for name in ("split_batches", "even_batches", "use_seedable_sampler")},
        data_seed=config.data_seed,
    )


def loader_of_shares(loader: DataLoader, accelerator: Any, parallel: Splitter) -> Any:
    from accelerate.data_loader import DataLoaderShard

    batches = loader_of_batches(loader, accelerator, parallel.groups.dp)
    return DataLoaderShard(_Shares(batches, accelerator, parallel), accelerator.device, batch_size=None)


class _Shares(IterableDataset):
    """Reads a step ahead, since a micro-batch's weight depends on the targets of the whole step."""

    def __init__(self, batches: Any, accelerator: Any, parallel: Splitter) -> None:
        self._batches, self._accelerator, self._parallel = batches, accelerator, parallel

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_schedulers()  # here, since they may be prepared after the loader
        size, step = self._accelerator.gradient_accumulation_steps, []
        for batch in self._batches:
            step.append(self._parallel.split(batch))
            # The last step waits for the inner loader to close. Until then `accumulate` would end a step at each batch.
            if len(step) == size and not self._batches.end_of_dataloader:
                yield from self._parallel.weighted(step, divided_by=size)
                step = []
        yield from self._parallel.weighted(step, divided_by=size)

    def _check_schedulers(self) -> None:
        """Accelerate advances a prepared scheduler once for each rank, taking each to have a batch of its own."""
        prepared, ranks = self._accelerator._schedulers, self._parallel.group.size
        if ranks > 1 and any(each.step_with_optimizer and not each.split_batches for each in prepared):
            raise Refusal(
                f"A scheduler from `accelerator.prepare` would run {ranks} times too fast, since {ranks} ranks share a "
                "batch. Leave it out of `prepare`, count its length in optimizer steps, and call its `step` only "
                "`if accelerator.sync_gradients`."
            )
