"""What checkpoints cost: the pause, the time to save and load at 1× and 10× the size, and host memory.

    python benchmarks/checkpoints.py [--ranks 2] [--layers 1] [--dir FOLDER] [--device cuda]

Put `--dir` on the disk that runs will use. Times are medians, memory is the worst rank's, and it needs Linux.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from ithaca.engine.checkpoint import CheckpointStore, Record
from ithaca.engine.config.model import ModelConfig
from ithaca.engine.config.run import CheckpointConfig, RunConfig
from ithaca.engine.config.schema import Config
from ithaca.parallel_state.pieces import Piece

MB = 10**6
STEP_S = 4  # stands for the step before a run's first save


def model_at(scale: int, args: argparse.Namespace) -> ModelConfig:
    widths = {"vocab_size": 4096 * scale, "hidden_size": args.hidden, "intermediate_size": 4 * args.hidden}
    return ModelConfig.model_validate(widths | {"num_hidden_layers": args.layers * scale, "num_attention_heads": 4})


def shards(model: ModelConfig, device: torch.device) -> dict[str, Piece]:
    """This rank's rows of the weights and of both moments."""
    pieces, rank, world = {}, dist.get_rank(), dist.get_world_size()
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        for name, shape in model.parameter_shapes().items():
            first, end = shape[0] * rank // world, shape[0] * (rank + 1) // world
            data = torch.rand(end - first, *shape[1:], device=device)
            pieces[f"{kind}/{name}"] = Piece(data, (first, *[0] * len(shape[1:])), shape)
    return pieces


def worst(value: float) -> float:
    dist.all_reduce(values := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return values.item()


def seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    return worst(time.perf_counter() - start)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def forget_cached(run: Path) -> None:
    """A resuming job finds nothing in the page cache."""
    for path in run.glob("checkpoints/step-*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: ModelConfig, run: Path, device: torch.device, rounds: int) -> dict[str, float]:
    def store_for(background: bool) -> CheckpointStore:
        return CheckpointStore(CheckpointConfig(keep=1, background=background), run, print, timedelta(minutes=10))

    record = Record.of(Config(model=model, run=RunConfig(dir=str(run))), {})
    pieces, steps, saves = shards(model, device), iter(range(1, 10**6)), {True: [], False: []}
    held, before = sum(piece.data.nbytes for piece in pieces.values()), reset_peak()
    for background, times in saves.items():
        with store_for(background) as store:
            store.divide(pieces)
            store.look_ahead(0)
            time.sleep(STEP_S)
            for _ in range(1 + rounds):
                times.append(seconds(partial(store.save, next(steps), pieces, record)))
                store.wait()
    saving, before = resident("VmHWM") - before, reset_peak()
    verifying, loading = [], []
    with store_for(True) as store:
        checkpoint = store.resume_point()
        assert checkpoint
        for _ in range(rounds):
            for times, work in ((verifying, store.resume_point), (loading, partial(checkpoint.load, pieces))):
                forget_cached(run)
                times.append(seconds(work))
    pause, synchronous = (statistics.median(saves[background][1:]) for background in (True, False))
    return {
        "shards of a rank, MB": worst(held / MB),
        "synchronous save, s": synchronous,
        "pause for a background save, s": pause,
        "pause / synchronous save": pause / synchronous,
        "pause for the first save, s": saves[True][0],
        "verifying, s": statistics.median(verifying),
        "loading, s": statistics.median(loading),
        "host memory to save / shards": worst(saving / held),
        "host memory to load, MB": worst((resident("VmHWM") - before) / MB),
    }


def rank_main(rank: int, folder: str, args: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=args.ranks)
    device = torch.device(f"cuda:{rank}" if args.device == "cuda" else args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    small, large = (measure(model_at(scale, args), Path(folder, f"{scale}x"), device, args.rounds) for scale in (1, 10))
    if rank == 0:
        print(
            f"| {args.ranks} ranks on {args.device}, torch {torch.__version__} | 1× | 10× | ratio |\n|---|---|---|---|"
        )
        for name in small:
            ratio = f"{large[name] / small[name]:.1f}" if name.endswith(", s") else ""
            print(f"| {name} | {small[name]:.3f} | {large[name]:.3f} | {ratio} |", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=768, help="the model's width")
    parser.add_argument("--layers", type=int, default=1, help="layers at 1×")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dir", default=".", help="where a scratch folder is made, and removed again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        arguments = (os.path.abspath(folder), args)
        torch.multiprocessing.start_processes(rank_main, arguments, args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
