"""The tensors in a Hugging Face model's files, as parts of the model's weights. It imports no torch."""

from typing import NamedTuple

from .ffn.experts import DOWN, GATE_UP
from .spec import Shape

Box = tuple[range, ...]


class WeightPart(NamedTuple):
    """A tensor on disk is this box of a weight. One expert's tensor lacks the box's first axis."""

    weight: str
    box: Box
    shape: Shape

    @classmethod
    def whole(cls, weight: str, shape: Shape) -> "WeightPart":
        return cls(weight, tuple(map(range, shape)), shape)


def by_expert(
    weight: str, shape: Shape, linears: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, WeightPart]:
    """Cuts fused experts into each one's gate, up and down `linears`. Any other weight stays whole."""
    if not weight.endswith((f".{GATE_UP}", f".{DOWN}")):
        return {weight: WeightPart.whole(weight, shape)}
    (experts, rows, columns), prefix = shape, weight.rpartition(".")[0]
    gate, up, down = linears
    spans = {down: range(rows)} if weight.endswith(DOWN) else {gate: range(rows // 2), up: range(rows // 2, rows)}
    return {
        f"{prefix}.{expert}.{linear}.weight": WeightPart(
            weight, (range(expert, expert + 1), span, range(columns)), (len(span), columns)
        )
        for expert in range(experts)
        for linear, span in spans.items()
    }
