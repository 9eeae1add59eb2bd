"""Frozen weights in bitsandbytes' 4-bit NormalFloat: 4.5 bits a weight.

A matrix becomes uint8 [rows, blocks, 36]: for each 64 weights of a row, 32 bytes of codes and their fp32 scale. So its
rows can be cut and joined like a plain weight's. The scales are not quantised again, since that would make them depend
on which rows a rank holds. A row is padded to whole blocks, where bitsandbytes would run a block on into the next.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
BLOCK_BYTES = BLOCK // 2 + 4


def whole_blocks(columns: range, width: int) -> range:
    """Returns the columns that decide the values of `columns`."""
    return range(columns.start // BLOCK * BLOCK, min(-(-columns.stop // BLOCK) * BLOCK, width))


def empty(*shape: int) -> Tensor:
    """Experts have an axis before the rows."""
    return torch.empty(*shape[:-1], -(-shape[-1] // BLOCK), BLOCK_BYTES, dtype=torch.uint8, device="meta")


def quantize(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import quantize_4bit

    padded = F.pad(weight, (0, -weight.shape[-1] % BLOCK))
    codes, state = quantize_4bit(padded, blocksize=BLOCK, quant_type="nf4")
    scales, rows = state.absmax.view(torch.uint8), weight.shape[:-1]
    return torch.cat([codes.view(*rows, -1, BLOCK // 2), scales.view(*rows, -1, 4)], dim=-1)


def dequantize(packed: Tensor, columns: int, dtype: torch.dtype, first_column: int = 0) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    codes, scales = (part.contiguous() for part in packed.split([BLOCK // 2, 4], dim=-1))
    shape = torch.Size([packed.shape[:-2].numel(), packed.shape[-2] * BLOCK])
    state = QuantState(scales.view(torch.float32).view(-1), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    whole = dequantize_4bit(codes.view(-1, 1), state).view(*packed.shape[:-2], -1)
    return whole[..., first_column : first_column + columns]
