"""Counts what `data.balance` and `parallel.by_document` do on a skewed corpus. Nothing is timed."""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.config.schema import Config
from ithaca.engine.data import Samples, open_samples
from ithaca.engine.plan.flops import token_flops
from ithaca.engine.plan.spreading import placement_costs
from ithaca.engine.runtime.batches import Batcher
from ithaca.models.attention.placement import Placement
from ithaca.models.mixers.softmax import attentions
from ithaca.parallel_state import Layout

from .blend import write_skewed

RANKS, BATCH, STEPS = 8, 32, 50
PLACED_SAMPLES = 1000
LAYOUTS = Layout(sp=4), Layout(sp=8), Layout(ring=4), Layout(sp=8, ring=4)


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
        print(*(f"  {line.partition(': ')[2]}" for line in samples.describe(0) if "packed into" in line))


def measure_placement(corpus: Path) -> None:
    """The bytes are shares of what samples of one document send. The slowest rank's arithmetic is over the mean."""
    config = config_from_dict({"extends": "llama3.1-8b-128k", "data": {"train": str(corpus)}})
    samples, costs, heads = open_samples(config), placement_costs(config), attentions(config.model.spec)[0].heads
    assert costs
    end = config.data.seq_len  # A sample's last token is only a target.
    streams = [np.unique([0, *np.cumsum(samples.lengths(i)).clip(max=end)]).tolist() for i in range(PLACED_SAMPLES)]
    for layout in LAYOUTS:
        print(f"128K windows at {layout}:")
        for name, place in (
            ("in order", Placement.in_order),
            ("by document", partial(Placement.by_document, costs=costs)),
        ):
            placements = (place(cu_seqlens, layout) for cu_seqlens in streams)
            all_to_all, ring, slowest = np.array([each.outcome(costs, heads) for each in placements]).T
            print(
                f"  {name}: all-to-all {all_to_all.mean():.0%}, ring {ring.mean():.0%}, "
                f"slowest / mean {slowest.mean():.3f}, and {slowest.max():.3f} in the worst sample"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_skewed(corpus := Path(folder, "skewed"), 5 * 10**8)
        for seq_len in 2**15, 2**17:
            for pack in False, True:
                measure(corpus, seq_len, pack)
        measure_placement(corpus)
