"""How linear attention scales on CPU ranks: in fp32, not compiled, with freed tensors returned at once."""

import argparse
from typing import Any

import numpy as np

from ithaca.engine.config.schema import Config
from ithaca.engine.data import Sample
from tests.engine.plan.test_traffic import counted_step
from tests.oracle import make_config, make_sample
from tests.ranks import run_ranks

from .memory import MIB, train

HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256}
HYBRID |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
HYBRID |= {"linear_value_head_dim": 64}
LINEAR = HYBRID | {"num_hidden_layers": 3}  # It ends before the first softmax layer.
LENGTHS = 16384, 49152, 163840


def by_length() -> None:
    """Three linear layers on one document at ring2, with nothing recomputed. Memory is above that of 512 tokens."""
    settings = {"parallel": {"ring": 2}, "memory": {"mode": "fastest"}}
    print("| Tokens | Step, s | µs a token | MiB | KiB a token | Bytes on the ring |\n|---|---|---|---|---|---|")
    base = train(LINEAR, 512, 2, settings, steps=2)["peak_memory_bytes"]
    for length in LENGTHS:
        row = train(LINEAR, length, 2, settings, steps=2)
        seconds, memory = row["step_s"], row["peak_memory_bytes"] - base
        cells = f"{length:,}", f"{seconds:.2f}", f"{1e6 * seconds / length:.0f}", f"{memory / MIB:,.0f}"
        print(f"| {' | '.join(cells)} | {memory / length / 1024:.1f} | {ring_bytes(LINEAR, length):,} |", flush=True)


def ring_bytes(model: dict[str, Any], length: int) -> int:
    """Counts what the busiest rank of a ring of two hands to torch.distributed, in a step on one document."""
    config = make_config(
        model=model, data={"seq_len": length}, train={"global_batch": 1, "micro_batch": 1}, parallel={"ring": 2}
    )
    return max(sent["ring"] for sent, _ in run_ranks(2, counted_step, config, _one_document))


def _one_document(config: Config) -> list[Sample]:
    return [make_sample(config, np.random.default_rng(0), [])]


def one_step_at_128k() -> None:
    """One sequence of 131,072 tokens through three linear layers and a softmax one, and the same on one rank."""
    for ranks, parallel in (4, {"sp": 2, "ring": 2}), (1, {}):
        row = train(HYBRID, 131072, ranks, {"parallel": parallel, "memory": {"mode": "lean"}})
        figures = f"loss {row['loss']:.7f}, gradient norm {row['grad_norm']:.7f}, {row['step_s']:.0f} s"
        print(f"{parallel or 'one rank'}: {figures}, {row['peak_memory_bytes'] / MIB:.0f} MiB at most", flush=True)


if __name__ == "__main__":
    parts = {"scaling": by_length, "128k": one_step_at_128k}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        print(f"\n{parts[part].__doc__}\n")
        parts[part]()
