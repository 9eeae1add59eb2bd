"""Opens a blend of a trillion tokens in 2,000 shards, and reports the time and memory that a rank needs for it.

The token files are sparse. All shards are hard links to one pair of files, whose index has documents of realistic
lengths, so the index is read from the page cache. An argument sets the number of shards.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.data import open_samples
from ithaca.engine.data.indexed import HEADER, MAGIC
from ithaca.engine.runtime.batches import Batcher
from ithaca.parallel_state.manager import ProcessGroupManager

SHARD_TOKENS = 5 * 10**8
SOURCES = {"web": (0.85, 0.6), "code": (0.14, 0.3), "books": (0.01, 0.1)}  # share of the shards, and weight
T = TypeVar("T")


def write_skewed(prefix: Path, tokens: int) -> None:
    """Zeros, in documents of log-normal length: a median of 400 tokens, and a mean of about 2,000."""
    lengths = 2 + np.random.default_rng(0).lognormal(6, 1.8, tokens // 1000).astype(np.int64)
    lengths = lengths[: np.searchsorted(np.cumsum(lengths), tokens) + 1]
    tables = lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)
    header = HEADER.pack(MAGIC, 1, 8, len(lengths), len(lengths) + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * int(lengths.sum()))


def write_blend(folder: Path, shards: int) -> list[dict[str, Any]]:
    write_skewed(folder / "shard", SHARD_TOKENS)
    for name, (share, _) in SOURCES.items():
        (folder / name).mkdir()
        for number in range(max(1, round(share * shards))):
            for suffix in ".bin", ".idx":
                (folder / name / f"{number:05}{suffix}").hardlink_to(folder / f"shard{suffix}")
    return [{"path": str(folder / name), "weight": weight} for name, (_, weight) in SOURCES.items()]


def timed(label: str, work: Callable[[], T]) -> T:
    start, result = time.perf_counter(), work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"  {label:<28}{time.perf_counter() - start:6.2f} s   peak so far {peak:,.0f} MiB", flush=True)
    return result


def measure(title: str, far: int, **data: Any) -> None:
    print(title)
    config = config_from_dict(
        {"extends": "llama3.1-8b", "data": {"seq_len": 8192, **data}, "train": {"global_batch": 8}}
    )
    batcher = Batcher(config, ProcessGroupManager.alone(torch.device("cpu")))
    samples = timed("opening", lambda: open_samples(config))
    timed("first batch", lambda: batcher(samples, 0))
    timed(f"sample {far:,}", lambda: samples[far])
    timed("a resume there, and a batch", lambda: batcher(open_samples(config, samples.state(far)), far))
    print(f"  {sum(source['order']['size'] for source in samples.state(0)['sources']):,} tokens")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train = write_blend(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 2000)
        measure("windows", 10**9, train=train)
        train[-1]["min_tokens"] = 8192
        measure("packed, and the books limited to their long documents", 10**5, train=train, pack=True)
