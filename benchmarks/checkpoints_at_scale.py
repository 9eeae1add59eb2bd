"""Simulates what saving and resuming cost the busiest rank of a large job, besides moving its own values.

    python -m benchmarks.checkpoints_at_scale [--ranks 1024 16384] [--dir FOLDER]

Each rank's boxes come from the model's `Param`s and the layout. One process then runs the real code of rank 0, and of
a sample of the others, on the messages that they would get. The shards are sparse files, and no value is moved.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ithaca.engine.checkpoint.contents import Contents
from ithaca.engine.checkpoint.division import Holdings, KeySets, Offer, digests_to_ask, offer_of, parts_of, share_out
from ithaca.engine.checkpoint.index import VALUE_BYTES, Index
from ithaca.engine.checkpoint.manifest import INDEX
from ithaca.engine.checkpoint.shard_files import BLOCK_BYTES, ShardFile
from ithaca.engine.checkpoint.stacked import StackedTensors
from ithaca.engine.checkpoint.writer import Record, Snapshot, describe
from ithaca.engine.config.load import load_config
from ithaca.engine.config.schema import Config
from ithaca.engine.plan.pipeline import stage_layers
from ithaca.engine.storage.checkpoints import CONFIG, MANIFEST, STATE
from ithaca.models.spec import EMBEDDING, Param
from ithaca.parallel_state.layout import SHARD_AXES, TOKEN_AXES
from ithaca.parallel_state.values import decode, encode

LLAMA, DEEPSEEK = "llama3.1-405b", "deepseek-v3"
CASES = [  # Each is saved on the first layout, and resumed on the second.
    (LLAMA, "tp=8 pp=16", "tp=8 pp=4 sp=4"),
    (LLAMA, "tp=1", "tp=8 pp=16"),
    (DEEPSEEK, "pp=16 ep=64", "pp=4 ep=256 tp=2"),
]
KINDS = "weights", "exp_avg", "exp_avg_sq"
SAMPLED_RANKS = 16
SAVE_ID = "0" * 12

T = TypeVar("T")


@dataclass
class SimulatedJob:
    """Says what each rank of a job with AdamW holds. A test compares that with real ranks."""

    config: Config
    ranks: int

    def holdings(self, rank: int) -> Holdings:
        layout, boxes = self.config.parallel.layout(self.ranks), self._boxes(rank)
        return {key: (it.shape, boxes[it]) for it, keys in self._keys[layout.index(rank, "pp")].items() for key in keys}

    def offers(self) -> tuple[list[Offer], KeySets]:
        """One key stands for all of its `Param`, which gives the ranks' own offers in a hundredth of the time."""
        layout, offers, key_sets = self.config.parallel.layout(self.ranks), [], {}
        for rank in range(self.ranks):
            keys, boxes = self._keys[layout.index(rank, "pp")], self._boxes(rank)
            standing_for = {names[0]: names for names in keys.values()}
            offer, own = offer_of({names[0]: (param.shape, boxes[param]) for param, names in keys.items()})
            offers.append(offer)
            for digest in own.keys() - key_sets.keys():
                firsts, shape = own[digest]
                key_sets[digest] = sorted(key for first in firsts for key in standing_for[first]), shape
        return offers, key_sets

    def _boxes(self, rank: int) -> dict[Param, tuple[range, ...]]:
        layout = self.config.parallel.layout(self.ranks)
        expert_shard, ep_rank = divmod(layout.index(rank, *TOKEN_AXES), layout.ep)
        dense = layout.tp, layout.index(rank, "tp"), layout.size(*SHARD_AXES), layout.index(rank, *SHARD_AXES)
        experts = layout.ep, ep_rank, layout.expert_shards, expert_shard
        params = self._keys[layout.index(rank, "pp")]
        return {param: tuple(param.spans(*dense if param.expert_dim is None else experts)) for param in params}

    @cached_property
    def _keys(self) -> list[dict[Param, list[str]]]:
        pp, stages = self.config.parallel.pp, stage_layers(self.config)
        rank_of = {layer: stage % pp for stage, layers in enumerate(stages) for layer in layers}
        keys: list[dict[Param, list[str]]] = [defaultdict(list) for _ in range(pp)]
        for name, param in self.config.params().items():
            is_in_layer = name.startswith("model.layers.")
            rank = rank_of[int(name.split(".")[2])] if is_in_layer else 0 if name == EMBEDDING else pp - 1
            keys[rank][param] += [f"{kind}/{name}" for kind in (KINDS if param.has_gradient else KINDS[:1])]
        return keys


