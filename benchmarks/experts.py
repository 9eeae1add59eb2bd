"""Trains small models with experts from scratch, beside a dense one of their active size, and shows their balance."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

SETTINGS = (
    "train.steps=2500 train.micro_batch=8 train.dtype=fp32 train.device=cpu data.valid_share=0.02 eval.every=2500 "
    "eval.samples=all checkpoint.every=0"
)
# It has one shared and three routed experts a token, and so is as large in use as the others.
GLM = (
    "tiny model.model_type=glm4_moe model.n_routed_experts=16 model.num_experts_per_tok=3 "
    "model.moe_intermediate_size=96 model.first_k_dense_replace=0 model.use_qk_norm=true model.partial_rotary_factor=1"
)
RUNS = {
    "dense": "tiny model.model_type=qwen3",
    "softmax": "tiny-moe",
    "sigmoid": GLM,
    "softmax, by step": "tiny-moe moe.aux_scope=step",
    "softmax, weaker": "tiny-moe moe.aux_loss=0.001",
    "softmax, unbalanced": "tiny-moe moe.aux_loss=0",
}
LAST_STEPS = 200


def train(arguments: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ithaca.tools", "train", *arguments.split(), f"run.dir={folder}"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return [json.loads(row) for row in Path(folder, "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print("| Model | Held-out loss | Busiest expert over the mean | Dead experts |\n|---|---|---|---|")
    for name in args.only:
        rows = train(f"{RUNS[name]} {SETTINGS} train.seed={args.seed}")[-LAST_STEPS:]
        balance = [
            f"{mean(row[key] for row in rows):.2f}" if key in rows[0] else ""
            for key in ("experts/load", "experts/dead")
        ]
        print(f"| {name} | {rows[-1]['valid_loss']:.3f} | {' | '.join(balance)} |", flush=True)


if __name__ == "__main__":
    main()
