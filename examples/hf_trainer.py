"""Transformers' `Trainer` on packed sequences. The lines marked `Ithaca` are all that differ."""

import argparse

import torch
from answers import load_answers
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainingArguments

from ithaca.models import SequenceParallelMixin  # Ithaca


class LongTrainer(SequenceParallelMixin, Trainer): ...  # Ithaca


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("data", help="JSON lines with `prompt` and `completion`")
parser.add_argument("--sp", type=int, default=1)
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=2)
args = parser.parse_args()

trainer = LongTrainer(
    model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    args=TrainingArguments(
        output_dir="runs/hf_trainer",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=2e-5,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=load_answers(args.data, args.model),
    data_collator=DataCollatorWithFlattening(),
    sp=args.sp,  # Ithaca
    ring=args.ring,  # Ithaca
)
trainer.train()
trainer.save_model()
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
