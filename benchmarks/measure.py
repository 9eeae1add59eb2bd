"""Times one contender on local ranks. `measure` starts them; this module is also what each of them runs."""

import argparse
import ctypes
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CONTENDERS = {
    "ithaca": "with_ithaca:ithaca",
    "hf-ddp": "with_transformers:hf_ddp",
    "hf-fsdp2": "with_transformers:hf_fsdp2",
    "deepspeed-ulysses": "with_deepspeed:deepspeed_peer",
    "deepspeed-zero": "with_deepspeed:deepspeed_peer",
    "megatron-tp": "with_megatron:megatron_tp",
}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",  # DeepSpeed wants these two; the ranks meet through a file
    "MASTER_PORT": "29731",
    "HF_HUB_OFFLINE": "1",
    "DS_ACCELERATOR": "cpu",
}


class OutOfMemory(Exception):
    pass


def measure(model: dict[str, Any], arguments: Sequence[str], ranks: int = 2) -> dict[str, Any]:
    """The figures of one contender, for the model with this `config.json`."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        Path(folder, "config.json").write_text(json.dumps(model))
        command = [sys.executable, "-m", "benchmarks.measure", *arguments, "--hf-config", folder]
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
        processes = [
            subprocess.Popen(command, env=os.environ | ENVIRONMENT | place, stdout=log, stderr=log) for place in places
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if any(codes):
            output = Path(log.name).read_text()
            raise (OutOfMemory if "OutOfMemoryError" in output else RuntimeError)(f"{arguments}:\n{output[-4000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def _set_malloc(mode: str) -> None:
    """glibc's policy moves CPU speed and memory a lot, so both sides of a comparison use the same."""
    mallopt, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL("libc.so.6").mallopt, -1, -3, -4
    if mode == "keep":  # freed memory is reused, as by a GPU's caching allocator: best for speed
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
    else:  # freed tensors go back at once, so resident memory follows live memory
        mallopt(mmap_threshold, 64 * 1024)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("contender", choices=CONTENDERS)
    add("--hf-config", required=True, metavar="DIR")
    add("--seq-len", type=int, required=True)
    add("--global-batch", type=int, required=True, help="sequences a step")
    add("--micro-batch", type=int, default=1, help="sequences a forward pass")
    add("--steps", type=int, default=4, help="the first of them is not timed")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["bf16", "fp32"], default="fp32")
    add("--compile", action="store_true", help="each block, and the loss")
    add("--malloc", choices=["keep", "tight"], default="keep", help="keep for speed, tight for memory")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="Ithaca: an override")
    add("--checkpointing", action="store_true", help="the peers: recompute each block")
    add("--zero-stage", type=int, default=3, choices=[1, 2, 3], help="DeepSpeed")
    add("--default-buckets", action="store_true", help="DeepSpeed: keep its default bucket size")
    add("--tiled-loss", action="store_true", help="DeepSpeed: TiledFusedLogitsLoss")
    add("--tiled-mlp", action="store_true", help="DeepSpeed: TiledMLP")
    add("--loss-tile", type=int, default=128, help="tokens a tile of --tiled-loss")
    add("--mlp-tile", type=int, default=1024, help="tokens a tile of --tiled-mlp")
    return parser.parse_args()


def _run_rank(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    from ithaca.engine.watch.hardware import peak_memory_bytes

    from .contenders.common import across_ranks

    rank, world, on_gpu = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), args.device == "cuda"
    args.device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    torch.get_device_module(args.device).set_device(args.device)
    _set_malloc(args.malloc)
    config = transformers.AutoConfig.from_pretrained(args.hf_config, use_cache=False)
    backend, store = "cpu:gloo,cuda:nccl" if on_gpu else "gloo", dist.FileStore(f"{args.hf_config}/store", world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    module, _, function = CONTENDERS[args.contender].partition(":")
    step = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(args, config)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    def now() -> float:
        torch.get_device_module(args.device).synchronize()
        across_ranks(0, dist.ReduceOp.SUM)
        return time.perf_counter()

    generator, rows = torch.Generator().manual_seed(1), []
    for _ in range(args.steps):
        tokens = torch.randint(config.vocab_size, (args.global_batch, args.seq_len + 1), generator=generator)
        start = now()
        rows.append((*step(tokens), now() - start))
    losses, norms, seconds = map(list, zip(*rows, strict=True))
    result = {
        "tokens_per_s": args.global_batch * args.seq_len / statistics.median(seconds[1:] or seconds),
        "peak_memory_bytes": across_ranks(peak_memory_bytes(args.device), dist.ReduceOp.MAX)[0],
        "losses": [total / world for total in across_ranks(losses, dist.ReduceOp.SUM)],
        "grad_norms": norms,
    }
    if rank == 0:
        Path(args.hf_config, "result.json").write_text(json.dumps(result))
    now()
    os._exit(0)  # the interpreter's own teardown sometimes hangs on gloo's threads


if __name__ == "__main__":
    _run_rank(_arguments())
