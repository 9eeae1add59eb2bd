"""Counts the slowest rank's attention work on a skewed corpus, with and without `data.balance`. Nothing is timed."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.config.schema import Config
from ithaca.engine.data import Samples, open_samples
from ithaca.engine.plan.flops import token_flops
from ithaca.engine.runtime.batches import Batcher

from .blend import write_skewed

RANKS, BATCH, STEPS = 8, 32, 50


def attention_by_rank(config: Config, samples: Samples) -> np.ndarray:
    """In FLOPs, with the shape (steps, ranks)."""
    groups: Any = SimpleNamespace(layout=config.parallel.layout(RANKS))
    batcher, count = Batcher(config, groups), STEPS * BATCH
    flops = np.array([float(config.model.spec.mixing_flops(samples.lengths(i).tolist())) for i in range(count)])
    steps = [batcher.deal(samples, range(first, first + BATCH)) for first in range(0, count, BATCH)]
    return np.array([[flops[own].sum() for own in step] for step in steps])


def measure(corpus: Path, seq_len: int, pack: bool) -> None:
    work = {}
    for balance in False, True:
        data = {"train": str(corpus), "seq_len": seq_len, "pack": pack, "balance": balance}
        config = config_from_dict({"extends": "llama3.1-8b", "data": data, "train": {"global_batch": BATCH}})
        samples = open_samples(config)
        attention = attention_by_rank(config, samples)
        slowest, matmuls = attention.max(1).mean(), BATCH // RANKS * seq_len * token_flops(config.model.spec, None)
        work[balance] = slowest / attention.mean(), matmuls + slowest, samples
    (before, flops_before, _), (after, flops_after, samples) = work.values()
    print(
        f"{seq_len // 1024}K, {'packed' if pack else 'windows'}: slowest / mean {before:.2f} -> {after:.2f}; "
        f"its attention {after / before - 1:+.0%}, all its arithmetic {flops_after / flops_before - 1:+.0%}"
    )
    if pack:
        print(f"  {samples.describe(0)[1].partition(': ')[2]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_skewed(corpus := Path(folder, "skewed"), 5 * 10**8)
        for seq_len in 2**15, 2**17:
            for pack in False, True:
                measure(corpus, seq_len, pack)
