"""The quantised forms in which models are published, and their values. Any box can be unpacked by itself."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel_state.layout import within
from .hf_tensors import Box, swapped
from .spec import Shape

Read = Callable[[Box], Tensor]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
_BYTE_VALUES = [(_E2M1[byte % 16], _E2M1[byte // 16]) for byte in range(256)]  # The low nibble comes first.
_EXPONENT_BIAS = 127
_MX_BLOCK = 32


class BlockFp8(NamedTuple):
    """`NAME` has 8-bit floats, and `NAME_scale_inv` a factor for each block. Blocks at an edge may be partial."""

    rows: int
    columns: int

    @property
    def suffixes(self) -> tuple[str, str]:
        """Returns what follows a weight's name in that of its codes, and in that of its scales."""
        return "", "_scale_inv"

    def holds(self, codes: str, scales: str) -> bool:
        """Tells whether these are its dtypes, as safetensors names them."""
        return codes == "F8_E4M3" and scales in ("F32", "F16", "BF16", "F8_E8M0")

    def shapes(self, codes: Shape) -> tuple[Shape, Shape] | None:
        """Returns the shapes of the values and of the scales, if codes can have this shape."""
        if len(codes) < 2:
            return None
        return codes, (*codes[:-2], -(-codes[-2] // self.rows), -(-codes[-1] // self.columns))

    def unpack(self, box: Box, codes: Read, scales: Read) -> Tensor:
        *experts, rows, columns = box
        row_blocks, column_blocks = _blocks_over(rows, self.rows), _blocks_over(columns, self.columns)
        factors = scales((*experts, row_blocks, column_blocks)).float()
        factors = factors.repeat_interleave(self.rows, -2)[..., _in_blocks(rows, self.rows), :]
        factors = factors.repeat_interleave(self.columns, -1)[..., _in_blocks(columns, self.columns)]
        return codes(box).float().mul_(factors)


class Mxfp4(NamedTuple):
    """`NAME_blocks` is [experts, outputs, blocks, 16 bytes of 4-bit floats], and `NAME_scales` has their exponents.

    The values are [experts, inputs, outputs], as gpt-oss has them where they are not quantised.
    """

    @property
    def suffixes(self) -> tuple[str, str]:
        return "_blocks", "_scales"

    def holds(self, codes: str, scales: str) -> bool:
        return codes == scales == "U8"

    def shapes(self, codes: Shape) -> tuple[Shape, Shape] | None:
        if len(codes) != 4 or codes[-1] != _MX_BLOCK // 2:
            return None
        experts, outputs, blocks, _ = codes
        return (experts, blocks * _MX_BLOCK, outputs), codes[:-1]

    def unpack(self, box: Box, codes: Read, scales: Read) -> Tensor:
        *rows, inputs = swapped(box)
        blocks = (*rows, _blocks_over(inputs, _MX_BLOCK))
        table = torch.tensor(_BYTE_VALUES, dtype=torch.float32, device="cpu")
        values = F.embedding(codes((*blocks, range(_MX_BLOCK // 2))).int(), table).flatten(-2)
        values *= (scales(blocks).float() - _EXPONENT_BIAS).exp2()[..., None]
        return values.flatten(-2)[..., _in_blocks(inputs, _MX_BLOCK)].mT


def _blocks_over(span: range, size: int) -> range:
    return range(span.start // size, -(-span.stop // size))


def _in_blocks(span: range, size: int) -> slice:
    """Returns where the span lies in the whole blocks that cover it."""
    return within(span, range(span.start // size * size, span.stop))
