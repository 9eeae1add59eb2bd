"""Kills a two-rank run at random moments while it saves each step and keeps one checkpoint, then checks its curve.

The ranks run the real loop. They are forked from a server that has imported torch, so that the kills fall on resuming,
training and saving rather than on imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from multiprocessing.context import ForkServerProcess
from pathlib import Path

import torch
import torch.distributed as dist

from ithaca.engine.config.load import load_config
from ithaca.engine.config.schema import Config
from ithaca.engine.job.job import Job
from ithaca.engine.job.rank import LOST_PEER
from ithaca.engine.training.loop import train

SETTINGS = (
    "model.hidden_size=32 model.intermediate_size=64 data.seq_len=32 train.global_batch=4 train.micro_batch=2 "
    "train.device=cpu parallel.sp=2 checkpoint.every=1 checkpoint.keep=1"
)
MOST_STEPS_A_LIFE = 4


def survive(folder: Path, kills: int, seed: int) -> Counter[str]:
    """Raises if the run is lost or its curve differs. Otherwise, what the job was doing when it was killed."""
    text = folder / "text.txt"
    text.write_text(Path(random.__file__).read_text())
    settings = [*SETTINGS.split(), f"data.train=[{text}]", f"train.steps={kills * MOST_STEPS_A_LIFE + 5}"]
    unbroken, broken = (load_config("tiny", [*settings, f"run.dir={folder / name}"]) for name in ("unbroken", "broken"))
    started = time.monotonic()
    _finish(_start(unbroken))
    step_s = sorted(row["step_s"] for row in _rows(unbroken))[unbroken.train.steps // 2]
    start_s = min(2, time.monotonic() - started - sum(row["step_s"] for row in _rows(unbroken)))
    chance, moments, newest = random.Random(seed), Counter[str](), 0
    while moments.total() < kills:
        last_row, ranks = _rows(broken)[-1:], _start(broken)
        if while_starting := chance.random() < 0.2:
            time.sleep(chance.uniform(0, start_s))
        else:
            while _rows(broken)[-1:] in (last_row, []) or _rows(broken)[-1]["step"] <= newest:
                assert all(rank.is_alive() for rank in ranks), "the run could not resume"
                time.sleep(0.002)
            time.sleep(chance.uniform(0, (MOST_STEPS_A_LIFE - 2) * step_s))
        for rank in chance.sample(ranks, len(ranks)):
            rank.kill()
            rank.join()
        saved = [int(path.name.removeprefix("step-")) for path in Path(broken.run.dir).glob("checkpoints/step-*")]
        assert max(saved, default=0) >= newest, f"the checkpoint of step {newest} was lost"
        newest = max(saved, default=0)
        assert newest < broken.train.steps, "the run ended before its last kill"
        half_done = any(Path(broken.run.dir).glob("checkpoints/.scratch*"))
        moments["in a save" if half_done else "starting" if while_starting else "between saves"] += 1
    _finish(_start(broken))
    curves = [[(row["step"], row["loss"], row["grad_norm"]) for row in _rows(config)] for config in (unbroken, broken)]
    assert len(curves[0]) == unbroken.train.steps and curves[0] == curves[1], "the curves differ"
    assert not Path(broken.run.dir, "checkpoints/set-aside").exists(), "a kill left a damaged checkpoint"
    return moments


def _rows(config: Config) -> list[dict[str, float]]:
    path = Path(config.run.dir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _start(config: Config) -> list[ForkServerProcess]:
    store = tempfile.mkdtemp(dir=Path(config.run.dir).parent) + "/store"
    ranks = [multiprocessing.get_context("forkserver").Process(target=_rank, args=(config, r, store)) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    return ranks


def _finish(ranks: list[ForkServerProcess]) -> None:
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks), "the run failed"


def _rank(config: Config, rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    try:
        train(config, Job())
        dist.barrier()
    except RuntimeError as error:
        if not LOST_PEER.search(str(error)):  # that is just the other rank's kill
            raise
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "ithaca.engine.training.loop"])
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Survived, with a bit-equal curve. Killed: {dict(survive(Path(scratch), args.kills, args.seed))}")
