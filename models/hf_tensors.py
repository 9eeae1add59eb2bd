"""The tensors in a Hugging Face model's files, as parts of the model's weights. It imports no torch."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from ..parallel_state.layout import overlap
from .ffn.experts import DOWN, GATE_UP
from .spec import Shape

Box = tuple[range, ...]
T = TypeVar("T")


class WeightPart(NamedTuple):
    """A tensor on disk is these boxes of a weight, one below another. One expert's tensor lacks their first axis."""

    weight: str
    boxes: tuple[Box, ...]
    shape: Shape  # It is the tensor's.
    is_transposed: bool = False  # The tensor has the last two axes the other way round.

    @classmethod
    def whole(cls, weight: str, shape: Shape, sections: tuple[int, ...] = ()) -> "WeightPart":
        """With a `Param`'s `sections`, the tensor has all heads' first sections, then their second, and so on."""
        rows, *others = map(range, shape)
        if not sections:
            return cls(weight, ((rows, *others),), shape)
        edges, heads = pairwise(accumulate(sections, initial=0)), rows[:: sum(sections)]
        boxes = ((range(head + start, head + stop), *others) for start, stop in edges for head in heads)
        return cls(weight, tuple(boxes), shape)

    def transposed(self) -> "WeightPart":
        assert len(self.boxes) == 1, "a weight that has sections cannot be transposed"
        return self._replace(shape=swapped(self.shape), is_transposed=not self.is_transposed)

    def find(self, wanted: Box) -> Iterator[tuple[Box, Box]]:
        """Yields each box of the weight that the tensor has of those `wanted`, and where it lies in the tensor."""
        above = 0
        for box in self.boxes:
            if all(common := tuple(overlap(*spans) for spans in zip(wanted, box, strict=True))):
                origin = (box[0].start - above, *(span.start for span in box[1:]))
                place = tuple(range(span.start - at, span.stop - at) for span, at in zip(common, origin, strict=True))
                yield common, (swapped(place) if self.is_transposed else place)[-len(self.shape) :]
            above += len(box[0])

    def blocks(self, most_values: int) -> Iterator[Box]:
        """Yields boxes of the weight, in the order in which the tensor has them."""
        for box in self.boxes:
            if self.is_transposed:
                yield from map(swapped, blocks_of(swapped(box), most_values))
            else:
                yield from blocks_of(box, most_values)


def by_expert(
    part: WeightPart, linears: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, WeightPart]:
    """Cuts fused experts into each one's gate, up and down `linears`. Any other weight stays as it is."""
    if not (weight := part.weight).endswith((f".{GATE_UP}", f".{DOWN}")):
        return {weight: part}
    [(experts, rows, columns)], prefix = part.boxes, weight.rpartition(".")[0]
    (gate, up, down), half = linears, len(rows) // 2
    spans = {down: rows} if weight.endswith(DOWN) else {gate: rows[:half], up: rows[half:]}
    return {
        f"{prefix}.{expert}.{linear}.weight": WeightPart(
            weight, ((range(expert, expert + 1), span, columns),), (len(span), len(columns))
        )
        for expert in experts
        for linear, span in spans.items()
    }


def swapped(axes: tuple[T, ...]) -> tuple[T, ...]:
    """Exchanges the last two axes of a shape or a box."""
    return (*axes[:-2], axes[-1], axes[-2])


def blocks_of(box: Box, most_values: int) -> Iterator[Box]:
    """Yields whole rows, in their order. An expert that is too large for a block is cut into its own rows."""
    first, row_values = box[0], math.prod(map(len, box[1:]))
    if len(box) > 2 and row_values > most_values:
        return ((range(index, index + 1), *rest) for index in first for rest in blocks_of(box[1:], most_values))
    step = max(1, most_values // row_values)
    return ((first[start : start + step], *box[1:]) for start in range(0, len(first), step))
