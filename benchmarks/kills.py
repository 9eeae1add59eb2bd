"""Kills a two-rank run at random moments while it saves each step and keeps one checkpoint, then checks its curve.

The ranks run the real loop. They are forked from a server that has imported torch, so that the kills fall on resuming,
training and saving rather than on imports.

With `--s3`, the checkpoints and the token files lie on a server on loopback that throttles, fails and drops requests.
The ranks then share no folder, and every other kill takes their disks with it.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
import uuid
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.context import ForkServerProcess
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ithaca.engine.checkpoint.folder import CheckpointFolder
from ithaca.engine.config.load import load_config
from ithaca.engine.config.schema import Config
from ithaca.engine.data import write_indexed
from ithaca.engine.job.job import Job
from ithaca.engine.job.rank import LOST_PEER
from ithaca.engine.storage.checkpoints import UNFINISHED, entries_of
from ithaca.engine.storage.locations import Location
from ithaca.engine.training.loop import train
from tests.s3_server import Server, forget_credentials, s3_server

SETTINGS = (
    "model.hidden_size=32 model.intermediate_size=64 data.seq_len=32 train.global_batch=4 train.micro_batch=2 "
    "train.device=cpu parallel.sp=2 checkpoint.every=1 checkpoint.keep=1"
)
MOST_STEPS_A_LIFE = 4
FAULTY_SHARE = 0.1


def survive(folder: Path, kills: int, seed: int, s3: Server | None = None) -> Counter[str]:
    """Raises if the run is lost or its curve differs. Otherwise, what the job was doing when it was killed."""
    text = Path(random.__file__).read_bytes()
    (folder / "data").mkdir()
    write_indexed(folder / "data/corpus", [np.frombuffer(part, np.uint8) for part in text.split(b"\n\n")], np.uint16)
    settings = [*SETTINGS.split(), f"data.train={folder}/data/corpus", f"train.steps={kills * MOST_STEPS_A_LIFE + 5}"]
    unbroken = Run(load_config("tiny", [*settings, "run.dir=run"]), [folder / "unbroken"] * 2)
    broken = Run(unbroken.config, [folder / "broken"] * 2)
    if s3:
        s3.client().create_bucket(Bucket=(bucket := f"kills-{uuid.uuid4().hex[:8]}"))
        s3.upload(folder / "data", f"s3://{bucket}/data")
        elsewhere = [f"data.train=s3://{bucket}/data/corpus", f"checkpoint.dir=s3://{bucket}/run", "run.dir=run"]
        broken = Run(load_config("tiny", [*settings, *elsewhere]), [folder / "node-0", folder / "node-1"])
        s3.misbehave(FAULTY_SHARE, seed=seed)
    started = time.monotonic()
    _finish(unbroken.start())
    start_s = min(2, time.monotonic() - started - sum(row["step_s"] for row in unbroken.rows())) + bool(s3)
    chance, moments, newest = random.Random(seed), Counter[str](), 0
    while moments.total() < kills:
        ranks = broken.start()
        if while_starting := chance.random() < 0.2:
            time.sleep(chance.uniform(0, start_s))
        else:
            _wait_for_a_random_moment(broken, ranks, newest, chance)
        for rank in chance.sample(ranks, len(ranks)):
            rank.kill()
            rank.join()
        saved = CheckpointFolder(broken.checkpoints).steps()
        assert max(saved, default=0) >= newest, f"the checkpoint of step {newest} was lost"
        newest = max(saved, default=0)
        assert newest < broken.config.train.steps, "the run ended before its last kill"
        moments["starting" if while_starting else "in a save" if broken.is_half_done() else "between saves"] += 1
        if s3 and moments.total() % 2:
            for disk in broken.disks:
                shutil.rmtree(disk)
    _finish(broken.start())
    curves = [[(row["step"], row["loss"], row["grad_norm"]) for row in run.rows()] for run in (unbroken, broken)]
    assert len(curves[0]) == unbroken.config.train.steps and curves[0] == curves[1], "the curves differ"
    left = {entry.name for entry in entries_of(broken.checkpoints) if not entry.name.startswith((".lock", ".probe"))}
    assert len(left - {".has-saved", ".run-dir"}) <= 2 and "set-aside" not in left, f"the kills have left {left}"
    return moments


@dataclass
class Run:
    config: Config
    disks: list[Path]  # Each rank works in one.

    @property
    def checkpoints(self) -> Location:
        return self.config.checkpoint_dir if self.config.checkpoint.dir else self.disks[0] / "run/checkpoints"

    def rows(self) -> list[dict[str, float]]:
        with suppress(FileNotFoundError):
            return [*map(json.loads, (self.disks[0] / "run/metrics.jsonl").read_text().split("\n")[:-1])]
        return []

    def is_half_done(self) -> bool:
        """Tells whether a checkpoint is being written or removed."""
        names = {entry.name for entry in entries_of(self.checkpoints)}
        return any(UNFINISHED + name in names for name in names)

    def start(self) -> list[ForkServerProcess]:
        store, ranks = tempfile.mkdtemp(dir=self.disks[0].parent) + "/store", []
        for rank, disk in enumerate(self.disks):
            disk.mkdir(exist_ok=True)
            arguments = self.config, rank, store, disk, dict(os.environ)
            ranks.append(multiprocessing.get_context("forkserver").Process(target=_rank, args=arguments))
            ranks[-1].start()
        return ranks


def _wait_for_a_random_moment(run: Run, ranks: list[ForkServerProcess], newest: int, chance: random.Random) -> None:
    """It falls within some two steps of the first new one. Saves are short, so most kills then wait for one."""
    before = run.rows()[-1:]
    steps = chance.uniform(0, MOST_STEPS_A_LIFE - 2)
    while (last := run.rows()[-1:]) in (before, []) or last[0]["step"] <= newest + int(steps):
        assert all(rank.is_alive() for rank in ranks), "the run could not resume"
        time.sleep(0.002)
    typical_s = statistics.median(row["step_s"] for row in run.rows()[-20:])
    deadline = time.monotonic() + 2 * typical_s * (steps % 1)
    waits_for_a_save, jitter = chance.random() < 0.8, random.Random()
    while run.rows()[-1]["step"] < newest + MOST_STEPS_A_LIFE - 1:
        if time.monotonic() > deadline and (not waits_for_a_save or run.is_half_done()):
            return
        time.sleep(jitter.uniform(0, 0.01))


def _finish(ranks: list[ForkServerProcess]) -> None:
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks), "the run failed"


def _rank(config: Config, rank: int, store: str, disk: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    os.chdir(disk)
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
    parser.add_argument("--s3", action="store_true")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "ithaca.engine.training.loop"])
    with tempfile.TemporaryDirectory() as scratch, s3_server() if args.s3 else nullcontext() as server:
        forget_credentials()
        os.environ.update(server.environment if server else {})
        killed = survive(Path(scratch), args.kills, args.seed, server)
        print(f"Survived, with a bit-equal curve. Killed: {dict(killed)}")
        if server:
            print(f"Requests, by fault: {dict(Counter(request['fault'] or 'none' for request in server.requests()))}")
