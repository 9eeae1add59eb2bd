"""Trains a small model for 1,000 steps, in bf16 at tp2 × sp2 and in fp32 on one rank, and plots both losses."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

SETTINGS = (
    "tiny model.hidden_size=64 model.intermediate_size=128 model.num_attention_heads=4 model.num_key_value_heads=2 "
    "data.seq_len=128 train.global_batch=4 train.micro_batch=4 train.steps=1000 optimizer.lr=1e-3 checkpoint.every=0"
)
RUNS = {
    "fp32, one rank": "train.dtype=fp32",
    "bf16, tp2 × sp2": "train.dtype=bf16 parallel.tp=2 parallel.sp=2 --nproc 4",
}


def losses(arguments: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "ithaca.tools",
            "train",
            *f"{SETTINGS} {arguments}".split(),
            f"run.dir={folder}",
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return np.array([json.loads(row)["loss"] for row in Path(folder, "metrics.jsonl").read_text().splitlines()])


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    reference, mixed = curves.values()
    steps = np.arange(1, len(reference) + 1)
    for (label, curve), width in zip(curves.items(), (2.0, 0.6), strict=True):
        top.plot(steps, curve, label=label, linewidth=width)
    top.set(ylabel="loss")
    top.legend()
    bottom.plot(steps, mixed - reference, linewidth=0.6, color="black")
    bottom.set(xlabel="step", ylabel="bf16 − fp32")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    curves = {label: losses(arguments) for label, arguments in RUNS.items()}
    plot(curves, Path("docs/bf16.png"))
    reference, mixed = curves.values()
    gap = np.abs(mixed - reference)
    print(f"mean loss of the last 100 steps: fp32 {reference[-100:].mean():.4f}, bf16 {mixed[-100:].mean():.4f}")
    print(f"difference in a step: mean {gap.mean():.1e}, worst {gap.max():.1e}")
