"""Whether a model can be laid out as the config asks. It needs no torch, so it runs before any rank starts."""

from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

from ...models.ffn.experts import experts_in
from ...models.memory import MOST_GROUPS
from ...models.spec import ModelSpec
from ...parallel_state.errors import Refusal
from ...parallel_state.layout import Layout, padded_length
from ..config.schema import Config
from .pipeline import stage_layers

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


def check_installed(config: Config) -> None:
    """Checks for the packages that a run needs and a plan does not."""
    if config.lora.quantize == "nf4" and not find_spec("bitsandbytes"):
        raise Refusal('lora.quantize=nf4 needs bitsandbytes. In the checkout, run: pip install -e ".[tuning]"')
