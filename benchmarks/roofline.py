"""The tokens a second of a step that did nothing but its matmuls and its attention, at this machine's best rates.

Both rates are measured on all ranks at once, attention's on one document of the full length. Attention counts within
documents, and half for being causal. The head counts for tokens with a target. Padding and recomputation do not count.
"""

import itertools
import sys
from typing import TYPE_CHECKING, Any

from .ranks import Ranks, answer, await_turn, join

if TYPE_CHECKING:
    from ithaca.models.spec import ModelSpec

    from .corpora import Rows


def start(model: dict[str, Any], corpus: str, sequences: int, length: int, steps: int, ranks: int = 2) -> Ranks:
    """Each `ask` measures again, in fp32 on the CPU, and counts the next `steps` of the contenders' timed steps."""
    return Ranks("benchmarks.roofline", model, [corpus, str(sequences), str(length), str(steps)], ranks)


def describe(roof: dict[str, float]) -> str:
    return (
        f"The roofline is {roof['tokens_per_s']:,.0f} tokens/s: a rank's matmuls reach "
        f"{1e3 * roof['matmul_tflops']:.0f} GFLOP/s, and its attention {1e3 * roof['attention_tflops']:.0f}."
    )


def needed_flops(spec: "ModelSpec", rows: "Rows") -> tuple[int, int]:
    """Counts a step's matmuls, and its attention."""
    from ithaca.engine.plan.flops import head_flops, token_flops

    head, lengths = head_flops(spec, None), rows.document_lengths()
    return sum(lengths) * (token_flops(spec, None) - head) + rows.target_count * head, spec.mixing_flops(lengths)


def _run_rank(folder: str, corpus: str, sequences: int, length: int, steps: int) -> None:
    import torch
    import torch.distributed as dist

    from ithaca.engine.config.load import load_config
    from ithaca.engine.doctor import rates
    from ithaca.models.attention.kernels import Needs, choose_kernel

    from .corpora import CORPORA

    device, model = join(folder, "cpu"), load_config("tiny", [f"model.hf={folder}"]).model
    kernel, world = choose_kernel("auto", Needs(device, torch.float32, model.head_size)), dist.get_world_size()
    timed = itertools.islice(CORPORA[corpus](model.vocab_size, sequences, length), 1, None)

    def measure(batches: "list[Rows]") -> dict[str, float]:
        flops = torch.tensor([needed_flops(model.spec, rows) for rows in batches], dtype=torch.float64)
        dist.barrier()
        matmuls = rates.matmul_tflops(device, torch.float32)
        attention = rates.attention_tflops(kernel, device, torch.float32, (length, 1, model.head_size))
        total = torch.tensor([matmuls, attention], dtype=torch.float64)
        dist.all_reduce(total)
        matmuls, attention = (total / world).tolist()
        seconds = (flops / total).sum().item() / 1e12
        tokens = sum(rows.real_tokens for rows in batches)
        return {"tokens_per_s": tokens / seconds, "matmul_tflops": matmuls, "attention_tflops": attention}

    while True:
        await_turn()
        answer(folder, measure(list(itertools.islice(timed, steps))))


if __name__ == "__main__":
    _run_rank(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
