"""The tokens a second of a step that did nothing but its matmuls and its attention, at this machine's best rates.

Both rates are measured on all ranks at once. Recomputation is not counted, and causal attention counts half.
"""

import sys
from typing import Any

from .ranks import Ranks, join, serve


def start(model: dict[str, Any], length: int, ranks: int = 2) -> Ranks:
    """Each `ask` measures again, in fp32 on the CPU."""
    return Ranks("benchmarks.roofline", model, [str(length)], ranks)


def describe(roof: dict[str, float]) -> str:
    return (
        f"The roofline is {roof['tokens_per_s']:,.0f} tokens/s: a rank's matmuls reach "
        f"{1e3 * roof['matmul_tflops']:.0f} GFLOP/s, and its attention {1e3 * roof['attention_tflops']:.0f}."
    )


def _run_rank(folder: str, length: int) -> None:
    import torch
    import torch.distributed as dist

    from ithaca.engine.config.load import load_config
    from ithaca.engine.doctor import rates
    from ithaca.engine.plan.flops import token_flops
    from ithaca.models.attention.kernels import fastest_kernel

    device, config = join(folder, "cpu"), load_config("tiny", [f"model.hf={folder}"])
    model = config.model
    kernel, world = fastest_kernel(device, torch.float32, model.head_size), dist.get_world_size()
    flops = torch.tensor(
        [length * token_flops(model.spec, None), model.spec.mixing_flops([length])], dtype=torch.float64
    )

    def measure() -> dict[str, float]:
        dist.barrier()
        matmuls = rates.matmul_tflops(device, torch.float32)
        attention = rates.attention_tflops(kernel, device, torch.float32, (length, 1, model.head_size))
        total = torch.tensor([matmuls, attention], dtype=torch.float64)
        dist.all_reduce(total)
        matmuls, attention = (total / world).tolist()
        seconds = (flops / total).sum().item() / 1e12
        return {"tokens_per_s": length / seconds, "matmul_tflops": matmuls, "attention_tflops": attention}

    serve(folder, measure)


if __name__ == "__main__":
    _run_rank(sys.argv[1], int(sys.argv[2]))
