"""flash-linear-attention's Triton kernels.

They are tuned by timing, once for each number of heads and width of the values. The number of tokens plays no part in
that, and their offsets have 64 bits.
"""

import re
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...memory import DELTA_CHUNK
from ...ops.libraries import capability, gpu_problem, interface_problem
from ..documents import Documents
from .interface import DeltaInputs, DeltaKernel, DeltaNeeds

WIDEST_KEY = 256
LEAST_TRITON = 3, 7, 1  # Its makers report wrong gradients on Hopper before this, and illegal accesses on Blackwell.


class Fla(DeltaKernel):
    key, name, module = "fla", "flash-linear-attention", "fla.ops.gated_delta_rule"
    install = 'pip install -e ".[fla]"'
    tuning_tokens = 2**14

    def missing(self) -> str | None:
        return interface_problem(self.module, ["chunk_gated_delta_rule"], ["cu_seqlens", "chunk_indices"])

    def unfit(self, needs: DeltaNeeds) -> str | None:
        if problem := gpu_problem(needs.device, (8, 0)):
            return problem
        if needs.dtype != torch.bfloat16:
            return "it needs train.dtype=bf16"
        if needs.deterministic:
            return "it cannot do train.deterministic=true, since it chooses its tiles by timing them"
        if needs.key_dim > WIDEST_KEY:
            return f"it takes keys up to {WIDEST_KEY} wide, not {needs.key_dim}"
        if capability(needs.device) >= (9, 0) and _triton_version() < LEAST_TRITON:
            return "on this GPU it needs Triton {}.{}.{} or newer, which comes with torch 2.13".format(*LEAST_TRITON)
        return None

    def documents(self, inputs: DeltaInputs, documents: Documents) -> Tensor:
        """Left to list the chunks itself, it makes the host wait, even if it is given `cu_seqlens_cpu`."""
        return self._call(inputs, cu_seqlens=documents.cu_seqlens, chunk_indices=documents.chunks)[0].squeeze(0)

    def segment(self, inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        out, last = self._call(inputs, initial_state=state[None], output_final_state=True)
        return out.squeeze(0), last.squeeze(0)

    def _call(self, inputs: DeltaInputs, **given: Any) -> tuple[Tensor, Tensor]:
        batch = {name: x[None] for name, x in inputs._asdict().items()}
        return import_module(self.module).chunk_gated_delta_rule(**batch, scale=1.0, chunk_size=DELTA_CHUNK, **given)


def _triton_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", import_module("triton").__version__)[:3]))
    except ImportError:
        return ()
