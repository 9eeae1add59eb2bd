"""The embedding, with the vocabulary split over tp."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel_state.collectives import all_gather, differentiable, reduce_scatter
from ..parallel_state.layout import chunks
from ..parallel_state.manager import Group
from .parameters import local


class VocabParallelEmbedding(nn.Module):
    """It maps [tokens] to [tokens / tp, hidden]."""

    def __init__(
        self, weight: nn.Parameter, vocab_size: int, tp: Group, padding_id: int | None = None, scale: float = 1
    ) -> None:
        super().__init__()
        self.weight, self._tp, self._scale = weight, tp, scale
        self._ids = chunks(range(vocab_size), tp.size)[tp.rank]
        self._padding_row = self._ids.index(padding_id) if padding_id is not None and padding_id in self._ids else None

    def forward(self, tokens: Tensor) -> Tensor:
        weight, tp = local(self.weight), self._tp
        rows = tokens - self._ids.start
        clamped = rows.clamp(0, len(self._ids) - 1) if tp.size > 1 else rows
        # In fp32, or a CPU would sum a frequent token's gradient in bf16. FSDP needs as large a buffer just after.
        table = weight.float() if weight.requires_grad and torch.is_grad_enabled() else weight
        x = F.embedding(clamped, table, self._padding_row).to(weight.dtype)
        if tp.size > 1:
            x = torch.where((rows == clamped)[:, None], x, 0)
            x = differentiable(x, lambda x: reduce_scatter(x, tp).wait(), lambda x: all_gather(x, tp).wait())
        return x if self._scale == 1 else x * x.new_full((), self._scale)  # Transformers rounds the scale too.
