"""Accelerate's loader, dealing batches to groups where it would deal them to ranks."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ...parallel_state.errors import Refusal
from ...parallel_state.manager import Group

_STREAM_SETTINGS = (
    *("batch_size", "collate_fn", "drop_last", "num_workers", "worker_init_fn", "prefetch_factor"),
    *("persistent_workers", "multiprocessing_context", "timeout", "generator"),
)


def loader_of_batches(loader: DataLoader, accelerator: Any, dp: Group) -> Any:
    """Deals whole batches, on the host: those that a job of one rank a group would get."""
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
