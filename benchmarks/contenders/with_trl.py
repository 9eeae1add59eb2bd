"""TRL's `SFTTrainer` on packed conversations, in its own training loop."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
from trl import SFTConfig, SFTTrainer
from trl.trainer import utils as trl_utils

from ..corpora import IGNORED, Rows, epoch_of_conversations
from .common import CLIP, Clock, OwnLoop, adamw, build_hf_model, compile_blocks_and_loss


def trl(args: Namespace, config: transformers.PretrainedConfig) -> OwnLoop:
    accumulation, rest = divmod(args.global_batch, dist.get_world_size() * args.micro_batch)
    if args.corpus != "conversations" or rest:
        raise SystemExit("trl needs --corpus conversations, and a --global-batch that its micro-batches divide")
    model = build_hf_model(args, config)
    if args.compile:
        compile_blocks_and_loss(model)
    if args.learned_only:  # Its head asks this whether to skip tokens. Its kernels ask for themselves.
        assert hasattr(trl_utils, "_use_triton"), "this TRL decides in another way which tokens reach its head"
        trl_utils._use_triton = lambda device: True
    # TRL's own packing would deal other conversations to each step, so it gets rows in the form that it packs them in.
    epoch = epoch_of_conversations(config.vocab_size, args.global_batch, args.seq_len)
    vocabulary = tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>")
    optimizer = adamw(model.parameters())
    trainer = SFTTrainer(
        model,
        SFTConfig(
            output_dir=f"{args.folder}/trl",
            max_length=args.seq_len,
            dataset_kwargs={"skip_prepare_dataset": True},
            train_sampling_strategy="sequential",
            num_train_epochs=1000,
            pad_to_multiple_of=args.seq_len if args.compile else None,  # It keeps one shape.
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=accumulation,
            gradient_checkpointing=args.checkpointing,
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            max_grad_norm=CLIP,
            bf16=args.dtype == "bf16",
            use_cpu=args.device.type == "cpu",
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            save_strategy="no",
        ),
        train_dataset=datasets.Dataset.from_list([row for rows in epoch for row in packed_rows(rows)]),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="<pad>"
        ),
        optimizers=(optimizer, transformers.get_constant_schedule(optimizer)),
    )

    def run(clock: Clock) -> None:
        trainer.add_callback(_InTurns(clock))
        trainer.train()

    return OwnLoop(run)


def packed_rows(rows: Rows) -> Iterator[dict[str, Any]]:
    assert rows.starts is not None and rows.learned is not None
    for tokens, starts, learned in zip(rows.tokens, rows.starts, rows.learned, strict=True):
        ends = starts.nonzero()[:, 0]
        yield {
            "input_ids": tokens[: ends[-1]].numpy(),
            "labels": tokens.masked_fill(~learned, IGNORED)[: ends[-1]].numpy(),
            "seq_lengths": ends.diff(prepend=torch.zeros(1, dtype=torch.int64)).numpy(),
        }


class _InTurns(transformers.TrainerCallback):
    """A timed step runs from one line of the log to the next, so it includes its batching, as Ithaca's does."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._clock.start()

    def on_log(self, *_: Any, **given: Any) -> None:
        self._clock.stop(given["logs"]["loss"], given["logs"]["grad_norm"])
        self._clock.start()
