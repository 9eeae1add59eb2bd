"""The size of a model, and the arithmetic that it needs. Recomputation and padding are not counted."""

import math
from functools import lru_cache

from ...models.adapters import Adapters, adapted
from ...models.spec import ModelSpec, Param
from ..config.schema import Config


def parameter_count(spec: ModelSpec) -> int:
    return sum(math.prod(param.shape) for param in spec.params.values())


def trained_count(config: Config) -> int:
    return sum(map(math.prod, config.trained_shapes().values()))


def checkpoint_bytes(config: Config) -> int:
    state = (config.optimizer.state_shapes(param).values() for param in config.trained_params().values())
    return 4 * (trained_count(config) + sum(math.prod(shape) for shapes in state for shape in shapes))


def head_flops(spec: ModelSpec, adapters: Adapters | None) -> int:
    """Counts the head's matmuls for one token."""
    return _matmul_flops(spec.table._replace(storage="frozen" if adapters else "trained"))


@lru_cache(maxsize=32)
def token_flops(spec: ModelSpec, adapters: Adapters | None) -> int:
    """Counts the matmuls of one token, forward and backward."""
    params = adapted(spec.params, adapters).values()
    return head_flops(spec, adapters) + sum(_matmul_flops(each) for each in params if each.role in ("linear", "matrix"))


def document_flops(config: Config, length: int) -> int:
    spec = config.model.spec
    return length * token_flops(spec, config.lora.adapters) + spec.mixing_flops([length])


def _matmul_flops(param: Param) -> int:
    """A frozen weight needs no gradient of its own."""
    return (6 if param.storage == "trained" else 4) * math.prod(param.shape)
