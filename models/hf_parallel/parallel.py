"""`SequenceParallel`, which gives each rank its share of a batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...parallel_state.collectives import all_reduce
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout, token_share
from ...parallel_state.manager import ProcessGroupManager
from ...parallel_state.values import broadcast_bytes, decode, encode
from ..batch import NO_TARGET
from . import attention
from .loaders import loader_of_batches
from .stream import stream


class SequenceParallel:
    """Gives a Transformers causal language model Ulysses attention over `sp` ranks and ring attention over `ring`.

    Each `sp × ring` neighbouring ranks form a group that works on one batch. Every rank makes this call, once the
    process group is up and before the model is wrapped. DDP, FSDP or DeepSpeed then spans all ranks, as usual.
    """

    def __init__(self, model: Any, sp: int = 1, ring: int = 1, ring_mode: str = "p2p") -> None:
        if not all(isinstance(size, int) and size > 0 for size in (sp, ring)) or ring_mode not in ("p2p", "all_gather"):
            raise Refusal(
                f"Got sp={sp!r}, ring={ring!r} and ring_mode={ring_mode!r}. "
                "The sizes must be whole numbers from 1, and the mode 'p2p' or 'all_gather'."
            )
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if ranks % (sp * ring):
            raise Refusal(
                f"sp={sp} × ring={ring} needs a multiple of {sp * ring} ranks, but the job has {ranks}. Start it with "
                "torchrun, and create the `Accelerator` or the process group first (on CPUs, with cpu or use_cpu on)."
            )
        attention.install(model)
        self._model, self._ring_mode = model, ring_mode
        on_gpus = dist.is_initialized() and torch.cuda.is_available() and dist.get_backend() != "gloo"
        device = torch.device("cuda" if on_gpus else "cpu")
        layout = Layout.for_world(ranks, sp=sp, ring=ring)
        self.groups = ProcessGroupManager(layout, device) if ranks > 1 else ProcessGroupManager.alone(device)
        self.group = self.groups.new_group("ring", "sp")

    def prepare(self, loader: DataLoader, accelerator: Any) -> DataLoader:
        """Use it in place of `accelerator.prepare(loader)`. Batches go to groups, and come `split` and `weighted`."""
        from accelerate.data_loader import DataLoaderShard

        shares = _Shares(loader_of_batches(loader, accelerator, self.groups.dp), accelerator, self)
        return cast(DataLoader, DataLoaderShard(shares, accelerator.device, batch_size=None))

    def split(self, batch: Mapping[str, Any], source: int = 0) -> dict[str, Any]:
        """Returns the model's keywords for this rank's share of the batch that the group's rank `source` has."""
        if not attention.installed(self._model):
            raise Refusal(
                f'The model\'s attention was changed. Call `model.set_attn_implementation("{attention.NAME}")`.'
            )
        # One rank's batch is sent to the others, so that a random collator or transform cannot set them apart.
        streamed: Any = None
        if self.group.rank == source:
            given = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in batch.items() if x is not None}
            try:
                streamed = stream(given, self.groups.layout)
            except Refusal as refusal:  # All ranks must raise it.
                streamed = str(refusal)
        if self.group.size > 1 and self.group.process_group:
            streamed = decode(broadcast_bytes(encode(streamed), self.group.process_group, source, self.groups.device))
        if isinstance(streamed, str):
            raise Refusal(streamed)
        columns, cu_seqlens = streamed
        ring = self.groups.ring
        spans = token_share(cu_seqlens[-1], self.groups.layout, ring.rank, self.groups.sp.rank)
        own = torch.cat([torch.arange(span.start, span.stop) for span in spans])
        device = self.groups.device if self.groups.device.type == "cuda" else self._model.device
        share: dict[str, Any] = {name: column[None, own].to(device) for name, column in columns.items()}
        if "shift_labels" in share:
            # `labels` only switches the loss on. It is empty so that code which would shift again fails aloud.
            share["labels"] = share["shift_labels"][:, :0]
        documents = attention.Documents(cu_seqlens, self.groups, self._ring_mode)
        return share | {"use_cache": False, attention.KEYWORD: documents}

    def weighted(self, shares: Sequence[dict[str, Any]], divided_by: int = 1) -> list[dict[str, Any]]:
        """Weights one step's shares, so that their losses, summed over them and averaged over all ranks as DDP, FSDP
        and DeepSpeed do, are the mean over the step's targets. `divided_by` undoes a loop's own division of the loss.
        """
        divisor = self.count_targets(shares) / (self.groups.world.size * divided_by)
        return [share | {"num_items_in_batch": divisor} for share in shares]

    def count_targets(self, shares: Sequence[dict[str, Any]]) -> int:
        """Counts over all ranks. It is at least 1, so that a step without any has a loss of 0."""
        own = sum(int((share["shift_labels"] != NO_TARGET).sum()) for share in shares if "shift_labels" in share)
        return max(1, int(all_reduce(torch.tensor(own, device=self.groups.device), self.groups.world)))


class _Shares(IterableDataset):
    """Reads a step ahead, since a micro-batch's weight depends on the targets of the whole step."""

    def __init__(self, batches: Any, accelerator: Any, parallel: SequenceParallel) -> None:
        self._batches, self._accelerator, self._parallel = batches, accelerator, parallel

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_schedulers()  # They may have been prepared after the loader.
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
