"""How generation grows with the context, on CPU ranks in fp32, beside Transformers and beside a training step."""

import ctypes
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
M_MMAP_THRESHOLD = -3  # It is glibc's number for that setting.


class Times(NamedTuple):
    first_s: float
    later_s: float  # It is the median.

    @classmethod
    def of(cls, times: list[float]) -> "Times":
        return cls(times[1] - times[0], statistics.median(np.diff(times[1:])))


def _warm(length: int, sp: int, mode: str) -> tuple[Trainer, Generator]:
    """Its weights are zeros, which take as long as any."""
    settings = {"parallel": {"sp": sp}, "memory": {"mode": mode}}
    config, job = config_from_dict(run_settings(MODEL, length, settings, steps=1)), Job()
    generator = Generator(trainer := Trainer(config, start_runtime(config, job)), job)
    generator.complete([[1] * 64], 2, lambda number, tokens: False)
    return trainer, generator


def _by_ithaca(length: int, sp: int) -> Times:
    generator, times = _warm(length, sp, "fastest")[1], [time.perf_counter()]
    generator.complete([[1] * length], TOKENS, lambda number, tokens: bool(times.append(time.perf_counter())))
    return Times.of(times)


def _added_bytes(length: int, trains: bool) -> int:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # Freed tensors are then returned at once.
    trainer, generator = _warm(length, 2, "smallest")
    before = peak_memory_bytes(torch.device("cpu"))
    if trains:
        trainer.compute_gradients(trainer.batcher([make_sample(trainer.config, np.random.default_rng(0), [])], 0))
    else:
        generator.complete([[1] * length], TOKENS, lambda number, tokens: False)
    return peak_memory_bytes(torch.device("cpu")) - before


def _by_transformers(length: int) -> Times:
    model: Any = transformers_model(config_from_dict({"model": MODEL}).model)
    model.set_attn_implementation("sdpa")
    model.generation_config.eos_token_id, times = None, list[float]()

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    for tokens in 64, length:
        times[:] = [time.perf_counter()]
        model.generate(torch.ones(1, tokens, dtype=torch.int64), max_new_tokens=TOKENS, logits_processor=[note])
    return Times.of(times)


def main() -> None:
    print("| Prompt | Transformers: first token, s; later, ms | One rank | sp2 | MiB a rank at sp2; in training |")
    print("|---" * 5 + "|")
    for length in LENGTHS:
        by_each = [run_ranks(1, _by_transformers, length), *(run_ranks(sp, _by_ithaca, length, sp) for sp in (1, 2))]
        times = " | ".join(f"{each.first_s:.2f}; {1000 * each.later_s:.1f}" for each, *_ in by_each)
        generating, training = (max(run_ranks(2, _added_bytes, length, trains)) / MIB for trains in (False, True))
        print(f"| {length:,} | {times} | {generating:.0f}; {training:.0f} |", flush=True)


if __name__ == "__main__":
    main()
