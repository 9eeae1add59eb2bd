"""The module: torch's parameters and arguments around the all-to-all and the bands."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...parallel_state.collectives import all_gather
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import within
from ...parallel_state.manager import Group
from ..attention.heads import Heads, features
from ..attention.ulysses import AllToAll
from .bands import Bands, additive
from .slices import Slices

MANY_WEIGHTS = 2**28


class UlyssesMultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention` for a sequence that is spread over `group`, or long for one card.

    Each rank passes its consecutive slice of the query, key, value and `key_padding_mask`, of any length, and gets the
    output and weights of its own queries. `attn_mask` covers the whole sequence on every rank; `is_causal` needs none.
    As in any other layer, a rank's parameter gradients are partial: their sum over the group is the native module's.

    The heads are worked in `chunks` parts, and with more than one, each is recomputed in the backward pass rather than
    kept. The default is 4 on one card and 1 in a group.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        group: dist.ProcessGroup | None = None,
        chunks: int | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise Refusal(f"group={group!r} is no process group of this rank. Pass one, as `mesh.get_group()` gives.")
        if chunks is not None and (not isinstance(chunks, int) or chunks < 1):
            raise Refusal(f"chunks={chunks!r} must be a whole number, 1 or more.")
        self.group = Group() if group is None else Group.of(group)
        self.chunks = chunks or (4 if self.group.size == 1 else 1)
        self.register_forward_pre_hook(_keep_off_the_fast_path)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key is value and attn_mask is key_padding_mask is None and self.batch_first):
                raise Refusal("Nested tensors serve only batch_first self-attention without masks. Pad them instead.")
            return self._nested(query, need_weights, average_attn_weights, is_causal)
        if not query.dim() == key.dim() == value.dim() or query.dim() not in (2, 3):
            raise Refusal(f"query, key and value need 2 axes each, or 3, but are {_shapes(query, key, value)}.")
        batched = query.dim() == 3
        inputs = [x.movedim(int(self.batch_first), 0) if batched else x[:, None] for x in (query, key, value)]
        batch, keys = inputs[0].shape[1], len(inputs[1])
        wanted = [(len(inputs[0]), batch, self.embed_dim), (keys, batch, self.kdim), (keys, batch, self.vdim)]
        if [x.shape for x in inputs] != wanted:
            raise Refusal(
                f"query, key and value are {_shapes(query, key, value)}, with batch_first={self.batch_first}. They need"
                f" one batch size, as many values as keys, and {self.embed_dim}, {self.kdim} and {self.vdim} features."
            )
        _check_mask("key_padding_mask", key_padding_mask, [(batch, keys) if batched else (keys,)], "this rank's keys")
        inputs = inputs[:1] if query is key is value else inputs
        out, weights = self._attend(inputs, key_padding_mask, attn_mask, is_causal, need_weights, average_attn_weights)
        if not batched:
            return out[:, 0], None if weights is None else weights[0]
        return out.movedim(0, int(self.batch_first)), weights

    def _nested(self, x: Tensor, need_weights: bool, average: bool, causal: bool) -> tuple[Tensor, Tensor | None]:
        """`TransformerEncoder` turns a padded batch into a nested one when it needs no gradients."""
        rows = list(x.unbind())
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        lengths = torch.tensor([len(row) for row in rows], device=x.device)
        padding = torch.arange(padded.shape[1], device=x.device) >= lengths[:, None]
        out, weights = self.forward(padded, padded, padded, padding, need_weights, None, average, causal)
        kept = [part[: len(row)] for part, row in zip(out, rows, strict=True)]
        return torch.nested.as_nested_tensor(kept, layout=x.layout), weights

    def _attend(
        self,
        inputs: list[Tensor],
        padding: Tensor | None,
        mask: Tensor | None,
        causal: bool,
        need_weights: bool,
        average: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The inputs, only one in self-attention, and the output are [tokens, batch, features]."""
        batch, heads = inputs[0].shape[1], self.num_heads
        alike = {"the batch size": batch, "need_weights": need_weights, "having key_padding_mask": padding is not None}
        queries, keys = self._slices(inputs, alike)
        whole = (queries.total, keys.total)
        _check_mask("attn_mask", mask, [whole, (batch * heads, *whole)], "the whole sequence, on every rank")
        if need_weights and batch * queries.total * keys.total * (1 if average else heads) > MANY_WEIGHTS:
            message = "need_weights=True builds a matrix of all queries by all keys. Pass need_weights=False."
            warnings.warn(message, stacklevel=2)

        one_each = AllToAll(Heads(range(self.group.size), 1), self.group)
        if padding is not None:
            copies = additive(padding, inputs[0].dtype).reshape(batch, 1, len(inputs[-1]), 1)
            copies = copies.expand(-1, self.group.size, -1, -1).permute(2, 1, 0, 3)
            padding = keys.to_heads(copies, one_each).permute(2, 1, 3, 0).contiguous()
        causal_keys = keys.total if causal and mask is None else 0
        if causal and padding is None and not need_weights:  # Here torch takes the hint, for its added keys too.
            mask, causal_keys = None, keys.total + (self.bias_k is not None) + self.add_zero_attn
        bands = Bands(
            padding=padding,
            causal_keys=causal_keys,
            dropout=self.dropout if self.training else 0.0,
            need_weights=need_weights,
            sum_weights=average,
        )

        parts = Heads(range(heads), 1).in_groups(self.chunks, self.group.size)
        outs, weights = [], []
        for part in parts:
            all_to_all = AllToAll(part, self.group)
            work = partial(self._attend_heads, all_to_all, queries, keys, bands, mask)
            tensors: list[Any] = [*self._parameters_of(all_to_all), *inputs]
            results = checkpoint(work, *tensors, use_reentrant=False) if len(parts) > 1 else work(*tensors)
            out, own_weights = results  # pyright: ignore[reportGeneralTypeIssues]
            outs.append(queries.to_tokens(out, all_to_all).transpose(1, 2))
            if own_weights is not None and average:
                weights = [sum(weights, own_weights)]
            elif own_weights is not None:
                weights.append(queries.to_tokens(own_weights, all_to_all))
        out = self.out_proj(torch.cat(outs, 2).flatten(2))
        if not need_weights:
            return out, None
        if average:
            return out, queries.to_tokens(weights[0], one_each).sum(1).transpose(0, 1) / heads
        return out, torch.cat(weights, 1).transpose(0, 2)

    def _slices(self, inputs: list[Tensor], alike: dict[str, int]) -> tuple[Slices, Slices]:
        """Returns the slices of the queries and keys. Ranks that differ in `alike` would wait for each other."""
        facts = [[len(inputs[0]), len(inputs[-1]), *alike.values()]]
        if self.group.size > 1:
            facts = all_gather(torch.tensor(facts, device=inputs[0].device), self.group).wait().tolist()
        queries, keys, *others = zip(*facts, strict=True)
        for name, by_rank in zip(alike, others, strict=True):
            if len(set(by_rank)) > 1:
                raise Refusal(f"The ranks differ in {name}: {by_rank}. Each must hold a slice of the same call.")
        return Slices(queries, self.group.rank), Slices(keys, self.group.rank)

    def _parameters_of(self, all_to_all: AllToAll) -> list[Tensor | None]:
        """Returns a chunk's three weights and three biases, then the added key and value of this rank's heads."""
        everything = range(self.embed_dim)
        rows, own = (within(features(h.query, self.head_dim), everything) for h in (all_to_all.heads, all_to_all.own))
        apart = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights = apart if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        added = [None if x is None else x[0, 0, own] for x in (self.bias_k, self.bias_v)]
        return [None if x is None else x[rows] for x in (*weights, *biases)] + added

    def _attend_heads(
        self, all_to_all: AllToAll, queries: Slices, keys: Slices, bands: Bands, mask: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and weights of this rank's heads of a chunk, as [all queries, heads, batch, features]."""
        weights, biases, added, inputs = tensors[:3], tensors[3:6], tensors[6:8], tensors[8:]
        if len(inputs) == 1:  # With one matmul, the input gets one gradient and not three.
            joined_bias = None if self.in_proj_bias is None else torch.cat(biases)
            projected = F.linear(inputs[0], torch.cat(weights), joined_bias).chunk(3, -1)
        else:
            projected = map(F.linear, inputs, weights, biases)
        q, k, v = (
            slices.to_heads(x.unflatten(2, (-1, self.head_dim)).transpose(1, 2), all_to_all)
            for x, slices in zip(projected, (queries, keys, keys), strict=True)
        )
        k, v = self._extended(k, added[0]), self._extended(v, added[1])
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))[:, within(all_to_all.own.query, range(self.num_heads))]
        elif mask is not None:
            mask = mask[None, None]
        with _seeded_apart(self.group.rank, q.device) if bands.dropout and self.group.size > 1 else nullcontext():
            out, attention = bands.attend(q.transpose(0, 2), k.transpose(0, 2), v.transpose(0, 2), mask)
        return out.transpose(0, 2), None if attention is None else attention.transpose(0, 2)

    def _extended(self, x: Tensor, added: Tensor | None) -> Tensor:
        """Appends the tokens of `add_bias_kv` and `add_zero_attn`."""
        if added is not None:
            x = torch.cat([x, added.to(x.dtype).view(1, x.shape[1], 1, self.head_dim).expand(1, *x.shape[1:])])
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])]) if self.add_zero_attn else x


@contextmanager
def _seeded_apart(rank: int, device: torch.device) -> Iterator[None]:
    """Ranks are usually seeded alike, for their first weights, and would drop the same pairs from all their heads."""
    seed = int(torch.randint(2**62, (), device="cpu")) + rank
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def _keep_off_the_fast_path(module: nn.Module, inputs: object) -> None:
    """In inference `TransformerEncoderLayer` runs its own kernel on its attention's weights, unless it finds a hook."""


def _check_mask(name: str, mask: Tensor | None, shapes: list[tuple[int, ...]], cover: str) -> None:
    if mask is None:
        return
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise Refusal(f"{name} is {mask.dtype}. Pass a bool mask, True where a key is hidden, or a float one to add.")
    if mask.shape not in shapes:
        raise Refusal(f"{name} is {_shapes(mask)}, but must cover {cover}: {' or '.join(map(str, shapes))}.")


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(x.shape)) for x in tensors)
