"""Whether a model can be laid out as the config asks. It needs no torch, so it runs before any rank starts."""

from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...models.ffn.experts import experts_in
from ...models.memory import MOST_GROUPS
from ...models.spec import ModelSpec
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout, padded_length
from ..config.schema import Config
from .flops import document_flops, head_flops

HEAD_KEYS = "num_attention_heads", "linear_num_key_heads"
FP8_ALIGNMENT = 16  # The grouped matmul pads nothing.


@dataclass(frozen=True)
class BatchShape:
    """Every rank runs equally many micro-batches of one length: FSDP needs the first, and compiled code the second."""

    micro_batches: int
    rows: int
    tokens: int  # A micro-batch has this many, padding included, before it is split along the sequence.

    @classmethod
    def of(cls, config: Config, layout: Layout, batch: int | None = None) -> "BatchShape":
        """A ramp's smaller `batch` gets no more rows than the largest, for which the memory was planned."""
        most_rows = -(-(batch or config.train.global_batch) // layout.size("replicas", "dp"))
        micro_batch = cls.of(config, layout).rows if batch else config.train.micro_batch
        count = max(-(-most_rows // micro_batch), layout.pp)  # A pipeline must be filled.
        if config.parallel.pp_interleave > 1:
            count += -count % layout.pp
        rows = -(-most_rows // count)
        return cls(count, rows, padded_length(rows * config.data.seq_len, layout))


class FewestHeads(NamedTuple):
    number: int
    name: str  # It is the key that sets them, with its value.


def fewest_heads(config: Config) -> FewestHeads:
    """Returns the heads of the mixer that has the fewest, which limit tp and sp."""
    model = config.model
    number = min(layer.mixer.num_heads for layer in model.spec.kinds)
    keys = [key for key in HEAD_KEYS if getattr(model, key, None) == number]
    return FewestHeads(number, f"model.{keys[0]}={number}" if keys else f"the {number} heads of model.sublayers")


def check_fit(config: Config) -> None:
    parallel = config.parallel
    if parallel.tp > (heads := fewest_heads(config)).number:
        raise Refusal(
            f"parallel.tp={parallel.tp} exceeds {heads.name}, and each tp rank needs a head. "
            "Lower parallel.tp, and give the ranks to parallel.sp or parallel.ring."
        )
    _check_tp(config.model.spec, parallel.tp)
    _check_ep(config.model.spec, parallel.ep)
    if config.kernels.fp8 not in ("off", "emulated"):
        _check_fp8_experts(config)
    if parallel.pp == 1 and (parallel.pp_interleave > 1 or parallel.pp_layers):
        raise Refusal(
            "parallel.pp_interleave and parallel.pp_layers need parallel.pp above 1. Raise it, or remove them."
        )
    stage_layers(config)


@lru_cache(maxsize=64)
def _check_tp(spec: ModelSpec, tp: int) -> None:
    for name, param in spec.params.items():
        if param.tp_dim is not None and not all(param.spans(tp, tp - 1)):
            raise Refusal(
                f"{name}, of shape {list(param.shape)}, leaves a rank of parallel.tp={tp} nothing. Lower parallel.tp."
            )


def _check_ep(spec: ModelSpec, ep: int) -> None:
    if not (experts := experts_in(spec).values()) and ep > 1:
        raise Refusal(f"parallel.ep={ep} shares out experts, and this model has none. Set parallel.ep=1.")
    if ep > (count := min((each.count for each in experts), default=1)):
        raise Refusal(
            f"parallel.ep={ep} exceeds a layer's {count} experts, and each rank needs one. Lower parallel.ep."
        )


def _check_fp8_experts(config: Config) -> None:
    asked = f"kernels.fp8={config.kernels.fp8}"
    for experts in experts_in(config.model.spec).values():
        if odd := [width for width in (config.model.hidden_size, experts.width) if width % FP8_ALIGNMENT]:
            raise Refusal(
                f"{asked} needs model.hidden_size and the experts' width to be multiples of {FP8_ALIGNMENT}, and one "
                f"is {odd[0]}. Change that, or set kernels.fp8=off."
            )
        if experts.count > MOST_GROUPS * config.parallel.ep:
            raise Refusal(f"{asked} takes at most {MOST_GROUPS:,} of a layer's experts on a rank. Raise parallel.ep.")


def padding_warning(config: Config, layout: Layout) -> str | None:
    phases = config.timetable().phases
    for steps, batch in phases:
        shape = BatchShape.of(config, layout, batch)
        micro_batches = layout.size("replicas", "dp") * shape.micro_batches
        if (padding := 1 - batch * config.data.seq_len / (micro_batches * shape.tokens)) > 0.1:
            when = f" in steps {steps[0]:,} to {steps[-1]:,}" * (len(phases) > 1)
            larger = "batch in train.batch_schedule" if config.train.batch_schedule else "train.global_batch"
            advice = f"a larger {larger}, or one that divides by the {micro_batches} micro-batches of a step"
            return f"warning: {padding:.0%} of the work{when} is padding; {advice}, would use it"
    return None


def check_installed(config: Config) -> None:
    """Checks for the packages that a run needs and a plan does not."""
    if config.lora.quantize == "nf4" and not find_spec("bitsandbytes"):
        raise Refusal('lora.quantize=nf4 needs bitsandbytes. In the checkout, run: pip install -e ".[tuning]"')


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
