"""Tokens a second on two CPU ranks, beside Transformers, DeepSpeed and megatron-core.

The contenders take turns, and each ratio is taken within a round, because a shared machine's speed drifts.
"""

import argparse
import statistics

from .measure import measure

MODEL = {
    "model_type": "llama",
    "vocab_size": 32768,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}
TILED_LOSS = "--zero-stage 1 --tiled-loss --loss-tile 512"
# For each workload: its shape, then Ithaca, then the peers at the best settings found for them.
WORKLOADS = {
    "short": (
        "--seq-len 1024 --global-batch 8",
        "ithaca --compile --set memory.mode=fastest",
        "hf-ddp --compile",
        "hf-fsdp2 --compile",
        f"deepspeed-zero --compile {TILED_LOSS}",
        "megatron-tp",
    ),
    "long": (
        "--seq-len 8192 --global-batch 1",
        "ithaca --compile --set parallel.sp=2 --set memory.mode=lean",
        f"deepspeed-ulysses --checkpointing {TILED_LOSS}",
    ),
}


def compare(shape: str, *contenders: str, rounds: int) -> None:
    results = [[measure(MODEL, f"{name} {shape}".split()) for name in contenders] for _ in range(rounds)]
    print(f"\n{shape}\n\n| Contender | Tokens/s | Ithaca's lead | Peak MiB | Loss differs by |\n{'|---' * 5}|")
    for i, name in enumerate(contenders):
        rate = statistics.median(row[i]["tokens_per_s"] for row in results)
        ratios = [row[0]["tokens_per_s"] / row[i]["tokens_per_s"] for row in results]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if i else ""
        memory = statistics.median(row[i]["peak_memory_bytes"] for row in results) / 2**20
        loss = max(abs(a - b) for a, b in zip(results[0][0]["losses"], results[0][i]["losses"], strict=True))
        print(f"| `{name}` | {rate:,.0f} | {ratio} | {memory:,.0f} | {f'{loss:.0e}' if i else ''} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for workload in [args.only] if args.only else WORKLOADS:
        compare(*WORKLOADS[workload], rounds=args.rounds)
