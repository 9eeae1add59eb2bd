"""A plain loop under DeepSpeed's ZeRO-3, without Accelerate. The lines marked `Ithaca` are all that differ."""

import argparse
from itertools import islice

import deepspeed
import torch
import torch.distributed as dist
from answers import load_answers
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from ithaca.models import SequenceParallel  # Ithaca

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("data", help="JSON lines with `prompt` and `completion`")
parser.add_argument("--sp", type=int, default=1)
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--accumulate", type=int, default=2)
args = parser.parse_args()

deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo", auto_mpi_discovery=False)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
parallel = SequenceParallel(model, sp=args.sp, ring=args.ring)  # Ithaca

config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": args.accumulate,
    "gradient_clipping": 0,
    "bf16": {"enabled": torch.cuda.is_available()},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000_000},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

data = load_answers(args.data, args.model)
sampler = DistributedSampler(data, parallel.groups.dp.size, parallel.groups.dp.rank)  # Ithaca: one batch a group
batches = iter(DataLoader(data, batch_size=2, sampler=sampler, collate_fn=DataCollatorWithFlattening()))

while len(step := list(islice(batches, args.accumulate))) == args.accumulate:
    step = [parallel.split(batch) for batch in step]  # Ithaca
    step_loss = torch.zeros((), device=engine.device)
    for batch in parallel.weighted(step, divided_by=args.accumulate):  # Ithaca
        loss = engine(**batch).loss
        step_loss += loss.detach() / args.accumulate
        engine.backward(loss)
        engine.step()
    dist.all_reduce(step_loss)
    if dist.get_rank() == 0:
        print("loss", step_loss.item() / dist.get_world_size())

dist.barrier()
dist.destroy_process_group()
