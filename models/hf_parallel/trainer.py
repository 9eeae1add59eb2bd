"""`SequenceParallel` for `transformers.Trainer` and TRL's `SFTTrainer`, through methods meant for overriding."""

import copy
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...parallel_state.collectives import all_reduce
from ...parallel_state.errors import Refusal
from ..batch import NO_TARGET
from .loaders import loader_of_batches
from .parallel import SequenceParallel

_Trainer: Any = object  # It stands for the class after the mixin, which the type checker cannot know.

_NO_LOGITS = "needs a sequence's logits on one rank"


class SequenceParallelMixin(_Trainer):
    """`class LongTrainer(SequenceParallelMixin, Trainer)` takes `sp`, `ring` and `ring_mode` too.

    It trains as the plain trainer would on one rank a group, so `per_device_train_batch_size` is a group's batch.
    """

    def __init__(self, *args: Any, sp: int = 1, ring: int = 1, ring_mode: str = "p2p", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_be_split()
        self.sequence_parallel = SequenceParallel(self.model, sp, ring, ring_mode)

    def get_train_dataloader(self) -> Any:
        # The trainer builds its loader and hands it to its accelerator in one method. A copy hands it to us instead.
        stand_in = copy.copy(self)
        deal = partial(loader_of_batches, accelerator=self.accelerator, dp=self.sequence_parallel.groups.dp)
        stand_in.accelerator = SimpleNamespace(prepare=deal)
        return super(SequenceParallelMixin, stand_in).get_train_dataloader()

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.sequence_parallel.group.size

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, Tensor]:
        """Given the step's count of targets, the trainer weights the loss and undoes the wrapper's averaging itself."""
        parallel = self.sequence_parallel
        shares = [parallel.split(batch) for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        return shares, torch.tensor(parallel.count_targets(shares), device=device)

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, None, None]:
        """Each rank brings a batch of its own, as usual, and gets its mean loss. The group takes them in turn."""
        if not prediction_loss_only:
            raise Refusal(f"`predict` {_NO_LOGITS}. Use `evaluate`, or load the saved model in a plain trainer.")
        group, totals = self.sequence_parallel.group, []
        ranks = torch.tensor(self.accelerator.num_processes, device=self.args.device)  # It undoes the trainer's factor.
        for source in range(group.size):
            share = self._prepare_inputs(self.sequence_parallel.split(inputs, source))
            with torch.no_grad(), self.compute_loss_context_manager():
                loss = self.compute_loss(model, dict(share), num_items_in_batch=ranks)
            totals.append(torch.stack([loss.float(), (share["shift_labels"] != NO_TARGET).sum()]))
        loss, targets = all_reduce(torch.stack(totals), group)[group.rank]
        return loss / targets, None, None

    def _refuse_what_cannot_be_split(self) -> None:
        args = self.args
        losses = [kind for kind in type(self).__mro__ if "compute_loss" in vars(kind)]
        own_loss = any(kind.__module__.startswith("trl.") and kind.__name__ != "SFTTrainer" for kind in losses)
        shifts_again = self.compute_loss_func or args.label_smoothing_factor
        by_rank = args.world_size > 1 and not args.average_tokens_across_devices
        rebalances = args.train_sampling_strategy == "batch_rebalance"
        faults = {
            f"compute_metrics {_NO_LOGITS}": self.compute_metrics,
            "compute_loss_func and label_smoothing_factor shift the labels after the split": shifts_again,
            "average_tokens_across_devices=False would weight ranks, not targets": by_rank,
            "a model that takes no num_items_in_batch cannot weight its loss": not self.model_accepts_loss_kwargs,
            "neftune_noise_alpha would scale its noise by a share's length": args.neftune_noise_alpha,
            "model_init would replace the model": self.model_init,
            "parallelism_config is a second layout": self.accelerator.parallelism_config,
            "DataParallel would cut the shares again (start one process a GPU)": args.n_gpu > 1,
            "train_sampling_strategy='batch_rebalance' deals batches to ranks": rebalances,
            "the router's loss needs all tokens (set router_aux_loss_coef=0)": getattr(self, "aux_loss_enabled", False),
            "of TRL's trainers only SFTTrainer has a loss that is a sum over tokens": own_loss,
        }
        if found := [fault for fault, value in faults.items() if value]:
            raise Refusal(f"{type(self).__name__} cannot split sequences: {'; '.join(found)}. Leave that out.")
