"""The leading singular vectors of gradients, chosen so that rounding decides nothing."""

import math

import torch
from torch import Tensor

LEAST_SHARE = 1e-5  # A singular value under this share of the largest is taken for rounding.


def renew_basis(basis: Tensor, grads: Tensor) -> Tensor:
    """Overwrites `basis`, [matrices, rows, rank], and returns which of its vectors the gradients span.

    The eigenvectors of the Gram matrix are many times quicker to find than an SVD, and in float64 they are as exact.
    """
    (rows, rank), wide = basis.shape[1:], grads.double()
    gram = wide @ wide.mT
    del wide
    squares, vectors = (each[..., -rank:].flip(-1) for each in torch.linalg.eigh(gram))
    del gram
    spanned = squares > LEAST_SHARE**2 * squares[:, :1]
    # An expert with few tokens spans too little. Cosine waves fill its basis up, alike on every layout.
    places = torch.arange(rows, dtype=torch.float64, device=basis.device)
    waves = torch.outer(places + 0.5, places[:rank] * math.pi / rows).cos()
    vectors = torch.linalg.qr(torch.where(spanned[:, None], vectors, waves)).Q
    # A vector's sign is arbitrary. It follows that of the one it replaces, whose momentum it takes over.
    basis.copy_(torch.where((vectors * basis).sum(1, keepdim=True) < 0, -vectors, vectors))
    return spanned
