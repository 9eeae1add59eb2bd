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

TILE = (64, 2048)  # few rows, because FSDP cuts along them; changing it changes every seed's weights


def draw_weights(pieces: dict[str, Piece], architecture: Architecture, seed: int, depth_scaling: bool = False) -> None:
    """Fill pieces, named as in Hugging Face: matrices from a normal distribution, norms with 1, biases with 0.

    An adapter starts as no change: its second matrix is 0, and its first has the deviation that PEFT gives it.
    """

    def fill(name: str, piece: Piece) -> None:
        if len(piece.full_shape) == 1 or "lora_B" in name:
            piece.data.fill_(1 if "norm" in name else 0)
            return
        deviation = (3 * piece.full_shape[1]) ** -0.5 if "lora_A" in name else architecture.initializer_range
        if depth_scaling and name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * architecture.num_hidden_layers)
        piece.data.copy_(torch.from_numpy(_standard_normal(piece, f"{seed} {name}")).mul_(deviation))
        if name == "model.embed_tokens.weight" and architecture.pad_token_id is not None:
            row = architecture.pad_token_id % architecture.vocab_size
            piece.data[within(overlap(range(row, row + 1), piece.ranges[0]), piece.ranges[0])] = 0

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(fill, pieces.keys(), pieces.values()))


def _standard_normal(piece: Piece, stream: str) -> np.ndarray:
    values = np.empty(piece.data.shape, np.float32)
    tiles_by_axis = [
        [range(start, min(start + step, size)) for start in range(span.start // step * step, span.stop, step)]
        for span, step, size in zip(piece.ranges, TILE, piece.full_shape, strict=True)
    ]
    for tile in product(*tiles_by_axis):
        # Not torch's generator: it takes 32 bits of a seed, and a 70B model has half a million tiles.
        key = hashlib.sha256(f"{stream} {tile[0].start} {tile[1].start}".encode()).digest()
        drawn = np.random.default_rng(int.from_bytes(key)).standard_normal(tuple(map(len, tile)), np.float32)
        shared = list(map(overlap, tile, piece.ranges))
        values[tuple(map(within, shared, piece.ranges))] = drawn[tuple(map(within, shared, tile))]
    return values
