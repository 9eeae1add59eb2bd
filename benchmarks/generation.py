"""How generation grows with the context, on CPU ranks in fp32, beside Transformers and beside a training step."""

import os
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from ithaca.engine.config.load import config_from_dict
from ithaca.engine.generation.generator import Generator
from ithaca.engine.job.job import Job
from ithaca.engine.runtime.setup import start_runtime
from ithaca.engine.runtime.trainer import Trainer
from ithaca.engine.watch.hardware import peak_memory_bytes
from tests.oracle import make_sample, transformers_model
from tests.ranks import run_ranks

from .memory import MIB, run_settings

MODEL = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512}
MODEL |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
MODEL |= {"max_position_embeddings": 131072}
LENGTHS, TOKENS = (2048, 8192, 32768), 33


class Figures(NamedTuple):
    first_s: float
    later_s: float  # It is the median.
    added_bytes: int

    @classmethod
    def of(cls, times: list[float], added_bytes: int = 0) -> "Figures":
        return cls(times[1] - times[0], statistics.median(np.diff(times[1:])), added_bytes)


def _trainer(length: int, sp: int) -> tuple[Trainer, Job]:
    """Its weights are zeros, which take as long as any."""
    settings = {"parallel": {"sp": sp}, "memory": {"mode": "smallest"}}
    config, job = config_from_dict(run_settings(MODEL, length, settings, steps=1)), Job()
    return Trainer(config, start_runtime(config, job)), job


def _generate(length: int, sp: int) -> Figures:
    generator = Generator(*_trainer(length, sp))
    generator.complete([[1] * 64], 2, lambda number, tokens: False)
    before, times = peak_memory_bytes(torch.device("cpu")), [time.perf_counter()]
    generator.complete([[1] * length], TOKENS, lambda number, tokens: bool(times.append(time.perf_counter())))
    return Figures.of(times, peak_memory_bytes(torch.device("cpu")) - before)


def _training_bytes(length: int, sp: int) -> int:
    trainer, job = _trainer(length, sp)
    Generator(trainer, job).complete([[1] * 64], 2, lambda number, tokens: False)  # The two then start alike.
    before = peak_memory_bytes(torch.device("cpu"))
    trainer.compute_gradients(trainer.batcher([make_sample(trainer.config, np.random.default_rng(0), [])], 0))
    return peak_memory_bytes(torch.device("cpu")) - before


def _by_transformers(length: int) -> Figures:
    model: Any = transformers_model(config_from_dict({"model": MODEL}).model)
    model.set_attn_implementation("sdpa")
    model.generation_config.eos_token_id, times = None, list[float]()

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    for tokens in 64, length:
        times[:] = [time.perf_counter()]
        model.generate(torch.ones(1, tokens, dtype=torch.int64), max_new_tokens=TOKENS, logits_processor=[note])
    return Figures.of(times)


def main() -> None:
    print("| Prompt | Transformers: first token, s; later, ms | One rank | sp2 | MiB a rank at sp2; in training |")
    print("|---" * 5 + "|")
    for length in LENGTHS:
        [theirs], [alone] = run_ranks(1, _by_transformers, length), run_ranks(1, _generate, length, 1)
        split = max(run_ranks(2, _generate, length, 2), key=lambda figures: figures.added_bytes)
        times = " | ".join(f"{each.first_s:.2f}; {1000 * each.later_s:.1f}" for each in (theirs, alone, split))
        training = max(run_ranks(2, _training_bytes, length, 2))
        print(f"| {length:,} | {times} | {split.added_bytes / MIB:.0f}; {training / MIB:.0f} |", flush=True)


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # The ranks then return freed tensors at once.
    main()
