"""Trains a small model on real text with each optimizer, and plots the tokens that Muon needs to reach AdamW's loss.

Every point is a whole run, with its own warm-up and decay, at the best rate of a grid that doubles.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

SETTINGS = (
    "tiny data.seq_len=128 train.global_batch=32 train.micro_batch=32 train.device=cpu train.dtype=fp32 "
    "optimizer.schedule=cosine data.valid_share=0.02 eval.samples=all checkpoint.every=0"
)
STEP_TOKENS, FIRST_RATE = 32 * 128, 4e-3
STEPS = {"adamw": [1000], "muon": [600, 400], "galore": [1000]}


def held_out_loss(folder: Path, name: str, steps: int, lr: float, seed: int = 0) -> float:
    """A run that the folder already has is not repeated."""
    run = folder / f"{name}-{steps}-{lr:g}-{seed}"
    if not (result := run / "result.json").exists():
        keys = f"optimizer.name={name} optimizer.lr={lr} train.steps={steps} optimizer.warmup_steps={steps // 10}"
        keys += f" eval.every={steps} train.seed={seed} optimizer.divergence_steps=0"
        command = [sys.executable, "-m", "ithaca.tools", "train", *f"{SETTINGS} {keys}".split(), f"run.dir={run}"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        result.write_text((run / "metrics.jsonl").read_text().splitlines()[-1])
    return json.loads(result.read_text())["valid_loss"]


def tuned(folder: Path, name: str, steps: int) -> dict[float, float]:
    """Returns the loss at each rate that was tried. The best has a worse one on either side."""
    losses = {FIRST_RATE: held_out_loss(folder, name, steps, FIRST_RATE)}
    while untried := [
        lr for best in [min(losses, key=losses.__getitem__)] for lr in (best * 2, best / 2) if lr not in losses
    ]:
        losses[untried[0]] = held_out_loss(folder, name, steps, untried[0])
    return dict(sorted(losses.items()))


def tokens_to_reach(loss: float, by_steps: dict[int, float]) -> float:
    """Interpolates in the logarithm of the tokens. Outside of what was run, it gives NaN."""
    steps = sorted(by_steps, reverse=True)
    logs = np.interp(loss, [by_steps[each] for each in steps], np.log(steps), left=np.nan, right=np.nan)
    return STEP_TOKENS * math.exp(logs)


def plot(sweeps: dict[str, dict[int, dict[float, float]]], best: dict[str, dict[int, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for colour, (name, by_steps) in zip(("C0", "C1", "C2"), sweeps.items(), strict=True):
        millions, losses = [steps * STEP_TOKENS / 1e6 for steps in by_steps], np.array([*best[name].values()])
        left.plot(millions, losses.mean(1), "-", color=colour, label=name)
        left.plot(np.repeat(millions, losses.shape[1]), losses.ravel(), "o", color=colour, markersize=4)
        for (steps, by_rate), style in zip(by_steps.items(), ("-", "--", ":"), strict=False):
            label = f"{name}, {steps * STEP_TOKENS / 1e6:.1f}M"
            right.plot([*by_rate], [*by_rate.values()], "o" + style, color=colour, markersize=3, label=label)
    left.axhline(np.mean(best["adamw"][max(STEPS["adamw"])]), color="C0", linestyle=":")
    left.set(
        xlabel="millions of tokens in the run", ylabel="held-out loss", title="At the best rate, a dot for each seed"
    )
    right.set(xlabel="optimizer.lr", xscale="log", title="Tuning the rate")
    rates = sorted({lr for by_steps in sweeps.values() for by_rate in by_steps.values() for lr in by_rate})
    right.set_xticks(rates, [f"{lr:g}" for lr in rates])
    right.minorticks_off()
    left.legend(loc="upper center")
    right.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/optimizers"), help="where the runs are kept")
    parser.add_argument("--plot", type=Path, default=Path("docs/muon.png"))
    parser.add_argument("--seeds", type=int, default=2, help="how many train at the best rate")
    args = parser.parse_args()
    sweeps = {name: {steps: tuned(args.runs, name, steps) for steps in budgets} for name, budgets in STEPS.items()}
    best: dict[str, dict[int, list[float]]] = {name: {} for name in STEPS}
    print("| Optimizer | Tokens | Best rate | Held-out loss, by seed |\n|---|---|---|---|")
    for name, by_steps in sweeps.items():
        for steps, by_rate in by_steps.items():
            lr = min(by_rate, key=by_rate.__getitem__)
            best[name][steps] = losses = [held_out_loss(args.runs, name, steps, lr, seed) for seed in range(args.seeds)]
            print(f"| {name} | {steps * STEP_TOKENS:,} | {lr:g} | {', '.join(f'{loss:.3f}' for loss in losses)} |")
    plot(sweeps, best, args.plot)
    budget = max(STEPS["adamw"])
    for seed, target in enumerate(best["adamw"][budget]):
        tokens = tokens_to_reach(target, {steps: losses[seed] for steps, losses in best["muon"].items()})
        print(f"Seed {seed}: Muon reaches AdamW's loss in {tokens / (budget * STEP_TOKENS):.0%} of its tokens.")


if __name__ == "__main__":
    main()
