"""An Accelerate loop on packed sequences, under DDP or FSDP2. The lines marked `Ithaca` are all that differ."""

import argparse

import torch
from accelerate import Accelerator
from answers import load_answers
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from ithaca.models import SequenceParallel  # Ithaca

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("data", help="JSON lines with `prompt` and `completion`")
parser.add_argument("--sp", type=int, default=1)
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--fsdp", action="store_true")
args = parser.parse_args()

device = {"mixed_precision": "bf16"} if torch.cuda.is_available() else {"cpu": True}
accelerator = Accelerator(gradient_accumulation_steps=args.accumulate, **device)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
parallel = SequenceParallel(model, sp=args.sp, ring=args.ring)  # Ithaca

if args.fsdp:  # by hand, since Accelerate's FSDP plugin leaves CPUs out
    for module in [*model.model.layers, model]:
        fully_shard(module)
else:
    model = accelerator.prepare(model)
optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=2e-5))

order = torch.Generator().manual_seed(0)
data = load_answers(args.data, args.model)
loader = DataLoader(data, batch_size=2, shuffle=True, generator=order, collate_fn=DataCollatorWithFlattening())
loader = parallel.prepare(loader, accelerator)  # Ithaca, in place of accelerator.prepare(loader)

step_loss = 0
for batch in loader:
    with accelerator.accumulate(model):
        with accelerator.autocast():
            loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    step_loss += loss.detach() / args.accumulate
    if accelerator.sync_gradients:
        accelerator.print("loss", accelerator.reduce(step_loss, "mean").item())
        step_loss = 0

accelerator.wait_for_everyone()
accelerator.end_training()
