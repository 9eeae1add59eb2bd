"""What a rank measures inside the forward passes of one step. Padding counts nowhere, so no layout changes a figure."""

from functools import partial

import torch
from torch import Tensor

from .attention.placement import Route
from .spec import ModelSpec


class Probe:
    """It always finds each head's largest log-sum-exp. With `by_layer`, it also measures the stream and the losses."""

    def __init__(self, spec: ModelSpec, device: torch.device, by_layer: bool, sources: int) -> None:
        self.by_layer, layers = by_layer, len(spec.layers)
        heads = max(layer.mixer.num_heads for layer in spec.kinds)
        self.largest_lse = torch.full((layers, heads), -torch.inf, dtype=torch.float32, device=device)
        # The stream is measured after the embedding, and then after each layer.
        self.largest = torch.zeros(1 + layers, dtype=torch.float32, device=device)
        self.squares = torch.zeros(1 + layers, dtype=torch.float64, device=device)
        self.tokens = torch.zeros(1, dtype=torch.float64, device=device)
        self.losses, self.targets = torch.zeros(2, sources, dtype=torch.float64, device=device)

    def watching(self, layer: int, routes: list[Route], paddings: list[Tensor]) -> list[Route]:
        """Returns routes on which a layer's attention reports. Recomputation finds the same again."""

        def see(padding: Tensor, heads: range, lse: Tensor) -> None:
            if lse.numel():
                largest = self.largest_lse[layer, heads.start : heads.stop]
                torch.maximum(largest, lse.masked_fill(padding, -torch.inf).amax(1), out=largest)

        return [route._replace(see_lse=partial(see, padding)) for route, padding in zip(routes, paddings, strict=True)]

    @torch.no_grad()
    def see_stream(self, place: int, stream: Tensor, padding: Tensor) -> None:
        norms = torch.linalg.vector_norm(stream, dim=1, dtype=torch.float32).masked_fill(padding, 0)
        peak = torch.linalg.vector_norm(stream, torch.inf, dim=1).masked_fill(padding, 0).amax()
        self.squares[place] += norms.double().square().sum()
        torch.maximum(self.largest[place], peak, out=self.largest[place])
        if place == 0:
            self.tokens += (~padding).sum()

    def see_losses(self, losses: Tensor, sources: Tensor, counted: Tensor) -> None:
        """Each has a value for every token."""
        sources = torch.where(counted, sources, 0)
        self.losses.index_add_(0, sources, torch.where(counted, losses, 0).double())
        self.targets.index_add_(0, sources, counted.double())
