"""Low-rank adapters, as a change to a model's `Param`s."""

from typing import NamedTuple

from .spec import ZEROS, Init, Param


class Adapters(NamedTuple):
    rank: int
    scale: float
    targets: frozenset[str]
    nf4: bool  # The frozen linears are kept in 4 bits.


def linear_name(name: str) -> str:
    """Returns what `lora.targets` calls the linear with this weight, such as `q_proj` or `experts.down_proj`."""
    path = name.split(".")
    return path[-2] if path[-1] == "weight" else ".".join(path[-2:])


def adapter_names(name: str) -> tuple[str, str]:
    """Returns the two matrices that adapt the weight `name`, named as in PEFT."""
    linear = name.removesuffix(".weight")
    return f"{linear}.lora_A.weight", f"{linear}.lora_B.weight"


def adapted(params: dict[str, Param], adapters: Adapters | None) -> dict[str, Param]:
    """Freezes `params`, and adds two matrices after each target. They start as no change, with PEFT's deviation."""
    if not adapters:
        return params
    result = {}
    for name, param in params.items():
        result[name] = param._replace(storage="nf4" if adapters.nf4 and param.role == "linear" else "frozen")
        if param.role == "linear" and linear_name(name) in adapters.targets:
            *experts, outputs, inputs = param.shape
            matrix = Param((), role="matrix", expert_dim=param.expert_dim)
            a = matrix._replace(shape=(*experts, adapters.rank, inputs), init=Init(std=(3 * inputs) ** -0.5))
            b = matrix._replace(shape=(*experts, outputs, adapters.rank), init=ZEROS)
            split = {"tp_dim": param.tp_dim, "heads": param.heads}  # The other matrix is whole on every tp rank.
            pair = (a, b._replace(**split)) if param.tp_dim == 0 else (a._replace(**split), b)
            result |= dict(zip(adapter_names(name), pair, strict=True))
    return result
