"""Random weights that depend on the seed alone. Each fixed tile has its own stream, so a rank draws only its part."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch

from ..parallel_state.layout import overlap, within
from ..parallel_state.pieces import Piece
from .architecture import Architecture
from .spec import EMBEDDING, Param

TILE = (64, 2048)  # It has few rows, because FSDP cuts along them. Changing it changes every seed's weights.


def draw_weights(
    pieces: dict[str, Piece], params: dict[str, Param], model: Architecture, seed: int, depth_scaling: bool = False
) -> None:
    """Fills each piece as the `init` of its `Param` says."""

    def fill(name: str, piece: Piece) -> None:
        init = params[name].init
        if init.std == 0:
            piece.data.fill_(init.mean)
            return
        deviation = model.initializer_range if init.std is None else init.std
        if depth_scaling and init.depth_scaled:
            deviation /= math.sqrt(2 * model.num_hidden_layers)
        piece.data.copy_(torch.from_numpy(_standard_normal(piece, f"{seed} {name}")).mul_(deviation).add_(init.mean))
        if name == EMBEDDING and (row := model.spec.padding_id) is not None:
            piece.data[within(overlap(range(row, row + 1), piece.ranges[0]), piece.ranges[0])] = 0

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(fill, pieces.keys(), pieces.values()))


def _standard_normal(piece: Piece, stream: str) -> np.ndarray:
    values = np.empty(piece.data.shape, np.float32)
    steps = ((1,) * values.ndim + TILE)[-values.ndim :]
    tiles_by_axis = [
        [range(start, min(start + step, size)) for start in range(span.start // step * step, span.stop, step)]
        for span, step, size in zip(piece.ranges, steps, piece.full_shape, strict=True)
    ]
    for tile in product(*tiles_by_axis):
        # Not torch's generator: it takes 32 bits of a seed, and a 70B model has half a million tiles.
        key = hashlib.sha256(" ".join([stream, *(str(span.start) for span in tile)]).encode()).digest()
        drawn = np.random.default_rng(int.from_bytes(key)).standard_normal(tuple(map(len, tile)), np.float32)
        shared = list(map(overlap, tile, piece.ranges))
        values[tuple(map(within, shared, piece.ranges))] = drawn[tuple(map(within, shared, tile))]
    return values
