"""Attention for packed documents, which Transformers' `AttentionInterface` takes.

On a GPU the peers skip the pairs between documents through FlashAttention. On a CPU, Transformers computes them all
under a dense mask, and DeepSpeed's Ulysses drops that mask. This gives both what they have on a GPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.compiler.disable  # Each batch has other lengths.
def attend_by_document(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, position_ids: Tensor, **_: object
) -> tuple[Tensor, None]:
    """Takes [rows, heads, tokens, head_size], and gives [rows, tokens, heads, head_size]."""
    outputs = []
    for positions, *row in zip(position_ids.expand(len(q), -1), *(_rows(x) for x in (q, k, v)), strict=True):
        starts = (positions == 0).nonzero()[:, 0]
        lengths = starts.diff(append=torch.tensor([len(positions)], device=starts.device)).tolist()
        for document in zip(*(x.split(lengths, dim=2) for x in row), strict=True):
            outputs.append(F.scaled_dot_product_attention(*document, is_causal=True, enable_gqa=True).transpose(1, 2))
    return torch.cat(outputs, dim=1).view(len(q), q.shape[2], q.shape[1], -1), None


def _rows(x: Tensor) -> tuple[Tensor, ...]:
    return (x,) if len(x) == 1 else x.split(1)  # A split costs a copy in the backward pass.
