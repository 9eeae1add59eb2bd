"""Which layers each stage of a pipeline gets."""

from functools import cache
from itertools import accumulate, pairwise

from ...parallel_state.errors import Refusal
from ..config.schema import Config
from .flops import document_flops, head_flops


def stage_layers(config: Config) -> list[range]:
    """Returns the layers of each pipeline stage. Stage s runs on pp rank s mod pp."""
    parallel, layers = config.parallel, config.model.num_hidden_layers
    stages = parallel.pp * parallel.pp_interleave
    named = f"parallel.pp={parallel.pp} × parallel.pp_interleave={parallel.pp_interleave} makes {stages} stages"
    counts = parallel.pp_layers
    if counts is None:
        if stages > layers:
            raise Refusal(f"{named}, more than model.num_hidden_layers={layers}. Lower one of the two.")
        counts = _balanced(layers, parallel.pp, parallel.pp_interleave, _head_in_layers(config) if stages > 1 else 0)
    elif len(counts) != stages or sum(counts) != layers or not all(counts[1:-1]):
        raise Refusal(
            f"{named}, so parallel.pp_layers={counts} needs {stages} numbers that add up to "
            f"model.num_hidden_layers={layers}. Only the first and the last may be 0."
        )
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]


def layers_by_rank(config: Config) -> str:
    """Returns the split in words, such as `layers by pipeline rank: 4+3, 4+4, 4+3`, with a term for each stage."""
    stages, pp = stage_layers(config), config.parallel.pp
    ranks = ("+".join(str(len(layers)) for layers in stages[rank::pp]) for rank in range(pp))
    return f"layers by pipeline rank: {', '.join(ranks)}"


def _head_in_layers(config: Config) -> int:
    """Tells how many whole layers take as much arithmetic as the output head."""
    model, length = config.model, config.data.seq_len
    head = length * head_flops(model.spec, config.lora.adapters)
    return head * model.num_hidden_layers // (document_flops(config, length) - head)


@cache
def _balanced(layers: int, pp: int, interleave: int, head: int) -> list[int]:
    """The busiest rank sets a pipeline's pace, so layers are dealt to the ranks first, and then to a rank's stages."""
    # A spare layer goes to a late rank, which has few micro-batches in flight, and last to those with a vocabulary.
    by_rank = _deal(layers, [*range(pp - 2, -1, -1), pp - 1], least=interleave, head=head)
    order = [*range(interleave)]
    by_stage = [_deal(count, order, least=1, head=head * (rank == pp - 1)) for rank, count in enumerate(by_rank)]
    return [by_stage[rank][turn] for turn in order for rank in range(pp)]


def _deal(layers: int, order: list[int], least: int, head: int) -> list[int]:
    """Each layer goes to the part with the least work, then the fewest layers, then the first in `order`."""
    counts, last = [least] * len(order), len(order) - 1
    for _ in range(layers - sum(counts)):
        counts[min(order, key=lambda part: (counts[part] + head * (part == last), counts[part]))] += 1
    return counts
