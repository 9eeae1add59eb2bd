"""A Transformers batch as one stream of documents: labels shifted, the rows' padding dropped, positions kept."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout, padded_length
from ..batch import NO_TARGET

_READ = {"input_ids", "attention_mask", "position_ids", "labels", "shift_labels"}
_SAID_BY_POSITIONS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


def stream(batch: Mapping[str, Any], layout: Layout) -> tuple[dict[str, Tensor], list[int]]:
    """Returns the columns, each of one length that the layout's ranks can share, and the documents' boundaries."""
    tokens = _checked(batch)["input_ids"]
    rows, width = tokens.shape
    kept = batch.get("attention_mask", torch.ones_like(tokens)).bool()
    columns = {
        "input_ids": tokens,
        "attention_mask": kept.long(),
        "position_ids": batch.get("position_ids", torch.arange(width)).expand(rows, width),
    }
    if "shift_labels" in batch:
        columns["shift_labels"] = batch["shift_labels"]
    elif "labels" in batch:
        columns["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=NO_TARGET)

    # A document starts with its row, or where the positions do not count on. Padding between tokens starts none.
    row, place = kept.nonzero().unbind(1)
    step = columns["position_ids"][kept].diff()
    starts = ((row.diff() != 0) | ((step != 1) & (step != place.diff()))).nonzero()[:, 0] + 1
    length = padded_length(max(1, len(row)), layout)
    padded = {
        name: F.pad(column[kept], (0, length - len(row)), value=NO_TARGET if name == "shift_labels" else 0)
        for name, column in columns.items()
    }
    return padded, sorted({0, *starts.tolist(), len(row), length})


def _checked(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    known = _READ | _SAID_BY_POSITIONS if "position_ids" in batch else _READ
    if "input_ids" not in batch or batch.keys() - known:
        raise Refusal(
            f"The batch has {sorted(batch)}, but only {sorted(_READ)} can be split, and input_ids is needed. "
            f"Leave out {sorted(batch.keys() - known) or 'nothing'}; mark packed documents with position_ids."
        )
    shapes = {name: tuple(x.shape) if isinstance(x, Tensor) else type(x) for name, x in batch.items() if name in _READ}
    shape = shapes["input_ids"]
    if (
        not isinstance(shape, tuple)
        or len(shape) != 2
        or any(found != shape and (name, found) != ("position_ids", (1, shape[1])) for name, found in shapes.items())
    ):
        raise Refusal(f"The batch's tensors must all be [rows, tokens], but they are {shapes}.")
    if "attention_mask" in batch and (batch["attention_mask"] != batch["attention_mask"].bool()).any():
        raise Refusal("attention_mask has values other than 0 and 1. Mark packed documents with position_ids instead.")
    return batch
