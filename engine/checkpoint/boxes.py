"""Arithmetic on boxes of a tensor. It needs no torch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...models.hf_tensors import Box
from ...models.spec import Shape

CHUNK_BYTES = 16 * 2**20  # An export, or a read of a large chunk, holds about this much at a time.


class Values(NamedTuple):
    """Holds a box of a stored tensor as bytes, in row-major order."""

    key: str
    box: Box
    raw: np.ndarray
    dtype: str = "float32"


def box_at(offset: Sequence[int], size: Sequence[int]) -> Box:
    return tuple(range(start, start + length) for start, length in zip(offset, size, strict=True))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def intersection(a: Box, b: Box) -> Box:
    """Returns an empty tuple if the boxes do not meet."""
    common = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(common) else ()


def covering_runs(stored: Box, wanted: Box, least: int, most: int) -> Iterator[tuple[int, Box]]:
    """Covers `wanted`, which lies in `stored`, with boxes that are contiguous there. Each comes with its first place.

    A row of up to `least` values is taken whole, since skipping a part of it would save nothing. No box has more
    than `most`.
    """
    row = math.prod(map(len, stored[1:]))
    if row > most or (row > least and wanted[1:] != stored[1:]):
        for index in wanted[0]:
            for first, inner in covering_runs(stored[1:], wanted[1:], least, most):
                yield (index - stored[0].start) * row + first, (range(index, index + 1), *inner)
        return
    for start in wanted[0][:: most // row]:
        yield (start - stored[0].start) * row, (range(start, min(start + most // row, wanted[0].stop)), *stored[1:])


def is_tiling(offsets: np.ndarray, sizes: np.ndarray, shape: Sequence[int]) -> bool:
    """Tells whether the boxes, one to a row, hold each element of a tensor exactly once.

    Each edge on each axis gets a random weight, and a box the product of its sides' differences. Their sum, modulo
    2**64, equals the whole tensor's for a tiling, and for other boxes next to never.
    """
    starts = np.vstack([offsets, np.zeros(len(shape), np.int64)])
    stops = starts + np.vstack([sizes, np.array(shape, np.int64)])
    random, products = np.random.default_rng(0), np.ones(len(starts), np.uint64)
    for axis in range(len(shape)):
        edges, places = np.unique(np.concatenate([starts[:, axis], stops[:, axis]]), return_inverse=True)
        low, high = np.split(random.integers(2**64, size=len(edges), dtype=np.uint64)[places], 2)
        products *= high - low
    return bool(products[:-1].sum() == products[-1])
