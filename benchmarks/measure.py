"""Times one contender's steps on local ranks. `start` starts them; this module is also what each of them runs."""

import argparse
import ctypes
import gc
import itertools
import pkgutil
import statistics
import time
from collections.abc import Sequence
from typing import Any

from .ranks import Ranks, answer, await_turn, join

CONTENDERS = {
    "ithaca": "with_ithaca:ithaca",
    "hf-ddp": "with_transformers:hf_ddp",
    "hf-fsdp2": "with_transformers:hf_fsdp2",
    "deepspeed-ulysses": "with_deepspeed:deepspeed_peer",
    "deepspeed-zero": "with_deepspeed:deepspeed_peer",
    "megatron-tp": "with_megatron:megatron_tp",
    "megatron-te": "with_megatron:megatron_te",
    "trl": "with_trl:trl",
}


def start(
    model: dict[str, Any], arguments: Sequence[str], ranks: int = 2, wrappers: Sequence[Sequence[str]] = ()
) -> Ranks:
    """A contender for the model with this `config.json`. Each `ask` is a step; all contenders see the same tokens."""
    return Ranks("benchmarks.measure", model, arguments, ranks, wrappers=wrappers)


def measure(model: dict[str, Any], arguments: Sequence[str], ranks: int = 2, steps: int = 4) -> dict[str, Any]:
    """The figures of one contender by itself. Its first step is not timed."""
    with Ranks("benchmarks.measure", model, arguments, ranks, takes_turns=False) as contender:
        rows = [contender.ask() for _ in range(steps)]
    rate = statistics.median(row["tokens_per_s"] for row in rows[1:] or rows)
    return rows[-1] | {"tokens_per_s": rate, "losses": [row["loss"] for row in rows]}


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
    add("folder", help="where the ranks meet; it has the model's config.json")
    add("contender", choices=CONTENDERS)
    add("--seq-len", type=int, required=True)
    add("--global-batch", type=int, required=True, help="sequences a step")
    add("--micro-batch", type=int, default=1, help="sequences a forward pass")
    add("--corpus", choices=["uniform", "skewed", "conversations"], default="uniform", help="see corpora.py")
    add("--repeat", type=int, default=1, help="give each step's sequences after the first this many times")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["bf16", "fp32"], default="fp32")
    add("--compile", action="store_true", help="each block, and the loss")
    add("--malloc", choices=["keep", "tight"], default="keep", help="keep for speed, tight for memory")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="Ithaca: an override")
    add("--checkpointing", action="store_true", help="the peers: recompute each block")
    add("--attention", choices=["sdpa", "by_document"], default="sdpa", help="the peers: see contenders/documents.py")
    add("--experts", choices=["grouped_mm", "batched_mm", "eager"], help="Transformers: its code for experts")
    add("--context-parallel", type=int, default=1, help="megatron-te: ranks that share a sequence")
    add("--fp8", action="store_true", help="megatron-te: the blocks' matmuls in FP8")
    add("--zero-stage", type=int, default=3, choices=[1, 2, 3], help="DeepSpeed")
    add("--default-buckets", action="store_true", help="DeepSpeed: keep its default bucket size")
    add("--tiled-loss", action="store_true", help="never hold all logits; for DeepSpeed, TiledFusedLogitsLoss")
    add("--learned-only", action="store_true", help="trl, or Transformers' --tiled-loss: skip tokens without a target")
    add("--tiled-mlp", action="store_true", help="DeepSpeed: TiledMLP")
    add("--loss-tile", type=int, default=128, help="tokens a tile of --tiled-loss")
    add("--mlp-tile", type=int, default=1024, help="tokens a tile of --tiled-mlp")
    args = parser.parse_args()
    if args.corpus != "uniform" and args.contender.startswith("megatron"):
        parser.error("megatron-core gets no masks here, so it needs --corpus uniform")
    if args.learned_only and not (args.contender == "trl" or (args.tiled_loss and args.contender.startswith("hf-"))):
        parser.error("--learned-only needs trl, or else hf-ddp or hf-fsdp2 with --tiled-loss")
    if args.contender == "trl" and (args.tiled_loss or args.repeat > 1):
        parser.error("trl has its own loss and its own loader, so it takes neither --tiled-loss nor --repeat")
    return args


def _run_rank(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    from ithaca.engine.watch.hardware import peak_memory_bytes

    from .contenders.common import OwnLoop, across_ranks
    from .corpora import CORPORA, Rows

    _set_malloc(args.malloc)
    args.device = join(args.folder, args.device)
    config = transformers.AutoConfig.from_pretrained(args.folder, use_cache=False)
    build = pkgutil.resolve_name(f"benchmarks.contenders.{CONTENDERS[args.contender]}")
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # imports the model's code
    imports = peak_memory_bytes(args.device)
    gc.freeze()  # Ithaca's launcher does this after its imports, so all sides get it.
    contender = build(args, config)
    if args.device.type == "cuda":  # the whole model that the weights came from is gone
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def now() -> float:
        torch.get_device_module(args.device).synchronize()
        across_ranks(0, dist.ReduceOp.SUM)
        return time.perf_counter()

    corpus = CORPORA[args.corpus](config.vocab_size, args.global_batch, args.seq_len)
    steps = itertools.chain([next(corpus)], (rows for rows in corpus for _ in range(args.repeat)))

    class Clock:
        def start(self) -> Rows:
            await_turn()
            rows = next(steps)
            self._tokens, self._started = rows.real_tokens, now()
            return rows

        def stop(self, loss: float, grad_norm: float) -> None:
            seconds = now() - self._started
            peak, imported = across_ranks([peak_memory_bytes(args.device), imports], dist.ReduceOp.MAX)
            figures = {
                "tokens": self._tokens,
                "seconds": seconds,
                "tokens_per_s": self._tokens / seconds,
                "loss": across_ranks(loss, dist.ReduceOp.SUM)[0] / dist.get_world_size(),
                "grad_norm": grad_norm,
                "peak_memory_bytes": peak,
                "import_bytes": imported,
            }
            answer(args.folder, figures)

    clock = Clock()
    if isinstance(contender, OwnLoop):
        contender.run(clock)
    else:
        while True:
            clock.stop(*contender(clock.start()))


if __name__ == "__main__":
    _run_rank(_arguments())
