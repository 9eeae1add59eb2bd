"""Works out what each rank of a plan holds, with the functions that the ranks themselves use."""

from typing import Any

from ...engine.plan.estimate import Plan
from ...models.attention.heads import Heads
from ...models.ffn.experts import experts_in
from ...models.mixers.gated_delta import gated_deltas
from ...models.mixers.softmax import attentions
from ...parallel_state.layout import AXES, even_parts, ring_share, token_share

Spans = list[tuple[int, int]]


def picture(plan: Plan) -> dict[str, Any]:
    """A rank's shares depend on its place along one or two axes, so they are tables by those places."""
    layout, model, tokens = plan.layout, plan.config.model, plan.work.shape.tokens
    ranks, batch = range(layout.world_size), plan.config.train.global_batch
    # A latent is the one KV head of its layer. A kind of mixer that the model lacks has no heads.
    softmax, linear = (
        next((each.heads for each in mixers), Heads(range(0), 1))
        for mixers in (attentions(model.spec), gated_deltas(model.spec))
    )
    if not (softmax.query or linear.query):
        softmax = model.spec.layers[0].mixer.heads
    heads, linear_heads = (
        [share.over_ranks(layout.sp) for share in whole.over_ranks(layout.tp)] for whole in (softmax, linear)
    )
    experts = max((each.count for each in experts_in(model.spec).values()), default=0)
    ep = {
        "size": layout.ep,
        "places": [rank % layout.ep for rank in ranks],
        "groups": [rank // layout.ep for rank in ranks],
    }
    return {
        "ranks_per_node": plan.cluster.ranks_per_node,
        "axes": {
            axis: {"size": layout.size(axis), "places": [layout.index(rank, axis) for rank in ranks]}
            | {"groups": [layout.index(rank, *set(AXES) - {axis}) for rank in ranks]}
            for axis in reversed(AXES)
        }
        | {"ep": ep},
        "totals": {
            "tokens": tokens,
            "heads": len(softmax.query),
            "kv_heads": len(softmax.kv),
            "linear_heads": len(linear.query),
            "layers": model.num_hidden_layers,
            "samples": batch,
            "experts": experts,
        },
        "tokens": [
            [_spans(token_share(tokens, layout, ring, sp)) for sp in range(layout.sp)] for ring in range(layout.ring)
        ],
        "attended": [_spans(ring_share(tokens, layout.ring, ring)) for ring in range(layout.ring)],
        "heads": [[_spans([share.query]) for share in shares] for shares in heads],  # It is indexed by tp, then sp.
        "kv_heads": [[_spans([share.kv]) for share in shares] for shares in heads],
        "linear_heads": [[_spans([share.query]) for share in shares] for shares in linear_heads],
        "layers": [_spans(plan.work.stages[pp :: layout.pp]) for pp in range(layout.pp)],
        "experts": [_spans([part]) for part in even_parts(range(experts), layout.ep)],
        "samples": [_spans([part]) for part in even_parts(range(batch), layout.size("replicas", "dp"))],
    }


def _spans(parts: list[range]) -> Spans:
    return [(part.start, part.stop) for part in parts if part]
