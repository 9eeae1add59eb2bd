"""Works out what each rank of a plan holds, with the functions that the ranks themselves use."""

from typing import Any

from ...engine.plan.estimate import Plan
from ...models.attention.heads import Heads
from ...models.ffn.experts import experts_in
from ...parallel_state.layout import AXES, even_parts, ring_share, token_share

Spans = list[tuple[int, int]]


def picture(plan: Plan) -> dict[str, Any]:
    """A rank's shares depend on its place along one or two axes, so they are tables by those places."""
    layout, model, tokens = plan.layout, plan.config.model, plan.work.shape.tokens
    ranks, batch = range(layout.world_size), plan.config.train.global_batch
    all_heads = Heads(range(model.num_attention_heads), model.num_attention_heads // model.kv_heads)
    heads = [share.over_ranks(layout.sp) for share in all_heads.over_ranks(layout.tp)]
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
            "heads": model.num_attention_heads,
            "kv_heads": model.kv_heads,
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
        "layers": [_spans(plan.work.stages[pp :: layout.pp]) for pp in range(layout.pp)],
        "experts": [_spans([part]) for part in even_parts(range(experts), layout.ep)],
        "samples": [_spans([part]) for part in even_parts(range(batch), layout.size("replicas", "dp"))],
    }


def _spans(parts: list[range]) -> Spans:
    return [(part.start, part.stop) for part in parts if part]
