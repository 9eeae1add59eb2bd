"""How a rank runs the rest of a layer that has experts, from the mixed heads on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...parallel_state.collectives import all_reduce
from ...parallel_state.errors import Refusal
from ..batch import MicroBatch
from ..execution import Context, Execution
from ..ffn.experts import BIAS, DOWN, GATE_UP, Balance, Experts
from ..ffn.feeding import Feeding, also_minimise, before_feeding
from ..mixers.mixing import Call, TileGradients
from ..ops.compiling import compiled_if
from ..ops.grouped import Groups
from ..ops.linears import Ops
from ..ops.wide import wide_matmul
from ..spec import Layer, Weights
from ..tiles import Backward
from .exchange import agree_on_counts, count_by_chunk
from .rounds import Round, Rounds
from .routed import Routed
from .router import pick, tally, weigh


class Routing(NamedTuple):
    """A layer's decisions for one micro-batch. They are kept, since recomputed logits could round another way."""

    picks: Tensor
    loads: Tensor  # The balance loss holds each sequence, and then the padding, to a row of these.
    by_tile: list[dict[Round, Groups]]


class ExpertFeeding(Feeding):
    def __init__(self, layer: Layer, index: int, balance: Balance, execution: Execution) -> None:
        if layer.ffn_norms.after:
            raise Refusal(f"a layer with experts cannot have the norm {layer.ffn_norms.after} after them.")
        super().__init__(layer, execution)
        self._experts, self._index, self._balance, self._execution = cast(Experts, layer.ffn), index, balance, execution
        self._fused = partial(compiled_if, execution.compile)
        self._region = execution.region(before_experts, layer, "row" if layer.ends_in_matmul else None)

    def __call__(self, x: Tensor, mixed: list[Tensor], weights: Weights, context: Context) -> list[Tensor]:
        stream, normed, logits = self._region([x, *mixed], weights)
        rounds = self._rounds(len(x), len(x))
        routing, gates = self._route(logits, weights, context, rounds)
        routed = self._routed(weights, routing.picks, routing.by_tile[0])
        routed.room = rounds.capacity(len(x)) * torch.is_grad_enabled()
        return [routed(stream, normed, gates)]

    def forward(self, call: Call, mixed: list[Tensor], save: Callable[[], None]) -> list[Tensor]:
        x, weights, context, tiles = call
        stream, normed, logits = tiles.forward(self._region, [x, *mixed], weights)
        routing, gates = self._route(logits, weights, context, self._rounds(len(x), tiles.spans[0].stop))
        del logits
        save()  # Any later, the next layer's counts would queue behind this offload on their way to the host.
        rounds = {
            each._replace(start=span.start + each.start, stop=span.start + each.stop): groups
            for span, in_tile in zip(tiles.spans, routing.by_tile, strict=True)
            for each, groups in in_tile.items()
        }
        return [self._routed(weights, routing.picks, rounds).forward(stream, normed, gates, out=stream)]

    def backward(self, call: Call, mixed: list[Tensor], grads: list[Tensor], totals: Weights) -> TileGradients:
        routing, batch = call.context.routings[self._index], call.context.batch
        by_tile = zip(call.tiles.spans, routing.by_tile, strict=True)

        def both_ways(tokens: list[Tensor], weights: Weights, backward: Backward) -> list[Tensor]:
            (span, rounds), (stream, normed, logits) = next(by_tile), self._region(tokens, weights, skips=True)
            routed = self._routed(weights, routing.picks[span], rounds)
            routed.skips = True
            output = routed(stream, normed, self._weigh(logits, routing, span, batch)[0])
            del stream, normed, logits
            return backward.of([output])

        tokens = [call.x, *mixed]
        return call.tiles.backward(both_ways, tokens, len(tokens), call.weights, grads, totals, onto=grads[0])

    def _route(self, logits: Tensor, weights: Weights, context: Context, rounds: Rounds) -> tuple[Routing, Tensor]:
        """Returns the routing and the picks' weights. Only a layer's first pass decides, waits and counts."""
        batch, everything = context.batch, slice(None)
        if routing := context.routings.get(self._index):
            return routing, self._weigh(logits, routing, everything, batch)[0]
        experts, ep, sequences = self._experts, self._execution.groups.ep, self._sequences(batch)
        bias = weights[experts.name].get(BIAS)
        picks = self._fused(pick)(logits.detach(), bias, sequences == batch.sequence_count, experts)
        if batch.picks is not None:
            given, batch.picks[self._index] = batch.picks.get(self._index), picks
            picks = picks if given is None else given
        shape = rounds.tile_tokens, rounds.chunk_tokens, rounds.chunks_in_a_tile
        own = self._fused(count_by_chunk)(picks, experts.count, ep.size, *shape)
        batch.loads[self._index] = own[:, : experts.count].sum(0)
        routing = context.routings[self._index] = Routing(picks, self._loads(picks, batch), [])
        gates, sums = self._weigh(logits, routing, everything, batch)
        for name, total in zip(self._balance.losses if batch.balance else (), sums.detach(), strict=True):
            batch.add_loss(name, total)
        assumed = self._execution.assumed_counts
        counts = assumed(rounds, ep.rank) if assumed else agree_on_counts(own, rounds, ep)
        for in_tile in rounds.by_tile(counts, ep.rank):
            routing.by_tile.append({each: Groups(each.loads, picks.device, rounds.on_gpu) for each in in_tile})
        return routing, gates

    def _loads(self, picks: Tensor, batch: MicroBatch) -> Tensor:
        """The first step has no last one, and takes its loads to be even."""
        shape = batch.sequence_count + 1, self._experts.count
        if batch.balance and self._balance.aux_loss and self._balance.aux_scope == "sequence":
            own = self._fused(tally)(picks, self._sequences(batch), *shape)
            return all_reduce(own.contiguous(), self._execution.groups.sequence)
        last = batch.balance and batch.balance.last_loads.get(self._index)
        return picks.new_ones(shape, dtype=torch.int64) if last is None else last.expand(shape).contiguous()

    def _weigh(self, logits: Tensor, routing: Routing, span: slice, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the picks' weights, such that the backward pass minimises the router's losses too, and their sums."""
        balance, rows = self._balance if batch.balance else Balance(), self._sequences(batch)[span]
        gates, sums = self._fused(weigh)(logits, routing.picks[span], rows, routing.loads, self._experts, balance)
        if batch.balance and balance.losses:
            gates = also_minimise(gates, sums, batch.balance.token_weight.double().repeat(len(sums)))
        return gates, sums

    def _rounds(self, tokens: int, tile_tokens: int) -> Rounds:
        return Rounds(self._experts, self._execution.groups.ep.size, tokens, tile_tokens, self._execution.plays_gpu)

    def _routed(self, weights: Weights, picks: Tensor, rounds: dict[Round, Groups]) -> Routed:
        own = weights[self._experts.name]
        linears = [own[name]._replace(bias=own.get(f"{name}_bias")) for name in (GATE_UP, DOWN)]
        return Routed(self._experts, linears, self._execution, picks, rounds)

    def _sequences(self, batch: MicroBatch) -> Tensor:
        return batch.sequences.chunk(self._tp.size)[self._tp.rank]


def before_experts(tokens: list[Tensor], weights: Weights, layer: Layer, ops: Ops, last_ops: Ops) -> list[Tensor]:
    """Returns the stream with all but the routed experts in it, their input, and the router's logits."""
    experts, own = cast(Experts, layer.ffn), weights[layer.ffn.name]
    x, normed = before_feeding(tokens, weights, layer, ops)
    if experts.shared is not None:
        x = x + experts.forward(normed, own, last_ops)
    logits = wide_matmul(normed, own[experts.router_name])
    return [x, normed, logits + own[f"{experts.router_name}.bias"] if experts.linear_biases else logits]
