"""Peak resident memory on CPU ranks, in fp32, not compiled, with freed tensors returned to the system at once."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.plan.estimate import plan_for
from ithaca.engine.plan.flops import checkpoint_bytes, trained_count
from ithaca.engine.plan.resolve import cluster_for

from .measure import measure

MODEL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}
MIB = 2**20


def beside_deepspeed() -> None:
    """The memory for each added token, at sp2."""
    contenders = [
        "ithaca --set parallel.sp=2 --set memory.mode=smallest",
        "deepspeed-ulysses --zero-stage 3 --checkpointing --tiled-loss --tiled-mlp",
    ]
    print("| Contender | MiB at 8,192 | MiB at 24,576 | KiB a token | First loss at 24,576 |\n|---|---|---|---|---|")
    for name in contenders:
        short, long = (
            measure(MODEL, f"{name} --seq-len {length} --global-batch 1 --malloc tight".split(), steps=2)
            for length in (8192, 24576)
        )
        low, high = short["peak_memory_bytes"], long["peak_memory_bytes"]
        per_token = (high - low) / (24576 - 8192) / 1024
        print(
            f"| `{name}` | {low / MIB:.0f} | {high / MIB:.0f} | {per_token:.2f} | {long['losses'][0]:.6f} |", flush=True
        )


def by_length_and_ranks() -> None:
    """Memory above that of a 512-token run. A window keeps the time linear; it does not change what is stored."""
    model = MODEL | {"model_type": "mistral", "sliding_window": 256, "hidden_size": 256, "intermediate_size": 512}
    lengths = (8192, 24576, 81920)
    print(f"| Layout | {' | '.join(f'MiB at {length:,}' for length in lengths)} | KiB a token × ranks |")
    print("|---" * (len(lengths) + 2) + "|")
    for sp in (1, 2, 4):
        settings = {"parallel": {"sp": sp}, "memory": {"mode": "lean", "tile_tokens": 128, "loss_tile_tokens": 128}}
        base, *peaks = (train(model, length, sp, settings)["peak_memory_bytes"] for length in (512, *lengths))
        per_token = (peaks[-1] - peaks[0]) / (lengths[-1] - lengths[0]) * sp / 1024
        print(
            f"| sp{sp} | {' | '.join(f'{(peak - base) / MIB:.0f}' for peak in peaks)} | {per_token:.1f} |", flush=True
        )


def one_step_at_128k() -> None:
    """One sequence of 131,072 tokens with full causal attention, at sp2."""
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MODEL | shape | {"vocab_size": 32768, "num_hidden_layers": 1}
    row = train(model, 131072, 2, {"parallel": {"sp": 2}, "memory": {"mode": "smallest"}})
    print(f"loss {row['loss']:.4f}, {row['step_s']:.0f} s, {row['peak_memory_bytes'] / MIB:.0f} MiB on the worst rank")


def by_optimizer() -> None:
    """A model of 96M parameters on short samples, over three steps, of which the first chooses GaLore's directions."""
    model = MODEL | {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
    print("| Optimizer | Ranks | State, MiB in all | Peak, MiB a rank | The plan's |\n|---|---|---|---|---|")
    for ranks in 1, 2:
        for optimizer in {"name": "adamw"}, {"name": "muon"}, {"name": "galore"}, {"name": "galore", "rank": 64}:
            settings = {"optimizer": optimizer, "memory": {"mode": "lean"}, "parallel": {"sp": ranks}}
            config = config_from_dict(run_settings(model, 128, settings, steps=3))
            state = checkpoint_bytes(config) - 4 * trained_count(config)
            peak = train(model, 128, ranks, settings, steps=3)["peak_memory_bytes"]
            planned = plan_for(config, cluster_for(config, ranks, "cpu")).peak.bytes
            figures = " | ".join(f"{size / MIB:,.0f}" for size in (state, peak, planned))
            print(f"| {', rank '.join(map(str, optimizer.values()))} | {ranks} | {figures} |", flush=True)


def run_settings(model: dict[str, Any], length: int, settings: dict[str, Any], steps: int) -> dict[str, Any]:
    return settings | {
        "model": model,
        "data": {"train": "python-stdlib", "tokenizer": "bytes", "seq_len": length, "document_mask": False},
        "train": {"steps": steps, "global_batch": 1, "dtype": "fp32", "device": "cpu", "compile": False},
        "checkpoint": {"every": 0},
    }


def train(model: dict[str, Any], length: int, ranks: int, settings: dict[str, Any], steps: int = 1) -> dict[str, Any]:
    """The metrics of the last step of `ithaca train`."""
    with tempfile.TemporaryDirectory() as folder:
        config = run_settings(model, length, settings, steps) | {"run": {"dir": folder}}
        Path(folder, "benchmark.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "ithaca.tools", "train", f"{folder}/benchmark.yaml", "--nproc", str(ranks)]
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])


if __name__ == "__main__":
    parts = {
        "deepspeed": beside_deepspeed,
        "scaling": by_length_and_ranks,
        "128k": one_step_at_128k,
        "optimizers": by_optimizer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        print(f"\n{parts[part].__doc__}\n")
        parts[part]()
