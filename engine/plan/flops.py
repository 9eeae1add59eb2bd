"""The size of a model, and the arithmetic that it needs. Recomputation and padding are not counted."""

import math
from functools import lru_cache

from ...models.adapters import Adapters, adapted
from ...models.ffn.experts import experts_in
from ...models.spec import ModelSpec, Param
from ..config.schema import Config


def parameter_count(spec: ModelSpec) -> int:
    return sum(math.prod(param.shape) for param in spec.params.values() if param.role != "buffer")


def size_in_words(spec: ModelSpec) -> str:
    """Counts the parameters, and with experts also those that one token uses."""
    active = sum(_used(param, spec, name) for name, param in spec.params.items() if param.role != "buffer")
    kinds = dict.fromkeys(f"{x.top_k} of {x.count} experts of width {x.width:,}" for x in experts_in(spec).values())
    return f"{parameter_count(spec):,} parameters" + f" ({active:,} active: {', '.join(kinds)})" * bool(kinds)


def trained_count(config: Config) -> int:
    return sum(map(math.prod, config.trained_shapes().values()))


def checkpoint_bytes(config: Config) -> int:
    state = (config.optimizer.state_shapes(each).values() for each in config.params().values() if each.has_gradient)
    return 4 * (trained_count(config) + sum(math.prod(shape) for shapes in state for shape in shapes))


def head_flops(spec: ModelSpec, adapters: Adapters | None) -> int:
    """Counts the head's matmuls for one token."""
    return _passes(spec.table._replace(storage="frozen" if adapters else "trained")) * math.prod(spec.table.shape)


@lru_cache(maxsize=32)
def token_flops(spec: ModelSpec, adapters: Adapters | None) -> int:
    """Counts the matmuls of one token, forward and backward."""
    return head_flops(spec, adapters) + sum(
        _passes(param) * _used(param, spec, name)
        for name, param in adapted(spec.params, adapters).items()
        if param.role in ("linear", "matrix", "router")
    )


def document_flops(config: Config, length: int) -> int:
    spec = config.model.spec
    return length * token_flops(spec, config.lora.adapters) + spec.mixing_flops([length])


def _passes(param: Param) -> int:
    """Counts the FLOPs for each value. A frozen weight needs no gradient of its own."""
    return 6 if param.storage == "trained" else 4


def _used(param: Param, spec: ModelSpec, name: str) -> int:
    """Counts the values of a weight that one token meets."""
    if param.expert_dim is None:
        return math.prod(param.shape)
    return experts_in(spec)[int(name.split(".")[2])].top_k * math.prod(param.shape[1:])
