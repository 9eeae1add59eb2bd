"""What a layer's routed experts cost a rank for one micro-batch, following the package `models/experts`.

Memory is that of the worst routing, which the rounds bound. Traffic and arithmetic are those of an even one.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from ...models.experts.rounds import Rounds
from ...models.ffn.experts import DOWN, GATE_UP, ClampedSwiglu, Experts
from .block import BlockWork
from .hardware import Hardware
from .work import Work

LOAD_SPREAD = 0.5  # It is assumed: the deviation of an expert's load in a micro-batch, over the mean load.
EXCHANGES_FORWARD, EXCHANGES_BACKWARD = 2, 3  # Tokens go and results return. Then gradients and tokens go, and return.


class _Passes(NamedTuple):
    """How often each kind of tensor is read or written, outside the matmuls."""

    picks: float = 0  # It has a token for each pick.
    widths: float = 0  # It has an expert's width for each pick.
    sent: float = 0
    logits: float = 0


# These counts follow the ledger's traces.
FORWARD = _Passes(picks=3, widths=3, sent=4.5, logits=7)
BACKWARD = _Passes(picks=5, widths=9, sent=6.5, logits=7)
RECOMPUTATION = _Passes(picks=2, logits=3)

_rounds = lru_cache(maxsize=4096)(Rounds)


class ExpertWork:
    def __init__(self, work: Work, block: BlockWork, experts: Experts, recomputed: bool) -> None:
        self._work, self._experts, ep = work, experts, work.layout.ep
        self._tokens, self._tiles = work.tokens // work.layout.tp, work.tiles(work.memory.tile_tokens * recomputed)
        self._plan = _rounds(experts, ep, self._tokens, -(-self._tokens // self._tiles), work.device != "cpu")
        self._recomputed, self.rounds = recomputed, self._tiles * self._plan.in_a_tile
        self.rounds_in_a_tile = self._plan.in_a_tile
        self._row, self._width = work.spec.hidden_size * work.value_bytes, experts.width * work.value_bytes
        self._own = -(-experts.count // ep)
        self._picks, self._logits = self._tokens * experts.top_k, 4 * self._tokens * experts.count
        self._weights = experts.width * work.spec.hidden_size  # An expert has three such matrices.
        self._adapters = sum(
            math.prod(param.shape[1:])
            for name, param in block.params.items()
            if name.startswith((f"{experts.name}.{GATE_UP}.", f"{experts.name}.{DOWN}."))
        )

    @property
    def skew(self) -> float:
        """Returns the busiest ep rank's load over the mean. More experts on a rank even each other out."""
        ep, count, top_k = self._work.layout.ep, self._experts.count, self._experts.top_k
        expected = self._own + LOAD_SPREAD * math.sqrt(2 * math.log(ep) * self._own * (1 - 1 / ep))
        return min(expected * ep / count, ep * min(top_k, self._own) / top_k)

    def saved(self) -> float:
        """Counts the router's scores, and without recomputation the first matmul's result."""
        scores = self._logits * (1 if self._work.compiled else 2) + 24 * self._picks
        return scores + (0 if self._recomputed else 2 * self._width * self._plan.capacity(self._tokens))

    def in_backward(self) -> float:
        """Returns the most that a round needs, with its neighbours that are on their way."""
        work, plan, ep, row, width = self._work, self._plan, self._work.layout.ep, self._row, self._width
        picks = plan.capacity(plan.round_tokens)
        received = row * min(picks, ep * plan.round_tokens) * (ep > 1)
        sent = row * plan.round_tokens * min(ep, self._experts.top_k) * (ep > 1)
        summed = received or row * plan.round_tokens
        weights = self._own * self._weights * work.value_bytes
        term = weights * (work.device != "cpu" and work.value_bytes < 4 and not work.adapted)
        fp8_layouts = work.casts_to_fp8 * (1 + self._recomputed)
        converted = 3 * weights * (work.packs + fp8_layouts / work.value_bytes)
        gate_up = 2 * width * picks * self._recomputed  # Otherwise it is among what is saved.
        # So many tensors of an expert's width are live in the activation. Plain code copies them for a bias or a clamp.
        biased, clamped = self._experts.linear_biases, isinstance(self._experts.activation, ClampedSwiglu)
        gating = 4 if work.compiled else 7 + 2 * biased + 2 * clamped
        moments = (
            received + row * picks + gate_up,  # The gradient is spread over the picks.
            (row + gating * width) * picks + gate_up,
            (2 * row + 3 * width) * picks * (biased and not work.compiled),  # Each pick looks up its expert's bias.
            (row + width) * picks + gate_up + term,  # The down projection learns.
            row * picks + gate_up + summed + sent + 2 * term,  # The other one learns, while the results return.
        )
        arriving, returning = 2 * (sent * work.holds_sent + received), sent + received * work.holds_sent
        neighbours = arriving * (plan.in_a_tile > 1) + returning * (plan.in_a_tile > 2)
        return received + max(moments) + neighbours + converted + row * plan.tile_tokens * (plan.in_a_tile > 1)

    def sent_bytes(self, forward: float, backward: float) -> float:
        """Counts what leaves a rank in so many passes. A token travels with its picks and their weights in fp32."""
        top_k, ep = self._experts.top_k, self._work.layout.ep
        a_token = forward * (EXCHANGES_FORWARD * self._row + 8 * top_k)
        a_token += backward * (EXCHANGES_BACKWARD * self._row + 12 * top_k)
        counts = backward * 4 * self._plan.chunks * (self._experts.count + ep) * (ep - 1)
        return a_token * self._copies * (1 - 1 / ep) + counts

    def matmul_seconds(self, hardware: Hardware, fp8: bool, replays: float) -> float:
        """With few tokens, reading the experts takes longer than multiplying by them."""
        work = self._work

        def seconds(weights: float, dtype: str) -> float:
            reading = self.rounds * self._own * weights * work.value_bytes / hardware.memory_bytes_per_s
            return max(2 * self._picks * weights / hardware.grouped_matmul_flops(dtype), reading)

        # An expert's three matrices run forward and pass gradients back. Recomputation repeats the first two.
        matrices = 3 * (2 + replays) + 2 * self._recomputed
        learning = 5 * self._adapters if work.adapted else 3 * self._weights
        router_passes = 2 + (not work.adapted) + self._recomputed + replays
        router = router_passes * 2 * self._tokens * self._experts.count * work.spec.hidden_size
        grouped = seconds(matrices * self._weights, "fp8" if fp8 else work.dtype) + seconds(learning, work.dtype)
        return grouped + router / hardware.matmul_flops(work.dtype)

    def moved_bytes(self, fp8: bool, replays: float) -> float:
        """Counts the passes over memory outside the matmuls. Each round adds its term to the weights' gradients."""
        work, sent = self._work, self._copies if self._work.layout.ep > 1 else self._tokens / 4
        sizes = self._picks * self._row, self._picks * self._width * (1 if work.compiled else 3), sent * self._row
        passes = zip((*sizes, self._logits), FORWARD, BACKWARD, RECOMPUTATION, strict=True)
        moved = sum(
            size * ((1 + replays) * ahead + back + self._recomputed * again) for size, ahead, back, again in passes
        )
        weights, conversions = 3 * self._own * self._weights, 1 + replays + self._tiles
        moved += weights * self.rounds * (8 + work.value_bytes) * (not work.adapted and work.device != "cpu")
        moved += weights * conversions * (work.packs * (work.value_bytes + 2) + fp8 * (work.value_bytes + 1))
        return moved + fp8 * 1.5 * self._picks * ((2 + self._recomputed) * self._row + 3 * self._width)

    @property
    def _copies(self) -> float:
        """Counts the copies of the tokens, one for each rank that has any of a token's experts."""
        return self._tokens * self._plan.mean_reach


def expert_works(work: Work) -> list[tuple[ExpertWork, float, float]]:
    """Lists the ways in which layers run experts. Each has its layers, and their mean extra forward passes."""
    return [
        (ExpertWork(work, block, block.experts, recomputed), layers, recomputed * work.replays(block) / layers)
        for block, count in work.count()
        for layers, recomputed in ((count.whole, False), (count.recomputed, True))
        if block.experts and layers
    ]
