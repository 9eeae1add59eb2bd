"""TRL's `SFTTrainer`, with packing and recomputation. The lines marked `Ithaca` are all that differ."""

import argparse

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from ithaca.models import SequenceParallelMixin  # Ithaca


class LongTrainer(SequenceParallelMixin, SFTTrainer): ...  # Ithaca


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("data", help="JSON lines with `prompt` and `completion`")
parser.add_argument("--sp", type=int, default=1)
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--max-length", type=int, default=64)
args = parser.parse_args()

trainer = LongTrainer(
    model=args.model,
    args=SFTConfig(
        output_dir="runs/trl_sft",
        num_train_epochs=1,
        max_length=args.max_length,
        packing=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=True,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_json(args.data),
    sp=args.sp,  # Ithaca
    ring=args.ring,  # Ithaca
)
trainer.train()
trainer.save_model()
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
