"""Reports the time and memory to a run's first batch: for 15 trillion tokens, and for many shard sets in one folder.

The corpus has 10^10 documents of log-normal length, in 7,500 shards of 2 billion int32 tokens, with the records and
checksums that `ithaca prepare` writes. Every `.bin` is sparse. Its 200 GB of indexes are hard links to `--distinct`
different ones, and those are in the page cache. So every byte of a real scan is mapped, checked and counted, but the
wait for a disk is left out. Each case runs in new processes, and starts with no counts cached unless it says so.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ithaca.engine.data.checksums import CHECKSUMS, checksums_of_chunks
from ithaca.engine.data.indexed import HEADER, MAGIC
from ithaca.engine.data.prepared import RECORD, Prepared, UsedTokenizer, shard_name

SHARD_TOKENS, MEAN_TOKENS, SIGMA = 2 * 10**9, 1500, 1.6
TOKENIZER = UsedTokenizer(name="none", size=128256, digest="0", eos=0, bos=None)
SUFFIXES = ".bin", ".idx", CHECKSUMS, RECORD


def write_shard(prefix: Path, tokens: int, seed: int) -> None:
    """The tokens are zeros."""
    drawn = np.random.default_rng(seed).lognormal(np.log(MEAN_TOKENS) - SIGMA**2 / 2, SIGMA, 8 + tokens // 1000)
    ends = np.cumsum(1 + drawn.astype(np.int64))
    lengths = np.diff(np.r_[0, ends[ends < tokens], tokens])
    tables = lengths.astype("<i4"), 4 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)
    index = HEADER.pack(MAGIC, 1, 4, len(lengths), len(lengths) + 1) + b"".join(table.tobytes() for table in tables)
    Path(f"{prefix}.idx").write_bytes(index)
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(4 * tokens)
    Path(f"{prefix}{CHECKSUMS}").write_bytes(checksums_of_chunks(zeros(4 * tokens), [index]))
    record = Prepared(tokenizer=TOKENIZER, job="0", stamp="0", bin_bytes=4 * tokens)
    Path(f"{prefix}{RECORD}").write_text(record.model_dump_json())


def zeros(size: int) -> Iterator[memoryview]:
    chunk = memoryview(bytes(2**20))
    return (chunk[: size - start] for start in range(0, size, len(chunk)))


def link_set(name: Path, shards: int, originals: list[Path], suffixes: tuple[str, ...] = SUFFIXES) -> None:
    name.parent.mkdir(exist_ok=True)
    for number in range(shards):
        for suffix in suffixes:
            os.link(f"{originals[number % len(originals)]}{suffix}", shard_name(str(name), number, shards) + suffix)


def first_batch(rank: int, ranks: int, store: str, data: dict[str, Any]) -> tuple[float, float, int, int]:
    """Does what a rank does with its data before the first step. Importing torch is not timed."""
    import torch
    import torch.distributed as dist

    from ithaca.engine.config.load import config_from_dict
    from ithaca.engine.data import open_samples, open_validation
    from ithaca.engine.job.team import Team
    from ithaca.engine.runtime.batches import Batcher
    from ithaca.parallel_state.manager import ProcessGroupManager

    config = config_from_dict(
        {"extends": "llama3.1-8b", "data": {"seq_len": 8192, **data}, "train": {"global_batch": 8}}
    )
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    batcher = Batcher(config, ProcessGroupManager.alone(torch.device("cpu")))
    dist.barrier()
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    samples = open_samples(config, team=Team(dist.group.WORLD))
    open_validation(config, samples.sources)
    samples.describe(10**6)
    batcher(samples, 8 * rank)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tokens = sum(source["order"]["size"] for source in samples.state(0)["sources"])
    dist.destroy_process_group()
    return seconds, peak / 1024, (peak - before) // 1024, tokens


def measure(title: str, ranks: int, cache: Path, **data: Any) -> None:
    os.environ.update(XDG_CACHE_HOME=str(cache), GLOO_SOCKET_IFNAME="lo")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        futures = [pool.submit(first_batch, rank, ranks, f"{folder}/store", data) for rank in range(ranks)]
        seconds, peak, added, tokens = map(max, zip(*(future.result() for future in futures), strict=True))
    print(f"  {title:<52}{seconds:6.1f} s {peak:7,.0f} MiB ({added:,} for data) {tokens:22,} tokens", flush=True)


def large_corpus(folder: Path, args: argparse.Namespace) -> None:
    originals = [folder / f"original-{number}" for number in range(args.distinct)]
    for seed, prefix in enumerate(originals):
        write_shard(prefix, SHARD_TOKENS, seed)
    link_set(folder / "prepared/web", args.shards, originals)
    index_bytes = sum(path.stat().st_size for path in folder.glob("prepared/*.idx"))
    print(f"{args.shards:,} shards, {index_bytes // 20:,} documents, {index_bytes / 1e9:,.0f} GB of indexes")
    whole = {"path": str(folder / "prepared/web")}
    long = whole | {"min_tokens": "32K"}
    measure("all documents", args.ranks, folder / "cache", train=whole)
    measure("min_tokens=32K", args.ranks, folder / "cache", train=long)
    measure("min_tokens=32K, at a later start", args.ranks, folder / "cache", train=long)
    if args.more:
        measure("packed, valid_share=0.001", args.ranks, folder / "cache", train=whole, pack=True, valid_share=0.001)
        link_set(folder / "foreign/web", args.shards, originals, SUFFIXES[:2])
        foreign = long | {"path": str(folder / "foreign/web")}
        measure("min_tokens=32K, without records or checksums", args.ranks, folder / "cache", train=foreign)


def many_sets(folder: Path, args: argparse.Namespace) -> None:
    print("Sets of two shards of 20 million tokens, in one folder")
    write_shard(folder / "small", 2 * 10**7, 0)
    for count in args.sets:
        names = [folder / f"{count}-sets" / f"set{number}" for number in range(count)]
        for name in names:
            link_set(name, 2, [folder / "small"])
        measure(f"{count:,} sets as one source", args.ranks, folder / "cache", train=str(names[0].parent))
        measure(f"{count:,} sets as {count:,} sources", args.ranks, folder / "cache", train=[*map(str, names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1, help="local ranks that divide the work")
    parser.add_argument("--shards", type=int, default=7500)
    parser.add_argument("--distinct", type=int, default=16, help="different indexes, of 27 MB each")
    parser.add_argument("--sets", type=int, nargs="*", default=[250, 1000])
    parser.add_argument("--more", action="store_true", help="also packing, and files from another tool")
    args = parser.parse_args()
    print(f"The slowest of {args.ranks} ranks' time to its first batch, and the largest peak of memory")
    with tempfile.TemporaryDirectory() as folder:
        large_corpus(Path(folder), args)
        many_sets(Path(folder), args)


if __name__ == "__main__":
    main()