def cost(work: Callable[[], T]) -> tuple[T, float, float]:
    """Returns the result, the seconds, and the peak of new memory in MB. Tracing is slow, so it gets a second run."""
    started = time.perf_counter()
    result, seconds = work(), time.perf_counter() - started
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, seconds, peak / 1e6


def divide_as_rank_0(job: SimulatedJob, messages: list[bytes], key_sets: bytes) -> Index:
    offer_of(job.holdings(0))
    offers = [*map(decode, messages)]
    for digests in digests_to_ask(offers):
        encode(digests)
    index, by_rank = share_out(offers, decode(key_sets))
    own, *_ = map(encode, by_rank)
    parts_of(decode(own), [stack.keys for stack in index.stacks])
    assert index.encoded
    return index


def describe_as_rank_0(job: SimulatedJob, index: Index, folder: Path) -> None:
    for name in MANIFEST, INDEX, STATE, CONFIG:
        (folder / name).unlink(missing_ok=True)
    snapshot = Snapshot(1, np.empty(0), index, Record.of(job.config, {}))
    describe(folder, SAVE_ID, snapshot, job.ranks, tick=lambda: None, check_lock=lambda: None)


def resume(job: SimulatedJob, rank: int, folder: Path) -> tuple[int, float]:
    """Does all that a resuming rank does but read shards. Returns its requests, and the bytes to load over its own."""
    contents, wanted = Contents.of(folder), {key: box for key, (_, box) in job.holdings(rank).items()}
    tensors = contents.tensors
    assert isinstance(tensors, StackedTensors)
    if rank == 0:
        contents.check_sizes()
        tensors.check_structure()
    requests, read = sum(1 for _ in tensors.requests_to_verify(rank, job.ranks)), 0
    shards = set()
    for request in tensors.requests(wanted):
        requests, read = requests + 1, read + BLOCK_BYTES * len(request.blocks)
        shards.add(request.shard)
    held = VALUE_BYTES * sum(np.prod([*map(len, box)]) for box in wanted.values())
    return requests + len(shards), read / held  # Each shard's checksums take a request too.


def simulate(saving: SimulatedJob, resuming: SimulatedJob, folder: Path) -> dict[str, str]:
    offers, key_sets = saving.offers()
    boxes = sum(len(key_sets[digest][0]) for offer in offers for digest, _, _ in offer)
    messages, answers = [*map(encode, offers)], encode(key_sets)
    index, divide_s, divide_mb = cost(lambda: divide_as_rank_0(saving, messages, answers))
    for shard in (ShardFile.of(folder, SAVE_ID, *each) for each in index.shard_bytes.items()):
        with open(str(shard.path), "wb") as file:
            file.truncate(shard.size)
    _, save_s, save_mb = cost(lambda: describe_as_rank_0(saving, index, folder))
    sample = np.linspace(0, resuming.ranks - 1, SAMPLED_RANKS).astype(int).tolist()
    reads, resume_s, resume_mb = zip(*(cost(partial(resume, resuming, rank, folder)) for rank in sample), strict=True)
    requests, ratios = zip(*reads, strict=True)
    return {
        "Size; the largest shard": f"{sum(index.shard_bytes.values()) / 1e12:.1f} TB; "
        f"{max(index.shard_bytes.values()) / 1e9:.2f} GB",
        "Boxes held; chunks stored": f"{boxes:,}; {len(index):,}",
        "Dividing, once a job": f"{divide_s:.1f} s, {divide_mb:.0f} MB",
        "Each save": f"{save_s:.2f} s, {save_mb:.0f} MB",
        "Verifying and resuming": f"{max(resume_s):.2f} s, {max(resume_mb):.0f} MB",
        "Its requests; bytes loaded over bytes held": f"{max(requests):,}; {max(ratios):.1f}",
    }


def job_of(model: str, layout: str, ranks: int, *overrides: str) -> SimulatedJob:
    return SimulatedJob(load_config(model, [*(f"parallel.{each}" for each in layout.split()), *overrides]), ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384])
    parser.add_argument("--dir", default=None, help="where the sparse files are made, and removed again")
    args, has_header = parser.parse_args(), False
    for model, saved, resumed in CASES:
        for ranks in args.ranks:
            with tempfile.TemporaryDirectory(dir=args.dir) as folder:
                row = simulate(job_of(model, saved, ranks), job_of(model, resumed, ranks), Path(folder))
            if not has_header:
                print(f"| Saved, and resumed | Ranks | {' | '.join(row)} |\n{'|---' * (2 + len(row))}|")
                has_header = True
            print(f"| {model}: {saved}, and {resumed} | {ranks:,} | {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
