"""How ranks run a mixer that brings its own `mix`.

All-to-alls over sp and the ring give each rank the whole micro-batch for some heads, and autograd does the rest.
"""

import torch
from einops import rearrange
from torch import Tensor

from ...parallel_state.collectives import differentiable
from ..attention.ulysses import AllToAll
from ..execution import Context, Execution
from ..parameters import LayerWeights
from ..spec import Layer, Weights
from ..tiles import Backward, Tiles, trained
from .mixing import Call, Mixing, project


class WholeMixing(Mixing):
    def __init__(self, layer: Layer, weights: LayerWeights, execution: Execution, head_groups: int) -> None:
        groups = execution.groups
        self._mixer, self._for_heads, self._tp = layer.mixer, weights.for_heads, groups.tp
        self._project, self._ring_size = execution.region(project, layer), groups.ring.size
        self._over_sp = AllToAll(layer.mixer.heads.over_ranks(groups.tp.size)[groups.tp.rank], groups.sp)
        self._over_ring = AllToAll(self._over_sp.own, groups.ring)

    def __call__(self, x: Tensor, weights: Weights, context: Context) -> list[Tensor]:
        return [self._mix(self._project([x], weights), weights, context)]

    def forward(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        return [self._mix(call.tiles.forward(self._project, [call.x], call.weights), call.weights, call.context)], []

    def backward(self, call: Call, grads: list[Tensor], kept: list[Tensor], grad_x: Tensor, totals: Weights) -> None:
        x, weights, context, tiles = call

        def mix(inputs: list[Tensor], weights: Weights, backward: Backward) -> list[Tensor]:
            return backward.of([self._mix(inputs, weights, context)])

        inputs, at_once = tiles.forward(self._project, [x], weights), Tiles(len(x), 0, self._tp.size)
        [(_, grad_inputs)] = at_once.backward(mix, inputs, len(inputs), weights, [grads.pop()], totals)
        del inputs
        tiles.add_backward(self._project, x, weights, grad_inputs, totals, grad_x)

    def _mix(self, inputs: list[Tensor], weights: Weights, context: Context) -> Tensor:
        whole = differentiable(torch.cat(inputs, dim=2), self._to_heads, self._to_tokens)
        own = self._for_heads(weights, self._over_ring.own)[self._mixer.name]
        if self._over_ring.own.query:
            parts = whole.split([x.shape[2] for x in inputs], dim=2)
            mixed = self._mixer.mix(list(parts), own, context.batch.all_positions).to(whole.dtype)
            if cache := context.batch.prompt_cache:
                cache.states[context.layer][self._over_ring.own] = [x[-cache.length :].clone() for x in parts]
        else:  # A rank without a head still joins the collectives, and every weight must get a gradient.
            mixed = whole[..., :1].expand(-1, -1, self._mixer.head_dim) + sum(w[:0].sum() for w in trained(own))
        return differentiable(mixed, self._to_tokens, self._to_heads).contiguous()

    def _to_heads(self, x: Tensor) -> Tensor:
        for all_to_all in self._over_sp, self._over_ring:
            [x] = all_to_all.to_heads([x], []).wait()
        if self._ring_size == 1:
            return x
        # Ring rank r holds the r-th chunk from each end of the stream.
        early, late = rearrange(x, "(rank end token) ... -> end rank token ...", rank=self._ring_size, end=2)
        return torch.cat([early, late.flip(0)]).flatten(0, 1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        if self._ring_size > 1:
            early, late = rearrange(x, "(end rank token) ... -> end rank token ...", rank=self._ring_size, end=2)
            x = torch.stack([early, late.flip(0)], dim=1).flatten(0, 2)
        for all_to_all in self._over_ring, self._over_sp:
            [x] = all_to_all.to_tokens([x], []).wait()
        return x
